//! How records describe what a running job is doing, and what can go wrong with it.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

/// What a running job is busy with. The watchdog has a separate time limit for each activity.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Activity {
    /// Everything between the launch and the first step.
    StartUp,
    Step,
    Evaluation,
    Save,
}

/// A problem with a job that is still running. `since` is the first step that it affected.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum TrainingFault {
    /// The job has stopped making progress.
    Hang,
    /// The loss is NaN, and stays so.
    Nan { since: u64 },
    /// The loss has jumped far above its recent level.
    Spike { since: u64 },
    /// The loss has dropped far below its recent level.
    Collapse { since: u64 },
}

impl TrainingFault {
    /// The first step of a spike or a collapse. Returns `None` for the other faults.
    pub fn jump_step(self) -> Option<u64> {
        match self {
            Self::Spike { since } | Self::Collapse { since } => Some(since),
            Self::Hang | Self::Nan { .. } => None,
        }
    }
}

/// The watchdog's reason for killing a job.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct KillDecision {
    pub fault: TrainingFault,
    /// The fault in words.
    pub why: String,
    pub evidence: Vec<String>,
}

/// A mount that the run needs, and that hangs, fails or is missing.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Outage {
    /// The mount point.
    pub mount: PathBuf,
    pub why: String,
}
