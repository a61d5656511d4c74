//! Checksums of a save: recording them, and finding the bytes that have changed since.

use std::io;
use std::path::PathBuf;
use std::time::{SystemTime, UNIX_EPOCH};

use anyhow::{Result, bail};
use serde::{Deserialize, Serialize};

use super::contents::{self, Contents};
use super::examination::{self, Examination};
use super::folder::{self, CheckpointFolder};
use super::hash::{self, HashOptions, Hashed};
use super::inventory::{File, Inventory};
use crate::domain::health::{CheckpointDir, Flaw};
use crate::sys::network_fs;
use crate::sys::reading::Unknown;

const FOLDER: &str = "checksums";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Record {
    save_id: Option<String>,
    files: Vec<Sum>,
    /// What the last deep pass found.
    damage: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Sum {
    name: String,
    size: u64,
    /// Seconds and nanoseconds.
    modified: (u64, u32),
    blake3: String,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Verdict {
    Intact,
    /// It had no checksums, and now has.
    Recorded,
    Damaged(String),
    /// It was written to or moved during the pass.
    Changing,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Pass {
    /// Records checksums where there are none.
    Compare,
    /// The user vouches for the bytes as they are.
    RecordAnew,
}

pub(super) fn path(folder: &CheckpointFolder, key: &str) -> PathBuf {
    folder.state_dir.join(FOLDER).join(format!("{key}.json"))
}

/// Those of the checkpoints that have a record.
pub(super) fn keys(folder: &CheckpointFolder) -> Result<Vec<String>> {
    let names = crate::store::state_dir::names_in(&folder.state_dir.join(FOLDER))?;
    Ok(names.iter().filter_map(|name| name.strip_suffix(".json")).map(str::to_owned).collect())
}

pub(super) fn load(folder: &CheckpointFolder, found: &CheckpointDir) -> Result<Option<Record>> {
    folder::load(&path(folder, &found.key()))
}

fn stamp(time: SystemTime) -> (u64, u32) {
    time.duration_since(UNIX_EPOCH).map_or((0, 0), |since| (since.as_secs(), since.subsec_nanos()))
}

impl Record {
    /// Another save of the same step rewrites all the weights, and damage leaves some alone. Torch's id for the save
    /// also survives a copy that keeps no times.
    pub(super) fn is_of(&self, inventory: &Inventory, contents: Option<&Contents>) -> bool {
        let is_weights = |sum: &&Sum| contents.is_none_or(|contents| contents.weights.contains(&sum.name));
        let untouched = |sum: &Sum| inventory.get(&sum.name).is_some_and(|file| stamp(file.modified) == sum.modified);
        self.save_id.is_some() && contents.is_some_and(|contents| contents.save_id == self.save_id)
            || self.files.iter().filter(is_weights).any(untouched)
    }

    pub(super) fn names(&self) -> impl Iterator<Item = &str> {
        self.files.iter().map(|sum| sum.name.as_str())
    }

    pub(super) fn damage_in(&self, inventory: &Inventory) -> Option<String> {
        self.gap_in(inventory).or_else(|| self.damage.clone())
    }

    fn gap_in(&self, inventory: &Inventory) -> Option<String> {
        self.files.iter().find_map(|Sum { name, size, .. }| match inventory.get(name) {
            None => Some(format!("{name} is missing")),
            Some(file) => {
                (file.size != *size).then(|| format!("{name} has {} bytes, and was saved with {size}", file.size))
            }
        })
    }
}

/// Reads every byte. Call it only for a save that has finished.
pub fn deep_pass(
    folder: &CheckpointFolder,
    found: &CheckpointDir,
    pass: Pass,
    hash_options: HashOptions<'_>,
) -> Result<Verdict> {
    let Examination { inventory, contents, record } = examination::examine(folder, found, None);
    let record = record.filter(|_| pass == Pass::Compare);
    let contents = match contents {
        Ok(contents) => contents,
        Err(_) if !network_fs::exists(&found.path)? => return Ok(Verdict::Changing),
        Err(Flaw::Unknown { path, why }) => bail!(Unknown { path, why, is_transient: true }),
        Err(Flaw::Unreadable(why)) => bail!("{}: {why}", found.path.display()),
        Err(flaw) => return Ok(Verdict::Damaged(flaw.to_string())),
    };
    if let Some(gap) = record.as_ref().and_then(|record| record.gap_in(&inventory)) {
        return Ok(Verdict::Damaged(gap));
    }
    let is_covered =
        |file: &&File| contents::is_the_trainers(&file.name, &folder.layout) || contents.weights.contains(&file.name);
    let files: Vec<&File> = match &record {
        Some(record) => record.files.iter().filter_map(|sum| inventory.get(&sum.name)).collect(),
        None => inventory.files.iter().filter(is_covered).collect(),
    };
    let hashed = hash_all(found, &files, hash_options);
    let is_as_it_was = || match Inventory::of(found) {
        Ok(now) => Ok(now.files.iter().filter(is_covered).eq(inventory.files.iter().filter(is_covered))),
        Err(_) if !network_fs::exists(&found.path)? => Ok(false),
        Err(flaw) => crate::checkpoint::flaw::failed_read(&flaw).map_or(Ok(false), Err),
    };
    // A size of 0 may be a wrong answer too, and would be recorded for good.
    if record.is_none() && folder.is_on_a_network() && files.iter().any(|file| file.size == 0) {
        hash_options.pause(hash::ZEROS_ARE_READ_AGAIN_AFTER)?;
    }
    if !is_as_it_was()? {
        return Ok(Verdict::Changing);
    }
    let hashed = hashed?;
    let save = |record: &Record| {
        let lock = folder.lock()?;
        // A rollback may have taken it away while this waited.
        is_as_it_was()?.then(|| folder.store(&lock, &path(folder, &found.key()), record)).transpose()
    };

    let Some(record) = record else {
        let sum = |(file, hashed): (&&File, Hashed)| {
            if hashed.is_all_zeros && pass == Pass::Compare && contents::is_never_zeros(&file.name) {
                return Err(Unknown::implausible(&file.path, "it reads as zeros"));
            }
            Ok(Sum { name: file.name.clone(), size: file.size, modified: stamp(file.modified), blake3: hashed.blake3 })
        };
        let files = files.iter().zip(hashed).map(sum).collect::<Result<_, _>>()?;
        let saved = save(&Record { save_id: contents.save_id.clone(), files, damage: None })?;
        return Ok(saved.map_or(Verdict::Changing, |()| Verdict::Recorded));
    };
    let compared = files.iter().zip(&record.files).zip(hashed);
    let mut changed: Vec<Changed> = compared
        .filter(|((_, then), now)| then.blake3 != now.blake3)
        .map(|((file, then), now)| Changed { file, then, now })
        .collect();
    if !changed.is_empty() && folder.is_on_a_network() {
        changed = read_again(found, changed, hash_options)?;
    }
    let damage = match changed.as_slice() {
        [] => None,
        [one] => Some(format!("{} has changed since it was saved", one.file.name)),
        [one, more @ ..] => {
            Some(format!("{} and {} more have changed since they were saved", one.file.name, more.len()))
        }
    };
    // A file of zeros may be a server's absence, which must not be held against the checkpoint once it is back.
    let is_worth_recording = changed.is_empty() || changed.iter().any(|one| !one.now.is_all_zeros);
    if damage != record.damage && is_worth_recording {
        // The verdict stands without it, and every decision that rests on one makes its own pass.
        let _ = save(&Record { damage: damage.clone(), ..record });
    }
    Ok(damage.map_or(Verdict::Intact, Verdict::Damaged))
}

/// A file whose sum is not the recorded one.
struct Changed<'a> {
    file: &'a File,
    then: &'a Sum,
    now: Hashed,
}

/// Keeps those that a second read finds changed in the same way.
fn read_again<'a>(
    found: &CheckpointDir,
    changed: Vec<Changed<'a>>,
    hash_options: HashOptions<'_>,
) -> Result<Vec<Changed<'a>>> {
    hash_options.pause(network_fs::PAUSE)?;
    changed.iter().for_each(|one| network_fs::forget_path(&one.file.path));
    let again = hash_all(found, &changed.iter().map(|one| one.file).collect::<Vec<_>>(), hash_options)?;
    let confirm = |(one, again): (Changed<'a>, Hashed)| match again.blake3 {
        sum if sum == one.then.blake3 => None,
        sum if sum == one.now.blake3 => Some(Ok(one)),
        _ => Some(Err(Unknown::implausible(&one.file.path, "two reads of it differ").into())),
    };
    changed.into_iter().zip(again).filter_map(confirm).collect()
}

fn hash_all(found: &CheckpointDir, files: &[&File], hash_options: HashOptions<'_>) -> Result<Vec<Hashed>> {
    let lengths: Vec<_> = files.iter().map(|file| (file.path.clone(), file.size)).collect();
    let hashed = hash::files(found.step, &lengths, hash_options);
    hash_options.go_on()?;
    let explain = |file: &File, error: io::Error| match error.downcast::<Unknown>() {
        Ok(unknown) => unknown,
        Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => network_fs::ends_early(&file.path),
        Err(error) => Unknown::new(&file.path, &error),
    };
    files.iter().zip(hashed).map(|(file, hashed)| Ok(hashed.map_err(|error| explain(file, error))?)).collect()
}
