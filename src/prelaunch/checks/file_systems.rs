//! Tries on each file system what a run will need of it.

use std::collections::HashSet;
use std::fs::{self, File, Permissions, TryLockError};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use nix::unistd::AccessFlags;

use super::Findings;
use crate::config::Config;
use crate::data::{indexed, user_paths};
use crate::sys::{disk, mounts, pages};

const FIRST: &[u8] = b"#!/bin/sh\n";
const SECOND: &[u8] = b"exit 0\n";

/// What failed, as in "cannot ...", and how.
type Failure = (&'static str, io::Error);

/// Returns whether a task can be run from `runtime_dir`. Nothing that it creates is left.
pub fn check(config: &Config, findings: &mut Findings) -> bool {
    let mut folders = vec![("runtime_dir", config.runtime_dir.clone())];
    let state_key = if config.checkpoints.state_dir.is_some() { "checkpoints.state_dir" } else { "checkpoints.dir" };
    folders.extend(config.checkpoints.state_dir().map(|folder| (state_key, folder)));
    folders.extend(config.checkpoints.dir.clone().map(|folder| ("checkpoints.dir", folder)));
    folders.extend(config.data.iter().map(|data| ("data.output", data.output.clone())));
    folders.extend(config.download.iter().map(|wanted| ("the download's output", user_paths::real(&wanted.output))));

    let (mut tried, mut can_run) = (HashSet::new(), true);
    for (key, folder) in &folders {
        // One that cannot be looked at, or is a file, is reported by the check of that folder.
        let Some((existing, entry)) = user_paths::nearest(folder).ok().and_then(|it| Some((it, it.metadata().ok()?)))
        else {
            continue;
        };
        let file_system = (entry.dev(), mounts::point_of(existing));
        if !entry.is_dir() || tried.contains(&file_system) {
            continue;
        }
        let place =
            format!("{} ({})", existing.display(), mounts::of(existing).map_or("unknown".into(), |it| it.fs_type));
        let runs_programs = *key == "runtime_dir";
        let scratch = tempfile::Builder::new().prefix(".trainctl-trial-").tempdir_in(existing);
        let outcome = match scratch {
            // Only the job's user may have to write there, and data that is ready needs no write.
            Err(error) if matches!(error.kind(), ErrorKind::PermissionDenied | ErrorKind::ReadOnlyFilesystem) => {
                continue;
            }
            Err(error) => Err(("create a folder", error)),
            Ok(scratch) => try_what_is_needed(scratch.path(), runs_programs).and_then(|()| {
                let lacking = try_what_is_useful(scratch.path());
                findings.warnings.extend(lacking.map(|lack| format!("the file system of {place} {lack}")));
                scratch.close().map_err(|error| ("remove a folder", error))
            }),
        };
        tried.insert(file_system);
        // Room has checks of its own, and a launch may make some by pruning.
        let is_full = |error: &io::Error| matches!(error.kind(), ErrorKind::StorageFull | ErrorKind::QuotaExceeded);
        if let Some((what, error)) = outcome.err().filter(|(_, error)| !is_full(error)) {
            findings.problems.push(format!(
                "cannot {what} in {place}: {error}. A run needs that; mend the mount, or move {key} to another file system"
            ));
            can_run &= !runs_programs;
        }
    }
    findings.problems.extend(data_that_cannot_be_mapped(config));
    findings.warnings.extend(program_on_a_network_mount());
    can_run
}

fn try_what_is_needed(scratch: &Path, runs_programs: bool) -> Result<(), Failure> {
    let step = |what, result: io::Result<()>| result.map_err(|error| (what, error));
    let expect = |holds: bool, otherwise: &str| if holds { Ok(()) } else { Err(io::Error::other(otherwise)) };
    let [first, second, inner, moved] = ["first", "second", "inner", "moved"].map(|name| scratch.join(name));

    let mut file = File::create_new(&first).map_err(|error| ("create a file", error))?;
    step("write to a file", file.write_all(FIRST))?;
    step("sync a file", file.sync_all())?;
    step("set a file's mode", file.set_permissions(Permissions::from_mode(0o700)))?;
    drop(file);
    let is_refused = File::create_new(&first).is_err_and(|error| error.kind() == ErrorKind::AlreadyExists);
    step("create a file exclusively", expect(is_refused, "the same name is not refused"))?;
    step("append to a file", File::options().append(true).open(&first).and_then(|mut file| file.write_all(SECOND)))?;
    let read = fs::read(&first).and_then(|bytes| expect(bytes == [FIRST, SECOND].concat(), "it has other bytes"));
    step("read a file back", read)?;
    if runs_programs {
        let why = |error| io::Error::other(format!("{error}; it may be mounted with `noexec`"));
        step("execute a file", nix::unistd::access(&first, AccessFlags::X_OK).map_err(why))?;
    }

    step("create a file", fs::write(&second, SECOND))?;
    step("rename a file over another", fs::rename(&first, &second))?;
    step("create a folder", fs::create_dir(&inner))?;
    step("move a file to another folder", disk::move_closed(&second, &inner.join("file")))?;
    step("rename a folder", fs::rename(&inner, &moved))?;
    let names = fs::read_dir(&moved).and_then(|all| all.map(|entry| Ok(entry?.file_name())).collect());
    step("list a folder", names.and_then(|names: Vec<_>| expect(names == ["file"], "a new file is not shown")))?;
    step("remove a file", fs::remove_file(moved.join("file")))?;
    step("remove a folder", fs::remove_dir(&moved))
}

/// What a run can do without, and what follows from each lack.
fn try_what_is_useful(scratch: &Path) -> impl Iterator<Item = String> + use<> {
    let room = disk::free(scratch).err();
    let room = room.map(|error| format!("does not tell its free room ({error}), so nothing warns before it is full"));
    let locked = File::create(scratch.join("lock"));
    let locks = match locked.map(|file| file.try_lock()) {
        Ok(Err(TryLockError::Error(error))) => Some(format!(
            "has no locks ({error}). trainctl does without, but Hugging Face's caches should be kept elsewhere"
        )),
        _ => None,
    };
    room.into_iter().chain(locks)
}

/// Megatron maps its datasets. One that is yet to be prepared is stood in for by a scratch file.
fn data_that_cannot_be_mapped(config: &Config) -> Option<String> {
    let output = &config.data.as_ref()?.output;
    let is_in_a_new_folder =
        |seen: &mut HashSet<PathBuf>, prefix: &Path| seen.insert(prefix.parent().unwrap_or(prefix).into());
    let mut seen = HashSet::new();
    let mut prefixes =
        config.blend.iter().flat_map(|blend| blend.prefixes()).filter(|it| is_in_a_new_folder(&mut seen, it));
    let refuses = |file: io::Result<File>| file.is_ok_and(|file| matches!(pages::can_map(&file), Ok(false)));
    let there = prefixes.find(|prefix| refuses(File::open(indexed::file_of(prefix, "idx"))));
    let to_come =
        || user_paths::nearest(output).ok().filter(|it| !mounts::is_local(it) && refuses(tempfile::tempfile_in(it)));
    let place = there.or_else(to_come)?.display();
    Some(format!(
        "the file system of {place} cannot map a file, which Megatron does with its data; mount it without direct I/O, \
         or move the data"
    ))
}

fn program_on_a_network_mount() -> Option<String> {
    let program = std::env::current_exe().ok()?;
    let mount = mounts::of(&program).filter(|mount| !mount.is_local())?;
    Some(format!(
        "trainctl itself, {}, is on {} ({}), so an outage there can freeze or kill the supervisor; install it on this \
         host's own disk",
        program.display(),
        mount.point.display(),
        mount.fs_type
    ))
}
