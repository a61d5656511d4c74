//! The user's recipe, run as one rank with no GPU until it calls `pretrain()`.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use serde::{Deserialize, Serialize};

use super::Prelaunch;
use crate::config::{Blend, Config, FrameworkName, HumanDuration, Scalar, Signal};
use crate::prelaunch::checks::{Findings, background_saves};
use crate::runtime::{Task, TaskOutput};
use crate::store::Snapshot;

/// What the job would do.
#[derive(Serialize, Deserialize)]
pub struct DryRun {
    pub handler: bool,
    pub signal: String,
    pub save: Option<PathBuf>,
    pub load: Option<PathBuf>,
    pub save_interval: Option<u64>,
    pub steps: Option<u64>,
    pub cache: Option<PathBuf>,
    pub mock_data: bool,
    pub async_save: bool,
    /// The settings of PyTorch's allocator.
    pub allocator: String,
    #[serde(default)]
    pub data: Vec<Dataset>,
}

#[derive(Serialize, Deserialize)]
pub struct Dataset {
    /// `all` where the job cuts its splits out of one blend.
    pub split: String,
    pub prefix: PathBuf,
    pub weight: Option<f64>,
    pub exists: bool,
}

/// Why a recipe that may well be sound cannot be run like this. It never blocks a launch.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub(super) struct CannotRun(String);

impl Prelaunch<'_> {
    /// `mode` is one of `recipe.py`'s.
    pub(super) fn run_recipe(
        &self,
        name: &str,
        snapshot: &Snapshot,
        mode: &str,
        timeout: HumanDuration,
    ) -> Result<TaskOutput> {
        let job = &snapshot.config.job;
        let script = job.script.as_deref().filter(|_| snapshot.config.has_a_recipe());
        let Some(script) = script.filter(|script| script.ends_with(".py")) else {
            bail!(CannotRun(
                "only a Megatron recipe in a .py file that job.script names can be run up to pretrain()".to_owned()
            ));
        };
        let ranks = (job.nproc_per_node.unwrap_or(1) as usize * snapshot.config.node_count()).to_string();
        let line =
            [job.python(), "-c", include_str!("dry_run.py"), mode, &ranks, script].map(|word| Scalar(word.to_owned()));
        let framework = if job.framework == FrameworkName::MegatronBridge { "bridge" } else { "lm" };
        let mut env = vec![("TRAINCTL_FRAMEWORK", framework.to_owned()), ("WANDB_MODE", "disabled".to_owned())];
        env.extend(self.live.is_some().then(|| ("TRAINCTL_JOB_LIVES", "1".to_owned())));
        let mut snapshot = snapshot.clone();
        // Whatever the script does before pretrain(), a container cannot do it to the checkpoints.
        let is_only_a_look = mode == "report" || self.live.is_some();
        snapshot.protected = snapshot.protected.or(snapshot.config.checkpoints.dir.clone().filter(|_| is_only_a_look));
        let task = Task { env, ..Task::new(name, [&line, &job.args[..]].concat(), timeout) };
        let ran = task.run(self.store, &snapshot, self.sink)?;
        if let Some(why) = ran.reports.iter().find_map(|report| report["cannot_run"].as_str()) {
            bail!(CannotRun(format!("{why}. Its log is {}", ran.log.display())));
        }
        Ok(ran)
    }

    pub fn rehearse(&self, snapshot: &Snapshot, findings: &mut Findings) -> Option<DryRun> {
        let rehearse = || {
            let ran = self.run_recipe("the recipe", snapshot, "report", HumanDuration(Duration::from_secs(900)))?;
            let settings =
                ran.reports.iter().find_map(|report| report.get("settings")).context("the recipe reported nothing")?;
            let data = ran.reports.iter().filter_map(|report| Dataset::deserialize(report).ok()).collect();
            anyhow::Ok(DryRun { data, ..DryRun::deserialize(settings)? })
        };
        let tell = |error: anyhow::Error| match error.is::<CannotRun>() {
            true => findings.warnings.push(format!("the recipe is not checked, since {error}")),
            false => findings.problems.push(format!("{error:#}")),
        };
        let recipe = rehearse().map_err(tell).ok()?;
        recipe.judge(&snapshot.config, findings);
        self.check_its_saves(snapshot, &recipe, findings);
        Some(recipe)
    }

    /// The recipe settles what the config alone may have left open.
    fn check_its_saves(&self, snapshot: &Snapshot, recipe: &DryRun, findings: &mut Findings) {
        findings.warnings.retain(|warning| !warning.contains(background_saves::IF_IT_DOES));
        let intent = background_saves::Intent {
            saves_in_background: Some(recipe.async_save),
            allocator: recipe.allocator.clone(),
        };
        let mut own = Findings::default();
        background_saves::check(self.store, snapshot, &intent, &mut own, self.sink);
        for (all, new) in [(&mut findings.problems, own.problems), (&mut findings.warnings, own.warnings)] {
            // It may have been said already, after the name of a node.
            let new: Vec<String> = new.into_iter().filter(|new| !all.iter().any(|said| said.ends_with(new))).collect();
            all.extend(new);
        }
    }
}

impl DryRun {
    fn judge(&self, config: &Config, findings: &mut Findings) {
        let problems = &mut findings.problems;
        let is_bridge = config.job.framework == FrameworkName::MegatronBridge;
        let option =
            |of_bridge: &'static str, of_megatron_lm: &'static str| if is_bridge { of_bridge } else { of_megatron_lm };
        if !self.handler {
            let flag = option("train.exit_signal_handler=true", "--exit-signal-handler");
            problems.push(format!("the recipe has its stop handler off, so a stop cannot save; pass {flag}"));
        } else if self.signal.parse::<Signal>().ok() != Some(config.stop.signal) {
            problems.push(format!(
                "the recipe stops on {}, and stop.signal is {}; make them the same",
                self.signal, config.stop.signal
            ));
        }
        let (save, load) = (option("checkpoint.save", "--save"), option("checkpoint.load", "--load"));
        for (verb, folder, key) in [("saves to", &self.save, save), ("loads from", &self.load, load)] {
            if folder.is_none() || config.checkpoints.dir.is_some() && *folder != config.checkpoints.dir {
                let folder = folder.as_ref().map_or("no folder".into(), |folder| folder.to_string_lossy());
                problems.push(format!(
                    "the recipe {verb} {folder}, not checkpoints.dir; pass {{{{checkpoints.dir}}}} as {key}"
                ));
            }
        }
        if self.mock_data {
            if config.data.is_some() { &mut *problems } else { &mut findings.warnings }
                .push("the recipe would train on mock data; pass it a blend".to_owned());
        }
        let is_to_come = |dataset: &&Dataset| dataset.prefix.ends_with(Blend::NOT_PREPARED);
        for dataset in self.data.iter().filter(|dataset| !dataset.exists && !is_to_come(dataset)).take(5) {
            let why = crate::data::indexed::find_prefix(&dataset.prefix).err().map(|error| error.to_string());
            problems.push(format!(
                "the recipe's data {} is missing: {}",
                dataset.prefix.display(),
                why.as_deref().unwrap_or("add its folder to docker.mounts")
            ));
        }
        for (split, expected) in
            config.blend.iter().flat_map(|blend| [("train", &blend.train), ("valid", &blend.valid)])
        {
            let is_used = |prefix: &PathBuf| {
                self.data.iter().any(|dataset| {
                    dataset.prefix == *prefix && (dataset.split == split || dataset.split == "all" && split == "train")
                })
            };
            if let Some((_, unused)) = expected.iter().find(|(_, prefix)| !is_used(prefix)) {
                problems.push(format!(
                    "the recipe does not {} on {}; pass it {{{{data.blend_per_split}}}}",
                    split.replace("valid", "validate"),
                    unused.display()
                ));
            }
        }
    }
}
