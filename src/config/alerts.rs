//! Whom to tell: `[[alert]]` and `[heartbeat]`.

use std::path::{Path, PathBuf};
use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{HumanDuration, Scalar};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct AlertConfig {
    pub kind: AlertKind,
    pub url: Option<String>,
    /// Keeps the URL out of a config that is shared.
    pub url_file: Option<PathBuf>,
    /// For a bot that checks signatures.
    pub secret: Option<String>,
    #[serde(default)]
    pub command: Vec<Scalar>,
    /// Also when the run finishes, or stops as planned.
    #[serde(default)]
    pub on_finish: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum AlertKind {
    #[serde(alias = "json")]
    Webhook,
    Slack,
    #[serde(alias = "lark")]
    Feishu,
    DingTalk,
    WeCom,
    Command,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct HeartbeatConfig {
    pub url: Option<String>,
    pub url_file: Option<PathBuf>,
    #[serde(default = "a_minute")]
    pub every: HumanDuration,
}

fn a_minute() -> HumanDuration {
    HumanDuration(Duration::from_secs(60))
}

/// It never quotes the URL, which is a secret.
fn url_problem(table: &str, url: Option<&str>, file: Option<&Path>) -> Option<String> {
    match url.map(str::trim) {
        _ if file.is_some_and(|file| file.to_string_lossy().contains("://")) => {
            Some(format!("the url_file of {table} is an address; call it `url`"))
        }
        _ if url.is_some() == file.is_some() => Some(format!("{table} needs either `url` or `url_file`")),
        Some(url) if !url.starts_with("https://") && !url.starts_with("http://") => {
            Some(format!("the url of {table} must begin with https:// or http://"))
        }
        _ => None,
    }
}

impl AlertConfig {
    pub(super) fn problem(&self) -> Option<String> {
        let has_a_url = self.url.is_some() || self.url_file.is_some();
        let problem = match self.kind {
            AlertKind::Command if self.command.is_empty() || has_a_url => {
                "an [[alert]] of kind \"command\" needs `command`, such as [\"./page.sh\"], and takes no url"
            }
            kind if self.secret.is_some() && ![AlertKind::Feishu, AlertKind::DingTalk].contains(&kind) => {
                "only an [[alert]] for feishu or dingtalk takes a `secret`; remove it"
            }
            AlertKind::Command => return None,
            _ if !self.command.is_empty() => "an [[alert]] with a `command` needs kind = \"command\"",
            _ => return url_problem("an [[alert]]", self.url.as_deref(), self.url_file.as_deref()),
        };
        Some(problem.to_owned())
    }
}

impl HeartbeatConfig {
    pub(super) fn problem(&self) -> Option<String> {
        let too_often =
            (self.every.0 < Duration::from_secs(1)).then(|| "heartbeat.every must be 1s or more".to_owned());
        url_problem("[heartbeat]", self.url.as_deref(), self.url_file.as_deref()).or(too_often)
    }
}
