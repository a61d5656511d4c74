//! What can fail before the GPUs are taken fails here, all in one report, each with its fix.

pub mod background_saves;
pub mod datasets;
pub mod devices;
pub mod file_systems;
pub mod hosts;
mod infiniband;
pub mod inside;
mod interfaces;
pub mod late;
pub mod mounts;
mod other_jobs;
pub mod port;

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};

pub use other_jobs::{find_other_jobs, nobody_writes_to, retire_stale_active_file};

use crate::config::{self, BindMount, CommandLine, Config, FrameworkName};
use crate::data::user_paths;
use crate::domain::framework;
use crate::progress_sink::ProgressSink;
use crate::runtime::docker;
use crate::store::Snapshot;
use crate::sys::text_file;

#[derive(Clone, Default)]
pub struct Findings {
    pub problems: Vec<String>,
    pub warnings: Vec<String>,
}

impl Findings {
    pub fn into_result(self) -> Result<()> {
        match self.problems.as_slice() {
            [] => Ok(()),
            [problem] => bail!("{problem}"),
            problems => bail!("{} things stand in the way:\n- {}", problems.len(), problems.join("\n- ")),
        }
    }
}

/// Looks at files only, and changes nothing. `running` is the config of a job that this launch would follow.
pub fn check_files(snapshot: &Snapshot, running: Option<&Config>) -> Findings {
    let config = &snapshot.config;
    let mut findings = Findings::default();
    let problems = &mut findings.problems;
    let unreadable =
        [&config.workdir].into_iter().chain(&config.checkpoints.dir).filter_map(|dir| user_paths::at(dir).err());
    problems.extend(unreadable.filter(|why| why.is_transient).take(1).map(|why| format!("{why}; check its mount")));
    if problems.is_empty() && !config.workdir.is_dir() {
        problems.push(format!("workdir {} is not a folder; create it, or correct `workdir`", config.workdir.display()));
    }
    if let Some(dir) = config.checkpoints.dir.as_ref().filter(|dir| dir.exists() && !dir.is_dir()) {
        problems.push(format!("checkpoints.dir {} is a file; name a folder", dir.display()));
    }
    if let Some(dir) = config.checkpoints.dir.as_ref().filter(|dir| dir.is_symlink() && !dir.exists()) {
        problems.push(format!(
            "checkpoints.dir {} is a link to nothing; check its mount, or name its target",
            dir.display()
        ));
    }
    if let Some(script) = config.job.script.as_ref().filter(|script| script.ends_with(".py")) {
        let path = config.workdir.join(script);
        // What no mount covers is in the image, where the shim looks for it.
        let on_host = config
            .docker
            .as_ref()
            .map_or(Some(path.clone()), |settings| BindMount::host_path(&docker::mounts(snapshot, settings), &path));
        let is_shared = |path: &PathBuf| !config.is_remote() || path.starts_with(&config.workdir);
        let path = on_host.filter(is_shared).filter(|path| !config.is_made_by_a_step(path));
        problems.extend(path.and_then(|path| match user_paths::is_file(&path) {
            Ok(true) => None,
            Ok(false) => Some(format!(
                "the script {} does not exist; correct job.script, which is relative to workdir",
                path.display()
            )),
            Err(why) => Some(format!("{why}; check its mount and its permissions")),
        }));
    }
    match &config.docker {
        // Only the nodes can tell.
        _ if config.is_remote() => problems.extend(unusable_for_the_probe(config).filter(|_| config.docker.is_none())),
        Some(settings) => problems.extend(missing_mounts(settings)),
        None => {
            // The supervisor finds it on its own PATH, which need not be this caller's.
            let program = |config| {
                Some(CommandLine::of(config).ok()?.argv.first()?.clone()).filter(|program| !program.contains('/'))
            };
            let found_before = running.and_then(program).is_some_and(|before| Some(before) == program(config));
            problems.extend(
                missing_program(config).filter(|_| !found_before).into_iter().chain(unusable_for_the_probe(config)),
            );
        }
    }
    findings.warnings.extend(mounts::warning_of_an_empty_mount_point(config));
    findings.warnings.extend(runs_docker_itself(config));
    let read = |name: &str| small_file(config, name);
    findings.warnings.extend(framework::of(&config.job).iter().flat_map(|framework| framework.advise(config, &read)));
    let unset = config.job.pass_env.iter().filter(|name| std::env::var_os(name).is_none());
    findings.warnings.extend(unset.map(|name| format!("job.pass_env names {name}, which is not set here")));
    if config.checkpoints.dir.is_none() {
        let also = if config.job.framework == FrameworkName::Generic { "no stop can be verified, and " } else { "" };
        findings.warnings.push(format!(
            "[checkpoints] has no `dir`, so {also}nothing keeps a second job from writing the same checkpoints"
        ));
    }
    findings
}

/// Pulls a missing image, unless something else is wrong anyway.
pub fn check_docker(snapshot: &Snapshot, findings: &mut Findings, sink: &dyn ProgressSink) {
    let Some(settings) = &snapshot.config.docker else { return };
    let pulled = docker::engine_of(snapshot, None).and_then(|engine| match findings.problems.is_empty() {
        _ if settings.container.is_some() => docker::check_container(&engine, snapshot, settings).map(|_| None),
        true => docker::ensure_image(&engine, &settings.image, sink),
        false => Ok(None),
    });
    match pulled {
        Ok(summary) => summary.iter().for_each(|summary| sink.note(&format!("pulled {}: {summary}", settings.image))),
        Err(error) => findings.problems.push(format!("{error:#}")),
    }
}

/// Whether a command could be run in the job's place, whatever is wrong with the job itself.
pub fn can_run_a_task(snapshot: &Snapshot) -> bool {
    let config = &snapshot.config;
    let is_ready = |settings: &config::DockerConfig| {
        let is_there = docker::engine_of(snapshot, None).and_then(|engine| match settings.container {
            Some(_) => docker::check_container(&engine, snapshot, settings).map(|_| true),
            None => engine.image(&settings.image).map(|image| image.is_some()),
        });
        is_there.unwrap_or(false) && missing_mounts(settings).next().is_none()
    };
    let has_folders = config.workdir.is_dir() && !config.checkpoints.dir.as_ref().is_some_and(|dir| dir.is_file());
    has_folders
        && mounts::missing(config).is_empty()
        && (config.is_remote() || config.docker.as_ref().is_none_or(is_ready))
}

fn missing_mounts(settings: &config::DockerConfig) -> impl Iterator<Item = String> {
    // A folder that this user may not look into can still be there for Docker.
    let missing = settings.mounts.iter().filter(|mount| fs::exists(&mount.source).is_ok_and(|exists| !exists));
    missing
        .map(|mount| format!("{} does not exist; create it, or remove it from docker.mounts", mount.source.display()))
}

fn missing_program(config: &Config) -> Option<String> {
    let launch = CommandLine::of(config).ok()?;
    let program = launch.argv.first()?;
    let search = launch
        .env
        .get("PATH")
        .map(Into::into)
        .or_else(|| std::env::var_os("PATH"))
        .unwrap_or_else(|| "/bin:/usr/bin".into());
    let places: Vec<PathBuf> =
        if program.contains('/') { vec![PathBuf::new()] } else { std::env::split_paths(&search).collect() };
    let runs =
        |path: &Path| fs::metadata(path).is_ok_and(|file| file.is_file() && file.permissions().mode() & 0o111 != 0);
    if places.iter().any(|place| runs(&config.workdir.join(place).join(program))) {
        return None;
    }
    Some(match &config.job.script {
        Some(_) => format!("there is no program `{program}`; set job.python to a Python that has torch"),
        None if program.contains(' ') => {
            format!("there is no program `{program}`; job.command takes one string per word")
        }
        None => format!("there is no executable `{program}`; correct job.command, or put its interpreter first"),
    })
}

/// The user's old launcher is a tempting `job.command`.
fn runs_docker_itself(config: &Config) -> Option<String> {
    let words: Vec<&str> = config.job.command.as_ref()?.iter().map(|word| word.0.as_str()).collect();
    let text = words
        .iter()
        .filter_map(|word| small_file(config, word))
        .fold(words.join(" "), |text, script| text + "\n" + &script);
    let mut lines = text.lines().filter(|line| !line.trim_start().starts_with('#'));
    lines.any(|line| line.contains("docker run") || line.contains("docker exec")).then(|| {
        "job.command seems to call docker, and trainctl cannot stop a job through that; put the image under [docker], and have the command run torchrun".to_owned()
    })
}

fn unusable_for_the_probe(config: &Config) -> Option<String> {
    let has_colon = config.job.probe && config.runtime_dir.to_string_lossy().contains(':');
    has_colon.then(|| {
        format!(
            "PYTHONPATH cannot hold {}, which has a colon; set runtime_dir to another folder",
            config.runtime_dir.display()
        )
    })
}

fn small_file(config: &Config, name: &str) -> Option<String> {
    let path = config.workdir.join(name);
    path.is_file().then(|| text_file::read(&path).ok())?
}
