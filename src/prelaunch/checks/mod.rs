//! Finds what would make a job fail before it takes any GPU, and reports everything at once, each problem with its fix.
//!
//! Every check adds to one [`Findings`]. `sequence` runs them all in order, and is the place to start reading. It first
//! runs those that this machine can answer:
//!
//! - [`mounts`], `file_systems` and `free_space`: the file systems that the run needs.
//! - `job_files`: the working directory, the script and the program.
//! - `engine`: the Docker engine, and the image or container.
//! - [`port`]: torchrun's rendezvous port.
//! - `parallelism`: whether the model can be split as configured, and then fits in memory.
//! - [`datasets`]: the data.
//!
//! `nodes` then runs those that have to be made where the job runs, with [`hosts`] choosing among Docker hosts:
//!
//! - [`devices`]: the GPUs or NPUs.
//! - [`inside`]: a script that runs in the job's place. `infiniband`, `interfaces` and `bridge_version` judge parts of
//!   what it reports, together with the job's variables from `environment`.
//! - `background_saves`: whether asynchronous saves can work.
//!
//! The commands and the supervisor also call some checks directly. `other_jobs` looks for jobs that trainctl did not
//! launch, and the checks are repeated for a while if the devices are only not ready yet.

pub(super) mod background_saves;
mod bridge_version;
pub mod datasets;
pub mod devices;
mod engine;
mod environment;
mod file_systems;
mod findings;
mod free_space;
pub mod hosts;
mod infiniband;
pub mod inside;
mod interfaces;
mod job_files;
pub mod mounts;
mod nodes;
mod other_jobs;
mod parallelism;
pub mod port;
pub mod readiness;
mod sequence;

pub use engine::check_docker;
pub use findings::Findings;
pub use job_files::check_files;
pub use other_jobs::{find_other_jobs, require_no_writers, retire_stale_active_file};
pub use sequence::can_run_task;
