//! The owner record: the one attempt that may write to a checkpoint folder.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use serde::{Deserialize, Serialize};

use super::folder;
use crate::sys::{files, format, lock};

const FORMAT: u32 = 1;
const RECORD: &str = "owner.json";
/// Makes "see that the owner is gone, then replace it" one step for the launchers of one host.
const LOCK: &str = "owner.lock";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Owner {
    format: u32,
    pub host: String,
    pub runtime_dir: PathBuf,
    pub attempt: String,
    /// Where its container runs, if it has one.
    pub docker_host: Option<String>,
    /// For an attached job: the boot id, pid and start time of its launcher.
    pub attached: Option<(String, u32, u64)>,
}

impl Owner {
    pub fn new(host: String, runtime_dir: PathBuf, attempt: String, docker_host: Option<String>) -> Self {
        Self { format: FORMAT, host, runtime_dir, attempt, docker_host, attached: None }
    }
}

/// `is_absent` says whether no process of an earlier owner on this host is left or can still start.
pub fn claim(state_dir: &Path, me: &Owner, is_absent: impl Fn(&Owner) -> Result<bool>) -> Result<()> {
    let unwritable = || folder::unwritable(state_dir);
    folder::create_for_the_owner(state_dir).with_context(unwritable)?;
    let locked = match lock::acquire(&state_dir.join(LOCK), 0o666, Duration::from_secs(60)) {
        // Some shared file systems have no locks. Creating the record is exclusive without one.
        Err(error) if error.kind() == std::io::ErrorKind::Unsupported => None,
        other => {
            Some(other.with_context(unwritable)?.context("another launch is stuck claiming the checkpoint folder")?)
        }
    };

    let path = state_dir.join(RECORD);
    if let Some(owner) = read(&path)? {
        let way_out = format!(
            "Stop that run, or use another checkpoints.dir. If you are sure that it is gone, delete {}",
            path.display()
        );
        let holder = format!("the checkpoint folder belongs to the run in {}", owner.runtime_dir.display());
        if owner.host != me.host {
            bail!("{holder} on host {}, which cannot be checked from here. {way_out}", owner.host);
        }
        match is_absent(&owner) {
            Ok(true) => fs::remove_file(&path).with_context(unwritable)?,
            Ok(false) => bail!("{holder}, which is active. {way_out}"),
            Err(error) => bail!("{holder}, which may be active: {error:#}. {way_out}"),
        }
    }
    let created = files::create_durably(&path, &serde_json::to_vec(me)?, files::READABLE);
    drop(locked);
    match created {
        Err(error) if error.kind() == std::io::ErrorKind::AlreadyExists => {
            bail!("another run has just claimed the checkpoint folder; see {}", path.display())
        }
        other => other.with_context(unwritable),
    }
}

pub fn holder(state_dir: &Path) -> Option<Owner> {
    read(&state_dir.join(RECORD)).ok().flatten()
}

pub fn is_claimed(state_dir: &Path) -> bool {
    state_dir.join(RECORD).exists()
}

/// Leaves another attempt's record alone.
pub fn release(state_dir: &Path, attempt: &str) -> Result<()> {
    let path = state_dir.join(RECORD);
    if holder(state_dir).is_some_and(|owner| owner.attempt == attempt) {
        files::optional(fs::remove_file(&path)).with_context(|| format!("cannot remove {}", path.display()))?;
    }
    Ok(())
}

fn read(path: &Path) -> Result<Option<Owner>> {
    let unreadable = || format!("cannot read {}; if no job writes to those checkpoints, delete it", path.display());
    let Some(bytes) = files::optional(fs::read(path)).with_context(unreadable)? else { return Ok(None) };
    format::refuse_newer(path, &bytes, FORMAT)?;
    serde_json::from_slice(&bytes).map(Some).with_context(unreadable)
}
