//! Which configs allow a job to be steered: to save on request, scale its learning rate and skip steps.

use super::problems::Problems;
use super::{Config, JobConfig, OnSpike};

/// Why a job with this config can never be steered, if that is so.
pub fn why_unsteerable(job: &JobConfig) -> Option<&'static str> {
    if !job.is_megatron() {
        Some("trainctl can act inside the training loop only of Megatron-Bridge and Megatron-LM; see job.framework")
    } else if !job.probe {
        Some("trainctl acts inside the training loop through the probe, which is off; set job.probe = true")
    } else {
        None
    }
}

pub(super) fn check(config: &Config, problems: &mut Problems) {
    let Some(why) = why_unsteerable(&config.job) else { return };
    if config.checkpoints.save_every.is_some() {
        problems.add(format!("checkpoints.save_every cannot work: {why}"));
    }
    if config.watchdog.on_spike == OnSpike::Skip {
        problems.add(format!("watchdog.on_spike = \"skip\" cannot work: {why}"));
    }
}
