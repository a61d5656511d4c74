//! Background work on the checkpoints: what the machine asks for, and what comes of it.

use crate::domain::retention::Forecast;
use crate::domain::run::Record;

/// A task for the checkpoint manager, with how far the job has got.
#[derive(Clone, Debug)]
pub struct MaintenanceRequest {
    pub task: MaintenanceTask,
    /// The last logged step.
    pub step: Option<u64>,
    /// The step at which training ends.
    pub target: Option<u64>,
}

/// The kinds of background work on the checkpoints.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum MaintenanceTask {
    /// Apply the retention policy, then update the disk forecast.
    Prune,
    /// Record the checksums of one checkpoint. This can run at the same time as one of the other tasks.
    Hash,
    /// Only update the disk forecast.
    WatchDisk,
}

/// The result of one maintenance task.
#[derive(Debug, Default)]
pub struct MaintenanceReport {
    /// What the task did, for the journal.
    pub records: Vec<Record>,
    pub warnings: Vec<String>,
    pub forecast: Option<Forecast>,
    /// A save was in progress, and the forecast treats it as the next save.
    pub saving: bool,
    /// Another checkpoint may be waiting for its checksums.
    pub unhashed: bool,
}
