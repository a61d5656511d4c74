//! Moving the resume point, and moving it back. The caller holds the owner record, so no job is running.

use std::collections::HashMap;

use anyhow::{Context, Result, anyhow, bail};

use super::aside::{self, Batch, Cause};
use super::catalog::{Catalog, JobActivity};
use super::checksums::{self, Pass, Verdict};
use super::folder::{CheckpointFolder, Lock};
use super::hash::HashOptions;
use super::loss_history::LossHistory;
use super::{examination, trackers};
use crate::domain::health::{CatalogEntry, CheckpointDir, CheckpointKind, Flaw, Health};
use crate::domain::resume::{self, Need};
use crate::domain::run::Checkpoint;
use crate::sys::network_fs;

pub struct Moved {
    /// What the next launch resumes from.
    pub checkpoint: Option<Checkpoint>,
    pub set_aside: Option<Batch>,
    pub put_back: Option<Batch>,
}

/// Why a job should not resume from it. An error means that nobody can tell.
pub(super) fn objection(
    folder: &CheckpointFolder,
    entry: &CatalogEntry,
    hash_options: HashOptions<'_>,
) -> Result<Option<String>> {
    let path = entry.found.path.display();
    match (resume::objection(entry, &HashMap::new()), &entry.flaw) {
        (Ok(objection), _) => return Ok(objection),
        (Err(Need::Comparison), _) => {}
        (Err(Need::Answer), Some(flaw @ (Flaw::Unknown { .. } | Flaw::Unreadable(_)))) => {
            let cause =
                crate::checkpoint::flaw::failed_read(flaw).map_or_else(|| anyhow!("{flaw}"), anyhow::Error::new);
            return Err(cause.context(format!("{path} cannot be checked")));
        }
        (Err(Need::Answer), _) => bail!("{path} is being written; wait for that to finish, or stop it"),
    }
    match checksums::deep_pass(folder, &entry.found, Pass::Compare, hash_options)? {
        Verdict::Intact | Verdict::Recorded => Ok(None),
        Verdict::Damaged(why) => Ok(Some(why)),
        Verdict::Changing => bail!("{path} changed while it was being checked; stop what writes to it, and try again"),
    }
}

pub fn to_step(folder: &CheckpointFolder, step: u64, hash_options: HashOptions<'_>) -> Result<Moved> {
    finish_an_undo(folder)?;
    let activity = JobActivity::default();
    let catalog = Catalog::read(folder, &activity)?;
    let lasting = || catalog.entries.iter().filter(|entry| entry.found.kind != CheckpointKind::NonPersistent);
    let choices = || {
        let complete = lasting().filter(|entry| entry.facts.health == Health::Complete && entry.found.step != step);
        let mut steps: Vec<u64> = complete.map(|entry| entry.found.step).collect();
        steps.sort_by_key(|other| other.abs_diff(step));
        steps.truncate(5);
        steps.sort_unstable();
        match steps.is_empty() {
            true => "There is no other; see `trainctl checkpoints list --set-aside`".to_owned(),
            false => format!("The nearest complete ones: {}", crate::text::steps(&steps)),
        }
    };
    let Some(target) = lasting().rfind(|entry| entry.found.step == step) else {
        bail!("{} has no persistent checkpoint of step {step}. {}", folder.dir.display(), choices());
    };
    if let Some(why) = objection(folder, target, hash_options)? {
        bail!("the checkpoint of step {step} is not good: {why}. {}", choices());
    }

    let lock = folder.lock()?;
    // A prune may have run while the target was being read.
    let catalog = Catalog::read_twice(folder, &activity)?;
    if !catalog.lists(&target.found.path) {
        bail!("{} was removed while it was being checked; try again", target.found.path.display());
    }
    let later: Vec<&CatalogEntry> =
        catalog.entries.iter().filter(|entry| entry.found.step > step && entry.is_recognised()).collect();
    // The trackers first: after a crash, a launch sets aside what lies past them.
    let point_at = |found| trackers::point_at(folder, &lock, CheckpointKind::Persistent, Some(found));
    point_at(&target.found)?;
    let before = catalog.persistent.by_text.map(|index| &catalog.entries[index].found);
    let (set_aside, _) = aside::set_aside(folder, &lock, &catalog, &later, Cause::Rollback, Some(step))
        .inspect_err(|_| drop(before.filter(|found| network_fs::exists(&found.path) == Ok(true)).map(point_at)))?;
    point_trackers(folder, &lock, Some(&target.found), None)?;
    Ok(Moved { checkpoint: target.found.checkpoint(), set_aside, put_back: None })
}

/// Puts a batch back: the given one, else the last that a launch did not set aside as damaged.
pub fn undo(folder: &CheckpointFolder, number: Option<u64>) -> Result<Moved> {
    if let Some(moved) = finish_an_undo(folder)?
        && number.is_none_or(|number| moved.put_back.iter().any(|batch| batch.number == number))
    {
        return Ok(moved);
    }
    let wanted = |batch: &Batch| number.map_or(batch.cause != Cause::Damaged, |number| batch.number == number);
    let find = || {
        let batch = aside::batches(folder)?.into_iter().rfind(wanted);
        batch.context("there is nothing to undo; `trainctl checkpoints list --set-aside` shows what can be put back")
    };
    find()?;
    let lock = folder.lock()?;
    let batch = find()?;
    batch.complete(folder, &lock)?;
    let catalog = Catalog::read_twice(folder, &JobActivity::default())?;
    // What was saved since belongs to another branch, and the two must not mix.
    let is_in_the_way = |entry: &&CatalogEntry| {
        batch.cause != Cause::Damaged && entry.found.step > batch.base.unwrap_or(0) && entry.is_recognised()
            || batch.items.iter().any(|item| (item.step, item.kind) == (entry.found.step, entry.found.kind))
    };
    let in_the_way: Vec<&CatalogEntry> = catalog.entries.iter().filter(is_in_the_way).collect();
    // Damaged ones come back into the present branch, whose notes stay.
    let base =
        if batch.cause == Cause::Damaged { catalog.entries.last().map(|last| last.found.step) } else { batch.base };
    let (set_aside, ledger) = aside::set_aside(folder, &lock, &catalog, &in_the_way, Cause::Undo, base)?;
    Ok(Moved { set_aside, ..put_back(folder, &lock, batch, ledger)? })
}

/// For one that a crash cut short.
pub(super) fn finish_an_undo(folder: &CheckpointFolder) -> Result<Option<Moved>> {
    let finish = |batch| put_back(folder, &folder.lock()?, batch, LossHistory::read(folder, &JobActivity::default())?);
    aside::half_put_back(folder)?.map(finish).transpose()
}

fn put_back(folder: &CheckpointFolder, lock: &Lock, batch: Batch, mut ledger: LossHistory) -> Result<Moved> {
    batch.put_back(folder, lock, &mut ledger)?;
    let catalog = Catalog::read_twice(folder, &JobActivity::default())?;
    let unfit = |entry: &CatalogEntry| {
        batch.cause != Cause::Suspect
            && batch.items.iter().any(|item| item.step == entry.found.step && item.problem.is_some())
    };
    let is_resumable = |entry: &&CatalogEntry| {
        entry.found.kind != CheckpointKind::NonPersistent && entry.flaw.is_none() && !unfit(entry)
    };
    let target = catalog.entries.iter().rfind(is_resumable).map(|entry| &entry.found);
    let later = catalog.entries.iter().filter(|entry| Some(entry.found.step) > target.map(|found| found.step));
    // The trackers would leave behind one that may well be good. The batch stays marked, for a later try to finish.
    if let Some(unknown) =
        later.filter(|entry| !unfit(entry)).find_map(|entry| crate::checkpoint::flaw::failed_read(entry.flaw.as_ref()?))
        && folder.is_on_a_network()
    {
        return Err(unknown.into());
    }
    // With none, the trackers stay as they are, for the next launch to refuse.
    target.map_or(Ok(()), |target| point_trackers(folder, lock, Some(target), None))?;
    batch.close()?;
    Ok(Moved { checkpoint: target.and_then(CheckpointDir::checkpoint), set_aside: None, put_back: Some(batch) })
}

/// Call once all that is unfit has been set aside. With no `non_persistent` one given, those trackers get the newest
/// of theirs that is left.
pub(super) fn point_trackers(
    folder: &CheckpointFolder,
    lock: &Lock,
    persistent: Option<&CheckpointDir>,
    non_persistent: Option<&CheckpointDir>,
) -> Result<()> {
    if folder.has_non_persistent()? {
        let target = non_persistent.map_or_else(|| newest_non_persistent(folder), |found| Ok(Some(found.clone())))?;
        trackers::point_at(folder, lock, CheckpointKind::NonPersistent, target.as_ref())?;
    }
    trackers::point_at(folder, lock, CheckpointKind::Persistent, persistent)
}

fn newest_non_persistent(folder: &CheckpointFolder) -> Result<Option<CheckpointDir>> {
    for found in folder.list_all()?.found.into_iter().rev().filter(|found| found.kind == CheckpointKind::NonPersistent)
    {
        match examination::examine(folder, &found, None).flaw() {
            None => return Ok(Some(found)),
            Some(flaw) => crate::checkpoint::flaw::failed_read(&flaw).map_or(Ok(()), Err)?,
        }
    }
    Ok(None)
}
