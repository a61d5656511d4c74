//! What is worth a message to somebody who is not watching.

use std::fmt;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::*;
use crate::domain::failure::FailureClass;

const MOST_NODES_NAMED: usize = 8;

/// As JSON it is what a plain webhook gets, so its fields only ever grow.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Incident {
    pub event: IncidentKind,
    pub run: String,
    pub node: String,
    pub attempt: u32,
    pub at: Timestamp,
    pub cause: Option<FailureClass>,
    pub message: String,
    pub step: Option<u64>,
    pub steps_lost: Option<u64>,
    pub evidence: Vec<String>,
    pub remedy: Option<String>,
}

/// The `event` field of an alert. Webhooks match on these names, so they never change.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum IncidentKind {
    Stalled,
    Nan,
    LossSpike,
    BadSave,
    Slowdown,
    DiskLow,
    Outage,
    OutageOver,
    StopTimedOut,
    Restarting,
    Finished,
    Interrupted,
    Halted,
    Stopped,
    Test,
}

impl Incident {
    /// `state` has the entry in it already.
    pub(super) fn of(JournalEntry { at, record }: &JournalEntry, state: &State) -> Option<Self> {
        let attempt = state.run.attempt.as_ref()?;
        let plain = |event: IncidentKind, cause: Option<FailureClass>| {
            Some(Self {
                event,
                run: attempt.spec.name.clone(),
                node: match attempt.spec.nodes.as_slice() {
                    nodes if nodes.len() > MOST_NODES_NAMED => format!("{} nodes", nodes.len()),
                    nodes => nodes.join(", "),
                },
                attempt: attempt.number,
                at: *at,
                cause,
                message: record.headline()?,
                step: state.job().and_then(|job| job.progress.step),
                steps_lost: None,
                evidence: Vec::new(),
                remedy: None,
            })
        };
        match record {
            Record::Stalled { evidence, .. } => {
                Some(Self { evidence: evidence.clone(), ..plain(IncidentKind::Stalled, Some(FailureClass::Hang))? })
            }
            Record::LossWentBad { fault: TrainingFault::Nan { .. }, .. } => {
                plain(IncidentKind::Nan, Some(FailureClass::Nan))
            }
            Record::LossWentBad { .. } => plain(IncidentKind::LossSpike, None),
            Record::SaveWentBad(_) => {
                let remedy = FailureClass::BadSave.finding().remedy;
                Some(Self { remedy: Some(remedy), ..plain(IncidentKind::BadSave, Some(FailureClass::BadSave))? })
            }
            Record::SlowedDown { .. } => plain(IncidentKind::Slowdown, None),
            Record::DiskLow { .. } => plain(IncidentKind::DiskLow, Some(FailureClass::DiskFull)),
            Record::OutageBegan(_) => plain(IncidentKind::Outage, Some(FailureClass::Outage)),
            Record::OutageEnded { .. } => plain(IncidentKind::OutageOver, Some(FailureClass::Outage)),
            Record::StopTimedOut { withdrawn: false, .. } => plain(IncidentKind::StopTimedOut, None),
            Record::Ended { end, .. } => {
                let failure = end.failure.as_ref();
                let saved = state.run.checkpoint.as_ref().map(|checkpoint| checkpoint.step);
                let kept = end.restart.as_ref().map_or(saved, |restart| restart.resumes_at);
                let plain = plain(
                    event_of(attempt, end, &state.run.restart_state)?,
                    failure.map(|failure| failure.class.clone()),
                )?;
                Some(Self {
                    node: failure.and_then(|failure| failure.node.clone()).unwrap_or(plain.node),
                    step: end.step,
                    steps_lost: Some(end.step.unwrap_or(0).saturating_sub(kept.unwrap_or(0))),
                    evidence: match failure {
                        Some(failure) => failure.evidence.clone(),
                        None => attempt
                            .kill_decision
                            .iter()
                            .map(|kill_decision| format!("it was killed: {}", kill_decision.why))
                            .collect(),
                    },
                    remedy: failure.map(|failure| failure.remedy.clone()).filter(|_| end.restart.is_none()),
                    ..plain
                })
            }
            _ => None,
        }
    }

    pub fn is_routine(&self) -> bool {
        matches!(self.event, IncidentKind::Finished | IncidentKind::Stopped)
    }
}

fn event_of(attempt: &Attempt, end: &AttemptResult, restart_state: &RestartState) -> Option<IncidentKind> {
    let asked = attempt.stop.as_ref().map(|stop| stop.last_operators().map(|request| &request.kind));
    match (&end.restart, end.outcome, &end.failure) {
        // The outage has alerts of its own.
        (Some(_), _, Some(failure)) if failure.is_an_outage() => None,
        // Until there is progress, further restarts belong to the same incident.
        (Some(restart), _, Some(_)) => (restart_state.failures == 1
            || restart.avoid.is_some() && attempt.was_launched())
        .then_some(IncidentKind::Restarting),
        (Some(restart), _, None) => restart.avoid.is_some().then_some(IncidentKind::Restarting),
        // Whoever asked for a launch that is refused hears of it at once.
        (None, _, _) if !attempt.was_launched() && attempt.request.is_some() => None,
        (None, Outcome::Finished | Outcome::Stopped, None) if attempt.kill_decision.is_some() => {
            Some(IncidentKind::Stalled)
        }
        (None, Outcome::Finished, _) => Some(IncidentKind::Finished),
        (None, _, _) if asked == Some(None) && end.halted.is_none() => Some(IncidentKind::Interrupted),
        (None, _, failure) if failure.is_some() || end.halted.is_some() => Some(IncidentKind::Halted),
        (None, ..) => (attempt.was_launched() && asked.is_none_or(|kind| kind == Some(&StopKind::Deadline)))
            .then_some(IncidentKind::Stopped),
    }
}

impl fmt::Display for Incident {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "trainctl: {} on {}: {}", self.run, self.node, self.event.to_string().replace('_', " "))?;
        let rows = [
            ("Cause", self.cause.as_ref().map(ToString::to_string)),
            ("Step", self.step.map(|step| step.to_string())),
            ("Steps lost", self.steps_lost.map(|lost| lost.to_string())),
            ("What happened", Some(self.message.clone())),
            ("Remedy", self.remedy.clone()),
        ];
        let evidence = self.evidence.iter().map(|line| ("Evidence", Some(line.clone())));
        rows.into_iter()
            .chain(evidence)
            .try_for_each(|(label, value)| value.map_or(Ok(()), |value| write!(f, "\n{label}: {value}")))
    }
}
