//! Where a job runs. A runtime acts and reports; it never decides.

mod absence;
pub mod accelerator;
pub mod attached;
pub mod docker;
mod launch_spec;
mod one_shot;
mod process;
mod ray;
mod remote;
mod scheduled;
mod slurm;
mod task;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;

use crate::config::{Backend, Config, FrameworkName, StopRanks};
use crate::domain::run::{Exit, LaunchError, LaunchFailure};
use crate::shim::NodeFolder;
use crate::shim::protocol::{self, SignalRequest, Spec};
use crate::store::Snapshot;
use crate::sys::procfs::{self, Process, ProcessId};
use crate::sys::reading::{self, Unknown};
use crate::text;

pub use absence::is_absent;
pub use launch_spec::{LaunchSpec, Variables};
pub use scheduled::Cluster;
pub use task::{NotStarted, Task, TaskOutput, end_abandoned_tasks};

/// One node of one attempt.
pub trait Runtime: Send {
    /// Starts the shim. The caller waits for its first word.
    fn launch(&mut self, launch: &LaunchSpec) -> Result<(), LaunchError>;

    /// Changes nothing, so any command may ask.
    fn liveness(&mut self) -> Liveness;

    /// Does for the node's folder what a shim would, where the job has none.
    fn stand_in(&mut self) -> Result<()> {
        Ok(())
    }

    fn signal(&mut self, request: &SignalRequest) -> Result<()>;

    /// Called again and again until the job is gone.
    fn kill(&mut self) -> Result<()>;

    /// Kills without touching the node's folder, whose mount may be away. Returns whether the job is known to be gone.
    fn kill_directly(&mut self) -> Result<bool>;

    /// The environment that the job was launched with, as far as the runtime still knows it.
    fn variables(&mut self) -> Variables {
        Variables::new()
    }

    /// Leaves nothing of an ended job that is trainctl's own.
    fn clean_up(&mut self) -> Result<()>;

    /// For a job that may have to wait its turn: how long a launch waits to see it start.
    fn patience_with_its_queue(&self) -> Option<Duration> {
        None
    }

    /// Why its scheduler does not let it run, as of the last [`Runtime::liveness`].
    fn held_back(&self) -> Option<String> {
        None
    }

    /// Whether somebody has cancelled it by the runtime's own means, as of the last [`Runtime::liveness`].
    fn is_cancelled(&self) -> bool {
        false
    }

    /// The host's pids for processes that the job names by its own.
    fn host_pids(&mut self, processes: &[ProcessId]) -> Vec<Option<u32>>;

    /// Where the host keeps what the job calls `path`.
    fn host_path(&self, path: &Path) -> Option<PathBuf>;

    fn container(&self) -> Option<String>;
}

#[derive(Clone, Debug, PartialEq)]
pub enum Liveness {
    Running,
    Exited(Exit),
    /// Nothing trains, and there is no record of an exit.
    Absent,
    /// The runtime does not answer.
    Unreachable(String),
    /// The node's folder does not answer.
    Unreadable(Unknown),
}

impl Liveness {
    fn from_result(result: Result<Self>) -> Self {
        result.unwrap_or_else(|error| match error.downcast() {
            Ok(unknown) => Self::Unreadable(unknown),
            Err(error) => Self::Unreachable(format!("{error:#}")),
        })
    }
}

/// What a runtime is made from.
#[derive(Clone)]
pub struct Placement {
    pub snapshot: Arc<Snapshot>,
    pub runtime_dir: PathBuf,
    pub attempt_id: String,
    /// Of all the attempt's nodes.
    pub folders: Arc<[NodeFolder]>,
    pub node: usize,
}

impl Placement {
    pub fn folder(&self) -> &NodeFolder {
        &self.folders[self.node]
    }

    /// For a container or a scheduler. No other attempt has it.
    fn name(&self) -> String {
        let is_plain = |character: &char| character.is_ascii_alphanumeric() || "_.-".contains(*character);
        format!(
            "trainctl-{}-{}",
            self.snapshot.config.name.chars().filter(is_plain).take(60).collect::<String>(),
            self.attempt_id
        )
    }
}

/// The scheduler that the job is handed to, if any.
pub fn cluster(config: &Config) -> Option<&dyn Cluster> {
    match config.place() {
        Backend::Slurm(settings) => Some(settings),
        Backend::Ray(settings) => Some(settings),
        Backend::Here | Backend::Hosts(_) => None,
    }
}

/// One for each folder.
pub fn for_nodes(
    snapshot: &Arc<Snapshot>,
    runtime_dir: &Path,
    attempt_id: &str,
    folders: &[NodeFolder],
) -> Vec<Box<dyn Runtime>> {
    let (runtime_dir, attempt_id) = (runtime_dir.to_owned(), attempt_id.to_owned());
    let first = Placement { snapshot: snapshot.clone(), runtime_dir, attempt_id, folders: folders.into(), node: 0 };
    let all: Vec<Placement> = (0..folders.len()).map(|node| Placement { node, ..first.clone() }).collect();
    match (&snapshot.attached_job, cluster(&snapshot.config)) {
        (Some(job), _) => vec![Box::new(attached::Attached::new(first, job.clone()))],
        (_, Some(cluster)) => scheduled::nodes(cluster.job(first), all),
        _ if snapshot.config.docker.is_some() => all.into_iter().map(docker::at).collect(),
        _ => vec![Box::new(process::Processes::new(first))],
    }
}

/// The launch as a line for a shell, with values that look secret left out.
pub fn describe(snapshot: &Snapshot) -> Result<String, String> {
    let config = &snapshot.config;
    let LaunchSpec { argv, mut env, .. } = LaunchSpec::new(config, Variables::new())?;
    hide_secrets(&mut env);
    Ok(match (cluster(config), &config.docker) {
        (Some(cluster), _) => cluster.describe(config, &argv, env),
        (_, Some(settings)) => docker::describe(snapshot, settings, &argv, env),
        (_, None) => process::describe(config, &argv, &env),
    })
}

fn hide_secrets(env: &mut Variables) {
    let secrets = env.iter_mut().filter(|(name, value)| text::looks_secret(name, value));
    secrets.for_each(|(_, value)| text::HIDDEN.clone_into(value));
}

fn shim_spec(config: &Config, argv: Vec<String>) -> Spec {
    Spec {
        argv,
        workdir: config.workdir.to_string_lossy().into_owned(),
        // With torchrun's `-m` or `--no-python` it is not a file.
        script: config.job.script.clone().filter(|script| script.ends_with(".py")),
        signal: config.stop.signal.number(),
        signal_all_ranks: config.stop.ranks == StopRanks::All,
        // VeRL's driver trains nothing, and no handler in it leads to a save.
        probe: config.job.probe && config.job.framework != FrameworkName::Verl,
        is_remote: config.is_remote(),
    }
}

/// What the shim's files say, if they settle it. The lock is read first: an exit record is written before it is freed.
fn by_shim(folder: &NodeFolder) -> Result<Option<Liveness>, Unknown> {
    let lock = folder.shim_holds_its_lock();
    match by_files(folder, lock == Ok(true))? {
        // A lock that cannot be looked at may well be held.
        None => lock.map(|_| None),
        settled => Ok(settled),
    }
}

fn by_files(folder: &NodeFolder, lives: bool) -> Result<Option<Liveness>, Unknown> {
    let report = folder.report()?;
    if report.newer_format {
        return Ok(Some(Liveness::Unreachable("a newer trainctl launched the job; use that one".to_owned())));
    }
    Ok(report.exit.map(Liveness::Exited).or(lives.then_some(Liveness::Running)))
}

/// `NAME=value` entries.
fn parse_variables(entries: Vec<String>) -> Variables {
    let pairs = entries.iter().filter_map(|entry| entry.split_once('='));
    pairs.map(|(name, value)| (name.to_owned(), value.to_owned())).collect()
}

/// The shim gets the first try at a kill, since it keeps the exit record. A frozen one is then gone around.
#[derive(Default)]
struct ShimsTurn(Option<Instant>);

impl ShimsTurn {
    fn takes(&mut self, folder: &NodeFolder) -> bool {
        folder.shim_holds_its_lock() == Ok(true) && self.takes_afar(folder)
    }

    fn takes_afar(&mut self, folder: &NodeFolder) -> bool {
        let since = *self.0.get_or_insert_with(Instant::now);
        folder.request(protocol::REQUEST_KILL).is_ok() && since.elapsed() < Duration::from_secs(5)
    }
}

/// Finds on the host the processes that a container knows by other pids.
fn host_pids_among(processes: &[ProcessId], is_inside: impl Fn(&Process) -> bool) -> Vec<Option<u32>> {
    let (mut found, mut all) = (vec![None; processes.len()], procfs::highest_first());
    while let Some(process) = found.contains(&None).then(|| all.next()).flatten() {
        let is_it = |inner: &ProcessId| {
            process.id.start == inner.start && process.inner_pid() == inner.pid && is_inside(&process)
        };
        processes.iter().position(is_it).into_iter().for_each(|index| found[index] = Some(process.id.pid));
    }
    found
}

/// Keeps what the machine needs to know of the cause: whether the launch is worth trying again.
pub fn launch_error(error: impl Into<anyhow::Error>) -> LaunchError {
    let error = error.into();
    let cause = match &error {
        error if docker::is_unreachable(error) => LaunchFailure::RuntimeUnreachable,
        error if reading::is_transient(error) => LaunchFailure::MountUnavailable,
        _ => LaunchFailure::Refused,
    };
    LaunchError { message: format!("{error:#}"), cause }
}
