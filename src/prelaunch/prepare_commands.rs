//! Runs the user's `[[prepare]]` commands. As with `make`, a command is skipped while its outputs are up to date.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use serde::{Deserialize, Serialize};

use super::{Prelaunch, records};
use crate::config::{Config, PrepareCommand, placeholders};
use crate::data::sources::{self, FileStamp};
use crate::data::user_paths;
use crate::runtime::{Task, docker};
use crate::store::Snapshot;
use crate::text;

/// The record of a command's last successful run.
#[derive(Serialize, Deserialize)]
struct CommandRecord {
    /// The [`fingerprint`] that the command had then.
    key: String,
    /// Every file and folder that it made.
    outputs: Vec<PathBuf>,
}

impl Prelaunch<'_> {
    /// Whether the command has to run: it never has, or it or its inputs have changed, or an output is missing.
    ///
    /// A command that names neither inputs nor outputs is always due. A failed read is an error and not a reason to
    /// run, because running the command rewrites its outputs.
    pub(super) fn is_due(&self, config: &Config, command: &PrepareCommand) -> Result<bool> {
        let Some(record) = records::load::<CommandRecord>(self.store, &stored_name(command))? else { return Ok(true) };
        if command.inputs.is_empty() && command.outputs.is_empty() {
            return Ok(true);
        }
        match fingerprint(config, command) {
            Ok(fingerprint) if fingerprint == record.key => {}
            Err(error) if user_paths::is_read_failure(&error) => return Err(error),
            _ => return Ok(true),
        }
        for output in &record.outputs {
            if !user_paths::exists(output)? {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// For `prepare --shard`, which runs on many machines at once, and so must not run a command on each of them.
    pub(super) fn require_up_to_date(&self, config: &Config, command: &PrepareCommand) -> Result<()> {
        if self.is_due(config, command)? && !command.outputs.is_empty() {
            let title = title(command);
            bail!(
                "{title} is due, and --shard would run it on every machine; run `trainctl prepare --steps-only` first"
            );
        }
        Ok(())
    }

    /// Runs the command unless it is up to date. It is never run while the run's job is running.
    pub(super) fn run_if_due(&self, snapshot: &Snapshot, command: &PrepareCommand) -> Result<()> {
        if !self.is_due(&snapshot.config, command)? {
            return Ok(());
        }
        let title = title(command);
        if self.running_config.is_some() && command.outputs.is_empty() {
            self.sink.note(&format!("skipped {title}, which names no outputs and might harm the running job"));
            return Ok(());
        }
        require_mounted(snapshot, command)?;
        if self.running_config.is_some() {
            bail!(
                "{title} would rewrite its outputs while the job is running; \
                 stop the run first, with `trainctl graceful-stop`"
            );
        }

        let key = fingerprint(&snapshot.config, command).with_context(|| format!("an input of {title}"))?;
        // If the command fails halfway, its outputs must not pass for up to date.
        records::delete(self.store, &stored_name(command))?;
        self.sink.note(&format!("running {title}"));
        let task = Task {
            key: stored_name(command),
            uses_gpus: true,
            ..Task::new(&title, command.command.clone(), command.timeout)
        };
        let log = task.run(self.store, snapshot, self.sink)?.log;
        let outputs = list_outputs(command, &log)?;
        records::save(self.store, &stored_name(command), &CommandRecord { key, outputs })
    }
}

/// Returns a problem for each input that is missing, except for those that an earlier stage will create.
pub fn missing_inputs(command: &PrepareCommand, will_be_created: &dyn Fn(&Path) -> bool) -> Vec<String> {
    let inputs = command.inputs.iter().filter(|input| !will_be_created(input));
    let errors = inputs.filter_map(|input| sources::files(input).err());
    errors.map(|error| format!("an input of {}: {error:#}", title(command))).collect()
}

/// Fails if the command's container would lack one of its inputs or outputs. An output that is not on a mount would be
/// deleted with the container, perhaps after hours of work.
pub fn require_mounted(snapshot: &Snapshot, command: &PrepareCommand) -> Result<()> {
    let Some(settings) = &snapshot.config.docker else { return Ok(()) };
    let mounts = docker::job_mounts(snapshot, settings);
    for path in command.inputs.iter().chain(&command.outputs) {
        if !mounts.iter().any(|mount| path.starts_with(&mount.source)) {
            bail!("{} cannot reach {}; add its folder to docker.mounts", title(command), path.display());
        }
    }
    Ok(())
}

/// What messages call the command.
fn title(command: &PrepareCommand) -> String {
    format!("the preparation command `{}`", command.name)
}

/// Names the command's record and its task's folder. Changing this would make every user's commands run again.
fn stored_name(command: &PrepareCommand) -> String {
    format!("the step `{}`", command.name)
}

/// A digest of the command line, the image, the outputs' names, the inputs, and any script that the command line names.
fn fingerprint(config: &Config, command: &PrepareCommand) -> Result<String> {
    let words: Vec<String> =
        command.command.iter().filter_map(|word| placeholders::text(config, &word.0).ok()).collect();
    let mut files = Vec::new();
    for path in words.iter().map(|word| config.workdir.join(word)).filter(|path| path.starts_with(&config.workdir)) {
        match user_paths::is_file(&path) {
            Ok(true) => files.push(path),
            Err(why) if why.is_transient => return Err(why.into()),
            // The word need not be meant as a path at all.
            Ok(false) | Err(_) => {}
        }
    }
    for input in &command.inputs {
        files.extend(sources::files(input)?.files);
    }
    files.retain(|file| !command.outputs.iter().any(|output| file.starts_with(output)));
    let stamps =
        files.iter().map(|file| Ok((file.to_string_lossy(), FileStamp::of(file)?))).collect::<Result<Vec<_>>>()?;
    let image = config.docker.as_ref().map(|docker| &docker.image);
    Ok(text::digest(&(words, image, &command.outputs, stamps)))
}

/// Lists each output of a command that has just run, and the files in it. Fails if an output is missing.
fn list_outputs(command: &PrepareCommand, log: &Path) -> Result<Vec<PathBuf>> {
    let mut paths = Vec::new();
    for output in &command.outputs {
        match sources::files_without_dead_links(output) {
            Ok(files) => paths.extend(files),
            Err(error) if user_paths::is_read_failure(&error) => return Err(error),
            Err(error) => {
                let title = title(command);
                return Err(error.context(format!("{title} did not make its output; its log is {}", log.display())));
            }
        }
        if user_paths::exists(output)? {
            paths.push(output.clone());
        }
    }
    // The record is JSON, which cannot hold a path that is not UTF-8.
    paths.retain(|path| path.to_str().is_some());
    Ok(paths)
}
