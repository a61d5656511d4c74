//! Corrects each checkpoint's health by its context: the other checkpoints, the tracker files and the job's log.
//!
//! Files alone cannot tell a save in progress from one that was interrupted, or a run's newest checkpoint from one on
//! a branch that the run has abandoned.

use std::collections::HashSet;
use std::path::PathBuf;

use super::{CatalogEntry, CheckpointKind, Exclusion, Health};

/// What the tracker files of one kind of checkpoint say.
///
/// Megatron has two: a text file (`latest_checkpointed_iteration.txt`) and a state file (`latest_train_state.pt`).
#[derive(Clone, Debug, Default)]
pub struct TrackerState {
    pub has_text: bool,
    /// The step that the text file holds.
    pub text_step: Option<u64>,
    /// The size of the state file, if there is one.
    pub state_bytes: Option<usize>,
    /// One of the two files holds only zeros.
    pub has_zeros: bool,
    /// The index of the catalog entry that the text file names.
    ///
    /// With background saves, an old Bridge can write a later step there than the one it saved. This is then the entry
    /// that the file was written for.
    pub by_text: Option<usize>,
    /// The index of the catalog entry that the state file belongs to.
    pub by_state: Option<usize>,
}

/// What is known about a checkpoint folder besides its checkpoints' own files.
pub struct HealthContext<'a> {
    /// Each rank writes a weight file with the same name in every save, as in Megatron's legacy format.
    pub rank_files_repeat: bool,
    /// The framework writes tracker files.
    pub has_trackers: bool,
    pub persistent: &'a TrackerState,
    pub non_persistent: &'a TrackerState,
    /// A job may be saving to this folder.
    pub is_live: bool,
    /// The last step in the job's log.
    pub trained: Option<u64>,
    /// The step of a save that the log has announced and not confirmed.
    pub saving: Option<u64>,
    /// The newest step whose save the journal records as finished.
    pub finished: Option<u64>,
    /// The checkpoints in which some process has a file open for writing.
    pub open_for_writing: &'a HashSet<PathBuf>,
}

/// Sets `tracked` for each entry, and corrects its health and its exclusion. `entries` must be sorted by step.
pub fn apply_context(entries: &mut [CatalogEntry], context: &HealthContext<'_>) {
    let persistent_head = context.persistent_head(entries);
    let non_persistent_head = context.non_persistent.newest_step(entries);
    let steps = entries.iter().map(|entry| entry.dir.step);
    let newest_step = steps.filter(|step| persistent_head.is_none_or(|head| *step <= head)).max();
    let steps_missing_a_rank = if context.rank_files_repeat { steps_missing_a_rank(entries) } else { Vec::new() };

    for (index, entry) in entries.iter_mut().enumerate() {
        let (trackers, head) = match entry.dir.kind {
            CheckpointKind::NonPersistent => (context.non_persistent, non_persistent_head),
            CheckpointKind::Persistent | CheckpointKind::Release => (context.persistent, persistent_head),
        };
        entry.facts.tracked = trackers.by_text == Some(index) || trackers.by_state == Some(index);

        let step = Some(entry.dir.step);
        let trained_past = context.trained > step;
        let save_is_over = if context.has_trackers {
            step <= head
        } else {
            trained_past || step <= context.finished || step < newest_step
        };
        let is_ordinary = entry.facts.exclusion.is_none();
        let may_grow = match entry.facts.health {
            Health::Complete => !entry.sealed && !save_is_over,
            _ if context.has_trackers => !save_is_over && is_ordinary,
            health => health == Health::Incomplete && step == newest_step && is_ordinary,
        };
        // The log line that confirms a save can be lost. The trackers and a later step then confirm it instead.
        let is_announced = context.saving == step && !(entry.facts.tracked && trained_past);
        let is_open = context.open_for_writing.contains(&entry.dir.path) && !(save_is_over && trained_past);
        if is_open || (context.is_live && (is_announced || may_grow)) {
            entry.facts.health = Health::Writing;
        }

        if is_ordinary {
            let is_unproven = may_grow || (!entry.sealed && steps_missing_a_rank.contains(&entry.dir.step));
            entry.facts.exclusion = exclusion_of(entry, head, is_unproven);
        }
    }
}

/// `head` is the newest step on the run's current branch.
fn exclusion_of(entry: &CatalogEntry, head: Option<u64>, is_unproven: bool) -> Option<Exclusion> {
    match entry.dir.kind {
        CheckpointKind::Release => Some(Exclusion::Release),
        CheckpointKind::NonPersistent => Some(Exclusion::NonPersistent),
        _ if entry.dir.is_link => Some(Exclusion::Link),
        _ if head.is_some_and(|head| entry.dir.step > head) => Some(Exclusion::Ahead),
        _ if entry.facts.health == Health::Complete && is_unproven => Some(Exclusion::Unproven),
        _ => None,
    }
}

/// The steps of the checkpoints that have only some of the weight files of the checkpoint before them.
///
/// Megatron's legacy format lists its ranks nowhere, so this is the only sign that one rank did not save.
fn steps_missing_a_rank(entries: &[CatalogEntry]) -> Vec<u64> {
    let mut steps = Vec::new();
    for pair in entries.windows(2) {
        let (before, own) = (&pair[0].weights, &pair[1].weights);
        if !own.is_empty() && own.len() < before.len() && own.is_subset(before) {
            steps.push(pair[1].dir.step);
        }
    }
    steps
}

impl TrackerState {
    /// The later of the steps that the two files name.
    fn newest_step(&self, entries: &[CatalogEntry]) -> Option<u64> {
        let step_of = |index: usize| entries[index].dir.step;
        let by_text = self.by_text.map(step_of).or(self.text_step);
        by_text.max(self.by_state.map(step_of))
    }
}

impl HealthContext<'_> {
    /// The newest step on the run's current branch. Persistent checkpoints beyond it are [`Exclusion::Ahead`].
    fn persistent_head(&self, entries: &[CatalogEntry]) -> Option<u64> {
        if self.is_live
            && !self.has_trackers
            && let Some(trained) = self.trained
        {
            // With no tracker files, a checkpoint that the job has neither reached nor just written must be from a
            // branch that the job has left.
            let last_written = entries.iter().max_by_key(|entry| entry.saved_at).map_or(0, |entry| entry.dir.step);
            return Some(trained.max(last_written));
        }
        self.persistent.newest_step(entries)
    }
}
