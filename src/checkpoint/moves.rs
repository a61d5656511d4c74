//! Renaming and deleting what a job wrote, which in a container it may have written as root.

use std::fs;
use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::{Context, Result, anyhow};

use super::folder::{CheckpointFolder, TakeOver};
use crate::runtime::docker::ChownScope;
use crate::sys::{network_fs, reading, user};
use crate::text;

/// Does `act`, which changes `parent` and perhaps `item`. If it is not allowed to, takes them over and tries again.
pub fn with_access(
    folder: &CheckpointFolder,
    parent: &Path,
    item: Option<&Path>,
    act: impl Fn() -> io::Result<()>,
) -> Result<()> {
    let denied = match act() {
        Err(error) if error.kind() == ErrorKind::PermissionDenied => error,
        other => return Ok(other.map_err(|error| network_fs::of_a_write(parent, error))?),
    };
    let owner = |path: &Path| fs::symlink_metadata(path).ok().filter(fs::Metadata::is_dir).map(|entry| entry.uid());
    let refused = |folder: &Path| network_fs::of_a_write(folder, nix::errno::Errno::EACCES.into());
    let may_pass = |folder: &Path| reading::is_transient(&refused(folder).into());
    let is_unexplained = may_pass(parent) && item.filter(|item| owner(item).is_some()).is_none_or(may_pass);
    let take_over = |take_over: &TakeOver| -> Result<()> {
        // A job that runs as root loses nothing by this, and any other would lose its folder.
        let is_closed = nix::unistd::access(parent, nix::unistd::AccessFlags::W_OK).is_err();
        if is_closed && owner(parent) == Some(0) {
            take_over(parent, ChownScope::Itself)?;
        }
        item.filter(|item| owner(item).is_some()).map_or(Ok(()), |item| take_over(item, ChownScope::AllBelow))?;
        Ok(act()?)
    };
    let why = match folder.take_over.as_ref().map(take_over) {
        Some(Ok(())) => return Ok(()),
        _ if is_unexplained => return Err(refused(parent).into()),
        Some(Err(error)) if reading::is_transient(&error) => return Err(error),
        Some(Err(error)) => format!("{denied}, and a container could not help: {error:#}"),
        None => denied.to_string(),
    };
    let places = [&folder.dir, &folder.state_dir].map(|path| text::shell_word(&path.to_string_lossy())).join(" ");
    Err(anyhow!(
        "{why}. If a container wrote it as root, run `sudo chown -R {} {places}`; docker.user = \"self\" avoids that, and \
         with its image under [docker] trainctl does it by itself",
        user::uid()
    ))
}

/// Returns false if `from` is gone already. It never replaces `to`.
pub fn rename(folder: &CheckpointFolder, from: &Path, to: &Path) -> Result<bool> {
    if !reading::entry(from).exists()? {
        return Ok(false);
    }
    let shown = || format!("cannot move {} into {}", from.display(), to.parent().unwrap_or(to).display());
    if reading::entry(to).unless_transient()?.is_some() {
        return Err(anyhow!("{} is there already; move that away", to.display())).with_context(shown);
    }
    let in_sight = if from.starts_with(&folder.state_dir) { to } else { from };
    let moved = with_access(folder, in_sight.parent().unwrap_or(in_sight), Some(from), || fs::rename(from, to));
    match moved.as_ref().err().and_then(|error| error.downcast_ref::<io::Error>()).map(io::Error::kind) {
        Some(ErrorKind::NotFound) if !reading::entry(from).exists()? => Ok(false),
        // A network file system may lose the answer to a rename that it has made.
        Some(_) if folder.is_on_a_network() && !reading::entry(from).exists()? => Ok(reading::entry(to).exists()?),
        Some(ErrorKind::CrossesDevices) => moved.map(|()| true).with_context(|| {
            let inside = folder.dir.join(".trainctl");
            format!(
                "{}; set checkpoints.state_dir to a folder on the checkpoints' file system, such as {}",
                shown(),
                inside.display()
            )
        }),
        _ => moved.map(|()| true).with_context(shown),
    }
}

/// For what lies in the trash. It follows no link, and another process may be at the same work.
pub fn delete(folder: &CheckpointFolder, path: &Path) -> Result<()> {
    let Some(entry) = reading::entry(path).known()? else { return Ok(()) };
    let delete = || match if entry.is_dir() { fs::remove_dir_all(path) } else { fs::remove_file(path) } {
        Err(error) if error.kind() == ErrorKind::NotFound && !reading::entry(path).exists()? => Ok(()),
        deleted => deleted,
    };
    with_access(folder, path.parent().unwrap_or(path), Some(path), delete)
        .with_context(|| format!("cannot delete {}", path.display()))
}
