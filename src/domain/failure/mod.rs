//! Works out from a job's log why it failed, and whether a restart can help.
//!
//! This module does no I/O. The caller feeds lines to a [`Classifier`], which concludes with a [`Finding`].
//!
//! - `classes` lists the kinds of failure, each with its restart policy and its remedy.
//! - `signatures` holds the known error messages, and maps each to a class.
//! - `classify` chooses the cause among the lines that match a signature. For context it uses `line_kind` (is this a
//!   warning?), `traceback` (was this exception caught, and where was it raised?) and `torchrun` (which rank failed
//!   first?).
//! - `docs_tests` generates `docs/reference/failure-classes.md`.

mod classes;
mod classify;
#[cfg(test)]
mod docs_tests;
mod line_kind;
mod signatures;
mod torchrun;
mod traceback;

use std::time::Duration;

use serde::Deserialize;

pub use classes::FailureClass;
pub use classify::Classifier;

/// The diagnosis of one log: why the job failed, and what to do about it.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Finding {
    pub class: FailureClass,
    /// Whether such a failure is worth a restart, judged from the log alone.
    pub retry: bool,
    /// If it is set, a supervised run decides by this condition instead of by `retry`.
    pub retry_condition: Option<RetryCondition>,
    /// The shortest wait before a restart.
    pub pause: Duration,
    /// The log line that shows the cause, and torchrun's report of the rank that failed first.
    pub evidence: Vec<String>,
    /// Advice for the user.
    pub remedy: String,
    /// The cause is certain, as with a hardware fault or one of the user's own signatures. Such a finding also explains
    /// a job that hung.
    pub is_specific: bool,
    /// The nonzero exit statuses of the ranks, which torchrun's own status hides. Signals are negative.
    pub rank_codes: Vec<i32>,
}

/// A fact about the run's history that decides whether a failure is restarted.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum RetryCondition {
    /// Restart if the attempt trained for so long that its config cannot be at fault.
    RanLong,
    /// Restart if the run has trained with this command line before.
    WorkedBefore,
    /// Restart, and fall back to an earlier checkpoint if the failure repeats.
    EarlierCheckpoint,
}
