//! Runs the user's recipe as a single rank with no GPU, up to its call of `pretrain()`, and reads its config there.
//!
//! `dry_run.py` does the running. `trainctl check --recipe` compares what it reports with trainctl's config, and the
//! megatron-index prewarm has it build Megatron's index as well. `trainctl restart` tries the recipe with it.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use serde::{Deserialize, Serialize};

use super::Prelaunch;
use super::checks::{Findings, background_saves};
use crate::checkpoint::provenance::Dataset;
use crate::config::{BindMount, Blend, Config, FrameworkName, HumanDuration, Scalar, Signal};
use crate::data::indexed;
use crate::domain::framework::optimizer::ResumeSettings;
use crate::runtime::{Task, TaskOutput, docker};
use crate::store::Snapshot;
use crate::sys::paths;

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
    /// The settings that have to suit the checkpoint.
    #[serde(default, skip_serializing)]
    pub resume: ResumeSettings,
    /// Those of them that the optimizer's state in the checkpoint holds, if a trial could read it.
    #[serde(default, skip_serializing)]
    pub in_checkpoint: ResumeSettings,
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
pub(super) enum Mode<'a> {
    Report,
    /// It also validates the config, and reads the optimizer's settings from this checkpoint. The recipe is kept from
    /// changing the job's files.
    Trial(Option<&'a Path>),
    /// It also builds those of Megatron's index files that are missing.
    BuildIndex,
    /// It also builds all of Megatron's index files anew.
    RebuildIndex,
}

impl Mode<'_> {
    fn argument(self) -> &'static str {
        match self {
            Self::Report => "report",
            Self::Trial(_) => "trial",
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
        match self.read_recipe_settings(snapshot, Mode::Report) {
            Ok(recipe) => {
                recipe.check_stop_handler(&snapshot.config, findings);
                recipe.check_checkpoint_folders(snapshot, findings);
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

    /// Dry-runs the recipe that is to resume from `checkpoint`, and adds a problem for whatever would end the run.
    pub fn try_recipe(
        &self,
        snapshot: &Snapshot,
        checkpoint: Option<&Path>,
        findings: &mut Findings,
    ) -> Option<RecipeSettings> {
        let config = &snapshot.config;
        match self.read_recipe_settings(snapshot, Mode::Trial(checkpoint)) {
            Ok(recipe) => {
                // A run can live without a stop handler, and this one may have done so all along.
                let mut of_the_handler = Findings::default();
                recipe.check_stop_handler(config, &mut of_the_handler);
                findings.warnings.extend(of_the_handler.problems);
                if config.checkpoints.dir.is_some() {
                    recipe.check_checkpoint_folders(snapshot, findings);
                }
                recipe.check_data(config, findings);
                return Some(recipe);
            }
            Err(error) if error.is::<CannotRun>() => {
                findings.warnings.push(format!("the recipe is not fully tried, since {error}"));
                if let Err(error) = self.compile_named_files(snapshot) {
                    findings.add_error(&error);
                }
            }
            Err(error) => findings.add_error(&error),
        }
        None
    }

    /// Looks for syntax errors in the Python files that the job's command line names, if the dry run cannot run them.
    fn compile_named_files(&self, snapshot: &Snapshot) -> Result<()> {
        const COMPILE: &str = "import os, sys\nfor path in filter(os.path.isfile, sys.argv[1:]):\n    \
                               compile(open(path, 'rb').read(), path, 'exec')";
        let job = &snapshot.config.job;
        // With `job.command`, which Python the job uses is known only if the config says.
        if job.script.is_none() && job.python.is_none() {
            return Ok(());
        }
        let words = job.script.iter().chain(job.command.iter().flatten().map(|word| &word.0));
        let files: Vec<&str> = words.map(String::as_str).filter(|word| word.ends_with(".py")).collect();
        if files.is_empty() || snapshot.config.is_megatron_script() {
            return Ok(());
        }
        let command = [job.python(), "-c", COMPILE].into_iter().chain(files).map(|word| Scalar(word.to_owned()));
        let task = Task::new("the script", command.collect(), HumanDuration(CHECK_TIMEOUT));
        let Ok(snapshot) = outside_the_queue(snapshot.clone()) else { return Ok(()) };
        task.run(self.store, &snapshot, self.sink).map(drop)
    }

    /// Runs `dry_run.py` on the recipe, as a task called `task_name`.
    pub(super) fn run_recipe(
        &self,
        task_name: &str,
        snapshot: &Snapshot,
        mode: Mode<'_>,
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
        env.push(("TRAINCTL_RESUME_SETTINGS", ResumeSettings::names()));
        if self.running_config.is_some() {
            env.push(("TRAINCTL_JOB_LIVES", "1".to_owned()));
        }

        // The script may do anything before pretrain(). So a container gets the checkpoints read-only if this is only a
        // check, or if the run's job is using them.
        let mut snapshot = snapshot.clone();
        let only_reads = matches!(mode, Mode::Report | Mode::Trial(_));
        if snapshot.protected.is_none() && (only_reads || self.running_config.is_some()) {
            snapshot.protected.clone_from(&config.checkpoints.dir);
        }
        if let Mode::Trial(checkpoint) = mode {
            let text = |path: Option<&Path>| path.map(|path| path.display().to_string()).unwrap_or_default();
            env.push(("TRAINCTL_CHECKPOINT", text(checkpoint)));
            env.push(("TRAINCTL_CHECKPOINTS_DIR", text(config.checkpoints.dir.as_deref())));
            env.push(("TRAINCTL_TRIAL_GUARD", include_str!("trial_guard.py").to_owned()));
            snapshot = outside_the_queue(snapshot)?;
        }
        let task = Task { env, ..Task::new(task_name, [&argv, &job.args[..]].concat(), timeout) };
        let output = task.run(self.store, &snapshot, self.sink)?;
        if let Some(why) = output.texts("cannot_run").next() {
            // A trial that was ended on purpose has nothing more in its log.
            let log =
                if output.has("ended") { String::new() } else { format!(". Its log is {}", output.log.display()) };
            bail!(CannotRun(format!("{why}{log}")));
        }
        Ok(output)
    }

    fn read_recipe_settings(&self, snapshot: &Snapshot, mode: Mode<'_>) -> Result<RecipeSettings> {
        let reports = self.run_recipe("the recipe", snapshot, mode, HumanDuration(CHECK_TIMEOUT))?.reports;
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

/// Returns a snapshot whose tasks do not wait in Slurm's queue, where the run's own job may hold all the nodes. They
/// run on this machine instead, which shares the job's files.
fn outside_the_queue(mut snapshot: Snapshot) -> Result<Snapshot, CannotRun> {
    if let Some(slurm) = snapshot.config.slurm.take() {
        if slurm.srun_args.iter().chain(&slurm.sbatch_args).any(|argument| argument.0.contains("container")) {
            return Err(CannotRun("it needs Slurm's container, and would have to wait in the queue".to_owned()));
        }
        snapshot.launched_from = None;
    }
    Ok(snapshot)
}

impl RecipeSettings {
    /// The datasets that the recipe would train on.
    pub fn training_data(&self) -> Vec<Dataset> {
        let for_training = self.data.iter().filter(|dataset| ["train", "all"].contains(&dataset.split.as_str()));
        for_training.map(|dataset| Dataset { prefix: dataset.prefix.clone(), weight: dataset.weight }).collect()
    }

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

    fn check_checkpoint_folders(&self, snapshot: &Snapshot, findings: &mut Findings) {
        let config = &snapshot.config;
        let expected = &config.checkpoints.dir;
        // A container may see the folder under another path.
        let mounts =
            config.docker.as_ref().map(|settings| docker::actual_mounts(snapshot, settings)).unwrap_or_default();
        let on_host = |folder: &Path| BindMount::host_path(&mounts, folder).map(|path| paths::resolve(&path));
        for (verb, folder, key) in [
            ("saves to", &self.save, option_name(config, "checkpoint.save", "--save")),
            ("loads from", &self.load, option_name(config, "checkpoint.load", "--load")),
        ] {
            if folder.is_none()
                || (expected.is_some() && folder != expected && folder.as_deref().and_then(on_host) != *expected)
            {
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
