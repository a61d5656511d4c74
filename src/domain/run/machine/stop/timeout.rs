//! Decides when a stop request gives up waiting, and explains to the caller why the job is still running.
//!
//! A timeout kills the job only if `stop.kill_on_timeout` is set. Otherwise an operator's request is withdrawn if
//! nothing has been done to the job yet, and stays in force if something has.

use std::time::Duration;

use super::StopTracker;
use crate::domain::run::arming::{HandlerStatus, handler_status};
use crate::domain::run::machine::Transition;
use crate::domain::run::receipt::checkpoint_covers;
use crate::domain::run::{
    Attempt, JobReport, KillReason, Presence, Receipt, Record, Reply, StopKind, StopOutcome, StopRequest, StopState,
};
use crate::text;

/// A checkpoint that keeps growing extends the timeout, unless it pauses for longer than this.
const MAX_PAUSE_IN_A_SAVE: Duration = Duration::from_secs(300);
/// The time allowed for verifying the checkpoint after the job has gone. Only a folder that hangs takes this long.
const VERIFY_TIMEOUT: Duration = Duration::from_secs(120);
const KILL_TIMEOUT: Duration = Duration::from_secs(120);
/// Processes that wait for a hung mount may not die until it answers, and the caller should hear that soon.
const KILL_TIMEOUT_IN_AN_OUTAGE: Duration = Duration::from_secs(7);

/// How far a stop has affected the job.
#[derive(Clone, Copy, PartialEq)]
enum JobCondition {
    /// Nothing has been done to the job, so it can carry on as if no stop had been requested.
    Untouched,
    /// The job has been signalled or killed, or its launch has been told to break off.
    Touched,
    Exited,
}

impl Transition<'_> {
    /// Deals with every request of the current stop that has run out of time.
    pub(super) fn time_out_requests(&mut self) {
        let Some(stop) = self.current_stop().cloned() else { return };
        let uptime = self.now.uptime;
        let condition = self.job_condition(&stop);
        let tracker = &mut self.state.observed.stop;
        for request in &stop.requests {
            tracker.waiting_since.entry(request.request.clone()).or_insert(uptime);
        }
        if condition == JobCondition::Exited {
            tracker.exited_at.get_or_insert(uptime);
        }
        let job_is_gone = condition == JobCondition::Exited || tracker.job_is_gone;

        for request in &stop.requests {
            if job_is_gone && self.is_a_kill_in_an_outage(&stop) {
                self.reply_to_kill_in_an_outage(&stop, request);
                continue;
            }
            // There is no point in waiting for a job that cannot save.
            let is_pointless = condition == JobCondition::Untouched && self.job_cannot_save(request);
            if !is_pointless && uptime < self.request_deadline(&stop, request, condition) {
                continue;
            }
            if request.policy.kill_on_timeout && !stop.is_forced() && condition != JobCondition::Exited {
                if self.state.mounts_are_healthy() {
                    self.state.observed.stop.waiting_since.insert(request.request.clone(), uptime);
                    self.kill_for_stop(KillReason::TimedOut);
                    return;
                }
                // Time lost to a mount is not the job's fault. The trouble must first end, or become an outage.
                if self.state.run.outage.is_none() {
                    continue;
                }
            }
            self.report_timeout(&stop, request, condition);
        }

        // If every request was withdrawn, the next stop starts from scratch.
        if self.current_stop().is_none() {
            self.state.observed.stop = StopTracker::default();
        }
    }

    fn job_condition(&self, stop: &StopState) -> JobCondition {
        if self.state.run.open_attempt().is_some_and(Attempt::has_exited) {
            JobCondition::Exited
        } else if stop.may_have_signalled()
            || stop.is_forced()
            || self.is_killing_for_stop()
            || self.state.observed.is_launching()
        {
            JobCondition::Touched
        } else {
            JobCondition::Untouched
        }
    }

    fn job_cannot_save(&self, request: &StopRequest) -> bool {
        self.state.job().is_some_and(|job| matches!(handler_status(job, &request.policy), HandlerStatus::CannotSave(_)))
    }

    fn is_a_kill_in_an_outage(&self, stop: &StopState) -> bool {
        self.state.run.outage.is_some() && (stop.has_kill_request() || stop.is_forced())
    }

    /// Tells the caller that the job is dead. The attempt's result has to wait for the mount, but the caller need not.
    fn reply_to_kill_in_an_outage(&mut self, stop: &StopState, request: &StopRequest) {
        // The caller of a restart keeps waiting, for the launch.
        if !self.state.callers.is_waiting(&request.request) || matches!(request.kind, StopKind::Restart { .. }) {
            return;
        }
        let Some(outage) = self.state.mount_trouble() else { return };
        let detail = format!("the job was killed, and its checkpoints cannot be checked while {outage}");
        let receipt = self.early_receipt(stop, StopOutcome::Lost, detail);
        self.reply(&request.request, Reply::Stopped { receipt, then: None });
    }

    /// The uptime at which a request times out. This moves later while the job makes visible progress toward a save.
    fn request_deadline(&self, stop: &StopState, request: &StopRequest, condition: JobCondition) -> Duration {
        let tracker = &self.state.observed.stop;
        let since = tracker.waiting_since[&request.request];
        let timeout = request.policy.timeout();

        if self.is_a_kill_in_an_outage(stop) {
            return since + KILL_TIMEOUT_IN_AN_OUTAGE;
        }
        if let Some(exited_at) = tracker.exited_at {
            return if self.state.run.outage.is_some() { since + timeout } else { exited_at + VERIFY_TIMEOUT };
        }
        if request.kind == StopKind::Kill || stop.is_forced() {
            // The kill's time counts from the latest request, however long an earlier one has waited.
            return tracker.waiting_since.values().copied().fold(since, Duration::max) + KILL_TIMEOUT;
        }

        let mut deadline = since + timeout;
        if let Some(bytes_arrived_at) = tracker.bytes_arrived_at
            && !tracker.signal_was_ignored()
        {
            let while_saving = bytes_arrived_at + timeout.min(MAX_PAUSE_IN_A_SAVE);
            deadline = deadline.max(while_saving.min(since + request.policy.longest_wait()));
        }
        // The next periodic checkpoint may be hours away. Unless a timeout was given, the stop waits while steps come.
        if let Some(stepped_at) = tracker.stepped_at
            && condition == JobCondition::Untouched
            && request.policy.timeout.is_none()
        {
            deadline = deadline.max(stepped_at + timeout);
        }
        deadline
    }

    /// Records that a request has timed out, if that is new, and answers its caller.
    fn report_timeout(&mut self, stop: &StopState, request: &StopRequest, condition: JobCondition) {
        let id = &request.request;
        // Other requests, such as a signal's, have no caller to tell. Whoever caused them still expects the job to end.
        let can_be_withdrawn = matches!(
            request.kind,
            StopKind::Graceful | StopKind::Restart { .. } | StopKind::Kill | StopKind::WrongStart
        );
        let withdrawn = can_be_withdrawn && condition == JobCondition::Untouched;

        let why = self.why_still_running(stop);
        let standing = if withdrawn {
            "The job was not touched, and this request is cancelled"
        } else {
            "The stop stays in force"
        };
        let detail = format!(
            "{why}. {standing}: `trainctl graceful-stop --timeout DURATION` waits again, \
             and `trainctl kill` ends the job now"
        );
        let receipt = self.early_receipt(stop, StopOutcome::StillRunning, detail.clone());
        if !stop.timed_out.contains(id) {
            self.record(Record::StopTimedOut { request: id.clone(), withdrawn, detail });
        }
        if self.state.callers.is_waiting(id) {
            self.reply(id, Reply::Stopped { receipt, then: None });
        }
    }

    /// A receipt for a caller that is answered before the attempt has a result.
    fn early_receipt(&self, stop: &StopState, outcome: StopOutcome, detail: String) -> Receipt {
        let receipt = Receipt::new(outcome, self.state.run.checkpoint.as_ref(), stop.began, self.now.wall);
        Receipt { detail: Some(detail), ..receipt }
    }

    /// The most likely reason why the stop is not over.
    fn why_still_running(&self, stop: &StopState) -> String {
        if let Some(outage) = self.state.mount_trouble() {
            return if self.state.run.open_attempt().is_some_and(Attempt::has_exited) {
                format!("the job has ended, and its checkpoint cannot be verified while {outage}")
            } else if stop.is_forced() {
                format!("{outage}, and the job's processes may not die until it is back")
            } else {
                outage.to_string()
            };
        }

        let presence = self.state.job().map(|job| &job.presence);
        if self.state.observed.is_launching() {
            "the launch has not finished; check the mounts and the runtime".to_owned()
        } else if let Some(Presence::Unreachable(why)) = presence {
            why.clone()
        } else if let Some(Presence::Exited(_)) = presence {
            "the job has ended, but its checkpoint folder does not answer; check the mount".to_owned()
        } else if stop.baseline_due && !stop.is_forced() {
            "the checkpoint folder does not answer; check the mount".to_owned()
        } else if self.is_killing_for_stop() {
            "its processes are still running after SIGKILL; look for a hung mount or GPU in `dmesg`".to_owned()
        } else if let Some(step) = self.step_saved_since_signal(stop) {
            format!("step {step} is saved and verified, but the job has not exited")
        } else if stop.may_have_signalled() {
            "the job got the stop signal, but no checkpoint has appeared; `trainctl stacks` shows where it is"
                .to_owned()
        } else {
            self.why_not_signalled()
        }
    }

    /// The step of the newest checkpoint, if it holds everything that was trained before the signal.
    fn step_saved_since_signal(&self, stop: &StopState) -> Option<u64> {
        let step = self.state.run.checkpoint_step()?;
        checkpoint_covers(step, stop.baseline_at_signal.as_ref()?, &self.state.job()?.progress).then_some(step)
    }

    fn why_not_signalled(&self) -> String {
        if let (Some(attempt), Some(job)) = (self.state.run.open_attempt(), self.state.job()) {
            match handler_status(job, attempt.policy()) {
                HandlerStatus::CannotSave(why) => return why,
                HandlerStatus::Missing(why) => {
                    return format!("{why}. No checkpoint was saved in time{}", next_save_hint(job));
                }
                HandlerStatus::Armed | HandlerStatus::Pending => {}
            }
            if job.has_a_rank_without_probe() {
                return "nothing shows that its stop handler is armed; if you know that it is, pass --assume-armed"
                    .to_owned();
            }
        }
        "its stop handler is not armed yet".to_owned()
    }
}

/// Says in parentheses how far away the next periodic checkpoint is. Returns an empty string if that is unknown.
fn next_save_hint(job: &JobReport) -> String {
    let (Some(step), Some(interval)) = (job.progress.step, job.progress.declared.save_interval) else {
        return String::new();
    };
    format!(" (the next is {} away)", text::pluralize(interval - step % interval, "step"))
}
