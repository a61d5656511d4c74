//! The supervisor's rounds: prune after each save, and keep the forecast of the disk current.

use std::time::{Duration, Instant};

use anyhow::Result;

use super::{CheckpointManager, is_under_way};
use crate::checkpoint::HashOptions;
use crate::checkpoint::prune::{self, Pruned};
use crate::domain::health::CheckpointFacts;
use crate::domain::retention::{Forecast, FreeSpaceFilter, Outlook, SaveRate};
use crate::domain::run::{MaintenanceReport, MaintenanceRequest, MaintenanceTask, Record};
use crate::domain::space::Space;

/// Some file systems show what was deleted as free only after a while.
const FREED_SHOWS_WITHIN: Duration = Duration::from_secs(60);
const TRIAL_WRITE_INTERVAL: Duration = Duration::from_secs(60);
/// The supervisor tells of an outage by itself, so a round only speaks of trouble that outlasts this.
const SETBACK_IS_TOLD_AFTER: Duration = Duration::from_secs(60);

/// What one attempt's rounds remember.
#[derive(Default)]
pub struct Pruner {
    last: Option<Pruned>,
    outlook: Outlook,
    first_step: Option<(u64, Instant)>,
    freed: Option<Freed>,
    trial_write: Option<(Option<String>, Instant)>,
    gauge: FreeSpaceFilter,
    /// What the gauge counts its time from.
    began: Option<Instant>,
    /// Since when a prune has been due that the file system has not let through.
    held_up_since: Option<Instant>,
}

/// The room that a prune must have left, until the next save.
struct Freed {
    room: Space,
    newest: Option<u64>,
    at: Instant,
}

pub fn record_of(pruned: &Pruned) -> Option<Record> {
    let steps: Vec<u64> = pruned.removed().map(|entry| entry.found.step).collect();
    let bytes = pruned.removed().map(|entry| entry.facts.bytes).sum();
    (!steps.is_empty()).then_some(Record::Pruned { steps, bytes })
}

impl Pruner {
    pub fn make(&mut self, manager: &CheckpointManager, round: &MaintenanceRequest) -> MaintenanceReport {
        let mut report = MaintenanceReport::default();
        // Between saves it goes by the last listing. A change of outlook is only believed after a prune.
        let calm =
            (round.task == MaintenanceTask::WatchDisk && !self.saw_a_save_under_way() && self.held_up_since.is_none())
                .then(|| self.forecast(manager, round).ok())
                .flatten()
                .filter(|forecast| forecast.as_ref().is_none_or(|forecast| forecast.outlook == self.outlook));
        let forecast = calm.map_or_else(|| self.prune(manager, round, &mut report), Ok);
        let is_held_up = forecast.as_ref().is_err_and(|error| manager.may_pass(error));
        self.held_up_since = is_held_up.then(|| self.held_up_since.unwrap_or_else(Instant::now));
        match forecast {
            Ok(forecast) => (report.forecast, report.saving) = (forecast, self.saw_a_save_under_way()),
            Err(_) if self.held_up_since.is_some_and(|since| since.elapsed() < SETBACK_IS_TOLD_AFTER) => {}
            Err(error) => report.warnings.push(format!("{error:#}")),
        }
        report
    }

    fn saw_a_save_under_way(&self) -> bool {
        self.last.iter().flat_map(Pruned::kept).any(|entry| is_under_way(&entry.facts))
    }

    fn prune(
        &mut self,
        manager: &CheckpointManager,
        round: &MaintenanceRequest,
        report: &mut MaintenanceReport,
    ) -> Result<Option<Forecast>> {
        let before = manager.stated_room()?;
        let mut pruned = match manager.prune(HashOptions::BACKGROUND) {
            // The disk needs watching all the more when nothing can be removed.
            Err(error) if !manager.may_pass(&error) => prune::failed(&manager.folder, &manager.activity, error)?,
            pruned => pruned?,
        };
        report.records.extend(record_of(&pruned));
        let setback = pruned.errors.extract_if(.., |error| manager.may_pass(error)).last();
        let setback = setback.or_else(|| Some(pruned.catalog.gap()?.into()).filter(|error| manager.may_pass(error)));
        let has_lasted = self.held_up_since.is_some_and(|since| since.elapsed() > SETBACK_IS_TOLD_AFTER);
        // For a while it says nothing of what can be pruned. One that lasts must not leave the disk unwatched.
        let setback = match setback {
            Some(error) if !has_lasted => return Err(error),
            lasting => lasting,
        };
        report.warnings = manager.warnings(&pruned);
        report.warnings.extend(pruned.errors.first().or(setback.as_ref()).map(|error| format!("{error:#}")));

        let newest = pruned.kept().last().map(|entry| entry.found.step);
        self.freed.take_if(|freed| freed.newest != newest);
        if let Some(before) = before.filter(|_| pruned.removed().next().is_some() && pruned.errors.is_empty()) {
            let room = pruned.removed().fold(before, |free, entry| free.plus(entry.facts.room));
            self.freed = Some(Freed { room, newest, at: Instant::now() });
        }
        self.last = Some(pruned);
        let forecast = self.forecast(manager, round)?;
        self.outlook = forecast.as_ref().map_or(Outlook::Ample, |forecast| forecast.outlook);
        Ok(forecast)
    }

    fn forecast(&mut self, manager: &CheckpointManager, round: &MaintenanceRequest) -> Result<Option<Forecast>> {
        let seconds_per_step = round.step.and_then(|step| {
            let (first, since) = *self.first_step.get_or_insert((step, Instant::now()));
            (step > first).then(|| since.elapsed().as_secs_f64() / (step - first) as f64)
        });
        self.trial_write.take_if(|(error, at)| error.is_some() || at.elapsed() > TRIAL_WRITE_INTERVAL);
        if self.trial_write.is_none() {
            self.trial_write = Some((manager.try_a_write()?.err().map(|error| error.to_string()), Instant::now()));
        }
        let write_error = self.trial_write.as_ref().and_then(|(error, _)| error.clone());
        let Some((pruned, free)) = self.last.as_ref().zip(manager.free_room()?) else { return Ok(None) };
        // Once it has shown, the file system's word holds again.
        self.freed.take_if(|freed| freed.at.elapsed() > FREED_SHOWS_WITHIN || free.room.holds(freed.room));
        let room = self.freed.as_ref().map_or(free.room, |freed| freed.room);
        let left: Vec<CheckpointFacts> = pruned.kept().map(|entry| entry.facts.clone()).collect();
        let pace = SaveRate {
            seconds_per_step,
            target: round.target,
            cannot_prune: !pruned.errors.is_empty(),
            ..SaveRate::default()
        };
        let forecast_with = |room| manager.forecast_from(&pruned.catalog, &left, room, pace);
        let taken = left.iter().fold(Space::default(), |taken, facts| taken.plus(facts.room));
        let now = self.began.get_or_insert_with(Instant::now).elapsed();
        let room = match free.is_certain {
            true => Some(self.gauge.accept(room, taken)),
            false => self.gauge.believe(now, room, taken, |room| forecast_with(room).outlook),
        };
        Ok(room.map(|room| Forecast { write_error, ..forecast_with(room) }))
    }
}
