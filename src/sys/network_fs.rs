//! Second witnesses, for the answers that a network file system can get wrong. A local disk is taken at its word.

use std::fs;
use std::io::{self, ErrorKind, Read};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::Duration;

use nix::fcntl::{PosixFadviseAdvice, posix_fadvise};

use crate::sys::reading::{self, Reading, Unknown};
use crate::sys::{mounts, user};

/// Long enough for a client's cached answers to lapse.
pub const PAUSE: Duration = Duration::from_secs(1);

/// Follows links.
pub fn exists(path: &Path) -> Result<bool, Unknown> {
    Ok(reading::of(path, |path| fs::metadata(path)).unless_transient()?.is_some())
}

/// For a file that was listed a moment ago, so that its absence is no answer either.
pub fn of_listed<T>(path: &Path, read: impl FnMut(&Path) -> io::Result<T>) -> Result<T, Unknown> {
    reading::of(path, read).known()?.ok_or_else(|| Unknown::new(path, &nix::errno::Errno::ENOENT.into()))
}

/// Asks by name for something that a listing has left out.
pub fn confirm_unlisted(path: &Path) -> Result<(), Unknown> {
    match !mounts::is_local(path) && exists(path)? {
        true => Err(Unknown::implausible(path, "it is there, but the listing of its folder leaves it out")),
        false => Ok(()),
    }
}

/// At most `limit` bytes. Zeros that may be wrong are not left in the cache, so that the next read asks the server.
pub fn read_up_to(path: &Path, limit: u64) -> io::Result<Vec<u8>> {
    let (file, mut bytes) = (fs::File::open(path)?, Vec::new());
    (&file).take(limit).read_to_end(&mut bytes)?;
    // The second read is for a file that was being rewritten.
    if bytes.is_empty()
        && !mounts::is_local(path)
        && file.metadata()?.len() > 0
        && (&file).take(limit).read_to_end(&mut bytes)? == 0
    {
        return Err(ends_early(path).into());
    }
    if are_doubtful_zeros(path, &bytes) {
        forget(&file);
    }
    Ok(bytes)
}

pub fn ends_early(path: &Path) -> Unknown {
    Unknown::implausible(path, "it ends before its size")
}

/// A client gives zeros for the part of a file that a server does not have, or that it cannot reach.
pub fn are_doubtful_zeros(path: &Path, bytes: &[u8]) -> bool {
    are_zeros(bytes) && !mounts::is_local(path)
}

pub fn are_zeros(bytes: &[u8]) -> bool {
    !bytes.is_empty() && bytes.iter().all(|byte| *byte == 0)
}

/// Drops a file from this host's cache, where the file system allows it.
pub fn forget(file: &fs::File) {
    let _ = posix_fadvise(file, 0, 0, PosixFadviseAdvice::POSIX_FADV_DONTNEED);
}

pub fn forget_path(path: &Path) {
    let _ = fs::File::open(path).map(|file| forget(&file));
}

/// Marks a failed change to the entries of `folder` as one that may pass, if nothing in sight explains it.
pub fn of_a_write(folder: &Path, error: io::Error) -> io::Error {
    let is_open_to_this_user = |entry: fs::Metadata| match user::uid() {
        0 => true,
        uid if uid == entry.uid() => entry.mode() & 0o300 == 0o300,
        _ if entry.gid() == user::gid() || user::groups().contains(&entry.gid()) => entry.mode() & 0o030 == 0o030,
        _ => entry.mode() & 0o003 == 0o003,
    };
    let is_unexplained = matches!(error.kind(), ErrorKind::NotFound | ErrorKind::PermissionDenied)
        && !mounts::is_local(folder)
        && match reading::of(folder, |folder| fs::metadata(folder)) {
            Reading::Present(entry) => error.kind() == ErrorKind::NotFound || is_open_to_this_user(entry),
            Reading::Absent => false,
            Reading::Unknown(unknown) => unknown.is_transient,
        };
    if is_unexplained { Unknown::implausible(folder, &error.to_string()).into() } else { error }
}

/// Succeeds if the file is known to be gone afterwards.
pub fn remove_file(path: &Path) -> io::Result<()> {
    match fs::remove_file(path) {
        Err(error) if error.kind() == ErrorKind::NotFound && !reading::entry(path).exists()? => Ok(()),
        removed => removed.map_err(|error| of_a_write(path.parent().unwrap_or(path), error)),
    }
}
