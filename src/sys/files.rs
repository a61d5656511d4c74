//! Everyday file operations: writing a file atomically, creating folders and measuring their size.

use std::fs::{self, DirBuilder};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;

pub use super::atomic_write::{
    PRIVATE, READABLE, create_durably, replace, replace_durably, sync_folder, sync_folder_of,
};
use super::{mounts, paths};

/// Creates a folder and its parents. Fails if the folder belongs on a file system that is not mounted, because it
/// would otherwise be created on the disk underneath the mount point.
pub fn create_dir_all(path: &Path) -> io::Result<()> {
    create_dir_with_mode(path, 0o777)
}

/// Like [`create_dir_all`], but only this user may enter the new folders.
pub fn create_private_dir(path: &Path) -> io::Result<()> {
    create_dir_with_mode(path, 0o700)
}

fn create_dir_with_mode(path: &Path, mode: u32) -> io::Result<()> {
    mounts::require_mounted(&paths::resolve(&std::path::absolute(path)?))?;
    DirBuilder::new().recursive(true).mode(mode).create(path)
}

/// Turns a "no such file" error into `None`, for removing or touching a file that may be gone.
///
/// For reads, use [`super::reading`], which does not take that error on trust.
pub fn ignore_not_found<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        other => other.map(Some),
    }
}

/// Returns the size in bytes of a file, or of all the files below a folder. Links are not followed, and whatever
/// cannot be read counts as zero.
pub fn size_of(path: &Path) -> u64 {
    match fs::symlink_metadata(path) {
        Ok(metadata) if metadata.is_dir() => {
            let Ok(entries) = fs::read_dir(path) else { return 0 };
            entries.flatten().map(|entry| size_of(&entry.path())).sum()
        }
        Ok(metadata) => metadata.len(),
        Err(_) => 0,
    }
}
