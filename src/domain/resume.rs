//! The choice of the checkpoint to resume from, and of those that must get out of the job's sight.
//!
//! [`choose`] answers for one look at the folder. [`Patience`] says how long that answer has to hold on a network file
//! system, where a look can be wrong.

mod patience;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::path::{Path, PathBuf};

pub use patience::{A_LOSS_IS_BELIEVED_AFTER, Doubt, Patience, Wait};

use super::run::{Checkpoint, ResumeContext};
use crate::domain::health::{CatalogEntry, CheckpointDir, CheckpointKind, Exclusion, Health, TrackerState};

/// One look at a checkpoint folder.
pub struct Evidence<'a> {
    pub dir: &'a Path,
    pub is_megatron: bool,
    pub has_trackers: bool,
    /// By step.
    pub entries: &'a [CatalogEntry],
    pub persistent: &'a TrackerState,
    pub non_persistent: &'a TrackerState,
    pub trackers_are_at_odds: bool,
    /// The step of a save that the log has announced and not confirmed.
    pub saving: Option<u64>,
    /// The step from which the loss has not been a number.
    pub lasting_nan: Option<u64>,
    /// The steps that have checksums, whether or not they are among the entries.
    pub hashed_steps: &'a BTreeSet<u64>,
    /// The checkpoints that have been read against their checksums, each with what has changed in it.
    pub compared: &'a HashMap<PathBuf, Option<String>>,
    pub resume_context: &'a ResumeContext,
    pub fresh: bool,
}

/// What a look leads to.
#[derive(Clone, Debug, PartialEq)]
pub enum Choice {
    Launch(Resumption),
    /// The words for the user.
    Refuse(String),
}

/// What stands in the way of judging a checkpoint.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Need {
    /// It has to be read against its checksums first.
    Comparison,
    /// It cannot be read, or is being written, so nobody can tell whether it will do.
    Answer,
}

/// A checkpoint that has to be judged before a choice can be made.
pub type Open<'a> = (&'a CatalogEntry, Need);

#[derive(Clone, Debug, PartialEq)]
pub struct Resumption {
    pub persistent: Option<CheckpointDir>,
    /// One that the job may prefer to the persistent one.
    pub non_persistent: Option<CheckpointDir>,
    /// What is to be set aside, each with what speaks against it, if anything does.
    pub leaving: BTreeMap<PathBuf, Option<String>>,
    /// A whole checkpoint is passed over for a NaN or a failure.
    pub leaves_a_suspect: bool,
    pub repairs_trackers: bool,
}

impl CheckpointDir {
    /// Converted weights are no checkpoint of the run's.
    pub fn checkpoint(&self) -> Option<Checkpoint> {
        (self.kind != CheckpointKind::Release).then(|| Checkpoint { step: self.step, path: self.path.clone() })
    }
}

impl Resumption {
    /// The step that the job will begin at.
    pub fn step(&self) -> Option<u64> {
        self.non_persistent.as_ref().or(self.persistent.as_ref()).map(|found| found.step)
    }
}

pub fn choose<'a>(evidence: &'a Evidence<'a>) -> Result<Choice, Open<'a>> {
    let mut search = Search { evidence, unfit: HashMap::new() };
    if evidence.fresh {
        let weights = search.at_step_0()?;
        return Ok(search.launch(weights, None));
    }
    let (own, abandoned) = evidence.candidates(CheckpointKind::Persistent);
    let persistent = search.first_good(own.iter().chain(&abandoned).copied())?;
    let step = persistent.map(|found| found.step);
    // Whoever turned the trackers back meant that for every kind.
    let turned_back = abandoned.iter().any(|entry| Some(entry.found.step) > step && entry.flaw.is_none());
    let wins = |entry: &&CatalogEntry| Some(entry.found.step) == step || Some(entry.found.step) > step && !turned_back;
    let non_persistent =
        search.first_good(evidence.candidates(CheckpointKind::NonPersistent).0.into_iter().filter(wins))?;
    if persistent.is_some() {
        return Ok(search.launch(persistent, non_persistent));
    }
    if let Some(why) = search.sign_of_an_earlier_save().filter(|_| non_persistent.is_none()) {
        return Ok(Choice::Refuse(why));
    }
    let has_weights = evidence.entries.iter().any(|entry| entry.found.step == 0 && entry.is_recognised());
    Ok(match search.at_step_0()? {
        None if non_persistent.is_none() && has_weights => Choice::Refuse(search.none_is_good()),
        weights => search.launch(weights, non_persistent),
    })
}

fn never_sealed(entry: &CatalogEntry) -> bool {
    entry.facts.health == Health::Incomplete && entry.lacks_metadata
}

impl<'a> Evidence<'a> {
    /// Newest first: the run's own, and those that somebody has turned the trackers back from.
    fn candidates(&self, kind: CheckpointKind) -> (Vec<&'a CatalogEntry>, Vec<&'a CatalogEntry>) {
        let tracked = if kind == CheckpointKind::NonPersistent { self.non_persistent } else { self.persistent };
        let named = match (tracked.has_text, tracked.state_bytes) {
            (true, Some(_)) => tracked.by_text.filter(|_| tracked.by_text == tracked.by_state),
            (true, None) => tracked.by_text,
            (false, _) => tracked.by_state,
        };
        let named = named.map(|index| self.entries[index].found.step).filter(|step| *step > 0);
        let is_own = |entry: &&CatalogEntry| {
            // The job may have died between its last file and the trackers.
            named.is_none_or(|named| entry.found.step <= named) || entry.sealed && Some(entry.found.step) == self.saving
        };
        let entries = self.entries.iter().rev();
        entries
            .filter(|entry| entry.found.kind == kind && entry.found.step > 0 && entry.is_recognised())
            .partition(is_own)
    }

    /// What speaks against it, however whole it is.
    fn suspicion(&self, entry: &CatalogEntry) -> Option<String> {
        let is_past = |from: u64| entry.found.step >= from.max(1);
        let nan = self.lasting_nan.filter(|from| is_past(*from));
        let avoided = self.resume_context.avoid.as_ref().filter(|avoid| is_past(avoid.from));
        nan.map(|from| format!("the loss is NaN from step {from}")).or(avoided.map(|avoid| avoid.why.clone()))
    }

    fn is_a_whole_suspect(&self, entry: &CatalogEntry) -> bool {
        entry.flaw.is_none() && self.suspicion(entry).is_some()
    }

    /// For one that looks whole and has no file that is written last.
    fn is_cut_short(&self, entry: &CatalogEntry) -> bool {
        let step = Some(entry.found.step);
        if entry.sealed || entry.facts.tracked {
            return false;
        }
        if !self.is_megatron {
            // A sparse log ends before the step that was being saved.
            let is_the_last = self.entries.last().is_some_and(|last| last.found.step == entry.found.step);
            let ended_in_it =
                self.has_trackers || self.resume_context.ended_at.is_some_and(|ended_at| entry.found.step >= ended_at);
            return is_the_last
                && ended_in_it
                && step > self.resume_context.checkpoint.as_ref().map(|known| known.step);
        }
        let before = self.entries.iter().rfind(|other| Some(other.found.step) < step && other.flaw.is_none());
        let lacks_a_rank = before.is_some_and(|before| !before.weights.is_subset(&entry.weights));
        !entry.is_finished() && (lacks_a_rank || step == self.saving)
    }
}

/// Why a job should not resume from it. `compared` is as in [`Evidence`].
pub fn objection(entry: &CatalogEntry, compared: &HashMap<PathBuf, Option<String>>) -> Result<Option<String>, Need> {
    match entry.facts.exclusion {
        Some(Exclusion::Unreadable) => Err(Need::Answer),
        _ if entry.facts.health == Health::Writing => Err(Need::Answer),
        Some(Exclusion::ModelAlone) => {
            Ok(Some("it holds the model alone, which the job cannot resume from".to_owned()))
        }
        _ if entry.has_checksums => compared.get(&entry.found.path).cloned().ok_or(Need::Comparison),
        _ => Ok(entry.problem()),
    }
}

struct Search<'a> {
    evidence: &'a Evidence<'a>,
    /// Those that were tried, and why each will not do.
    unfit: HashMap<&'a Path, String>,
}

impl<'a> Search<'a> {
    /// Converted weights, with which a run that has trained nothing begins.
    fn at_step_0(&mut self) -> Result<Option<&'a CheckpointDir>, Open<'a>> {
        let entries = self.evidence.entries.iter();
        let mut weights: Vec<&CatalogEntry> =
            entries.filter(|entry| entry.found.step == 0 && entry.is_recognised()).collect();
        weights.sort_by_key(|entry| !entry.facts.tracked);
        self.first_good(weights.into_iter())
    }

    fn first_good(
        &mut self,
        candidates: impl Iterator<Item = &'a CatalogEntry>,
    ) -> Result<Option<&'a CheckpointDir>, Open<'a>> {
        for entry in candidates {
            let cut_short =
                || self.evidence.is_cut_short(entry).then(|| "nothing shows that its save finished".to_owned());
            let why = match self.evidence.suspicion(entry) {
                None => objection(entry, self.evidence.compared).map_err(|need| (entry, need))?.or_else(cut_short),
                suspicion => suspicion,
            };
            let Some(why) = why else { return Ok(Some(&entry.found)) };
            self.unfit.insert(&entry.found.path, why);
        }
        Ok(None)
    }

    fn launch(&self, persistent: Option<&CheckpointDir>, non_persistent: Option<&CheckpointDir>) -> Choice {
        let evidence = self.evidence;
        let is_in_the_way = |entry: &&CatalogEntry| {
            let CatalogEntry { found, facts, .. } = entry;
            let limit = non_persistent.filter(|_| found.kind == CheckpointKind::NonPersistent).or(persistent);
            let is_later = limit.is_none_or(|limit| found.step > limit.step);
            let is_litter = evidence.is_megatron && never_sealed(entry) && !facts.pinned && facts.exclusion.is_none();
            entry.is_recognised() && (is_later || self.unfit.contains_key(&*found.path) || is_litter)
        };
        let with_its_problem = |entry: &CatalogEntry| {
            (entry.found.path.clone(), self.unfit.get(&*entry.found.path).cloned().or_else(|| entry.problem()))
        };
        let named = evidence.persistent.by_text.map(|index| &evidence.entries[index].found);
        Choice::Launch(Resumption {
            persistent: persistent.cloned(),
            non_persistent: non_persistent.cloned(),
            leaving: evidence.entries.iter().filter(is_in_the_way).map(with_its_problem).collect(),
            leaves_a_suspect: evidence.entries.iter().any(|entry| evidence.is_a_whole_suspect(entry)),
            repairs_trackers: evidence.has_trackers && (evidence.trackers_are_at_odds || named != persistent),
        })
    }

    /// Why a run with no good checkpoint may not train from step 0.
    fn sign_of_an_earlier_save(&self) -> Option<String> {
        let Evidence { dir, entries, resume_context, .. } = self.evidence;
        let saves: Vec<&CatalogEntry> =
            entries.iter().filter(|entry| entry.found.step > 0 && entry.is_recognised()).collect();
        let known = resume_context.checkpoint.as_ref().filter(|known| known.step > 0);
        if let Some(known) = known.filter(|known| saves.is_empty() && known.path.parent() != Some(dir)) {
            return Some(format!(
                "{} has no checkpoint, but this run saved {}. Set checkpoints.dir to that one's folder, or move the \
                 checkpoints here; `trainctl start --fresh` trains from step 0",
                dir.display(),
                known.path.display()
            ));
        }
        let names_a_save = |tracked: &TrackerState| {
            let state_is_later = tracked.by_state.is_none_or(|index| entries[index].found.step > 0);
            tracked.text_step > Some(0) || tracked.state_bytes > Some(0) && state_is_later
        };
        let tracked = names_a_save(self.evidence.persistent) || names_a_save(self.evidence.non_persistent);
        if saves.is_empty() && (known.is_some() || tracked) {
            let sign = known.map_or_else(
                || "a tracker there names one".to_owned(),
                |known| format!("this run saved step {}", known.step),
            );
            return Some(format!(
                "{} has no checkpoint, but {sign}. Check that its disk is mounted, or put the checkpoints back \
                 (`trainctl rollback --undo`, if they were set aside); `trainctl start --fresh` trains from step 0",
                dir.display()
            ));
        }
        let was_finished = |entry: &CatalogEntry| {
            entry.sealed || entry.facts.health == Health::Corrupt || self.evidence.is_a_whole_suspect(entry)
        };
        let none_finished = !saves.iter().any(|entry| was_finished(entry))
            && (saves.len() <= 1 || self.evidence.is_megatron && saves.iter().all(|entry| never_sealed(entry)));
        // Old Bridge writes its trackers before a save's last files.
        let never_saved = none_finished && known.is_none() && (!tracked || resume_context.began_at_step_0);
        (!never_saved).then(|| self.none_is_good())
    }

    fn none_is_good(&self) -> String {
        let newest_first = self.evidence.entries.iter().rev();
        let tried = newest_first.filter_map(|entry| Some((entry.found.step, self.unfit.get(&*entry.found.path)?)));
        let reasons: String = tried.take(5).map(|(step, why)| format!("\n  step {step}: {why}")).collect();
        format!(
            "{} has checkpoints, and none is good:{reasons}\nRestore one, choose a whole one with `trainctl rollback \
             --to STEP`, or run `trainctl start --fresh` to set them aside and train from step 0",
            self.evidence.dir.display()
        )
    }
}
