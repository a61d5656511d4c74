//! Checks that Megatron can save in the background while PyTorch's allocator has `expandable_segments` on.
//!
//! The process that writes such a checkpoint gets the rank's GPU memory with the system call `pidfd_getfd`, which
//! Docker forbids by default. That process then dies at the first save, and the rank may wait for it for ever.
//! `pidfd.py` tries the call where the job runs.

use std::time::Duration;

use anyhow::{Context, Result};
use serde_json::Value;

use super::{Findings, environment};
use crate::config::{Config, FrameworkName, HumanDuration, Scalar};
use crate::domain::framework::setting;
use crate::progress_sink::ProgressSink;
use crate::runtime::Task;
use crate::store::{Snapshot, Store};

/// Begins the warning if it is not known whether the job saves in the background. A dry run finds the warning by this
/// text, and replaces it with a definite finding.
pub const UNCERTAIN_PREFIX: &str = "if the recipe turns async_save on, ";

const TIMEOUT: Duration = Duration::from_secs(300);

/// The two settings of a job that decide whether it needs `pidfd_getfd`.
pub struct SaveSettings {
    /// `None` if that is left to the recipe.
    pub saves_in_background: Option<bool>,
    /// The settings of PyTorch's allocator.
    pub allocator: String,
}

impl SaveSettings {
    /// Reads them from the job's arguments and variables, without running the recipe.
    pub fn from_config(config: &Config) -> Self {
        let saves_in_background = match config.job.framework {
            FrameworkName::MegatronBridge => {
                setting(config, "async_save").map(|value| value.eq_ignore_ascii_case("true"))
            }
            FrameworkName::MegatronLm if config.job_mentions("--async-save") => Some(true),
            // A `job.command` may be a script that adds the flag.
            FrameworkName::MegatronLm if config.job.script.is_none() => None,
            _ => Some(false),
        };
        let env = environment::of_job(config);
        let values = ["PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"].map(|name| env.get(name).cloned());
        Self { saves_in_background, allocator: values.into_iter().flatten().collect::<Vec<_>>().join(",") }
    }
}

/// Tries `pidfd_getfd` on the first node of `snapshot`, if a job with these `settings` may need it.
pub fn check(
    store: &Store,
    snapshot: &Snapshot,
    settings: &SaveSettings,
    findings: &mut Findings,
    sink: &dyn ProgressSink,
) {
    let is_expandable = settings.allocator.replace(' ', "").contains("expandable_segments:True");
    if !is_expandable || settings.saves_in_background == Some(false) {
        return;
    }
    let report = match run_trial(store, snapshot, sink) {
        Ok(report) => report,
        Err(error) => {
            findings.warnings.push(format!("saves in the background are not checked: {error:#}"));
            return;
        }
    };
    // The script tries the call on its own process, and on its parent.
    let error_on_self = report["own"].as_str();
    let Some(error) = error_on_self.or(report["parents"].as_str()) else { return };
    // If only the second fails, the cause is Yama. A process can exempt its children from that, and PyTorch may do so.
    let is_certain = error_on_self.is_some();

    let fix = match &snapshot.config.docker {
        _ if error == "ENOSYS" => "use Linux 5.6 or later",
        _ if !is_certain => "set the host's kernel.yama.ptrace_scope to 0",
        Some(docker) if docker.container.is_some() => "create the container with --cap-add SYS_PTRACE",
        Some(_) => "add \"SYS_PTRACE\" to docker.cap_add",
        None => "have the seccomp filter allow it",
    };
    let verb = if is_certain { "will" } else { "may" };
    let finding = format!(
        "the first save in the background {verb} fail or hang: with expandable_segments it needs pidfd_getfd, which \
         gives {error} where the job runs; {fix}, or turn one of the two off"
    );
    if settings.saves_in_background.is_none() {
        findings.warnings.push(format!("{UNCERTAIN_PREFIX}{finding}"));
    } else if is_certain {
        findings.problems.push(finding);
    } else {
        findings.warnings.push(finding);
    }
}

fn run_trial(store: &Store, snapshot: &Snapshot, sink: &dyn ProgressSink) -> Result<Value> {
    let argv = [snapshot.config.job.python(), "-c", include_str!("pidfd.py")].map(|word| Scalar(word.to_owned()));
    let task = Task::new("the trial of pidfd_getfd", argv.to_vec(), HumanDuration(TIMEOUT));
    task.run(store, snapshot, sink)?.reports.pop().context("its trial reported nothing")
}
