//! Ray's REST API, with errors in the user's terms.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use reqwest::blocking::{Client, ClientBuilder};
use reqwest::{Method, StatusCode};
use serde_json::Value;

use crate::config;
use crate::store::Snapshot;
use crate::sys::{http, text_file};

const ANSWERS_WITHIN: Duration = Duration::from_secs(60);

#[derive(Debug, thiserror::Error)]
#[error("cannot reach Ray at {0}: {1}; start the head, or correct ray.address")]
pub struct Unreachable(String, String);

pub struct Api {
    address: String,
    token: Option<String>,
    client: Client,
}

impl Api {
    pub fn new(snapshot: &Snapshot, settings: &config::RayConfig) -> Result<Self> {
        let read = |path: &Path| {
            text_file::read(path)
                .map_err(anyhow::Error::msg)
                .with_context(|| format!("cannot read Ray's token in {}", path.display()))
        };
        let usual = || {
            let named = std::env::var_os("RAY_AUTH_TOKEN_PATH").map(PathBuf::from);
            read(&named.or_else(|| Some(std::env::home_dir()?.join(".ray/auth_token")))?).ok()
        };
        let token = settings.token_file.as_deref().map(read).transpose()?.or(snapshot.ray_token.clone()).or_else(usual);
        // A proxy is for the way out of the cluster.
        let direct = |builder: ClientBuilder| builder.no_proxy().connect_timeout(Duration::from_secs(10));
        Ok(Self {
            address: settings.address.trim_end_matches('/').to_owned(),
            token: token.map(|token| token.trim_start_matches('\u{feff}').trim().to_owned()),
            client: http::client(ANSWERS_WITHIN, direct)?,
        })
    }

    /// `None` for what Ray does not know.
    pub fn get(&self, path: &str) -> Result<Option<Value>> {
        self.call(Method::GET, path, None)
    }

    pub fn post(&self, path: &str, body: &Value) -> Result<Option<Value>> {
        self.call(Method::POST, path, Some(body))
    }

    /// From the state API, which answers in pages.
    pub fn list(&self, path: &str) -> Result<Vec<Value>> {
        let listed = self.get(path)?.and_then(|answer| answer["data"]["result"]["result"].as_array().cloned());
        listed.with_context(|| format!("{} does not answer as Ray's dashboard does; correct ray.address", self.address))
    }

    fn call(&self, method: Method, path: &str, body: Option<&Value>) -> Result<Option<Value>> {
        let send = |token: Option<&String>| {
            let mut request = self.client.request(method.clone(), format!("{}{path}", self.address));
            if let Some(token) = token {
                request = request.bearer_auth(token);
            }
            if let Some(body) = body {
                request = request.header("content-type", "application/json").body(body.to_string());
            }
            let answer = request.send().and_then(|answer| Ok((answer.status(), answer.text()?)));
            answer
                .map_err(|error| Unreachable(self.address.clone(), anyhow::Error::new(error).root_cause().to_string()))
        };
        // A cluster with no authentication refuses a token.
        let (status, text) = match send(None)? {
            (StatusCode::UNAUTHORIZED, _) if self.token.is_some() => send(self.token.as_ref())?,
            answer => answer,
        };
        let (address, fix) = (&self.address, "put the cluster's in RAY_AUTH_TOKEN, or name its file in ray.token_file");
        match status {
            StatusCode::UNAUTHORIZED => bail!("Ray at {address} wants a token; {fix}"),
            StatusCode::FORBIDDEN => bail!("Ray at {address} refuses the token; {fix}"),
            // A proxy in front of a head that is down may say 404 too.
            StatusCode::NOT_FOUND if text.contains("does not exist") => Ok(None),
            status if status.is_success() => {
                Ok(Some(serde_json::from_str(&text).with_context(|| {
                    format!("{address} does not answer as Ray's dashboard does; correct ray.address")
                })?))
            }
            status => bail!("Ray at {address} answers {status}: {}", last_words(&text)),
        }
    }
}

/// Its errors are often whole tracebacks.
pub fn last_words(text: &str) -> String {
    format!("{:.400}", text.lines().rfind(|line| line.contains(char::is_alphabetic)).unwrap_or_default().trim())
}
