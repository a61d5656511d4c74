//! Reads files with three possible outcomes: present, absent, or unknown because the read failed.
//!
//! A network file system can answer "no such file" for a file that exists, and a missing mount looks like an empty
//! folder. So on such a file system, a file counts as absent only if a listing of its folder confirms that.
//!
//! Every read that can lead to a kill, a deletion, a launch or a judgement on a checkpoint goes through this module.
//! [`Reading`] has no default value, so each caller has to decide what to do when the outcome is unknown.

use std::fs::{self, Metadata};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use nix::errno::Errno;

use super::{mounts, user};

/// The errors with which a file system reports that it has lost its server or its disk.
const OUTAGE_ERRNOS: [Errno; 12] = [
    Errno::EIO,
    Errno::ESTALE,
    Errno::ENOTCONN,
    Errno::ECONNABORTED,
    Errno::ETIMEDOUT,
    Errno::EREMOTEIO,
    Errno::ECOMM,
    Errno::EHOSTDOWN,
    Errno::ESHUTDOWN,
    Errno::ENODEV,
    Errno::ENOLINK,
    Errno::ENXIO,
];

/// The outcome of a read.
#[derive(Debug)]
#[must_use]
pub enum Reading<T> {
    Present(T),
    /// The file is known not to exist.
    Absent,
    Unknown(ReadError),
}

/// The error for a read that failed. It is no evidence about whether the file exists or what it holds.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error("cannot read {}: {why}", path.display())]
pub struct ReadError {
    pub path: PathBuf,
    pub why: String,
    /// The file system may be at fault, so a later read may succeed. If this is false, somebody has to repair the file
    /// or its permissions.
    pub is_transient: bool,
}

impl<T> Reading<T> {
    /// Converts to a `Result`, in which an absent file is `None` and any failed read is an error.
    pub fn known(self) -> Result<Option<T>, ReadError> {
        match self {
            Self::Present(value) => Ok(Some(value)),
            Self::Absent => Ok(None),
            Self::Unknown(unknown) => Err(unknown),
        }
    }

    /// Like [`Self::known`], for an optional file: a permanent failure, such as another user's file, is `None` too.
    pub fn unless_transient(self) -> Result<Option<T>, ReadError> {
        match self.known() {
            Err(unknown) if !unknown.is_transient => Ok(None),
            other => other,
        }
    }

    pub fn exists(self) -> Result<bool, ReadError> {
        Ok(self.known()?.is_some())
    }
}

/// Applies `read` to `path`, and classifies the outcome. If `read` reports "no such file" although the folder lists the
/// file, `read` is called a second time.
pub fn read_with<T>(path: &Path, mut read: impl FnMut(&Path) -> io::Result<T>) -> Reading<T> {
    let mut result = read(path);
    if result.as_ref().is_err_and(|error| error.kind() == ErrorKind::NotFound) {
        match confirm_absent(path) {
            Ok(true) => return Reading::Absent,
            // The file may have been created after the first read.
            Ok(false) => result = read(path),
            Err(unknown) => return Reading::Unknown(unknown),
        }
    }
    match result {
        Ok(value) => Reading::Present(value),
        // The file may have been removed after it was listed.
        Err(error) if error.kind() == ErrorKind::NotFound && confirm_absent(path) == Ok(true) => Reading::Absent,
        Err(error) => Reading::Unknown(ReadError::new(path, &error)),
    }
}

/// Reads a whole file.
pub fn bytes(path: &Path) -> Reading<Vec<u8>> {
    read_with(path, |path| fs::read(path))
}

/// Reads a whole file as text, replacing invalid UTF-8.
pub fn text(path: &Path) -> Reading<String> {
    read_with(path, |path| Ok(String::from_utf8_lossy(&fs::read(path)?).into_owned()))
}

/// Reads the metadata of `path`, without following a link.
pub fn symlink_metadata(path: &Path) -> Reading<Metadata> {
    read_with(path, |path| fs::symlink_metadata(path))
}

/// Lists a folder. The outcome is unknown if the listing breaks off, or if it is empty because a mount is missing.
pub fn listing(path: &Path) -> Reading<Vec<fs::DirEntry>> {
    match read_with(path, |path| fs::read_dir(path)?.collect::<io::Result<Vec<_>>>()) {
        Reading::Present(entries) if entries.is_empty() => match mounts::require_mounted(path) {
            Ok(()) => Reading::Present(entries),
            Err(missing) => Reading::Unknown(ReadError::new(path, &missing.into())),
        },
        other => other,
    }
}

/// Checks a "no such file" answer for `path` against the listing of the nearest folder above it that exists.
fn confirm_absent(path: &Path) -> Result<bool, ReadError> {
    let path = &std::path::absolute(path).map_err(|error| ReadError::new(path, &error))?;
    if mounts::is_local(path) {
        return Ok(true);
    }
    mounts::require_mounted(path).map_err(|missing| ReadError::new(path, &missing.into()))?;
    for (child, folder) in path.ancestors().zip(path.ancestors().skip(1)) {
        let listed = fs::read_dir(folder).and_then(|entries| entries.collect::<io::Result<Vec<_>>>());
        match listed {
            Ok(entries) => {
                let entry = entries.iter().find(|entry| Some(&*entry.file_name()) == child.file_name());
                // A dangling link is listed, and still gives "no such file".
                return Ok(entry.is_none_or(|entry| entry.file_type().is_ok_and(|kind| kind.is_symlink())));
            }
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            // This user may enter the folder but not list it, so the first answer has to be accepted.
            Err(error) if error.kind() == ErrorKind::PermissionDenied && mode_denies_reading(folder) => break,
            Err(error) => return Err(ReadError::new(folder, &error)),
        }
    }
    Ok(true)
}

/// Whether permission bits explain a "permission denied" for `path`. If `path` itself cannot be examined, the bits of
/// the nearest folder above it are used.
fn mode_denies_reading(path: &Path) -> bool {
    const READ: u32 = 0o4;
    const SEARCH: u32 = 0o1;
    let Some(metadata) = path.ancestors().find_map(|path| fs::metadata(path).ok()) else { return false };
    let needed = if metadata.is_dir() { READ | SEARCH } else { READ };
    user::permission_bits(&metadata) & needed != needed
}

impl ReadError {
    /// Classifies the error from any call on `path`, including a call on a file that is already open.
    pub fn new(path: &Path, error: &io::Error) -> Self {
        if let Some(inner) = error.get_ref().and_then(|inner| inner.downcast_ref::<Self>()) {
            return inner.clone();
        }
        let is_transient = is_outage(error)
            || match error.kind() {
                ErrorKind::NotFound => !mounts::is_local(path),
                ErrorKind::PermissionDenied => !mounts::is_local(path) && !mode_denies_reading(path),
                _ => false,
            };
        Self { path: path.to_owned(), why: error.to_string(), is_transient }
    }

    /// Makes the error for a read whose result cannot be right, such as a file of zeros. It is transient unless the
    /// file is on a local disk.
    pub fn implausible(path: &Path, why: &str) -> Self {
        Self { path: path.to_owned(), why: why.to_owned(), is_transient: !mounts::is_local(path) }
    }
}

impl From<ReadError> for io::Error {
    fn from(unknown: ReadError) -> Self {
        Self::other(unknown)
    }
}

fn is_outage(error: &io::Error) -> bool {
    match (error.raw_os_error(), error.get_ref()) {
        (Some(number), _) => OUTAGE_ERRNOS.contains(&Errno::from_raw(number)),
        (None, Some(inner)) => {
            inner.is::<mounts::NotMounted>()
                || inner.downcast_ref::<ReadError>().is_some_and(|unknown| unknown.is_transient)
        }
        (None, None) => false,
    }
}

/// Whether any cause of `error` is a transient file system failure, so that the work is worth trying again.
pub fn is_transient(error: &anyhow::Error) -> bool {
    error.chain().any(|cause| {
        cause.is::<mounts::NotMounted>()
            || cause.downcast_ref::<ReadError>().is_some_and(|unknown| unknown.is_transient)
            || cause.downcast_ref::<io::Error>().is_some_and(is_outage)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_read_is_present_absent_or_unknown() {
        let folder = tempfile::tempdir().unwrap();
        fs::write(folder.path().join("file"), "text").unwrap();
        assert_eq!(text(&folder.path().join("file")).known(), Ok(Some("text".to_owned())));
        assert_eq!(text(&folder.path().join("no/such/file")).known(), Ok(None));
        assert!(!text(folder.path()).known().unwrap_err().is_transient);
        let stale = read_with(folder.path(), |_| Err::<(), _>(Errno::ESTALE.into())).known().unwrap_err();
        assert!(is_transient(&anyhow::Error::from(io::Error::from(stale)).context("while launching")));
    }
}
