//! What a job may be busy with, and how long that may take.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::config::{StallTimeout, WatchdogConfig};
use crate::domain::run::{Activity, CheckpointReport, JobReport};

/// In floors: the limit for what has not been seen yet.
const GENEROUS: u32 = 12;

/// What the job shows that it is doing.
pub fn activity(job: &JobReport, checkpoints: Option<&CheckpointReport>) -> Activity {
    let progress = &job.progress;
    let is_current = |step: &u64| Some(*step) >= progress.step && !progress.saves_in_background;
    let unfinished = checkpoints.iter().flat_map(|report| &report.unfinished);
    if progress.step.is_none() && job.step_counter.is_none() {
        Activity::StartUp
    } else if progress.saving.iter().chain(unfinished.filter(|_| !progress.loop_began)).any(is_current) {
        Activity::Save
    } else if job.step_counter.is_some_and(|step_counter| step_counter.evaluating) {
        Activity::Evaluation
    } else {
        Activity::Step
    }
}

/// For a job with no probe, which evaluates without a word.
fn evaluation_is_due(job: &JobReport) -> bool {
    let progress = &job.progress;
    let Some((step, interval)) = progress.step.zip(progress.declared.eval_interval.filter(|interval| *interval > 0))
    else {
        return false;
    };
    let at_this_step = step % interval == 0 && progress.validation.is_none_or(|(at, _)| at != step);
    job.step_counter.is_none()
        && (at_this_step || interval - step % interval < progress.declared.log_interval.unwrap_or(1))
}

pub struct Limits<'a> {
    pub settings: &'a WatchdogConfig,
    pub longest_seconds: &'a BTreeMap<Activity, f64>,
    pub save_deadline: Duration,
}

impl Limits<'_> {
    fn of(&self, activity: Activity) -> Duration {
        let floor = self.settings.floor.0;
        let (floors, times) = match activity {
            Activity::StartUp => (3, 3.0),
            Activity::Step => (1, 10.0),
            Activity::Evaluation | Activity::Save => (1, 5.0),
        };
        let seen =
            self.longest_seconds.get(&activity).and_then(|seconds| Duration::try_from_secs_f64(seconds * times).ok());
        let learnt = seen.map_or(floor * GENEROUS, |seen| seen.max(floor * floors));
        match self.settings.stall_timeout {
            StallTimeout::After(given) if activity == Activity::Step => given.0,
            StallTimeout::After(given) => learnt.max(given.0),
            StallTimeout::Auto | StallTimeout::Off => learnt,
        }
    }

    /// The longest of all that the job may be doing.
    pub fn for_job(&self, job: &JobReport, shown: Activity) -> Duration {
        let progress = &job.progress;
        if job.has_lost_a_rank && shown != Activity::StartUp {
            return self.of(Activity::Save).min(self.save_deadline);
        }
        let is_mute =
            job.step_counter.is_none() && !progress.loop_began && self.settings.stall_timeout == StallTimeout::Auto;
        let possible = [
            (shown, true),
            (
                Activity::Save,
                is_mute || progress.is_leaving() || progress.saves_in_background && progress.saving.is_some(),
            ),
            (
                Activity::Evaluation,
                evaluation_is_due(job) || progress.is_leaving() || progress.declared.evaluates_unannounced,
            ),
            (Activity::Evaluation, is_mute && self.longest_seconds.contains_key(&Activity::Evaluation)),
        ];
        possible.into_iter().filter(|(_, may)| *may).map(|(activity, _)| self.of(activity)).max().unwrap_or_default()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::domain::run::StepCounter;

    fn minutes(stall_timeout: &str, longest_seconds: &[(Activity, f64)], change: impl Fn(&mut JobReport)) -> u64 {
        let settings = WatchdogConfig { stall_timeout: stall_timeout.parse().unwrap(), ..WatchdogConfig::default() };
        let mut job = JobReport::default();
        (job.progress.loop_began, job.progress.step, job.progress.declared.eval_interval) = (true, Some(95), Some(100));
        change(&mut job);
        let limits = Limits {
            settings: &settings,
            longest_seconds: &longest_seconds.iter().copied().collect(),
            save_deadline: Duration::from_secs(1800),
        };
        limits.for_job(&job, activity(&job, None)).as_secs() / 60
    }

    #[test]
    fn each_limit_is_generous_until_seen_and_never_below_the_floor() {
        let step = |seconds| minutes("auto", &[(Activity::Step, seconds)], |_| ());
        assert_eq!([minutes("auto", &[], |_| ()), step(2.0), step(300.0)], [120, 10, 50]);
        let saving = |job: &mut JobReport| job.progress.saving = Some(95);
        assert_eq!(
            [minutes("auto", &[(Activity::Step, 2.0)], saving), minutes("auto", &[(Activity::Save, 600.0)], saving)],
            [120, 50]
        );
    }

    #[test]
    fn a_given_timeout_holds_between_steps_alone() {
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
        assert_eq!(limit(|job| (job.progress.step, job.progress.validation) = (Some(100), Some((100, 2.0)))), 1);
    }
}
