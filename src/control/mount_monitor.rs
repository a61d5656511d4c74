//! Detects when one of the run's mounts hangs or fails.
//!
//! A thread that hangs on a mount cannot report that. So each thread tells the [`MountMonitor`] when it begins and ends
//! its work, and the monitor takes overdue work for an outage. In addition, one thread for each mount probes it every
//! second, so that an outage is detected even while nothing else uses the mount.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::time::{Duration, Instant};
use std::{fs, io};

use crate::domain::run::Outage;
use crate::sys::reading::{self, ReadError};
use crate::sys::{self, fork, mounts};

const PROBE_INTERVAL: Duration = Duration::from_secs(1);
/// Only this many folders on one mount are probed, since a data blend can have hundreds. The folders of the run's state
/// and of its checkpoints come first in the list.
const MAX_PROBED_FOLDERS: usize = 6;
const PROBE_TIMEOUT: Duration = Duration::from_millis(1500);
/// Other work gets longer than a probe, since it makes many calls, and the file system may be busy with a save.
const WORK_TIMEOUT: Duration = Duration::from_secs(8);
/// A failure is forgotten after this time. Work that is still needed is retried well within it.
const FAILURE_EXPIRY: Duration = Duration::from_secs(4);

/// The state of all work on mounts, by the name of each task. Its clones share that state.
#[derive(Clone, Default)]
pub struct MountMonitor(Arc<Mutex<BTreeMap<String, TaskState>>>);

/// The state of one kind of work, which one thread does repeatedly.
#[derive(Default)]
struct TaskState {
    /// `None` while the task is not waiting for a network mount.
    pending: Option<PendingCall>,
    /// The transient failure that the task last ended with, and when.
    failure: Option<(ReadError, Instant)>,
}

struct PendingCall {
    path: PathBuf,
    deadline: Instant,
}

/// Keeps the threads of [`MountMonitor::start_probes`] running until it is dropped.
pub struct Probes(#[expect(dead_code, reason = "the threads watch its reference count")] Arc<()>);

impl MountMonitor {
    /// Notes that `task` is about to use `path`. Call it again whenever the work makes progress, to renew the deadline.
    pub fn begin(&self, task: &str, path: &Path) {
        self.begin_with_timeout(task, path, WORK_TIMEOUT);
    }

    /// Lifts the deadline while `task` waits for something other than a mount.
    pub fn pause(&self, task: &str) {
        self.tasks().entry(task.to_owned()).or_default().pending = None;
    }

    /// Notes that `task` has ended. Only a transient failure counts as an outage: any other needs a person to fix it.
    pub fn end(&self, task: &str, failure: Option<&ReadError>) {
        let failure = failure.filter(|failure| failure.is_transient).map(|failure| (failure.clone(), Instant::now()));
        self.tasks().insert(task.to_owned(), TaskState { pending: None, failure });
    }

    /// Returns the current outage. If several tasks show one, the task whose name sorts first is reported.
    pub fn outage(&self) -> Option<Outage> {
        self.tasks().values().find_map(TaskState::outage)
    }

    /// Starts a probing thread for each mount that holds one of `folders`, other than the root file system.
    pub fn start_probes(&self, folders: &[PathBuf]) -> Probes {
        let mut by_mount: BTreeMap<PathBuf, Vec<PathBuf>> = BTreeMap::new();
        for folder in folders {
            by_mount.entry(mounts::mount_point_of(folder)).or_default().push(folder.clone());
        }
        let guard = Arc::new(());
        for (point, mut folders) in by_mount.into_iter().filter(|(point, _)| point.parent().is_some()) {
            folders.truncate(MAX_PROBED_FOLDERS);
            // The leading space sorts the probes before the other tasks, since a probe describes an outage best.
            let task = format!(" probe of {}, {}", point.display(), sys::unique_token());
            let monitor = self.clone();
            let guard = Arc::downgrade(&guard);
            std::thread::spawn(move || monitor.keep_probing(&task, &folders, &guard));
        }
        Probes(guard)
    }

    fn keep_probing(&self, task: &str, folders: &[PathBuf], guard: &Weak<()>) {
        while guard.strong_count() > 0 {
            let failure = folders.iter().find_map(|folder| {
                self.begin_with_timeout(task, folder, PROBE_TIMEOUT);
                probe(folder).err()
            });
            self.end(task, failure.as_ref());
            std::thread::sleep(PROBE_INTERVAL);
        }
        self.tasks().remove(task);
    }

    fn begin_with_timeout(&self, task: &str, path: &Path, timeout: Duration) {
        // A slow local disk is not an outage.
        let pending = if mounts::is_local(path) {
            None
        } else {
            Some(PendingCall { path: path.to_owned(), deadline: Instant::now() + timeout })
        };
        self.tasks().entry(task.to_owned()).or_default().pending = pending;
    }

    fn tasks(&self) -> MutexGuard<'_, BTreeMap<String, TaskState>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl TaskState {
    fn outage(&self) -> Option<Outage> {
        if let Some(call) = &self.pending
            && Instant::now() > call.deadline
        {
            return Some(timeout_outage(&call.path));
        }
        let (failure, failed_at) = self.failure.as_ref()?;
        let is_retrying = self.pending.is_some();
        (is_retrying || failed_at.elapsed() < FAILURE_EXPIRY).then(|| outage_of(&failure.path, failure.to_string()))
    }
}

/// Fails if the folder's mount is missing or gives a transient error. The folder itself need not exist.
pub fn probe(folder: &Path) -> Result<(), ReadError> {
    mounts::require_mounted(folder).map_err(|missing| ReadError::new(folder, &missing.into()))?;
    match reading::read_with(folder, |folder| fs::read_dir(folder)?.next().transpose()).known() {
        Err(failure) if failure.is_transient => Err(failure),
        _ => Ok(()),
    }
}

/// Runs [`probe`] in a child process, and returns the outage if it fails or hangs.
///
/// Commands use this, because a process cannot exit while one of its threads hangs on a mount.
pub fn probe_in_child(folder: &Path) -> io::Result<Option<Outage>> {
    let child = fork::start(|_| {
        let why = probe(folder).err().map(|failure| failure.to_string());
        serde_json::to_string(&why).unwrap_or_default()
    })?;
    Ok(match child.next_line(PROBE_TIMEOUT) {
        Ok(line) => serde_json::from_str::<Option<String>>(&line)?.map(|why| outage_of(folder, why)),
        Err(_) => Some(timeout_outage(folder)),
    })
}

/// An outage of the mount that holds `path`.
pub fn outage_of(path: &Path, why: String) -> Outage {
    Outage { mount: mounts::mount_point_of(path), why }
}

/// The outage to report when a call on `path` hangs.
pub fn timeout_outage(path: &Path) -> Outage {
    outage_of(path, format!("{} does not answer", path.display()))
}

/// Returns the failed read behind `error`, or `None` if the error is not transient. An error that names no file is
/// blamed on `default_path`.
pub fn transient_cause(error: &anyhow::Error, default_path: &Path) -> Option<ReadError> {
    if !reading::is_transient(error) {
        return None;
    }
    if let Some(transient_read_error) = error.chain().find_map(as_failed_read) {
        return Some(transient_read_error.clone());
    }
    let missing_mount = error.chain().find_map(|cause| cause.downcast_ref::<mounts::NotMounted>());
    let path = missing_mount.map_or(default_path, |missing| &missing.point);
    Some(ReadError { path: path.to_owned(), why: format!("{error:#}"), is_transient: true })
}

/// Returns the failed read that `cause` is, or that it wraps as an [`io::Error`].
fn as_failed_read<'a>(cause: &'a (dyn std::error::Error + 'static)) -> Option<&'a ReadError> {
    match cause.downcast_ref::<io::Error>() {
        Some(error) => error.get_ref()?.downcast_ref(),
        None => cause.downcast_ref(),
    }
}
