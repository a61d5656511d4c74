//! Removes the shared memory segments that a failed job has left in `/dev/shm`.
//!
//! A segment outlives the process that created it, and also the container if that shares the host's IPC namespace. It
//! then takes up memory, and the next attempt fails if it creates a segment of the same name.

use std::collections::{BTreeMap, HashSet};
use std::fs::{self, File};
use std::os::unix::fs::{DirEntryExt, MetadataExt};
use std::path::PathBuf;
use std::time::Instant;

use crate::sys::procfs::{Process, ProcessId, ProcessTable};
use crate::sys::raw;

const FOLDER: &str = "/dev/shm";
/// A scan may have to read every process's mappings, so the pause after a scan is this many times its duration.
const SCAN_PAUSE_FACTOR: u32 = 20;

/// A segment's path and inode number.
type Segment = (PathBuf, u64);

/// Tracks which segments belong to the job.
///
/// A segment belongs to the job if it appeared while the job was running, and the job had it open or mapped for writing
/// when a scan first saw it. That is usually within a second of its creation.
pub struct SegmentTracker {
    /// The segments that existed at the last scan. It is `None` until the folder has been read.
    seen: Option<HashSet<Segment>>,
    /// The inode of each segment that belongs to the job, by path.
    own: BTreeMap<PathBuf, u64>,
    next_scan: Instant,
}

impl SegmentTracker {
    /// Notes the segments that already exist. Call this before the job starts.
    pub fn new() -> Self {
        Self { seen: list(), own: BTreeMap::new(), next_scan: Instant::now() }
    }

    /// Checks whether new segments belong to the job, which consists of the descendants of `shim`. It does nothing if
    /// the next scan is not due yet.
    pub fn scan(&mut self, shim: ProcessId) {
        let started = Instant::now();
        if started < self.next_scan {
            return;
        }
        let Some(present) = list() else { return };
        self.own.retain(|path, inode| present.contains(&(path.clone(), *inode)));
        let mut new: BTreeMap<PathBuf, u64> = match &self.seen {
            Some(seen) => present.difference(seen).cloned().collect(),
            None => BTreeMap::new(),
        };
        self.seen = Some(present);
        if new.is_empty() {
            return;
        }
        let table = ProcessTable::read();
        let family = table.with_descendants(&[shim]);
        for files_of in [Process::files_being_written, files_mapped_for_writing] {
            for process in &family {
                // Most segments are unlinked right after they are created, which saves reading further processes.
                new.retain(|path, _| path.exists());
                if !new.is_empty() {
                    self.own.extend(files_of(process).iter().filter_map(|path| new.remove_entry(path)));
                }
            }
        }
        self.next_scan = Instant::now() + started.elapsed() * SCAN_PAUSE_FACTOR;
    }

    /// Removes the job's segments, except those that another program has open, and returns their paths. Call this when
    /// no process of the job is left.
    pub fn remove(&self) -> Vec<String> {
        let mut removed = Vec::new();
        for (path, inode) in &self.own {
            let is_the_same_file = fs::symlink_metadata(path).is_ok_and(|file| file.is_file() && file.ino() == *inode);
            if is_the_same_file
                && let Ok(file) = File::open(path)
                && raw::is_the_only_holder(&file)
                && fs::remove_file(path).is_ok()
            {
                removed.push(path.display().to_string());
            }
        }
        removed
    }
}

/// Lists the plain files at the top of the folder, where `shm_open` creates them. Returns `None` if the listing fails.
fn list() -> Option<HashSet<Segment>> {
    let entries: Vec<_> = fs::read_dir(FOLDER).ok()?.collect::<Result<_, _>>().ok()?;
    let files = entries.iter().filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_file()));
    Some(files.map(|entry| (entry.path(), entry.ino())).collect())
}

/// Lists the files that a process has mapped as shared and writable.
fn files_mapped_for_writing(process: &Process) -> Vec<PathBuf> {
    let maps = fs::read(format!("/proc/{}/maps", process.id.pid)).unwrap_or_default();
    let path = |line: &str| Some(PathBuf::from(&line[line.find('/')?..]));
    String::from_utf8_lossy(&maps).lines().filter(|line| line.contains(" rw-s ")).filter_map(path).collect()
}
