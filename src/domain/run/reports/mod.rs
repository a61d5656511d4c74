//! The facts that the supervisor's workers gather for the machine, and the requests that ask for them.
//!
//! A report says what was observed, including that something could not be read. The machine draws the conclusions.
//! `job` covers the job's processes and log, `checkpoints` a scan of the checkpoint folder, and `maintenance` pruning,
//! hashing and the disk forecast.

mod checkpoints;
mod job;
mod maintenance;

pub use checkpoints::{CheckpointReport, ScanRequest, Unreadable};
pub use job::{Handlers, HangReport, JobReport, NodeReport, Presence, Rank, SetupState, SteeringReport, StepCounter};
pub use maintenance::{MaintenanceReport, MaintenanceRequest, MaintenanceTask};
