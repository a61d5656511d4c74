//! Takes a run back to an earlier checkpoint by setting the later ones aside, and undoes that by putting them back.
//!
//! The caller must hold the owner record, which ensures that no job is running.

use std::collections::HashMap;

use anyhow::{Context, Result, anyhow, bail};

use super::checksums::{self, HashMode, HashOutcome};
use super::{aside, repoint};
use crate::checkpoint::activity::JobActivity;
use crate::checkpoint::catalog::Catalog;
use crate::checkpoint::flaw::transient_read_error;
use crate::checkpoint::folder::{CheckpointFolder, Lock};
use crate::checkpoint::inspect::hash::HashOptions;
use crate::checkpoint::records::groups::{self, Group, SetAsideCause};
use crate::checkpoint::records::loss_history::LossHistory;
use crate::domain::health::{CatalogEntry, CheckpointDir, CheckpointKind, Flaw, Health};
use crate::domain::resume::{self, Need};
use crate::domain::run::Checkpoint;
use crate::sys::network_fs;
use crate::text;

/// How many other steps an error message suggests.
const MAX_SUGGESTIONS: usize = 5;

/// What a rollback or an undo did.
pub struct RollbackOutcome {
    /// The checkpoint that the next launch will resume from.
    pub checkpoint: Option<Checkpoint>,
    /// The group that was set aside.
    pub set_aside: Option<Group>,
    /// The group that was put back.
    pub put_back: Option<Group>,
}

/// Verifies the checkpoint of `step`, points the tracker files at it, and sets all later checkpoints aside.
pub fn to_step(folder: &CheckpointFolder, step: u64, hash_options: HashOptions<'_>) -> Result<RollbackOutcome> {
    finish_interrupted_undo(folder)?;
    let activity = JobActivity::default();
    let catalog = Catalog::read(folder, &activity)?;
    let Some(target) = catalog.entries.iter().rfind(|entry| is_persistent(entry) && entry.dir.step == step) else {
        bail!(
            "{} has no persistent checkpoint of step {step}. {}",
            folder.dir.display(),
            suggest_steps(&catalog, step)
        );
    };
    if let Some(why) = reason_not_to_resume(folder, target, hash_options)? {
        bail!("the checkpoint of step {step} is not good: {why}. {}", suggest_steps(&catalog, step));
    }
    let target = &target.dir;

    let lock = folder.lock()?;
    // A prune may have run while the target was being hashed.
    let catalog = Catalog::read_confirmed(folder, &activity)?;
    if !catalog.contains_path(&target.path) {
        bail!("{} was removed while it was being checked; try again", target.path.display());
    }
    let later: Vec<&CatalogEntry> =
        catalog.entries.iter().filter(|entry| entry.dir.step > step && entry.is_recognised()).collect();
    // The tracker files change first. After a crash, the next launch then sets the later checkpoints aside itself.
    repoint::trackers_of_kind(folder, &lock, CheckpointKind::Persistent, Some(target))?;
    let (set_aside, _) = aside::set_aside(folder, &lock, &catalog, &later, SetAsideCause::Rollback, Some(step))
        .inspect_err(|_| restore_trackers(folder, &lock, &catalog))?;
    repoint::all_trackers(folder, &lock, Some(target), None)?;
    Ok(RollbackOutcome { checkpoint: target.checkpoint(), set_aside, put_back: None })
}

/// `release` counts as persistent.
fn is_persistent(entry: &CatalogEntry) -> bool {
    entry.dir.kind != CheckpointKind::NonPersistent
}

/// A sentence that names the complete checkpoints nearest to `step`.
fn suggest_steps(catalog: &Catalog, step: u64) -> String {
    let complete =
        catalog.entries.iter().filter(|entry| is_persistent(entry) && entry.facts.health == Health::Complete);
    let mut steps: Vec<u64> = complete.map(|entry| entry.dir.step).filter(|other| *other != step).collect();
    steps.sort_by_key(|other| other.abs_diff(step));
    steps.truncate(MAX_SUGGESTIONS);
    steps.sort_unstable();
    if steps.is_empty() {
        "There is no other complete checkpoint; see `trainctl checkpoints list --set-aside`".to_owned()
    } else {
        format!("The nearest complete ones: {}", text::format_steps(&steps))
    }
}

/// After a failed rollback, tries to point the tracker files at the checkpoint that they pointed at in `before`.
fn restore_trackers(folder: &CheckpointFolder, lock: &Lock, before: &Catalog) {
    let Some(index) = before.persistent.by_text else { return };
    let checkpoint = &before.entries[index].dir;
    if network_fs::exists(&checkpoint.path) == Ok(true) {
        let _ = repoint::trackers_of_kind(folder, lock, CheckpointKind::Persistent, Some(checkpoint));
    }
}

/// Says why a job should not resume from this checkpoint, after comparing it with its checksums if it has any. An error
/// means that the checkpoint cannot be judged now.
pub(super) fn reason_not_to_resume(
    folder: &CheckpointFolder,
    entry: &CatalogEntry,
    hash_options: HashOptions<'_>,
) -> Result<Option<String>> {
    let path = entry.dir.path.display();
    match resume::objection(entry, &HashMap::new()) {
        Ok(reason) => Ok(reason),
        Err(Need::Comparison) => match checksums::hash_checkpoint(folder, &entry.dir, HashMode::Compare, hash_options)?
        {
            HashOutcome::Intact | HashOutcome::Recorded => Ok(None),
            HashOutcome::Damaged(why) => Ok(Some(why)),
            HashOutcome::Changing => {
                bail!("{path} changed while it was being checked; stop what writes to it, and try again")
            }
        },
        Err(Need::Answer) => match &entry.flaw {
            Some(flaw @ (Flaw::Unknown { .. } | Flaw::Unreadable(_))) => {
                let cause = transient_read_error(flaw).map_or_else(|| anyhow!("{flaw}"), anyhow::Error::new);
                Err(cause.context(format!("{path} cannot be checked")))
            }
            _ => bail!("{path} is being written; wait for that to finish, or stop it"),
        },
    }
}

/// Puts a group back, and sets aside the checkpoints that are in its way. Without a `number`, it takes the newest group
/// that was not set aside as damaged.
pub fn undo(folder: &CheckpointFolder, number: Option<u64>) -> Result<RollbackOutcome> {
    // If the user is repeating an undo that was interrupted, finishing that one is all there is to do.
    if let Some(moved) = finish_interrupted_undo(folder)?
        && number.is_none_or(|number| moved.put_back.as_ref().is_some_and(|group| group.number == number))
    {
        return Ok(moved);
    }
    // Taking the lock creates the state folder, which should not happen if there is nothing to undo.
    find_group(folder, number)?;
    let lock = folder.lock()?;
    let group = find_group(folder, number)?;
    aside::finish_moves(folder, &lock, &group)?;
    let catalog = Catalog::read_confirmed(folder, &JobActivity::default())?;
    let in_the_way: Vec<&CatalogEntry> = catalog.entries.iter().filter(|entry| is_in_the_way(entry, &group)).collect();
    // Damaged checkpoints return into the current line of training, which keeps the history of all its steps.
    let base = if group.cause == SetAsideCause::Damaged {
        catalog.entries.last().map(|last| last.dir.step)
    } else {
        group.base
    };
    let (set_aside, loss_history) = aside::set_aside(folder, &lock, &catalog, &in_the_way, SetAsideCause::Undo, base)?;
    Ok(RollbackOutcome { set_aside, ..restore_group(folder, &lock, group, loss_history)? })
}

fn find_group(folder: &CheckpointFolder, number: Option<u64>) -> Result<Group> {
    let is_wanted = |group: &Group| match number {
        Some(number) => group.number == number,
        None => group.cause != SetAsideCause::Damaged,
    };
    let group = groups::list_groups(folder)?.into_iter().rfind(is_wanted);
    group.context("there is nothing to undo; `trainctl checkpoints list --set-aside` shows what can be put back")
}

/// Whether `entry` must be set aside before `group` can be put back.
fn is_in_the_way(entry: &CatalogEntry, group: &Group) -> bool {
    let checkpoint = &entry.dir;
    // What was saved after the group left belongs to another line of training, and the two lines must not mix.
    let is_of_another_line =
        group.cause != SetAsideCause::Damaged && checkpoint.step > group.base.unwrap_or(0) && entry.is_recognised();
    is_of_another_line || group.items.iter().any(|item| item.step == checkpoint.step && item.kind == checkpoint.kind)
}

/// Finishes putting a group back, if a crash interrupted that.
pub(super) fn finish_interrupted_undo(folder: &CheckpointFolder) -> Result<Option<RollbackOutcome>> {
    let Some(group) = groups::half_put_back(folder)? else { return Ok(None) };
    let lock = folder.lock()?;
    let loss_history = LossHistory::read(folder, &JobActivity::default())?;
    restore_group(folder, &lock, group, loss_history).map(Some)
}

/// Puts the group back, and points the tracker files at the newest checkpoint that a job can then resume from.
fn restore_group(
    folder: &CheckpointFolder,
    lock: &Lock,
    group: Group,
    loss_history: LossHistory,
) -> Result<RollbackOutcome> {
    aside::put_back(folder, lock, &group, loss_history)?;
    let catalog = Catalog::read_confirmed(folder, &JobActivity::default())?;
    let was_damaged = |entry: &CatalogEntry| {
        group.cause != SetAsideCause::Suspect
            && group.items.iter().any(|item| item.step == entry.dir.step && item.problem.is_some())
    };
    let is_resumable = |entry: &&CatalogEntry| is_persistent(entry) && entry.flaw.is_none() && !was_damaged(entry);
    let target = catalog.entries.iter().rfind(is_resumable).map(|entry| &entry.dir);
    let target_step = target.map(|checkpoint| checkpoint.step);
    // A later checkpoint that cannot be read now may well be good, so the tracker files must not skip it. The group
    // keeps its marker, and the next operation finishes the undo.
    let mut skipped = catalog.entries.iter().filter(|entry| Some(entry.dir.step) > target_step && !was_damaged(entry));
    if let Some(error) = skipped.find_map(|entry| transient_read_error(entry.flaw.as_ref()?))
        && folder.is_on_a_network()
    {
        return Err(error.into());
    }
    // With no target the tracker files stay as they are, so that the next launch refuses to start.
    if target.is_some() {
        repoint::all_trackers(folder, lock, target, None)?;
    }
    aside::close(&group)?;
    Ok(RollbackOutcome {
        checkpoint: target.and_then(CheckpointDir::checkpoint),
        set_aside: None,
        put_back: Some(group),
    })
}
