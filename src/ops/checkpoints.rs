//! Opens a run's checkpoint folder under the config that governs it, and describes the checkpoints in it.

use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use bytesize::ByteSize;
use jiff::Timestamp;
use serde::Serialize;

use super::project::{Project, Selection};
use super::{Frontend, config_file, scratch};
use crate::checkpoint::aside::{self, SetAsideCause};
use crate::checkpoint::copy::Source;
use crate::checkpoint::holds::Hold;
use crate::checkpoint::manager::CheckpointManager;
use crate::checkpoint::provenance::LatestAttempt;
use crate::checkpoint::{Catalog, CatalogEntry, CheckpointKind, HashOptions};
use crate::control::RunView;
use crate::domain::health::Health;
use crate::domain::hooks::{self, Results};
use crate::domain::run::Attempt;
use crate::error::ExitError;
use crate::progress_sink::ProgressSink;
use crate::store::other_runs::StoredRun;
use crate::store::{Snapshot, Store};
use crate::sys::{network_fs, paths};
use crate::{config, job};

/// Hashing that ends sooner than this needs no line of progress.
const PROGRESS_DELAY: Duration = Duration::from_secs(1);

/// Whether an operation will write to the checkpoint folder or to trainctl's records of it.
#[derive(Clone, Copy, PartialEq)]
pub enum Access {
    Read,
    Write,
}

/// The selected run's checkpoint folder, together with the run's state.
pub struct RunCheckpoints {
    pub manager: CheckpointManager,
    /// The config that the manager goes by.
    pub snapshot: Snapshot,
    pub store: Store,
    pub view: RunView,
    /// The folder to which the last attempt saved, if the config now names another.
    pub previous_dir: Option<PathBuf>,
}

impl RunCheckpoints {
    pub fn open(selection: &Selection, access: Access) -> Result<Self> {
        let mut project = Project::find(selection)?;
        use_active_run_with_same_folder(&mut project, selection)?;
        let store = project.store();
        // This makes root act as the run's owner, so that root's cron leaves no files that the owner cannot replace.
        if access == Access::Write && network_fs::exists(&project.folder.private_dir())? {
            project.folder.open_for_writing()?;
        }
        let view = RunView::of(&store)?;
        let snapshot = governing_snapshot(&project, &view, selection)?;
        if access == Access::Write && !view.phase().is_active() {
            project.refuse_folder_of_another_run(&snapshot.source, &snapshot.config)?;
        }
        let launched_dir = view.snapshot.as_ref().and_then(|launched| launched.config.checkpoints.dir.clone());
        let previous_dir = launched_dir.filter(|dir| Some(dir) != snapshot.config.checkpoints.dir.as_ref());
        let manager = CheckpointManager::new(&snapshot)?.with_job_activity(&store, &view.run, view.snapshot.as_ref());
        Ok(Self { manager, snapshot, store, view, previous_dir })
    }

    /// The good checkpoint of `step`. If there is none, the error says why.
    pub fn good_checkpoint(&self, step: u64) -> Result<CatalogEntry> {
        let catalog = self.manager.catalog()?;
        let Some(entry) = catalog.entries.iter().find(|entry| entry.dir.step == step) else {
            bail!(
                "{} has no checkpoint of step {step}; see `trainctl checkpoints list`",
                self.manager.folder.dir.display()
            );
        };
        if !entry.is_finished() || entry.dir.kind != CheckpointKind::Persistent {
            let why = entry.problem().unwrap_or_else(|| "it is not a finished, persistent checkpoint".to_owned());
            bail!("the checkpoint of step {step} cannot be used: {why}");
        }
        Ok(entry.clone())
    }

    /// The run's latest attempt, for finding out which attempt wrote a checkpoint.
    pub fn latest_attempt(&self) -> Result<Option<LatestAttempt>> {
        latest_attempt(&self.store, self.view.run.attempt.as_ref())
    }

    /// Opens the good checkpoint of `step` to be copied, and holds it from pruning until the [`Hold`] is dropped.
    pub fn source(&self, step: u64, purpose: &str, sink: &dyn ProgressSink) -> Result<(Source, CatalogEntry, Hold)> {
        let folder = &self.manager.folder;
        // The first look keeps a mistyped step from creating the state folder. The second sees what a prune has left.
        self.good_checkpoint(step)?;
        let hold = Hold::take(folder, step, purpose)?;
        let entry = self.good_checkpoint(step)?;
        let is_cancelled = || sink.is_cancelled();
        let hash_options = HashOptions { is_cancelled: &is_cancelled, ..HashOptions::FULL_SPEED };
        let mut source =
            Source::of_run(folder, &entry, &self.manager.config.name, self.latest_attempt()?.as_ref(), hash_options)?;
        // The journal is more recent than the record beside the checkpoints.
        if self.view.run.attempt.as_ref().is_some_and(|attempt| !attempt.attached) && self.previous_dir.is_none() {
            source.manifest.lineage.changes.clone_from(&self.view.run.steering.applied);
        }
        Ok((source, entry, hold))
    }

    /// Points out that this is not the folder to which the last attempt saved, if that is so.
    pub fn note_if_moved(&self, frontend: &dyn Frontend) {
        if let Some(previous_dir) = &self.previous_dir {
            frontend.note(&format!(
                "note: this is {}; the last attempt saved to {}, which --set checkpoints.dir=... selects",
                self.manager.folder.dir.display(),
                previous_dir.display()
            ));
        }
    }

    /// Describes the problem if the folder is empty although the run has saved to it. Its disk may not be mounted.
    pub fn unexpectedly_empty(&self, catalog: &Catalog) -> Option<String> {
        let dir = &self.manager.folder.dir;
        let saved = self.view.run.checkpoint.as_ref()?;
        if !catalog.entries.is_empty() || !saved.path.starts_with(dir) {
            return None;
        }
        Some(format!(
            "{} has no checkpoint, but this run saved step {}; check that its disk is mounted",
            dir.display(),
            saved.step
        ))
    }

    /// Lists the checkpoints that a launch or a rollback has set aside.
    pub fn list_set_aside(&self) -> Result<Vec<SetAsideCheckpoint>> {
        let mut listed = Vec::new();
        for batch in aside::list_groups(&self.manager.folder)? {
            for item in &batch.items {
                listed.push(SetAsideCheckpoint {
                    batch: batch.number,
                    step: item.step,
                    path: batch.path_of(item),
                    bytes: item.bytes,
                    cause: batch.cause,
                    problem: item.problem.clone(),
                    pinned: batch.is_pinned(item)?,
                    set_aside_at: batch.at,
                });
            }
        }
        Ok(listed)
    }
}

/// An attempt as `checkpoint::provenance` needs to know it.
pub fn latest_attempt(store: &Store, attempt: Option<&Attempt>) -> Result<Option<LatestAttempt>> {
    attempt.map(|attempt| job::latest_attempt(store, &attempt.id())).transpose()
}

/// If another run in the runtime folder is active and saves to this run's checkpoint folder, selects that run. Its
/// policy is then the one that counts.
fn use_active_run_with_same_folder(project: &mut Project, selection: &Selection) -> Result<()> {
    if project.scratch || selection.store.is_some() {
        return Ok(());
    }
    for other in project.other_runs()?.into_iter().filter(StoredRun::is_active) {
        let own = config_file::load(&project.config_path, &selection.overrides).ok();
        let has_same_folder =
            |theirs: &Snapshot| own.as_ref().is_none_or(|own| own.checkpoints.dir == theirs.config.checkpoints.dir);
        if other.snapshot()?.as_ref().is_some_and(has_same_folder)
            && !RunView::of(&project.real)?.phase().is_active()
            && (own.is_some() || !project.explicit)
        {
            project.real = other.store;
            break;
        }
    }
    Ok(())
}

/// The config that decides where the checkpoints are and which are kept.
///
/// While the run is active, that is the config that it was started with, because a half-edited file must not cause
/// anything to be deleted. Otherwise it is the file, if that exists.
fn governing_snapshot(project: &Project, view: &RunView, selection: &Selection) -> Result<Snapshot> {
    let source = project.source(view);
    let prefers_launched = view.phase().is_active() || !network_fs::exists(&source)?;
    let launched = match &view.snapshot {
        Some(launched) if prefers_launched => launched,
        _ => return snapshot_from_file(&source, project, view, selection),
    };
    // Two configs with one name share their state, but each may have its own checkpoints.
    if project.explicit && launched.source != source {
        let named = snapshot_from_file(&source, project, view, selection)?;
        if named.config.checkpoints.dir != launched.config.checkpoints.dir {
            return Ok(named);
        }
    }
    let mut snapshot = launched.clone();
    let config = &mut snapshot.config;
    config.checkpoints =
        config::with_overrides("checkpoints", &config.checkpoints, &selection.overrides).map_err(ExitError::Usage)?;
    config::check_checkpoints(&config.checkpoints).map_err(ExitError::Usage)?;
    config.make_paths_absolute(&config.workdir.clone(), paths::resolve);
    Ok(snapshot)
}

fn snapshot_from_file(source: &Path, project: &Project, view: &RunView, selection: &Selection) -> Result<Snapshot> {
    let mut config = config_file::load(source, &selection.overrides)?;
    // The hosts are needed only to delete files that a container wrote, so pruning can go on without them.
    let _ = config_file::read_hostfile(&mut config);
    if project.scratch {
        scratch::redirect_checkpoints(&mut config)?;
    }
    let mut snapshot = Snapshot::new(source.to_owned(), Vec::new(), Vec::new(), config);
    // The engine comes from the last launch, because cron's environment has no DOCKER_HOST.
    snapshot.docker_host = view.snapshot.as_ref().and_then(|launched| launched.docker_host.clone());
    Ok(snapshot)
}

/// Calls `work` with a copy of `options` that shows how far the hashing has come.
pub fn with_hash_progress<T>(
    options: HashOptions<'_>,
    frontend: &dyn Frontend,
    work: impl FnOnce(HashOptions<'_>) -> T,
) -> T {
    let began = Instant::now();
    let line = Mutex::new(frontend.progress_line());
    let progress = |step, done, total| {
        // Several threads hash at once, and none of them should wait for another to print.
        if began.elapsed() > PROGRESS_DELAY
            && let Ok(mut line) = line.try_lock()
        {
            line.show(&format!("reading step {step}: {} of {}", ByteSize(done), ByteSize(total)));
        }
    };
    work(HashOptions { progress: &progress, ..options })
}

/// One checkpoint, as `checkpoints list` and `checkpoints verify` report it.
#[derive(Serialize)]
pub struct CheckpointSummary {
    pub step: u64,
    pub path: PathBuf,
    pub bytes: u64,
    pub health: Health,
    /// Whether it was saved after the loss went bad.
    pub suspect: bool,
    pub problem: Option<String>,
    pub kind: CheckpointKind,
    pub saved_at: Option<Timestamp>,
    /// Whether the tracker files name it.
    pub tracked: bool,
    pub pinned: bool,
    /// Whether a graceful stop saved it.
    pub from_a_stop: bool,
    pub validation_loss: Option<f64>,
    /// The numbers that the hooks have printed for it.
    pub results: Results,
    /// Where it has been copied to.
    pub copies: Vec<String>,
    /// The hooks that have yet to finish with it.
    pub waits_for: Vec<String>,
    /// `None` if it has no checksums.
    pub checksums: Option<ChecksumStatus>,
}

/// What is known about a checkpoint's checksums.
#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum ChecksumStatus {
    /// The checksums exist, and this operation did not compare them.
    Stored,
    /// This operation has just computed and stored them.
    Recorded,
    /// This operation has compared them with the files, and they match.
    Matched,
}

impl CheckpointSummary {
    pub fn of(entry: &CatalogEntry) -> Self {
        let CatalogEntry { dir, facts, .. } = entry;
        Self {
            step: dir.step,
            path: dir.path.clone(),
            bytes: facts.bytes,
            health: facts.health,
            suspect: entry.suspect,
            // Files are expected to be missing while a checkpoint is being written.
            problem: if facts.health == Health::Writing { None } else { entry.problem() },
            kind: dir.kind,
            saved_at: entry.saved_at,
            tracked: facts.tracked,
            pinned: facts.pinned,
            from_a_stop: facts.from_a_stop,
            validation_loss: facts.validation_loss,
            results: hooks::all_results(&entry.hooks),
            copies: hooks::copies(&entry.hooks),
            waits_for: entry.waits_for.clone(),
            checksums: entry.has_checksums.then_some(ChecksumStatus::Stored),
        }
    }
}

/// One checkpoint that has been set aside, as `checkpoints list --set-aside` reports it.
#[derive(Serialize)]
pub struct SetAsideCheckpoint {
    /// The number of the group of checkpoints that were set aside together.
    pub batch: u64,
    pub step: u64,
    pub path: PathBuf,
    pub bytes: u64,
    pub cause: SetAsideCause,
    pub problem: Option<String>,
    pub pinned: bool,
    pub set_aside_at: Timestamp,
}
