//! Every decision that trainctl makes about a run, as pure code: no clock, file, thread or process.
//!
//! The other modules gather facts, pass them in here, and carry out what comes back. Tests can therefore try millions
//! of orderings of events in seconds. A module here imports only from the modules listed after it.

pub mod resume;

pub mod run;

pub mod failure;

pub mod framework;
pub mod retention;

pub mod health;
pub mod loss_watch;

pub mod data_state;
pub mod device_sample;
pub mod hooks;
pub mod log_growth;
pub mod save_interval;
pub mod slow_ranks;
pub mod space;
pub mod steering;
