//! Starts the processes that work for a run beside its supervisor: the runner of its hooks, the process that waits to
//! launch a queued run, and the one that answers its readers and operators.
//!
//! Each exits when it has nothing to do, or when another is already doing it. So anything may start them at any time.

use std::process::{Command, Stdio};

use anyhow::{Context, Result};

use super::client;
use crate::config::Config;
use crate::shim::protocol::ATTEMPT_VARIABLE;
use crate::store::{HookFiles, QueuedStart, Store};

/// Has the run's hooks run on any checkpoints that are waiting for them.
pub fn wake_hooks(store: &Store) -> Result<()> {
    let files = HookFiles::of(store);
    let asked = files.ask_to_look();
    if !files.is_locked()? {
        spawn(command(store, "run-hooks")?)?;
    }
    Ok(asked?)
}

/// Starts the process that waits to launch the queued run in `store`, with the variables that it was queued with.
pub fn start_waiting(store: &Store) -> Result<()> {
    let Some(queued) = QueuedStart::waiting_in(store)? else { return Ok(()) };
    let mut command = command(store, "start-after")?;
    for name in QueuedStart::storable_env(&queued.pass_env).keys() {
        command.env_remove(name);
    }
    command.envs(queued.env).env_remove(ATTEMPT_VARIABLE);
    spawn(command)
}

/// Starts those processes again for the runs that are queued after this one, since a reboot ends them.
pub fn revive_followers(store: &Store) -> Result<()> {
    // One follower's failure must not keep the others from being tried.
    let results: Vec<_> =
        QueuedStart::followers_of(store)?.into_iter().map(|follower| start_waiting(&follower?)).collect();
    results.into_iter().collect()
}

/// Starts whatever works for a run that has ended, since a reboot may have interrupted it.
pub fn revive_all(store: &Store, config: Option<&Config>, warn: impl Fn(&str)) -> Result<()> {
    if config.is_some_and(|config| !config.hooks().is_empty()) {
        wake_hooks(store)?;
    }
    if config.is_some_and(Config::is_shared) {
        share(store)?;
    }
    if let Err(error) = revive_followers(store) {
        warn(&format!("a run that is queued after this one may not start: {error:#}"));
    }
    Ok(())
}

/// Starts the process that answers the run's `readers` and `operators`.
pub fn share(store: &Store) -> Result<()> {
    spawn(command(store, "share")?)
}

fn command(store: &Store, name: &str) -> Result<Command> {
    client::hidden_command(store, name, &store.private_dir())
}

fn spawn(mut command: Command) -> Result<()> {
    let spawned = command.stdin(Stdio::null()).spawn();
    let mut child = spawned.with_context(|| format!("cannot run {}", command.get_program().display()))?;
    // This only reaps the child.
    std::thread::spawn(move || child.wait());
    Ok(())
}
