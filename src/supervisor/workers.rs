//! The threads that signal the job, kill it, read its config and look at its checkpoint folder. Each can block without
//! holding up the others, or the one in `job_lane.rs`.

use std::path::PathBuf;
use std::sync::mpsc::{self, Sender};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use anyhow::Result;
use notify::event::{AccessKind, AccessMode, ModifyKind};
use notify::{EventKind, RecommendedWatcher, RecursiveMode, Watcher};

use super::event_loop::Message;
use super::notifier::Recipients;
use crate::checkpoint::Scanner;
use crate::control::mount_monitor::{self, MountMonitor};
use crate::domain::run::{Attempt, CheckpointReport, Event, JobOperation, ScanRequest, Unreadable};
use crate::job::{Controls, Job};
use crate::store::{LogCursor, Snapshot, Store};
use crate::sys::reading::{self, Unknown};
use crate::sys::{disk, mounts};

const SCANNING: &str = "the checkpoints";
const SIGNALLING: &str = "signalling";

pub type Worker<T> = Sender<(Box<Attempt>, T)>;

/// Where an attempt is to be found, for people.
#[derive(Clone, Debug, Default)]
pub struct Whereabouts {
    pub config: PathBuf,
    pub container: Option<String>,
    pub checkpoints: Option<PathBuf>,
    pub log: Option<PathBuf>,
    pub is_remote: bool,
}

/// For signals and kills. `opened` has the job once the job's lane has opened it.
pub fn control_worker(
    store: Store,
    opened: Arc<Mutex<Option<Controls>>>,
    health: MountMonitor,
    inbox: Sender<Message>,
) -> Worker<JobOperation> {
    let (worker, work) = mpsc::channel::<(Box<Attempt>, JobOperation)>();
    std::thread::spawn(move || {
        while let Ok(first) = work.recv() {
            // The machine repeats these until they show an effect, so they pile up behind a call that hangs.
            let mut waiting: Vec<_> = std::iter::once(first).chain(work.try_iter()).collect();
            waiting.dedup_by(|later, earlier| later.1 == earlier.1 && later.0.id() == earlier.0.id());
            for (attempt, operation) in waiting {
                let shared = opened.lock().unwrap_or_else(PoisonError::into_inner).clone();
                let shared = shared.filter(|controls| controls.attempt_id == attempt.id());
                let event = match operation {
                    JobOperation::KillDirectly => {
                        Some(Event::KilledDirectly(shared.is_some_and(|it| it.kill_directly())))
                    }
                    operation => control(&store, shared, &attempt, &operation, &health),
                };
                event.into_iter().for_each(|event| drop(inbox.send(Message::Event(event))));
            }
        }
    });
    worker
}

/// Returns the trouble that the operator should hear of.
fn control(
    store: &Store,
    controls: Option<Controls>,
    attempt: &Attempt,
    operation: &JobOperation,
    health: &MountMonitor,
) -> Option<Event> {
    let controls = controls.map_or_else(|| Job::open(store, attempt, &LogCursor::default())?.controls(), Ok);
    let done = controls.and_then(|controls| {
        // Another host may be slow by itself.
        if !controls.is_remote() {
            health.begin(SIGNALLING, &store.private_dir());
        }
        match operation {
            JobOperation::Signal { signal, ranks } => controls.signal(*signal, ranks),
            JobOperation::Kill { except } => controls.kill(except),
            _ => controls.vouch(),
        }
    });
    let failure = done.as_ref().err().and_then(|error| mount_monitor::transient_cause(error, &store.private_dir()));
    health.end(SIGNALLING, failure.as_ref());
    done.err().filter(|_| failure.is_none()).map(|error| Event::Trouble(format!("{error:#}")))
}

/// Only wakes the loop early: a network mount hides other hosts' writes, and polling finds those.
fn watch_saves(job: &Job, inbox: Sender<Message>) -> Option<RecommendedWatcher> {
    let framework = job.framework.clone();
    // Logs are often kept in the same folder.
    let marks_a_save = move |path: &PathBuf| {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        name.starts_with("latest_") || framework.checkpoint_step(&name).is_some()
    };
    let nudge = move |change: notify::Result<notify::Event>| {
        let is_done = |kind| {
            matches!(
                kind,
                EventKind::Access(AccessKind::Close(AccessMode::Write)) | EventKind::Modify(ModifyKind::Name(_))
            )
        };
        if change.is_ok_and(|change| is_done(change.kind) && change.paths.iter().any(&marks_a_save)) {
            let _ = inbox.send(Message::Event(Event::FolderChanged));
        }
    };
    let dir = job.snapshot.config.checkpoints.dir.as_ref()?;
    let mut watcher = notify::recommended_watcher(nudge).ok()?;
    watcher.watch(dir, RecursiveMode::NonRecursive).ok().map(|()| watcher)
}

/// Reads each snapshot whose name it is sent, and notes the mounts that it needs for later commands on this host.
pub fn snapshot_worker(store: Store, inbox: Sender<Message>) -> Sender<String> {
    let (worker, names) = mpsc::channel::<String>();
    std::thread::spawn(move || {
        for name in names {
            let loaded = loop {
                match Snapshot::load(&store, &name) {
                    Err(error) if reading::is_transient(&error) => std::thread::sleep(Duration::from_secs(1)),
                    loaded => break loaded,
                }
            };
            // The job's lane reports one that is lost for good.
            let Ok(snapshot) = loaded.map(Arc::new) else { continue };
            snapshot.folders().iter().for_each(|folder| drop(mounts::remember(folder)));
            let _ = inbox.send(Message::Configured(snapshot.clone(), Box::new(Recipients::of(&snapshot))));
        }
    });
    worker
}

/// One attempt's checkpoint folder.
struct Watched {
    attempt_id: String,
    private_dir: PathBuf,
    snapshot: Arc<Snapshot>,
    scanner: Scanner,
    _watcher: Option<RecommendedWatcher>,
}

pub fn checkpoint_worker(store: Store, health: MountMonitor, inbox: Sender<Message>) -> Worker<ScanRequest> {
    let (worker, work) = mpsc::channel::<(Box<Attempt>, ScanRequest)>();
    std::thread::spawn(move || {
        let mut current: Option<Watched> = None;
        for (attempt, request) in work {
            current.take_if(|watched| watched.attempt_id != attempt.id());
            let open = || {
                health.begin(SCANNING, &store.private_dir());
                let job = Job::open(&store, &attempt, &LogCursor::default())?;
                job.snapshot.config.checkpoints.dir.iter().for_each(|dir| health.begin(SCANNING, dir));
                let (scanner, _watcher) = (job.scanner(), watch_saves(&job, inbox.clone()));
                anyhow::Ok(Watched {
                    attempt_id: attempt.id(),
                    private_dir: store.private_dir(),
                    snapshot: job.snapshot,
                    scanner,
                    _watcher,
                })
            };
            let scanned =
                current.take().map_or_else(open, Ok).and_then(|it| current.insert(it).scan(&request, &health));
            let report = scanned.unwrap_or_else(|error| {
                let cause = mount_monitor::transient_cause(&error, &store.private_dir());
                let unreadable = cause.map(|Unknown { path, why, .. }| Unreadable { path, why });
                CheckpointReport { problem: Some(format!("{error:#}")), unreadable, ..CheckpointReport::default() }
            });
            let failure =
                report.unreadable.clone().map(|it| Unknown { path: it.path, why: it.why, is_transient: true });
            health.end(SCANNING, failure.as_ref());
            let _ = inbox.send(Message::Event(Event::Checkpoints(report)));
        }
    });
    worker
}

impl Watched {
    fn scan(&mut self, request: &ScanRequest, health: &MountMonitor) -> Result<CheckpointReport> {
        let checkpoints = &self.snapshot.config.checkpoints;
        // The job has ended. If a mount was the cause, that must be known before the verdict.
        if request.afresh {
            for folder in self.snapshot.folders().iter().filter(|folder| !mounts::is_local(folder)) {
                health.begin(SCANNING, folder);
                mount_monitor::probe(folder)?;
            }
            // A mount whose storage is down may still answer for its folders.
            let written = checkpoints.state_dir().into_iter().chain([self.private_dir.clone()]);
            for folder in written.filter(|folder| !mounts::is_local(folder)) {
                reading::of(&folder, disk::try_a_write).unless_transient()?;
            }
        }
        request.job_saves_to.iter().chain(&checkpoints.dir).take(1).for_each(|dir| health.begin(SCANNING, dir));
        Ok(self.scanner.scan(request))
    }
}
