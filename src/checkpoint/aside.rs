//! Checkpoints that are out of the trainer's sight but not deleted, in batches that can be put back.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::catalog::Catalog;
use super::folder::{self, CheckpointFolder, Lock};
use super::loss_history::{LossHistory, Notes};
use super::{checksums, moves, pins};
use crate::domain::health::{CatalogEntry, CheckpointKind};
use crate::sys::paths::stays_inside;
use crate::sys::reading::{self, Unknown};
use crate::sys::{files, network_fs};

const FOLDER: &str = "set-aside";
const MANIFEST: &str = "batch.json";
/// In a batch from when its places are free until the trackers name what it held.
const PUTTING_BACK: &str = "putting-back";

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Cause {
    Rollback,
    Fresh,
    /// A launch found good ones past what both trackers name.
    Abandoned,
    /// A launch found them unfit to resume from.
    Damaged,
    /// They are whole, and a launch held a NaN or a failure against them.
    Suspect,
    /// They were in the way of a batch that was put back.
    Undo,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Batch {
    #[serde(skip)]
    pub number: u64,
    #[serde(skip)]
    pub path: PathBuf,
    pub at: Timestamp,
    pub cause: Cause,
    /// The step that the run went on from. `None` for step 0.
    pub base: Option<u64>,
    pub items: Vec<Item>,
    notes: Notes,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Item {
    pub step: u64,
    pub kind: CheckpointKind,
    pub bytes: u64,
    pub problem: Option<String>,
    key: String,
    /// Within the checkpoint folder: the checkpoint, then its loader state.
    places: Vec<PathBuf>,
}

impl Batch {
    pub fn path_of(&self, item: &Item) -> PathBuf {
        self.path.join(&item.key)
    }

    fn pin_of(&self, item: &Item) -> PathBuf {
        self.path.join(format!("{}.pin", item.key))
    }

    pub fn is_pinned(&self, item: &Item) -> Result<bool, Unknown> {
        is_there(&self.pin_of(item))
    }

    pub(super) fn holds(&self, item: &Item) -> Result<bool, Unknown> {
        is_there(&self.path_of(item))
    }

    pub(super) fn pins_of(&self, step: u64) -> Result<Vec<PathBuf>, Unknown> {
        let pins = self.items.iter().filter(|item| item.step == step).map(|item| self.pin_of(item));
        keep_if(pins, |pin| is_there(pin))
    }

    /// Where each part of an item belongs, and where the batch keeps it. The checkpoint itself comes first, so that a
    /// crash never leaves one in sight without the rest.
    pub(super) fn parts(&self, folder: &CheckpointFolder, item: &Item) -> Vec<(PathBuf, PathBuf)> {
        let kept = |ending: &str| self.path.join(format!("{}{ending}", item.key));
        let places = item.places.iter().enumerate().map(|(index, place)| {
            (folder.dir.join(place), kept(&if index == 0 { String::new() } else { format!(".loader{index}") }))
        });
        let own = [(checksums::path(folder, &item.key), kept(".json")), (pins::path(folder, &item.key), kept(".pin"))];
        places.chain(own).collect()
    }

    /// Finishes the moves that a crash cut short, and leaves alone whatever has been saved under those names since.
    pub(super) fn complete(&self, folder: &CheckpointFolder, _: &Lock) -> Result<()> {
        for parts in self.items.iter().map(|item| self.parts(folder, item)) {
            if parts.first().map(|(place, _)| is_there(place)).transpose()? == Some(false) {
                for (place, kept) in keep_if(&parts, |(_, kept)| Ok(!is_there(kept)?))? {
                    moves::rename(folder, place, kept)?;
                }
            }
        }
        Ok(())
    }

    /// Its places must be free. It can be repeated until the batch is closed.
    pub(super) fn put_back(&self, folder: &CheckpointFolder, lock: &Lock, ledger: &mut LossHistory) -> Result<()> {
        // An empty file fits on a full disk.
        let marked = fs::File::create(self.path.join(PUTTING_BACK));
        marked.map_err(|error| network_fs::of_a_write(&self.path, error)).with_context(|| folder.unwritable())?;
        for item in &self.items {
            for (place, kept) in self.parts(folder, item).into_iter().rev() {
                if !is_there(&kept)? {
                    continue;
                }
                if place.starts_with(&folder.state_dir) {
                    network_fs::remove_file(&place).with_context(|| folder.unwritable())?;
                }
                if let Some(parent) = place.parent() {
                    files::create_dir_all(parent).with_context(|| format!("cannot create {}", parent.display()))?;
                }
                moves::rename(folder, &kept, &place)?;
            }
        }
        files::sync_folder(&folder.dir);
        if self.cause != Cause::Damaged {
            ledger.notes.put_back(self.notes.clone());
        }
        ledger.save(folder, lock)
    }

    /// Removes a batch that holds nothing any more.
    pub(super) fn close(&self) -> Result<()> {
        let mark = self.path.join(PUTTING_BACK);
        // A mark that stayed would have every later launch point the trackers anew.
        if is_there(&mark)? {
            network_fs::remove_file(&mark).with_context(|| format!("cannot remove {}", mark.display()))?;
        }
        let is_empty = || self.items.iter().all(|item| self.holds(item) == Ok(false));
        if crate::store::state_dir::names_in(&self.path).is_ok_and(|names| names == [MANIFEST]) && is_empty() {
            let _ = fs::remove_file(self.path.join(MANIFEST)).and_then(|()| fs::remove_dir(&self.path));
        }
        Ok(())
    }
}

fn is_there(path: &Path) -> Result<bool, Unknown> {
    reading::entry(path).exists()
}

/// A filter whose question may have no answer.
fn keep_if<T>(
    items: impl IntoIterator<Item = T>,
    holds: impl Fn(&T) -> Result<bool, Unknown>,
) -> Result<Vec<T>, Unknown> {
    items.into_iter().filter_map(|item| holds(&item).map(|holds| holds.then_some(item)).transpose()).collect()
}

pub fn home(state_dir: &Path) -> PathBuf {
    state_dir.join(FOLDER)
}

fn numbered(folder: &CheckpointFolder) -> Result<Vec<(u64, PathBuf)>> {
    let home = home(&folder.state_dir);
    let names = crate::store::state_dir::names_in(&home)?
        .into_iter()
        .filter_map(|name| Some((name.parse().ok()?, home.join(name))));
    let mut numbered: Vec<(u64, PathBuf)> = names.collect();
    numbered.sort();
    Ok(numbered)
}

/// Oldest first, each with the checkpoints that it still holds.
pub fn batches(folder: &CheckpointFolder) -> Result<Vec<Batch>> {
    let mut batches = as_they_were_made(folder)?;
    for Batch { path, items, .. } in &mut batches {
        *items = keep_if(std::mem::take(items), |item| is_there(&path.join(&item.key)))?;
    }
    batches.retain(|batch| !batch.items.is_empty());
    Ok(batches)
}

pub(super) fn half_put_back(folder: &CheckpointFolder) -> Result<Option<Batch>> {
    Ok(keep_if(as_they_were_made(folder)?, |batch| is_there(&batch.path.join(PUTTING_BACK)))?.pop())
}

pub(super) fn as_they_were_made(folder: &CheckpointFolder) -> Result<Vec<Batch>> {
    let mut batches = Vec::new();
    for (number, path) in keep_if(numbered(folder)?, |(_, path)| Ok(!crate::store::state_dir::is_a_link(path)?))? {
        let Some(batch) = folder::load::<Batch>(&path.join(MANIFEST))? else { continue };
        let mut batch = Batch { number, path, ..batch };
        batch
            .items
            .retain(|item| item.places.iter().all(|place| stays_inside(place)) && stays_inside(Path::new(&item.key)));
        batches.push(batch);
    }
    Ok(batches)
}

/// Moves `entries` into a new batch, with what the log said of the steps after `base`.
pub(super) fn set_aside(
    folder: &CheckpointFolder,
    lock: &Lock,
    catalog: &Catalog,
    entries: &[&CatalogEntry],
    cause: Cause,
    base: Option<u64>,
) -> Result<(Option<Batch>, LossHistory)> {
    batches(folder)?.last().map_or(Ok(()), |batch| batch.complete(folder, lock))?;
    let mut ledger = catalog.ledger.clone();
    if entries.is_empty() {
        if cause == Cause::Fresh {
            ledger.notes = Notes::default();
            ledger.save(folder, lock)?;
        }
        return Ok((None, ledger));
    }
    let home = home(&folder.state_dir);
    folder.make(&home)?;
    let number = numbered(folder)?.last().map_or(1, |(last, _)| last.saturating_add(1));
    // A batch that the listing hid would lose its manifest.
    network_fs::confirm_unlisted(&home.join(number.to_string()))?;
    let item = |entry: &&CatalogEntry| {
        let places = std::iter::once(&entry.found.path).chain(&entry.found.loader_state);
        Item {
            step: entry.found.step,
            kind: entry.found.kind,
            bytes: entry.facts.bytes,
            problem: entry.problem(),
            key: entry.found.key(),
            places: places.filter_map(|place| place.strip_prefix(&folder.dir).ok()).map(Path::to_owned).collect(),
        }
    };
    let (items, notes) = (entries.iter().map(item).collect(), ledger.notes.split_off(base));
    let batch = Batch { number, path: home.join(number.to_string()), at: Timestamp::now(), cause, base, items, notes };
    folder.store(lock, &batch.path.join(MANIFEST), &batch)?;
    // Newest first: a trainer with no trackers must never see a later one without those before it.
    for (place, kept) in batch.items.iter().rev().flat_map(|item| batch.parts(folder, item)) {
        moves::rename(folder, &place, &kept).inspect_err(|_| drop(batch.close()))?;
    }
    files::sync_folder(&folder.dir);
    ledger.save(folder, lock)?;
    Ok((Some(batch), ledger))
}
