//! Tries out, on each file system that the run writes to, the operations that the run will need of it.
//!
//! Network and FUSE file systems often lack some of them, which would otherwise show only hours into the run.

use std::collections::HashSet;
use std::fs::{self, File, Permissions, TryLockError};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use nix::unistd::AccessFlags;
use tempfile::TempDir;

use super::Findings;
use crate::config::Config;
use crate::data::{indexed, user_paths};
use crate::sys::{disk, mounts, pages};

/// What the trial file gets from its first write, and from an append. Together they make an executable script.
const FIRST_LINE: &[u8] = b"#!/bin/sh\n";
const SECOND_LINE: &[u8] = b"exit 0\n";

/// A folder that the run writes to.
struct OutputFolder {
    /// What messages call it, which is usually its key in the config.
    key: &'static str,
    path: PathBuf,
    /// Whether programs are run from it, as the shim is from `runtime_dir`.
    holds_programs: bool,
}

/// An operation that has failed.
struct FailedOperation {
    /// It completes "cannot ...".
    what: &'static str,
    error: io::Error,
}

impl FailedOperation {
    fn is_out_of_space(&self) -> bool {
        matches!(self.error.kind(), ErrorKind::StorageFull | ErrorKind::QuotaExceeded)
    }
}

/// Checks each file system once, and leaves nothing behind. Returns whether a task can be run from `runtime_dir`.
pub fn check(config: &Config, findings: &mut Findings) -> bool {
    let mut tried = HashSet::new();
    let mut can_run_tasks = true;
    for folder in output_folders(config) {
        // A folder that cannot be read, or that is a file, is reported by another check.
        let Ok(existing) = user_paths::nearest_existing(&folder.path) else { continue };
        let Ok(metadata) = existing.metadata() else { continue };
        let file_system = (metadata.dev(), mounts::mount_point_of(existing));
        if !metadata.is_dir() || tried.contains(&file_system) {
            continue;
        }
        let fs_type = mounts::of(existing).map_or("unknown".into(), |mount| mount.fs_type);
        let place = format!("{} ({fs_type})", existing.display());
        let result = match tempfile::Builder::new().prefix(".trainctl-trial-").tempdir_in(existing) {
            Ok(trial_dir) => try_operations(trial_dir, &folder, &place, findings),
            // Perhaps only the job's user has to write there, and data that is prepared already needs no write.
            Err(error) if matches!(error.kind(), ErrorKind::PermissionDenied | ErrorKind::ReadOnlyFilesystem) => {
                continue;
            }
            Err(error) => Err(FailedOperation { what: "create a folder", error }),
        };
        tried.insert(file_system);
        // Free space has a check of its own, and a launch may free some by pruning.
        if let Err(failure) = result
            && !failure.is_out_of_space()
        {
            let FailedOperation { what, error } = failure;
            let key = folder.key;
            findings.problems.push(format!(
                "cannot {what} in {place}: {error}. \
                 A run needs that; fix the mount, or move {key} to another file system"
            ));
            if folder.holds_programs {
                can_run_tasks = false;
            }
        }
    }
    check_data_can_be_mapped(config, findings);
    check_trainctl_is_on_local_disk(findings);
    can_run_tasks
}

fn output_folders(config: &Config) -> Vec<OutputFolder> {
    let mut folders = vec![OutputFolder { key: "runtime_dir", path: config.runtime_dir.clone(), holds_programs: true }];
    let mut add = |key, path| folders.push(OutputFolder { key, path, holds_programs: false });
    if let Some(state_dir) = config.checkpoints.state_dir() {
        // Unless it is configured, its place follows from `checkpoints.dir`.
        let key = if config.checkpoints.state_dir.is_some() { "checkpoints.state_dir" } else { "checkpoints.dir" };
        add(key, state_dir);
    }
    if let Some(dir) = &config.checkpoints.dir {
        add("checkpoints.dir", dir.clone());
    }
    if let Some(data) = &config.data {
        add("data.output", data.output.clone());
    }
    for download in &config.download {
        add("the download's output", user_paths::real_path(&download.output));
    }
    folders
}

/// Tries everything in `trial_dir`, and removes it. `place` names the file system in warnings.
fn try_operations(
    trial_dir: TempDir,
    folder: &OutputFolder,
    place: &str,
    findings: &mut Findings,
) -> Result<(), FailedOperation> {
    let file = trial_dir.path().join("first");
    try_writing(&file)?;
    if folder.holds_programs {
        let executable = nix::unistd::access(&file, AccessFlags::X_OK);
        let with_hint = |error| io::Error::other(format!("{error}; it may be mounted with `noexec`"));
        operation("execute a file", executable.map_err(with_hint))?;
    }
    try_renaming(trial_dir.path(), &file)?;
    for limitation in limitations(trial_dir.path()) {
        findings.warnings.push(format!("the file system of {place} {limitation}"));
    }
    operation("remove a folder", trial_dir.close())
}

/// Creates the file `path`, appends to it and reads it back.
fn try_writing(path: &Path) -> Result<(), FailedOperation> {
    let mut file = operation("create a file", File::create_new(path))?;
    operation("write to a file", file.write_all(FIRST_LINE))?;
    operation("sync a file", file.sync_all())?;
    operation("set a file's mode", file.set_permissions(Permissions::from_mode(0o700)))?;
    drop(file);

    let is_refused = File::create_new(path).is_err_and(|error| error.kind() == ErrorKind::AlreadyExists);
    operation("create a file exclusively", require(is_refused, "the same name is not refused"))?;
    let appended = File::options().append(true).open(path).and_then(|mut file| file.write_all(SECOND_LINE));
    operation("append to a file", appended)?;
    let bytes = operation("read a file back", fs::read(path))?;
    operation("read a file back", require(bytes == [FIRST_LINE, SECOND_LINE].concat(), "it has other bytes"))
}

/// Renames, moves, lists and removes `file`, which is in `trial_dir`.
fn try_renaming(trial_dir: &Path, file: &Path) -> Result<(), FailedOperation> {
    let [second, inner, moved] = ["second", "inner", "moved"].map(|name| trial_dir.join(name));
    operation("create a file", fs::write(&second, SECOND_LINE))?;
    operation("rename a file over another", fs::rename(file, &second))?;
    operation("create a folder", fs::create_dir(&inner))?;
    operation("move a file to another folder", disk::move_closed(&second, &inner.join("file")))?;
    operation("rename a folder", fs::rename(&inner, &moved))?;
    let names = fs::read_dir(&moved).and_then(|entries| entries.map(|entry| Ok(entry?.file_name())).collect());
    let names: Vec<_> = operation("list a folder", names)?;
    operation("list a folder", require(names == ["file"], "a new file is not shown"))?;
    operation("remove a file", fs::remove_file(moved.join("file")))?;
    operation("remove a folder", fs::remove_dir(&moved))
}

fn operation<T>(what: &'static str, result: io::Result<T>) -> Result<T, FailedOperation> {
    result.map_err(|error| FailedOperation { what, error })
}

fn require(condition: bool, otherwise: &str) -> io::Result<()> {
    if condition { Ok(()) } else { Err(io::Error::other(otherwise)) }
}

/// What the file system lacks that a run can do without. Each entry completes a sentence about the file system.
fn limitations(trial_dir: &Path) -> Vec<String> {
    let mut limitations = Vec::new();
    if let Err(error) = disk::free_space(trial_dir) {
        limitations.push(format!("does not report its free space ({error}), so nothing warns before it is full"));
    }
    if let Ok(file) = File::create(trial_dir.join("lock"))
        && let Err(TryLockError::Error(error)) = file.try_lock()
    {
        limitations.push(format!(
            "has no locks ({error}). trainctl does without, but Hugging Face's caches should be kept elsewhere"
        ));
    }
    limitations
}

/// Megatron memory-maps its datasets, which some file systems refuse.
fn check_data_can_be_mapped(config: &Config, findings: &mut Findings) {
    let Some(data) = &config.data else { return };
    if let Some(path) = unmappable_dataset(config).or_else(|| unmappable_output(&data.output)) {
        let place = path.display();
        findings.problems.push(format!(
            "the file system of {place} cannot map a file, which Megatron does with its data; \
             mount it without direct I/O, or move the data"
        ));
    }
}

/// Tries one dataset of the blend in each folder, and returns the first that cannot be mapped.
fn unmappable_dataset(config: &Config) -> Option<&Path> {
    let mut folders = HashSet::new();
    let mut one_per_folder =
        config.blend.as_ref()?.prefixes().filter(|prefix| folders.insert(prefix.parent().unwrap_or(prefix)));
    one_per_folder.find(|prefix| refuses_mapping(File::open(indexed::file_of(prefix, "idx"))))
}

/// Tries a temporary file in place of the datasets that have yet to be prepared in `output`.
fn unmappable_output(output: &Path) -> Option<&Path> {
    let folder = user_paths::nearest_existing(output).ok()?;
    (!mounts::is_local(folder) && refuses_mapping(tempfile::tempfile_in(folder))).then_some(folder)
}

fn refuses_mapping(file: io::Result<File>) -> bool {
    file.is_ok_and(|file| matches!(pages::can_map(&file), Ok(false)))
}

fn check_trainctl_is_on_local_disk(findings: &mut Findings) {
    if let Ok(program) = std::env::current_exe()
        && let Some(mount) = mounts::of(&program)
        && !mount.is_local()
    {
        findings.warnings.push(format!(
            "trainctl itself, {}, is on {} ({}), so an outage there can freeze or kill the supervisor; \
             install it on this host's own disk",
            program.display(),
            mount.point.display(),
            mount.fs_type
        ));
    }
}
