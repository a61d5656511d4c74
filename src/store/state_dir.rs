//! Reads and creates files in the state folder, which is next to the checkpoint folder.
//!
//! The state folder holds the owner record, the pins and the checksums. It is often on a network file system, and other
//! users may be able to write to it.

use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::{Result, bail};

use crate::sys::reading::{self, ReadError};
use crate::sys::{files, mounts, network_fs, user};

/// Returns the message for a state folder that cannot be written to.
pub fn unwritable_message(state_dir: &Path) -> String {
    format!("cannot write to {}; make it writable, or move it with checkpoints.state_dir", state_dir.display())
}

/// Classifies a failed write to the state folder, and adds the message that says what to do about it.
pub(super) fn write_error(state_dir: &Path, error: std::io::Error) -> anyhow::Error {
    anyhow::Error::new(network_fs::classify_write_error(state_dir, error)).context(unwritable_message(state_dir))
}

/// Creates a folder. If root creates it, the folder is given to the owner of its parent, so that a cron job that runs
/// as root does not lock that user out.
pub fn create_with_parents_owner(path: &Path) -> std::io::Result<()> {
    let is_new = !network_fs::exists(path)?;
    files::create_dir_all(path)
        .map_err(|error| network_fs::classify_write_error(path.parent().unwrap_or(path), error))?;
    if is_new
        && user::uid() == 0
        && let Some(parent) = path.parent()
        && let Ok(parent) = parent.metadata()
    {
        let _ = std::os::unix::fs::lchown(path, Some(parent.uid()), Some(parent.gid()));
    }
    Ok(())
}

/// Reads a JSON file of the state folder, or returns `None` if it is absent.
///
/// These files are replaced atomically, so invalid JSON from a network file system is reported as a failed read.
pub fn read_json(path: &Path) -> Result<Option<Vec<u8>>, ReadError> {
    let bytes = reading::read_with(path, |path| network_fs::read_up_to(path, u64::MAX)).known()?;
    let is_garbled = |bytes: &[u8]| serde_json::from_slice::<serde::de::IgnoredAny>(bytes).is_err();
    if !mounts::is_local(path) && bytes.as_deref().is_some_and(is_garbled) {
        return Err(ReadError::implausible(path, "it is not valid JSON; if this persists, delete it"));
    }
    Ok(bytes)
}

/// Lists the names in a subfolder of the state folder. A missing folder is empty, and a link is refused.
pub fn names_in(folder: &Path) -> Result<Vec<String>> {
    if is_a_link(folder)? {
        bail!("{} is a link, which trainctl does not follow; remove it", folder.display());
    }
    let entries = reading::listing(folder).known()?.into_iter().flatten();
    Ok(entries.map(|entry| entry.file_name().to_string_lossy().into_owned()).collect())
}

/// Whether `path` is a symbolic link.
pub fn is_a_link(path: &Path) -> Result<bool, ReadError> {
    Ok(reading::symlink_metadata(path).unless_transient()?.is_some_and(|entry| entry.is_symlink()))
}
