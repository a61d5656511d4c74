//! `trainctl plan`

use std::fmt;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::Result;
use bytesize::ByteSize;
use serde::Serialize;

use super::output::{self, Format};
use super::project::{self, Project, Selection};
use crate::error::Refusal;
use crate::planner::{Error, Estimate, GIB, Hardware, Layout, Model, Workload, rows};
use crate::prelaunch::layout::{self, Question};
use crate::sys::text_file;
use crate::{config, text};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    plan: config::PlanConfig,
    /// How many layouts to show
    #[arg(long, value_name = "N", default_value = "5", value_parser = clap::value_parser!(u16).range(1..))]
    top: u16,
    /// Overrides for train.json, as msadvisor takes them
    #[arg(short = 'p', value_name = "KEY=VALUE;...")]
    parameters: Vec<String>,
    /// For scripts/plan-accuracy
    #[arg(long, hide = true)]
    rows: Option<PathBuf>,
    #[command(flatten)]
    format: Format,
}

#[derive(Serialize)]
struct Answer {
    model: Model,
    parameters: f64,
    checkpoint_bytes: f64,
    hardware: Hardware,
    devices: u64,
    global_batch: u64,
    sequence_length: u64,
    /// Null where the prediction is unvalidated.
    error_percent: Option<Error>,
    /// The one that was asked about.
    given: Option<Choice>,
    /// Those that fit, quickest first. After a given one that does not, the nearest that does.
    layouts: Vec<Choice>,
    problems: Vec<String>,
    notes: Vec<String>,
}

#[derive(Serialize)]
struct Choice {
    #[serde(flatten)]
    estimate: Estimate,
    days: Option<f64>,
    overrides: Vec<String>,
}

pub fn run(selection: &Selection, args: &Args) -> Result<ExitCode> {
    if let Some(path) = &args.rows {
        return predict(path);
    }
    // A model that is named needs no run, and takes nothing from one that happens to be near.
    let is_alone = args.plan.model.is_some() && selection.config.is_none();
    let project = if is_alone { None } else { Project::find_if_any(selection)? };
    let mut config = project.map(|project| project::load(&project.config_path, &selection.overrides)).transpose()?;
    config.iter_mut().try_for_each(project::read_hostfile)?;
    let question = layout::question(&args.plan, config.as_ref(), &args.parameters).map_err(Refusal::Usage)?;
    let given = args.plan.layout.as_deref().or_else(|| config.as_ref()?.plan.as_ref()?.layout.as_deref());
    let given = given.map(str::parse::<Layout>).transpose().map_err(Refusal::Usage)?;
    let of_the_run = config
        .and_then(|config| config.plan.and_then(|plan| plan.tokens).or(config.data.and_then(|data| data.train_tokens)));
    let answer =
        Answer::of(question, given, args.plan.tokens.or(of_the_run).map(|count| count.0 as f64), args.top.into());
    args.format.print(&answer)?;
    Ok(if answer.problems.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn predict(path: &Path) -> Result<ExitCode> {
    let read = text_file::read(path).and_then(|text| rows::read(&text));
    let (mut out, mut code) = (csv::Writer::from_writer(std::io::stdout()), ExitCode::SUCCESS);
    let rows = read.map_err(|why| Refusal::Usage(format!("{}: {why}", path.display())))?;
    out.write_record(["id", "predicted"])?;
    for row in rows {
        let predicted = row.predict().map(|value| format!("{value:.6}")).unwrap_or_else(|why| {
            output::warn(format_args!("row {}: {why}", row.text("id")));
            code = ExitCode::FAILURE;
            String::new()
        });
        out.write_record([row.text("id"), &predicted])?;
    }
    output::written(out.flush()).map(|()| code)
}

impl Answer {
    fn of(
        Question { job, shardings, notes }: Question,
        given: Option<Layout>,
        tokens: Option<f64>,
        top: usize,
    ) -> Self {
        let choice = |estimate: Estimate| Choice {
            days: tokens.map(|tokens| tokens / estimate.tokens_per_second / 86_400.0),
            overrides: job.overrides(&estimate.layout),
            estimate,
        };
        let broken = given.iter().flat_map(|layout| job.broken_rules(layout));
        let mut problems: Vec<String> = broken.map(|(_, why)| format!("It cannot divide: {why}.")).collect();
        let estimate = given.filter(|_| problems.is_empty()).map(|layout| job.estimate(&layout));
        problems.extend(
            estimate.iter().filter(|it| !it.fits).map(|it| format!("It does not fit: it {}.", shortfall(&job, it))),
        );
        let is_settled = given.is_some() && problems.is_empty();
        let layouts = match &given {
            None => job.search(shardings),
            Some(layout) => Vec::from_iter((!is_settled).then(|| job.nearest(layout, shardings)).flatten()),
        };
        if layouts.is_empty() && !is_settled {
            problems.push(match job.smallest(shardings) {
                Some(least) => {
                    format!("Nothing fits. The smallest layout, {}, {}.", least.layout, shortfall(&job, &least))
                }
                None => {
                    let broken = job.broken_rules(&Layout::default()).into_iter().map(|(_, why)| why);
                    format!(
                        "No layout divides, and with data parallelism alone, {}.",
                        broken.collect::<Vec<_>>().join("; ")
                    )
                }
            });
            problems.extend(
                job.devices_that_would_do(shardings).map(|devices| format!("One would fit on {devices} devices.")),
            );
        }
        Self {
            given: estimate.map(choice),
            layouts: layouts.into_iter().take(top).map(choice).collect(),
            parameters: job.model.parameters(),
            checkpoint_bytes: job.checkpoint_bytes(),
            error_percent: job.hardware.error(job.model.experts.is_some()),
            model: job.model,
            hardware: job.hardware,
            devices: job.devices,
            global_batch: job.global_batch,
            sequence_length: job.sequence_length,
            problems,
            notes,
        }
    }
}

fn shortfall(job: &Workload, Estimate { memory_bytes: memory, .. }: &Estimate) -> String {
    let states = memory.weights + memory.gradients + memory.optimizer;
    let most = if states > memory.activations + memory.temporary {
        "weights and their optimizer"
    } else {
        "activations and logits"
    };
    let (needed, has) = (memory.total / GIB, job.hardware.memory_gib);
    format!("needs {needed:.1} GiB, {:.1} more than a device has, mostly for {most}", needed - has)
}

impl Choice {
    fn cells(&self) -> [String; 13] {
        let Estimate { layout, data_parallel, memory_bytes, step_seconds, tokens_per_second, .. } = &self.estimate;
        let [tp, pp, vpp, cp, ep, dp, micro_batch] =
            [layout.tp, layout.pp, layout.vpp, layout.cp, layout.ep, *data_parallel, layout.micro_batch]
                .map(|count| count.to_string());
        let [step, tokens, days] = [Some(step_seconds.total), Some(*tokens_per_second), self.days]
            .map(|it| it.map_or("-".to_owned(), text::figure));
        let [recompute, sharding] = layout.words();
        [
            tp,
            pp,
            vpp,
            cp,
            ep,
            dp,
            micro_batch,
            recompute,
            format!("{:.1}", memory_bytes.total / GIB),
            step,
            tokens,
            days,
            sharding,
        ]
    }
}

impl fmt::Display for Choice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Estimate { layout, memory_bytes: memory, step_seconds: time, .. } = &self.estimate;
        let [weights, gradients, optimizer, activations, temporary, overhead] =
            [memory.weights, memory.gradients, memory.optimizer, memory.activations, memory.temporary, memory.overhead]
                .map(|bytes| bytes / GIB);
        let [compute, communication, bubble] = [time.compute, time.communication, time.bubble].map(text::figure);
        writeln!(f, "{layout}")?;
        write!(f, "  memory  weights {weights:.1}, gradients {gradients:.1}, optimizer {optimizer:.1}, ")?;
        writeln!(f, "activations {activations:.1}, temporary {temporary:.1}, overhead {overhead:.1} GiB")?;
        writeln!(f, "  step    compute {compute}, communication {communication}, bubble {bubble} s")
    }
}

impl fmt::Display for Answer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { devices, global_batch, sequence_length, hardware: Hardware { name, memory_gib, .. }, .. } = self;
        let size = format!("{:.0}", self.checkpoint_bytes).parse().map_or(ByteSize(u64::MAX), ByteSize);
        writeln!(f, "{} parameters, and {size} for a checkpoint", text::figure(self.parameters).replace('G', "B"))?;
        writeln!(
            f,
            "{devices} × {name} of {memory_gib} GiB, {global_batch} sequences of {sequence_length} tokens a step\n"
        )?;
        let all = || self.given.iter().chain(&self.layouts);
        if all().next().is_some() {
            let headings = [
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
            writeln!(f, "{}\n", output::tabulate(headings, all().map(Choice::cells)))?;
        }
        all().try_for_each(|choice| writeln!(f, "{choice}"))?;
        self.problems.iter().try_for_each(|problem| writeln!(f, "{problem}"))?;
        if let Some(best) = all().find(|choice| choice.estimate.fits) {
            let which = match (&self.given, self.problems.is_empty()) {
                (Some(_), true) => "It fits.",
                (_, true) => "The quickest is the first.",
                (_, false) => &format!("The nearest that fits is {}.", best.estimate.layout),
            };
            let lines: Vec<String> = best.overrides.chunks(2).map(text::shell_line).collect();
            writeln!(f, "{which} For Megatron-Bridge:\n  {}\n", lines.join(" \\\n  "))?;
        }
        let error = |percent: Option<f64>| {
            percent.map_or("unvalidated".to_owned(), |percent| format!("off by {percent}% on average"))
        };
        match self.error_percent {
            Some(Error { step_time, memory }) => write!(
                f,
                "Against published runs of such models on such devices, step time is {}, and memory {}.",
                error(step_time),
                error(memory)
            )?,
            None => {
                write!(f, "These predictions are unvalidated: no published run on {name} was there to check them.")?
            }
        }
        self.notes.iter().try_for_each(|note| write!(f, "\nNote: {note}."))
    }
}
