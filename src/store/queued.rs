//! Stores the request of `start --after`, which has to outlast the shell that made it and a reboot.
//!
//! The request is in the queued run's own store. The store of the run that it waits for has a file that points to it,
//! so that whatever takes that run up again after a reboot can take the waiting up too.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use super::Store;
use crate::config::Override;
use crate::sys::{files, format, host_folder, network_fs, reading, user};
use crate::text;

const FILE: &str = "after.json";
const FOLLOWERS: &str = "followers";
const FORMAT: u32 = 1;

/// A `start` that is to be carried out once another run has finished.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct QueuedStart {
    /// The name and the runtime folder of the run that it waits for.
    pub after: String,
    pub after_runtime_dir: PathBuf,
    pub config: PathBuf,
    pub overrides: Vec<Override>,
    pub extra_args: Vec<String>,
    pub fresh: bool,
    pub ignore_other_jobs: bool,
    /// The variables of the shell that made the request, except for secrets. Another shell may take the wait up again.
    pub env: BTreeMap<String, String>,
    /// `job.pass_env`, whose values are secrets too.
    pub pass_env: Vec<String>,
    /// Why the launch failed. It is not tried again.
    pub error: Option<String>,
}

impl QueuedStart {
    /// This process's variables, without those that are secret.
    pub fn storable_env(pass_env: &[String]) -> BTreeMap<String, String> {
        let mut variables = user::variables();
        variables.retain(|name, value| !pass_env.contains(name) && !text::looks_secret(name, value));
        variables
    }

    pub fn of(store: &Store) -> Result<Option<Self>> {
        let path = store.file(FILE);
        let Some(bytes) = reading::bytes(&path).known()? else { return Ok(None) };
        format::refuse_newer(&path, &bytes, FORMAT)?;
        let damaged = |error| reading::ReadError::implausible(&path, &format!("{error}; if this persists, delete it"));
        Ok(Some(serde_json::from_slice(&bytes).map_err(damaged)?))
    }

    /// The request, unless its launch has failed.
    pub fn waiting_in(store: &Store) -> Result<Option<Self>> {
        Ok(Self::of(store)?.filter(|queued| queued.error.is_none()))
    }

    pub fn save(&self, store: &Store) -> Result<()> {
        let followers = Store::new(self.after_runtime_dir.clone()).file(FOLLOWERS);
        let pointer = followers.join(host_folder::name_for(store.runtime_dir()));
        let runtime_dir = store.runtime_dir().as_os_str().as_encoded_bytes();
        files::create_private_dir(&followers)
            .and_then(|()| files::replace_durably(&pointer, runtime_dir, files::PRIVATE))
            .with_context(|| format!("cannot write to {}", followers.display()))?;

        let mut content = serde_json::to_value(self)?;
        content["format"] = FORMAT.into();
        let path = store.file(FILE);
        files::replace_durably(&path, content.to_string().as_bytes(), files::PRIVATE)
            .with_context(|| format!("cannot write {}", path.display()))
    }

    pub fn remove(store: &Store) -> Result<()> {
        let path = store.file(FILE);
        network_fs::remove_file(&path).with_context(|| format!("cannot remove {}", path.display()))?;
        files::sync_folder_of(&path);
        Ok(())
    }

    /// The stores of the runs that are waiting for the run in `store`, with an error for each that cannot be read.
    pub fn followers_of(store: &Store) -> Result<Vec<Result<Store>>> {
        let follower_at = |pointer: &Path| -> Result<Option<Store>> {
            let Some(runtime_dir) = reading::text(pointer).known()? else { return Ok(None) };
            let follower = Store::new(runtime_dir.into());
            let queued = Self::waiting_in(&follower)?;
            Ok(queued.is_some_and(|queued| queued.after_runtime_dir == store.runtime_dir()).then_some(follower))
        };
        let pointers = reading::listing(&store.file(FOLLOWERS)).known()?.unwrap_or_default();
        Ok(pointers.iter().filter_map(|pointer| follower_at(&pointer.path()).transpose()).collect())
    }
}
