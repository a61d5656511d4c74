//! A checkpoint folder: what lies in it, and the folder beside it where trainctl keeps its own files.

use std::collections::{HashMap, HashSet};
use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::trackers::{self, Trackers};
use crate::domain::framework::{CheckpointLayout, Framework};
use crate::domain::health::{CheckpointDir, CheckpointKind};
use crate::runtime::docker::ChownScope;
use crate::store::state_dir;
use crate::sys::reading::{self, Unknown};
use crate::sys::{files, format, lock, mounts, network_fs};

pub const NON_PERSISTENT: &str = "non_persistent";
pub const RELEASE: &str = "release";
const LOADER_STATE: &str = "train_dataloader_";
/// Of every JSON file in the state folder but the owner record.
const FORMAT: u32 = 1;
const LOCK_PATIENCE: Duration = Duration::from_secs(600);

/// Gives the caller a folder that a container wrote.
pub type TakeOver = Arc<dyn Fn(&Path, ChownScope) -> Result<()> + Send + Sync>;

#[derive(Clone)]
pub struct CheckpointFolder {
    pub dir: PathBuf,
    pub state_dir: PathBuf,
    pub(super) framework: Arc<dyn Framework>,
    pub(super) layout: CheckpointLayout,
    pub take_over: Option<TakeOver>,
}

impl CheckpointDir {
    pub fn name(&self) -> String {
        self.path.file_name().unwrap_or_default().to_string_lossy().into_owned()
    }

    /// Its name in the state folder. It never begins with `iter_`, which old Bridge deletes at any depth.
    pub fn key(&self) -> String {
        format!("{}-{}", if self.kind == CheckpointKind::NonPersistent { NON_PERSISTENT } else { "ckpt" }, self.name())
    }
}

#[derive(Default)]
pub(super) struct Listing {
    /// By step.
    pub found: Vec<CheckpointDir>,
    pub others: Vec<(PathBuf, fs::FileType)>,
}

/// Held while checkpoints are moved, pinned or written about. `None` inside on a disk too full for the lock's file.
pub struct Lock(#[expect(dead_code, reason = "held for its lock")] Option<lock::Held>);

#[derive(Serialize)]
struct Versioned<'a, T> {
    format: u32,
    #[serde(flatten)]
    content: &'a T,
}

impl CheckpointFolder {
    pub fn new(framework: Arc<dyn Framework>, dir: PathBuf, state_dir: PathBuf) -> Self {
        Self { dir, state_dir, layout: framework.layout(), framework, take_over: None }
    }

    /// Where checkpoints of this kind and their trackers lie.
    pub(super) fn home_of(&self, kind: CheckpointKind) -> PathBuf {
        if kind == CheckpointKind::NonPersistent { self.dir.join(NON_PERSISTENT) } else { self.dir.clone() }
    }

    /// Whether its answers can be wrong for a while.
    pub fn is_on_a_network(&self) -> bool {
        !mounts::is_local(&self.dir) || !mounts::is_local(&self.state_dir)
    }

    /// Never through a link, since what is found there may get moved.
    pub(super) fn has_non_persistent(&self) -> Result<bool, Unknown> {
        let entry = || reading::entry(&self.home_of(CheckpointKind::NonPersistent)).unless_transient();
        Ok(self.layout.megatron && entry()?.is_some_and(|entry| entry.is_dir()))
    }

    /// The step of the checkpoint that has this [`CheckpointDir::key`].
    pub(super) fn step_of_key(&self, key: &str) -> Option<u64> {
        let (_, name) = key.split_once('-')?;
        self.framework.checkpoint_step(name).or((name == RELEASE).then_some(0))
    }

    /// Where the checkpoint with this [`CheckpointDir::key`] lies.
    pub(super) fn place_of_key(&self, key: &str) -> Option<PathBuf> {
        let (kind, name) = key.split_once('-')?;
        Some(
            self.home_of(if kind == NON_PERSISTENT {
                CheckpointKind::NonPersistent
            } else {
                CheckpointKind::Persistent
            })
            .join(name),
        )
    }

    /// Names alone, from one `readdir`.
    pub(super) fn list(&self, kind: CheckpointKind) -> Result<Listing, Unknown> {
        let mut listing = Listing::default();
        for entry in reading::listing(&self.home_of(kind)).known()?.into_iter().flatten() {
            let (name, path) = (entry.file_name(), entry.path());
            let Some(file_type) = reading::of(&path, |_| entry.file_type()).known()? else { continue };
            let release = (self.layout.megatron && kind == CheckpointKind::Persistent && name == RELEASE).then_some(0);
            let kind = if release.is_some() { CheckpointKind::Release } else { kind };
            match release.or_else(|| self.framework.checkpoint_step(name.to_str()?)).filter(|_| path != self.state_dir)
            {
                Some(step) => {
                    let is_link = file_type.is_symlink();
                    listing.found.push(CheckpointDir { step, kind, path, is_link, loader_state: Vec::new() });
                }
                None => listing.others.push((path, file_type)),
            }
        }
        listing.found.sort_by(|a, b| (a.step, a.kind, &a.path).cmp(&(b.step, b.kind, &b.path)));
        Ok(listing)
    }

    /// Every kind of checkpoint, each with its loader state.
    pub(super) fn list_all(&self) -> Result<Listing> {
        let mut listing = self.list(CheckpointKind::Persistent)?;
        if !self.layout.megatron {
            return Ok(listing);
        }
        let mut loader_state = self.loader_state_among(&listing)?;
        if self.has_non_persistent()? {
            let transient = self.list(CheckpointKind::NonPersistent)?.found;
            // Where loader state is saved to the checkpoint folder itself, theirs looks like a checkpoint.
            let names: HashSet<String> = transient.iter().map(CheckpointDir::name).collect();
            for found in std::mem::take(&mut listing.found) {
                match names.contains(&found.name()) && is_loader_state(&found.path)? {
                    true => loader_state.entry(found.name()).or_default().push(found.path),
                    false => listing.found.push(found),
                }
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
    pub(super) fn loader_state_among(&self, listing: &Listing) -> Result<HashMap<String, Vec<PathBuf>>, Unknown> {
        let mut by_name: HashMap<String, Vec<PathBuf>> = HashMap::new();
        let may_hold_some = |(path, file_type): &&(PathBuf, fs::FileType)| {
            self.layout.megatron && file_type.is_dir() && !path.ends_with(NON_PERSISTENT) && *path != self.state_dir
        };
        for (path, _) in listing.others.iter().filter(may_hold_some) {
            for entry in reading::listing(path).unless_transient()?.into_iter().flatten() {
                let name = entry.file_name().to_string_lossy().into_owned();
                if self.framework.checkpoint_step(&name).is_some() && is_loader_state(&entry.path())? {
                    by_name.entry(name).or_default().push(entry.path());
                }
            }
        }
        Ok(by_name)
    }

    pub fn lock(&self) -> Result<Lock> {
        let state_dir = &self.state_dir;
        // Not beside a folder that is gone: somebody may be deleting the run.
        let is_due = network_fs::exists(&self.dir)? && !network_fs::exists(state_dir)?;
        let made = if is_due { state_dir::create_for_the_owner(state_dir) } else { Ok(()) };
        match made.and_then(|()| lock::acquire_in_shared_folder(&state_dir.join("checkpoints.lock"), LOCK_PATIENCE)) {
            // A disk too full for the lock file is one that needs pruning.
            Err(error) if matches!(error.kind(), ErrorKind::StorageFull | ErrorKind::QuotaExceeded) => Ok(Lock(None)),
            Ok(None) => bail!("another trainctl has held {} for ten minutes; check the mount", state_dir.display()),
            locked => {
                locked.map(Lock).map_err(|error| network_fs::of_a_write(state_dir, error)).context(self.unwritable())
            }
        }
    }

    pub(super) fn unwritable(&self) -> String {
        state_dir::unwritable(&self.state_dir)
    }

    /// Makes a folder of the state folder's, and never the state folder itself.
    pub(super) fn make(&self, path: &Path) -> Result<()> {
        // Never through a link: what lies in these gets deleted.
        let may_be_made = !state_dir::is_a_link(path)? && path.parent().map_or(Ok(false), network_fs::exists)?;
        let made = if may_be_made { state_dir::create_for_the_owner(path) } else { fs::create_dir(path) };
        made.with_context(|| self.unwritable())
    }

    pub(super) fn store<T: Serialize>(&self, _: &Lock, path: &Path, content: &T) -> Result<()> {
        let parent = path.parent().unwrap_or(path);
        if !network_fs::exists(parent)? {
            self.make(parent)?;
        }
        let bytes = serde_json::to_vec(&Versioned { format: FORMAT, content })?;
        let stored = files::replace_durably(path, &bytes, files::READABLE);
        stored.map_err(|error| network_fs::of_a_write(parent, error)).with_context(|| self.unwritable())
    }
}

impl Listing {
    /// The trackers were read by name before it was made, so a listing without them is wrong.
    pub fn check_against(&self, folder: &CheckpointFolder, trackers: &Trackers) -> Result<(), Unknown> {
        let read = [(trackers::TEXT, trackers.text.is_some()), (trackers::STATE, trackers.state.is_some())];
        let is_unlisted = |name: &str| !self.others.iter().any(|(path, _)| path.ends_with(name));
        read.into_iter()
            .filter(|(name, was_read)| *was_read && is_unlisted(name))
            .try_for_each(|(name, _)| network_fs::confirm_unlisted(&folder.dir.join(name)))
    }
}

/// `None` for a file that is missing or damaged.
pub(super) fn load<T: DeserializeOwned>(path: &Path) -> Result<Option<T>> {
    let Some(bytes) = state_dir::read_json(path)? else { return Ok(None) };
    format::refuse_newer(path, &bytes, FORMAT)?;
    Ok(serde_json::from_slice(&bytes).ok())
}

fn is_loader_state(path: &Path) -> Result<bool, Unknown> {
    let Some(parts) = reading::listing(path).unless_transient()? else { return Ok(false) };
    for part in &parts {
        let is_some = match part.file_name().to_string_lossy() {
            name if name.starts_with("mp_rank_") => is_loader_state(&part.path())?,
            name => name.starts_with(LOADER_STATE),
        };
        if !is_some {
            return Ok(false);
        }
    }
    Ok(!parts.is_empty() && !state_dir::is_a_link(path)?)
}
