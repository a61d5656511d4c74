//! Copies a checkpoint to another place, lists the copies there, and checks them.
//!
//! A copy is a folder with the checkpoint's name, which holds its files and a [`CopyManifest`].

use std::collections::HashSet;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use jiff::Timestamp;

use super::checksums::{self, HashMode, HashOutcome};
use crate::checkpoint::folder::CheckpointFolder;
use crate::checkpoint::inspect::examination;
use crate::checkpoint::inspect::hash::HashOptions;
use crate::checkpoint::provenance::{self, LatestAttempt};
use crate::checkpoint::records::copy_manifest::{CopyManifest, MANIFEST};
use crate::checkpoint::records::lineage::Lineage;
use crate::checkpoint::records::{self, hooks};
use crate::checkpoint::transfer::{self, Damaged, FileToMove, Folder, Storage, TransferOptions};
use crate::config::Place;
use crate::domain::health::CatalogEntry;
use crate::domain::hooks::HookState;
use crate::progress_sink::ProgressSink;
use crate::sys::{lock, network_fs, parallel};
use crate::text;

/// How many manifests are read at once.
const LISTING_THREADS: usize = 16;

/// A checkpoint that can be read: one of a run's own, or a copy.
pub struct Source {
    pub manifest: CopyManifest,
    pub(super) storage: Box<dyn Storage>,
    /// The copy's folder within `storage`. It is `None` for a run's own checkpoint.
    copy_folder: Option<String>,
}

impl Source {
    /// One of the checkpoints of the run called `run`. If it has no checksums yet, they are recorded now.
    pub fn of_run(
        folder: &CheckpointFolder,
        entry: &CatalogEntry,
        run: &str,
        latest: Option<&LatestAttempt>,
        hash_options: HashOptions<'_>,
    ) -> Result<Self> {
        let step = entry.dir.step;
        if !entry.has_checksums
            && let HashOutcome::Damaged(why) =
                checksums::hash_checkpoint(folder, &entry.dir, HashMode::Compare, hash_options)?
        {
            bail!("the checkpoint of step {step} is not good: {why}");
        }
        let examination = examination::examine(folder, &entry.dir, None);
        if let Some(flaw) = examination.flaw() {
            bail!("the checkpoint of step {step} is not good: {flaw}");
        }
        let record =
            examination.checksums.with_context(|| format!("step {step} changed while it was read; try again"))?;
        let writer = provenance::writer_of(folder, &entry.dir, latest)?;
        let mut hooks = hooks::load(folder, entry)?;
        hooks.retain(|_, record| record.state == HookState::Done);
        let manifest = CopyManifest {
            complete: true,
            run: run.to_owned(),
            step,
            name: entry.dir.name(),
            is_a_file: !examination.inventory.is_a_folder,
            copied_at: Timestamp::now(),
            save_id: record.save_id,
            files: record.files,
            provenance: writer.map(serde_json::to_value).transpose()?,
            lineage: Lineage::of(folder)?,
            hooks,
        };
        let storage = Box::new(Folder(entry.dir.path.parent().unwrap_or(&folder.dir).to_owned()));
        Ok(Self { manifest, storage, copy_folder: None })
    }

    /// The copy that [`list`] has found in `storage`.
    pub fn of_copy(storage: Box<dyn Storage>, copy: FoundCopy) -> Result<Self> {
        let manifest = copy.manifest?;
        if !manifest.complete {
            bail!("{} is a copy that was never finished", storage.describe(&copy.folder));
        }
        Ok(Self { manifest, storage, copy_folder: Some(copy.folder) })
    }

    /// The files to move, with `to` giving each one's path in the target.
    pub(super) fn files(&self, to: impl Fn(&records::checksums::FileChecksum) -> String) -> Vec<FileToMove<'_>> {
        let from = |file| match &self.copy_folder {
            Some(folder) => join(folder, &CopyManifest::path_in_copy(file)),
            None => self.manifest.path_in_run(file),
        };
        self.manifest.files.iter().map(|file| FileToMove { from: from(file), to: to(file), checksum: file }).collect()
    }
}

/// The lock and the part log of one transfer, which are in the run's state folder.
pub(super) struct TransferState {
    _lock: lock::SharedFolderLock,
    /// Their path without its extension. It is the same for each try at the same transfer.
    pub stem: PathBuf,
}

impl TransferState {
    /// Waits for any other process that is moving the same checkpoint to `target`.
    pub fn open(folder: &CheckpointFolder, source: &Source, target: &str, sink: &dyn ProgressSink) -> Result<Self> {
        let subfolder = folder.state_dir.join("transfers");
        records::ensure_subfolder(folder, &subfolder)?;
        let hashes: Vec<_> = source.manifest.files.iter().map(|file| (&file.name, &file.blake3)).collect();
        let stem = subfolder.join(text::digest(&(target, hashes)));
        let lock_path = subfolder.join(format!("{}.lock", text::digest(&target)));
        loop {
            let locked = lock::acquire_in_shared_folder(&lock_path, Duration::from_millis(200));
            if let Some(lock) = locked.with_context(|| folder.unwritable_message())? {
                return Ok(Self { _lock: lock, stem });
            }
            sink.progress(&format!("waiting for another trainctl, which is writing {target}"));
            sink.check_cancelled()?;
        }
    }

    pub fn log_path(&self) -> PathBuf {
        self.stem.with_extension("log")
    }

    /// Forgets the parts, once they are all in place or can no longer be trusted.
    pub fn forget(&self) -> Result<()> {
        network_fs::remove_file(&self.log_path())
            .with_context(|| format!("cannot remove {}", self.log_path().display()))
    }
}

/// Copies one of a run's checkpoints into `target`, unless an intact copy is there. Returns where the copy is.
pub fn copy_out(
    folder: &CheckpointFolder,
    source: &Source,
    target: &dyn Storage,
    options: TransferOptions<'_>,
) -> Result<String> {
    let manifest = &source.manifest;
    let shown = target.describe(&manifest.name);
    let state = TransferState::open(folder, source, &shown, options.sink)?;
    if let Some(existing) = replaceable_manifest(target, &manifest.name, manifest)?
        && existing.complete
        && existing.has_same_files(&manifest.files)
    {
        match check(target, &manifest.name, &existing, options) {
            Err(error) if error.is::<Damaged>() => options.sink.warn(&format!("{error}, so it is copied again")),
            intact => return intact.map(|()| shown),
        }
    }

    let staging = target.staging_name(&manifest.name);
    let write_manifest = |complete| {
        let bytes = CopyManifest { complete, copied_at: Timestamp::now(), ..manifest.clone() }.to_bytes()?;
        target.write_whole(&join(&staging, MANIFEST), bytes)
    };
    let earlier = replaceable_manifest(target, &staging, manifest)?;
    if !earlier.as_ref().is_some_and(|earlier| !earlier.complete && earlier.has_same_files(&manifest.files)) {
        state.forget()?;
        write_manifest(false)?;
        // Another save of this step may have had other shards, which must not be mixed with this one's.
        for file in earlier.iter().flat_map(|earlier| &earlier.files) {
            if !manifest.files.iter().any(|new| new.name == file.name) {
                target.remove(&join(&staging, &CopyManifest::path_in_copy(file)))?;
            }
        }
    }
    let files = source.files(|file| join(&staging, &CopyManifest::path_in_copy(file)));
    transfer::move_files(&files, &*source.storage, target, &state.log_path(), options)?;
    write_manifest(true)?;
    target.publish(&manifest.name)?;
    state.forget()?;
    Ok(shown)
}

/// If the checkpoint has been copied to `place`, adds the results that it has got since to that copy's manifest.
pub fn add_results(folder: &CheckpointFolder, entry: &CatalogEntry, place: &Place) -> Result<()> {
    let mut records = hooks::load(folder, entry)?;
    let is_copied = records.get(&place.hook_name()).is_some_and(|record| record.copy.is_some());
    records.retain(|_, record| !record.results.is_empty());
    if !is_copied || records.is_empty() {
        return Ok(());
    }
    let (target, name) = (transfer::open(place)?, entry.dir.name());
    let mut manifest = read_manifest(&*target, &name)?.context("the copy is gone")??;
    let before = manifest.hooks.clone();
    manifest.hooks.extend(records);
    if manifest.hooks == before { Ok(()) } else { target.write_whole(&join(&name, MANIFEST), manifest.to_bytes()?) }
}

/// The manifest in a folder that `new` is about to replace. Fails if the folder holds anything but this run's own copy.
fn replaceable_manifest(target: &dyn Storage, folder: &str, new: &CopyManifest) -> Result<Option<CopyManifest>> {
    const WAY_OUT: &str = "copy to another place, or put {{name}} in it";
    let shown = target.describe(folder);
    let Some(existing) = read_manifest(target, folder)? else {
        // A temporary file is all that is left of a first manifest that was never finished.
        if target.list(folder)?.iter().any(|name| !name.starts_with(".tmp")) {
            bail!("{shown} exists, and is not a copy that trainctl made; {WAY_OUT}");
        }
        return Ok(None);
    };
    let existing = existing.context("move that copy away, or copy to another place")?;
    if existing.run != new.run && !existing.has_same_files(&new.files) {
        bail!("{shown} is a checkpoint of the run {}; {WAY_OUT}", existing.run);
    }
    Ok(Some(existing))
}

/// A folder that has a manifest, or that should have one.
pub struct FoundCopy {
    /// Its name, which is empty if the place is itself a copy.
    pub folder: String,
    /// The error says why the manifest cannot be used.
    pub manifest: Result<CopyManifest>,
}

impl FoundCopy {
    pub fn step(&self) -> Option<u64> {
        self.manifest.as_ref().ok().map(|manifest| manifest.step)
    }

    pub fn is_complete(&self) -> bool {
        self.manifest.as_ref().is_ok_and(|manifest| manifest.complete)
    }
}

/// Finds the copies in a place, or the one copy that the place is. They are sorted by step, and the copies that have
/// been replaced are left out.
pub fn list(storage: &dyn Storage) -> Result<Vec<FoundCopy>> {
    let mut names = storage.list("")?;
    if names.iter().any(|name| name == MANIFEST) {
        names = vec![String::new()];
    }
    names.retain(|name| !name.starts_with("replaced-") && name != "lost+found");
    let manifests = parallel::map(&names, LISTING_THREADS, || (), |(), name| read_manifest(storage, name));
    let (mut copies, mut others) = (Vec::new(), Vec::new());
    for (folder, manifest) in names.into_iter().zip(manifests) {
        match manifest? {
            Some(manifest) => copies.push(FoundCopy { folder, manifest }),
            None => others.push(folder),
        }
    }
    // A folder whose name differs from a copy's only in its digits is a copy that has lost its manifest.
    let pattern = |name: &str| name.replace(|letter: char| letter.is_ascii_digit(), "0");
    let patterns: HashSet<String> = copies.iter().map(|copy| pattern(&copy.folder)).collect();
    for folder in others.into_iter().filter(|name| !name.starts_with('.') && patterns.contains(&pattern(name))) {
        let manifest = Err(anyhow!("{} has no {MANIFEST}", storage.describe(&folder)));
        copies.push(FoundCopy { folder, manifest });
    }
    copies.sort_by_key(|copy| (copy.step(), copy.is_complete()));
    Ok(copies)
}

/// The outer error is a failed read, and the inner one a manifest that cannot be used.
fn read_manifest(storage: &dyn Storage, folder: &str) -> Result<Option<Result<CopyManifest>>> {
    let path = join(folder, MANIFEST);
    Ok(storage.read_whole(&path)?.map(|bytes| CopyManifest::parse(&bytes, &storage.describe(&path))))
}

/// Reads every byte of the copy in `folder`, and fails with [`Damaged`] unless it matches its manifest.
pub fn check(storage: &dyn Storage, folder: &str, manifest: &CopyManifest, options: TransferOptions<'_>) -> Result<()> {
    let from = |file| join(folder, &CopyManifest::path_in_copy(file));
    let files: Vec<FileToMove<'_>> =
        manifest.files.iter().map(|file| FileToMove { from: from(file), to: String::new(), checksum: file }).collect();
    transfer::check_files(&files, storage, options)
}

fn join(folder: &str, path: &str) -> String {
    if folder.is_empty() { path.to_owned() } else { format!("{folder}/{path}") }
}
