//! The config file, `trainctl.toml`: its keys, how it is parsed, and the command line that it describes.
//!
//! This module does no I/O. Callers read the file and pass its text to [`parse`].
//!
//! - [`Config`] is the whole file. Its tables are in `job`, `docker`, `cluster`, `stop`, `checkpoints`, `recovery`,
//!   `alerts`, `metrics`, `plan`, `data`, `prelaunch`, `hooks` and `parent`.
//! - `values`, `time` and `host` parse single values, such as `"30m"` or `"me@node1"`.
//! - `extends` merges files, and `parse` applies `--set` and words the errors. `validate` then checks the rules that
//!   the types cannot express.
//! - `launch` builds the job's command line, and `placeholders` expands `{{...}}` in it.
//! - `secrets` makes a copy that is safe to store, and `schema` makes the JSON Schema.
//! - `docs_tests` turns that schema into `docs/reference/config.md`.
//!
//! # Adding a key
//!
//! 1. Add a field to the table's struct, and give it a default. Running jobs have a stored copy of their config, which
//!    must still load after an upgrade. An older trainctl refuses a stored key that it does not know, so use
//!    `skip_serializing_if` to store the key only when it is set.
//! 2. Write the field's doc comment for a user, since editors and `docs/reference/config.md` show it word for word. Put
//!    notes for maintainers in `//` comments.
//! 3. If some values are invalid, refuse them in the table's `check` method. If the table has none yet, write one and
//!    call it from `validate`.
//! 4. If the key is a path, add it to the method below that makes paths absolute. If it can hold a secret, hide it in
//!    `secrets`.
//! 5. Run `UPDATE_DOCS=1 cargo test --lib docs` to rewrite the reference. A new table also needs a line in
//!    `docs_tests::SECTIONS`.

mod alerts;
mod checkpoints;
mod cluster;
mod data;
mod docker;
#[cfg(test)]
pub mod docs_tests;
mod extends;
mod hooks;
mod host;
mod job;
mod launch;
mod metrics;
mod parent;
mod parse;
pub mod placeholders;
mod plan;
mod prelaunch;
mod problems;
mod recovery;
mod schema;
mod secrets;
mod steering;
mod stop;
mod time;
mod validate;
mod values;

use std::path::{Path, PathBuf};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub use alerts::{AlertConfig, AlertKind, HeartbeatConfig};
pub use checkpoints::{BestIs, CheckpointsConfig, SaveEvery, check_checkpoints};
pub use cluster::{Backend, RayConfig, SlurmConfig};
use data::OnChange;
pub use data::{DataConfig, Holdout};
pub use docker::DockerConfig;
pub use extends::ConfigText;
pub use hooks::{Bandwidth, CommandHook, CopyHook, Hook, Place};
pub use host::{Host, Transport, parse_hostfile};
pub use job::{Accelerator, FrameworkName, JobConfig, PatternsConfig};
pub use launch::{CommandLine, UNREADABLE_SOURCE_SUFFIX};
pub use metrics::{ListenAddress, MetricsConfig};
pub use parent::{ParentConfig, ParentStep};
pub use parse::{Override, StateKeys, parse, parse_files, parse_yaml, table_of, with_overrides};
pub use placeholders::{Blend, DatasetContent};
pub use plan::PlanConfig;
pub use prelaunch::{DownloadConfig, PrepareCommand, PrewarmConfig, PrewarmKind};
pub use recovery::{OnBadLoss, OnHang, OnSpike, RestartConfig, SignatureConfig, StallTimeout, WatchdogConfig};
pub use schema::schema;
pub use steering::why_unsteerable;
pub use stop::{StopConfig, StopRanks};
pub use time::HumanTime;
pub use values::{BindMount, Count, Gpus, HumanDuration, Scalar, ShardRanges, Signal, Size};

/// The name under which commands search for the config.
pub const FILE_NAME: &str = "trainctl.toml";

/// The config of one training run.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Config {
    /// The run's name, which the job can be given as `{{name}}`. Each name has a history of its own, so a config with
    /// a new name is another run.
    pub name: String,
    /// Another config file, relative to this one, whose keys apply unless this file sets them. Tables are merged, and
    /// any other value is replaced whole, including lists and repeated tables.
    #[serde(default, skip_serializing)]
    pub extends: Option<PathBuf>,
    /// The job's working folder. Every other relative path in the config starts here. It is itself relative to the
    /// config file's folder, which is also the default.
    #[serde(default)]
    pub workdir: PathBuf,
    /// The folder for the run's state and logs. Its file system must allow programs to be executed from it. Prefer a
    /// local disk, unless the job runs on other machines, which must all see this folder at the same path.
    #[serde(default = "default_runtime_dir")]
    pub runtime_dir: PathBuf,
    /// A Unix group, by its name or its number, whose members may look at the run from this machine. By default, only
    /// the run's owner and root may.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub readers: Option<Scalar>,
    /// A Unix group whose members may look at the run, and may also run `save` and `graceful-stop`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub operators: Option<Scalar>,
    /// What to run, and with which arguments and environment. Give either `script` or `command`. Neither passes through
    /// a shell.
    pub job: JobConfig,
    /// Runs the job in a Docker container. Without `hosts` or `hostfile`, trainctl uses the engine on this machine that
    /// the `docker` command would use. There is no equivalent of `--pid=host` or `--init`, since trainctl's shim is
    /// PID 1. A config has at most one of `[docker]`, `[slurm]` and `[ray]`. With none of them, the job runs as
    /// plain processes.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub docker: Option<DockerConfig>,
    /// Submits each attempt as one Slurm batch job.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub slurm: Option<SlurmConfig>,
    /// Submits each attempt as a job to a Ray cluster that you have started.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ray: Option<RayConfig>,
    /// How a graceful stop asks the job to save, and how long it waits. To change a key for one stop, pass
    /// `--set stop.KEY=VALUE` to `trainctl graceful-stop`.
    #[serde(default)]
    pub stop: StopConfig,
    /// Where the job saves, and which checkpoints are kept. With no `keep_*` key, nothing is ever pruned. With several,
    /// a checkpoint stays if any of them keeps it, up to the cap `keep_at_most`.
    #[serde(default)]
    pub checkpoints: CheckpointsConfig,
    /// How often and how soon a failed job is restarted.
    #[serde(default)]
    pub restart: RestartConfig,
    /// When a job counts as hung, and what happens after a hang or a bad loss.
    #[serde(default)]
    pub watchdog: WatchdogConfig,
    /// Your own log messages that explain a failure. They take priority over the built-in signatures. A signature only
    /// classifies a job that has already failed, and never makes trainctl kill a job.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub signature: Vec<SignatureConfig>,
    /// Where to send alerts. Repeat the table for each destination, and try them with `trainctl test-alerts`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub alert: Vec<AlertConfig>,
    /// A URL that the supervisor fetches regularly while the run is active. Give it to a monitor that complains when
    /// the requests stop, so that you notice if the supervisor or its host dies. Give either `url` or `url_file`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub heartbeat: Option<HeartbeatConfig>,
    /// Publishes the run's metrics for Prometheus. Give `listen`, `textfile` or both. Without this table, trainctl
    /// opens no port for metrics.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub metrics: Option<MetricsConfig>,
    /// Defaults for the options of `trainctl plan`. With `model` set, `check` and `start` also refuse a parallel layout
    /// that does not divide the devices, layers or batch, and warn about one that will not fit in memory.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub plan: Option<PlanConfig>,
    /// The training data, which `trainctl prepare` and `start` tokenize into Megatron's indexed format and blend. Give
    /// at least one of `sources`, `prefixes` and `manifest`. The job receives the result through the `{{data.*}}`
    /// placeholders.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub data: Option<DataConfig>,
    /// Files to download before a launch. Repeat the table for each source, and give either `url` or `repo`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub download: Vec<DownloadConfig>,
    /// Your own commands to run before a launch, such as a conversion of weights. They run in order, after the
    /// downloads and before the data is prepared, with the job's image, mounts, environment and GPUs.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub prepare: Vec<PrepareCommand>,
    /// Caches to fill before a launch, so that the job starts sooner. Repeat the table for each cache. Prewarming uses
    /// no GPU.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub prewarm: Vec<PrewarmConfig>,
    /// Commands to run on each verified checkpoint, such as an evaluation. Repeat the table for each command. They run
    /// beside the job and in its image, and a checkpoint is not pruned until they are done with it.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub on_checkpoint: Vec<CommandHook>,
    /// Places to which each verified checkpoint is copied, with its checksums. Repeat the table for each place.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub copy: Vec<CopyHook>,
    /// The checkpoint of another run from which this run begins. `trainctl fork` writes this table.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub parent: Option<ParentConfig>,

    // The remaining fields are not keys of the file. They hold what some placeholders stand for.
    /// The prepared data, once `[data]` has been prepared.
    #[serde(skip)]
    pub blend: Option<Blend>,
    /// The number of the attempt that is being launched, and otherwise 0.
    #[serde(skip)]
    pub attempt: u32,
    /// The step and the path of the checkpoint that a hook is run on.
    #[serde(skip)]
    pub checkpoint: Option<(u64, PathBuf)>,
    /// For a scratch run, the real run's checkpoint folder.
    #[serde(skip)]
    pub real_checkpoints: Option<PathBuf>,
}

pub fn default_runtime_dir() -> PathBuf {
    ".runtime".into()
}

impl Config {
    /// Whether `data.on_change` is `"continue"`.
    pub fn continues_data(&self) -> bool {
        self.data.as_ref().is_some_and(|data| data.on_change == OnChange::Continue)
    }

    /// Makes every path absolute. `folder` holds the config file.
    ///
    /// `resolve` may follow symbolic links. It is applied only to the folders that trainctl itself works in.
    pub fn make_paths_absolute(&mut self, folder: &Path, resolve: impl Fn(&Path) -> PathBuf) {
        self.workdir = resolve(&folder.join(&self.workdir));
        let workdir = self.workdir.clone();
        for dir in [&mut self.checkpoints.dir, &mut self.checkpoints.state_dir].into_iter().flatten() {
            *dir = resolve(&workdir.join(placeholders::path_with_name(dir, &self.name)));
        }
        for copy in &mut self.copy {
            copy.to = copy.to.for_run(&self.name);
        }
        if let Some(parent) = &mut self.parent {
            parent.config = folder.join(&parent.config);
        }
        // The file has been merged with those that it extends.
        self.extends = None;
        self.runtime_dir = resolve(&workdir.join(&self.runtime_dir));
        if let Some(data) = &mut self.data {
            data.output = resolve(&workdir.join(&data.output));
        }
        for path in self.paths_that_keep_their_links() {
            *path = workdir.join(&path).components().collect();
        }
    }

    /// The paths in which links must not be followed. For example, the job knows a mount by the name that the user gave
    /// it, and the name of a link to a data file may be all that shows the file's kind.
    fn paths_that_keep_their_links(&mut self) -> Vec<&mut PathBuf> {
        let mut paths = Vec::new();
        let mut optional_paths = Vec::new();
        if let Some(docker) = &mut self.docker {
            paths.extend(docker.mounts.iter_mut().map(|mount| &mut mount.source));
            optional_paths.extend([&mut docker.hostfile, &mut docker.tls]);
        }
        if let Some(ray) = &mut self.ray {
            optional_paths.extend([&mut ray.runtime_env, &mut ray.token_file, &mut ray.hostfile]);
        }
        if let Some(data) = &mut self.data {
            paths.extend(data.sources.iter_mut().chain(&mut data.prefixes).map(|source| &mut source.path));
            paths.extend(&mut data.validation);
            optional_paths.extend([&mut data.manifest, &mut data.category_stats, &mut data.tokenizer]);
        }
        for download in &mut self.download {
            paths.push(&mut download.output);
        }
        for command in &mut self.prepare {
            paths.extend(command.inputs.iter_mut().chain(&mut command.outputs));
        }
        for hook in &mut self.on_checkpoint {
            optional_paths.push(&mut hook.export);
        }
        for copy in &mut self.copy {
            if let Place::Folder(folder) = &mut copy.to {
                paths.push(folder);
            }
        }
        for alert in &mut self.alert {
            optional_paths.push(&mut alert.url_file);
        }
        if let Some(heartbeat) = &mut self.heartbeat {
            optional_paths.push(&mut heartbeat.url_file);
        }
        if let Some(metrics) = &mut self.metrics {
            optional_paths.push(&mut metrics.textfile);
        }
        if let Some(plan) = &mut self.plan {
            optional_paths.push(&mut plan.model);
        }
        paths.extend(optional_paths.into_iter().flatten());
        paths
    }

    /// Whether the run is open to other users.
    pub fn is_shared(&self) -> bool {
        self.readers.is_some() || self.operators.is_some()
    }

    /// Whether the job is a Megatron script, which trainctl can run up to `pretrain()` to read its config.
    pub fn is_megatron_script(&self) -> bool {
        self.job.script.is_some() && self.job.is_megatron()
    }

    /// The folder that must exist for the job to save, which is usually `checkpoints.dir`.
    ///
    /// For torchtitan it is the parent, unless that is the root. torchtitan ignores its initial weights if its
    /// checkpoint folder already exists.
    pub fn checkpoint_dir_to_create(&self) -> Option<&Path> {
        let dir = self.checkpoints.dir.as_deref()?;
        if self.job.framework == FrameworkName::Torchtitan
            && let Some(parent) = dir.parent()
            && parent.parent().is_some()
        {
            return Some(parent);
        }
        Some(dir)
    }

    /// The rendezvous port. `MASTER_PORT` in `job.env` takes priority over `job.master_port`.
    pub fn master_port(&self) -> u16 {
        self.job.env.get("MASTER_PORT").and_then(|port| port.0.parse().ok()).unwrap_or(self.job.master_port)
    }

    /// The name of the existing container that the job runs in, if the config gives one.
    pub fn existing_container(&self) -> Option<&str> {
        self.docker.as_ref()?.container.as_deref()
    }

    /// Whether `path` is at or below an output of a `[[prepare]]` command, and so may not exist yet.
    pub fn is_output_of_prepare(&self, path: &Path) -> bool {
        self.prepare.iter().flat_map(|command| &command.outputs).any(|output| path.starts_with(output))
    }

    /// Whether `text` occurs in `job.command`, `job.args` or a value of `job.env`.
    pub fn job_mentions(&self, text: &str) -> bool {
        let job = &self.job;
        job.command.iter().flatten().chain(&job.args).chain(job.env.values()).any(|value| value.0.contains(text))
    }
}
