//! A checkpoint folder: what lies in it, and the folder beside it where trainctl keeps its own files.

use std::collections::{HashMap, HashSet};
use std::fs::{self, File};
use std::io::ErrorKind;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::framework::{Framework, Layout};
use crate::run::Checkpoint;
use crate::sys::{files, format, lock, user};

pub const NON_PERSISTENT: &str = "non_persistent";
pub const RELEASE: &str = "release";
const LOADER_STATE: &str = "train_dataloader_";
/// Of every JSON file in the state folder but the owner record.
const FORMAT: u32 = 1;
const LOCK_PATIENCE: Duration = Duration::from_secs(600);

/// Gives the caller a folder that a container wrote.
pub type TakeOver = Arc<dyn Fn(&Path, Reach) -> Result<()> + Send + Sync>;

#[derive(Clone, Copy, PartialEq)]
pub enum Reach {
    Itself,
    AllBelow,
}

#[derive(Clone)]
pub struct Folder {
    pub dir: PathBuf,
    pub state_dir: PathBuf,
    pub(super) framework: Arc<dyn Framework>,
    pub(super) layout: Layout,
    pub take_over: Option<TakeOver>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    /// Megatron-LM's name for converted weights, which count as step 0.
    Release,
    Persistent,
    NonPersistent,
}

/// Something with a checkpoint's name.
#[derive(Clone, Debug, PartialEq)]
pub struct Found {
    pub step: u64,
    pub kind: Kind,
    pub path: PathBuf,
    pub is_link: bool,
    /// Folders elsewhere that hold its data loaders' state, and share its fate.
    pub loader_state: Vec<PathBuf>,
}

impl Found {
    pub fn name(&self) -> String {
        self.path.file_name().unwrap_or_default().to_string_lossy().into_owned()
    }

    /// Converted weights are no checkpoint of the run's.
    pub fn checkpoint(&self) -> Option<Checkpoint> {
        (self.kind != Kind::Release).then(|| Checkpoint { step: self.step, path: self.path.clone() })
    }

    /// Its name in the state folder. It never begins with `iter_`, which old Bridge deletes at any depth.
    pub fn key(&self) -> String {
        format!("{}-{}", if self.kind == Kind::NonPersistent { NON_PERSISTENT } else { "ckpt" }, self.name())
    }
}

#[derive(Default)]
pub(super) struct Listing {
    /// By step.
    pub found: Vec<Found>,
    pub others: Vec<(PathBuf, fs::FileType)>,
}

/// Held while checkpoints are moved, pinned or written about. `None` inside on a file system with no locks.
pub struct Lock(#[expect(dead_code, reason = "held for its lock")] Option<File>);

#[derive(Serialize)]
struct Versioned<'a, T> {
    format: u32,
    #[serde(flatten)]
    content: &'a T,
}

impl Folder {
    pub fn new(framework: Arc<dyn Framework>, dir: PathBuf, state_dir: PathBuf) -> Self {
        Self { dir, state_dir, layout: framework.layout(), framework, take_over: None }
    }

    /// Where checkpoints of this kind and their trackers lie.
    pub(super) fn home_of(&self, kind: Kind) -> PathBuf {
        if kind == Kind::NonPersistent { self.dir.join(NON_PERSISTENT) } else { self.dir.clone() }
    }

    /// Never through a link, since what is found there may get moved.
    pub(super) fn has_non_persistent(&self) -> bool {
        self.layout.megatron
            && fs::symlink_metadata(self.home_of(Kind::NonPersistent)).is_ok_and(|entry| entry.is_dir())
    }

    /// Names alone, from one `readdir`.
    pub(super) fn list(&self, kind: Kind) -> Result<Listing> {
        let dir = self.home_of(kind);
        let unreadable = || format!("{} cannot be read", dir.display());
        let mut listing = Listing::default();
        for entry in files::optional(fs::read_dir(&dir)).with_context(unreadable)?.into_iter().flatten() {
            let entry = entry.with_context(unreadable)?;
            let (name, Ok(file_type)) = (entry.file_name(), entry.file_type()) else { continue };
            let release = (self.layout.megatron && kind == Kind::Persistent && name == RELEASE).then_some(0);
            let kind = if release.is_some() { Kind::Release } else { kind };
            let path = entry.path();
            match release.or_else(|| self.framework.checkpoint_step(name.to_str()?)).filter(|_| path != self.state_dir)
            {
                Some(step) => {
                    let is_link = file_type.is_symlink();
                    listing.found.push(Found { step, kind, path, is_link, loader_state: Vec::new() });
                }
                None => listing.others.push((path, file_type)),
            }
        }
        listing.found.sort_by(|a, b| (a.step, a.kind, &a.path).cmp(&(b.step, b.kind, &b.path)));
        Ok(listing)
    }

    /// Every kind of checkpoint, each with its loader state.
    pub(super) fn list_all(&self) -> Result<Listing> {
        let mut listing = self.list(Kind::Persistent)?;
        if !self.layout.megatron {
            return Ok(listing);
        }
        let mut loader_state = self.loader_state_among(&listing);
        if self.has_non_persistent() {
            let transient = self.list(Kind::NonPersistent)?.found;
            // Where loader state is saved to the checkpoint folder itself, theirs looks like a checkpoint.
            let names: HashSet<String> = transient.iter().map(Found::name).collect();
            let theirs = |found: &mut Found| names.contains(&found.name()) && is_loader_state(&found.path);
            for found in listing.found.extract_if(.., theirs) {
                loader_state.entry(found.name()).or_default().push(found.path);
            }
            listing.found.extend(transient);
        }
        for found in &mut listing.found {
            found.loader_state = loader_state.remove(&found.name()).unwrap_or_default();
        }
        listing.found.sort_by_key(|found| (found.step, found.kind));
        Ok(listing)
    }

    /// `energon/iter_N` and its kin, by checkpoint name.
    pub(super) fn loader_state_among(&self, listing: &Listing) -> HashMap<String, Vec<PathBuf>> {
        let mut by_name: HashMap<String, Vec<PathBuf>> = HashMap::new();
        let may_hold_some = |(path, file_type): &&(PathBuf, fs::FileType)| {
            self.layout.megatron && file_type.is_dir() && !path.ends_with(NON_PERSISTENT) && *path != self.state_dir
        };
        for entry in
            listing.others.iter().filter(may_hold_some).flat_map(|(path, _)| fs::read_dir(path)).flatten().flatten()
        {
            let name = entry.file_name().to_string_lossy().into_owned();
            if self.framework.checkpoint_step(&name).is_some() && is_loader_state(&entry.path()) {
                by_name.entry(name).or_default().push(entry.path());
            }
        }
        by_name
    }

    pub fn lock(&self) -> Result<Lock> {
        let state_dir = &self.state_dir;
        // Not beside a folder that is gone: somebody may be deleting the run, or its mount may be missing.
        let made = if self.dir.exists() && !state_dir.exists() { create_for_the_owner(state_dir) } else { Ok(()) };
        match made.and_then(|()| lock::acquire(&state_dir.join("checkpoints.lock"), 0o666, LOCK_PATIENCE)) {
            // A disk too full for the lock file is one that needs pruning.
            Err(error)
                if matches!(
                    error.kind(),
                    ErrorKind::Unsupported | ErrorKind::StorageFull | ErrorKind::QuotaExceeded
                ) =>
            {
                Ok(Lock(None))
            }
            Ok(None) => bail!("another trainctl has held {} for ten minutes; check the mount", state_dir.display()),
            locked => locked.map(Lock).with_context(|| self.unwritable()),
        }
    }

    pub(super) fn unwritable(&self) -> String {
        unwritable(&self.state_dir)
    }

    /// Makes a folder of the state folder's, and never the state folder itself.
    pub(super) fn make(&self, path: &Path) -> Result<()> {
        // Never through a link: what lies in these gets deleted.
        let may_be_made = !path.is_symlink() && path.parent().is_some_and(Path::is_dir);
        let made = if may_be_made { create_for_the_owner(path) } else { fs::create_dir(path) };
        made.with_context(|| self.unwritable())
    }

    pub(super) fn store<T: Serialize>(&self, _: &Lock, path: &Path, content: &T) -> Result<()> {
        path.parent().map_or(Ok(()), |parent| if parent.exists() { Ok(()) } else { self.make(parent) })?;
        let bytes = serde_json::to_vec(&Versioned { format: FORMAT, content })?;
        files::replace_durably(path, &bytes, files::READABLE).with_context(|| self.unwritable())
    }
}

pub(super) fn unwritable(state_dir: &Path) -> String {
    format!("cannot write to {}; make it writable, or move it with checkpoints.state_dir", state_dir.display())
}

/// Root's cron must not shut out whoever owns the folder above.
pub(super) fn create_for_the_owner(path: &Path) -> std::io::Result<()> {
    let is_new = !path.exists();
    fs::create_dir_all(path)?;
    if let Some(above) = path.parent().filter(|_| is_new && user::uid() == 0).and_then(|up| up.metadata().ok()) {
        let _ = std::os::unix::fs::lchown(path, Some(above.uid()), Some(above.gid()));
    }
    Ok(())
}

/// `None` for a file that is missing or damaged.
pub(super) fn load<T: DeserializeOwned>(path: &Path) -> Result<Option<T>> {
    let bytes = files::optional(fs::read(path)).with_context(|| format!("cannot read {}", path.display()))?;
    let Some(bytes) = bytes else { return Ok(None) };
    format::refuse_newer(path, &bytes, FORMAT)?;
    Ok(serde_json::from_slice(&bytes).ok())
}

/// The names in one of the state folder's own folders.
pub(super) fn names_in(folder: &Path) -> Result<Vec<String>> {
    let unreadable = || format!("cannot read {}", folder.display());
    if folder.is_symlink() {
        bail!("{} is a link, which trainctl does not follow; remove it", folder.display());
    }
    let entries = files::optional(fs::read_dir(folder)).with_context(unreadable)?.into_iter().flatten();
    entries.map(|entry| Ok(entry.with_context(unreadable)?.file_name().to_string_lossy().into_owned())).collect()
}

fn is_loader_state(path: &Path) -> bool {
    let is_part = |entry: fs::DirEntry| match entry.file_name().to_string_lossy() {
        name if name.starts_with("mp_rank_") => is_loader_state(&entry.path()),
        name => name.starts_with(LOADER_STATE),
    };
    let mut parts = fs::read_dir(path).into_iter().flatten().flatten().peekable();
    !path.is_symlink() && parts.peek().is_some() && parts.all(is_part)
}
