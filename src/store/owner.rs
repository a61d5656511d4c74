//! Manages the owner record, which names the one attempt that may write to a checkpoint folder.
//!
//! A launch claims the record first. It can replace another attempt's record only after proving that the attempt is
//! gone. This keeps two jobs from saving into the same folder.

use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use serde::{Deserialize, Serialize};

use super::{owner_mutex, state_dir};
use crate::sys::reading::{self, ReadError};
use crate::sys::{files, format, lock, mounts, network_fs};

const FORMAT: u32 = 1;
const RECORD: &str = "owner.json";
/// The lock file that guards the record. It is all that earlier releases use, so it is taken as well as
/// [`owner_mutex`].
const LOCK: &str = "owner.lock";

/// The content of the owner record.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Owner {
    format: u32,
    /// The host that launched the attempt.
    pub host: String,
    pub runtime_dir: PathBuf,
    /// The attempt's id.
    pub attempt: String,
    /// The Docker engine that runs the attempt's container, if it has one.
    pub docker_host: Option<String>,
    /// For an attached job: the boot id, pid and start time of its launcher.
    pub attached: Option<(String, u32, u64)>,
}

impl Owner {
    pub fn new(host: String, runtime_dir: PathBuf, attempt: String, docker_host: Option<String>) -> Self {
        Self { format: FORMAT, host, runtime_dir, attempt, docker_host, attached: None }
    }

    fn is_the_same_attempt(&self, other: &Self) -> bool {
        (&self.host, &self.runtime_dir, &self.attempt) == (&other.host, &other.runtime_dir, &other.attempt)
    }
}

/// Makes `me` the owner of the checkpoint folder, or fails if another attempt may still write to it.
///
/// `is_absent` is asked about an earlier owner on this host. It must return true only if no process of that owner is
/// left and none can still start. An attempt that already has the record keeps it, so a claim can safely be repeated.
pub fn claim(state_dir: &Path, me: &Owner, is_absent: impl Fn(&Owner) -> Result<bool>) -> Result<()> {
    let unwritable = |error| state_dir::write_error(state_dir, error);
    state_dir::create_with_parents_owner(state_dir).map_err(unwritable)?;
    let locked = lock::acquire_in_shared_folder(&state_dir.join(LOCK), Duration::from_secs(60)).map_err(unwritable)?;
    let _locked = locked.context("another launch is stuck claiming the checkpoint folder")?;
    // The mutex makes checking the old owner and replacing it atomic, even where file locks do not work.
    let _guard = owner_mutex::lock(state_dir)?;

    let path = state_dir.join(RECORD);
    let record = serde_json::to_vec(me)?;
    match read(&path)? {
        Some(owner) if owner == *me => return Ok(()),
        Some(owner) if owner.is_the_same_attempt(me) => {}
        Some(owner) => require_gone(&owner, me, &path, is_absent)?,
        None => return create_record(state_dir, me, &record),
    }
    files::replace_durably(&path, &record, files::READABLE).map_err(unwritable)
}

/// Writes the record where a read has found none. That read may have been wrong, so the file is created exclusively.
fn create_record(state_dir: &Path, me: &Owner, record: &[u8]) -> Result<()> {
    let unwritable = |error| state_dir::write_error(state_dir, error);
    let path = state_dir.join(RECORD);
    match files::create_durably(&path, record, files::READABLE) {
        Ok(()) => Ok(()),
        Err(error) if error.kind() == ErrorKind::AlreadyExists => match read(&path)? {
            Some(owner) if owner == *me => Ok(()),
            Some(_) => bail!("another run has just claimed the checkpoint folder; see {}", path.display()),
            None => {
                bail!(ReadError::implausible(
                    &path,
                    "the file system reports it both as missing and as already existing"
                ))
            }
        },
        // Without exclusive creation, confirm the absence with a second read after the client's cache has expired.
        Err(error) if lacks_exclusive_creation(&error) => {
            std::thread::sleep(network_fs::CACHE_EXPIRY);
            if read(&path)?.is_some() {
                bail!(ReadError::implausible(&path, "it was missing a moment ago"));
            }
            files::replace_durably(&path, record, files::READABLE).map_err(unwritable)
        }
        Err(error) => Err(unwritable(error)),
    }
}

/// Fails unless `owner` is proven to be gone. An owner on another host can never be proven gone.
fn require_gone(owner: &Owner, me: &Owner, record: &Path, is_absent: impl Fn(&Owner) -> Result<bool>) -> Result<()> {
    let remedy = format!(
        "Stop that run, or use another checkpoints.dir. If you are sure that it is gone, delete {}",
        record.display()
    );
    let holder = format!("the checkpoint folder belongs to the run in {}", owner.runtime_dir.display());
    if owner.host != me.host {
        bail!("{holder} on host {}, which cannot be checked from here. {remedy}", owner.host);
    }
    match is_absent(owner) {
        Ok(true) => Ok(()),
        Ok(false) => bail!("{holder}, which is active. {remedy}"),
        Err(error) if reading::is_transient(&error) => Err(error.context(format!("{holder}, which may be active"))),
        Err(error) => bail!("{holder}, which may be active: {error:#}. {remedy}"),
    }
}

/// Whether `error` means that the file system has neither an exclusive rename nor hard links.
fn lacks_exclusive_creation(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::Unsupported | ErrorKind::InvalidInput)
        || error.raw_os_error() == Some(nix::libc::EPERM)
}

/// Returns the current owner. A damaged record counts as no owner, but a transient failure to read it is an error.
pub fn holder(state_dir: &Path) -> Result<Option<Owner>> {
    match read(&state_dir.join(RECORD)) {
        Err(error) if !reading::is_transient(&error) => Ok(None),
        other => other,
    }
}

/// Whether an owner record exists. It is also true while a transient failure prevents the check.
pub fn is_claimed(state_dir: &Path) -> bool {
    network_fs::exists(&state_dir.join(RECORD)) != Ok(false)
}

/// Removes the owner record if it belongs to `attempt`.
pub fn release(state_dir: &Path, attempt: &str) -> Result<()> {
    let path = state_dir.join(RECORD);
    let is_ours = || anyhow::Ok(holder(state_dir)?.is_some_and(|owner| owner.attempt == attempt));
    if !is_ours()? {
        return Ok(());
    }
    // On a slow mount, the next owner could replace the record between the check and the removal.
    let mut _guard = None;
    if !mounts::is_local(state_dir) {
        match owner_mutex::lock(state_dir) {
            Ok(guard) => _guard = Some(guard),
            Err(error) if reading::is_transient(&error) => return Err(error),
            // Go on without the mutex. A disk that is too full for the mutex is too full for a new claim as well.
            Err(_) => {}
        }
        if !is_ours()? {
            return Ok(());
        }
    }
    network_fs::remove_file(&path).with_context(|| format!("cannot remove {}", path.display()))
}

fn read(path: &Path) -> Result<Option<Owner>> {
    let unreadable = || format!("cannot read {}; if no job writes to those checkpoints, delete it", path.display());
    let bytes = match state_dir::read_json(path) {
        Ok(Some(bytes)) => bytes,
        Ok(None) => return Ok(None),
        Err(unknown) if unknown.is_transient => return Err(unknown.into()),
        Err(permanent) => return Err(anyhow::Error::msg(permanent.why).context(unreadable())),
    };
    format::refuse_newer(path, &bytes, FORMAT)?;
    serde_json::from_slice(&bytes).map(Some).with_context(unreadable)
}
