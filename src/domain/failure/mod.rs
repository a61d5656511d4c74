//! Why a job died, by the first cause in its log. Pure: callers bring the lines.

mod classes;
mod classify;
mod launcher;
mod signatures;
mod tone;
mod traceback;

use std::time::Duration;

use serde::Deserialize;

pub use classes::FailureClass;
pub use classify::Classifier;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Finding {
    pub class: FailureClass,
    /// Whether such a failure is worth another launch, knowing nothing else.
    pub retry: bool,
    pub depends: Option<Condition>,
    /// The least wait before that launch.
    pub pause: Duration,
    pub evidence: Vec<String>,
    pub remedy: String,
    /// It explains even a job that hung.
    pub is_specific: bool,
    /// What the ranks exited with, which torchrun's own status hides.
    pub rank_codes: Vec<i32>,
}

/// When a run retries, whatever its class says.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Condition {
    /// The attempt trained for so long that its config must fit.
    RanLong,
    WorkedBefore,
    EarlierCheckpoint,
}
