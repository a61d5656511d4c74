//! The threads that signal, steer and kill the job. They are apart from the job worker, so that a stop never waits
//! for a log to be read.

use std::sync::mpsc::Receiver;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use anyhow::Result;

use super::logging;
use super::message::Inbox;
use super::worker::{Work, Worker};
use super::writer::Writer;
use crate::control::mount_monitor::{self, MountMonitor};
use crate::domain::run::{Attempt, Event, JobOperation};
use crate::job::{Controls, Job};
use crate::store::{LogCursor, Store};

/// This work's name in the [`MountMonitor`].
const TASK: &str = "signalling";
/// How long a change waits for the journal. A signal or a kill may be waiting behind it.
const JOURNAL_TIMEOUT: Duration = Duration::from_millis(500);

/// Where the job worker leaves the controls of the job that it has opened, for the control workers.
#[derive(Clone, Default)]
pub struct SharedControls(Arc<Mutex<Option<Controls>>>);

impl SharedControls {
    pub fn set(&self, controls: Controls) {
        *self.0.lock().unwrap_or_else(PoisonError::into_inner) = Some(controls);
    }

    /// Returns `None` until the job worker has opened this attempt's job.
    fn get(&self, attempt: &Attempt) -> Option<Controls> {
        let controls = self.0.lock().unwrap_or_else(PoisonError::into_inner).clone();
        controls.filter(|controls| controls.attempt_id == attempt.id())
    }
}

/// What a control thread needs. The supervisor starts two, and keeps one for [`JobOperation::KillDirectly`], which has
/// to work while the other thread hangs on a mount.
#[derive(Clone)]
pub struct ControlWorker {
    pub store: Store,
    pub controls: SharedControls,
    pub writer: Writer,
    pub mount_monitor: MountMonitor,
    pub inbox: Inbox,
}

impl ControlWorker {
    pub fn start(self) -> Worker<JobOperation> {
        Worker::spawn(move |queue| self.serve(&queue))
    }

    fn serve(&self, queue: &Receiver<Work<JobOperation>>) {
        while let Ok(first) = queue.recv() {
            // The state machine repeats these requests until it sees an effect, so copies pile up behind a slow call.
            let mut waiting: Vec<_> = std::iter::once(first).chain(queue.try_iter()).collect();
            waiting.dedup_by(|a, b| a.request == b.request && a.attempt.id() == b.attempt.id());
            for Work { attempt, request } in waiting {
                let _span = logging::attempt_span(&attempt).entered();
                if request == JobOperation::KillDirectly {
                    let is_gone = self.controls.get(&attempt).is_some_and(|controls| controls.kill_directly());
                    self.inbox.send_event(Event::KilledDirectly(is_gone));
                } else {
                    self.perform_and_report(&attempt, &request);
                }
            }
        }
    }

    /// Reports a transient failure to the mount monitor, and any other failure to the operator.
    fn perform_and_report(&self, attempt: &Attempt, operation: &JobOperation) {
        let Err(error) = self.perform(attempt, operation) else {
            self.mount_monitor.end(TASK, None);
            return;
        };
        let transient = mount_monitor::transient_cause(&error, &self.store.private_dir());
        self.mount_monitor.end(TASK, transient.as_ref());
        if transient.is_none() {
            self.inbox.warn(format!("{error:#}"));
        }
    }

    fn perform(&self, attempt: &Attempt, operation: &JobOperation) -> Result<()> {
        let controls = match self.controls.get(attempt) {
            Some(controls) => controls,
            None => {
                Job::open(&self.store, attempt, &LogCursor::default())?.log_to(self.writer.log_sink()).controls()?
            }
        };
        // A slow call to another host does not mean that a mount hangs.
        if !controls.is_remote() {
            self.mount_monitor.begin(TASK, &self.store.private_dir());
        }
        match operation {
            JobOperation::Signal { signal, ranks } => controls.signal(*signal, ranks),
            JobOperation::Kill { except } => controls.kill(except),
            // A change that the journal lost would not be repeated after a crash. The machine will ask again.
            JobOperation::Steer(spec) if !spec.pending.is_empty() && !self.journal_catches_up() => Ok(()),
            JobOperation::Steer(spec) => controls.steer(spec),
            _ => controls.mark_armed(),
        }
    }

    /// Waits briefly for every record so far to be in the journal, and returns whether it is.
    fn journal_catches_up(&self) -> bool {
        let deadline = Instant::now() + JOURNAL_TIMEOUT;
        while self.writer.has_caught_up() != Ok(true) {
            if Instant::now() >= deadline {
                return false;
            }
            std::thread::sleep(Duration::from_millis(2));
        }
        true
    }
}
