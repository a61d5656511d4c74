//! Which engine the `docker` command would talk to. bollard does not read Docker's contexts.

use std::path::{Path, PathBuf};
use std::{env, fs};

use anyhow::{Context, Result, bail};
use serde_json::Value;

const DEFAULT: &str = "unix:///var/run/docker.sock";

pub fn resolve_host() -> Result<String> {
    let variable = |name| env::var(name).ok().filter(|value| !value.is_empty());
    let home = variable("DOCKER_CONFIG")
        .map(PathBuf::from)
        .or_else(|| Some(env::home_dir()?.join(".docker")))
        .unwrap_or_default();
    let current = || Some(json(&home.join("config.json"))?["currentContext"].as_str()?.to_owned());
    let host = match (variable("DOCKER_HOST"), variable("DOCKER_CONTEXT").or_else(current)) {
        (Some(host), _) => host,
        (None, Some(context)) if !["", "default"].contains(&context.as_str()) => host_of(&home, &context)
            .with_context(|| {
                format!("the Docker context `{context}` was not found; choose one with `docker context use`")
            })?,
        (None, _) => DEFAULT.to_owned(),
    };
    if !host.starts_with("unix://") {
        bail!(
            "Docker is set to use {host}, but the job needs this machine's files; unset DOCKER_HOST or use a unix:// socket"
        );
    }
    Ok(host)
}

fn host_of(home: &Path, context: &str) -> Option<String> {
    let mut contexts = fs::read_dir(home.join("contexts/meta"))
        .ok()?
        .flatten()
        .filter_map(|entry| json(&entry.path().join("meta.json")));
    Some(contexts.find(|meta| meta["Name"] == context)?["Endpoints"]["docker"]["Host"].as_str()?.to_owned())
}

fn json(path: &Path) -> Option<Value> {
    serde_json::from_slice(&fs::read(path).ok()?).ok()
}
