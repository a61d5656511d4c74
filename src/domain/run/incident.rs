//! Decides which records are worth an alert to somebody who is not watching, and what the alert says.

use std::fmt;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::domain::failure::FailureClass;
use crate::domain::run::{
    Attempt, AttemptResult, JournalEntry, Outcome, Record, RestartState, Run, StopKind, TrainingFault,
};
use crate::domain::steering::StepRange;

/// An alert for a job with more nodes than this gives their number instead of their names.
const MAX_NODES_NAMED: usize = 8;
const CODE_CHANGED_REMEDY: &str = "If the edit was not meant for this run, undo it and run `trainctl restart`. With \
    job.freeze_code = true, automatic restarts ignore edits to Python code and settings.";
const SLOW_RANK_REMEDY: &str = "Look at that GPU's temperature and throttling in `trainctl dashboard`. If they are \
    normal, the rank may be waiting for its data, or for a rank with which it shares its layers. \
    With the run stopped, `trainctl check --burn-in` tests the GPUs.";

/// The contents of an alert. A plain webhook receives this as JSON, so fields may be added but never changed.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Incident {
    pub event: IncidentKind,
    /// The run's name.
    pub run: String,
    /// The node at fault if one is known, and otherwise all the job's nodes.
    pub node: String,
    pub attempt: u32,
    pub at: Timestamp,
    pub cause: Option<FailureClass>,
    pub message: String,
    pub step: Option<u64>,
    /// For an attempt that has ended, the steps that will have to be trained again.
    pub steps_lost: Option<u64>,
    pub evidence: Vec<String>,
    pub remedy: Option<String>,
}

/// The `event` field of an alert. Webhooks match on these names, so they never change.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum IncidentKind {
    /// The run makes no progress, or the watchdog had to kill a job that would not exit.
    Stalled,
    Nan,
    /// The loss has spiked or collapsed.
    LossSpike,
    BadSave,
    Slowdown,
    /// A rank is slower than its peers, and holds them up.
    SlowRank,
    /// An automatic restart runs code that was edited after the run was started.
    CodeChanged,
    /// A GPU reports errors that it did not have before.
    DeviceErrors,
    /// An `[[on_checkpoint]]` command or a `[[copy]]` has failed, and will not be tried again.
    HookFailed,
    DiskLow,
    Outage,
    OutageOver,
    StopTimedOut,
    /// An attempt has failed or was rolled back, and an automatic restart follows.
    Restarting,
    Finished,
    /// The shim or the host was told to shut down, and the job was stopped.
    Interrupted,
    /// The run has failed, and will not be restarted.
    Halted,
    /// The job exited early by itself, or was stopped for the run's deadline.
    Stopped,
    /// An operator is testing the delivery of alerts.
    Test,
}

impl Incident {
    /// The alert for `entry`, if it deserves one. `run` already includes the entry, and `step` is the last logged step.
    pub(super) fn for_entry(entry: &JournalEntry, run: &Run, step: Option<u64>) -> Option<Self> {
        let attempt = run.attempt.as_ref()?;
        let (event, cause) = kind_and_cause(&entry.record, attempt, &run.restart_state)?;
        let nodes = &attempt.spec.nodes;
        let mut incident = Self {
            event,
            run: attempt.spec.name.clone(),
            node: if nodes.len() > MAX_NODES_NAMED { format!("{} nodes", nodes.len()) } else { nodes.join(", ") },
            attempt: attempt.number,
            at: entry.at,
            cause,
            message: entry.record.headline()?,
            step,
            steps_lost: None,
            evidence: Vec::new(),
            remedy: None,
        };
        match &entry.record {
            Record::Stalled { evidence, .. } => incident.evidence.clone_from(evidence),
            Record::SaveWentBad(_) => incident.remedy = Some(FailureClass::BadSave.finding().remedy),
            Record::SlowRanks { ranks } => {
                incident.node.clone_from(&ranks.first()?.node);
                incident.remedy = Some(SLOW_RANK_REMEDY.to_owned());
            }
            Record::CodeChanged { .. } => incident.remedy = Some(CODE_CHANGED_REMEDY.to_owned()),
            Record::LossWentBad { fault, values } if attempt.spec.is_megatron => {
                incident.remedy = fault.suspect_steps(*values).map(how_to_see_the_data);
                incident.evidence.extend(recent_rate_change(run, step));
            }
            Record::Ended { end, .. } => incident.add_result(end, attempt, run.checkpoint_step()),
            _ => {}
        }
        Some(incident)
    }

    /// Fills in the details of an attempt that has ended.
    fn add_result(&mut self, result: &AttemptResult, attempt: &Attempt, saved_step: Option<u64>) {
        let resumes_at = result.restart.as_ref().map_or(saved_step, |restart| restart.resumes_at);
        self.step = result.step;
        self.steps_lost = Some(result.step.unwrap_or(0).saturating_sub(resumes_at.unwrap_or(0)));

        if attempt.stop.iter().flat_map(|stop| &stop.requests).any(|request| request.kind == StopKind::HostShutdown) {
            self.evidence.push("the host is shutting down, and the run resumes after the boot".to_owned());
        }
        if let Some(failure) = &result.failure {
            if let Some(node) = &failure.node {
                self.node.clone_from(node);
            }
            self.evidence.clone_from(&failure.evidence);
            if result.restart.is_none() {
                self.remedy = Some(failure.remedy.clone());
            }
        } else if let Some(kill_decision) = &attempt.kill_decision {
            self.evidence.push(format!("it was killed: {}", kill_decision.why));
            if attempt.spec.is_megatron {
                let steps = kill_decision.skip.or_else(|| kill_decision.fault.suspect_steps(None));
                self.remedy = steps.map(how_to_see_the_data);
            }
        }
    }

    /// Whether this is a normal end of the run, rather than a problem.
    pub fn is_routine(&self) -> bool {
        matches!(self.event, IncidentKind::Finished | IncidentKind::Stopped)
    }
}

/// Describes a change of the learning rate shortly before `step`, which is a likelier cause of a bad loss than the data.
fn recent_rate_change(run: &Run, step: Option<u64>) -> Option<String> {
    const RECENT_STEPS: u64 = 100;
    let change = run.steering.applied.rates.last()?;
    (step?.checked_sub(change.step)? <= RECENT_STEPS)
        .then(|| format!("the learning rate became {} times the recipe's at step {}", change.scale, change.step))
}

fn how_to_see_the_data(steps: StepRange) -> String {
    format!("Run `trainctl data at-step {steps}` to see the documents that the job read there.")
}

fn kind_and_cause(
    record: &Record,
    attempt: &Attempt,
    restart_state: &RestartState,
) -> Option<(IncidentKind, Option<FailureClass>)> {
    Some(match record {
        Record::Stalled { .. } => (IncidentKind::Stalled, Some(FailureClass::Hang)),
        Record::LossWentBad { fault: TrainingFault::Nan { .. }, .. } => (IncidentKind::Nan, Some(FailureClass::Nan)),
        Record::LossWentBad { .. } => (IncidentKind::LossSpike, None),
        Record::SaveWentBad(_) => (IncidentKind::BadSave, Some(FailureClass::BadSave)),
        Record::SlowedDown { .. } => (IncidentKind::Slowdown, None),
        Record::SlowRanks { .. } => (IncidentKind::SlowRank, None),
        Record::CodeChanged { .. } => (IncidentKind::CodeChanged, None),
        Record::DeviceErrors { .. } => (IncidentKind::DeviceErrors, None),
        Record::DiskLow { .. } => (IncidentKind::DiskLow, Some(FailureClass::DiskFull)),
        Record::OutageBegan(_) => (IncidentKind::Outage, Some(FailureClass::Outage)),
        Record::OutageEnded { .. } => (IncidentKind::OutageOver, Some(FailureClass::Outage)),
        Record::StopTimedOut { withdrawn: false, .. } => (IncidentKind::StopTimedOut, None),
        Record::Ended { end, .. } => {
            let cause = end.failure.as_ref().map(|failure| failure.class.clone());
            (kind_of_ending(attempt, end, restart_state)?, cause)
        }
        _ => return None,
    })
}

/// The kind of alert for the end of an attempt, or `None` if the operator already knows about it.
fn kind_of_ending(attempt: &Attempt, result: &AttemptResult, restart_state: &RestartState) -> Option<IncidentKind> {
    if let Some(restart) = &result.restart {
        let deserves_an_alert = match &result.failure {
            // The outage has alerts of its own.
            Some(failure) if failure.is_an_outage() => false,
            // Until the run makes progress, further restarts are the same incident, unless they set checkpoints aside.
            Some(_) => restart_state.failures == 1 || (restart.avoid.is_some() && attempt.was_launched()),
            None => restart.avoid.is_some(),
        };
        return deserves_an_alert.then_some(IncidentKind::Restarting);
    }
    // The command that asked for the launch reports its failure.
    if !attempt.was_launched() && attempt.request.is_some() {
        return None;
    }

    let is_for_a_deadline = attempt.operator_stop().is_some_and(|request| request.kind == StopKind::Deadline);
    if result.outcome != Outcome::Failed && result.failure.is_none() && attempt.kill_decision.is_some() {
        Some(IncidentKind::Stalled)
    } else if result.outcome == Outcome::Finished {
        Some(IncidentKind::Finished)
    } else if attempt.is_interrupted() && result.halted.is_none() {
        Some(IncidentKind::Interrupted)
    } else if result.failure.is_some() || result.halted.is_some() {
        Some(IncidentKind::Halted)
    } else if attempt.was_launched() && (attempt.stop.is_none() || is_for_a_deadline) {
        Some(IncidentKind::Stopped)
    } else {
        None
    }
}

/// Writes the alert as plain text: a title, then one labelled line for each detail.
impl fmt::Display for Incident {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "trainctl: {} on {}: {}", self.run, self.node, self.event.to_string().replace('_', " "))?;
        if let Some(cause) = &self.cause {
            write!(f, "\nCause: {cause}")?;
        }
        if let Some(step) = self.step {
            write!(f, "\nStep: {step}")?;
        }
        if let Some(steps_lost) = self.steps_lost {
            write!(f, "\nSteps lost: {steps_lost}")?;
        }
        write!(f, "\nWhat happened: {}", self.message)?;
        if let Some(remedy) = &self.remedy {
            write!(f, "\nRemedy: {remedy}")?;
        }
        for line in &self.evidence {
            write!(f, "\nEvidence: {line}")?;
        }
        Ok(())
    }
}
