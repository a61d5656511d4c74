//! Copies chosen documents of datasets to new shards, with their source rows.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use bytesize::ByteSize;

use super::Remainder;
use super::fingerprints::{CANCEL_INTERVAL, READ_AHEAD};
use super::select::Fate;
use crate::data::indexed::{self, Dataset, Documents, Writer};
use crate::data::manifest::{Prefix, Split};
use crate::data::shards::{InputFile, Shard, ShardOrigin, ShardStore, SubsetShard};
use crate::data::user_paths;
use crate::progress_sink::ProgressSink;
use crate::sys::disk;
use crate::text::digest;

/// One dataset, and what becomes of its documents.
pub struct Part<'a> {
    pub dataset: &'a Prefix,
    pub id: &'a str,
    pub fates: &'a [Fate],
}

impl Part<'_> {
    fn is_whole(&self) -> bool {
        self.fates.iter().all(|fate| *fate == Fate::Kept)
    }

    /// Identifies the documents that have the fate `wanted`.
    fn key(&self, wanted: Fate) -> String {
        let chosen: Vec<u8> = self.fates.iter().map(|fate| u8::from(*fate == wanted)).collect();
        digest(&(self.id, &self.dataset.category, blake3::hash(&chosen).as_bytes()))
    }

    fn has(&self, index: u64, wanted: Fate) -> bool {
        usize::try_from(index).is_ok_and(|index| self.fates.get(index) == Some(&wanted))
    }
}

/// Writes the shards of one filter. A shard that exists already is not written again.
pub struct Subsets<'a> {
    store: &'a ShardStore<'a>,
    origins: Vec<ShardOrigin>,
    staging: &'a Path,
    sink: &'a dyn ProgressSink,
}

impl<'a> Subsets<'a> {
    pub fn new(store: &'a ShardStore<'a>, staging: &'a Path, sink: &'a dyn ProgressSink) -> Result<Self> {
        Ok(Self { store, origins: store.origins()?, staging, sink })
    }

    /// Fails unless there is room for what [`Self::kept`] has yet to write.
    pub fn check_space<'p>(&self, parts: impl Iterator<Item = Part<'p>>) -> Result<()> {
        let mut needed = 0;
        for part in parts.filter(|part| !part.is_whole()) {
            if self.store.subset(&part.key(Fate::Kept))?.is_none() {
                let size = user_paths::size(&indexed::file_of(&part.dataset.prefix, "bin"))?.unwrap_or(0);
                let kept = part.fates.iter().filter(|fate| **fate == Fate::Kept).count();
                needed += size / part.fates.len() as u64 * kept as u64;
            }
        }
        let free = disk::free_space(self.staging).ok().flatten().map_or(u64::MAX, |(bytes, _)| bytes);
        let place = self.store.output.display();
        let [needed, free] = [needed, free].map(ByteSize);
        ensure!(
            needed <= free,
            "the filtered data will take about {needed}, and {place} has {free} free; free some space"
        );
        Ok(())
    }

    /// Returns what stays in the training data.
    pub fn kept(&self, part: &Part<'_>) -> Result<Remainder> {
        if part.is_whole() {
            return Ok(Remainder::Everything);
        }
        let key = part.key(Fate::Kept);
        if let Some(shard) = self.store.subset(&key)? {
            return Ok(Remainder::Shard(shard));
        }
        let dataset = Dataset::open(&part.dataset.prefix)?;
        let mut writer = Writer::new(self.staging, dataset.dtype, true)?;
        self.copy(&dataset, part, Fate::Kept, &mut writer)?;
        let written = writer.finish()?;
        if written.tokens == 0 {
            return Ok(Remainder::Nothing);
        }
        let mut shard =
            SubsetShard { written, split: Split::Train, category: part.dataset.category.clone(), origin: None };
        let is_unchanged = |input: &InputFile| input.is_unchanged(self.store.workdir);
        if let Some((origin, rows)) = ShardOrigin::rows_of(&self.origins, &dataset, is_unchanged)? {
            let kept_rows = rows.copy(self.staging, |index| part.has(index, Fate::Kept))?;
            shard.origin = Some((origin.inputs.to_vec(), kept_rows));
        }
        self.store.publish_subset(&key, shard).map(Remainder::Shard)
    }

    /// Collects the held-out documents of all `parts`.
    pub fn held_out(&self, parts: &[Part<'_>]) -> Result<Vec<Shard>> {
        let mut by_dtype = Vec::new();
        for part in parts {
            by_dtype.push((Dataset::open(&part.dataset.prefix)?.dtype, part));
        }
        by_dtype.sort_by_key(|(dtype, _)| dtype.name);
        let mut shards = Vec::new();
        for alike in by_dtype.chunk_by(|a, b| a.0 == b.0) {
            let keys: Vec<String> = alike.iter().map(|(_, part)| part.key(Fate::HeldOut)).collect();
            let key = digest(&keys);
            if let Some(shard) = self.store.subset(&key)? {
                shards.push(shard);
                continue;
            }
            let mut writer = Writer::new(self.staging, alike[0].0, true)?;
            for (_, part) in alike {
                self.copy(&Dataset::open(&part.dataset.prefix)?, part, Fate::HeldOut, &mut writer)?;
            }
            let shard = SubsetShard { written: writer.finish()?, split: Split::Valid, category: None, origin: None };
            shards.push(self.store.publish_subset(&key, shard)?);
        }
        Ok(shards)
    }

    fn copy(&self, dataset: &Dataset, part: &Part<'_>, wanted: Fate, writer: &mut Writer) -> Result<()> {
        let cannot_write = || format!("cannot write to {}; check its free space", self.store.output.display());
        let mut batch = Documents::default();
        dataset.scan(
            if wanted == Fate::Kept { READ_AHEAD } else { 0 },
            |index| part.has(index, wanted),
            |document| {
                batch.push_raw(&document)?;
                if batch.size_on_disk() >= READ_AHEAD || document.index % CANCEL_INTERVAL == 0 {
                    self.sink.check_cancelled()?;
                    writer.append(&std::mem::take(&mut batch)).with_context(cannot_write)?;
                }
                Ok(())
            },
        )?;
        writer.append(&batch).with_context(cannot_write)
    }
}
