//! Records the checksums of an attempt's saves in the background, one checkpoint at a time.

use std::collections::HashMap;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, bail};
use jiff::Timestamp;

use super::CheckpointManager;
use crate::checkpoint::checksums::{self, HashMode, HashOutcome};
use crate::checkpoint::flaw::transient_read_error;
use crate::checkpoint::{CatalogEntry, HashOptions};
use crate::domain::retention;
use crate::domain::run::{Attempt, MaintenanceReport, Record};
use crate::sys::reading::ReadError;

/// How long to wait after each transient failure in a row. After the last wait, hashing is left until the next save.
const RETRY_DELAY_SECONDS: [u64; 5] = [1, 2, 4, 8, 15];
/// The limit on tries for one save, so that a save which can never be read does not hold up the others.
const MAX_TRIES: usize = 3 * RETRY_DELAY_SECONDS.len();

/// A checkpoint's path and the time of its save. The time tells two saves of the same step apart.
type SaveKey = (PathBuf, Option<Timestamp>);

fn save_key(entry: &CatalogEntry) -> SaveKey {
    (entry.dir.path.clone(), entry.saved_at)
}

/// The state of one attempt's background hashing. Each save is tried once, unless it is on a network file system and
/// the result may have been caused by an outage.
#[derive(Default)]
pub struct BackgroundHasher {
    tries: HashMap<SaveKey, usize>,
    consecutive_failures: usize,
}

impl BackgroundHasher {
    /// Hashes the next checkpoint that needs it, and adds the outcome to `report`. Returns whether to call again.
    pub fn hash_one(&mut self, manager: &CheckpointManager, attempt: &Attempt, report: &mut MaintenanceReport) -> bool {
        let earlier_failures = std::mem::take(&mut self.consecutive_failures);
        let result = match self.next_checkpoint(manager, attempt) {
            Ok(Some(entry)) => self.hash(manager, &entry, report),
            Err(error) if manager.should_retry(&error) => Err(error),
            // If the folder cannot be read at all, the prune reports that.
            Ok(None) | Err(_) => return false,
        };
        let Err(error) = result else { return true };
        let should_retry = manager.should_retry(&error);
        if should_retry && let Some(delay) = RETRY_DELAY_SECONDS.get(earlier_failures) {
            self.consecutive_failures = earlier_failures + 1;
            std::thread::sleep(Duration::from_secs(*delay));
            return true;
        }
        report.warnings.push(format!("checksums could not be recorded: {}", error.root_cause()));
        // A permanent error concerns only this checkpoint. An outage would make the others fail too.
        !should_retry
    }

    fn hash(
        &mut self,
        manager: &CheckpointManager,
        entry: &CatalogEntry,
        report: &mut MaintenanceReport,
    ) -> Result<()> {
        let result =
            checksums::hash_checkpoint(&manager.folder, &entry.dir, HashMode::Compare, HashOptions::BACKGROUND);
        let may_be_an_outage = match &result {
            Ok(HashOutcome::Recorded | HashOutcome::Intact) => false,
            Ok(HashOutcome::Damaged(_) | HashOutcome::Changing) => manager.folder.is_on_a_network(),
            Err(error) => manager.should_retry(error),
        };
        let tries = self.tries.entry(save_key(entry)).or_default();
        *tries = if may_be_an_outage { *tries + 1 } else { MAX_TRIES };
        let step = entry.dir.step;
        match result? {
            HashOutcome::Recorded => report.records.push(Record::ChecksumsRecorded { step }),
            // The catalog found the checkpoint good a moment ago, so one of the two reads was wrong.
            HashOutcome::Damaged(why) if may_be_an_outage => bail!(ReadError::implausible(&entry.dir.path, &why)),
            HashOutcome::Damaged(why) => {
                report.warnings.push(format!("the checkpoint of step {step} does not count as good: {why}"));
            }
            HashOutcome::Intact | HashOutcome::Changing => {}
        }
        Ok(())
    }

    /// The newest good checkpoint that has no checksums yet, among this attempt's saves and the one that it resumed
    /// from. For an attached job, only the newest good checkpoint is hashed.
    fn next_checkpoint(&self, manager: &CheckpointManager, attempt: &Attempt) -> Result<Option<CatalogEntry>> {
        if !manager.config.checkpoints.checksums {
            return Ok(None);
        }
        let catalog = manager.catalog()?;
        let newest_good = retention::newest_good(&catalog.facts()).map(|index| catalog.entries[index].dir.step);
        let needs_checksums = |entry: &&CatalogEntry| {
            let step = Some(entry.dir.step);
            let is_of_this_attempt = step >= attempt.resumes_from && !attempt.attached;
            let has_tries_left = self.tries.get(&save_key(entry)).is_none_or(|tries| *tries < MAX_TRIES);
            (step == newest_good || is_of_this_attempt) && !entry.has_checksums && has_tries_left
        };
        let candidates: Vec<&CatalogEntry> = catalog.entries.iter().rev().filter(needs_checksums).collect();
        if let Some(entry) = candidates.iter().find(|entry| entry.facts.is_good()) {
            return Ok(Some((*entry).clone()));
        }
        // A checkpoint that could not be read may turn out to be good, so the caller should try again.
        match candidates.iter().find_map(|entry| transient_read_error(entry.flaw.as_ref()?)) {
            Some(error) => Err(error.into()),
            None => Ok(None),
        }
    }
}
