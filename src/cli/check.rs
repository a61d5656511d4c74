//! `trainctl check`

use std::fmt;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use serde::Serialize;

use super::before_launch;
use super::console::Console;
use super::output::Format;
use super::project::Selection;
use crate::prelaunch::DryRun;
use crate::prelaunch::checks::{self, Findings};
use crate::progress_sink::ProgressSink;
use crate::text;

const DATASETS_SHOWN: usize = 12;

#[derive(clap::Args)]
pub struct Args {
    /// Also run the script up to pretrain(), as one rank with no GPU, and show what it would do
    #[arg(long)]
    recipe: bool,
    /// Only warn of other jobs in this folder or on the GPUs
    #[arg(long)]
    ignore_other_jobs: bool,
    #[command(flatten)]
    format: Format,
    /// Added to the job's arguments
    #[arg(last = true, value_name = "ARGS")]
    extra_args: Vec<String>,
}

#[derive(Serialize)]
struct Report {
    ok: bool,
    problems: Vec<String>,
    warnings: Vec<String>,
    bridge_version: Option<String>,
    recipe: Option<DryRun>,
}

pub fn run(selection: &Selection, args: &Args) -> Result<ExitCode> {
    let (console, mut opened) = (Console::catching_signals()?, before_launch::open(selection, &args.extra_args)?);
    let (setup, snapshot) = opened.setup(&console);
    let mut findings = Findings::default();
    // A dry run is for the very time when the GPUs are somebody's.
    let beside_others = args.ignore_other_jobs || args.recipe;
    let others = checks::find_other_jobs(setup.store, &snapshot.config).into_iter().filter(|_| setup.live.is_none());
    if beside_others { &mut findings.warnings } else { &mut findings.problems }.extend(others);
    let bridge_version = setup.check(snapshot, beside_others, &mut findings);
    let recipe =
        (args.recipe && checks::can_run_a_task(snapshot)).then(|| setup.rehearse(snapshot, &mut findings)).flatten();
    console.check_cancelled()?;
    console.clear();
    let Findings { problems, warnings } = findings;
    let report = Report { ok: problems.is_empty(), problems, warnings, bridge_version, recipe };
    args.format.print(&report)?;
    Ok(if report.ok { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.bridge_version.iter().try_for_each(|version| writeln!(f, "Megatron-Bridge {version}"))?;
        if let Some(recipe) = &self.recipe {
            let folder = |folder: &Option<PathBuf>| {
                folder.as_ref().map_or("none".to_owned(), |folder| folder.display().to_string())
            };
            let every =
                recipe.save_interval.map(|steps| format!(", every {}", text::count(steps, "step"))).unwrap_or_default();
            writeln!(f, "The recipe reached pretrain().")?;
            writeln!(f, "  stop handler  {}", if recipe.handler { &recipe.signal } else { "off" })?;
            writeln!(f, "  saves to      {}{every}", folder(&recipe.save))?;
            writeln!(f, "  loads from    {}", folder(&recipe.load))?;
            writeln!(f, "  index cache   {}", folder(&recipe.cache))?;
            for dataset in recipe.data.iter().take(DATASETS_SHOWN) {
                let weight = dataset.weight.map(|weight| format!(" (weight {weight})")).unwrap_or_default();
                writeln!(f, "  {:<14}{}{weight}", format!("{} data", dataset.split), dataset.prefix.display())?;
            }
            if recipe.data.len() > DATASETS_SHOWN {
                writeln!(f, "  and {} more, which --json lists", recipe.data.len() - DATASETS_SHOWN)?;
            }
        }
        self.warnings.iter().try_for_each(|warning| writeln!(f, "warning: {warning}"))?;
        self.problems.iter().try_for_each(|problem| writeln!(f, "problem: {problem}"))?;
        match self.problems.len() {
            0 => write!(f, "Nothing stands in the way of a launch."),
            count => write!(f, "Found {}.", text::count(count as u64, "problem")),
        }
    }
}
