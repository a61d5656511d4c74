//! How records describe the end of an attempt: the job's exit, what it means, and what happens next.

use serde::{Deserialize, Serialize};

use crate::config::HumanDuration;
use crate::domain::failure::{FailureClass, Finding};
use crate::domain::run::Receipt;
use crate::domain::steering::StepRange;

/// How a job's processes ended. With neither a code nor a signal, the job is gone and left no exit record.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Exit {
    pub code: Option<i32>,
    pub signal: Option<i32>,
    /// If the job never ran, the reason.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub not_started: Option<String>,
    /// The job never ran, for a transient reason, so the launch is tried again.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub retry: bool,
    /// The host has rebooted since the launch.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub rebooted: bool,
    /// In a job with several nodes, the node at fault.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub node: Option<String>,
}

impl Exit {
    /// Whether SIGKILL ended the job. A shell or a container engine reports that as status 137.
    pub fn is_by_sigkill(&self) -> bool {
        self.signal == Some(9) || self.code == Some(128 + 9)
    }
}

/// How an attempt went, and whether a restart follows it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct AttemptResult {
    pub outcome: Outcome,
    /// The last step that the job is known to have reached.
    pub step: Option<u64>,
    /// The run's final step is in a checkpoint, so there is nothing to resume, even if the job then failed.
    pub target_saved: bool,
    pub failure: Option<Failure>,
    /// What the stop achieved, if a stop ended the attempt.
    pub receipt: Option<Receipt>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub restart: Option<ScheduledRestart>,
    /// If trainctl has given up restarting the run, the reason.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub halted: Option<String>,
    /// A group of set-aside checkpoints to restore, because resuming from an earlier checkpoint did not help.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub put_back: Option<u64>,
}

impl AttemptResult {
    /// Whether the run has nothing left to train.
    pub fn is_final(&self) -> bool {
        self.outcome == Outcome::Finished || self.target_saved
    }
}

/// The three ways in which an attempt can end.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    /// The job was stopped, or exited in good order, before the end of training.
    Stopped,
    /// The job trained to the end.
    Finished,
    /// The job crashed, hung or could not be launched.
    Failed,
}

/// What went wrong in an attempt, and what the operator can do about it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Failure {
    pub class: FailureClass,
    pub message: String,
    /// The step at which it failed, or `None` if that was before the attempt's first step.
    pub step: Option<u64>,
    /// Another launch may get past a failure of this kind.
    pub retry: bool,
    pub evidence: Vec<String>,
    pub remedy: String,
    /// In a job with several nodes, the node at fault.
    pub node: Option<String>,
}

impl Failure {
    /// A failure with the class, evidence and remedy of `finding`, and with no node at fault.
    pub fn new(finding: Finding, message: String, step: Option<u64>) -> Self {
        let Finding { class, retry, evidence, remedy, .. } = finding;
        Self { class, message, step, retry, evidence, remedy, node: None }
    }

    /// Whether an unavailable mount is taken to be the cause.
    pub fn is_an_outage(&self) -> bool {
        self.class == FailureClass::Outage
    }

    /// Whether this failure has the same class and step as `earlier`.
    pub fn repeats(&self, earlier: Option<&Self>) -> bool {
        earlier.is_some_and(|earlier| earlier.class == self.class && earlier.step == self.step)
    }
}

/// An automatic restart that is to follow an attempt.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ScheduledRestart {
    /// How many restarts the run has used since it last made progress. This one counts, unless it follows an outage.
    pub number: u32,
    /// The back-off before the launch.
    pub after: HumanDuration,
    /// The step that the run is expected to resume from. The launch checks that checkpoint, and may choose another.
    pub resumes_at: Option<u64>,
    /// The checkpoints that the restart must not resume from.
    pub avoid: Option<SetAsideFrom>,
    /// The steps of a spike, which the run skips from now on.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub skip: Option<StepRange>,
}

/// An instruction to a launch: set aside the checkpoints of step `from` and later.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SetAsideFrom {
    pub from: u64,
    pub why: String,
}
