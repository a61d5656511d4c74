//! What goes into the machine and what comes out.
//!
//! An [`Event`] goes in, and [`Action`]s come out. A command such as `trainctl graceful-stop` reaches the machine as an
//! event that holds a [`Request`], and gets its [`Reply`] through an action.

mod action;
mod event;
mod request;

pub use action::{Action, JobOperation};
pub use event::{Event, LaunchError, LaunchFailure};
pub use request::{Command, Reply, Request};
