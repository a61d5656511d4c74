//! Removes the shared memory that a failed job has left in `/dev/shm`.
//!
//! A segment outlives the process that made it, and a container too where IPC is the host's. It then takes up memory,
//! and the next attempt fails if it creates one of the same name.

use std::collections::{BTreeMap, HashSet};
use std::fs::{self, File};
use std::os::unix::fs::{DirEntryExt, MetadataExt};
use std::path::PathBuf;
use std::time::Instant;

use crate::sys::procfs::{Process, ProcessId, Table};
use crate::sys::raw;

const FOLDER: &str = "/dev/shm";
/// A look may have to read every process's mappings, so the next one waits this many times as long as it took.
const PAUSE_IN_LOOKS: u32 = 20;

/// A file's path, and its inode's number.
type Segment = (PathBuf, u64);

/// A segment is the job's own if it appeared while the job ran, and the job had it open for writing when it was first
/// seen, which is about a second later at most.
pub struct Segments {
    /// `None` until the folder has been read.
    seen: Option<HashSet<Segment>>,
    own: BTreeMap<PathBuf, u64>,
    next_look: Instant,
}

impl Segments {
    /// Call before the job starts.
    pub fn new() -> Self {
        Self { seen: list(), own: BTreeMap::new(), next_look: Instant::now() }
    }

    /// The job is all that is below `shim`.
    pub fn look(&mut self, shim: ProcessId) {
        let began = Instant::now();
        let Some(present) = (began >= self.next_look).then(list).flatten() else { return };
        self.own.retain(|path, inode| present.contains(&(path.clone(), *inode)));
        let mut new: BTreeMap<PathBuf, u64> =
            self.seen.iter().flat_map(|seen| present.difference(seen)).cloned().collect();
        self.seen = Some(present);
        if new.is_empty() {
            return;
        }
        let table = Table::read();
        let family = table.family(&[shim]);
        for files_of in [Process::files_being_written, files_mapped_for_writing] {
            for process in &family {
                // Most segments are unlinked at once.
                new.retain(|path, _| path.exists());
                if !new.is_empty() {
                    self.own.extend(files_of(process).iter().filter_map(|path| new.remove_entry(path)));
                }
            }
        }
        self.next_look = Instant::now() + began.elapsed() * PAUSE_IN_LOOKS;
    }

    /// Call once no process of the job is left. A segment that another program holds stays. Returns the paths removed.
    pub fn remove(&self) -> Vec<String> {
        let is_removed = |(path, inode): &(&PathBuf, &u64)| {
            let is_the_same = |file: fs::Metadata| file.is_file() && file.ino() == **inode;
            let file = fs::symlink_metadata(path).is_ok_and(is_the_same).then(|| File::open(path).ok()).flatten();
            file.is_some_and(|file| raw::is_the_only_holder(&file) && fs::remove_file(path).is_ok())
        };
        self.own.iter().filter(is_removed).map(|(path, _)| path.display().to_string()).collect()
    }
}

/// The plain files at the top of the folder, which is where `shm_open` puts them. `None` if any cannot be listed.
fn list() -> Option<HashSet<Segment>> {
    let entries: Vec<_> = fs::read_dir(FOLDER).ok()?.collect::<Result<_, _>>().ok()?;
    let files = entries.iter().filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_file()));
    Some(files.map(|entry| (entry.path(), entry.ino())).collect())
}

/// The files that a process has mapped so that its writes reach them.
fn files_mapped_for_writing(process: &Process) -> Vec<PathBuf> {
    let maps = fs::read(format!("/proc/{}/maps", process.id.pid)).unwrap_or_default();
    let path = |line: &str| Some(PathBuf::from(&line[line.find('/')?..]));
    String::from_utf8_lossy(&maps).lines().filter(|line| line.contains(" rw-s ")).filter_map(path).collect()
}
