//! How records describe a stop, from the request to the receipt.

use std::path::PathBuf;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::config;
use crate::domain::run::wire;
use crate::domain::run::{Checkpoint, RunSpec};

/// One request to stop the job. Several requests can share a stop.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct StopRequest {
    /// The request's id.
    pub request: String,
    /// Who asked.
    pub by: String,
    pub kind: StopKind,
    #[serde(deserialize_with = "wire::known_keys")]
    pub policy: config::StopConfig,
    /// The operator asserts that the job saves on the stop signal, so the signal is sent without evidence of that.
    pub assume_armed: bool,
    /// The job was already being killed for an earlier request, so this request can only share that one's receipt.
    #[serde(default)]
    pub too_late: bool,
}

/// Why a stop was requested. This decides how the job is stopped, and whether the run resumes afterwards.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum StopKind {
    /// `trainctl graceful-stop`: save, then exit.
    Graceful,
    /// `trainctl restart`: stop gracefully, then launch `spec`.
    Restart {
        #[serde(rename = "plan")]
        spec: Box<RunSpec>,
        config: serde_json::Value,
    },
    /// `trainctl kill`: end the job now, without a save.
    Kill,
    /// The supervisor got SIGTERM or SIGINT, or somebody cancelled the job through its scheduler.
    Shutdown,
    /// The shim got SIGTERM. No operator asked for this stop, so the run resumes.
    Interrupted,
    /// The supervisor got SIGTERM because its host is going down. The run resumes after the boot.
    HostShutdown,
    /// The time by which the run is to have stopped is near.
    Deadline,
    /// The job did not resume from its checkpoint. It is killed before a save can overwrite the tracker files.
    WrongStart,
    /// The job was launched with changes that it cannot apply. It is killed before it saves steps trained without them.
    Unsteerable,
    /// The checkpoint disk has room for just one more save, or for none.
    DiskFull { room_to_save: bool },
}

/// How far the job and its checkpoints had got just after a stop was requested.
///
/// The stop counts as saved only if its checkpoint holds everything that was trained up to this point.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Baseline {
    /// The last logged step.
    pub step: Option<u64>,
    /// The job was known not to have entered its training loop.
    pub before_loop: bool,
    /// The step of the newest checkpoint that was complete.
    pub complete: Option<u64>,
    /// The steps of saves that were in progress, and that the job may already have trained past.
    pub in_flight: Vec<u64>,
}

/// Why a stop kills the job, rather than waiting for it to save and exit.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum KillReason {
    /// The training loop has not begun, so there is nothing to save.
    BeforeLoop,
    /// The job cannot be signalled or ignores the signal, and has just completed a periodic checkpoint.
    AfterCheckpoint,
    /// An operator ran `trainctl kill`.
    Killed,
    /// The stop timed out, and `stop.kill_on_timeout` is set.
    TimedOut,
    /// The job did not resume from its checkpoint.
    WrongStart,
    /// The job cannot apply the changes that it was launched with.
    Unsteerable,
    /// The job has just saved, and another save would not fit on the disk.
    NoRoom,
}

/// What a stop or a requested save achieved. The command that asked for it prints it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Receipt {
    pub outcome: StopOutcome,
    /// The step of `checkpoint`.
    pub step: Option<u64>,
    /// The newest good checkpoint, whether or not this stop produced it.
    pub checkpoint: Option<PathBuf>,
    /// How many steps were trained after that checkpoint, or `None` if the log does not show it.
    pub steps_lost: Option<u64>,
    /// How long the stop took.
    pub seconds: f64,
    /// What went wrong and what to do about it, for the outcomes `StillRunning` and `Lost`.
    pub detail: Option<String>,
}

/// Whether a stop preserved the job's work.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum StopOutcome {
    /// The job has ended, and a verified checkpoint holds everything that was trained before the request.
    Saved,
    /// The job has ended without training a step, or no job was running.
    NothingToSave,
    /// The request timed out before the stop was over.
    StillRunning,
    /// The job has ended, and no checkpoint is known to hold its latest steps.
    Lost,
}

impl Receipt {
    /// A receipt with no detail, for a stop that began at `since`.
    pub fn new(outcome: StopOutcome, checkpoint: Option<&Checkpoint>, since: Timestamp, now: Timestamp) -> Self {
        let seconds = now.duration_since(since).as_secs_f64().max(0.0);
        Self {
            outcome,
            step: checkpoint.map(|checkpoint| checkpoint.step),
            checkpoint: checkpoint.map(|checkpoint| checkpoint.path.clone()),
            steps_lost: (outcome == StopOutcome::NothingToSave).then_some(0),
            seconds: (seconds * 1000.0).round() / 1000.0,
            detail: None,
        }
    }

    /// Whether the job has ended, and the stop lost none of its work.
    pub fn is_success(&self) -> bool {
        matches!(self.outcome, StopOutcome::Saved | StopOutcome::NothingToSave)
    }
}
