//! Warns if the disks for the checkpoints and for the job's log are short of space.

use bytesize::ByteSize;

use super::Findings;
use crate::checkpoint::manager::CheckpointManager;
use crate::store::Snapshot;
use crate::sys::disk;

/// Enough for the journal and the start of the job's log.
const MIN_RUNTIME_DIR_BYTES: u64 = 64 << 20;

/// These are only warnings, because a launch prunes checkpoints first, and refuses only if that does not free enough.
pub fn check(snapshot: &Snapshot, findings: &mut Findings) {
    if let Ok(Some(forecast)) = CheckpointManager::new(snapshot).and_then(|manager| manager.forecast())
        && let Some(warning) = forecast.warning()
    {
        findings.warnings.push(warning);
    }

    let runtime_dir = &snapshot.config.runtime_dir;
    // The folder itself may not exist yet.
    if let Some((free, _)) = runtime_dir.ancestors().find_map(|folder| disk::free_space(folder).ok()).flatten()
        && free < MIN_RUNTIME_DIR_BYTES
    {
        let folder = runtime_dir.display();
        let free = ByteSize(free);
        findings
            .warnings
            .push(format!("{folder} has {free} free, and the job's log goes there; make room, or move runtime_dir"));
    }
}
