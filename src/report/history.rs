//! Reads a run's history from its journal, and from each attempt's timeline and logs.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Result;
use jiff::Timestamp;

use super::curve::Curve;
use super::step_time;
use super::time_accounting::{AttemptTimeline, TimeAccounting};
use crate::domain::framework::{self, Framework, Progress};
use crate::domain::run::{Attempt, JournalEntry, Record, Run};
use crate::shim::log;
use crate::store::timeline::{Timeline, TimelineEntry};
use crate::store::{self, Snapshot, Store};

/// The history of the latest run in a journal. An earlier run ends where the attempts are numbered from 1 again.
pub struct RunHistory {
    store: Store,
    /// How much of the journal has been read.
    journal_offset: u64,
    pub run: Run,
    /// The journal's entries, from the start of this run.
    pub entries: Vec<JournalEntry>,
    pub attempts: Vec<AttemptHistory>,
}

/// One attempt's timeline and losses.
pub struct AttemptHistory {
    pub attempt: Attempt,
    marks: Vec<TimelineEntry>,
    /// How much of the timeline has been read.
    timeline_offset: u64,
    /// `None` if the attempt's snapshot is gone, since that names the logs and their format.
    log_reader: Option<LogReader>,
    /// The training loss. It is empty until [`Self::read_logs`] has been called.
    pub loss: Curve,
    /// The validation loss, likewise.
    pub validation: Curve,
}

struct LogReader {
    framework: Arc<dyn Framework>,
    /// Each node's log, and how much of it has been read.
    logs: Vec<(PathBuf, u64)>,
    progress: Progress,
}

/// A training loss or a validation loss from the job's log.
#[derive(Clone, Copy)]
pub struct LoggedStep {
    pub step: u64,
    /// It is NaN if the job logged a loss that is not a finite number.
    pub loss: Option<f64>,
    pub validation_loss: Option<f64>,
    pub tokens_per_step: Option<u64>,
}

impl RunHistory {
    /// Reads the journal and the timelines. The logs are left to [`AttemptHistory::read_logs`].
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
                    self.attempts.push(AttemptHistory::new(&self.store, attempt));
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
    fn new(store: &Store, attempt: &Attempt) -> Self {
        Self {
            attempt: attempt.clone(),
            marks: Vec::new(),
            timeline_offset: 0,
            log_reader: LogReader::open(store, attempt),
            loss: Curve::default(),
            validation: Curve::default(),
        }
    }

    /// Adds the new losses in the logs to the curves. Each is also passed to `on_step`, with the attempt's timeline.
    pub fn read_logs(&mut self, mut on_step: impl FnMut(LoggedStep, &[TimelineEntry])) {
        let Some(LogReader { framework, logs, progress }) = &mut self.log_reader else { return };
        for (path, offset) in logs {
            let read = log::read_lines(path, *offset, self.attempt.has_exited(), |line| {
                let previous_loss = progress.loss_line;
                let previous_validation = progress.validation;
                framework::read_line(&**framework, line, progress);
                let tokens_per_step = progress.tokens_per_step();
                if progress.loss_line != previous_loss
                    && let Some((step, finite_loss)) = progress.loss_line
                {
                    let loss = finite_loss.and(progress.loss).unwrap_or(f64::NAN);
                    self.loss.add(step, loss);
                    on_step(LoggedStep { step, loss: Some(loss), validation_loss: None, tokens_per_step }, &self.marks);
                }
                if progress.validation != previous_validation
                    && let Some((step, loss)) = progress.validation
                {
                    self.validation.add(step, loss);
                    on_step(LoggedStep { step, loss: None, validation_loss: Some(loss), tokens_per_step }, &self.marks);
                }
            });
            if let Ok(end) = read {
                *offset = end;
            }
        }
    }

    /// The batch size in tokens, if the logs that have been read give it.
    pub fn tokens_per_step(&self) -> Option<u64> {
        self.log_reader.as_ref()?.progress.tokens_per_step()
    }

    /// The step time in seconds, by step.
    pub fn step_seconds(&self) -> Curve {
        let mut curve = Curve::default();
        for interval in step_time::training_intervals(&self.marks) {
            curve.add(interval.to, interval.seconds_per_step());
        }
        curve
    }
}

impl LogReader {
    fn open(store: &Store, attempt: &Attempt) -> Option<Self> {
        let snapshot = Snapshot::load(store, &attempt.spec.snapshot).ok()?;
        Some(Self {
            logs: store.log_paths(&snapshot, attempt).into_iter().map(|path| (path, 0)).collect(),
            framework: framework::for_job(&snapshot.config.job).ok()?,
            progress: Progress::default(),
        })
    }
}
