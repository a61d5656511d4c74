//! Verifies a run's checkpoints, either by their structure alone or against their checksums.

use anyhow::{Result, bail};

use super::Frontend;
use super::checkpoints::{Access, CheckpointSummary, ChecksumStatus, RunCheckpoints, with_hash_progress};
use super::project::Selection;
use crate::checkpoint::checksums::{self, HashMode, HashOutcome};
use crate::checkpoint::{Catalog, CatalogEntry, CheckpointFolder, HashOptions, flaw};
use crate::domain::health::{Exclusion, Health};
use crate::text;

/// The options of `trainctl checkpoints verify`.
pub struct Options {
    /// The steps to verify. If it is empty, all are verified.
    pub steps: Vec<u64>,
    /// What to do with the checksums. With `None`, only the structure is checked and nothing is written.
    pub checksums: Option<HashMode>,
}

/// What `trainctl checkpoints verify` did.
pub struct Outcome {
    pub checkpoints: RunCheckpoints,
    pub catalog: Catalog,
    pub summaries: Vec<CheckpointSummary>,
    /// Why the verification failed. It is empty if everything is in order.
    pub problems: Vec<String>,
}

pub fn verify(selection: &Selection, options: &Options, frontend: &dyn Frontend) -> Result<Outcome> {
    let access = if options.checksums.is_some() { Access::Write } else { Access::Read };
    let checkpoints = RunCheckpoints::open(selection, access)?;
    checkpoints.note_if_moved(frontend);
    let folder = &checkpoints.manager.folder;
    let catalog = checkpoints.manager.catalog()?;
    for step in &options.steps {
        if !catalog.entries.iter().any(|entry| entry.dir.step == *step) {
            bail!("{} has no checkpoint of step {step}; see `trainctl checkpoints list`", folder.dir.display());
        }
    }

    let mut summaries = Vec::new();
    let mut problems = Vec::new();
    let mut damaged_steps = Vec::new();
    let is_chosen = |entry: &&CatalogEntry| options.steps.is_empty() || options.steps.contains(&entry.dir.step);
    with_hash_progress(HashOptions::FULL_SPEED, frontend, |hash_options| {
        for entry in catalog.entries.iter().filter(is_chosen) {
            let mut summary = CheckpointSummary::of(entry);
            if let Some(pass) = options.checksums
                && let Err(error) = hash_checkpoint(folder, entry, pass, hash_options, &mut summary)
            {
                problems.push(format!("{error:#}"));
            }
            if let Some(error) = entry.flaw.as_ref().and_then(flaw::transient_read_error) {
                problems.push(format!("{:#}", anyhow::Error::new(error)));
            }
            let is_damaged = matches!(summary.health, Health::Incomplete | Health::Corrupt);
            if is_damaged && entry.facts.exclusion != Some(Exclusion::Unrecognised) {
                damaged_steps.push(summary.step);
            }
            summaries.push(summary);
        }
    });

    if !damaged_steps.is_empty() {
        problems.push(format!(
            "not good: {}. `trainctl start` resumes from the newest good checkpoint by itself",
            text::format_steps(&damaged_steps)
        ));
    }
    if let Some(problem) = checkpoints.unexpectedly_empty(&catalog) {
        problems.push(problem);
    }
    Ok(Outcome { checkpoints, catalog, summaries, problems })
}

/// Reads every byte of one checkpoint, and updates `summary` with the result.
fn hash_checkpoint(
    folder: &CheckpointFolder,
    entry: &CatalogEntry,
    pass: HashMode,
    hash_options: HashOptions<'_>,
    summary: &mut CheckpointSummary,
) -> Result<()> {
    // A checkpoint that was found corrupt earlier may have been restored since.
    let may_be_restored = entry.has_checksums && entry.facts.health == Health::Corrupt;
    if !entry.is_finished() && !may_be_restored {
        return Ok(());
    }
    let (health, problem) = match checksums::hash_checkpoint(folder, &entry.dir, pass, hash_options)? {
        HashOutcome::Intact => {
            summary.checksums = Some(ChecksumStatus::Matched);
            (Health::Complete, None)
        }
        HashOutcome::Recorded => {
            summary.checksums = Some(ChecksumStatus::Recorded);
            (Health::Complete, None)
        }
        HashOutcome::Damaged(why) => (Health::Corrupt, Some(why)),
        HashOutcome::Changing => (Health::Writing, Some("it changed or was removed while it was read".to_owned())),
    };
    summary.health = health;
    summary.problem = problem;
    Ok(())
}
