//! `trainctl.toml`: its keys, how it is read, and the launch that it describes. Pure: callers bring the text.

mod alerts;
mod checkpoints;
mod cluster;
mod data;
mod docker;
mod job;
mod launch;
mod metrics;
mod moment;
mod parse;
pub mod placeholders;
mod plan;
mod recovery;
mod schema;
mod secrets;
mod stop;
mod validate;
mod values;

use std::path::{Path, PathBuf};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub use alerts::{AlertConfig, AlertKind, HeartbeatConfig};
pub use checkpoints::CheckpointsConfig;
pub use cluster::{Backend, Host, RayConfig, Route, SlurmConfig, read_hostfile};
pub use data::{DataConfig, DownloadConfig, PrepareCommand, PrewarmConfig, PrewarmKind};
pub use docker::DockerConfig;
pub use job::{Accelerator, FrameworkName, JobConfig, Patterns};
pub use launch::{CommandLine, NO_SOURCE};
pub use metrics::{Listen, MetricsConfig};
pub use moment::HumanTime;
pub use parse::{Override, locations, parse, with_overrides, yaml};
pub use placeholders::Blend;
pub use plan::PlanConfig;
pub use recovery::{OnBadLoss, OnHang, RestartConfig, SignatureConfig, StallTimeout, WatchdogConfig};
pub use schema::schema;
pub use stop::{StopConfig, StopRanks};
pub use validate::check_checkpoints;
pub use values::{BindMount, Count, Gpus, HumanDuration, Scalar, ShardRanges, Signal, Size};

pub const FILE_NAME: &str = "trainctl.toml";

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Config {
    pub name: String,
    #[serde(default)]
    pub workdir: PathBuf,
    #[serde(default = "default_runtime_dir")]
    pub runtime_dir: PathBuf,
    pub job: JobConfig,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub docker: Option<DockerConfig>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub slurm: Option<SlurmConfig>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ray: Option<RayConfig>,
    #[serde(default)]
    pub stop: StopConfig,
    #[serde(default)]
    pub checkpoints: CheckpointsConfig,
    #[serde(default)]
    pub restart: RestartConfig,
    #[serde(default)]
    pub watchdog: WatchdogConfig,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub signature: Vec<SignatureConfig>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub alert: Vec<AlertConfig>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub heartbeat: Option<HeartbeatConfig>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub metrics: Option<MetricsConfig>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub plan: Option<PlanConfig>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub data: Option<DataConfig>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub download: Vec<DownloadConfig>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub prepare: Vec<PrepareCommand>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub prewarm: Vec<PrewarmConfig>,
    /// What `data` came to. It is no key.
    #[serde(skip)]
    pub blend: Option<Blend>,
}

pub fn default_runtime_dir() -> PathBuf {
    ".runtime".into()
}

impl Config {
    /// Makes every path absolute. `resolve` gets each joined path, and may follow links.
    pub fn anchor(&mut self, folder: &Path, resolve: impl Fn(&Path) -> PathBuf) {
        self.workdir = resolve(&folder.join(&self.workdir));
        let mounts = self.docker.iter_mut().flat_map(|docker| &mut docker.mounts);
        for mount in mounts {
            // Not resolved: the job knows a mount by the name that the user gave it.
            mount.source = self.workdir.join(&mount.source).components().collect();
        }
        let checkpoints = [&mut self.checkpoints.dir, &mut self.checkpoints.state_dir].into_iter().flatten();
        for path in checkpoints.chain([&mut self.runtime_dir]) {
            *path = resolve(&self.workdir.join(&path));
        }
        self.data.iter_mut().for_each(|data| data.anchor(&self.workdir, &resolve));
        let steps = self.prepare.iter_mut().flat_map(|step| step.inputs.iter_mut().chain(&mut step.outputs));
        let url_files = self.alert.iter_mut().map(|alert| &mut alert.url_file);
        let url_files = url_files.chain(self.heartbeat.iter_mut().map(|heartbeat| &mut heartbeat.url_file));
        let files = url_files.chain(self.metrics.iter_mut().map(|metrics| &mut metrics.textfile));
        let files = files.chain(self.plan.iter_mut().map(|plan| &mut plan.model)).flatten();
        let of_docker = self.docker.iter_mut().flat_map(|docker| [&mut docker.hostfile, &mut docker.tls]);
        let of_ray = self.ray.iter_mut().flat_map(|ray| [&mut ray.runtime_env, &mut ray.token_file, &mut ray.hostfile]);
        let outputs = self.download.iter_mut().map(|download| &mut download.output);
        for path in steps.chain(outputs).chain(files).chain(of_docker.chain(of_ray).flatten()) {
            *path = self.workdir.join(&path).components().collect();
        }
    }

    /// Its script can be run up to `pretrain()`.
    pub fn has_a_recipe(&self) -> bool {
        self.job.script.is_some()
            && matches!(self.job.framework, FrameworkName::MegatronBridge | FrameworkName::MegatronLm)
    }

    /// The folder that has to exist for the job to save. torchtitan ignores its initial weights if its own does.
    pub fn checkpoint_home(&self) -> Option<&Path> {
        let dir = self.checkpoints.dir.as_deref()?;
        let above =
            dir.parent().filter(|above| above.parent().is_some() && self.job.framework == FrameworkName::Torchtitan);
        Some(above.unwrap_or(dir))
    }

    pub fn master_port(&self) -> u16 {
        self.job.env.get("MASTER_PORT").and_then(|port| port.0.parse().ok()).unwrap_or(self.job.master_port)
    }

    pub fn execs_in(&self) -> Option<&str> {
        self.docker.as_ref()?.container.as_deref()
    }

    pub fn is_made_by_a_step(&self, path: &Path) -> bool {
        self.prepare.iter().flat_map(|step| &step.outputs).any(|output| path.starts_with(output))
    }

    /// Whether the job's line or environment has this text.
    pub fn mentions(&self, text: &str) -> bool {
        let job = &self.job;
        job.command.iter().flatten().chain(&job.args).chain(job.env.values()).any(|word| word.0.contains(text))
    }
}
