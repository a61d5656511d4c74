//! Deletes set-aside checkpoints, to free their space.

use std::path::Path;

use anyhow::{Result, bail};

use super::{aside, prune, rollback, trash};
use crate::checkpoint::activity::JobActivity;
use crate::checkpoint::catalog::Catalog;
use crate::checkpoint::folder::{CheckpointFolder, Lock};
use crate::checkpoint::inspect::hash::HashOptions;
use crate::checkpoint::inspect::shards::METADATA;
use crate::checkpoint::records::groups::{self, Group, GroupItem, SetAsideCause};
use crate::domain::health::CheckpointKind;
use crate::domain::retention;
use crate::sys::{network_fs, reading};

/// What became of one set-aside checkpoint.
pub struct Reclaimed {
    /// The group that held the checkpoint.
    pub group: Group,
    pub item: GroupItem,
    /// Why the checkpoint was kept, or `None` if it was deleted.
    pub kept: Option<KeptBecause>,
}

/// Why a set-aside checkpoint is not deleted.
#[derive(Clone, Copy, PartialEq)]
pub enum KeptBecause {
    Pinned,
    /// The checkpoint folder has no good checkpoint, so this one may be the last that can be used.
    NoOtherGoodCheckpoint,
}

/// Deletes every set-aside checkpoint that need not be kept. Without `hash_options` it is a dry run, which hashes
/// and changes nothing.
pub fn reclaim(
    folder: &CheckpointFolder,
    activity: &JobActivity,
    hash_options: Option<HashOptions<'_>>,
) -> Result<Vec<Reclaimed>> {
    if hash_options.is_some() {
        rollback::finish_interrupted_undo(folder)?;
    }
    if groups::manifests(folder)?.is_empty() && trash::contents(folder)?.is_empty() {
        return Ok(Vec::new());
    }
    let mut catalog = Catalog::read(folder, activity)?;
    catalog.entries.retain(|entry| entry.dir.step > 0 && entry.dir.kind == CheckpointKind::Persistent);
    match hash_options {
        Some(hash_options) => {
            let anchor = prune::verify_anchor(folder, &mut catalog, hash_options)?;
            delete(folder, anchor.as_deref())
        }
        None => {
            let anchor =
                retention::newest_good(&catalog.facts()).map(|index| catalog.entries[index].dir.path.as_path());
            dry_run(folder, anchor)
        }
    }
}

fn dry_run(folder: &CheckpointFolder, anchor: Option<&Path>) -> Result<Vec<Reclaimed>> {
    let mut outcomes = Vec::new();
    for group in groups::list_groups(folder)? {
        for item in &group.items {
            outcomes.push(decide(&group, item, anchor)?);
        }
    }
    Ok(outcomes)
}

fn delete(folder: &CheckpointFolder, anchor: Option<&Path>) -> Result<Vec<Reclaimed>> {
    let lock = folder.lock()?;
    let mut outcomes = Vec::new();
    for group in groups::list_groups(folder)? {
        aside::finish_moves(folder, &lock, &group)?;
        for item in &group.items {
            let outcome = decide(&group, item, anchor)?;
            if outcome.kept.is_none() {
                trash::put(folder, &lock, &group.path_of(item), "aside")?;
            }
            outcomes.push(outcome);
        }
    }
    remove_remaining_parts(folder, &lock, &outcomes)?;
    let errors = trash::empty(folder, lock)?;
    if !errors.is_empty() {
        bail!("{}", errors.iter().map(|error| format!("{error:#}")).collect::<Vec<_>>().join("\n"));
    }
    Ok(outcomes)
}

/// Decides whether to keep one checkpoint. `anchor` is the newest good checkpoint in the checkpoint folder.
fn decide(group: &Group, item: &GroupItem, anchor: Option<&Path>) -> Result<Reclaimed> {
    let is_intact = item.problem.is_none() || group.cause == SetAsideCause::Suspect;
    // If there is nothing better, a damaged checkpoint whose weights were all written may be worth repairing.
    let may_be_usable =
        is_intact || reading::symlink_metadata(&group.path_of(item).join(METADATA)).exists() != Ok(false);
    let may_be_the_last = may_be_usable && !anchor.map_or(Ok(false), network_fs::exists)?;
    let kept = if group.is_pinned(item)? {
        Some(KeptBecause::Pinned)
    } else if may_be_the_last {
        Some(KeptBecause::NoOtherGoodCheckpoint)
    } else {
        None
    };
    Ok(Reclaimed { group: group.clone(), item: item.clone(), kept })
}

/// Moves the loader state and the records of deleted checkpoints to the trash, and removes empty groups. This comes
/// second, so that a crash never leaves a checkpoint that could be put back without those parts.
fn remove_remaining_parts(folder: &CheckpointFolder, lock: &Lock, outcomes: &[Reclaimed]) -> Result<()> {
    for group in groups::manifests(folder)? {
        for item in &group.items {
            let path = group.path_of(item);
            let was_kept =
                outcomes.iter().any(|outcome| outcome.kept.is_some() && outcome.group.path_of(&outcome.item) == path);
            if was_kept || group.holds(item)? {
                continue;
            }
            // The first part is the checkpoint itself, which may be deleted only after its pin has been checked.
            for part in group.parts(folder, item).iter().skip(1) {
                trash::put(folder, lock, &part.in_group, "aside")?;
            }
        }
        aside::close(&group)?;
    }
    Ok(())
}
