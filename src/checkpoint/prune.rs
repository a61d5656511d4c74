//! Carries out the retention policy, for the supervisor and for cron alike.

use std::collections::HashSet;
use std::fs;
use std::path::PathBuf;

use anyhow::Result;

use super::catalog::{Activity, Catalog, Entry};
use super::checksums::{self, Pass, Verdict};
use super::folder::{self, Folder, Lock};
use super::hash::Effort;
use super::inventory::Inventory;
use super::trackers::Trackers;
use super::{pins, trash};
use crate::config::Checkpoints;
use crate::retention::{self, Decision, Health};

pub struct Pruned {
    pub catalog: Catalog,
    /// One for each entry of the catalog.
    pub decisions: Vec<Decision>,
    pub errors: Vec<String>,
}

impl Pruned {
    pub fn kept(&self) -> impl Iterator<Item = &Entry> {
        self.catalog.entries.iter().zip(&self.decisions).filter(|(_, decision)| decision.keep).map(|(entry, _)| entry)
    }
    pub fn removed(&self) -> impl Iterator<Item = &Entry> {
        self.catalog.entries.iter().zip(&self.decisions).filter(|(_, decision)| !decision.keep).map(|(entry, _)| entry)
    }
}

/// What [`prune`] would do, unless it finds changed bytes.
pub fn dry_run(folder: &Folder, activity: &Activity, policy: &Checkpoints) -> Result<Pruned> {
    Ok(decide(Catalog::read(folder, activity)?, policy))
}

/// The folder as a prune has left it that ended in `error`.
pub fn failed(folder: &Folder, activity: &Activity, error: &anyhow::Error) -> Result<Pruned> {
    let catalog = Catalog::read(folder, activity)?;
    let decisions = vec![Decision::postponed(); catalog.entries.len()];
    Ok(Pruned { catalog, decisions, errors: vec![format!("{error:#}")] })
}

fn decide(catalog: Catalog, policy: &Checkpoints) -> Pruned {
    let decisions = retention::plan(&catalog.facts(), policy, catalog.bad_loss());
    Pruned { catalog, decisions, errors: Vec::new() }
}

pub fn prune(folder: &Folder, activity: &Activity, policy: &Checkpoints, effort: Effort<'_>) -> Result<Pruned> {
    let mut first = dry_run(folder, activity, policy)?;
    let mut anchor = None;
    if first.removed().next().is_some() {
        anchor = prove_anchor(folder, &mut first.catalog, effort)?;
        first = decide(first.catalog, policy);
    }
    if first.removed().next().is_none() && trash::contents(folder)?.is_empty() {
        return Ok(first);
    }

    // Hashing takes long, so all is looked at again. Only what both looks agree on goes.
    let lock = folder.lock()?;
    effort.go_on()?;
    let mut pruned = dry_run(folder, activity, policy)?;
    let doomed: HashSet<_> = first.removed().map(|entry| (&entry.found.path, entry.saved_at)).collect();
    let trackers = pruned.catalog.persistent.trackers.clone();
    for (entry, decision) in
        pruned.catalog.entries.iter().zip(&mut pruned.decisions).filter(|(_, decision)| !decision.keep)
    {
        // A lock on a shared file system may hold for this host alone.
        let unchanged = doomed.contains(&(&entry.found.path, entry.saved_at))
            && anchor.as_ref().is_some_and(|anchor| anchor.exists())
            && !pins::path(folder, &entry.found.key()).exists()
            && has_not_gone_back(folder, &trackers);
        let thrown = unchanged.then(|| trash::throw_checkpoint(folder, &lock, &entry.found));
        if let Some(Err(error)) = &thrown {
            pruned.errors.push(format!("{error:#}"));
        }
        if !matches!(thrown, Some(Ok(true))) {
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
pub(super) fn prove_anchor(folder: &Folder, catalog: &mut Catalog, effort: Effort<'_>) -> Result<Option<PathBuf>> {
    while let Some(index) = retention::anchor(&catalog.facts()) {
        let entry = &mut catalog.entries[index];
        let verdict = entry.has_checksums.then(|| checksums::deep_pass(folder, &entry.found, Pass::Compare, effort));
        match verdict.transpose()? {
            Some(Verdict::Damaged(why)) => (entry.facts.health, entry.problem) = (Health::Corrupt, Some(why)),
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

fn has_not_gone_back(folder: &Folder, before: &Trackers) -> bool {
    let now = if folder.layout.tracked { Trackers::read(&folder.dir) } else { Ok(Trackers::default()) };
    now.is_ok_and(|now| now == *before || now.text_step() > before.text_step())
}

fn forget_the_gone(folder: &Folder, _: &Lock, pruned: &Pruned) {
    let kept: HashSet<PathBuf> = pruned.kept().map(|entry| checksums::path(folder, &entry.found.key())).collect();
    let home = folder.state_dir.join(checksums::FOLDER);
    let records = folder::names_in(&home).unwrap_or_default().into_iter().filter(|name| name.ends_with(".json"));
    for stale in records.map(|name| home.join(name)).filter(|record| !kept.is_empty() && !kept.contains(record)) {
        let _ = fs::remove_file(stale);
    }
}
