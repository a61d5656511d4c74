//! Finds the run that an operation applies to, and turns its config into a snapshot that can be launched.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};

use super::{Frontend, config_file, scratch};
use crate::config::{self, CommandLine, Override, Scalar};
use crate::control::RunView;
use crate::error::ExitError;
use crate::runtime::docker;
use crate::store::{Snapshot, Store};
use crate::sys::paths::resolve;
use crate::sys::reading::{self, ReadError};
use crate::sys::{mounts, text_file};

/// Which run the user means, and the config keys that they override.
#[derive(Clone, Default)]
pub struct Selection {
    /// The config file or its folder. With `None`, the search goes upwards from the current folder.
    pub config: Option<PathBuf>,
    pub overrides: Vec<Override>,
    /// Selects the scratch run instead of the real run.
    pub scratch: bool,
}

/// A config file together with the state folder of its real run and its scratch run.
pub struct Project {
    /// The file may be missing or invalid, since only a launch needs it.
    pub config_path: PathBuf,
    /// Whether the user named the file, with `-c` or `TRAINCTL_CONFIG`.
    pub explicit: bool,
    /// The real run's state. The scratch run's state lies inside it.
    pub real: Store,
    /// Whether the scratch run is selected.
    pub scratch: bool,
}

impl Project {
    /// Finds the selected project, and refuses if there is none.
    pub fn find(selection: &Selection) -> Result<Self> {
        let Some(project) = Self::find_if_any(selection)? else {
            bail!(ExitError::Usage(format!(
                "there is no {} or .runtime/ here or above; run `trainctl init`, or pass -c FILE",
                config::FILE_NAME
            )));
        };
        Ok(project)
    }

    /// Finds the project that the user named, or else the nearest one at or above the current folder.
    pub fn find_if_any(selection: &Selection) -> Result<Option<Self>> {
        if let Some(named) = &selection.config {
            return Self::named(named, selection).map(Some);
        }
        for folder in current_dir()?.ancestors() {
            let config_path = folder.join(config::FILE_NAME);
            if is_folder(&folder.join(config::default_runtime_dir()))? || exists(&config_path)? {
                return Self::at(config_path, selection).map(Some);
            }
        }
        Ok(None)
    }

    fn named(named: &Path, selection: &Selection) -> Result<Self> {
        let path = std::path::absolute(named)?;
        let config_path = if is_folder(&path)? { path.join(config::FILE_NAME) } else { path };
        let project = Self::at(config_path, selection)?;
        if !exists(&project.config_path)? && !exists(&project.real.private_dir())? {
            bail!(ExitError::Usage(format!(
                "{} does not exist; check -c and TRAINCTL_CONFIG",
                project.config_path.display()
            )));
        }
        Ok(project)
    }

    /// The project whose config is at `config_path`.
    ///
    /// If the config is missing or damaged, the state is assumed to be in its default place. If the config's mount is
    /// unavailable, this fails instead of guessing.
    pub fn at(config_path: PathBuf, selection: &Selection) -> Result<Self> {
        let text = reading::read_with(&config_path, text_file::try_read).unless_transient()?.and_then(Result::ok);
        let (workdir, runtime_dir) = config::workdir_and_runtime_dir(&text.unwrap_or_default(), &selection.overrides);
        let workdir = resolve(&config_file::folder_of(&config_path).join(workdir));
        Ok(Self {
            config_path,
            explicit: selection.config.is_some(),
            real: Store::new(resolve(&workdir.join(runtime_dir))),
            scratch: selection.scratch,
        })
    }

    /// The state of the selected run.
    pub fn store(&self) -> Store {
        if self.scratch { self.real.scratch() } else { self.real.clone() }
    }

    /// The run to show or stop. While only the scratch run is active, this selects the scratch run and says so.
    pub fn current_run(&mut self, frontend: &dyn Frontend) -> Result<(Store, RunView)> {
        let view = RunView::of(&self.store())?;
        let scratch = self.real.scratch();
        if !self.scratch
            && !view.phase().is_active()
            && scratch.private_dir().exists()
            && let Ok(scratch_view) = RunView::of(&scratch)
            && scratch_view.phase().is_active()
        {
            frontend.note("note: this is the scratch run, which is the only one active");
            self.scratch = true;
            return Ok((scratch, scratch_view));
        }
        Ok((self.store(), view))
    }

    /// The run's name according to the config file, if that file is valid.
    pub fn name(&self, overrides: &[Override]) -> Option<String> {
        config_file::run_name(&self.config_path, overrides)
    }

    /// The config file to launch from: the one that was named or found, or else the one that the run was started with.
    pub fn source(&self, view: &RunView) -> PathBuf {
        match &view.snapshot {
            Some(launched) if !self.explicit && !self.config_path.exists() => launched.source.clone(),
            _ => self.config_path.clone(),
        }
    }

    /// Loads the config at `source` into a snapshot, which holds everything that a launch needs.
    pub fn snapshot(&self, source: &Path, overrides: Vec<Override>, extra_args: Vec<String>) -> Result<Snapshot> {
        let mut config = config_file::load(source, &overrides)?;
        config_file::read_hostfile(&mut config)?;
        config.job.args.extend(extra_args.iter().cloned().map(Scalar));
        CommandLine::of(&config).map_err(ExitError::Usage)?;
        if config.runtime_dir != self.real.runtime_dir() {
            bail!(ExitError::Usage(format!(
                "{} keeps its state in {}, not in {}; stop this run, then use `trainctl start -c` with that file",
                source.display(),
                config.runtime_dir.display(),
                self.real.runtime_dir().display()
            )));
        }
        let mut snapshot = Snapshot::new(source.to_owned(), overrides, extra_args, config);
        if self.scratch {
            snapshot.protected = Some(scratch::redirect_checkpoints(&mut snapshot.config)?);
        }
        let uses_local_docker = snapshot.config.docker.is_some() && !snapshot.config.is_remote();
        snapshot.docker_host = if uses_local_docker { Some(docker::resolve_host()?) } else { None };
        Ok(snapshot)
    }
}

/// The current folder. After a network mount has been remounted, the kernel no longer knows its path, but `PWD` does.
fn current_dir() -> Result<PathBuf> {
    if let Ok(folder) = std::env::current_dir() {
        return Ok(folder);
    }
    let from_shell = std::env::var_os("PWD").map(PathBuf::from);
    from_shell.filter(|folder| !mounts::is_local(folder)).context("the current folder is gone; change to another")
}

/// Fails only for a transient error. A path that will never be readable, such as another user's, counts as absent.
fn exists(path: &Path) -> Result<bool, ReadError> {
    Ok(reading::read_with(path, |path| path.metadata()).unless_transient()?.is_some())
}

fn is_folder(path: &Path) -> Result<bool, ReadError> {
    Ok(reading::read_with(path, |path| path.metadata()).unless_transient()?.is_some_and(|entry| entry.is_dir()))
}
