//! The stored checksums of a checkpoint. `operations::checksums` computes and compares them.

use std::path::PathBuf;
use std::time::{SystemTime, UNIX_EPOCH};

use anyhow::Result;
use serde::{Deserialize, Serialize};

use crate::checkpoint::folder::CheckpointFolder;
use crate::domain::health::CheckpointDir;

const SUBFOLDER: &str = "checksums";

/// The checksums of one save. They no longer apply once the job has saved the same step again.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ChecksumRecord {
    /// The UUID that PyTorch gave to the save, if the format has one.
    pub save_id: Option<String>,
    pub files: Vec<FileChecksum>,
    /// The damage that the latest comparison found.
    pub damage: Option<String>,
}

/// One file of a checkpoint, as it was when it was first hashed.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct FileChecksum {
    /// The path within the checkpoint.
    pub name: String,
    pub size: u64,
    /// The modification time, as [`unix_time`] gives it.
    pub modified: (u64, u32),
    pub blake3: String,
}

/// The checksum file for the checkpoint with this key.
pub fn path(folder: &CheckpointFolder, key: &str) -> PathBuf {
    folder.state_dir.join(SUBFOLDER).join(format!("{key}.json"))
}

/// The keys of the checkpoints that have checksums.
pub fn keys(folder: &CheckpointFolder) -> Result<Vec<String>> {
    super::keys_in(&folder.state_dir.join(SUBFOLDER))
}

/// The checksums stored under the checkpoint's key. They may belong to an earlier save of the same step.
pub fn load(folder: &CheckpointFolder, checkpoint: &CheckpointDir) -> Result<Option<ChecksumRecord>> {
    super::load(&path(folder, &checkpoint.key()))
}

/// The seconds and nanoseconds since 1970.
pub fn unix_time(time: SystemTime) -> (u64, u32) {
    time.duration_since(UNIX_EPOCH).map_or((0, 0), |since| (since.as_secs(), since.subsec_nanos()))
}
