//! Finds the run that a command is about, and reads its config.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};

use super::output;
use crate::config::{self, CommandLine, Config, Override, Scalar};
use crate::control::View;
use crate::error::Refusal;
use crate::runtime::docker;
use crate::store::{Snapshot, Store};
use crate::sys::paths::{resolve, resolve_on_this_host};
use crate::sys::reading::{self, Unknown};
use crate::sys::{mounts, text_file};

#[derive(clap::Args, Clone, Default)]
#[command(next_help_heading = "Choosing the run")]
pub struct Selection {
    /// The run's config [default: the nearest trainctl.toml or .runtime/ at or above this folder]
    #[arg(short, long, global = true, env = "TRAINCTL_CONFIG", value_name = "FILE")]
    pub config: Option<PathBuf>,
    /// Override a key of the config, as in stop.timeout=1h
    #[arg(long = "set", global = true, value_name = "KEY=VALUE")]
    pub overrides: Vec<Override>,
    /// The smoke run, which has its own state and checkpoints
    #[arg(long, global = true)]
    pub scratch: bool,
}

pub struct Project {
    /// It may be missing or invalid: only a launch needs it.
    pub config_path: PathBuf,
    /// The user named the file.
    pub explicit: bool,
    pub real: Store,
    pub scratch: bool,
}

impl Project {
    pub fn find(selection: &Selection) -> Result<Self> {
        let missing = || {
            Refusal::Usage(format!(
                "there is no {} or .runtime/ here or above; run `trainctl init`, or pass -c FILE",
                config::FILE_NAME
            ))
        };
        Ok(Self::find_if_any(selection)?.ok_or_else(missing)?)
    }

    pub fn find_if_any(selection: &Selection) -> Result<Option<Self>> {
        if let Some(named) = &selection.config {
            let path = std::path::absolute(named)?;
            let is_a_folder =
                reading::of(&path, |path| path.metadata()).unless_transient()?.is_some_and(|it| it.is_dir());
            let project = Self::at(if is_a_folder { path.join(config::FILE_NAME) } else { path }, selection)?;
            if !exists(&project.config_path)? && !exists(&project.real.private_dir())? {
                bail!(Refusal::Usage(format!(
                    "{} does not exist; check -c and TRAINCTL_CONFIG",
                    project.config_path.display()
                )));
            }
            return Ok(Some(project));
        }
        let here = current_dir()?;
        for folder in here.ancestors() {
            let state =
                reading::of(&folder.join(config::default_runtime_dir()), |it| it.metadata()).unless_transient()?;
            if state.is_some_and(|state| state.is_dir()) || exists(&folder.join(config::FILE_NAME))? {
                return Self::at(folder.join(config::FILE_NAME), selection).map(Some);
            }
        }
        Ok(None)
    }

    /// A config that is missing or damaged leaves the state in its usual place. One on a mount that is away does not.
    pub fn at(config_path: PathBuf, selection: &Selection) -> Result<Self> {
        let text = reading::of(&config_path, text_file::try_read).unless_transient()?.and_then(Result::ok);
        let (workdir, runtime_dir) = config::locations(&text.unwrap_or_default(), &selection.overrides);
        let runtime_dir = resolve(&resolve(&folder_of(&config_path).join(workdir)).join(runtime_dir));
        Ok(Self {
            config_path,
            explicit: selection.config.is_some(),
            real: Store::new(runtime_dir),
            scratch: selection.scratch,
        })
    }

    pub fn store(&self) -> Store {
        if self.scratch { self.real.scratch() } else { self.real.clone() }
    }

    /// The run to look at or stop. While only the scratch run is active, that is the one.
    pub fn current(&mut self) -> Result<(Store, View)> {
        let view = View::of(&self.store())?;
        let scratch = self.real.scratch();
        if !self.scratch
            && !view.phase().is_active()
            && scratch.private_dir().exists()
            && let Some(view) = View::of(&scratch).ok().filter(|view| view.phase().is_active())
        {
            output::note("note: this is the scratch run, which is the only one active");
            self.scratch = true;
            return Ok((scratch, view));
        }
        Ok((self.store(), view))
    }

    /// The name in the file, if that is valid.
    pub fn name(&self, overrides: &[Override]) -> Option<String> {
        Some(config::parse(&read(&self.config_path).ok()?, overrides).ok()?.name)
    }

    /// The file to launch from: the one that was named or found, else the one that the run was started with.
    pub fn source(&self, view: &View) -> PathBuf {
        let earlier = view.snapshot.as_ref().filter(|_| !self.explicit && !self.config_path.exists());
        earlier.map_or_else(|| self.config_path.clone(), |snapshot| snapshot.source.clone())
    }

    /// Everything that a launch needs of the config.
    pub fn snapshot(&self, source: &Path, overrides: Vec<Override>, extra_args: Vec<String>) -> Result<Snapshot> {
        let mut config = load(source, &overrides)?;
        read_hostfile(&mut config)?;
        config.job.args.extend(extra_args.iter().cloned().map(Scalar));
        CommandLine::of(&config).map_err(Refusal::Usage)?;
        if config.runtime_dir != self.real.runtime_dir() {
            bail!(Refusal::Usage(format!(
                "{} keeps its state in {}, not in {}; stop this run, then use `trainctl start -c` with that file",
                source.display(),
                config.runtime_dir.display(),
                self.real.runtime_dir().display()
            )));
        }
        let mut snapshot = Snapshot::new(source.to_owned(), overrides, extra_args, config);
        if self.scratch {
            snapshot.protected = Some(move_to_scratch(&mut snapshot.config)?);
        }
        snapshot.docker_host = snapshot
            .config
            .docker
            .as_ref()
            .filter(|_| !snapshot.config.is_remote())
            .map(|_| docker::resolve_host())
            .transpose()?;
        Ok(snapshot)
    }
}

/// The `runtime_dir` of a config on this host's own disk, found without touching a mount.
pub fn runtime_dir_by_name(config_path: &Path, overrides: &[Override]) -> PathBuf {
    let (workdir, runtime_dir) = config::locations(&read(config_path).unwrap_or_default(), overrides);
    resolve_on_this_host(&folder_of(config_path).join(workdir).join(runtime_dir))
}

/// A shell that was in a mount when that was replaced still knows the folder's name.
fn current_dir() -> Result<PathBuf> {
    let by_name = || std::env::var_os("PWD").map(PathBuf::from).filter(|folder| !mounts::is_local(folder));
    std::env::current_dir().ok().or_else(by_name).context("the current folder is gone; change to another")
}

/// What will never be readable marks no project, such as another user's folder on the way up.
fn exists(path: &Path) -> Result<bool, Unknown> {
    Ok(reading::of(path, |path| path.metadata()).unless_transient()?.is_some())
}

/// Returns the real checkpoint folder.
pub fn move_to_scratch(config: &mut Config) -> Result<PathBuf> {
    let folders = config.checkpoints.dir.clone().zip(config.checkpoints.state_dir());
    let Some((real, state_dir)) = folders.filter(|_| CommandLine::takes_checkpoints_dir(config)) else {
        bail!(Refusal::Usage(
            "a scratch run could overwrite the real checkpoints, because the job does not take its folder from \
             {{checkpoints.dir}}; pass that in job.args or job.env"
                .to_owned()
        ));
    };
    // On the checkpoints' own disk, which has the room. It gets deleted, and many a disk has a `scratch` of its own.
    let name = if state_dir.to_string_lossy().ends_with(".trainctl") { "scratch" } else { "trainctl-scratch" };
    (config.checkpoints.dir, config.checkpoints.state_dir) = (Some(state_dir.join(name)), None);
    Ok(real)
}

pub fn load(path: &Path, overrides: &[Override]) -> Result<Config> {
    let text = reading::of(path, text_file::try_read).unless_transient()?.unwrap_or_else(|| read(path));
    let parsed = text.and_then(|text| config::parse(&text, overrides));
    let mut config = parsed.map_err(|why| Refusal::Usage(format!("{}: {why}", path.display())))?;
    config.anchor(folder_of(path), resolve);
    Ok(config)
}

pub fn read_hostfile(config: &mut Config) -> Result<()> {
    let Some(path) = config.docker.as_ref().and_then(|docker| docker.hostfile.clone()) else { return Ok(()) };
    let text = if path.exists() { read(&path) } else { Err("no such file; correct docker.hostfile".to_owned()) };
    Ok(text
        .and_then(|text| config.take_hostfile(&text))
        .map_err(|why| Refusal::Usage(format!("{}: {why}", path.display())))?)
}

fn read(path: &Path) -> Result<String, String> {
    match path.try_exists() {
        Ok(false) => Err("no such file; `trainctl init` writes one".to_owned()),
        _ => text_file::read(path),
    }
}

pub fn folder_of(path: &Path) -> &Path {
    path.parent().unwrap_or(Path::new("/"))
}
