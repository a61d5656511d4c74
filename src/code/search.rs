//! Finds the files of code below the [`Roots`], and hashes them.
//!
//! A project folder may also hold terabytes of data. So the search gives up on a folder that looks like data, never
//! enters another mount or a link to a folder, and has limits beyond which it fails.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::ffi::OsString;
use std::fs;
use std::io;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use bytesize::ByteSize;
use serde::{Deserialize, Serialize};

use super::git;
use super::kinds::{self, Kind};
use super::roots::Roots;
use crate::progress_sink::ProgressSink;
use crate::sys::{mounts, reading};
use crate::text;

/// A folder is taken for data once this many of the entries below it have been listed without finding any code.
const DATA_ENTRIES: usize = 5_000;
const MAX_DEPTH: usize = 32;
const MAX_TIME: Duration = Duration::from_secs(60);
const MAX_FILES: usize = 20_000;
const MAX_BYTES: u64 = 256 << 20;
/// A larger file is data, whatever its name.
const MAX_FILE_BYTES: u64 = 4 << 20;

/// One file of code, as it was when it was read.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct CodeFile {
    pub on_host: PathBuf,
    pub kind: Kind,
    pub size: u64,
    pub blake3: String,
    pub is_tracked: bool,
}

/// The files of code, by their paths as the job sees them.
pub type Files = BTreeMap<PathBuf, CodeFile>;

/// The result of a search.
#[derive(Default)]
pub struct Found {
    pub files: Files,
    /// The top folders of the git repositories that the search has been in.
    pub repositories: BTreeSet<PathBuf>,
}

/// Is given each file's path in the job, its metadata, and the bytes that were hashed.
type OnFile<'a> = dyn FnMut(&Path, &fs::Metadata, &[u8]) -> Result<()> + 'a;

/// Finds the code, and calls `on_file` for each file of it.
pub fn search(roots: &Roots, sink: &dyn ProgressSink, on_file: &mut OnFile<'_>) -> Result<Found> {
    let mut search = Search {
        roots,
        sink,
        on_file,
        began: Instant::now(),
        found: Found::default(),
        bytes: 0,
        tracked: HashSet::new(),
        visited: HashSet::new(),
    };
    for folder in &roots.folders {
        if let Some(on_host) = roots.host_path(folder)
            && reading::read_with(&on_host, |path| fs::metadata(path))
                .unless_transient()?
                .is_some_and(|root| root.is_dir())
        {
            search.enter_repository_of(&on_host);
            search.walk(folder, folder, 0)?;
        }
    }
    for (path, kind) in &roots.files {
        search.add(path, *kind)?;
    }
    Ok(search.found)
}

/// The hash that a [`CodeFile`] with this content has.
pub fn hash(bytes: &[u8]) -> String {
    blake3::hash(bytes).to_hex().to_string()
}

struct Search<'a> {
    roots: &'a Roots,
    sink: &'a dyn ProgressSink,
    on_file: &'a mut OnFile<'a>,
    began: Instant,
    found: Found,
    bytes: u64,
    /// The paths on this host of the files that git tracks, and of the folders above them.
    tracked: HashSet<PathBuf>,
    visited: HashSet<PathBuf>,
}

impl Search<'_> {
    /// Searches `folder`, which is `depth` levels below `root`. Returns how many entries it has listed.
    fn walk(&mut self, root: &Path, folder: &Path, depth: usize) -> Result<usize> {
        let Some(on_host) = self.roots.host_path(folder) else { return Ok(0) };
        if depth > MAX_DEPTH || !self.visited.insert(folder.to_owned()) {
            return Ok(0);
        }
        self.check_limits(folder)?;
        let may_be_data = depth > 0 && !self.tracked.contains(&on_host);
        let list = |path: &Path| self.list(path, may_be_data);
        // A folder that this user may not read holds nothing that they could edit.
        let entries = reading::read_with(&on_host, list).unless_transient()?.unwrap_or_default();
        self.check_limits(folder)?;
        let is_workdir = self.roots.folders.first().is_some_and(|first| first == folder);
        if !is_workdir && entries.iter().any(|(name, _)| kinds::marks_skipped_folder(name)) {
            return Ok(entries.len());
        }
        if entries.iter().any(|(name, _)| name == ".git") {
            self.enter_repository(&on_host);
        }

        let files_before = self.found.files.len();
        for (name, _) in entries.iter().filter(|(_, is_folder)| !is_folder) {
            let path = folder.join(name);
            let Some(kind) = Kind::of(&path) else { continue };
            let relative = path.strip_prefix(root).unwrap_or(&path);
            if kind != Kind::Settings || kinds::is_input(relative, self.tracked.contains(&on_host.join(name))) {
                self.add(&path, kind)?;
            }
        }
        let mut listed = entries.len();
        let mount_point = mounts::mount_point_of(&on_host);
        for (name, _) in entries.iter().filter(|(name, is_folder)| *is_folder && !kinds::is_skipped_folder(name)) {
            if may_be_data && listed >= DATA_ENTRIES && self.found.files.len() == files_before {
                break;
            }
            let child = on_host.join(name);
            if !self.roots.excluded.contains(&child) && mounts::mount_point_of(&child) == mount_point {
                listed += self.walk(root, &folder.join(name), depth + 1)?;
            }
        }
        Ok(listed)
    }

    /// Lists a folder's entries in order, each with whether it is a folder. The listing ends early if it shows data.
    fn list(&self, folder: &Path, may_be_data: bool) -> io::Result<Vec<(OsString, bool)>> {
        let mut entries = Vec::new();
        let mut has_code = false;
        for entry in fs::read_dir(folder)? {
            let entry = entry?;
            let name = entry.file_name();
            has_code |= Kind::of(Path::new(&name)) == Some(Kind::Python);
            entries.push((name, entry.file_type()?.is_dir()));
            if (may_be_data && !has_code && entries.len() >= DATA_ENTRIES) || self.began.elapsed() > MAX_TIME {
                break;
            }
        }
        entries.sort();
        Ok(entries)
    }

    /// Reads one file, unless it is missing, too large, or not a regular file.
    fn add(&mut self, path: &Path, kind: Kind) -> Result<()> {
        let Some(on_host) = self.roots.host_path(path) else { return Ok(()) };
        let is_excluded = self.roots.excluded.iter().any(|excluded| on_host.starts_with(excluded));
        // The list of files is stored as JSON, which cannot hold other names.
        let is_text = path.to_str().is_some() && on_host.to_str().is_some();
        if is_excluded || !is_text || self.found.files.contains_key(path) {
            return Ok(());
        }
        let metadata = reading::read_with(&on_host, |path| fs::metadata(path)).unless_transient()?;
        let Some(metadata) = metadata.filter(|file| file.is_file() && file.len() <= MAX_FILE_BYTES) else {
            return Ok(());
        };
        let Some(bytes) = reading::bytes(&on_host).unless_transient()? else { return Ok(()) };
        (self.on_file)(path, &metadata, &bytes)?;
        let size = bytes.len() as u64;
        self.bytes += size;
        let is_tracked = self.tracked.contains(&on_host);
        self.found.files.insert(path.to_owned(), CodeFile { on_host, kind, size, blake3: hash(&bytes), is_tracked });
        self.check_limits(path.parent().unwrap_or(path))
    }

    fn enter_repository_of(&mut self, folder: &Path) {
        if let Some(top) = folder.ancestors().find(|folder| folder.join(".git").exists()) {
            self.enter_repository(top);
        }
    }

    fn enter_repository(&mut self, top: &Path) {
        if !self.found.repositories.insert(top.to_owned()) {
            return;
        }
        let tracked = git::tracked_files(top).inspect_err(|error| {
            let top = top.display();
            self.sink
                .warn(&format!("git cannot list the files of {top}, so its YAML and JSON may be left out: {error:#}"));
        });
        for file in tracked.unwrap_or_default() {
            for path in file.ancestors() {
                if !self.tracked.insert(path.to_owned()) {
                    break;
                }
            }
        }
    }

    fn check_limits(&self, folder: &Path) -> Result<()> {
        self.sink.check_cancelled()?;
        let excess = if self.began.elapsed() > MAX_TIME {
            format!("took over {}", text::format_duration(MAX_TIME))
        } else if self.found.files.len() > MAX_FILES {
            format!("found over {} files", text::with_thousands_separators(MAX_FILES as u64))
        } else if self.bytes > MAX_BYTES {
            format!("found over {}", ByteSize(MAX_BYTES))
        } else {
            return Ok(());
        };
        bail!(
            "the search for the job's code {excess}, and ended in {}; list the folders that hold the code in job.code",
            folder.display()
        )
    }
}
