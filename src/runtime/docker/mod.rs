//! Jobs on Docker engines.
//!
//! Logs, requests and the exit status go through the node's folder, not through Docker, which loses them across a
//! restart of the engine. So a job can be watched and stopped while the engine is down.

mod container;
mod container_spec;
mod endpoint;
mod engine;
mod exec;
mod infiniband;
mod pull;
mod site;
mod ssh;

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result};

pub use container_spec::{describe, mounts};
pub use endpoint::resolve_host;
pub use engine::{Engine, is_unreachable};
pub use exec::check_container;
pub use pull::ensure_image;

use super::{Placement, Runtime};
use crate::config::Host;
use crate::store::Snapshot;
use crate::sys::user;
use container_spec::ContainerSpec;

pub fn at(placement: Placement) -> Box<dyn Runtime> {
    match placement.snapshot.config.execs_in().map(str::to_owned) {
        Some(name) => Box::new(exec::Exec::new(placement, name)),
        None => Box::new(container::Container::new(placement)),
    }
}

/// With no `host`, the first node's.
pub fn engine_of(snapshot: &Snapshot, host: Option<&Host>) -> Result<Engine> {
    let settings = snapshot.config.docker.as_ref().context("the job does not run in Docker")?;
    match host.or(settings.hosts.first()) {
        Some(host) => Engine::reach(host, settings.tls.as_deref()),
        None => Engine::connect(&snapshot.docker_host.clone().map_or_else(resolve_host, Ok)?),
    }
}

pub fn runs_attempt(host: &str, attempt_id: &str) -> Result<bool> {
    Ok(Engine::connect(host)?.labelled(container_spec::ATTEMPT_LABEL, attempt_id)?.iter().any(|(_, running)| *running))
}

/// Deletes what is in `folder` as the job's user, who may be root where the caller is not.
pub fn empty_folder(snapshot: &Snapshot, folder: &Path) -> Result<()> {
    find_in(snapshot, folder, None, &["-mindepth", "1", "-delete"])
}

/// How much of a folder changes owner.
#[derive(Clone, Copy, PartialEq)]
pub enum ChownScope {
    Itself,
    AllBelow,
}

/// Makes the caller the owner of folders that a container wrote. That is all it takes to move them and delete files.
pub fn take_over(snapshot: &Snapshot, folder: &Path, reach: ChownScope) -> Result<()> {
    let depth: &[&str] = if reach == ChownScope::Itself { &["-maxdepth", "0"] } else { &[] };
    let chown = ["-type", "d", "-exec", "chown", "-h", &user::uid().to_string(), "{}", "+"];
    find_in(snapshot, folder, Some("0"), &[depth, &chown].concat())
}

fn find_in(snapshot: &Snapshot, folder: &Path, user: Option<&str>, expression: &[&str]) -> Result<()> {
    let settings = snapshot.config.docker.as_ref().context("the job does not run in Docker")?;
    // Any host will do, and the first may be the one that is down.
    let other = || settings.hosts_and_spares().skip(1).find_map(|host| engine_of(snapshot, Some(host)).ok());
    let engine = engine_of(snapshot, None).or_else(|error| other().ok_or(error))?;
    if settings.container.is_some() {
        let line = ["find", &folder.to_string_lossy(), "-xdev"]
            .iter()
            .chain(expression)
            .map(|word| (*word).to_owned())
            .collect();
        let user = user.map(str::to_owned).or(container_spec::user_of(settings)).unwrap_or_default();
        return engine.exec(&check_container(&engine, snapshot, settings)?, &user, line, &[]).map(drop);
    }
    let body = ContainerSpec::new(snapshot, settings, BTreeMap::new()).body_to_find(folder, user, expression);
    engine.run_once(&format!("trainctl-files-{}", crate::sys::unique_token()), body)
}
