//! What the journal holds. Released records keep their meaning: add fields with defaults, never rename one.

use std::path::PathBuf;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::wire;
use crate::config::{self, HumanDuration, Signal};
use crate::domain::failure::{FailureClass, Finding};
use crate::domain::loss_watch::LossValues;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct JournalEntry {
    pub at: Timestamp,
    #[serde(flatten)]
    pub record: Record,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "event", rename_all = "snake_case")]
pub enum Record {
    SupervisorStarted {
        pid: u32,
        version: String,
    },
    /// `config` is the resolved config with its overrides, less the values of its variables.
    StartRequested {
        request: String,
        by: String,
        #[serde(rename = "plan")]
        spec: RunSpec,
        config: serde_json::Value,
    },
    /// A launch was due, and an operator called it off.
    LaunchCancelled {
        by: String,
    },
    Launching {
        attempt: u32,
    },
    Launched {
        attempt: u32,
        resumes_from: Option<Checkpoint>,
        /// It is no older, and a job that saves such ones prefers it.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        non_persistent: Option<Checkpoint>,
    },
    ResumeChosen(super::ResumePoint),
    Verifying {
        step: u64,
        bytes: u64,
    },
    SetAside {
        batch: u64,
        path: PathBuf,
        checkpoints: Vec<SetAside>,
    },
    TrackersRepaired {
        step: u64,
        problem: Option<String>,
    },
    ChecksumsRecorded {
        step: u64,
    },
    Pruned {
        steps: Vec<u64>,
        bytes: u64,
    },
    DiskLow {
        message: String,
    },
    /// An operator moved the resume point, back or, by an undo, forward.
    RolledBack {
        by: String,
        checkpoint: Option<Checkpoint>,
    },
    Attached {
        attempt: u32,
        request: String,
        by: String,
        #[serde(rename = "plan")]
        spec: RunSpec,
        job: String,
        began: Timestamp,
    },
    Adopted {
        attempt: u32,
    },
    TrainingBegan {
        step: Option<u64>,
    },
    /// The stop signal would kill the job, or nothing shows that it would not.
    NoHandler {
        why: String,
    },
    HandlerArmed,
    CheckpointSaved {
        step: u64,
        path: PathBuf,
    },
    SaveWentBad(BadSave),
    Warning {
        message: String,
    },
    /// The longest that it has taken.
    #[serde(rename = "learnt")]
    DurationMeasured {
        activity: Activity,
        seconds: f64,
    },
    /// It makes no progress, and is left alone.
    Stalled {
        why: String,
        evidence: Vec<String>,
    },
    #[serde(rename = "moves_again")]
    ProgressResumed,
    SlowedDown {
        usual_seconds: f64,
        seconds: f64,
    },
    LossWentBad {
        fault: TrainingFault,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        values: Option<LossValues>,
    },
    LossRecovered,
    /// The supervisor is about to kill the job.
    #[serde(rename = "condemned")]
    KillDecided(KillDecision),
    /// The supervisor is about to kill the nodes that are left, since one has failed or could not start.
    EndingNodes {
        evidence: Vec<String>,
    },
    OutageBegan(Outage),
    OutageEnded {
        mount: PathBuf,
        seconds: f64,
    },
    /// What a restart had set aside is back.
    PutBack {
        checkpoint: Option<Checkpoint>,
    },
    /// `None` calls it off.
    StopScheduled {
        by: String,
        time: Option<Timestamp>,
    },
    StopRequested(StopRequest),
    StopBaseline(Baseline),
    Signalling {
        signal: Signal,
        ranks: Vec<u32>,
    },
    Signalled,
    /// The supervisor is about to kill the job, as part of a stop.
    Ending {
        why: KillReason,
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        evidence: Vec<String>,
    },
    /// `withdrawn`: nothing had been done to the job yet, so the request is dropped.
    StopTimedOut {
        request: String,
        withdrawn: bool,
        detail: String,
    },
    /// No process of the job trains any more.
    Exited {
        attempt: u32,
        exit: Exit,
    },
    Ended {
        attempt: u32,
        end: AttemptResult,
    },
    /// Its container is removed, and the checkpoint folder is free for another writer.
    Closed {
        attempt: u32,
    },
}

/// What the machine needs to know of a config. The whole of it is in the snapshot.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RunSpec {
    pub name: String,
    pub snapshot: String,
    /// Equal for two plans that launch the same command, environment and image.
    pub line: String,
    pub nodes: Vec<String>,
    #[serde(deserialize_with = "wire::known_keys")]
    pub stop: config::StopConfig,
    #[serde(default)]
    pub stop_when_full: bool,
    /// Its first launch sets the checkpoints aside.
    #[serde(default)]
    pub fresh: bool,
    /// For a scratch run: the real checkpoint folder.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub protected: Option<PathBuf>,
    #[serde(default, deserialize_with = "wire::known_keys")]
    pub restart: config::RestartConfig,
    #[serde(default, deserialize_with = "wire::known_keys")]
    pub watchdog: config::WatchdogConfig,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub deadline: Option<Timestamp>,
    #[serde(default)]
    pub has_alerts: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub heartbeat: Option<HumanDuration>,
    /// When the `start` that asked for it began.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub prepared_since: Option<Timestamp>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Activity {
    StartUp,
    Step,
    Evaluation,
    Save,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum TrainingFault {
    Hang,
    Nan { since: u64 },
    Spike { since: u64 },
    Collapse { since: u64 },
}

impl TrainingFault {
    /// The first step of a spike or a collapse.
    pub fn jumped_at(self) -> Option<u64> {
        match self {
            Self::Spike { since } | Self::Collapse { since } => Some(since),
            Self::Hang | Self::Nan { .. } => None,
        }
    }
}

/// A save that has left no good checkpoint, or was not made.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct BadSave {
    pub step: u64,
    pub why: String,
    /// The step of the last good checkpoint.
    pub last_good: Option<u64>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct KillDecision {
    pub fault: TrainingFault,
    pub why: String,
    pub evidence: Vec<String>,
}

/// A mount of the run's that hangs, fails or is missing.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Outage {
    /// Its mount point.
    pub mount: PathBuf,
    pub why: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SetAside {
    pub step: u64,
    pub why: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Checkpoint {
    pub step: u64,
    pub path: PathBuf,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct StopRequest {
    pub request: String,
    pub by: String,
    pub kind: StopKind,
    #[serde(deserialize_with = "wire::known_keys")]
    pub policy: config::StopConfig,
    /// The operator vouches for the handler.
    pub assume_armed: bool,
    /// The job was already being ended for an earlier request, so this one can only share that one's receipt.
    #[serde(default)]
    pub too_late: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum StopKind {
    Graceful,
    Restart {
        #[serde(rename = "plan")]
        spec: Box<RunSpec>,
        config: serde_json::Value,
    },
    Kill,
    /// SIGTERM or SIGINT to the supervisor.
    Shutdown,
    /// SIGTERM to the shim. No operator asked, so the run resumes.
    Interrupted,
    /// SIGTERM to the supervisor from a host that is going down. The run resumes after the boot.
    HostShutdown,
    Deadline,
    /// The job ignored its checkpoint. Any save of its own would rewrite the trackers.
    WrongStart,
    DiskFull {
        room_to_save: bool,
    },
}

/// The job and its checkpoints just after a stop was requested: what the stop's checkpoint has to get past.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Baseline {
    pub step: Option<u64>,
    pub before_loop: bool,
    /// The step of the newest checkpoint that was complete.
    pub complete: Option<u64>,
    /// Saves under way that the job may have trained past.
    pub in_flight: Vec<u64>,
}

/// Why the job is ended without the stop signal.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum KillReason {
    BeforeLoop,
    AfterCheckpoint,
    Killed,
    TimedOut,
    WrongStart,
    /// It has just saved, and no other save would fit.
    NoRoom,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Exit {
    pub code: Option<i32>,
    pub signal: Option<i32>,
    /// Why the job never ran.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub not_started: Option<String>,
    /// It never ran for a reason that may pass, so the launch is tried again.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub retry: bool,
    /// The host has booted since the launch.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub rebooted: bool,
    /// Of several, the node at fault.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub node: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct AttemptResult {
    pub outcome: Outcome,
    pub step: Option<u64>,
    /// The last step is in a checkpoint, so there is nothing to resume, even if the job then failed.
    pub target_saved: bool,
    pub failure: Option<Failure>,
    pub receipt: Option<Receipt>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub restart: Option<ScheduledRestart>,
    /// Why there is no restart.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub halted: Option<String>,
    /// A batch that was set aside in vain.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub put_back: Option<u64>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ScheduledRestart {
    /// The restarts that have been used since the last progress, with this one unless it follows an outage.
    pub number: u32,
    pub after: HumanDuration,
    /// As far as can be told before the launch has checked it.
    pub resumes_at: Option<u64>,
    pub avoid: Option<SetAsideFrom>,
}

/// The launch sets aside the checkpoints from this step on.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SetAsideFrom {
    pub from: u64,
    pub why: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    Stopped,
    Finished,
    Failed,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Failure {
    pub class: FailureClass,
    pub message: String,
    /// `None` before the attempt's first.
    pub step: Option<u64>,
    pub retry: bool,
    pub evidence: Vec<String>,
    pub remedy: String,
    /// Of several, the node at fault.
    pub node: Option<String>,
}

impl Failure {
    pub fn new(Finding { class, retry, evidence, remedy, .. }: Finding, message: String, step: Option<u64>) -> Self {
        Self { class, message, step, retry, evidence, remedy, node: None }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Receipt {
    pub outcome: StopOutcome,
    /// The step of `checkpoint`.
    pub step: Option<u64>,
    pub checkpoint: Option<PathBuf>,
    pub steps_lost: Option<u64>,
    pub seconds: f64,
    /// What went wrong and what to do, for `still_running` and `lost`.
    pub detail: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum StopOutcome {
    Saved,
    NothingToSave,
    StillRunning,
    Lost,
}

impl Exit {
    /// A shell or a container engine reports it as a status.
    pub fn is_by_sigkill(&self) -> bool {
        self.signal == Some(9) || self.code == Some(128 + 9)
    }
}

impl AttemptResult {
    pub fn is_final(&self) -> bool {
        self.outcome == Outcome::Finished || self.target_saved
    }
}

impl Receipt {
    pub fn new(outcome: StopOutcome, checkpoint: Option<&Checkpoint>, since: Timestamp, now: Timestamp) -> Self {
        Self {
            outcome,
            step: checkpoint.map(|checkpoint| checkpoint.step),
            checkpoint: checkpoint.map(|checkpoint| checkpoint.path.clone()),
            steps_lost: (outcome == StopOutcome::NothingToSave).then_some(0),
            seconds: (now.duration_since(since).as_secs_f64().max(0.0) * 1000.0).round() / 1000.0,
            detail: None,
        }
    }

    pub fn is_proof(&self) -> bool {
        matches!(self.outcome, StopOutcome::Saved | StopOutcome::NothingToSave)
    }
}
