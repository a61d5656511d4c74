//! Makes this process the run's supervisor.
//!
//! That happens in `start --foreground`, in the systemd service, and in the hidden `supervise` command, which other
//! commands start in the background when they find no supervisor.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::ffi::{CString, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Result, bail, ensure};

use super::{logs, output};
use crate::control::client;
use crate::domain::run::{Command, Outcome, Reply};
use crate::error::ExitError;
use crate::ops::ForegroundSupervisor;
use crate::runtime::Variables;
use crate::store::Store;
use crate::supervisor::{self, SupervisorExit};

/// How long to wait for the supervisor's lock. Other commands take it for an instant to see whether it is held.
const LOCK_TIMEOUT: Duration = Duration::from_millis(500);

// A supervisor passes these arguments to the binary that replaces it, which may be newer, so they must never change.
#[derive(clap::Args)]
pub struct Args {
    /// The run's state folder
    runtime_dir: PathBuf,
    /// Adopt the job at once, instead of waiting for a request. A supervisor passes this when it replaces itself
    #[arg(long)]
    adopt: bool,
    /// Print how the run ended, and exit with the matching status
    #[arg(long)]
    foreground: bool,
}

/// Whether somebody is waiting for this process to report how the run ended.
#[derive(Clone, Copy, PartialEq)]
enum Mode {
    Foreground,
    Background,
}

pub fn run(args: &Args) -> Result<()> {
    let store = Store::new(args.runtime_dir.clone());
    let mode = if args.foreground { Mode::Foreground } else { Mode::Background };
    let finish = supervise(&store, args.adopt.then_some(Command::Adopt), mode)?;
    if mode == Mode::Foreground {
        report_end(&store, &finish)?;
    }
    Ok(())
}

/// Lets an operation supervise the run in this process. It prints how the run ended.
pub struct ThisProcess;

impl ForegroundSupervisor for ThisProcess {
    fn reserve_signals(&self) -> Result<()> {
        supervisor::capture_early_signals()
    }

    fn supervise(&self, store: &Store, command: Command) -> Result<Option<Reply>> {
        let finish = supervise(store, Some(command), Mode::Foreground)?;
        match finish.reply {
            Some(Reply::Launched { .. } | Reply::Adopted) | None => report_end(store, &finish).map(|()| None),
            // The run was stopped while it was being launched, which is not an error.
            Some(Reply::NotLaunched { .. }) if last_outcome(&finish) == Some(Outcome::Stopped) => Ok(None),
            reply => Ok(reply),
        }
    }
}

/// Takes the supervisor's lock, and runs the supervisor until it has nothing more to do.
fn supervise(store: &Store, first_command: Option<Command>, mode: Mode) -> Result<SupervisorExit> {
    store.open_for_writing()?;
    let Some(lock) = store.lock_supervisor(LOCK_TIMEOUT)? else {
        bail!(ExitError::WrongState("the run is already supervised; see `trainctl status`".to_owned()));
    };
    supervisor::supervise(store, lock, first_command.map(client::request), |variables| {
        let Err(error) = exec_installed_binary(store, mode, variables);
        error
    })
}

fn last_outcome(finish: &SupervisorExit) -> Option<Outcome> {
    Some(finish.run.attempt.as_ref()?.result()?.outcome)
}

/// Prints how the run ended, or returns that as an error. A stop is a success unless it lost work unintentionally.
fn report_end(store: &Store, finish: &SupervisorExit) -> Result<()> {
    let Some(end) = finish.run.attempt.as_ref().and_then(|attempt| attempt.result()) else { return Ok(()) };
    if finish.run.launch_cancelled || finish.run.pending_launch.is_some() {
        return output::print("The run is stopped.");
    }
    if end.outcome == Outcome::Failed {
        logs::show_last_lines(store);
        bail!(ExitError::RunFailed(format!("the run {end}")));
    }
    if end.failure.is_some() {
        bail!("the run {end}");
    }
    output::print(format_args!("The run {end}"))
}

/// Replaces this process with the installed binary, which keeps the pid and adopts the job. It returns only on failure.
///
/// `variables` are the values of `job.pass_env`. They are stored nowhere, so they are passed on in the environment.
fn exec_installed_binary(store: &Store, mode: Mode, variables: &Variables) -> Result<Infallible> {
    let program = client::executable()?;
    let trial = std::process::Command::new(&program).args(["supervise", "--help"]).stdin(Stdio::null()).output()?;
    ensure!(trial.status.success(), "{} does not run", program.display());

    let mut argv = vec![
        CString::new(program.as_os_str().as_bytes())?,
        c"supervise".to_owned(),
        CString::new(store.runtime_dir().as_os_str().as_bytes())?,
        c"--adopt".to_owned(),
    ];
    if mode == Mode::Foreground {
        argv.push(c"--foreground".to_owned());
    }

    let mut values: BTreeMap<OsString, OsString> = std::env::vars_os().collect();
    values.extend(variables.iter().map(|(name, value)| (name.into(), value.into())));
    let mut environment = Vec::new();
    for (name, value) in &values {
        environment.push(CString::new([name.as_bytes(), value.as_bytes()].join(&b'='))?);
    }
    Ok(nix::unistd::execve(&argv[0], &argv, &environment)?)
}
