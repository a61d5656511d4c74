//! Rewrites the tracker files, so that the trainer loads the checkpoint that trainctl has chosen.

use std::os::unix::fs::{MetadataExt, lchown};
use std::path::Path;
use std::{fs, io};

use anyhow::{Context, Result, bail};

use super::moves;
use crate::checkpoint::flaw::transient_read_error;
use crate::checkpoint::folder::{CheckpointFolder, Lock, RELEASE};
use crate::checkpoint::inspect::examination;
use crate::checkpoint::listing::Listing;
use crate::checkpoint::trackers::{self, STATE_TRACKER, TEXT_TRACKER, TRAIN_STATE};
use crate::domain::health::{CheckpointDir, CheckpointKind};
use crate::sys::reading::ReadError;
use crate::sys::{files, network_fs, user};

/// Points the tracker files of both kinds of checkpoint at their targets. Call it after all unfit checkpoints have been
/// set aside. If no `non_persistent` target is given, the newest intact one that is left is used.
pub fn all_trackers(
    folder: &CheckpointFolder,
    lock: &Lock,
    persistent: Option<&CheckpointDir>,
    non_persistent: Option<&CheckpointDir>,
) -> Result<()> {
    if folder.has_non_persistent()? {
        let target = match non_persistent {
            Some(checkpoint) => Some(checkpoint.clone()),
            None => newest_intact_non_persistent(folder)?,
        };
        trackers_of_kind(folder, lock, CheckpointKind::NonPersistent, target.as_ref())?;
    }
    trackers_of_kind(folder, lock, CheckpointKind::Persistent, persistent)
}

fn newest_intact_non_persistent(folder: &CheckpointFolder) -> Result<Option<CheckpointDir>> {
    let newest_first = Listing::of_all_kinds(folder)?.checkpoints.into_iter().rev();
    for checkpoint in newest_first.filter(|checkpoint| checkpoint.kind == CheckpointKind::NonPersistent) {
        let Some(flaw) = examination::examine(folder, &checkpoint, None).flaw() else { return Ok(Some(checkpoint)) };
        if let Some(error) = transient_read_error(&flaw) {
            return Err(error.into());
        }
    }
    Ok(None)
}

/// Points the tracker files for one kind of checkpoint at `target`, or removes them if there is no target. Each file is
/// replaced atomically, and is left alone if it is already right.
pub fn trackers_of_kind(
    folder: &CheckpointFolder,
    _: &Lock,
    kind: CheckpointKind,
    target: Option<&CheckpointDir>,
) -> Result<()> {
    if !folder.layout.has_trackers() {
        return Ok(());
    }
    let (state, text) = match target {
        Some(target) => (state_tracker_for(folder, target)?, Some(text_tracker_for(target))),
        None => (None, None),
    };
    let dir = folder.dir_of(kind);
    for (name, contents) in [(STATE_TRACKER, state), (TEXT_TRACKER, text)] {
        let path = dir.join(name);
        if trackers::read_small(&path).known().is_ok_and(|current| current == contents) {
            continue;
        }
        let job_user = target.map(JobUser::who_wrote).transpose()?;
        let write = || match &contents {
            Some(bytes) => replace_file(&path, bytes, job_user),
            None => network_fs::remove_file(&path),
        };
        moves::with_access(folder, &dir, None, write).with_context(|| format!("cannot repair {}", path.display()))?;
    }
    Ok(())
}

fn text_tracker_for(target: &CheckpointDir) -> Vec<u8> {
    if target.kind == CheckpointKind::Release { RELEASE.into() } else { target.step.to_string().into_bytes() }
}

/// The contents of the target's `train_state.pt`, or `None` if it has no such file.
fn state_tracker_for(folder: &CheckpointFolder, target: &CheckpointDir) -> Result<Option<Vec<u8>>> {
    let path = target.path.join(TRAIN_STATE);
    let state = trackers::read_rejecting_zeros(&path).known()?;
    let is_required = folder.layout.requires_state_tracker() && target.kind != CheckpointKind::Release;
    if is_required && state.as_ref().is_none_or(Vec::is_empty) && folder.is_on_a_network() {
        bail!(ReadError::implausible(&path, "it was there a moment ago"));
    }
    Ok(state)
}

/// The user that the job runs as.
#[derive(Clone, Copy)]
struct JobUser {
    uid: u32,
    gid: u32,
}

impl JobUser {
    fn who_wrote(checkpoint: &CheckpointDir) -> Result<Self, ReadError> {
        let metadata = network_fs::read_listed(&checkpoint.path, |path| fs::metadata(path))?;
        Ok(Self { uid: metadata.uid(), gid: metadata.gid() })
    }
}

/// Replaces a tracker file with one that the job can write to, since its next save rewrites the file in place.
fn replace_file(path: &Path, bytes: &[u8], job_user: Option<JobUser>) -> io::Result<()> {
    match job_user.filter(|job_user| job_user.uid != 0 && job_user.uid != user::uid()) {
        None => files::replace_durably(path, bytes, files::READABLE),
        Some(JobUser { uid, gid }) if user::uid() == 0 => {
            files::replace_durably(path, bytes, files::READABLE)?;
            lchown(path, Some(uid), Some(gid))
        }
        // Only root can give a file to another user, so the file must be writable by everyone.
        Some(_) => files::replace_durably(path, bytes, 0o666),
    }
}
