//! Records what an attempt runs before it is launched, and notices code that has changed since the run was started.
//!
//! A record is worth less than the run. So only a frozen copy that cannot be used stops a launch, and any other lasting
//! failure here is a warning.

use std::sync::atomic::AtomicBool;

use anyhow::{Context, Result};
use jiff::Timestamp;

use super::Job;
use crate::checkpoint::manager::CheckpointManager;
use crate::checkpoint::provenance::{self, LatestAttempt, Provenance};
use crate::code::{Capture, Changes};
use crate::config::Config;
use crate::domain::run::{Attempt, Record, ResumePoint};
use crate::progress_sink::NoProgress;
use crate::runtime::{self, LaunchSpec, Variables};
use crate::shim::{data_state, protocol};
use crate::store::Store;
use crate::store::owner::Owner;
use crate::sys::reading;

/// How many changed files an event names.
const MAX_FILES_NAMED: usize = 10;

impl Job {
    /// Works out what the attempt will run, and records it beside the checkpoints.
    pub(super) fn prepare_code(
        &self,
        attempt: &Attempt,
        resume_point: &ResumePoint,
        stop_requested: &AtomicBool,
        record: &dyn Fn(Record),
    ) -> Result<LaunchSpec> {
        let snapshot = &self.snapshot;
        let config = &Config { attempt: attempt.number, ..snapshot.config.clone() };
        let mut launch = LaunchSpec::new(config, Variables::new()).map_err(anyhow::Error::msg)?;
        launch.env.extend(super::loggers::variables(snapshot, attempt));
        let mut provenance = Provenance {
            id: attempt.id(),
            attempt: attempt.number,
            resumed_from: resume_point.checkpoint.as_ref().map(|checkpoint| checkpoint.step),
            image: config.docker.as_ref().map(|docker| docker.image.clone()).filter(|image| !image.is_empty()),
            image_id: self.nodes.first().and_then(|node| node.runtime().image_id()),
            ..Provenance::of_config(config)
        };

        let code = if let Some(place) = &snapshot.code
            && let Some(copy) = place.copy()
        {
            let capture = Capture::load(place).and_then(|capture| capture.check_copy(&copy).map(|()| capture));
            let capture =
                capture.context("the frozen code cannot be run; `trainctl start` freezes the code as it is now")?;
            let changes = capture.redirect(config, &copy, &mut launch);
            provenance.frozen = true;
            provenance.edited.clone_from(&changes.files);
            report_changes(changes, record);
            Some(capture)
        } else {
            self.compare_code(attempt, stop_requested, record)
        };
        if let Some(place) = &snapshot.code {
            Capture::remove_older_than(place);
        }

        if config.checkpoints.dir.is_some() {
            let folder = CheckpointManager::new(snapshot)?.folder;
            let begun = provenance::begin(&folder, provenance, code.as_ref().map(|code| &code.version), None);
            warn_unless_transient(begun.context("what makes this attempt's checkpoints is not recorded"), record)?;
        }
        Ok(launch)
    }

    /// Reads the code that a run without a frozen copy is about to run, and reports how it differs from what the
    /// operator started.
    fn compare_code(&self, attempt: &Attempt, stop_requested: &AtomicBool, record: &dyn Fn(Record)) -> Option<Capture> {
        let warn = |error: anyhow::Error| {
            record(Record::Warning { message: format!("a change of the code would go unnoticed: {error:#}") });
        };
        let now = Capture::read(&self.snapshot, &NoProgress(stop_requested)).map_err(warn).ok()?;
        if attempt.request.is_none()
            && let Some(started) = self.snapshot.code.as_ref().map(Capture::load)
            && let Ok(started) = started.map_err(warn)
        {
            report_changes(started.changes_in(&now, &self.snapshot.config.workdir), record);
        }
        Some(now)
    }

    /// Records that the attempt with this id, which has ended, writes no more checkpoints.
    pub(super) fn end_provenance(&self, store: &Store, attempt_id: &str) -> Result<()> {
        if self.snapshot.config.checkpoints.dir.is_none() {
            return Ok(());
        }
        let folder = CheckpointManager::new(&self.snapshot)?.folder;
        provenance::end(&folder, latest_attempt(store, attempt_id)?)
    }

    /// Whether the folder's previous owner is gone. If so, it was never cleaned up, and this ends its record.
    pub(super) fn is_owner_gone(&self, earlier: &Owner, is_attaching: bool) -> Result<bool> {
        let is_gone = runtime::is_owner_gone(earlier, &self.store, is_attaching)?;
        if is_gone
            && let Err(error) = self.end_provenance(&Store::new(earlier.runtime_dir.clone()), &earlier.attempt)
            && reading::is_transient(&error)
        {
            return Err(error);
        }
        Ok(is_gone)
    }
}

/// Reads what an attempt's provenance lacks until it has been cleaned up.
pub fn latest_attempt(store: &Store, attempt_id: &str) -> Result<LatestAttempt> {
    let mut folders = Vec::new();
    let mut exits: Vec<Option<Timestamp>> = Vec::new();
    for node in 0.. {
        let folder = store.node_folder(attempt_id, node);
        let Some(events) = reading::symlink_metadata(&folder.file(protocol::SHIM_EVENTS)).unless_transient()? else {
            break;
        };
        exits.push(if folder.report()?.exit.is_some() { Some(events.modified()?.try_into()?) } else { None });
        folders.push(folder);
    }
    let data_state = match data_state::read(&folders) {
        Err(error) if reading::is_transient(&error) => return Err(error),
        // Whoever needs the state reports that it is unknown.
        state => state.ok().flatten(),
    };
    // The job has exited once every node has.
    let exited_at = if exits.contains(&None) { None } else { exits.into_iter().max().flatten() };
    Ok(LatestAttempt { id: attempt_id.to_owned(), exited_at, data_state })
}

/// Returns a transient error, so that the work is tried again, and turns any other into a warning.
pub(super) fn warn_unless_transient(result: Result<()>, record: &dyn Fn(Record)) -> Result<()> {
    match result {
        Err(error) if !reading::is_transient(&error) => {
            record(Record::Warning { message: format!("{error:#}") });
            Ok(())
        }
        other => other,
    }
}

fn report_changes(Changes { mut files, unreadable }: Changes, record: &dyn Fn(Record)) {
    if let Some(error) = unreadable {
        record(Record::Warning { message: format!("a change of the code may go unnoticed: {error}") });
    }
    let count = files.len();
    files.truncate(MAX_FILES_NAMED);
    if count > 0 {
        record(Record::CodeChanged { files, count });
    }
}
