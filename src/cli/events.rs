//! `trainctl events`

use anyhow::Result;

use super::output::{self, Format};
use super::project::{Project, Selection};
use crate::report::events;
use crate::store;

#[derive(clap::Args, Default)]
pub struct Args {
    /// Give each save, checksum and prune a line of its own
    #[arg(long)]
    all: bool,
    #[command(flatten)]
    format: Format,
}

pub fn run(selection: &Selection, args: &Args) -> Result<()> {
    let (store, view) = Project::find(selection)?.current()?;
    let mut entries = Vec::new();
    store::read_journal(&store, 0, |entry| entries.push(entry))?;
    if view.unsettled && !view.supervised {
        output::note("note: no supervisor is running, so the latest events are missing; see `trainctl status`");
    }
    let told = events::tell(&store, &entries);
    if args.format.json {
        return output::json(&told);
    }
    let print = |line: &events::Line| output::print(format_args!("{}  {}", output::local_time(line.at), line.text));
    events::lines(&told, !args.all).iter().try_for_each(print)
}
