//! Compares a planned launch with the checkpoint that it will resume from: its optimizer, its model and its blend.
//!
//! For a `restart`, that checkpoint does not exist yet. The running job will save it, so that job's settings count.

use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::Result;

use super::blend_change::BlendChange;
use super::show;
use crate::checkpoint::manager::CheckpointManager;
use crate::checkpoint::provenance::{self, Dataset, Provenance};
use crate::checkpoint::{CheckpointFolder, blend};
use crate::config::Config;
use crate::control::RunView;
use crate::domain::data_state::DataState;
use crate::domain::framework::optimizer::{self, Difference, ResumeSettings};
use crate::domain::run::Phase;
use crate::prelaunch::RecipeSettings;
use crate::shim::data_state;
use crate::shim::log_file::LogFile;
use crate::store::{Snapshot, Store};

/// How much of the start of a log is searched for the settings that a framework prints there.
const LOG_HEAD_BYTES: u64 = 2 << 20;

/// What is known of the checkpoint that a launch will resume from. It is empty if there is none.
#[derive(Default)]
pub struct Baseline {
    /// The newest good checkpoint that exists now.
    pub checkpoint: Option<PathBuf>,
    settings: ResumeSettings,
    /// The settings on the command line that made it, if that is known.
    arguments: Option<ResumeSettings>,
    /// Whether `settings` are those of a running job that has not saved yet, and if so, whether that job has loaded the
    /// optimizer's state from `checkpoint`.
    unsaved_job_kept_state: Option<bool>,
    code_digest: Option<String>,
    blend: Option<Vec<Dataset>>,
    blend_digest: Option<String>,
    /// The step of the checkpoint, and the order in which its attempt read the data.
    step: u64,
    data_state: Option<DataState>,
}

impl Baseline {
    /// Reads the baseline for a launch of `snapshot`. `view` is the state of the run in `store`.
    pub fn read(store: &Store, view: &RunView, snapshot: &Snapshot) -> Result<Self> {
        let mut baseline = Self::default();
        if snapshot.config.checkpoints.dir.is_none() {
            return Ok(baseline);
        }
        let mut manager = CheckpointManager::new(snapshot)?;
        // Any other job that uses the folder is the launch's concern.
        if view.run.live_attempt().is_some() {
            manager = manager.with_job_activity(store, &view.run, view.snapshot.as_ref());
        }
        let catalog = manager.catalog()?;
        let mut writer_id = None;
        // Step 0 holds converted weights, which have no optimizer and have seen no data.
        if let Some(entry) = catalog.newest_good() {
            baseline.checkpoint = Some(entry.dir.path.clone());
            baseline.step = entry.dir.step;
            let writer = show::writer_of(&manager.folder, &entry.dir, store, view)?;
            match &writer {
                Some(writer) => baseline.take_from(writer),
                None => {
                    let likely_writer = provenance::writer_of_step(&manager.folder, entry.dir.step)?;
                    baseline.data_state = likely_writer.and_then(|writer| writer.data_state);
                }
            }
            writer_id = writer.map(|writer| writer.id);
            let run_config = show::read_run_config(&entry.dir)?;
            baseline.settings.update(ResumeSettings::of_run_config(&run_config));
            baseline.blend = blend::of_dataset_table(&run_config["dataset"]).or(baseline.blend.take());
        }
        baseline.add_latest_attempt(store, view, &manager.folder, writer_id)?;
        Ok(baseline)
    }

    fn take_from(&mut self, record: &Provenance) {
        let arguments = ResumeSettings::of_arguments(&record.command);
        self.settings.update(arguments.clone());
        self.arguments = Some(arguments);
        self.code_digest.clone_from(&record.code_digest);
        self.blend_digest.clone_from(&record.blend_digest);
        self.data_state = record.data_state.clone().or(self.data_state.take());
        self.blend = record.blend.clone().or_else(|| blend::of_arguments(&record.command)).or(self.blend.take());
    }

    /// Adds what the run's latest attempt shows, if it is training or is all that is known of the checkpoint's origin.
    fn add_latest_attempt(
        &mut self,
        store: &Store,
        view: &RunView,
        folder: &CheckpointFolder,
        writer_id: Option<String>,
    ) -> Result<()> {
        let (Some(attempt), Some(launched)) = (&view.run.attempt, &view.snapshot) else { return Ok(()) };
        let is_training = matches!(view.phase(), Phase::Training | Phase::Stopping);
        let is_writer = writer_id == Some(attempt.id());
        let may_be_writer = writer_id.is_none() && self.checkpoint.is_some() && attempt.has_trained();
        if launched.config.checkpoints.dir.as_ref() != Some(&folder.dir) || !(is_training || is_writer || may_be_writer)
        {
            return Ok(());
        }
        let saved = self.settings.clone();
        if !is_writer {
            // An older trainctl has left no record, but its snapshot has the command line and the blend.
            let from_snapshot = || (!attempt.attached).then(|| Provenance::of_config(&launched.config));
            if let Some(record) = provenance::load(folder, &attempt.id())?.or_else(from_snapshot) {
                self.take_from(&record);
            }
        }
        if is_training {
            self.step = view.step().unwrap_or(self.step);
            self.data_state = data_state::read(&view.folders)?;
        }
        if let Some(log) = store.log_paths(launched, attempt).first() {
            head_of(log).lines().for_each(|line| self.settings.read_line(line));
        }
        if is_training && !is_writer {
            let drops_state = self.arguments.as_ref().is_some_and(ResumeSettings::drops_state);
            self.unsaved_job_kept_state = Some(!drops_state);
        } else {
            self.settings.update(saved);
        }
        Ok(())
    }

    /// Whether only a dry run can show that the launch's settings are still the checkpoint's.
    pub fn needs_dry_run(&self, config: &Config, code_digest: Option<&str>) -> bool {
        let is_same_code = code_digest.is_some() && code_digest == self.code_digest.as_deref();
        let arguments = ResumeSettings::of_arguments(&Provenance::of_config(config).command);
        let can_compare = self.settings.has_a_rate() || self.blend.is_some();
        self.checkpoint.is_some() && can_compare && !(is_same_code && self.arguments == Some(arguments))
    }

    /// What will be different after the resume. Without a `recipe`, only the config and the arguments are compared.
    pub fn differences(&self, config: &Config, recipe: Option<&RecipeSettings>) -> Vec<Difference> {
        let planned = Provenance::of_config(config);
        let mut saved = self.settings.clone();
        let mut new = ResumeSettings::of_arguments(&planned.command);
        if let Some(recipe) = recipe {
            new.update(recipe.resume.clone());
            // The optimizer's state is the truth. An old Bridge ignores a new rate, yet saves it among its settings.
            match self.unsaved_job_kept_state {
                None => saved.update(recipe.in_checkpoint.clone()),
                Some(true) => saved.update(recipe.in_checkpoint.clone().of_the_optimizer()),
                Some(false) => {}
            }
        }
        let mut found = optimizer::differences(config.job.framework, &saved, &new);
        found.extend(self.blend_change(config, recipe).and_then(|change| change.difference()));
        found
    }

    /// Returns `None` if the job will read its data in the same order as before.
    pub fn blend_change<'a>(&'a self, config: &'a Config, recipe: Option<&RecipeSettings>) -> Option<BlendChange<'a>> {
        let planned = Provenance::of_config(config);
        let of_recipe = || recipe.map(RecipeSettings::training_data).filter(|data| !data.is_empty());
        let blend = planned.blend.or_else(of_recipe).or_else(|| blend::of_arguments(&planned.command));
        let is_new = match (&self.blend_digest, &planned.blend_digest) {
            // `check` has only a stand-in for data that is not prepared yet.
            (_, Some(new)) if new.is_empty() => return None,
            (Some(old), Some(new)) => old != new,
            _ => self
                .blend
                .as_ref()
                .zip(blend.as_ref())
                .is_some_and(|(old, new)| blend::differ(old, new, &config.workdir)),
        };
        let change = BlendChange { config, blend: blend?, is_new, state: self.data_state.as_ref(), step: self.step };
        (is_new || change.stops_continuing()).then_some(change)
    }
}

/// The start of a log. A log that cannot be read only leaves the settings unknown.
fn head_of(log: &Path) -> String {
    let mut head = Vec::new();
    let _ = LogFile::open(log).and_then(|file| file.take(LOG_HEAD_BYTES).read_to_end(&mut head));
    String::from_utf8_lossy(&head).into_owned()
}
