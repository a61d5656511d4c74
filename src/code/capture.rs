//! Records the code as it is at a `start` or a `restart`, and compares it with the code of a later launch.
//!
//! Each capture is a folder below `code/` in the run's store. It holds `manifest.json`, which is written last, and for
//! a frozen run the copy. The copy mirrors the job's own paths, so `/proj/train.py` is at `copy/proj/train.py`.

use std::collections::BTreeSet;
use std::fs::{self, File, Metadata};
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::git::{self, Repository};
use super::redact::Redactor;
use super::roots::{self, Roots};
use super::search::{self, CodeFile, Files, Found};
use crate::progress_sink::ProgressSink;
use crate::store::{CapturedCode, Snapshot, Store};
use crate::sys::reading::{self, ReadError};
use crate::sys::{self, files, format};
use crate::text;

const FORMAT: u32 = 1;
const CAPTURES_DIR: &str = "code";
const MANIFEST: &str = "manifest.json";
/// git is asked about this many repositories at most.
const MAX_REPOSITORIES: usize = 20;

/// What identifies the code at one moment. It holds no secrets.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Version {
    /// A hash of the names and contents of all files of code.
    pub digest: String,
    /// The repositories that hold the code.
    pub repositories: Vec<Repository>,
    /// The commit of the repository that holds the script, or else the working folder.
    pub commit: Option<String>,
    /// The uncommitted changes of all repositories, with paths relative to the top of that one.
    pub diff: String,
}

/// The code as it was at one moment.
#[derive(Serialize, Deserialize)]
pub struct Capture {
    format: u32,
    pub(super) files: Files,
    pub version: Version,
}

/// How the code differs from a capture. Files are named relative to the working folder, if they are in it.
#[derive(Default)]
pub struct Changes {
    pub files: Vec<String>,
    /// The first read that failed, because of which a file could not be compared.
    pub unreadable: Option<ReadError>,
}

impl Capture {
    /// Reads the code as it is now, and stores nothing.
    pub fn read(snapshot: &Snapshot, sink: &dyn ProgressSink) -> Result<Self> {
        let roots = Roots::of(snapshot);
        let found = search::search(&roots, sink, &mut |_, _, _| Ok(()))?;
        Ok(Self::new(snapshot, &roots, found))
    }

    /// Reads the code, stores the result in a new folder, and makes `snapshot` refer to it.
    pub fn take(store: &Store, snapshot: &mut Snapshot, sink: &dyn ProgressSink) -> Result<Self> {
        // The names sort by time, which is how older captures are recognised.
        let name = format!("{:020}-{}", Timestamp::now().as_nanosecond(), sys::unique_token());
        let place =
            CapturedCode { folder: store.file(CAPTURES_DIR).join(name), is_frozen: snapshot.config.job.freeze_code };
        let taken = Self::write(&place, snapshot, sink);
        match &taken {
            Ok(_) => snapshot.code = Some(place),
            Err(_) => place.remove(),
        }
        taken
    }

    fn write(place: &CapturedCode, snapshot: &Snapshot, sink: &dyn ProgressSink) -> Result<Self> {
        let unwritable = || format!("cannot write to {}; free some space, or move runtime_dir", place.folder.display());
        files::create_private_dir(&place.folder).with_context(unwritable)?;
        let roots = Roots::of(snapshot);
        let copy = place.copy();
        let found = search::search(&roots, sink, &mut |path, metadata, bytes| match &copy {
            Some(copy) => write_copy(&in_copy(copy, path), metadata, bytes).with_context(unwritable),
            None => Ok(()),
        })?;
        let capture = Self::new(snapshot, &roots, found);
        if let Some(loader) = place.loader() {
            capture.write_loader(&loader).with_context(unwritable)?;
        }
        files::replace_durably(&place.folder.join(MANIFEST), &serde_json::to_vec(&capture)?, files::PRIVATE)
            .with_context(unwritable)?;
        Ok(capture)
    }

    fn write_loader(&self, folder: &Path) -> Result<()> {
        fs::create_dir_all(folder)?;
        let paths = serde_json::to_string(&self.files.keys().collect::<Vec<_>>())?;
        files::replace_durably(&folder.join("files.json"), paths.as_bytes(), files::READABLE)?;
        Ok(files::replace_durably(&folder.join("sitecustomize.py"), include_bytes!("loader.py"), files::READABLE)?)
    }

    fn new(snapshot: &Snapshot, roots: &Roots, found: Found) -> Self {
        let config = &snapshot.config;
        let Found { files, repositories } = found;
        let top_of = |path: &Path| repositories.iter().rfind(|top| path.starts_with(top));
        let script = roots::script(config).and_then(|script| roots.host_path(&script));
        let main = script.and_then(|script| top_of(&script)).or_else(|| top_of(&config.workdir));
        let mut tops: Vec<&PathBuf> = main.into_iter().collect();
        let with_code: BTreeSet<&PathBuf> = files.values().filter_map(|file| top_of(&file.on_host)).collect();
        tops.extend(with_code.into_iter().filter(|top| Some(*top) != main));

        let hashes: Vec<_> = files.iter().map(|(path, file)| (path, &file.blake3)).collect();
        let mut version = Version { digest: text::digest(&hashes), ..Version::default() };
        let redactor = &Redactor::for_run(config);
        for top in tops.into_iter().take(MAX_REPOSITORIES) {
            let relative = main.and_then(|main| top.strip_prefix(main).ok()).unwrap_or(top);
            let prefix = format!("{}/", relative.display()).trim_start_matches('/').to_owned();
            let on_host = files.values().map(|file| file.on_host.as_path());
            let files = on_host.filter(|path| top_of(path) == Some(top)).collect();
            let (repository, diff) = git::describe(top, &git::Scope { files, prefix, redactor });
            if Some(top) == main {
                version.commit.clone_from(&repository.commit);
            }
            version.repositories.push(repository);
            version.diff += &diff;
        }
        Self { format: FORMAT, files, version }
    }

    /// What the user should know about this capture, which `snapshot` refers to.
    pub fn warnings(&self, snapshot: &Snapshot) -> Vec<String> {
        let config = &snapshot.config;
        let mut warnings = Vec::new();
        for Repository { path, problem, .. } in &self.version.repositories {
            if let Some(problem) = problem {
                warnings.push(format!("the checkpoints will not record the state of {}: {problem}", path.display()));
            }
        }
        for listed in &config.job.code {
            let path = roots::in_workdir(config, listed);
            if !self.files.keys().any(|file| file.starts_with(&path)) {
                warnings.push(format!("job.code names {}, where this machine has no code", listed.display()));
            }
        }
        let copy = snapshot.code.as_ref().and_then(CapturedCode::copy);
        if let Some(script) = copy.and_then(|copy| self.script_that_drops_loader(config, &copy)) {
            warnings.push(format!(
                "{script} replaces PYTHONPATH, through which Python finds the frozen code; add to $PYTHONPATH instead"
            ));
        }
        warnings
    }

    /// Reads the capture that was stored at `place`.
    pub fn load(place: &CapturedCode) -> Result<Self> {
        let path = place.folder.join(MANIFEST);
        let Some(bytes) = reading::bytes(&path).known()? else { bail!("{} is missing", path.display()) };
        format::refuse_newer(&path, &bytes, FORMAT)?;
        Ok(serde_json::from_slice(&bytes).map_err(|error| ReadError::implausible(&path, &error.to_string()))?)
    }

    /// Deletes the captures that are older than the one at `place`, which no launch can use any more. A newer one
    /// belongs to a `restart` that is being prepared.
    pub fn remove_older_than(place: &CapturedCode) {
        let Some(Ok(entries)) = place.folder.parent().map(fs::read_dir) else { return };
        for folder in entries.flatten().map(|entry| entry.path()).filter(|folder| *folder < place.folder) {
            let _ = fs::remove_dir_all(folder);
        }
    }

    /// Compares this capture with `now`, a later one.
    ///
    /// A job may generate source files, and a new file does nothing until another refers to it. So a new file counts
    /// only if git tracks it, or if something else has changed too.
    pub fn changes_in(&self, now: &Self, workdir: &Path) -> Changes {
        let mut changes = Changes::default();
        for (path, file) in &self.files {
            // A file that the search did not return may only have been unreadable.
            let has_changed = now.files.get(path).map_or_else(|| differs(file), |now| Ok(now.blake3 != file.blake3));
            match has_changed {
                Ok(true) => changes.files.push(display_name(path, workdir)),
                Ok(false) => {}
                Err(error) => changes.unreadable = changes.unreadable.or(Some(error)),
            }
        }
        let added: Vec<_> = now.files.iter().filter(|(path, _)| !self.files.contains_key(*path)).collect();
        if !changes.files.is_empty() || added.iter().any(|(_, file)| file.is_tracked) {
            changes.files.extend(added.iter().map(|(path, _)| display_name(path, workdir)));
        }
        changes
    }
}

/// Whether the file on the host has been changed or removed since it was captured.
pub(super) fn differs(file: &CodeFile) -> Result<bool, ReadError> {
    Ok(reading::bytes(&file.on_host).known()?.is_none_or(|bytes| search::hash(&bytes) != file.blake3))
}

pub(super) fn display_name(path: &Path, workdir: &Path) -> String {
    path.strip_prefix(workdir).unwrap_or(path).display().to_string()
}

/// Where `copy` has the file that the job sees at `path`.
pub(super) fn in_copy(copy: &Path, path: &Path) -> PathBuf {
    copy.join(path.strip_prefix("/").unwrap_or(path))
}

/// The copy keeps the file's time, so that Python's cached bytecode and the results of `make` stay valid.
fn write_copy(path: &Path, original: &Metadata, bytes: &[u8]) -> io::Result<()> {
    fs::create_dir_all(path.parent().unwrap_or(path))?;
    let mut file = File::create_new(path)?;
    file.write_all(bytes)?;
    file.set_modified(original.modified()?)?;
    // The run's private folder keeps other users out, and a container's user has to be able to read the file.
    file.set_permissions(fs::Permissions::from_mode((original.permissions().mode() & 0o111) | 0o444))
}
