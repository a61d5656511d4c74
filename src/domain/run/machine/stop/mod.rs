//! Carries out a stop, from the request until the job is gone.
//!
//! A graceful stop first records a baseline, which is how far the job had got. It then does the first of these that
//! applies, and leaves the job alone until one does:
//!
//! 1. If the training loop has not begun, it kills the job, which has nothing to save.
//! 2. If the stop handler is armed, it sends the stop signal, and the job saves and exits.
//! 3. If the job has just completed a periodic checkpoint, it kills the job.
//!
//! `tracker` remembers when the job last stepped and saved, and `timeout` decides when a request gives up waiting.

mod timeout;
mod tracker;

use std::time::Duration;

use super::{RESEND_INTERVAL, Transition, is_time_to_send};
use crate::config::Signal;
use crate::domain::run::arming::{HandlerStatus, handler_status, signal_targets};
use crate::domain::run::receipt::checkpoint_covers;
use crate::domain::run::{
    Baseline, CheckpointReport, JobOperation, JobReport, KillReason, Presence, Rank, Record, SetupState, StopKind,
    StopRequest, StopState,
};
pub(super) use tracker::StopTracker;

/// The id of the stop request for a job that did not resume from its checkpoint.
pub(super) const WRONG_START_REQUEST_ID: &str = "wrong-start";
/// The id of the stop request for a job that cannot apply the changes that it was launched with.
pub(super) const UNSTEERABLE_REQUEST_ID: &str = "unsteerable";
/// The id of the stop request for a stop that the shim began.
const SHIM_REQUEST_ID: &str = "interruption";
/// The id of the stop request for a job that was cancelled through its runtime.
const CANCELLED_REQUEST_ID: &str = "called-off";
/// Old versions of Bridge write some files after the tracker files. If the log confirms no saves, they get this long.
const UNCONFIRMED_SAVE_SETTLE_TIME: Duration = Duration::from_secs(2);

impl Transition<'_> {
    /// The open attempt's stop, if it has one.
    pub(super) fn current_stop(&self) -> Option<&StopState> {
        self.state.run.open_attempt()?.stop.as_ref()
    }

    /// Whether this supervisor is killing the job for a stop right now.
    ///
    /// The journal alone cannot say, because an earlier supervisor's decision to kill may be hours old.
    pub(super) fn is_killing_for_stop(&self) -> bool {
        let sent_at = self.state.observed.stop.sent_at;
        let has_just_sent = sent_at.is_some_and(|sent_at| self.now.uptime < sent_at + 2 * RESEND_INTERVAL);
        has_just_sent && self.current_stop().is_some_and(|stop| stop.kill_reason.is_some())
    }

    /// Begins a stop, or adds a request to the one in progress.
    pub(super) fn request_stop(&mut self, request: StopRequest) {
        let is_a_kill = request.kind == StopKind::Kill;
        self.record(Record::StopRequested(request));
        // The baseline must come from reports that were taken after the request.
        self.state.observed.invalidate_reports();
        if is_a_kill {
            self.state.observed.stop.sent_at = None;
        }
    }

    /// Begins a stop that the supervisor has decided on by itself.
    pub(super) fn request_own_stop(&mut self, id: &str, kind: StopKind) {
        let Some(attempt) = self.state.run.open_attempt() else { return };
        self.request_stop(StopRequest {
            request: id.to_owned(),
            by: "the supervisor".to_owned(),
            kind,
            policy: attempt.policy().clone(),
            assume_armed: false,
            too_late: false,
        });
    }

    /// Records stops that began outside the supervisor, and the shim's confirmation that it has sent the signal.
    pub(super) fn record_external_stops(&mut self) {
        let Some(&JobReport { shim_got_sigterm, signalled, is_cancelled, .. }) = self.state.job() else { return };
        // A signal with no stop on record was sent for a request that could not be written to the journal.
        let is_signal_unexplained = signalled && self.current_stop().is_none();

        if shim_got_sigterm {
            self.record_external_stop(SHIM_REQUEST_ID, "the shim", StopKind::Interrupted);
        }
        if is_signal_unexplained {
            self.record_external_stop(SHIM_REQUEST_ID, "the shim", StopKind::Shutdown);
        }
        if is_cancelled {
            self.record_external_stop(CANCELLED_REQUEST_ID, "whoever cancelled the job", StopKind::Shutdown);
        }
        if signalled && self.current_stop().is_some_and(|stop| !stop.has_signalled()) {
            self.record(Record::Signalled);
        }
    }

    /// Records a stop request with this id, unless the stop already has one.
    fn record_external_stop(&mut self, id: &str, by: &str, kind: StopKind) {
        let Some(attempt) = self.state.run.open_attempt() else { return };
        if attempt.stop.as_ref().is_some_and(|stop| stop.has_request(id)) {
            return;
        }
        self.request_stop(StopRequest {
            request: id.to_owned(),
            by: by.to_owned(),
            kind,
            policy: attempt.policy().clone(),
            assume_armed: false,
            too_late: self.is_killing_for_stop(),
        });
    }

    /// Takes the stop in progress as far as it can go now.
    pub(super) fn advance_stop(&mut self) {
        let Some(attempt) = self.state.run.undecided_attempt() else { return };
        if attempt.stop.is_none() {
            return;
        }
        if attempt.is_live() && !self.state.observed.is_launching() {
            self.record_baseline();
            match self.reason_for_forced_kill() {
                Some(reason) => self.kill_for_stop(reason),
                None => self.stop_gracefully(),
            }
        }
        self.time_out_requests();
    }

    /// Records a baseline if a request needs one, as soon as both reports are newer than that request.
    fn record_baseline(&mut self) {
        if !self.current_stop().is_some_and(|stop| stop.baseline_due) {
            return;
        }
        let observed = &self.state.observed;
        let (Some(job), Some(checkpoints)) = (observed.job.fresh(), observed.checkpoints.fresh()) else { return };
        let progress = &job.progress;

        let mut complete = checkpoints.good_step().max(self.state.run.checkpoint_step());
        // A network file system may hide a finished save for a while. It must not pass for one made after the request.
        if checkpoints.is_on_network_fs && progress.saving != progress.last_save {
            complete = complete.max(progress.last_save);
        }
        let in_flight = if progress.loop_began && !progress.saves_in_background {
            // The job trains nothing during a save in the foreground, so it cannot be past one.
            Vec::new()
        } else {
            checkpoints.unfinished.iter().copied().chain(progress.saving).collect()
        };
        let baseline = Baseline { step: progress.step, before_loop: job.before_loop(), complete, in_flight };
        self.record(Record::StopBaseline(baseline));
    }

    /// If the job must be killed without waiting for a save, the reason.
    fn reason_for_forced_kill(&self) -> Option<KillReason> {
        let stop = self.current_stop()?;
        if stop.has_request(WRONG_START_REQUEST_ID) {
            return Some(KillReason::WrongStart);
        }
        if stop.has_request(UNSTEERABLE_REQUEST_ID) {
            return Some(KillReason::Unsteerable);
        }
        if stop.has_kill_request() {
            return Some(KillReason::Killed);
        }
        // A full disk justifies a kill only just after a save. Later on, the job has steps to lose and somebody may
        // have freed some space, so the job is asked to save.
        let has_no_room =
            stop.requests.iter().any(|request| request.kind == StopKind::DiskFull { room_to_save: false });
        if has_no_room && (self.state.observed.stop.saw_a_save_recently(self.now.uptime) || self.is_killing_for_stop())
        {
            return Some(KillReason::NoRoom);
        }
        // Any other forced kill stands, even if an earlier supervisor decided on it.
        stop.kill_reason.filter(|reason| stop.is_forced() && *reason != KillReason::NoRoom)
    }

    /// Signals or kills the job, if that can be done now without losing its work.
    fn stop_gracefully(&mut self) {
        let (Some(attempt), Some(stop)) = (self.state.run.open_attempt(), self.current_stop()) else { return };
        let (Some(job), Some(baseline)) = (self.state.observed.job.fresh(), stop.current_baseline()) else { return };
        if job.presence != Presence::Running {
            return;
        }

        if stop.has_signalled() {
            if self.state.observed.stop.signal_was_ignored() {
                let has_just_saved = self.has_just_saved(job, baseline);
                self.warn(
                    "the job is still training after the stop signal, so it will be ended after its next checkpoint"
                        .to_owned(),
                );
                if has_just_saved {
                    self.kill_for_stop(KillReason::AfterCheckpoint);
                }
            }
            return;
        }

        if job.before_loop() && !stop.may_have_signalled() {
            // A job that is writing its cache gets to finish that first.
            if job.setup == SetupState::UnderWay {
                self.kill_for_stop(KillReason::BeforeLoop);
            }
            return;
        }

        let policy = attempt.policy();
        let targets = signal_targets(job, policy);
        let is_assumed_armed = stop.requests.iter().any(|request| request.assume_armed) && !targets.is_empty();
        if is_assumed_armed || handler_status(job, policy) == HandlerStatus::Armed {
            self.send_signal(policy.signal, targets.to_vec());
        } else if job.wrapping_client.is_none() && self.has_just_saved(job, baseline) {
            self.kill_for_stop(KillReason::AfterCheckpoint);
        }
    }

    fn send_signal(&mut self, signal: Signal, ranks: Vec<Rank>) {
        // The record also cancels an earlier decision to kill the job.
        if self.current_stop().is_some_and(|stop| !stop.may_have_signalled() || stop.kill_reason.is_some()) {
            self.record(Record::Signalling { signal, ranks: ranks.iter().map(|rank| rank.rank).collect() });
        }
        if is_time_to_send(&mut self.state.observed.stop.sent_at, self.now.uptime) {
            self.on_job(JobOperation::Signal { signal, ranks });
        }
    }

    /// Whether the job has just completed a checkpoint that covers the baseline, and is not about to exit by itself.
    fn has_just_saved(&self, job: &JobReport, baseline: &Baseline) -> bool {
        let observed = &self.state.observed;
        let Some(step) = observed.checkpoints.fresh().and_then(CheckpointReport::good_step) else { return false };
        let Some(saved_at) = observed.stop.saved_at else { return false };
        let progress = &job.progress;

        // The save is over if the log has confirmed it or shows a later step, unless it goes on in the background.
        let log_has_moved_on =
            progress.saving != Some(step) && (progress.last_save >= Some(step) || progress.step > Some(step));
        let has_had_time =
            progress.last_save.is_none() && self.now.uptime.saturating_sub(saved_at) >= UNCONFIRMED_SAVE_SETTLE_TIME;
        let is_fully_written = log_has_moved_on || progress.tracker_confirms_saves || has_had_time;
        let will_exit = progress.is_exiting() || progress.target.is_some_and(|target| step >= target);

        is_fully_written
            && !will_exit
            && observed.stop.saw_a_save_recently(self.now.uptime)
            && checkpoint_covers(step, baseline, progress)
    }

    /// Records the reason for killing the job if it is new, and sends or repeats the kill.
    fn kill_for_stop(&mut self, why: KillReason) {
        let uptime = self.now.uptime;
        if self.current_stop().is_some_and(|stop| stop.kill_reason != Some(why)) {
            self.record(Record::Ending { why, evidence: self.evidence_for_kill(why) });
            self.state.observed.stop.sent_at = None;
        }
        if !is_time_to_send(&mut self.state.observed.stop.sent_at, uptime) {
            return;
        }
        self.kill_job();
        // The shim gets the kill through the run's folder, which may be on the mount that is unavailable. If the first
        // try has had no effect, the job is killed without the shim.
        let first_kill_at = *self.state.observed.stop.first_kill_at.get_or_insert(uptime);
        if !self.state.mounts_are_healthy() && uptime > first_kill_at {
            self.on_job(JobOperation::KillDirectly);
        }
    }

    /// The observations that justify a kill. The stop's requests are in the journal already.
    fn evidence_for_kill(&self, why: KillReason) -> Vec<String> {
        let progress = self.state.job().map(|job| &job.progress);
        let last_step = step_or_none(progress.and_then(|progress| progress.step));
        let saved_step = step_or_none(self.state.run.checkpoint_step());
        let mut evidence = vec![format!("last step logged: {last_step}, last verified checkpoint: {saved_step}")];

        if why == KillReason::WrongStart {
            let first_step = step_or_none(progress.and_then(|progress| progress.first_step));
            evidence.push(format!("it began at step {first_step}"));
        } else if why == KillReason::NoRoom
            && let Some(forecast) = self.state.forecast()
        {
            evidence.push(format!("disk: {forecast}"));
        }
        evidence
    }
}

fn step_or_none(step: Option<u64>) -> String {
    step.map_or_else(|| "none".to_owned(), |step| step.to_string())
}
