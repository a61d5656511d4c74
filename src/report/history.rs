//! Reads a run's history from its journal, and from each attempt's timeline and metrics.

use std::ops::RangeInclusive;

use anyhow::Result;
use jiff::Timestamp;

use super::curve::{self, Curve};
use super::step_curves::{SplitCurve, StepCurves, StepScope};
use super::step_time;
use super::time_accounting::{AttemptTimeline, TimeAccounting};
use crate::domain::run::{Attempt, JournalEntry, Record, Run};
use crate::store::metrics::AttemptMetrics;
use crate::store::timeline::{Timeline, TimelineEntry};
use crate::store::{self, Snapshot, Store};

/// The history of the latest run in a journal. An earlier run ends where the attempts are numbered from 1 again.
pub struct RunHistory {
    pub(super) store: Store,
    /// How much of the journal has been read.
    journal_offset: u64,
    pub run: Run,
    /// The journal's entries, from the start of this run.
    pub entries: Vec<JournalEntry>,
    pub attempts: Vec<AttemptHistory>,
}

/// One attempt's timeline and curves.
pub struct AttemptHistory {
    pub attempt: Attempt,
    pub(super) marks: Vec<TimelineEntry>,
    /// How much of the timeline has been read.
    timeline_offset: u64,
    /// `None` until it has been opened.
    pub(super) metrics: Option<AttemptMetrics>,
    /// They are empty until [`RunHistory::read_curves`] has been called.
    pub curves: StepCurves,
    /// The last of its steps that was kept, as of that call.
    pub(super) kept_through: u64,
    /// Why the curves may be incomplete.
    pub problem: Option<String>,
}

impl RunHistory {
    /// Reads the journal and the timelines. The metrics are left to [`Self::read_curves`].
    pub fn of(store: &Store) -> Result<Self> {
        let mut history = Self {
            store: store.clone(),
            journal_offset: 0,
            run: Run::default(),
            entries: Vec::new(),
            attempts: Vec::new(),
        };
        history.update()?;
        Ok(history)
    }

    /// Reads what has been added to the journal and the timelines since the last call.
    pub fn update(&mut self) -> Result<()> {
        let store = self.store.clone();
        self.journal_offset = store::read_journal(&store, self.journal_offset, |entry| self.apply(entry))?;
        for history in &mut self.attempts {
            let timeline = Timeline::of(&store, &history.attempt.id());
            history.timeline_offset = timeline.read(history.timeline_offset, &mut history.marks);
        }
        Ok(())
    }

    /// Adds the `wanted` steps that have been logged since the last call to each attempt's curves.
    pub fn read_curves(&mut self, wanted: &RangeInclusive<u64>) {
        for (index, kept_through) in self.kept_through().into_iter().enumerate() {
            let (earlier, [history, ..]) = self.attempts.split_at_mut(index) else { continue };
            let resumed_from = history.attempt.resume_step();
            let tokens_at = |other: &AttemptHistory| curve::interpolate(&other.curves.tokens.points(), resumed_from);
            let tokens_before = earlier.iter().rev().find_map(tokens_at);
            let scope = StepScope { wanted, kept_through, resumed_from, tokens_before };
            history.kept_through = kept_through;
            history.problem = history.read_curves(&self.store, &scope).err().map(|error| format!("{error:#}"));
        }
    }

    /// The index of the attempt that had most recently trained `step` at the time `at`.
    pub(super) fn attempt_that_trained(&self, step: u64, at: Timestamp) -> usize {
        let has_trained =
            |attempt: &Attempt| attempt.began <= at && attempt.has_trained() && attempt.resume_step() < step;
        self.attempts.iter().rposition(|history| has_trained(&history.attempt)).unwrap_or(0)
    }

    /// A sentence for each attempt whose curves may be incomplete.
    pub fn problems(&self) -> impl Iterator<Item = String> {
        self.attempts.iter().filter_map(|AttemptHistory { attempt, problem, .. }| {
            Some(format!("the curves of attempt {} may be incomplete: {}", attempt.number, problem.as_ref()?))
        })
    }

    /// The run's time breakdown, up to `now` if the run is still going.
    pub fn time_accounting(&self, now: Timestamp) -> TimeAccounting {
        let attempts = self.attempts.iter().zip(self.kept_through());
        let timelines: Vec<_> =
            attempts.map(|(history, kept_through)| AttemptTimeline { marks: &history.marks, kept_through }).collect();
        TimeAccounting::of(&self.entries, &timelines, now)
    }

    /// For each attempt, the last of its steps that was kept. Its later steps were lost, because the run went on from
    /// an earlier checkpoint. `u64::MAX` means that nothing was lost.
    pub fn kept_through(&self) -> Vec<u64> {
        let keeps_latest_attempt = self.run.attempt.as_ref().is_some_and(|latest| match latest.result() {
            Some(result) => result.is_final() && !self.run.rolled_back,
            None => true,
        });
        let checkpoint_step = self.run.checkpoint.as_ref().map_or(0, |checkpoint| checkpoint.step);
        let mut limit = if keeps_latest_attempt { u64::MAX } else { checkpoint_step };
        // Going backwards, the step that each attempt resumed from limits all the attempts before it.
        let mut limits = Vec::new();
        for AttemptHistory { attempt, .. } in self.attempts.iter().rev() {
            limits.push(limit);
            if attempt.was_launched() && !attempt.attached {
                limit = limit.min(attempt.non_persistent.or(attempt.resumes_from).unwrap_or(0));
            }
        }
        limits.reverse();
        limits
    }

    fn apply(&mut self, entry: JournalEntry) {
        self.run.apply(&entry);
        if let Some(attempt) = &self.run.attempt {
            match self.attempts.last_mut() {
                Some(last) if last.attempt.id() == attempt.id() => last.attempt.clone_from(attempt),
                _ => {
                    if attempt.number == 1 {
                        self.entries.drain(..start_of_new_run(&self.entries, attempt));
                        self.attempts.clear();
                    }
                    self.attempts.push(AttemptHistory::new(attempt));
                }
            }
        }
        self.entries.push(entry);
    }
}

/// The index of the request that led to `first_attempt`, or the number of entries if none of them belongs to its run.
fn start_of_new_run(entries: &[JournalEntry], first_attempt: &Attempt) -> usize {
    let begins_an_attempt =
        |entry: &JournalEntry| matches!(entry.record, Record::Launching { .. } | Record::Attached { .. });
    match entries.iter().rposition(|entry| matches!(entry.record, Record::StartRequested { .. })) {
        Some(request) if !first_attempt.attached && !entries[request..].iter().any(begins_an_attempt) => request,
        _ => entries.len(),
    }
}

impl AttemptHistory {
    fn new(attempt: &Attempt) -> Self {
        Self {
            attempt: attempt.clone(),
            marks: Vec::new(),
            timeline_offset: 0,
            metrics: None,
            curves: StepCurves::default(),
            kept_through: u64::MAX,
            problem: None,
        }
    }

    fn read_curves(&mut self, store: &Store, scope: &StepScope<'_>) -> Result<()> {
        let Self { attempt, metrics, curves, .. } = self;
        let metrics = match metrics {
            Some(metrics) => metrics,
            None => {
                metrics.insert(AttemptMetrics::open(store, &Snapshot::load(store, &attempt.spec.snapshot)?, attempt)?)
            }
        };
        let add = |rows: &_, first, sequence_length| curves.add(rows, first, sequence_length, scope);
        Ok(metrics.read(attempt.has_exited(), scope.wanted, add)?)
    }

    /// The step time in seconds, for the `wanted` steps.
    pub fn step_seconds(&self, wanted: &RangeInclusive<u64>) -> SplitCurve {
        self.by_interval(wanted, |_, seconds| Some(seconds))
    }

    /// A value that `convert` makes from each measured step and its time in seconds.
    pub(super) fn by_interval(
        &self,
        wanted: &RangeInclusive<u64>,
        convert: impl Fn(u64, f64) -> Option<f64>,
    ) -> SplitCurve {
        let mut curve = SplitCurve::default();
        for interval in step_time::training_intervals(&self.marks).filter(|interval| wanted.contains(&interval.to)) {
            if let Some(value) = convert(interval.to, interval.seconds_per_step()) {
                curve.add(interval.to, value, self.kept_through);
            }
        }
        curve
    }

    /// The Unix time at which the attempt reached each step.
    pub(super) fn times(&self) -> Curve {
        let (mut curve, mut reached) = (Curve::default(), None);
        for mark in &self.marks {
            if mark.step > reached
                && let Some(step) = mark.step
            {
                curve.add(step, mark.at.as_millisecond() as f64 / 1000.0);
                reached = mark.step;
            }
        }
        curve
    }
}
