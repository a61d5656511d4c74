//! Decides which Docker engine to connect to.
//!
//! On this machine, that is the one that the `docker` command would use. The client library, bollard, does not read
//! Docker's contexts, so they are read here.

use std::path::{Path, PathBuf};
use std::{env, fs};

use anyhow::{Context, Result, bail};
use serde_json::Value;

use super::engine::Engine;
use crate::config::Host;
use crate::store::Snapshot;

const DEFAULT_SOCKET: &str = "unix:///var/run/docker.sock";

/// Connects to the engine on `host`, or with no `host`, to the engine of the job's first node.
pub fn engine_for(snapshot: &Snapshot, host: Option<&Host>) -> Result<Engine> {
    let settings = snapshot.config.docker.as_ref().context("the job does not run in Docker")?;
    if let Some(host) = host.or(settings.hosts.first()) {
        return Engine::connect_to_host(host, settings.tls.as_deref());
    }
    match &snapshot.docker_host {
        Some(socket) => Engine::connect(socket),
        None => Engine::connect(&resolve_host()?),
    }
}

/// Returns the socket of this machine's engine: `DOCKER_HOST`, or else the current context's, or else the default.
///
/// Fails if that is not a `unix://` address.
pub fn resolve_host() -> Result<String> {
    let host = match non_empty_variable("DOCKER_HOST") {
        Some(host) => host,
        None => host_of_current_context()?,
    };
    if !host.starts_with("unix://") {
        bail!(
            "Docker is set to use {host}, but the job needs this machine's files; \
             unset DOCKER_HOST or use a unix:// socket"
        );
    }
    Ok(host)
}

fn host_of_current_context() -> Result<String> {
    let config_dir = match non_empty_variable("DOCKER_CONFIG") {
        Some(dir) => PathBuf::from(dir),
        None => env::home_dir().map(|home| home.join(".docker")).unwrap_or_default(),
    };
    let configured = || Some(read_json(&config_dir.join("config.json"))?["currentContext"].as_str()?.to_owned());
    match non_empty_variable("DOCKER_CONTEXT").or_else(configured).as_deref() {
        None | Some("" | "default") => Ok(DEFAULT_SOCKET.to_owned()),
        Some(context) => host_of_context(&config_dir, context).with_context(|| {
            format!("the Docker context `{context}` was not found; choose one with `docker context use`")
        }),
    }
}

fn host_of_context(config_dir: &Path, name: &str) -> Option<String> {
    let entries = fs::read_dir(config_dir.join("contexts/meta")).ok()?.flatten();
    let mut contexts = entries.filter_map(|entry| read_json(&entry.path().join("meta.json")));
    let context = contexts.find(|context| context["Name"] == name)?;
    Some(context["Endpoints"]["docker"]["Host"].as_str()?.to_owned())
}

fn non_empty_variable(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}

fn read_json(path: &Path) -> Option<Value> {
    serde_json::from_slice(&fs::read(path).ok()?).ok()
}
