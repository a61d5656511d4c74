//! Where a Megatron job stands in each of its datasets, and what follows from that: the epochs so far, and what a new
//! mix would repeat and skip.
//!
//! The probe's `trainctl_blend.py` makes a state for each attempt, from that of the attempt before. The figures here
//! take each dataset to get exactly its weight, which is true to within a sample or two.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::config::DatasetContent;

pub const FORMAT: u32 = 1;
/// Megatron builds each dataset of a blend for this many times the samples that its weight calls for.
const SURPLUS: f64 = 1.005;

/// The order in which one attempt reads its data.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct DataState {
    format: u32,
    /// How many steps had been trained when the attempt began, and how many samples had been read.
    first_step: u64,
    first_sample: u64,
    /// The batches of all steps from there on.
    batches: Vec<Batches>,
    /// The length of the whole run.
    total_samples: u64,
    sequence_length: u64,
    /// The other settings that decide the order of a dataset's samples.
    shuffle: String,
    /// The sample from which the weights apply. It is 0 in Megatron's own order.
    start: u64,
    /// Whether `data.on_change = "continue"` has replaced Megatron's own order.
    pub is_continued: bool,
    datasets: Vec<DatasetState>,
    /// Why the job does not continue although it was asked to.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub warning: Option<String>,
}

/// Consecutive steps that have the same global batch size.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Batches {
    pub steps: u64,
    pub size: u64,
}

/// One dataset that the run reads, or has read.
#[derive(Clone, Debug, Serialize, Deserialize)]
struct DatasetState {
    /// The prefix as the job was given it, and with its links resolved.
    path: PathBuf,
    prefix: PathBuf,
    /// The sizes of its `.bin` and `.idx` files, in bytes.
    sizes: [u64; 2],
    /// The tokens of one epoch.
    tokens: u64,
    /// The number of samples that Megatron's index was built for. It decides how many epochs are shuffled together.
    built_for: u64,
    /// The weight that the job was given, and the one that applies. Both are 0 for a dataset that has left the mix.
    share: f64,
    weight: f64,
    /// The position in the dataset's order at the sample `start`.
    offset: u64,
    /// How many more samples have been read than that position shows, because the job once jumped back or ahead.
    excess: i64,
}

/// How much of one category the run has read.
#[derive(Debug, PartialEq, Serialize)]
pub struct CategoryProgress {
    pub category: Option<String>,
    /// The tokens that have been read, counting repeats.
    pub tokens: u64,
    pub epochs: f64,
}

/// What Megatron's own order would do after a change of the blend, in tokens.
#[derive(Debug, Default, PartialEq)]
pub struct Disruption {
    pub repeated: u64,
    pub skipped: u64,
}

/// Returns the first sample of the step that comes `steps` steps after the one that begins at `sample`, and the size
/// of its batch. The size is `None` just past the last of `batches`.
pub fn batch_after(batches: &[Batches], mut sample: u64, mut steps: u64) -> Option<(u64, Option<u64>)> {
    for batch in batches {
        sample = sample.checked_add(steps.min(batch.steps).checked_mul(batch.size)?)?;
        if steps < batch.steps {
            return Some((sample, Some(batch.size)));
        }
        steps -= batch.steps;
    }
    (steps == 0).then_some((sample, None))
}

impl DataState {
    /// How many samples have been read after `step`. Returns `None` if this attempt does not cover that step.
    pub fn sample_after(&self, step: u64) -> Option<u64> {
        Some(batch_after(&self.batches, self.first_sample, step.checked_sub(self.first_step)?)?.0)
    }

    /// The position in a dataset's order, once the run has read `sample` samples.
    fn position(&self, dataset: &DatasetState, sample: u64) -> f64 {
        dataset.offset as f64 + (dataset.weight * sample.saturating_sub(self.start) as f64).round()
    }

    /// Finds each of `prefixes` among the datasets. One that has been moved is known by its name.
    fn find<'a>(&self, prefixes: impl Iterator<Item = &'a Path> + Clone) -> Vec<Option<&DatasetState>> {
        // A replaced dataset comes after the one that took its place, so the first with each path is the one to keep.
        let mut by_path: BTreeMap<&Path, _> = self.datasets.iter().rev().map(|old| (&*old.prefix, old)).collect();
        let exact: Vec<_> = prefixes.clone().map(|prefix| by_path.remove(prefix)).collect();
        let mut by_name: BTreeMap<_, _> = by_path.into_values().map(|old| (old.prefix.file_name(), old)).collect();
        exact
            .into_iter()
            .zip(prefixes)
            .map(|(old, prefix)| old.or_else(|| by_name.remove(&prefix.file_name())))
            .collect()
    }

    /// How much of each category has been read after `step`.
    pub fn progress(&self, contents: &[DatasetContent], step: u64) -> Option<Vec<CategoryProgress>> {
        let sample = self.sample_after(step)?;
        // The tokens read, and the tokens of one epoch.
        let mut totals: BTreeMap<&Option<String>, (f64, f64)> = BTreeMap::new();
        for (content, found) in contents.iter().zip(self.find(contents.iter().map(|content| &*content.prefix))) {
            let samples = found.map_or(0.0, |dataset| self.position(dataset, sample) + dataset.excess as f64);
            let epoch = found.map_or(content.total_tokens(), |dataset| dataset.tokens);
            for (category, tokens) in &content.tokens {
                let fraction = *tokens as f64 / content.total_tokens().max(1) as f64;
                let total = totals.entry(category).or_default();
                total.0 += fraction * samples.max(0.0) * self.sequence_length as f64;
                total.1 += fraction * epoch as f64;
            }
        }
        let progress = |(category, (read, epoch)): (&Option<String>, (f64, f64))| CategoryProgress {
            category: category.clone(),
            tokens: whole(read),
            epochs: read / epoch.max(1.0),
        };
        Some(totals.into_iter().map(progress).collect())
    }

    /// What would happen if the job resumed after `step` with these weights and prefixes, in Megatron's own order.
    pub fn disruption(&self, blend: &[(f64, PathBuf)], step: u64) -> Option<Disruption> {
        let sample = self.sample_after(step)?;
        let all_weights: f64 = blend.iter().map(|(weight, _)| weight).sum();
        let surplus = if blend.len() > 1 { SURPLUS } else { 1.0 };
        let (mut repeated, mut skipped) = (0.0, 0.0);
        for ((weight, _), found) in blend.iter().zip(self.find(blend.iter().map(|(_, prefix)| &**prefix))) {
            let [resumes_at, ends_at] =
                [sample, self.total_samples.max(sample)].map(|sample| (weight / all_weights * sample as f64).round());
            let Some(dataset) = found else {
                skipped += resumes_at;
                continue;
            };
            let reached = self.position(dataset, sample);
            let epoch = (dataset.tokens as f64 / self.sequence_length.max(1) as f64).max(1.0);
            let epochs_for = |samples: f64| (samples / epoch).ceil().max(1.0);
            if epochs_for(ends_at * surplus) == epochs_for(dataset.built_for as f64) {
                repeated += (reached.min(ends_at) - resumes_at).max(0.0);
                skipped += (resumes_at - reached).max(0.0);
            } else {
                // For another number of epochs, Megatron shuffles the dataset anew, so what has been read is scattered.
                repeated += reached.min(epoch) * ((ends_at - resumes_at) / epoch).min(1.0);
                skipped += resumes_at.min(epoch) * (1.0 - reached / epoch).max(0.0);
            }
        }
        let [repeated, skipped] = [repeated, skipped].map(|samples| whole(samples * self.sequence_length as f64));
        Some(Disruption { repeated, skipped })
    }

    /// The tokens that were read by `step` from datasets that are gone, if new ones have come. Their documents may be
    /// in the new ones, as they are after a source has been edited.
    pub fn tokens_of_replaced_datasets(&self, contents: &[DatasetContent], step: u64) -> Option<u64> {
        let sample = self.sample_after(step)?;
        let found = self.find(contents.iter().map(|content| &*content.prefix));
        if found.iter().all(Option::is_some) {
            return None;
        }
        let remaining: Vec<&PathBuf> = found.iter().flatten().map(|dataset| &dataset.prefix).collect();
        let gone = self.datasets.iter().filter(|dataset| dataset.share > 0.0 && !remaining.contains(&&dataset.prefix));
        let samples: f64 = gone.map(|dataset| self.position(dataset, sample)).sum();
        Some(whole(samples * self.sequence_length as f64)).filter(|tokens| *tokens > 0)
    }
}

#[expect(clippy::cast_possible_truncation, clippy::cast_sign_loss, reason = "the cast saturates")]
fn whole(number: f64) -> u64 {
    number.round() as u64
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    /// A run of 100 samples of 10 tokens, with two datasets of `tokens` each that have the weights 0.7 and 0.3.
    fn state(tokens: u64) -> DataState {
        let dataset = |name: &str, weight: f64, built_for: u64| {
            json!({
                "path": name, "prefix": format!("/data/{name}"), "sizes": [1, 1], "tokens": tokens,
                "built_for": built_for, "share": weight, "weight": weight, "offset": 0, "excess": 0,
            })
        };
        let state = json!({
            "format": 1, "first_step": 5, "first_sample": 20, "batches": [{ "steps": 20, "size": 4 }],
            "total_samples": 100, "sequence_length": 10, "shuffle": "", "start": 0, "is_continued": false,
            "datasets": [dataset("a", 0.7, 71), dataset("b", 0.3, 31)],
        });
        serde_json::from_value(state).unwrap()
    }

    fn contents(names: &[&str]) -> Vec<DatasetContent> {
        let content = |name: &&str| DatasetContent {
            prefix: Path::new("/moved").join(name),
            tokens: vec![(Some((*name).to_owned()), 1000)],
        };
        names.iter().map(content).collect()
    }

    #[test]
    fn a_new_mix_repeats_and_skips_the_difference_between_the_two_positions() {
        let after_step_10 = |tokens, blend: &[(f64, &str)]| {
            let blend: Vec<_> = blend.iter().map(|(weight, name)| (*weight, Path::new("/data").join(name))).collect();
            state(tokens).disruption(&blend, 10).map(|found| (found.repeated, found.skipped))
        };
        assert_eq!(after_step_10(1000, &[(0.7, "a"), (0.3, "b")]), Some((0, 0)));
        assert_eq!(after_step_10(1000, &[(0.3, "a"), (0.7, "b")]), Some((160, 160)));
        // The run ends before `a` has come back to where it was.
        assert_eq!(after_step_10(1000, &[(1.0, "a"), (3.0, "b"), (6.0, "new")]), Some((60, 240)));
        // Both datasets need another number of epochs.
        assert_eq!(after_step_10(500, &[(0.3, "a"), (0.7, "b")]), Some((202, 266)));
    }

    #[test]
    fn epochs_are_known_for_the_steps_of_the_attempt() {
        let epochs = |step| {
            let progress = state(1000).progress(&contents(&["a", "b", "unused"]), step)?;
            Some(progress.iter().map(|category| category.epochs).collect::<Vec<_>>())
        };
        assert_eq!([epochs(10), epochs(25)], [Some(vec![0.28, 0.12, 0.0]), Some(vec![0.7, 0.3, 0.0])]);
        assert_eq!([epochs(4), epochs(26), epochs(u64::MAX)], [None, None, None]);
    }

    #[test]
    fn a_dataset_counts_as_replaced_only_if_another_has_come() {
        let replaced = |names: &[&str]| state(1000).tokens_of_replaced_datasets(&contents(names), 10);
        assert_eq!([replaced(&["a", "c"]), replaced(&["a"]), replaced(&["a", "b", "c"])], [Some(120), None, None]);
    }
}
