//! `trainctl drill`, which rehearses a launch, a stop and a resume, and prints how long each took.

use std::fmt;
use std::time::Duration;

use anyhow::Result;
use bytesize::ByteSize;

use super::logs;
use super::output::Format;
use super::project::Selection;
use super::terminal::Terminal;
use crate::config::HumanDuration;
use crate::ops::drill::{self, DrillReport, Options, Outcome};
use crate::text;

/// How long torchrun waits by default, after it gets a signal, before it kills its ranks.
const TORCHRUN_GRACE_SECONDS: f64 = 30.0;

#[derive(clap::Args)]
pub struct Args {
    /// The number of steps to train before the stop, and again after the resume
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u64).range(1..))]
    steps: u64,
    /// How long each of the two launches may take to train those steps
    #[arg(long, value_name = "DURATION", default_value = "1h")]
    timeout: HumanDuration,
    /// Keep the drill's checkpoints. By default they are deleted once the drill has passed
    #[arg(long)]
    keep: bool,
    /// Launch even if a job that trainctl did not launch is using this folder or the GPUs
    #[arg(long)]
    ignore_other_jobs: bool,
    #[command(flatten)]
    format: Format,
    /// Arguments to append to the config's `job.args`
    #[arg(last = true, value_name = "ARGS")]
    extra_args: Vec<String>,
}

pub fn run(selection: &Selection, args: &Args) -> Result<()> {
    let options = Options {
        steps: args.steps,
        timeout: args.timeout,
        keep_checkpoints: args.keep,
        ignore_other_jobs: args.ignore_other_jobs,
        extra_args: args.extra_args.clone(),
    };
    match drill::drill(selection, &options, &Terminal)? {
        Outcome::Passed(report) => args.format.print(&report),
        Outcome::Failed { store, error } => {
            logs::show_last_lines(&store);
            Err(error.context("the drill failed"))
        }
    }
}

impl fmt::Display for DrillReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let span = |seconds| text::format_duration(Duration::try_from_secs_f64(seconds).unwrap_or_default());
        let size = ByteSize(self.bytes);
        writeln!(f, "The drill passed: the job stopped with a verified checkpoint, and resumed from it.")?;
        writeln!(f, "  start   {} until training began", span(self.start_seconds))?;
        writeln!(f, "  save    {} from the signal, for {size} at step {}", span(self.save_seconds), self.step)?;
        writeln!(f, "  stop    {} until the job was gone", span(self.stop_seconds))?;
        write!(f, "  resume  {} until training began", span(self.resume_seconds))?;
        if self.save_seconds > TORCHRUN_GRACE_SECONDS {
            write!(
                f,
                "\nThat is more than the 30 s that torchrun allows by default: never signal torchrun to stop this job."
            )?;
        }
        Ok(())
    }
}
