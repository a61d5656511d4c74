//! Takes and tests file locks (`flock`), which the kernel releases when their holder dies.
//!
//! A network file system may have no locks, or locks that apply to only one host. [`acquire_in_shared_folder`] makes up
//! for that with a second lock in the host folder.

use std::fs::{self, File, OpenOptions, Permissions, TryLockError};
use std::io;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::Path;
use std::time::{Duration, Instant};

use super::{files, holders, host_folder, mounts, reading, user};

/// The subfolder of the host folder that has a local lock file for each lock on an unreliable file system.
const HOST_LOCKS_DIR: &str = "locks";
/// The mode with which an earlier release created lock files in shared folders. Any user can hold such a lock.
const LEGACY_MODE: u32 = 0o666;
/// How long to wait for a lock file with [`LEGACY_MODE`], in case the earlier release is using it.
const LEGACY_LOCK_TIMEOUT: Duration = Duration::from_secs(3);

/// The locks that [`acquire_in_shared_folder`] was able to take. Dropping this releases them.
pub struct SharedFolderLock {
    _in_place: Option<File>,
    _on_this_host: Option<File>,
}

/// Locks `path` exclusively, and creates the file if needed. Returns `None` if the lock is still held by another
/// process after `timeout`.
///
/// [`is_held`] takes the lock for an instant, so `timeout` should not be zero.
pub fn acquire(path: &Path, mode: u32, timeout: Duration) -> io::Result<Option<File>> {
    lock_exclusively(open(path, mode)?, timeout)
}

fn lock_exclusively(file: File, timeout: Duration) -> io::Result<Option<File>> {
    let deadline = Instant::now() + timeout;
    loop {
        match file.try_lock() {
            Ok(()) => return Ok(Some(file)),
            Err(TryLockError::Error(error)) => return Err(error),
            Err(TryLockError::WouldBlock) if Instant::now() >= deadline => return Ok(None),
            Err(TryLockError::WouldBlock) => std::thread::sleep(Duration::from_millis(2)),
        }
    }
}

/// Like [`acquire`], for a folder that other users may enter and whose file system may have no working locks.
///
/// The lock always excludes this user's other processes on this host. A caller that must also exclude other users or
/// other hosts needs a further guard.
pub fn acquire_in_shared_folder(path: &Path, timeout: Duration) -> io::Result<Option<SharedFolderLock>> {
    let folder = path.parent().unwrap_or(path);

    // An error from the host lock means that the host folder cannot be written. Only `path` itself is locked then.
    let mut host_lock = None;
    if !mounts::is_local(path) || has_legacy_mode(path) {
        host_lock = Some(acquire_on_this_host(path, timeout));
    }
    if matches!(host_lock, Some(Ok(None))) {
        return Ok(None);
    }

    let _legacy_lock = if has_legacy_mode(path) { remove_legacy_lock(path, timeout) } else { None };

    let locked = open(path, files::PRIVATE).and_then(|file| {
        give_to_folder_owner(&file, folder);
        lock_exclusively(file, timeout)
    });
    let at_same_path = match locked {
        Ok(Some(file)) => Some(file),
        Ok(None) => return Ok(None),
        Err(error) if is_unsupported(&error) || is_another_users_lock(&error, path, folder) => None,
        Err(error) => return Err(error),
    };

    if at_same_path.is_none() && host_lock.is_none() {
        host_lock = Some(acquire_on_this_host(path, timeout));
    }
    let on_this_host = match host_lock {
        Some(Ok(Some(file))) => Some(file),
        Some(Ok(None)) => return Ok(None),
        Some(Err(_)) | None => None,
    };
    Ok(Some(SharedFolderLock { _in_place: at_same_path, _on_this_host: on_this_host }))
}

fn has_legacy_mode(path: &Path) -> bool {
    fs::symlink_metadata(path).is_ok_and(|lock| lock.mode() & 0o777 == LEGACY_MODE)
}

/// Removes a lock file that any user can open, and returns its lock if that could be taken first.
///
/// Changing the file's mode would not shut out a process that has it open already, so a new file has to replace it.
fn remove_legacy_lock(path: &Path, timeout: Duration) -> Option<File> {
    let lock = File::open(path).and_then(|file| lock_exclusively(file, timeout.min(LEGACY_LOCK_TIMEOUT)));
    let _ = fs::remove_file(path);
    lock.ok().flatten()
}

/// Whether `error` arose only because another user created the lock file, in a folder that this user may write to.
fn is_another_users_lock(error: &io::Error, path: &Path, folder: &Path) -> bool {
    error.kind() == io::ErrorKind::PermissionDenied
        && fs::symlink_metadata(path).is_ok_and(|lock| lock.uid() != user::uid())
        && nix::unistd::access(folder, nix::unistd::AccessFlags::W_OK).is_ok()
}

/// Locks the file in the host folder that stands for `path`.
fn acquire_on_this_host(path: &Path, timeout: Duration) -> io::Result<Option<File>> {
    let folder = host_folder::create()?.join(HOST_LOCKS_DIR);
    fs::create_dir_all(&folder)?;
    acquire(&folder.join(host_folder::name_for(path)), files::PRIVATE, timeout)
}

/// Gives a lock file that root has created to the owner of its folder. Otherwise a cron job that runs as root would
/// lock that user out.
fn give_to_folder_owner(lock: &File, folder: &Path) {
    // A file with content or with a second hard link could be any of root's files, and must not be given away.
    let is_roots_lock_file =
        || lock.metadata().is_ok_and(|lock| lock.uid() == 0 && lock.nlink() == 1 && lock.len() == 0);
    if user::uid() == 0
        && let Ok(folder) = folder.metadata()
        && folder.uid() != 0
        && is_roots_lock_file()
    {
        let _ = std::os::unix::fs::fchown(lock, Some(folder.uid()), Some(folder.gid()));
    }
}

/// Whether `error` means that the file system has no locks.
pub fn is_unsupported(error: &io::Error) -> bool {
    error.kind() == io::ErrorKind::Unsupported || error.raw_os_error() == Some(nix::libc::ENOLCK)
}

/// Whether some process holds an exclusive lock on `path`.
///
/// On a network file system `false` proves little, because locks may apply to only one host or one mount.
pub fn is_held(path: &Path) -> io::Result<bool> {
    let Some(file) = reading::read_with(path, |path| File::open(path)).known()? else { return Ok(false) };
    match file.try_lock_shared() {
        // Unlock explicitly. A child that another thread has just forked would keep the lock after the file is closed.
        Ok(()) => file.unlock().map(|()| false),
        Err(TryLockError::WouldBlock) => Ok(true),
        Err(TryLockError::Error(error)) if is_unsupported(&error) => Ok(false),
        Err(TryLockError::Error(error)) => Err(error),
    }
}

/// Waits for a shared or an exclusive lock on `path`.
///
/// While another process holds the lock, `waiting` is called every 100 ms with a description of that process, and can
/// return false to give up. The result is `None` after giving up, or if the file system has no locks.
pub fn wait_for(path: &Path, is_shared: bool, waiting: impl Fn(&str) -> bool) -> io::Result<Option<File>> {
    let file = open(path, files::PRIVATE)?;
    loop {
        let locked = if is_shared { file.try_lock_shared() } else { file.try_lock() };
        match locked {
            Ok(()) => return Ok(Some(file)),
            Err(TryLockError::Error(error)) if !is_unsupported(&error) => return Err(error),
            Err(TryLockError::WouldBlock) if waiting(&holders::lock_holder(path)) => {
                std::thread::sleep(Duration::from_millis(100))
            }
            Err(_) => return Ok(None),
        }
    }
}

fn open(path: &Path, mode: u32) -> io::Result<File> {
    let mut options = OpenOptions::new();
    let file = options.read(true).write(true).create(true).mode(mode).custom_flags(nix::libc::O_NOFOLLOW).open(path)?;
    // Anyone who can open a lock file can hold the lock, so correct the mode of a file from an earlier release.
    let _ = file.set_permissions(Permissions::from_mode(mode));
    Ok(file)
}
