//! Asks the planner whether the job's parallel layout can split the model, and whether the model then fits in memory.

use super::Findings;
use crate::config::{Config, PlanConfig};
use crate::domain::framework::setting;
use crate::planner::{GIB, Layout, Recompute, RuleKind};
use crate::prelaunch::planner_input::{PlannerInput, planner_input};

const TENSOR_PARALLEL: &str = "tensor_model_parallel_size";
const PIPELINE_PARALLEL: &str = "pipeline_model_parallel_size";
const CONTEXT_PARALLEL: &str = "context_parallel_size";

/// Each key of a layout, with the name that Bridge and Megatron-LM have for it.
const LAYOUT_SETTINGS: [(&str, &str); 7] = [
    ("tp", TENSOR_PARALLEL),
    ("pp", PIPELINE_PARALLEL),
    ("vpp", "virtual_pipeline_model_parallel_size"),
    ("cp", CONTEXT_PARALLEL),
    ("ep", "expert_model_parallel_size"),
    ("micro_batch", "micro_batch_size"),
    ("recompute", "recompute_granularity"),
];
/// Parts of the names of the settings with which pipeline stages may have different numbers of layers.
const UNEVEN_STAGE_SETTINGS: [&str; 3] = ["pipeline_stage", "pipeline_num_layers", "pipeline_model_parallel_layout"];

/// Does nothing unless the config has `plan.model`.
pub fn check(config: &Config, findings: &mut Findings) {
    let Some(table) = &config.plan else { return };
    let Some(model) = &table.model else { return };
    if !model.exists() && config.is_output_of_prepare(model) {
        return;
    }
    if let Err(why) = check_layout(config, table, findings) {
        findings.problems.push(format!("[plan]: {why}"));
    }
}

/// Returns an error if the planner's input cannot be built. What is wrong with the layout goes to `findings`.
fn check_layout(config: &Config, table: &PlanConfig, findings: &mut Findings) -> Result<(), String> {
    let PlannerInput { job, shardings, .. } = planner_input(&PlanConfig::default(), Some(config), &[])?;
    let Some(layout) = configured_layout(config, table)? else {
        findings.warnings.push("the layout is not checked, since neither job.args nor plan.layout gives it".to_owned());
        return Ok(());
    };

    let mut broken_rules = job.broken_rules(&layout);
    if UNEVEN_STAGE_SETTINGS
        .iter()
        .any(|name| config.job_mentions(name) || config.job_mentions(&name.replace('_', "-")))
    {
        broken_rules.retain(|(rule, _)| *rule != RuleKind::Layers);
    }
    // A size that the recipe sets by itself is taken as 1 here. Such a guess must not get a good job refused.
    let is_fully_known = table.layout.is_some()
        || [TENSOR_PARALLEL, PIPELINE_PARALLEL, CONTEXT_PARALLEL].iter().all(|name| setting(config, name).is_some());
    for (rule, why) in &broken_rules {
        let finding = format!("the layout is not valid: {why}; `trainctl plan` finds one that is");
        if is_fully_known || *rule == RuleKind::Shape {
            findings.problems.push(finding);
        } else {
            findings.warnings.push(finding);
        }
    }

    let estimate = job.estimate(&layout);
    if broken_rules.is_empty() && !estimate.fits {
        let nearest = match job.nearest(&layout, shardings) {
            Some(nearest) => format!("{} does", nearest.layout),
            None => "no layout does".to_owned(),
        };
        findings.warnings.push(format!(
            "the layout {layout} will not fit: it needs about {:.1} GiB, and {} has {}; {nearest}",
            estimate.memory_bytes.total / GIB,
            job.hardware.name,
            job.hardware.memory_gib
        ));
    }
    Ok(())
}

/// The layout of `plan.layout`, overridden by the job's arguments. `None` if neither says anything about it.
fn configured_layout(config: &Config, table: &PlanConfig) -> Result<Option<Layout>, String> {
    let mut layout: Layout = table.layout.as_deref().unwrap_or_default().parse()?;
    let mut is_configured = table.layout.is_some();
    for (key, name) in LAYOUT_SETTINGS {
        if let Some(value) = setting(config, name) {
            layout.set(key, value)?;
            is_configured = true;
        }
    }
    let recomputes_mlp =
        setting(config, "recompute_modules").is_some_and(|modules| modules.contains("mlp") || modules.contains("moe"));
    if recomputes_mlp && layout.recompute == Recompute::Selective {
        layout.recompute = Recompute::Mlp;
    }
    if setting(config, "sequence_parallel").is_some_and(|value| value.eq_ignore_ascii_case("false")) {
        layout.sequence_parallel = false;
    }
    Ok(is_configured.then_some(layout))
}
