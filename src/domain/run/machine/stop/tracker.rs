//! The timings that a stop depends on and that the journal does not keep.

use std::collections::HashMap;
use std::time::Duration;

use crate::domain::run::{Checkpoint, CheckpointReport, JobReport};

/// Megatron exits within a step of the signal. A job whose logged step changes this often afterwards has ignored it.
const STEPS_TO_IGNORE_A_SIGNAL: u32 = 5;
/// A save counts as recent for this long. After that the job has trained on, and a kill wastes more than waiting does.
const RECENT_SAVE: Duration = Duration::from_secs(30);

/// When this supervisor saw the job step and save, and when it acted on the job. It is updated even with no stop.
#[derive(Debug, Default)]
pub struct StopTracker {
    /// When each request's timeout began, by request id. Time with no supervisor does not count against the job.
    pub(super) waiting_since: HashMap<String, Duration>,
    /// When the last signal or kill was sent.
    pub(super) sent_at: Option<Duration>,
    pub(super) first_kill_at: Option<Duration>,
    /// When a checkpoint last grew or was completed.
    pub(super) bytes_arrived_at: Option<Duration>,
    /// When the logged step last changed.
    pub(super) stepped_at: Option<Duration>,
    steps_since_signal: u32,
    /// When a new good checkpoint last appeared.
    pub(super) saved_at: Option<Duration>,
    /// The last good checkpoint of any earlier scan. Missing it in one scan and finding it in the next is not a save.
    last_good: Option<Checkpoint>,
    /// When the stop first saw that the job had exited.
    pub(super) exited_at: Option<Duration>,
    /// The runtime has said that the job is gone, although its exit record cannot be read yet.
    pub job_is_gone: bool,
}

impl StopTracker {
    /// Gives every request its full timeout again.
    pub fn restart_timeouts(&mut self) {
        self.waiting_since.clear();
        self.exited_at = None;
    }

    pub fn observe_job(&mut self, previous: &JobReport, job: &JobReport, uptime: Duration) {
        if previous.progress.step != job.progress.step {
            self.stepped_at = Some(uptime);
            if previous.signalled {
                self.steps_since_signal += 1;
            }
        }
    }

    pub fn observe_checkpoints(&mut self, previous: &CheckpointReport, report: &CheckpointReport, uptime: Duration) {
        if previous.good.is_some() {
            self.last_good.clone_from(&previous.good);
        }
        let has_saved = report.good.is_some() && report.good != self.last_good;
        if has_saved {
            self.saved_at = Some(uptime);
        }
        if has_saved || (report.bytes > 0 && report.bytes != previous.bytes) {
            self.bytes_arrived_at = Some(uptime);
        }
    }

    /// Whether a new checkpoint appeared so recently that killing the job now would lose little.
    pub fn saw_a_save_recently(&self, uptime: Duration) -> bool {
        self.saved_at.is_some_and(|saved_at| uptime <= saved_at + RECENT_SAVE)
    }

    /// Whether the job has kept training after it got the stop signal.
    pub(super) fn signal_was_ignored(&self) -> bool {
        self.steps_since_signal >= STEPS_TO_IGNORE_A_SIGNAL
    }
}
