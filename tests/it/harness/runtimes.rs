//! The runtimes on which a test's job can run, and how each is set up.

use super::*;

/// Where a test's job runs.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Runtime {
    /// As a process on this machine.
    Process,
    /// In a container that trainctl creates.
    Docker,
    /// In a container that already exists.
    Exec,
    /// On two Docker hosts. The first is reached over SSH, and the second over TLS.
    Hosts,
    /// On two Slurm nodes.
    Slurm,
    /// On a Ray head node.
    Ray,
}

/// Turns functions that take a `Runtime` into one test for each runtime.
///
/// `on_each_runtime!(stops)` defines the tests `process::stops` and `docker::stops`. To choose the modules and
/// runtimes, write `on_each_runtime!([process: Process, slurm_as_root: Slurm] { stops })`.
macro_rules! on_each_runtime {
    ($($name:ident),* $(,)?) => {
        on_each_runtime!([process: Process, docker: Docker] { $($name),* });
    };
    ([$($module:ident: $runtime:ident),*] $names:tt) => {
        $(on_each_runtime!($module: $runtime, $names);)*
    };
    ($module:ident: $runtime:ident, { $($name:ident),* $(,)? }) => {
        mod $module {
            $(#[test] fn $name() { super::$name($crate::harness::Runtime::$runtime) })*
        }
    };
}
pub(crate) use on_each_runtime;

impl Runtime {
    /// Returns the number of nodes that a job has on this runtime.
    pub fn nodes(self) -> u32 {
        if matches!(self, Self::Hosts | Self::Slurm) { 2 } else { 1 }
    }
}

/// The name of the idle container that `Runtime::Exec` runs its job in. Dropping it removes the container.
pub struct IdleContainer(pub String);

impl Drop for IdleContainer {
    fn drop(&mut self) {
        let _ = Command::new("docker").args(["rm", "-f", &self.0]).output();
    }
}

impl Project {
    /// Starts the container or cluster that the runtime needs, and returns the config keys that select it.
    pub(super) fn set_up_the_runtime(&mut self) -> Table {
        let mut keys = match self.runtime {
            Runtime::Docker | Runtime::Hosts => {
                toml! { docker = { image = (image()), gpus = "none", mounts = ["/usr:ro"] } }
            }
            Runtime::Exec => {
                let name = format!("sleeper-{}", self.root.path().file_name().unwrap().display());
                self.idle_container = Some(IdleContainer(name.clone()));
                docker(&self.idle_container_arguments(&name).iter().map(String::as_str).collect::<Vec<_>>());
                toml! { docker = { container = name, gpus = "none" } }
            }
            _ => Table::new(),
        };
        if matches!(self.runtime, Runtime::Hosts | Runtime::Slurm | Runtime::Ray) {
            let (cluster, more) = Cluster::start(self);
            self.cluster = Some(cluster);
            merge(&mut keys, more);
        }
        keys
    }

    /// Returns the `docker` arguments that start an idle container with the project's folder mounted.
    pub fn idle_container_arguments(&self, name: &str) -> Vec<String> {
        let root = self.root.path().display();
        let line = format!(
            "run -d --name={name} --network=host --ipc=host -v /usr:/usr:ro -v {root}:{root} {} sleep infinity",
            image()
        );
        line.split(' ').map(str::to_owned).collect()
    }

    /// Returns the project's cluster. Panics if the runtime has none.
    pub fn cluster(&self) -> &Cluster {
        self.cluster.as_ref().unwrap()
    }
}

/// Returns the pids of the ranks in a status, as this machine numbers them. A simulated node has its own pid namespace,
/// so its ranks are found by their environment variables.
pub fn rank_pids(status: &Value) -> Vec<u64> {
    let here = nix::unistd::gethostname().unwrap();
    let find = |rank: &Value| {
        if rank["node"] == here.to_str().unwrap() {
            return rank["pid"].as_u64();
        }
        let attempt = Path::new(status["log_file"].as_str()?).ancestors().nth(2)?.file_name()?.to_str()?;
        let marks = [format!("TRAINCTL_ATTEMPT_ID={attempt}"), format!("RANK={}", rank["rank"])];
        let is_of_the_rank = |pid: &u64| {
            let variables = fs::read(format!("/proc/{pid}/environ")).unwrap_or_default();
            let has = |mark: &String| variables.split(|byte| *byte == 0).any(|variable| variable == mark.as_bytes());
            marks.iter().all(has) && command_line(*pid).contains("python")
        };
        all_processes()
            .filter(is_of_the_rank)
            .find(|pid| try_parent_of(*pid).is_some_and(|parent| !is_of_the_rank(&parent)))
    };
    status["ranks"].as_array().unwrap().iter().filter_map(find).collect()
}
