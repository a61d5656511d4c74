//! The `[stop]` table: how the job is asked to save, and how long it may take.

use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{HumanDuration, HumanTime, Signal};

const DEFAULT_TIMEOUT: HumanDuration = HumanDuration(Duration::from_secs(30 * 60));

/// The `[stop]` table.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct StopConfig {
    /// The signal on which the job saves a checkpoint and exits. It must be the signal that the job's stop handler
    /// expects.
    pub signal: Signal,
    /// Which ranks get the signal. `"first"` signals only rank 0, which is enough for Megatron, whose ranks pass the
    /// request on. Use `"all"` for a trainer whose ranks do not.
    pub ranks: StopRanks,
    // An `Option`, because a stop behaves differently when the user has not chosen a timeout.
    /// How long a graceful stop may take. After that, `graceful-stop` exits with status 1 and leaves the job running.
    /// If you give no timeout, a stop that has to wait for a periodic checkpoint waits as long as training advances.
    #[schemars(extend("default" = DEFAULT_TIMEOUT))]
    pub timeout: Option<HumanDuration>,
    /// The timeout is extended while checkpoint files keep growing, up to this limit. `docker stop` also waits this
    /// long for the job.
    pub max_timeout: HumanDuration,
    /// Kills the job when a stop times out. The steps since its last checkpoint are then lost.
    pub kill_on_timeout: bool,
    /// Sends the signal once training has begun, even with no evidence that the job has a stop handler. If the job has
    /// none, the signal kills it without a save.
    pub assume_armed: bool,
    /// A time by which the run must have saved and stopped. The stop begins early enough for that. It is scheduled at
    /// every `start` and `restart`.
    pub at: Option<HumanTime>,
    /// Like `at`, but counted from each `start` or `restart`.
    pub after: Option<HumanDuration>,
}

impl Default for StopConfig {
    fn default() -> Self {
        Self {
            signal: Signal::INT,
            ranks: StopRanks::First,
            timeout: None,
            max_timeout: HumanDuration(Duration::from_secs(4 * 3600)),
            kill_on_timeout: false,
            assume_armed: false,
            at: None,
            after: None,
        }
    }
}

impl StopConfig {
    /// `stop.timeout`, or its default.
    pub fn timeout(&self) -> Duration {
        self.timeout.unwrap_or(DEFAULT_TIMEOUT).0
    }

    /// The longest that a stop can take once its timeout has been extended for a growing checkpoint.
    pub fn longest_wait(&self) -> Duration {
        self.timeout().max(self.max_timeout.0)
    }
}

/// The values of `stop.ranks`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum StopRanks {
    First,
    All,
}
