//! `trainctl checkpoints`

mod list;
mod open;
mod verify;

use anyhow::Result;
use clap::Subcommand;

pub use open::{Access, Opened, open, with_progress};

use super::output;
use super::project::Selection;
use crate::checkpoint::pins;

#[derive(Subcommand)]
pub enum Command {
    /// Show every checkpoint and its health
    List(list::Args),
    /// Check the checkpoints, and exit 1 if any is damaged
    Verify(verify::Args),
    /// Keep a checkpoint from every prune
    Pin { step: u64 },
    /// Leave a checkpoint to the policy again
    Unpin { step: u64 },
}

pub fn run(selection: &Selection, command: &Command) -> Result<()> {
    match command {
        Command::List(args) => list::run(selection, args),
        Command::Verify(args) => verify::run(selection, args),
        Command::Pin { step } => {
            let manager = open(selection, Access::Write)?.manager;
            pins::pin(&manager.folder, *step)?
                .iter()
                .try_for_each(|path| output::print(format_args!("Pinned {}.", path.display())))?;
            manager
                .catalog()
                .ok()
                .and_then(|catalog| manager.upstream_retention(&catalog))
                .into_iter()
                .for_each(output::warn);
            Ok(())
        }
        Command::Unpin { step } => match pins::unpin(&open(selection, Access::Write)?.manager.folder, *step)? {
            true => output::print(format_args!("Unpinned step {step}.")),
            false => output::print(format_args!("Step {step} was not pinned.")),
        },
    }
}

pub fn list(selection: &Selection) -> Result<()> {
    list::run(selection, &list::Args::default())
}
