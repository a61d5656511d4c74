//! The keys for a run that nobody watches: `[restart]`, `[watchdog]` and `[[signature]]`.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use regex::Regex;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::HumanDuration;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct RestartConfig {
    pub max_without_progress: u32,
    pub backoff: HumanDuration,
    pub max_backoff: HumanDuration,
    pub after_planned_exit: bool,
}

impl Default for RestartConfig {
    fn default() -> Self {
        Self {
            max_without_progress: 3,
            backoff: HumanDuration(Duration::from_secs(10)),
            max_backoff: HumanDuration(Duration::from_secs(600)),
            after_planned_exit: false,
        }
    }
}

impl RestartConfig {
    /// `number` counts from 1 since the last progress.
    pub fn delay(&self, number: u32) -> Duration {
        let doubled = |times| self.backoff.0.saturating_mul(2_u32.saturating_pow(times));
        number.checked_sub(2).map_or(Duration::ZERO, doubled).min(self.max_backoff.0.max(self.backoff.0))
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct WatchdogConfig {
    pub stall_timeout: StallTimeout,
    /// No learnt limit is shorter.
    pub floor: HumanDuration,
    pub on_hang: OnHang,
    pub on_nan: OnBadLoss,
    pub on_spike: OnBadLoss,
}

impl Default for WatchdogConfig {
    fn default() -> Self {
        Self {
            stall_timeout: StallTimeout::Auto,
            floor: HumanDuration(Duration::from_secs(600)),
            on_hang: OnHang::Restart,
            on_nan: OnBadLoss::Alert,
            on_spike: OnBadLoss::Alert,
        }
    }
}

impl WatchdogConfig {
    pub(super) fn problem(&self) -> Option<String> {
        let is_zero =
            self.floor.0.is_zero() || self.stall_timeout == StallTimeout::After(HumanDuration(Duration::ZERO));
        let problem =
            "watchdog.stall_timeout and watchdog.floor must be more than 0; stall_timeout = \"off\" turns it off";
        is_zero.then(|| problem.to_owned())
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum StallTimeout {
    Auto,
    Off,
    After(HumanDuration),
}

impl FromStr for StallTimeout {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.trim().to_lowercase().as_str() {
            "auto" => Ok(Self::Auto),
            "off" | "false" => Ok(Self::Off),
            _ => text.parse().map(Self::After).map_err(|why| format!("{why}, or else \"auto\" or \"off\"")),
        }
    }
}

impl fmt::Display for StallTimeout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Auto => f.write_str("auto"),
            Self::Off => f.write_str("off"),
            Self::After(span) => span.fmt(f),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum OnHang {
    Restart,
    Alert,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum OnBadLoss {
    Alert,
    Rollback,
}

/// A line that explains a death. What it leaves out comes from its class.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct SignatureConfig {
    pub class: String,
    pub pattern: String,
    pub retry: Option<bool>,
    pub remedy: Option<String>,
}

impl SignatureConfig {
    pub(super) fn problem(&self) -> Option<String> {
        let class = &self.class;
        match Regex::new(&self.pattern) {
            Err(error) => Some(format!("the [[signature]] for {class} is not a regular expression: {error}")),
            Ok(regex) if regex.is_match("") => {
                Some(format!("the [[signature]] for {class} matches any line; narrow it"))
            }
            Ok(_) if ["", "none"].contains(&class.trim()) => Some(
                "a [[signature]] needs the class of its failure, such as \"nccl_timeout\" or one of your own"
                    .to_owned(),
            ),
            Ok(_) => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_restart_is_at_once_and_the_rest_double_up_to_a_cap() {
        let delays = [1, 2, 3, 4, 9, u32::MAX].map(|number| RestartConfig::default().delay(number).as_secs());
        assert_eq!(delays, [0, 10, 20, 40, 600, 600]);
    }
}
