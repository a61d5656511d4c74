//! Whether the file systems that a config names are mounted.

use std::collections::HashSet;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Result;

use crate::config::Config;
use crate::data::user_paths;
use crate::sys::mounts::{self, NotMounted};

/// Each mount that is missing, once.
pub fn missing(config: &Config) -> Vec<NotMounted> {
    let of_the_run = [config.workdir.clone(), config.runtime_dir.clone()].into_iter();
    let checkpoints = config.checkpoints.dir.clone().into_iter().chain(config.checkpoints.state_dir());
    // Those of another host are that host's to mount.
    let docker = config.docker.iter().filter(|_| !config.is_remote()).flat_map(|docker| &docker.mounts);
    let steps = config.prepare.iter().flat_map(|step| step.inputs.iter().chain(&step.outputs));
    let others = docker.map(|mount| &mount.source).chain(steps).chain(of_the_data(config));
    let paths = of_the_run.chain(checkpoints).chain(others.map(|path| user_paths::real(path)));
    let mut seen = HashSet::new();
    let missing = paths.filter(|path| !mounts::is_local(path)).filter_map(|path| mounts::require(&path).err());
    missing.filter(|missing| seen.insert(missing.point.clone())).collect()
}

/// Fails with all that are [`missing`].
pub fn require(config: &Config) -> Result<()> {
    let mut missing = missing(config);
    let Some(last) = missing.pop().map(anyhow::Error::new) else { return Ok(()) };
    let others: String = missing.iter().map(|missing| format!("{missing}\n")).collect();
    Err(if missing.is_empty() { last } else { last.context(format!("{others}and also")) })
}

/// Notes the mounts that hold the data, so that they are missed when they are gone. `files` are what it was found to be.
pub fn remember_those_of_the_data(config: &Config, files: impl Iterator<Item = PathBuf>) {
    let folders: HashSet<PathBuf> = files.filter_map(|file| file.parent().map(Path::to_owned)).collect();
    let mut seen = HashSet::new();
    for path in of_the_data(config).chain(&folders).map(|path| user_paths::real(path)) {
        if seen.insert(mounts::point_of(&path)) {
            // Without it, the system's own lists still count.
            let _ = mounts::remember(&path);
        }
    }
}

fn of_the_data(config: &Config) -> impl Iterator<Item = &PathBuf> {
    let data = config.data.iter().flat_map(|data| {
        let sources = data.sources.iter().chain(&data.prefixes).map(|source| &source.path);
        let single = [&data.manifest, &data.category_stats, &data.tokenizer].into_iter().flatten();
        sources.chain(&data.validation).chain(single).chain([&data.output])
    });
    data.chain(config.download.iter().map(|download| &download.output))
}

/// A mount that no list names, and that this host has never seen, shows only by how its mount point looks.
pub fn warning_of_an_empty_mount_point(config: &Config) -> Option<String> {
    let dir = config.checkpoints.dir.as_ref()?;
    let existing = user_paths::nearest(dir).ok()?;
    let is_suspect = dir.strip_prefix(existing).ok()?.iter().count() >= 2
        && mounts::of(existing)?.point.parent().is_none()
        && fs::read_dir(existing).ok()?.next().is_none();
    is_suspect.then(|| {
        format!(
            "checkpoints.dir {} is created below {}, which looks like an empty mount point; if a file system belongs \
             there, stop, remove what was created, and mount it",
            dir.display(),
            existing.display()
        )
    })
}
