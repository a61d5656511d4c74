//! What one attempt runs: its command line and its environment.

use super::variables::Variables;
use crate::config::{CommandLine, Config};
use crate::shim::protocol;

/// What every node of one attempt is launched with.
///
/// It is built once for each attempt and handed to the runtimes, which never derive a command line from the config.
/// So this is the place for anything that differs from one attempt of a run to the next.
pub struct LaunchSpec {
    pub argv: Vec<String>,
    /// trainctl's defaults, `job.env`, and the variables by which the nodes find each other.
    pub env: Variables,
    /// The values for `job.pass_env`, which override `env`. They may be secrets, so they are never stored or shown.
    pub passed: Variables,
}

impl LaunchSpec {
    /// Builds the spec from the config. Fails if a placeholder in the config cannot be filled in.
    pub fn new(config: &Config, passed: Variables) -> Result<Self, String> {
        let command_line = CommandLine::of(config)?;
        let mut env = CommandLine::default_env(config);
        env.extend(command_line.env);
        if config.node_count() > 1 {
            env.extend(protocol::rendezvous_variables("NNODES", config.node_count().to_string()));
            env.extend(protocol::rendezvous_variables("MASTER_PORT", config.master_port().to_string()));
            if let Some(ranks) = config.job.nproc_per_node {
                env.extend(protocol::rendezvous_variables("NPROC_PER_NODE", ranks.to_string()));
            }
        }
        Ok(Self { argv: command_line.argv, env, passed })
    }
}
