//! Gives a fork the checkpoint that it begins from, by copying it out of its parent's folder.

use anyhow::{Context, Result, bail};

use super::checkpoints::{Access, RunCheckpoints};
use super::project::Selection;
use crate::checkpoint::lineage::{Lineage, Parent};
use crate::checkpoint::manager::CheckpointManager;
use crate::checkpoint::transfer::TransferOptions;
use crate::checkpoint::{CheckpointFolder, fetch, holds};
use crate::config::{ParentConfig, ParentStep};
use crate::progress_sink::ProgressSink;
use crate::store::Snapshot;
use crate::sys::{files, network_fs};

/// Opens the checkpoints of the run that has this config file, in the folder that it last saved to.
pub fn open(parent: &Selection) -> Result<RunCheckpoints> {
    let checkpoints = RunCheckpoints::open(parent, Access::Write)?;
    match &checkpoints.view.snapshot {
        Some(launched) if checkpoints.previous_dir.is_some() && !launched.overrides.is_empty() => {
            RunCheckpoints::open(&Selection { overrides: launched.overrides.clone(), ..parent.clone() }, Access::Write)
        }
        _ => Ok(checkpoints),
    }
}

/// Copies the parent's checkpoint, unless the run is no fork or already has it. Returns its step if it was copied.
pub fn take_checkpoint(snapshot: &Snapshot, sink: &dyn ProgressSink) -> Result<Option<u64>> {
    let config = &snapshot.config;
    let Some(wanted) = &config.parent else { return Ok(None) };
    let weights = config.parent_weights();
    // A scratch run trains from step 0 in its own folder, so all that it can need is the real run's weights.
    if snapshot.protected.is_some() && weights.is_none() {
        return Ok(None);
    }
    let manager = CheckpointManager::new(snapshot)?;
    let own = &manager.folder;
    let target = match &weights {
        Some(dir) => CheckpointFolder::of_parent_weights(&config.job, dir)?,
        None => own.clone(),
    };
    // The record is written last, so it shows that an earlier copy was finished.
    if let Some(taken) = Lineage::of(&target)?.parent {
        if wanted.step != ParentStep::Last && wanted.step != ParentStep::Step(taken.step) {
            bail!(
                "this run began from step {} of {}, so parent.step cannot change; make another fork",
                taken.step,
                taken.run
            );
        }
        if weights.is_none() && manager.catalog()?.entries.is_empty() {
            bail!(
                "{} has no checkpoint, although step {} of {} was copied there. Check its mount, or delete {} to have \
                 that step copied again",
                own.dir.display(),
                taken.step,
                taken.run,
                own.state_dir.display()
            );
        }
        return remember(own, taken).map(|()| None);
    }
    if has_gone_on(&manager, wanted)? {
        // Its own checkpoints have been fetched from a copy. Bridge still insists that the weights' folder exists.
        if let Some(dir) = weights.filter(|dir| !network_fs::exists(dir).unwrap_or(true)) {
            files::create_dir_all(&dir).with_context(|| format!("cannot create {}", dir.display()))?;
        }
        return Ok(None);
    }
    copy_from_parent(snapshot, wanted, &target, sink).context("cannot take the parent's checkpoint").and_then(|taken| {
        let step = taken.step;
        remember(own, taken).map(|()| Some(step))
    })
}

/// Whether the run has checkpoints of its own, and not merely the parent's from a copy that was interrupted.
fn has_gone_on(manager: &CheckpointManager, wanted: &ParentConfig) -> Result<bool> {
    let catalog = manager.catalog()?;
    let may_be_the_parents = |step| match wanted.step {
        ParentStep::Step(from) => step == from,
        ParentStep::Last => catalog.tracker_problem.is_some(),
    };
    Ok(catalog.entries.iter().any(|entry| wanted.weights_only || !may_be_the_parents(entry.dir.step)))
}

fn remember(own: &CheckpointFolder, taken: Parent) -> Result<()> {
    files::create_dir_all(&own.state_dir).with_context(|| format!("cannot create {}", own.state_dir.display()))?;
    Lineage::update(own, |lineage| lineage.parent = Some(taken.clone()))
}

fn copy_from_parent(
    snapshot: &Snapshot,
    wanted: &ParentConfig,
    target: &CheckpointFolder,
    sink: &dyn ProgressSink,
) -> Result<Parent> {
    let name = &snapshot.config.name;
    let parent = open(&Selection::of_file(&wanted.config))?;
    let run = parent.manager.config.name.clone();
    if parent.manager.config.checkpoints.dir == snapshot.config.checkpoints.dir {
        bail!("{run} has the same checkpoint folder as this run; give this one its own checkpoints.dir");
    }
    let step = match wanted.step {
        ParentStep::Step(step) => step,
        ParentStep::Last => {
            let newest = parent.manager.catalog()?.newest_good().map(|entry| entry.dir.step);
            newest
                .with_context(|| format!("{run} has no checkpoint yet; `trainctl start --after {run}` waits for it"))?
        }
    };
    let (mut source, _, _hold) = parent.source(step, &format!("the fork {name}"), sink)?;
    sink.note(&format!("copying step {step} of {run} to {}", target.dir.display()));
    // The parent's copies are not this run's.
    source.manifest.hooks.retain(|_, record| record.copy.is_none());
    let entry = fetch::fetch(target, &source, TransferOptions { bandwidth: None, sink })?;
    fetch::resume_from(target, &entry)?;

    let changes = &source.manifest.lineage.changes;
    let later_rates = changes.rates_after(step);
    if !wanted.weights_only && !later_rates.is_empty() {
        sink.note(&format!("note: the fork has {}", crate::domain::steering::describe_dropped(later_rates)));
    }
    let taken = Parent { run, step, weights_only: wanted.weights_only };
    let lineage = Lineage { parent: Some(taken.clone()), changes: changes.continued_from(step) };
    Lineage::update(target, |stored| stored.clone_from(&lineage))?;
    holds::release_for_fork(&parent.manager.folder, step, name)?;
    Ok(taken)
}
