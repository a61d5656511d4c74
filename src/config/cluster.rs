//! Where a job runs: the `[slurm]` and `[ray]` tables, and the choice between them, Docker hosts and this machine.

use std::collections::HashSet;
use std::path::PathBuf;
use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::problems::Problems;
use super::{Config, DockerConfig, Host, HumanDuration, Scalar, Transport, parse_hostfile};

const MAX_NODES: usize = 4096;
/// Slurm may send the signal that announces the time limit up to this much early.
const SLURM_SIGNAL_SLACK: Duration = Duration::from_secs(60);
/// Options of sbatch and srun that trainctl sets itself, or that would keep it from following the job.
const RESERVED_SLURM_OPTIONS: [&str; 12] = [
    "--job-name",
    "--nodes",
    "--ntasks",
    "--ntasks-per-node",
    "--signal",
    "--array",
    "--wrap",
    "--wait",
    "--export",
    "--clusters",
    "--cluster",
    "--time",
];
const RESERVED_SHORT_SLURM_OPTIONS: [&str; 7] = ["-J", "-N", "-n", "-a", "-W", "-M", "-t"];

/// Where a job runs, with the table that describes that place.
pub enum Backend<'a> {
    /// On this machine, as plain processes or in a container.
    Local,
    /// In containers on the machines of `docker.hosts` or `docker.hostfile`.
    DockerHosts(&'a DockerConfig),
    Slurm(&'a SlurmConfig),
    Ray(&'a RayConfig),
}

/// The `[slurm]` table.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct SlurmConfig {
    /// The number of nodes, from 1 to 4096. One task runs on each.
    pub nodes: u32,
    /// The partition to submit to. The default is Slurm's.
    pub partition: Option<String>,
    /// The time limit of each batch job. The run saves before the limit, and is then submitted again. The default is
    /// Slurm's.
    pub time: Option<HumanDuration>,
    /// How long before the time limit the job is asked to save, up to 18 hours. Allow for a step and a save. Slurm may
    /// send the signal up to a minute early.
    pub save_before: HumanDuration,
    /// More options for `sbatch`, such as `--gpus-per-node=8`, `--exclusive` or `--account=NAME`. Options that trainctl
    /// controls, such as `--nodes`, `--time` and `--signal`, are refused.
    pub sbatch_args: Vec<Scalar>,
    /// More options for `srun`. The same options are refused as in `sbatch_args`.
    pub srun_args: Vec<Scalar>,
}

/// The `[ray]` table.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct RayConfig {
    /// The address of Ray's dashboard, such as `"http://head:8265"`. trainctl connects to it without a proxy.
    pub address: String,
    /// A `runtime_env.yaml` for the job. A local `working_dir` or `py_modules` in it is not uploaded, but added to
    /// `PYTHONPATH`. `job.env` overrides its `env_vars`.
    pub runtime_env: Option<PathBuf>,
    /// A file with the cluster's token. Without it, trainctl tries `RAY_AUTH_TOKEN`, `RAY_AUTH_TOKEN_PATH` and
    /// `~/.ray/auth_token`. The token is sent only if Ray asks for one. The value of `RAY_AUTH_TOKEN` is kept in the
    /// run's private copy of the config.
    pub token_file: Option<PathBuf>,
    /// The number of nodes that must be alive before the job is submitted.
    pub nodes: Option<u32>,
    /// A file that lists the nodes which must be alive, one on each line.
    pub hostfile: Option<PathBuf>,
}

impl Default for SlurmConfig {
    fn default() -> Self {
        let save_before = HumanDuration(Duration::from_secs(600));
        Self { nodes: 1, partition: None, time: None, save_before, sbatch_args: Vec::new(), srun_args: Vec::new() }
    }
}

impl SlurmConfig {
    fn check(&self, problems: &mut Problems) {
        if let Some(time) = self.time {
            problems.require(
                time.0 > self.save_before.0 + SLURM_SIGNAL_SLACK,
                "slurm.time leaves no time to train; raise it, or lower slurm.save_before",
            );
        }
        // Slurm stores the signal's lead time as 16 bits of seconds.
        problems.require(self.save_before.0.as_secs() <= u16::MAX.into(), "slurm.save_before can be 18 hours at most");
        if let Some(arg) = self.sbatch_args.iter().chain(&self.srun_args).find(|arg| is_reserved_slurm_option(&arg.0)) {
            problems.add(format!(
                "trainctl cannot run with `{}` among Slurm's options; remove it, and use the keys of [slurm] or \
                 SLURM_CLUSTERS",
                arg.0
            ));
        }
    }
}

fn is_reserved_slurm_option(arg: &str) -> bool {
    let option = arg.split('=').next().unwrap_or_default();
    RESERVED_SLURM_OPTIONS.contains(&option)
        || RESERVED_SHORT_SLURM_OPTIONS.iter().any(|short| option.starts_with(short))
}

impl RayConfig {
    /// The host name of the head node, taken from `address`.
    pub fn head(&self) -> &str {
        let address = self.address.split_once("://").map_or(self.address.as_str(), |(_, rest)| rest);
        address.split([':', '/']).next().unwrap_or(address)
    }

    fn check(&self, problems: &mut Problems) {
        let is_http = self.address.starts_with("http://") || self.address.starts_with("https://");
        problems.require(
            is_http && !self.address.contains('@') && !self.head().is_empty(),
            "ray.address must be the address of Ray's dashboard, such as \"http://head:8265\"",
        );
    }
}

impl Config {
    /// Where the job runs.
    pub fn backend(&self) -> Backend<'_> {
        if let Some(slurm) = &self.slurm {
            Backend::Slurm(slurm)
        } else if let Some(ray) = &self.ray {
            Backend::Ray(ray)
        } else if let Some(docker) = &self.docker
            && (!docker.hosts.is_empty() || docker.hostfile.is_some())
        {
            Backend::DockerHosts(docker)
        } else {
            Backend::Local
        }
    }

    /// Whether the job runs on Docker hosts or under a scheduler, and so not directly on this machine.
    pub fn is_remote(&self) -> bool {
        !matches!(self.backend(), Backend::Local)
    }

    /// The number of nodes that trainctl launches on. A Ray job counts as one, since Ray starts its workers.
    pub fn node_count(&self) -> usize {
        match self.backend() {
            Backend::DockerHosts(docker) => docker.hosts.len().max(1),
            Backend::Slurm(slurm) => slurm.nodes as usize,
            Backend::Local | Backend::Ray(_) => 1,
        }
    }

    /// The names of the nodes, or `None` for a job on this machine. Slurm chooses its nodes only after the launch, so
    /// they are called `node0`, `node1` and so on.
    pub fn node_names(&self) -> Option<Vec<String>> {
        match self.backend() {
            Backend::Local => None,
            Backend::DockerHosts(docker) => Some(docker.hosts.iter().map(|host| host.name.clone()).collect()),
            Backend::Slurm(slurm) => Some((0..slurm.nodes).map(|index| format!("node{index}")).collect()),
            Backend::Ray(ray) => Some(vec![ray.head().to_owned()]),
        }
    }

    /// A copy for work that needs only one node. On Docker hosts that node is `host`, or else the first host.
    pub fn on_one_node(&self, host: Option<&Host>) -> Self {
        let mut config = self.clone();
        if let Some(slurm) = &mut config.slurm {
            slurm.nodes = 1;
        }
        if let Some(docker) = &mut config.docker {
            docker.hosts = host.or(docker.hosts.first()).cloned().into_iter().collect();
            docker.spares.clear();
        }
        config
    }

    /// Replaces `docker.hostfile` by the hosts that it lists. `text` is the content of that file.
    pub fn apply_hostfile(&mut self, text: &str) -> Result<(), String> {
        let (hosts, slots) = parse_hostfile(text)?;
        if let Some(slots) = slots {
            let ranks = *self.job.nproc_per_node.get_or_insert(slots);
            if ranks > slots {
                return Err(format!(
                    "a host has {slots} slots, and job.nproc_per_node is {ranks}; correct one of them"
                ));
            }
        }
        if let Some(docker) = &mut self.docker {
            docker.hosts = hosts;
            docker.hostfile = None;
        }
        let mut problems = Problems::default();
        check(self, &mut problems);
        problems.report_first()
    }
}

/// Checks the keys that say where the job runs.
pub(super) fn check(config: &Config, problems: &mut Problems) {
    let tables = [config.docker.is_some(), config.slurm.is_some(), config.ray.is_some()];
    problems.require(
        tables.iter().filter(|is_present| **is_present).count() <= 1,
        "only one of [docker], [slurm] and [ray] can say where the job runs; remove the others",
    );
    problems.require((1..=MAX_NODES).contains(&config.node_count()), "a job must have from 1 to 4096 nodes");
    if let Some(docker) = &config.docker {
        check_docker_hosts(config, docker, problems);
    }
    if let Some(slurm) = &config.slurm {
        slurm.check(problems);
    }
    if let Some(ray) = &config.ray {
        ray.check(problems);
    }
}

fn check_docker_hosts(config: &Config, docker: &DockerConfig, problems: &mut Problems) {
    if !docker.hosts.is_empty() && docker.hostfile.is_some() {
        problems.add("[docker] has both `hosts` and `hostfile`; remove one");
    }
    if !docker.spares.is_empty() && !config.is_remote() {
        problems.add("docker.spares needs docker.hosts or docker.hostfile");
    }
    if docker.tls.is_none() && docker.hosts_and_spares().any(|host| matches!(host.transport, Transport::Tls { .. })) {
        problems.add("a tcp host needs docker.tls, the folder with ca.pem, cert.pem and key.pem");
    }
    if config.node_count() != 1 && docker.network != "host" {
        problems.add("several nodes need docker.network = \"host\" to reach each other");
    }
    let mut seen = HashSet::new();
    if let Some(duplicate) = docker.hosts_and_spares().find(|host| !seen.insert(&host.name)) {
        problems.add(format!("the host {} is listed twice; remove one", duplicate.name));
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn what_cannot_work_is_refused() {
        let cases = [
            ("[docker]\nimage = 'i'\nhosts = ['a', 'me@a']", "listed twice"),
            ("[docker]\nimage = 'i'\nhosts = ['tcp://a']", "docker.tls"),
            ("[docker]\nimage = 'i'\n[slurm]", "only one of"),
            ("[slurm]\ntime = '10m'", "no time to train"),
            ("[slurm]\nsbatch_args = ['-N4']", "`-N4`"),
            ("[slurm]\nnodes = 0", "from 1 to"),
            ("[ray]\naddress = 'ray://head:10001'", "dashboard"),
        ];
        for (tables, cause) in cases {
            let error =
                crate::config::parse(&format!("name = 'n'\n[job]\nscript = 'a.py'\n{tables}"), &[]).unwrap_err();
            assert!(error.contains(cause), "{tables}: {error}");
        }
    }
}
