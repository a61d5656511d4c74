//! `.runtime/`: where a run's state lives, and who may touch it.

pub mod active_file;
mod cache;
mod journal;
pub mod preparing;
mod snapshot;
pub mod timeline;

use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail};

pub use cache::{Bookmark, Cache};
pub use journal::{Journal, read_journal};
pub use snapshot::{ForeignContainer, ForeignJob, Snapshot};

use crate::run::Attempt;
use crate::shim::{NodeFolder, protocol};
use crate::sys::procfs::ProcessId;
use crate::sys::{files, lock, user};

const SUPERVISOR_LOCK: &str = "supervisor.lock";
const SUPERVISOR_ID: &str = "supervisor.id";

#[derive(Clone, Debug)]
pub struct Store {
    runtime_dir: PathBuf,
}

/// The right to write the journal, and to act on the job.
pub struct SupervisorLock(#[expect(dead_code, reason = "held for its lock")] File);

impl Store {
    pub fn new(runtime_dir: PathBuf) -> Self {
        Self { runtime_dir }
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
        let foreign = snapshot.foreign.as_ref().and_then(|job| job.log.clone());
        let own = |node| self.node_folder(&attempt.id(), node).file(protocol::LOG);
        (0..attempt.plan.nodes.len()).map(|node| foreign.clone().unwrap_or_else(|| own(node))).collect()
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
            || fs::create_dir_all(&self.runtime_dir).and_then(|()| files::create_private_dir(&self.private_dir()));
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
        match files::optional(fs::symlink_metadata(&path))
            .with_context(|| format!("cannot look at {}", path.display()))?
        {
            Some(entry) if !entry.is_dir() => {
                bail!("{} is not a folder; move it away, or set runtime_dir", path.display())
            }
            entry => Ok(entry.map(|entry| (entry.uid(), entry.gid()))),
        }
    }

    /// `None` if another supervisor has it.
    pub fn lock_supervisor(&self) -> Result<Option<SupervisorLock>> {
        let path = self.file(SUPERVISOR_LOCK);
        let lock = lock::acquire(&path, files::PRIVATE, Duration::from_millis(500))
            .with_context(|| format!("cannot lock {}; set runtime_dir to a folder on a local disk", path.display()))?;
        if let Some(me) = lock.as_ref().and(ProcessId::of(std::process::id())) {
            // A full disk must not keep a stop from happening.
            let _ = files::replace(&self.file(SUPERVISOR_ID), me.to_string().as_bytes(), files::PRIVATE);
        }
        Ok(lock.map(SupervisorLock))
    }

    pub fn is_supervised(&self) -> bool {
        lock::is_held(&self.file(SUPERVISOR_LOCK)).unwrap_or(false)
    }

    pub fn supervisor_pid(&self) -> Option<u32> {
        ProcessId::parse(&fs::read_to_string(self.file(SUPERVISOR_ID)).ok()?)
            .filter(|id| id.is_alive())
            .map(|id| id.pid)
    }
}
