//! What the journal says about the changes to a run, and about the saves that were requested.

use std::collections::VecDeque;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::domain::run::{Receipt, Record};
use crate::domain::steering::{AppliedChanges, Change, PendingChange, SteeringSpec};

/// How many answers are kept for callers that reconnect and ask again.
const MAX_ANSWERS: usize = 64;
/// How the id of a skip begins if the watchdog asked for it.
const WATCHDOG_REQUEST: &str = "spike-";

/// The run's changes. Unlike an attempt's state, they last through restarts, stops and new configs.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct SteeringState {
    pub applied: AppliedChanges,
    pub pending: Vec<PendingChange>,
    /// How many steps the watchdog has had skipped, which `watchdog.max_skipped_steps` limits.
    pub skipped_by_watchdog: u64,
    /// For each group of set-aside checkpoints, the changes that they were trained with. An undo brings them back.
    set_aside: Vec<(u64, AppliedChanges)>,
    /// What became of the latest requests, by their ids.
    answers: VecDeque<(String, SteeringAnswer)>,
}

/// What became of a request for a change or a save.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum SteeringAnswer {
    AppliedAt(u64),
    Refused(String),
    Save(Receipt),
}

/// A request for a save that has no receipt yet.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PendingSave {
    pub request: String,
    pub since: Timestamp,
}

impl SteeringState {
    /// What the probe is to do, apart from saves.
    pub fn spec(&self) -> SteeringSpec {
        SteeringSpec { applied: self.applied.clone(), pending: self.pending.clone(), ..SteeringSpec::default() }
    }

    pub fn is_pending(&self, request: &str) -> bool {
        self.pending.iter().any(|pending| pending.request == request)
    }

    pub fn answer(&self, request: &str) -> Option<&SteeringAnswer> {
        self.answers.iter().find(|(id, _)| id == request).map(|(_, answer)| answer)
    }

    /// Forgets what the watchdog has asked for, since a run that starts over has had no spike.
    pub(super) fn forget_watchdog_skips(&mut self) {
        self.pending.retain(|pending| !pending.request.starts_with(WATCHDOG_REQUEST));
        self.skipped_by_watchdog = 0;
    }

    /// Remembers the changes that the checkpoints in this set-aside group were trained with.
    pub(super) fn remember_for(&mut self, group: u64) {
        // The number of a group that was deleted can be used again.
        self.set_aside.retain(|(number, _)| *number != group);
        self.set_aside.push((group, self.applied.clone()));
    }

    pub(super) fn apply(&mut self, record: &Record) {
        match record {
            Record::ChangeRequested { request, change, .. } => {
                self.pending.push(PendingChange { request: request.clone(), change: *change });
            }
            Record::ChangeApplied { request, change, step } => {
                self.applied.apply(*change, *step);
                self.finish(request, SteeringAnswer::AppliedAt(*step));
            }
            Record::ChangeRefused { request, why, .. } => self.finish(request, SteeringAnswer::Refused(why.clone())),
            Record::SaveEnded { request, receipt } => self.finish(request, SteeringAnswer::Save(receipt.clone())),
            Record::RolledBack { batch, put_back, dropped_rates, .. } => {
                if let Some(group) = batch {
                    self.remember_for(*group);
                }
                self.applied.rates.retain(|rate| !dropped_rates.contains(rate));
                if let Some(index) = self.set_aside.iter().position(|(group, _)| Some(*group) == *put_back) {
                    self.applied = self.set_aside.remove(index).1;
                }
            }
            // The skip is part of the record of the restart, so that no crash can separate the two.
            Record::Ended { attempt, end } => {
                if let Some(steps) = end.restart.as_ref().and_then(|restart| restart.skip) {
                    let request = format!("{WATCHDOG_REQUEST}{attempt}");
                    self.pending.push(PendingChange { request, change: Change::Skip(steps) });
                    self.skipped_by_watchdog = self.skipped_by_watchdog.saturating_add(steps.count());
                }
            }
            _ => {}
        }
    }

    fn finish(&mut self, request: &str, answer: SteeringAnswer) {
        self.pending.retain(|pending| pending.request != request);
        self.answers.push_front((request.to_owned(), answer));
        self.answers.truncate(MAX_ANSWERS);
    }
}
