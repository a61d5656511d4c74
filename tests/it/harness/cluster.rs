//! Simulated clusters of Docker hosts, Slurm or Ray, in an isolated network namespace.
//!
//! The thread that starts a cluster moves into that namespace, so the commands that it runs can reach the cluster.

use std::fs::File;
use std::sync::Mutex;

use nix::sched::{CloneFlags, setns, unshare};

use super::*;

/// The addresses of the Docker hosts, by machine number. The third is a spare, which is not booted at first.
pub const HOSTS: [&str; 3] = ["10.0.0.1", "10.0.0.2", "10.0.0.3"];
/// The address of the Ray head's job API.
pub const RAY: &str = "http://127.0.0.1:8265";

/// A running cluster. Each machine is a set of namespaces that `tests/rig/boot` starts, and is numbered from 0.
pub struct Cluster {
    runtime: Runtime,
    machines: Mutex<[Option<Running>; HOSTS.len()]>,
    /// The folder that holds each machine's own files.
    pub dir: TempDir,
    /// The original network namespace, to which the thread returns when the cluster is dropped.
    outside: File,
}

fn rig(script: &str) -> Command {
    Command::new(Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/rig").join(script))
}

fn ip(line: &str) {
    assert!(Command::new("ip").args(line.split(' ')).status().unwrap().success(), "ip {line}");
}

impl Cluster {
    /// Boots a cluster for the project's runtime. Also returns the config keys that run the job on it.
    pub(super) fn start(project: &mut Project) -> (Self, Table) {
        let outside = File::open("/proc/thread-self/ns/net").unwrap();
        unshare(CloneFlags::CLONE_NEWNET).unwrap();
        ip("link set lo up");
        let dir = tempfile::Builder::new().prefix("trainctl-cluster-").tempdir().unwrap();
        fs::set_permissions(dir.path(), fs::Permissions::from_mode(0o755)).unwrap();
        let cluster = Self { runtime: project.runtime, machines: Mutex::default(), dir, outside };
        let keys = match project.runtime {
            Runtime::Hosts => {
                ip("link add switch type bridge");
                ip("address add 10.0.0.254/24 dev switch");
                ip("link set switch up");
                let client = project.dir.join("keys");
                assert!(rig("make-keys").arg(cluster.dir.path().join("keys")).arg(&client).status().unwrap().success());
                project.env.push(("PATH".to_owned(), format!("{}:/usr/bin:/bin", client.display())));
                cluster.boot(&[0, 1]);
                let hosts = vec![format!("root@{}", HOSTS[0]), format!("tcp://{}", HOSTS[1])];
                toml! { docker = { hosts = hosts, tls = "keys" } job.env.GLOO_SOCKET_IFNAME = "eth0" }
            }
            Runtime::Slurm => {
                cluster.boot(&[0]);
                project.env.push(("SLURM_CONF".to_owned(), cluster.home(0).join("slurm.conf").display().to_string()));
                toml! { slurm.nodes = 2 job.env.GLOO_SOCKET_IFNAME = "lo" }
            }
            _ => {
                cluster.boot(&[0]);
                // Whoever runs the tests may have a token of their own.
                project.env.push(("RAY_AUTH_TOKEN_PATH".to_owned(), "/dev/null".to_owned()));
                toml! { ray.address = RAY }
            }
        };
        (cluster, keys)
    }

    /// Returns the folder with one machine's state and console log.
    pub fn home(&self, machine: usize) -> PathBuf {
        self.dir.path().join(machine.to_string())
    }

    /// Boots these machines, and waits until they are ready.
    pub fn boot(&self, machines: &[usize]) {
        let kind = match self.runtime {
            Runtime::Hosts => "docker-host",
            Runtime::Slurm => "slurm",
            _ => "ray",
        };
        // Ray gives its own processes only 30 seconds to start, so heads must not compete for the CPU.
        static RAY_BOOTS: Mutex<()> = Mutex::new(());
        let _alone = (kind == "ray").then(|| RAY_BOOTS.lock());
        let mut running = self.machines.lock().unwrap();
        for &machine in machines {
            let mut boot = rig("boot");
            boot.arg(kind).arg(self.home(machine)).arg((machine + 1).to_string());
            running[machine] = Some(Running::spawn(boot));
        }
        for &machine in machines {
            eventually(kind, || {
                let console = || fs::read_to_string(self.home(machine).join("console.log")).unwrap_or_default();
                assert!(running[machine].as_mut().unwrap().is_running(), "{kind} did not boot: {}", console());
                fs::remove_file(self.home(machine).join("up")).ok()
            });
        }
    }

    /// Returns the pids of all processes on a machine.
    fn processes(&self, machine: usize) -> Vec<u64> {
        let Some(holder) = self.machines.lock().unwrap()[machine].as_ref().map(Running::pid) else { return Vec::new() };
        let is_below =
            |pid: &u64| std::iter::successors(Some(*pid), |pid| try_parent_of(*pid)).any(|pid| pid == holder);
        all_processes().filter(is_below).collect()
    }

    /// Kills every process on a machine, and waits until they have died.
    pub fn cut_the_power(&self, machine: usize) {
        let processes = self.processes(machine);
        self.machines.lock().unwrap()[machine] = None;
        eventually("the machine's end", || (!processes.iter().any(|pid| is_alive(*pid))).then_some(()));
    }

    /// Connects or disconnects a machine's network. The machine can still reach the shared folders.
    pub fn plug(&self, machine: usize, is_connected: bool) {
        ip(&format!("link set port{} {}", machine + 1, if is_connected { "up" } else { "down" }));
    }

    /// Simulates a machine that loses both the network and the shared folders, by disconnecting it and freezing its
    /// processes. Returns a function that undoes this.
    pub fn cut_off(&self, machine: usize) -> impl FnOnce() {
        self.plug(machine, false);
        let frozen = self.processes(machine);
        for pid in &frozen {
            send(*pid, Signal::SIGSTOP);
        }
        move || {
            for pid in &frozen {
                send(*pid, Signal::SIGCONT);
            }
            self.plug(machine, true);
        }
    }

    /// Runs `docker` against one machine's engine, even if it is disconnected, and returns stdout.
    #[track_caller]
    pub fn docker(&self, machine: usize, arguments: &[&str]) -> String {
        docker(&[&["--host", &format!("unix://{}/docker.sock", self.home(machine).display())], arguments].concat())
    }

    /// Runs a shell command line with the cluster's `SLURM_CONF`, asserts that it succeeds, and returns stdout.
    #[track_caller]
    pub fn slurm(&self, line: &str) -> String {
        let mut command = Command::new("sh");
        command.args(["-c", line]).current_dir(self.dir.path()).env("SLURM_CONF", self.home(0).join("slurm.conf"));
        Running::spawn(command).finish().exits(0).stdout.trim().to_owned()
    }

    /// Lists trainctl's containers on Docker hosts, or the pending and running jobs on Slurm.
    pub(super) fn leftovers(&self) -> Vec<String> {
        let is_on = |machine: &usize| self.machines.lock().unwrap()[*machine].is_some();
        let listed = (0..HOSTS.len()).filter(is_on).map(|machine| match self.runtime {
            Runtime::Hosts => {
                self.docker(machine, &["ps", "-a", "--filter=label=trainctl.runtime", "--format={{.Names}}"])
            }
            Runtime::Slurm => self.slurm("squeue --noheader --states=pending,running --format=%j"),
            _ => String::new(),
        });
        listed.filter(|names| !names.is_empty()).collect()
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        self.machines.clear_poison();
        for machine in 0..HOSTS.len() {
            self.cut_the_power(machine);
        }
        setns(&self.outside, CloneFlags::CLONE_NEWNET).unwrap();
    }
}
