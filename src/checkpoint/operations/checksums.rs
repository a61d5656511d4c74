//! Hashes a checkpoint, either to record its checksums or to find the files that have changed since they were recorded.

use std::io;

use anyhow::{Result, bail};

use crate::checkpoint::flaw::transient_read_error;
use crate::checkpoint::folder::CheckpointFolder;
use crate::checkpoint::inspect::contents::{self, Contents};
use crate::checkpoint::inspect::examination::{self, Examination};
use crate::checkpoint::inspect::hash::{self, FileHash, HashOptions};
use crate::checkpoint::inspect::inventory::{CheckpointFile, Inventory};
use crate::checkpoint::records;
use crate::checkpoint::records::checksums::{self, ChecksumRecord, FileChecksum, unix_time};
use crate::domain::health::{CheckpointDir, Flaw};
use crate::sys::network_fs;
use crate::sys::reading::ReadError;

/// The result of hashing a checkpoint.
#[derive(Clone, Debug, PartialEq)]
pub enum HashOutcome {
    /// Every file matches its checksum.
    Intact,
    /// The checkpoint's checksums have been recorded.
    Recorded,
    /// The checkpoint is incomplete or has changed. The text says how.
    Damaged(String),
    /// The checkpoint was written to or moved while it was being hashed, so there is no result.
    Changing,
}

/// What to do with a checkpoint that already has checksums. One that has none always gets them recorded.
#[derive(Clone, Copy, PartialEq)]
pub enum HashMode {
    /// Compare the files with the checksums.
    Compare,
    /// Replace the checksums, because the user vouches for the files as they are.
    Replace,
}

/// Reads every byte of a checkpoint, and records or compares its checksums. Call it only for a save that has finished.
pub fn hash_checkpoint(
    folder: &CheckpointFolder,
    checkpoint: &CheckpointDir,
    mode: HashMode,
    options: HashOptions<'_>,
) -> Result<HashOutcome> {
    let Examination { inventory, contents, checksums } = examination::examine(folder, checkpoint, None);
    let contents = match contents {
        Ok(contents) => contents,
        Err(_) if !network_fs::exists(&checkpoint.path)? => return Ok(HashOutcome::Changing),
        Err(Flaw::Unknown { path, why }) => bail!(ReadError { path, why, is_transient: true }),
        Err(Flaw::Unreadable(why)) => bail!("{}: {why}", checkpoint.path.display()),
        Err(flaw) => return Ok(HashOutcome::Damaged(flaw.to_string())),
    };
    let hasher = CheckpointHasher { folder, checkpoint, inventory, contents, options };
    match checksums {
        Some(record) if mode == HashMode::Compare => hasher.compare(record),
        _ => hasher.record(mode),
    }
}

/// Hashes one checkpoint that has passed its examination.
struct CheckpointHasher<'a> {
    folder: &'a CheckpointFolder,
    checkpoint: &'a CheckpointDir,
    /// The files as they were before hashing began.
    inventory: Inventory,
    contents: Contents,
    options: HashOptions<'a>,
}

/// A file whose hash differs from its recorded checksum.
struct Mismatch<'a> {
    file: &'a CheckpointFile,
    recorded: &'a str,
    actual: FileHash,
}

impl CheckpointHasher<'_> {
    fn record(&self, mode: HashMode) -> Result<HashOutcome> {
        let files = self.covered_files(&self.inventory);
        let hashes = self.hash(&files);
        // A network file system can wrongly give a size of 0, which would be recorded forever. Let it correct itself.
        if self.folder.is_on_a_network() && files.iter().any(|file| file.size == 0) {
            self.options.sleep(hash::REREAD_DELAY)?;
        }
        // A change to the checkpoint would explain a failed read, so it is checked for first.
        if !self.is_unchanged()? {
            return Ok(HashOutcome::Changing);
        }
        let mut checksums = Vec::new();
        for (file, hash) in files.iter().zip(hashes?) {
            if hash.is_all_zeros && mode == HashMode::Compare && contents::is_never_zeros(&file.name) {
                return Err(ReadError::implausible(&file.path, "it reads as zeros").into());
            }
            checksums.push(FileChecksum {
                name: file.name.clone(),
                size: file.size,
                modified: unix_time(file.modified),
                blake3: hash.blake3,
            });
        }
        let record = ChecksumRecord { save_id: self.contents.save_id.clone(), files: checksums, damage: None };
        Ok(if self.store_if_unchanged(&record)? { HashOutcome::Recorded } else { HashOutcome::Changing })
    }

    fn compare(&self, record: ChecksumRecord) -> Result<HashOutcome> {
        if let Some(why) = examination::missing_or_resized_file(&record, &self.inventory) {
            return Ok(HashOutcome::Damaged(why));
        }
        let files: Vec<&CheckpointFile> =
            record.files.iter().filter_map(|recorded| self.inventory.get(&recorded.name)).collect();
        let hashes = self.hash(&files);
        // A change to the checkpoint would explain a failed read, so it is checked for first.
        if !self.is_unchanged()? {
            return Ok(HashOutcome::Changing);
        }
        let mut mismatches = Vec::new();
        for ((file, recorded), actual) in files.iter().zip(&record.files).zip(hashes?) {
            if recorded.blake3 != actual.blake3 {
                mismatches.push(Mismatch { file, recorded: &recorded.blake3, actual });
            }
        }
        if !mismatches.is_empty() && self.folder.is_on_a_network() {
            mismatches = self.confirm(mismatches)?;
        }
        let damage = match mismatches.as_slice() {
            [] => None,
            [only] => Some(format!("{} has changed since it was saved", only.file.name)),
            [first, rest @ ..] => {
                Some(format!("{} and {} more have changed since they were saved", first.file.name, rest.len()))
            }
        };
        // Files of zeros may only mean that a server is unavailable. That must not count against the checkpoint later.
        let may_be_an_outage = !mismatches.is_empty() && mismatches.iter().all(|mismatch| mismatch.actual.is_all_zeros);
        if damage != record.damage && !may_be_an_outage {
            // A failure to store this is harmless, because every decision that depends on it hashes the files again.
            let _ = self.store_if_unchanged(&ChecksumRecord { damage: damage.clone(), ..record });
        }
        Ok(damage.map_or(HashOutcome::Intact, HashOutcome::Damaged))
    }

    /// Reads the mismatched files again from the server, and keeps those that give the same wrong hash.
    fn confirm<'m>(&self, mismatches: Vec<Mismatch<'m>>) -> Result<Vec<Mismatch<'m>>> {
        self.options.sleep(network_fs::CACHE_EXPIRY)?;
        let files: Vec<&CheckpointFile> = mismatches.iter().map(|mismatch| mismatch.file).collect();
        for file in &files {
            network_fs::drop_cached_pages_of(&file.path);
        }
        let mut confirmed = Vec::new();
        for (mismatch, second) in mismatches.into_iter().zip(self.hash(&files)?) {
            if second.blake3 == mismatch.actual.blake3 {
                confirmed.push(mismatch);
            } else if second.blake3 != mismatch.recorded {
                return Err(ReadError::implausible(&mismatch.file.path, "two reads of it differ").into());
            }
        }
        Ok(confirmed)
    }

    /// The files that get a checksum. Files that a user has added to the checkpoint do not.
    fn covered_files<'i>(&self, inventory: &'i Inventory) -> Vec<&'i CheckpointFile> {
        let is_covered = |name: &str| self.folder.layout.is_trainer_file(name) || self.contents.weights.contains(name);
        inventory.files.iter().filter(|file| is_covered(&file.name)).collect()
    }

    fn hash(&self, files: &[&CheckpointFile]) -> Result<Vec<FileHash>> {
        let sizes: Vec<_> = files.iter().map(|file| (file.path.clone(), file.size)).collect();
        let results = hash::hash_files(self.checkpoint.step, &sizes, self.options);
        self.options.check_cancelled()?;
        files.iter().zip(results).map(|(file, result)| result.map_err(|error| read_error(file, error).into())).collect()
    }

    /// Whether the covered files still have the names, sizes and times that they had before hashing began.
    fn is_unchanged(&self) -> Result<bool, ReadError> {
        match Inventory::of(self.checkpoint) {
            Ok(now) => Ok(self.covered_files(&now) == self.covered_files(&self.inventory)),
            Err(_) if !network_fs::exists(&self.checkpoint.path)? => Ok(false),
            Err(flaw) => transient_read_error(&flaw).map_or(Ok(false), Err),
        }
    }

    /// Returns whether the record was stored.
    fn store_if_unchanged(&self, record: &ChecksumRecord) -> Result<bool> {
        let lock = self.folder.lock()?;
        // A rollback may have moved the checkpoint while this waited for the lock.
        if !self.is_unchanged()? {
            return Ok(false);
        }
        records::store(self.folder, &lock, &checksums::path(self.folder, &self.checkpoint.key()), record)?;
        Ok(true)
    }
}

fn read_error(file: &CheckpointFile, error: io::Error) -> ReadError {
    match error.downcast::<ReadError>() {
        Ok(unknown) => unknown,
        Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => network_fs::short_read_error(&file.path),
        Err(error) => ReadError::new(&file.path, &error),
    }
}
