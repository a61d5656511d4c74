//! `trainctl prepare`, which gets the data ready and prints a table of it.

use anyhow::Result;
use serde_json::json;

use super::console::Console;
use super::manifest_table;
use super::output::{self, Format};
use super::project::Selection;
use crate::data::prepare::WorkShare;
use crate::ops::prepare::{self, PrepareOptions, PrepareOutcome};

#[derive(clap::Args, Default)]
pub struct Args {
    /// Tokenize only share I of N, so that N machines can split the work. Number the shares from 0 or from 1. The last
    /// to finish writes the manifest
    #[arg(long, value_name = "I/N")]
    shard: Option<WorkShare>,
    /// The number of threads that tokenize [default: data.workers, or one for each core]
    #[arg(long, value_parser = clap::value_parser!(u16).range(1..))]
    workers: Option<u16>,
    /// Run the downloads and the preparation commands, but tokenize nothing
    #[arg(long, conflicts_with = "shard")]
    steps_only: bool,
    /// Afterwards, delete the shards and index caches that no config uses any more. This cannot see a job on another
    /// host that still reads them
    #[arg(long, conflicts_with_all = ["shard", "steps_only"])]
    clean: bool,
    #[command(flatten)]
    format: Format,
}

pub fn run(selection: &Selection, args: &Args) -> Result<()> {
    let options = PrepareOptions {
        shard: args.shard,
        workers: args.workers.map(usize::from),
        commands_only: args.steps_only,
        clean: args.clean,
    };
    let console = Console::catching_signals()?;
    let outcome = prepare::prepare(selection, &options, &console)?;
    console.clear();
    if args.format.json {
        return print_json(&outcome);
    }
    match &outcome.manifest {
        Some(manifest) => output::print(manifest_table::render(manifest)),
        None if outcome.is_complete => output::print("Everything is up to date, and there is no [data] to convert."),
        None => output::print("This share is done. The last share to finish writes the manifest."),
    }
}

/// Prints the manifest's fields, if there is a manifest, and two more.
fn print_json(outcome: &PrepareOutcome) -> Result<()> {
    let mut report = match &outcome.manifest {
        Some(manifest) => serde_json::to_value(manifest)?,
        None => json!({}),
    };
    report["converted_files"] = outcome.converted_files.into();
    report["complete"] = outcome.is_complete.into();
    output::json(&report)
}
