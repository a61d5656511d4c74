//! The state folder: it lies next to the checkpoint folder, and holds the owner record, pins and checksums.

use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::{Result, bail};

use crate::sys::reading::{self, Unknown};
use crate::sys::{files, mounts, network_fs, user};

pub fn unwritable(state_dir: &Path) -> String {
    format!("cannot write to {}; make it writable, or move it with checkpoints.state_dir", state_dir.display())
}

/// Root's cron must not shut out whoever owns the folder above.
pub fn create_for_the_owner(path: &Path) -> std::io::Result<()> {
    let is_new = !network_fs::exists(path)?;
    files::create_dir_all(path).map_err(|error| network_fs::of_a_write(path.parent().unwrap_or(path), error))?;
    if let Some(above) = path.parent().filter(|_| is_new && user::uid() == 0).and_then(|up| up.metadata().ok()) {
        let _ = std::os::unix::fs::lchown(path, Some(above.uid()), Some(above.gid()));
    }
    Ok(())
}

/// These files are replaced whole, so on a network file system one that is no JSON at all has been read wrongly.
pub fn read_json(path: &Path) -> Result<Option<Vec<u8>>, Unknown> {
    let bytes = reading::of(path, |path| network_fs::read_up_to(path, u64::MAX)).known()?;
    let is_garbled = |bytes: &[u8]| serde_json::from_slice::<serde::de::IgnoredAny>(bytes).is_err();
    if !mounts::is_local(path) && bytes.as_deref().is_some_and(is_garbled) {
        return Err(Unknown::implausible(path, "it is not what trainctl wrote; if it stays so, delete it"));
    }
    Ok(bytes)
}
/// The names in one of the state folder's own folders.
pub fn names_in(folder: &Path) -> Result<Vec<String>> {
    if is_a_link(folder)? {
        bail!("{} is a link, which trainctl does not follow; remove it", folder.display());
    }
    let entries = reading::listing(folder).known()?.into_iter().flatten();
    Ok(entries.map(|entry| entry.file_name().to_string_lossy().into_owned()).collect())
}

pub fn is_a_link(path: &Path) -> Result<bool, Unknown> {
    Ok(reading::entry(path).unless_transient()?.is_some_and(|entry| entry.is_symlink()))
}
