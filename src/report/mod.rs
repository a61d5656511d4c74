//! A run's past, for `top` and `report`: its journal, and each attempt's timeline and logs.

mod changes;
pub mod curve;
pub mod events;
pub mod step_time;
pub mod time_accounting;

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Result;
use jiff::Timestamp;

use crate::domain::framework::{self, Framework, Progress};
use crate::domain::run::{Attempt, JournalEntry, Record, Run};
use crate::shim::log;
use crate::store::timeline::{Mark, Timeline};
use crate::store::{self, Snapshot, Store};
use curve::Curve;
use time_accounting::TimeAccounting;

/// It can be brought up to date again and again, and reads only what is new.
pub struct RunHistory {
    store: Store,
    journal_length: u64,
    pub run: Run,
    /// Since the latest run's first.
    pub entries: Vec<JournalEntry>,
    pub attempts: Vec<AttemptHistory>,
}

pub struct AttemptHistory {
    pub attempt: Attempt,
    pub marks: Vec<Mark>,
    marks_length: u64,
    /// `None` where its snapshot is gone.
    reader: Option<Reader>,
    pub loss: Curve,
    pub validation: Curve,
}

struct Reader {
    framework: Arc<dyn Framework>,
    logs: Vec<(PathBuf, u64)>,
    progress: Progress,
}

/// What a log line said of a step. A loss that is no number is NaN.
#[derive(Clone, Copy)]
pub struct Logged {
    pub step: u64,
    pub loss: Option<f64>,
    pub validation: Option<f64>,
    pub tokens: Option<u64>,
}

impl RunHistory {
    /// It has read the journal and the timelines, and no log.
    pub fn of(store: &Store) -> Result<Self> {
        let (run, entries, attempts) = Default::default();
        let mut review = Self { store: store.clone(), journal_length: 0, run, entries, attempts };
        review.update().map(|()| review)
    }

    pub fn update(&mut self) -> Result<()> {
        let store = self.store.clone();
        self.journal_length = store::read_journal(&store, self.journal_length, |entry| self.take_in(entry))?;
        for one in &mut self.attempts {
            one.marks_length = Timeline::of(&store, &one.attempt.id()).read(one.marks_length, &mut one.marks);
        }
        Ok(())
    }

    fn take_in(&mut self, entry: JournalEntry) {
        self.run.apply(&entry);
        match (&self.run.attempt, self.attempts.last_mut()) {
            (None, _) => {}
            (Some(attempt), Some(last)) if last.attempt.id() == attempt.id() => last.attempt.clone_from(attempt),
            (Some(attempt), _) => {
                if attempt.number == 1 {
                    let is_the_start = |entry: &JournalEntry| matches!(entry.record, Record::StartRequested { .. });
                    let start = self.entries.iter().rposition(is_the_start).filter(|_| !attempt.attached);
                    let start = start.filter(|start| !self.entries[*start..].iter().any(begins_an_attempt));
                    self.entries.drain(..start.unwrap_or(self.entries.len()));
                    self.attempts.clear();
                }
                self.attempts.push(AttemptHistory::new(&self.store, attempt));
            }
        }
        self.entries.push(entry);
    }

    pub fn ledger(&self, now: Timestamp) -> TimeAccounting {
        let attempts = self.attempts.iter().zip(self.kept_through());
        let attempts: Vec<_> = attempts.map(|(one, kept_through)| (one.marks.as_slice(), kept_through)).collect();
        TimeAccounting::of(&self.entries, &attempts, now)
    }

    /// For each attempt, the last of its steps that the run still stands on.
    pub fn kept_through(&self) -> Vec<u64> {
        let is_whole = self.run.attempt.as_ref().is_some_and(|latest| match latest.result() {
            Some(end) => end.is_final() && !self.run.rolled_back,
            None => true,
        });
        let saved = self.run.checkpoint.as_ref().map_or(0, |checkpoint| checkpoint.step);
        let limit = |later: &mut u64, AttemptHistory { attempt, .. }: &AttemptHistory| {
            let resumed = attempt.non_persistent.or(attempt.resumes_from).unwrap_or(0);
            let earlier = if attempt.was_launched() && !attempt.attached { resumed.min(*later) } else { *later };
            Some(std::mem::replace(later, earlier))
        };
        let mut limits: Vec<u64> =
            self.attempts.iter().rev().scan(if is_whole { u64::MAX } else { saved }, limit).collect();
        limits.reverse();
        limits
    }
}

fn begins_an_attempt(entry: &JournalEntry) -> bool {
    matches!(entry.record, Record::Launching { .. } | Record::Attached { .. })
}

impl AttemptHistory {
    fn new(store: &Store, attempt: &Attempt) -> Self {
        let reader = Snapshot::load(store, &attempt.spec.snapshot).ok().and_then(|snapshot| {
            let logs = store.log_paths(&snapshot, attempt).into_iter().map(|log| (log, 0)).collect();
            Some(Reader { framework: framework::of(&snapshot.config.job).ok()?, logs, progress: Progress::default() })
        });
        let (marks, loss, validation) = Default::default();
        Self { attempt: attempt.clone(), marks, marks_length: 0, reader, loss, validation }
    }

    /// Adds what is new in its logs to its curves, and passes it to `each` with the timeline.
    pub fn read_logs(&mut self, mut each: impl FnMut(Logged, &[Mark])) {
        let Some(Reader { framework, logs, progress }) = &mut self.reader else { return };
        for (path, offset) in logs {
            let read = log::read_lines(path, *offset, self.attempt.has_exited(), |line| {
                let before = (progress.loss_line, progress.validation);
                framework::read_line(&**framework, line, progress);
                let logged = Logged { step: 0, loss: None, validation: None, tokens: progress.tokens_per_step() };
                if let Some((step, loss)) = progress.loss_line.filter(|now| Some(*now) != before.0) {
                    let loss = loss.and(progress.loss).unwrap_or(f64::NAN);
                    self.loss.add(step, loss);
                    each(Logged { step, loss: Some(loss), ..logged }, &self.marks);
                }
                if let Some((step, loss)) = progress.validation.filter(|now| Some(*now) != before.1) {
                    self.validation.add(step, loss);
                    each(Logged { step, validation: Some(loss), ..logged }, &self.marks);
                }
            });
            *offset = read.unwrap_or(*offset);
        }
    }

    pub fn tokens_per_step(&self) -> Option<u64> {
        self.reader.as_ref()?.progress.tokens_per_step()
    }

    pub fn step_seconds(&self) -> Curve {
        let mut curve = Curve::default();
        step_time::strides(&self.marks).for_each(|stride| curve.add(stride.to, stride.seconds_per_step()));
        curve
    }
}
