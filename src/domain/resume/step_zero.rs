//! Decides whether a run that has no good checkpoint may train from step 0.
//!
//! It may only if nothing suggests that it has ever finished a save. An empty folder can also mean a disk that is not
//! mounted or a changed `checkpoints.dir`, and starting over would then waste all the training so far.

use std::collections::HashMap;
use std::path::Path;

use super::{Evidence, was_interrupted};
use crate::domain::health::{CatalogEntry, Health, TrackerState};

/// A refusal lists the reasons for at most this many checkpoints.
const MAX_LISTED: usize = 5;

/// Why the run may not train from step 0, if it may not. `rejected` has the reason for each checkpoint that was tried.
pub(super) fn refusal(evidence: &Evidence<'_>, rejected: &HashMap<&Path, String>) -> Option<String> {
    let Evidence { dir, entries, resume_context, .. } = evidence;
    let saves: Vec<&CatalogEntry> =
        entries.iter().filter(|entry| entry.dir.step > 0 && entry.is_recognised()).collect();
    let in_the_journal = resume_context.checkpoint.as_ref().filter(|known| known.step > 0);
    let is_tracked = names_a_save(evidence.persistent, entries) || names_a_save(evidence.non_persistent, entries);

    if saves.is_empty() {
        let sign = match in_the_journal {
            Some(known) if known.path.parent() != Some(dir) => {
                return Some(format!(
                    "{} has no checkpoint, but this run saved {}. Set checkpoints.dir to that checkpoint's folder, \
                     or move the \
                     checkpoints here; `trainctl start --fresh` trains from step 0",
                    dir.display(),
                    known.path.display()
                ));
            }
            Some(known) => format!("this run saved step {}", known.step),
            None if is_tracked => "a tracker file there names one".to_owned(),
            None => return None,
        };
        return Some(format!(
            "{} has no checkpoint, but {sign}. Check that its disk is mounted, or put the checkpoints back \
             (`trainctl rollback --undo`, if they were set aside); `trainctl start --fresh` trains from step 0",
            dir.display()
        ));
    }

    // A job that died in its very first save has lost nothing, so it may start over.
    let some_save_finished = saves
        .iter()
        .any(|entry| entry.sealed || entry.facts.health == Health::Corrupt || evidence.is_complete_but_suspect(entry));
    let all_were_interrupted =
        saves.len() == 1 || (evidence.dead_saves_are_recognisable && saves.iter().all(|entry| was_interrupted(entry)));
    // An old Bridge writes its trackers before a save's last files. So they prove nothing if trainctl saw the last
    // attempt begin at step 0.
    let trackers_prove_a_save = is_tracked && !resume_context.began_at_step_0;
    if some_save_finished || !all_were_interrupted || in_the_journal.is_some() || trackers_prove_a_save {
        return Some(none_is_good(evidence, rejected));
    }
    None
}

/// Whether the tracker files refer to a step after 0, whether or not that checkpoint exists.
fn names_a_save(trackers: &TrackerState, entries: &[CatalogEntry]) -> bool {
    let state_is_past_step_0 = trackers.by_state.is_none_or(|index| entries[index].dir.step > 0);
    trackers.text_step > Some(0) || (trackers.state_bytes > Some(0) && state_is_past_step_0)
}

/// The refusal for a folder whose checkpoints were all rejected.
pub(super) fn none_is_good(evidence: &Evidence<'_>, rejected: &HashMap<&Path, String>) -> String {
    let newest_first = evidence.entries.iter().rev();
    let tried = newest_first.filter_map(|entry| Some((entry.dir.step, rejected.get(&*entry.dir.path)?)));
    let reasons: String = tried.take(MAX_LISTED).map(|(step, why)| format!("\n  step {step}: {why}")).collect();
    format!(
        "{} has checkpoints, and none is good:{reasons}\nRestore one, choose a complete one with `trainctl rollback \
         --to STEP`, or run `trainctl start --fresh` to set them aside and train from step 0",
        evidence.dir.display()
    )
}
