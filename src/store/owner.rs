//! The owner record: the one attempt that may write to a checkpoint folder.

use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use serde::{Deserialize, Serialize};

use super::{owner_mutex, state_dir};
use crate::sys::reading::{self, Unknown};
use crate::sys::{files, format, lock, mounts, network_fs};

const FORMAT: u32 = 1;
const RECORD: &str = "owner.json";
/// Earlier versions take turns by this lock alone.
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

    fn is_the_same_attempt(&self, other: &Self) -> bool {
        (&self.host, &self.runtime_dir, &self.attempt) == (&other.host, &other.runtime_dir, &other.attempt)
    }
}

/// `is_absent` says whether no process of an earlier owner on this host is left or can still start.
///
/// An attempt that has the record already keeps it, so a claim whose outcome was lost can be repeated.
pub fn claim(state_dir: &Path, me: &Owner, is_absent: impl Fn(&Owner) -> Result<bool>) -> Result<()> {
    let unwritable =
        |error| anyhow::Error::new(network_fs::of_a_write(state_dir, error)).context(state_dir::unwritable(state_dir));
    state_dir::create_for_the_owner(state_dir).map_err(unwritable)?;
    let locked = lock::acquire_in_shared_folder(&state_dir.join(LOCK), Duration::from_secs(60)).map_err(unwritable)?;
    let _locked = locked.context("another launch is stuck claiming the checkpoint folder")?;
    // This makes "see that the owner is gone, then replace it" one step, whatever the lock is worth.
    let _turn = owner_mutex::take(state_dir)?;

    let (path, record) = (state_dir.join(RECORD), serde_json::to_vec(me)?);
    match read(&path)? {
        Some(owner) if owner == *me => return Ok(()),
        Some(owner) if owner.is_the_same_attempt(me) => {}
        Some(owner) => require_gone(&owner, me, &path, is_absent)?,
        // An exclusive creation is a second witness that there is none.
        None => match files::create_durably(&path, &record, files::READABLE) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => match read(&path)? {
                Some(owner) if owner == *me => return Ok(()),
                Some(_) => bail!("another run has just claimed the checkpoint folder; see {}", path.display()),
                None => bail!(Unknown::implausible(&path, "it can be neither found nor created")),
            },
            Err(error) if lacks_exclusive_creation(&error) => {
                std::thread::sleep(network_fs::PAUSE);
                if read(&path)?.is_some() {
                    bail!(Unknown::implausible(&path, "it was missing a moment ago"));
                }
            }
            created => return created.map_err(unwritable),
        },
    }
    files::replace_durably(&path, &record, files::READABLE).map_err(unwritable)
}

fn require_gone(owner: &Owner, me: &Owner, record: &Path, is_absent: impl Fn(&Owner) -> Result<bool>) -> Result<()> {
    let way_out = format!(
        "Stop that run, or use another checkpoints.dir. If you are sure that it is gone, delete {}",
        record.display()
    );
    let holder = format!("the checkpoint folder belongs to the run in {}", owner.runtime_dir.display());
    if owner.host != me.host {
        bail!("{holder} on host {}, which cannot be checked from here. {way_out}", owner.host);
    }
    match is_absent(owner) {
        Ok(true) => Ok(()),
        Ok(false) => bail!("{holder}, which is active. {way_out}"),
        Err(error) if reading::is_transient(&error) => Err(error.context(format!("{holder}, which may be active"))),
        Err(error) => bail!("{holder}, which may be active: {error:#}. {way_out}"),
    }
}

/// How a file system says that it has neither an exclusive rename nor hard links.
fn lacks_exclusive_creation(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::Unsupported | ErrorKind::InvalidInput)
        || error.raw_os_error() == Some(nix::libc::EPERM)
}

/// A record that cannot be understood counts as nobody's, and one that gives no answer as an error.
pub fn holder(state_dir: &Path) -> Result<Option<Owner>> {
    read(&state_dir.join(RECORD)).or_else(|error| if reading::is_transient(&error) { Err(error) } else { Ok(None) })
}

/// True also while that cannot be told.
pub fn is_claimed(state_dir: &Path) -> bool {
    network_fs::exists(&state_dir.join(RECORD)) != Ok(false)
}

/// Leaves another attempt's record alone.
pub fn release(state_dir: &Path, attempt: &str) -> Result<()> {
    let path = state_dir.join(RECORD);
    let is_ours = || anyhow::Ok(holder(state_dir)?.is_some_and(|owner| owner.attempt == attempt));
    if !is_ours()? {
        return Ok(());
    }
    // On a slow mount, the next owner could replace the record between the look and the removal. A disk too full for
    // a turn is too full for a claim as well.
    let turn = (!mounts::is_local(state_dir)).then(|| owner_mutex::take(state_dir));
    let _turn = match turn {
        Some(Err(error)) if reading::is_transient(&error) => return Err(error),
        Some(_) if !is_ours()? => return Ok(()),
        turn => turn,
    };
    network_fs::remove_file(&path).with_context(|| format!("cannot remove {}", path.display()))
}

fn read(path: &Path) -> Result<Option<Owner>> {
    let unreadable = || format!("cannot read {}; if no job writes to those checkpoints, delete it", path.display());
    let bytes = match state_dir::read_json(path) {
        Ok(Some(bytes)) => bytes,
        Ok(None) => return Ok(None),
        Err(unknown) if unknown.is_transient => return Err(unknown.into()),
        Err(standing) => return Err(anyhow::Error::msg(standing.why).context(unreadable())),
    };
    format::refuse_newer(path, &bytes, FORMAT)?;
    serde_json::from_slice(&bytes).map(Some).with_context(unreadable)
}
