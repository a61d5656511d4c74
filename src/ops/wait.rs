//! Waits for a run to end.

use std::time::{Duration, Instant};

use anyhow::Result;

use super::project::Project;
use super::{Frontend, config_file};
use crate::control::{RunView, background};
use crate::domain::run::Phase;
use crate::store::{HookFiles, Snapshot, Store};

const POLL_INTERVAL: Duration = Duration::from_millis(100);
/// Without a supervisor, each poll also checks the newest checkpoint, so it costs more.
const UNSUPERVISED_POLL_INTERVAL: Duration = Duration::from_secs(1);

const RUNNER_START_TIMEOUT: Duration = Duration::from_secs(30);

/// Returns the run's state once it is neither active nor being prepared and its hooks are done, or once `timeout` has
/// passed.
pub fn wait(project: &mut Project, timeout: Option<Duration>, frontend: &dyn Frontend) -> Result<RunView> {
    let (store, mut view) = project.current_run(frontend)?;
    let began = Instant::now();
    // A queued run has no process between a reboot and the next start of the run that it waits for.
    while (view.phase().is_active() || view.phase() == Phase::Preparing || view.is_queued())
        && timeout.is_none_or(|timeout| began.elapsed() < timeout)
    {
        std::thread::sleep(if view.supervised { POLL_INTERVAL } else { UNSUPERVISED_POLL_INTERVAL });
        if let Some(current) = RunView::read_if_available(&store)? {
            view = current;
        }
    }
    // Once the run has ended, a hook that has been added to the file counts too.
    let has_hooks = |launched: &Snapshot| {
        !launched.config.hooks().is_empty()
            || config_file::load(&launched.source, &launched.overrides).is_ok_and(|file| !file.hooks().is_empty())
    };
    if !view.phase().is_active() && view.snapshot.as_ref().is_some_and(|run| run.protected.is_none() && has_hooks(run))
    {
        view = wait_for_hooks(&store, view, || timeout.is_some_and(|timeout| began.elapsed() >= timeout), frontend)?;
    }
    Ok(view)
}

/// Waits until the hooks have finished with every checkpoint. It starts their runner, which a reboot may have ended.
pub(super) fn wait_for_hooks(
    store: &Store,
    mut view: RunView,
    is_late: impl Fn() -> bool,
    frontend: &dyn Frontend,
) -> Result<RunView> {
    store.open_for_writing()?;
    let files = HookFiles::of(store);
    let before = files.progress();
    background::wake_hooks(store)?;
    let mut progress = frontend.progress_line();
    let woken_at = Instant::now();
    // A runner that has only just been started has not taken its lock yet.
    let mut has_begun = false;
    while !is_late() {
        let is_running = files.is_locked()?;
        has_begun |= is_running || files.progress() != before || woken_at.elapsed() > RUNNER_START_TIMEOUT;
        view.hooks = files.progress();
        if has_begun && !is_running {
            break;
        }
        if let Some(hook) = view.hooks.iter().flat_map(|all| &all.hooks).find(|hook| hook.running.is_some()) {
            progress.show(&format!("waiting for {}", hook.name));
        }
        std::thread::sleep(POLL_INTERVAL);
    }
    view.hooks = files.progress();
    Ok(view)
}
