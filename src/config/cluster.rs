//! The keys that put a job on other machines: Docker hosts, `[slurm]` and `[ray]`.

use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Config, DockerConfig, HumanDuration, Scalar};

const MOST_NODES: u32 = 4096;
const DOCKER_TLS_PORT: u16 = 2376;

pub enum Backend<'a> {
    Here,
    Hosts(&'a DockerConfig),
    Slurm(&'a SlurmConfig),
    Ray(&'a RayConfig),
}

/// A machine with a Docker engine.
#[derive(Clone, Debug, PartialEq)]
pub struct Host {
    /// What the other nodes call it.
    pub name: String,
    pub route: Route,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Route {
    Ssh {
        user: Option<String>,
        port: Option<u16>,
    },
    Tls {
        port: u16,
    },
    /// One that somebody forwards here. The file has the node's name.
    Socket(PathBuf),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct SlurmConfig {
    pub nodes: u32,
    pub partition: Option<String>,
    pub time: Option<HumanDuration>,
    /// How long before the time limit the job is told to save.
    pub save_before: HumanDuration,
    pub sbatch_args: Vec<Scalar>,
    pub srun_args: Vec<Scalar>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct RayConfig {
    pub address: String,
    pub runtime_env: Option<PathBuf>,
    pub token_file: Option<PathBuf>,
    /// The least that must be up.
    pub nodes: Option<u32>,
    pub hostfile: Option<PathBuf>,
}

impl Default for SlurmConfig {
    fn default() -> Self {
        let save_before = HumanDuration(Duration::from_secs(600));
        Self { nodes: 1, partition: None, time: None, save_before, sbatch_args: Vec::new(), srun_args: Vec::new() }
    }
}

impl FromStr for Host {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let wrong =
            || format!("`{text}` is not a host; write it like \"node1\" or \"me@node1:22\", or as a tcp or unix URL");
        let (scheme, rest) = text.split_once("://").unwrap_or(("ssh", text));
        let (user, address) = rest.split_once('@').map_or((None, rest), |(user, address)| (Some(user), address));
        let (name, port) = match address.rsplit_once(':') {
            Some((name, port)) => (name, Some(port.parse().map_err(|_| wrong())?)),
            None => (address, None),
        };
        let (name, route) = match scheme {
            "ssh" => (name, Route::Ssh { user: user.map(str::to_owned), port }),
            "tcp" if user.is_none() => (name, Route::Tls { port: port.unwrap_or(DOCKER_TLS_PORT) }),
            "unix" if rest.starts_with('/') => {
                (rest.rsplit('/').next().unwrap_or(rest).trim_end_matches(".sock"), Route::Socket(rest.into()))
            }
            _ => return Err(wrong()),
        };
        // Anything else could be taken for an option of ssh's.
        let is_plain = |word: &str| {
            word.starts_with(|first: char| first.is_ascii_alphanumeric() || first == '_')
                && word.chars().all(|character| character.is_ascii_alphanumeric() || "._-".contains(character))
        };
        (is_plain(name) && user.is_none_or(is_plain)).then(|| Self { name: name.to_owned(), route }).ok_or_else(wrong)
    }
}

impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.route {
            Route::Ssh { user, port } => {
                let user = user.as_ref().map(|user| format!("{user}@")).unwrap_or_default();
                write!(f, "ssh://{user}{}{}", self.name, port.map(|port| format!(":{port}")).unwrap_or_default())
            }
            Route::Tls { port } => write!(f, "tcp://{}:{port}", self.name),
            Route::Socket(path) => write!(f, "unix://{}", path.display()),
        }
    }
}

/// Lines of `host slots=8`. Returns the hosts, and the fewest slots that any has.
pub fn read_hostfile(text: &str) -> Result<(Vec<Host>, Option<u32>), String> {
    let (mut hosts, mut fewest) = (Vec::new(), None::<u32>);
    for (number, line) in (1..).zip(text.lines()) {
        let line = line.split('#').next().unwrap_or_default().replace('=', " = ");
        let words: Vec<&str> = line.split_whitespace().collect();
        let Some((host, options)) = words.split_first() else { continue };
        hosts.push(host.parse().map_err(|why| format!("line {number}: {why}"))?);
        for option in options.chunks(3) {
            match (option, option.last().and_then(|count| count.parse::<u32>().ok())) {
                (["slots", "=", _], Some(slots @ 1..)) => {
                    fewest = Some(fewest.map_or(slots, |fewest| fewest.min(slots)))
                }
                (["max_slots" | "max-slots", "=", _], Some(_)) => {}
                _ => return Err(format!("line {number} is not like `node1 slots=8`")),
            }
        }
    }
    if hosts.is_empty() {
        Err("it lists no host; write one line like `node1 slots=8` for each".to_owned())
    } else {
        Ok((hosts, fewest))
    }
}

impl RayConfig {
    pub fn head(&self) -> &str {
        let address = self.address.split_once("://").map_or(self.address.as_str(), |(_, rest)| rest);
        address.split([':', '/']).next().unwrap_or(address)
    }
}

impl DockerConfig {
    pub fn hosts_and_spares(&self) -> impl Iterator<Item = &Host> {
        self.hosts.iter().chain(&self.spares)
    }
}

impl Config {
    pub fn place(&self) -> Backend<'_> {
        match (&self.slurm, &self.ray, &self.docker) {
            (Some(slurm), ..) => Backend::Slurm(slurm),
            (_, Some(ray), _) => Backend::Ray(ray),
            (.., Some(docker)) if !docker.hosts.is_empty() || docker.hostfile.is_some() => Backend::Hosts(docker),
            _ => Backend::Here,
        }
    }

    pub fn is_remote(&self) -> bool {
        !matches!(self.place(), Backend::Here)
    }

    pub fn node_count(&self) -> usize {
        match self.place() {
            Backend::Hosts(docker) => docker.hosts.len().max(1),
            Backend::Slurm(slurm) => slurm.nodes as usize,
            Backend::Here | Backend::Ray(_) => 1,
        }
    }

    /// As far as they are known before a launch. `None` for this machine.
    pub fn node_names(&self) -> Option<Vec<String>> {
        match self.place() {
            Backend::Here => None,
            Backend::Hosts(docker) => Some(docker.hosts.iter().map(|host| host.name.clone()).collect()),
            Backend::Slurm(slurm) => Some((0..slurm.nodes).map(|index| format!("node{index}")).collect()),
            Backend::Ray(ray) => Some(vec![ray.head().to_owned()]),
        }
    }

    /// For work that one node does: the given host, or else the first.
    pub fn on_one_node(&self, host: Option<&Host>) -> Self {
        let mut config = self.clone();
        config.slurm.iter_mut().for_each(|slurm| slurm.nodes = 1);
        if let Some(docker) = &mut config.docker {
            (docker.hosts, docker.spares) = (host.or(docker.hosts.first()).cloned().into_iter().collect(), Vec::new());
        }
        config
    }

    /// `text` is that of `docker.hostfile`.
    pub fn take_hostfile(&mut self, text: &str) -> Result<(), String> {
        let (hosts, slots) = read_hostfile(text)?;
        match (slots, self.job.nproc_per_node) {
            (Some(slots), Some(ranks)) if ranks > slots => {
                return Err(format!(
                    "a host has {slots} slots, and job.nproc_per_node is {ranks}; correct one of them"
                ));
            }
            (slots, ranks) => self.job.nproc_per_node = ranks.or(slots),
        }
        self.docker.iter_mut().for_each(|docker| (docker.hosts, docker.hostfile) = (hosts.clone(), None));
        problems(self).into_iter().next().map_or(Ok(()), Err)
    }
}

pub(super) fn problems(config: &Config) -> Vec<String> {
    let mut problems = Vec::new();
    let mut require = |holds: bool, problem: &str| problems.extend((!holds).then(|| problem.to_owned()));
    let tables = [config.docker.is_some(), config.slurm.is_some(), config.ray.is_some()];
    require(
        tables.iter().filter(|is_there| **is_there).count() <= 1,
        "only one of [docker], [slurm] and [ray] can say where the job runs; remove the others",
    );
    require((1..=MOST_NODES as usize).contains(&config.node_count()), "a job takes from 1 to 4096 nodes");
    if let Some(docker) = &config.docker {
        require(
            docker.hosts.is_empty() || docker.hostfile.is_none(),
            "[docker] has both `hosts` and `hostfile`; remove one",
        );
        require(docker.spares.is_empty() || config.is_remote(), "docker.spares needs docker.hosts or docker.hostfile");
        require(
            docker.tls.is_some() || !docker.hosts_and_spares().any(|host| matches!(host.route, Route::Tls { .. })),
            "a tcp host needs docker.tls, the folder with ca.pem, cert.pem and key.pem",
        );
        require(
            config.node_count() == 1 || docker.network == "host",
            "several nodes need docker.network = \"host\" to reach each other",
        );
        let mut names = std::collections::HashSet::new();
        if let Some(twice) = docker.hosts_and_spares().find(|host| !names.insert(&host.name)) {
            require(false, &format!("the host {} is listed twice; remove one", twice.name));
        }
    }
    if let Some(slurm) = &config.slurm {
        // Slurm may send the signal up to a minute early.
        let leaves_time = |time: HumanDuration| time.0 > slurm.save_before.0 + Duration::from_secs(60);
        require(
            slurm.time.is_none_or(leaves_time),
            "slurm.time leaves no time to train; raise it, or lower slurm.save_before",
        );
        require(slurm.save_before.0.as_secs() <= u16::MAX.into(), "slurm.save_before can be 18 hours at most");
        let is_ours = |word: &&Scalar| {
            let flag = word.0.split('=').next().unwrap_or_default();
            [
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
            ]
            .contains(&flag)
                || ["-J", "-N", "-n", "-a", "-W", "-M", "-t"].iter().any(|short| flag.starts_with(short))
        };
        if let Some(word) = slurm.sbatch_args.iter().chain(&slurm.srun_args).find(is_ours) {
            require(
                false,
                &format!(
                    "trainctl cannot run with `{}` among Slurm's options; remove it, and use the keys of [slurm] or SLURM_CLUSTERS",
                    word.0
                ),
            );
        }
    }
    if let Some(ray) = &config.ray {
        require(
            ["http://", "https://"].iter().any(|scheme| ray.address.starts_with(scheme))
                && !ray.address.contains('@')
                && !ray.head().is_empty(),
            "ray.address is the dashboard's, such as \"http://head:8265\"",
        );
    }
    problems
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_host_is_read_back_as_it_is_written() {
        for (text, name) in
            [("n1", "n1"), ("me@10.0.0.1:2222", "10.0.0.1"), ("tcp://n2", "n2"), ("unix:///run/n3.sock", "n3")]
        {
            let host: Host = text.parse().unwrap();
            assert_eq!((host.name.as_str(), host.to_string().parse()), (name, Ok(host.clone())));
        }
        for text in ["", "-oProxyCommand=x", "-l@n1", "a b", "n1:ssh", "http://n1", "tcp://me@n1", "unix://n1"] {
            assert!(text.parse::<Host>().is_err(), "{text}");
        }
    }

    #[test]
    fn a_hostfile_is_read_as_people_write_it() {
        let (hosts, slots) =
            read_hostfile("# rack 1\r\nn1 slots=8\r\n\r\n\tn2\tslots = 4 max_slots=8 # slow\nn3").unwrap();
        assert_eq!(
            (hosts.iter().map(|host| host.name.as_str()).collect::<Vec<_>>(), slots),
            (vec!["n1", "n2", "n3"], Some(4))
        );
        for (text, cause) in
            [("n1\nn2 slot=8", "line 2"), ("n1 slots=0", "line 1"), ("n1 n2", "line 1"), ("# none", "no host")]
        {
            assert!(read_hostfile(text).unwrap_err().contains(cause), "{text}");
        }
    }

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
