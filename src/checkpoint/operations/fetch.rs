//! Brings a checkpoint into a run's checkpoint folder, from a copy or from another run.
//!
//! The files are written to the state folder, where the trainer does not see them, and are moved into place once all
//! have matched their checksums. They are never linked, because a trainer rewrites its files in place.

use std::fs;

use anyhow::{Context, Result, bail, ensure};

use super::aside::{self, SetAsideCause};
use super::copy::{Source, TransferState};
use super::{moves, repoint};
use crate::checkpoint::activity::JobActivity;
use crate::checkpoint::catalog::{self, Catalog};
use crate::checkpoint::folder::{CheckpointFolder, Lock};
use crate::checkpoint::provenance;
use crate::checkpoint::records::checksums::{self, ChecksumRecord, unix_time};
use crate::checkpoint::records::copy_manifest::CopyManifest;
use crate::checkpoint::records::{self, hooks};
use crate::checkpoint::transfer::{self, Folder, TransferOptions};
use crate::domain::health::{CatalogEntry, CheckpointDir};
use crate::store::{owner, state_dir};
use crate::sys::{disk, files, network_fs};

/// Fetches the checkpoint, together with its checksums, its provenance and its results. A checkpoint of the same name
/// that is in the way is set aside. The tracker files stay as they are.
pub fn fetch(folder: &CheckpointFolder, source: &Source, options: TransferOptions<'_>) -> Result<CatalogEntry> {
    let manifest = &source.manifest;
    ensure!(
        folder.framework.checkpoint_step(&manifest.name) == Some(manifest.step),
        "{} is not the name of a checkpoint of this run's framework; check job.framework",
        manifest.name
    );
    for dir in [&folder.dir, &folder.state_dir] {
        state_dir::create_with_parents_owner(dir).with_context(|| format!("cannot create {}", dir.display()))?;
    }
    let path = folder.dir.join(&manifest.name);
    let state = TransferState::open(folder, source, &path.to_string_lossy(), options.sink)?;
    // No name in the state folder may begin like a checkpoint's, or an old Bridge would count it as one.
    let staged_name = |path: &str| match path.split_once('/') {
        Some((loader, rest)) if loader != manifest.name => format!("loader-{loader}-{rest}"),
        _ => format!("staged-{path}"),
    };
    let staging = Folder(state.stem.clone());
    require_space(folder, manifest.bytes().saturating_sub(files::size_of(&staging.0)))?;
    let files = source.files(|file| staged_name(&manifest.path_in_run(file)));
    transfer::move_files(&files, &*source.storage, &staging, &state.log_path(), options).inspect_err(|_| {
        let kept = staging.0.display();
        options.sink.note(&format!("note: what has arrived is kept in {kept}; try again, or delete that folder"));
    })?;

    // The record has the times that the files really got, by which it is recognised as theirs.
    let mut record = ChecksumRecord { save_id: manifest.save_id.clone(), files: manifest.files.clone(), damage: None };
    for (recorded, file) in record.files.iter_mut().zip(&files) {
        let modified = network_fs::read_listed(&staging.0.join(&file.to), |path| path.metadata()?.modified())?;
        recorded.modified = unix_time(modified);
    }
    let loader_state = manifest.loader_state();
    let checkpoint = CheckpointDir {
        step: manifest.step,
        path,
        loader_state: loader_state.iter().map(|name| folder.dir.join(name)).collect(),
        ..CheckpointDir::default()
    };

    let lock = folder.lock()?;
    set_aside_what_is_in_the_way(folder, &lock, &checkpoint)?;
    records::store(folder, &lock, &checksums::path(folder, &checkpoint.key()), &record)?;
    // The checkpoint itself comes last, so that it is never seen without its loader state.
    for name in loader_state.iter().chain([&manifest.name]) {
        let to = folder.dir.join(name);
        files::create_dir_all(to.parent().unwrap_or(&to)).with_context(|| format!("cannot create {}", to.display()))?;
        let was_moved = moves::rename(folder, &staging.0.join(staged_name(name)), &to)?;
        ensure!(was_moved, "the files that were fetched to {} are gone; try again", staging.0.display());
    }
    files::sync_folder(&folder.dir);
    let _ = fs::remove_dir(&staging.0);
    state.forget()?;

    let (entry, _) = catalog::read_entry(folder, &checkpoint);
    if let Some(flaw) = &entry.flaw {
        bail!("{} matches its checksums, but this run cannot use it: {flaw}", checkpoint.path.display());
    }
    restore_records(folder, &lock, manifest, &entry)?;
    Ok(entry)
}

/// A checkpoint that fills the disk would cost the job its next save.
fn require_space(folder: &CheckpointFolder, bytes: u64) -> Result<()> {
    if let Ok(Some((free, _))) = disk::free_space(&folder.state_dir)
        && free < bytes
    {
        let [needed, free] = [bytes, free].map(bytesize::ByteSize);
        bail!("the checkpoint needs {needed}, and {} has {free} free; make room first", folder.dir.display());
    }
    Ok(())
}

fn set_aside_what_is_in_the_way(folder: &CheckpointFolder, lock: &Lock, checkpoint: &CheckpointDir) -> Result<()> {
    if !network_fs::exists(&checkpoint.path)? {
        return Ok(());
    }
    // The transfer may have taken hours, and a job that was launched meanwhile may have saved this step again.
    ensure!(!owner::is_claimed(&folder.state_dir), "a job is using the checkpoint folder; stop it, and fetch again");
    let catalog = Catalog::read_confirmed(folder, &JobActivity::default())?;
    let in_the_way: Vec<&CatalogEntry> =
        catalog.entries.iter().filter(|entry| entry.dir.path == checkpoint.path && entry.is_recognised()).collect();
    // With the highest step as its base, the group takes none of the loss history along.
    aside::set_aside(folder, lock, &catalog, &in_the_way, SetAsideCause::Damaged, Some(u64::MAX)).map(drop)
}

fn restore_records(
    folder: &CheckpointFolder,
    lock: &Lock,
    manifest: &CopyManifest,
    entry: &CatalogEntry,
) -> Result<()> {
    let mut records = manifest.hooks.clone();
    records.extend(hooks::load(folder, entry)?);
    if !records.is_empty() {
        hooks::store(folder, lock, entry, records)?;
    }
    match manifest.provenance.clone().and_then(|record| serde_json::from_value(record).ok()) {
        Some(record) => provenance::restore(folder, record, manifest.copied_at),
        None => Ok(()),
    }
}

/// Points the tracker files at a checkpoint that has been fetched. No job may be using the folder.
pub fn resume_from(folder: &CheckpointFolder, entry: &CatalogEntry) -> Result<()> {
    repoint::all_trackers(folder, &folder.lock()?, Some(&entry.dir), None)
}
