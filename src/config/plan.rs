//! `[plan]`

use std::path::PathBuf;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Count;

/// The keys are the options of `trainctl plan`, which override them.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema, clap::Args)]
#[serde(deny_unknown_fields, default)]
pub struct PlanConfig {
    /// A model's TOML, a Hugging Face config.json, a checkpoint's run_config.yaml, or msadvisor's train.json
    pub model: Option<PathBuf>,
    /// A preset such as H200, or a TOML file of figures
    #[arg(long)]
    pub hardware: Option<String>,
    /// In all nodes together
    #[arg(long, visible_alias = "gpus", value_name = "N")]
    pub devices: Option<u64>,
    /// Sequences in a step
    #[arg(long, value_name = "N")]
    pub global_batch: Option<u64>,
    /// Tokens in a sequence
    #[arg(long, visible_alias = "seq", value_name = "N")]
    pub sequence_length: Option<u64>,
    /// The run's length, such as 200B, for the days that it takes
    #[arg(long, value_name = "COUNT")]
    pub tokens: Option<Count>,
    /// The layers' matrix products are in FP8
    #[arg(long)]
    pub fp8: bool,
    /// Judge this one, such as tp=2,pp=4,micro_batch=1
    #[arg(long)]
    pub layout: Option<String>,
}
