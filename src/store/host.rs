//! Keeps a run's essentials on this host's own disk, so that the run can be controlled while its mounts are
//! unavailable.
//!
//! The folder holds the supervisor's lock and socket, and a copy of the state that the supervisor last knew. All of it
//! can be lost without harm, except for the backlog of journal records.

use std::fs::{self, File, TryLockError};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::{Backlog, Cache};
use crate::sys::{files, host_folder, lock, mounts};

const RUNS: &str = "runs";
const SUMMARY: &str = "run.json";
const CACHE: &str = "cache.json";
const BACKLOG: &str = "backlog.json";
const FORMAT: u32 = 1;

/// One run's folder inside its owner's host folder. It need not exist.
#[derive(Clone, Debug)]
pub struct HostRun {
    folder: PathBuf,
}

/// Where a run's files and container are, for a command that cannot read the run's config.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct RunSummary {
    pub runtime_dir: PathBuf,
    pub config: PathBuf,
    /// The folders that the run needs, whose file systems must be mounted.
    pub folders: Vec<PathBuf>,
    pub container: Option<String>,
    pub log: Option<PathBuf>,
}

/// The content of a file, together with its format number.
#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    format: u32,
    #[serde(flatten)]
    content: T,
}

impl RunSummary {
    /// Whether any folder that the run needs is on a network file system.
    pub fn uses_network_mounts(&self) -> bool {
        self.folders.iter().any(|folder| !mounts::is_local(folder))
    }
}

impl HostRun {
    pub(super) fn in_folder(host_folder: &Path, runtime_dir: &Path) -> Self {
        Self { folder: host_folder.join(RUNS).join(host_folder::name_for(runtime_dir)) }
    }

    /// Lists the runs on this host that this user may read.
    pub fn all() -> Vec<(Self, RunSummary)> {
        let mut runs = Vec::new();
        for host_folder in host_folder::readable() {
            let Ok(entries) = fs::read_dir(host_folder.join(RUNS)) else { continue };
            for entry in entries.flatten() {
                let run = Self { folder: entry.path() };
                if let Some(summary) = run.summary() {
                    runs.push((run, summary));
                }
            }
        }
        runs
    }

    pub fn path(&self) -> &Path {
        &self.folder
    }

    /// Creates the folder and locks it. Returns `None` if another process still holds the lock at `deadline`.
    ///
    /// The lock also keeps systemd-tmpfiles from deleting the folder's files as old.
    pub(super) fn lock(&self, deadline: Instant) -> io::Result<Option<File>> {
        loop {
            files::create_private_dir(&self.folder)?;
            let Some(folder) = files::ignore_not_found(File::open(&self.folder))? else { continue };
            let inode = folder.metadata()?.ino();
            match folder.try_lock() {
                // The previous holder may have removed the folder after it was opened here, so compare the inodes.
                Ok(()) if fs::metadata(&self.folder).is_ok_and(|now| now.ino() == inode) => return Ok(Some(folder)),
                Err(TryLockError::Error(error)) => return Err(error),
                _ if Instant::now() >= deadline => return Ok(None),
                _ => std::thread::sleep(Duration::from_millis(2)),
            }
        }
    }

    /// Whether a supervisor on this host holds the run's lock.
    pub fn is_locked(&self) -> io::Result<bool> {
        lock::is_held(&self.folder)
    }

    /// Removes the folder, unless it has a backlog or the run uses a network file system. The caller must hold the
    /// lock.
    pub(super) fn remove_unless_needed(&self) {
        if self.backlog().is_none() && !self.summary().is_some_and(|summary| summary.uses_network_mounts()) {
            let _ = fs::remove_dir_all(&self.folder);
        }
    }

    pub fn summary(&self) -> Option<RunSummary> {
        self.load(SUMMARY)
    }

    pub fn save_summary(&self, summary: &RunSummary) -> io::Result<()> {
        files::replace(&self.folder.join(SUMMARY), &encode(summary)?, files::PRIVATE)
    }

    pub fn cache(&self) -> Option<Cache> {
        self.load(CACHE)
    }

    pub fn save_cache(&self, cache: &Cache) -> io::Result<()> {
        files::replace(&self.folder.join(CACHE), &encode(cache)?, files::PRIVATE)
    }

    pub fn backlog(&self) -> Option<Backlog> {
        self.load(BACKLOG)
    }

    /// Stores the backlog durably, or removes its file if the backlog is empty.
    pub fn save_backlog(&self, backlog: &Backlog) -> io::Result<()> {
        let path = self.folder.join(BACKLOG);
        if backlog.lines.is_empty() {
            return files::ignore_not_found(fs::remove_file(path)).map(drop);
        }
        files::replace_durably(&path, &encode(backlog)?, files::PRIVATE)
    }

    /// Reads a file of this folder. Returns `None` if it is missing, is damaged or has another format.
    fn load<T: DeserializeOwned>(&self, name: &str) -> Option<T> {
        let stored: Versioned<T> = serde_json::from_slice(&fs::read(self.folder.join(name)).ok()?).ok()?;
        (stored.format == FORMAT).then_some(stored.content)
    }
}

fn encode(content: &impl Serialize) -> serde_json::Result<Vec<u8>> {
    serde_json::to_vec(&Versioned { format: FORMAT, content })
}
