//! From files, folders and globs to the files that they stand for, and what shows that one has changed.

use std::collections::HashSet;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};
use serde::{Deserialize, Serialize};

use super::user_paths;
use super::walk::Walk;
use crate::sys::reading::Unknown;

const ENDINGS: [&str; 6] = [".parquet", ".jsonl", ".ndjson", ".gz", ".zst", ".zstd"];
const NOTES: [&str; 7] = [".md", "/readme", "/license", "/_success", ".crc", ".yaml", ".log"];

/// The change time is in it because an editor or a copy can put the other time back, but not that one.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Stamp {
    pub size: u64,
    times: [i64; 4],
}

impl Stamp {
    /// A file cannot lose all its bytes and keep its change time.
    pub fn contradicts(&self, earlier: &Self) -> bool {
        self.size == 0 && earlier.size > 0 && self.times == earlier.times
    }

    pub fn of(path: &Path) -> Result<Self> {
        let file = fs::metadata(path).map_err(|error| Unknown::new(&user_paths::real(path), &error))?;
        Ok(Self { size: file.len(), times: [file.mtime(), file.mtime_nsec(), file.ctime(), file.ctime_nsec()] })
    }
}

/// What a source stands for.
#[derive(Default)]
pub struct Found {
    pub files: Vec<PathBuf>,
    /// Files of a folder that may or may not be data.
    pub left_out: Vec<PathBuf>,
    pub empty_folders: Vec<PathBuf>,
}

/// Every file that `pattern` names or holds, sorted. Hidden names are passed over.
pub fn files(pattern: &Path) -> Result<Found> {
    let mut walk = Walk::default();
    let files = all_files(&mut walk, pattern);
    refuse_dead_links(&walk)?;
    Ok(Found { files: files?, left_out: Vec::new(), empty_folders: walk.empty_folders })
}

/// Like [`files`], for what a program has written, whose links may lead somewhere only inside its container.
pub fn files_without_dead_links(pattern: &Path) -> Result<Vec<PathBuf>> {
    all_files(&mut Walk::default(), pattern)
}

fn all_files(walk: &mut Walk<'_>, pattern: &Path) -> Result<Vec<PathBuf>> {
    Ok(walk.matches(pattern)?.iter().map(|path| walk.files(path)).collect::<Result<Vec<_>>>()?.concat())
}

/// Like [`files`], but of a folder only those that look like data. The folder `except` is passed over.
pub fn data_files(pattern: &Path, except: Option<&Path>) -> Result<Found> {
    let (mut walk, mut data, mut left_out) = (Walk::new(except), Vec::new(), Vec::new());
    let matches = walk.matches(pattern);
    refuse_dead_links(&walk)?;
    for path in matches? {
        let mut found = walk.files(&path)?;
        let is_a_folder = found.first() != Some(&path);
        if is_a_folder {
            let is_data = |file: &PathBuf| ENDINGS.iter().any(|ending| has(file, ending)) && !has(file, ".tar.gz");
            let plain: Vec<PathBuf> = found.extract_if(.., |file| has(file, ".json")).collect();
            left_out.extend(found.extract_if(.., |file| !is_data(file)).filter(|file| !is_a_note(file)));
            // Beside other data, these are mostly its description.
            if found.is_empty() { &mut found } else { &mut left_out }.extend(plain);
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
    Ok(Found { files: data, left_out, empty_folders: walk.empty_folders })
}

fn has(file: &Path, ending: &str) -> bool {
    file.to_string_lossy().to_lowercase().ends_with(ending)
}

fn is_a_note(file: &Path) -> bool {
    NOTES.iter().any(|ending| has(file, ending))
}

/// Such a link may stand for a whole folder of data on a file system that is away.
fn refuse_dead_links(walk: &Walk<'_>) -> Result<(), Unknown> {
    let why = "it is a link to nothing; check its mount, or remove it";
    let link = walk.dead_links.iter().find(|link| !is_a_note(link));
    link.map_or(Ok(()), |link| {
        Err(Unknown { path: link.clone(), ..Unknown::implausible(&user_paths::real(link), why) })
    })
}
