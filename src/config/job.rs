//! The `[job]` table: what is run, and how its log is read.

use std::collections::BTreeMap;
use std::path::PathBuf;

use regex::Regex;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Scalar;
use super::problems::Problems;

const DEFAULT_PYTHON: &str = "python";

/// The `[job]` table.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct JobConfig {
    /// The training framework, which decides how trainctl reads the job's log and checkpoints. Use `generic`, with
    /// `[job.patterns]`, for any other trainer.
    pub framework: FrameworkName,
    /// The training script. trainctl runs it under torchrun.
    pub script: Option<String>,
    /// A command to run as written, instead of `script`, such as `["bash", "train.sh"]`. trainctl finds the ranks among
    /// its descendants.
    pub command: Option<Vec<Scalar>>,
    /// Arguments that follow `script` or `command`. They may contain placeholders.
    pub args: Vec<Scalar>,
    /// The number of ranks on each node, usually one for each GPU. With `script`, the default is 1, or the number of
    /// slots in `docker.hostfile`.
    pub nproc_per_node: Option<u32>,
    /// The Python interpreter of the job. With `script`, trainctl runs it with `-m torch.distributed.run`.
    #[schemars(extend("default" = DEFAULT_PYTHON))]
    pub python: Option<String>,
    /// More options for torchrun, with `script` only. On one node, the rendezvous uses a free port on loopback, unless
    /// you give a rendezvous option here.
    pub torchrun_args: Vec<Scalar>,
    /// Environment variables for the job. Their values may contain placeholders.
    pub env: BTreeMap<String, Scalar>,
    /// Names of variables that a container takes from trainctl's own environment, such as `WANDB_API_KEY`. Use it for
    /// secrets, since the values are not stored with the config. A job of plain processes inherits all variables
    /// anyway.
    pub pass_env: Vec<String>,
    /// Makes every launch run a copy of the code as it was at `start` or `restart`, so that you can edit it while the
    /// job runs. Without this, an automatic restart runs the edited code, and sends an alert.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    #[schemars(extend("default" = false))]
    pub freeze_code: bool,
    /// The folders and files that hold the job's code, as the job sees them. The default is `workdir`, the script's
    /// folder, the folders on `PYTHONPATH`, and each of `docker.mounts` that holds a Python project or a git
    /// repository.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub code: Vec<PathBuf>,
    /// Loads trainctl's probe into each rank. The probe reports steps and stop handlers, and provides the stacks for
    /// `trainctl stacks`.
    pub probe: bool,
    /// Gives torchtitan a stop handler, so that it saves on `stop.signal`. Otherwise a stop waits for its next periodic
    /// checkpoint. It needs `framework = "torchtitan"` and the probe, and costs one small all-reduce in each step.
    pub save_on_signal: bool,
    /// The kind of device that the job trains on: NVIDIA GPUs, Huawei Ascend NPUs or Moore Threads GPUs. It decides how
    /// the devices are checked and passed to a container.
    pub accelerator: Accelerator,
    /// Files that bash sources before the job, the preparation commands and the prewarms, for example to run
    /// `module load`. The default is none, except that Ascend gets `/usr/local/Ascend/ascend-toolkit/set_env.sh`.
    pub source: Option<Vec<String>>,
    /// The port on the first node for the rendezvous of several nodes. `MASTER_PORT` in `env` overrides it.
    pub master_port: u16,
    /// How trainctl reads the log and the checkpoints of a job with `framework = "generic"`. Each pattern is a regular
    /// expression whose first group captures the number. Write patterns in single quotes, so that TOML keeps the
    /// backslashes.
    pub patterns: PatternsConfig,
}

impl JobConfig {
    pub fn is_megatron(&self) -> bool {
        matches!(self.framework, FrameworkName::MegatronBridge | FrameworkName::MegatronLm)
    }

    /// `job.python`, or its default.
    pub fn python(&self) -> &str {
        self.python.as_deref().unwrap_or(DEFAULT_PYTHON)
    }

    /// Checks that there is exactly one thing to run.
    pub(super) fn check_script_or_command(&self, problems: &mut Problems) {
        match (&self.script, &self.command) {
            (None, None) => {
                problems.add("[job] needs `script` (trainctl runs it under torchrun) or `command` (run as written)");
            }
            (Some(_), Some(_)) => problems.add("[job] has both `script` and `command`; remove one"),
            (Some(script), None) => {
                problems.require(!script.is_empty(), "job.script is empty; name the training script")
            }
            (None, Some(command)) => {
                problems.require(!command.is_empty(), "job.command is empty; write it like [\"bash\", \"train.sh\"]");
                problems.require(
                    self.torchrun_args.is_empty(),
                    "job.torchrun_args needs job.script; job.command is run as written",
                );
            }
        }
    }

    pub(super) fn check_variable_names(&self, problems: &mut Problems) {
        for name in self.env.keys().chain(&self.pass_env) {
            if name.is_empty() || name.contains(['=', '\0']) {
                // What follows an `=` may be a secret, so the message leaves it out.
                let shown = name.split('=').next().unwrap_or_default();
                problems.add(format!("`{shown}...` is not a variable's name; values go in job.env"));
            }
        }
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
            freeze_code: false,
            code: Vec::new(),
            probe: true,
            save_on_signal: false,
            accelerator: Accelerator::Nvidia,
            source: None,
            master_port: 29_500,
            patterns: PatternsConfig::default(),
        }
    }
}

/// The values of `job.framework`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema, clap::ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum FrameworkName {
    MegatronBridge,
    MegatronLm,
    Torchtitan,
    Verl,
    Generic,
}

/// The values of `job.accelerator`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Accelerator {
    Nvidia,
    Ascend,
    Mthreads,
}

/// The `[job.patterns]` table.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct PatternsConfig {
    /// Finds the current step in a log line, as in `'step (\d+)/(\d+)'`. A second group, if there is one, captures the
    /// run's last step.
    pub step: Option<String>,
    /// Finds the training loss in a log line, as in `'loss ([0-9.]+)'`.
    pub loss: Option<String>,
    /// Finds the validation loss in a log line, for `checkpoints.keep_best`. The loss is assigned to the last step that
    /// was logged.
    pub validation_loss: Option<String>,
    /// Matches the whole name of a checkpoint's folder or file in `checkpoints.dir`, and captures its step, as in
    /// `'step-(\d+)'`. By default, names such as `step-100` and `ckpt_100.pt` are recognised.
    pub checkpoint: Option<String>,
    /// Files that a checkpoint must contain to be complete. Name one that the job writes last. A PyTorch distributed
    /// checkpoint is always checked against its `.metadata`. A checkpoint with neither that nor these files counts as
    /// complete once the job has logged a later step or exited with status 0. That is wrong for a job that saves in the
    /// background, so set this key for such a job.
    pub checkpoint_files: Vec<String>,
}

impl PatternsConfig {
    pub(super) fn check(&self, problems: &mut Problems) {
        for (key, pattern) in [
            ("step", &self.step),
            ("loss", &self.loss),
            ("validation_loss", &self.validation_loss),
            ("checkpoint", &self.checkpoint),
        ] {
            let Some(pattern) = pattern else { continue };
            match Regex::new(pattern) {
                Err(error) => problems.add(format!("job.patterns.{key} is not a regular expression: {error}")),
                // The whole match counts as the first group.
                Ok(regex) if regex.captures_len() < 2 => {
                    problems
                        .add(format!("job.patterns.{key} needs parentheses around the number, as in 'step (\\d+)'"));
                }
                Ok(_) => {}
            }
        }
    }
}
