//! The runtime for an attached job. It watches, signals and kills the job, but never removes the job's container.

use std::fs::OpenOptions;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use anyhow::Result;

use crate::domain::run::LaunchError;
use crate::runtime::docker::Engine;
use crate::runtime::host_pids;
use crate::runtime::interface::{Liveness, Runtime};
use crate::runtime::launch_spec::LaunchSpec;
use crate::runtime::one_shot::OneShot;
use crate::runtime::placement::Placement;
use crate::shim::Access;
use crate::shim::protocol::{self, ShimSpec, SignalRequest};
use crate::store::AttachedJob;
use crate::sys::procfs::{self, Process, ProcessId, ProcessTable};
use crate::sys::raw;

/// How long to wait for Docker, which learns of an exit a moment after the process is gone.
const DOCKER_LAG: Duration = Duration::from_secs(1);
/// How often the job's processes are listed until its ranks have been found, and after that.
const SCAN_INTERVAL_WITHOUT_RANKS: Duration = Duration::from_secs(1);
const SCAN_INTERVAL: Duration = Duration::from_secs(10);

/// A job on this machine that trainctl did not launch.
pub struct Attached {
    placement: Placement,
    job: AttachedJob,
    /// What [`Self::top_processes`] returned at the last scan.
    scanned: Vec<ProcessId>,
    next_scan: Instant,
    /// The thread that copies the container's log to the node's folder.
    log_follower: Option<JoinHandle<()>>,
}

impl Attached {
    pub fn new(placement: Placement, job: AttachedJob) -> Self {
        Self { placement, job, scanned: Vec::new(), next_scan: Instant::now(), log_follower: None }
    }

    /// The launcher (usually torchrun) as the host sees it. `None` after a reboot.
    fn launcher_on_host(&self) -> Option<ProcessId> {
        (self.job.boot_id == procfs::boot_id()).then_some(ProcessId { pid: self.job.pid, start: self.job.start })
    }

    fn running_launcher_on_host(&self) -> Option<ProcessId> {
        self.launcher_on_host().filter(|launcher| launcher.is_alive())
    }

    /// The launcher as the job sees it, which differs inside a container.
    fn launcher_in_job(&self) -> ProcessId {
        ProcessId { pid: self.job.inner_pid, start: self.job.start }
    }

    /// The launcher and the recorded ranks, as the job sees them. Ranks outlive a launcher that is killed.
    fn launcher_and_ranks(&self) -> Result<Vec<ProcessId>> {
        let ranks = self.placement.folder().report()?.survey.ranks.into_iter().map(|(_, rank)| rank);
        Ok(std::iter::once(self.launcher_in_job()).chain(ranks).collect())
    }

    /// The launcher, its children and its grandchildren, as the host sees them, in the order of their pids.
    fn top_processes(&self) -> Vec<ProcessId> {
        let table = ProcessTable::read();
        let Some(launcher) = self.running_launcher_on_host() else { return Vec::new() };
        let is_near_top = |process: &&Process| {
            process.id == launcher || table.ancestors(process).take(2).any(|ancestor| ancestor.id == launcher)
        };
        let mut top: Vec<ProcessId> =
            table.with_descendants(&[launcher]).into_iter().filter(is_near_top).map(|process| process.id).collect();
        top.sort_by_key(|process| process.pid);
        top
    }

    fn is_running(&self) -> Result<bool> {
        let Some(launcher) = self.launcher_on_host() else { return Ok(false) };
        Ok(launcher.is_alive() || self.find_on_host(&self.launcher_and_ranks()?).iter().any(Option::is_some))
    }

    /// Kills `roots`, which are ids as the job sees them, and their descendants.
    fn kill_trees(&self, roots: &[ProcessId]) -> Result<()> {
        match &self.job.container {
            // A container's PID 1 cannot be killed from inside.
            Some(container) if self.job.inner_pid == 1 => Engine::connect(self.docker_host())?.kill(&container.id),
            _ => self.one_shot()?.kill(roots),
        }
    }

    fn find_on_host(&self, processes: &[ProcessId]) -> Vec<Option<u32>> {
        match &self.job.container {
            Some(container) => {
                host_pids::find(processes, |process| process.container_id().as_ref() == Some(&container.id))
            }
            None => processes.iter().map(|process| process.is_alive().then_some(process.pid)).collect(),
        }
    }

    fn docker_host(&self) -> &str {
        self.placement.snapshot.docker_host.as_deref().unwrap_or_default()
    }

    fn one_shot(&self) -> Result<Box<dyn OneShot>> {
        super::one_shot_for(&self.job, self.docker_host(), self.placement.folder())
    }

    fn is_following_log(&self) -> bool {
        self.log_follower.as_ref().is_some_and(|follower| !follower.is_finished())
    }

    /// If the job's output goes only to Docker, makes sure that a thread is copying it to the node's folder.
    fn follow_container_log(&mut self) -> Result<()> {
        let Some(container) = &self.job.container else { return Ok(()) };
        if self.job.log.is_some() || self.is_following_log() {
            return Ok(());
        }
        let mut log = OpenOptions::new().append(true).open(self.placement.folder().file(protocol::LOG))?;
        // Resume from the time of the last write. Docker takes whole seconds, so a few lines may come twice.
        let copied = log.metadata()?;
        let since = if copied.len() == 0 { 0 } else { copied.mtime().try_into().unwrap_or(0) };
        let host = self.docker_host().to_owned();
        let id = container.id.clone();
        self.log_follower = Some(std::thread::spawn(move || {
            if Engine::connect(&host).and_then(|engine| engine.follow_log(&id, since, &mut log)).is_err() {
                // This delays the next try.
                std::thread::sleep(DOCKER_LAG);
            }
        }));
        Ok(())
    }

    /// Records the job's ranks in the node's folder.
    ///
    /// Running a command in a container is costly. So once the ranks are known, that is done only if the job's
    /// processes have changed.
    fn update_ranks(&mut self) -> Result<()> {
        if Instant::now() < self.next_scan && self.scanned.iter().all(|process| process.is_alive()) {
            return Ok(());
        }
        let top = self.top_processes();
        let folder = self.placement.folder();
        let has_ranks = !folder.report()?.survey.ranks.is_empty();
        self.next_scan = Instant::now() + if has_ranks { SCAN_INTERVAL } else { SCAN_INTERVAL_WITHOUT_RANKS };
        if !top.is_empty() && (top != self.scanned || !has_ranks) {
            let result = self.one_shot()?.update_survey(folder, &self.launcher_and_ranks()?);
            // A container that is exiting runs no command, so a failure counts only while no ranks are known.
            if !has_ranks {
                result?;
            }
        }
        self.scanned = top;
        Ok(())
    }

    /// How a job that is no longer running has ended. That is known only if its container has ended with it.
    fn final_state(&self) -> Liveness {
        let Some(container) = &self.job.container else { return Liveness::Absent };
        let state = Engine::connect(self.docker_host()).and_then(|engine| {
            engine.wait_for_exit(&container.id, DOCKER_LAG);
            engine.state(&container.id)
        });
        // Classifying the exit needs the end of the log. The wait has a limit, since the container may keep running.
        let deadline = Instant::now() + DOCKER_LAG;
        while self.is_following_log() && Instant::now() < deadline {
            std::thread::sleep(Duration::from_millis(5));
        }
        match state {
            Ok(Some(state)) if !state.is_running => Liveness::Exited(state.exit()),
            _ => Liveness::Absent,
        }
    }
}

impl Runtime for Attached {
    fn launch(&mut self, _: &LaunchSpec) -> Result<(), LaunchError> {
        Err(LaunchError::refused("an attached job cannot be launched again; use `trainctl start`"))
    }

    fn liveness(&mut self) -> Liveness {
        match self.is_running() {
            Ok(true) => Liveness::Running,
            Ok(false) => self.final_state(),
            Err(error) => Liveness::from_result(Err(error)),
        }
    }

    fn substitute_for_shim(&mut self) -> Result<()> {
        let folder = self.placement.folder();
        if !folder.has(protocol::PROGRAM)? {
            folder.prepare(&ShimSpec::default(), Access::Owner)?;
        }
        self.follow_container_log()?;
        self.update_ranks()
    }

    fn signal(&mut self, request: &SignalRequest) -> Result<()> {
        let marker = match self.job.container {
            // The container may not have the node's folder mounted.
            Some(_) => format!("/tmp/.trainctl-signalled-{}", self.placement.attempt_id),
            None => self.placement.folder().file(protocol::SIGNALLED).to_string_lossy().into_owned(),
        };
        self.one_shot()?.signal(self.placement.folder(), &marker, request)
    }

    fn kill(&mut self) -> Result<()> {
        if !self.is_running()? {
            return Ok(());
        }
        match self.kill_trees(&self.launcher_and_ranks()?) {
            // If the container ends with its job, the command that killed the job dies too, and so seems to fail.
            Err(_) if !self.is_running()? => Ok(()),
            result => result,
        }
    }

    /// This always returns `false`. Ranks that have outlived their launcher are known only from the node's folder, so
    /// the job cannot be known to be gone.
    fn kill_directly(&mut self) -> Result<bool> {
        let Some(launcher) = self.running_launcher_on_host() else { return Ok(false) };
        if self.job.container.is_some() {
            self.kill_trees(&[self.launcher_in_job()])?;
        } else {
            for process in ProcessTable::read().with_descendants(&[launcher]) {
                let _ = raw::send_signal(process.id, raw::SIGKILL);
            }
        }
        Ok(false)
    }

    fn clean_up(&mut self) -> Result<()> {
        Ok(())
    }

    fn host_pids(&mut self, processes: &[ProcessId]) -> Vec<Option<u32>> {
        self.find_on_host(processes)
    }

    fn host_path(&self, path: &Path) -> Option<PathBuf> {
        self.job.host_path(path)
    }

    fn container(&self) -> Option<String> {
        self.job.container.as_ref().map(|container| container.name.clone())
    }
}
