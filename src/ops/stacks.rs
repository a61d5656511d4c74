//! Collects the Python stack of every rank, through the probe.

use anyhow::{Result, bail};

use super::Frontend;
use super::project::{Project, Selection};
use crate::error::ExitError;
use crate::shim::stacks::{self, Stack};

/// Refuses if no rank is running, or if no rank has the probe.
pub fn collect(selection: &Selection, frontend: &dyn Frontend) -> Result<Vec<Stack>> {
    let (_, view) = Project::find(selection)?.current_run(frontend)?;
    if view.ranks.is_empty() {
        bail!(ExitError::WrongState("no rank is running; see `trainctl status`".to_owned()));
    }
    let is_attached = view.run.open_attempt().is_some_and(|attempt| attempt.attached);
    let stacks = match stacks::dump(&view.folders, &view.ranks) {
        Ok(stacks) => stacks,
        // An attached job has no probe, and the refusal below explains that better than the error would.
        Err(_) if is_attached => Vec::new(),
        Err(error) => return Err(error.into()),
    };
    if !stacks.iter().any(|stack| stack.has_probe) {
        bail!(ExitError::WrongState(
            "the probe is not loaded in this job; launch it with `trainctl start` and job.probe on".to_owned()
        ));
    }
    Ok(stacks)
}
