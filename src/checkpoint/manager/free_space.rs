//! Measures the free space for checkpoints. A network file system can report that wrongly, so a test write confirms a
//! report that the disk is full.

use std::io::{self, ErrorKind};

use anyhow::{Context, Result};

use super::CheckpointManager;
use crate::data::user_paths;
use crate::domain::space::Space;
use crate::sys::reading::{self, ReadError};
use crate::sys::{disk, mounts, network_fs};

/// The space that a test write needs.
const TEST_WRITE_SIZE: Space = Space { bytes: 16 * 1024, inodes: 1 };

/// The free space that the file system reports.
#[derive(Clone, Copy)]
pub(super) struct FreeSpace {
    pub space: Space,
    /// The figure comes from a local disk, or a test write has confirmed it.
    pub is_certain: bool,
}

impl CheckpointManager {
    /// The free space as the file system reports it, or `None` if it does not report any.
    pub(super) fn reported_free_space(&self) -> Result<Option<Space>> {
        // torchtitan and an attached job create the folder only at their first save.
        let dir = user_paths::nearest_existing(&self.folder.dir)?;
        let free = disk::free_space(dir)
            .map_err(|error| network_fs::classify_write_error(dir, error))
            .with_context(|| format!("cannot read the free space of {}", dir.display()))?;
        // If the mount is missing, the figure is that of the disk underneath it.
        mounts::require_mounted(&self.folder.dir)?;
        Ok(free.map(|(bytes, inodes)| Space { bytes, inodes: inodes.unwrap_or(u64::MAX) }))
    }

    /// The reported free space. It is also `None` if a network file system reports being full, yet a test write
    /// succeeds.
    pub(super) fn free_space(&self) -> Result<Option<FreeSpace>> {
        let Some(space) = self.reported_free_space()? else { return Ok(None) };
        let is_local = !self.folder.is_on_a_network();
        if is_local || space.holds(TEST_WRITE_SIZE) {
            return Ok(Some(FreeSpace { space, is_certain: is_local }));
        }
        let Some(error) = self.test_write_error()? else { return Ok(None) };
        let is_full = matches!(error.kind(), ErrorKind::StorageFull | ErrorKind::QuotaExceeded);
        Ok(Some(FreeSpace { space, is_certain: is_full }))
    }

    /// Writes a small file in the state folder, and returns the reason if that is refused. An `Err` means that the file
    /// system is unavailable, which says nothing about its free space.
    pub(super) fn test_write_error(&self) -> Result<Option<io::Error>, ReadError> {
        let dir = &self.folder.state_dir;
        let Err(error) = disk::test_write(dir) else { return Ok(None) };
        if !self.folder.is_on_a_network() {
            return Ok(Some(error));
        }
        // The error has been wrapped to name the test file, so only its kind is left to go by, and not its errno.
        let is_a_refusal = matches!(
            error.kind(),
            ErrorKind::StorageFull | ErrorKind::QuotaExceeded | ErrorKind::ReadOnlyFilesystem | ErrorKind::FileTooLarge
        );
        if is_a_refusal || !reading::symlink_metadata(dir).exists()? {
            return Ok(Some(error));
        }
        Err(ReadError::implausible(dir, &error.to_string()))
    }
}
