//! Moves checkpoints into a group in the state folder, where the trainer does not see them, and moves them back.
//! `records::groups` describes what a group looks like on disk.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use jiff::Timestamp;

use super::moves;
use crate::checkpoint::catalog::Catalog;
use crate::checkpoint::folder::{CheckpointFolder, Lock};
use crate::checkpoint::records;
use crate::checkpoint::records::groups::{self, GroupItem, MANIFEST, PUTTING_BACK, exists};
pub use crate::checkpoint::records::groups::{Group, SetAsideCause, groups_dir, list_groups};
use crate::checkpoint::records::loss_history::{LossHistory, StepHistory};
use crate::domain::health::CatalogEntry;
use crate::store::state_dir;
use crate::sys::{files, network_fs};

/// Moves `entries` into a new group, along with the history of the steps after `base`. Returns the group, unless there
/// were no entries, and the loss history that remains.
pub(super) fn set_aside(
    folder: &CheckpointFolder,
    lock: &Lock,
    catalog: &Catalog,
    entries: &[&CatalogEntry],
    cause: SetAsideCause,
    base: Option<u64>,
) -> Result<(Option<Group>, LossHistory)> {
    if let Some(previous) = list_groups(folder)?.last() {
        finish_moves(folder, lock, previous)?;
    }
    let mut loss_history = catalog.loss_history.clone();
    if entries.is_empty() {
        if cause == SetAsideCause::Fresh {
            loss_history.steps = StepHistory::default();
            loss_history.save(folder, lock)?;
        }
        return Ok((None, loss_history));
    }
    let root = groups_dir(&folder.state_dir);
    records::create_subfolder(folder, &root)?;
    let number = groups::numbered_folders(folder)?.last().map_or(1, |(last, _)| last.saturating_add(1));
    let path = root.join(number.to_string());
    // If the listing omitted a group with this number, its manifest would be overwritten.
    network_fs::confirm_unlisted(&path)?;
    let items = entries.iter().map(|entry| item_for(folder, entry)).collect();
    let history = loss_history.steps.split_off(base);
    let group = Group { number, path, at: Timestamp::now(), cause, base, items, history };
    records::store(folder, lock, &group.path.join(MANIFEST), &group)?;
    // The newest goes first, so that a trainer without tracker files never sees a checkpoint whose predecessors are
    // gone.
    for part in group.items.iter().rev().flat_map(|item| group.parts(folder, item)) {
        if let Err(error) = moves::rename(folder, &part.original, &part.in_group) {
            let _ = close(&group);
            return Err(error);
        }
    }
    files::sync_folder(&folder.dir);
    loss_history.save(folder, lock)?;
    Ok((Some(group), loss_history))
}

fn item_for(folder: &CheckpointFolder, entry: &CatalogEntry) -> GroupItem {
    let checkpoint = &entry.dir;
    let paths = std::iter::once(&checkpoint.path).chain(&checkpoint.loader_state);
    GroupItem {
        step: checkpoint.step,
        kind: checkpoint.kind,
        bytes: entry.facts.bytes,
        problem: entry.problem(),
        key: checkpoint.key(),
        original_paths: paths.filter_map(|path| path.strip_prefix(&folder.dir).ok()).map(Path::to_owned).collect(),
    }
}

/// Finishes a [`set_aside`] that was interrupted after it had moved a checkpoint, by moving that checkpoint's other
/// parts. If the job has saved the same step again since, those parts belong to the new save and are left alone.
pub(super) fn finish_moves(folder: &CheckpointFolder, _: &Lock, group: &Group) -> Result<()> {
    for item in &group.items {
        let parts = group.parts(folder, item);
        let Some(checkpoint) = parts.first() else { continue };
        if exists(&checkpoint.original)? {
            continue;
        }
        let mut left_behind = Vec::new();
        for part in &parts {
            if !exists(&part.in_group)? {
                left_behind.push(part);
            }
        }
        for part in left_behind {
            moves::rename(folder, &part.original, &part.in_group)?;
        }
    }
    Ok(())
}

/// Moves the group's checkpoints back to their original paths, which must be free, and restores their history. It is
/// safe to repeat after a crash. Call [`close`] once the tracker files have been updated.
pub(super) fn put_back(
    folder: &CheckpointFolder,
    lock: &Lock,
    group: &Group,
    mut loss_history: LossHistory,
) -> Result<()> {
    // The marker is empty, so that it fits on a full disk.
    fs::File::create(group.path.join(PUTTING_BACK))
        .map_err(|error| network_fs::classify_write_error(&group.path, error))
        .with_context(|| folder.unwritable_message())?;
    for item in &group.items {
        for part in group.parts(folder, item).iter().rev() {
            if !exists(&part.in_group)? {
                continue;
            }
            // Any checksums or pin that are still there belong to another save of the same step.
            if part.original.starts_with(&folder.state_dir) {
                network_fs::remove_file(&part.original).with_context(|| folder.unwritable_message())?;
            }
            if let Some(parent) = part.original.parent() {
                files::create_dir_all(parent).with_context(|| format!("cannot create {}", parent.display()))?;
            }
            moves::rename(folder, &part.in_group, &part.original)?;
        }
    }
    files::sync_folder(&folder.dir);
    // Damaged checkpoints return into the current line of training, whose history stays as it is.
    if group.cause != SetAsideCause::Damaged {
        loss_history.steps.put_back(group.history.clone());
    }
    loss_history.save(folder, lock)
}

/// Removes the marker that [`put_back`] left, and removes the group's folder if only the manifest is left in it.
pub(super) fn close(group: &Group) -> Result<()> {
    let marker = group.path.join(PUTTING_BACK);
    // This must succeed. If the marker stayed, every later launch would rewrite the tracker files.
    if exists(&marker)? {
        network_fs::remove_file(&marker).with_context(|| format!("cannot remove {}", marker.display()))?;
    }
    // A listing can omit entries, so each checkpoint is also looked up by name.
    if state_dir::names_in(&group.path).is_ok_and(|names| names == [MANIFEST])
        && group.items.iter().all(|item| group.holds(item) == Ok(false))
    {
        let _ = fs::remove_file(group.path.join(MANIFEST)).and_then(|()| fs::remove_dir(&group.path));
    }
    Ok(())
}
