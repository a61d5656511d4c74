//! Delivers an alert to a chat service, a webhook or a command, and sends heartbeats.
//!
//! A delivery can block for most of an hour while it retries, so the supervisor runs this code in a child process.

mod services;

use std::io::{Read, Write};
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use jiff::Timestamp;
use reqwest::blocking::{Client, RequestBuilder};
use reqwest::{StatusCode, Url, header, redirect};
use serde_json::Value;
use services::Rejection;

use crate::config::{AlertConfig, AlertKind, HeartbeatConfig};
use crate::domain::run::Incident;
use crate::sys::{child, http, text_file};
use crate::text;

const REQUEST_TIMEOUT: Duration = Duration::from_secs(15);
const MAX_ANSWER_BYTES: u64 = 64 << 10;
const COMMAND_TIMEOUT: Duration = Duration::from_secs(120);
/// The seconds to wait before each retry. Together they outlast the ten minutes for which DingTalk bans a busy sender.
const RETRY_PAUSES: [u64; 7] = [1, 5, 30, 60, 300, 600, 1800];

/// The service did not accept the message, but may accept it later.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct TransientError(String);

/// Delivers the alert, and retries after transient errors. A command runs in `workdir`.
pub fn deliver(alert: &AlertConfig, incident: &Incident, workdir: &Path) -> Result<()> {
    let mut pauses = RETRY_PAUSES.into_iter();
    loop {
        match (try_once(alert, incident, workdir), pauses.next()) {
            (Err(error), Some(pause)) if error.is::<TransientError>() => std::thread::sleep(Duration::from_secs(pause)),
            (result, _) => return result,
        }
    }
}

/// Delivers the alert with no retry.
pub fn try_once(alert: &AlertConfig, incident: &Incident, workdir: &Path) -> Result<()> {
    let mut json = serde_json::to_value(incident)?;
    let text = text::printable(&incident.to_string()).into_owned();
    json["text"] = text.clone().into();
    if alert.kind == AlertKind::Command {
        return run_command(alert, &json, &text, workdir);
    }
    let mut url = url(alert.url.as_deref(), alert.url_file.as_deref())?;
    let body = services::body(alert, &text, &mut url, Timestamp::now()).unwrap_or(json);
    send(client()?.post(url).header(header::CONTENT_TYPE, "application/json").body(body.to_string()), alert.kind)
}

/// Sends one heartbeat, which is a GET request to its URL.
pub fn send_heartbeat(heartbeat: &HeartbeatConfig) -> Result<()> {
    send(client()?.get(url(heartbeat.url.as_deref(), heartbeat.url_file.as_deref())?), AlertKind::Webhook)
}

/// The URL from the key `url`, or from the file that `url_file` names. It is a secret, so no error quotes it.
pub fn url(given: Option<&str>, file: Option<&Path>) -> Result<Url> {
    let text = match file {
        Some(file) => text_file::read(file)
            .map_err(anyhow::Error::msg)
            .with_context(|| format!("cannot read url_file {}", file.display()))?,
        None => given.unwrap_or_default().to_owned(),
    };
    let url = Url::parse(text.trim()).ok().filter(|url| ["http", "https"].contains(&url.scheme()));
    url.context("its url is not a web address; give the full address, starting with https://")
}

fn client() -> Result<Client> {
    // Following a redirect would turn the POST into a GET, which succeeds and delivers nothing.
    Ok(http::client(REQUEST_TIMEOUT, |builder| builder.redirect(redirect::Policy::none()))?)
}

fn send(request: RequestBuilder, kind: AlertKind) -> Result<()> {
    let response = request.send().map_err(|error| TransientError(format!("{:#}", anyhow!(error.without_url()))))?;
    let status = response.status();
    if status.is_server_error() || status == StatusCode::TOO_MANY_REQUESTS {
        bail!(TransientError(format!("it answers {status}")));
    }
    let answer = serde_json::from_reader(response.take(MAX_ANSWER_BYTES)).unwrap_or_default();
    match services::rejection(kind, &answer) {
        Some(Rejection { why, is_transient: true }) => bail!(TransientError(why)),
        Some(Rejection { why, .. }) => bail!("{why}; check the url, the secret and the bot's keywords"),
        None if !status.is_success() => bail!("it answers {status}; check the url"),
        None => Ok(()),
    }
}

/// Runs the user's command, with the alert as JSON on its stdin and as text in `TRAINCTL_ALERT_TEXT`.
fn run_command(alert: &AlertConfig, json: &Value, text: &str, workdir: &Path) -> Result<()> {
    let (program, arguments) = alert.command.split_first().context("its command is empty")?;
    let mut command = Command::new(&program.0);
    command.args(arguments.iter().map(|word| &word.0)).current_dir(workdir).env("TRAINCTL_ALERT_TEXT", text);
    let child = command.stdin(Stdio::piped()).stdout(std::io::stderr()).spawn();
    let mut child = child.with_context(|| format!("cannot run {}", program.0))?;
    if let Some(mut input) = child.stdin.take() {
        // The JSON fits in the pipe's buffer, so this cannot block. A command need not read it, so an error is fine.
        let _ = writeln!(input, "{json}");
    }
    let status = child::wait_with_timeout(child, COMMAND_TIMEOUT)?
        .with_context(|| format!("{} did not end in two minutes", program.0))?;
    ensure!(status.success(), "{} ended with {status}", program.0);
    Ok(())
}
