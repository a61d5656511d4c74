//! Prepares the data, or prewarms caches, ahead of a launch. `start` does both by itself when they are needed.

use anyhow::Result;
use bytesize::ByteSize;

use super::before_launch::PlannedLaunch;
use super::project::Selection;
use crate::config::PrewarmKind;
use crate::data::Manifest;
use crate::data::prepare::{Urgency, WorkShare};
use crate::prelaunch::PrewarmResult;
use crate::progress_sink::ProgressSink;

/// The options of `trainctl prepare`.
pub struct PrepareOptions {
    /// Converts only this share of the files, so that several machines can split the work.
    pub shard: Option<WorkShare>,
    /// Overrides `data.workers`.
    pub workers: Option<usize>,
    /// Runs the downloads and the preparation commands, and converts nothing.
    pub commands_only: bool,
    /// Afterwards deletes the shards and caches that no config uses.
    pub clean: bool,
}

/// What `trainctl prepare` did.
pub struct PrepareOutcome {
    /// `None` if there is no data to convert, or while other machines are still converting their shares.
    pub manifest: Option<Manifest>,
    pub converted_files: usize,
    /// False while other machines are still converting their shares.
    pub is_complete: bool,
}

/// Runs the downloads and the preparation commands, then tokenizes and blends the data.
pub fn prepare(selection: &Selection, options: &PrepareOptions, sink: &dyn ProgressSink) -> Result<PrepareOutcome> {
    let mut launch = PlannedLaunch::load(selection, &[])?;
    if !launch.snapshot.config.prepare.is_empty() && options.shard.is_none() {
        launch.open_for_tasks(sink)?;
    } else {
        launch.open_for_own_work()?;
    }
    let (prelaunch, snapshot) = launch.prelaunch(sink);
    if options.commands_only {
        snapshot.config.data = None;
    }
    if let Some(data) = &mut snapshot.config.data {
        data.workers = options.workers.or(data.workers);
    }
    let prepared = prelaunch.prepare(snapshot, options.shard, Urgency::NothingIsWaiting)?;
    if options.clean {
        sink.note(&format!("deleted {}", ByteSize(prelaunch.clean(&snapshot.config)?)));
    }
    Ok(PrepareOutcome {
        is_complete: prepared.manifest.is_some() || snapshot.config.data.is_none(),
        manifest: prepared.manifest,
        converted_files: prepared.converted_files,
    })
}

/// The options of `trainctl prewarm`.
pub struct PrewarmOptions {
    /// The kinds of `[[prewarm]]` to run. If it is empty, all are run.
    pub kinds: Vec<PrewarmKind>,
    /// Builds the caches again even if they are up to date.
    pub rebuild: bool,
    /// Returns at once if no `[[prewarm]]` matches. Otherwise the data is still prepared.
    pub skip_if_none_match: bool,
    /// Appended to `job.args`.
    pub extra_args: Vec<String>,
}

/// Prepares the data if necessary, then runs the chosen `[[prewarm]]` entries. It returns one result for each.
pub fn prewarm(selection: &Selection, options: &PrewarmOptions, sink: &dyn ProgressSink) -> Result<Vec<PrewarmResult>> {
    let mut launch = PlannedLaunch::load(selection, &options.extra_args)?;
    let config = &launch.snapshot.config;
    let mut chosen = config.prewarm.clone();
    chosen.retain(|prewarm| options.kinds.is_empty() || options.kinds.contains(&prewarm.kind));
    if chosen.is_empty() && options.skip_if_none_match {
        return Ok(Vec::new());
    }
    let runs_tasks = config.is_remote()
        || !config.prepare.is_empty()
        || chosen.iter().any(|prewarm| prewarm.kind != PrewarmKind::PageCache);
    if runs_tasks {
        launch.open_for_tasks(sink)?;
    } else {
        launch.open_for_own_work()?;
    }
    let (prelaunch, snapshot) = launch.prelaunch(sink);
    prelaunch.prepare(snapshot, None, Urgency::NothingIsWaiting)?;
    chosen.iter().map(|prewarm| prelaunch.prewarm(snapshot, prewarm, options.rebuild)).collect()
}
