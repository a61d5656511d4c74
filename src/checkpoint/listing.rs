//! Finds the checkpoints in a checkpoint folder by their names, and the data loader state that belongs to each.

use std::collections::{HashMap, HashSet};
use std::fs::FileType;
use std::path::{Path, PathBuf};

use anyhow::Result;

use super::folder::{CheckpointFolder, NON_PERSISTENT, RELEASE};
use super::trackers::{STATE_TRACKER, TEXT_TRACKER, Trackers};
use crate::domain::health::{CheckpointDir, CheckpointKind};
use crate::store::state_dir;
use crate::sys::network_fs;
use crate::sys::reading::{self, ReadError};

/// The entries of a folder. No checkpoint has been opened.
#[derive(Default)]
pub struct Listing {
    /// The entries that have a checkpoint's name, sorted by step.
    pub checkpoints: Vec<CheckpointDir>,
    /// All other entries.
    pub others: Vec<(PathBuf, FileType)>,
}

impl Listing {
    /// Lists the folder for checkpoints of one kind, with a single `readdir`. It leaves `loader_state` empty.
    pub fn of_kind(folder: &CheckpointFolder, kind: CheckpointKind) -> Result<Self, ReadError> {
        let mut listing = Self::default();
        for entry in reading::listing(&folder.dir_of(kind)).known()?.unwrap_or_default() {
            let name = entry.file_name();
            let path = entry.path();
            let Some(file_type) = reading::read_with(&path, |_| entry.file_type()).known()? else { continue };
            let (kind, step) = if folder.layout.has_release && kind == CheckpointKind::Persistent && name == RELEASE {
                (CheckpointKind::Release, Some(0))
            } else {
                (kind, name.to_str().and_then(|name| folder.framework.checkpoint_step(name)))
            };
            match step {
                Some(step) if path != folder.state_dir => {
                    let is_link = file_type.is_symlink();
                    listing.checkpoints.push(CheckpointDir { step, kind, path, is_link, loader_state: Vec::new() });
                }
                _ => listing.others.push((path, file_type)),
            }
        }
        listing.checkpoints.sort_by(|a, b| (a.step, a.kind, &a.path).cmp(&(b.step, b.kind, &b.path)));
        Ok(listing)
    }

    /// Lists checkpoints of every kind, each with its loader state.
    pub fn of_all_kinds(folder: &CheckpointFolder) -> Result<Self> {
        let mut listing = Self::of_kind(folder, CheckpointKind::Persistent)?;
        let mut loader_state = listing.loader_state(folder)?;
        if folder.has_non_persistent()? {
            let non_persistent = Self::of_kind(folder, CheckpointKind::NonPersistent)?.checkpoints;
            // If loader state is saved directly to the checkpoint folder, that of a non-persistent checkpoint has the
            // name of a persistent checkpoint.
            let names: HashSet<String> = non_persistent.iter().map(CheckpointDir::name).collect();
            for checkpoint in std::mem::take(&mut listing.checkpoints) {
                if folder.layout.has_loader_state
                    && names.contains(&checkpoint.name())
                    && holds_only_loader_state(&checkpoint.path)?
                {
                    loader_state.entry(checkpoint.name()).or_default().push(checkpoint.path);
                } else {
                    listing.checkpoints.push(checkpoint);
                }
            }
            listing.checkpoints.extend(non_persistent);
        }
        for checkpoint in &mut listing.checkpoints {
            checkpoint.loader_state = loader_state.remove(&checkpoint.name()).unwrap_or_default();
        }
        listing.checkpoints.sort_by_key(|checkpoint| (checkpoint.step, checkpoint.kind));
        Ok(listing)
    }

    /// Finds folders of loader state, such as `energon/iter_N`, and returns them by the name of their checkpoint.
    pub fn loader_state(&self, folder: &CheckpointFolder) -> Result<HashMap<String, Vec<PathBuf>>, ReadError> {
        let mut by_name: HashMap<String, Vec<PathBuf>> = HashMap::new();
        if !folder.layout.has_loader_state {
            return Ok(by_name);
        }
        for (path, file_type) in &self.others {
            if !file_type.is_dir() || path.ends_with(NON_PERSISTENT) || *path == folder.state_dir {
                continue;
            }
            for entry in reading::listing(path).unless_transient()?.unwrap_or_default() {
                let name = entry.file_name().to_string_lossy().into_owned();
                if folder.framework.checkpoint_step(&name).is_some() && holds_only_loader_state(&entry.path())? {
                    by_name.entry(name).or_default().push(entry.path());
                }
            }
        }
        Ok(by_name)
    }

    /// Fails if the listing omits a tracker file that exists. Such a listing may omit checkpoints too. `trackers` must
    /// have been read before the listing was made.
    pub fn confirm_includes(&self, folder: &CheckpointFolder, trackers: &Trackers) -> Result<(), ReadError> {
        for (name, was_read) in [(TEXT_TRACKER, trackers.text.is_some()), (STATE_TRACKER, trackers.state.is_some())] {
            if was_read && !self.others.iter().any(|(path, _)| path.ends_with(name)) {
                network_fs::confirm_unlisted(&folder.dir.join(name))?;
            }
        }
        Ok(())
    }
}

/// Whether `path` is a real folder that holds loader state and nothing else. Such a folder is deleted with its
/// checkpoint, so it must not be confused with a user's folder that has the same name.
fn holds_only_loader_state(path: &Path) -> Result<bool, ReadError> {
    let Some(entries) = reading::listing(path).unless_transient()? else { return Ok(false) };
    for entry in &entries {
        let name = entry.file_name().to_string_lossy().into_owned();
        let is_loader_state = if name.starts_with("mp_rank_") {
            holds_only_loader_state(&entry.path())?
        } else {
            name.starts_with("train_dataloader_")
        };
        if !is_loader_state {
            return Ok(false);
        }
    }
    Ok(!entries.is_empty() && !state_dir::is_a_link(path)?)
}
