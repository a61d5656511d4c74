//! Applies `data.dedupe` and `data.holdout` to the checked datasets, and counts the documents that are in both splits.

use anyhow::Result;

use super::DataPlan;
use super::tokenize::LockMode;
use super::verify::CheckedDatasets;
use crate::data::StagingDir;
use crate::data::filter::{Counts, Filter, Outcome, Remainder};
use crate::data::manifest::{Prefix, Split};
use crate::progress_sink::ProgressSink;
use crate::text::pluralize;

/// A launch reads at most this many tokens only to count documents, which takes some seconds.
const MAX_TOKENS_BEFORE_LAUNCH: u64 = 2_000_000_000;

/// Whether GPUs may be standing idle until the data is ready.
#[derive(Clone, Copy, PartialEq)]
pub enum Urgency {
    NothingIsWaiting,
    LaunchIsWaiting,
}

impl DataPlan<'_> {
    fn drops_documents(&self) -> bool {
        self.data.dedupe || self.data.holdout.is_some()
    }

    /// Like [`Self::filter`], but it writes nothing. Returns false if the data has yet to be filtered.
    pub fn apply_stored_filter(&self, checked: &mut CheckedDatasets) -> bool {
        if !self.drops_documents() || !checked.is_sound() {
            return true;
        }
        let stored =
            Filter::new(self.data, &self.shard_store, &checked.prefixes).and_then(|filter| filter.stored_outcome());
        match stored {
            Ok(Some(outcome)) => self.apply(outcome, checked),
            Ok(None) => return false,
            Err(error) => checked.problems.push(error),
        }
        true
    }

    /// Replaces the datasets in `checked` with what the options leave of them, and adds what it found to the warnings.
    ///
    /// Keep the result until the manifest is published. It stops `prepare --clean` from deleting the new files.
    pub fn filter(
        &self,
        checked: &mut CheckedDatasets,
        urgency: Urgency,
        sink: &dyn ProgressSink,
    ) -> Result<Option<StagingDir>> {
        let has_validation = checked.prefixes.iter().any(|dataset| dataset.split == Split::Valid);
        if !checked.is_sound() || !(has_validation || self.drops_documents()) {
            return Ok(None);
        }
        let filter = Filter::new(self.data, &self.shard_store, &checked.prefixes)?;
        let not_counted = "the documents that are in both the training and the validation data were not counted";
        let mut staging = None;
        match self.outcome_of(&filter, urgency, &mut staging, sink) {
            Ok(Some(outcome)) => {
                if let Some(note) = self.describe(outcome.counts) {
                    sink.note(&note);
                }
                checked.working_files = filter.stored_files();
                self.apply(outcome, checked);
            }
            Ok(None) => {
                sink.note(&format!("note: {not_counted}; `trainctl prepare` reads all the data once to do that"))
            }
            Err(error) if self.drops_documents() || sink.is_cancelled() => return Err(error),
            // The count is not worth a launch, and finished data may be read-only.
            Err(error) => checked.warnings.push(format!("{not_counted}: {error:#}")),
        }
        Ok(staging)
    }

    /// Returns `None` if only the count is wanted, and it would keep a launch waiting.
    fn outcome_of(
        &self,
        filter: &Filter<'_>,
        urgency: Urgency,
        staging: &mut Option<StagingDir>,
        sink: &dyn ProgressSink,
    ) -> Result<Option<Outcome>> {
        if let Some(outcome) = filter.stored_outcome()? {
            return Ok(Some(outcome));
        }
        let is_optional = urgency == Urgency::LaunchIsWaiting && !self.drops_documents();
        if is_optional && filter.unread_tokens()? > MAX_TOKENS_BEFORE_LAUNCH {
            return Ok(None);
        }
        // The lock only prevents duplicate work, and another config may hold it for hours.
        let _lock = if is_optional { None } else { self.lock("prepare", LockMode::Exclusive, sink)? };
        let staging = staging.insert(self.open_staging()?);
        // Another process may have done the work while this one waited for the lock.
        filter.stored_outcome()?.map_or_else(|| filter.run(staging.path(), sink), Ok).map(Some)
    }

    fn apply(&self, outcome: Outcome, checked: &mut CheckedDatasets) {
        let Outcome { counts, remainders, held_out, .. } = outcome;
        checked.counts = Some(counts);
        if counts.in_both > 0 && !self.data.dedupe {
            checked.warnings.push(format!(
                "the validation data shares {} with the training data, which makes its loss look better than it is; \
                 data.dedupe = true drops such documents from training",
                pluralize(counts.in_both, "document")
            ));
        }
        if !self.drops_documents() {
            return;
        }
        let mut entries = Vec::new();
        for (original, remainder) in std::mem::take(&mut checked.prefixes).into_iter().zip(remainders) {
            checked.working_files.push(original.prefix.clone());
            match remainder {
                Remainder::Everything => entries.push(original),
                Remainder::Shard(shard) => {
                    entries.push(Prefix { prefix: self.shard_store.prefix(&shard), tokens: 0, ..original });
                }
                Remainder::Nothing => {
                    let what = original.category.map(|name| format!(", of the category `{name}`,")).unwrap_or_default();
                    checked.warnings.push(format!("{}{what} has no documents left", original.prefix.display()));
                }
            }
        }
        for shard in &held_out {
            entries.push(Prefix { prefix: self.shard_store.prefix(shard), split: Split::Valid, ..Prefix::default() });
        }
        self.check_entries(entries, checked);
    }

    /// Says what was taken out of the training data.
    fn describe(&self, counts: Counts) -> Option<String> {
        let in_both = if self.data.dedupe { counts.in_both } else { 0 };
        let findings = [
            (counts.held_out, "held out for validation"),
            (counts.duplicates, "dropped as copies"),
            (in_both, "dropped for being in the validation data"),
        ];
        let found = findings.into_iter().filter(|(count, _)| *count > 0);
        let found: Vec<String> =
            found.map(|(count, what)| format!("{} {what}", pluralize(count, "document"))).collect();
        (!found.is_empty()).then(|| found.join(", "))
    }
}
