//! Double-checks the answers that a network file system can get wrong.
//!
//! While a server is unavailable, a client may leave files out of a listing, return zeros or a short read, or refuse
//! access. These functions turn such answers into transient errors. The answers of a local disk are trusted.

use std::fs;
use std::io::{self, ErrorKind, Read};
use std::path::Path;
use std::time::Duration;

use nix::fcntl::{PosixFadviseAdvice, posix_fadvise};

use crate::sys::reading::{self, ReadError, Reading};
use crate::sys::{mounts, user};

/// How long to wait before asking again, so that the client's cached answers have expired.
pub const CACHE_EXPIRY: Duration = Duration::from_secs(1);

/// Whether `path` exists, following links. A path that is permanently unreadable counts as absent.
pub fn exists(path: &Path) -> Result<bool, ReadError> {
    Ok(reading::read_with(path, |path| fs::metadata(path)).unless_transient()?.is_some())
}

/// Applies `read` to a file that was listed a moment ago. If the file is now absent, that is an error too.
pub fn read_listed<T>(path: &Path, read: impl FnMut(&Path) -> io::Result<T>) -> Result<T, ReadError> {
    reading::read_with(path, read).known()?.ok_or_else(|| ReadError::new(path, &nix::errno::Errno::ENOENT.into()))
}

/// Confirms that a path which is missing from its folder's listing does not exist, by looking it up by name.
pub fn confirm_unlisted(path: &Path) -> Result<(), ReadError> {
    if !mounts::is_local(path) && exists(path)? {
        return Err(ReadError::implausible(path, "it is there, but the listing of its folder leaves it out"));
    }
    Ok(())
}

/// Reads at most `limit` bytes of a file.
///
/// On a network file system, reading nothing from a file that is not empty is an error. If the file reads as zeros,
/// they are dropped from the page cache, so that the next read asks the server again.
pub fn read_up_to(path: &Path, limit: u64) -> io::Result<Vec<u8>> {
    let file = fs::File::open(path)?;
    let mut bytes = Vec::new();
    (&file).take(limit).read_to_end(&mut bytes)?;
    // Read once more before reporting an error, because the file may have been in the middle of a rewrite.
    if bytes.is_empty()
        && !mounts::is_local(path)
        && file.metadata()?.len() > 0
        && (&file).take(limit).read_to_end(&mut bytes)? == 0
    {
        return Err(short_read_error(path).into());
    }
    if are_suspect_zeros(path, &bytes) {
        drop_cached_pages(&file);
    }
    Ok(bytes)
}

/// Returns the error for a file that gave fewer bytes than its size.
pub fn short_read_error(path: &Path) -> ReadError {
    ReadError::implausible(path, "it gave fewer bytes than its size")
}

/// Whether `bytes` are all zeros and came from a network file system. A client returns zeros for the part of a file
/// that a server does not have, or whose server it cannot reach.
pub fn are_suspect_zeros(path: &Path, bytes: &[u8]) -> bool {
    are_zeros(bytes) && !mounts::is_local(path)
}

/// Whether `bytes` is not empty and holds only zeros.
pub fn are_zeros(bytes: &[u8]) -> bool {
    !bytes.is_empty() && bytes.iter().all(|byte| *byte == 0)
}

/// Drops a file from this host's page cache, if the file system allows that.
pub fn drop_cached_pages(file: &fs::File) {
    let _ = posix_fadvise(file, 0, 0, PosixFadviseAdvice::POSIX_FADV_DONTNEED);
}

/// Like [`drop_cached_pages`], for a file that is not open.
pub fn drop_cached_pages_of(path: &Path) {
    if let Ok(file) = fs::File::open(path) {
        drop_cached_pages(&file);
    }
}

/// Classifies the error from creating, renaming or removing an entry of `folder`.
///
/// On a network file system, "no such file" or "permission denied" becomes a transient error if the folder's own state
/// does not explain it. Any other error is returned unchanged.
pub fn classify_write_error(folder: &Path, error: io::Error) -> io::Error {
    if !matches!(error.kind(), ErrorKind::NotFound | ErrorKind::PermissionDenied) || mounts::is_local(folder) {
        return error;
    }
    let is_unexplained = match reading::read_with(folder, |folder| fs::metadata(folder)) {
        Reading::Present(metadata) => error.kind() == ErrorKind::NotFound || mode_allows_writing(&metadata),
        Reading::Absent => false,
        Reading::Unknown(unknown) => unknown.is_transient,
    };
    if is_unexplained { ReadError::implausible(folder, &error.to_string()).into() } else { error }
}

/// Whether a folder's permission bits let this user change its entries.
fn mode_allows_writing(folder: &fs::Metadata) -> bool {
    const WRITE_AND_SEARCH: u32 = 0o3;
    user::permission_bits(folder) & WRITE_AND_SEARCH == WRITE_AND_SEARCH
}

/// Removes a file. It succeeds if the file is known to be gone afterwards, even if it was already absent.
pub fn remove_file(path: &Path) -> io::Result<()> {
    match fs::remove_file(path) {
        Err(error) if error.kind() == ErrorKind::NotFound && !reading::symlink_metadata(path).exists()? => Ok(()),
        removed => removed.map_err(|error| classify_write_error(path.parent().unwrap_or(path), error)),
    }
}
