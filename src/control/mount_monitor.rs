//! Whether the run's mounts answer.
//!
//! Each thread that works on a mount reports here before and after, since one that hangs cannot speak for itself. One
//! more thread for each mount probes it all the time, so an outage shows even while nothing else needs the mount.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::time::{Duration, Instant};
use std::{fs, io};

use crate::domain::run::Outage;
use crate::sys::reading::{self, Unknown};
use crate::sys::{fork, mounts};

const PROBE_EVERY: Duration = Duration::from_secs(1);
/// On one mount. A blend can have hundreds, and those of the state and the checkpoints come first.
const MOST_FOLDERS: usize = 6;
const PROBE_TAKES: Duration = Duration::from_millis(1500);
/// For work of many calls, or on a file system that is busy with a save.
const WORK_TAKES: Duration = Duration::from_secs(8);
/// Failed work is tried again well within this time, unless it is no longer wanted.
const FAILURE_LASTS: Duration = Duration::from_secs(4);

#[derive(Clone, Default)]
pub struct MountMonitor(Arc<Mutex<BTreeMap<String, Task>>>);

/// One kind of work, which one thread does again and again.
#[derive(Default)]
struct Task {
    /// The path that it is waiting for, and when it is overdue.
    waits: Option<(PathBuf, Instant)>,
    failure: Option<(Unknown, Instant)>,
}

/// The probes go on until this is dropped.
pub struct Probes(#[expect(dead_code, reason = "the threads watch its count")] Arc<()>);

impl MountMonitor {
    /// Call again whenever the work shows that it is moving.
    pub fn begin(&self, task: &str, path: &Path) {
        self.begin_within(task, path, WORK_TAKES);
    }

    /// For a pause in which the work waits for something other than a mount.
    pub fn pause(&self, task: &str) {
        self.tasks().entry(task.to_owned()).or_default().waits = None;
    }

    /// A failure that somebody has to mend is no outage.
    pub fn end(&self, task: &str, failure: Option<&Unknown>) {
        let failure = failure.filter(|unknown| unknown.is_transient).map(|unknown| (unknown.clone(), Instant::now()));
        self.tasks().insert(task.to_owned(), Task { waits: None, failure });
    }

    /// The first mount that is in trouble now.
    pub fn trouble(&self) -> Option<Outage> {
        self.tasks().values().find_map(|task| match (&task.waits, &task.failure) {
            (Some((path, due)), _) if Instant::now() > *due => Some(silence_of(path)),
            (waits, Some((unknown, at))) if waits.is_some() || at.elapsed() < FAILURE_LASTS => {
                Some(outage_of(&unknown.path, unknown.to_string()))
            }
            _ => None,
        })
    }

    /// Starts a thread for each mount that holds one of `folders`, other than the root file system.
    pub fn probe(&self, folders: &[PathBuf]) -> Probes {
        let mut by_mount: BTreeMap<PathBuf, Vec<PathBuf>> = BTreeMap::new();
        folders.iter().for_each(|folder| by_mount.entry(mounts::point_of(folder)).or_default().push(folder.clone()));
        let are_wanted = Arc::new(());
        for (point, mut folders) in by_mount.into_iter().filter(|(point, _)| point.parent().is_some()) {
            folders.truncate(MOST_FOLDERS);
            let (health, are_wanted) = (self.clone(), Arc::downgrade(&are_wanted));
            // These sort first, since a probe says best what is wrong.
            let task = format!(" probe of {}, {}", point.display(), crate::sys::unique_token());
            std::thread::spawn(move || health.keep_probing(&task, &folders, &are_wanted));
        }
        Probes(are_wanted)
    }

    fn keep_probing(&self, task: &str, folders: &[PathBuf], are_wanted: &Weak<()>) {
        while are_wanted.strong_count() > 0 {
            let probe = |folder: &PathBuf| {
                self.begin_within(task, folder, PROBE_TAKES);
                probe(folder).err()
            };
            self.end(task, folders.iter().find_map(probe).as_ref());
            std::thread::sleep(PROBE_EVERY);
        }
        self.tasks().remove(task);
    }

    /// A slow disk of this host's own is no outage.
    fn begin_within(&self, task: &str, path: &Path, patience: Duration) {
        let waits = (!mounts::is_local(path)).then(|| (path.to_owned(), Instant::now() + patience));
        self.tasks().entry(task.to_owned()).or_default().waits = waits;
    }

    fn tasks(&self) -> MutexGuard<'_, BTreeMap<String, Task>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Fails if the folder's mount is missing, or gives an error that may pass. The folder itself need not exist.
pub fn probe(folder: &Path) -> Result<(), Unknown> {
    mounts::require(folder).map_err(|missing| Unknown::new(folder, &missing.into()))?;
    match reading::of(folder, |folder| fs::read_dir(folder)?.next().transpose()).known() {
        Err(unknown) if unknown.is_transient => Err(unknown),
        _ => Ok(()),
    }
}

/// As [`probe`], for a command: it is done by a child process, so that the command can exit while the mount hangs.
pub fn probe_from_a_command(folder: &Path) -> io::Result<Option<Outage>> {
    let child = fork::start(|_| {
        let why = probe(folder).err().map(|unknown| unknown.to_string());
        serde_json::to_string(&why).unwrap_or_default()
    })?;
    Ok(match child.next_line(PROBE_TAKES) {
        Ok(line) => serde_json::from_str::<Option<String>>(&line)?.map(|why| outage_of(folder, why)),
        Err(_) => Some(silence_of(folder)),
    })
}

pub fn outage_of(path: &Path, why: String) -> Outage {
    Outage { mount: mounts::point_of(path), why }
}

pub fn silence_of(path: &Path) -> Outage {
    outage_of(path, format!("{} does not answer", path.display()))
}

/// The failed read among the causes of `error`, if it may pass. `path` stands in for one that names no file.
pub fn transient_cause(error: &anyhow::Error, path: &Path) -> Option<Unknown> {
    let inner = |cause: &io::Error| cause.get_ref()?.downcast_ref::<Unknown>().cloned();
    let named = error.chain().find_map(|cause| cause.downcast_ref().cloned().or_else(|| inner(cause.downcast_ref()?)));
    let missing = error.chain().find_map(|cause| cause.downcast_ref::<mounts::NotMounted>());
    let path = missing.map_or(path, |missing| &missing.point).to_owned();
    reading::is_transient(error)
        .then(|| named.unwrap_or(Unknown { path, why: format!("{error:#}"), is_transient: true }))
}
