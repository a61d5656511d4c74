//! Checks that the Docker engine of the job's first node answers, and has the job's image or container.

use anyhow::Result;

use super::Findings;
use crate::config::DockerConfig;
use crate::progress_sink::ProgressSink;
use crate::runtime::docker;
use crate::store::Snapshot;

/// Checks the engine, and pulls the image if it is missing. The pull is skipped if `findings` has a problem already.
pub fn check_docker(snapshot: &Snapshot, findings: &mut Findings, sink: &dyn ProgressSink) {
    let Some(settings) = &snapshot.config.docker else { return };
    let may_pull = findings.problems.is_empty();
    if let Err(error) = connect_and_pull(snapshot, settings, may_pull, sink) {
        findings.add_error(&error);
    }
}

fn connect_and_pull(
    snapshot: &Snapshot,
    settings: &DockerConfig,
    may_pull: bool,
    sink: &dyn ProgressSink,
) -> Result<()> {
    let engine = docker::engine_for(snapshot, None)?;
    if settings.container.is_some() {
        docker::check_container(&engine, snapshot, settings)?;
    } else if may_pull && let Some(summary) = docker::ensure_image(&engine, &settings.image, sink)? {
        sink.note(&format!("pulled {}: {summary}", settings.image));
    }
    Ok(())
}

/// Whether the engine could start a command now, with no pull.
pub fn is_ready(snapshot: &Snapshot, settings: &DockerConfig) -> bool {
    let Ok(engine) = docker::engine_for(snapshot, None) else { return false };
    if settings.container.is_some() {
        docker::check_container(&engine, snapshot, settings).is_ok()
    } else {
        matches!(engine.image(&settings.image), Ok(Some(_)))
    }
}
