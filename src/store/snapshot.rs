//! Stores the config as it was when `start` read it, so that restarts do not depend on later edits to the file.
//!
//! A snapshot contains the values of `job.env`, which may be secrets, so only the run's owner can read it.

use std::collections::BTreeMap;
use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result, bail};
use jiff::Timestamp;
use jiff::tz::TimeZone;
use serde::{Deserialize, Serialize};

use super::{SecretHash, Store};
use crate::config::{self, BindMount, Blend, CommandLine, Config, Override};
use crate::domain::run::RunSpec;
use crate::error::ExitError;
use crate::sys::reading::{self, ReadError};
use crate::sys::{self, files, format};

const FORMAT: u32 = 1;

/// A resolved config, together with the facts about the environment that later commands must not look up again.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Snapshot {
    format: u32,
    /// The path of the config file.
    pub source: PathBuf,
    /// The files that it extends.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub extended: Vec<PathBuf>,
    /// The config keys that were overridden on the command line.
    pub overrides: Vec<Override>,
    /// The arguments that followed `--`. They have already been added to `config`.
    pub extra_args: Vec<String>,
    /// The config, with every path made absolute.
    pub config: Config,
    /// The Docker engine's address. It is resolved once, so that a later shell with another Docker context talks to the
    /// same engine.
    pub docker_host: Option<String>,
    /// For a job that runs on other hosts, the name of the host that supervises it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub launched_from: Option<String>,
    /// The value of `RAY_AUTH_TOKEN`, which a later shell may not have.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ray_token: Option<String>,
    /// For a scratch run, the real run's checkpoint folder, which a container gets read-only.
    pub protected: Option<PathBuf>,
    /// Set if trainctl attached to a running job rather than launching it.
    #[serde(rename = "foreign")]
    pub attached_job: Option<AttachedJob>,
    /// The stored copy of `config.blend`, which is not serialized as part of the config.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    blend: Option<Blend>,
    /// The id that `docker.image` had on each host, by the host's name. This machine's name is empty.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub image_ids: BTreeMap<String, String>,
    /// The code as it was when the snapshot was made.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub code: Option<CapturedCode>,
    /// For a run that is shared, the secrets that it was launched with.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    secrets: Vec<SecretHash>,
}

/// Where the run's store has the code of one `start` or `restart`. The `code` module reads and writes it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct CapturedCode {
    pub folder: PathBuf,
    /// The folder has a copy of the code, and not only a list of its files.
    pub is_frozen: bool,
}

impl CapturedCode {
    /// The folder in the copy that must be on the job's `PYTHONPATH`.
    pub const LOADER_DIR: &str = ".trainctl-loader";

    /// The folder that holds the frozen copy, if there is one.
    pub fn copy(&self) -> Option<PathBuf> {
        self.is_frozen.then(|| self.folder.join("copy"))
    }

    pub fn loader(&self) -> Option<PathBuf> {
        Some(self.copy()?.join(Self::LOADER_DIR))
    }

    /// Removes code that will not be launched. Whatever is left is removed by a later launch.
    pub fn remove(&self) {
        let _ = fs::remove_dir_all(&self.folder);
    }
}

/// A job that was launched without trainctl, and that trainctl has attached to.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct AttachedJob {
    pub boot_id: String,
    /// The pid of the job's launcher, as the host sees it.
    pub pid: u32,
    /// The pid of the launcher, as the job sees it in its container.
    pub inner_pid: u32,
    /// The launcher's start time in clock ticks since boot.
    pub start: u64,
    pub container: Option<AttachedContainer>,
    /// The job's working folder, as the job sees it.
    pub workdir: PathBuf,
    /// The job's log file on the host. If there is none, the container's own log is followed.
    pub log: Option<PathBuf>,
}

/// The container in which an attached job runs.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct AttachedContainer {
    pub id: String,
    pub name: String,
    /// The job's `uid:gid`. Commands in the container run as this user, because not even root in a container can read
    /// another user's environment.
    pub user: String,
    /// Each bind mount, as a path on the host and a path in the container.
    pub mounts: Vec<(PathBuf, PathBuf)>,
}

impl AttachedJob {
    /// Translates a path as the job sees it into a path on the host. Returns `None` if it exists only in the container.
    pub fn host_path(&self, path: &std::path::Path) -> Option<PathBuf> {
        let path = self.workdir.join(path);
        let Some(container) = &self.container else { return Some(path) };
        let mount = |(source, target): &(PathBuf, PathBuf)| BindMount {
            source: source.clone(),
            target: Some(target.clone()),
            read_only: false,
        };
        BindMount::host_path(&container.mounts.iter().map(mount).collect::<Vec<_>>(), &path)
    }
}

impl Snapshot {
    pub fn new(source: PathBuf, overrides: Vec<Override>, extra_args: Vec<String>, config: Config) -> Self {
        Self {
            format: FORMAT,
            source,
            extended: Vec::new(),
            overrides,
            extra_args,
            docker_host: None,
            launched_from: config.is_remote().then(sys::host_name),
            ray_token: if config.ray.is_some() { std::env::var("RAY_AUTH_TOKEN").ok() } else { None },
            protected: None,
            attached_job: None,
            blend: None,
            image_ids: BTreeMap::new(),
            code: None,
            secrets: Vec::new(),
            config,
        }
    }

    /// Reads the snapshot with the name that [`Snapshot::save`] put in the [`RunSpec`].
    pub fn load(store: &Store, name: &str) -> Result<Self> {
        let path = path(store, name);
        let unreadable = "the run's config cannot be read";
        let bytes = reading::bytes(&path).known().context(unreadable)?;
        let bytes = bytes.with_context(|| format!("{unreadable}: {} is missing", path.display()))?;
        format::refuse_newer(&path, &bytes, FORMAT)?;
        let damaged = |error: serde_json::Error| ReadError::implausible(&path, &error.to_string());
        let mut snapshot: Self = serde_json::from_slice(&bytes).map_err(damaged).context(unreadable)?;
        snapshot.config.blend = snapshot.blend.take();
        snapshot.config.real_checkpoints.clone_from(&snapshot.protected);
        Ok(snapshot)
    }

    /// The secrets of every launch that the run has had.
    pub fn all_secrets(store: &Store) -> Result<Vec<SecretHash>> {
        let mut secrets = Vec::new();
        for file in reading::listing(&store.file("snapshots")).known()?.unwrap_or_default() {
            let Some(name) = file.file_name().to_str().and_then(|name| name.strip_suffix(".json").map(str::to_owned))
            else {
                continue;
            };
            let snapshot = Self::load(store, &name)?;
            secrets.extend(if snapshot.secrets.is_empty() {
                SecretHash::all_of(&snapshot.config)
            } else {
                snapshot.secrets
            });
        }
        Ok(secrets)
    }

    /// Stores the snapshot under a new name, and returns the settings that the run's state machine needs. `previous` is
    /// the spec of the run's latest attempt.
    pub fn save(&self, store: &Store, previous: Option<&RunSpec>) -> Result<RunSpec> {
        let deadline = self.deadline()?;
        let name = sys::unique_token();
        let path = path(store, &name);
        let mut stored = Self { blend: self.config.blend.clone(), ..self.clone() };
        if self.config.is_shared() {
            stored.secrets = SecretHash::all_of(&self.config);
        }
        let bytes = serde_json::to_vec_pretty(&stored).context("a path is not valid UTF-8; rename it")?;
        // The project folder is often a git repository, and `git add -A` must not pick up a snapshot's secrets.
        let _ = files::replace(&store.file(".gitignore"), b"*\n", files::PRIVATE);
        files::create_private_dir(&store.file("snapshots"))
            .and_then(|()| files::create_durably(&path, &bytes, files::PRIVATE))
            .with_context(|| format!("cannot write {}", path.display()))?;

        // The command line keeps its id while it is unchanged, because a new id lets a finished run be launched again.
        let command_line_id = match previous {
            Some(previous) if self.has_command_line_of(store, previous)? => previous.command_id.clone(),
            _ => name.clone(),
        };
        // Somebody is watching a scratch run, so it fails at once, with no restarts, alerts or heartbeats.
        let is_real = self.protected.is_none();
        let restart = &self.config.restart;
        Ok(RunSpec {
            restart: config::RestartConfig {
                max_without_progress: if is_real { restart.max_without_progress } else { 0 },
                ..restart.clone()
            },
            watchdog: self.config.watchdog.clone(),
            deadline,
            has_alerts: is_real && !self.config.alert.is_empty(),
            heartbeat: if is_real { self.config.heartbeat.as_ref().map(|heartbeat| heartbeat.every) } else { None },
            name: self.config.name.clone(),
            command_id: command_line_id,
            snapshot: name,
            nodes: self.config.node_names().unwrap_or_else(|| vec![sys::host_name()]),
            stop: self.config.stop.clone(),
            stop_when_full: self.config.checkpoints.stop_when_full,
            save_every: self.config.checkpoints.save_every,
            is_megatron: self.config.job.is_megatron(),
            fresh: false,
            prepared_since: None,
            inherited: None,
            protected: self.protected.clone(),
        })
    }

    /// Whether this snapshot launches the same command line as an earlier attempt. An earlier snapshot that is
    /// permanently unreadable counts as different.
    fn has_command_line_of(&self, store: &Store, earlier: &RunSpec) -> Result<bool> {
        match Self::load(store, &earlier.snapshot) {
            Ok(earlier) => Ok(earlier.has_same_launch(self)),
            Err(error) if reading::is_transient(&error) => Err(error),
            Err(_) => Ok(false),
        }
    }

    /// Lists the folders on this host without which the run cannot continue.
    pub fn folders(&self) -> Vec<PathBuf> {
        let config = &self.config;
        let mut folders = vec![config.runtime_dir.clone(), config.workdir.clone()];
        if let Some(dir) = &config.checkpoints.dir {
            folders.push(dir.clone());
        }
        if let Some(state_dir) = config.checkpoints.state_dir() {
            folders.push(state_dir);
        }
        folders.extend(config.parent_weights());
        if let Some(blend) = &config.blend {
            folders.extend(blend.folders.iter().cloned());
            if let Some(data) = &config.data {
                folders.push(data.output.clone());
            }
        }
        if let Some(docker) = &config.docker
            && !config.is_remote()
        {
            folders.extend(docker.mounts.iter().map(|mount| mount.source.clone()));
        }
        folders
    }

    /// Returns the time by which a run that is launched now must have stopped: the earlier of `stop.at` and
    /// `stop.after`. Fails if `stop.at` has passed. An attached job ignores `stop.at`.
    pub fn deadline(&self) -> Result<Option<Timestamp>> {
        let stop = &self.config.stop;
        let now = Timestamp::now();
        let at = match stop.at {
            Some(at) if self.attached_job.is_none() => at.resolve(now, &TimeZone::system()),
            _ => None,
        };
        if at.is_some_and(|at| at <= now) {
            bail!(ExitError::Usage("the time in stop.at has passed; change it, or remove it".to_owned()));
        }
        let after = stop.after.and_then(|after| now.checked_add(after.0).ok());
        Ok([at, after].into_iter().flatten().min())
    }

    /// Removes a snapshot that was saved and then not used.
    pub fn discard(store: &Store, spec: &RunSpec) {
        let _ = fs::remove_file(path(store, &spec.snapshot));
    }

    /// Removes the code of a snapshot that will not be launched.
    pub fn discard_code(&self) {
        if let Some(code) = &self.code {
            code.remove();
        }
    }

    /// Whether both snapshots launch the same command line in the same image. It is never true of an attached job.
    pub fn has_same_launch(&self, other: &Self) -> bool {
        let launch = |snapshot: &Self| {
            (CommandLine::of(&snapshot.config), snapshot.config.docker.as_ref().map(|docker| docker.image.clone()))
        };
        self.attached_job.is_none() && other.attached_job.is_none() && launch(self) == launch(other)
    }
}

fn path(store: &Store, name: &str) -> PathBuf {
    store.file("snapshots").join(format!("{name}.json"))
}
