//! What differs between training frameworks: the log, the checkpoint layout, and how they stop. Pure.

mod bridge;
mod generic;
mod megatron;
mod megatron_lm;
pub mod optimizer;
mod torchtitan;
mod verl;
mod words;

use std::sync::{Arc, LazyLock};

use clap::ValueEnum;
use serde::{Deserialize, Serialize};

pub use words::setting;

use crate::config::{Config, FrameworkName, JobConfig, Signal};

pub trait Framework: Send + Sync {
    /// Its part of [`read_line`]. Also takes the lines of the settings file in one of its checkpoints.
    fn read_line(&self, line: &str, progress: &mut Progress);

    /// What the job's own words say of its stop handler. This is all there is without the probe.
    fn handler_claim(&self, declared: &DeclaredSettings) -> HandlerClaim;

    /// The step of the checkpoint with this file name.
    fn checkpoint_step(&self, name: &str) -> Option<u64>;

    fn layout(&self) -> CheckpointLayout;

    /// The fix for a job that saves nothing.
    fn how_to_save(&self) -> &'static str {
        "set checkpoint.save (--save)"
    }

    /// Warnings about the job's line, before a launch.
    fn advise(&self, _: &Config, _: ReadFile<'_>) -> Vec<String> {
        Vec::new()
    }

    /// Whether no other framework prints such a line.
    fn is_its_own(&self, _line: &str) -> bool {
        false
    }

    /// What `init` writes, or what to do instead.
    fn sample(&self) -> Result<Sample, &'static str>;
}

/// Pieces of a first config, as TOML.
pub struct Sample {
    /// The items of `job.args`.
    pub args: &'static str,
    /// Follows the other keys of `[job]`.
    pub rest: &'static str,
}

/// The text of a file that the job's line names.
pub type ReadFile<'a> = &'a dyn Fn(&str) -> Option<String>;

pub fn of(job: &JobConfig) -> Result<Arc<dyn Framework>, regex::Error> {
    Ok(match job.framework {
        FrameworkName::MegatronBridge => Arc::new(bridge::Bridge),
        FrameworkName::MegatronLm => Arc::new(megatron_lm::MegatronLm),
        FrameworkName::Torchtitan => Arc::new(torchtitan::Torchtitan),
        FrameworkName::Verl => Arc::new(verl::Verl),
        FrameworkName::Generic => Arc::new(generic::Generic::new(&job.patterns)?),
    })
}

/// With no patterns.
pub fn named(framework: FrameworkName) -> Result<Arc<dyn Framework>, regex::Error> {
    of(&JobConfig { framework, ..JobConfig::default() })
}

/// Takes in one line of a job's log.
pub fn read_line(framework: &dyn Framework, line: &str, progress: &mut Progress) {
    framework.read_line(line, progress);
    if !progress.training_began() {
        read_load(line, progress);
    }
    progress.launcher_failed |= line.contains("errors.ChildFailedError") && line.contains("multiprocessing.")
        || line.contains("api.SignalException");
}

/// Megatron and torchtitan say when a load begins and when it is over.
fn read_load(line: &str, progress: &mut Progress) {
    if line.contains("successfully loaded checkpoint") || line.contains("Finished loading the checkpoint") {
        progress.is_loading = false;
    } else if let Some((before, _)) = line.split_once("checkpoint from") {
        progress.is_loading |= before.contains("loading ") || before.contains("Loading ");
    }
}

/// The settings in a checkpoint's `run_config.yaml`.
pub fn settings_in(yaml: &str) -> DeclaredSettings {
    let mut progress = Progress::default();
    let settings = yaml.lines().filter_map(|line| line.split_once(": "));
    settings.for_each(|(key, value)| megatron::read_setting(key.trim_start(), value.trim(), &mut progress));
    progress.declared
}

/// The settings in a job's arguments: `checkpoint.most_recent_k=3`, or `--save-retain-interval 500`.
pub fn settings_among<'a>(arguments: impl Iterator<Item = &'a str>) -> DeclaredSettings {
    let mut progress = Progress::default();
    let words: Vec<&str> = arguments.flat_map(|word| word.splitn(2, '=')).collect();
    for pair in words.windows(2) {
        let key = pair[0].rsplit('.').next().unwrap_or_default().trim_start_matches('-').replace('-', "_");
        megatron::read_setting(&key, pair[1], &mut progress);
    }
    progress.declared
}

/// The framework that alone prints such a line.
pub fn recognise(line: &str) -> Option<FrameworkName> {
    static ALL: LazyLock<Vec<(FrameworkName, Arc<dyn Framework>)>> = LazyLock::new(|| {
        FrameworkName::value_variants().iter().filter_map(|name| Some((*name, named(*name).ok()?))).collect()
    });
    ALL.iter().find_map(|(name, framework)| framework.is_its_own(line).then_some(*name))
}

/// What a complete checkpoint consists of.
#[derive(Clone, Debug, Default)]
pub struct CheckpointLayout {
    /// Files that it must have, none of them empty.
    pub files: Vec<String>,
    /// Weights are in one of Megatron's formats.
    pub megatron: bool,
    /// The text tracker names the step to resume from.
    pub tracked: bool,
    /// It is a PyTorch distributed checkpoint, which holds the model alone unless some key begins like this.
    pub training_state: Option<&'static str>,
    pub missing_part: Option<MissingPart>,
    /// `latest_train_state.pt` must be there too. Wherever it is there, it wins over the text tracker.
    pub both_trackers: bool,
    /// A file in each checkpoint that lists the job's settings.
    pub settings: Option<&'static str>,
}

/// From the names of a checkpoint's files, one that should be among them.
pub type MissingPart = fn(&[&str]) -> Option<String>;

#[derive(Clone, Debug, Default, PartialEq)]
pub enum HandlerClaim {
    #[default]
    Unknown,
    /// A handler for this signal is installed, and leads to a save.
    Armed(Signal),
    /// None will be: why, and the fix.
    Never(String),
}

/// What one attempt's log has shown so far.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Progress {
    /// The last step that the log shows as trained.
    pub step: Option<u64>,
    pub target: Option<u64>,
    pub loss: Option<f64>,
    /// The last step whose line had a loss, which is `None` if it was not a number.
    pub loss_line: Option<(u64, Option<f64>)>,
    /// The last validation loss, and its step.
    pub validation: Option<(u64, f64)>,
    /// How many step lines in a row, up to the last, came one step after the one before.
    consecutive_lines: u8,
    pub first_step_line: Option<u64>,
    last_step_line: Option<u64>,
    /// The line that opens the loop was seen. Saves are announced by the same rank.
    pub loop_began: bool,
    pub first_step: Option<u64>,
    /// For a Bridge that does not say where its loop begins: the step that its set-up has loaded so far.
    loaded: Option<u64>,
    /// That set-up is over, so nothing more will be loaded.
    is_set_up: bool,
    /// The load of a checkpoint was announced and has not been confirmed.
    pub is_loading: bool,
    /// A save that was announced and has not been confirmed.
    pub saving: Option<u64>,
    pub last_save: Option<u64>,
    pub saves_in_background: bool,
    /// Its tracker is written last, and long before the log shows the save's end.
    pub tracker_confirms_saves: bool,
    /// The job said that it leaves the loop early, having saved.
    pub exit_announced: bool,
    /// For its own `exit_interval` or `exit_duration_in_mins`.
    pub exit_is_planned: bool,
    /// The global batch, whose growth slows steps down.
    pub batch: Option<u64>,
    /// In a step, where the job says so itself.
    tokens: Option<u64>,
    /// Step lines in a row that had no loss while fp16's scale could still fall.
    overflows: u8,
    pub done: bool,
    /// torchrun reported a failed rank, and no step came after. A wrapper may hide that from the exit status.
    pub launcher_failed: bool,
    pub declared: DeclaredSettings,
}

impl Progress {
    pub fn training_began(&self) -> bool {
        self.loop_began || self.step.is_some()
    }

    /// Some versions of Megatron do not say, and show it only by training a step that `expected` already holds.
    pub fn began_at(&self, expected: u64) -> Option<u64> {
        let trained_again = self.first_step_line.filter(|step| self.loop_began && (1..=expected).contains(step));
        self.first_step.or(trained_again.map(|_| 0))
    }

    pub fn tokens_per_step(&self) -> Option<u64> {
        self.tokens.or_else(|| self.batch?.checked_mul(self.declared.sequence_length?))
    }

    /// A job that is on its way out ends by itself.
    pub fn is_leaving(&self) -> bool {
        self.done || self.exit_announced || self.target.is_some_and(|target| self.step >= Some(target))
    }

    /// One pair of lines is not enough: Megatron-LM logs its first step too, which may come just before a regular one.
    pub fn logs_every_step(&self) -> bool {
        self.consecutive_lines >= 2
    }

    pub fn step_line(&mut self, step: u64) {
        // Several ranks may each print the same step.
        if self.last_step_line != Some(step) {
            let follows = self.last_step_line.and_then(|last| last.checked_add(1)) == Some(step);
            self.consecutive_lines = if follows { self.consecutive_lines.saturating_add(1) } else { 0 };
            self.launcher_failed = false;
        }
        self.first_step_line.get_or_insert(step);
        (self.last_step_line, self.step) = (Some(step), Some(step));
    }
}

/// The settings that a job has printed.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct DeclaredSettings {
    handler_flag: Option<bool>,
    signal: Option<Signal>,
    /// In YAML the signal's number comes some lines after its key.
    signal_follows: bool,
    /// The job said in so many words that it installed a handler for this signal.
    installed: Option<Signal>,
    workers_have_handlers: bool,
    exits_without_saving: bool,
    /// Which of the settings that date a version were seen.
    version_marks: u8,
    /// Every rank is past the point where the handler is installed.
    pub initialized: bool,
    /// As the job sees it.
    pub save_dir: Option<String>,
    pub saves_nothing: bool,
    pub save_interval: Option<u64>,
    pub eval_interval: Option<u64>,
    /// It validates now and then, and says so only afterwards.
    pub evaluates_unannounced: bool,
    pub log_interval: Option<u64>,
    sequence_length: Option<u64>,
    pub format: Option<String>,
    /// The setting by which the job deletes checkpoints itself.
    pub own_retention: Option<String>,
    pub saves_non_persistent: bool,
    pub async_save: bool,
}
