//! Jobs that something other than trainctl has launched, and that `trainctl attach` puts under supervision.
//!
//! `discover` finds such jobs on this machine, and `examine` learns a job's log, framework and checkpoint folder.
//! `node` is the runtime that then watches and stops the job. Such a job has no shim of its own, so trainctl acts on it
//! through one-shot commands.

mod discover;
mod examine;
mod node;

use anyhow::Result;

pub use discover::{AttachTarget, Candidate, RunMarkers, candidates, find};
pub use examine::{JobDetails, examine, log_if_saving_to};
pub(super) use node::Attached;

use super::docker::{Engine, InContainer};
use super::one_shot::{OnHost, OneShot};
use crate::shim::NodeFolder;
use crate::store::AttachedJob;

/// Returns a way to run the shim's program next to `job`: in its container if it has one, and otherwise on the host.
fn one_shot_for(job: &AttachedJob, docker_host: &str, folder: &NodeFolder) -> Result<Box<dyn OneShot>> {
    Ok(match &job.container {
        Some(container) => {
            Box::new(InContainer { engine: Engine::connect(docker_host)?, container: container.clone() })
        }
        None => Box::new(OnHost::new(folder)),
    })
}
