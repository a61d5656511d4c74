//! Removal in two steps: a rename out of the trainer's sight, then the slow deletion. A crash between them leaves no
//! half of a checkpoint where one could be resumed from, and the next prune finishes the job.

use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use anyhow::Result;

use super::folder::{CheckpointFolder, Lock};
use super::moves;
use crate::domain::health::{CheckpointDir, CheckpointKind};
use crate::sys::{self, files};

const PREFIX: &str = ".trainctl-trash-";

/// Returns false if it was gone already. It makes no folder, so that it works on a full disk.
pub fn throw(folder: &CheckpointFolder, _: &Lock, path: &Path, key: &str) -> Result<bool> {
    let name = format!("{PREFIX}{}-{key}", sys::unique_token());
    let has_no_place = |error: &anyhow::Error| {
        use ErrorKind::*;
        let kind = error.root_cause().downcast_ref::<io::Error>().map(io::Error::kind);
        matches!(kind, Some(StorageFull | QuotaExceeded | CrossesDevices | NotFound))
    };
    match moves::rename(folder, path, &folder.state_dir.join(&name)) {
        // No trainer takes this name for a checkpoint's, wherever it lies.
        Err(error) if has_no_place(&error) => moves::rename(folder, path, &folder.dir.join(&name)),
        moved => moved,
    }
}

pub fn throw_checkpoint(folder: &CheckpointFolder, lock: &Lock, found: &CheckpointDir) -> Result<bool> {
    let thrown = throw(folder, lock, &found.path, &found.key())?;
    found.loader_state.iter().try_for_each(|path| throw(folder, lock, path, "loader").map(drop))?;
    Ok(thrown)
}

pub fn contents(folder: &CheckpointFolder) -> Result<Vec<PathBuf>> {
    let mut found = Vec::new();
    for home in [&folder.state_dir, &folder.dir] {
        let names = crate::store::state_dir::names_in(home)?;
        found.extend(names.into_iter().filter(|name| name.starts_with(PREFIX)).map(|name| home.join(name)));
    }
    Ok(found)
}

/// Throws away the loader state of checkpoints that are in the trash without it. Returns all that is there.
pub fn gather(folder: &CheckpointFolder, lock: &Lock) -> Result<Vec<PathBuf>> {
    let listing = folder.list(CheckpointKind::Persistent)?;
    let mut loader_state = folder.loader_state_among(&listing)?;
    let newest = listing.found.last().map(|found| found.step);
    listing.found.iter().for_each(|found| drop(loader_state.remove(&found.name())));
    for thrown in contents(folder)? {
        let name = thrown.file_name().unwrap_or_default().to_string_lossy().into_owned();
        let Some((_, name)) = name.split_once("-ckpt-") else { continue };
        // A later one's may belong to a save that has just begun.
        if folder.framework.checkpoint_step(name) < newest {
            loader_state
                .remove(name)
                .iter()
                .flatten()
                .try_for_each(|path| throw(folder, lock, path, "loader").map(drop))?;
        }
    }
    // Or a power cut could bring back a checkpoint with half its files deleted.
    files::sync_folder(&folder.dir);
    contents(folder)
}

/// Needs no lock. One that fails does not keep the others from their turn.
pub fn delete(folder: &CheckpointFolder, thrown: &[PathBuf]) -> Vec<anyhow::Error> {
    thrown.iter().filter_map(|path| moves::delete(folder, path).err()).collect()
}
