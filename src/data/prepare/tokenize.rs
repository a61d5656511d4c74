//! Tokenizes the groups of input files that have no shards yet, on one machine or on several.

use std::fs::File;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use anyhow::{Context, Result};

use super::DataPlan;
use crate::data::convert::{self, Conversion, ConvertOptions, Sampling};
use crate::data::shards::{self, Group, InputFile};
use crate::data::{StagingDir, Tokenizer, user_paths};
use crate::progress_sink::ProgressSink;
use crate::sys::{files, lock};

/// One machine's share of the work, as given by `prepare --shard I/N`. It takes every Nth group of files.
#[derive(Clone, Copy)]
pub struct WorkShare {
    /// Counted from 0.
    index: usize,
    machines: usize,
}

impl FromStr for WorkShare {
    type Err = String;

    /// `N/N` means the same as `0/N`, so that the tasks of a job array may count from 0 or from 1.
    fn from_str(text: &str) -> Result<Self, String> {
        if let Some((index, machines)) = text.split_once('/')
            && let (Ok(index), Ok(machines)) = (index.trim().parse::<usize>(), machines.trim().parse::<usize>())
            && machines > 0
            && index <= machines
        {
            return Ok(Self { index: index % machines, machines });
        }
        Err("write it as I/N, such as 0/4".to_owned())
    }
}

/// A group of input files that has not been tokenized.
pub struct PendingGroup {
    /// Its position among all groups, finished or not, which is the same on every machine.
    position: usize,
    inputs: Vec<InputFile>,
}

/// How the lock on the output folder is held.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum LockMode {
    Shared,
    Exclusive,
}

impl DataPlan<'_> {
    /// Returns the groups of files that still have to be tokenized.
    pub fn pending_groups(&self) -> Result<Vec<PendingGroup>> {
        let mut pending = Vec::new();
        for (position, group) in self.shard_store.groups(&self.inputs)?.into_iter().enumerate() {
            if let Group::Pending(inputs) = group {
                pending.push(PendingGroup { position, inputs });
            }
        }
        Ok(pending)
    }

    /// Checks the tokenizer, the first rows of some files and the free space, without writing anything.
    pub fn precheck(&self) -> Result<()> {
        let existing_folder = user_paths::nearest_existing(&self.data.output)?;
        let pending = self.pending_groups()?;
        let tokenizer = self.load_tokenizer()?;
        let options = self.convert_options(&tokenizer, existing_folder)?;
        convert::precheck(&self.conversions(&pending), &options, Sampling::Always)?;
        Ok(())
    }

    /// Tokenizes the pending groups, or only this machine's `part` of them. Returns how many files it tokenized.
    pub fn convert(&self, part: Option<WorkShare>, sink: &dyn ProgressSink) -> Result<usize> {
        if self.pending_groups()?.is_empty() {
            // Remove what a killed `prepare` left behind. Errors are ignored, because finished data may be read-only.
            if self.staging_root().exists()
                && let Ok(staging) = StagingDir::open(&self.staging_root())
            {
                let _ = staging.others();
            }
            return Ok(0);
        }
        // Different parts run at the same time. A whole `prepare` runs alone.
        let (mode, part_name) = match part {
            Some(WorkShare { index, machines }) => (LockMode::Shared, format!("{index}-of-{machines}")),
            None => (LockMode::Exclusive, "all".to_owned()),
        };
        let _locks = (self.lock("prepare", mode, sink)?, self.lock(&part_name, LockMode::Exclusive, sink)?);
        let staging = self.open_staging()?;
        let others = staging.others()?;

        // Another process may have finished some groups while this one waited for the locks.
        let mut pending = self.pending_groups()?;
        if let Some(WorkShare { index, machines }) = part {
            pending.retain(|group| group.position % machines == index);
        }
        if pending.is_empty() {
            return Ok(0);
        }
        // Two processes produce identical shards, so doing the same work twice costs only time.
        if part.is_none()
            && let Some(other) = others.first()
        {
            sink.note(&format!("note: {} may be preparing the same data; its work is left alone", other.describe()));
        }
        let tokenizer = self.load_tokenizer()?;
        let options = self.convert_options(&tokenizer, staging.path())?;
        if let Some(note) = tokenizer.slowness() {
            sink.note(&note);
        }
        let publish = |index: usize, converted| {
            let inputs = &pending[index].inputs;
            self.shard_store.publish(inputs, converted, inputs.iter().any(|input| self.is_from_first_release(input)))
        };
        convert::convert(&self.conversions(&pending), &options, sink, &publish)?;
        Ok(pending.iter().map(|group| group.inputs.len()).sum())
    }

    pub(super) fn load_tokenizer(&self) -> Result<Tokenizer> {
        Tokenizer::load(self.data.tokenizer.as_ref().context("there is no data.tokenizer")?)
    }

    fn convert_options<'a>(&self, tokenizer: &'a Tokenizer, staging: &'a Path) -> Result<ConvertOptions<'a>> {
        let data = self.data;
        let eod =
            if data.append_eod { Some(tokenizer.eod_id(data.eod_token.as_deref(), "data.eod_token")?) } else { None };
        Ok(ConvertOptions {
            tokenizer,
            dtype: tokenizer.dtype(),
            add_special_tokens: data.add_special_tokens,
            eod,
            skip_bad_rows: data.skip_bad_rows,
            skip_option: "data.skip_bad_rows = true",
            text_option: "data.text_column",
            workers: data.workers,
            staging,
            with_digest: true,
            with_source_rows: true,
        })
    }

    fn conversions(&self, groups: &[PendingGroup]) -> Vec<Conversion> {
        let category_column = self.data.category_column.as_ref();
        groups
            .iter()
            .map(|group| self.shard_store.conversion(&group.inputs, &self.data.text_column, category_column))
            .collect()
    }

    /// The folder that holds the staging folder of every process that works on this output.
    fn staging_root(&self) -> PathBuf {
        shards::state_folder(&self.data.output).join("work")
    }

    pub fn open_staging(&self) -> Result<StagingDir> {
        StagingDir::open(&self.staging_root()).with_context(|| self.cannot_write())
    }

    /// Waits for the lock `name`. Returns `None` if locking is impossible. The work then goes on without it, because
    /// the lock only prevents duplicate work.
    pub(super) fn lock(&self, name: &str, mode: LockMode, sink: &dyn ProgressSink) -> Result<Option<File>> {
        let folder = shards::state_folder(&self.data.output);
        files::create_dir_all(&folder).with_context(|| self.cannot_write())?;
        let keep_waiting = |holder: &str| {
            sink.progress(&format!("waiting for {holder}, which is preparing {}", self.data.output.display()));
            !sink.is_cancelled()
        };
        let lock = match lock::wait_for(&folder.join(format!("{name}.lock")), mode == LockMode::Shared, keep_waiting) {
            // The lock file belongs to another user.
            Err(error) if error.kind() == ErrorKind::PermissionDenied => None,
            lock => lock.with_context(|| self.cannot_write())?,
        };
        sink.check_cancelled()?;
        Ok(lock)
    }

    pub(super) fn cannot_write(&self) -> String {
        format!("cannot write to {}; make it writable, or set data.output", self.data.output.display())
    }
}
