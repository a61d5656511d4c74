//! Schedules the pruning and hashing of checkpoints and the disk forecast, and stops the job before the disk fills up.

use std::time::Duration;

use super::{State, Transition, track_since};
use crate::domain::retention::{Forecast, Outlook};
use crate::domain::run::{
    Action, Attempt, AttemptResult, MaintenanceReport, MaintenanceRequest, MaintenanceTask, Record, StopKind,
};

/// The id of the stop request that a full disk causes.
const REQUEST_ID: &str = "disk-full";
const DISK_POLL_INTERVAL: Duration = Duration::from_secs(5);
/// A finished run waits for its last pruning and hashing before it is closed, but for no longer than this.
const MAX_WAIT_FOR_FINAL_MAINTENANCE: Duration = Duration::from_secs(600);

/// The state of the maintenance tasks. It is kept from one attempt to the next, because a task can outlast an attempt.
#[derive(Debug, Default)]
pub(super) struct Maintenance {
    /// If a prune or a disk check is running, the milestone at which it was requested.
    running_for: Option<Milestone>,
    /// The milestone at which the last completed prune was requested.
    pruned_for: Option<Milestone>,
    /// A checkpoint may be waiting for its checksums.
    needs_hashing: bool,
    is_hashing: bool,
    pub next_disk_poll: Duration,
    pub forecast: Option<Forecast>,
    /// The milestone that `forecast` describes. This is `None` if a save was in progress, or the last forecast failed.
    forecast_for: Option<Milestone>,
    /// When this supervisor first saw that the open attempt had a result.
    attempt_ended_at: Option<Duration>,
}

/// How far the run has got, in the respects that matter to retention. Whenever this changes, a prune is due.
#[derive(Clone, Debug, PartialEq)]
struct Milestone {
    attempt: u32,
    has_trained: bool,
    checkpoint_step: Option<u64>,
    /// The log does not show that checkpoint as still being saved.
    is_save_confirmed: bool,
    has_ended: bool,
}

impl Transition<'_> {
    /// The current milestone. Returns `None` until the job is launched and known to save to `checkpoints.dir`.
    fn milestone(&self) -> Option<Milestone> {
        let attempt = self.state.run.open_attempt().filter(|attempt| attempt.was_launched())?;
        if self.state.checkpoints()?.saves_elsewhere.is_some() {
            return None;
        }
        let checkpoint_step = self.state.run.checkpoint_step();
        Some(Milestone {
            attempt: attempt.number,
            has_trained: attempt.has_trained(),
            checkpoint_step,
            is_save_confirmed: self.state.job()?.progress.saving.is_none_or(|saving| Some(saving) != checkpoint_step),
            has_ended: attempt.has_ended(),
        })
    }

    pub(super) fn handle_maintenance_report(&mut self, task: MaintenanceTask, report: MaintenanceReport) {
        let maintenance = &mut self.state.maintenance;
        let previous_concern = maintenance.forecast.as_ref().and_then(Forecast::concern);
        if report.unhashed || task == MaintenanceTask::Prune {
            maintenance.needs_hashing = true;
        }
        if task == MaintenanceTask::Hash {
            maintenance.is_hashing = false;
        } else if let Some(milestone) = maintenance.running_for.take() {
            maintenance.next_disk_poll = self.now.uptime + DISK_POLL_INTERVAL;
            maintenance.forecast_for = (report.forecast.is_some() && !report.saving).then(|| milestone.clone());
            if report.forecast.is_some() {
                maintenance.forecast = report.forecast;
            }
            if task == MaintenanceTask::Prune {
                maintenance.pruned_for = Some(milestone);
            }
        }
        let worse_forecast = maintenance.forecast.as_ref().filter(|forecast| forecast.concern() > previous_concern);
        let disk_warning = worse_forecast.and_then(Forecast::warning);

        for record in report.records {
            self.record(record);
        }
        if let Some(message) = disk_warning {
            self.record(Record::DiskLow { message });
        }
        for warning in report.warnings {
            self.warn(warning);
        }
    }

    /// Requests the maintenance tasks that are due.
    ///
    /// During a stop only pruning goes ahead, because the stop's save may need the space. The stop's own checkpoint is
    /// dealt with after the receipt.
    pub(super) fn schedule_maintenance(&mut self) {
        let Some(milestone) = self.milestone() else { return };
        let (Some(attempt), Some(job)) = (self.state.run.open_attempt(), self.state.job()) else { return };
        let is_stopping = attempt.stop.as_ref().is_some_and(|stop| stop.timed_out.is_empty());
        let is_over = attempt.has_exited() && !self.awaits_final_maintenance();
        if is_over || (is_stopping && job.progress.is_exiting()) || !self.state.mounts_are_healthy() {
            return;
        }

        let may_poll_disk = !is_stopping && job.progress.saving.is_none();
        let maintenance = &self.state.maintenance;
        let task = if maintenance.running_for.is_some() {
            None
        } else if maintenance.pruned_for.as_ref() != Some(&milestone) {
            Some(MaintenanceTask::Prune)
        } else if may_poll_disk && self.now.uptime >= maintenance.next_disk_poll {
            Some(MaintenanceTask::WatchDisk)
        } else {
            None
        };
        let should_hash = maintenance.needs_hashing && !maintenance.is_hashing && !is_stopping;

        if let Some(task) = task {
            self.state.maintenance.running_for = Some(milestone);
            self.request_maintenance(task);
        }
        if should_hash {
            self.state.maintenance.needs_hashing = false;
            self.state.maintenance.is_hashing = true;
            self.request_maintenance(MaintenanceTask::Hash);
        }
    }

    fn request_maintenance(&mut self, task: MaintenanceTask) {
        let (Some(attempt), Some(job)) = (self.state.run.open_attempt(), self.state.job()) else { return };
        let request = MaintenanceRequest { task, step: job.progress.step, target: job.progress.target };
        self.actions.push(Action::Maintain(Box::new(attempt.clone()), request));
    }

    /// Whether a finished run is still to be pruned or hashed.
    ///
    /// Its attempt stays open until then, so a script that waits for the run finds the checkpoints as they will stay.
    pub(super) fn awaits_final_maintenance(&self) -> bool {
        let State { run, maintenance, callers, .. } = &*self.state;
        let has_finished = run
            .open_attempt()
            .is_some_and(|attempt| attempt.stop.is_none() && attempt.result().is_some_and(AttemptResult::is_final));
        let has_time_left =
            maintenance.attempt_ended_at.is_none_or(|ended| self.now.uptime < ended + MAX_WAIT_FOR_FINAL_MAINTENANCE);
        let has_work_left = self.milestone().is_some_and(|milestone| {
            maintenance.pruned_for != Some(milestone) || maintenance.needs_hashing || maintenance.is_hashing
        });
        has_finished && callers.is_caught_up() && has_time_left && has_work_left
    }

    /// Starts the timer for the final maintenance once the open attempt has a result.
    pub(super) fn track_attempt_end(&mut self) {
        let has_ended = self.state.run.open_attempt().is_some_and(Attempt::has_ended);
        track_since(&mut self.state.maintenance.attempt_ended_at, has_ended, self.now.uptime);
    }

    /// Stops the job when the checkpoint disk is nearly full.
    ///
    /// If one more save fits, the stop makes that save. If none fits, the job is ended only if it has just saved.
    /// Otherwise it has steps to lose, and somebody may yet free some space.
    pub(super) fn stop_before_disk_fills(&mut self) {
        let State { run, maintenance, observed, .. } = &*self.state;
        let (Some(attempt), Some(job)) = (run.live_attempt(), self.state.job()) else { return };
        let may_stop = attempt.spec.stop_when_full && !attempt.attached && attempt.stop.is_none();
        let is_training = attempt.has_trained() && !job.progress.is_exiting();
        let forecast_is_current = maintenance.forecast_for.is_some()
            && maintenance.forecast_for == self.milestone()
            && self.state.mounts_are_healthy();
        if !may_stop || !is_training || !forecast_is_current {
            return;
        }
        let room_to_save = match maintenance.forecast.as_ref().map(|forecast| forecast.outlook) {
            Some(Outlook::OneSave) if job.progress.saving.is_none() => true,
            Some(Outlook::Full) if observed.stop.saw_a_save_recently(self.now.uptime) => false,
            _ => return,
        };
        self.request_own_stop(REQUEST_ID, StopKind::DiskFull { room_to_save });
    }
}
