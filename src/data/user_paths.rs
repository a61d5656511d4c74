//! Reads the paths that a user gives. Each function answers yes, no or an error, and never turns a failed read into a
//! no.
//!
//! This builds on [`reading`]. A user's path may lead through links to another file system, so absence is confirmed at
//! the place where the links lead.

use std::ffi::OsString;
use std::fs::{self, File, Metadata};
use std::io::{self, ErrorKind, Read};
use std::path::{Path, PathBuf};

use crate::sys::reading::{self, ReadError};
use crate::sys::{mounts, paths};

/// Returns the absolute path that `path` leads to through its links, whether or not it exists.
pub fn real_path(path: &Path) -> PathBuf {
    paths::resolve(&std::path::absolute(Path::new(".").join(path)).unwrap_or_else(|_| path.to_owned()))
}

/// Applies `read` to `path`. Returns `None` only if it is confirmed that nothing is there.
pub fn read_with<T>(path: &Path, read: impl Fn(&Path) -> io::Result<T>) -> Result<Option<T>, ReadError> {
    match read(path) {
        Ok(value) => Ok(Some(value)),
        Err(error) => match error.kind() {
            ErrorKind::NotFound => reading::read_with(&real_path(path), read).known(),
            // No file can have such a name.
            ErrorKind::NotADirectory | ErrorKind::InvalidFilename => Ok(None),
            ErrorKind::InvalidInput if error.raw_os_error().is_none() => Ok(None),
            _ => Err(ReadError::new(&real_path(path), &error)),
        },
    }
}

/// Returns the metadata of `path`, following links, or `None` if nothing is there.
pub fn metadata(path: &Path) -> Result<Option<Metadata>, ReadError> {
    read_with(path, |path| fs::metadata(path))
}

pub fn exists(path: &Path) -> Result<bool, ReadError> {
    Ok(metadata(path)?.is_some())
}

pub fn is_file(path: &Path) -> Result<bool, ReadError> {
    Ok(metadata(path)?.is_some_and(|entry| entry.is_file()))
}

pub fn is_dir(path: &Path) -> Result<bool, ReadError> {
    Ok(metadata(path)?.is_some_and(|entry| entry.is_dir()))
}

pub fn size(path: &Path) -> Result<Option<u64>, ReadError> {
    Ok(metadata(path)?.map(|entry| entry.len()))
}

/// Reads a text file, or returns `None` if there is none.
///
/// A failing network file system can return zeros or too few bytes without an error, so there both count as a failed
/// read.
pub fn read_text_file(path: &Path) -> Result<Option<Vec<u8>>, ReadError> {
    let read = |path: &Path| {
        let mut file = File::open(path)?;
        let size = file.metadata()?.len();
        let mut bytes = Vec::new();
        file.read_to_end(&mut bytes)?;
        Ok((bytes, size))
    };
    let Some((bytes, size)) = read_with(path, read)? else { return Ok(None) };
    // It takes four zeros in a row, because valid UTF-16 text contains single zeros.
    let is_suspect = (bytes.len() as u64) < size.max(1) || memchr::memmem::find(&bytes, &[0; 4]).is_some();
    if is_suspect && !mounts::is_local(&real_path(path)) {
        let why =
            "it reads as zeros or cut short; check its mount, and if the mount is healthy, restore or remove the file";
        return Err(ReadError::implausible(&real_path(path), why));
    }
    Ok(Some(bytes))
}

/// Returns the sorted names in a folder, without the hidden ones, or `None` if there is no such folder.
pub fn visible_names(folder: &Path) -> Result<Option<Vec<OsString>>, ReadError> {
    let Some(entries) = reading::listing(&real_path(folder)).known()? else { return Ok(None) };
    let mut names: Vec<OsString> = entries.iter().map(fs::DirEntry::file_name).collect();
    names.retain(|name| !name.as_encoded_bytes().starts_with(b"."));
    names.sort();
    Ok(Some(names))
}

/// Returns `path` if it exists, and otherwise its nearest ancestor that does.
pub fn nearest_existing(path: &Path) -> Result<&Path, ReadError> {
    for ancestor in path.ancestors() {
        if ancestor.as_os_str().is_empty() || exists(ancestor)? {
            return Ok(ancestor);
        }
    }
    Ok(path)
}

/// Whether `error` comes from a failed file system operation. Such an error says nothing about a file's content.
pub fn is_read_failure(error: &anyhow::Error) -> bool {
    error.chain().any(|cause| cause.is::<ReadError>() || cause.is::<mounts::NotMounted>()) || os_error(error).is_some()
}

/// If `error` was caused by a failed read of `path`, returns only that failure. This drops any context that calls the
/// file damaged, which a failed read does not prove. Other errors are returned unchanged.
pub fn reduce_to_read_failure(path: &Path, error: anyhow::Error) -> anyhow::Error {
    if let Some(unknown) = error.downcast_ref::<ReadError>() {
        return unknown.clone().into();
    }
    let real_path = real_path(path);
    match os_error(&error) {
        Some(cause) => ReadError::new(&real_path, cause).into(),
        None => error,
    }
}

/// Returns the failed system call among the causes of `error`, if there is one.
fn os_error(error: &anyhow::Error) -> Option<&io::Error> {
    error.chain().filter_map(|cause| cause.downcast_ref::<io::Error>()).find(|error| error.raw_os_error().is_some())
}

/// Resolves the links in the folder of a dataset's prefix, as the probe does.
pub fn real_prefix(prefix: &Path) -> PathBuf {
    let folder = prefix.parent().and_then(|folder| folder.canonicalize().ok());
    folder.zip(prefix.file_name()).map_or_else(|| prefix.to_owned(), |(folder, name)| folder.join(name))
}
