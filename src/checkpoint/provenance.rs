//! Records what each attempt ran, and finds the attempt that wrote a checkpoint.
//!
//! The records are `provenance/ATTEMPT.json` in the state folder, so they outlast `.runtime/`. They are written only by
//! the attempt that owns the checkpoint folder, and need no lock.
//!
//! Nothing is recorded when a checkpoint is saved, because no supervisor may be running then. Instead, a record says
//! from when until when its attempt could write, by the clock of the checkpoints' own file system. A checkpoint belongs
//! to the attempt in whose time its weights were written. That stays true when it is set aside and put back, and it
//! changes when the step is saved again.

use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::folder::CheckpointFolder;
use super::inspect::examination;
use super::inspect::inventory::Inventory;
use super::listing::Listing;
use super::records;
use crate::code::{Redactor, Repository, Version};
use crate::config::{CommandLine, Config, placeholders};
use crate::domain::data_state::DataState;
use crate::domain::health::{CheckpointDir, CheckpointKind};
use crate::store::{owner, state_dir};
use crate::sys::reading::{self, ReadError};
use crate::sys::{files, network_fs};
use crate::text;

const SUBFOLDER: &str = "provenance";
/// How far the clock of a network file system may be ahead of the clock that timed the job's exit.
const MAX_CLOCK_SKEW: Duration = Duration::from_secs(300);
/// How many of the highest steps are looked at to find an attempt's last save.
const LAST_SAVES: usize = 2;

/// What one attempt ran. It holds no secrets, and what is not known is `None`.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Provenance {
    /// The attempt's id, which unlike its number is unique.
    pub id: String,
    pub run: String,
    pub attempt: u32,
    /// trainctl did not launch the job.
    pub attached: bool,
    /// The step that it resumed from. It cannot have saved an earlier one.
    pub resumed_from: Option<u64>,
    pub began: Timestamp,
    /// It wrote no checkpoint after this. `None` until it has been cleaned up.
    pub ended: Option<Timestamp>,
    pub commit: Option<String>,
    pub repositories: Vec<Repository>,
    /// See [`Version::digest`].
    pub code_digest: Option<String>,
    /// The name of the file beside this record that holds the uncommitted diff.
    pub diff: Option<String>,
    /// It ran a copy of the code.
    pub frozen: bool,
    /// Files that could not be frozen, and that it ran as they had been edited since the copy was made.
    pub edited: Vec<String>,
    pub image: Option<String>,
    pub image_id: Option<String>,
    /// The job's own arguments, with their placeholders filled in.
    pub args: Vec<String>,
    /// The whole command line.
    pub command: Vec<String>,
    /// The training data that `[data]` gave it.
    pub blend: Option<Vec<Dataset>>,
    pub blend_digest: Option<String>,
    /// It had `data.on_change = "continue"`.
    pub continues_data: bool,
    /// The order in which it read its data. It is added once the attempt has ended.
    pub data_state: Option<DataState>,
}

/// One dataset of a blend.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Dataset {
    pub prefix: PathBuf,
    /// `None` if Megatron weighs the datasets by their sizes.
    pub weight: Option<f64>,
}

impl Dataset {
    /// The training data of a config whose `[data]` has been prepared.
    pub fn all_of(config: &Config) -> Option<Vec<Self>> {
        let train = &config.blend.as_ref()?.train;
        Some(train.iter().map(|(weight, prefix)| Self { prefix: prefix.clone(), weight: Some(*weight) }).collect())
    }
}

impl Provenance {
    /// Fills in what the config says: the command line and the blend.
    pub fn of_config(config: &Config) -> Self {
        let redactor = Redactor::for_run(config);
        let shown = config.without_secrets();
        let args = shown.job.args.iter().flat_map(|arg| placeholders::expand_argument(&shown, &arg.0)).flatten();
        Self {
            run: config.name.clone(),
            args: redactor.arguments(&args.collect::<Vec<_>>()),
            command: redactor.arguments(&CommandLine::of(&shown).map(|line| line.argv).unwrap_or_default()),
            blend: Dataset::all_of(config),
            blend_digest: config.blend.as_ref().map(|blend| blend.digest.clone()),
            continues_data: config.continues_data(),
            ..Self::default()
        }
    }

    /// Whether the code had uncommitted changes, in any of its repositories.
    pub fn is_dirty(&self) -> Option<bool> {
        let states = || self.repositories.iter().map(|repository| repository.dirty);
        if states().any(|dirty| dirty == Some(true)) || (self.commit.is_some() && !self.edited.is_empty()) {
            return Some(true);
        }
        (self.commit.is_some() && states().all(|dirty| dirty.is_some())).then_some(false)
    }

    pub fn diff_path(&self, folder: &CheckpointFolder) -> Option<PathBuf> {
        Some(folder.state_dir.join(SUBFOLDER).join(Path::new(self.diff.as_ref()?).file_name()?))
    }
}

/// Stores the record of an attempt that is about to be launched, or with `began`, of one that is running already.
pub fn begin(
    folder: &CheckpointFolder,
    mut record: Provenance,
    code: Option<&Version>,
    began: Option<Timestamp>,
) -> Result<()> {
    let subfolder = folder.state_dir.join(SUBFOLDER);
    records::ensure_subfolder(folder, &subfolder)?;
    if let Some(code) = code {
        record.commit.clone_from(&code.commit);
        record.repositories.clone_from(&code.repositories);
        record.code_digest = Some(code.digest.clone());
        // Attempts with the same diff share its file. It is private, in case it has a secret that was not recognised.
        record.diff = (!code.diff.is_empty()).then(|| format!("{}.diff", text::digest(&code.diff)));
        if let Some(path) = record.diff_path(folder) {
            write(folder, &path, code.diff.as_bytes(), files::PRIVATE)?;
        }
    }
    record.began = match began {
        Some(began) => began,
        None => file_system_time(&subfolder).with_context(|| folder.unwritable_message())?,
    };
    store(folder, &record)
}

/// Records that the attempt will write no more.
pub fn end(folder: &CheckpointFolder, attempt: LatestAttempt) -> Result<()> {
    let Some(mut record) = load(folder, &attempt.id)?.filter(|record| record.ended.is_none()) else { return Ok(()) };
    record.ended = Some(last_possible_write(folder, attempt.exited_at)?.unwrap_or(record.began));
    record.data_state = attempt.data_state;
    store(folder, &record)
}

/// Stores a record that came with a copy, unless the folder has one of the same attempt. `copied_at` ends its time.
pub(super) fn restore(folder: &CheckpointFolder, mut record: Provenance, copied_at: Timestamp) -> Result<()> {
    let end = Some(record.ended.unwrap_or(copied_at));
    match load(folder, &record.id)? {
        Some(known) if known.ended.is_none() || known.ended >= end => return Ok(()),
        // An earlier copy ended the same attempt's time too soon for this one.
        Some(known) => record = Provenance { data_state: known.data_state.or(record.data_state), ..known },
        // The diff is private, so it is not copied.
        None => record.diff = None,
    }
    record.ended = end;
    let subfolder = folder.state_dir.join(SUBFOLDER);
    records::ensure_subfolder(folder, &subfolder)?;
    store(folder, &record)
}

pub fn load(folder: &CheckpointFolder, attempt_id: &str) -> Result<Option<Provenance>> {
    records::load(&path(folder, attempt_id))
}

/// The run's latest attempt, whose record may not have an end yet.
pub struct LatestAttempt {
    pub id: String,
    /// When its job is known to have exited.
    pub exited_at: Option<Timestamp>,
    pub data_state: Option<DataState>,
}

/// Reads the record of every attempt, in no particular order.
pub fn load_all(folder: &CheckpointFolder) -> Result<Vec<Provenance>> {
    let mut records = Vec::new();
    for name in state_dir::names_in(&folder.state_dir.join(SUBFOLDER))? {
        if let Some(id) = name.strip_suffix(".json") {
            records.extend(load(folder, id)?);
        }
    }
    Ok(records)
}

/// The record of the attempt that wrote `checkpoint`. `None` if no recorded attempt did.
pub fn writer_of(
    folder: &CheckpointFolder,
    checkpoint: &CheckpointDir,
    latest: Option<&LatestAttempt>,
) -> Result<Option<Provenance>> {
    let Some(written) = weights_written_at(folder, checkpoint)? else { return Ok(None) };
    let holder = owner::holder(&folder.state_dir)?.map(|owner| owner.attempt);
    let mut writers = Vec::new();
    for mut record in load_all(folder)? {
        let latest = latest.filter(|latest| latest.id == record.id);
        record.data_state = record.data_state.or_else(|| latest?.data_state.clone());
        let was_still_running = match (record.ended, latest) {
            (Some(ended), _) => written <= ended,
            (None, Some(LatestAttempt { exited_at: None, .. })) => true,
            (None, Some(latest)) => Some(written) <= last_possible_write(folder, latest.exited_at)?,
            // If it has lost the folder without an end being recorded, anything may have written there since.
            (None, None) => holder.as_ref() == Some(&record.id),
        };
        if record.began <= written && was_still_running && record.resumed_from <= Some(checkpoint.step) {
            writers.push(record);
        }
    }
    writers
        .into_iter()
        .max_by_key(|record| (record.began, record.attempt))
        .map(|writer| with_data_state(folder, writer))
        .transpose()
}

/// The record of the attempt that wrote the regular checkpoint of `step`, before the launch of the next one.
///
/// An attempt whose host was lost has no recorded end. Unlike [`writer_of`], this takes the latest such attempt to have
/// written a checkpoint that no other did.
pub fn writer_of_step(folder: &CheckpointFolder, step: u64) -> Result<Option<Provenance>> {
    let listing = Listing::of_kind(folder, CheckpointKind::Persistent)?;
    let Some(checkpoint) = listing.checkpoints.iter().find(|checkpoint| checkpoint.step == step) else {
        return Ok(None);
    };
    if let Some(writer) = writer_of(folder, checkpoint, None)? {
        return Ok(Some(writer));
    }
    let written = weights_written_at(folder, checkpoint)?;
    let before = load_all(folder)?.into_iter().filter(|record| Some(record.began) <= written);
    let latest = before.max_by_key(|record| record.began);
    let unended = latest.filter(|record| record.ended.is_none() && record.resumed_from < Some(step));
    unended.map(|writer| with_data_state(folder, writer)).transpose()
}

/// Stores the data state of an attempt that is still running, so that it survives the loss of `.runtime/`.
///
/// It has a file of its own, because another thread may be ending the attempt's record.
pub fn store_data_state(folder: &CheckpointFolder, attempt_id: &str, state: &DataState) -> Result<()> {
    write(folder, &data_state_path(folder, attempt_id), &serde_json::to_vec(state)?, files::READABLE)
}

fn with_data_state(folder: &CheckpointFolder, mut record: Provenance) -> Result<Provenance> {
    if record.continues_data && record.data_state.is_none() {
        record.data_state = records::load(&data_state_path(folder, &record.id))?;
    }
    Ok(record)
}

fn data_state_path(folder: &CheckpointFolder, attempt_id: &str) -> PathBuf {
    path(folder, attempt_id).with_extension("data-state")
}

/// When the last of a checkpoint's weights were written. Its checksums remember that, even after a copy or a `touch`.
fn weights_written_at(folder: &CheckpointFolder, checkpoint: &CheckpointDir) -> Result<Option<Timestamp>> {
    let examination = examination::examine(folder, checkpoint, None);
    if let Some(error) = examination.contents.as_ref().err().and_then(super::flaw::transient_read_error) {
        return Err(error.into());
    }
    let weights = examination.contents.map(|contents| contents.weights).unwrap_or_default();
    let counts = |name: &String| weights.is_empty() || weights.contains(name);
    let newest = match &examination.checksums {
        Some(record) => {
            let times = record.files.iter().filter(|file| counts(&file.name)).map(|file| file.modified);
            times.max().and_then(|(seconds, nanos)| {
                SystemTime::UNIX_EPOCH.checked_add(Duration::from_secs(seconds) + Duration::from_nanos(nanos.into()))
            })
        }
        None => examination.inventory.files.iter().filter(|file| counts(&file.name)).map(|file| file.modified).max(),
    };
    Ok(newest.and_then(|time| time.try_into().ok()))
}

/// The latest time that a file of a job which has ended can bear. It errs on the early side, since something other
/// than trainctl may write to the folder afterwards.
fn last_possible_write(folder: &CheckpointFolder, exited_at: Option<Timestamp>) -> Result<Option<Timestamp>> {
    if exited_at.is_some() && !folder.is_on_a_network() {
        return Ok(exited_at);
    }
    let mut last_save: Option<Timestamp> = None;
    for checkpoint in Listing::of_all_kinds(folder)?.checkpoints.iter().rev().take(LAST_SAVES) {
        match Inventory::of(checkpoint) {
            Ok(inventory) => last_save = last_save.max(inventory.last_write.and_then(|time| time.try_into().ok())),
            Err(flaw) => super::flaw::transient_read_error(&flaw).map_or(Ok(()), Err)?,
        }
    }
    let Some(exited_at) = exited_at else { return Ok(last_save) };
    let limit = exited_at.checked_add(MAX_CLOCK_SKEW)?;
    Ok(last_save.filter(|time| *time <= limit).max(Some(exited_at)))
}

/// The time that a file gets if it is written to `folder` now.
fn file_system_time(folder: &Path) -> Result<Timestamp> {
    let path = folder.join("clock");
    files::replace(&path, b"\n", files::READABLE).map_err(|error| network_fs::classify_write_error(folder, error))?;
    let metadata = reading::symlink_metadata(&path).known()?;
    let _ = std::fs::remove_file(&path);
    Ok(metadata.ok_or_else(|| ReadError::implausible(&path, "it has just been written"))?.modified()?.try_into()?)
}

fn store(folder: &CheckpointFolder, record: &Provenance) -> Result<()> {
    write(folder, &path(folder, &record.id), &records::to_bytes(record)?, files::READABLE)
}

fn write(folder: &CheckpointFolder, path: &Path, bytes: &[u8], mode: u32) -> Result<()> {
    files::replace_durably(path, bytes, mode)
        .map_err(|error| network_fs::classify_write_error(&folder.state_dir, error))
        .with_context(|| folder.unwritable_message())
}

fn path(folder: &CheckpointFolder, attempt_id: &str) -> PathBuf {
    folder.state_dir.join(SUBFOLDER).join(format!("{}.json", attempt_id.replace('/', "_")))
}
