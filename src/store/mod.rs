//! Stores a run's state on disk, and controls who may write to it.
//!
//! The state is kept in three places:
//!
//! - The runtime folder, which is `.runtime/` by default and is represented by [`Store`]. Its [`Journal`] is the
//!   authoritative history of the run. It also holds a [`Snapshot`] of the config for each launch, a [`Cache`] that
//!   speeds up `status`, the [`preparing`] marker, the [`active_file`], and each attempt's [`timeline`], [`metrics`] and
//!   [`device_samples`]. Only the holder of the [`SupervisorLock`] writes to the journal, so the hooks' runner has
//!   [`HookFiles`] of its own. A [`QueuedStart`] waits there too, and [`other_runs`] lets several runs share the folder.
//! - A folder on this host's own disk, [`HostRun`], which keeps the run controllable while its mounts are unavailable.
//!   Journal records wait there in a [`Backlog`] until they can be written. The same disk has the list of
//!   [`KnownRun`]s.
//! - The state folder next to the checkpoints ([`state_dir`]). Its [`owner`] record keeps two runs from writing to the
//!   same checkpoint folder.

pub mod active_file;
mod backlog;
mod cache;
pub mod device_samples;
mod hook_runner;
mod host;
mod journal;
mod known_runs;
pub mod metrics;
pub mod other_runs;
pub mod owner;
mod owner_mutex;
pub mod preparing;
mod queued;
mod secrets;
mod snapshot;
pub mod state_dir;
mod supervisor_lock;
pub mod timeline;

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};

pub use backlog::Backlog;
pub use cache::{Cache, LogCursor};
pub use hook_runner::{HookFiles, HookProgress, HooksProgress};
pub use host::{HostRun, RunSummary};
pub use journal::{Journal, read_attempts, read_journal};
pub use known_runs::KnownRun;
pub use queued::QueuedStart;
pub use secrets::{SecretHash, secret_variables};
pub use snapshot::{AttachedContainer, AttachedJob, CapturedCode, Snapshot};
pub use supervisor_lock::SupervisorLock;

use crate::domain::run::Attempt;
use crate::shim::{NodeFolder, protocol};
use crate::sys::{files, host_folder, reading, user};

const OTHER_RUNS: &str = "other-runs";

/// The error for a run that belongs to another user.
#[derive(Clone, Debug, thiserror::Error, serde::Serialize, serde::Deserialize)]
#[error("the run in {} belongs to {}; run this as that user or as root", runtime_dir.display(), user::name_of(*owner))]
pub struct NotOwner {
    pub runtime_dir: PathBuf,
    pub owner: u32,
}

/// The location of one run's runtime folder. Creating a `Store` reads and writes nothing.
#[derive(Clone, Debug)]
pub struct Store {
    runtime_dir: PathBuf,
    /// The run's folder on this host, if it is known without reading the runtime folder.
    host: Option<HostRun>,
}

impl Store {
    pub fn new(runtime_dir: PathBuf) -> Self {
        Self { runtime_dir, host: None }
    }

    /// Makes a store from what this host remembers of a run, for when the runtime folder may be unavailable.
    pub fn from_host_run(runtime_dir: PathBuf, host: HostRun) -> Self {
        Self { runtime_dir, host: Some(host) }
    }

    /// Returns the run's folder on this host's own disk. It is inside the host folder of the run's owner, so that no
    /// other user can supply a false one.
    pub fn host_run(&self) -> Option<HostRun> {
        if let Some(host) = &self.host {
            return Some(host.clone());
        }
        let mut uid = user::uid();
        if uid == 0
            && let Ok(Some((owner_uid, _))) = self.owner()
        {
            uid = owner_uid;
        }
        Some(HostRun::in_folder(&host_folder::of_user(uid)?, &self.runtime_dir))
    }

    /// Returns the store of this run's scratch run, which is in a subfolder.
    pub fn scratch(&self) -> Self {
        Self::new(self.runtime_dir.join("scratch"))
    }

    /// Returns the store for a further run in this runtime folder. See [`other_runs`].
    pub fn other_run(&self, name: &str) -> Self {
        let is_plain = |character: char| character.is_ascii_alphanumeric() || "-_.".contains(character);
        let can_be_a_folder =
            name.len() <= 100 && name.chars().all(is_plain) && !name.starts_with('.') && name != "scratch";
        let folder = if can_be_a_folder { name.to_owned() } else { host_folder::name_for(Path::new(name)) };
        Self::new(self.other_runs_dir().join(folder))
    }

    fn other_runs_dir(&self) -> PathBuf {
        self.runtime_dir.join(OTHER_RUNS)
    }

    /// If this is the store of a further run, returns that of the first run in the same runtime folder.
    pub fn first_run(&self) -> Option<Self> {
        let parent = self.runtime_dir.parent().filter(|parent| parent.ends_with(OTHER_RUNS))?;
        Some(Self::new(parent.parent()?.to_owned()))
    }

    pub fn runtime_dir(&self) -> &Path {
        &self.runtime_dir
    }

    /// Returns the subfolder that holds trainctl's own files. It is closed to other users, whatever the mode of the
    /// runtime folder, which the user's own scripts may share.
    pub fn private_dir(&self) -> PathBuf {
        self.runtime_dir.join("trainctl")
    }

    /// Returns the path of `name` in the private folder.
    pub fn file(&self, name: &str) -> PathBuf {
        self.private_dir().join(name)
    }

    /// Returns the folder that has all the files of one attempt.
    fn attempt_dir(&self, attempt_id: &str) -> PathBuf {
        self.file("attempts").join(attempt_id)
    }

    /// Returns the folder through which the supervisor communicates with one node of an attempt.
    pub fn node_folder(&self, attempt_id: &str, node: usize) -> NodeFolder {
        NodeFolder::new(self.attempt_dir(attempt_id).join(protocol::node_folder_name(node)))
    }

    /// Returns a node's name for display: the host name that it has recorded, or else the one in the attempt's spec.
    pub fn node_name(&self, attempt: &Attempt, node: usize) -> String {
        let recorded = self.node_folder(&attempt.id(), node).host().ok().flatten();
        recorded.or_else(|| attempt.spec.nodes.get(node).cloned()).unwrap_or_else(|| node.to_string())
    }

    /// Returns the path of each node's log. For an attached job that writes to a file, it is that file.
    pub fn log_paths(&self, snapshot: &Snapshot, attempt: &Attempt) -> Vec<PathBuf> {
        let nodes = attempt.spec.nodes.len();
        if let Some(job) = &snapshot.attached_job
            && let Some(log) = &job.log
        {
            return vec![log.clone(); nodes];
        }
        (0..nodes).map(|node| self.node_folder(&attempt.id(), node).file(protocol::LOG)).collect()
    }

    /// Fails if the run belongs to another user, unless this process is root.
    pub fn check_access(&self) -> Result<()> {
        if let Some((owner_uid, _)) = self.owner()?
            && user::uid() != owner_uid
            && user::uid() != 0
        {
            bail!(NotOwner { runtime_dir: self.runtime_dir.clone(), owner: owner_uid });
        }
        Ok(())
    }

    /// Creates the store's folders if needed, and checks access. Call this before writing anything.
    ///
    /// If this process is root, it permanently becomes the run's owner. Root must not leave files that the owner cannot
    /// open, nor launch as root a job whose config the owner can edit.
    pub fn open_for_writing(&self) -> Result<()> {
        // All the runs in a runtime folder have one owner.
        if let Some(first) = self.first_run() {
            first.open_for_writing()?;
        }
        let create =
            || files::create_dir_all(&self.runtime_dir).and_then(|()| files::create_private_dir(&self.private_dir()));
        if self.owner()?.is_none() {
            create().with_context(|| {
                format!("cannot create {}; set runtime_dir to a writable folder", self.private_dir().display())
            })?;
        }
        self.check_access()?;
        if let Some((uid, gid)) = self.owner()?
            && uid != user::uid()
        {
            user::become_user(uid, gid)
                .with_context(|| format!("cannot act as {}, who owns the run", user::name_of(uid)))?;
        }
        Ok(())
    }

    /// Returns the uid and gid that own the private folder, or `None` if the folder does not exist yet.
    fn owner(&self) -> Result<Option<(u32, u32)>> {
        let path = self.private_dir();
        let Some(metadata) = reading::symlink_metadata(&path).known()? else { return Ok(None) };
        if !metadata.is_dir() {
            bail!("{} is not a folder; move it away, or set runtime_dir", path.display());
        }
        Ok(Some((metadata.uid(), metadata.gid())))
    }
}
