//! Reads the groups of set-aside checkpoints. `operations::aside` creates them and puts them back.
//!
//! The checkpoints that are set aside together form a group, which is a numbered folder:
//!
//! ```text
//! set-aside/3/
//!     batch.json                   the manifest
//!     ckpt-iter_0002000/           a checkpoint
//!     ckpt-iter_0002000.loader1/   its loader state
//!     ckpt-iter_0002000.json       its checksums
//!     ckpt-iter_0002000.pin        its pin
//! ```

use std::path::{Path, PathBuf};

use anyhow::Result;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::loss_history::StepHistory;
use super::{checksums, pins};
use crate::checkpoint::folder::CheckpointFolder;
use crate::domain::health::CheckpointKind;
use crate::store::state_dir;
use crate::sys::paths::stays_inside;
use crate::sys::reading::{self, ReadError};

const SUBFOLDER: &str = "set-aside";
pub const MANIFEST: &str = "batch.json";
/// An empty file that marks a group while it is being put back, so that the work can be finished after a crash. It is
/// created once the original paths are free, and removed once the tracker files have been updated.
pub const PUTTING_BACK: &str = "putting-back";

/// Why a group was set aside.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum SetAsideCause {
    /// The user rolled the run back to an earlier step.
    Rollback,
    /// The user started the run again from step 0.
    Fresh,
    /// A launch found good checkpoints that are newer than the one that the tracker files point at.
    Abandoned,
    /// A launch found that the checkpoints were not fit to resume from.
    Damaged,
    /// The checkpoints are intact, but a launch skipped them because of a NaN loss or a failure.
    Suspect,
    /// The checkpoints were in the way of another group that was put back.
    Undo,
}

/// A group of checkpoints that were set aside together. It is stored as the group's manifest.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Group {
    #[serde(skip)]
    pub number: u64,
    /// The group's folder.
    #[serde(skip)]
    pub path: PathBuf,
    /// When the group was set aside.
    pub at: Timestamp,
    pub cause: SetAsideCause,
    /// The step from which the run continued, or `None` if it started again from step 0.
    pub base: Option<u64>,
    pub items: Vec<GroupItem>,
    /// The history of the steps after `base`.
    #[serde(rename = "notes")]
    pub(in crate::checkpoint) history: StepHistory,
}

/// One checkpoint in a group.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct GroupItem {
    pub step: u64,
    pub kind: CheckpointKind,
    pub bytes: u64,
    /// What was wrong with the checkpoint when it was set aside, if anything.
    pub problem: Option<String>,
    pub(in crate::checkpoint) key: String,
    /// Where the checkpoint and then its loader state came from, relative to the checkpoint folder.
    #[serde(rename = "places")]
    pub(in crate::checkpoint) original_paths: Vec<PathBuf>,
}

/// A file or folder that moves when a checkpoint is set aside. It need not exist.
pub struct Part {
    /// Its path when it is not set aside.
    pub original: PathBuf,
    /// Its path in the group's folder.
    pub in_group: PathBuf,
}

impl Group {
    /// Where the group keeps this checkpoint.
    pub fn path_of(&self, item: &GroupItem) -> PathBuf {
        self.path.join(&item.key)
    }

    /// Whether the checkpoint was pinned when it was set aside, and still is.
    pub fn is_pinned(&self, item: &GroupItem) -> Result<bool, ReadError> {
        exists(&self.pin_path(item))
    }

    pub(in crate::checkpoint) fn pin_path(&self, item: &GroupItem) -> PathBuf {
        self.path.join(format!("{}.pin", item.key))
    }

    /// Whether the checkpoint is in the group's folder now.
    pub(in crate::checkpoint) fn holds(&self, item: &GroupItem) -> Result<bool, ReadError> {
        exists(&self.path_of(item))
    }

    /// The checkpoint, its loader state, its checksums and its pin, in that order. The checkpoint leaves first and
    /// returns last, so that a crash never leaves it in the checkpoint folder without the other parts.
    pub(in crate::checkpoint) fn parts(&self, folder: &CheckpointFolder, item: &GroupItem) -> Vec<Part> {
        let part =
            |original, suffix: &str| Part { original, in_group: self.path.join(format!("{}{suffix}", item.key)) };
        let mut parts = Vec::new();
        for (index, path) in item.original_paths.iter().enumerate() {
            let suffix = if index == 0 { String::new() } else { format!(".loader{index}") };
            parts.push(part(folder.dir.join(path), &suffix));
        }
        parts.push(part(checksums::path(folder, &item.key), ".json"));
        parts.push(part(pins::path(folder, &item.key), ".pin"));
        parts
    }
}

impl GroupItem {
    /// Whether its paths stay inside their folders. A damaged manifest must not make trainctl move anything else.
    fn has_safe_paths(&self) -> bool {
        self.original_paths.iter().all(|path| stays_inside(path)) && stays_inside(Path::new(&self.key))
    }
}

/// Whether anything is at `path`. A broken symlink counts.
pub fn exists(path: &Path) -> Result<bool, ReadError> {
    reading::symlink_metadata(path).exists()
}

/// The folder that holds all groups.
pub fn groups_dir(state_dir: &Path) -> PathBuf {
    state_dir.join(SUBFOLDER)
}

/// The number and the folder of each group, oldest first.
pub fn numbered_folders(folder: &CheckpointFolder) -> Result<Vec<(u64, PathBuf)>> {
    let root = groups_dir(&folder.state_dir);
    let names = state_dir::names_in(&root)?;
    let mut folders: Vec<(u64, PathBuf)> =
        names.iter().filter_map(|name| Some((name.parse().ok()?, root.join(name)))).collect();
    folders.sort();
    Ok(folders)
}

/// Every group, oldest first, as its manifest describes it. Some of its checkpoints may have gone since.
pub fn manifests(folder: &CheckpointFolder) -> Result<Vec<Group>> {
    let mut folders = Vec::new();
    for (number, path) in numbered_folders(folder)? {
        if !state_dir::is_a_link(&path)? {
            folders.push((number, path));
        }
    }
    let mut groups = Vec::new();
    for (number, path) in folders {
        let Some(mut group) = super::load::<Group>(&path.join(MANIFEST))? else { continue };
        group.items.retain(GroupItem::has_safe_paths);
        groups.push(Group { number, path, ..group });
    }
    Ok(groups)
}

/// The groups that still hold a checkpoint, oldest first, each with only the checkpoints that it still holds.
pub fn list_groups(folder: &CheckpointFolder) -> Result<Vec<Group>> {
    let mut groups = manifests(folder)?;
    for group in &mut groups {
        for item in std::mem::take(&mut group.items) {
            if group.holds(&item)? {
                group.items.push(item);
            }
        }
    }
    groups.retain(|group| !group.items.is_empty());
    Ok(groups)
}

/// The newest group that was being put back when trainctl was interrupted.
pub fn half_put_back(folder: &CheckpointFolder) -> Result<Option<Group>> {
    let mut newest = None;
    for group in manifests(folder)? {
        if exists(&group.path.join(PUTTING_BACK))? {
            newest = Some(group);
        }
    }
    Ok(newest)
}
