//! How any process sees a run and sends requests to its supervisor.

pub mod client;
pub mod mount_monitor;
pub mod socket;
mod view;

pub use view::{FOLDER_ANSWERS_WITHIN, View};
