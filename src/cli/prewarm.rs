//! `trainctl prewarm`, which builds caches and prints a line about each.

use anyhow::Result;

use super::console::Console;
use super::output::{self, Format};
use super::project::Selection;
use crate::config::PrewarmKind;
use crate::ops::prepare::{self, PrewarmOptions};

#[derive(clap::Args)]
pub struct Args {
    /// Run only the entries of these kinds [default: all]
    #[arg(value_enum, value_name = "KIND")]
    kinds: Vec<PrewarmKind>,
    /// Build the caches again even if they are up to date. An old cache is replaced only once the new one is complete
    #[arg(long)]
    rebuild: bool,
    #[command(flatten)]
    format: Format,
    /// Arguments to append to the config's `job.args`
    #[arg(last = true, value_name = "ARGS")]
    extra_args: Vec<String>,
}

pub fn run(selection: &Selection, args: &Args) -> Result<()> {
    let options = PrewarmOptions {
        kinds: args.kinds.clone(),
        rebuild: args.rebuild,
        skip_if_none_match: !args.format.json,
        extra_args: args.extra_args.clone(),
    };
    let console = Console::catching_signals()?;
    let results = prepare::prewarm(selection, &options, &console)?;
    console.clear();
    if args.format.json {
        return output::json(&results);
    }
    if results.is_empty() {
        return output::print("The config has no matching [[prewarm]].");
    }
    for result in &results {
        output::print(&result.summary)?;
    }
    Ok(())
}
