//! Checks every dataset of a [`DataPlan`], and builds the manifest with the datasets' weights.

use std::path::PathBuf;

use anyhow::anyhow;

use super::DataPlan;
use crate::data::blend;
use crate::data::convert::Oddities;
use crate::data::filter::Counts;
use crate::data::indexed::Dataset;
use crate::data::manifest::{Category, Manifest, Prefix, Split};
use crate::data::shards::Group;
use crate::data::user_paths;
use crate::sys::parallel;
use crate::text;

/// Megatron's limit on the number of datasets in a blend.
const MAX_PREFIXES: usize = 32_766;
/// The user is warned if a category's share differs from `data.mix` by more than this.
const MIX_TOLERANCE: f64 = 0.005;

/// The result of checking every dataset that exists so far.
#[derive(Default)]
pub struct CheckedDatasets {
    /// The datasets that passed, with their real document and token counts.
    pub prefixes: Vec<Prefix>,
    pub problems: Vec<anyhow::Error>,
    /// Some input file has not been tokenized yet.
    is_partial: bool,
    pub(super) warnings: Vec<String>,
    skipped_rows: u64,
    /// `None` until the documents have been compared.
    pub(super) counts: Option<Counts>,
    /// See [`Manifest::working_files`].
    pub(super) working_files: Vec<PathBuf>,
}

impl CheckedDatasets {
    /// Whether every dataset exists and has passed its check.
    pub(super) fn is_sound(&self) -> bool {
        !self.is_partial && self.problems.is_empty()
    }
}

impl DataPlan<'_> {
    /// Checks the finished shards and the datasets that another tool tokenized.
    pub fn check_datasets(&self) -> CheckedDatasets {
        let mut checked = CheckedDatasets::default();
        let mut entries = self.finished_shards(&mut checked);
        entries.extend(self.imported_datasets.clone());
        self.check_entries(entries, &mut checked);
        checked
    }

    /// Checks the dataset of each entry, and adds it to `checked` or to its problems.
    pub(super) fn check_entries(&self, entries: Vec<Prefix>, checked: &mut CheckedDatasets) {
        let summaries = parallel::map(
            &entries,
            parallel::cores().min(16),
            || (),
            |(), entry| Dataset::open(&entry.prefix)?.check(),
        );

        let mut miscounted = Vec::new();
        for (entry, summary) in entries.into_iter().zip(summaries) {
            let summary = match summary {
                Ok(summary) => summary,
                Err(error) => {
                    checked.problems.push(self.with_remedy(&entry, error));
                    continue;
                }
            };
            let name = entry.prefix.display();
            if summary.tokens == 0 {
                checked.problems.push(anyhow!("{name} has no tokens; leave it out"));
                continue;
            }
            // A list may or may not count each document's EOD, so it can be off by one token for each document.
            if entry.tokens > 0 && entry.tokens.abs_diff(summary.tokens) > summary.documents {
                miscounted.push(format!("{name} has {} tokens, and is listed with {}", summary.tokens, entry.tokens));
            }
            checked.prefixes.push(Prefix {
                documents: summary.documents,
                tokens: summary.tokens,
                digest: summary.digest,
                ..entry
            });
        }
        if let Some(first) = miscounted.first() {
            let count = miscounted.len();
            checked.warnings.push(format!(
                "{first} (datasets that differ from the list: {count}); the datasets' own counts are used"
            ));
        }
    }

    /// Returns the shards of the finished groups. It notes unfinished groups and skipped rows in `checked`.
    fn finished_shards(&self, checked: &mut CheckedDatasets) -> Vec<Prefix> {
        let groups = match self.shard_store.groups(&self.inputs) {
            Ok(groups) => groups,
            Err(error) => {
                checked.problems.push(error);
                return Vec::new();
            }
        };
        let mut shards = Vec::new();
        let mut first_skipped = None;
        let mut oddities = Oddities::default();
        for group in groups {
            let Group::Done(record) = group else {
                checked.is_partial = true;
                continue;
            };
            let split = record.inputs.first().map(|input| input.split).unwrap_or_default();
            for shard in &record.shards {
                shards.push(Prefix {
                    prefix: self.shard_store.prefix(shard),
                    split,
                    category: shard.category.clone(),
                    ..Prefix::default()
                });
            }
            checked.skipped_rows += record.skipped_rows;
            oddities += record.oddities.unwrap_or_default();
            first_skipped = first_skipped.or(record.first_skipped);
        }
        if let Some(first) = first_skipped {
            let skipped = text::pluralize(checked.skipped_rows, "bad row");
            checked.warnings.push(format!("skipped {skipped}, the first at {first}"));
        }
        checked.warnings.extend(oddities.warnings());
        shards
    }

    /// Adds to `error` how to rebuild the dataset, if it is one of trainctl's own shards and is known to be damaged.
    fn with_remedy(&self, entry: &Prefix, error: anyhow::Error) -> anyhow::Error {
        let is_imported = self.imported_datasets.iter().any(|imported| imported.prefix == entry.prefix);
        if is_imported || user_paths::is_read_failure(&error) {
            return error;
        }
        anyhow!("{error:#}. Delete its .bin and .idx, and `trainctl prepare` will create them again")
    }

    /// Assigns the weights, and returns the manifest with its warnings, or else every problem. Call it once nothing is
    /// left to tokenize.
    pub fn manifest(
        &self,
        checked: CheckedDatasets,
        train_tokens: Option<u64>,
    ) -> Result<(Manifest, Vec<String>), Vec<anyhow::Error>> {
        let CheckedDatasets {
            mut prefixes,
            mut problems,
            is_partial,
            mut warnings,
            skipped_rows,
            counts,
            working_files,
        } = checked;
        if is_partial {
            let output = self.data.output.display();
            problems.push(anyhow!("some shards are missing from {output}; check its mount, and run this again"));
        }
        if prefixes.len() > MAX_PREFIXES {
            problems.push(anyhow!("Megatron takes at most {MAX_PREFIXES} prefixes; merge some"));
        }
        if problems.is_empty()
            && !self.data.validation.is_empty()
            && prefixes.iter().all(|prefix| prefix.split == Split::Train)
        {
            problems.push(anyhow!("the validation data has no tokens; check data.validation"));
        }
        if !problems.is_empty() {
            return Err(problems);
        }
        let categories = blend::assign_weights(&mut prefixes, &self.data.mix, train_tokens)
            .map_err(|problems| vec![anyhow!(problems)])?;
        if !self.data.mix.is_empty() && categories.iter().all(|category| category.category.is_none()) {
            warnings.push(
                "the data has no categories, so data.mix is not used and the weights follow the token counts"
                    .to_owned(),
            );
        }
        let mix_total: f64 = self.data.mix.values().sum();
        let gap = |category: &Category| {
            Some((self.data.mix.get(category.category.as_ref()?)? / mix_total - category.share).abs())
        };
        if categories.iter().filter_map(gap).any(|gap| gap > MIX_TOLERANCE) {
            warnings.push("the prefixes each hold several categories, and no weights meet data.mix; the shares shown are the real ones".to_owned());
        }
        let manifest = Manifest {
            prefixes,
            categories,
            train_tokens,
            skipped_rows,
            documents_in_both: counts.map(|counts| counts.in_both),
            duplicate_documents: counts.map_or(0, |counts| counts.duplicates),
            held_out_documents: counts.map_or(0, |counts| counts.held_out),
            skipped_split_files: self.evaluation_splits.len(),
            working_files,
        };
        Ok((manifest, warnings))
    }
}
