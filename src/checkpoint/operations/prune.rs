//! Deletes the checkpoints that the retention policy does not keep. The supervisor and `trainctl prune` both use this.
//!
//! Nothing is deleted unless there is an *anchor*: the newest good checkpoint, which is always kept, and which has just
//! been compared with its checksums if it has any.

use std::collections::HashSet;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Result;

use super::checksums::{self, HashMode, HashOutcome};
use super::trash;
use crate::checkpoint::activity::JobActivity;
use crate::checkpoint::catalog::Catalog;
use crate::checkpoint::folder::{CheckpointFolder, Lock};
use crate::checkpoint::inspect::hash::HashOptions;
use crate::checkpoint::inspect::inventory::Inventory;
use crate::checkpoint::records;
use crate::checkpoint::trackers::Trackers;
use crate::config::CheckpointsConfig;
use crate::domain::health::{CatalogEntry, CheckpointDir, Flaw, Health};
use crate::domain::retention::{self, Decision};
use crate::sys::network_fs;
use crate::sys::reading::{self, ReadError};

/// What a prune did, or what a dry run would do.
pub struct Pruned {
    /// The checkpoints as they were before anything was removed.
    pub catalog: Catalog,
    /// One decision for each entry of the catalog, in the same order.
    pub decisions: Vec<Decision>,
    /// The failures to move or delete individual checkpoints.
    pub errors: Vec<anyhow::Error>,
}

impl Pruned {
    pub fn kept(&self) -> impl Iterator<Item = &CatalogEntry> {
        self.catalog.entries.iter().zip(&self.decisions).filter(|(_, decision)| decision.keep).map(|(entry, _)| entry)
    }

    pub fn removed(&self) -> impl Iterator<Item = &CatalogEntry> {
        self.catalog.entries.iter().zip(&self.decisions).filter(|(_, decision)| !decision.keep).map(|(entry, _)| entry)
    }

    /// Whether any checkpoint was removed.
    pub(in crate::checkpoint) fn removes_any(&self) -> bool {
        self.removed().next().is_some()
    }
}

/// Returns what [`prune`] would do, unless hashing showed the anchor to be corrupt.
pub fn dry_run(folder: &CheckpointFolder, activity: &JobActivity, policy: &CheckpointsConfig) -> Result<Pruned> {
    let catalog = Catalog::read(folder, activity)?;
    if let Some(error) = &catalog.tracker_read_error
        && folder.is_on_a_network()
    {
        return Err(error.clone().into());
    }
    Ok(decide(folder, catalog, policy))
}

/// Describes the folder after a prune has failed with `error`. Every checkpoint that is left counts as kept.
pub(in crate::checkpoint) fn after_failure(
    folder: &CheckpointFolder,
    activity: &JobActivity,
    error: anyhow::Error,
) -> Result<Pruned> {
    let catalog = Catalog::read(folder, activity)?;
    let decisions = vec![Decision::postponed(); catalog.entries.len()];
    Ok(Pruned { catalog, decisions, errors: vec![error] })
}

fn decide(folder: &CheckpointFolder, catalog: Catalog, policy: &CheckpointsConfig) -> Pruned {
    let plan = if folder.is_on_a_network() { retention::plan_if_reads_may_be_wrong } else { retention::plan };
    let decisions = plan(&catalog.facts(), policy, catalog.bad_loss());
    Pruned { catalog, decisions, errors: Vec::new() }
}

/// Applies the policy, and empties the trash.
///
/// It plans twice: once without the lock, after which it verifies the anchor, and again with the lock, because hashing
/// takes a long time. A checkpoint is removed only if both plans remove it.
pub fn prune(
    folder: &CheckpointFolder,
    activity: &JobActivity,
    policy: &CheckpointsConfig,
    hash_options: HashOptions<'_>,
) -> Result<Pruned> {
    let mut first_plan = dry_run(folder, activity, policy)?;
    let mut anchor = None;
    if first_plan.removes_any() {
        anchor = verify_anchor(folder, &mut first_plan.catalog, hash_options)?;
        first_plan = decide(folder, first_plan.catalog, policy);
    }
    if !first_plan.removes_any() && trash::contents(folder)?.is_empty() {
        return Ok(first_plan);
    }

    if folder.is_on_a_network() {
        // Let the client's cache expire, so that the second plan does not rest on the same answers.
        hash_options.sleep(network_fs::CACHE_EXPIRY)?;
    }
    let lock = folder.lock()?;
    hash_options.check_cancelled()?;
    let mut pruned = dry_run(folder, activity, policy)?;
    // The time tells a checkpoint from a new save of the same step.
    let in_first_plan: HashSet<_> = first_plan.removed().map(|entry| (&entry.dir.path, entry.saved_at)).collect();
    for (entry, decision) in pruned.catalog.entries.iter().zip(&mut pruned.decisions) {
        if decision.keep {
            continue;
        }
        let was_removed = if in_first_plan.contains(&(&entry.dir.path, entry.saved_at)) {
            remove_if_still_safe(folder, &lock, &entry.dir, anchor.as_deref(), &pruned.catalog.trackers)
        } else {
            Ok(false)
        };
        match was_removed {
            Ok(true) => {}
            Ok(false) => *decision = Decision::postponed(),
            Err(error) => {
                pruned.errors.push(error);
                *decision = Decision::postponed();
            }
        }
    }
    remove_stale_checksums(folder, &lock, &pruned);
    pruned.errors.extend(trash::empty(folder, lock)?);
    Ok(pruned)
}

/// Moves a checkpoint to the trash, and returns whether it did.
///
/// On a shared file system the lock may exclude only processes on this host. So this first checks that nobody has
/// removed the anchor, pinned the checkpoint, or rolled the run back since `trackers` was read.
fn remove_if_still_safe(
    folder: &CheckpointFolder,
    lock: &Lock,
    checkpoint: &CheckpointDir,
    anchor: Option<&Path>,
    trackers: &Trackers,
) -> Result<bool> {
    let Some(anchor) = anchor else { return Ok(false) };
    let is_safe = network_fs::exists(anchor)?
        && !reading::symlink_metadata(&records::pins::path(folder, &checkpoint.key())).exists()?
        && trackers_are_same_or_newer(folder, trackers)?;
    if !is_safe {
        return Ok(false);
    }
    trash::put_checkpoint(folder, lock, checkpoint)
}

fn trackers_are_same_or_newer(folder: &CheckpointFolder, before: &Trackers) -> Result<bool, ReadError> {
    let now = if folder.layout.has_trackers() { Trackers::read(&folder.dir)? } else { Trackers::default() };
    Ok(now == *before || now.text_step() > before.text_step())
}

/// Finds the newest good checkpoint that matches its checksums or has none, flushes it to the disk, and returns its
/// path. Newer checkpoints that fail the comparison are marked in `catalog`.
pub(super) fn verify_anchor(
    folder: &CheckpointFolder,
    catalog: &mut Catalog,
    hash_options: HashOptions<'_>,
) -> Result<Option<PathBuf>> {
    while let Some(index) = retention::newest_good(&catalog.facts()) {
        let entry = &mut catalog.entries[index];
        if entry.has_checksums {
            match checksums::hash_checkpoint(folder, &entry.dir, HashMode::Compare, hash_options)? {
                HashOutcome::Intact | HashOutcome::Recorded => {}
                HashOutcome::Damaged(why) => {
                    entry.facts.health = Health::Corrupt;
                    entry.flaw = Some(Flaw::Damaged(why));
                    continue;
                }
                HashOutcome::Changing => {
                    entry.facts.health = Health::Writing;
                    continue;
                }
            }
        }
        flush_to_disk(&entry.dir);
        return Ok(Some(entry.dir.path.clone()));
    }
    Ok(None)
}

/// Errors are ignored, because the files may be readable only by the job's user.
fn flush_to_disk(checkpoint: &CheckpointDir) {
    let Ok(inventory) = Inventory::of(checkpoint) else { return };
    for file in inventory.files {
        let _ = fs::File::open(file.path).and_then(|file| file.sync_data());
    }
}

/// Removes the checksums of checkpoints that no longer exist. A listing on a network file system may omit a checkpoint,
/// so there it removes only the checksums of those that this prune has removed.
fn remove_stale_checksums(folder: &CheckpointFolder, _: &Lock, pruned: &Pruned) {
    let kept: HashSet<String> = pruned.kept().map(|entry| entry.dir.key()).collect();
    let candidates = if folder.is_on_a_network() {
        pruned.removed().map(|entry| entry.dir.key()).collect()
    } else {
        records::checksums::keys(folder).unwrap_or_default()
    };
    // A folder with no checkpoint at all may be a missing mount.
    if kept.is_empty() {
        return;
    }
    for key in candidates.iter().filter(|key| !kept.contains(*key)) {
        let _ = fs::remove_file(records::checksums::path(folder, key));
    }
}
