//! The figures of a report. The page shows them, and `trainctl report --json` prints them as they are.

use jiff::Timestamp;
use serde::Serialize;

use super::curve::Point;
use super::history::{AttemptHistory, RunHistory};
use super::time_accounting::TimeAccounting;
use crate::domain::failure::FailureClass;
use crate::domain::run::{JournalEntry, Outcome, Record};

/// Everything that is reported on a run. `S` is the run's current state, in the form that `trainctl status` prints.
#[derive(Serialize)]
pub struct Report<S> {
    pub made_at: Timestamp,
    pub status: S,
    #[serde(rename = "ledger")]
    pub time_accounting: TimeAccounting,
    pub attempts: Vec<AttemptReport>,
    /// Every checkpoint that was saved, including those that have been pruned since.
    pub checkpoints: Vec<SavedCheckpoint>,
    pub incidents: Vec<IncidentReport>,
}

/// One attempt and its curves, which are downsampled.
#[derive(Serialize)]
pub struct AttemptReport {
    pub attempt: u32,
    pub began: Timestamp,
    pub resumed_from: Option<u64>,
    pub last_step: Option<u64>,
    /// The last step that was kept, or `None` if no step was lost.
    pub kept_through: Option<u64>,
    /// `None` until the attempt has ended.
    pub outcome: Option<Outcome>,
    pub loss: Vec<Point>,
    pub nan_steps: Vec<u64>,
    pub validation_loss: Vec<Point>,
    pub seconds_per_step: Vec<Point>,
    pub tokens_per_step: Option<u64>,
}

/// A checkpoint that the run saved.
#[derive(Serialize)]
pub struct SavedCheckpoint {
    pub at: Timestamp,
    pub step: u64,
}

/// A failure, or a warning such as a stall or a loss spike.
#[derive(Serialize)]
pub struct IncidentReport {
    pub at: Timestamp,
    pub attempt: u32,
    /// `None` for a warning.
    pub class: Option<FailureClass>,
    pub text: String,
    pub evidence: Vec<String>,
    pub remedy: Option<String>,
}

impl<S> Report<S> {
    /// Builds the report. This reads every attempt's logs.
    pub fn new(history: &mut RunHistory, status: S) -> Self {
        let made_at = Timestamp::now();
        let time_accounting = history.time_accounting(made_at);
        let mut attempts = Vec::new();
        for (kept_through, attempt) in history.kept_through().into_iter().zip(&mut history.attempts) {
            attempt.read_logs(|_, _| {});
            attempts.push(AttemptReport::new(attempt, kept_through));
        }
        Self {
            made_at,
            status,
            time_accounting,
            attempts,
            checkpoints: saved_checkpoints(&history.entries),
            incidents: incidents(&history.entries),
        }
    }
}

impl AttemptReport {
    fn new(history: &AttemptHistory, kept_through: u64) -> Self {
        let attempt = &history.attempt;
        let loss = history.loss.points();
        let last_step = attempt.result().and_then(|result| result.step).or(loss.last().map(|(step, _)| *step));
        let has_lost_steps = last_step.is_some_and(|last| kept_through < last);
        Self {
            attempt: attempt.number,
            began: attempt.began,
            resumed_from: attempt.non_persistent.or(attempt.resumes_from),
            last_step,
            kept_through: has_lost_steps.then_some(kept_through),
            outcome: attempt.result().map(|result| result.outcome),
            loss,
            nan_steps: history.loss.nans().collect(),
            validation_loss: history.validation.points(),
            seconds_per_step: history.step_seconds().points(),
            tokens_per_step: history.tokens_per_step(),
        }
    }
}

impl IncidentReport {
    /// Returns `None` if the entry is not an incident.
    fn new(entry: &JournalEntry, attempt: u32) -> Option<Self> {
        if !entry.record.is_an_incident() {
            return None;
        }
        let text = entry.record.headline()?;
        let mut incident = Self { at: entry.at, attempt, class: None, text, evidence: Vec::new(), remedy: None };
        match &entry.record {
            Record::Ended { end, .. } => {
                let failure = end.failure.clone()?;
                incident.class = Some(failure.class);
                incident.evidence = failure.evidence;
                incident.remedy = Some(failure.remedy).filter(|remedy| !remedy.is_empty());
            }
            Record::Stalled { evidence, .. } => incident.evidence.clone_from(evidence),
            _ => {}
        }
        Some(incident)
    }
}

fn saved_checkpoints(entries: &[JournalEntry]) -> Vec<SavedCheckpoint> {
    let mut saved = Vec::new();
    for entry in entries {
        if let Record::CheckpointSaved { step, .. } = entry.record {
            saved.push(SavedCheckpoint { at: entry.at, step });
        }
    }
    saved
}

fn incidents(entries: &[JournalEntry]) -> Vec<IncidentReport> {
    let mut incidents = Vec::new();
    let mut current_attempt = 1;
    for entry in entries {
        if let Record::Launching { attempt } | Record::Attached { attempt, .. } = entry.record {
            current_attempt = attempt;
        } else if let Some(incident) = IncidentReport::new(entry, current_attempt) {
            incidents.push(incident);
        }
    }
    incidents
}
