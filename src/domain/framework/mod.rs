//! What trainctl knows about each training framework: how to read its log, whether a signal makes it save, and what
//! its checkpoints look like. Nothing here does I/O.
//!
//! Each framework implements [`Framework`] in a file of its own: `bridge`, `megatron_lm`, `torchtitan`, `verl`, and
//! `generic` for any other trainer. The remaining files are shared:
//!
//! - `progress` defines [`Progress`], which a framework fills in from the job's log.
//! - `layout` defines [`CheckpointLayout`], with which a framework describes its checkpoints.
//! - `megatron` has what Megatron-Bridge and Megatron-LM have in common.
//! - `numbers` picks the named numbers out of a step's line.
//! - `optimizer` warns about arguments that affect Megatron's optimizer state on a resume.
//! - `parse` has helpers for log lines, file names and command lines.

mod bridge;
mod generic;
mod layout;
mod megatron;
mod megatron_lm;
pub mod numbers;
pub mod optimizer;
mod parse;
mod progress;
mod torchtitan;
mod verl;

use std::sync::{Arc, LazyLock};

use clap::ValueEnum;

pub use layout::{CheckpointLayout, FindMissingFile, TrackerFiles, WeightsFormat};
use numbers::{LOSS, OWN_NAMES, OnNumber, TOKENS_PER_STEP, VALIDATION_LOSS};
pub use parse::setting;
pub use progress::{DeclaredSettings, Progress};

use crate::config::{Config, FrameworkName, JobConfig, Signal};
use crate::text;

/// The adapter for one training framework.
///
/// To add a framework, add a variant to [`FrameworkName`], implement this trait in a new file, and add an arm to
/// [`for_job`]. An implementation must provide:
///
/// - [`read_line`](Self::read_line), which reads steps, losses and saves from the log;
/// - [`handler_claim`](Self::handler_claim), which says whether a signal makes the job save;
/// - [`checkpoint_step`](Self::checkpoint_step) and [`layout`](Self::layout), which are all that the `checkpoint`
///   module needs in order to verify, prune, resume and roll back;
/// - [`config_template`](Self::config_template), for `trainctl init`.
///
/// The other methods have defaults. `torchtitan.rs` is a short example.
pub trait Framework: Send + Sync {
    /// Updates `progress` from one line of the job's log. The lines of a checkpoint's
    /// [settings file](CheckpointLayout::settings_file) are passed here too.
    ///
    /// At the least, call [`Progress::record_logged_step`] for each logged step, since hang detection depends on it.
    /// Callers that read a log use the free function [`read_line`], which adds what all frameworks share.
    fn read_line(&self, line: &str, progress: &mut Progress);

    /// Passes each named number in a step's line to `each`. The default finds `name: 1.5`, `name=1.5` and `name 1.5`.
    fn numbers_in(&self, line: &str, each: OnNumber<'_>) {
        numbers::in_text(&text::without_colours(line), each);
    }

    /// What the job's printed settings say about its stop handler. Without the probe, this is the only evidence that
    /// the job is safe to signal, so return [`HandlerClaim::Unknown`] when in doubt.
    fn handler_claim(&self, declared: &DeclaredSettings) -> HandlerClaim;

    /// The step of the checkpoint with this file name, or `None` if it is not a checkpoint's name. Whatever is accepted
    /// here can be pruned, so reject names such as `step-7.tmp`.
    fn checkpoint_step(&self, name: &str) -> Option<u64>;

    /// Describes the framework's checkpoints and the folder that holds them.
    fn layout(&self) -> CheckpointLayout;

    /// Tells the user how to turn checkpoints on, in a message about a job that saves none.
    fn how_to_save(&self) -> &'static str {
        "set checkpoint.save (--save)"
    }

    /// Warnings about the job's command line, which are shown before a launch.
    fn launch_warnings(&self, _config: &Config, _read_file: ReadFile<'_>) -> Vec<String> {
        Vec::new()
    }

    /// Whether only this framework prints such a line. It identifies the framework of an attached job.
    fn is_identified_by(&self, _line: &str) -> bool {
        false
    }

    /// The framework's part of the config that `trainctl init` writes. The error tells the user what to do instead.
    fn config_template(&self) -> Result<ConfigTemplate, &'static str>;
}

/// The framework-specific pieces of a first config, as TOML.
pub struct ConfigTemplate {
    /// The items of `job.args`.
    pub args: &'static str,
    /// Text to put after the other keys of `[job]`.
    pub rest: &'static str,
}

/// Returns the text of a file that the job's command line names, if it can be read.
pub type ReadFile<'a> = &'a dyn Fn(&str) -> Option<String>;

/// What a job's own output says about whether a signal makes it save and exit.
#[derive(Clone, Debug, Default, PartialEq)]
pub enum HandlerClaim {
    /// The output does not settle it, or not yet.
    #[default]
    Unknown,
    /// A handler for this signal is installed, and leads to a save.
    Armed(Signal),
    /// No such handler will be installed. The text gives the reason and the fix.
    Never(String),
}

/// The adapter for the job's framework. It fails only if one of `job.patterns` is not a valid regular expression.
pub fn for_job(job: &JobConfig) -> Result<Arc<dyn Framework>, regex::Error> {
    Ok(match job.framework {
        FrameworkName::MegatronBridge => Arc::new(bridge::Bridge),
        FrameworkName::MegatronLm => Arc::new(megatron_lm::MegatronLm),
        FrameworkName::Torchtitan => Arc::new(torchtitan::Torchtitan),
        FrameworkName::Verl => Arc::new(verl::Verl),
        FrameworkName::Generic => Arc::new(generic::Generic::new(&job.patterns)?),
    })
}

/// The adapter for a framework when there is no config, and so no `job.patterns`.
pub fn by_name(framework: FrameworkName) -> Result<Arc<dyn Framework>, regex::Error> {
    for_job(&JobConfig { framework, ..JobConfig::default() })
}

/// The framework that printed this log line, if the line identifies one.
pub fn recognise(line: &str) -> Option<FrameworkName> {
    static ALL: LazyLock<Vec<(FrameworkName, Arc<dyn Framework>)>> = LazyLock::new(|| {
        FrameworkName::value_variants().iter().filter_map(|name| Some((*name, by_name(*name).ok()?))).collect()
    });
    ALL.iter().find(|(_, framework)| framework.is_identified_by(line)).map(|(name, _)| *name)
}

/// Updates `progress` from one line of a job's log, including the lines that torchrun prints.
pub fn read_line(framework: &dyn Framework, line: &str, progress: &mut Progress) {
    framework.read_line(line, progress);
    if !progress.training_began() {
        read_checkpoint_load(line, progress);
    }
    let rank_failed = line.contains("errors.ChildFailedError") && line.contains("multiprocessing.");
    if rank_failed || line.contains("api.SignalException") {
        progress.launcher_failed = true;
    }
}

/// Does what [`read_line`] does. If the line logs a step, a loss or a validation, this also calls `each` with the step,
/// the name and the value of each number. A loss that is not finite, or whose gradients are not, is NaN.
pub fn read_numbers(
    framework: &dyn Framework,
    line: &str,
    progress: &mut Progress,
    each: &mut dyn FnMut(u64, &str, f64),
) {
    let (step_before, loss_before, validation_before) =
        (progress.last_step_line, progress.loss_line, progress.validation);
    read_line(framework, line, progress);
    let mut logged_step = if progress.last_step_line == step_before { None } else { progress.last_step_line };
    if progress.loss_line != loss_before
        && let Some((step, finite_loss)) = progress.loss_line
    {
        each(step, LOSS, finite_loss.and(progress.loss).unwrap_or(f64::NAN));
        logged_step = Some(step);
    }
    if progress.validation != validation_before
        && let Some((step, loss)) = progress.validation
    {
        each(step, VALIDATION_LOSS, loss);
    }
    let Some(step) = logged_step else { return };
    if let Some(tokens) = progress.tokens_per_step() {
        each(step, TOKENS_PER_STEP, tokens as f64);
    }
    framework.numbers_in(line, &mut |name, value| {
        if !OWN_NAMES.contains(&name) {
            each(step, name, value);
        }
    });
}

/// Follows the lines with which Megatron and torchtitan begin and end the load of a checkpoint.
fn read_checkpoint_load(line: &str, progress: &mut Progress) {
    if line.contains("successfully loaded checkpoint") || line.contains("Finished loading the checkpoint") {
        progress.is_loading = false;
    } else if let Some((before, _)) = line.split_once("checkpoint from") {
        progress.is_loading |= before.contains("loading ") || before.contains("Loading ");
    }
}

/// Parses the settings in a Megatron checkpoint's `run_config.yaml`.
pub fn settings_in_yaml(yaml: &str) -> DeclaredSettings {
    let mut progress = Progress::default();
    for (key, value) in yaml.lines().filter_map(|line| line.split_once(": ")) {
        megatron::read_setting(key.trim_start(), value.trim(), &mut progress);
    }
    progress.declared
}

/// Parses Megatron's settings in a job's arguments, as in `checkpoint.most_recent_k=3` or `--save-retain-interval 500`.
pub fn settings_in_arguments<'a>(arguments: impl Iterator<Item = &'a str>) -> DeclaredSettings {
    let mut progress = Progress::default();
    let words: Vec<&str> = arguments.flat_map(|word| word.splitn(2, '=')).collect();
    for pair in words.windows(2) {
        let key = pair[0].rsplit('.').next().unwrap_or_default().trim_start_matches('-').replace('-', "_");
        megatron::read_setting(&key, pair[1], &mut progress);
    }
    progress.declared
}
