//! Carries out the retention policy, for the supervisor and for cron alike.

use std::collections::HashSet;
use std::fs;
use std::path::PathBuf;

use anyhow::Result;

use super::catalog::{Catalog, JobActivity};
use super::checksums::{self, Pass, Verdict};
use super::folder::{CheckpointFolder, Lock};
use super::hash::HashOptions;
use super::inventory::Inventory;
use super::trackers::Trackers;
use super::{pins, trash};
use crate::config::CheckpointsConfig;
use crate::domain::health::{CatalogEntry, Flaw, Health};
use crate::domain::retention::{self, Decision};
use crate::sys::network_fs;
use crate::sys::reading::{self, Unknown};

pub struct Pruned {
    pub catalog: Catalog,
    /// One for each entry of the catalog.
    pub decisions: Vec<Decision>,
    pub errors: Vec<anyhow::Error>,
}

impl Pruned {
    pub fn kept(&self) -> impl Iterator<Item = &CatalogEntry> {
        self.catalog.entries.iter().zip(&self.decisions).filter(|(_, decision)| decision.keep).map(|(entry, _)| entry)
    }
    pub fn removed(&self) -> impl Iterator<Item = &CatalogEntry> {
        self.catalog.entries.iter().zip(&self.decisions).filter(|(_, decision)| !decision.keep).map(|(entry, _)| entry)
    }
}

/// What [`prune`] would do, unless it finds changed bytes.
pub fn dry_run(folder: &CheckpointFolder, activity: &JobActivity, policy: &CheckpointsConfig) -> Result<Pruned> {
    let catalog = Catalog::read(folder, activity)?;
    catalog.unknown.clone().filter(|_| folder.is_on_a_network()).map_or(Ok(()), Err)?;
    Ok(decide(folder, catalog, policy))
}

/// The folder as a prune has left it that ended in `error`.
pub fn failed(folder: &CheckpointFolder, activity: &JobActivity, error: anyhow::Error) -> Result<Pruned> {
    let catalog = Catalog::read(folder, activity)?;
    let decisions = vec![Decision::postponed(); catalog.entries.len()];
    Ok(Pruned { catalog, decisions, errors: vec![error] })
}

fn decide(folder: &CheckpointFolder, catalog: Catalog, policy: &CheckpointsConfig) -> Pruned {
    let plan = if folder.is_on_a_network() { retention::plan_in_doubt } else { retention::plan };
    let decisions = plan(&catalog.facts(), policy, catalog.bad_loss());
    Pruned { catalog, decisions, errors: Vec::new() }
}

pub fn prune(
    folder: &CheckpointFolder,
    activity: &JobActivity,
    policy: &CheckpointsConfig,
    hash_options: HashOptions<'_>,
) -> Result<Pruned> {
    let mut first = dry_run(folder, activity, policy)?;
    let mut anchor = None;
    if first.removed().next().is_some() {
        anchor = prove_anchor(folder, &mut first.catalog, hash_options)?;
        first = decide(folder, first.catalog, policy);
    }
    if first.removed().next().is_none() && trash::contents(folder)?.is_empty() {
        return Ok(first);
    }

    // Hashing takes long, so all is looked at again. Only what both looks agree on goes.
    if folder.is_on_a_network() {
        hash_options.pause(network_fs::PAUSE)?;
    }
    let lock = folder.lock()?;
    hash_options.go_on()?;
    let mut pruned = dry_run(folder, activity, policy)?;
    let doomed: HashSet<_> = first.removed().map(|entry| (&entry.found.path, entry.saved_at)).collect();
    let trackers = pruned.catalog.trackers.clone();
    for (entry, decision) in
        pruned.catalog.entries.iter().zip(&mut pruned.decisions).filter(|(_, decision)| !decision.keep)
    {
        // A lock on a shared file system may hold for this host alone.
        let throw = || {
            let is_unchanged = doomed.contains(&(&entry.found.path, entry.saved_at))
                && anchor.as_deref().map_or(Ok(false), network_fs::exists)?
                && !reading::entry(&pins::path(folder, &entry.found.key())).exists()?
                && has_not_gone_back(folder, &trackers)?;
            anyhow::Ok(is_unchanged && trash::throw_checkpoint(folder, &lock, &entry.found)?)
        };
        if throw().map_err(|error| pruned.errors.push(error)) != Ok(true) {
            *decision = Decision::postponed();
        }
    }
    forget_the_gone(folder, &lock, &pruned);
    let thrown = trash::gather(folder, &lock)?;
    drop(lock);
    pruned.errors.extend(trash::delete(folder, &thrown));
    Ok(pruned)
}

/// Reads the newest good checkpoint against its checksums, going back until one holds, and makes sure that it is on
/// the disk. Those that fail become corrupt in `catalog`.
pub(super) fn prove_anchor(
    folder: &CheckpointFolder,
    catalog: &mut Catalog,
    hash_options: HashOptions<'_>,
) -> Result<Option<PathBuf>> {
    while let Some(index) = retention::anchor(&catalog.facts()) {
        let entry = &mut catalog.entries[index];
        let verdict =
            entry.has_checksums.then(|| checksums::deep_pass(folder, &entry.found, Pass::Compare, hash_options));
        match verdict.transpose()? {
            Some(Verdict::Damaged(why)) => {
                (entry.facts.health, entry.flaw) = (Health::Corrupt, Some(Flaw::Damaged(why)))
            }
            Some(Verdict::Changing) => entry.facts.health = Health::Writing,
            None | Some(Verdict::Intact | Verdict::Recorded) => {
                for file in Inventory::of(&entry.found).map(|inventory| inventory.files).unwrap_or_default() {
                    // Best effort: the file may be for the job's user alone.
                    let _ = fs::File::open(file.path).and_then(|file| file.sync_data());
                }
                return Ok(Some(entry.found.path.clone()));
            }
        }
    }
    Ok(None)
}

fn has_not_gone_back(folder: &CheckpointFolder, before: &Trackers) -> Result<bool, Unknown> {
    let now = if folder.layout.tracked { Trackers::read(&folder.dir)? } else { Trackers::default() };
    Ok(now == *before || now.text_step() > before.text_step())
}

/// Removes checksums that have no checkpoint. A network file system's listing may hide one, so there they only go with
/// those that this prune has removed.
fn forget_the_gone(folder: &CheckpointFolder, _: &Lock, pruned: &Pruned) {
    let kept: HashSet<String> = pruned.kept().map(|entry| entry.found.key()).collect();
    let candidates = match folder.is_on_a_network() {
        true => pruned.removed().map(|entry| entry.found.key()).collect(),
        false => checksums::keys(folder).unwrap_or_default(),
    };
    for stale in candidates.iter().filter(|key| !kept.is_empty() && !kept.contains(*key)) {
        let _ = fs::remove_file(checksums::path(folder, stale));
    }
}
