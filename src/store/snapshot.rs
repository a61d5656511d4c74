//! A config as it was when `start` read it. It holds the values of `job.env`, so only the owner can read it.

use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result, bail};
use jiff::Timestamp;
use jiff::tz::TimeZone;
use serde::{Deserialize, Serialize};

use super::Store;
use crate::config::{self, BindMount, Blend, CommandLine, Config, Override};
use crate::domain::run::RunSpec;
use crate::error::Refusal;
use crate::sys::reading::{self, Unknown};
use crate::sys::{self, files, format};

const FORMAT: u32 = 1;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Snapshot {
    format: u32,
    /// The config file.
    pub source: PathBuf,
    pub overrides: Vec<Override>,
    /// What followed `--`. They are in `config` already.
    pub extra_args: Vec<String>,
    /// With every path absolute.
    pub config: Config,
    /// Resolved once, so that a later shell with another context talks to the same engine.
    pub docker_host: Option<String>,
    /// For a job on other hosts: the one that supervises it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub launched_from: Option<String>,
    /// From `RAY_AUTH_TOKEN`, which a later shell may not have.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ray_token: Option<String>,
    /// For a scratch run: the real checkpoints, which a container gets read-only.
    pub protected: Option<PathBuf>,
    #[serde(rename = "foreign")]
    pub attached_job: Option<AttachedJob>,
    /// Where `config.blend` is kept on the disk.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    blend: Option<Blend>,
}

/// A job that something else launched.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct AttachedJob {
    pub boot_id: String,
    /// Its launcher, as the host sees it.
    pub pid: u32,
    pub inner_pid: u32,
    pub start: u64,
    pub container: Option<AttachedContainer>,
    /// As the job sees it.
    pub workdir: PathBuf,
    /// A file on the host. With none, a container's own log is followed.
    pub log: Option<PathBuf>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct AttachedContainer {
    pub id: String,
    pub name: String,
    /// `uid:gid` of the job: not even root in a container can read another user's environment.
    pub user: String,
    /// Host path and container path.
    pub mounts: Vec<(PathBuf, PathBuf)>,
}

impl AttachedJob {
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
            overrides,
            extra_args,
            docker_host: None,
            launched_from: config.is_remote().then(sys::host_name),
            ray_token: config.ray.as_ref().and_then(|_| std::env::var("RAY_AUTH_TOKEN").ok()),
            protected: None,
            attached_job: None,
            blend: None,
            config,
        }
    }

    pub fn load(store: &Store, name: &str) -> Result<Self> {
        let path = path(store, name);
        let unreadable = "the run's config cannot be read";
        let bytes = reading::bytes(&path).known().context(unreadable)?;
        let bytes = bytes.with_context(|| format!("{unreadable}: {} is missing", path.display()))?;
        format::refuse_newer(&path, &bytes, FORMAT)?;
        let damaged = |error: serde_json::Error| Unknown::implausible(&path, &error.to_string());
        let mut snapshot: Self = serde_json::from_slice(&bytes).map_err(damaged).context(unreadable)?;
        snapshot.config.blend = snapshot.blend.take();
        Ok(snapshot)
    }

    /// Stores it, and returns what the machine needs of it. `previous` is the plan of the latest attempt.
    pub fn save(&self, store: &Store, previous: Option<&RunSpec>) -> Result<RunSpec> {
        let deadline = self.deadline()?;
        let name = sys::unique_token();
        let path = path(store, &name);
        let bytes = serde_json::to_vec_pretty(&Self { blend: self.config.blend.clone(), ..self.clone() })
            .context("a path is not valid UTF-8; rename it")?;
        files::create_private_dir(&store.file("snapshots"))
            .and_then(|()| files::create_durably(&path, &bytes, files::PRIVATE))
            .with_context(|| format!("cannot write {}", path.display()))?;

        // Another line would launch a run again that has finished.
        let is_the_same_line = match previous.map(|spec| Self::load(store, &spec.snapshot)) {
            Some(Err(error)) if reading::is_transient(&error) => return Err(error),
            before => before.is_some_and(|before| before.is_ok_and(|before| before.launches_as(self))),
        };
        // A smoke run is watched, and should fail at once.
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
            heartbeat: self.config.heartbeat.as_ref().filter(|_| is_real).map(|heartbeat| heartbeat.every),
            name: self.config.name.clone(),
            line: previous.filter(|_| is_the_same_line).map_or_else(|| name.clone(), |spec| spec.line.clone()),
            snapshot: name,
            nodes: self.config.node_names().unwrap_or_else(|| vec![sys::host_name()]),
            stop: self.config.stop.clone(),
            stop_when_full: self.config.checkpoints.stop_when_full,
            fresh: false,
            prepared_since: None,
            protected: self.protected.clone(),
        })
    }

    /// The folders on this host without which the run cannot go on.
    pub fn folders(&self) -> Vec<PathBuf> {
        let config = &self.config;
        let mut folders = vec![config.runtime_dir.clone(), config.workdir.clone()];
        folders.extend(config.checkpoints.dir.clone().into_iter().chain(config.checkpoints.state_dir()));
        folders.extend(config.blend.iter().flat_map(|blend| blend.folders.clone()));
        folders.extend(config.data.iter().filter(|_| config.blend.is_some()).map(|data| data.output.clone()));
        let mounts = config.docker.iter().filter(|_| !config.is_remote()).flat_map(|docker| &docker.mounts);
        folders.extend(mounts.map(|mount| mount.source.clone()));
        folders
    }

    /// When a run that is launched now is to have stopped.
    pub fn deadline(&self) -> Result<Option<Timestamp>> {
        let (stop, now) = (&self.config.stop, Timestamp::now());
        let at = stop.at.filter(|_| self.attached_job.is_none()).and_then(|at| at.resolve(now, &TimeZone::system()));
        if at.is_some_and(|at| at <= now) {
            bail!(Refusal::Usage("the time in stop.at has passed; change it, or remove it".to_owned()));
        }
        Ok(at.into_iter().chain(stop.after.and_then(|after| now.checked_add(after.0).ok())).min())
    }

    /// For one that was saved and then not used.
    pub fn discard(store: &Store, spec: &RunSpec) {
        let _ = fs::remove_file(path(store, &spec.snapshot));
    }

    pub fn launches_as(&self, other: &Self) -> bool {
        let line = |snapshot: &Self| {
            (CommandLine::of(&snapshot.config), snapshot.config.docker.as_ref().map(|docker| docker.image.clone()))
        };
        self.attached_job.is_none() && other.attached_job.is_none() && line(self) == line(other)
    }
}

fn path(store: &Store, name: &str) -> PathBuf {
    store.file("snapshots").join(format!("{name}.json"))
}
