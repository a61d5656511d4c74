//! How long a [`Choice`] must stay the same before a launch acts on it.
//!
//! A network file system can hide files, or show stale ones, for a while. The more a wrong reading would cost, the
//! longer the launch keeps reading the folder again.

use std::time::Duration;

use super::{Choice, Evidence, ResumePlan};
use crate::domain::health::{CatalogEntry, Health};

/// The pause between two readings of the folder.
const RECHECK_AFTER: Duration = Duration::from_secs(1);
/// How long a checkpoint that was once complete must look missing or damaged before the launch gives it up.
pub const CONFIRM_LOSS_AFTER: Duration = Duration::from_secs(30);
/// The launch fails if the choice is still changing after this long.
const GIVE_UP_AFTER: Duration = Duration::from_secs(90);
/// It must also have changed this often, because a single reading that hashes a large checkpoint can take minutes.
const MIN_CHANGES_TO_GIVE_UP: u32 = 3;

/// How much a choice would cost if the reading behind it were wrong.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Risk {
    /// The choice moves nothing, and resumes from the newest step that the run is known to have saved.
    None,
    /// It moves only checkpoints that were never known to be good, repairs the trackers, or trains from step 0.
    Low,
    /// It gives up a checkpoint that was once complete, or it refuses to launch.
    High,
}

/// Follows the choices that one launch's readings lead to, until one has held for long enough.
#[derive(Default)]
pub struct Confirmation {
    /// The latest choice, and since when every reading has led to it.
    held: Option<(Choice, Duration)>,
    changes: u32,
}

/// What the launch does after a reading.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Wait {
    /// The choice has held for long enough to act on.
    Over,
    RecheckIn(Duration),
    /// The choice keeps changing, so no reading can be trusted.
    GiveUp,
}

impl Risk {
    pub fn of(choice: &Choice, evidence: &Evidence<'_>) -> Self {
        let Choice::Launch(resumption) = choice else { return Self::High };
        if gives_up_a_save(resumption, evidence) || evidence.persistent.has_zeros || evidence.non_persistent.has_zeros {
            Self::High
        } else if resumption.to_set_aside.is_empty() && !resumption.repairs_trackers && resumption.step() > Some(0) {
            Self::None
        } else {
            Self::Low
        }
    }
}

/// Whether the launch would do without a checkpoint that was once complete, only because of how the folder reads now.
fn gives_up_a_save(resumption: &ResumePlan, evidence: &Evidence<'_>) -> bool {
    let saved_steps = steps_known_to_be_saved(evidence);

    let is_missing = |step: u64| {
        let is_listed = evidence.entries.iter().any(|entry| entry.dir.step == step && entry.is_recognised());
        step > resumption.step().unwrap_or(0) && !is_listed
    };
    // With `--fresh`, the user's own script may well have emptied the folder.
    if !evidence.fresh && saved_steps.iter().copied().any(is_missing) {
        return true;
    }

    let is_given_up = |entry: &CatalogEntry| {
        let may_have_been_complete = entry.sealed
            || entry.facts.tracked
            || entry.facts.health == Health::Unknown
            || saved_steps.contains(&entry.dir.step);
        // These are set aside because of what the user asked for or the log showed, so a wrong reading changes nothing.
        let is_unwanted = (evidence.fresh && entry.dir.step > 0) || evidence.is_complete_but_suspect(entry);
        resumption.to_set_aside.contains_key(&entry.dir.path) && may_have_been_complete && !is_unwanted
    };
    evidence.entries.iter().any(is_given_up)
}

/// The steps that the tracker files, the journal or the checksums show to have been saved.
fn steps_known_to_be_saved(evidence: &Evidence<'_>) -> Vec<u64> {
    let [persistent, non_persistent] = [evidence.persistent, evidence.non_persistent]
        .map(|trackers| trackers.by_text.map(|index| evidence.entries[index].dir.step).or(trackers.text_step));
    let in_the_journal = evidence.resume_context.checkpoint.as_ref().map(|known| known.step);
    let named = [persistent, non_persistent, in_the_journal].into_iter().flatten();
    named.chain(evidence.hashed_steps.iter().copied()).collect()
}

impl Confirmation {
    /// Takes the choice from one more reading. `now` counts from the launch's first reading.
    pub fn observe(&mut self, now: Duration, choice: &Choice, doubt: Risk) -> Wait {
        if self.held.as_ref().is_some_and(|(held, _)| held != choice) {
            self.held = None;
            self.changes += 1;
        }
        let (_, since) = self.held.get_or_insert_with(|| (choice.clone(), now));
        let needed = match doubt {
            Risk::None => Duration::ZERO,
            Risk::Low => RECHECK_AFTER,
            Risk::High => CONFIRM_LOSS_AFTER,
        };
        if now >= *since + needed {
            Wait::Over
        } else if *since > GIVE_UP_AFTER && self.changes >= MIN_CHANGES_TO_GIVE_UP {
            Wait::GiveUp
        } else {
            Wait::RecheckIn(RECHECK_AFTER)
        }
    }
}
