//! Checks that the file systems which hold a run's paths are mounted.
//!
//! Without this, a run would write to the empty mount point, which is on the host's own disk.

use std::collections::HashSet;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Result;

use super::Findings;
use crate::config::Config;
use crate::data::user_paths;
use crate::sys::mounts::{self, NotMounted};

/// Returns each file system that the config needs and that is not mounted.
pub fn missing(config: &Config) -> Vec<NotMounted> {
    let mut mount_points = HashSet::new();
    let mut missing = Vec::new();
    for path in needed_paths(config) {
        if !mounts::is_local(&path)
            && let Err(not_mounted) = mounts::require_mounted(&path)
            && mount_points.insert(not_mounted.point.clone())
        {
            missing.push(not_mounted);
        }
    }
    missing
}

/// Fails with one error that names every file system that is [`missing`].
pub fn require(config: &Config) -> Result<()> {
    let mut others = missing(config);
    let Some(last) = others.pop() else { return Ok(()) };
    // The last one stays a `NotMounted`, so that callers can recognise the kind of error.
    let error = anyhow::Error::new(last);
    if others.is_empty() {
        return Err(error);
    }
    let others: String = others.iter().map(|not_mounted| format!("{not_mounted}\n")).collect();
    Err(error.context(format!("{others}and also")))
}

/// Records which mounts hold the data, so that their absence is noticed later. `files` are the data's source files.
pub fn remember_data_mounts(config: &Config, files: impl Iterator<Item = PathBuf>) {
    let folders: HashSet<PathBuf> = files.filter_map(|file| file.parent().map(Path::to_owned)).collect();
    let mut mount_points = HashSet::new();
    for path in data_paths(config).chain(&folders).map(|path| user_paths::real_path(path)) {
        if mount_points.insert(mounts::mount_point_of(&path)) {
            // If this fails, a mount that the system itself lists is still noticed.
            let _ = mounts::remember(&path);
        }
    }
}

fn needed_paths(config: &Config) -> Vec<PathBuf> {
    let mut paths = vec![config.workdir.clone(), config.runtime_dir.clone()];
    paths.extend([config.checkpoints.dir.clone(), config.checkpoints.state_dir()].into_iter().flatten());
    // On other hosts, the sources of `docker.mounts` need only be mounted there.
    if !config.is_remote()
        && let Some(docker) = &config.docker
    {
        paths.extend(docker.mounts.iter().map(|mount| user_paths::real_path(&mount.source)));
    }
    let command_paths = config.prepare.iter().flat_map(|command| command.inputs.iter().chain(&command.outputs));
    paths.extend(command_paths.chain(data_paths(config)).map(|path| user_paths::real_path(path)));
    paths
}

/// Every path in `[data]` and `[[download]]`.
fn data_paths(config: &Config) -> impl Iterator<Item = &PathBuf> {
    let data = config.data.iter().flat_map(|data| {
        let sources = data.sources.iter().chain(&data.prefixes).map(|source| &source.path);
        let single_files = [&data.manifest, &data.category_stats, &data.tokenizer].into_iter().flatten();
        sources.chain(&data.validation).chain(single_files).chain([&data.output])
    });
    data.chain(config.download.iter().map(|download| &download.output))
}

/// Warns if the checkpoint folder would be created below what looks like a mount point with nothing mounted on it.
///
/// This is a guess, for a mount that the system does not list and that trainctl has never seen on this host.
pub(super) fn warn_of_empty_mount_point(config: &Config, findings: &mut Findings) {
    let Some(dir) = &config.checkpoints.dir else { return };
    let Ok(existing) = user_paths::nearest_existing(dir) else { return };
    let missing_levels = dir.strip_prefix(existing).map_or(0, |rest| rest.iter().count());
    if missing_levels >= 2 && is_empty_on_root_file_system(existing) {
        findings.warnings.push(format!(
            "checkpoints.dir {} is created below {}, which looks like an empty mount point; if a file system belongs \
             there, stop, remove what was created, and mount it",
            dir.display(),
            existing.display()
        ));
    }
}

fn is_empty_on_root_file_system(folder: &Path) -> bool {
    mounts::of(folder).is_some_and(|mount| mount.point.parent().is_none())
        && fs::read_dir(folder).is_ok_and(|mut entries| entries.next().is_none())
}
