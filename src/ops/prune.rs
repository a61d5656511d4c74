//! Deletes checkpoints: those that the retention policy does not keep, or those that have been set aside.

use std::path::PathBuf;

use anyhow::{Context, Result};
use serde::Serialize;

use super::Frontend;
use super::checkpoints::{Access, RunCheckpoints, with_hash_progress};
use super::project::Selection;
use crate::checkpoint::reclaim::{self, KeptBecause};
use crate::checkpoint::{HashOptions, prune};
use crate::control::client;
use crate::domain::health::Health;
use crate::domain::retention::Reason;
use crate::store::Store;
use crate::sys::user;

/// The options of `trainctl prune`.
pub struct Options {
    /// Decides what to delete, and deletes nothing.
    pub dry_run: bool,
    /// Reports no progress and no notes.
    pub quiet: bool,
    /// Deletes the checkpoints that have been set aside, instead of applying the retention policy.
    pub set_aside: bool,
    /// The log of a job that trainctl does not supervise, from which the losses are read.
    pub log: Option<PathBuf>,
}

/// The result of a prune. Some checkpoints may have been deleted even if there is an `error`.
#[derive(Default)]
pub struct Outcome {
    pub entries: Vec<PruneEntry>,
    /// Explains why nothing is pruned, if the config has no retention policy.
    pub note: Option<&'static str>,
    pub warnings: Vec<String>,
    /// Why the prune did not fully succeed.
    pub error: Option<String>,
}

/// What was decided for one checkpoint. `prune --json` prints it.
#[derive(Serialize)]
pub struct PruneEntry {
    pub step: u64,
    pub path: PathBuf,
    pub bytes: u64,
    /// `None` for a checkpoint that has been set aside.
    pub health: Option<Health>,
    pub keep: bool,
    pub reasons: Vec<Reason>,
    /// `reasons` as text.
    pub reason: String,
}

pub fn prune(selection: &Selection, options: &Options, frontend: &dyn Frontend) -> Result<Outcome> {
    let access = if options.dry_run { Access::Read } else { Access::Write };
    let mut checkpoints = RunCheckpoints::open(selection, access)?;
    if !options.quiet {
        checkpoints.note_if_moved(frontend);
    }
    if let Some(log) = &options.log {
        let unreadable = || format!("cannot read {}; correct --log", log.display());
        std::fs::File::open(log).with_context(unreadable)?;
        checkpoints.manager.activity.logs = vec![log.canonicalize().with_context(unreadable)?];
    }
    if options.set_aside {
        delete_set_aside(&checkpoints, options, frontend)
    } else {
        apply_policy(&checkpoints, options, frontend)
    }
}

fn apply_policy(checkpoints: &RunCheckpoints, options: &Options, frontend: &dyn Frontend) -> Result<Outcome> {
    let manager = &checkpoints.manager;
    let pruned = if options.dry_run {
        prune::dry_run(&manager.folder, &manager.activity, &manager.config.checkpoints)?
    } else {
        with_background_hashing(options, frontend, |hash_options| manager.prune(hash_options))?
    };
    let mut outcome = Outcome::default();
    for (entry, decision) in pruned.catalog.entries.iter().zip(&pruned.decisions) {
        outcome.entries.push(PruneEntry {
            step: entry.dir.step,
            path: entry.dir.path.clone(),
            bytes: entry.facts.bytes,
            health: Some(entry.facts.health),
            keep: decision.keep,
            reasons: decision.reasons.clone(),
            reason: decision.reasons.iter().map(Reason::to_string).collect::<Vec<_>>().join("; "),
        });
    }
    log_deletions(&checkpoints.store, &outcome.entries, options);

    if !manager.config.checkpoints.prunes() && !options.quiet {
        outcome.note = Some(if checkpoints.view.phase().is_active() {
            "note: the run was started with no keep_* key; once the file has one, `trainctl restart` applies it"
        } else {
            "note: nothing is pruned without a keep_* key; add one under [checkpoints]"
        });
    }
    outcome.warnings.extend(manager.warnings(&pruned));
    if let Some(gap) = pruned.catalog.transient_error()
        && manager.folder.is_on_a_network()
    {
        outcome.warnings.push(gap.to_string());
    }

    let mut errors: Vec<String> = pruned.errors.iter().map(|error| format!("{error:#}")).collect();
    if let Some(problem) = checkpoints.unexpectedly_empty(&pruned.catalog) {
        errors.push(problem);
    }
    outcome.error = match errors.as_slice() {
        [] => None,
        [error] => Some(error.clone()),
        [error, more @ ..] => Some(format!("{error}\n({} more could not be removed either)", more.len())),
    };
    Ok(outcome)
}

fn delete_set_aside(checkpoints: &RunCheckpoints, options: &Options, frontend: &dyn Frontend) -> Result<Outcome> {
    let manager = &checkpoints.manager;
    let reclaimed = with_background_hashing(options, frontend, |hash_options| {
        // Without hash options, `reclaim` only decides.
        reclaim::reclaim(&manager.folder, &manager.activity, (!options.dry_run).then_some(hash_options))
    })?;
    let mut outcome = Outcome::default();
    for checkpoint in &reclaimed {
        let reason = match checkpoint.kept {
            Some(KeptBecause::Pinned) => Reason::Pinned,
            Some(KeptBecause::NoOtherGoodCheckpoint) => Reason::NoGoodOneIsNewer,
            None => Reason::SetAside,
        };
        outcome.entries.push(PruneEntry {
            step: checkpoint.item.step,
            path: checkpoint.group.path_of(&checkpoint.item),
            bytes: checkpoint.item.bytes,
            health: None,
            keep: checkpoint.kept.is_some(),
            reason: reason.to_string(),
            reasons: vec![reason],
        });
    }
    log_deletions(&checkpoints.store, &outcome.entries, options);

    if let Some(last_copy) =
        reclaimed.iter().find(|checkpoint| checkpoint.kept == Some(KeptBecause::NoOtherGoodCheckpoint))
    {
        outcome.error = Some(format!(
            "{} has no good checkpoint, so the set-aside ones may be all that is left. Run this again after the next \
             save, or \
             delete {} yourself",
            manager.folder.dir.display(),
            last_copy.group.path.display()
        ));
    }
    Ok(outcome)
}

/// Calls `work` with hash options that give way to a running job.
fn with_background_hashing<T>(
    options: &Options,
    frontend: &dyn Frontend,
    work: impl FnOnce(HashOptions<'_>) -> T,
) -> T {
    if options.quiet {
        work(HashOptions::BACKGROUND)
    } else {
        with_hash_progress(HashOptions::BACKGROUND, frontend, work)
    }
}

/// Records who deleted what in the supervisor's log. Only the supervisor may write to the journal.
fn log_deletions(store: &Store, entries: &[PruneEntry], options: &Options) {
    if options.dry_run {
        return;
    }
    for entry in entries {
        if !entry.keep && !entry.path.exists() {
            client::append_to_log(store, &format!("`prune` by {} removed {}", user::caller(), entry.path.display()));
        }
    }
}
