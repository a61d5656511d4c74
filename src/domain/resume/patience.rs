//! How long a choice has to hold before it is acted on, where a look at the folder can be wrong.

use std::time::Duration;

use super::{Choice, Evidence};
use crate::domain::health::{CatalogEntry, Health};

const SECOND_LOOK_AFTER: Duration = Duration::from_secs(1);
pub const A_LOSS_IS_BELIEVED_AFTER: Duration = Duration::from_secs(30);
const GIVES_UP_AFTER: Duration = Duration::from_secs(90);
/// One look can outlast [`GIVES_UP_AFTER`], since it may read a whole checkpoint.
const LEAST_CHANGES: u32 = 3;

/// How much a choice would cost if the look behind it were wrong.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Doubt {
    /// It moves nothing, and resumes from all that the run is known to have saved.
    None,
    /// It moves only what was never known to be good, repairs the trackers, or trains from step 0.
    Slight,
    /// It gives up a checkpoint that once was whole, or refuses.
    Grave,
}

/// What one launch remembers of its looks.
#[derive(Default)]
pub struct Patience {
    /// The last choice, and since when every look has led to it.
    held: Option<(Choice, Duration)>,
    changes: u32,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Wait {
    Over,
    LookAgainIn(Duration),
    /// The answers keep changing, so none can be believed.
    InVain,
}

impl Doubt {
    pub fn of(choice: &Choice, evidence: &Evidence<'_>) -> Self {
        let Choice::Launch(resumption) = choice else { return Self::Grave };
        let Evidence { entries, persistent, non_persistent, resume_context, hashed_steps, .. } = evidence;
        let by_trackers = [persistent, non_persistent]
            .map(|tracked| tracked.by_text.map(|index| entries[index].found.step).or(tracked.text_step));
        let by_the_journal = resume_context.checkpoint.as_ref().map(|known| known.step);
        let once_whole =
            || by_trackers.into_iter().chain([by_the_journal]).flatten().chain(hashed_steps.iter().copied());
        // Those are given up for what the user or the log has said, and not for how they look.
        let is_unwanted =
            |entry: &CatalogEntry| evidence.fresh && entry.found.step > 0 || evidence.is_a_whole_suspect(entry);

        let is_a_loss = |entry: &CatalogEntry| {
            let looks_whole = entry.sealed || entry.facts.tracked || entry.facts.health == Health::Unknown;
            let was_whole = looks_whole || once_whole().any(|step| step == entry.found.step);
            resumption.leaving.contains_key(&entry.found.path) && was_whole && !is_unwanted(entry)
        };
        let is_out_of_sight = |step: u64| {
            let is_listed = entries.iter().any(|entry| entry.found.step == step && entry.is_recognised());
            step > resumption.step().unwrap_or(0) && !is_listed
        };
        // A script that is meant to start afresh may well have emptied the folder itself.
        let falls_short = !evidence.fresh && once_whole().any(is_out_of_sight);
        if falls_short || entries.iter().any(is_a_loss) || persistent.has_zeros || non_persistent.has_zeros {
            return Self::Grave;
        }
        let is_plain = resumption.leaving.is_empty() && !resumption.repairs_trackers && resumption.step() > Some(0);
        if is_plain { Self::None } else { Self::Slight }
    }
}

impl Patience {
    /// Takes in the choice of a look. `now` counts from the first look.
    pub fn weigh(&mut self, now: Duration, choice: &Choice, doubt: Doubt) -> Wait {
        self.changes += u32::from(self.held.take_if(|(held, _)| held != choice).is_some());
        let (_, since) = self.held.get_or_insert_with(|| (choice.clone(), now));
        let needed = match doubt {
            Doubt::None => Duration::ZERO,
            Doubt::Slight => SECOND_LOOK_AFTER,
            Doubt::Grave => A_LOSS_IS_BELIEVED_AFTER,
        };
        if now >= *since + needed {
            Wait::Over
        } else if *since > GIVES_UP_AFTER && self.changes >= LEAST_CHANGES {
            Wait::InVain
        } else {
            Wait::LookAgainIn(SECOND_LOOK_AFTER)
        }
    }
}
