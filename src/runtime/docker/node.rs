//! What the two Docker runtimes share: finding a node's engine, and using the shim's files before asking that engine.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Result;

use super::endpoint::engine_for;
use super::engine::{self, Engine};
use super::mounts::job_mounts;
use super::rendezvous;
use crate::config::{BindMount, DockerConfig, Host};
use crate::domain::run::{LaunchError, LaunchFailure};
use crate::runtime::cached::Cached;
use crate::runtime::heartbeat::Heartbeat;
use crate::runtime::interface::{self, Liveness};
use crate::runtime::launch_spec::LaunchSpec;
use crate::runtime::placement::Placement;
use crate::runtime::shim_control::{self, KillRequest};
use crate::runtime::variables::Variables;
use crate::shim::NodeFolder;
use crate::sys::parallel;

/// The shortest time between two queries to another host's engine.
const MIN_POLL_INTERVAL: Duration = Duration::from_millis(500);

/// One node of a Docker job, on this machine or on another host that shares the run's folder.
pub struct DockerNode {
    pub placement: Placement,
    /// Used only for another host.
    heartbeat: Heartbeat,
    /// Used only for another host.
    engine_answer: Cached<Liveness>,
    kill_request: KillRequest,
}

impl DockerNode {
    pub fn new(placement: Placement) -> Self {
        Self {
            placement,
            heartbeat: Heartbeat::default(),
            engine_answer: Cached::default(),
            kill_request: KillRequest::default(),
        }
    }

    pub fn folder(&self) -> &NodeFolder {
        self.placement.folder()
    }

    pub fn settings(&self) -> &DockerConfig {
        self.placement.snapshot.config.docker.as_ref().expect("only a config with [docker] is placed on an engine")
    }

    /// Whether the node is one of `docker.hosts`. Its processes cannot be seen from here, its shim's lock may not be
    /// visible, and it can become unreachable while its job goes on.
    pub fn is_remote(&self) -> bool {
        self.placement.snapshot.config.is_remote()
    }

    /// The host of the node with this rank: the one in `docker.hosts`, or a spare that the launch put in its place.
    /// `None` for a job on this machine.
    fn host_of(&self, node_rank: usize) -> Result<Option<&Host>> {
        let Some(listed) = self.settings().hosts.get(node_rank) else { return Ok(None) };
        if let Some(name) = self.placement.folders[node_rank].host()?
            && name != listed.name
            && let Some(spare) = self.settings().hosts_and_spares().find(|host| host.name == name)
        {
            return Ok(Some(spare));
        }
        Ok(Some(listed))
    }

    /// This node's host. `None` for a job on this machine.
    pub fn host(&self) -> Result<Option<&Host>> {
        self.host_of(self.placement.node)
    }

    /// Connects to this node's engine. The connection is not kept: it is seldom needed, and the engine may restart.
    pub fn engine(&self) -> Result<Engine> {
        engine_for(&self.placement.snapshot, self.host()?)
    }

    /// Connects to this node's listed host, without reading from the node's folder whether a spare took its place.
    ///
    /// The first node also connects to every spare, so that the nodes together cover each host that may run the job.
    pub fn possible_engines(&self) -> Vec<Result<Engine>> {
        let settings = self.settings();
        let mut hosts: Vec<Option<&Host>> = vec![settings.hosts.get(self.placement.node)];
        if self.placement.node == 0 {
            hosts.extend(settings.spares.iter().map(Some));
        }
        parallel::each(&mut hosts, |host| engine_for(&self.placement.snapshot, *host))
    }

    /// The launch's environment, with this node's rank and the first node's address added.
    pub fn environment(&self, launch: &LaunchSpec) -> Result<Variables> {
        let mut env = launch.env.clone();
        if let Some(first_host) = self.host_of(0)? {
            rendezvous::add_variables(&mut env, self.settings(), self.placement.node, first_host);
        }
        Ok(env)
    }

    /// Reads the job's state from the shim's files, and calls `ask_engine` only if they do not show it.
    pub fn liveness(&mut self, ask_engine: impl FnOnce(&Self) -> Result<Liveness>) -> Liveness {
        let result = if self.is_remote() { self.remote_liveness(ask_engine) } else { self.local_liveness(ask_engine) };
        Liveness::from_result(result)
    }

    fn local_liveness(&self, ask_engine: impl FnOnce(&Self) -> Result<Liveness>) -> Result<Liveness> {
        if let Some(liveness) = shim_control::liveness_from_files(self.folder())? {
            return Ok(liveness);
        }
        // No container survives a reboot, and the engine may not be up yet to confirm that.
        if self.folder().is_of_another_boot()? {
            return Ok(Liveness::Absent);
        }
        ask_engine(self)
    }

    fn remote_liveness(&mut self, ask_engine: impl FnOnce(&Self) -> Result<Liveness>) -> Result<Liveness> {
        let folder = self.placement.folder();
        let is_beating = self.heartbeat.is_beating(folder);
        if let Some(liveness) = shim_control::liveness_from_report(folder)? {
            return Ok(liveness);
        }
        if is_beating {
            return Ok(Liveness::Running);
        }
        if folder.is_revoked()? {
            return Ok(Liveness::Absent);
        }
        // The cache is moved out for the call, because `ask_engine` borrows all of `self`.
        let mut cache = std::mem::take(&mut self.engine_answer);
        let liveness = cache.get(MIN_POLL_INTERVAL, || Liveness::from_result(ask_engine(self)));
        self.engine_answer = cache;
        Ok(liveness)
    }

    /// Asks the shim to kill the job, and calls `kill_by_force` if the shim is gone or has used up its grace period.
    pub fn kill(&mut self, kill_by_force: impl FnOnce(&Self) -> Result<()>) -> Result<()> {
        let folder = self.placement.folder();
        let is_left_to_shim = if self.is_remote() {
            // Nothing can be forced on an unreachable host. Its shim finds the request when it sees the folder again.
            self.kill_request.leave_to_shim(folder)
                || matches!(self.engine_answer.last(), Some(Liveness::Unreachable(_)))
        } else {
            folder.shim_holds_its_lock() == Ok(true) && self.kill_request.leave_to_shim(folder)
        };
        if is_left_to_shim {
            return Ok(());
        }
        self.heartbeat.reset();
        kill_by_force(self)
    }

    /// Translates a path in the container to one on the host. `None` if no mount covers it.
    pub fn host_path(&self, path: &Path) -> Option<PathBuf> {
        let snapshot = &self.placement.snapshot;
        BindMount::host_path(&job_mounts(snapshot, self.settings()), &snapshot.config.workdir.join(path))
    }
}

/// Makes a [`LaunchError`] that says whether an unreachable engine or an unavailable mount was the cause.
pub fn launch_error(error: anyhow::Error) -> LaunchError {
    if engine::is_unreachable(&error) {
        LaunchError { message: format!("{error:#}"), cause: LaunchFailure::RuntimeUnreachable }
    } else {
        interface::launch_error(error)
    }
}
