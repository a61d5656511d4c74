//! The `[[alert]]` and `[heartbeat]` tables: how people and monitors hear of trouble.

use std::path::{Path, PathBuf};
use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::problems::Problems;
use super::{HumanDuration, Scalar};

/// One destination for alerts.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct AlertConfig {
    /// The kind of destination. `"webhook"` posts the alert as plain JSON, and `"command"` runs a program. The others
    /// post a message to a chat bot. `"json"` is another name for `"webhook"`, and `"lark"` for `"feishu"`.
    pub kind: AlertKind,
    /// The webhook's address. Every kind except `"command"` needs either this key or `url_file`. The address is treated
    /// as a secret, and appears in no journal, log or message.
    pub url: Option<String>,
    /// A file that holds the webhook's address. Use it to keep the address out of a config that you share.
    pub url_file: Option<PathBuf>,
    /// The signing secret of a Feishu or DingTalk bot that checks signatures. For a bot that checks keywords instead,
    /// use the keyword `trainctl`, which every message contains.
    pub secret: Option<String>,
    /// The program and its arguments, for the kind `"command"`. It runs on the supervisor's host in `workdir`, for up
    /// to two minutes. It gets the alert as JSON on its standard input, and as text in `TRAINCTL_ALERT_TEXT`.
    #[serde(default)]
    pub command: Vec<Scalar>,
    /// Also sends an alert when the run reaches its last step, or stops at a time limit or a planned exit.
    #[serde(default)]
    pub on_finish: bool,
}

/// The values of `alert.kind`.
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

/// The `[heartbeat]` table.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct HeartbeatConfig {
    /// The address to fetch. It is treated as a secret.
    pub url: Option<String>,
    /// A file that holds the address. Use it to keep the address out of a config that you share.
    pub url_file: Option<PathBuf>,
    /// How often the address is fetched. It must be at least one second.
    #[serde(default = "one_minute")]
    pub every: HumanDuration,
}

fn one_minute() -> HumanDuration {
    HumanDuration(Duration::from_secs(60))
}

impl AlertConfig {
    /// Reports at most one problem, since a wrong `kind` would otherwise cause several.
    pub(super) fn check(&self, problems: &mut Problems) {
        let is_command = self.kind == AlertKind::Command;
        let has_url = self.url.is_some() || self.url_file.is_some();
        if is_command && (self.command.is_empty() || has_url) {
            problems.add("an [[alert]] of kind \"command\" needs `command`, such as [\"./page.sh\"], and takes no url");
        } else if self.secret.is_some() && !matches!(self.kind, AlertKind::Feishu | AlertKind::DingTalk) {
            problems.add("only an [[alert]] for feishu or dingtalk takes a `secret`; remove it");
        } else if !is_command && !self.command.is_empty() {
            problems.add("an [[alert]] with a `command` needs kind = \"command\"");
        } else if !is_command
            && let Err(problem) = check_url("an [[alert]]", self.url.as_deref(), self.url_file.as_deref())
        {
            problems.add(problem);
        }
    }
}

impl HeartbeatConfig {
    pub(super) fn check(&self, problems: &mut Problems) {
        if let Err(problem) = check_url("[heartbeat]", self.url.as_deref(), self.url_file.as_deref()) {
            problems.add(problem);
        } else if self.every.0 < Duration::from_secs(1) {
            problems.add("heartbeat.every must be 1s or more");
        }
    }
}

/// Checks a table's `url` and `url_file`. The error never quotes the URL, which is a secret.
fn check_url(table: &str, url: Option<&str>, url_file: Option<&Path>) -> Result<(), String> {
    if url_file.is_some_and(|file| file.to_string_lossy().contains("://")) {
        return Err(format!(
            "the url_file of {table} holds an address, not the name of a file; use the key `url` instead"
        ));
    }
    if url.is_some() == url_file.is_some() {
        return Err(format!("{table} needs either `url` or `url_file`"));
    }
    if let Some(url) = url.map(str::trim)
        && !url.starts_with("https://")
        && !url.starts_with("http://")
    {
        return Err(format!("the url of {table} must begin with https:// or http://"));
    }
    Ok(())
}
