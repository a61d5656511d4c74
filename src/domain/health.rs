//! A checkpoint's health: first from what its own files show, then from its neighbours, the trackers and the log.

use std::collections::{BTreeSet, HashSet};
use std::fmt;
use std::path::PathBuf;
use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::domain::space::Space;

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Health {
    #[default]
    Complete,
    Writing,
    /// Its save never finished.
    Incomplete,
    /// It was saved whole, and no longer is.
    Corrupt,
    /// The file system gave no answer.
    Unknown,
}

/// What a decision needs to know of one checkpoint.
#[derive(Clone, Debug, Default)]
pub struct CheckpointFacts {
    pub step: u64,
    pub health: Health,
    /// Why it is not among the run's own line of checkpoints. Such a one is never removed, and fills no quota.
    pub exclusion: Option<Exclusion>,
    pub tracked: bool,
    pub pinned: bool,
    /// A process has it open, or the job is about to load it.
    pub in_use: bool,
    /// A link in the folder, or an argument of the job, leads to it.
    pub referred_to: bool,
    /// It was saved off the job's schedule.
    pub from_a_stop: bool,
    pub validation_loss: Option<f64>,
    /// Since its last write.
    pub age: Duration,
    pub bytes: u64,
    pub room: Space,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Exclusion {
    Unrecognised,
    Unreadable,
    Link,
    Release,
    NonPersistent,
    /// Past the trackers: a save under way, or a branch that was abandoned.
    Ahead,
    /// It looks whole, but nothing shows that its save has finished.
    Unproven,
    /// Whole, but with nothing to resume from.
    ModelAlone,
}

impl CheckpointFacts {
    pub fn is_good(&self) -> bool {
        self.health == Health::Complete && self.exclusion.is_none()
    }

    pub fn is_damaged(&self) -> bool {
        matches!(self.health, Health::Incomplete | Health::Corrupt)
    }
}

impl std::fmt::Display for Health {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum CheckpointKind {
    /// Megatron-LM's name for converted weights, which count as step 0.
    Release,
    #[default]
    Persistent,
    NonPersistent,
}

/// Something with a checkpoint's name.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct CheckpointDir {
    pub step: u64,
    pub kind: CheckpointKind,
    pub path: PathBuf,
    pub is_link: bool,
    /// Folders elsewhere that hold its data loaders' state, and share its fate.
    pub loader_state: Vec<PathBuf>,
}

/// What a look at a checkpoint's files holds against it.
#[derive(Clone, Debug, PartialEq)]
pub enum Flaw {
    /// What is missing is what a save writes last.
    Unfinished(String),
    Damaged(String),
    /// A network file system gave zeros for this file. That is damage only if it lasts.
    Zeros(PathBuf),
    /// The file system gave no answer, and may give one later. This says nothing of the checkpoint.
    Unknown {
        path: PathBuf,
        why: String,
    },
    /// It stays unreadable until somebody mends a mode or the like. This says nothing of the checkpoint either.
    Unreadable(String),
    /// It only has a checkpoint's name.
    Unrecognised,
}

/// One checkpoint, with all that is known of it.
#[derive(Clone, Debug, Default)]
pub struct CatalogEntry {
    pub found: CheckpointDir,
    pub facts: CheckpointFacts,
    pub flaw: Option<Flaw>,
    pub has_checksums: bool,
    /// Saved while the loss was bad, and it has not recovered.
    pub suspect: bool,
    pub saved_at: Option<Timestamp>,
    /// Its own files show that its save finished.
    pub sealed: bool,
    /// It was read, and lacks the `.metadata` that follows the shards.
    pub lacks_metadata: bool,
    /// For one with no file that is written last: the files of its weights.
    pub weights: BTreeSet<String>,
}

/// What one kind's trackers say. The indices are those of the entries.
#[derive(Clone, Debug, Default)]
pub struct TrackerState {
    pub has_text: bool,
    pub text_step: Option<u64>,
    /// The size of the state tracker, if there is one.
    pub state_bytes: Option<usize>,
    /// One of them holds only zeros.
    pub has_zeros: bool,
    /// Where the text tracker has overshot, the one that it was written for.
    pub by_text: Option<usize>,
    pub by_state: Option<usize>,
}

/// What is known around the checkpoints.
pub struct HealthContext<'a> {
    pub is_megatron: bool,
    pub has_trackers: bool,
    pub persistent: &'a TrackerState,
    pub non_persistent: &'a TrackerState,
    /// A job may be saving here.
    pub is_live: bool,
    /// The last step in the job's log.
    pub trained: Option<u64>,
    /// The step of a save that the log has announced and not confirmed.
    pub saving: Option<u64>,
    /// The newest step whose save the journal has as finished.
    pub finished: Option<u64>,
    pub open_for_writing: &'a HashSet<PathBuf>,
}

/// The health that a checkpoint's own files show.
pub fn by_its_files(flaw: Option<&Flaw>, is_the_model_alone: bool) -> (Health, Option<Exclusion>) {
    match flaw {
        None => (Health::Complete, is_the_model_alone.then_some(Exclusion::ModelAlone)),
        Some(Flaw::Unfinished(_)) => (Health::Incomplete, None),
        Some(Flaw::Damaged(_) | Flaw::Zeros(_)) => (Health::Corrupt, None),
        Some(Flaw::Unknown { .. }) => (Health::Unknown, Some(Exclusion::Unreadable)),
        Some(Flaw::Unreadable(_)) => (Health::Incomplete, Some(Exclusion::Unreadable)),
        Some(Flaw::Unrecognised) => (Health::Incomplete, Some(Exclusion::Unrecognised)),
    }
}

/// Adds to each of `entries`, which are by step, what only its surroundings can tell.
pub fn place(entries: &mut [CatalogEntry], around: &HealthContext<'_>) {
    let step_of = |index: Option<usize>| index.map(|index| entries[index].found.step);
    let mut limits = [around.persistent, around.non_persistent]
        .map(|tracked| step_of(tracked.by_text).or(tracked.text_step).max(step_of(tracked.by_state)));
    if let Some(trained) = around.trained.filter(|_| around.is_live && !around.has_trackers) {
        // With no trackers, what the job has neither reached nor just written is from a branch that it has left.
        let last_written = entries.iter().max_by_key(|entry| entry.saved_at).map_or(0, |entry| entry.found.step);
        limits[0] = Some(trained.max(last_written));
    }
    let steps = entries.iter().map(|entry| Some(entry.found.step));
    let last_step = steps.filter(|step| limits[0].is_none() || *step <= limits[0]).max().flatten();
    // The legacy format lists its ranks nowhere.
    let lacks_a_rank = |pair: &[CatalogEntry]| {
        let (before, own) = (&pair[0].weights, &pair[1].weights);
        (around.is_megatron && own.len() < before.len() && own.is_subset(before) && !own.is_empty())
            .then_some(pair[1].found.step)
    };
    let lacking_a_rank: Vec<u64> = entries.windows(2).filter_map(lacks_a_rank).collect();
    for (index, CatalogEntry { found, facts, sealed, .. }) in entries.iter_mut().enumerate() {
        let step = Some(found.step);
        let (tracked, limit) = match found.kind {
            CheckpointKind::NonPersistent => (around.non_persistent, limits[1]),
            CheckpointKind::Persistent | CheckpointKind::Release => (around.persistent, limits[0]),
        };
        facts.tracked = [tracked.by_text, tracked.by_state].contains(&Some(index));
        let trained_past = around.trained > step;
        let settled = match around.has_trackers {
            true => step <= limit,
            false => trained_past || step <= around.finished || step < last_step,
        };
        // A line that confirms the save may be lost, but then the job moves on.
        let announced = around.saving == step && !(facts.tracked && trained_past);
        let may_grow = match facts.health {
            Health::Complete => !*sealed && !settled,
            _ if around.has_trackers => !settled && facts.exclusion.is_none(),
            health => step == last_step && health == Health::Incomplete && facts.exclusion.is_none(),
        };
        if around.open_for_writing.contains(&found.path) && !(settled && trained_past)
            || around.is_live && (announced || may_grow)
        {
            facts.health = Health::Writing;
        }
        let placed = match found.kind {
            CheckpointKind::Release => Some(Exclusion::Release),
            CheckpointKind::NonPersistent => Some(Exclusion::NonPersistent),
            _ if found.is_link => Some(Exclusion::Link),
            _ if limit.is_some() && step > limit => Some(Exclusion::Ahead),
            _ if facts.health != Health::Complete => None,
            _ => (may_grow || !*sealed && lacking_a_rank.contains(&found.step)).then_some(Exclusion::Unproven),
        };
        facts.exclusion = facts.exclusion.or(placed);
    }
}

impl CatalogEntry {
    pub fn problem(&self) -> Option<String> {
        self.flaw.as_ref().map(Flaw::to_string)
    }

    /// Whole, with its save known to have finished. Only such a one may have its checksums taken.
    pub fn is_finished(&self) -> bool {
        let in_doubt = !self.sealed && matches!(self.facts.exclusion, Some(Exclusion::Ahead | Exclusion::Unproven));
        self.facts.health == Health::Complete && !in_doubt
    }

    /// Whether it is trainctl's to move at all.
    pub fn is_recognised(&self) -> bool {
        self.facts.exclusion != Some(Exclusion::Unrecognised)
    }
}

impl fmt::Display for Flaw {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Unfinished(why) | Self::Damaged(why) | Self::Unreadable(why) => f.write_str(why),
            Self::Zeros(path) => write!(f, "{} reads as zeros", path.file_name().unwrap_or_default().display()),
            Self::Unknown { path, why } => write!(f, "cannot read {}: {why}", path.display()),
            Self::Unrecognised => f.write_str("its contents are not a checkpoint's"),
        }
    }
}
