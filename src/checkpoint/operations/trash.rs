//! Removes checkpoints in two stages: a quick rename to a name that no trainer loads, and then the slow deletion.
//!
//! So a crash never leaves a half-deleted checkpoint that a job could resume from. The next prune deletes whatever is
//! left in the trash. The trash is not a folder, but all entries whose names begin with `.trainctl-trash-`.

use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use anyhow::Result;

use super::moves;
use crate::checkpoint::folder::{CheckpointFolder, Lock};
use crate::checkpoint::listing::Listing;
use crate::domain::health::{CheckpointDir, CheckpointKind};
use crate::store::state_dir;
use crate::sys::{self, files};

const PREFIX: &str = ".trainctl-trash-";

/// Moves `path` to the trash, under a name that ends in `label`. Returns false if it was already gone. It creates no
/// folder, so that it works on a full disk.
pub fn put(folder: &CheckpointFolder, _: &Lock, path: &Path, label: &str) -> Result<bool> {
    let name = format!("{PREFIX}{}-{label}", sys::unique_token());
    match moves::rename(folder, path, &folder.state_dir.join(&name)) {
        // The name is safe in the checkpoint folder too, since no trainer takes it for a checkpoint's.
        Err(error) if state_dir_is_unusable(&error) => moves::rename(folder, path, &folder.dir.join(&name)),
        result => result,
    }
}

fn state_dir_is_unusable(error: &anyhow::Error) -> bool {
    let kind = error.root_cause().downcast_ref::<io::Error>().map(io::Error::kind);
    matches!(
        kind,
        Some(ErrorKind::StorageFull | ErrorKind::QuotaExceeded | ErrorKind::CrossesDevices | ErrorKind::NotFound)
    )
}

/// Moves a checkpoint and then its loader state to the trash. Returns false if the checkpoint was already gone.
pub fn put_checkpoint(folder: &CheckpointFolder, lock: &Lock, checkpoint: &CheckpointDir) -> Result<bool> {
    let was_moved = put(folder, lock, &checkpoint.path, &checkpoint.key())?;
    for path in &checkpoint.loader_state {
        put(folder, lock, path, "loader")?;
    }
    Ok(was_moved)
}

/// The paths of everything in the trash.
pub fn contents(folder: &CheckpointFolder) -> Result<Vec<PathBuf>> {
    let mut paths = Vec::new();
    for dir in [&folder.state_dir, &folder.dir] {
        let names = state_dir::names_in(dir)?;
        paths.extend(names.into_iter().filter(|name| name.starts_with(PREFIX)).map(|name| dir.join(name)));
    }
    Ok(paths)
}

/// Deletes everything in the trash, and returns the errors. One failure does not stop the other deletions. It releases
/// the lock before the slow part.
pub fn empty(folder: &CheckpointFolder, lock: Lock) -> Result<Vec<anyhow::Error>> {
    put_orphaned_loader_state(folder, &lock)?;
    // Unless the renames are durable, a power cut could bring back a checkpoint with half of its files deleted.
    files::sync_folder(&folder.dir);
    let paths = contents(folder)?;
    drop(lock);
    Ok(paths.iter().filter_map(|path| moves::delete(folder, path).err()).collect())
}

/// Finishes a [`put_checkpoint`] that was interrupted before it had moved the loader state.
fn put_orphaned_loader_state(folder: &CheckpointFolder, lock: &Lock) -> Result<()> {
    let listing = Listing::of_kind(folder, CheckpointKind::Persistent)?;
    let mut orphans = listing.loader_state(folder)?;
    for checkpoint in &listing.checkpoints {
        orphans.remove(&checkpoint.name());
    }
    let newest_step = listing.checkpoints.last().map(|checkpoint| checkpoint.step);
    for trashed in contents(folder)? {
        let trashed_name = trashed.file_name().unwrap_or_default().to_string_lossy();
        let Some((_, checkpoint_name)) = trashed_name.split_once("-ckpt-") else { continue };
        // Loader state for a later step may belong to a save that has just begun.
        if folder.framework.checkpoint_step(checkpoint_name) < newest_step {
            for path in orphans.remove(checkpoint_name).unwrap_or_default() {
                put(folder, lock, &path, "loader")?;
            }
        }
    }
    Ok(())
}
