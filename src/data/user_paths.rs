//! Looks at the paths that a user gives. Each answer is yes, no, or an error: a failed look is never a no.
//!
//! Such a path may lead through links to another file system, so absence is judged where the links lead.

use std::ffi::OsString;
use std::fs::{self, File, Metadata};
use std::io::{self, ErrorKind, Read};
use std::path::{Path, PathBuf};

use crate::sys::reading::{self, Unknown};
use crate::sys::{mounts, paths};

/// Where `path` leads, whether or not it exists.
pub fn real(path: &Path) -> PathBuf {
    paths::resolve(&std::path::absolute(Path::new(".").join(path)).unwrap_or_else(|_| path.to_owned()))
}

/// Applies `read` to `path`. `None` if nothing is there.
pub fn with<T>(path: &Path, read: impl Fn(&Path) -> io::Result<T>) -> Result<Option<T>, Unknown> {
    match read(path) {
        Ok(value) => Ok(Some(value)),
        Err(error) => match error.kind() {
            ErrorKind::NotFound => reading::of(&real(path), read).known(),
            // No file can have such a name.
            ErrorKind::NotADirectory | ErrorKind::InvalidFilename => Ok(None),
            ErrorKind::InvalidInput if error.raw_os_error().is_none() => Ok(None),
            _ => Err(Unknown::new(&real(path), &error)),
        },
    }
}

/// Follows links. `None` if nothing is there.
pub fn at(path: &Path) -> Result<Option<Metadata>, Unknown> {
    with(path, |path| fs::metadata(path))
}

pub fn exists(path: &Path) -> Result<bool, Unknown> {
    Ok(at(path)?.is_some())
}

pub fn is_file(path: &Path) -> Result<bool, Unknown> {
    Ok(at(path)?.is_some_and(|entry| entry.is_file()))
}

pub fn is_dir(path: &Path) -> Result<bool, Unknown> {
    Ok(at(path)?.is_some_and(|entry| entry.is_dir()))
}

pub fn size(path: &Path) -> Result<Option<u64>, Unknown> {
    Ok(at(path)?.map(|entry| entry.len()))
}

/// Of a file that holds text. From a network file system, zeros or too few bytes are a failed read.
pub fn text_bytes(path: &Path) -> Result<Option<Vec<u8>>, Unknown> {
    let read = |path: &Path| {
        let (mut file, mut bytes) = (File::open(path)?, Vec::new());
        let size = file.metadata()?.len();
        file.read_to_end(&mut bytes).map(|_| (bytes, size))
    };
    let Some((bytes, size)) = with(path, read)? else { return Ok(None) };
    // UTF-16 has single zeros.
    let is_suspect = (bytes.len() as u64) < size.max(1) || memchr::memmem::find(&bytes, &[0; 4]).is_some();
    if is_suspect && !mounts::is_local(&real(path)) {
        let why = "it reads as zeros or cut short; check its mount, and if that is sound, restore or remove the file";
        return Err(Unknown::implausible(&real(path), why));
    }
    Ok(Some(bytes))
}

/// The names in a folder that are not hidden, sorted. `None` if there is no such folder.
pub fn names(folder: &Path) -> Result<Option<Vec<OsString>>, Unknown> {
    let Some(entries) = reading::listing(&real(folder)).known()? else { return Ok(None) };
    let mut names: Vec<OsString> = entries.iter().map(fs::DirEntry::file_name).collect();
    names.retain(|name| !name.as_encoded_bytes().starts_with(b"."));
    names.sort();
    Ok(Some(names))
}

/// `path`, or the nearest folder above it that exists.
pub fn nearest(path: &Path) -> Result<&Path, Unknown> {
    for above in path.ancestors() {
        if above.as_os_str().is_empty() || exists(above)? {
            return Ok(above);
        }
    }
    Ok(path)
}

/// Whether a file system has refused something. The error then says nothing of what the file holds.
pub fn has_failed(error: &anyhow::Error) -> bool {
    error.chain().any(|cause| cause.is::<Unknown>() || cause.is::<mounts::NotMounted>()) || of_a_call(error).is_some()
}

/// Keeps of `error` only the call that failed, if one did, and so drops any verdict on the file's content.
pub fn without_a_verdict(path: &Path, error: anyhow::Error) -> anyhow::Error {
    let unknown = error.downcast_ref::<Unknown>().cloned();
    unknown.or_else(|| Some(Unknown::new(&real(path), of_a_call(&error)?))).map_or(error, anyhow::Error::new)
}

fn of_a_call(error: &anyhow::Error) -> Option<&io::Error> {
    error.chain().filter_map(|cause| cause.downcast_ref::<io::Error>()).find(|error| error.raw_os_error().is_some())
}
