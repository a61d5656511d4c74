//! `trainctl restart`, which stops the job with a checkpoint and resumes it with the current config.

use std::process::ExitCode;

use anyhow::Result;

use super::output;
use super::project::Selection;
use super::stop::StopArgs;
use super::terminal::Terminal;
use crate::control::RunView;
use crate::ops::restart::{self, Options, Outcome};
use crate::ops::start;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    stop: StopArgs,
    /// Drop the ARGS that earlier `start` and `restart` commands appended. By default they are kept
    #[arg(long)]
    drop_args: bool,
    /// Stop the job without first trying the new recipe, and even if its settings do not suit the checkpoint
    #[arg(long)]
    no_trial: bool,
    /// Arguments to append to the config's `job.args`, after those that the run was started with
    #[arg(last = true, value_name = "ARGS")]
    extra_args: Vec<String>,
}

pub fn run(selection: &Selection, args: &Args) -> Result<ExitCode> {
    let options = Options {
        stop: args.stop.options(),
        drop_args: args.drop_args,
        no_trial: args.no_trial,
        extra_args: args.extra_args.clone(),
    };
    let Outcome { store, receipt, launch } = restart::restart(selection, &options, &Terminal)?;
    let format = &args.stop.format;
    format.print(&receipt)?;
    if let Some(launch) = launch {
        let message = start::describe_reply(&store, &launch, &RunView::of(&store)?)?;
        if format.json {
            output::note(message);
        } else {
            output::print(message)?;
        }
    }
    Ok(output::exit_code(receipt.is_success()))
}
