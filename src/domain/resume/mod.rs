//! Chooses the checkpoint that a launch resumes from, and those that must be set aside so that the job loads it.
//!
//! [`choose`] answers for one reading of the checkpoint folder. On a network file system one reading can be wrong, so
//! `confirmation` says how long the answer must stay the same before anyone acts on it. `step_zero` keeps a run that
//! has saved before from silently starting over.

mod confirmation;
mod search;
mod step_zero;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::path::{Path, PathBuf};

pub use confirmation::{CONFIRM_LOSS_AFTER, Confirmation, Risk, Wait};
pub use search::{choose, objection};

use crate::domain::health::{CatalogEntry, CheckpointDir, CheckpointKind, Health, TrackerState};
use crate::domain::run::{Checkpoint, ResumeContext};

/// One reading of a checkpoint folder, with what the run's history says about it.
pub struct Evidence<'a> {
    pub dir: &'a Path,
    /// An interrupted save can be recognised at any step, by its missing `.metadata` file or a missing rank.
    pub dead_saves_are_recognisable: bool,
    /// The framework finds its checkpoint through tracker files.
    pub has_trackers: bool,
    /// The checkpoints, sorted by step.
    pub entries: &'a [CatalogEntry],
    pub persistent: &'a TrackerState,
    pub non_persistent: &'a TrackerState,
    /// The tracker files are damaged, or do not name one and the same checkpoint.
    pub trackers_are_inconsistent: bool,
    /// The step of a save that the log has announced and not confirmed.
    pub saving: Option<u64>,
    /// The step from which the loss has been NaN.
    pub lasting_nan: Option<u64>,
    /// The steps that have recorded checksums, whether or not they are among the entries.
    pub hashed_steps: &'a BTreeSet<u64>,
    /// The checkpoints that have been compared with their checksums, each with what has changed in it, if anything.
    pub compared: &'a HashMap<PathBuf, Option<String>>,
    pub resume_context: &'a ResumeContext,
    /// The user asked to start over from step 0.
    pub fresh: bool,
}

/// What to do about a launch.
#[derive(Clone, Debug, PartialEq)]
pub enum Choice {
    Launch(ResumePlan),
    /// Do not launch, and give the user this reason.
    Refuse(String),
}

/// What has to happen before a checkpoint can be judged.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Need {
    /// Its files must be compared with their checksums.
    Comparison,
    /// It cannot be read or is being written, so the caller must wait or give up.
    Answer,
}

/// A checkpoint that has to be judged before a choice can be made.
pub type Undecided<'a> = (&'a CatalogEntry, Need);

/// Where a launch resumes, and what has to change in the checkpoint folder first.
#[derive(Clone, Debug, PartialEq)]
pub struct ResumePlan {
    /// The checkpoint to resume from. `None` means training from step 0.
    pub persistent: Option<CheckpointDir>,
    /// A non-persistent checkpoint that is at least as new, which the job may load instead.
    pub non_persistent: Option<CheckpointDir>,
    /// The checkpoints to set aside, each with what is wrong with it, if anything.
    pub to_set_aside: BTreeMap<PathBuf, Option<String>>,
    /// A complete checkpoint is skipped because of a NaN or a repeated failure.
    pub skips_a_suspect: bool,
    /// The tracker files must be rewritten to name `persistent`.
    pub repairs_trackers: bool,
}

impl ResumePlan {
    /// The step that the job will begin at.
    pub fn step(&self) -> Option<u64> {
        self.non_persistent.as_ref().or(self.persistent.as_ref()).map(|dir| dir.step)
    }
}

impl CheckpointDir {
    /// This checkpoint as the journal records it. Converted weights give `None`, since the run did not save them.
    pub fn checkpoint(&self) -> Option<Checkpoint> {
        if self.kind == CheckpointKind::Release {
            return None;
        }
        Some(Checkpoint { step: self.step, path: self.path.clone() })
    }
}

impl Evidence<'_> {
    /// Why the run should not resume from this checkpoint, even if its files are fine.
    fn suspicion(&self, entry: &CatalogEntry) -> Option<String> {
        // Step 0 is never suspect, since nothing was trained into it.
        let is_from = |step: u64| entry.dir.step >= step.max(1);
        if let Some(from) = self.lasting_nan
            && is_from(from)
        {
            return Some(format!("the loss is NaN from step {from}"));
        }
        let avoid = self.resume_context.avoid.as_ref()?;
        is_from(avoid.from).then(|| avoid.why.clone())
    }

    fn is_complete_but_suspect(&self, entry: &CatalogEntry) -> bool {
        entry.flaw.is_none() && self.suspicion(entry).is_some()
    }
}

/// Whether its save was interrupted before the `.metadata` file, so that it was never complete.
fn was_interrupted(entry: &CatalogEntry) -> bool {
    entry.facts.health == Health::Incomplete && entry.lacks_metadata
}
