//! Assembles the planner's input from command-line options, the `[plan]` table, the job's arguments and the model's
//! file.

use std::path::Path;

use crate::config::{Config, PlanConfig};
use crate::domain::framework::setting;
use crate::planner::{self, Hardware, Sharding, SoftwareStack, Workload};
use crate::sys::text_file;

/// The files that may describe a model in a folder, in the order of preference: Bridge's and Hugging Face's.
const MODEL_FILES: [&str; 2] = ["run_config.yaml", "config.json"];

/// What the planner is asked to find a layout for.
pub struct PlannerInput {
    pub job: Workload,
    /// The kinds of sharding that the planner may choose from.
    pub shardings: &'static [Sharding],
    /// Remarks for the user on how the model's file was read.
    pub notes: Vec<String>,
}

/// Builds the planner's input. `options` take precedence over `config`, and `config` over the model's file.
///
/// `parameters` are the `-p` overrides for a model that is given as msadvisor's `train.json`.
pub fn planner_input(
    options: &PlanConfig,
    config: Option<&Config>,
    parameters: &[String],
) -> Result<PlannerInput, String> {
    let table = config.and_then(|config| config.plan.clone()).unwrap_or_default();
    let model_path =
        options.model.as_ref().or(table.model.as_ref()).ok_or("name the model's file, here or in plan.model")?;
    let file_in_folder = MODEL_FILES.map(|name| model_path.join(name)).into_iter().find(|file| file.is_file());
    let path = file_in_folder.as_ref().unwrap_or(model_path);
    let with_path = |why| format!("{}: {why}", path.display());
    let input = text_file::read(path)
        .and_then(|text| planner::input::read(&path.to_string_lossy(), &text, parameters))
        .map_err(with_path)?;
    input.model.check().map_err(with_path)?;

    let hardware = if let Some(name) = &options.hardware {
        load_hardware(name, Path::new(""))?
    } else if let (Some(name), Some(config)) = (&table.hardware, config) {
        load_hardware(name, &config.workdir)?
    } else {
        input.hardware.ok_or("the hardware is missing; give --hardware or plan.hardware, such as H200")?
    };

    let job_argument = |name| setting(config?, name)?.parse().ok();
    let job_ranks = config.and_then(|config| Some(u64::from(config.job.nproc_per_node?) * config.node_count() as u64));
    let job = Workload {
        model: input.model,
        devices: first_given("devices", [options.devices, table.devices, input.devices, job_ranks])?,
        global_batch: first_given(
            "global_batch",
            [options.global_batch, job_argument("global_batch_size"), table.global_batch, input.global_batch],
        )?,
        sequence_length: first_given(
            "sequence_length",
            [options.sequence_length, job_argument("seq_length"), table.sequence_length, input.sequence_length],
        )?,
        fp8: options.fp8 || table.fp8,
        stack: SoftwareStack { overlaps_tp: hardware.is_nvidia, ..SoftwareStack::default() },
        hardware,
    };
    job.check()?;
    let shardings: &[Sharding] =
        if input.forbids_sharding { &[Sharding::None] } else { &[Sharding::Optimizer, Sharding::None] };
    Ok(PlannerInput { job, shardings, notes: input.notes })
}

/// `name` is a preset such as `H200`, or the path of a TOML file relative to `base`.
fn load_hardware(name: &str, base: &Path) -> Result<Hardware, String> {
    if !name.ends_with(".toml") {
        return Hardware::preset(name);
    }
    text_file::read(&base.join(name))
        .and_then(|text| toml::from_str(&text).map_err(|error| error.to_string()))
        .and_then(|figures| Hardware::of(name, &figures))
        .map_err(|why| format!("{name}: {}", why.trim_end()))
}

/// The first of `sources` that gives a value for `key`.
fn first_given(key: &str, sources: [Option<u64>; 4]) -> Result<u64, String> {
    let value = sources.into_iter().flatten().next();
    value.ok_or_else(|| format!("{key} is missing; give --{} or plan.{key}", key.replace('_', "-")))
}
