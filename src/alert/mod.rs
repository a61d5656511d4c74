//! Delivers an incident to a chat, a webhook or a command. It blocks, so the supervisor leaves it to a child process.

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

use crate::config::{AlertConfig, AlertKind, HeartbeatConfig};
use crate::domain::run::Incident;
use crate::sys::{child, http, text_file};
use crate::text;

const ANSWERS_WITHIN: Duration = Duration::from_secs(15);
const COMMAND_ENDS_WITHIN: Duration = Duration::from_secs(120);
/// In seconds. Together they outlast DingTalk's ten-minute ban.
const PAUSES: [u64; 7] = [1, 5, 30, 60, 300, 600, 1800];

/// The service did not take the message, and may later.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct Passing(String);

pub fn deliver(alert: &AlertConfig, incident: &Incident, workdir: &Path) -> Result<()> {
    let mut pauses = PAUSES.into_iter();
    loop {
        match (try_once(alert, incident, workdir), pauses.next()) {
            (Err(error), Some(pause)) if error.is::<Passing>() => std::thread::sleep(Duration::from_secs(pause)),
            (result, _) => return result,
        }
    }
}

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

pub fn beat(heartbeat: &HeartbeatConfig) -> Result<()> {
    send(client()?.get(url(heartbeat.url.as_deref(), heartbeat.url_file.as_deref())?), AlertKind::Webhook)
}

/// No error quotes it, since it is a secret.
pub fn url(given: Option<&str>, file: Option<&Path>) -> Result<Url> {
    let read = |file: &Path| {
        text_file::read(file)
            .map_err(anyhow::Error::msg)
            .with_context(|| format!("cannot read url_file {}", file.display()))
    };
    let text = file.map_or_else(|| Ok(given.unwrap_or_default().to_owned()), read)?;
    let url = Url::parse(text.trim()).ok().filter(|url| ["http", "https"].contains(&url.scheme()));
    url.context("its url is not an address; write it whole, with its https://")
}

fn client() -> Result<Client> {
    // A redirect would turn the POST into a GET, which seems to succeed.
    Ok(http::client(ANSWERS_WITHIN, |builder| builder.redirect(redirect::Policy::none()))?)
}

fn send(request: RequestBuilder, kind: AlertKind) -> Result<()> {
    let response = request.send().map_err(|error| Passing(format!("{:#}", anyhow!(error.without_url()))))?;
    let status = response.status();
    if status.is_server_error() || status == StatusCode::TOO_MANY_REQUESTS {
        bail!(Passing(format!("it answers {status}")));
    }
    match services::refusal(kind, &serde_json::from_reader(response.take(1 << 16)).unwrap_or_default()) {
        Some((why, true)) => bail!(Passing(why)),
        Some((why, false)) => bail!("{why}; check the url, the secret and the bot's keywords"),
        None if !status.is_success() => bail!("it answers {status}; check the url"),
        None => Ok(()),
    }
}

fn run_command(alert: &AlertConfig, json: &Value, text: &str, workdir: &Path) -> Result<()> {
    let (program, arguments) = alert.command.split_first().context("its command is empty")?;
    let mut command = Command::new(&program.0);
    command.args(arguments.iter().map(|word| &word.0)).current_dir(workdir).env("TRAINCTL_ALERT_TEXT", text);
    let child = command.stdin(Stdio::piped()).stdout(std::io::stderr()).spawn();
    let mut child = child.with_context(|| format!("cannot run {}", program.0))?;
    // It fits the pipe, and a command need not read it.
    let _ = child.stdin.take().map(|mut input| writeln!(input, "{json}"));
    let status = child::wait_within(child, COMMAND_ENDS_WITHIN)?
        .with_context(|| format!("{} did not end in two minutes", program.0))?;
    ensure!(status.success(), "{} ended with {status}", program.0);
    Ok(())
}
