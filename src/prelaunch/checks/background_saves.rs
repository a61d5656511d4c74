//! Whether Megatron can save in the background while PyTorch's allocator has `expandable_segments` on.
//!
//! The process that writes such a checkpoint takes the rank's GPU memory with `pidfd_getfd`, which Docker forbids by
//! default. That process then dies at the first save, and the rank may wait for it for ever.

use std::time::Duration;

use super::{Findings, inside};
use crate::config::{Config, FrameworkName, HumanDuration, Scalar};
use crate::domain::framework::setting;
use crate::progress_sink::ProgressSink;
use crate::runtime::Task;
use crate::store::{Snapshot, Store};

/// Begins the warning for a job of which it is not known whether it saves in the background.
pub const IF_IT_DOES: &str = "if the recipe turns async_save on, ";

pub struct Intent {
    /// `None` where that is left to the recipe.
    pub saves_in_background: Option<bool>,
    /// The allocator's settings.
    pub allocator: String,
}

impl Intent {
    pub fn in_the_config(config: &Config) -> Self {
        let saves_in_background = match config.job.framework {
            FrameworkName::MegatronBridge => setting(config, "async_save").map(|it| it.eq_ignore_ascii_case("true")),
            FrameworkName::MegatronLm if config.mentions("--async-save") => Some(true),
            FrameworkName::MegatronLm => config.job.script.as_ref().map(|_| false),
            _ => Some(false),
        };
        let env = inside::variables(config);
        let settings = ["PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"].map(|name| env.get(name).cloned());
        Self { saves_in_background, allocator: settings.into_iter().flatten().collect::<Vec<_>>().join(",") }
    }
}

pub fn check(store: &Store, snapshot: &Snapshot, intent: &Intent, findings: &mut Findings, sink: &dyn ProgressSink) {
    let config = &snapshot.config;
    let is_expandable = intent.allocator.replace(' ', "").contains("expandable_segments:True");
    if !is_expandable || intent.saves_in_background == Some(false) {
        return;
    }
    let line = [config.job.python(), "-c", include_str!("pidfd.py")].map(|word| Scalar(word.to_owned()));
    let task = Task::new("the trial of pidfd_getfd", line.to_vec(), HumanDuration(Duration::from_secs(300)));
    let report = task.run(store, snapshot, sink).map(|mut ran| ran.reports.pop());
    let Ok(Some(report)) = report else {
        let why = report.err().map_or("its trial reported nothing".to_owned(), |error| format!("{error:#}"));
        return findings.warnings.push(format!("saves in the background are not checked: {why}"));
    };
    let (own, parents) = (report["own"].as_str(), report["parents"].as_str());
    let Some(error) = own.or(parents) else { return };
    let fix = match &config.docker {
        _ if error == "ENOSYS" => "use Linux 5.6 or later",
        _ if own.is_none() => "set the host's kernel.yama.ptrace_scope to 0",
        Some(docker) if docker.container.is_some() => "create the container with --cap-add SYS_PTRACE",
        Some(_) => "add \"SYS_PTRACE\" to docker.cap_add",
        None => "have the seccomp filter allow it",
    };
    // A process can let its children past Yama, and some versions of PyTorch may.
    let verb = if own.is_some() { "will" } else { "may" };
    let finding = format!(
        "the first save in the background {verb} fail or hang: with expandable_segments it needs pidfd_getfd, which \
         gives {error} where the job runs; {fix}, or turn one of the two off"
    );
    match intent.saves_in_background {
        None => findings.warnings.push(format!("{IF_IT_DOES}{finding}")),
        Some(_) if own.is_none() => findings.warnings.push(finding),
        Some(_) => findings.problems.push(finding),
    }
}
