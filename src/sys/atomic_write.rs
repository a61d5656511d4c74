//! Writes whole files atomically: a reader sees the old content or the new content, and never a part of it.
//!
//! Each function writes a temporary file in the same folder, and renames it into place. Code outside `sys` uses these
//! functions through [`super::files`].

use std::fs::{File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::Path;

use tempfile::NamedTempFile;

/// The mode of a file that only its owner may read.
pub const PRIVATE: u32 = 0o600;
/// The mode of a file that anyone may read.
pub const READABLE: u32 = 0o644;

/// Creates or replaces a file without syncing it. A power cut may undo the write, so use this for data that can be
/// derived again.
pub fn replace(path: &Path, bytes: &[u8], mode: u32) -> io::Result<()> {
    write_temporary(path, bytes, mode)?.persist(path)?;
    Ok(())
}

/// Creates or replaces a file, and syncs it so that it survives a power cut.
pub fn replace_durably(path: &Path, bytes: &[u8], mode: u32) -> io::Result<()> {
    let file = write_temporary(path, bytes, mode)?;
    file.as_file().sync_all()?;
    file.persist(path)?;
    sync_folder_of(path);
    Ok(())
}

/// Creates a file, and syncs it so that it survives a power cut. Fails with `AlreadyExists` if the file exists.
pub fn create_durably(path: &Path, bytes: &[u8], mode: u32) -> io::Result<()> {
    let file = write_temporary(path, bytes, mode)?;
    file.as_file().sync_all()?;
    file.persist_noclobber(path)?;
    sync_folder_of(path);
    Ok(())
}

/// Syncs a folder's entries to disk. Errors are ignored, because some network file systems cannot sync a folder.
pub fn sync_folder(folder: &Path) {
    let _ = File::open(folder).and_then(|folder| folder.sync_all());
}

/// Syncs the folder that contains `path`.
pub fn sync_folder_of(path: &Path) {
    sync_folder(folder_of(path));
}

fn write_temporary(path: &Path, bytes: &[u8], mode: u32) -> io::Result<NamedTempFile> {
    // The file is opened here because `NamedTempFile::new_in` hides the errno, which callers need to detect an outage.
    let create = |name: &Path| File::options().read(true).write(true).create_new(true).mode(PRIVATE).open(name);
    let mut file = tempfile::Builder::new().make_in(folder_of(path), create)?;
    file.write_all(bytes)?;
    file.as_file().set_permissions(Permissions::from_mode(mode))?;
    Ok(file)
}

fn folder_of(path: &Path) -> &Path {
    match path.parent() {
        Some(parent) if !parent.as_os_str().is_empty() => parent,
        _ => Path::new("."),
    }
}
