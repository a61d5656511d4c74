//! What goes into the machine and what comes out.

use serde::{Deserialize, Serialize};

use super::{Attempt, Checkpoint, Exit, Incident, JournalEntry, NodeReport, Receipt, Record, RunSpec, StopKind};
use crate::config::{self, Signal};
use crate::domain::failure::Finding;
use crate::domain::framework::{HandlerClaim, Progress};
use crate::domain::loss_watch::LossWatch;
use crate::domain::retention::Forecast;

#[derive(Debug)]
pub enum Event {
    /// Time has passed. Harmless when early.
    Tick,
    /// Something about the job may have changed.
    Nudge,
    /// A save may have finished.
    FolderChanged,
    Request(Box<Request>),
    /// What a launch or a clean-up is doing to the checkpoints, for the journal.
    Preparing(Box<Record>),
    Launched(Result<ResumePoint, LaunchError>),
    Job(Box<JobReport>),
    Checkpoints(CheckpointReport),
    Examined(HangReport),
    Round(MaintenanceTask, Box<MaintenanceReport>),
    /// The answer to [`JobOperation::KillDirectly`]: whether the job is known to be gone.
    KilledDirectly(bool),
    /// Something that the operator should know, such as a signal that could not be delivered.
    Trouble(String),
    CleanedUp(Result<(), String>),
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ResumePoint {
    pub checkpoint: Option<Checkpoint>,
    pub non_persistent: Option<Checkpoint>,
    /// The losses that led up to it, against which the new attempt's are held.
    #[serde(default)]
    pub losses: LossWatch,
}

/// A look at a job that makes no progress.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct HangReport {
    /// Which rank differs, and where the stacks are.
    pub findings: Vec<String>,
    pub log_is_writable: bool,
}

/// No process of the job was started, and none will be.
#[derive(Debug)]
pub struct LaunchError {
    pub message: String,
    pub cause: LaunchFailure,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum LaunchFailure {
    /// Something has to be mended first.
    Refused,
    /// Docker or the scheduler does not answer.
    RuntimeUnreachable,
    /// A file system failed in a way that may pass.
    MountUnavailable,
}

impl LaunchError {
    pub fn refused(message: impl Into<String>) -> Self {
        Self { message: message.into(), cause: LaunchFailure::Refused }
    }

    pub fn of_a_runtime(is_away: bool, message: String) -> Self {
        Self { message, cause: if is_away { LaunchFailure::RuntimeUnreachable } else { LaunchFailure::Refused } }
    }
}

#[derive(Debug)]
pub enum Action {
    Record(Box<JournalEntry>),
    Reply {
        request: String,
        reply: Reply,
    },
    /// Signals and kills are carried out in order, and so are the other operations. Neither kind waits for the other.
    OnJob(Box<Attempt>, JobOperation),
    /// Answered by [`Event::Checkpoints`].
    Scan(Box<Attempt>, ScanRequest),
    /// Answered by [`Event::Round`], however long that takes: nothing else waits for it.
    Round(Box<Attempt>, MaintenanceRequest),
    /// Nothing waits for it.
    Alert(Box<Incident>),
    /// Nothing is left to supervise.
    Exit,
}

#[derive(Clone, Debug, PartialEq)]
pub enum JobOperation {
    /// Answered by [`Event::Launched`].
    Launch,
    /// Answered by [`Event::Job`]. With `fence`, a job that has not started by now is forbidden to.
    Observe { fence: bool },
    /// Sent at most once, however often it is asked for.
    Signal { signal: Signal, ranks: Vec<Rank> },
    /// Tells the shim that it may signal on its own.
    Vouch,
    /// Answered by [`Event::Examined`].
    Examine,
    /// On every node but those with these indexes.
    Kill { except: Vec<usize> },
    /// A kill that needs no mount, and waits for nothing else. Answered by [`Event::KilledDirectly`].
    KillDirectly,
    /// Answered by [`Event::CleanedUp`].
    CleanUp,
}

#[derive(Clone, Debug)]
pub struct MaintenanceRequest {
    pub task: MaintenanceTask,
    pub step: Option<u64>,
    pub target: Option<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum MaintenanceTask {
    /// And forecast the disk.
    Prune,
    /// One checkpoint, while the other chores go on.
    Hash,
    WatchDisk,
}

#[derive(Debug, Default)]
pub struct MaintenanceReport {
    pub records: Vec<Record>,
    pub warnings: Vec<String>,
    pub forecast: Option<Forecast>,
    /// The forecast takes a save that is under way for the next one.
    pub saving: bool,
    /// Another checkpoint may be waiting for its checksums.
    pub unhashed: bool,
}

#[derive(Clone, Debug, Default)]
pub struct ScanRequest {
    /// Where the job says that it saves, as the host sees it.
    pub job_saves_to: Option<std::path::PathBuf>,
    /// So `job_saves_to` is right even before it exists, wherever a script has changed folder to.
    pub saves_by_full_path: bool,
    pub format: Option<String>,
    /// A checkpoint with nothing in it to show that it is complete counts up to this step.
    pub settled_through: Option<u64>,
    /// Check every file again, even of a checkpoint that passed before.
    pub afresh: bool,
    pub measure: bool,
    /// If the checkpoint of this step has a flaw, that is the problem to report.
    pub overdue: Option<u64>,
    /// Read the job's settings from its newest checkpoint, if that was written after this time.
    pub settings_since: Option<jiff::Timestamp>,
}

/// Asking twice with one id, after a lost connection, asks once.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Request {
    pub id: String,
    pub by: String,
    pub command: Command,
    /// The caller's values for `job.pass_env`. The machine ignores them, so they reach no record.
    #[serde(default)]
    pub variables: std::collections::BTreeMap<String, String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Command {
    /// Adopts a live job instead, if there is one.
    Start {
        #[serde(rename = "plan")]
        spec: RunSpec,
        config: serde_json::Value,
    },
    Adopt,
    Attach {
        #[serde(rename = "plan")]
        spec: RunSpec,
        job: String,
        began: jiff::Timestamp,
    },
    /// Closes an attempt whose job has ended, and calls off its automatic restart. A job that lives is left alone.
    Settle,
    /// For the journal. The caller has moved the checkpoints.
    RolledBack {
        checkpoint: Option<Checkpoint>,
    },
    /// `None` calls it off.
    ScheduleStop {
        time: Option<jiff::Timestamp>,
    },
    /// With no `policy`, the attempt's own applies.
    Stop {
        kind: StopKind,
        #[serde(default, deserialize_with = "super::wire::known_keys_if_any")]
        policy: Option<config::StopConfig>,
        assume_armed: bool,
    },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Reply {
    Launched {
        attempt: u32,
    },
    NotLaunched {
        why: String,
    },
    AlreadyFinished,
    Adopted,
    Attached,
    /// `then` is how a restart's launch went.
    Stopped {
        receipt: Receipt,
        then: Option<Box<Reply>>,
    },
    Noted,
    AlreadySupervised,
    NothingRunning,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub enum Presence {
    #[default]
    Running,
    /// An [`Exit`] with no code and no signal means that the job is absent and left no record.
    Exited(Exit),
    /// It may be running. This never leads to a launch.
    Unreachable(String),
}

#[derive(Clone, Debug, Default)]
pub struct JobReport {
    /// A file of the job's could not be read, for a reason that may pass. The rest of the report then says nothing.
    pub is_unreadable: bool,
    pub presence: Presence,
    pub nodes: Vec<NodeReport>,
    /// Read after `presence`, so an exit comes with the whole log.
    pub progress: Progress,
    pub handler_claim: HandlerClaim,
    pub job_saves_to: Option<std::path::PathBuf>,
    /// Lowest first.
    pub ranks: Vec<Rank>,
    pub setup: SetupState,
    pub saves_nothing: bool,
    pub how_to_save: &'static str,
    /// No process of it has been started yet.
    pub is_queued: bool,
    /// Its scheduler holds it back, so it is not hung.
    pub is_held: bool,
    /// Why some or all of it cannot go on.
    pub hindrance: Option<String>,
    /// Somebody has cancelled it through its runtime.
    pub is_cancelled: bool,
    /// The ranks are out of reach, behind this program.
    pub behind: Option<String>,
    /// The shim was told to stop by somebody else.
    pub terminated: bool,
    pub signalled: bool,
    pub trouble: Option<String>,
    pub step_counter: Option<StepCounter>,
    /// It had more ranks than it has.
    pub has_lost_a_rank: bool,
    /// Its launcher has ended, and the script around that goes on.
    pub is_past_its_launcher: bool,
    pub losses: LossWatch,
    /// It has failed with nothing in its log.
    pub left_no_output: bool,
    /// Why it died, once it has.
    pub finding: Option<Finding>,
}

/// The probe's word from inside the training loop.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct StepCounter {
    pub count: u64,
    pub evaluating: bool,
}

/// Evidence, from the processes themselves, on whether the training loop has begun.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum SetupState {
    #[default]
    Unknown,
    UnderWay,
    /// Under way, and writing a cache that ending the job would leave broken.
    Caching,
    Over,
}

impl JobReport {
    pub fn training_began(&self) -> bool {
        self.setup == SetupState::Over || self.progress.training_began()
    }

    pub fn before_loop(&self) -> bool {
        matches!(self.setup, SetupState::UnderWay | SetupState::Caching) && !self.training_began()
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Rank {
    pub rank: u32,
    /// An index into the plan's nodes.
    pub node: usize,
    /// As the job sees it.
    pub inner_pid: u32,
    pub host_pid: Option<u32>,
    #[serde(default)]
    pub is_remote: bool,
    pub start: u64,
    /// `None` where the probe is not loaded.
    #[serde(skip)]
    pub handlers: Option<Handlers>,
}

impl Rank {
    pub fn local_pid(&self) -> Option<u32> {
        self.host_pid.filter(|_| !self.is_remote)
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Handlers {
    pub armed: Vec<Signal>,
    /// Handlers that do not lead to a save, by name.
    pub other: Vec<(Signal, String)>,
    pub released: bool,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct CheckpointReport {
    /// The newest complete checkpoint, if a launch would resume from it.
    pub good: Option<Checkpoint>,
    /// Where there is no such one: the newest that is complete all the same.
    pub fallback: Option<Checkpoint>,
    /// What is wrong with the newest checkpoint, or with the trackers.
    pub problem: Option<String>,
    /// The last steps up to `good`, newest first and unchecked.
    pub recent: Vec<u64>,
    /// Steps past `good` that have something on disk.
    pub unfinished: Vec<u64>,
    /// The size of those, if it was asked for.
    pub bytes: u64,
    /// What the settings in `good` say of the stop handler, if they were asked for.
    pub handler_claim: HandlerClaim,
    /// Where the job saves, if that is not `checkpoints.dir`.
    pub elsewhere: Option<std::path::PathBuf>,
    /// Neither the config nor the job names a folder that this host can see.
    pub has_no_folder: bool,
    /// The folder could not be read, for a reason that may pass. The rest of the report then says nothing.
    pub unreadable: Option<Unreadable>,
    /// The folder is on a network file system, whose answers can be wrong for a while.
    pub is_on_a_network: bool,
}

/// A file or folder that gave no answer, and why.
#[derive(Clone, Debug, PartialEq)]
pub struct Unreadable {
    pub path: std::path::PathBuf,
    pub why: String,
}
