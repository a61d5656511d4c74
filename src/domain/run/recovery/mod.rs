//! Decides whether a run is launched again after an attempt has ended, when, and from which checkpoint.
//!
//! A failure that may be transient gets a restart after a back-off, up to `restart.max_without_progress` times. If the
//! job fails the same way twice soon after loading a checkpoint, the next restart tries the checkpoint before. If that
//! does not help either, trainctl gives up and restores the checkpoint that it skipped.

use std::path::Path;
use std::time::Duration;

use super::result::ExitedAttempt;
use crate::config::HumanDuration;
use crate::domain::failure::{FailureClass, RetryCondition};
use crate::domain::run::{
    Attempt, AttemptResult, CheckpointReport, Exit, Failure, JobReport, KillDecision, RestartState, Run,
    ScheduledRestart, SetAsideFrom, StopKind, TrainingFault,
};
use crate::text;

/// A failure within this many steps of loading a checkpoint may be caused by that checkpoint.
const STEPS_AFTER_A_LOAD: u64 = 100;
/// Some failures are retried only if the job had run for this long.
const LONG_RUN: Duration = Duration::from_secs(3600);
/// A reboot is not the job's fault, so it gets this many restarts even if restarts are turned off.
const MIN_RESTARTS_AFTER_A_REBOOT: u32 = 3;
/// The run is given up after this many interruptions with no new checkpoint. Several preemptions in a row are normal,
/// but a time limit that is shorter than the job's start-up would interrupt it for ever.
const MAX_INTERRUPTIONS: u32 = 10;
/// Megatron exits with this status when it wants to be restarted, in order to check a suspicious result.
const STATUS_RESUME_TO_DIAGNOSE: i32 = 16;
/// Exit statuses that forbid a restart, each with the reason to report.
const FATAL_STATUSES: [(i32, &str); 2] = [
    (17, "Megatron exited with status 17, which means that it found its results to be wrong"),
    (93, "ft_launcher exited with status 93, which asks not to be restarted"),
];

/// Completes an attempt's result with what follows from it: a restart, a reason to give up, or neither.
pub fn decide(run: &Run, exited: ExitedAttempt<'_>, result: AttemptResult) -> AttemptResult {
    let ExitedAttempt { attempt, exit, job, checkpoints, now } = exited;
    let ran_for = Duration::try_from(now.duration_since(attempt.began)).unwrap_or_default();
    Recovery { history: &run.restart_state, attempt, exit, job, checkpoints, ran_for }.decide(result)
}

/// What to do about an attempt that would otherwise be the run's last.
enum Decision {
    /// Launch again, first setting aside any checkpoints in `avoid`.
    Restart { avoid: Option<SetAsideFrom> },
    /// Do not launch again, for the reason given.
    GiveUp(String),
}

/// Everything that the decision is based on.
struct Recovery<'a> {
    /// What happened before this attempt's end.
    history: &'a RestartState,
    attempt: &'a Attempt,
    exit: &'a Exit,
    job: &'a JobReport,
    checkpoints: &'a CheckpointReport,
    ran_for: Duration,
}

impl Recovery<'_> {
    fn decide(&self, mut result: AttemptResult) -> AttemptResult {
        let Self { history, attempt, exit, job, .. } = *self;
        if attempt.is_interrupted() && history.interruptions >= MAX_INTERRUPTIONS && !result.is_final() {
            let fix = "give the job time to reach a save, or have it save sooner";
            result.halted =
                Some(format!("{MAX_INTERRUPTIONS} interruptions in a row produced no new checkpoint; {fix}"));
        }
        // What follows a stop, or a launch that is retried, does not count as a restart. See `Attempt::next_launch`.
        let may_have_misread = self.may_have_misread_tracker_files();
        let was_stopped = attempt.stop.is_some() && !may_have_misread;
        if was_stopped || attempt.attached || result.is_final() || exit.retry {
            return result;
        }
        if let Some(mount) = &attempt.outage_mount
            && self.may_have_died_of_an_outage(&result)
        {
            return self.restart_after_outage(result, mount);
        }

        let decision = if let Some(failure) = &mut result.failure {
            if exit.not_started.is_some() && attempt.request.is_some() {
                // The operator who asked for the launch gets the error.
                return result;
            } else if may_have_misread {
                Decision::Restart { avoid: None }
            } else if exit.not_started.is_some() {
                // An automatic launch has failed. A mount or a driver may only be late, so it is tried again.
                *failure = self.failure_to_relaunch(failure);
                Decision::Restart { avoid: attempt.restart.as_ref().and_then(|restart| restart.avoid.clone()) }
            } else {
                self.decide_after_failure(failure)
            }
        } else if let Some(KillDecision { fault, why, skip, .. }) = &attempt.kill_decision
            && let Some(since) = fault.jump_step()
        {
            let from = skip.map_or(since, |steps| steps.first);
            Decision::Restart { avoid: Some(SetAsideFrom { from, why: why.clone() }) }
        } else if job.progress.exit_is_planned && attempt.spec.restart.after_planned_exit {
            Decision::Restart { avoid: None }
        } else {
            return result;
        };

        let number = history.restarts_without_progress + 1;
        match self.apply_restart_limit(decision, number, &result) {
            Decision::Restart { avoid } => {
                let pause = job.finding.as_ref().map_or(Duration::ZERO, |finding| finding.pause);
                let backoff = attempt.spec.restart.delay(number).max(pause);
                result.restart = Some(self.schedule_restart(number, backoff, avoid));
            }
            Decision::GiveUp(why) => {
                result.halted = Some(why);
                result.put_back = self.group_to_put_back();
            }
        }
        result
    }

    /// Gives up instead of restarting, if restart `number` is more than the run is allowed.
    fn apply_restart_limit(&self, decision: Decision, number: u32, result: &AttemptResult) -> Decision {
        let Decision::Restart { avoid } = &decision else { return decision };
        let mut limit = self.attempt.spec.restart.max_without_progress;
        // If restarts are off, an automatic launch that failed is taken to be the one after a reboot.
        if self.exit.rebooted || (self.exit.not_started.is_some() && limit == 0) {
            limit = limit.max(MIN_RESTARTS_AFTER_A_REBOOT);
        }
        let is_a_spike_rollback = result.failure.is_none() && avoid.is_some();
        if number <= limit || is_a_spike_rollback {
            decision
        } else if limit == 0 {
            Decision::GiveUp("restart.max_without_progress is 0".to_owned())
        } else {
            Decision::GiveUp(format!(
                "{} in a row produced no new checkpoint",
                text::pluralize(limit.into(), "restart")
            ))
        }
    }

    fn schedule_restart(&self, number: u32, backoff: Duration, avoid: Option<SetAsideFrom>) -> ScheduledRestart {
        let first_avoided = avoid.as_ref().map(|avoid| avoid.from);
        let first_bad_step = [first_avoided, self.job.losses.lasting_nan()].into_iter().flatten().min();
        let resumes_at = self.newest_checkpoint_before(first_bad_step);
        let skip = self.attempt.kill_decision.as_ref().and_then(|decision| decision.skip).filter(|_| avoid.is_some());
        ScheduledRestart { number, after: HumanDuration(backoff), resumes_at, avoid, skip }
    }

    /// The set-aside checkpoints to restore on giving up. Skipping them did not help, so they were not to blame.
    fn group_to_put_back(&self) -> Option<u64> {
        let skipped = self.history.skipped_checkpoint?;
        if self.newest_checkpoint_before(None) < Some(skipped.step) { skipped.group } else { None }
    }

    /// Rewords the failure of an automatic launch so that it keeps the class of the failure that led to the restart.
    fn failure_to_relaunch(&self, launch_failure: &Failure) -> Failure {
        let message = format!("it could not be launched again: {}", launch_failure.message);
        match self.history.last_failure() {
            Some(earlier) if self.attempt.restart.is_some() && !earlier.is_an_outage() => {
                Failure { message, ..earlier.clone() }
            }
            _ => Failure::new(FailureClass::Unknown.finding(), message, None),
        }
    }

    /// Whether the job was killed for starting at the wrong step, and a network file system may be the reason.
    ///
    /// On such a mount a job can miss the tracker files once, and begin at step 0. If it was killed before it saved,
    /// the checkpoints are intact and another launch may work.
    fn may_have_misread_tracker_files(&self) -> bool {
        let Self { attempt, checkpoints, .. } = *self;
        let Some(stop) = &attempt.stop else { return false };
        let is_only_a_wrong_start = stop.requests.iter().all(|request| request.kind == StopKind::WrongStart);
        let good = checkpoints.good_step();
        let is_intact = checkpoints.saves_elsewhere.is_none() && good.is_some() && good == attempt.resumes_from;
        checkpoints.is_on_network_fs && is_intact && is_only_a_wrong_start
    }

    /// Whether an outage can explain the failure. The log is ignored: a job that loses its files can fail in any way.
    fn may_have_died_of_an_outage(&self, result: &AttemptResult) -> bool {
        let was_killed_for_its_loss =
            self.attempt.kill_decision.as_ref().is_some_and(|decision| decision.fault != TrainingFault::Hang);
        result.failure.is_some() && !was_killed_for_its_loss && self.fatal_status().is_none()
    }

    /// Restarts with no back-off. The restart is not counted, and no checkpoint or node is blamed.
    fn restart_after_outage(&self, mut result: AttemptResult, mount: &Path) -> AttemptResult {
        result.failure = result.failure.map(|failure| Failure {
            class: FailureClass::Outage,
            message: format!("{}, after an outage of {}", failure.message, mount.display()),
            retry: true,
            remedy: FailureClass::Outage.finding().remedy,
            node: None,
            ..failure
        });
        // If the job never started, the next launch still has to set aside what this one was meant to.
        let avoid = match &self.attempt.restart {
            Some(restart) if !self.attempt.was_launched() => restart.avoid.clone(),
            _ => None,
        };
        result.restart = Some(self.schedule_restart(self.history.restarts_without_progress, Duration::ZERO, avoid));
        result
    }

    /// Whether the job, or any of its ranks, exited with this status.
    fn has_status(&self, status: i32) -> bool {
        self.exit.code == Some(status)
            || self.job.finding.as_ref().is_some_and(|finding| finding.rank_codes.contains(&status))
    }

    /// If the job's exit status forbids a restart, the reason.
    fn fatal_status(&self) -> Option<&'static str> {
        FATAL_STATUSES.into_iter().find(|(status, _)| self.has_status(*status)).map(|(_, why)| why)
    }

    /// The step of the newest checkpoint before step `bound`, or of the newest of all if there is no bound.
    fn newest_checkpoint_before(&self, bound: Option<u64>) -> Option<u64> {
        let newest = self.checkpoints.newest_complete().map(|checkpoint| checkpoint.step);
        newest.iter().chain(&self.checkpoints.recent).copied().find(|step| bound.is_none_or(|bound| *step < bound))
    }

    /// Decides what follows the failure of a job that was running.
    fn decide_after_failure(&self, failure: &Failure) -> Decision {
        if let Some(why) = self.fatal_status() {
            return Decision::GiveUp(why.to_owned());
        }
        if self.has_status(STATUS_RESUME_TO_DIAGNOSE) || self.exit.rebooted {
            return Decision::Restart { avoid: None };
        }
        if !self.is_retryable(failure) && !self.deserves_one_more_launch(failure) {
            return Decision::GiveUp("another launch would not help".to_owned());
        }
        if self.failed_the_same_way(failure) {
            self.decide_after_repeated_failure(failure)
        } else {
            Decision::Restart { avoid: None }
        }
    }

    /// The condition under which the failure's signature allows a retry, if it has one.
    fn retry_condition(&self, failure: &Failure) -> Option<RetryCondition> {
        self.job.finding.as_ref().filter(|finding| finding.class == failure.class)?.retry_condition
    }

    fn this_attempt_has_stepped(&self) -> bool {
        self.job.progress.step > self.attempt.resumes_from
    }

    fn any_attempt_has_stepped(&self) -> bool {
        self.this_attempt_has_stepped() || self.history.has_stepped()
    }

    /// Whether the failure's class or signature calls for a retry.
    fn is_retryable(&self, failure: &Failure) -> bool {
        match self.retry_condition(failure) {
            Some(RetryCondition::RanLong) => self.this_attempt_has_stepped() && self.ran_for >= LONG_RUN,
            Some(RetryCondition::WorkedBefore) => self.any_attempt_has_stepped(),
            Some(RetryCondition::EarlierCheckpoint) => true,
            None => failure.retry,
        }
    }

    /// Whether to launch once more despite a failure that looks permanent.
    ///
    /// Code that has trained before is seldom broken for good, whatever its error looks like. The exceptions are a
    /// hardware fault, a match of the user's own signature, and a bad last save.
    fn deserves_one_more_launch(&self, failure: &Failure) -> bool {
        let is_certain = self.job.finding.as_ref().is_some_and(|finding| finding.is_specific)
            || failure.class == FailureClass::BadSave;
        let is_new = self.history.failures == 0
            || self.history.last_failure().is_none_or(|earlier| earlier.class != failure.class);
        self.any_attempt_has_stepped() && is_new && !is_certain
    }

    /// Whether this failure repeats the previous one in a way that points at the job or its checkpoint.
    fn failed_the_same_way(&self, failure: &Failure) -> bool {
        let was_killed_from_outside = self.exit.code.is_none() && self.attempt.kill_decision.is_none();
        failure.repeats(self.history.last_failure())
            // Two failures before the first step are not the same if the run has made progress between them.
            && (failure.step.is_some() || self.history.failures > 0)
            // With no log, nothing shows that it failed the same way, or that it got as far as its checkpoint.
            && !self.job.left_no_output
            && !was_killed_from_outside
            && !failure.class.is_external()
    }

    /// Goes back one checkpoint if the one that was loaded may be at fault. A single failure may be the storage's.
    fn decide_after_repeated_failure(&self, failure: &Failure) -> Decision {
        if let Some(skipped) = self.history.skipped_checkpoint {
            let step = skipped.step;
            return Decision::GiveUp(format!("it failed the same way when it resumed from before step {step} too"));
        }
        let cannot_load = self.retry_condition(failure) == Some(RetryCondition::EarlierCheckpoint)
            && !self.this_attempt_has_stepped();
        // A job that died before the load, or between the load and its loop, says nothing against the checkpoint.
        let used_the_checkpoint = cannot_load || self.job.progress.is_loading || self.job.training_began();

        if let Some(from) = self.attempt.non_persistent.or(self.attempt.resumes_from)
            && used_the_checkpoint
            && failure.step.is_none_or(|step| step <= from.saturating_add(STEPS_AFTER_A_LOAD))
            && self.newest_checkpoint_before(Some(from)).is_some()
        {
            let why = if cannot_load {
                format!("the job could not load step {from}")
            } else {
                format!("the job failed the same way twice soon after step {from}")
            };
            Decision::Restart { avoid: Some(SetAsideFrom { from, why }) }
        } else if cannot_load {
            Decision::GiveUp("there is no earlier checkpoint to try".to_owned())
        } else if failure.class == FailureClass::Nan {
            Decision::GiveUp("the NaN came back at the same step".to_owned())
        } else {
            Decision::Restart { avoid: None }
        }
    }
}

#[cfg(test)]
mod tests;
