//! Notices a run that trains on and no longer produces good checkpoints.
//!
//! A save is bad if the job has confirmed it and no good checkpoint came of it. It is overdue if the job has trained
//! past the step at which it was to be made. Either is told once, and nothing is done to the job.

use std::time::Duration;

use super::machine::{SECOND_LOOK, Transition};
use super::*;
use crate::domain::framework::Progress;

/// On a local disk, a look can still fall between the writes of two trackers.
const SECOND_LOCAL_LOOK: Duration = Duration::from_secs(2);
/// A save in the background is overdue after this many times `watchdog.floor`, even if no other is due yet.
const FLOORS_FOR_A_SAVE: u32 = 12;
/// A job that does not say how often it saves is overdue after this many times the longest gap so far.
const GAPS_TO_WAIT: u64 = 2;

/// A checkpoint that should be there, and was not at the last look.
#[derive(Clone, Copy, Debug)]
pub(super) struct Awaited {
    step: u64,
    since: Duration,
    /// When the wait was over. Only a look from then on counts.
    overdue_since: Option<Duration>,
}

impl Awaited {
    pub fn overdue_step(self) -> Option<u64> {
        self.overdue_since.map(|_| self.step)
    }
}

/// The last step whose checkpoint the job has said is saved.
pub(super) fn confirmed(progress: &Progress) -> Option<u64> {
    let declared = &progress.declared;
    // Non-persistent saves are logged in the same words.
    let is_persistent =
        |step: &u64| !declared.saves_non_persistent || declared.save_interval.is_some_and(|it| step.is_multiple_of(it));
    progress.last_save.filter(|_| progress.saving.is_none()).filter(is_persistent)
}

/// The first step after `saved` at which a save was due, if the job has trained past it.
fn missed(attempt: &Attempt, progress: &Progress, saved: Option<u64>) -> Option<u64> {
    let began = progress.first_step.or(attempt.non_persistent).or(attempt.resumes_from);
    let began = began.or(progress.first_step_line);
    let from = saved.max(began)?;
    let due = match progress.declared.save_interval {
        Some(interval) => from.checked_add(1)?.checked_next_multiple_of(interval)?,
        None => from.checked_add(attempt.longest_save_gap?.checked_mul(GAPS_TO_WAIT)?)?,
    };
    Some(due).filter(|due| progress.step > Some(*due))
}

/// How long the checkpoint of `step` may still take, once the job is past it.
fn allowance(attempt: &Attempt, progress: &Progress, step: u64) -> Duration {
    let floor = attempt.spec.watchdog.floor.0;
    let is_in_background = progress.saves_in_background || progress.declared.async_save;
    match progress.declared.save_interval {
        _ if confirmed(progress) >= Some(step) => Duration::ZERO,
        Some(_) if !is_in_background => Duration::ZERO,
        Some(interval) if progress.step <= Some(step.saturating_add(interval)) => {
            floor.saturating_mul(FLOORS_FOR_A_SAVE)
        }
        _ => floor,
    }
}

/// Says what became of the save of `step`.
pub(super) fn describe(step: u64, progress: &Progress, report: &CheckpointReport) -> String {
    let what = if confirmed(progress) >= Some(step) { "is not good" } else { "is overdue" };
    let why = match &report.problem {
        Some(problem) => problem,
        None if report.unfinished.contains(&step) => "it was begun, and is not complete",
        None => "nothing of it is in the checkpoint folder",
    };
    format!("the save of step {step} {what}: {why}")
}

impl Transition<'_> {
    pub(super) fn watch_the_saves(&mut self) {
        let (uptime, is_steady) = (self.now.uptime, self.state.mount_trouble().is_none());
        let State { run, watch, .. } = &mut *self.state;
        let awaited = watch.awaited_save.take();
        // A stop's receipt, or the verdict on an exit, speaks of the last save.
        let attempt = run.open_attempt().filter(|it| it.was_launched() && it.stop.is_none() && it.is_live());
        let (Some(attempt), Some(job), Some(report)) = (attempt, &watch.job.latest, &watch.checkpoints.latest) else {
            return;
        };
        if !is_steady || job.saves_nothing || report.has_no_folder || run.restart_state.bad_save.is_some() {
            return;
        }
        let (progress, saved) = (&job.progress, run.checkpoint.as_ref().map(|checkpoint| checkpoint.step));
        let lacking = confirmed(progress).filter(|step| Some(*step) > saved);
        let Some(step) = lacking.into_iter().chain(missed(attempt, progress, saved)).min() else { return };
        let awaited = awaited.filter(|awaited| Some(awaited.step) > saved);
        let awaited =
            watch.awaited_save.insert(awaited.unwrap_or(Awaited { step, since: uptime, overdue_since: None }));

        let second_look = if report.is_on_a_network { SECOND_LOOK } else { SECOND_LOCAL_LOOK };
        if uptime - awaited.since < allowance(attempt, progress, awaited.step).saturating_add(second_look) {
            return;
        }
        watch.checkpoints.nudged |= awaited.overdue_since.is_none();
        if watch.checkpoints.was_asked_since(*awaited.overdue_since.get_or_insert(uptime)) {
            let bad = BadSave { step: awaited.step, why: describe(awaited.step, progress, report), last_good: saved };
            self.record(Record::SaveWentBad(bad));
        }
    }
}
