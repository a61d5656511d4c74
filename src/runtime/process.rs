//! Runs a job as plain processes on this machine.
//!
//! The shim is the supervisor's child, and keeps running if the supervisor dies. Every process of the job inherits a
//! variable with the attempt's id, by which the job is found even if the shim has been killed.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};

use super::interface::{Liveness, Runtime, launch_error};
use super::launch_spec::{LaunchSpec, PYTHON_PATH};
use super::one_shot::{OnHost, OneShot};
use super::placement::Placement;
use super::shim_control::{self, KillRequest};
use super::variables::{self, Variables};
use crate::config::Config;
use crate::domain::run::LaunchError;
use crate::shim::Access;
use crate::shim::protocol::{self, SignalRequest};
use crate::sys::procfs::{Process, ProcessId, ProcessTable};
use crate::sys::raw;
use crate::text;

/// The file in the node's folder that gets the shim's own error messages.
const SHIM_OUTPUT: &str = "shim.log";
/// How long leftover processes may take to die of SIGKILL.
const CLEAN_UP_TIMEOUT: Duration = Duration::from_secs(60);

/// The runtime for a job that runs outside any container or scheduler.
pub struct Processes {
    placement: Placement,
    kill_request: KillRequest,
}

/// Returns a shell command that is equivalent to the launch.
pub fn describe(config: &Config, argv: &[String], env: &Variables) -> String {
    let workdir = text::shell_word(&config.workdir.to_string_lossy());
    let variables = text::shell_line(&variables::to_entries(env));
    format!("cd {workdir} && env {variables} \\\n  {}", text::shell_line(argv))
}

impl Processes {
    pub fn new(placement: Placement) -> Self {
        Self { placement, kill_request: KillRequest::default() }
    }

    /// The processes that have the attempt's id in their environment, the `recorded` ones, and their descendants.
    fn find_processes(&self, recorded: Vec<ProcessId>) -> Vec<ProcessId> {
        let table = ProcessTable::read();
        let mut roots = table.with_variable(protocol::ATTEMPT_VARIABLE, &self.placement.attempt_id);
        roots.extend(recorded);
        let family = table.with_descendants(&roots).into_iter().map(|process| process.id);
        family.filter(|process| process.pid != std::process::id()).collect()
    }

    /// The attempt's processes, as far as they can be found without reading the node's folder.
    fn tagged_processes(&self) -> Vec<ProcessId> {
        self.find_processes(Vec::new())
    }

    /// Every process of the attempt, including those that the shim recorded and that have cleared their environment.
    fn all_processes(&self) -> Result<Vec<ProcessId>> {
        let folder = self.placement.folder();
        // Pids that were recorded before a reboot mean nothing now.
        let recorded = if folder.is_of_this_boot()? { folder.report()?.processes() } else { Vec::new() };
        Ok(self.find_processes(recorded))
    }

    /// Checks the shim's lock, and then looks for its process, since some file systems have no working locks.
    fn shim_is_running(&self) -> Result<bool> {
        Ok(self.placement.folder().shim_holds_its_lock()? || self.tagged_processes().iter().any(is_shim))
    }

    /// Starts the shim, and waits until it has claimed the node's folder.
    fn start(&self, launch: &LaunchSpec) -> Result<()> {
        let config = &self.placement.snapshot.config;
        let folder = self.placement.folder();
        let unwritable = || format!("cannot write to {}", folder.path().display());
        let launch = launch.with_loader(self.placement.loader().as_deref(), || std::env::var(PYTHON_PATH).ok());
        folder
            .prepare(&shim_control::spec(&self.placement.snapshot, launch.argv.clone()), Access::Owner)
            .with_context(unwritable)?;

        let mut command = Command::new(folder.file(protocol::PROGRAM));
        command.arg("run").arg(folder.path()).current_dir("/").stdin(Stdio::null()).stdout(Stdio::null());
        command.stderr(File::create(folder.file(SHIM_OUTPUT)).with_context(unwritable)?);
        command
            .envs(&launch.env)
            .envs(&launch.passed)
            .env(protocol::ATTEMPT_VARIABLE, &self.placement.attempt_id)
            .env("PWD", &config.workdir);
        let mut shim = shim_control::spawn(&mut command)?;

        while folder.is_claimed() != Ok(true) {
            if shim.try_wait()?.is_some() && !folder.is_claimed()? {
                let output = folder.read(SHIM_OUTPUT)?.unwrap_or_default();
                bail!("the shim ended before it started the job. {}", output.trim());
            }
            std::thread::sleep(Duration::from_millis(1));
        }
        // This only reaps the shim. The job's exit status is read from the shim's exit record.
        std::thread::spawn(move || shim.wait());
        Ok(())
    }

    fn read_liveness(&self) -> Result<Liveness> {
        let folder = self.placement.folder();
        if let Some(liveness) = shim_control::liveness_from_files(folder)? {
            return Ok(liveness);
        }
        let processes = self.all_processes()?;
        if processes.iter().any(is_shim) || folder.report()?.is_running_among(&processes) {
            return Ok(Liveness::Running);
        }
        // Read the files again, in case a shim has started or ended in the meantime.
        Ok(shim_control::liveness_from_files(folder)?.unwrap_or(Liveness::Absent))
    }
}

fn is_shim(process: &ProcessId) -> bool {
    Process::read(process.pid).is_some_and(|process| process.comm == protocol::PROGRAM)
}

/// Sends SIGKILL to each process, and returns whether there were any.
fn kill_all(processes: &[ProcessId]) -> bool {
    for process in processes {
        // It may have ended already.
        let _ = raw::send_signal(*process, raw::SIGKILL);
    }
    !processes.is_empty()
}

impl Runtime for Processes {
    fn launch(&mut self, launch: &LaunchSpec) -> Result<(), LaunchError> {
        self.start(launch).map_err(launch_error)
    }

    fn liveness(&mut self) -> Liveness {
        Liveness::from_result(self.read_liveness())
    }

    fn substitute_for_shim(&mut self) -> Result<()> {
        let folder = self.placement.folder();
        let shim_was_killed =
            shim_control::liveness_from_files(folder)?.is_none() && folder.is_claimed()? && !self.shim_is_running()?;
        if shim_was_killed {
            OnHost::new(folder).update_survey(folder, &self.all_processes()?)?;
        }
        Ok(())
    }

    fn signal(&mut self, request: &SignalRequest) -> Result<()> {
        let folder = self.placement.folder();
        if self.shim_is_running()? && folder.request_signal(request).is_ok() {
            return Ok(());
        }
        OnHost::new(folder).signal(folder, &folder.file(protocol::SIGNALLED).to_string_lossy(), request)
    }

    fn kill(&mut self) -> Result<()> {
        if self.shim_is_running()? && self.kill_request.leave_to_shim(self.placement.folder()) {
            return Ok(());
        }
        kill_all(&self.all_processes()?);
        Ok(())
    }

    /// The shim is spared, so that it can write the exit record once the folder is available again.
    fn kill_directly(&mut self) -> Result<bool> {
        let mut processes = self.tagged_processes();
        processes.retain(|process| !is_shim(process));
        Ok(!kill_all(&processes))
    }

    fn variables(&mut self) -> Variables {
        let oldest = self.tagged_processes().into_iter().min_by_key(|process| (process.start, process.pid));
        match oldest.and_then(|process| Process::read(process.pid)) {
            Some(process) => variables::from_entries(&process.environment()),
            None => Variables::new(),
        }
    }

    fn clean_up(&mut self) -> Result<()> {
        let deadline = Instant::now() + CLEAN_UP_TIMEOUT;
        while kill_all(&self.all_processes()?) {
            if Instant::now() > deadline {
                let pids: Vec<String> = self.all_processes()?.iter().map(|process| process.pid.to_string()).collect();
                bail!(
                    "processes {} of the job are still running after SIGKILL; look for a hung mount or GPU in `dmesg`",
                    pids.join(", ")
                );
            }
            std::thread::sleep(Duration::from_millis(5));
        }
        Ok(())
    }

    fn host_pids(&mut self, processes: &[ProcessId]) -> Vec<Option<u32>> {
        processes.iter().map(|process| Some(process.pid)).collect()
    }

    fn host_path(&self, path: &Path) -> Option<PathBuf> {
        Some(self.placement.snapshot.config.workdir.join(path))
    }

    fn container(&self) -> Option<String> {
        None
    }
}
