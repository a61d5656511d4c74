//! What polling a job shows: whether it is running, how far it has got, and the state of its nodes and ranks.

use std::collections::BTreeMap;
use std::path::PathBuf;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::config::Signal;
use crate::domain::failure::Finding;
use crate::domain::framework::{HandlerClaim, Progress};
use crate::domain::loss_watch::LossWatch;
use crate::domain::run::Exit;

/// The result of one poll of the job, over all its nodes.
#[derive(Clone, Debug, Default)]
pub struct JobReport {
    /// One of the job's files could not be read, for a transient reason. The rest of the report is then meaningless.
    pub is_unreadable: bool,
    pub presence: Presence,
    pub nodes: Vec<NodeReport>,
    /// What the log shows. It is read after `presence`, so the report of an exit covers the whole log.
    pub progress: Progress,
    /// What the job's printed settings say about its stop handler.
    pub handler_claim: HandlerClaim,
    /// The folder that the job says it saves to, as the host sees it.
    pub job_saves_to: Option<PathBuf>,
    /// The running ranks, lowest first.
    pub ranks: Vec<Rank>,
    pub setup: SetupState,
    /// The job is configured never to save a checkpoint.
    pub saves_nothing: bool,
    /// Advice on how to make this framework save checkpoints.
    pub how_to_save: &'static str,
    /// The job is waiting in a scheduler's queue, and none of its processes has been started.
    pub is_queued: bool,
    /// The job's scheduler is holding it back, so a lack of progress is not a hang.
    pub is_held: bool,
    /// Why some or all of the job cannot go on: it is held back, or a node is unreachable.
    pub blocked_reason: Option<String>,
    /// Somebody has cancelled the job through its runtime.
    pub is_cancelled: bool,
    /// The name of a client, such as `docker`, that the job's command runs. The ranks behind it are out of reach.
    pub wrapping_client: Option<String>,
    /// Somebody other than trainctl has sent SIGTERM to a shim.
    pub shim_got_sigterm: bool,
    /// A shim has delivered the stop signal.
    pub signalled: bool,
    /// Something to warn the operator about, such as a signal that could not be delivered.
    pub warning: Option<String>,
    /// `None` until the probe has reported from the training loop, and always without the probe.
    pub step_counter: Option<StepCounter>,
    /// A rank or a node has ended while the rest of the job is still running.
    pub has_lost_a_rank: bool,
    /// The launcher, such as torchrun, has exited, and the script around it is still running.
    pub launcher_has_exited: bool,
    pub losses: LossWatch,
    pub steering: SteeringReport,
    /// The job has failed with nothing in its log.
    pub left_no_output: bool,
    /// Once the job has died, what its log gives as the cause.
    pub finding: Option<Finding>,
}

impl JobReport {
    /// Whether the probe or the log shows that the job has entered its training loop.
    pub fn training_began(&self) -> bool {
        self.setup == SetupState::Over || self.progress.training_began()
    }

    /// Whether the job is known not to have entered its training loop. With no evidence either way, this is false.
    pub fn before_loop(&self) -> bool {
        matches!(self.setup, SetupState::UnderWay | SetupState::Caching) && !self.training_began()
    }

    /// The [last regular save](Self::last_regular_save), or `None` during a save, when the folder is changing.
    pub fn confirmed_save(&self) -> Option<u64> {
        self.last_regular_save().filter(|_| self.progress.saving.is_none())
    }

    /// The last step whose regular checkpoint the job has logged as saved.
    pub fn last_regular_save(&self) -> Option<u64> {
        let step = self.progress.last_save?;
        // Non-persistent saves are logged in the same words, so only the save interval tells the two kinds apart.
        let declared = &self.progress.declared;
        let is_on_the_interval = declared.save_interval.is_some_and(|interval| step.is_multiple_of(interval));
        (!declared.saves_non_persistent || is_on_the_interval).then_some(step)
    }

    /// Whether some rank runs without the probe, so that its signal handlers are unknown.
    pub fn has_a_rank_without_probe(&self) -> bool {
        self.ranks.iter().any(|rank| rank.handlers.is_none())
    }
}

/// Whether a job, or its part on one node, is running.
#[derive(Clone, Debug, Default, PartialEq)]
pub enum Presence {
    #[default]
    Running,
    Exited(Exit),
    /// Its runtime or host does not answer, for the reason given. It may be running, so no other job is launched.
    Unreachable(String),
}

/// The result of one poll of one node.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct NodeReport {
    pub name: String,
    pub presence: Presence,
    /// A shim has started on this node.
    pub has_started: bool,
    /// The shim has written down how the job exited.
    pub has_an_exit_record: bool,
    /// trainctl has asked this node's shim to kill the job.
    pub kill_requested: bool,
    /// When the shim last wrote anything.
    pub ended_at: Option<Timestamp>,
    /// The node's log shows only that it lost contact with another node. This is filled in only for suspect nodes.
    pub only_lost_a_peer: bool,
}

impl NodeReport {
    pub fn exit(&self) -> Option<&Exit> {
        if let Presence::Exited(exit) = &self.presence { Some(exit) } else { None }
    }

    /// Whether the job has ended on this node with anything but status 0.
    pub fn has_failed(&self) -> bool {
        self.exit().is_some_and(|exit| exit.code != Some(0))
    }

    pub fn was_killed_by_trainctl(&self) -> bool {
        self.kill_requested && self.exit().is_some_and(Exit::is_by_sigkill)
    }

    /// For a node that has ended, whether its shim vanished without recording an exit, as when a host crashes.
    pub fn is_lost(&self) -> bool {
        self.has_started && !self.has_an_exit_record && !self.was_killed_by_trainctl()
    }
}

/// One training process.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Rank {
    pub rank: u32,
    /// An index into the spec's nodes.
    pub node: usize,
    /// The process id as the job sees it. In a container this differs from `host_pid`.
    pub inner_pid: u32,
    pub host_pid: Option<u32>,
    /// The process runs on another host than the supervisor.
    #[serde(default)]
    pub is_remote: bool,
    /// The process's start time, which distinguishes it from a later process with the same id.
    pub start: u64,
    /// `None` if the probe is not loaded in this process.
    #[serde(skip)]
    pub handlers: Option<Handlers>,
}

impl Rank {
    /// The process id on the supervisor's host, if the rank runs there.
    pub fn local_pid(&self) -> Option<u32> {
        if self.is_remote { None } else { self.host_pid }
    }
}

/// The signal handlers that the probe has seen a rank install.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Handlers {
    /// The signals on which the rank saves a checkpoint and exits.
    pub armed: Vec<Signal>,
    /// Signals whose handlers are not known to lead to a save, with the names of those handlers.
    pub other: Vec<(Signal, String)>,
    /// An armed handler was removed again, which a job does on its way out.
    pub released: bool,
}

/// What the probe reports about requests for saves and changes.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct SteeringReport {
    /// Every rank has the hook that acts on requests.
    pub is_steerable: bool,
    /// Why the job will act on no request.
    pub obstacle: Option<String>,
    /// The requests on which all ranks have agreed, by id. A change holds from the given step on, and a save is of it.
    pub accepted: BTreeMap<String, u64>,
}

/// What the probe reports from inside the training loop. It shows progress even when the job logs few steps.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct StepCounter {
    pub count: u64,
    pub evaluating: bool,
}

/// What the job's processes, rather than its log, show about whether the training loop has begun.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum SetupState {
    #[default]
    Unknown,
    /// The job is still setting up.
    UnderWay,
    /// The job is still setting up, and is writing a cache that killing it would leave broken.
    Caching,
    /// The training loop has begun.
    Over,
}

/// The result of examining a job that makes no progress.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct HangReport {
    /// Evidence for the operator: which rank differs from the others, and where the stack traces were written.
    pub findings: Vec<String>,
    /// If the log cannot be written, the job may be training without its steps showing.
    pub log_is_writable: bool,
}
