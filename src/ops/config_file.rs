//! Reads a config file from disk, with the files that it extends and the hostfile that it names.

use std::path::{Path, PathBuf};

use anyhow::{Result, bail};

use crate::config::{self, Config, ConfigText, Override, StateKeys};
use crate::data::download::hub_tokenizer;
use crate::error::ExitError;
use crate::sys::paths::{resolve, resolve_on_this_host};
use crate::sys::reading::{self, ReadError};
use crate::sys::{mounts, text_file};

/// The longest chain of `extends`. A longer one is surely a circle.
const MAX_FILES: usize = 16;
const NO_SUCH_FILE: &str = "no such file; `trainctl init` writes one";

/// Reads and validates the config at `path`, applies `overrides`, and makes its paths absolute.
pub fn load(path: &Path, overrides: &[Override]) -> Result<Config> {
    parse(&read_files(path)?, overrides)
}

/// Like [`load`], for files that have been read already.
pub fn parse(files: &[ConfigText], overrides: &[Override]) -> Result<Config> {
    let path = &files[0].path;
    let parse = |files: &[ConfigText], overrides: &[Override]| {
        let mut config = config::parse_files(files, overrides)?;
        let tokenizer = config.data.as_ref().and_then(|data| data.tokenizer.clone());
        config.make_paths_absolute(folder_of(&files[0].path), resolve);
        if let Some(tokenizer) = tokenizer {
            use_hub_tokenizer(&mut config, &tokenizer);
        }
        Ok(config)
    };
    let config: Config = parse(files, overrides).map_err(|why: String| invalid(path, &why))?;
    // With the folder of the run that it extends, this run would resume from that run's checkpoints, and prune them.
    let mut bases = (1..files.len()).filter_map(|first| parse(&files[first..], &[]).ok());
    if let Some(base) = bases.find(|base| is_another_run_in_the_same_folder(base, &config)) {
        let why = format!(
            "it has the checkpoint folder of {}, the run that it extends; set its own checkpoints.dir, or use \
             `trainctl fork`",
            base.name
        );
        bail!(invalid(path, &why));
    }
    Ok(config)
}

/// If `data.tokenizer` was written as a model's id, points it at the folder to which that tokenizer is fetched.
fn use_hub_tokenizer(config: &mut Config, as_written: &Path) {
    let path = config.workdir.join(as_written);
    let downloads = config.download.iter().map(|download| &download.output);
    let mut outputs = downloads.chain(config.prepare.iter().flat_map(|command| &command.outputs));
    if !outputs.any(|output| path.starts_with(output) || output.starts_with(&path))
        && let Some(id) = hub_tokenizer::model_id(as_written, &config.workdir)
        && let Some(data) = &mut config.data
    {
        data.tokenizer = Some(data.hub_tokenizer_folder(id));
    }
}

/// Whether two configs have different names, but the same checkpoints or the same records of them.
pub fn is_another_run_in_the_same_folder(other: &Config, own: &Config) -> bool {
    let (theirs, ours) = (&other.checkpoints, &own.checkpoints);
    other.name != own.name && theirs.dir.is_some() && (theirs.dir == ours.dir || theirs.state_dir() == ours.state_dir())
}

/// Reads the file at `path`, the file that it extends, and so on.
pub fn read_files(path: &Path) -> Result<Vec<ConfigText>> {
    let (files, problem) = read_what_is_there(path)?;
    problem.map_or(Ok(files), |why| Err(invalid(path, &why).into()))
}

/// Like [`read_files`], but a file that is missing or is not text only ends the list. The second value says why.
fn read_what_is_there(path: &Path) -> Result<(Vec<ConfigText>, Option<String>), ReadError> {
    let mut files: Vec<ConfigText> = Vec::new();
    let mut next = Some(path.to_owned());
    while let Some(path) = next {
        if files.len() == MAX_FILES {
            return Ok((files, Some("its `extends` keys lead in a circle; remove one".to_owned())));
        }
        // A transient error is passed on as such. After any other error, `read` words the message.
        let text = reading::read_with(&path, text_file::try_read).unless_transient()?.unwrap_or_else(|| read(&path));
        let file = match text {
            Ok(text) => ConfigText { path, text },
            Err(why) if files.is_empty() => return Ok((files, Some(why))),
            Err(why) => {
                let why = why.replace(NO_SUCH_FILE, "no such file; correct `extends`");
                return Ok((files, Some(format!("it extends {}: {why}", path.display()))));
            }
        };
        next = file.extends();
        files.push(file);
    }
    Ok((files, None))
}

/// The keys that say where the run's state is. A config that is missing or damaged gives their defaults.
pub fn state_keys(path: &Path, overrides: &[Override]) -> Result<StateKeys, ReadError> {
    Ok(StateKeys::of(&read_what_is_there(path)?.0, overrides))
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
    Some(config::parse_files(&read_files(path).ok()?, overrides).ok()?.name)
}

/// The `runtime_dir` of a config on this host's own disk, found without touching a network mount.
pub fn runtime_dir_without_mounts(config_path: &Path, overrides: &[Override]) -> PathBuf {
    let mut files = Vec::new();
    let mut next = Some(config_path.to_owned());
    while let Some(path) = next.filter(|path| mounts::is_local(&resolve_on_this_host(path)) && files.len() < MAX_FILES)
    {
        let file = ConfigText { text: read(&path).unwrap_or_default(), path };
        next = file.extends();
        files.push(file);
    }
    let StateKeys { workdir, runtime_dir, .. } = StateKeys::of(&files, overrides);
    resolve_on_this_host(&folder_of(config_path).join(workdir).join(runtime_dir))
}

/// The folder that holds the file at `path`.
pub fn folder_of(path: &Path) -> &Path {
    path.parent().unwrap_or(Path::new("/"))
}

fn read(path: &Path) -> Result<String, String> {
    match path.try_exists() {
        Ok(false) => Err(NO_SUCH_FILE.to_owned()),
        _ => text_file::read(path),
    }
}

fn invalid(path: &Path, why: &str) -> ExitError {
    ExitError::Usage(format!("{}: {why}", path.display()))
}
