//! Cleans up after a job that has ended, so that the next attempt can be launched.

use anyhow::Result;

use super::Job;
use super::node::Node;
use super::node_log::Operation;
use super::provenance::warn_unless_transient;
use crate::checkpoint::manager::CheckpointManager;
use crate::checkpoint::rollback;
use crate::domain::run::{Attempt, Record};
use crate::store::owner;
use crate::sys::reading;

impl Job {
    /// Removes the job's containers and temporary files, and releases the checkpoint folder. What it does to the
    /// checkpoints is passed to `record`, for the journal.
    ///
    /// After a failure it is safe to call again.
    pub fn clean_up(&mut self, attempt: &Attempt, record: &dyn Fn(Record)) -> Result<()> {
        // A lasting failure, such as a full disk, must not prevent the rest of the clean-up.
        warn_unless_transient(self.exclude_faulty_hosts(attempt), record)?;
        warn_unless_transient(self.end_provenance(&self.store, &attempt.id()), record)?;
        let removed = self.controls()?.on_every_node(Operation::CleanUp, clean_up_node);
        // The job has ended, so the checkpoints are put back even if a container could not be removed.
        self.put_back_checkpoints(attempt, record)?;
        removed?;
        if attempt.resumes_automatically() {
            self.check_enough_nodes_answer()?;
        }
        match self.snapshot.config.checkpoints.state_dir() {
            Some(state_dir) => owner::release(&state_dir, &self.cursor.attempt_id),
            None => Ok(()),
        }
    }

    /// Puts back the checkpoints that a restart set aside, if resuming from an older one did not help.
    fn put_back_checkpoints(&mut self, attempt: &Attempt, record: &dyn Fn(Record)) -> Result<()> {
        let Some(batch) = attempt.result().and_then(|result| result.put_back) else { return Ok(()) };
        if self.has_put_back {
            return Ok(());
        }
        match CheckpointManager::new(&self.snapshot).and_then(|manager| rollback::undo(&manager.folder, Some(batch))) {
            Ok(moved) => record(Record::PutBack { checkpoint: moved.checkpoint }),
            Err(error) if reading::is_transient(&error) => return Err(error),
            Err(error) => {
                let error = error.context(format!("set-aside group {batch} was not put back"));
                record(Record::Warning { message: format!("{error:#}") });
            }
        }
        self.has_put_back = true;
        Ok(())
    }
}

fn clean_up_node(node: &Node) -> Result<()> {
    match node.runtime().clean_up() {
        Ok(()) => {
            node.folder.remove_shim_and_probe();
            Ok(())
        }
        // A node that is assumed dead is not expected to answer.
        Err(_) if node.folder.assumed_dead_by()?.is_some() => Ok(()),
        Err(error) => Err(error),
    }
}
