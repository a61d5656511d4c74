//! `[job]`: what is run, and how its log is read.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Scalar;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct JobConfig {
    pub framework: FrameworkName,
    pub script: Option<String>,
    pub command: Option<Vec<Scalar>>,
    pub args: Vec<Scalar>,
    pub nproc_per_node: Option<u32>,
    pub python: Option<String>,
    pub torchrun_args: Vec<Scalar>,
    pub env: BTreeMap<String, Scalar>,
    /// Variables that a container takes from trainctl's own environment. Their values are never stored.
    pub pass_env: Vec<String>,
    pub probe: bool,
    /// Has the probe teach torchtitan to save on `stop.signal`.
    pub save_on_signal: bool,
    pub accelerator: Accelerator,
    /// Files that bash sources before the job.
    pub source: Option<Vec<String>>,
    pub master_port: u16,
    pub patterns: Patterns,
}

impl JobConfig {
    pub fn python(&self) -> &str {
        self.python.as_deref().unwrap_or("python")
    }
}

impl Default for JobConfig {
    fn default() -> Self {
        Self {
            framework: FrameworkName::MegatronBridge,
            script: None,
            command: None,
            args: Vec::new(),
            nproc_per_node: None,
            python: None,
            torchrun_args: Vec::new(),
            env: BTreeMap::new(),
            pass_env: Vec::new(),
            probe: true,
            save_on_signal: false,
            accelerator: Accelerator::Nvidia,
            source: None,
            master_port: 29_500,
            patterns: Patterns::default(),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema, clap::ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum FrameworkName {
    MegatronBridge,
    MegatronLm,
    Torchtitan,
    Verl,
    Generic,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Accelerator {
    Nvidia,
    Ascend,
    Mthreads,
}

/// How the `generic` framework reads a job.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct Patterns {
    /// Group 1 is the step, and group 2, if there is one, the last step.
    pub step: Option<String>,
    pub loss: Option<String>,
    /// It counts for the last step that was logged.
    pub validation_loss: Option<String>,
    /// Matches the whole name of a checkpoint. Group 1 is its step.
    pub checkpoint: Option<String>,
    /// A checkpoint is complete once it has all of these.
    pub checkpoint_files: Vec<String>,
}
