//! `trainctl install`, which writes the run's systemd units and prints the command that enables them.

use std::path::PathBuf;

use anyhow::Result;

use super::output;
use super::project::Selection;
use super::terminal::Terminal;
use crate::ops::install::{self, Options};
use crate::text;

#[derive(clap::Args)]
pub struct Args {
    /// Prune from cron, every ten minutes, instead of from a systemd timer
    #[arg(long)]
    cron: bool,
    /// Install for your own systemd, which needs no root. A shutdown may then cut the job's save short
    #[arg(long, conflicts_with = "cron")]
    user: bool,
    /// Write the files below this folder, so that you can review them or copy them elsewhere
    #[arg(long, value_name = "FOLDER", default_value = "/")]
    root: PathBuf,
}

pub fn run(selection: &Selection, args: &Args) -> Result<()> {
    let options = Options { cron: args.cron, user: args.user, root: args.root.clone() };
    let units = install::install(selection, &options, &Terminal)?;
    let enable = if args.user { "systemctl --user enable --now" } else { "sudo systemctl enable --no-reload --now" };
    output::print(format_args!("{enable} {}", text::shell_line(&units)))
}
