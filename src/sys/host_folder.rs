//! The host folder: `/var/tmp/trainctl-UID`, a private folder for files that must work while a network mount does not.
//!
//! It is not in the home folder, which is often a network mount itself. No environment variable can move it, because
//! commands started by a shell, by cron and by systemd must all find the same locks.

use std::fs::{self, DirBuilder, Permissions};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use super::user;

const PARENT: &str = "/var/tmp";
const PREFIX: &str = "trainctl-";

/// Returns this user's host folder, if it exists.
pub fn find() -> Option<PathBuf> {
    of_user(user::uid())
}

/// Returns the host folder of the user `uid`, if it exists.
pub fn of_user(uid: u32) -> Option<PathBuf> {
    let usual = usual_path(uid);
    if private_folder_owner(&usual) == Some(uid) {
        return Some(usual);
    }
    all_host_folders().into_iter().find(|folder| private_folder_owner(folder) == Some(uid))
}

/// Returns this user's host folder, and creates it if needed. If another user has taken the usual name, the folder's
/// name gets a random suffix.
pub fn create() -> io::Result<PathBuf> {
    if let Some(folder) = find() {
        return Ok(folder);
    }
    match DirBuilder::new().mode(0o700).create(usual_path(user::uid())) {
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists && find().is_none() => {
            let prefix = format!("{PREFIX}{}.", user::uid());
            let private = Permissions::from_mode(0o700);
            drop(tempfile::Builder::new().prefix(&prefix).permissions(private).tempdir_in(PARENT)?.keep());
        }
        Err(error) if error.kind() != io::ErrorKind::AlreadyExists => return Err(error),
        _ => {}
    }
    find().ok_or_else(|| io::Error::other(format!("cannot make a private folder in {PARENT}")))
}

/// Lists the host folders that this user may read, starting with the user's own. Root can act for the owner of any run,
/// so root gets the folders of all users.
pub fn readable() -> Vec<PathBuf> {
    let own = find();
    let mut folders = Vec::from_iter(own.clone());
    if user::uid() == 0 {
        folders.extend(all_host_folders().into_iter().filter(|folder| Some(folder) != own.as_ref()));
    }
    folders
}

/// Hashes `path` to a short file name, under which something about that path can be stored in the host folder.
pub fn name_for(path: &Path) -> String {
    blake3::hash(path.as_os_str().as_bytes()).to_hex()[..24].to_owned()
}

fn usual_path(uid: u32) -> PathBuf {
    Path::new(PARENT).join(format!("{PREFIX}{uid}"))
}

/// Lists the host folders of all users, sorted by name. A folder counts only if the user in its name owns it.
fn all_host_folders() -> Vec<PathBuf> {
    let entries = fs::read_dir(PARENT).into_iter().flatten().flatten();
    let mut folders: Vec<PathBuf> = entries
        .map(|entry| entry.path())
        .filter(|folder| uid_in_name(folder).is_some_and(|uid| private_folder_owner(folder) == Some(uid)))
        .collect();
    folders.sort();
    folders
}

fn uid_in_name(folder: &Path) -> Option<u32> {
    let name = folder.file_name()?.to_str()?.strip_prefix(PREFIX)?;
    name.split('.').next()?.parse().ok()
}

/// Returns the owner of `folder`, provided that it is a folder, is not a link, and is closed to all other users.
fn private_folder_owner(folder: &Path) -> Option<u32> {
    let entry = fs::symlink_metadata(folder).ok()?;
    (entry.is_dir() && entry.mode() & 0o077 == 0).then_some(entry.uid())
}
