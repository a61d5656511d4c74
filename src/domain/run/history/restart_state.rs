//! What a run remembers from one attempt to the next, in order to decide on restarts and set the watchdog's limits.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::domain::loss_watch::LossValues;
use crate::domain::run::{
    Activity, AttemptResult, BadSave, Failure, KillDecision, Record, StopKind, StopRequest, TrainingFault,
};

/// What has happened to the run since an operator last launched it.
///
/// The counters return to zero when the run makes progress, which means that it saves a checkpoint beyond any so far.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct RestartState {
    /// Automatic restarts since the last progress.
    #[serde(rename = "restarts")]
    pub restarts_without_progress: u32,
    /// Failed attempts since the last progress, not counting those that an outage caused.
    pub failures: u32,
    /// Stops that the shim began since the last progress, such as preemptions.
    #[serde(default)]
    pub interruptions: u32,
    /// The step that a checkpoint must exceed to count as progress.
    #[serde(rename = "furthest")]
    furthest_step: Option<u64>,
    /// The latest failure, with the number of its attempt.
    pub failure: Option<(u32, Failure)>,
    #[serde(rename = "left")]
    pub skipped_checkpoint: Option<SkippedCheckpoint>,
    /// The last step that was discarded by a rollback after a spike. A spike up to this step causes no second rollback.
    pub spike_redone_to: Option<u64>,
    /// The latest bad save. A good checkpoint of that step or a later one clears it.
    pub bad_save: Option<BadSave>,
    /// The latest NaN, spike or collapse, in words. The loss may have recovered since.
    pub bad_loss: Option<String>,
    /// The losses around that fault.
    #[serde(default)]
    pub bad_loss_values: Option<LossValues>,
    /// The longest that each activity has taken. These times are kept for as long as the command line stays the same.
    #[serde(rename = "paces")]
    pub longest_seconds: BTreeMap<Activity, f64>,
}

/// A checkpoint that a restart skipped in favour of an earlier one, because the job kept failing soon after loading it.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(from = "(u64, Option<u64>)", into = "(u64, Option<u64>)")]
pub struct SkippedCheckpoint {
    pub step: u64,
    /// The group of set-aside checkpoints that holds it, once the launch has moved it.
    pub group: Option<u64>,
}

impl From<(u64, Option<u64>)> for SkippedCheckpoint {
    fn from((step, group): (u64, Option<u64>)) -> Self {
        Self { step, group }
    }
}

impl From<SkippedCheckpoint> for (u64, Option<u64>) {
    fn from(skipped: SkippedCheckpoint) -> Self {
        (skipped.step, skipped.group)
    }
}

impl RestartState {
    /// Whether this command line is known to get through start-up, because some activity of it has been timed.
    pub fn has_stepped(&self) -> bool {
        !self.longest_seconds.is_empty()
    }

    /// The latest failure, without its attempt's number.
    pub fn last_failure(&self) -> Option<&Failure> {
        self.failure.as_ref().map(|(_, failure)| failure)
    }

    /// The state for an operator's launch of the same command line. It keeps only the measured times.
    pub(super) fn with_only_measured_times(&self) -> Self {
        let mut longest_seconds = self.longest_seconds.clone();
        // The data or the script may have changed, so start-up may have more to build than before.
        longest_seconds.remove(&Activity::StartUp);
        Self { longest_seconds, ..Self::default() }
    }

    pub(super) fn apply(&mut self, record: &Record) {
        match record {
            Record::SaveWentBad(bad) => self.bad_save = Some(bad.clone()),
            Record::LossWentBad { fault, values } => {
                self.bad_loss = Some(fault.with_values(*values));
                self.bad_loss_values = *values;
            }
            Record::KillDecided(KillDecision { fault, why, .. }) if *fault != TrainingFault::Hang => {
                self.bad_loss = Some(why.clone());
            }
            Record::Launched { resumes_from, .. } => {
                self.furthest_step = self.furthest_step.or(resumes_from.as_ref().map(|checkpoint| checkpoint.step));
            }
            Record::CheckpointSaved { step, .. } => self.apply_save(*step),
            Record::StopRequested(StopRequest { kind: StopKind::Interrupted, .. }) => self.interruptions += 1,
            Record::SetAside { batch, checkpoints, .. } => {
                if let Some(skipped) = &mut self.skipped_checkpoint
                    && checkpoints.iter().any(|checkpoint| checkpoint.step == skipped.step)
                {
                    skipped.group.get_or_insert(*batch);
                }
            }
            Record::DurationMeasured { activity, seconds } => {
                self.longest_seconds.insert(*activity, *seconds);
            }
            Record::Ended { attempt, end } => self.apply_result(*attempt, end),
            _ => {}
        }
    }

    fn apply_save(&mut self, step: u64) {
        self.bad_save.take_if(|bad| bad.step <= step);
        if Some(step) > self.furthest_step {
            self.furthest_step = Some(step);
            self.restarts_without_progress = 0;
            self.failures = 0;
            self.interruptions = 0;
            self.skipped_checkpoint = None;
        }
    }

    fn apply_result(&mut self, attempt: u32, result: &AttemptResult) {
        if let Some(failure) = &result.failure {
            let is_a_repeat = failure.repeats(self.last_failure());
            self.failure = Some((attempt, failure.clone()));
            // An outage is not the job's fault, so it changes no counter.
            if failure.is_an_outage() {
                return;
            }
            self.failures += 1;
            if !is_a_repeat {
                self.skipped_checkpoint = None;
            }
        }

        let Some(restart) = &result.restart else { return };
        self.restarts_without_progress = restart.number;
        let Some(avoid) = &restart.avoid else { return };
        if result.failure.is_some() {
            self.skipped_checkpoint.get_or_insert(SkippedCheckpoint { step: avoid.from, group: None });
        } else {
            // Only the rollback after a spike or a collapse sets checkpoints aside without a failure.
            self.spike_redone_to = restart.skip.map(|steps| steps.last).or(result.step);
        }
    }
}
