//! Holds, which keep a step from being pruned while a command reads it or until a fork has taken it.
//!
//! A hold names a step and not a checkpoint, so it can be made before that step is saved. The files are among the pins,
//! which every reading of the folder lists anyway.

use std::collections::HashSet;
use std::path::PathBuf;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::pins;
use crate::checkpoint::folder::CheckpointFolder;
use crate::sys::procfs::{self, ProcessId};
use crate::sys::{self, network_fs};

const PREFIX: &str = "held-";

#[derive(Serialize, Deserialize)]
struct HoldRecord {
    /// What needs the step. It is written for people to read.
    purpose: String,
    /// The hold lapses when this process has ended.
    process: Option<Holder>,
}

#[derive(Serialize, Deserialize)]
struct Holder {
    host: String,
    boot_id: String,
    id: String,
}

impl Holder {
    /// A process on another host cannot be checked, so it counts as running.
    fn has_ended(&self) -> bool {
        let is_running =
            self.boot_id == procfs::boot_id() && ProcessId::parse(&self.id).is_some_and(ProcessId::is_alive);
        self.host == sys::host_name() && !is_running
    }
}

/// This process's hold on a step. Dropping it releases the step.
pub struct Hold(PathBuf);

impl Hold {
    pub fn take(folder: &CheckpointFolder, step: u64, purpose: &str) -> Result<Self> {
        let id = ProcessId::of(std::process::id()).map(|id| id.to_string()).unwrap_or_default();
        let process = Some(Holder { host: sys::host_name(), boot_id: procfs::boot_id(), id });
        let path = path(folder, step, &sys::unique_token());
        super::store(folder, &folder.lock()?, &path, &HoldRecord { purpose: purpose.to_owned(), process })?;
        Ok(Self(path))
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        let _ = std::fs::remove_file(&self.0);
    }
}

/// Holds `step` until [`release_for_fork`] is called with the same name.
pub fn hold_for_fork(folder: &CheckpointFolder, step: u64, fork: &str) -> Result<()> {
    let record = HoldRecord { purpose: format!("the fork {fork}"), process: None };
    super::store(folder, &folder.lock()?, &path(folder, step, &crate::text::digest(&fork)), &record)
}

pub fn release_for_fork(folder: &CheckpointFolder, step: u64, fork: &str) -> Result<()> {
    Ok(network_fs::remove_file(&path(folder, step, &crate::text::digest(&fork)))?)
}

/// The steps that are held, given the keys of all pin files.
pub fn held_steps(folder: &CheckpointFolder, pin_keys: &HashSet<String>) -> Result<HashSet<u64>> {
    let mut steps = HashSet::new();
    for key in pin_keys {
        let Some(step) = step_of_key(key) else { continue };
        let record: Option<HoldRecord> = super::load(&pins::path(folder, key))?;
        if !record.and_then(|record| record.process).is_some_and(|process| process.has_ended()) {
            steps.insert(step);
        }
    }
    Ok(steps)
}

/// The step that a pin file with this key holds. `None` for an ordinary pin.
pub fn step_of_key(key: &str) -> Option<u64> {
    key.strip_prefix(PREFIX)?.split('-').next()?.parse().ok()
}

fn path(folder: &CheckpointFolder, step: u64, token: &str) -> PathBuf {
    pins::path(folder, &format!("{PREFIX}{step}-{token}"))
}
