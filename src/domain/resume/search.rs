//! Tries the checkpoints from newest to oldest, until one is fit to resume from.

use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};

use super::{Choice, Evidence, Need, ResumePlan, Undecided, step_zero, was_interrupted};
use crate::domain::health::{CatalogEntry, CheckpointDir, CheckpointKind, Exclusion, Health};

/// Chooses where to resume, or names the checkpoint that the caller has to find out more about first.
pub fn choose<'a>(evidence: &'a Evidence<'a>) -> Result<Choice, Undecided<'a>> {
    let mut search = Search { evidence, rejected: HashMap::new() };
    if evidence.fresh {
        let weights = search.initial_weights()?;
        return Ok(search.launch(weights, None));
    }

    let Candidates { current, abandoned } = candidates(evidence, CheckpointKind::Persistent);
    let persistent = search.first_good(current.iter().chain(&abandoned).copied())?;
    let step = persistent.map(|dir| dir.step);

    // If someone pointed the trackers at an earlier step, newer non-persistent checkpoints are abandoned too.
    let was_turned_back = abandoned.iter().any(|entry| Some(entry.dir.step) > step && entry.flaw.is_none());
    let mut non_persistent = candidates(evidence, CheckpointKind::NonPersistent).current;
    non_persistent.retain(|entry| Some(entry.dir.step) == step || (Some(entry.dir.step) > step && !was_turned_back));
    let non_persistent = search.first_good(non_persistent)?;
    if persistent.is_some() {
        return Ok(search.launch(persistent, non_persistent));
    }

    if non_persistent.is_none()
        && let Some(why) = step_zero::refusal(evidence, &search.rejected)
    {
        return Ok(Choice::Refuse(why));
    }
    let has_weights = evidence.entries.iter().any(is_initial_weights);
    let weights = search.initial_weights()?;
    if has_weights && weights.is_none() && non_persistent.is_none() {
        return Ok(Choice::Refuse(step_zero::none_is_good(evidence, &search.rejected)));
    }
    Ok(search.launch(weights, non_persistent))
}

/// What is wrong with a checkpoint's files, if anything. `compared` is as in [`Evidence`].
pub fn objection(entry: &CatalogEntry, compared: &HashMap<PathBuf, Option<String>>) -> Result<Option<String>, Need> {
    match entry.facts.exclusion {
        Some(Exclusion::Unreadable) => Err(Need::Answer),
        _ if entry.facts.health == Health::Writing => Err(Need::Answer),
        Some(Exclusion::ModelAlone) => {
            Ok(Some("it holds only the weights, which the job cannot resume from".to_owned()))
        }
        _ if entry.has_checksums => compared.get(&entry.dir.path).cloned().ok_or(Need::Comparison),
        _ => Ok(entry.problem()),
    }
}

/// The checkpoints of one kind that were saved by training, newest first.
struct Candidates<'a> {
    /// Those up to the step in the tracker files.
    current: Vec<&'a CatalogEntry>,
    /// Those beyond it. Someone has pointed the trackers at an earlier step, so these are only a last resort.
    abandoned: Vec<&'a CatalogEntry>,
}

fn candidates<'a>(evidence: &Evidence<'a>, kind: CheckpointKind) -> Candidates<'a> {
    let trackers = if kind == CheckpointKind::NonPersistent { evidence.non_persistent } else { evidence.persistent };
    let tracked_index = match (trackers.has_text, trackers.state_bytes) {
        // Two trackers that disagree express nobody's choice.
        (true, Some(_)) if trackers.by_text != trackers.by_state => None,
        (true, _) => trackers.by_text,
        (false, _) => trackers.by_state,
    };
    let tracked_step = tracked_index.map(|index| evidence.entries[index].dir.step).filter(|step| *step > 0);

    let newest_first = evidence.entries.iter().rev();
    let of_this_kind =
        newest_first.filter(|entry| entry.dir.kind == kind && entry.dir.step > 0 && entry.is_recognised());
    let (current, abandoned) = of_this_kind.partition(|entry| {
        // The job may have died after the save's last file and before it updated the trackers.
        let was_just_saved = entry.sealed && Some(entry.dir.step) == evidence.saving;
        tracked_step.is_none_or(|tracked| entry.dir.step <= tracked) || was_just_saved
    });
    Candidates { current, abandoned }
}

/// Whether it is converted weights, with which a run that has trained nothing begins.
fn is_initial_weights(entry: &CatalogEntry) -> bool {
    entry.dir.step == 0 && entry.is_recognised()
}

/// Whether a checkpoint that looks complete may have been interrupted, in a format where no file marks a save's end.
fn may_be_cut_short(evidence: &Evidence<'_>, entry: &CatalogEntry) -> bool {
    if entry.sealed || entry.facts.tracked {
        return false;
    }
    let step = entry.dir.step;
    if evidence.dead_saves_are_recognisable {
        let previous = evidence.entries.iter().rfind(|other| other.dir.step < step && other.flaw.is_none());
        let lacks_a_rank = previous.is_some_and(|previous| !previous.weights.is_subset(&entry.weights));
        return !entry.is_finished() && (lacks_a_rank || Some(step) == evidence.saving);
    }
    let history = evidence.resume_context;
    let is_the_newest = evidence.entries.last().is_some_and(|newest| newest.dir.step == step);
    // A job that logs only some steps may have died in a save of a later step than the last one that it logged.
    let job_may_have_died_in_it = evidence.has_trackers || history.ended_at.is_some_and(|ended_at| step >= ended_at);
    let is_in_the_journal = history.checkpoint.as_ref().is_some_and(|verified| step <= verified.step);
    is_the_newest && job_may_have_died_in_it && !is_in_the_journal
}

struct Search<'a> {
    evidence: &'a Evidence<'a>,
    /// The checkpoints that were tried and rejected, each with the reason.
    rejected: HashMap<&'a Path, String>,
}

impl<'a> Search<'a> {
    /// Good converted weights, if there are any. Those that a tracker file names are preferred.
    fn initial_weights(&mut self) -> Result<Option<&'a CheckpointDir>, Undecided<'a>> {
        let mut weights: Vec<&CatalogEntry> =
            self.evidence.entries.iter().filter(|entry| is_initial_weights(entry)).collect();
        weights.sort_by_key(|entry| !entry.facts.tracked);
        self.first_good(weights)
    }

    fn first_good(
        &mut self,
        candidates: impl IntoIterator<Item = &'a CatalogEntry>,
    ) -> Result<Option<&'a CheckpointDir>, Undecided<'a>> {
        for entry in candidates {
            match self.reason_to_reject(entry).map_err(|need| (entry, need))? {
                Some(why) => self.rejected.insert(&entry.dir.path, why),
                None => return Ok(Some(&entry.dir)),
            };
        }
        Ok(None)
    }

    fn reason_to_reject(&self, entry: &CatalogEntry) -> Result<Option<String>, Need> {
        // A suspect checkpoint is rejected first, which saves reading it against its checksums.
        if let Some(why) = self.evidence.suspicion(entry) {
            return Ok(Some(why));
        }
        if let Some(why) = objection(entry, self.evidence.compared)? {
            return Ok(Some(why));
        }
        if may_be_cut_short(self.evidence, entry) {
            return Ok(Some("nothing shows that its save finished".to_owned()));
        }
        Ok(None)
    }

    /// The launch from these checkpoints. It sets aside whatever the job might load instead, or collide with in a save.
    fn launch(&self, persistent: Option<&CheckpointDir>, non_persistent: Option<&CheckpointDir>) -> Choice {
        let evidence = self.evidence;
        let mut to_set_aside = BTreeMap::new();
        for entry in evidence.entries.iter().filter(|entry| entry.is_recognised()) {
            let CatalogEntry { dir, facts, .. } = entry;
            let chosen =
                if dir.kind == CheckpointKind::NonPersistent { non_persistent.or(persistent) } else { persistent };
            let is_newer = chosen.is_none_or(|chosen| dir.step > chosen.step);
            let is_a_leftover = evidence.dead_saves_are_recognisable
                && was_interrupted(entry)
                && !facts.pinned
                && facts.exclusion.is_none();
            let rejection = self.rejected.get(&*dir.path);
            if is_newer || is_a_leftover || rejection.is_some() {
                to_set_aside.insert(dir.path.clone(), rejection.cloned().or_else(|| entry.problem()));
            }
        }
        let tracked = evidence.persistent.by_text.map(|index| &evidence.entries[index].dir);
        Choice::Launch(ResumePlan {
            persistent: persistent.cloned(),
            non_persistent: non_persistent.cloned(),
            to_set_aside,
            skips_a_suspect: evidence.entries.iter().any(|entry| evidence.is_complete_but_suspect(entry)),
            repairs_trackers: evidence.has_trackers && (evidence.trackers_are_inconsistent || tracked != persistent),
        })
    }
}
