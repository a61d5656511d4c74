//! Hands the job's probe the changes that it is to apply, and the requests for saves.

use anyhow::{Context, Result, bail};

use super::node_log::Operation;
use super::{Controls, Job};
use crate::config;
use crate::domain::run::{Attempt, ResumePoint, UNSTEERABLE, UNSTEERABLE_ADVICE};
use crate::domain::steering::SteeringSpec;
use crate::shim::{protocol, steering};

impl Job {
    /// Writes the changes that the job is to start with. Fails if it needs some and its config rules them out.
    pub fn prepare_steering(&self, attempt: &Attempt, resume_point: &ResumePoint) -> Result<()> {
        let checkpoint = resume_point.non_persistent.as_ref().or(resume_point.checkpoint.as_ref());
        let is_required = attempt.steering_at_launch.matters_after(checkpoint.map_or(0, |checkpoint| checkpoint.step));
        if is_required && let Some(why) = config::why_unsteerable(&self.snapshot.config.job) {
            bail!("{UNSTEERABLE}: {why}. {UNSTEERABLE_ADVICE}");
        }
        // This is written whatever the framework, since the probe hooks any Megatron that the job imports.
        self.controls()?.steer(&SteeringSpec { is_required, ..attempt.steering_at_launch.clone() })
    }
}

impl Controls {
    /// Replaces the steering file on every node, because the launcher decides which node has rank 0.
    pub fn steer(&self, spec: &SteeringSpec) -> Result<()> {
        let content = steering::encode(spec)?;
        self.on_every_node(Operation::Steer, |node| Ok(node.folder.write_file(protocol::STEERING, &content)?))
            .context("could not write the job's steering file")
    }
}
