//! Expands the files, folders and globs of a config into lists of files, and detects when a file has changed.

use std::collections::HashSet;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use serde::{Deserialize, Serialize};

use super::selection::{self, has_suffix};
use super::user_paths;
use super::walk::Walk;
use crate::sys::reading::ReadError;
use crate::text;

/// A warning names at most this many files.
const MAX_NAMED_FILES: usize = 10;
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
    /// Those of `files` whose names mark them as test or validation data.
    pub evaluation_splits: Vec<PathBuf>,
    pub empty_folders: Vec<PathBuf>,
}

/// Returns every file that `pattern` names or contains, sorted. Hidden names are skipped, and a dead link is an error.
pub fn files(pattern: &Path) -> Result<SourceFiles> {
    let mut walk = Walk::default();
    let files = all_files(&mut walk, pattern);
    refuse_dead_links(&walk)?;
    Ok(SourceFiles { files: files?, empty_folders: walk.empty_folders, ..SourceFiles::default() })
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
    data_files_by(pattern, except, Rules::Current)
}

/// Which files count as data in a folder.
#[derive(Clone, Copy, PartialEq)]
pub enum Rules {
    Current,
    /// Only the formats that trainctl 0.1.0 read.
    FirstRelease,
}

/// Like [`data_files`], with a choice of rules.
pub fn data_files_by(pattern: &Path, except: Option<&Path>, rules: Rules) -> Result<SourceFiles> {
    let mut walk = Walk::new(except);
    let mut data = Vec::new();
    let mut left_out = Vec::new();
    let matches = walk.matches(pattern);
    refuse_dead_links(&walk)?;
    for path in matches? {
        let mut found = walk.files(&path)?;
        let is_a_folder = found.first() != Some(&path);
        if is_a_folder {
            let others = selection::keep_data(&mut found, rules == Rules::FirstRelease);
            left_out.extend(others.into_iter().filter(|file| !is_metadata(file)));
        }
        data.append(&mut found);
    }
    refuse_dead_links(&walk)?;
    // A glob can match both a folder and what is in it.
    let mut seen = HashSet::new();
    data.retain(|file| seen.insert(file.clone()));
    left_out.retain(|file| seen.insert(file.clone()));
    if data.is_empty() {
        let others = if left_out.is_empty() { String::new() } else { format!(", only {}", describe(&left_out)) };
        bail!(
            "{} has no Parquet, Arrow, JSON Lines, CSV or text file{others}; correct the path, or unpack any archive",
            pattern.display()
        );
    }
    if let Some(file) = data.iter().find(|file| file.to_str().is_none()) {
        bail!("the name of {} is not UTF-8; rename it", file.display());
    }
    let evaluation_splits = selection::evaluation_splits(&data, user_paths::nearest_existing(pattern)?);
    Ok(SourceFiles { files: data, left_out, evaluation_splits, empty_folders: walk.empty_folders })
}

impl SourceFiles {
    /// Removes [`Self::evaluation_splits`] from [`Self::files`].
    pub fn remove_evaluation_splits(&mut self) {
        let evaluation_splits: HashSet<&PathBuf> = self.evaluation_splits.iter().collect();
        self.files.retain(|file| !evaluation_splits.contains(file));
    }
}

/// Counts and names files for a message, as in "2 files (a.txt, b.txt)".
pub fn describe(files: &[PathBuf]) -> String {
    let names: Vec<String> = files.iter().take(MAX_NAMED_FILES).map(|file| file.display().to_string()).collect();
    match files.len() {
        1 => names.concat(),
        count => {
            let more = if count > names.len() { ", ..." } else { "" };
            format!("{} ({}{more})", text::pluralize(count as u64, "file"), names.join(", "))
        }
    }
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
