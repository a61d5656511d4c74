//! `[stop]`: how the job is asked to save, and how long it may take.

use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{HumanDuration, HumanTime, Signal};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct StopConfig {
    pub signal: Signal,
    pub ranks: StopRanks,
    pub timeout: Option<HumanDuration>,
    /// How far arriving checkpoint bytes can extend the timeout.
    pub max_timeout: HumanDuration,
    pub kill_on_timeout: bool,
    pub assume_armed: bool,
    /// The run is to have stopped by then.
    pub at: Option<HumanTime>,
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
    pub fn timeout(&self) -> Duration {
        self.timeout.map_or(Duration::from_secs(30 * 60), |timeout| timeout.0)
    }

    pub fn longest_wait(&self) -> Duration {
        self.timeout().max(self.max_timeout.0)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum StopRanks {
    /// Megatron's ranks tell each other.
    First,
    All,
}
