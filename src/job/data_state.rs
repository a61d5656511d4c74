//! Tells a Megatron job where the attempts before it had got to in their data, and keeps its own data state.

use anyhow::{Context, Result, ensure};

use super::Job;
use super::provenance::{latest_attempt, warn_unless_transient};
use crate::checkpoint::CheckpointFolder;
use crate::checkpoint::lineage::Lineage;
use crate::checkpoint::manager::CheckpointManager;
use crate::checkpoint::provenance::{self, Provenance};
use crate::domain::run::{Record, ResumePoint};
use crate::runtime::Variables;
use crate::shim::data_state::{CONTINUE_VARIABLE, Handover, ParentPosition};
use crate::store::{Snapshot, Store};

impl Job {
    /// Writes the handover to every node's folder, and returns the variables that go with it.
    ///
    /// A failure stops the launch only if the job is to continue. Otherwise it costs just the count of epochs.
    pub(super) fn hand_over_data_state(
        &self,
        resume_point: &ResumePoint,
        record: &dyn Fn(Record),
    ) -> Result<Variables> {
        let config = &self.snapshot.config;
        if !config.job.probe || !config.job.is_megatron() {
            return Ok(Variables::new());
        }
        let written = self
            .handover(resume_point, record)
            .and_then(|handover| self.nodes.iter().try_for_each(|node| handover.write(&node.folder)))
            .context("the job cannot be told where it stands in its data");
        if config.continues_data() {
            return written.map(|()| [(CONTINUE_VARIABLE.to_owned(), "1".to_owned())].into());
        }
        warn_unless_transient(written, record).map(|()| Variables::new())
    }

    fn handover(&self, resume_point: &ResumePoint, record: &dyn Fn(Record)) -> Result<Handover> {
        let config = &self.snapshot.config;
        let step = resume_point.checkpoint.as_ref().map(|checkpoint| checkpoint.step);
        let mut handover = Handover { step, ..Handover::default() };
        for content in config.blend.iter().flat_map(|blend| &blend.contents) {
            if let [(category, _)] = &content.tokens[..] {
                handover.categories.insert(content.prefix.clone(), category.clone().unwrap_or_default());
            }
        }
        if config.checkpoints.dir.is_none() {
            return Ok(handover);
        }
        let folder = CheckpointManager::new(&self.snapshot)?.folder;
        let mut writer = None;
        if let Some(step) = step {
            writer = provenance::writer_of_step(&folder, step)?;
        } else if let Some(dir) = config.parent_weights() {
            let weights = CheckpointFolder::of_parent_weights(&config.job, &dir)?;
            handover.parent = parent_position(&weights)?;
            ensure!(
                handover.parent.is_some() || !config.continues_data(),
                "what the parent had read is not on record; set data.on_change = \"warn\" to read the data from its \
                 beginning"
            );
        }
        let records = provenance::load_all(&folder)?;
        let is_unknown = step.is_some() && writer.as_ref().is_none_or(|writer| writer.data_state.is_none());
        let has_continued = |earlier: &Provenance| earlier.continues_data && earlier.resumed_from < step;
        // Repeating some data does less harm than leaving the GPUs idle, so this is only a warning.
        if is_unknown && records.iter().any(has_continued) {
            let message = "what the job had read by its checkpoint is not on record, so it goes back to Megatron's own \
                           order. If the mix has ever changed, it will repeat some data and skip some";
            record(Record::Warning { message: message.to_owned() });
        }
        let successors = records.into_iter().filter(|record| record.resumed_from == step);
        let latest = successors.chain(writer.clone()).filter(|record| record.data_state.is_some());
        handover.latest = latest.max_by_key(|record| record.began).and_then(|record| record.data_state);
        handover.checkpoint = writer.and_then(|writer| writer.data_state);
        Ok(handover)
    }
}

/// Copies the data state of a job that is to continue to its checkpoints. Returns false if the job has none yet.
pub fn keep_data_state(store: &Store, snapshot: &Snapshot, attempt_id: &str) -> Result<bool> {
    if !snapshot.config.continues_data() {
        return Ok(true);
    }
    let Some(state) = latest_attempt(store, attempt_id)?.data_state else { return Ok(false) };
    provenance::store_data_state(&CheckpointManager::new(snapshot)?.folder, attempt_id, &state).map(|()| true)
}

/// `weights` is the folder to which a fork has copied its parent's checkpoint.
fn parent_position(weights: &CheckpointFolder) -> Result<Option<ParentPosition>> {
    let Some(parent) = Lineage::of(weights)?.parent else { return Ok(None) };
    let state = provenance::writer_of_step(weights, parent.step)?.and_then(|writer| writer.data_state);
    Ok(state.and_then(|state| Some(ParentPosition { sample: state.sample_after(parent.step)?, state })))
}
