//! Queues a run to be launched when another has finished, and does the waiting.
//!
//! The process that waits holds the run's `Preparing` marker. So `status`, `wait` and a stop treat the wait like any
//! other preparation.

use std::time::{Duration, Instant};

use anyhow::{Result, bail};

use super::project::{Project, Selection};
use super::start::{self, Outcome};
use super::{ForegroundSupervisor, Frontend, LaterSignals, alerts, config_file, runs, wait};
use crate::config::{Gpus, Signal};
use crate::control::{RunView, background};
use crate::domain::run::{Phase, Reply};
use crate::error::ExitError;
use crate::prelaunch::checks;
use crate::store::preparing::Preparing;
use crate::store::{HookFiles, HookProgress, QueuedStart, Store};
use crate::sys::{raw, reading};

const POLL_INTERVAL: Duration = Duration::from_millis(500);
/// How long a process that waits may take to begin, or to exit once it is asked to.
const HANDOVER_TIMEOUT: Duration = Duration::from_secs(60);
/// The longest chain of queued runs that is searched for a circle.
const MAX_CHAIN: usize = 100;

/// A run that has been queued.
pub struct Queued {
    pub name: String,
    pub after: String,
    pub store: Store,
}

/// Queues the selected run after the run `other`. Returns `None`, and does nothing, if that has finished already.
///
/// Unless `options` are for the foreground, a process in the background does the waiting.
pub fn queue(
    selection: &Selection,
    other: &str,
    options: &start::Options<'_>,
    frontend: &dyn Frontend,
) -> Result<Option<Queued>> {
    let mut project = Project::find(selection)?;
    let view = RunView::of(&project.store())?;
    if project.scratch || view.phase().is_active() || (view.preparing.is_some() && !view.is_queued()) {
        bail!(ExitError::WrongState(
            "only a real run that is not active can be queued; see `trainctl status`".to_owned()
        ));
    }
    let source = project.source(&view);
    let snapshot = project.snapshot(&source, selection.overrides.clone(), options.extra_args.clone())?;
    let name = snapshot.config.name.clone();
    // What is wrong now would otherwise come to light only when nobody is watching.
    let findings = checks::check_files(&snapshot, None);
    findings.warnings.iter().for_each(|warning| frontend.warn(warning));
    findings.into_result()?;

    project.create_state(&name)?;
    let (after, before) = runs::find(other, &project)?;
    refuse_a_circle(&project.real, &before, &after)?;
    end_other_waiter(&project.real)?;
    let before_view = RunView::of(&before)?;
    let has_finished = before_view.phase() == Phase::Finished;
    if has_finished && hooks_with_gpus(&before_view).is_empty() {
        QueuedStart::remove(&project.real)?;
        return Ok(None);
    }
    if !has_finished && !before_view.phase().is_active() && before_view.preparing.is_none() {
        frontend.warn(&format!("{after} is not running, so this run waits until you start it and it finishes"));
    }
    before.open_for_writing()?;
    let request = QueuedStart {
        after: after.clone(),
        after_runtime_dir: before.runtime_dir().to_owned(),
        config: source,
        overrides: selection.overrides.clone(),
        extra_args: options.extra_args.clone(),
        fresh: options.fresh,
        ignore_other_jobs: options.ignore_other_jobs,
        env: QueuedStart::storable_env(&snapshot.config.job.pass_env),
        pass_env: snapshot.config.job.pass_env.clone(),
        error: None,
    };
    request.save(&project.real)?;
    if options.foreground.is_none() {
        background::start_waiting(&project.real)?;
        wait_until("the process that is to wait did not start; see supervisor.log", || {
            Ok(RunView::of(&project.real)?.preparing.is_some() || QueuedStart::waiting_in(&project.real)?.is_none())
        })?;
    }
    Ok(Some(Queued { name, after, store: project.real }))
}

fn refuse_a_circle(own: &Store, before: &Store, name: &str) -> Result<()> {
    let mut next = before.clone();
    for _ in 0..MAX_CHAIN {
        if next.runtime_dir() == own.runtime_dir() {
            bail!(ExitError::Usage(format!("{name} is this run or waits for it, so neither would ever start")));
        }
        let Some(queued) = QueuedStart::waiting_in(&next)? else { break };
        next = Store::new(queued.after_runtime_dir);
    }
    Ok(())
}

/// Ends the process that is waiting to launch the run, and leaves the request in place.
pub fn end_other_waiter(store: &Store) -> Result<()> {
    wait_until("the process that waits for the other run does not exit; check the mounts", || {
        let view = RunView::of(store)?;
        let (true, Some(other)) = (view.is_queued(), view.preparing) else { return Ok(true) };
        let _ = raw::send_signal(other.process(), Signal::TERM.number());
        Ok(false)
    })
}

fn wait_until(failure: &'static str, is_done: impl Fn() -> Result<bool>) -> Result<()> {
    let began = Instant::now();
    while !is_done()? {
        if began.elapsed() > HANDOVER_TIMEOUT {
            bail!(failure);
        }
        std::thread::sleep(Duration::from_millis(20));
    }
    Ok(())
}

fn hooks_with_gpus(view: &RunView) -> Vec<&str> {
    let hooks = view.snapshot.iter().flat_map(|snapshot| &snapshot.config.on_checkpoint);
    hooks.filter(|hook| hook.gpus != Gpus::None).map(|hook| hook.name.as_str()).collect()
}

/// Whether a run has trained to its end. If it has, this first waits until none of its hooks needs a GPU any more.
fn has_freed_its_gpus(store: &Store, is_cancelled: &dyn Fn() -> bool, frontend: &dyn Frontend) -> Result<bool> {
    let view = RunView::of(store)?;
    let with_gpus = hooks_with_gpus(&view);
    if view.phase() != Phase::Finished || with_gpus.is_empty() {
        return Ok(view.phase() == Phase::Finished);
    }
    // The hooks may not have seen the last checkpoint yet, so only a later report of theirs counts.
    let files = HookFiles::of(store);
    let outdated = files.progress();
    let has_work = |hook: &HookProgress| hook.running.is_some() || !hook.waiting.is_empty();
    let are_done = || {
        let progress = files.progress().filter(|progress| Some(progress) != outdated.as_ref());
        progress.is_some_and(|all| !all.hooks.iter().any(|hook| with_gpus.contains(&&*hook.name) && has_work(hook)))
    };
    wait::wait_for_hooks(store, RunView::of(store)?, || is_cancelled() || are_done(), frontend)?;
    Ok(!is_cancelled() && RunView::of(store)?.phase() == Phase::Finished)
}

/// Waits for the other run, and then starts the queued run in `store`. It returns at once if nothing is queued, or if
/// another process is doing the waiting.
pub fn wait_and_start(
    store: &Store,
    foreground: Option<&dyn ForegroundSupervisor>,
    frontend: &dyn Frontend,
) -> Result<Outcome> {
    store.open_for_writing()?;
    let view = RunView::of(store)?;
    let Some(queued) = QueuedStart::waiting_in(store)? else { return Ok(Outcome::StoppedBeforeLaunch) };
    if view.phase().is_active() || view.preparing.is_some() {
        return Ok(Outcome::StoppedBeforeLaunch);
    }
    let name = config_file::state_keys(&queued.config, &queued.overrides)?.name.unwrap_or_default();
    let mut sink = frontend.begin_preparation()?;
    let claim = Preparing::claim(store, &view.run, &name)?;
    claim.set_activity(&format!("waiting for {} to finish", queued.after));
    let before = Store::new(queued.after_runtime_dir.clone());
    // A run that cannot be read has not been seen to finish.
    let is_cancelled = || sink.is_cancelled() || matches!(QueuedStart::waiting_in(store), Ok(None));
    while !has_freed_its_gpus(&before, &is_cancelled, frontend).unwrap_or(false) {
        if is_cancelled() {
            return Ok(Outcome::StoppedBeforeLaunch);
        }
        std::thread::sleep(POLL_INTERVAL);
    }

    let selection = Selection {
        overrides: queued.overrides.clone(),
        store: Some(store.clone()),
        ..Selection::of_file(&queued.config)
    };
    let options = start::Options {
        foreground,
        fresh: queued.fresh,
        ignore_other_jobs: queued.ignore_other_jobs,
        extra_args: queued.extra_args.clone(),
        later_signals: LaterSignals::AreHandled,
        is_queued: true,
        ..start::Options::default()
    };
    let result = loop {
        match start::start(&selection, &options, frontend) {
            Err(error) if reading::is_transient(&error) && !sink.is_cancelled() => {
                std::thread::sleep(POLL_INTERVAL * 10)
            }
            Ok(Outcome::Replied { reply, .. }) if matches!(*reply, Reply::NotLaunched { .. }) => {
                break start::describe_reply(store, &reply, &view).map(|_| Outcome::StoppedBeforeLaunch);
            }
            result => break result,
        }
    };
    // After a shutdown the request stays, and after a stop it is gone already.
    if sink.finish(LaterSignals::AreHandled).is_err() {
        return Ok(Outcome::StoppedBeforeLaunch);
    }
    let has_trained_since = RunView::of(store).is_ok_and(|now| {
        now.run.attempt.is_some_and(|attempt| {
            attempt.was_launched() && Some(attempt.id()) != view.run.attempt.as_ref().map(|before| before.id())
        })
    });
    if let Err(error) = &result
        && !has_trained_since
    {
        let message = format!("the run was queued after {}, and could not be launched: {error:#}", queued.after);
        QueuedStart { error: Some(message.clone()), ..queued.clone() }.save(store)?;
        if let Ok(config) = config_file::load(&queued.config, &queued.overrides) {
            alerts::send_failed_start(&config, message, frontend);
        }
    }
    result
}
