//! Puts the journal into words, for `trainctl events` and for the lists of events in `top` and in the report.

use jiff::Timestamp;
use serde::Serialize;

use super::changes;
use crate::config::Config;
use crate::domain::run::{JournalEntry, Record, StopKind, StopRequest};
use crate::store::{Snapshot, Store};
use crate::text;

/// This many saves in a row, or more, are summarized in one line.
const MIN_SAVES_TO_SUMMARIZE: usize = 4;

/// A journal entry with its description, as `trainctl events --json` prints it.
#[derive(Serialize)]
pub struct DescribedEntry<'a> {
    #[serde(flatten)]
    entry: &'a JournalEntry,
    /// `None` for bookkeeping, which is shown only in JSON.
    text: Option<String>,
    /// For a start or a restart: how its config differs from the previous one.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    changes: Vec<String>,
}

/// One line of the event history.
pub struct EventLine {
    pub at: Timestamp,
    pub text: String,
    pub is_an_incident: bool,
}

/// How much the event history says about routine work on checkpoints.
#[derive(Clone, Copy, PartialEq)]
pub enum Detail {
    /// Every save, checksum and prune has its own line.
    Full,
    /// Checksums are left out, and a long series of saves and prunes becomes one line.
    Summarized,
}

/// Describes each entry. This loads the config of every start and restart, to say what has changed.
pub fn describe<'a>(store: &Store, entries: &'a [JournalEntry]) -> Vec<DescribedEntry<'a>> {
    let mut described = Vec::new();
    let mut previous_config: Option<Config> = None;
    for entry in entries {
        let mut changes = Vec::new();
        if let Some(config) = requested_config(store, &entry.record) {
            if let Some(previous) = &previous_config {
                changes = changes::between(previous, &config);
            }
            previous_config = Some(config);
        }
        let mut text = entry.record.describe();
        if let Some(text) = &mut text
            && !changes.is_empty()
        {
            *text += &format!(", with {}", changes.join("; "));
        }
        described.push(DescribedEntry { entry, text, changes });
    }
    described
}

/// The config that a start or a restart asked for, if its snapshot can still be loaded.
fn requested_config(store: &Store, record: &Record) -> Option<Config> {
    let name = match record {
        Record::StartRequested { spec, .. } => &spec.snapshot,
        Record::StopRequested(StopRequest { kind: StopKind::Restart { spec, .. }, .. }) => &spec.snapshot,
        _ => return None,
    };
    Some(Snapshot::load(store, name).ok()?.config)
}

/// The event history, oldest first.
pub fn lines(entries: &[DescribedEntry<'_>], detail: Detail) -> Vec<EventLine> {
    if detail == Detail::Full {
        return entries.iter().filter_map(DescribedEntry::line).collect();
    }
    let shown: Vec<&DescribedEntry<'_>> =
        entries.iter().filter(|entry| entry.text.is_some() && !entry.is_checksum()).collect();
    let mut lines = Vec::new();
    for series in shown.chunk_by(|a, b| a.is_save_or_prune() && b.is_save_or_prune()) {
        match summarize(series) {
            Some(line) => lines.push(line),
            None => lines.extend(series.iter().filter_map(|entry| entry.line())),
        }
    }
    lines
}

impl DescribedEntry<'_> {
    fn line(&self) -> Option<EventLine> {
        let is_an_incident = self.entry.record.is_an_incident();
        Some(EventLine { at: self.entry.at, text: self.text.clone()?, is_an_incident })
    }

    fn is_checksum(&self) -> bool {
        matches!(self.entry.record, Record::ChecksumsRecorded { .. })
    }

    fn is_save_or_prune(&self) -> bool {
        matches!(self.entry.record, Record::CheckpointSaved { .. } | Record::Pruned { .. })
    }
}

/// One line for a series of saves and prunes, or `None` if the series has too few saves.
fn summarize(series: &[&DescribedEntry<'_>]) -> Option<EventLine> {
    let mut saved = Vec::new();
    let mut pruned = Vec::new();
    for described in series {
        match &described.entry.record {
            Record::CheckpointSaved { step, .. } => saved.push(*step),
            Record::Pruned { steps, .. } => pruned.extend(steps),
            _ => {}
        }
    }
    if saved.len() < MIN_SAVES_TO_SUMMARIZE {
        return None;
    }
    let mut text = format!("verified {}", text::format_steps(&saved));
    if !pruned.is_empty() {
        text += &format!(", and pruned {}", text::format_steps(&pruned));
    }
    Some(EventLine { at: series.last()?.entry.at, text, is_an_incident: false })
}
