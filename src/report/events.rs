//! The journal as people read it.

use jiff::Timestamp;
use serde::Serialize;

use super::changes;
use crate::domain::run::{JournalEntry, Record, StopKind, StopRequest};
use crate::store::{Snapshot, Store};
use crate::text;

/// Fewer saves in a row are told one by one.
const MANY_SAVES: usize = 4;

#[derive(Serialize)]
pub struct Told<'a> {
    #[serde(flatten)]
    pub entry: &'a JournalEntry,
    /// Null for bookkeeping, which the plain form leaves out.
    pub text: Option<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    changes: Vec<String>,
}

pub struct Line {
    pub at: Timestamp,
    pub text: String,
    pub is_an_incident: bool,
}

pub fn tell<'a>(store: &Store, entries: &'a [JournalEntry]) -> Vec<Told<'a>> {
    let mut last = None;
    let tell = |entry: &'a JournalEntry| {
        let spec = match &entry.record {
            Record::StartRequested { spec, .. } => Some(spec),
            Record::StopRequested(StopRequest { kind: StopKind::Restart { spec, .. }, .. }) => Some(&**spec),
            _ => None,
        };
        let config = spec.and_then(|spec| Snapshot::load(store, &spec.snapshot).ok()).map(|snapshot| snapshot.config);
        let both = last.as_ref().zip(config.as_ref());
        let changes = both.map(|(old, new)| changes::between(old, new)).unwrap_or_default();
        last = config.or(last.take());
        let with_changes =
            |text| if changes.is_empty() { text } else { format!("{text}, with {}", changes.join("; ")) };
        Told { entry, text: entry.record.describe().map(with_changes), changes }
    };
    entries.iter().map(tell).collect()
}

/// With `is_short`, a stretch of nothing but saves is one line.
pub fn lines(told: &[Told<'_>], is_short: bool) -> Vec<Line> {
    let is_routine = |told: &Told<'_>| {
        matches!(
            told.entry.record,
            Record::CheckpointSaved { .. } | Record::ChecksumsRecorded { .. } | Record::Pruned { .. }
        )
    };
    let line = |told: &&Told<'_>| {
        Some(Line { at: told.entry.at, text: told.text.clone()?, is_an_incident: told.entry.record.is_an_incident() })
    };
    let is_shown = |told: &&Told<'_>| {
        told.text.is_some() && !(is_short && matches!(told.entry.record, Record::ChecksumsRecorded { .. }))
    };
    let shown: Vec<&Told<'_>> = told.iter().filter(is_shown).collect();
    let stretches = shown.chunk_by(|a, b| is_routine(a) && is_routine(b));
    stretches
        .flat_map(|stretch| {
            summary(stretch)
                .filter(|_| is_short)
                .map_or_else(|| stretch.iter().filter_map(line).collect(), |line| vec![line])
        })
        .collect()
}

fn summary(stretch: &[&Told<'_>]) -> Option<Line> {
    let (mut saved, mut pruned) = (Vec::new(), Vec::new());
    for told in stretch {
        match &told.entry.record {
            Record::CheckpointSaved { step, .. } => saved.push(*step),
            Record::Pruned { steps, .. } => pruned.extend(steps),
            _ => {}
        }
    }
    let pruned = if pruned.is_empty() { String::new() } else { format!(", and pruned {}", text::steps(&pruned)) };
    let text = format!("verified {}{pruned}", text::steps(&saved));
    (saved.len() >= MANY_SAVES).then_some(Line { at: stretch.last()?.entry.at, text, is_an_incident: false })
}
