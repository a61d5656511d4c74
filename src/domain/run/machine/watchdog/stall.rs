//! Reports a job whose next step is overdue, long before its time limit has it killed. This only dumps the ranks'
//! stacks and sends an alert, so a false alarm costs nothing.

use std::collections::VecDeque;
use std::time::Duration;

use super::Stage;
use super::limits::Limits;
use crate::config::StallTimeout;
use crate::domain::run::machine::{SlowOperation, State, Transition};
use crate::domain::run::{Activity, JobOperation, JobReport, Record};
use crate::text;

/// A stall is reported once progress is overdue by a tenth of `watchdog.floor`, within these bounds.
const MIN_GRACE: Duration = Duration::from_secs(5);
const MAX_GRACE: Duration = Duration::from_secs(60);
const MIN_INTERVALS: usize = 10;
const RECENT_INTERVALS: usize = 64;
/// After this many stalls that ended by themselves, pauses of that length count as a habit of the job.
const STALLS_UNTIL_NORMAL: usize = 3;

/// When the job's next step is due, judging by this attempt so far.
#[derive(Debug, Default)]
pub(super) struct StepIntervals {
    step_intervals: VecDeque<Duration>,
    /// The length of each reported stall that ended by itself.
    stalls: Vec<Duration>,
}

impl StepIntervals {
    pub fn add_step_interval(&mut self, interval: Duration) {
        self.step_intervals.push_back(interval);
        if self.step_intervals.len() > RECENT_INTERVALS {
            self.step_intervals.pop_front();
        }
    }

    pub fn add_stall(&mut self, length: Duration) {
        self.stalls.push(length);
    }

    /// The time within which nine of ten recent steps came. Until enough have come, it errs on the long side.
    fn usual_step_interval(&self, limits: &Limits<'_>) -> Option<Duration> {
        let mut intervals = Vec::from(self.step_intervals.clone());
        intervals.sort();
        if intervals.len() >= MIN_INTERVALS {
            return Some(intervals[(intervals.len() - 1) * 9 / 10]);
        }
        // The first step is part of the start-up, so no later one should take longer than that did.
        intervals.last().copied().max(limits.longest(Activity::Step).or(limits.longest(Activity::StartUp)))
    }

    /// A little more than the length that enough of the stalls have had.
    fn recurring_pause(&self) -> Duration {
        let mut stalls = self.stalls.clone();
        stalls.sort();
        stalls.iter().nth_back(STALLS_UNTIL_NORMAL - 1).map_or(Duration::ZERO, |length| length.mul_f64(1.25))
    }
}

impl Transition<'_> {
    pub(super) fn check_for_stall(&mut self) {
        let State { run, observed, .. } = &mut *self.state;
        let (Some(attempt), Some(job)) = (run.open_attempt(), observed.job.latest()) else { return };
        let watchdog = &mut observed.watchdog;
        let activity = watchdog.progress.current_activity(job, observed.checkpoints.latest());
        let limits = Limits::of(run, attempt);
        let idle_time = watchdog.clock - watchdog.idle_since;

        match &watchdog.stage {
            Stage::Watching if observed.in_progress.is_none() => {
                let settings = &attempt.spec.watchdog;
                if settings.stall_timeout == StallTimeout::Off || attempt.stalled.is_some() || attempt.stop.is_some() {
                    return;
                }
                let intervals = &watchdog.progress.intervals;
                let Some(usual) = limits.usual_pause(job, activity, intervals.usual_step_interval(&limits)) else {
                    return;
                };
                let grace = (settings.floor.0 / 10).clamp(MIN_GRACE, MAX_GRACE);
                // Past the time limit, the job is examined in full anyway.
                if ((usual + grace).max(intervals.recurring_pause())..limits.for_job(job, activity))
                    .contains(&idle_time)
                {
                    watchdog.stage = Stage::DumpingStacks;
                    observed.in_progress = Some(SlowOperation::Examine);
                    self.on_job(JobOperation::DumpStacks);
                }
            }
            Stage::StacksDumped(evidence) if observed.job.fresh().is_some() => {
                let why = format!(
                    "{}. It counts as hung after {}",
                    describe(job, activity, idle_time),
                    text::format_duration(limits.for_job(job, activity))
                );
                let evidence = evidence.clone();
                watchdog.stage = Stage::Watching;
                self.record(Record::Stalled { why, evidence, within_limit: true });
            }
            _ => {}
        }
    }
}

/// Says for how long the job has made no progress, and where.
pub(super) fn describe(job: &JobReport, activity: Activity, idle_time: Duration) -> String {
    let place = match (activity, job.progress.step) {
        _ if job.has_lost_a_rank => "since one of its ranks ended".to_owned(),
        (Activity::Step, Some(step)) => format!("after step {step}"),
        _ => format!("in its {activity}"),
    };
    format!("the job has made no progress for {} {place}", text::format_duration(idle_time))
}
