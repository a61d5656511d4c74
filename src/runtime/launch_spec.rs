//! What one attempt runs: its command line and its environment.

use std::path::Path;

use super::variables::Variables;
use crate::config::{BindMount, CommandLine, Config};
use crate::shim::protocol;
use crate::store::CapturedCode;

pub(super) const PYTHON_PATH: &str = "PYTHONPATH";

/// What every node of one attempt is launched with.
///
/// It is built once for each attempt and handed to the runtimes, which never derive a command line from the config.
/// So this is the place for anything that differs from one attempt of a run to the next.
#[derive(Clone)]
pub struct LaunchSpec {
    pub argv: Vec<String>,
    /// trainctl's defaults, `job.env`, and the variables by which the nodes find each other.
    pub env: Variables,
    /// The values for `job.pass_env`, which override `env`. They may be secrets, so they are never stored or shown.
    pub passed: Variables,
    /// Files of frozen code to mount over their originals. Only a container that trainctl creates can have any.
    pub mounts: Vec<BindMount>,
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
        Ok(Self { argv: command_line.argv, env, passed, mounts: Vec::new() })
    }

    /// Puts the loader of frozen code, if there is one, first on `PYTHONPATH`. `loader` is its path as the job sees it,
    /// and `inherited` gives the value that the job would have if the launch set none.
    pub(super) fn with_loader(&self, loader: Option<&Path>, inherited: impl FnOnce() -> Option<String>) -> Self {
        let mut launch = self.clone();
        let Some(loader) = loader else { return launch };
        let own = launch.passed.remove(PYTHON_PATH).or_else(|| launch.env.remove(PYTHON_PATH));
        let rest = own.or_else(inherited).filter(|rest| !rest.is_empty());
        // A value that was read back from an earlier attempt has that attempt's loader in it.
        let rest =
            rest.iter().flat_map(|rest| rest.split(':')).filter(|entry| !entry.ends_with(CapturedCode::LOADER_DIR));
        let loader = loader.to_string_lossy();
        let entries: Vec<&str> = std::iter::once(&*loader).chain(rest).collect();
        launch.env.insert(PYTHON_PATH.to_owned(), entries.join(":"));
        launch
    }
}
