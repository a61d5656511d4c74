//! Steers a run: has its job save now, and changes its learning rate or the steps that it skips.
//!
//! The supervisor records each request and passes it to the job. A change to a run with no job waits in the journal.

use anyhow::{Result, bail};

use super::project::{Project, Selection};
use super::stop::ActiveRun;
use super::{Frontend, config_file, request};
use crate::config::{self, HumanDuration, JobConfig};
use crate::control::RunView;
use crate::domain::run::{Command, Receipt, Reply};
use crate::domain::steering::{Change, StepRange};
use crate::error::ExitError;
use crate::store::Store;

/// Has the job save after its current step, and waits until the checkpoint is verified or `timeout` has passed.
pub fn save(selection: &Selection, timeout: Option<HumanDuration>, frontend: &dyn Frontend) -> Result<Receipt> {
    let no_job =
        || ExitError::WrongState("no job is training, so there is nothing to save; see `trainctl status`".into());
    let ActiveRun { store, view, .. } = ActiveRun::find(selection, frontend)?;
    let (Some(_), Some(snapshot)) = (view.run.live_attempt(), &view.snapshot) else { bail!(no_job()) };
    if let Some(why) = config::why_unsteerable(&snapshot.config.job) {
        bail!(cannot_save(why));
    }
    match request::send(&store, &view, Command::Save { timeout }, frontend)? {
        Reply::Saved { receipt } => Ok(receipt),
        Reply::Refused { why } => bail!(cannot_save(&why)),
        _ => bail!(no_job()),
    }
}

fn cannot_save(why: &str) -> ExitError {
    ExitError::WrongState(format!("the job cannot be asked to save: {why}"))
}

/// Makes a change. Returns the step from which it holds, or `None` if the job has yet to apply it.
pub fn change(selection: &Selection, change: Change, frontend: &dyn Frontend) -> Result<Option<u64>> {
    let mut project = Project::find(selection)?;
    let own = RunView::of(&project.store())?;
    // A change is for good, so it is not made on a guess at the run.
    if let Some(other) = project.likelier_run(&own)?.filter(|other| own.run.attempt.is_some() || !other.is_active()) {
        let name = other.name.unwrap_or_default();
        bail!(ExitError::Usage(format!(
            "this folder also has the run {name}; name the config of the run to change with -c"
        )));
    }
    let (store, view) = project.current_run(frontend)?;
    // Returning to the plain recipe is always allowed, since it is the way out for a job that cannot be steered.
    let is_an_undo = matches!(change, Change::Lr { scale: 1.0 } | Change::ClearSkips);
    if !is_an_undo {
        require_steerable(&job_to_change(&project, &view, selection)?, change)?;
    }
    if let Change::Skip(steps) = change {
        check_skip(steps, view.next_step() - 1, view.progress.target)?;
    }
    send_change(&store, &view, change, frontend)
}

pub(super) fn send_change(
    store: &Store,
    view: &RunView,
    change: Change,
    frontend: &dyn Frontend,
) -> Result<Option<u64>> {
    match request::send(store, view, Command::Change { change }, frontend)? {
        Reply::Changed { step } => Ok(step),
        Reply::Refused { why } => bail!(ExitError::WrongState(format!("cannot {change}: {why}"))),
        reply => bail!("the supervisor gave an unexpected answer ({reply:?}); see `trainctl events`"),
    }
}

/// The config of the job that will apply a change: the active one, or else the one that `start` would launch.
fn job_to_change(project: &Project, view: &RunView, selection: &Selection) -> Result<JobConfig> {
    match &view.snapshot {
        Some(snapshot) if view.phase().is_active() => Ok(snapshot.config.job.clone()),
        _ => Ok(config_file::load(&project.source(view), &selection.overrides)?.job),
    }
}

pub(super) fn require_steerable(job: &JobConfig, change: Change) -> Result<(), ExitError> {
    config::why_unsteerable(job).map_or(Ok(()), |why| Err(ExitError::WrongState(format!("cannot {change}: {why}"))))
}

/// Fails unless `steps` lie after `trained`, the last step that the run keeps, and within the run.
pub(super) fn check_skip(steps: StepRange, trained: u64, target: Option<u64>) -> Result<(), ExitError> {
    if steps.first <= trained {
        return Err(ExitError::WrongState(format!(
            "step {} is already part of the run, which is at step {trained}. To train again without it, stop the run \
             and use `trainctl rollback --to STEP --skip {steps}`, with a checkpoint from before step {}",
            steps.first, steps.first
        )));
    }
    match target {
        // A run that has reached its last step may be about to be extended.
        Some(target) if steps.last > target && trained < target => Err(ExitError::Usage(format!(
            "step {} is past the run's last step, which is {target}; correct the range",
            steps.last
        ))),
        _ => Ok(()),
    }
}
