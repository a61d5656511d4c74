//! `trainctl rollback`, which changes the checkpoint from which the run resumes.

use std::fmt;

use anyhow::Result;

use super::output::Format;
use super::project::Selection;
use super::terminal::Terminal;
use crate::domain::steering::{StepRange, describe_dropped, describe_ranges};
use crate::ops::rollback::{self, Direction, Options, RollbackReport};
use crate::text;

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("direction").required(true))]
pub struct Args {
    /// The step to resume from. The checkpoints after it are set aside
    #[arg(long, value_name = "STEP", group = "direction")]
    to: Option<u64>,
    /// Skip these steps once the run resumes, as in 1200-1250
    #[arg(long, value_name = "FIRST-LAST", conflicts_with = "undo")]
    skip: Option<StepRange>,
    /// Put back a group of checkpoints that was set aside. `trainctl checkpoints list --set-aside` shows the groups'
    /// numbers [default: what the last rollback or `start --fresh` set aside]
    #[arg(long, value_name = "BATCH", group = "direction")]
    undo: Option<Option<u64>>,
    /// Go ahead even if a job that trainctl did not launch is using this folder
    #[arg(long)]
    ignore_other_jobs: bool,
    #[command(flatten)]
    format: Format,
}

pub fn run(selection: &Selection, args: &Args) -> Result<()> {
    let direction = match args.to {
        Some(step) => Direction::ToStep(step),
        None => Direction::Undo(args.undo.flatten()),
    };
    let options = Options { direction, skip: args.skip, ignore_other_jobs: args.ignore_other_jobs };
    args.format.print(&rollback::rollback(selection, &options, &Terminal)?)
}

impl fmt::Display for RollbackReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if !self.put_back.is_empty() {
            write!(f, "Put back {}. ", text::format_steps(&self.put_back))?;
        }
        if !self.set_aside.is_empty() {
            write!(f, "Set aside {}. ", text::format_steps(&self.set_aside))?;
        }
        match self.step {
            Some(step) => write!(f, "`trainctl start` resumes from step {step}.")?,
            None => write!(f, "The run has no good checkpoint of its own.")?,
        }
        if !self.skips.is_empty() {
            write!(f, " It will skip {}.", describe_ranges(&self.skips))?;
        }
        if !self.dropped_rates.is_empty() {
            write!(f, "\nThis has {}.", describe_dropped(&self.dropped_rates))?;
        }
        if self.batch.is_some() {
            write!(
                f,
                "\n`trainctl rollback --undo` reverses this, until `trainctl prune --set-aside` reclaims the space."
            )?;
        }
        Ok(())
    }
}
