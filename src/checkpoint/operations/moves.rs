//! Renames and deletes files that a job wrote. A job in a container may have written them as root.

use std::fs;
use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::{Context, Result, anyhow};

use crate::checkpoint::folder::{CheckpointFolder, Chown};
use crate::runtime::docker::ChownScope;
use crate::sys::{network_fs, reading, user};
use crate::text;

/// Runs `change`, which modifies the folder `parent` and perhaps its entry `item`. If permission is denied, it takes
/// ownership of both, where the run has a container to do that with, and runs `change` again.
pub fn with_access(
    folder: &CheckpointFolder,
    parent: &Path,
    item: Option<&Path>,
    change: impl Fn() -> io::Result<()>,
) -> Result<()> {
    let denied = match change() {
        Ok(()) => return Ok(()),
        Err(error) if error.kind() == ErrorKind::PermissionDenied => error,
        Err(error) => return Err(network_fs::classify_write_error(parent, error).into()),
    };
    // A network file system may deny access during an outage. This must be judged before the owners change.
    let is_transient = denial_is_transient(parent)
        && item.filter(|item| owner_of_folder(item).is_some()).is_none_or(denial_is_transient);
    let retried = folder.chown.as_ref().map(|chown| -> Result<()> {
        take_ownership(chown, parent, item)?;
        Ok(change()?)
    });
    let why = match retried {
        Some(Ok(())) => return Ok(()),
        _ if is_transient => return Err(denial(parent).into()),
        Some(Err(error)) if reading::is_transient(&error) => return Err(error),
        Some(Err(error)) => format!("{denied}, and changing the owner from a container failed: {error:#}"),
        None => denied.to_string(),
    };
    let paths = [&folder.dir, &folder.state_dir].map(|path| text::shell_word(&path.to_string_lossy())).join(" ");
    Err(anyhow!(
        "{why}. If a container wrote it as root, run `sudo chown -R {} {paths}`; docker.user = \"self\" avoids that, \
         and trainctl changes the owner itself if [docker] names the job's image",
        user::uid()
    ))
}

fn take_ownership(chown: &Chown, parent: &Path, item: Option<&Path>) -> Result<()> {
    // The parent is taken only from root. A job that runs as root can still write there, but any other job could not.
    let is_read_only = nix::unistd::access(parent, nix::unistd::AccessFlags::W_OK).is_err();
    if is_read_only && owner_of_folder(parent) == Some(0) {
        chown(parent, ChownScope::FolderOnly)?;
    }
    if let Some(item) = item
        && owner_of_folder(item).is_some()
    {
        chown(item, ChownScope::Recursive)?;
    }
    Ok(())
}

/// The user id of the owner, if `path` is a folder and not a symlink.
fn owner_of_folder(path: &Path) -> Option<u32> {
    fs::symlink_metadata(path).ok().filter(fs::Metadata::is_dir).map(|metadata| metadata.uid())
}

/// A "permission denied" for a write to `dir`, marked as transient if the folder's permissions do not explain it.
fn denial(dir: &Path) -> io::Error {
    network_fs::classify_write_error(dir, nix::errno::Errno::EACCES.into())
}

fn denial_is_transient(dir: &Path) -> bool {
    reading::is_transient(&denial(dir).into())
}

/// Renames `from` to `to`, and never replaces anything at `to`. Returns false if `from` does not exist.
pub fn rename(folder: &CheckpointFolder, from: &Path, to: &Path) -> Result<bool> {
    if !reading::symlink_metadata(from).exists()? {
        return Ok(false);
    }
    let context = format!("cannot move {} into {}", from.display(), to.parent().unwrap_or(to).display());
    if reading::symlink_metadata(to).unless_transient()?.is_some() {
        return Err(anyhow!("{} already exists; move it out of the way", to.display()).context(context));
    }
    // Only the end of the move that is in the checkpoint folder can belong to the job.
    let job_side = if from.starts_with(&folder.state_dir) { to } else { from };
    let Err(error) = with_access(folder, job_side.parent().unwrap_or(job_side), Some(from), || fs::rename(from, to))
    else {
        return Ok(true);
    };
    match error.downcast_ref::<io::Error>().map(io::Error::kind) {
        Some(ErrorKind::NotFound) if !reading::symlink_metadata(from).exists()? => Ok(false),
        // A network file system may carry out a rename and then lose its reply.
        Some(_) if folder.is_on_a_network() && !reading::symlink_metadata(from).exists()? => {
            Ok(reading::symlink_metadata(to).exists()?)
        }
        Some(ErrorKind::CrossesDevices) => Err(error.context(format!(
            "{context}; set checkpoints.state_dir to a folder on the checkpoints' file system, such as {}",
            folder.dir.join(".trainctl").display()
        ))),
        _ => Err(error.context(context)),
    }
}

/// Deletes a file or folder that is in the trash, without following symlinks. Another process may be deleting it too.
pub fn delete(folder: &CheckpointFolder, path: &Path) -> Result<()> {
    let Some(metadata) = reading::symlink_metadata(path).known()? else { return Ok(()) };
    let remove = || {
        let result = if metadata.is_dir() { fs::remove_dir_all(path) } else { fs::remove_file(path) };
        match result {
            Err(error) if error.kind() == ErrorKind::NotFound && !reading::symlink_metadata(path).exists()? => Ok(()),
            result => result,
        }
    };
    with_access(folder, path.parent().unwrap_or(path), Some(path), remove)
        .with_context(|| format!("cannot delete {}", path.display()))
}
