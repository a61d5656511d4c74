//! What is known about the job that uses a checkpoint folder, from sources other than that folder.

use std::path::PathBuf;

/// What the job is doing with its checkpoints. The default means that no job is known.
#[derive(Clone, Debug, Default)]
pub struct JobActivity {
    /// A job is running, and may be saving here.
    pub is_running: bool,
    /// The job's logs, one for each node.
    pub logs: Vec<PathBuf>,
    /// The step that a job which is still starting resumes from.
    pub loading: Option<u64>,
    /// The step that the last stop saved.
    pub stopped_at: Option<u64>,
    /// The newest step whose save the journal records as finished.
    pub finished: Option<u64>,
    /// The entries of the checkpoint folder that the job's arguments or environment refer to.
    pub named_entries: Vec<String>,
}
