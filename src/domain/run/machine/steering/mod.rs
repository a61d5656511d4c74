//! Steers a running job: passes changes and requests for saves to its probe, and records what came of them.
//!
//! A request is recorded first, and then handed to the probe until the probe reports that all ranks have accepted it.
//! Those reports stay in the job's files, so a new supervisor carries on with no special code.
//!
//! `callers` takes the requests of commands and answers them. `saves` judges requested saves, and asks for them by the
//! clock.

mod callers;
mod saves;

use std::time::Duration;

use super::stop::UNSTEERABLE_REQUEST_ID;
use super::{NETWORK_FS_SETTLE_TIME, State, Transition, is_time_to_send, track_since};
use crate::domain::run::result::why_unsteerable;
use crate::domain::run::{Attempt, JobOperation, Record, StopKind};
use crate::domain::steering::{PendingChange, SteeringSpec};

pub(super) use callers::SteeringCallers;

/// On one host, a job that trains without a report from the probe is believed to have none after this long.
const LOCAL_SETTLE_TIME: Duration = Duration::from_secs(2);

/// What this supervisor has seen of the open attempt's steering.
#[derive(Debug, Default)]
pub(super) struct SteeringTracker {
    /// Since when the job has been logging steps although its probe has said nothing about steering.
    silent_since: Option<Duration>,
    /// What the probe was last told, and when.
    sent: Option<SteeringSpec>,
    sent_at: Option<Duration>,
    /// Since when a requested save has been logged as done without a scan finding it.
    save_missing_since: Option<Duration>,
}

/// Whether the job acts on requests.
#[derive(Debug, PartialEq)]
pub(super) enum Steerability {
    Yes,
    /// The job has not reached its first step, or has not been polled.
    Unknown,
    /// Holds the reason, and the fix.
    No(String),
}

impl State {
    pub(super) fn steerability(&self) -> Steerability {
        let (Some(attempt), Some(job)) = (self.run.open_attempt(), self.job()) else { return Steerability::Unknown };
        if job.steering.is_steerable {
            return Steerability::Yes;
        }
        // The log and the probe's events are different files, which a network file system may show in any order.
        let may_lag = attempt.spec.nodes.len() > 1 || self.checkpoints().is_none_or(|scan| scan.is_on_network_fs);
        let settle_time = if may_lag { NETWORK_FS_SETTLE_TIME } else { LOCAL_SETTLE_TIME };
        let silent_since = self.observed.steering.silent_since;
        let stays_silent = silent_since.is_some_and(|since| self.observed.job.is_fresh_since(since + settle_time));
        if attempt.attached || job.steering.obstacle.is_some() || stays_silent {
            Steerability::No(why_unsteerable(attempt, job))
        } else {
            Steerability::Unknown
        }
    }
}

impl Transition<'_> {
    /// Records the changes that the job has applied. This also runs on the job's last report, so none is missed.
    pub(super) fn record_applied_changes(&mut self) {
        let run = &self.state.run;
        if !run.live_attempt().is_some_and(Attempt::was_launched) {
            return;
        }
        let Some(job) = self.state.job() else { return };
        let mut records = Vec::new();
        for PendingChange { request, change } in &run.steering.pending {
            if let Some(step) = job.steering.accepted.get(request) {
                records.push(Record::ChangeApplied { request: request.clone(), change: *change, step: *step });
            }
        }
        let is_silent = job.progress.step.is_some() && !job.steering.is_steerable && self.state.mounts_are_healthy();
        track_since(&mut self.state.observed.steering.silent_since, is_silent, self.now.uptime);
        for record in records {
            self.record(record);
        }
    }

    pub(super) fn steer(&mut self) {
        if !self.state.run.live_attempt().is_some_and(Attempt::was_launched) {
            return;
        }
        self.finish_requested_saves();
        match self.state.steerability() {
            Steerability::Yes => {
                self.save_by_the_clock();
                self.send_steering_spec();
            }
            Steerability::Unknown => self.send_steering_spec(),
            Steerability::No(why) => self.give_up_steering(&why),
        }
    }

    /// Tells the probe whenever the spec has changed, and again for as long as a request has not been accepted.
    fn send_steering_spec(&mut self) {
        let State { run, observed, .. } = &mut *self.state;
        let (Some(attempt), Some(job)) = (run.live_attempt(), observed.job.latest()) else { return };
        let saves = attempt.pending_saves.iter().map(|save| save.request.clone());
        let spec = SteeringSpec {
            saves: saves.filter(|request| !job.steering.accepted.contains_key(request)).collect(),
            is_required: attempt.steering_at_launch.matters_after(attempt.resume_step()),
            ..run.steering.spec()
        };
        let tracker = &mut observed.steering;
        let has_requests = !spec.pending.is_empty() || !spec.saves.is_empty();
        // The launch has written the first spec.
        let is_new = match &tracker.sent {
            Some(sent) => *sent != spec,
            None => spec.applied != attempt.steering_at_launch.applied,
        };
        if is_new {
            tracker.sent_at = None;
        }
        if (is_new || has_requests) && is_time_to_send(&mut tracker.sent_at, self.now.uptime) {
            tracker.sent = Some(spec.clone());
            self.on_job(JobOperation::Steer(spec));
        }
    }

    /// Deals with a job that acts on no request.
    fn give_up_steering(&mut self, why: &str) {
        let run = &self.state.run;
        let Some(attempt) = run.live_attempt() else { return };
        // A job that trains on without the changes would save steps that nobody asked for.
        if attempt.steering_at_launch.matters_after(attempt.resume_step()) {
            if !self.current_stop().is_some_and(|stop| stop.has_request(UNSTEERABLE_REQUEST_ID)) {
                self.request_own_stop(UNSTEERABLE_REQUEST_ID, StopKind::Unsteerable);
            }
            return;
        }

        let mut records = Vec::new();
        for pending in &run.steering.pending {
            let PendingChange { request, change } = pending.clone();
            // What was pending at the launch comes to no change at all, such as a scale of 1, so the job obeys it.
            records.push(if attempt.steering_at_launch.pending.contains(pending) {
                Record::ChangeApplied { request, change, step: attempt.resume_step().saturating_add(1) }
            } else {
                Record::ChangeRefused { request, change, why: why.to_owned() }
            });
        }
        let step = self.state.job().and_then(|job| job.progress.step).unwrap_or(0);
        let warning = if attempt.attached && run.steering.applied.affects_steps_after(step) {
            Some("the attached job trains without this run's learning rate scale and skipped steps".to_owned())
        } else if attempt.spec.save_every.is_some() && !attempt.attached {
            Some(format!("checkpoints.save_every has no effect, because {why}"))
        } else {
            None
        };
        for record in records {
            self.record(record);
        }
        self.fail_requested_saves(why);
        if let Some(warning) = warning {
            self.warn(warning);
        }
    }
}
