//! Pins: one file for each checkpoint that no prune may remove.

use std::collections::HashSet;
use std::path::PathBuf;

use anyhow::{Context, Result, bail};
use jiff::Timestamp;
use serde::Serialize;

use super::aside;
use super::folder::CheckpointFolder;
use crate::domain::health::CheckpointKind;
use crate::sys::{network_fs, user};

const FOLDER: &str = "pins";

#[derive(Serialize)]
struct Pin {
    by: String,
    at: Timestamp,
}

pub(super) fn path(folder: &CheckpointFolder, key: &str) -> PathBuf {
    folder.state_dir.join(FOLDER).join(format!("{key}.json"))
}

/// A pin holds whatever is in its file.
pub(super) fn keys(folder: &CheckpointFolder) -> Result<HashSet<String>> {
    let names = crate::store::state_dir::names_in(&folder.state_dir.join(FOLDER))?;
    Ok(names.iter().filter_map(|name| name.strip_suffix(".json")).map(str::to_owned).collect())
}

/// Returns what it pinned.
pub fn pin(folder: &CheckpointFolder, step: u64) -> Result<Vec<PathBuf>> {
    let of_step =
        || anyhow::Ok(folder.list_all()?.found.into_iter().filter(|found| found.step == step).collect::<Vec<_>>());
    let lock = if of_step()?.is_empty() { None } else { Some(folder.lock()?) };
    // Again, since a prune may have had the lock.
    let (transient, found): (Vec<_>, Vec<_>) =
        of_step()?.into_iter().partition(|found| found.kind == CheckpointKind::NonPersistent);
    let Some(lock) = lock.filter(|_| !found.is_empty()) else {
        if !transient.is_empty() {
            bail!("step {step} is non-persistent, and the job deletes it whatever is pinned; copy it elsewhere");
        }
        bail!("{} has no checkpoint of step {step}; see `trainctl checkpoints list`", folder.dir.display());
    };
    let pin = Pin { by: user::caller(), at: Timestamp::now() };
    found.into_iter().map(|found| folder.store(&lock, &path(folder, &found.key()), &pin).map(|()| found.path)).collect()
}

/// Returns whether there was a pin. With none in the folder, it is the step's pins among what is set aside that go.
pub fn unpin(folder: &CheckpointFolder, step: u64) -> Result<bool> {
    let is_of_step = |key: &&String| folder.step_of_key(key) == Some(step);
    let mut pins: Vec<PathBuf> = keys(folder)?.iter().filter(is_of_step).map(|key| path(folder, key)).collect();
    if pins.is_empty() {
        for batch in aside::batches(folder)? {
            pins.extend(batch.pins_of(step)?);
        }
    }
    for pin in &pins {
        network_fs::remove_file(pin).with_context(|| folder.unwritable())?;
    }
    Ok(!pins.is_empty())
}
