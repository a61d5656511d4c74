//! When a stop gives up waiting, and what it then says.

use std::time::Duration;

use super::Stopping;
use crate::domain::run::history::StopState;
use crate::domain::run::machine::Transition;
use crate::domain::run::*;
use crate::text;

/// A pause in a save's bytes longer than this no longer extends the deadline.
const LONGEST_PAUSE_IN_A_SAVE: Duration = Duration::from_secs(300);
/// After the job has gone, only a checkpoint folder that hangs can take this long.
const VERIFIED_WITHIN: Duration = Duration::from_secs(120);
const KILL_TIMEOUT: Duration = Duration::from_secs(120);
/// Processes that wait for a hung mount may not die until it answers, and the caller should hear that soon.
const KILL_TIMEOUT_IN_AN_OUTAGE: Duration = Duration::from_secs(7);

impl Transition<'_> {
    pub(super) fn time_out(&mut self) {
        let Some(stop) = self.stop().cloned() else { return };
        let exited = self.state.run.open_attempt().is_some_and(|attempt| attempt.has_exited());
        // A launch that is under way has been told to break off.
        let is_touched = stop.signalling || stop.is_forced() || self.is_ending() || self.state.watch.launching;
        let untouched = !exited && !is_touched;
        for request in &stop.requests {
            self.state.watch.stopping.since.entry(request.request.clone()).or_insert(self.now.uptime);
        }
        for request in &stop.requests {
            let since = self.state.watch.stopping.since[&request.request];
            let hopeless = untouched
                && self.state.job().is_some_and(|job| matches!(assess(job, &request.policy), Handler::Hopeless(_)));
            let exited_at = exited.then(|| *self.state.watch.stopping.exited.get_or_insert(self.now.uptime));
            let is_steady = self.state.mount_trouble().is_none();
            let deadline = match exited_at {
                _ if self.state.run.outage.is_some() && (stop.has_a_kill() || stop.is_forced()) => {
                    if exited || self.state.watch.stopping.is_gone {
                        self.tell_of_a_kill_in_an_outage(&stop, request);
                        continue;
                    }
                    since + KILL_TIMEOUT_IN_AN_OUTAGE
                }
                Some(_) if self.state.run.outage.is_some() => since + request.policy.timeout(),
                Some(at) => at + VERIFIED_WITHIN,
                None => self.deadline(request, since, untouched),
            };
            if !hopeless && self.now.uptime < deadline {
                continue;
            }
            let kills = request.policy.kill_on_timeout && !stop.is_forced() && !exited;
            // Time that a mount has cost is not the job's fault, so the trouble has to pass or become an outage first.
            if kills && !is_steady && self.state.run.outage.is_none() {
                continue;
            }
            if kills && is_steady {
                self.state.watch.stopping.since.insert(request.request.clone(), self.now.uptime);
                return self.end_job(KillReason::TimedOut);
            }

            // Nobody waits on a signal's request, and whoever sent it still expects the job to go.
            let withdrawn = untouched
                && matches!(
                    request.kind,
                    StopKind::Graceful | StopKind::Restart { .. } | StopKind::Kill | StopKind::WrongStart
                );
            let first_time = !stop.timed_out.contains(&request.request);
            let detail = self.why_still_running(&stop, withdrawn);
            let mut receipt =
                Receipt::new(StopOutcome::StillRunning, self.state.run.checkpoint.as_ref(), stop.began, self.now.wall);
            receipt.detail = Some(detail.clone());
            if first_time {
                self.record(Record::StopTimedOut { request: request.request.clone(), withdrawn, detail });
            }
            if self.state.callers.is_waiting(&request.request) {
                self.reply(&request.request, Reply::Stopped { receipt, then: None });
            }
        }
        if self.stop().is_none() {
            self.state.watch.stopping = Stopping::default();
        }
    }

    /// The verdict has to wait for the mount, and the caller need not.
    fn tell_of_a_kill_in_an_outage(&mut self, stop: &StopState, request: &StopRequest) {
        // A restart's caller waits for the launch.
        let is_waiting =
            self.state.callers.is_waiting(&request.request) && !matches!(request.kind, StopKind::Restart { .. });
        let Some(outage) = self.state.mount_trouble().filter(|_| is_waiting) else {
            return;
        };
        let mut receipt =
            Receipt::new(StopOutcome::Lost, self.state.run.checkpoint.as_ref(), stop.began, self.now.wall);
        receipt.detail = Some(format!("the job was killed, and its checkpoints cannot be looked at while {outage}"));
        self.reply(&request.request, Reply::Stopped { receipt, then: None });
    }

    fn deadline(&self, request: &StopRequest, since: Duration, untouched: bool) -> Duration {
        let stopping = &self.state.watch.stopping;
        let timeout = request.policy.timeout();
        if request.kind == StopKind::Kill || self.stop().is_some_and(StopState::is_forced) {
            // The kill is as young as the latest request, however long an earlier one has waited.
            return stopping.since.values().copied().fold(since, Duration::max) + KILL_TIMEOUT;
        }
        let while_saving = stopping
            .bytes_arrived
            .filter(|_| !stopping.signal_was_ignored())
            .map(|arrived| (arrived + timeout.min(LONGEST_PAUSE_IN_A_SAVE)).min(since + request.policy.longest_wait()));
        // The next periodic checkpoint may be hours away. With no timeout given, a job that trains is waited for.
        let while_training =
            stopping.stepped.filter(|_| untouched && request.policy.timeout.is_none()).map(|stepped| stepped + timeout);
        [while_saving, while_training].into_iter().flatten().fold(since + timeout, Duration::max)
    }

    fn why_still_running(&self, stop: &StopState, withdrawn: bool) -> String {
        let job = self.state.job();
        let handler = job.zip(self.state.run.open_attempt()).map(|(job, attempt)| (assess(job, attempt.policy()), job));
        let saved = self.state.run.checkpoint.as_ref().filter(|checkpoint| {
            job.zip(stop.at_signal.as_ref())
                .is_some_and(|(job, baseline)| verdict::covers(checkpoint.step, baseline, &job.progress))
        });
        let has_ended = self.state.run.open_attempt().is_some_and(|attempt| attempt.has_exited());
        let outage = self.state.mount_trouble().map(|outage| {
            if has_ended {
                format!("the job has ended, and its checkpoint cannot be verified while {outage}")
            } else if stop.is_forced() {
                format!("{outage}, and the job's processes may not die until it is back")
            } else {
                outage.to_string()
            }
        });
        let why = match (job.map(|job| &job.presence), saved, handler) {
            _ if outage.is_some() => outage.unwrap_or_default(),
            _ if self.state.watch.launching => {
                "its launch does not return; check the mounts and the runtime".to_owned()
            }
            (Some(Presence::Unreachable(why)), ..) => why.clone(),
            (Some(Presence::Exited(_)), ..) => {
                "the job has ended, but its checkpoint folder does not answer; check the mount".to_owned()
            }
            _ if stop.baseline_due && !stop.is_forced() => {
                "the checkpoint folder does not answer; check the mount".to_owned()
            }
            _ if self.is_ending() => {
                "its processes outlive SIGKILL; look for a hung mount or GPU in `dmesg`".to_owned()
            }
            (_, Some(checkpoint), _) => {
                format!("step {} is saved and verified, but the job has not exited", checkpoint.step)
            }
            _ if stop.signalling => {
                "it was signalled, and no checkpoint has come; `trainctl stacks` shows where it is".to_owned()
            }
            (.., Some((Handler::Hopeless(why), _))) => why,
            (.., Some((Handler::Missing(why), job))) => format!("{why}. None came in time{}", next_save(job)),
            (.., Some((_, job))) if job.ranks.iter().any(|rank| rank.handlers.is_none()) => {
                "nothing shows that its stop handler is armed; if you know that it is, pass --assume-armed".to_owned()
            }
            _ => "its stop handler is not armed yet".to_owned(),
        };
        let standing =
            if withdrawn { "The job was not touched and this request is dropped" } else { "The stop stays in force" };
        format!(
            "{why}. {standing}: `trainctl graceful-stop --timeout DURATION` waits again, and `trainctl kill` ends the job now"
        )
    }
}

fn next_save(job: &JobReport) -> String {
    let Some((step, interval)) = job.progress.step.zip(job.progress.declared.save_interval) else {
        return String::new();
    };
    format!(" (the next is {} away)", text::count(interval - step % interval, "step"))
}
