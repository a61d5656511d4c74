//! The supervisor: one process per run that feeds the state machine and carries out its actions.
//!
//! One thread owns the machine, and never touches a mount. Everything that can block happens on others, which send it
//! messages: they write the journal, look at the job, signal and kill it, look at the checkpoints, prune, hash, probe
//! the mounts, start alerts, and listen to the control socket and to signals.
//!
//! It only reads the job's files, so watching a job and adopting one are the same code.

mod checkpoint_workers;
mod event_loop;
mod exporter;
mod job_worker;
mod listener;
pub mod metrics;
mod notifier;
mod publish;
mod workers;
mod writer;

pub use event_loop::{Finish, keep_signals_for_the_supervisor, supervise};

pub use notifier::Parcel;
