//! The supervisor: one process per run that feeds the state machine and carries out its actions.
//!
//! One thread owns the machine and the journal. Everything that can block happens on others, which send it messages:
//! one for the job, one for the checkpoint folder (so that a hung mount cannot hold up a `kill`), one for pruning, one
//! for hashing, one for the control socket and one for signals.
//!
//! It only reads the job's files, so watching a job and adopting one are the same code.

pub mod client;
mod control;
mod event_loop;
mod exporter;
mod job;
mod lanes;
pub mod metrics;
mod notifier;
mod publish;
mod upkeep;
mod view;

pub use event_loop::{Finish, keep_signals_for_the_supervisor, supervise};

pub use view::{FOLDER_ANSWERS_WITHIN, View};
