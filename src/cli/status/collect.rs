//! Fills in a [`Status`] from a view of the run.

use std::path::PathBuf;
use std::time::Duration;

use jiff::Timestamp;

use super::{LastIncident, OutageStatus, RankStatus, Status, StopHandler};
use crate::checkpoint::manager::CheckpointManager;
use crate::cli::changes::Changes;
use crate::control::{FOLDER_TIMEOUT, RunView};
use crate::domain::data_state::CategoryProgress;
use crate::domain::framework::optimizer;
use crate::domain::retention::{Forecast, Outlook};
use crate::domain::run::{Attempt, Phase};
use crate::ops::request;
use crate::shim::log_file;
use crate::store::{HookProgress, QueuedStart};
use crate::sys::parallel;
use crate::sys::procfs::Process;

/// Adds a disk forecast to the view of a run that is not active. An active run has its supervisor's forecast.
pub fn with_forecast(mut view: RunView) -> RunView {
    if !view.phase().is_active() {
        view.forecast = compute_forecast(&view);
    }
    view
}

/// `None` if the checkpoint folder does not answer quickly.
fn compute_forecast(view: &RunView) -> Option<Forecast> {
    let manager = CheckpointManager::new(view.snapshot.as_ref()?).ok()?;
    let mut forecast = parallel::with_timeout(FOLDER_TIMEOUT, move || manager.forecast())?.ok()??;
    // A run that has finished will save nothing more, so a full disk is no concern of its own.
    if view.phase() == Phase::Finished {
        forecast.outlook = Outlook::Ample;
    }
    Some(forecast)
}

impl Status {
    /// The status of the run in `view`. `name` is used only for a run that has never been started.
    pub fn of(view: &RunView, name: Option<String>) -> Self {
        let run = &view.run;
        let phase = view.phase();
        let attempt = run.attempt.as_ref();
        let checkpoint = run.checkpoint.as_ref();
        let exit = attempt.and_then(|attempt| attempt.exit());
        // After a rollback, the last attempt's result and loss no longer describe the run.
        let end = if run.rolled_back { None } else { attempt.and_then(|attempt| attempt.result()) };
        let loss = if run.rolled_back { None } else { view.progress.loss };
        let restart = if phase == Phase::Restarting { end.and_then(|end| end.restart.clone()) } else { None };
        let deadline = if phase.is_active() { run.deadline } else { None };
        let preparing = if phase == Phase::Preparing { view.preparing.as_ref() } else { None };
        let warnings = warnings(view);
        Self {
            name: run.spec().map(|spec| spec.name.clone()).or(name),
            state: phase,
            attempt: attempt.map(|attempt| attempt.number),
            step: view.step(),
            target_step: view.progress.target,
            loss,
            categories: categories(view),
            changes: Changes::of(view),
            checkpoint_step: checkpoint.map(|checkpoint| checkpoint.step),
            checkpoint: checkpoint.map(|checkpoint| checkpoint.path.clone()),
            checkpoint_saved_at: view.checkpoint_saved_at().and_then(|at| at.try_into().ok()),
            steps_at_risk: steps_at_risk(view),
            seconds_per_step: view.step_time.map(|step_time| step_time.step_seconds),
            tokens_per_second: view.tokens_per_second(),
            seconds_left: view.seconds_left(),
            finishes_at: view.seconds_left().and_then(seconds_from_now),
            last_incident: run.last_incident.clone().map(|(at, text)| LastIncident { at, text }),
            supervisor_pid: view.supervisor_pid,
            ranks: ranks(view),
            nodes: if view.is_queued { Vec::new() } else { view.nodes.clone() },
            queued: view.is_queued,
            failure: end.and_then(|end| end.failure.clone()),
            started_at: attempt.map(|attempt| attempt.began),
            attached: attempt.is_some_and(|attempt| attempt.attached),
            scratch: view.snapshot.as_ref().is_some_and(|snapshot| snapshot.protected.is_some()),
            container: view.container.clone(),
            log_file: log_file_of(view),
            stop_handler: stop_handler(view),
            exit_code: exit.and_then(|exit| exit.code),
            exit_signal: exit.and_then(|exit| exit.signal),
            receipt: end.and_then(|end| end.receipt.clone()),
            restart,
            halted: end.and_then(|end| end.halted.clone()),
            stop_by: deadline.map(|deadline| deadline.at),
            disk: view.forecast.clone(),
            outage: view.outage().cloned().map(|(since, outage)| OutageStatus { outage, since }),
            preparing: preparing.map(|preparing| preparing.activity.clone()),
            after: view.queued.as_ref().filter(|queued| queued.error.is_none()).map(|queued| queued.after.clone()),
            hooks: hooks(view),
            warnings,
            stop_activity: request::stop_activity(view),
            is_troubled: is_troubled(view),
        }
    }
}

fn categories(view: &RunView) -> Option<Vec<CategoryProgress>> {
    let blend = view.snapshot.as_ref()?.config.blend.as_ref()?;
    view.data_state.as_ref()?.progress(&blend.contents, view.step().unwrap_or(0))
}

/// Why a job that is training does not go on with unread data, although `data.on_change` asks for that.
fn data_order_warning(view: &RunView, attempt: &Attempt) -> Option<String> {
    match &view.data_state {
        Some(state) => state.warning.clone(),
        None => (view.snapshot.as_ref()?.config.continues_data() && attempt.has_trained()).then(|| {
            "the job has not recorded the order of its data, so data.on_change may have no effect; its log may say why"
                .to_owned()
        }),
    }
}

/// The attempt whose job is running now.
fn running_attempt(view: &RunView) -> Option<&Attempt> {
    view.run.open_attempt().filter(|attempt| attempt.is_live())
}

fn steps_at_risk(view: &RunView) -> Option<u64> {
    // While the log cannot grow, the job may be far past its last logged step.
    if running_attempt(view).is_none() || view.log_is_full {
        return None;
    }
    let saved = view.run.checkpoint.as_ref().map_or(0, |checkpoint| checkpoint.step);
    Some(view.step()?.saturating_sub(saved))
}

fn seconds_from_now(seconds: f64) -> Option<Timestamp> {
    Timestamp::now().checked_add(Duration::try_from_secs_f64(seconds).ok()?).ok()
}

fn ranks(view: &RunView) -> Vec<RankStatus> {
    view.ranks
        .iter()
        .map(|rank| RankStatus { rank: rank.rank, node: view.nodes.get(rank.node).cloned(), pid: rank.host_pid })
        .collect()
}

/// What each hook is doing. If their runner has died, whatever it was running is waiting again.
fn hooks(view: &RunView) -> Vec<HookProgress> {
    let Some(progress) = &view.hooks else { return Vec::new() };
    let mut hooks = progress.hooks.clone();
    if progress.runner_pid().is_none() {
        for hook in &mut hooks {
            hook.waiting.splice(0..0, hook.running.take());
        }
    }
    hooks
}

fn stop_handler(view: &RunView) -> Option<StopHandler> {
    if view.run.open_attempt()?.no_handler.is_some() {
        Some(StopHandler::Missing)
    } else if view.armed {
        Some(StopHandler::Armed)
    } else {
        None
    }
}

fn is_troubled(view: &RunView) -> bool {
    let has_bad_save = view.run.restart_state.bad_save.is_some();
    let job_is_troubled = running_attempt(view)
        .is_some_and(|attempt| attempt.stalled.is_some() || attempt.bad_loss.is_some() || has_bad_save);
    job_is_troubled || !view.supervised || view.outage().is_some()
}

/// The warnings in the order in which they are shown: first those about the job, then those about its supervision.
fn warnings(view: &RunView) -> Vec<String> {
    let mut warnings = job_warnings(view);
    if let Some(warning) = view.forecast.as_ref().and_then(Forecast::warning) {
        warnings.push(warning);
    }
    if let Some(progress) = &view.hooks {
        warnings.extend(
            progress.hooks.iter().filter_map(|hook| Some(format!("{} failed on {}", hook.name, hook.error.as_ref()?))),
        );
        if progress.has_work() && progress.runner_pid().is_none() && !view.supervised {
            warnings.push("the hooks were interrupted; `trainctl wait` or `trainctl start` takes them up".to_owned());
        }
    }
    match &view.queued {
        Some(QueuedStart { error: Some(error), .. }) => warnings.push(error.clone()),
        Some(QueuedStart { after, .. }) if view.preparing.is_none() => warnings.push(format!(
            "the run is queued after {after}, but nothing is waiting for that; starting {after} takes the wait up \
             again, and so does `trainctl start --after`"
        )),
        _ => {}
    }
    if view.log_is_full {
        warnings
            .push("the disk of the job's log is full, so the job may be past this step; free some space".to_owned());
    }
    if view.is_from_host_cache {
        warnings.push("the run's folder cannot be read, so this is what the supervisor last saw".to_owned());
    }
    if view.run.open_attempt().is_some() && !view.supervised && view.other_host.is_none() {
        warnings.push("no supervisor is watching the job; `trainctl start` adopts it".to_owned());
    }
    if let Some(pid) = view.supervisor_pid
        && Process::read(pid).is_some_and(|process| process.has_replaced_executable())
    {
        warnings.push(format!(
            "the supervisor runs a binary that has been replaced; `kill -HUP {pid}` starts the new one, and \
             leaves the job alone"
        ));
    }
    warnings
}

fn job_warnings(view: &RunView) -> Vec<String> {
    let run = &view.run;
    let running = running_attempt(view);
    let mut warnings = Vec::new();
    if let Some(why) = run.open_attempt().and_then(|attempt| attempt.no_handler.as_ref()) {
        warnings.push(why.clone());
    }
    if let Some(why) = &view.unreachable {
        warnings.push(why.clone());
    }
    if let Some(attempt) = &run.attempt {
        // The supervisor may have recorded the same reason for being unreachable.
        warnings.extend(attempt.warnings.iter().filter(|warning| Some(*warning) != view.unreachable.as_ref()).cloned());
    }
    if let Some(attempt) = running {
        warnings.extend(data_order_warning(view, attempt));
        if let Some(why) = &attempt.stalled {
            warnings.push(why.clone());
        }
        if let Some(bad_loss) = run.bad_loss() {
            let steps = attempt.bad_loss.and_then(|fault| fault.suspect_steps(run.restart_state.bad_loss_values));
            warnings.push(match steps.filter(|_| attempt.spec.is_megatron) {
                Some(steps) => format!("{bad_loss}; `trainctl data at-step {steps}` shows the documents"),
                None => bad_loss,
            });
        }
    }
    if let Some(bad_save) = &run.restart_state.bad_save {
        warnings.push(bad_save.to_string());
    }
    if running.is_some()
        && let Some(snapshot) = &view.snapshot
        && let Some(warning) = optimizer::dropped_state_warning(&snapshot.config)
    {
        warnings.push(warning);
    }
    warnings
}

/// The first node's log, under the name that it has once `logs --compress` has replaced it.
fn log_file_of(view: &RunView) -> Option<PathBuf> {
    let log = view.log.as_ref()?;
    let compressed = log_file::compressed_path(log);
    let may_be_compressed = !view.is_from_host_cache && view.run.open_attempt().is_none();
    Some(if may_be_compressed && compressed.exists() { compressed } else { log.clone() })
}
