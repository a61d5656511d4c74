//! Finishes an attempt whose job has exited: waits for the evidence, records the result, and has the job cleaned up.

use std::time::Duration;

use super::{NETWORK_FS_SETTLE_TIME, SlowOperation, State, Transition};
use crate::domain::run::recovery;
use crate::domain::run::result::{ExitedAttempt, teardown_warning};
use crate::domain::run::{Attempt, AttemptResult, CheckpointReport, JobOperation, JobReport, Record, StopState};

/// After `trainctl kill`, a checkpoint folder that stays unreadable delays the attempt's result by at most this long.
const MAX_WAIT_FOR_SCAN_AFTER_KILL: Duration = Duration::from_secs(120);

impl Transition<'_> {
    pub(super) fn conclude_attempt(&mut self) {
        if self.state.run.open_attempt().is_none() {
            return;
        }
        if let Some(result) = self.result_if_ready() {
            self.record_result(result);
        }
        self.track_attempt_end();
        self.clean_up_if_ready();
    }

    /// The result of an attempt whose job has exited, once there is enough evidence for one.
    fn result_if_ready(&mut self) -> Option<AttemptResult> {
        let uptime = self.now.uptime;
        let mounts_are_healthy = self.state.mounts_are_healthy();
        let State { run, observed, .. } = &mut *self.state;
        let attempt = run.undecided_attempt()?;
        let exit = attempt.exit()?;
        let due_since = *observed.result_due_since.get_or_insert(uptime);

        let was_killed = attempt.stop.as_ref().is_some_and(StopState::has_kill_request);
        let journaled_checkpoints = CheckpointReport { good: run.checkpoint.clone(), ..CheckpointReport::default() };
        let (job, checkpoints) = if exit.not_started.is_some() {
            (&JobReport::default(), &journaled_checkpoints)
        } else if mounts_are_healthy && let Some(checkpoints) = observed.checkpoints.fresh() {
            (observed.job.latest()?, checkpoints)
        } else if was_killed && uptime >= due_since + MAX_WAIT_FOR_SCAN_AFTER_KILL {
            // A kill promises nothing about the checkpoints, so it is the way out if the folder is unreadable for good.
            (observed.job.latest()?, &journaled_checkpoints)
        } else {
            return None;
        };

        let exited = ExitedAttempt { attempt, exit, job, checkpoints, now: self.now.wall };
        let result = exited.result();
        // A failure despite status 0 may only mean that a network file system does not show the last checkpoint yet.
        let may_rest_on_a_stale_scan = result.failure.is_some()
            && exit.code == Some(0)
            && checkpoints.is_on_network_fs
            && !observed.checkpoints.is_fresh_since(due_since + NETWORK_FS_SETTLE_TIME);
        if may_rest_on_a_stale_scan {
            return None;
        }
        Some(recovery::decide(run, exited, result))
    }

    fn record_result(&mut self, result: AttemptResult) {
        let Some(attempt) = self.state.run.open_attempt() else { return };
        let number = attempt.number;
        if let Some(warning) = self.state.job().and_then(|job| teardown_warning(attempt, job, &result)) {
            self.warn(warning);
        }
        self.finish_saves_of_exited_job();
        self.record(Record::Ended { attempt: number, end: result });
    }

    /// Asks for the clean-up of an attempt that has a result. The attempt is closed when the answer arrives.
    fn clean_up_if_ready(&mut self) {
        let state = &*self.state;
        let is_waiting_to_retry = state.run.pending_launch.is_some() && self.now.uptime < state.retry_at;
        let is_ready = state.run.open_attempt().is_some_and(Attempt::has_ended)
            && state.observed.awaits_no_answer()
            && state.mounts_are_healthy()
            && !is_waiting_to_retry
            && !self.awaits_final_maintenance();
        if is_ready {
            self.state.observed.in_progress = Some(SlowOperation::CleanUp);
            self.on_job(JobOperation::CleanUp);
        }
    }
}
