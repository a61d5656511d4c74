//! `trainctl prune`, which deletes checkpoints and prints what it deleted and what it kept.

use std::path::PathBuf;

use anyhow::{Result, bail};
use bytesize::ByteSize;

use super::output::{self, Format};
use super::project::Selection;
use super::terminal::Terminal;
use crate::ops::prune::{self, Options, PruneEntry};
use crate::text;

#[derive(clap::Args, Default)]
pub struct Args {
    /// Show which checkpoints would be deleted and why the others would be kept, and delete nothing
    #[arg(long)]
    dry_run: bool,
    /// Print only warnings and errors, as is suitable for cron
    #[arg(short, long, conflicts_with = "json")]
    quiet: bool,
    /// Delete the checkpoints that a launch or a rollback has set aside, instead of applying the policy
    #[arg(long)]
    set_aside: bool,
    /// Read the losses from this log, for a job that trainctl does not supervise
    #[arg(long, value_name = "FILE", conflicts_with = "set_aside")]
    log: Option<PathBuf>,
    #[command(flatten)]
    format: Format,
}

impl Args {
    /// The arguments of `trainctl prune --dry-run`.
    pub fn dry_run() -> Self {
        Self { dry_run: true, ..Self::default() }
    }
}

pub fn run(selection: &Selection, args: &Args) -> Result<()> {
    let options =
        Options { dry_run: args.dry_run, quiet: args.quiet, set_aside: args.set_aside, log: args.log.clone() };
    let outcome = prune::prune(selection, &options, &Terminal)?;
    if args.format.json {
        output::json(&outcome.entries)?;
    } else if !args.quiet {
        if args.dry_run && !outcome.entries.is_empty() {
            output::table([">STEP", "ACTION", ">SIZE", "REASON"], outcome.entries.iter().map(table_row))?;
        }
        output::print(summary(&outcome.entries, args))?;
    }
    if let Some(note) = outcome.note {
        output::note(note);
    }
    for warning in &outcome.warnings {
        output::warn(warning);
    }
    if let Some(error) = outcome.error {
        bail!(error);
    }
    Ok(())
}

fn table_row(entry: &PruneEntry) -> [String; 4] {
    let action = if entry.keep { "keep" } else { "remove" };
    [entry.step.to_string(), action.to_owned(), ByteSize(entry.bytes).to_string(), entry.reason.clone()]
}

fn summary(entries: &[PruneEntry], args: &Args) -> String {
    let (kept, deleted): (Vec<&PruneEntry>, Vec<&PruneEntry>) = entries.iter().partition(|entry| entry.keep);
    let deleted_steps: Vec<u64> = deleted.iter().map(|entry| entry.step).collect();
    let removed = if deleted.is_empty() {
        "nothing".to_owned()
    } else {
        format!("{} ({})", text::format_steps(&deleted_steps), total_size(&deleted))
    };
    let among = if args.set_aside { " of what was set aside" } else { "" };
    let (remove, keep) = if args.dry_run { ("Would remove", "keep") } else { ("Removed", "kept") };
    let count = text::pluralize(kept.len() as u64, "checkpoint");
    format!("{remove} {removed}{among}, and {keep} {count} ({}).", total_size(&kept))
}

fn total_size(entries: &[&PruneEntry]) -> ByteSize {
    ByteSize(entries.iter().map(|entry| entry.bytes).fold(0, u64::saturating_add))
}
