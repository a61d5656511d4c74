//! The files that trainctl keeps in the state folder. This module reads and writes their JSON, and each submodule
//! defines one kind of record.
//!
//! | Path in the state folder | Module | Contents |
//! |---|---|---|
//! | `checksums/KEY.json` | `checksums` | The size and hash of each file of a checkpoint |
//! | `pins/KEY.json` | `pins` | Who pinned a checkpoint, and when |
//! | `pins/held-*.json` | `holds` | Why a step is kept for a while |
//! | `hooks/` | `hooks` | What each hook has done with each save |
//! | `lineage.json` | `lineage` | The run's parent, and the changes that it was trained with |
//! | `set-aside/N/` | `groups` | A group of set-aside checkpoints, and its manifest |
//! | `losses.json` | `loss_history` | What the job's logs have said about each step |
//!
//! `KEY` is the checkpoint's `CheckpointDir::key`. The owner record is in the state folder too, and belongs to `store`.
//! `provenance/` is there as well, and has a module of its own. `copy_manifest` is the one record that is kept
//! elsewhere: in each copy of a checkpoint.

pub mod checksums;
pub mod copy_manifest;
pub mod groups;
pub mod holds;
pub mod hooks;
pub mod lineage;
pub mod loss_history;
pub mod pins;

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::folder::{CheckpointFolder, Lock};
use crate::store::state_dir;
use crate::sys::{files, format, network_fs};

/// The version of all of these records.
const FORMAT: u32 = 1;

#[derive(Serialize)]
struct Versioned<'a, T> {
    format: u32,
    #[serde(flatten)]
    content: &'a T,
}

/// Reads a record. A missing or damaged file gives `None`, and one that a newer trainctl wrote gives an error.
pub fn load<T: DeserializeOwned>(path: &Path) -> Result<Option<T>> {
    let Some(bytes) = state_dir::read_json(path)? else { return Ok(None) };
    format::refuse_newer(path, &bytes, FORMAT)?;
    Ok(serde_json::from_slice(&bytes).ok())
}

/// Writes a record atomically and durably, and creates its folder if necessary.
pub fn store<T: Serialize>(folder: &CheckpointFolder, _: &Lock, path: &Path, content: &T) -> Result<()> {
    let parent = path.parent().unwrap_or(path);
    ensure_subfolder(folder, parent)?;
    files::replace_durably(path, &to_bytes(content)?, files::READABLE)
        .map_err(|error| network_fs::classify_write_error(parent, error))
        .with_context(|| folder.unwritable_message())
}

/// The content of a record's file.
pub fn to_bytes<T: Serialize>(content: &T) -> Result<Vec<u8>> {
    Ok(serde_json::to_vec(&Versioned { format: FORMAT, content })?)
}

/// Creates a folder within the state folder. It fails if the parent is missing, so it never creates the state folder
/// itself. It also fails if `path` is a symlink, because trainctl deletes what is in these folders.
pub fn create_subfolder(folder: &CheckpointFolder, path: &Path) -> Result<()> {
    let is_allowed = !state_dir::is_a_link(path)? && path.parent().map_or(Ok(false), network_fs::exists)?;
    // In both of those cases, a plain `mkdir` gives the right error.
    let created = if is_allowed { state_dir::create_with_parents_owner(path) } else { fs::create_dir(path) };
    created.with_context(|| folder.unwritable_message())
}

/// Like [`create_subfolder`], but accepts whatever is already at `path`.
pub fn ensure_subfolder(folder: &CheckpointFolder, path: &Path) -> Result<()> {
    if network_fs::exists(path)? { Ok(()) } else { create_subfolder(folder, path) }
}

/// The keys for which `dir` has a file `KEY.json`.
fn keys_in<C: FromIterator<String>>(dir: &Path) -> Result<C> {
    let names = state_dir::names_in(dir)?;
    Ok(names.iter().filter_map(|name| name.strip_suffix(".json")).map(str::to_owned).collect())
}
