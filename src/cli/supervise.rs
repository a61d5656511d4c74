//! Becoming the supervisor: for `start --foreground`, and as the hidden command that other commands start.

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
use crate::error::Refusal;
use crate::runtime::Variables;
use crate::store::Store;
use crate::supervisor;
use crate::supervisor::Finish;

/// Commands hold the lock for an instant to test it.
const LOCK_IS_FREE_WITHIN: Duration = Duration::from_millis(500);

/// A supervisor passes these to the binary that replaces it, which may be newer: they never change.
#[derive(clap::Args)]
pub struct Args {
    runtime_dir: PathBuf,
    /// Take over from this process's earlier self, instead of waiting for a caller
    #[arg(long)]
    adopt: bool,
    #[arg(long)]
    foreground: bool,
}

pub fn run(args: &Args) -> Result<()> {
    let store = Store::new(args.runtime_dir.clone());
    let finish = supervise(&store, args.adopt.then_some(Command::Adopt), args.foreground)?;
    if args.foreground { conclude(&store, &finish) } else { Ok(()) }
}

/// Returns the reply if the request was turned down, and `None` once a run has been seen to its end.
pub fn in_foreground(store: &Store, command: Command) -> Result<Option<Reply>> {
    let finish = supervise(store, Some(command), true)?;
    match finish.reply {
        Some(Reply::Launched { .. } | Reply::Adopted) | None => conclude(store, &finish).map(|()| None),
        // Stopped while it was being launched.
        Some(Reply::NotLaunched { .. }) if outcome(&finish) == Some(Outcome::Stopped) => Ok(None),
        reply => Ok(reply),
    }
}

fn supervise(store: &Store, briefing: Option<Command>, foreground: bool) -> Result<Finish> {
    store.open_for_writing()?;
    let Some(lock) = store.lock_supervisor(LOCK_IS_FREE_WITHIN)? else {
        bail!(Refusal::WrongState("the run is already supervised; see `trainctl status`".to_owned()));
    };
    supervisor::supervise(store, lock, briefing.map(client::request), |variables| {
        let Err(error) = replace_me(store, foreground, variables);
        error
    })
}

fn outcome(finish: &Finish) -> Option<Outcome> {
    Some(finish.run.attempt.as_ref()?.result()?.outcome)
}

/// A stop is a success, unless it lost work that nobody asked to lose.
fn conclude(store: &Store, finish: &Finish) -> Result<()> {
    let Some(end) = finish.run.attempt.as_ref().and_then(|attempt| attempt.result()) else { return Ok(()) };
    match (end.outcome, &end.failure) {
        _ if finish.run.launch_cancelled || finish.run.pending_launch.is_some() => output::print("The run is stopped."),
        (Outcome::Failed, _) => {
            logs::show_last_lines(store);
            bail!(Refusal::RunFailed(format!("the run {end}")))
        }
        (_, Some(_)) => bail!("the run {end}"),
        (_, None) => output::print(format_args!("The run {end}")),
    }
}

/// Keeps the pid, and leaves the job alone. `variables` are stored nowhere, so they go along in the environment.
fn replace_me(store: &Store, foreground: bool, variables: &Variables) -> Result<Infallible> {
    let program = client::executable()?;
    let check = std::process::Command::new(&program).args(["supervise", "--help"]).stdin(Stdio::null()).output()?;
    ensure!(check.status.success(), "{} does not run", program.display());
    let words = [program.as_os_str().as_bytes(), b"supervise", store.runtime_dir().as_os_str().as_bytes(), b"--adopt"];
    let argv = words
        .into_iter()
        .chain(foreground.then_some(&b"--foreground"[..]))
        .map(CString::new)
        .collect::<Result<Vec<_>, _>>()?;
    let mut environment: BTreeMap<OsString, OsString> = std::env::vars_os().collect();
    environment.extend(variables.iter().map(|(name, value)| (name.into(), value.into())));
    let entry = |(name, value): (&OsString, &OsString)| CString::new([name.as_bytes(), value.as_bytes()].join(&b'='));
    let environment = environment.iter().map(entry).collect::<Result<Vec<_>, _>>()?;
    Ok(nix::unistd::execve(&argv[0], &argv, &environment)?)
}
