//! `.runtime/`: where a run's state lives, and who may touch it.

pub mod active_file;
mod cache;
mod host;
mod journal;
pub mod owner;
mod owner_mutex;
pub mod preparing;
mod snapshot;
pub mod state_dir;
mod supervisor_lock;
pub mod timeline;

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};

pub use cache::{Cache, LogCursor};
pub use host::{Backlog, HostRun, Summary};
pub use journal::{Journal, read_journal};
pub use snapshot::{AttachedContainer, AttachedJob, Snapshot};
pub use supervisor_lock::SupervisorLock;

use crate::domain::run::Attempt;
use crate::shim::{NodeFolder, protocol};
use crate::sys::{files, host_folder, reading, user};

#[derive(Clone, Debug)]
pub struct Store {
    runtime_dir: PathBuf,
    /// Where it is known without a look at the run's folder.
    host: Option<HostRun>,
}

impl Store {
    pub fn new(runtime_dir: PathBuf) -> Self {
        Self { runtime_dir, host: None }
    }

    /// For a run whose folder may not answer.
    pub fn remembered(runtime_dir: PathBuf, host: HostRun) -> Self {
        Self { runtime_dir, host: Some(host) }
    }

    /// What this host keeps of the run. It is in the folder of the run's owner, so no other user can stand in.
    pub fn host(&self) -> Option<HostRun> {
        self.host.clone().or_else(|| {
            let owner = (user::uid() == 0).then(|| self.owner().ok().flatten()).flatten();
            let folder = host_folder::of_user(owner.map_or_else(user::uid, |(uid, _)| uid))?;
            Some(HostRun::in_folder(&folder, &self.runtime_dir))
        })
    }

    pub fn scratch(&self) -> Self {
        Self::new(self.runtime_dir.join("scratch"))
    }

    pub fn runtime_dir(&self) -> &Path {
        &self.runtime_dir
    }

    /// Closed to other users, whatever the mode of the folder above, which the user's own scripts may share.
    pub fn private_dir(&self) -> PathBuf {
        self.runtime_dir.join("trainctl")
    }

    pub fn file(&self, name: &str) -> PathBuf {
        self.private_dir().join(name)
    }

    pub fn node_folder(&self, attempt_id: &str, node: usize) -> NodeFolder {
        NodeFolder::new(self.file("attempts").join(attempt_id).join(protocol::node_folder_name(node)))
    }

    /// One log for each node.
    pub fn log_paths(&self, snapshot: &Snapshot, attempt: &Attempt) -> Vec<PathBuf> {
        let attached_job = snapshot.attached_job.as_ref().and_then(|job| job.log.clone());
        let own = |node| self.node_folder(&attempt.id(), node).file(protocol::LOG);
        (0..attempt.spec.nodes.len()).map(|node| attached_job.clone().unwrap_or_else(|| own(node))).collect()
    }

    pub fn check_access(&self) -> Result<()> {
        match self.owner()? {
            Some((uid, _)) if ![uid, 0].contains(&user::uid()) => {
                bail!(
                    "the run in {} belongs to {}; run this as that user or as root",
                    self.runtime_dir.display(),
                    user::name_of(uid)
                )
            }
            _ => Ok(()),
        }
    }

    /// Call before anything is written. Root becomes the run's owner: it must not leave files that the owner cannot
    /// open, nor launch as root what the owner can edit.
    pub fn open_for_writing(&self) -> Result<()> {
        let create =
            || files::create_dir_all(&self.runtime_dir).and_then(|()| files::create_private_dir(&self.private_dir()));
        if self.owner()?.is_none() {
            create().with_context(|| {
                format!("cannot create {}; set runtime_dir to a writable folder", self.private_dir().display())
            })?;
        }
        self.check_access()?;
        if let Some((uid, gid)) = self.owner()?.filter(|(uid, _)| *uid != user::uid()) {
            user::become_user(uid, gid)
                .with_context(|| format!("cannot act as {}, who owns the run", user::name_of(uid)))?;
        }
        Ok(())
    }

    fn owner(&self) -> Result<Option<(u32, u32)>> {
        let path = self.private_dir();
        match reading::entry(&path).known()? {
            Some(entry) if !entry.is_dir() => {
                bail!("{} is not a folder; move it away, or set runtime_dir", path.display())
            }
            entry => Ok(entry.map(|entry| (entry.uid(), entry.gid()))),
        }
    }
}
