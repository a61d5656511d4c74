//! The pin files. A checkpoint is pinned as long as its file exists, whatever that file contains.

use std::collections::HashSet;
use std::path::PathBuf;

use anyhow::Result;
use jiff::Timestamp;
use serde::Serialize;

use crate::checkpoint::folder::CheckpointFolder;

const SUBFOLDER: &str = "pins";

/// Who pinned a checkpoint, and when. It is written for people to read, and trainctl never parses it.
#[derive(Serialize)]
pub struct Pin {
    pub by: String,
    pub at: Timestamp,
}

/// The pin file for the checkpoint with this key.
pub fn path(folder: &CheckpointFolder, key: &str) -> PathBuf {
    folder.state_dir.join(SUBFOLDER).join(format!("{key}.json"))
}

/// The keys of the pinned checkpoints.
pub fn keys(folder: &CheckpointFolder) -> Result<HashSet<String>> {
    super::keys_in(&folder.state_dir.join(SUBFOLDER))
}
