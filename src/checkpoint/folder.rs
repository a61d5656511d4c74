//! A checkpoint folder together with its state folder: where things are in them, and the lock on both.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail};

use crate::config::Hook;
use crate::config::JobConfig;
use crate::domain::framework;
use crate::domain::framework::{CheckpointLayout, Framework};
use crate::domain::health::{CheckpointDir, CheckpointKind};
use crate::runtime::docker::ChownScope;
use crate::store::state_dir;
use crate::sys::reading::{self, ReadError};
use crate::sys::{lock, mounts, network_fs};

/// The subfolder that holds non-persistent checkpoints.
pub const NON_PERSISTENT: &str = "non_persistent";
/// The name of the checkpoint that holds converted weights.
pub const RELEASE: &str = "release";
const LOCK_FILE: &str = "checkpoints.lock";
const LOCK_TIMEOUT: Duration = Duration::from_secs(600);

/// Makes the current user the owner of a folder that a container wrote as root.
pub type Chown = Arc<dyn Fn(&Path, ChownScope) -> Result<()> + Send + Sync>;

/// The folder to which a trainer saves, and the folder in which trainctl keeps its records of those checkpoints.
#[derive(Clone)]
pub struct CheckpointFolder {
    pub dir: PathBuf,
    pub state_dir: PathBuf,
    pub(super) framework: Arc<dyn Framework>,
    pub(super) layout: CheckpointLayout,
    /// Used when a move or a deletion is denied. It is set only for a run that has a Docker image.
    pub(super) chown: Option<Chown>,
    /// The run's hooks, for which checkpoints are held.
    pub(super) hooks: Vec<Hook>,
    /// `checkpoints.best_by`.
    pub(super) best_by: Option<String>,
}

/// The lock that is held while checkpoints are moved or their records are written. A function that needs the lock takes
/// a reference to this as proof. It holds nothing if the disk was too full to create the lock file.
pub struct Lock(#[expect(dead_code, reason = "held for its lock")] Option<lock::SharedFolderLock>);

impl CheckpointDir {
    /// The checkpoint's file name, such as `iter_0001000`.
    pub fn name(&self) -> String {
        self.path.file_name().unwrap_or_default().to_string_lossy().into_owned()
    }

    /// The checkpoint's name in the state folder, such as `ckpt-iter_0001000`. A key never begins with `iter_`, because
    /// old versions of Bridge delete anything with such a name, at any depth.
    pub fn key(&self) -> String {
        let prefix = if self.kind == CheckpointKind::NonPersistent { NON_PERSISTENT } else { "ckpt" };
        format!("{prefix}-{}", self.name())
    }
}

impl CheckpointFolder {
    /// The folder `dir`, which holds a fork's copy of its parent's weights, with its records inside it.
    pub fn of_parent_weights(job: &JobConfig, dir: &Path) -> Result<Self> {
        Ok(Self::new(framework::for_job(job)?, dir.to_owned(), dir.join(".trainctl")))
    }

    pub fn new(framework: Arc<dyn Framework>, dir: PathBuf, state_dir: PathBuf) -> Self {
        Self { dir, state_dir, layout: framework.layout(), framework, chown: None, hooks: Vec::new(), best_by: None }
    }

    /// Whether either folder is on a network file system, whose answers can be wrong for a while.
    pub fn is_on_a_network(&self) -> bool {
        !mounts::is_local(&self.dir) || !mounts::is_local(&self.state_dir)
    }

    /// The folder that holds checkpoints of this kind, and their tracker files.
    pub(super) fn dir_of(&self, kind: CheckpointKind) -> PathBuf {
        if kind == CheckpointKind::NonPersistent { self.dir.join(NON_PERSISTENT) } else { self.dir.clone() }
    }

    /// Whether a folder of non-persistent checkpoints exists. A symlink does not count, because trainctl may move what
    /// it finds there.
    pub(super) fn has_non_persistent(&self) -> Result<bool, ReadError> {
        if !self.layout.has_non_persistent {
            return Ok(false);
        }
        let entry = reading::symlink_metadata(&self.dir_of(CheckpointKind::NonPersistent)).unless_transient()?;
        Ok(entry.is_some_and(|entry| entry.is_dir()))
    }

    /// The step of the checkpoint with this [`CheckpointDir::key`].
    pub(super) fn step_of_key(&self, key: &str) -> Option<u64> {
        let (_, name) = key.split_once('-')?;
        self.framework.checkpoint_step(name).or((name == RELEASE).then_some(0))
    }

    /// The path of the checkpoint with this [`CheckpointDir::key`].
    pub(super) fn path_of_key(&self, key: &str) -> Option<PathBuf> {
        let (prefix, name) = key.split_once('-')?;
        let kind = if prefix == NON_PERSISTENT { CheckpointKind::NonPersistent } else { CheckpointKind::Persistent };
        Some(self.dir_of(kind).join(name))
    }

    /// Takes the lock, waiting up to ten minutes for it, and creates the state folder if necessary.
    pub fn lock(&self) -> Result<Lock> {
        let state_dir = &self.state_dir;
        // If the checkpoint folder is gone, somebody may be deleting the run, so the state folder is not created again.
        let needs_state_dir = network_fs::exists(&self.dir)? && !network_fs::exists(state_dir)?;
        let created = if needs_state_dir { state_dir::create_with_parents_owner(state_dir) } else { Ok(()) };
        match created.and_then(|()| lock::acquire_in_shared_folder(&state_dir.join(LOCK_FILE), LOCK_TIMEOUT)) {
            Ok(Some(held)) => Ok(Lock(Some(held))),
            Ok(None) => bail!("another trainctl has held {} for ten minutes; check the mount", state_dir.display()),
            // A disk that is too full for the lock file needs pruning, so the work goes ahead without the lock.
            Err(error) if matches!(error.kind(), ErrorKind::StorageFull | ErrorKind::QuotaExceeded) => Ok(Lock(None)),
            Err(error) => Err(network_fs::classify_write_error(state_dir, error)).context(self.unwritable_message()),
        }
    }

    /// The context for an error in writing to the state folder.
    pub(super) fn unwritable_message(&self) -> String {
        state_dir::unwritable_message(&self.state_dir)
    }
}
