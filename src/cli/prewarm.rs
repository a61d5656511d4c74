//! `trainctl prewarm`

use anyhow::Result;

use super::before_launch;
use super::console::Console;
use super::output::{self, Format};
use super::project::Selection;
use crate::config::PrewarmKind;
use crate::prelaunch::Warmed;

#[derive(clap::Args)]
pub struct Args {
    /// Only those of these kinds
    #[arg(value_enum, value_name = "KIND")]
    kinds: Vec<PrewarmKind>,
    /// Build the caches anew, and only then put them in place of the old
    #[arg(long)]
    rebuild: bool,
    #[command(flatten)]
    format: Format,
    /// Added to the job's arguments
    #[arg(last = true, value_name = "ARGS")]
    extra_args: Vec<String>,
}

pub fn run(selection: &Selection, args: &Args) -> Result<()> {
    let (console, opened) = (Console::catching_signals()?, before_launch::open(selection, &args.extra_args)?);
    let config = &opened.snapshot.config;
    let mut chosen = config.prewarm.clone();
    chosen.retain(|prewarm| args.kinds.is_empty() || args.kinds.contains(&prewarm.kind));
    if chosen.is_empty() && !args.format.json {
        return output::print("The config has no such [[prewarm]].");
    }
    let runs_tasks = config.is_remote()
        || !config.prepare.is_empty()
        || chosen.iter().any(|prewarm| prewarm.kind != PrewarmKind::PageCache);
    let mut opened = opened.for_work(&console, runs_tasks)?;
    let (setup, snapshot) = opened.setup(&console);
    setup.prepare(snapshot, None)?;
    let warmed =
        chosen.iter().map(|prewarm| setup.prewarm(snapshot, prewarm, args.rebuild)).collect::<Result<Vec<Warmed>>>()?;
    console.clear();
    if args.format.json { output::json(&warmed) } else { warmed.iter().try_for_each(|one| output::print(&one.summary)) }
}
