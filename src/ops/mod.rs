//! The operations on a run, such as starting it, stopping it and rolling it back.
//!
//! An operation takes a [`project::Selection`] that names the run, a plain struct of options, and a [`Frontend`] to
//! which it reports progress. It returns a typed outcome. Nothing here parses a command line, prints, or depends on the
//! supervisor's code, so an operation does not need a terminal and could also be called by the supervisor.
//!
//! The operations have these parts in common:
//!
//! - [`project`] finds the run, and turns its config into a snapshot with the help of [`config_file`] and [`scratch`].
//! - [`locate`] finds the run without touching a network mount, for use during an outage.
//! - [`before_launch`] checks, prepares and prewarms.
//! - [`trial`] fixes a launch's image and code, and compares its settings with the checkpoint's [`baseline`].
//! - [`request`] sends a request to the supervisor and reports what happens until the reply comes.
//! - [`checkpoints`] opens the run's checkpoint folder, and [`parent`] gives a fork its first checkpoint.
//! - [`beside_the_job`] adapts the config for a task that runs while the job trains.
//!
//! Every other file holds the operation that it is named after.

pub mod after;
pub mod alerts;
pub mod at_step;
pub mod attach;
mod baseline;
pub mod before_launch;
mod beside_the_job;
mod blend_change;
pub mod check;
mod check_copies;
pub mod checkpoints;
pub mod config_file;
pub mod config_of_job;
pub mod copies;
pub mod drill;
pub mod explain;
pub mod export;
pub mod fork;
mod frontend;
pub mod hooks;
pub mod install;
pub mod locate;
mod parent;
pub mod prepare;
pub mod project;
pub mod prune;
pub mod request;
pub mod restart;
pub mod rollback;
pub mod runs;
pub mod scratch;
pub mod service;
pub mod share;
pub mod show;
pub mod stacks;
pub mod start;
pub mod steering;
pub mod stop;
mod trial;
pub mod verify;
pub mod wait;

pub use frontend::{ForegroundSupervisor, Frontend, LaterSignals, PreparationSink, ProgressLine};
