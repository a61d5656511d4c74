//! When the checkpoints get a round of pruning, hashing or watching the disk, and what a full disk leads to.

use std::time::Duration;

use super::machine::Transition;
use super::*;
use crate::domain::retention::{Forecast, Outlook};

const DISK_FULL: &str = "disk-full";
const DISK_POLL: Duration = Duration::from_secs(5);
/// A finished run is closed once its last save has been pruned after, unless that takes longer than this.
const LAST_ROUND_WITHIN: Duration = Duration::from_secs(600);

/// It outlasts an attempt, since a round may.
#[derive(Debug, Default)]
pub(super) struct Maintenance {
    asked: Option<Occasion>,
    pruned_for: Option<Occasion>,
    unhashed: bool,
    hashing: bool,
    pub due: Duration,
    pub forecast: Option<Forecast>,
    /// The occasion that the forecast is of, unless a save was under way.
    forecast_for: Option<Occasion>,
    finished: Option<Duration>,
}

/// Whenever this changes, a prune is due.
#[derive(Clone, Debug, PartialEq)]
struct Occasion {
    attempt: u32,
    training: bool,
    checkpoint: Option<u64>,
    confirmed: bool,
    ended: bool,
}

impl Transition<'_> {
    fn occasion(&self) -> Option<Occasion> {
        let attempt = self.state.run.open_attempt().filter(|attempt| attempt.was_launched())?;
        let checkpoint = self.state.run.checkpoint.as_ref().map(|checkpoint| checkpoint.step);
        let saves_here = self.state.checkpoints()?.elsewhere.is_none();
        saves_here.then_some(Occasion {
            attempt: attempt.number,
            training: attempt.has_trained(),
            checkpoint,
            confirmed: self.state.job()?.progress.saving.is_none_or(|saving| Some(saving) != checkpoint),
            ended: attempt.has_ended(),
        })
    }

    pub(super) fn take_in_round(&mut self, task: MaintenanceTask, report: MaintenanceReport) {
        let maintenance = &mut self.state.maintenance;
        let told = maintenance.forecast.as_ref().and_then(Forecast::concern);
        maintenance.unhashed |= report.unhashed || task == MaintenanceTask::Prune;
        maintenance.hashing &= task != MaintenanceTask::Hash;
        if let Some(occasion) = maintenance.asked.take_if(|_| task != MaintenanceTask::Hash) {
            maintenance.due = self.now.uptime + DISK_POLL;
            maintenance.forecast_for = Some(occasion.clone()).filter(|_| !report.saving && report.forecast.is_some());
            maintenance.forecast = report.forecast.or(maintenance.forecast.take());
            if task == MaintenanceTask::Prune {
                maintenance.pruned_for = Some(occasion);
            }
        }
        let worse =
            maintenance.forecast.as_ref().filter(|forecast| forecast.concern() > told).and_then(Forecast::warning);
        report
            .records
            .into_iter()
            .chain(worse.map(|message| Record::DiskLow { message }))
            .for_each(|record| self.record(record));
        report.warnings.into_iter().for_each(|warning| self.warn(warning));
    }

    /// A stop's checkpoint is seen to after the receipt. Only a prune goes ahead, since that save may need its room.
    pub(super) fn ask_for_a_round(&mut self) {
        let Some((occasion, attempt)) = self.occasion().zip(self.state.run.open_attempt().cloned()) else { return };
        let Some(progress) = self.state.job().map(|job| &job.progress) else { return };
        let stopping = attempt.stop.as_ref().is_some_and(|stop| stop.timed_out.is_empty());
        let is_over = attempt.has_exited() && !self.awaits_last_round();
        if is_over || stopping && progress.is_leaving() || self.state.mount_trouble().is_some() {
            return;
        }
        let (step, target, saving) = (progress.step, progress.target, progress.saving.is_some());
        let maintenance = &mut self.state.maintenance;
        let mut ask = |task| {
            self.actions.push(Action::Round(Box::new(attempt.clone()), MaintenanceRequest { task, step, target }))
        };
        let prune_is_due = maintenance.pruned_for.as_ref() != Some(&occasion);
        if maintenance.asked.is_none() && (prune_is_due || !stopping && !saving && self.now.uptime >= maintenance.due) {
            ask(if prune_is_due { MaintenanceTask::Prune } else { MaintenanceTask::WatchDisk });
            maintenance.asked = Some(occasion);
        }
        if maintenance.unhashed && !maintenance.hashing && !stopping {
            ask(MaintenanceTask::Hash);
            (maintenance.unhashed, maintenance.hashing) = (false, true);
        }
    }

    /// Whoever waits for a run to finish then finds its checkpoints as they will stay.
    pub(super) fn awaits_last_round(&self) -> bool {
        let State { run, maintenance, callers, .. } = &*self.state;
        let finished =
            |attempt: &Attempt| attempt.stop.is_none() && attempt.result().is_some_and(AttemptResult::is_final);
        run.open_attempt().is_some_and(finished)
            && callers.has_been_briefed()
            && maintenance.finished.is_none_or(|since| self.now.uptime < since + LAST_ROUND_WITHIN)
            && self.occasion().is_some_and(|occasion| {
                maintenance.pruned_for != Some(occasion) || maintenance.unhashed || maintenance.hashing
            })
    }

    pub(super) fn note_finish(&mut self) {
        let ended = self.state.run.open_attempt().is_some_and(|attempt| attempt.has_ended());
        let since = &mut self.state.maintenance.finished;
        *since = ended.then(|| since.unwrap_or(self.now.uptime));
    }

    /// With room for one save, that save is the stop's. With room for none, the job is ended only if it has just saved:
    /// otherwise it has steps to lose, and somebody may yet make room.
    pub(super) fn guard_disk(&mut self) {
        let State { run, maintenance, .. } = &*self.state;
        let Some((attempt, job)) = run.open_attempt().zip(self.state.job()) else { return };
        let ours_to_stop =
            attempt.spec.stop_when_full && !attempt.attached && attempt.stop.is_none() && attempt.is_live();
        let current = maintenance.forecast_for.is_some() && maintenance.forecast_for == self.occasion();
        let current = current && self.state.mount_trouble().is_none();
        if !ours_to_stop || !current || !attempt.has_trained() || job.progress.is_leaving() {
            return;
        }
        let room_to_save = match maintenance.forecast.as_ref().map(|forecast| forecast.outlook) {
            Some(Outlook::OneSave) if job.progress.saving.is_none() => true,
            Some(Outlook::Full) if self.state.watch.stopping.saw_a_save_just_now(self.now.uptime) => false,
            _ => return,
        };
        self.stop_unasked(DISK_FULL, StopKind::DiskFull { room_to_save });
    }
}
