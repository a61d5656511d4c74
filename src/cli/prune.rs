//! `trainctl prune`

use std::path::PathBuf;

use anyhow::{Context, Result, bail};
use bytesize::ByteSize;
use serde::Serialize;

use super::checkpoints::{self, Access, Opened};
use super::output::{self, Format};
use super::project::Selection;
use crate::checkpoint::prune;
use crate::checkpoint::reclaim::{self, Kept};
use crate::control::client;
use crate::domain::health::Health;
use crate::domain::retention::Reason;
use crate::sys::user;
use crate::text;

#[derive(clap::Args, Default)]
pub struct Args {
    /// Say what would go and why each of the others stays, and change nothing
    #[arg(long)]
    dry_run: bool,
    /// Print nothing unless something is wrong
    #[arg(short, long, conflicts_with = "json")]
    quiet: bool,
    /// Delete what a launch or a rollback has set aside, instead of applying the policy
    #[arg(long)]
    set_aside: bool,
    /// The output of a job that trainctl does not watch, for its losses
    #[arg(long, value_name = "FILE", conflicts_with = "set_aside")]
    log: Option<PathBuf>,
    #[command(flatten)]
    format: Format,
}

impl Args {
    pub fn dry_run() -> Self {
        Self { dry_run: true, ..Self::default() }
    }
}

#[derive(Serialize)]
struct Row {
    step: u64,
    path: PathBuf,
    bytes: u64,
    /// Not known of what is set aside.
    health: Option<Health>,
    keep: bool,
    reasons: Vec<Reason>,
    reason: String,
}

impl Row {
    fn new(step: u64, path: PathBuf, bytes: u64, keep: bool, reasons: Vec<Reason>) -> Self {
        let reason = reasons.iter().map(Reason::to_string).collect::<Vec<_>>().join("; ");
        Self { step, path, bytes, health: None, keep, reasons, reason }
    }
}

pub fn run(selection: &Selection, args: &Args) -> Result<()> {
    let mut opened = checkpoints::open(selection, if args.dry_run { Access::Read } else { Access::Write })?;
    if !args.quiet {
        opened.note_a_move();
    }
    if let Some(log) = &args.log {
        let unreadable = || format!("cannot read {}; correct --log", log.display());
        std::fs::File::open(log).with_context(unreadable)?;
        opened.manager.activity.logs = vec![log.canonicalize().with_context(unreadable)?];
    }
    if args.set_aside { reclaim(&opened, args) } else { apply_policy(&opened, args) }
}

fn apply_policy(opened: &Opened, args: &Args) -> Result<()> {
    let manager = &opened.manager;
    let pruned = match args.dry_run {
        true => prune::dry_run(&manager.folder, &manager.activity, &manager.config.checkpoints)?,
        false => checkpoints::with_progress(true, args.quiet, |hash_options| manager.prune(hash_options))?,
    };
    let rows = pruned.catalog.entries.iter().zip(&pruned.decisions).map(|(entry, decision)| Row {
        health: Some(entry.facts.health),
        ..Row::new(
            entry.found.step,
            entry.found.path.clone(),
            entry.facts.bytes,
            decision.keep,
            decision.reasons.clone(),
        )
    });
    show(opened, &rows.collect::<Vec<_>>(), args)?;
    if !manager.config.checkpoints.prunes() && !args.quiet {
        output::note(match opened.view.phase().is_active() {
            true => {
                "note: the run was started with no keep_* key; once the file has one, `trainctl restart` applies it"
            }
            false => "note: nothing is pruned without a keep_* key; add one under [checkpoints]",
        });
    }
    manager.warnings(&pruned).into_iter().for_each(output::warn);
    let gap = pruned.catalog.gap().filter(|_| manager.folder.is_on_a_network());
    gap.into_iter().for_each(output::warn);
    let errors: Vec<String> =
        pruned.errors.iter().map(|error| format!("{error:#}")).chain(opened.missing(&pruned.catalog)).collect();
    match errors.as_slice() {
        [] => Ok(()),
        [error] => bail!("{error}"),
        [error, more @ ..] => bail!("{error}\n({} more could not be removed either)", more.len()),
    }
}

fn reclaim(opened: &Opened, args: &Args) -> Result<()> {
    let manager = &opened.manager;
    let reclaimed = checkpoints::with_progress(true, args.quiet, |hash_options| {
        reclaim::reclaim(&manager.folder, &manager.activity, (!args.dry_run).then_some(hash_options))
    })?;
    let rows = reclaimed.iter().map(|one| {
        let reason = match one.kept {
            Some(Kept::Pinned) => Reason::Pinned,
            Some(Kept::NoOtherGoodOne) => Reason::NoGoodOneIsNewer,
            None => Reason::SetAside,
        };
        Row::new(one.item.step, one.batch.path_of(&one.item), one.item.bytes, one.kept.is_some(), vec![reason])
    });
    show(opened, &rows.collect::<Vec<_>>(), args)?;
    match reclaimed.iter().find(|one| one.kept == Some(Kept::NoOtherGoodOne)) {
        Some(one) => bail!(
            "{} has no good checkpoint, so those set aside may be the last. Run this again after the next save, or \
             delete {} yourself",
            manager.folder.dir.display(),
            one.batch.path.display()
        ),
        None => Ok(()),
    }
}

fn show(opened: &Opened, rows: &[Row], args: &Args) -> Result<()> {
    for row in rows.iter().filter(|row| !row.keep && !args.dry_run && !row.path.exists()) {
        client::add_to_the_log(&opened.store, &format!("`prune` by {} removed {}", user::caller(), row.path.display()));
    }
    if args.format.json {
        return output::json(&rows);
    }
    if args.quiet {
        return Ok(());
    }
    let (kept, gone): (Vec<&Row>, Vec<&Row>) = rows.iter().partition(|row| row.keep);
    let action = |row: &Row| if row.keep { "keep" } else { "remove" };
    let cells =
        |row: &Row| [row.step.to_string(), action(row).to_owned(), ByteSize(row.bytes).to_string(), row.reason.clone()];
    if args.dry_run && !rows.is_empty() {
        output::table([">STEP", "ACTION", ">SIZE", "REASON"], rows.iter().map(cells))?;
    }
    let size = |rows: &[&Row]| ByteSize(rows.iter().map(|row| row.bytes).fold(0, u64::saturating_add));
    let removed = match gone.iter().map(|row| row.step).collect::<Vec<_>>().as_slice() {
        [] => "nothing".to_owned(),
        steps => format!("{} ({})", text::steps(steps), size(&gone)),
    };
    let among = if args.set_aside { " of what was set aside" } else { "" };
    let (remove, keep) = if args.dry_run { ("Would remove", "keep") } else { ("Removed", "kept") };
    output::print(format_args!(
        "{remove} {removed}{among}, and {keep} {} ({}).",
        text::count(kept.len() as u64, "checkpoint"),
        size(&kept)
    ))
}
