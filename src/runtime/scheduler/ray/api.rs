//! A client for the REST API of Ray's dashboard. Its errors say what the user should correct.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use reqwest::blocking::{Client, ClientBuilder};
use reqwest::{Method, StatusCode};
use serde_json::Value;

use crate::config::RayConfig;
use crate::store::Snapshot;
use crate::sys::{http, text_file};

const REQUEST_TIMEOUT: Duration = Duration::from_secs(60);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

/// The error for a request that got no answer, as opposed to one that Ray refused.
#[derive(Debug, thiserror::Error)]
#[error("cannot reach Ray at {address}: {cause}; start the head, or correct ray.address")]
pub struct Unreachable {
    address: String,
    cause: String,
}

/// A client for one cluster.
pub struct Api {
    address: String,
    token: Option<String>,
    client: Client,
}

impl Api {
    /// Takes the token from `ray.token_file`, or else from the snapshot, or else from where Ray itself looks for one.
    pub fn new(snapshot: &Snapshot, settings: &RayConfig) -> Result<Self> {
        let token = match &settings.token_file {
            Some(file) => Some(read_token(file)?),
            None => snapshot.ray_token.clone().or_else(default_token),
        };
        // A proxy in the environment is meant for traffic that leaves the cluster.
        let without_proxy = |builder: ClientBuilder| builder.no_proxy().connect_timeout(CONNECT_TIMEOUT);
        Ok(Self {
            address: settings.address.trim_end_matches('/').to_owned(),
            token: token.map(|token| token.trim_start_matches('\u{feff}').trim().to_owned()),
            client: http::client(REQUEST_TIMEOUT, without_proxy)?,
        })
    }

    /// Returns `None` if Ray says that the job does not exist.
    pub fn get(&self, path: &str) -> Result<Option<Value>> {
        self.call(&Method::GET, path, None)
    }

    /// Returns `None` if Ray says that the job does not exist.
    pub fn post(&self, path: &str, body: &Value) -> Result<Option<Value>> {
        self.call(&Method::POST, path, Some(body))
    }

    /// Gets a list from Ray's state API, and takes the items out of their envelope.
    pub fn list(&self, path: &str) -> Result<Vec<Value>> {
        let items = self.get(path)?.and_then(|answer| answer["data"]["result"]["result"].as_array().cloned());
        items.with_context(|| self.not_a_dashboard())
    }

    fn call(&self, method: &Method, path: &str, body: Option<&Value>) -> Result<Option<Value>> {
        // Try without the token first, because a cluster with no authentication refuses a request that has one.
        let (status, text) = match self.send(method, path, body, None)? {
            (StatusCode::UNAUTHORIZED, _) if self.token.is_some() => {
                self.send(method, path, body, self.token.as_deref())?
            }
            answer => answer,
        };
        let address = &self.address;
        let fix = "put the cluster's token in RAY_AUTH_TOKEN, or name its file in ray.token_file";
        match status {
            StatusCode::UNAUTHORIZED => bail!("Ray at {address} wants a token; {fix}"),
            StatusCode::FORBIDDEN => bail!("Ray at {address} refuses the token; {fix}"),
            // The status alone is not enough: a proxy in front of a head that is down may answer 404 too.
            StatusCode::NOT_FOUND if text.contains("does not exist") => Ok(None),
            _ if status.is_success() => Ok(Some(serde_json::from_str(&text).with_context(|| self.not_a_dashboard())?)),
            _ => bail!("Ray at {address} answers {status}: {}", summarize_error(&text)),
        }
    }

    /// Sends one request, and returns the status and the body of the response.
    fn send(
        &self,
        method: &Method,
        path: &str,
        body: Option<&Value>,
        token: Option<&str>,
    ) -> Result<(StatusCode, String), Unreachable> {
        let mut request = self.client.request(method.clone(), format!("{}{path}", self.address));
        if let Some(token) = token {
            request = request.bearer_auth(token);
        }
        if let Some(body) = body {
            request = request.header("content-type", "application/json").body(body.to_string());
        }
        let response = request.send().and_then(|response| Ok((response.status(), response.text()?)));
        response.map_err(|error| Unreachable {
            address: self.address.clone(),
            cause: anyhow::Error::new(error).root_cause().to_string(),
        })
    }

    fn not_a_dashboard(&self) -> String {
        format!("{} does not answer as Ray's dashboard does; correct ray.address", self.address)
    }
}

fn read_token(path: &Path) -> Result<String> {
    text_file::read(path)
        .map_err(anyhow::Error::msg)
        .with_context(|| format!("cannot read Ray's token in {}", path.display()))
}

/// The token in the file that Ray's own client would read, if there is one.
fn default_token() -> Option<String> {
    let path = match std::env::var_os("RAY_AUTH_TOKEN_PATH") {
        Some(path) => PathBuf::from(path),
        None => std::env::home_dir()?.join(".ray/auth_token"),
    };
    read_token(&path).ok()
}

/// Shortens one of Ray's error messages, which are often whole tracebacks, to its last line of text.
pub fn summarize_error(text: &str) -> String {
    let last_line = text.lines().rfind(|line| line.contains(char::is_alphabetic)).unwrap_or_default();
    format!("{:.400}", last_line.trim())
}
