//! Deletes the checkpoints that were set aside.

use anyhow::{Result, bail};

use super::aside::{self, Batch, Cause, Item};
use super::catalog::{Catalog, JobActivity};
use super::folder::CheckpointFolder;
use super::hash::HashOptions;
use super::prune::prove_anchor;
use super::shards::METADATA;
use super::{rollback, trash};
use crate::domain::health::CheckpointKind;
use crate::domain::retention::{self};
use crate::sys::{network_fs, reading};

/// A checkpoint that was set aside, and why it stays if it does.
pub struct Reclaimed {
    pub batch: Batch,
    pub item: Item,
    pub kept: Option<Kept>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Kept {
    Pinned,
    /// The folder has no good checkpoint, so this may be the last.
    NoOtherGoodOne,
}

/// With no `effort` it only says what it would do.
pub fn reclaim(
    folder: &CheckpointFolder,
    activity: &JobActivity,
    hash_options: Option<HashOptions<'_>>,
) -> Result<Vec<Reclaimed>> {
    hash_options.map(|_| rollback::finish_an_undo(folder)).transpose()?;
    if aside::as_they_were_made(folder)?.is_empty() && trash::contents(folder)?.is_empty() {
        return Ok(Vec::new());
    }
    let mut catalog = Catalog::read(folder, activity)?;
    catalog.entries.retain(|entry| entry.found.step > 0 && entry.found.kind == CheckpointKind::Persistent);
    let anchor = match hash_options {
        Some(hash_options) => prove_anchor(folder, &mut catalog, hash_options)?,
        None => retention::anchor(&catalog.facts()).map(|index| catalog.entries[index].found.path.clone()),
    };
    let lock = hash_options.map(|_| folder.lock()).transpose()?;
    let mut outcome = Vec::new();
    for batch in aside::batches(folder)? {
        lock.iter().try_for_each(|lock| batch.complete(folder, lock))?;
        for item in &batch.items {
            // With nothing better, a damaged one may be worth mending.
            let is_whole = item.problem.is_none() || batch.cause == Cause::Suspect;
            let has_weights = is_whole || reading::entry(&batch.path_of(item).join(METADATA)).exists() != Ok(false);
            let is_needed = has_weights && !anchor.as_deref().map_or(Ok(false), network_fs::exists)?;
            let kept = batch.is_pinned(item)?.then_some(Kept::Pinned).or(is_needed.then_some(Kept::NoOtherGoodOne));
            if let Some(lock) = lock.as_ref().filter(|_| kept.is_none()) {
                trash::throw(folder, lock, &batch.path_of(item), "aside")?;
            }
            outcome.push(Reclaimed { batch: batch.clone(), item: item.clone(), kept });
        }
    }
    let Some(lock) = lock else { return Ok(outcome) };
    // The rest of each goes second, so that a crash leaves none on offer without it.
    for batch in aside::as_they_were_made(folder)? {
        for item in &batch.items {
            // The checkpoint itself is only ever thrown above, where its pin is asked for.
            let mut rest = batch.parts(folder, item).into_iter().skip(1).map(|(_, part)| part);
            let was_kept = |one: &Reclaimed| one.kept.is_some() && one.batch.path_of(&one.item) == batch.path_of(item);
            if !outcome.iter().any(was_kept) && !batch.holds(item)? {
                rest.try_for_each(|part| trash::throw(folder, &lock, &part, "aside").map(drop))?;
            }
        }
        batch.close()?;
    }
    let thrown = trash::gather(folder, &lock)?;
    drop(lock);
    match trash::delete(folder, &thrown).as_slice() {
        [] => Ok(outcome),
        errors => bail!("{}", errors.iter().map(|error| format!("{error:#}")).collect::<Vec<_>>().join("\n")),
    }
}
