//! What commands ask of the supervisor, and what it answers.
//!
//! These types cross the control socket as JSON, between versions of trainctl that may differ. Their serialized names
//! must not change.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::config;
use crate::domain::run::wire;
use crate::domain::run::{Checkpoint, Receipt, RunSpec, StopKind};
use crate::domain::steering::Change;

/// One call from a command to the supervisor.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Request {
    /// A caller that loses its connection sends the same id again, and the request is carried out only once.
    pub id: String,
    /// Who is asking, for the journal.
    pub by: String,
    pub command: Command,
    /// The caller's values for `job.pass_env`. The machine ignores them, so they never reach the journal.
    #[serde(default)]
    pub variables: BTreeMap<String, String>,
}

/// What a request asks for.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Command {
    /// Launch the run. If its job is already running, adopt that job instead.
    Start {
        #[serde(rename = "plan")]
        spec: RunSpec,
        config: serde_json::Value,
    },
    /// Supervise the running job or the pending launch, if there is one. This never starts a run that is at rest.
    Adopt,
    /// Supervise a job that trainctl did not launch.
    Attach {
        #[serde(rename = "plan")]
        spec: RunSpec,
        /// A description of the job, for people.
        job: String,
        began: Timestamp,
    },
    /// Close an attempt whose job has ended, and cancel its automatic restart. A running job is left alone.
    Settle,
    /// Record a rollback. The caller has already moved the checkpoints.
    RolledBack {
        checkpoint: Option<Checkpoint>,
        /// The group of checkpoints that was set aside.
        #[serde(default)]
        batch: Option<u64>,
        /// For an undo, the group that was put back.
        #[serde(default)]
        put_back: Option<u64>,
    },
    /// Have the job save after its current step. With no `timeout`, that of a stop applies.
    Save { timeout: Option<config::HumanDuration> },
    /// Change the learning rate or the skipped steps. The run need not be active.
    Change { change: Change },
    /// Have the run stopped by `time`. `None` cancels the scheduled stop.
    ScheduleStop { time: Option<Timestamp> },
    /// Stop, kill or restart the job.
    Stop {
        kind: StopKind,
        /// With `None`, the attempt's own policy applies.
        #[serde(default, deserialize_with = "wire::optional_known_keys")]
        policy: Option<config::StopConfig>,
        assume_armed: bool,
    },
}

/// The answer to a request.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Reply {
    /// The job was started.
    Launched { attempt: u32 },
    /// The launch failed or was cancelled.
    NotLaunched { why: String },
    /// Nothing was launched, because the run has already trained to the end.
    AlreadyFinished,
    /// The supervisor has taken over the running job or the pending launch.
    Adopted,
    /// The job is now an attempt of this run.
    Attached,
    /// The stop is over, or the request has timed out. For a restart, `then` says how the launch went.
    Stopped { receipt: Receipt, then: Option<Box<Reply>> },
    /// The requested save is over, or the request has timed out.
    Saved { receipt: Receipt },
    /// The change holds from `step` on. With `None`, it is recorded and the job has not applied it yet.
    Changed { step: Option<u64> },
    /// The job cannot be made to save or change, for this reason.
    Refused { why: String },
    /// The request was carried out, and there is nothing to report.
    Noted,
    /// The request was refused, because a job is running or a launch is pending.
    AlreadySupervised,
    /// There is no job or pending launch for the request to apply to.
    NothingRunning,
}
