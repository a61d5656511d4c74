//! `trainctl checkpoints verify`, which prints the table of checkpoints and fails if any is damaged.

use anyhow::{Result, bail};

use super::list;
use crate::checkpoint::checksums::HashMode;
use crate::cli::output::Format;
use crate::cli::project::Selection;
use crate::cli::terminal::Terminal;
use crate::ops::verify::{self, Options};

#[derive(clap::Args)]
pub struct Args {
    /// The steps whose checkpoints to check [default: all]
    #[arg(value_name = "STEP")]
    steps: Vec<u64>,
    /// Also compare every byte with the recorded checksums, and record checksums where there are none
    #[arg(long)]
    deep: bool,
    /// Record new checksums for these steps. Use this after you have edited a checkpoint on purpose
    #[arg(long, requires = "steps")]
    accept: bool,
    #[command(flatten)]
    format: Format,
}

pub fn run(selection: &Selection, args: &Args) -> Result<()> {
    let checksums = if args.accept { Some(HashMode::Replace) } else { args.deep.then_some(HashMode::Compare) };
    let outcome = verify::verify(selection, &Options { steps: args.steps.clone(), checksums }, &Terminal)?;
    list::print(&outcome.checkpoints.manager, &outcome.catalog, &outcome.summaries, &args.format)?;
    if !outcome.problems.is_empty() {
        bail!(outcome.problems.join("\n"));
    }
    Ok(())
}
