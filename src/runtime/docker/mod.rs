//! Runs jobs in Docker, on this machine or on other hosts that share the run's folder.
//!
//! Logs, requests and the exit status go through the node's folder and not through Docker, which loses them when the
//! engine restarts. So a job can be watched and stopped while the engine is down.
//!
//! There are two runtimes. `container` creates a container for the job, and `exec` runs the job in a container that the
//! user manages. What they have in common is in `node`. `container_spec` turns the config into their requests to
//! Docker, with the help of `mounts` and `rendezvous`.
//!
//! `engine` is the client for Docker's API. `endpoint` decides which engine to connect to, and `ssh` is the transport
//! to other hosts. `pull` fetches images, and `image` keeps a run on one. `one_shot` runs the shim's program in a
//! running container, and `files` changes files that a container wrote as another user.

mod container;
mod container_spec;
mod endpoint;
mod engine;
mod exec;
mod files;
mod image;
mod mounts;
mod node;
mod one_shot;
mod pull;
mod rendezvous;
mod ssh;

use anyhow::Result;

pub use container_spec::describe;
pub use endpoint::{engine_for, resolve_host};
pub use engine::Engine;
pub use exec::{actual_mounts, check_container};
pub use files::{ChownScope, empty_folder, take_ownership};
pub use image::pin_image;
pub use mounts::job_mounts;
pub(super) use one_shot::InContainer;
pub use pull::ensure_image;

use super::interface::Runtime;
use super::placement::Placement;

/// Makes the runtime for one node of a job whose config has a `[docker]` table.
pub(super) fn runtime(placement: Placement) -> Box<dyn Runtime> {
    match placement.snapshot.config.existing_container().map(str::to_owned) {
        Some(container_name) => Box::new(exec::ExistingContainer::new(placement, container_name)),
        None => Box::new(container::OwnContainer::new(placement)),
    }
}

/// Whether the engine at the socket `host` has a running container of this attempt.
pub(super) fn is_attempt_running(host: &str, attempt_id: &str) -> Result<bool> {
    let containers = Engine::connect(host)?.containers_with_label(container_spec::ATTEMPT_LABEL, attempt_id)?;
    Ok(containers.iter().any(|container| container.is_running))
}
