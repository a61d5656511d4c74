//! Works out what a job is doing, and how long it may go without progress before it counts as hung.
//!
//! With the default `watchdog.floor` of 10 minutes, the limits are:
//!
//! | Activity | Until it has been timed | Afterwards |
//! |---|---|---|
//! | Start-up | 2 hours | 3 times the longest so far, and at least 30 minutes |
//! | Step | 2 hours | 10 times the longest so far, and at least 10 minutes |
//! | Evaluation, save | 2 hours | 5 times the longest so far, and at least 10 minutes |
//!
//! A fixed `watchdog.stall_timeout` replaces the limit for a step, and is a minimum for the other activities.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::config::{StallTimeout, WatchdogConfig};
use crate::domain::run::{Activity, CheckpointReport, JobReport};

/// An activity that has not been timed yet may take this many times `watchdog.floor`.
const FLOORS_UNTIL_TIMED: u32 = 12;

/// What the job's log, its probe and its checkpoint folder show that it is doing.
pub fn activity(job: &JobReport, checkpoints: Option<&CheckpointReport>) -> Activity {
    if job.progress.step.is_none() && job.step_counter.is_none() {
        Activity::StartUp
    } else if is_saving_in_foreground(job, checkpoints) {
        Activity::Save
    } else if job.progress.last_skipped.is_some() && job.progress.loss_line.is_none() {
        // The job has only skipped steps so far, so its first real step, which may compile kernels, is still to come.
        Activity::StartUp
    } else if job.step_counter.is_some_and(|step_counter| step_counter.evaluating) {
        Activity::Evaluation
    } else {
        Activity::Step
    }
}

/// Whether training is paused for a save. A save that the job has already trained past does not count.
fn is_saving_in_foreground(job: &JobReport, checkpoints: Option<&CheckpointReport>) -> bool {
    let progress = &job.progress;
    if progress.saves_in_background {
        return false;
    }
    let is_current = |step: &u64| Some(*step) >= progress.step;
    // A job that does not log the start of its loop does not log its saves either, so only the folder shows them.
    let shows_on_disk =
        !progress.loop_began && checkpoints.is_some_and(|report| report.unfinished.iter().any(is_current));
    progress.saving.as_ref().is_some_and(is_current) || shows_on_disk
}

/// Whether a job without the probe may be evaluating. Its log does not say when an evaluation begins.
fn evaluation_is_due(job: &JobReport) -> bool {
    let progress = &job.progress;
    let (Some(step), Some(interval)) = (progress.step, progress.declared.eval_interval) else { return false };
    if job.step_counter.is_some() || interval == 0 {
        return false;
    }
    let is_due_now = step % interval == 0 && progress.validation.is_none_or(|(validated, _)| validated != step);
    let is_due_before_next_logged_step = interval - step % interval < progress.declared.log_interval.unwrap_or(1);
    is_due_now || is_due_before_next_logged_step
}

/// What the time limits are computed from.
pub struct Limits<'a> {
    pub settings: &'a WatchdogConfig,
    /// The longest that each activity has taken so far.
    pub longest_seconds: &'a BTreeMap<Activity, f64>,
    pub stop_timeout: Duration,
}

impl Limits<'_> {
    fn for_activity(&self, activity: Activity) -> Duration {
        let floor = self.settings.floor.0;
        let (min_floors, factor) = match activity {
            Activity::StartUp => (3, 3.0),
            Activity::Step => (1, 10.0),
            Activity::Evaluation | Activity::Save => (1, 5.0),
        };
        let scaled =
            self.longest_seconds.get(&activity).and_then(|seconds| Duration::try_from_secs_f64(seconds * factor).ok());
        let automatic = scaled.map_or(floor * FLOORS_UNTIL_TIMED, |scaled| scaled.max(floor * min_floors));
        match self.settings.stall_timeout {
            StallTimeout::After(fixed) if activity == Activity::Step => fixed.0,
            StallTimeout::After(fixed) => automatic.max(fixed.0),
            StallTimeout::Auto | StallTimeout::Off => automatic,
        }
    }

    /// The limit for a job that appears to be doing `activity`. It is the longest for anything the job may be doing.
    pub fn for_job(&self, job: &JobReport, activity: Activity) -> Duration {
        // A job that has lost a rank cannot train. At most, the other ranks are finishing a save.
        if job.has_lost_a_rank && activity != Activity::StartUp {
            return self.for_activity(Activity::Save).min(self.stop_timeout);
        }
        let progress = &job.progress;
        // With no probe and a log that shows only steps, any pause may be a save or an evaluation.
        let shows_only_steps =
            job.step_counter.is_none() && !progress.loop_began && self.settings.stall_timeout == StallTimeout::Auto;
        let may_be_saving =
            shows_only_steps || progress.is_exiting() || (progress.saves_in_background && progress.saving.is_some());
        let may_be_evaluating = evaluation_is_due(job)
            || progress.is_exiting()
            || progress.declared.evaluates_unannounced
            || (shows_only_steps && self.longest_seconds.contains_key(&Activity::Evaluation));

        let mut limit = self.for_activity(activity);
        if may_be_saving {
            limit = limit.max(self.for_activity(Activity::Save));
        }
        if may_be_evaluating {
            limit = limit.max(self.for_activity(Activity::Evaluation));
        }
        limit
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::domain::run::StepCounter;

    /// The limit in minutes for a job at step 95 that evaluates every 100 steps, after `change` is applied to it.
    fn minutes(stall_timeout: &str, longest_seconds: &[(Activity, f64)], change: impl Fn(&mut JobReport)) -> u64 {
        let settings = WatchdogConfig { stall_timeout: stall_timeout.parse().unwrap(), ..WatchdogConfig::default() };
        let mut job = JobReport::default();
        job.progress.loop_began = true;
        job.progress.step = Some(95);
        job.progress.declared.eval_interval = Some(100);
        change(&mut job);
        let limits = Limits {
            settings: &settings,
            longest_seconds: &longest_seconds.iter().copied().collect(),
            stop_timeout: Duration::from_secs(1800),
        };
        limits.for_job(&job, activity(&job, None)).as_secs() / 60
    }

    #[test]
    fn each_limit_is_generous_until_timed_and_never_below_the_floor() {
        let step = |seconds| minutes("auto", &[(Activity::Step, seconds)], |_| ());
        assert_eq!([minutes("auto", &[], |_| ()), step(2.0), step(300.0)], [120, 10, 50]);
        let saving = |job: &mut JobReport| job.progress.saving = Some(95);
        assert_eq!(
            [minutes("auto", &[(Activity::Step, 2.0)], saving), minutes("auto", &[(Activity::Save, 600.0)], saving)],
            [120, 50]
        );
    }

    #[test]
    fn a_fixed_timeout_applies_only_between_steps() {
        let limit = |change: fn(&mut JobReport)| minutes("1m", &[], change);
        assert_eq!(limit(|_| ()), 1);
        assert_eq!(limit(|job| job.progress.step = None), 120);
        assert_eq!(limit(|job| job.progress.target = Some(95)), 120);
        assert_eq!(limit(|job| job.step_counter = Some(StepCounter { count: 1, evaluating: true })), 120);
        assert_eq!(limit(|job| job.has_lost_a_rank = true), 30);
        assert_eq!(limit(|job| job.progress.saving = Some(50)), 1, "a save that the job has trained past");
    }

    #[test]
    fn without_the_probe_an_evaluation_is_foreseen() {
        let limit = |change: fn(&mut JobReport)| minutes("1m", &[], change);
        assert_eq!(limit(|job| job.progress.step = Some(100)), 120);
        assert_eq!(limit(|job| job.progress.declared.log_interval = Some(19)), 120);
        let has_evaluated = |job: &mut JobReport| {
            job.progress.step = Some(100);
            job.progress.validation = Some((100, 2.0));
        };
        assert_eq!(limit(has_evaluated), 1);
    }
}
