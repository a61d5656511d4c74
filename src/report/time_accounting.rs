//! Computes a run's time breakdown: how many of its seconds went into training, saving, starting, and so on.
//!
//! The journal gives the time between attempts, and each attempt's timeline gives the time within it. Nothing here
//! reads a file or a clock.

use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

use jiff::Timestamp;
use serde::Serialize;

use super::save_advice::{SaveAdvice, SaveStatistics};
use super::step_time::StepTime;
use crate::domain::run::{JournalEntry, KillDecision, Record, Run, TrainingFault};
use crate::store::timeline::{TimelineActivity, TimelineEntry};

/// What a second of the run was spent on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum TimeCategory {
    /// Training steps that the run's result builds on.
    KeptSteps,
    /// Training steps that were lost when the run went back to an earlier checkpoint.
    RedoneSteps,
    Saving,
    Evaluating,
    /// The checks and the data preparation before a launch.
    Preparing,
    /// From a launch to the job's first step.
    Starting,
    Hung,
    /// Waiting for a restart, or in a scheduler's queue.
    Waiting,
    Stopped,
}

/// A run's time breakdown.
#[derive(Debug, Serialize)]
pub struct TimeAccounting {
    /// The total for every category, including those with no time.
    pub seconds: BTreeMap<TimeCategory, f64>,
    pub total_seconds: f64,
    /// The time of the kept steps, as a share of all the time that the run was not stopped.
    #[serde(rename = "effective_share")]
    pub goodput: Option<f64>,
    pub advice: Option<SaveAdvice>,
    /// The run's time in order, as a category and a number of seconds for each period.
    #[serde(skip)]
    pub periods: Vec<(TimeCategory, f64)>,
}

/// What the time breakdown needs to know of one attempt, besides the journal.
#[derive(Clone, Copy, Default)]
pub struct AttemptTimeline<'a> {
    pub marks: &'a [TimelineEntry],
    /// The last of the attempt's steps that was kept.
    pub kept_through: u64,
}

/// An attempt whose end the journal has not reached yet.
struct OpenAttempt<'a> {
    timeline: AttemptTimeline<'a>,
    /// The times at which the job was found to make no progress.
    stalls: Vec<Timestamp>,
    has_saved: bool,
}

/// The totals so far, while the journal is gone through.
#[derive(Default)]
struct Tally {
    /// The time up to which every second has a category.
    counted_until: Option<Timestamp>,
    periods: Vec<(TimeCategory, f64)>,
    /// The number of steps that were trained, whether they were kept or not.
    steps: u64,
    /// The step of each checkpoint, in the order of saving.
    saved_steps: Vec<u64>,
    /// The number of attempts that failed after their first step.
    failures: u32,
}

impl TimeCategory {
    const ALL: [Self; 9] = [
        Self::KeptSteps,
        Self::RedoneSteps,
        Self::Saving,
        Self::Evaluating,
        Self::Preparing,
        Self::Starting,
        Self::Hung,
        Self::Waiting,
        Self::Stopped,
    ];

    /// The category of an activity in which the job runs but does not train.
    fn of_overhead(doing: TimelineActivity) -> Option<Self> {
        match doing {
            TimelineActivity::StartUp => Some(Self::Starting),
            TimelineActivity::Save => Some(Self::Saving),
            TimelineActivity::Evaluation => Some(Self::Evaluating),
            TimelineActivity::Step | TimelineActivity::Queued | TimelineActivity::Exited => None,
        }
    }
}

impl fmt::Display for TimeCategory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::KeptSteps => "kept steps",
            Self::RedoneSteps => "redone steps",
            Self::Saving => "saving",
            Self::Evaluating => "evaluating",
            Self::Preparing => "preparing",
            Self::Starting => "starting",
            Self::Hung => "hung",
            Self::Waiting => "waiting",
            Self::Stopped => "stopped",
        })
    }
}

impl TimeAccounting {
    /// Computes the breakdown from the run's journal and one timeline for each of its attempts.
    ///
    /// A run that has stopped or ended is counted up to its last end, and any other run up to `now`.
    pub fn of(entries: &[JournalEntry], timelines: &[AttemptTimeline<'_>], now: Timestamp) -> Self {
        let tally = Tally::of(entries, timelines, now);
        let mut seconds: BTreeMap<TimeCategory, f64> = TimeCategory::ALL.map(|category| (category, 0.0)).into();
        for (category, spent) in &tally.periods {
            *seconds.entry(*category).or_default() += spent;
        }
        let total_seconds: f64 = seconds.values().sum();
        let active_seconds = total_seconds - seconds[&TimeCategory::Stopped];
        let training_seconds = seconds[&TimeCategory::KeptSteps] + seconds[&TimeCategory::RedoneSteps];
        let saves = tally.periods.iter().filter(|(category, _)| *category == TimeCategory::Saving);
        let statistics = SaveStatistics {
            steps: tally.steps,
            training_seconds,
            running_seconds: training_seconds + seconds[&TimeCategory::Saving] + seconds[&TimeCategory::Evaluating],
            failures: tally.failures,
            saved_steps: tally.saved_steps,
            save_seconds: saves.map(|(_, seconds)| *seconds).collect(),
        };
        Self {
            goodput: (active_seconds > 0.0).then(|| seconds[&TimeCategory::KeptSteps] / active_seconds),
            advice: SaveAdvice::of(statistics),
            seconds,
            total_seconds,
            periods: tally.periods,
        }
    }
}

impl<'a> OpenAttempt<'a> {
    fn new(timeline: AttemptTimeline<'a>) -> Self {
        Self { timeline, stalls: Vec::new(), has_saved: false }
    }
}

impl Tally {
    fn of(entries: &[JournalEntry], timelines: &[AttemptTimeline<'_>], now: Timestamp) -> Self {
        let mut tally = Self::default();
        let mut run = Run::default();
        let mut timelines = timelines.iter().copied();
        let mut open: Option<OpenAttempt<'_>> = None;
        for entry in entries {
            // The category of the time before this entry, if no attempt was open.
            let idle = if run.pending_launch.is_some() { TimeCategory::Waiting } else { TimeCategory::Stopped };
            run.apply(entry);
            match &entry.record {
                Record::StartRequested { spec, .. } if open.is_none() => {
                    tally.add(idle, spec.prepared_since.unwrap_or(entry.at).min(entry.at));
                    tally.add(TimeCategory::Preparing, entry.at);
                }
                Record::LaunchCancelled { .. } if open.is_none() => tally.add(idle, entry.at),
                Record::Launching { .. } | Record::Attached { .. } => {
                    match &open {
                        Some(previous) => tally.add_attempt(previous, entry.at),
                        None => tally.add(idle, entry.at),
                    }
                    open = Some(OpenAttempt::new(timelines.next().unwrap_or_default()));
                }
                Record::Stalled { .. } | Record::KillDecided(KillDecision { fault: TrainingFault::Hang, .. }) => {
                    if let Some(attempt) = &mut open {
                        attempt.stalls.push(entry.at);
                    }
                }
                Record::Exited { .. } => {
                    if let Some(attempt) = open.take() {
                        tally.add_attempt(&attempt, entry.at);
                    }
                }
                Record::Ended { end, .. } if end.failure.as_ref().is_some_and(|failure| failure.step.is_some()) => {
                    tally.failures += 1;
                }
                Record::CheckpointSaved { step, .. } => {
                    tally.saved_steps.push(*step);
                    if let Some(attempt) = &mut open {
                        attempt.has_saved = true;
                    }
                }
                _ => {}
            }
        }
        if let Some(attempt) = &open {
            tally.add_attempt(attempt, now);
        } else if run.pending_launch.is_some() {
            tally.add(TimeCategory::Waiting, now);
        }
        tally
    }

    /// Assigns the time that has not been counted yet, up to `until`, to a category.
    ///
    /// A time in the past adds nothing. So the periods add up to the total even if a clock was set back.
    fn add(&mut self, category: TimeCategory, until: Timestamp) {
        let since = *self.counted_until.get_or_insert(until);
        let seconds = until.duration_since(since).as_secs_f64();
        if seconds <= 0.0 {
            return;
        }
        match self.periods.last_mut() {
            Some((last_category, sum)) if *last_category == category => *sum += seconds,
            _ => self.periods.push((category, seconds)),
        }
        self.counted_until = Some(until);
    }

    /// Counts an attempt's time, up to `end` or to the end of its timeline if that is earlier.
    fn add_attempt(&mut self, attempt: &OpenAttempt<'_>, end: Timestamp) {
        let marks = attempt.timeline.marks;
        let end =
            marks.iter().find(|mark| mark.activity == TimelineActivity::Exited).map_or(end, |over| over.at.min(end));
        self.add(TimeCategory::Starting, marks.first().map_or(end, |first| first.at.min(end)));
        let limits = kept_through_by_mark(attempt.timeline);
        let step_time = StepTime::of(marks);
        // A job whose log shows no steps never seems to leave start-up. If it saves, it must have been training.
        let trains_silently = attempt.has_saved && marks.iter().all(|mark| mark.step.is_none());

        for (index, mark) in marks.iter().enumerate() {
            let next = marks.get(index + 1);
            let mut interval = MarkInterval {
                doing: mark.activity,
                since: mark.at,
                until: next.map_or(end, |next| next.at.min(end)),
                from_step: mark.step.unwrap_or(0),
                to_step: next.and_then(|next| next.step).unwrap_or(0),
            };
            if mark.step.is_some()
                && let Some(step_time) = step_time
            {
                self.split_off_overhead(&mut interval, step_time);
            }
            let has_stalled = attempt.stalls.iter().any(|stall| (mark.at..=interval.until).contains(stall));
            let category = match interval.doing {
                TimelineActivity::Queued | TimelineActivity::Exited => TimeCategory::Waiting,
                _ if has_stalled => TimeCategory::Hung,
                TimelineActivity::StartUp if trains_silently => TimeCategory::KeptSteps,
                TimelineActivity::StartUp => TimeCategory::Starting,
                TimelineActivity::Save => TimeCategory::Saving,
                TimelineActivity::Evaluation => TimeCategory::Evaluating,
                TimelineActivity::Step => self.split_off_kept_steps(&interval, limits[index]),
            };
            if matches!(category, TimeCategory::KeptSteps | TimeCategory::RedoneSteps) && mark.step.is_some() {
                self.steps = self.steps.saturating_add(interval.steps());
            }
            self.add(category, interval.until);
        }
    }

    /// Handles a start-up, save or evaluation after which the job was next seen several steps further on, as happens
    /// when no supervisor was running.
    ///
    /// Those steps are assumed to have taken the usual step time. This counts the time before them as the overhead, and
    /// shrinks `interval` to the steps.
    fn split_off_overhead(&mut self, interval: &mut MarkInterval, step_time: StepTime) {
        if let Some(overhead) = TimeCategory::of_overhead(interval.doing)
            && interval.steps() > 1
        {
            let seconds = interval.steps() as f64 * step_time.step_seconds;
            let training = Duration::try_from_secs_f64(seconds).unwrap_or_default();
            interval.since = interval.until.checked_sub(training).unwrap_or(interval.since).max(interval.since);
            interval.doing = TimelineActivity::Step;
            self.add(overhead, interval.since);
        }
    }

    /// Returns the category of an interval of training. If only its first steps were kept, this counts their share of
    /// the time, and returns the category of the rest.
    fn split_off_kept_steps(&mut self, interval: &MarkInterval, kept_through: u64) -> TimeCategory {
        if interval.from_step >= kept_through {
            return TimeCategory::RedoneSteps;
        }
        if interval.to_step <= kept_through {
            return TimeCategory::KeptSteps;
        }
        let kept_share = (kept_through - interval.from_step) as f64 / interval.steps() as f64;
        let kept_time = interval.until.duration_since(interval.since).mul_f64(kept_share);
        self.add(TimeCategory::KeptSteps, interval.since.checked_add(kept_time).unwrap_or(interval.until));
        TimeCategory::RedoneSteps
    }
}

/// The time from one mark of a timeline to the next. A step that is not known is 0.
struct MarkInterval {
    doing: TimelineActivity,
    since: Timestamp,
    until: Timestamp,
    from_step: u64,
    to_step: u64,
}

impl MarkInterval {
    fn steps(&self) -> u64 {
        self.to_step.saturating_sub(self.from_step)
    }
}

/// For each mark, the last step that was kept. This can be lower than for the attempt as a whole, because torchrun or a
/// script may have restarted the ranks from a checkpoint within the attempt.
fn kept_through_by_mark(timeline: AttemptTimeline<'_>) -> Vec<u64> {
    let marks = timeline.marks;
    let mut limits = vec![timeline.kept_through; marks.len()];
    for index in (1..marks.len()).rev() {
        limits[index - 1] = match (marks[index - 1].step, marks[index].step) {
            (Some(before), Some(after)) if after < before => limits[index].min(after),
            _ => limits[index],
        };
    }
    limits
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn at(seconds: i64) -> Timestamp {
        Timestamp::from_second(seconds).unwrap()
    }

    fn marks(marks: &[(i64, u64, TimelineActivity)]) -> Vec<TimelineEntry> {
        marks
            .iter()
            .map(|(seconds, step, doing)| TimelineEntry {
                at: at(*seconds),
                step: if matches!(doing, TimelineActivity::Queued | TimelineActivity::StartUp) {
                    None
                } else {
                    Some(*step)
                },
                activity: *doing,
            })
            .collect()
    }

    #[test]
    fn steps_that_no_supervisor_saw_are_not_saving_and_steps_that_go_back_are_redone() {
        use TimelineActivity::{Save, Step};
        let marks = marks(&[
            (0, 0, Step),
            (9, 9, Step),
            (10, 10, Save),
            (45, 40, Step),
            (50, 38, Step),
            (51, 39, Step),
            (53, 41, Step),
        ]);
        let mut tally = Tally::default();
        tally.add_attempt(&OpenAttempt::new(AttemptTimeline { marks: &marks, kept_through: u64::MAX }), at(53));
        let periods: Vec<_> = tally.periods.iter().map(|(category, seconds)| (*category, seconds.round())).collect();
        let kept = |seconds| (TimeCategory::KeptSteps, seconds);
        assert_eq!(
            periods,
            [kept(10.0), (TimeCategory::Saving, 5.0), kept(28.0), (TimeCategory::RedoneSteps, 7.0), kept(3.0)]
        );
    }

    #[test]
    fn every_second_falls_into_one_category() {
        let spec = |since| {
            json!({
                "name": "n", "snapshot": "s", "line": "l", "nodes": [], "stop": {}, "prepared_since": at(since)
            })
        };
        let start = |since| {
            json!({
                "event": "start_requested", "request": "r", "by": "b", "config": null, "plan": spec(since)
            })
        };
        let record = |event: &str, attempt: u32| json!({ "event": event, "attempt": attempt, "exit": {} });
        let saved = |step: u64| json!({ "event": "checkpoint_saved", "step": step, "path": "p" });
        let failed = json!({
            "outcome": "failed",
            "target_saved": false,
            "failure": { "step": 30 },
            "restart": { "number": 1, "after": "0s" }
        });
        let records = [
            (100, start(0)),
            (100, record("launching", 1)),
            (400, saved(20)),
            (900, json!({ "event": "condemned", "fault": "hang", "why": "", "evidence": [] })),
            (910, record("exited", 1)),
            (910, json!({ "event": "ended", "attempt": 1, "end": failed })),
            (930, record("launching", 2)),
            (1200, saved(40)),
            // No supervisor saw it end.
            (5000, record("exited", 2)),
            (6007, start(6000)),
        ];
        let entries = records
            .map(|(seconds, record)| JournalEntry { at: at(seconds), record: serde_json::from_value(record).unwrap() });
        use TimelineActivity::*;
        let first =
            marks(&[(101, 0, StartUp), (150, 0, Step), (300, 15, Evaluation), (340, 15, Step), (490, 30, Step)]);
        let second =
            marks(&[(930, 0, Queued), (950, 0, StartUp), (980, 20, Step), (1180, 40, Save), (1200, 40, Exited)]);

        let timelines =
            [AttemptTimeline { marks: &first, kept_through: 20 }, AttemptTimeline { marks: &second, kept_through: 40 }];
        let accounting = TimeAccounting::of(&entries, &timelines, at(6010));
        let seconds: Vec<f64> = accounting.seconds.values().map(|seconds| seconds.round()).collect();
        assert_eq!(seconds, [400.0, 100.0, 20.0, 40.0, 107.0, 80.0, 420.0, 43.0, 4800.0]);
        assert_eq!((accounting.total_seconds.round(), (accounting.goodput.unwrap() * 1210.0).round()), (6010.0, 400.0));
        // The best interval is the square root of 2 x 20 s x 560 s, and a step takes 10 s.
        assert_eq!(
            accounting.advice.map(|advice| (advice.interval_steps, advice.current_interval_steps)),
            Some((15, 20))
        );
    }
}
