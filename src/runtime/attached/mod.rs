//! A job that something else launched. It is watched and stopped through errands, and never tidied away.

mod discover;
mod examine;

use std::fs::OpenOptions;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use anyhow::Result;

pub use discover::{Candidate, Clues, Target, candidates, find};
pub use examine::{JobDetails, examine, log_of_saves_to};

use super::docker::Engine;
use super::one_shot::OneShot;
use super::{LaunchSpec, Liveness, Placement, Runtime};
use crate::domain::run::LaunchError;
use crate::shim::protocol::{self, SignalRequest, Spec};
use crate::shim::{Access, NodeFolder};
use crate::store::AttachedJob;
use crate::sys::procfs::{self, ProcessId, Table};
use crate::sys::raw;

/// Docker learns of an exit a moment after the process is gone.
const DOCKER_CATCHES_UP: Duration = Duration::from_secs(1);

pub struct Attached {
    placement: Placement,
    job: AttachedJob,
    /// The job's processes on the host when its ranks were last looked for.
    surveyed: Vec<ProcessId>,
    next_look: Instant,
    /// Copies the container's log to the node's folder.
    follower: Option<JoinHandle<()>>,
}

impl Attached {
    pub fn new(placement: Placement, job: AttachedJob) -> Self {
        Self { placement, job, surveyed: Vec::new(), next_look: Instant::now(), follower: None }
    }

    fn root(&self) -> Option<ProcessId> {
        (self.job.boot_id == procfs::boot_id()).then_some(ProcessId { pid: self.job.pid, start: self.job.start })
    }

    fn launcher(&self) -> ProcessId {
        ProcessId { pid: self.job.inner_pid, start: self.job.start }
    }

    /// The launcher and the ranks, as the job sees them. Ranks outlive a launcher that is killed.
    fn inner_roots(&self) -> Result<Vec<ProcessId>> {
        let ranks = self.placement.folder().report()?.survey.ranks.into_iter().map(|(_, rank)| rank);
        Ok(std::iter::once(self.launcher()).chain(ranks).collect())
    }

    fn lives(&self) -> Result<bool> {
        let Some(root) = self.root() else { return Ok(false) };
        Ok(root.is_alive() || self.on_host(&self.inner_roots()?).iter().any(Option::is_some))
    }

    fn kill_below(&self, roots: &[ProcessId]) -> Result<()> {
        match &self.job.container {
            // PID 1 cannot be killed from inside.
            Some(container) if self.job.inner_pid == 1 => Engine::connect(self.docker_host())?.kill(&container.id),
            _ => self.one_shot()?.run("kill", roots.iter().map(ProcessId::to_string).collect()).map(drop),
        }
    }

    fn on_host(&self, processes: &[ProcessId]) -> Vec<Option<u32>> {
        match &self.job.container {
            Some(container) => {
                super::host_pids_among(processes, |process| process.container_id().as_ref() == Some(&container.id))
            }
            None => processes.iter().map(|process| process.is_alive().then_some(process.pid)).collect(),
        }
    }

    fn docker_host(&self) -> &str {
        self.placement.snapshot.docker_host.as_deref().unwrap_or_default()
    }

    fn one_shot(&self) -> Result<OneShot> {
        one_shot(&self.job, self.docker_host(), self.placement.folder())
    }

    fn follow_container_log(&mut self) -> Result<()> {
        let Some(container) = self.job.container.as_ref().filter(|_| self.job.log.is_none()) else { return Ok(()) };
        if self.follower.as_ref().is_some_and(|follower| !follower.is_finished()) {
            return Ok(());
        }
        let mut log = OpenOptions::new().append(true).open(self.placement.folder().file(protocol::LOG))?;
        // Docker resumes at whole seconds, so a few lines may come twice.
        let copied = log.metadata()?;
        let since = if copied.len() == 0 { 0 } else { copied.mtime().try_into().unwrap_or(0) };
        let (host, id) = (self.docker_host().to_owned(), container.id.clone());
        self.follower = Some(std::thread::spawn(move || {
            if Engine::connect(&host).and_then(|engine| engine.copy_log(&id, since, true, &mut log)).is_err() {
                std::thread::sleep(DOCKER_CATCHES_UP);
            }
        }));
        Ok(())
    }
}

fn one_shot(job: &AttachedJob, docker_host: &str, folder: &NodeFolder) -> Result<OneShot> {
    Ok(match &job.container {
        Some(container) => OneShot::InContainer(Box::new(Engine::connect(docker_host)?), container.clone()),
        None => OneShot::OnHost(folder.file(protocol::PROGRAM)),
    })
}

impl Runtime for Attached {
    fn launch(&mut self, _: &LaunchSpec) -> Result<(), LaunchError> {
        Err(LaunchError::refused("an attached job cannot be launched again; use `trainctl start`"))
    }

    fn liveness(&mut self) -> Liveness {
        match self.lives() {
            Ok(false) => {}
            lives => return Liveness::from_result(lives.map(|_| Liveness::Running)),
        }
        let Some(container) = &self.job.container else { return Liveness::Absent };
        let state = Engine::connect(self.docker_host()).and_then(|engine| {
            engine.await_exit(&container.id, DOCKER_CATCHES_UP);
            engine.state(&container.id)
        });
        // The verdict needs the end of the log. A container that lives on never ends its stream.
        let deadline = Instant::now() + DOCKER_CATCHES_UP;
        while self.follower.as_ref().is_some_and(|follower| !follower.is_finished()) && Instant::now() < deadline {
            std::thread::sleep(Duration::from_millis(5));
        }
        match state {
            Ok(Some(state)) if !state.running => Liveness::Exited(state.exit()),
            _ => Liveness::Absent,
        }
    }

    fn stand_in(&mut self) -> Result<()> {
        let folder = self.placement.folder().clone();
        if !folder.has(protocol::PROGRAM)? {
            folder.prepare(&Spec::default(), Access::Owner)?;
        }
        self.follow_container_log()?;

        // An errand in a container is costly, so one is run only when the job's processes have changed.
        if Instant::now() < self.next_look && self.surveyed.iter().all(|process| process.is_alive()) {
            return Ok(());
        }
        let table = Table::read();
        let root = self.root().filter(|root| root.is_alive());
        let near_top = |process: &&procfs::Process| {
            table.ancestors(process).take(2).any(|up| Some(up.id) == root) || Some(process.id) == root
        };
        let mut top: Vec<ProcessId> =
            table.family(root.as_slice()).into_iter().filter(near_top).map(|process| process.id).collect();
        top.sort_by_key(|process| process.pid);
        let has_ranks = !folder.report()?.survey.ranks.is_empty();
        self.next_look = Instant::now() + Duration::from_secs(if has_ranks { 10 } else { 1 });
        if !top.is_empty() && (top != self.surveyed || !has_ranks) {
            let surveyed = self.one_shot()?.keep_survey(&folder, &self.inner_roots()?);
            // A container that is just exiting runs no errand.
            surveyed.or_else(|error| if has_ranks { Ok(()) } else { Err(error) })?;
        }
        self.surveyed = top;
        Ok(())
    }

    fn signal(&mut self, request: &SignalRequest) -> Result<()> {
        let marker = match self.job.container {
            Some(_) => format!("/tmp/.trainctl-signalled-{}", self.placement.attempt_id),
            None => self.placement.folder().file(protocol::SIGNALLED).to_string_lossy().into_owned(),
        };
        self.one_shot()?.signal(self.placement.folder(), &marker, request)
    }

    fn kill(&mut self) -> Result<()> {
        let killed = if self.lives()? { self.kill_below(&self.inner_roots()?) } else { Ok(()) };
        // The errand dies with a container that ends with its job.
        killed.or_else(|error| if self.lives()? { Err(error) } else { Ok(()) })
    }

    /// Ranks that have outlived their launcher are known only from the folder, so the job is never known to be gone.
    fn kill_directly(&mut self) -> Result<bool> {
        let Some(root) = self.root().filter(|root| root.is_alive()) else { return Ok(false) };
        if self.job.container.is_some() {
            self.kill_below(&[self.launcher()])?;
        } else {
            Table::read().family(&[root]).iter().for_each(|process| drop(raw::send_signal(process.id, raw::SIGKILL)));
        }
        Ok(false)
    }

    fn clean_up(&mut self) -> Result<()> {
        Ok(())
    }

    fn host_pids(&mut self, processes: &[ProcessId]) -> Vec<Option<u32>> {
        self.on_host(processes)
    }

    fn host_path(&self, path: &Path) -> Option<PathBuf> {
        self.job.host_path(path)
    }

    fn container(&self) -> Option<String> {
        self.job.container.as_ref().map(|container| container.name.clone())
    }
}
