//! Detects a run that keeps training but no longer produces good checkpoints.
//!
//! A save is bad if the job has logged it as done and no good checkpoint came of it. It is overdue if the job has
//! trained past the step at which it should have been made. Either is reported once, and the job is left running.

use std::time::Duration;

use super::{NETWORK_FS_SETTLE_TIME, State, Transition};
use crate::domain::framework::Progress;
use crate::domain::run::{Attempt, BadSave, CheckpointReport, JobReport, Record};

/// Bad news from a local disk must last this long, because a scan can fall between the writes of two tracker files.
const LOCAL_DISK_SETTLE_TIME: Duration = Duration::from_secs(2);
/// A background save may take this many times `watchdog.floor` (2 hours by default), if no other save falls due first.
const BACKGROUND_SAVE_FLOORS: u32 = 12;
/// If the job does not say how often it saves, a save is due after this many times the longest gap between two so far.
const SAVE_GAP_FACTOR: u64 = 2;

/// A checkpoint that should exist, and that the last scan did not find.
#[derive(Clone, Copy, Debug)]
pub(super) struct AwaitedSave {
    step: u64,
    since: Duration,
    /// When its time ran out. Only a scan that was requested after this can show that the save is bad.
    overdue_since: Option<Duration>,
}

impl AwaitedSave {
    /// The checkpoint's step, if its time has run out.
    pub fn overdue_step(self) -> Option<u64> {
        self.overdue_since.is_some().then_some(self.step)
    }
}

impl Transition<'_> {
    /// Records a bad or overdue save.
    pub(super) fn check_saves(&mut self) {
        let uptime = self.now.uptime;
        let mounts_are_healthy = self.state.mounts_are_healthy();
        let State { run, observed, .. } = &mut *self.state;
        // Returning before this is put back ends the wait.
        let previously_awaited = observed.awaited_save.take();

        // During a stop or after an exit, the receipt or the attempt's result reports on the last save instead.
        let attempt = run.live_attempt().filter(|attempt| attempt.was_launched() && attempt.stop.is_none());
        let (Some(attempt), Some(job), Some(report)) = (attempt, observed.job.latest(), observed.checkpoints.latest())
        else {
            return;
        };
        if !mounts_are_healthy || job.saves_nothing || report.has_no_folder || run.restart_state.bad_save.is_some() {
            return;
        }

        let last_good = run.checkpoint_step();
        let logged_but_not_found = job.confirmed_save().filter(|step| Some(*step) > last_good);
        let skipped = first_missed_save(attempt, &job.progress, last_good);
        let Some(step) = [logged_but_not_found, skipped].into_iter().flatten().min() else { return };
        let awaited = observed.awaited_save.insert(match previously_awaited {
            Some(awaited) if Some(awaited.step) > last_good => awaited,
            _ => AwaitedSave { step, since: uptime, overdue_since: None },
        });

        if uptime - awaited.since < time_allowed(attempt, job, awaited.step).saturating_add(settle_time(report)) {
            return;
        }
        let why = report.describe_bad_save(awaited.step, job.last_regular_save());
        if awaited.overdue_since.is_none() {
            observed.checkpoints.poll_soon();
        }
        if observed.checkpoints.is_fresh_since(*awaited.overdue_since.get_or_insert(uptime)) {
            let bad_save = BadSave { step: awaited.step, why, last_good };
            self.record(Record::SaveWentBad(bad_save));
        }
    }
}

/// How long scans must miss a checkpoint before that is believed.
pub(super) fn settle_time(report: &CheckpointReport) -> Duration {
    if report.is_on_network_fs { NETWORK_FS_SETTLE_TIME } else { LOCAL_DISK_SETTLE_TIME }
}

/// The first step after `last_good` at which a save was due, if the job has trained past it.
fn first_missed_save(attempt: &Attempt, progress: &Progress, last_good: Option<u64>) -> Option<u64> {
    let began = progress.first_step.or(attempt.non_persistent).or(attempt.resumes_from).or(progress.first_step_line);
    let from = last_good.max(began)?;
    let due = match progress.declared.save_interval {
        Some(interval) => from.checked_add(1)?.checked_next_multiple_of(interval)?,
        None => from.checked_add(attempt.longest_save_gap?.checked_mul(SAVE_GAP_FACTOR)?)?,
    };
    (progress.step > Some(due)).then_some(due)
}

/// How long the checkpoint of `step` may still take to appear, once the job is past that step.
fn time_allowed(attempt: &Attempt, job: &JobReport, step: u64) -> Duration {
    if job.confirmed_save() >= Some(step) {
        return Duration::ZERO;
    }
    let progress = &job.progress;
    let floor = attempt.spec.watchdog.floor.0;
    let Some(interval) = progress.declared.save_interval else { return floor };
    let saves_in_background = progress.saves_in_background || progress.declared.async_save;
    if !saves_in_background {
        Duration::ZERO
    } else if progress.step <= Some(step.saturating_add(interval)) {
        floor.saturating_mul(BACKGROUND_SAVE_FLOORS)
    } else {
        floor
    }
}
