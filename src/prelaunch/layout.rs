//! Gives the planner its input: from options, the config, the job's own line and the model's file.

use std::path::Path;

use crate::config::{self, Config};
use crate::domain::framework::setting;
use crate::planner::{self, GIB, Hardware, Layout, Recompute, Rule, Sharding, Stack, Workload};
use crate::prelaunch::checks::Findings;
use crate::sys::text_file;

/// A layout's keys, by the names that Bridge and Megatron-LM have for them.
const SETTINGS: [(&str, &str); 7] = [
    ("tp", "tensor_model_parallel_size"),
    ("pp", "pipeline_model_parallel_size"),
    ("vpp", "virtual_pipeline_model_parallel_size"),
    ("cp", "context_parallel_size"),
    ("ep", "expert_model_parallel_size"),
    ("micro_batch", "micro_batch_size"),
    ("recompute", "recompute_granularity"),
];
const UNEVEN_STAGES: [&str; 3] = ["pipeline_stage", "pipeline_num_layers", "pipeline_model_parallel_layout"];

pub struct Question {
    pub job: Workload,
    pub shardings: &'static [Sharding],
    pub notes: Vec<String>,
}

/// `given` goes before `config`, and that before the model's file.
pub fn question(
    given: &config::PlanConfig,
    config: Option<&Config>,
    parameters: &[String],
) -> Result<Question, String> {
    let own = config.and_then(|config| config.plan.clone()).unwrap_or_default();
    let named = given.model.as_ref().or(own.model.as_ref()).ok_or("name the model's file, here or in plan.model")?;
    let inside =
        ["run_config.yaml", "config.json"].map(|name| named.join(name)).into_iter().find(|file| file.is_file());
    let path = inside.as_ref().unwrap_or(named);
    let of_the_file = |why| format!("{}: {why}", path.display());
    let input = text_file::read(path)
        .and_then(|text| planner::input::read(&path.to_string_lossy(), &text, parameters))
        .map_err(of_the_file)?;
    input.model.check().map_err(of_the_file)?;

    let folder = config.filter(|_| given.hardware.is_none()).map_or(Path::new(""), |config| &config.workdir);
    let hardware = match given.hardware.as_ref().or(own.hardware.as_ref()) {
        Some(name) if name.ends_with(".toml") => {
            let figures = text_file::read(&folder.join(name))
                .and_then(|text| toml::from_str(&text).map_err(|error| error.to_string()));
            figures
                .and_then(|figures| Hardware::of(name, &figures))
                .map_err(|why| format!("{name}: {}", why.trim_end()))?
        }
        Some(name) => Hardware::preset(name)?,
        None => input.hardware.ok_or("the hardware is missing; give --hardware or plan.hardware, such as H200")?,
    };
    let in_the_line = |name| setting(config?, name)?.parse().ok();
    let of_the_job = config.and_then(|config| Some(u64::from(config.job.nproc_per_node?) * config.node_count() as u64));
    let first = |key: &str, choices: [Option<u64>; 4]| {
        let missing = || format!("{key} is missing; give --{} or plan.{key}", key.replace('_', "-"));
        choices.into_iter().flatten().next().ok_or_else(missing)
    };
    let job = Workload {
        model: input.model,
        devices: first("devices", [given.devices, own.devices, input.devices, of_the_job])?,
        global_batch: first(
            "global_batch",
            [given.global_batch, in_the_line("global_batch_size"), own.global_batch, input.global_batch],
        )?,
        sequence_length: first(
            "sequence_length",
            [given.sequence_length, in_the_line("seq_length"), own.sequence_length, input.sequence_length],
        )?,
        fp8: given.fp8 || own.fp8,
        stack: Stack { overlaps_tp: hardware.is_nvidias, ..Stack::default() },
        hardware,
    };
    let shardings: &[Sharding] =
        if input.forbids_sharding { &[Sharding::None] } else { &[Sharding::Optimizer, Sharding::None] };
    job.check().map(|()| Question { job, shardings, notes: input.notes })
}

/// `None` where neither `plan.layout` nor the job's line says anything of it.
fn stated_layout(config: &Config) -> Result<Option<Layout>, String> {
    let written = config.plan.as_ref().and_then(|plan| plan.layout.as_deref());
    let mut layout: Layout = written.unwrap_or_default().parse()?;
    let in_the_line: Vec<_> = SETTINGS.iter().filter_map(|(key, name)| Some((*key, setting(config, name)?))).collect();
    in_the_line.iter().try_for_each(|(key, value)| layout.set(key, value))?;
    if setting(config, "recompute_modules").is_some_and(|modules| modules.contains("mlp") || modules.contains("moe")) {
        layout.recompute = if layout.recompute == Recompute::Selective { Recompute::Mlp } else { layout.recompute };
    }
    layout.sequence_parallel &=
        !setting(config, "sequence_parallel").is_some_and(|value| value.eq_ignore_ascii_case("false"));
    Ok((written.is_some() || !in_the_line.is_empty()).then_some(layout))
}

pub fn check(config: &Config, findings: &mut Findings) {
    let Some((own, model)) = config.plan.as_ref().and_then(|plan| Some((plan, plan.model.as_ref()?))) else { return };
    if !model.exists() && config.is_made_by_a_step(model) {
        return;
    }
    let asked =
        question(&config::PlanConfig::default(), Some(config), &[]).and_then(|it| Ok((it, stated_layout(config)?)));
    let (Question { job, shardings, .. }, layout) = match asked {
        Ok((question, Some(layout))) => (question, layout),
        Ok(_) => {
            return findings
                .warnings
                .push("the layout is not checked, since neither job.args nor plan.layout gives it".to_owned());
        }
        Err(why) => return findings.problems.push(format!("[plan]: {why}")),
    };
    // What the recipe sets by itself is taken as 1, which must not get a good job refused.
    let is_whole = own.layout.is_some() || [0, 1, 3].iter().all(|index| setting(config, SETTINGS[*index].1).is_some());
    let is_uneven = UNEVEN_STAGES.iter().any(|name| config.mentions(name) || config.mentions(&name.replace('_', "-")));
    let broken: Vec<_> =
        job.broken_rules(&layout).into_iter().filter(|(rule, _)| *rule != Rule::Layers || !is_uneven).collect();
    for (rule, why) in &broken {
        let is_sure = is_whole || *rule == Rule::Shape;
        let finding = format!("the layout cannot divide: {why}; `trainctl plan` finds one that does");
        if is_sure { &mut findings.problems } else { &mut findings.warnings }.push(finding);
    }
    let estimate = job.estimate(&layout);
    if broken.is_empty() && !estimate.fits {
        let nearest =
            job.nearest(&layout, shardings).map_or("no layout does".to_owned(), |it| format!("{} does", it.layout));
        findings.warnings.push(format!(
            "the layout {layout} will not fit: it needs about {:.1} GiB, and {} has {}; {nearest}",
            estimate.memory_bytes.total / GIB,
            job.hardware.name,
            job.hardware.memory_gib
        ));
    }
}
