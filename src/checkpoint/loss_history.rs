//! What the job's logs have said of its checkpoints. It lies beside them, so it outlasts any one log or supervisor.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::catalog::JobActivity;
use super::folder::{self, CheckpointFolder, Lock};
use crate::domain::framework::{self, Progress};
use crate::domain::loss_watch::LossWatch;
use crate::shim::log;
use crate::sys::reading::{self, Reading, Unknown};
use crate::sys::{mounts, network_fs};

const FILE: &str = "losses.json";

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct LossHistory {
    log: Option<PathBuf>,
    offset: u64,
    /// The logs of the nodes after the first, and how far each has been read.
    others: Vec<(PathBuf, u64)>,
    /// Of that attempt alone.
    pub progress: Progress,
    pub notes: Notes,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Notes {
    pub validation: BTreeMap<u64, f64>,
    /// Steps that were saved because the job was leaving.
    pub stops: BTreeSet<u64>,
    pub losses: LossWatch,
}

impl LossHistory {
    /// Brought to the end of the log that it last read, and then of the job's. Nothing is written.
    pub fn read(folder: &CheckpointFolder, activity: &JobActivity) -> Result<Self> {
        let log = activity.logs.first();
        let mut ledger: Self = folder::load(&folder.state_dir.join(FILE))?.unwrap_or_default();
        ledger.catch_up(folder)?;
        if log.is_some() && log != ledger.log.as_ref() {
            let others = activity.logs.iter().skip(1).map(|log| (log.clone(), 0)).collect();
            ledger = Self { log: log.cloned(), others, notes: ledger.notes, ..Self::default() };
            ledger.catch_up(folder)?;
        }
        ledger.notes.stops.extend(activity.stopped_at);
        Ok(ledger)
    }

    pub fn save(&self, folder: &CheckpointFolder, lock: &Lock) -> Result<()> {
        folder.store(lock, &folder.state_dir.join(FILE), self)
    }

    pub fn has_a_log(&self) -> bool {
        self.log.is_some()
    }

    fn catch_up(&mut self, folder: &CheckpointFolder) -> Result<(), Unknown> {
        let Self { log: Some(path), offset, others, progress, notes } = self else { return Ok(()) };
        let mut take_in = |line: &str| {
            let (loss_line, had_left) = (progress.loss_line, progress.exit_announced);
            framework::read_line(&*folder.framework, line, progress);
            notes.losses.follow(loss_line, progress.loss_line);
            notes.validation.extend(progress.validation.take());
            notes.stops.extend(progress.last_save.filter(|_| progress.exit_announced && !had_left));
        };
        for (path, offset) in [(path, offset)].into_iter().chain(others.iter_mut().map(|(path, offset)| (path, offset)))
        {
            match reading::of(path, |path| log::read_lines(path, *offset, false, &mut take_in)) {
                Reading::Present(reached) => *offset = reached,
                // The unread lines may tell of a NaN, or of the best validation loss.
                Reading::Unknown(unknown) if unknown.is_transient && !mounts::is_local(path) => return Err(unknown),
                // An old log may have been deleted, or be another user's.
                Reading::Absent | Reading::Unknown(_) => {}
            }
        }
        Ok(())
    }
}

impl CheckpointFolder {
    /// Stores what the log has said so far, and which log that is.
    pub fn follow(&self, activity: &JobActivity) -> Result<()> {
        if activity.logs.is_empty() && !network_fs::exists(&self.state_dir.join(FILE))? {
            return Ok(());
        }
        let lock = self.lock()?;
        LossHistory::read(self, activity)?.save(self, &lock)
    }

    /// An operator's choice of a checkpoint stands, even if the loss was not a number by then.
    pub fn accept(&self, step: u64) -> Result<()> {
        let lock = self.lock()?;
        let mut ledger = LossHistory::read(self, &JobActivity::default())?;
        if ledger.notes.losses.lasting_nan().is_none() {
            return Ok(());
        }
        ledger.notes.losses.accept(step);
        ledger.save(self, &lock)
    }
}

impl Notes {
    /// Takes out what belongs to the steps after `base`, or to all.
    pub fn split_off(&mut self, base: Option<u64>) -> Self {
        let Some(first) = base.map(|base| base.saturating_add(1)) else { return std::mem::take(self) };
        let losses = self.losses.clone();
        Self { validation: self.validation.split_off(&first), stops: self.stops.split_off(&first), losses }
    }

    pub fn put_back(&mut self, later: Self) {
        self.validation.extend(later.validation);
        self.stops.extend(later.stops);
        self.losses = later.losses;
    }
}
