//! Predicts the job's environment variables without starting anything.

use crate::config::{CommandLine, Config};
use crate::runtime::{self, Variables};

/// Whether the job inherits trainctl's own environment, as far as the checks are concerned. That is certain only for
/// plain processes on this machine.
pub fn is_inherited(config: &Config) -> bool {
    config.docker.is_none() && !config.is_remote()
}

/// The job's variables, except for those that its image or `job.source` sets.
pub fn of_job(config: &Config) -> Variables {
    let mut env = Variables::new();
    if is_inherited(config) {
        env.extend(own_variables());
    }
    if let Some(cluster) = runtime::cluster(config) {
        env.extend(cluster.variables(config));
    }
    if let Ok(command_line) = CommandLine::of(config) {
        env.extend(command_line.env);
    }
    env.extend(own_variables().filter(|(name, _)| config.job.pass_env.contains(name)));
    env
}

/// This process's variables, except for any that are not UTF-8.
fn own_variables() -> impl Iterator<Item = (String, String)> {
    std::env::vars_os().filter_map(|(name, value)| Some((name.into_string().ok()?, value.into_string().ok()?)))
}
