//! Reacts to a lasting NaN, a spike or a collapse of the loss: reports it, or rolls back if the config says so.
//!
//! `domain::loss_watch` detects these faults. A rollback kills the job, and `recovery` then restarts it from a
//! checkpoint from before the fault. With `on_spike = "skip"`, that restart also skips the steps of the spike.

use std::time::Duration;

use crate::config::{OnBadLoss, OnSpike};
use crate::domain::loss_watch::{BadLoss, Jump};
use crate::domain::run::machine::{State, Transition};
use crate::domain::run::result::why_unsteerable;
use crate::domain::run::{Attempt, JobReport, KillDecision, Record, TrainingFault};
use crate::domain::steering::StepRange;

/// A spike or a collapse must last for this many logged steps to cause a rollback. Most spikes are over sooner.
const LOGGED_STEPS_BEFORE_A_ROLLBACK: u32 = 20;
/// Spikes that are closer together than this count as one incident.
const MIN_TIME_BETWEEN_REPORTS: Duration = Duration::from_secs(600);

impl Transition<'_> {
    pub(super) fn check_loss(&mut self) {
        if self.state.observed.watchdog.is_killing() {
            return;
        }
        match self.rollback_decision() {
            Some(decision) => self.decide_to_kill(decision),
            None => self.report_loss_changes(),
        }
    }

    /// The decision to kill the job for a rollback, if its loss and its settings call for one.
    fn rollback_decision(&mut self) -> Option<KillDecision> {
        let attempt = self.state.run.open_attempt()?;
        let job = self.state.job()?;
        if attempt.attached || attempt.stop.is_some() || job.progress.is_exiting() {
            return None;
        }
        let settings = &attempt.spec.watchdog;
        let bad = job.losses.bad.as_ref();

        let fault = match (job.losses.lasting_nan(), bad) {
            (Some(since), _) if settings.on_nan == OnBadLoss::Rollback => TrainingFault::Nan { since },
            (None, Some(bad))
                if settings.on_spike != OnSpike::Alert
                    && bad.bad_lines >= LOGGED_STEPS_BEFORE_A_ROLLBACK
                    && self.can_roll_back_before(bad.since)
                    && !is_accepted(bad, attempt, job) =>
            {
                fault_of(bad.as_a_jump())
            }
            _ => return None,
        };
        let why = fault.with_values(bad.and_then(|bad| bad.values));
        let mut skip = None;
        if settings.on_spike == OnSpike::Skip && fault.jump_step().is_some() {
            match self.steps_to_skip(bad?, attempt, job) {
                Ok(steps) => skip = Some(steps),
                Err(obstacle) => {
                    self.warn(format!("{fault}, and its steps are not skipped: {obstacle}"));
                    return None;
                }
            }
        }
        Some(KillDecision { fault, why, evidence: Vec::new(), skip })
    }

    /// The steps of a spike, as far as the cap allows, or the reason why they cannot be skipped.
    fn steps_to_skip(&self, bad: &BadLoss, attempt: &Attempt, job: &JobReport) -> Result<StepRange, String> {
        if !job.steering.is_steerable {
            return Err(why_unsteerable(attempt, job));
        }
        // A step's loss comes from the weights before it, so the last step with a good loss may have done the harm.
        let suspects = [bad.last_good, bad.last_good.map(|step| step.saturating_add(1))];
        let first = suspects.into_iter().flatten().find(|step| self.can_roll_back_before(*step)).unwrap_or(bad.since);
        let log_interval = job.progress.declared.log_interval.unwrap_or(1);
        let watched = log_interval.saturating_mul(u64::from(LOGGED_STEPS_BEFORE_A_ROLLBACK - 1));

        let cap = attempt.spec.watchdog.max_skipped_steps();
        let allowed = cap.saturating_sub(self.state.run.steering.skipped_by_watchdog);
        if allowed <= bad.since.saturating_sub(first) {
            return Err(format!(
                "that would exceed watchdog.max_skipped_steps ({cap}); raise it, or use `trainctl rollback --skip`"
            ));
        }
        Ok(StepRange { first, last: bad.since.saturating_add(watched).min(first.saturating_add(allowed - 1)) })
    }

    /// Whether there is a checkpoint from before `step`, and no earlier rollback has already redone that step.
    ///
    /// A spike may well come back on the same data. It is then part of the run, and is left alone.
    fn can_roll_back_before(&self, step: u64) -> bool {
        let has_earlier_checkpoint =
            self.state.checkpoints().is_some_and(|report| report.recent.iter().any(|saved| *saved < step));
        has_earlier_checkpoint && Some(step) > self.state.run.restart_state.spike_redone_to
    }

    /// Records a fault that has not been reported yet, or that the loss has recovered.
    fn report_loss_changes(&mut self) {
        let uptime = self.now.uptime;
        let State { run, observed, .. } = &mut *self.state;
        let (Some(attempt), Some(job)) = (run.open_attempt(), observed.job.latest()) else { return };
        let losses = &job.losses;
        let reported_at = &mut observed.watchdog.loss_reported_at;

        // An attached job's log may go back for days, so its spikes are reported only while they last.
        let may_report_a_jump = (losses.bad.is_some() || !attempt.attached)
            && reported_at.is_none_or(|reported_at| uptime >= reported_at + MIN_TIME_BETWEEN_REPORTS);
        let (fault, values) = if let Some(since) = losses.lasting_nan() {
            (TrainingFault::Nan { since }, losses.bad.as_ref().and_then(|bad| bad.values))
        } else if let Some(jump) = losses.last_jump
            && may_report_a_jump
            && Some(jump.since) > attempt.last_spike
        {
            (fault_of(jump), jump.values)
        } else {
            if attempt.bad_loss.is_some() && losses.bad.is_none() {
                self.record(Record::LossRecovered);
            }
            return;
        };

        if attempt.bad_loss != Some(fault) {
            *reported_at = Some(uptime);
            self.record(Record::LossWentBad { fault, values });
        }
    }
}

fn fault_of(Jump { since, is_a_collapse, .. }: Jump) -> TrainingFault {
    if is_a_collapse { TrainingFault::Collapse { since } } else { TrainingFault::Spike { since } }
}

/// Whether the run has already gone on with this bad loss, in which case no rollback may undo it.
fn is_accepted(bad: &BadLoss, attempt: &Attempt, job: &JobReport) -> bool {
    // The operator may have changed the data, or chosen this very checkpoint.
    let began_with_operators_launch = attempt.request.is_some() && Some(bad.since) <= job.progress.first_step_line;
    let at_checkpoint = attempt.resume_point.as_ref().and_then(|point| point.losses.bad.as_ref());
    let was_left_alone_before = at_checkpoint
        .is_some_and(|earlier| earlier.since == bad.since && earlier.bad_lines >= LOGGED_STEPS_BEFORE_A_ROLLBACK);
    began_with_operators_launch || was_left_alone_before
}
