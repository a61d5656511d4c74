//! Reads a config file, and the hostfile that it names, from disk.

use std::path::{Path, PathBuf};

use anyhow::Result;

use crate::config::{self, Config, Override};
use crate::error::ExitError;
use crate::sys::paths::{resolve, resolve_on_this_host};
use crate::sys::{reading, text_file};

/// Reads and validates the config at `path`, applies `overrides`, and makes its paths absolute.
pub fn load(path: &Path, overrides: &[Override]) -> Result<Config> {
    // A transient error is passed on as such. After any other error, `read` words the message.
    let text = reading::read_with(path, text_file::try_read).unless_transient()?.unwrap_or_else(|| read(path));
    let parsed = text.and_then(|text| config::parse(&text, overrides));
    let mut config = parsed.map_err(|why| invalid(path, &why))?;
    config.make_paths_absolute(folder_of(path), resolve);
    Ok(config)
}

/// Adds the hosts in `docker.hostfile` to `config`, if that key is set.
pub fn read_hostfile(config: &mut Config) -> Result<()> {
    let Some(path) = config.docker.as_ref().and_then(|docker| docker.hostfile.clone()) else { return Ok(()) };
    if !path.exists() {
        return Err(invalid(&path, "no such file; correct docker.hostfile").into());
    }
    let text = read(&path).map_err(|why| invalid(&path, &why))?;
    config.apply_hostfile(&text).map_err(|why| invalid(&path, &why))?;
    Ok(())
}

/// The run's name, if the config at `path` is valid.
pub fn run_name(path: &Path, overrides: &[Override]) -> Option<String> {
    let text = read(path).ok()?;
    Some(config::parse(&text, overrides).ok()?.name)
}

/// The `runtime_dir` of a config on this host's own disk, found without touching a network mount.
pub fn runtime_dir_without_mounts(config_path: &Path, overrides: &[Override]) -> PathBuf {
    let (workdir, runtime_dir) = config::workdir_and_runtime_dir(&read(config_path).unwrap_or_default(), overrides);
    resolve_on_this_host(&folder_of(config_path).join(workdir).join(runtime_dir))
}

/// The folder that holds the file at `path`.
pub fn folder_of(path: &Path) -> &Path {
    path.parent().unwrap_or(Path::new("/"))
}

fn read(path: &Path) -> Result<String, String> {
    match path.try_exists() {
        Ok(false) => Err("no such file; `trainctl init` writes one".to_owned()),
        _ => text_file::read(path),
    }
}

fn invalid(path: &Path, why: &str) -> ExitError {
    ExitError::Usage(format!("{}: {why}", path.display()))
}
