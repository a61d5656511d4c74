//! Finds the checkpoints that a command is about, and the config that governs them.

use std::sync::Mutex;
use std::time::{Duration, Instant};

use anyhow::Result;
use bytesize::ByteSize;

use crate::checkpoint::manager::CheckpointManager;
use crate::checkpoint::{Catalog, HashOptions};
use crate::cli::output::{self, Ticker};
use crate::cli::project::{self, Project, Selection};
use crate::config;
use crate::control::View;
use crate::error::Refusal;
use crate::store::{Snapshot, Store};
use crate::sys::{network_fs, paths};

#[derive(Clone, Copy, PartialEq)]
pub enum Access {
    Read,
    Write,
}

pub struct Opened {
    pub manager: CheckpointManager,
    pub store: Store,
    pub view: View,
    /// The last attempt saved to another folder than the config names.
    pub moved: bool,
}

pub fn open(selection: &Selection, access: Access) -> Result<Opened> {
    let project = Project::find(selection)?;
    let store = project.store();
    // Root's cron must not leave files that the run's owner cannot replace.
    if access == Access::Write && network_fs::exists(&project.real.private_dir())? {
        project.real.open_for_writing()?;
    }
    let view = View::of(&store)?;
    let snapshot = governing(&project, &view, selection)?;
    let launched_with = view.snapshot.as_ref().and_then(|launched| launched.config.checkpoints.dir.as_ref());
    let moved = launched_with.is_some_and(|dir| Some(dir) != snapshot.config.checkpoints.dir.as_ref());
    let manager = CheckpointManager::new(&snapshot)?.knowing(&store, &view.run, view.snapshot.as_ref());
    Ok(Opened { manager, store, view, moved })
}

impl Opened {
    /// An empty folder looks the same as one whose disk is not mounted.
    pub fn missing(&self, catalog: &Catalog) -> Option<String> {
        let dir = &self.manager.folder.dir;
        let known = self
            .view
            .run
            .checkpoint
            .as_ref()
            .filter(|known| catalog.entries.is_empty() && known.path.starts_with(dir))?;
        Some(format!(
            "{} has no checkpoint, but this run saved step {}; check that its disk is mounted",
            dir.display(),
            known.step
        ))
    }

    pub fn note_a_move(&self) {
        let before = self.view.snapshot.as_ref().and_then(|launched| launched.config.checkpoints.dir.as_ref());
        if let Some(before) = before.filter(|_| self.moved) {
            output::note(format_args!(
                "note: this is {}; the last attempt saved to {}, which --set checkpoints.dir=... selects",
                self.manager.folder.dir.display(),
                before.display()
            ));
        }
    }
}

/// While the run is active, that is the config that it was started with: a half-edited file must not delete anything.
fn governing(project: &Project, view: &View, selection: &Selection) -> Result<Snapshot> {
    let source = project.source(view);
    let from_file = || {
        let mut config = project::load(&source, &selection.overrides)?;
        // The hosts are only needed for what a container has left, so pruning goes on without them.
        let _ = project::read_hostfile(&mut config);
        if project.scratch {
            project::move_to_scratch(&mut config)?;
        }
        let mut snapshot = Snapshot::new(source.clone(), Vec::new(), Vec::new(), config);
        // cron's environment has no DOCKER_HOST.
        snapshot.docker_host = view.snapshot.as_ref().and_then(|launched| launched.docker_host.clone());
        anyhow::Ok(snapshot)
    };
    let is_as_launched = view.phase().is_active() || !network_fs::exists(&source)?;
    let Some(launched) = view.snapshot.as_ref().filter(|_| is_as_launched) else {
        return from_file();
    };
    // Two configs in one folder share its state, and may each have their own checkpoints.
    if project.explicit && launched.source != source {
        let other = from_file()?;
        if other.config.checkpoints.dir != launched.config.checkpoints.dir {
            return Ok(other);
        }
    }
    let mut snapshot = launched.clone();
    let config = &mut snapshot.config;
    config.checkpoints =
        config::with_overrides("checkpoints", &config.checkpoints, &selection.overrides).map_err(Refusal::Usage)?;
    config::check_checkpoints(&config.checkpoints).map_err(Refusal::Usage)?;
    config.anchor(&config.workdir.clone(), paths::resolve);
    Ok(snapshot)
}

/// Shows how far hashing has come, once it has taken a moment.
pub fn with_progress<T>(in_background: bool, quiet: bool, work: impl FnOnce(HashOptions<'_>) -> T) -> T {
    let (began, ticker) = (Instant::now(), Mutex::new(Ticker::new()));
    let progress = |step, done, total| {
        if let Some(mut ticker) = ticker.try_lock().ok().filter(|_| !quiet && began.elapsed() > Duration::from_secs(1))
        {
            ticker.show(format_args!("reading step {step}: {} of {}", ByteSize(done), ByteSize(total)));
        }
    };
    work(HashOptions { in_background, progress: &progress, ..HashOptions::FULL })
}
