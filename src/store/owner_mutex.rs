//! Taking turns at the owner record, on a file system that may have no locks, no links and no exclusive rename.
//!
//! The turn is a folder with one file in it, which is named for the process that has the turn. It is taken by renaming
//! such a folder into place, which every file system refuses while a folder with a file is there. A dead process's turn
//! is ended by removing the file with its name, so two that do so at once cannot end a third's.

use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};
use std::{fs, thread};

use anyhow::{Context, Result, bail};

use super::state_dir;
use crate::sys::procfs::{self, ProcessId};
use crate::sys::reading::Unknown;
use crate::sys::{self, mounts, network_fs};

const FOLDER: &str = "owner.turn";
const PATIENCE: Duration = Duration::from_secs(60);
const POLL: Duration = Duration::from_millis(20);

/// With this held, a turn in this process's name is one that it failed to end.
static WITHIN_THIS_PROCESS: Mutex<()> = Mutex::new(());

/// It ends when it is dropped.
pub struct Turn {
    file: PathBuf,
    _within_this_process: MutexGuard<'static, ()>,
}

/// A process, as a file name can hold it.
#[derive(PartialEq)]
struct Taker {
    host: String,
    boot_id: String,
    process: ProcessId,
}

pub fn take(state_dir: &Path) -> Result<Turn> {
    let guard = WITHIN_THIS_PROCESS.lock().unwrap_or_else(PoisonError::into_inner);
    let (me, place, began) = (Taker::this_process()?, state_dir.join(FOLDER), Instant::now());
    // The token tells this turn from the process's next one.
    let token = sys::unique_token();
    let (staged, name) = (state_dir.join(format!(".{FOLDER}-{token}")), format!("{token},{}", me.name()));
    let unwritable =
        |error| anyhow::Error::new(network_fs::of_a_write(state_dir, error)).context(state_dir::unwritable(state_dir));
    let _staged = Staged(&staged);
    state_dir::create_for_the_owner(&staged).and_then(|()| fs::File::create(staged.join(&name))).map_err(unwritable)?;
    loop {
        match fs::rename(&staged, &place) {
            Ok(()) => return Ok(Turn { file: place.join(name), _within_this_process: guard }),
            Err(error) if is_taken(&error) => {}
            Err(error) => return Err(unwritable(error)),
        }
        let names = state_dir::names_in(&place)?;
        let is_over = |name: &&String| Taker::named(name).is_some_and(|taker| taker == me || taker.has_died(&me));
        for name in names.iter().filter(is_over) {
            network_fs::remove_file(&place.join(name)).map_err(unwritable)?;
        }
        // Some file systems rename nothing over an empty folder either. This removes no other.
        let _ = fs::remove_dir(&place);
        if began.elapsed() > PATIENCE {
            if names.is_empty() && !mounts::is_local(&place) {
                return Err(Unknown::implausible(&place, "it lists nothing, and yet is not empty").into());
            }
            bail!(
                "another launch is stuck claiming the checkpoint folder. If you are sure that it is gone, delete {}",
                place.display()
            );
        }
        thread::sleep(POLL);
    }
}

fn is_taken(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::DirectoryNotEmpty | ErrorKind::AlreadyExists | ErrorKind::ResourceBusy)
}

impl Drop for Turn {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.file);
        let _ = self.file.parent().map(fs::remove_dir);
    }
}

/// Removes the folder if it never got into place.
struct Staged<'a>(&'a Path);

impl Drop for Staged<'_> {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(self.0);
    }
}

impl Taker {
    fn this_process() -> Result<Self> {
        let process = ProcessId::of(std::process::id()).context("cannot read /proc; mount it")?;
        Ok(Self { host: sys::host_name().replace('/', "_"), boot_id: procfs::boot_id(), process })
    }

    fn name(&self) -> String {
        format!("{},{},{},{}", self.process.pid, self.process.start, self.boot_id, self.host)
    }

    fn named(file_name: &str) -> Option<Self> {
        let [_token, pid, start, boot_id, host] = file_name.splitn(5, ',').collect::<Vec<_>>()[..] else { return None };
        let process = ProcessId { pid: pid.parse().ok()?, start: start.parse().ok()? };
        Some(Self { host: host.to_owned(), boot_id: boot_id.to_owned(), process })
    }

    /// One on another host cannot be checked.
    fn has_died(&self, asking: &Self) -> bool {
        self.host == asking.host && (self.boot_id != asking.boot_id || !self.process.is_alive())
    }
}
