//! Runs the user's recipe as a single rank with no GPU, up to its call of `pretrain()`, and reads its config there.
//!
//! `dry_run.py` does the running. `trainctl check --recipe` compares what it reports with trainctl's config, and the
//! megatron-index prewarm has it build Megatron's index as well.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use serde::{Deserialize, Serialize};

use super::Prelaunch;
use super::checks::{Findings, background_saves};
use crate::config::{Blend, Config, FrameworkName, HumanDuration, Scalar, Signal};
use crate::data::indexed;
use crate::runtime::{Task, TaskOutput};
use crate::store::Snapshot;

const CHECK_TIMEOUT: Duration = Duration::from_secs(900);
const MAX_MISSING_DATASETS_REPORTED: usize = 5;

/// The settings with which the recipe would train. `check --recipe` prints them, so the field names are fixed.
#[derive(Serialize, Deserialize)]
pub struct RecipeSettings {
    /// Whether the recipe saves and exits on a signal.
    pub handler: bool,
    /// That signal's name or number.
    pub signal: String,
    /// The folder that checkpoints are saved to.
    pub save: Option<PathBuf>,
    /// The folder that checkpoints are loaded from.
    pub load: Option<PathBuf>,
    pub save_interval: Option<u64>,
    /// How many steps it trains for.
    pub steps: Option<u64>,
    /// The folder for Megatron's index.
    pub cache: Option<PathBuf>,
    pub mock_data: bool,
    pub async_save: bool,
    /// The settings of PyTorch's allocator.
    pub allocator: String,
    #[serde(default)]
    pub data: Vec<RecipeDataset>,
}

/// One dataset that the recipe would read.
#[derive(Serialize, Deserialize)]
pub struct RecipeDataset {
    /// `train`, `valid` or `test`, or `all` if the job cuts its splits out of one blend.
    pub split: String,
    pub prefix: PathBuf,
    pub weight: Option<f64>,
    /// Whether its index file exists where the job runs.
    pub exists: bool,
}

/// What `dry_run.py` does once the recipe has called `pretrain()`. It reports the settings in every mode.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Mode {
    Report,
    /// It also builds those of Megatron's index files that are missing.
    BuildIndex,
    /// It also builds all of Megatron's index files anew.
    RebuildIndex,
}

impl Mode {
    fn argument(self) -> &'static str {
        match self {
            Self::Report => "report",
            Self::BuildIndex => "index",
            Self::RebuildIndex => "rebuild",
        }
    }
}

/// The error for a recipe that may be correct, but cannot be run alone and with no GPU. It never blocks a launch.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub(super) struct CannotRun(String);

impl Prelaunch<'_> {
    /// Dry-runs the recipe, and adds to `findings` wherever its settings do not suit the config.
    pub fn check_recipe(&self, snapshot: &Snapshot, findings: &mut Findings) -> Option<RecipeSettings> {
        match self.read_recipe_settings(snapshot) {
            Ok(recipe) => {
                recipe.check_stop_handler(&snapshot.config, findings);
                recipe.check_checkpoint_folders(&snapshot.config, findings);
                recipe.check_data(&snapshot.config, findings);
                self.recheck_background_saves(snapshot, &recipe, findings);
                Some(recipe)
            }
            Err(error) if error.is::<CannotRun>() => {
                findings.warnings.push(format!("the recipe is not checked, since {error}"));
                None
            }
            Err(error) => {
                findings.add_error(&error);
                None
            }
        }
    }

    /// Runs `dry_run.py` on the recipe, as a task called `task_name`.
    pub(super) fn run_recipe(
        &self,
        task_name: &str,
        snapshot: &Snapshot,
        mode: Mode,
        timeout: HumanDuration,
    ) -> Result<TaskOutput> {
        let config = &snapshot.config;
        let job = &config.job;
        let script = match &job.script {
            Some(script) if config.is_megatron_script() && script.ends_with(".py") => script,
            _ => bail!(CannotRun(
                "only a Megatron recipe in a .py file that job.script names can be run up to pretrain()".to_owned()
            )),
        };
        let world_size = (job.nproc_per_node.unwrap_or(1) as usize * config.node_count()).to_string();
        let argv = [job.python(), "-c", include_str!("dry_run.py"), mode.argument(), &world_size, script]
            .map(|word| Scalar(word.to_owned()));
        let framework = if job.framework == FrameworkName::MegatronBridge { "bridge" } else { "lm" };
        let mut env = vec![("TRAINCTL_FRAMEWORK", framework.to_owned()), ("WANDB_MODE", "disabled".to_owned())];
        if self.running_config.is_some() {
            env.push(("TRAINCTL_JOB_LIVES", "1".to_owned()));
        }

        // The script may do anything before pretrain(). So a container gets the checkpoints read-only if this is only a
        // check, or if the run's job is using them.
        let mut snapshot = snapshot.clone();
        if snapshot.protected.is_none() && (mode == Mode::Report || self.running_config.is_some()) {
            snapshot.protected.clone_from(&config.checkpoints.dir);
        }
        let task = Task { env, ..Task::new(task_name, [&argv, &job.args[..]].concat(), timeout) };
        let output = task.run(self.store, &snapshot, self.sink)?;
        if let Some(why) = output.texts("cannot_run").next() {
            bail!(CannotRun(format!("{why}. Its log is {}", output.log.display())));
        }
        Ok(output)
    }

    fn read_recipe_settings(&self, snapshot: &Snapshot) -> Result<RecipeSettings> {
        let reports = self.run_recipe("the recipe", snapshot, Mode::Report, HumanDuration(CHECK_TIMEOUT))?.reports;
        let settings =
            reports.iter().find_map(|report| report.get("settings")).context("the recipe reported nothing")?;
        let data = reports.iter().filter_map(|report| RecipeDataset::deserialize(report).ok()).collect();
        Ok(RecipeSettings { data, ..RecipeSettings::deserialize(settings)? })
    }

    /// Repeats the check of background saves with the recipe's real settings, which the config alone may not show.
    fn recheck_background_saves(&self, snapshot: &Snapshot, recipe: &RecipeSettings, findings: &mut Findings) {
        findings.warnings.retain(|warning| !warning.contains(background_saves::UNCERTAIN_PREFIX));
        let settings = background_saves::SaveSettings {
            saves_in_background: Some(recipe.async_save),
            allocator: recipe.allocator.clone(),
        };
        let mut new = Findings::default();
        background_saves::check(self.store, snapshot, &settings, &mut new, self.sink);
        // The first check may have found the same, and put a node's name in front of it.
        new.problems.retain(|problem| !findings.problems.iter().any(|earlier| earlier.ends_with(problem)));
        new.warnings.retain(|warning| !findings.warnings.iter().any(|earlier| earlier.ends_with(warning)));
        findings.append(new);
    }
}

impl RecipeSettings {
    fn check_stop_handler(&self, config: &Config, findings: &mut Findings) {
        if !self.handler {
            let flag = option_name(config, "train.exit_signal_handler=true", "--exit-signal-handler");
            findings.problems.push(format!("the recipe has its stop handler off, so a stop cannot save; pass {flag}"));
        } else if self.signal.parse::<Signal>().ok() != Some(config.stop.signal) {
            findings.problems.push(format!(
                "the recipe stops on {}, and stop.signal is {}; make them the same",
                self.signal, config.stop.signal
            ));
        }
    }

    fn check_checkpoint_folders(&self, config: &Config, findings: &mut Findings) {
        let expected = &config.checkpoints.dir;
        for (verb, folder, key) in [
            ("saves to", &self.save, option_name(config, "checkpoint.save", "--save")),
            ("loads from", &self.load, option_name(config, "checkpoint.load", "--load")),
        ] {
            if folder.is_none() || (expected.is_some() && folder != expected) {
                let folder = folder.as_ref().map_or("no folder".into(), |folder| folder.to_string_lossy());
                findings.problems.push(format!(
                    "the recipe {verb} {folder}, not checkpoints.dir; pass {{{{checkpoints.dir}}}} as {key}"
                ));
            }
        }
    }

    fn check_data(&self, config: &Config, findings: &mut Findings) {
        if self.mock_data {
            let finding = "the recipe would train on mock data; pass it a blend".to_owned();
            if config.data.is_some() {
                findings.problems.push(finding);
            } else {
                findings.warnings.push(finding);
            }
        }

        let is_missing = |dataset: &&RecipeDataset| !dataset.exists && !dataset.prefix.ends_with(Blend::NOT_PREPARED);
        for dataset in self.data.iter().filter(is_missing).take(MAX_MISSING_DATASETS_REPORTED) {
            let why = match indexed::check_prefix_exists(&dataset.prefix) {
                // The host has it, so the job's container does not see it.
                Ok(_) => "add its folder to docker.mounts".to_owned(),
                Err(error) => error.to_string(),
            };
            findings.problems.push(format!("the recipe's data {} is missing: {why}", dataset.prefix.display()));
        }

        let Some(blend) = &config.blend else { return };
        let splits: [(&str, &[&str], _); 2] =
            [("train", &["train", "all"], &blend.train), ("validate", &["valid"], &blend.valid)];
        for (verb, split_names, expected) in splits {
            let is_used = |prefix: &PathBuf| {
                self.data.iter().any(|used| used.prefix == *prefix && split_names.contains(&used.split.as_str()))
            };
            if let Some((_, unused)) = expected.iter().find(|(_, prefix)| !is_used(prefix)) {
                findings.problems.push(format!(
                    "the recipe does not {verb} on {}; pass it {{{{data.blend_per_split}}}}",
                    unused.display()
                ));
            }
        }
    }
}

/// Picks the spelling of an option that the job's framework uses.
fn option_name(config: &Config, in_bridge: &'static str, in_megatron_lm: &'static str) -> &'static str {
    if config.job.framework == FrameworkName::MegatronBridge { in_bridge } else { in_megatron_lm }
}
