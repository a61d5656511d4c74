//! Compares documents across datasets, for `data.dedupe`, `data.holdout` and the count of documents in both splits.
//!
//! It works on tokens, so it treats shards and the datasets of other tools alike. There are three steps:
//!
//! 1. `fingerprints` hashes each document of a dataset. The hashes are stored, so a dataset is read for this only once.
//! 2. `select` decides from the hashes what becomes of each training document.
//! 3. `subset` copies the remaining documents of a dataset to a new shard, and the held-out ones to another.
//!
//! The original datasets are kept, so that a change of the options or of other files needs no tokenizing.

mod fingerprints;
mod select;
mod subset;

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

use super::indexed::{self, Dataset};
use super::manifest::{Prefix, Split};
use super::shards::{self, Shard, ShardStore};
use super::sources::FileStamp;
use super::user_paths;
use crate::config::DataConfig;
use crate::progress_sink::ProgressSink;
use crate::sys::{files, format, pages, parallel};
use crate::text::digest;
use fingerprints::Fingerprints;
pub use select::Counts;
use select::{Fate, Selection};
use subset::Subsets;

const FORMAT: u32 = 1;
/// More threads than this outrun any storage.
const MAX_THREADS: usize = 16;
/// The most memory for the set of documents that have been seen. With less, the search for copies takes more passes.
const MAX_SET_BYTES: u64 = 8 << 30;

/// The comparison of one list of datasets, with the options of `data`.
pub struct Filter<'a> {
    data: &'a DataConfig,
    store: &'a ShardStore<'a>,
    datasets: &'a [Prefix],
    /// A digest of each dataset, which changes when its files do.
    ids: Vec<String>,
}

/// The stored result of a [`Filter`].
#[derive(Serialize, Deserialize)]
pub struct Outcome {
    format: u32,
    pub counts: Counts,
    /// What is left of each dataset.
    pub remainders: Vec<Remainder>,
    /// The held-out documents. There is one shard for each integer type that the datasets have.
    pub held_out: Vec<Shard>,
}

/// What a filter has left of one dataset.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Remainder {
    Everything,
    Shard(Shard),
    Nothing,
}

/// Returns the folder that holds the fingerprints and the outcomes, each named by a digest.
pub fn folder(output: &Path) -> PathBuf {
    shards::state_folder(output).join("filter")
}

impl<'a> Filter<'a> {
    /// `datasets` must have passed their checks. Their order decides which of several copies is the first.
    pub fn new(data: &'a DataConfig, store: &'a ShardStore<'a>, datasets: &'a [Prefix]) -> Result<Self> {
        let id = |dataset: &Prefix| {
            // A shard's name has the digest of its bytes. Another tool may replace a dataset under the same name.
            let is_a_shard = shards::output_folder_of(&dataset.prefix) == Some(&data.output);
            let stamp = if is_a_shard { None } else { Some(FileStamp::of(&indexed::file_of(&dataset.prefix, "bin"))?) };
            Ok(digest(&(FORMAT, dataset.prefix.file_name(), &dataset.digest, stamp)))
        };
        Ok(Self { data, store, datasets, ids: datasets.iter().map(id).collect::<Result<_>>()? })
    }

    /// The files that save this filter from doing its work again, whether or not they exist yet.
    pub fn stored_files(&self) -> Vec<PathBuf> {
        self.ids.iter().map(|id| folder(&self.data.output).join(id)).chain([self.outcome_path()]).collect()
    }

    fn outcome_path(&self) -> PathBuf {
        let data = self.data;
        let uses: Vec<_> = self
            .datasets
            .iter()
            .map(|dataset| (dataset.split, &dataset.category, data.holdout.is_some() && self.is_in_the_mix(dataset)))
            .collect();
        folder(&data.output).join(digest(&(&self.ids, uses, data.holdout, data.dedupe)))
    }

    fn is_in_the_mix(&self, dataset: &Prefix) -> bool {
        dataset.category.as_ref().and_then(|category| self.data.mix.get(category)) != Some(&0.0)
    }

    /// Returns the result of an earlier [`Self::run`], if all of its shards are still there.
    pub fn stored_outcome(&self) -> Result<Option<Outcome>> {
        let path = self.outcome_path();
        let Some(bytes) = user_paths::read_text_file(&path)? else { return Ok(None) };
        format::refuse_newer(&path, &bytes, FORMAT)?;
        let Ok(outcome) = serde_json::from_slice::<Outcome>(&bytes) else { return Ok(None) };
        let mut shards = outcome.held_out.clone();
        for remainder in &outcome.remainders {
            if let Remainder::Shard(shard) = remainder {
                shards.push(shard.clone());
            }
        }
        let is_valid = outcome.remainders.len() == self.datasets.len() && self.store.are_complete(&shards)?;
        Ok(is_valid.then_some(outcome))
    }

    /// The tokens of the datasets that have no fingerprints yet, all of which [`Self::run`] would read.
    pub fn unread_tokens(&self) -> Result<u64> {
        let mut tokens = 0;
        for (dataset, file) in self.datasets.iter().zip(self.stored_files()) {
            tokens += if user_paths::exists(&file)? { 0 } else { dataset.tokens };
        }
        Ok(tokens)
    }

    /// Does all three steps and stores the outcome. Unfinished files are kept in `staging`.
    pub fn run(&self, staging: &Path, sink: &dyn ProgressSink) -> Result<Outcome> {
        files::create_dir_all(&folder(&self.data.output))?;
        let stored_files = self.stored_files();
        let fingerprints = self.for_each_dataset("comparing documents", sink, |position| {
            Fingerprints::of(&Dataset::open(&self.datasets[position].prefix)?, &stored_files[position], staging, sink)
        })?;

        sink.progress("comparing documents");
        let max_bytes = pages::allocatable_memory().map_or(MAX_SET_BYTES, |memory| MAX_SET_BYTES.min(memory / 4));
        let splits: Vec<Split> = self.datasets.iter().map(|dataset| dataset.split).collect();
        let scan = |position: usize, visit: &mut dyn FnMut(u128)| {
            sink.check_cancelled()?;
            fingerprints[position].for_each(visit)
        };
        let documents = self.datasets.iter().map(|dataset| dataset.documents).sum();
        let Selection { fates, mut counts } =
            select::select(&splits, &scan, self.data.holdout, self.data.dedupe, select::passes(documents, max_bytes))?;

        let subsets = Subsets::new(self.store, staging, sink)?;
        let part = |position: usize| subset::Part {
            dataset: &self.datasets[position],
            id: &self.ids[position],
            fates: &fates[position],
        };
        let all = 0..self.datasets.len();
        subsets.check_space(all.clone().map(part))?;
        let remainders =
            self.for_each_dataset("writing the filtered data", sink, |position| subsets.kept(&part(position)))?;

        // Which documents are held out does not depend on the mix, so that a new mix leaves the training shards alone.
        let has_held_out =
            |part: &subset::Part<'_>| part.fates.contains(&Fate::HeldOut) && self.is_in_the_mix(part.dataset);
        let parts: Vec<_> = all.map(part).filter(has_held_out).collect();
        counts.held_out =
            parts.iter().flat_map(|part| part.fates).filter(|fate| **fate == Fate::HeldOut).count() as u64;
        ensure!(
            self.data.holdout.is_none() || counts.held_out > 0,
            "data.holdout is too small to take any document of the categories in use; raise it"
        );
        let outcome = Outcome { format: FORMAT, counts, remainders, held_out: subsets.held_out(&parts)? };
        files::replace_durably(&self.outcome_path(), &serde_json::to_vec(&outcome)?, files::READABLE)?;
        Ok(outcome)
    }

    /// Calls `work` with the position of each dataset, on several threads.
    fn for_each_dataset<T: Send>(
        &self,
        activity: &str,
        sink: &dyn ProgressSink,
        work: impl Fn(usize) -> Result<T> + Sync,
    ) -> Result<Vec<T>> {
        let positions: Vec<usize> = (0..self.datasets.len()).collect();
        let threads = self.data.workers.unwrap_or_else(parallel::cores).min(MAX_THREADS);
        let work = |(): &mut (), position: &usize| {
            sink.check_cancelled()?;
            sink.progress(&format!("{activity}: dataset {} of {}", position + 1, positions.len()));
            work(*position)
        };
        parallel::map(&positions, threads, || (), work).into_iter().collect()
    }
}
