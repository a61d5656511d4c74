//! Measures the step time from the marks on an attempt's timeline.

use crate::store::timeline::{TimelineActivity, TimelineEntry};

/// The recent step time is measured over this many marks at the end of the timeline.
pub const RECENT_MARKS: usize = 300;

/// A shorter interval is ignored. Polls come faster than this during a stop, and then the interval would measure the
/// polls and not the steps.
const MIN_INTERVAL_SECONDS: f64 = 0.25;

/// The time that the job took for the steps after `from`, up to and including `to`.
#[derive(Clone, Copy)]
pub struct StepInterval {
    pub from: u64,
    pub to: u64,
    pub seconds: f64,
}

/// The average time of a step.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct StepTime {
    /// The time of the training alone.
    pub step_seconds: f64,
    /// The time including each step's share of the saves and evaluations.
    pub overall_step_seconds: f64,
}

impl StepInterval {
    /// Returns `None` unless the step count has risen between the marks, over a time that is long enough to measure.
    fn between(first: &TimelineEntry, last: &TimelineEntry) -> Option<Self> {
        let interval =
            Self { from: first.step?, to: last.step?, seconds: last.at.duration_since(first.at).as_secs_f64() };
        (interval.to > interval.from && interval.seconds >= MIN_INTERVAL_SECONDS).then_some(interval)
    }

    pub fn seconds_per_step(self) -> f64 {
        self.seconds / (self.to - self.from) as f64
    }
}

impl StepTime {
    /// Returns `None` if the marks show too few steps.
    pub fn of(marks: &[TimelineEntry]) -> Option<Self> {
        // torchrun or a script may have restarted the ranks. Only the marks since the step count last fell are used.
        let last_restart = marks.windows(2).rposition(|pair| pair[1].step < pair[0].step);
        let marks = &marks[last_restart.map_or(0, |index| index + 1)..];

        let mut new_steps = marks.windows(2).filter(|pair| has_advanced(&pair[0], &pair[1])).map(|pair| &pair[1]);
        let overall_step_seconds = StepInterval::between(new_steps.next()?, new_steps.next_back()?)?.seconds_per_step();

        let mut steps = 0.0;
        let mut seconds = 0.0;
        for interval in training_intervals(marks) {
            steps += (interval.to - interval.from) as f64;
            seconds += interval.seconds;
        }
        let step_seconds = if steps > 0.0 { seconds / steps } else { overall_step_seconds };
        Some(Self { step_seconds, overall_step_seconds })
    }
}

/// The intervals between neighbouring marks in which the job did nothing but train.
///
/// An interval must begin at a mark whose step is exact: one that shows a new step, or the end of a save. At any other
/// mark, a job that logs seldom may already be past the step that the mark has.
pub fn training_intervals(marks: &[TimelineEntry]) -> impl Iterator<Item = StepInterval> {
    marks.windows(3).filter_map(|window| {
        let [before, start, end] = window else { return None };
        let is_start_exact = has_advanced(before, start) || before.activity == TimelineActivity::Save;
        if is_start_exact && start.activity == TimelineActivity::Step && end.activity != TimelineActivity::Exited {
            StepInterval::between(start, end)
        } else {
            None
        }
    })
}

/// The step time of the training interval that includes `step`, if there is one.
pub fn seconds_at(marks: &[TimelineEntry], step: u64) -> Option<f64> {
    let reached = marks.partition_point(|mark| mark.step < Some(step));
    let interval = training_intervals(marks.get(reached.checked_sub(2)?..=reached)?).next()?;
    (interval.from < step).then(|| interval.seconds_per_step())
}

fn has_advanced(earlier: &TimelineEntry, later: &TimelineEntry) -> bool {
    earlier.step.is_some() && later.step > earlier.step
}
