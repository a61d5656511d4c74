//! The thread that scans the checkpoint folder for new saves.

use std::path::Path;
use std::sync::Arc;

use anyhow::Result;
use notify::event::{AccessKind, AccessMode, ModifyKind};
use notify::{EventKind, RecommendedWatcher, RecursiveMode, Watcher};

use super::logging;
use super::message::Inbox;
use super::worker::{Work, Worker};
use crate::checkpoint::Scanner;
use crate::control::mount_monitor::{self, MountMonitor};
use crate::domain::framework::Framework;
use crate::domain::run::{Attempt, CheckpointReport, Event, ScanRequest, Unreadable};
use crate::job::{self, Job};
use crate::store::{LogCursor, Snapshot, Store};
use crate::sys::reading::{self, ReadError};
use crate::sys::{disk, mounts};

/// This work's name in the [`MountMonitor`].
const TASK: &str = "the checkpoints";

/// What the thread needs. It answers each request with [`Event::Checkpoints`].
pub struct ScanWorker {
    pub store: Store,
    pub mount_monitor: MountMonitor,
    pub inbox: Inbox,
}

/// One attempt's checkpoint folder, which stays open between scans.
struct OpenFolder {
    attempt_id: String,
    snapshot: Arc<Snapshot>,
    scanner: Scanner,
    has_kept_data_state: bool,
    _watcher: Option<RecommendedWatcher>,
}

impl ScanWorker {
    pub fn start(self) -> Worker<ScanRequest> {
        Worker::spawn(move |queue| {
            let mut current: Option<OpenFolder> = None;
            for Work { attempt, request } in queue {
                let _span = logging::attempt_span(&attempt).entered();
                current.take_if(|folder| folder.attempt_id != attempt.id());
                let report = self.scan(&mut current, &attempt, &request).unwrap_or_else(|error| self.failed(&error));
                let failure = report.unreadable.clone().map(|Unreadable { path, why }| ReadError {
                    path,
                    why,
                    is_transient: true,
                });
                self.mount_monitor.end(TASK, failure.as_ref());
                self.inbox.send_event(Event::Checkpoints(report));
            }
        })
    }

    fn scan(
        &self,
        current: &mut Option<OpenFolder>,
        attempt: &Attempt,
        request: &ScanRequest,
    ) -> Result<CheckpointReport> {
        let folder = match current {
            Some(folder) => folder,
            None => current.insert(self.open(attempt)?),
        };
        // A scan from scratch follows the job's end. If a mount caused that, the state machine must know of the outage
        // before it decides on the attempt's result.
        if request.recheck_all {
            self.check_mounts(&folder.snapshot)?;
        }
        if let Some(dir) = request.job_saves_to.as_ref().or(folder.snapshot.config.checkpoints.dir.as_ref()) {
            self.mount_monitor.begin(TASK, dir);
        }
        if !folder.has_kept_data_state {
            // After a failure, the next scan tries again, and so does the attempt's clean-up.
            let kept = job::keep_data_state(&self.store, &folder.snapshot, &folder.attempt_id);
            folder.has_kept_data_state = kept.unwrap_or(false);
        }
        Ok(folder.scanner.scan(request))
    }

    fn open(&self, attempt: &Attempt) -> Result<OpenFolder> {
        self.mount_monitor.begin(TASK, &self.store.private_dir());
        let job = Job::open(&self.store, attempt, &LogCursor::default())?;
        if let Some(dir) = &job.snapshot.config.checkpoints.dir {
            self.mount_monitor.begin(TASK, dir);
        }
        Ok(OpenFolder {
            attempt_id: attempt.id(),
            scanner: job.scanner(),
            has_kept_data_state: false,
            _watcher: watch_for_saves(&job, self.inbox.clone()),
            snapshot: job.snapshot,
        })
    }

    /// Fails if one of the run's network mounts is unavailable.
    fn check_mounts(&self, snapshot: &Snapshot) -> Result<()> {
        for folder in snapshot.folders().iter().filter(|folder| !mounts::is_local(folder)) {
            self.mount_monitor.begin(TASK, folder);
            mount_monitor::probe(folder)?;
        }
        // A mount whose storage is down may still list its folders, so try writing too.
        let writable = snapshot.config.checkpoints.state_dir().into_iter().chain([self.store.private_dir()]);
        for folder in writable.filter(|folder| !mounts::is_local(folder)) {
            reading::read_with(&folder, disk::test_write).unless_transient()?;
        }
        Ok(())
    }

    /// The report of a scan that could not be made.
    fn failed(&self, error: &anyhow::Error) -> CheckpointReport {
        let transient = mount_monitor::transient_cause(error, &self.store.private_dir());
        CheckpointReport {
            problem: Some(format!("{error:#}")),
            unreadable: transient.map(|ReadError { path, why, .. }| Unreadable { path, why }),
            ..CheckpointReport::default()
        }
    }
}

/// Wakes the event loop as soon as a save may have finished.
///
/// This only shortens the wait. Polling finds every save, including those that another host writes to a network mount,
/// which the watcher does not see.
fn watch_for_saves(job: &Job, inbox: Inbox) -> Option<RecommendedWatcher> {
    let dir = job.snapshot.config.checkpoints.dir.as_ref()?;
    let framework = job.framework.clone();
    let on_change = move |change: notify::Result<notify::Event>| {
        let Ok(change) = change else { return };
        let is_closed_or_renamed = matches!(
            change.kind,
            EventKind::Access(AccessKind::Close(AccessMode::Write)) | EventKind::Modify(ModifyKind::Name(_))
        );
        if is_closed_or_renamed && change.paths.iter().any(|path| belongs_to_a_save(path, &*framework)) {
            inbox.send_event(Event::FolderChanged);
        }
    };
    let mut watcher = notify::recommended_watcher(on_change).ok()?;
    watcher.watch(dir, RecursiveMode::NonRecursive).ok()?;
    Some(watcher)
}

/// Whether the path is a tracker file or a checkpoint. Logs are often kept in the same folder.
fn belongs_to_a_save(path: &Path, framework: &dyn Framework) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    name.starts_with("latest_") || framework.checkpoint_step(&name).is_some()
}
