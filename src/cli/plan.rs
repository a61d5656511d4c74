//! `trainctl plan`: ranks the parallel layouts that fit in memory, or evaluates one given layout.

use std::fmt;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::Result;
use bytesize::ByteSize;
use serde::Serialize;

use super::output::{self, Format};
use super::project::{self, Project, Selection};
use crate::error::ExitError;
use crate::planner::{Estimate, GIB, Hardware, Layout, MeanError, Model, Sharding, Workload, published_runs};
use crate::prelaunch::planner_input::{PlannerInput, planner_input};
use crate::sys::text_file;
use crate::{config, text};

const SECONDS_PER_DAY: f64 = 86_400.0;
/// The columns of the table of layouts. A leading `>` aligns a column to the right.
const HEADINGS: [&str; 13] = [
    ">TP",
    ">PP",
    ">VPP",
    ">CP",
    ">EP",
    ">DP",
    ">MICRO",
    "RECOMPUTE",
    ">GIB",
    ">STEP S",
    ">TOKENS/S",
    ">DAYS",
    "SHARDING",
];

#[derive(clap::Args)]
#[command(mut_args = extend_help)]
pub struct Args {
    #[command(flatten)]
    plan: config::PlanConfig,
    /// The number of layouts to show, fastest first
    #[arg(long, value_name = "N", default_value = "5", value_parser = clap::value_parser!(u16).range(1..))]
    top: u16,
    /// Override values in msadvisor's train.json, as its own -p does, for example
    /// parallel_optimization_model.device=2048. It can be repeated
    #[arg(short = 'p', value_name = "KEY=VALUE;...")]
    parameters: Vec<String>,
    /// Predict the figure of each published run in this CSV file, for scripts/plan-accuracy
    #[arg(long, hide = true)]
    rows: Option<PathBuf>,
    #[command(flatten)]
    format: Format,
}

/// Adds to the help of the options that are also keys of `[plan]`, whose own text is shared with the config reference.
fn extend_help(arg: clap::Arg) -> clap::Arg {
    let addition = match arg.get_id().as_str() {
        "model" => "If you name one, the config is read only if you name that too [default: plan.model]",
        "hardware" => {
            "The presets are H200, H100, H100-96GB, A100, A100-40GB, B200, Ascend-910, Ascend-910B and MTT-S5000 \
             [default: plan.hardware, then the model's file]"
        }
        "devices" => "A value in plan.devices or in the model's file is used before that",
        "global_batch" => "[default: from the job's arguments, then plan.global_batch, then the model's file]",
        "sequence_length" => "[default: from the job's arguments, then plan.sequence_length, then the model's file]",
        "tokens" => "[default: plan.tokens, then data.train_tokens]",
        "fp8" => "[default: plan.fp8]",
        "layout" => {
            "Its keys are tp, pp, vpp, cp, ep and micro_batch (each 1 by default), recompute (none by default, or \
             selective, mlp or full), sharding (optimizer by default, or none or fsdp) and sequence_parallel (true by \
             default) [default: plan.layout, or else search all layouts]"
        }
        _ => return arg,
    };
    let help = arg.get_help().map(ToString::to_string).unwrap_or_default();
    let separator = if addition.starts_with('[') { " " } else { ". " };
    arg.help(format!("{help}{separator}{addition}"))
}

/// The command's result, for both the text and the JSON output.
#[derive(Serialize)]
struct PlanReport {
    model: Model,
    parameters: f64,
    checkpoint_bytes: f64,
    hardware: Hardware,
    devices: u64,
    global_batch: u64,
    sequence_length: u64,
    /// The planner's mean error on this hardware, or `None` if no published run has validated it.
    error_percent: Option<MeanError>,
    /// The layout that the user gave, if Megatron accepts it.
    given: Option<LayoutReport>,
    /// The layouts that fit, fastest first. If the user gave a layout that does not work, this is the nearest one that
    /// does.
    layouts: Vec<LayoutReport>,
    /// Why the given layout does not work, or why nothing fits. The command exits 1 if there are any.
    problems: Vec<String>,
    notes: Vec<String>,
}

#[derive(Serialize)]
struct LayoutReport {
    #[serde(flatten)]
    estimate: Estimate,
    /// The duration of the run, if its length in tokens is known.
    days: Option<f64>,
    /// The overrides that make Megatron-Bridge use this layout.
    overrides: Vec<String>,
}

pub fn run(selection: &Selection, args: &Args) -> Result<ExitCode> {
    if let Some(path) = &args.rows {
        return predict_published_runs(path);
    }
    // A model on the command line is planned by itself. It takes nothing from a config that happens to be nearby.
    let ignores_config = args.plan.model.is_some() && selection.config.is_none();
    let mut config = None;
    if !ignores_config && let Some(project) = Project::find_if_any(selection)? {
        let mut loaded = project::load(&project.config_path, &selection.overrides)?;
        project::read_hostfile(&mut loaded)?;
        config = Some(loaded);
    }
    let question = planner_input(&args.plan, config.as_ref(), &args.parameters).map_err(ExitError::Usage)?;

    let plan_table = config.as_ref().and_then(|config| config.plan.as_ref());
    let given = match args.plan.layout.as_deref().or_else(|| plan_table?.layout.as_deref()) {
        Some(text) => Some(text.parse::<Layout>().map_err(ExitError::Usage)?),
        None => None,
    };
    let tokens =
        args.plan.tokens.or_else(|| plan_table?.tokens).or_else(|| config.as_ref()?.data.as_ref()?.train_tokens);
    let report = PlanReport::new(question, given, tokens.map(|count| count.0 as f64), args.top.into());
    args.format.print(&report)?;
    Ok(if report.problems.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

/// Prints `id,predicted` for each row of a CSV of published runs. It fails if any row cannot be predicted.
fn predict_published_runs(path: &Path) -> Result<ExitCode> {
    let rows = text_file::read(path)
        .and_then(|text| published_runs::read(&text))
        .map_err(|why| ExitError::Usage(format!("{}: {why}", path.display())))?;
    let mut code = ExitCode::SUCCESS;
    let mut out = csv::Writer::from_writer(std::io::stdout());
    out.write_record(["id", "predicted"])?;
    for row in rows {
        let predicted = match row.predict() {
            Ok(value) => format!("{value:.6}"),
            Err(why) => {
                output::warn(format_args!("row {}: {why}", row.text("id")));
                code = ExitCode::FAILURE;
                String::new()
            }
        };
        out.write_record([row.text("id"), &predicted])?;
    }
    output::written(out.flush())?;
    Ok(code)
}

impl PlanReport {
    /// Evaluates the `given` layout, or else searches. `tokens` is the run's length, and `top` limits the layouts.
    fn new(question: PlannerInput, given: Option<Layout>, tokens: Option<f64>, top: usize) -> Self {
        let PlannerInput { job: workload, shardings, notes } = question;
        let mut problems = Vec::new();
        let mut given_estimate = None;
        let mut layouts = Vec::new();
        if let Some(layout) = &given {
            for (_, why) in workload.broken_rules(layout) {
                problems.push(format!("The layout is invalid: {why}."));
            }
            if problems.is_empty() {
                let estimate = workload.estimate(layout);
                if !estimate.fits {
                    problems.push(format!("The layout does not fit: it {}.", describe_shortfall(&workload, &estimate)));
                }
                given_estimate = Some(estimate);
            }
            if !problems.is_empty()
                && let Some(nearest) = workload.nearest(layout, shardings)
            {
                layouts.push(nearest);
            }
        } else {
            layouts = workload.search(shardings);
        }
        let given_works = given.is_some() && problems.is_empty();
        if layouts.is_empty() && !given_works {
            problems.extend(explain_why_nothing_fits(&workload, shardings));
        }

        let report = |estimate: Estimate| LayoutReport {
            days: tokens.map(|tokens| tokens / estimate.tokens_per_second / SECONDS_PER_DAY),
            overrides: workload.overrides(&estimate.layout),
            estimate,
        };
        Self {
            given: given_estimate.map(report),
            layouts: layouts.into_iter().take(top).map(report).collect(),
            parameters: workload.model.parameters(),
            checkpoint_bytes: workload.checkpoint_bytes(),
            error_percent: workload.hardware.mean_error(workload.model.experts.is_some()),
            model: workload.model,
            hardware: workload.hardware,
            devices: workload.devices,
            global_batch: workload.global_batch,
            sequence_length: workload.sequence_length,
            problems,
            notes,
        }
    }
}

/// Says how close the best layout comes, and how many devices would be enough.
fn explain_why_nothing_fits(workload: &Workload, shardings: &[Sharding]) -> Vec<String> {
    let mut lines = Vec::new();
    if let Some(smallest) = workload.smallest(shardings) {
        let shortfall = describe_shortfall(workload, &smallest);
        lines.push(format!("Nothing fits. The smallest layout, {}, {shortfall}.", smallest.layout));
    } else {
        let broken: Vec<String> = workload.broken_rules(&Layout::default()).into_iter().map(|(_, why)| why).collect();
        lines.push(format!("No layout divides the job evenly. With data parallelism alone, {}.", broken.join("; ")));
    }
    if let Some(devices) = workload.devices_needed(shardings) {
        lines.push(format!("The model would fit on {devices} devices."));
    }
    lines
}

/// Says by how much a layout exceeds a device's memory, and what takes most of it.
fn describe_shortfall(workload: &Workload, estimate: &Estimate) -> String {
    let memory = &estimate.memory_bytes;
    let model_state = memory.weights + memory.gradients + memory.optimizer;
    let largest = if model_state > memory.activations + memory.temporary {
        "weights and their optimizer"
    } else {
        "activations and logits"
    };
    let needed = memory.total / GIB;
    let excess = needed - workload.hardware.memory_gib;
    format!("needs {needed:.1} GiB, {excess:.1} GiB more than one device has, mostly for {largest}")
}

impl LayoutReport {
    /// Returns the layout's row of the table, in the order of [`HEADINGS`].
    fn cells(&self) -> [String; 13] {
        let Estimate { layout, data_parallel, memory_bytes, step_seconds, tokens_per_second, .. } = &self.estimate;
        [
            layout.tp.to_string(),
            layout.pp.to_string(),
            layout.vpp.to_string(),
            layout.cp.to_string(),
            layout.ep.to_string(),
            data_parallel.to_string(),
            layout.micro_batch.to_string(),
            layout.recompute.name().to_owned(),
            format!("{:.1}", memory_bytes.total / GIB),
            text::format_number(step_seconds.total),
            text::format_number(*tokens_per_second),
            self.days.map_or("-".to_owned(), text::format_number),
            layout.sharding.name().to_owned(),
        ]
    }
}

impl fmt::Display for LayoutReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Estimate { layout, memory_bytes: memory, step_seconds: time, .. } = &self.estimate;
        let [weights, gradients, optimizer, activations, temporary, overhead] =
            [memory.weights, memory.gradients, memory.optimizer, memory.activations, memory.temporary, memory.overhead]
                .map(|bytes| bytes / GIB);
        let [compute, communication, bubble] = [time.compute, time.communication, time.bubble].map(text::format_number);
        writeln!(f, "{layout}")?;
        write!(f, "  memory  weights {weights:.1}, gradients {gradients:.1}, optimizer {optimizer:.1}, ")?;
        writeln!(f, "activations {activations:.1}, temporary {temporary:.1}, overhead {overhead:.1} GiB")?;
        writeln!(f, "  step    compute {compute}, communication {communication}, bubble {bubble} s")
    }
}

impl fmt::Display for PlanReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { devices, global_batch, sequence_length, hardware: Hardware { name, memory_gib, .. }, .. } = self;
        let size = format!("{:.0}", self.checkpoint_bytes).parse().map_or(ByteSize(u64::MAX), ByteSize);
        writeln!(
            f,
            "{} parameters, and {size} for a checkpoint",
            text::format_number(self.parameters).replace('G', "B")
        )?;
        writeln!(
            f,
            "{devices} × {name} of {memory_gib} GiB, {global_batch} sequences of {sequence_length} tokens a step\n"
        )?;
        let all: Vec<&LayoutReport> = self.given.iter().chain(&self.layouts).collect();
        if !all.is_empty() {
            writeln!(f, "{}\n", output::tabulate(HEADINGS, all.iter().map(|report| report.cells())))?;
        }
        for report in &all {
            writeln!(f, "{report}")?;
        }
        for problem in &self.problems {
            writeln!(f, "{problem}")?;
        }
        if let Some(best) = all.iter().find(|report| report.estimate.fits) {
            let which = if !self.problems.is_empty() {
                &format!("The nearest layout that fits is {}.", best.estimate.layout)
            } else if self.given.is_some() {
                "It fits."
            } else {
                "The first layout is the fastest."
            };
            let lines: Vec<String> = best.overrides.chunks(2).map(text::shell_line).collect();
            writeln!(f, "{which} For Megatron-Bridge:\n  {}\n", lines.join(" \\\n  "))?;
        }
        let error = |percent: Option<f64>| {
            percent.map_or("unvalidated".to_owned(), |percent| format!("off by {percent}% on average"))
        };
        match self.error_percent {
            Some(MeanError { step_time, memory }) => write!(
                f,
                "Compared with published runs of similar models on this GPU generation, the predicted step time is \
                 {}, and the predicted memory is {}.",
                error(step_time),
                error(memory)
            )?,
            None => write!(
                f,
                "These predictions are unvalidated: there is no published run on {name} to check them against."
            )?,
        }
        for note in &self.notes {
            write!(f, "\nNote: {note}.")?;
        }
        Ok(())
    }
}
