//! How much room the checkpoints' file system has, by its own word and by a trial write.

use std::io::{self, ErrorKind};
use std::path::Path;

use anyhow::{Context, Result};

use super::CheckpointManager;
use crate::domain::space::Space;
use crate::sys::reading::{self, Unknown};
use crate::sys::{disk, mounts, network_fs};

/// What [`disk::try_a_write`] takes.
const TRIAL: Space = Space { bytes: 16 * 1024, inodes: 1 };

/// What the file system says is free.
#[derive(Clone, Copy)]
pub(super) struct Free {
    pub room: Space,
    /// It is a local disk's word, or a trial write bears it out.
    pub is_certain: bool,
}

impl CheckpointManager {
    /// `None` where the file system does not tell.
    pub(super) fn stated_room(&self) -> Result<Option<Space>> {
        let exists = network_fs::exists(&self.folder.dir)?;
        let dir = self.config.checkpoint_home().filter(|_| !exists).unwrap_or(&self.folder.dir);
        let free = disk::free(dir).map_err(|error| network_fs::of_a_write(dir, error));
        let free = free.with_context(|| format!("cannot tell how much room {} has", dir.display()))?;
        // Below a missing mount, the answer would be that of the disk underneath.
        mounts::require(dir)?;
        Ok(free.map(|(bytes, inodes)| Space { bytes, inodes: inodes.unwrap_or(u64::MAX) }))
    }

    /// `None` also where a write proves the file system's word wrong.
    pub(super) fn free_room(&self) -> Result<Option<Free>> {
        let Some(room) = self.stated_room()? else { return Ok(None) };
        let is_certain = !self.folder.is_on_a_network();
        if is_certain || room.holds(TRIAL) {
            return Ok(Some(Free { room, is_certain }));
        }
        let is_full = |error: io::Error| matches!(error.kind(), ErrorKind::StorageFull | ErrorKind::QuotaExceeded);
        Ok(self.try_a_write()?.err().map(|error| Free { room, is_certain: is_full(error) }))
    }

    /// The outer error is an outage, which says nothing of the room.
    pub(super) fn try_a_write(&self) -> Result<io::Result<()>, Unknown> {
        let folder: &Path = &self.folder.state_dir;
        let Err(error) = disk::try_a_write(folder) else { return Ok(Ok(())) };
        if !self.folder.is_on_a_network() {
            return Ok(Err(error));
        }
        // The error names the trial's file, which hides its number.
        let is_plain = matches!(
            error.kind(),
            ErrorKind::StorageFull | ErrorKind::QuotaExceeded | ErrorKind::ReadOnlyFilesystem | ErrorKind::FileTooLarge
        );
        if is_plain || !reading::entry(folder).exists()? {
            return Ok(Err(error));
        }
        Err(Unknown::implausible(folder, &error.to_string()))
    }
}
