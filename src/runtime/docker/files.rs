//! Deletes files, or changes their owner, from inside a container.
//!
//! A job in a container often runs as root, so the user who runs trainctl cannot move or delete what it wrote.

use std::path::Path;

use anyhow::{Context, Result};

use super::container_spec::{self, ContainerSpec};
use super::endpoint::engine_for;
use super::engine::Engine;
use super::exec::check_container;
use crate::config::DockerConfig;
use crate::runtime::variables::Variables;
use crate::store::Snapshot;
use crate::sys::{self, user};

/// Which folders get a new owner.
#[derive(Clone, Copy, PartialEq)]
pub enum ChownScope {
    /// Only the given folder.
    FolderOnly,
    /// The given folder and every folder below it.
    Recursive,
}

/// Deletes everything in `folder`, as the job's user.
pub fn empty_folder(snapshot: &Snapshot, folder: &Path) -> Result<()> {
    run_find(snapshot, folder, None, &["-mindepth", "1", "-delete"])
}

/// Makes the current user the owner of folders that a container wrote.
///
/// Files keep their owner, since owning the folders is enough to move them and to delete the files in them.
pub fn take_ownership(snapshot: &Snapshot, folder: &Path, scope: ChownScope) -> Result<()> {
    let depth: &[&str] = if scope == ChownScope::FolderOnly { &["-maxdepth", "0"] } else { &[] };
    let chown = ["-type", "d", "-exec", "chown", "-h", &user::uid().to_string(), "{}", "+"];
    run_find(snapshot, folder, Some("0"), &[depth, &chown].concat())
}

/// Runs `find FOLDER -xdev EXPRESSION` in a container, as `user` or else as the job's user.
fn run_find(snapshot: &Snapshot, folder: &Path, user: Option<&str>, expression: &[&str]) -> Result<()> {
    let settings = snapshot.config.docker.as_ref().context("the job does not run in Docker")?;
    let engine = any_engine(snapshot, settings)?;
    if settings.container.is_some() {
        let mut argv = vec!["find".to_owned(), folder.to_string_lossy().into_owned(), "-xdev".to_owned()];
        argv.extend(expression.iter().map(|word| (*word).to_owned()));
        let user = user.map(str::to_owned).or(container_spec::job_user(settings)).unwrap_or_default();
        engine.exec(&check_container(&engine, snapshot, settings)?, &user, argv, &[])?;
        return Ok(());
    }
    let request = ContainerSpec::new(snapshot, settings, Variables::new()).find_request(folder, user, expression);
    engine.run_to_completion(&format!("trainctl-files-{}", sys::unique_token()), request)
}

/// Connects to the first host that answers, since they all see the folder. If none does, returns the first one's error.
fn any_engine(snapshot: &Snapshot, settings: &DockerConfig) -> Result<Engine> {
    engine_for(snapshot, None).or_else(|error| {
        let mut others = settings.hosts_and_spares().skip(1);
        others.find_map(|host| engine_for(snapshot, Some(host)).ok()).ok_or(error)
    })
}
