//! The `[plan]` table: the model, the hardware and the batch for which a parallel layout is planned.

use std::path::PathBuf;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Count;

// Each field is both a key and an option of `trainctl plan`, so its doc comment is also the option's help.
/// The `[plan]` table. The options of `trainctl plan` override its keys.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema, clap::Args)]
#[serde(deny_unknown_fields, default)]
pub struct PlanConfig {
    /// The file that describes the model: a TOML file, a Hugging Face config.json, a checkpoint's run_config.yaml, or
    /// msadvisor's train.json.
    pub model: Option<PathBuf>,
    /// The kind of device: a preset such as H200, or a TOML file with its specifications.
    #[arg(long)]
    pub hardware: Option<String>,
    /// The number of devices on all nodes together. The default is the number of the job's ranks.
    #[arg(long, visible_alias = "gpus", value_name = "N")]
    pub devices: Option<u64>,
    /// The number of sequences in one training step.
    #[arg(long, value_name = "N")]
    pub global_batch: Option<u64>,
    /// The number of tokens in one sequence.
    #[arg(long, visible_alias = "seq", value_name = "N")]
    pub sequence_length: Option<u64>,
    /// The number of tokens to train on, such as 200B, from which the run's length in days is estimated.
    #[arg(long, value_name = "COUNT")]
    pub tokens: Option<Count>,
    /// Assume that the layers' matrix multiplications run in FP8.
    #[arg(long)]
    pub fp8: bool,
    /// One layout to evaluate, such as tp=2,pp=4,micro_batch=1.
    #[arg(long)]
    pub layout: Option<String>,
}
