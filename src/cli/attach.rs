//! `trainctl attach`, which starts watching a job that something else launched, and prints its status.

use std::path::PathBuf;

use anyhow::Result;

use super::output::Format;
use super::project::Selection;
use super::status::Status;
use super::terminal::Terminal;
use crate::ops::attach::{self, Options};
use crate::runtime::attached::AttachTarget;

#[derive(clap::Args)]
pub struct Args {
    /// The Docker container in which the job runs [default: find the job that uses this folder]
    #[arg(long, value_name = "NAME", conflicts_with = "pid")]
    container: Option<String>,
    /// The id of any of the job's processes: its launch script, torchrun or a rank
    #[arg(long)]
    pid: Option<u32>,
    /// The file that receives the job's output [default: found from the job's processes]
    #[arg(long, value_name = "FILE")]
    log: Option<PathBuf>,
    #[command(flatten)]
    format: Format,
}

pub fn run(selection: &Selection, args: &Args) -> Result<()> {
    let target = match (&args.container, args.pid) {
        (Some(name), _) => AttachTarget::Container(name.clone()),
        (None, Some(pid)) => AttachTarget::Pid(pid),
        (None, None) => AttachTarget::Here,
    };
    let view = attach::attach(selection, &Options { target, log: args.log.clone() }, &Terminal)?;
    Status::of(&view, None).print(&args.format)
}
