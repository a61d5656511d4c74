//! Compares a run with its copies before a launch.

use anyhow::{Context, Result};

use super::copies::why_unfit;
use super::trial::Purpose;
use crate::checkpoint::manager::CheckpointManager;
use crate::checkpoint::{copy, transfer};
use crate::config::{Config, Place};
use crate::prelaunch::checks::Findings;
use crate::store::Snapshot;
use crate::sys::parallel;

/// Checks before a launch that each `[[copy]]` can be reached, and that none has a checkpoint that the run has lost.
///
/// A run that has a checkpoint of its own only gets warnings, so that an outage of S3 does not keep it from training.
/// `known_step` is the newest checkpoint in the journal. If that is still there, later copies were rolled back.
pub(super) fn check_copies(
    snapshot: &Snapshot,
    purpose: Purpose,
    known_step: Option<u64>,
    findings: &mut Findings,
) -> Result<()> {
    let Config { copy, name, .. } = &snapshot.config;
    if copy.is_empty() {
        return Ok(());
    }
    // A job that is running may not have saved yet, and has lost nothing.
    let may_lack_checkpoints = purpose != Purpose::Start;
    let manager = CheckpointManager::new(snapshot)?;
    let catalog = manager.catalog().context("cannot compare the checkpoints with their copies")?;
    let newest = catalog.entries.iter().rfind(|entry| entry.flaw.is_none()).map(|entry| entry.dir.step);
    let listings = parallel::map(copy, copy.len(), || (), |(), hook| copy::list(&*transfer::open(&hook.to)?));
    for (hook, listing) in copy.iter().zip(listings) {
        let place = &hook.to;
        findings.problems.extend(why_unfit(place, &manager.folder));
        let would_overwrite = purpose == Purpose::Fresh && matches!(place, Place::S3 { .. });
        let needs_the_listing = would_overwrite || (newest.is_none() && !may_lack_checkpoints);
        let report = if needs_the_listing { &mut findings.problems } else { &mut findings.warnings };
        let manifests: Vec<_> = match listing {
            Ok(copies) => {
                let unusable = copies.iter().find_map(|copy| copy.manifest.as_ref().err());
                report.extend(unusable.map(|error| format!("{error:#}; mend that copy, or move it away")));
                copies.into_iter().filter_map(|copy| copy.manifest.ok()).filter(|copy| copy.complete).collect()
            }
            Err(error) => {
                report.push(format!("the [[copy]] to {place} cannot be reached: {error:#}"));
                continue;
            }
        };
        let (own, of_others): (Vec<_>, Vec<_>) = manifests.into_iter().partition(|copy| copy.run == *name);
        // A higher step that was saved earlier is one that a rollback has left behind.
        if let Some(step) = own.iter().max_by_key(|copy| copy.saved_at()).map(|copy| copy.step)
            && Some(step) > newest
            && (newest.is_none() || known_step != newest)
            && !may_lack_checkpoints
        {
            let here = newest.map_or_else(|| "no checkpoint".to_owned(), |newest| format!("only step {newest}"));
            let instead = if newest.is_none() { ", and `trainctl start --fresh` trains from step 0" } else { "" };
            report.push(format!(
                "{} has {here}, but {place} has a copy of step {step}. `trainctl checkpoints fetch {step}` brings it \
                 back{instead}",
                manager.folder.dir.display()
            ));
        }
        if would_overwrite && !own.is_empty() {
            findings.problems.push(format!(
                "{place} has copies of this run, which training from step 0 would overwrite; change the [[copy]]'s `to`"
            ));
        }
        if let Some(other) = of_others.last() {
            findings.warnings.push(format!(
                "{place} has copies of the run {}, which this run will not replace; put {{{{name}}}} in `to`",
                other.run
            ));
        }
    }
    Ok(())
}
