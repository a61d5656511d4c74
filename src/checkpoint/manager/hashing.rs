//! Takes the checksums of an attempt's saves.

use std::collections::HashMap;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, bail};
use jiff::Timestamp;

use super::CheckpointManager;
use crate::checkpoint::checksums::{self, Pass, Verdict};
use crate::checkpoint::{CatalogEntry, HashOptions};
use crate::domain::retention;
use crate::domain::run::{Attempt, MaintenanceReport, Record};
use crate::sys::reading::Unknown;

/// The seconds to wait after each setback in a row. After the last, the work is left until the next save.
const PAUSES: [u64; 5] = [1, 2, 4, 8, 15];
/// A save that can never be read must not keep the others from their turn.
const MOST_TRIES: usize = 3 * PAUSES.len();

/// Each save is tried once, unless a network file system gave no answer.
#[derive(Default)]
pub struct Hashing {
    tries: HashMap<(PathBuf, Option<Timestamp>), usize>,
    setbacks_in_a_row: usize,
}

impl Hashing {
    /// Returns whether another call may find something to do.
    pub fn hash_one(&mut self, manager: &CheckpointManager, attempt: &Attempt, report: &mut MaintenanceReport) -> bool {
        let hashed = match self.next(manager, attempt) {
            Ok(Some(entry)) => self.hash(manager, &entry, report),
            Err(error) if manager.may_pass(&error) => Err(error),
            // The prune tells of a folder that cannot be read.
            Ok(None) | Err(_) => {
                self.setbacks_in_a_row = 0;
                return false;
            }
        };
        let setbacks = std::mem::take(&mut self.setbacks_in_a_row);
        let Err(error) = hashed else { return true };
        if let Some(pause) = PAUSES.get(setbacks).filter(|_| manager.may_pass(&error)) {
            self.setbacks_in_a_row = setbacks + 1;
            std::thread::sleep(Duration::from_secs(*pause));
            return true;
        }
        report.warnings.push(format!("checksums could not be recorded: {}", error.root_cause()));
        !manager.may_pass(&error)
    }

    fn hash(
        &mut self,
        manager: &CheckpointManager,
        entry: &CatalogEntry,
        report: &mut MaintenanceReport,
    ) -> Result<()> {
        let verdict = checksums::deep_pass(&manager.folder, &entry.found, Pass::Compare, HashOptions::BACKGROUND);
        let tries = self.tries.entry((entry.found.path.clone(), entry.saved_at)).or_default();
        let may_be_wrong = match &verdict {
            Ok(Verdict::Recorded | Verdict::Intact) => false,
            Ok(Verdict::Damaged(_) | Verdict::Changing) => manager.folder.is_on_a_network(),
            Err(error) => manager.may_pass(error),
        };
        *tries = if may_be_wrong { *tries + 1 } else { MOST_TRIES };
        let step = entry.found.step;
        match verdict? {
            Verdict::Recorded => report.records.push(Record::ChecksumsRecorded { step }),
            // It looked good a moment ago, so one of the two looks was wrong.
            Verdict::Damaged(why) if may_be_wrong => bail!(Unknown::implausible(&entry.found.path, &why)),
            Verdict::Damaged(why) => {
                report.warnings.push(format!("the checkpoint of step {step} does not count as good: {why}"))
            }
            Verdict::Intact | Verdict::Changing => {}
        }
        Ok(())
    }

    /// This attempt's saves, newest first, and the one that it resumed from.
    fn next(&self, manager: &CheckpointManager, attempt: &Attempt) -> Result<Option<CatalogEntry>> {
        if !manager.config.checkpoints.checksums {
            return Ok(None);
        }
        let catalog = manager.catalog()?;
        let newest = retention::anchor(&catalog.facts()).map(|index| catalog.entries[index].found.step);
        let is_wanted = |entry: &&CatalogEntry| {
            let step = Some(entry.found.step);
            let is_ours = step == newest || step >= attempt.resumes_from && !attempt.attached;
            let tries = self.tries.get(&(entry.found.path.clone(), entry.saved_at));
            is_ours && !entry.has_checksums && tries < Some(&MOST_TRIES)
        };
        let wanted = || catalog.entries.iter().rev().filter(is_wanted);
        match wanted().find(|entry| entry.facts.is_good()) {
            None => wanted()
                .find_map(|entry| crate::checkpoint::flaw::failed_read(entry.flaw.as_ref()?))
                .map_or(Ok(None), |it| Err(it.into())),
            due => Ok(due.cloned()),
        }
    }
}
