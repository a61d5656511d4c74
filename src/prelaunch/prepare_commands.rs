//! The user's own `[[prepare]]` steps.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use serde::{Deserialize, Serialize};

use super::Prelaunch;
use crate::config::{Config, PrepareCommand, placeholders};
use crate::data::sources::{self, Stamp};
use crate::data::{self, user_paths};
use crate::runtime::{Task, docker};
use crate::store::Snapshot;

#[derive(Serialize, Deserialize)]
struct Done {
    key: String,
    outputs: Vec<PathBuf>,
}

pub fn missing_inputs(step: &PrepareCommand, is_to_come: &dyn Fn(&Path) -> bool) -> Vec<String> {
    let missing = step.inputs.iter().filter(|input| !is_to_come(input)).filter_map(|input| sources::files(input).err());
    missing.map(|error| format!("an input of the step `{}`: {error:#}", step.name)).collect()
}

/// Hours of its work would go with its container.
pub fn out_of_reach(snapshot: &Snapshot, step: &PrepareCommand) -> Option<String> {
    let mounts = docker::mounts(snapshot, snapshot.config.docker.as_ref()?);
    let is_mounted = |path: &&PathBuf| mounts.iter().any(|mount| path.starts_with(&mount.source));
    let path = step.inputs.iter().chain(&step.outputs).find(|path| !is_mounted(path))?;
    Some(format!("{} cannot reach {}; add its folder to docker.mounts", title(step), path.display()))
}

fn title(step: &PrepareCommand) -> String {
    format!("the step `{}`", step.name)
}

/// Of its command, its image, its inputs, and the scripts that the command names.
fn key(config: &Config, step: &PrepareCommand) -> Result<String> {
    let words: Vec<String> = step.command.iter().filter_map(|word| placeholders::text(config, &word.0).ok()).collect();
    let mut files = Vec::new();
    for file in words.iter().map(|word| config.workdir.join(word)).filter(|file| file.starts_with(&config.workdir)) {
        // A word need not be meant as a path.
        let is_file = user_paths::is_file(&file).or_else(|why| if why.is_transient { Err(why) } else { Ok(false) })?;
        files.extend(is_file.then_some(file));
    }
    for input in &step.inputs {
        files.extend(sources::files(input)?.files);
    }
    files.retain(|file| !step.outputs.iter().any(|output| file.starts_with(output)));
    let stamps = files.iter().map(|file| Ok((file.to_string_lossy(), Stamp::of(file)?))).collect::<Result<Vec<_>>>()?;
    Ok(data::digest(&(words, config.docker.as_ref().map(|docker| &docker.image), &step.outputs, stamps)))
}

impl Prelaunch<'_> {
    /// One that names neither inputs nor outputs always is. A step rewrites its outputs, so a failed read is no reason.
    pub(super) fn is_due(&self, config: &Config, step: &PrepareCommand) -> Result<bool> {
        let done = self.recall(&title(step))?.filter(|_| !step.inputs.is_empty() || !step.outputs.is_empty());
        let Some(done): Option<Done> = done else { return Ok(true) };
        match key(config, step) {
            Err(error) if user_paths::has_failed(&error) => Err(error),
            Ok(key) if key == done.key => {
                done.outputs.iter().try_fold(false, |due, file| Ok(due || !user_paths::exists(file)?))
            }
            _ => Ok(true),
        }
    }

    pub(super) fn run_step(&self, snapshot: &Snapshot, step: &PrepareCommand, is_one_of_many: bool) -> Result<()> {
        let title = title(step);
        if !self.is_due(&snapshot.config, step)? || is_one_of_many && step.outputs.is_empty() {
            return Ok(());
        }
        if is_one_of_many {
            bail!(
                "{title} is due, and --shard would run it on every machine; run `trainctl prepare --steps-only` first"
            );
        }
        if self.live.is_some() && step.outputs.is_empty() {
            self.sink.note(&format!("skipped {title}, which names no outputs and might harm the live job"));
            return Ok(());
        }
        if let Some(problem) = out_of_reach(snapshot, step) {
            bail!(problem);
        }
        if self.live.is_some() {
            bail!(
                "{title} would rewrite its outputs under the live job; stop the run first, with `trainctl graceful-stop`"
            );
        }
        let key = key(&snapshot.config, step).with_context(|| format!("an input of {title}"))?;
        self.remember(&title, None::<Done>)?;
        self.sink.note(&format!("running {title}"));
        let task = Task { takes_gpus: true, ..Task::new(&title, step.command.clone(), step.timeout) };
        let ran = task.run(self.store, snapshot, self.sink)?;
        let mut outputs = Vec::new();
        for output in &step.outputs {
            let made =
                sources::files_without_dead_links(output).map_err(|error| match user_paths::has_failed(&error) {
                    true => error,
                    false => {
                        error.context(format!("{title} did not make its output; its log is {}", ran.log.display()))
                    }
                })?;
            outputs.extend(
                made.into_iter()
                    .chain(user_paths::exists(output)?.then(|| output.clone()))
                    .filter(|file| file.to_str().is_some()),
            );
        }
        self.remember(&title, Some(Done { key, outputs }))
    }
}
