//! Moves the point from which a stopped run resumes: back to an earlier checkpoint, or forward again.
//!
//! `checkpoint::rollback` moves the files. This module makes sure that nothing else uses the folder meanwhile, and
//! records the result in the journal.

use std::path::PathBuf;

use anyhow::{Context, Result, bail};
use serde::Serialize;

use super::checkpoints::{Access, RunCheckpoints, with_hash_progress};
use super::project::Selection;
use super::{Frontend, request, steering};
use crate::checkpoint::HashOptions;
use crate::checkpoint::aside::Group;
use crate::checkpoint::lineage::Lineage;
use crate::checkpoint::rollback::{self, RollbackOutcome};
use crate::control::{RunView, client};
use crate::domain::framework;
use crate::domain::run::{Command, Reply};
use crate::domain::steering::{Change, RateChange, StepRange};
use crate::error::ExitError;
use crate::prelaunch::checks;
use crate::store::owner::{self, Owner};
use crate::sys::procfs::{self, ProcessId};
use crate::sys::reading;
use crate::{runtime, sys};

/// The options of `trainctl rollback`.
pub struct Options {
    pub direction: Direction,
    /// The steps that the run is to skip once it resumes.
    pub skip: Option<StepRange>,
    /// Goes ahead even if a job that trainctl did not launch uses the run's folder.
    pub ignore_other_jobs: bool,
}

/// Which way the resume point moves.
#[derive(Clone, Copy)]
pub enum Direction {
    /// Resumes from this step, and sets the later checkpoints aside.
    ToStep(u64),
    /// Puts back a group of checkpoints that was set aside: the one with this number, or else the latest.
    Undo(Option<u64>),
}

/// What a rollback did. `rollback --json` prints it.
#[derive(Serialize)]
pub struct RollbackReport {
    /// The step from which the run will resume. `None` if the run has no good checkpoint.
    pub step: Option<u64>,
    pub checkpoint: Option<PathBuf>,
    /// The steps that were set aside.
    pub set_aside: Vec<u64>,
    /// The number of the group that the set-aside steps form.
    pub batch: Option<u64>,
    /// The steps that an undo put back.
    pub put_back: Vec<u64>,
    /// The changes of the learning rate that came after `step`, and no longer apply.
    pub dropped_rates: Vec<RateChange>,
    /// The steps that the run will skip after `step`, whether they were named now or earlier.
    pub skips: Vec<StepRange>,
}

pub fn rollback(selection: &Selection, options: &Options, frontend: &dyn Frontend) -> Result<RollbackReport> {
    let checkpoints = RunCheckpoints::open(selection, Access::Write)?;
    checkpoints.note_if_moved(frontend);
    if let (Some(steps), Direction::ToStep(step)) = (options.skip, options.direction) {
        check_skip(&checkpoints, steps, step)?;
    }
    refuse_unless_idle(&checkpoints, options.ignore_other_jobs)?;

    let owner = claim_folder(&checkpoints)?;
    let moved = move_resume_point(&checkpoints, options, frontend);
    owner::release(&checkpoints.manager.folder.state_dir, &owner.attempt)?;

    let RollbackOutcome { checkpoint, set_aside, put_back } = moved?;

    let step = checkpoint.as_ref().map(|checkpoint| checkpoint.step);
    let next_step = step.unwrap_or(0).saturating_add(1);
    let changes = RunView::of(&checkpoints.store)?.run.steering.spec().with_pending_applied_at(next_step);
    let rates_before = checkpoints.view.run.steering.applied.rates_after(step.unwrap_or(0));
    let is_in_journal = put_back.is_none() && checkpoints.previous_dir.is_none();
    Ok(RollbackReport {
        step,
        dropped_rates: if is_in_journal { rates_before.to_vec() } else { Vec::new() },
        skips: changes.skips.iter().filter_map(|steps| steps.from(next_step)).collect(),
        checkpoint: checkpoint.map(|checkpoint| checkpoint.path),
        set_aside: steps_in(set_aside.as_ref()),
        batch: set_aside.map(|batch| batch.number),
        put_back: steps_in(put_back.as_ref()),
    })
}

/// Fails unless a job that resumes from `step` could skip `steps`.
fn check_skip(
    RunCheckpoints { manager, view, .. }: &RunCheckpoints,
    steps: StepRange,
    step: u64,
) -> Result<(), ExitError> {
    steering::require_steerable(&manager.config.job, Change::Skip(steps))?;
    if steps.first <= step {
        return Err(ExitError::Usage(format!(
            "the checkpoint of step {step} has already been trained on step {}; roll back to an earlier one",
            steps.first
        )));
    }
    steering::check_skip(steps, step, view.progress.target)
}

/// Fails unless the checkpoint folder exists and no job is using it.
fn refuse_unless_idle(
    RunCheckpoints { manager, store, view, .. }: &RunCheckpoints,
    ignore_other_jobs: bool,
) -> Result<()> {
    request::refuse_on_another_host(view)?;
    let run_is_active =
        || ExitError::WrongState("the run is active; stop it first with `trainctl graceful-stop`".to_owned());
    if view.phase().is_active() {
        bail!(run_is_active());
    }
    if !reading::read_with(&manager.folder.dir, |dir| dir.metadata()).known()?.is_some_and(|dir| dir.is_dir()) {
        bail!("{} does not exist; correct checkpoints.dir, or mount its disk", manager.folder.dir.display());
    }
    if let Some(job) = checks::find_other_jobs(store, &manager.config).pop()
        && !ignore_other_jobs
    {
        bail!(ExitError::WrongState(job));
    }
    // If the job ended while no supervisor was running, a supervisor must record that end first. It judges the end by
    // the checkpoints, so they must still be as the job left them.
    if view.journal_has_open_attempt
        && !matches!(client::send_request(store, &client::request(Command::Settle), || ())?, Reply::Noted)
    {
        bail!(run_is_active());
    }
    Ok(())
}

/// Takes the folder's owner record, which keeps launches out. The record names this process, so it lapses by itself if
/// the process dies.
pub(super) fn claim_folder(RunCheckpoints { manager, store, .. }: &RunCheckpoints) -> Result<Owner> {
    let process = ProcessId::of(std::process::id()).context("cannot read /proc; mount it")?;
    let mut owner =
        Owner::new(sys::host_name(), store.runtime_dir().to_owned(), format!("rollback-{}", sys::unique_token()), None);
    owner.attached = Some((procfs::boot_id(), process.pid, process.start));
    let is_absent = |earlier: &Owner| Ok(!store.is_supervised()? && runtime::is_owner_gone(earlier, store, false)?);
    let was_claimed = owner::is_claimed(&manager.folder.state_dir);
    match owner::claim(&manager.folder.state_dir, &owner, is_absent) {
        Ok(()) => Ok(owner),
        Err(error) if was_claimed && !reading::is_transient(&error) => {
            bail!(ExitError::WrongState(format!("{error:#}")))
        }
        Err(error) => Err(error),
    }
}

fn move_resume_point(
    checkpoints: &RunCheckpoints,
    options: &Options,
    frontend: &dyn Frontend,
) -> Result<RollbackOutcome> {
    let RunCheckpoints { manager, store, view, previous_dir, .. } = checkpoints;
    checks::require_no_writers(&manager.folder.dir, &*framework::for_job(&manager.config.job)?)?;
    // This brings the loss history up to date. A rollback can do without it.
    let _ = manager.folder.update_loss_history(&manager.activity);
    let moved = match options.direction {
        Direction::ToStep(step) => with_hash_progress(HashOptions::FULL_SPEED, frontend, |hash_options| {
            rollback::to_step(&manager.folder, step, hash_options)
        })?,
        Direction::Undo(group) => rollback::undo(&manager.folder, group)?,
    };
    if let Some(checkpoint) = &moved.checkpoint {
        manager.folder.accept_loss_at(checkpoint.step)?;
    }
    // The journal describes only the folder to which the last attempt saved.
    if view.run.attempt.is_some() && previous_dir.is_none() {
        let request = client::request(Command::RolledBack {
            checkpoint: moved.checkpoint.clone(),
            batch: moved.set_aside.as_ref().map(|group| group.number),
            put_back: moved.put_back.as_ref().map(|group| group.number),
        });
        client::send_request(store, &request, || ())
            .context("the checkpoints were moved, but the journal does not say so")?;
        let changes = RunView::of(store)?.run.steering.applied;
        Lineage::update(&manager.folder, |lineage| lineage.changes.clone_from(&changes))?;
    } else if let Direction::ToStep(step) = options.direction {
        Lineage::update(&manager.folder, |lineage| lineage.changes = lineage.changes.continued_from(step))?;
    }
    if let Some(steps) = options.skip {
        steering::send_change(store, &RunView::of(store)?, Change::Skip(steps), frontend)
            .with_context(|| format!("the run was rolled back, but nothing is skipped; run `trainctl skip {steps}`"))?;
    }
    Ok(moved)
}

fn steps_in(group: Option<&Group>) -> Vec<u64> {
    group.map(|group| group.items.iter().map(|item| item.step).collect()).unwrap_or_default()
}
