//! A scan of the checkpoint folder: what the machine asks for, and what the scan finds.

use std::path::PathBuf;

use jiff::Timestamp;

use crate::domain::framework::HandlerClaim;
use crate::domain::run::Checkpoint;

/// What a scan needs to know about the job, and which costly extras it should include.
#[derive(Clone, Debug, Default)]
pub struct ScanRequest {
    /// The folder that the job says it saves to, as the host sees it.
    pub job_saves_to: Option<PathBuf>,
    /// The job gave an absolute path. So `job_saves_to` is right even before it exists, whatever folder the job is in.
    pub saves_by_full_path: bool,
    /// The checkpoint format that the job says it writes.
    pub format: Option<String>,
    /// A checkpoint that has no marker of completion counts as complete if its step is at most this.
    pub assume_complete_through: Option<u64>,
    /// Check every file again, even in a checkpoint that passed before.
    pub recheck_all: bool,
    /// Measure the size of the unfinished checkpoints.
    pub measure_bytes: bool,
    /// The step of a checkpoint that is overdue. If that checkpoint has a flaw, report it as the problem.
    pub overdue_step: Option<u64>,
    /// Read the job's settings from its newest checkpoint, if that was written after this time.
    pub settings_since: Option<Timestamp>,
}

/// The result of one scan of the checkpoint folder.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct CheckpointReport {
    /// The newest complete checkpoint, if a launch would resume from it.
    pub good: Option<Checkpoint>,
    /// If `good` is `None`, the newest checkpoint that is nevertheless complete.
    pub fallback: Option<Checkpoint>,
    /// What is wrong with the newest checkpoint, or with the tracker files.
    pub problem: Option<String>,
    /// The steps of the last few checkpoints up to `good`, newest first. They have not been checked.
    pub recent: Vec<u64>,
    /// The steps after `good` that have something on disk.
    pub unfinished: Vec<u64>,
    /// The total size of the unfinished checkpoints, if the request asked for it.
    pub bytes: u64,
    /// What the settings in `good` say about the stop handler, if the request asked for them.
    pub handler_claim: HandlerClaim,
    /// The folder that the job saves to, if that is not `checkpoints.dir`.
    pub saves_elsewhere: Option<PathBuf>,
    /// Neither the config nor the job names a folder that this host can see.
    pub has_no_folder: bool,
    /// The folder could not be read, for a transient reason. The rest of the report is then meaningless.
    pub unreadable: Option<Unreadable>,
    /// The folder is on a network file system, which can return stale contents for a while.
    pub is_on_network_fs: bool,
}

impl CheckpointReport {
    pub fn good_step(&self) -> Option<u64> {
        self.good.as_ref().map(|checkpoint| checkpoint.step)
    }

    /// The newest complete checkpoint, whether or not a launch would resume from it.
    pub fn newest_complete(&self) -> Option<&Checkpoint> {
        self.good.as_ref().or(self.fallback.as_ref())
    }

    /// Says why there is no good checkpoint of `step`. `last_save` is the last save that the job logged as done.
    pub fn describe_bad_save(&self, step: u64, last_save: Option<u64>) -> String {
        let what = if last_save >= Some(step) { "is not good" } else { "is overdue" };
        let why = match &self.problem {
            Some(problem) => problem,
            None if self.unfinished.contains(&step) => "the checkpoint was started but is incomplete",
            None => "none of its files is in the checkpoint folder",
        };
        format!("the save of step {step} {what}: {why}")
    }
}

/// A file or folder that could not be read, and the reason.
#[derive(Clone, Debug, PartialEq)]
pub struct Unreadable {
    pub path: PathBuf,
    pub why: String,
}
