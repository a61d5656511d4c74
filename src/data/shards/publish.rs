//! Moves finished shards into place, and writes their records.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use tempfile::TempPath;

use super::{FORMAT, GroupRecord, InputFile, SHARDS, Shard, ShardStore, read_record};
use crate::data::convert::Converted;
use crate::data::indexed::StagedDataset;
use crate::data::manifest::Split;
use crate::data::sources::FileStamp;
use crate::sys::{disk, files};
use crate::text::digest;

/// A shard that `filter` has copied from other datasets, and that is ready to be moved into place.
pub struct SubsetShard {
    pub written: StagedDataset,
    pub split: Split,
    pub category: Option<String>,
    /// The files that its documents came from, and the temporary file with their rows.
    pub origin: Option<(Vec<InputFile>, TempPath)>,
}

impl ShardStore<'_> {
    /// Moves a tokenized group's shards and their rows into place, and then writes its record. If the process dies in
    /// between, the group is simply tokenized again.
    pub fn publish(&self, inputs: &[InputFile], mut converted: Converted, is_from_first_release: bool) -> Result<()> {
        for input in inputs {
            let path = self.workdir.join(&input.path);
            ensure!(
                FileStamp::of(&path)? == input.stamp,
                "{} changed while it was read; run this again once the file is complete",
                path.display()
            );
        }
        let path = self.record_path(&digest(&(&self.options_digest, inputs)));
        let mut shards = Vec::new();
        for (output, written) in converted.outputs.into_iter().filter(|(_, written)| written.tokens > 0) {
            let rows = converted.source_rows.remove(&output).map(|rows| (rows, self.rows_file(&path, shards.len())));
            shards.push(self.place(written, inputs[0].split, output.category.or(inputs[0].category.clone()), rows)?);
        }
        let Converted { skipped_rows, first_skipped, oddities, .. } = converted;
        let record = GroupRecord {
            format: FORMAT,
            tokenized_with: self.options_digest.clone(),
            inputs: inputs.to_vec(),
            shards,
            skipped_rows,
            first_skipped,
            oddities: Some(oddities),
            is_from_first_release,
        };
        self.write_record(&path, &record)
    }

    /// Returns the shard that [`Self::publish_subset`] stored under `key`, if it is complete.
    pub fn subset(&self, key: &str) -> Result<Option<Shard>> {
        let Some(mut record) = read_record(&self.record_path(key))? else { return Ok(None) };
        Ok(if self.are_complete(&record.shards)? { record.shards.pop() } else { None })
    }

    /// Moves a copied shard into place. It gets a record like any other, so that it is traced and cleaned up alike.
    pub fn publish_subset(&self, key: &str, subset: SubsetShard) -> Result<Shard> {
        let path = self.record_path(key);
        let (inputs, rows) = subset.origin.unzip();
        let rows = rows.map(|rows| (rows, self.rows_file(&path, 0)));
        let shard = self.place(subset.written, subset.split, subset.category, rows)?;
        let record = GroupRecord {
            format: FORMAT,
            tokenized_with: "subset".to_owned(),
            inputs: inputs.unwrap_or_default(),
            shards: vec![shard.clone()],
            skipped_rows: 0,
            first_skipped: None,
            oddities: None,
            is_from_first_release: false,
        };
        self.write_record(&path, &record).map(|()| shard)
    }

    /// Gives a finished dataset its name in `shards/`. `rows` is the temporary file of its rows, and where that goes.
    fn place(
        &self,
        written: StagedDataset,
        split: Split,
        category: Option<String>,
        rows: Option<(TempPath, PathBuf)>,
    ) -> Result<Shard> {
        files::create_dir_all(&self.rows_folder())
            .and(files::create_dir_all(&self.output.join(SHARDS)))
            .with_context(|| self.cannot_write())?;
        if let Some((rows, path)) = rows {
            disk::move_closed(&rows, &path).with_context(|| self.cannot_write())?;
            rows.keep()?;
        }
        let name = shard_name(split, category.as_deref(), written.digest.as_deref().unwrap_or_default());
        let shard = Shard { name, category, sizes: written.sizes };
        if !self.are_complete(std::slice::from_ref(&shard))? {
            written.publish(&self.prefix(&shard)).with_context(|| self.cannot_write())?;
        }
        Ok(shard)
    }

    fn write_record(&self, path: &Path, record: &GroupRecord) -> Result<()> {
        files::sync_folder(&self.rows_folder());
        let bytes = serde_json::to_vec(record)?;
        files::create_dir_all(&self.records_folder())
            .and_then(|()| files::replace_durably(path, &bytes, files::READABLE))
            .with_context(|| self.cannot_write())
    }

    fn cannot_write(&self) -> String {
        format!("cannot write to {}", self.output.display())
    }
}

/// Returns a name such as `math-0123456789abcdef_text_document`.
fn shard_name(split: Split, category: Option<&str>, digest: &str) -> String {
    let label = if split == Split::Valid { "valid" } else { category.unwrap_or("train") };
    let label: String =
        label.chars().map(|letter| if letter.is_ascii_alphanumeric() { letter } else { '_' }).take(24).collect();
    format!("{label}-{digest}_text_document")
}
