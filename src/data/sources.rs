//! Expands the files, folders and globs of a config into lists of files, and detects when a file has changed.

use std::collections::HashSet;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};
use serde::{Deserialize, Serialize};

use super::user_paths;
use super::walk::Walk;
use crate::sys::reading::ReadError;

const DATA_SUFFIXES: [&str; 6] = [".parquet", ".jsonl", ".ndjson", ".gz", ".zst", ".zstd"];
/// Files that often accompany a dataset and are never data. They are left out without a warning.
const METADATA_SUFFIXES: [&str; 7] = [".md", "/readme", "/license", "/_success", ".crc", ".yaml", ".log"];

/// A file's size and timestamps, which change whenever the file does.
///
/// It includes the change time (ctime), because an editor or a copy can restore the modification time but not that.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct FileStamp {
    pub size: u64,
    /// The modification time and then the change time, each as seconds and nanoseconds.
    times: [i64; 4],
}

impl FileStamp {
    /// Whether the file shows as empty although it had content `earlier` and has not changed since. A file cannot lose
    /// its bytes and keep its change time, so the file system is then at fault.
    pub fn is_falsely_empty(&self, earlier: &Self) -> bool {
        self.size == 0 && earlier.size > 0 && self.times == earlier.times
    }

    pub fn of(path: &Path) -> Result<Self> {
        let file = fs::metadata(path).map_err(|error| ReadError::new(&user_paths::real_path(path), &error))?;
        Ok(Self { size: file.len(), times: [file.mtime(), file.mtime_nsec(), file.ctime(), file.ctime_nsec()] })
    }
}

/// The result of expanding one file, folder or glob.
#[derive(Default)]
pub struct SourceFiles {
    pub files: Vec<PathBuf>,
    /// Files in a folder that were not taken as data but might be, so the user is warned about them.
    pub left_out: Vec<PathBuf>,
    pub empty_folders: Vec<PathBuf>,
}

/// Returns every file that `pattern` names or contains, sorted. Hidden names are skipped, and a dead link is an error.
pub fn files(pattern: &Path) -> Result<SourceFiles> {
    let mut walk = Walk::default();
    let files = all_files(&mut walk, pattern);
    refuse_dead_links(&walk)?;
    Ok(SourceFiles { files: files?, left_out: Vec::new(), empty_folders: walk.empty_folders })
}

/// Like [`files`], but it skips dead links. It is for a program's output, whose links may resolve only inside that
/// program's container.
pub fn files_without_dead_links(pattern: &Path) -> Result<Vec<PathBuf>> {
    all_files(&mut Walk::default(), pattern)
}

fn all_files(walk: &mut Walk<'_>, pattern: &Path) -> Result<Vec<PathBuf>> {
    Ok(walk.matches(pattern)?.iter().map(|path| walk.files(path)).collect::<Result<Vec<_>>>()?.concat())
}

/// Like [`files`], but from a folder it takes only the files that look like data. It does not enter the folder
/// `except`.
pub fn data_files(pattern: &Path, except: Option<&Path>) -> Result<SourceFiles> {
    let mut walk = Walk::new(except);
    let mut data = Vec::new();
    let mut left_out = Vec::new();
    let matches = walk.matches(pattern);
    refuse_dead_links(&walk)?;
    for path in matches? {
        let mut found = walk.files(&path)?;
        let is_a_folder = found.first() != Some(&path);
        if is_a_folder {
            let json_files: Vec<PathBuf> = found.extract_if(.., |file| has_suffix(file, ".json")).collect();
            left_out.extend(found.extract_if(.., |file| !is_data(file)).filter(|file| !is_metadata(file)));
            // In a folder that has other data, `.json` files usually only describe that data.
            if found.is_empty() {
                found = json_files;
            } else {
                left_out.extend(json_files);
            }
        }
        data.append(&mut found);
    }
    refuse_dead_links(&walk)?;
    // A glob can match both a folder and what is in it.
    let mut seen = HashSet::new();
    data.retain(|file| seen.insert(file.clone()));
    ensure!(!data.is_empty(), "{} has no parquet, JSON Lines, .gz or .zst file; correct the path", pattern.display());
    if let Some(file) = data.iter().find(|file| file.to_str().is_none()) {
        bail!("the name of {} is not UTF-8; rename it", file.display());
    }
    Ok(SourceFiles { files: data, left_out, empty_folders: walk.empty_folders })
}

fn has_suffix(file: &Path, suffix: &str) -> bool {
    file.to_string_lossy().to_lowercase().ends_with(suffix)
}

fn is_data(file: &Path) -> bool {
    DATA_SUFFIXES.iter().any(|suffix| has_suffix(file, suffix)) && !has_suffix(file, ".tar.gz")
}

fn is_metadata(file: &Path) -> bool {
    METADATA_SUFFIXES.iter().any(|suffix| has_suffix(file, suffix))
}

/// Fails if the walk met a dead link, because it may point to a whole folder of data on an unavailable file system.
fn refuse_dead_links(walk: &Walk<'_>) -> Result<(), ReadError> {
    let Some(link) = walk.dead_links.iter().find(|link| !is_metadata(link)) else { return Ok(()) };
    let why = "it is a link to nothing; check its mount, or remove it";
    Err(ReadError { path: link.clone(), ..ReadError::implausible(&user_paths::real_path(link), why) })
}
