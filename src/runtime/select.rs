//! Chooses the runtime that a config calls for.

use std::path::Path;
use std::sync::Arc;

use super::attached::Attached;
use super::docker;
use super::interface::Runtime;
use super::launch_spec::LaunchSpec;
use super::placement::Placement;
use super::process::{self, Processes};
use super::scheduler::{self, Cluster};
use super::variables::{self, Variables};
use crate::config::{Backend, Config};
use crate::shim::NodeFolder;
use crate::store::Snapshot;

/// The cluster that the job is submitted to, or `None` if trainctl starts the job itself.
pub fn cluster(config: &Config) -> Option<&dyn Cluster> {
    match config.backend() {
        Backend::Slurm(settings) => Some(settings),
        Backend::Ray(settings) => Some(settings),
        Backend::Local | Backend::DockerHosts(_) => None,
    }
}

/// Makes a runtime for each node of an attempt, in the order of `folders`. It starts nothing and contacts nothing.
pub fn for_nodes(
    snapshot: &Arc<Snapshot>,
    runtime_dir: &Path,
    attempt_id: &str,
    folders: &[NodeFolder],
) -> Vec<Box<dyn Runtime>> {
    let first = Placement {
        snapshot: snapshot.clone(),
        runtime_dir: runtime_dir.to_owned(),
        attempt_id: attempt_id.to_owned(),
        folders: folders.into(),
        node: 0,
    };
    let all: Vec<Placement> = (0..folders.len()).map(|node| Placement { node, ..first.clone() }).collect();
    if let Some(job) = &snapshot.attached_job {
        vec![Box::new(Attached::new(first, job.clone()))]
    } else if let Some(cluster) = cluster(&snapshot.config) {
        scheduler::runtimes(cluster.job(first), all)
    } else if snapshot.config.docker.is_some() {
        all.into_iter().map(docker::runtime).collect()
    } else {
        vec![Box::new(Processes::new(first))]
    }
}

/// Returns a shell command that is equivalent to the launch, for a dry run. Values that look secret are hidden.
pub fn describe(snapshot: &Snapshot) -> Result<String, String> {
    let config = &snapshot.config;
    let LaunchSpec { argv, mut env, .. } = LaunchSpec::new(config, Variables::new())?;
    variables::hide_secrets(&mut env);
    if let Some(cluster) = cluster(config) {
        Ok(cluster.describe(config, &argv, env))
    } else if let Some(settings) = &config.docker {
        Ok(docker::describe(snapshot, settings, &argv, env))
    } else {
        Ok(process::describe(config, &argv, &env))
    }
}
