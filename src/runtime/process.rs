//! Plain processes below a shim that is the supervisor's child, until the supervisor dies.

use std::collections::BTreeMap;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};

use super::one_shot::{self, OneShot};
use super::{LaunchSpec, Liveness, Placement, Runtime, ShimsTurn, Variables};
use crate::config::Config;
use crate::domain::run::LaunchError;
use crate::shim::Access;
use crate::shim::protocol::{self, SignalRequest};
use crate::sys::procfs::{Process, ProcessId, Table};
use crate::sys::raw;
use crate::text;

/// What the shim itself prints.
const SHIM_OUTPUT: &str = "shim.log";

pub struct Processes {
    placement: Placement,
    shims_turn: ShimsTurn,
}

pub fn describe(config: &Config, argv: &[String], env: &BTreeMap<String, String>) -> String {
    let variables: Vec<String> = env.iter().map(|(name, value)| format!("{name}={value}")).collect();
    let workdir = text::shell_word(&config.workdir.to_string_lossy());
    format!("cd {workdir} && env {} \\\n  {}", text::shell_line(&variables), text::shell_line(argv))
}

impl Processes {
    pub fn new(placement: Placement) -> Self {
        Self { placement, shims_turn: ShimsTurn::default() }
    }

    fn one_shot(&self) -> OneShot {
        OneShot::OnHost(self.placement.folder().file(protocol::PROGRAM))
    }

    /// The processes that carry the attempt's mark, the `recorded` ones, and all below them.
    fn family(&self, recorded: Vec<ProcessId>) -> Vec<ProcessId> {
        let table = Table::read();
        let roots = [table.with_variable(protocol::ATTEMPT_VARIABLE, &self.placement.attempt_id), recorded].concat();
        let family = table.family(&roots).into_iter().map(|process| process.id);
        family.filter(|process| process.pid != std::process::id()).collect()
    }

    /// Every process of the attempt, found without the shim's help.
    fn members(&self) -> Result<Vec<ProcessId>> {
        let folder = self.placement.folder();
        Ok(self.family(if folder.is_of_this_boot()? { folder.report()?.processes() } else { Vec::new() }))
    }

    /// By its lock, or by its process where the lock does not show.
    fn shim_lives(&self) -> Result<bool> {
        Ok(self.placement.folder().shim_holds_its_lock()? || self.family(Vec::new()).iter().any(is_a_shim))
    }

    fn start(&self, launch: &LaunchSpec) -> Result<()> {
        let (Placement { snapshot, attempt_id, .. }, folder) = (&self.placement, self.placement.folder());
        let config = &snapshot.config;
        let unwritable = || format!("cannot write to {}", folder.path().display());
        folder.prepare(&super::shim_spec(config, launch.argv.clone()), Access::Owner).with_context(unwritable)?;

        let mut command = Command::new(folder.file(protocol::PROGRAM));
        command.arg("run").arg(folder.path()).current_dir("/").stdin(Stdio::null()).stdout(Stdio::null());
        command.stderr(File::create(folder.file(SHIM_OUTPUT)).with_context(unwritable)?);
        command
            .envs(&launch.env)
            .envs(&launch.passed)
            .env(protocol::ATTEMPT_VARIABLE, attempt_id)
            .env("PWD", &config.workdir);
        let mut shim = one_shot::spawn_shim(&mut command)?;

        while folder.is_claimed() != Ok(true) {
            if shim.try_wait()?.is_some() && !folder.is_claimed()? {
                let output = folder.read(SHIM_OUTPUT)?.unwrap_or_default();
                bail!("the shim ended before it started the job. {}", output.trim());
            }
            std::thread::sleep(Duration::from_millis(1));
        }
        // Only to reap it. Its exit record is what counts.
        std::thread::spawn(move || shim.wait());
        Ok(())
    }

    fn look(&self) -> Result<Liveness> {
        let folder = self.placement.folder();
        if let Some(liveness) = super::by_shim(folder)? {
            return Ok(liveness);
        }
        let members = self.members()?;
        if members.iter().any(is_a_shim) || folder.report()?.lives_among(&members) {
            return Ok(Liveness::Running);
        }
        // Another look, in case a shim has started or ended meanwhile.
        Ok(super::by_shim(folder)?.unwrap_or(Liveness::Absent))
    }
}

fn is_a_shim(process: &ProcessId) -> bool {
    Process::read(process.pid).is_some_and(|process| process.comm == protocol::PROGRAM)
}

/// Returns whether there were any.
fn kill_all(processes: &[ProcessId]) -> bool {
    processes.iter().for_each(|process| drop(raw::send_signal(*process, raw::SIGKILL)));
    !processes.is_empty()
}

impl Runtime for Processes {
    fn launch(&mut self, launch: &LaunchSpec) -> Result<(), LaunchError> {
        self.start(launch).map_err(super::launch_error)
    }

    fn liveness(&mut self) -> Liveness {
        Liveness::from_result(self.look())
    }

    fn stand_in(&mut self) -> Result<()> {
        let folder = self.placement.folder();
        if super::by_shim(folder)?.is_none() && folder.is_claimed()? && !self.shim_lives()? {
            self.one_shot().keep_survey(folder, &self.members()?)?;
        }
        Ok(())
    }

    fn signal(&mut self, request: &SignalRequest) -> Result<()> {
        let folder = self.placement.folder();
        if self.shim_lives()? && folder.request_signal(request).is_ok() {
            return Ok(());
        }
        self.one_shot().signal(folder, &folder.file(protocol::SIGNALLED).to_string_lossy(), request)
    }

    fn kill(&mut self) -> Result<()> {
        if !(self.shim_lives()? && self.shims_turn.takes_afar(self.placement.folder())) {
            kill_all(&self.members()?);
        }
        Ok(())
    }

    /// The shim is spared, so that it writes the exit record when it can.
    fn kill_directly(&mut self) -> Result<bool> {
        let mut members = self.family(Vec::new());
        members.retain(|process| !is_a_shim(process));
        Ok(!kill_all(&members))
    }

    fn variables(&mut self) -> Variables {
        let first = self.family(Vec::new()).into_iter().min_by_key(|process| (process.start, process.pid));
        super::parse_variables(
            first.and_then(|it| Process::read(it.pid)).map(|it| it.environment()).unwrap_or_default(),
        )
    }

    fn clean_up(&mut self) -> Result<()> {
        let deadline = Instant::now() + Duration::from_secs(60);
        while kill_all(&self.members()?) {
            if Instant::now() > deadline {
                let pids: Vec<String> = self.members()?.iter().map(|process| process.pid.to_string()).collect();
                bail!(
                    "processes {} of the job outlive SIGKILL; look for a hung mount or GPU in `dmesg`",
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
