//! A run in a temporary folder, driven through the command line.

mod checkpoints;
mod cluster;
mod data;
mod engine;
mod foreign;
mod gluster;
mod host;
mod killer;
mod mount;
mod mounted;
mod outages;
mod outcome;
mod runtimes;
mod server;
mod systemd;
mod transcript;
mod viewers;

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use nix::sys::signal::Signal;
use serde_json::Value;
use tempfile::TempDir;
use toml::{Table, toml};

pub use checkpoints::SmallDisk;
pub use cluster::{Cluster, HOSTS, RAY};
pub use engine::PrivateEngine;
pub use foreign::Foreign;
pub use gluster::Gluster;
pub use host::*;
pub use killer::Killer;
pub use mount::{FaultyMount, Habits};
pub use mounted::OnMount;
pub use outages::{Alerts, let_the_fault_last};
pub use outcome::{Outcome, Running};
use runtimes::Sleeper;
pub(crate) use runtimes::on_each_runtime;
pub use runtimes::{Runtime, rank_pids};
pub use server::Server;
pub use systemd::Systemd;
pub use transcript::{Transcript, filtered};
pub use viewers::Terminal;

pub struct Project {
    pub runtime: Runtime,
    pub dir: PathBuf,
    /// Who runs the commands, if not whoever runs the tests.
    user: Option<(u32, u32)>,
    pub env: Vec<(String, String)>,
    runtimes_keys: Table,
    cluster: Option<Cluster>,
    sleeper: Option<Sleeper>,
    mount: Option<(FaultyMount, OnMount)>,
    root: TempDir,
}

impl Project {
    /// Has no config yet.
    pub fn empty(runtime: Runtime, folder: &str) -> Self {
        let root = tempfile::Builder::new().prefix("trainctl-test-").tempdir().unwrap();
        fs::set_permissions(root.path(), fs::Permissions::from_mode(0o755)).unwrap();
        let dir = root.path().canonicalize().unwrap().join(folder);
        fs::create_dir_all(&dir).unwrap();
        let (user, env, runtimes_keys, cluster, sleeper, mount) = Default::default();
        let mut project = Self { runtime, dir, user, env, runtimes_keys, cluster, sleeper, mount, root };
        project.runtimes_keys = project.set_up_the_runtime();
        project
    }

    /// The scripted trainer as two ranks, with these options.
    pub fn scripted(runtime: Runtime, options: &[&str]) -> Self {
        Self::scripted_in(runtime, "run", options)
    }

    pub fn scripted_in(runtime: Runtime, folder: &str, options: &[&str]) -> Self {
        Self::empty(runtime, folder).with_the_scripted_trainer(options)
    }

    pub fn with_the_scripted_trainer(self, options: &[&str]) -> Self {
        self.copy_in("tests/scripted");
        let checkpoints = self.runtimes_keys.get("checkpoints").map_or("ckpt", |keys| keys["dir"].as_str().unwrap());
        let args: Vec<&str> = ["{{checkpoints.dir}}"].iter().chain(options).copied().collect();
        self.configure(toml! {
            name = "scripted"
            [job]
            script = "trainer.py"
            python = PLAIN_PYTHON
            nproc_per_node = (2 / self.runtime.nodes())
            args = args
            [checkpoints]
            dir = checkpoints
        });
        self
    }

    pub fn copy_in(&self, folder: &str) {
        let source = Path::new(env!("CARGO_MANIFEST_DIR")).join(folder).join(".");
        assert!(Command::new("cp").arg("-r").arg(source).arg(self.on_disk("")).status().unwrap().success());
    }

    /// Merges keys into `trainctl.toml`.
    pub fn configure(&self, changes: Table) -> &Self {
        let mut config: Table = self.read("trainctl.toml").parse().unwrap();
        if config.is_empty() {
            config.clone_from(&self.runtimes_keys);
        }
        // Most tests look at how one attempt ends. Those of recovery turn restarts on.
        config.entry("restart").or_insert_with(|| toml! { max_without_progress = 0 }.into());
        merge(&mut config, changes);
        // A job has one or the other.
        if let Some(job) = config["job"].as_table_mut().filter(|job| job.contains_key("command")) {
            job.remove("script");
        }
        self.write("trainctl.toml", config.to_string());
        self
    }

    /// Runs the job from a bash script. `$TORCHRUN` in it stands for torchrun's line, up to the job's arguments.
    pub fn wrap(&self, script: &str) -> &Self {
        let config: Table = self.read("trainctl.toml").parse().unwrap();
        let (python, job) = (config["job"]["python"].as_str().unwrap(), config["job"]["script"].as_str().unwrap());
        let options =
            if self.runtime.nodes() == 1 { " --standalone --local-addr=127.0.0.1 --nproc-per-node=2" } else { "" };
        let torchrun = format!("{python} -m torch.distributed.run{options}");
        self.write("launch.sh", script.replace("$TORCHRUN", &torchrun).replace("$JOB", job));
        self.configure(toml! { [job] command = ["bash", "launch.sh"] })
    }

    /// Hands the folder to a user who is not root, and whose only privilege is the docker group.
    pub fn owned_by_non_root(mut self) -> Self {
        if nix::unistd::geteuid().is_root() {
            // ssh and Slurm want a user who has a name.
            let (uid, gid) = (if self.cluster.is_some() { 65_534 } else { 54_321 }, docker_group());
            fs::copy(env!("CARGO_BIN_EXE_trainctl"), self.root.path().join("trainctl")).unwrap();
            assert!(
                Command::new("chown").args(["-R", &format!("{uid}:{gid}")]).arg(&self.dir).status().unwrap().success()
            );
            self.env.extend([
                ("HOME".to_owned(), self.dir.display().to_string()),
                ("USER".to_owned(), "member".to_owned()),
            ]);
            self.user = Some((uid, gid));
        }
        self
    }

    /// Puts a shell script of that name first on `PATH`.
    pub fn script_a_tool(&mut self, name: &str, script: &str) {
        self.write(&format!("bin/{name}"), format!("#!/bin/sh\n{script}\n"));
        fs::set_permissions(self.dir.join("bin").join(name), fs::Permissions::from_mode(0o755)).unwrap();
        self.env.push(("PATH".to_owned(), format!("{}/bin:/usr/bin:/bin", self.dir.display())));
    }

    pub fn binary(&self) -> PathBuf {
        Some(self.root.path().join("trainctl"))
            .filter(|copy| copy.exists())
            .unwrap_or_else(|| env!("CARGO_BIN_EXE_trainctl").into())
    }

    /// A program as the project's user would run it, in its folder.
    pub fn shell(&self, program: impl AsRef<std::ffi::OsStr>) -> Command {
        let mut command = Command::new(program);
        command.current_dir(&self.dir).env_remove("TRAINCTL_CONFIG").envs(self.env.clone()).stdin(Stdio::null());
        if let Some((uid, gid)) = self.user {
            command.uid(uid).gid(gid);
        }
        command
    }

    pub fn command(&self, line: &str) -> Command {
        let mut command = self.shell(self.binary());
        command.args(line.split(' '));
        command
    }

    pub fn spawn(&self, line: &str) -> Running {
        Running::spawn(self.command(line))
    }

    pub fn run(&self, line: &str) -> Outcome {
        self.spawn(line).finish()
    }

    #[track_caller]
    pub fn ok(&self, line: &str) -> Outcome {
        self.run(line).exits(0)
    }

    pub fn status(&self) -> Value {
        self.ok("status --json").json()
    }

    /// Returns the first status for which `reached` holds.
    #[track_caller]
    pub fn until(&self, what: &str, reached: impl Fn(&Value) -> bool) -> Value {
        eventually(what, || {
            let status = self.status();
            let holds = reached(&status);
            assert!(holds || status["state"] != "failed", "the run failed before {what}");
            holds.then_some(status)
        })
    }

    #[track_caller]
    pub fn until_state(&self, state: &str) -> Value {
        self.until(state, |status| status["state"] == state)
    }

    /// Training, past `step`, and with both ranks known.
    #[track_caller]
    pub fn until_step(&self, step: u64) -> Value {
        self.until(&format!("step {step}"), |status| {
            status["state"] == "training" && status["step"].as_u64() >= Some(step) && rank_pids(status).len() == 2
        })
    }

    #[track_caller]
    pub fn until_attempt(&self, attempt: u64) -> Value {
        self.until(&format!("attempt {attempt}"), |status| {
            status["attempt"] == attempt && status["state"] == "training" && rank_pids(status).len() == 2
        })
    }

    pub fn restart_at_once(&self) -> &Self {
        self.configure(toml! { restart = { max_without_progress = 3, backoff = "100ms" } })
    }

    #[track_caller]
    pub fn start_training(&self) -> Value {
        self.ok("start");
        self.until_step(3)
    }

    pub fn events(&self, name: &str) -> Vec<Value> {
        self.ok("events --json")
            .json()
            .as_array()
            .unwrap()
            .iter()
            .filter(|event| event["event"] == name)
            .cloned()
            .collect()
    }

    #[track_caller]
    pub fn until_event(&self, name: &str, count: usize) -> Value {
        eventually(name, || self.events(name).get(count - 1).cloned())
    }

    pub fn kill_supervisor(&self) {
        let pid =
            self.until("a supervisor", |status| status["supervisor_pid"].is_u64())["supervisor_pid"].as_u64().unwrap();
        send(pid, Signal::SIGKILL);
        eventually("the supervisor's death", || (!is_alive(pid)).then_some(()));
    }

    /// The first attempt must go on in the same state, with the same ranks.
    #[track_caller]
    pub fn kill_supervisor_and_adopt(&self, state: &str, ranks: &[u64]) {
        self.kill_supervisor();
        let orphaned = self.status();
        assert!(orphaned["state"] == state && orphaned["supervisor_pid"].is_null(), "{orphaned}");
        self.ok("start").says("Adopted");
        let status = self.status();
        assert!(rank_pids(&status) == ranks && status["state"] == state && status["attempt"] == 1, "{status}");
    }

    /// Asks for a stop, and dies with its terminal before the stop is over.
    pub fn abandon_a_stop(&self) {
        let signals = self.events("signalled").len();
        let stop = self.spawn("graceful-stop");
        self.until_event("signalled", signals + 1);
        send(stop.pid(), Signal::SIGHUP);
        assert_eq!(stop.finish().code, None);
    }

    pub fn read(&self, file: &str) -> String {
        String::from_utf8_lossy(&fs::read(self.on_disk(file)).unwrap_or_default()).into_owned()
    }

    pub fn lines(&self, file: &str) -> Vec<String> {
        self.read(file).lines().map(str::to_owned).collect()
    }

    pub fn write(&self, file: &str, content: impl AsRef<[u8]>) {
        let path = self.on_disk(file);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        let staged = self.on_disk(".staged");
        fs::write(&staged, content).unwrap();
        if let Some((uid, gid)) = self.user {
            std::os::unix::fs::chown(&staged, Some(uid), Some(gid)).unwrap();
        }
        fs::rename(staged, path).unwrap();
    }

    /// The files that match, of which there must be some.
    #[track_caller]
    pub fn glob(&self, pattern: &str) -> Vec<PathBuf> {
        let folder = self.folder_of(pattern, |mount| &mount.disk);
        let found = glob::glob(&format!("{}/{pattern}", glob::Pattern::escape(folder.to_str().unwrap()))).unwrap();
        let files: Vec<PathBuf> = found.flatten().filter(|path| path.is_file()).collect();
        assert!(!files.is_empty(), "nothing matches {pattern}");
        files
    }

    pub fn exists(&self, file: &str) -> bool {
        self.on_disk(file).exists()
    }

    pub fn remove(&self, file: &str) {
        fs::remove_file(self.on_disk(file)).unwrap();
    }

    /// Has the scripted trainer wait at a point.
    pub fn hold(&self, point: &str) {
        self.write(&format!("hold-{point}"), "");
    }

    pub fn until_held(&self, point: &str) {
        eventually(point, || self.lines("held").contains(&point.to_owned()).then_some(()));
    }

    pub fn release(&self, point: &str) {
        self.remove(&format!("hold-{point}"));
    }

    /// The last step that the scripted trainer really trained, whatever it logged.
    pub fn trained(&self) -> u64 {
        self.lines("trained").last().map_or(0, |step| step.parse().unwrap())
    }

    /// Every process that is in the project's folder or names it: shims, jobs and supervisors.
    pub fn processes(&self) -> Vec<u64> {
        processes_in(self.root.path())
    }

    pub fn containers(&self) -> Vec<String> {
        if self.runtime != Runtime::Docker {
            return Vec::new();
        }
        let all = docker(&["ps", "-a", "--format", "{{.Names}} {{.Label \"trainctl.runtime\"}}"]);
        all.lines()
            .filter(|line| line.contains(self.root.path().to_str().unwrap()))
            .map(|line| line.split(' ').next().unwrap().to_owned())
            .collect()
    }

    #[track_caller]
    pub fn assert_nothing_left(&self) {
        // One that is on its way out has no command line.
        let may_be_the_supervisor = |line: &String| {
            line.is_empty() || ["trainctl supervise", "trainctl start"].iter().any(|start| line.contains(start))
        };
        let is_the_users = |sleeper: &Sleeper| docker(&["inspect", "-f", "{{.State.Running}}", &sleeper.0]) == "true";
        assert!(self.sleeper.as_ref().is_none_or(is_the_users));
        assert_eq!(self.cluster.as_ref().map(Cluster::leftovers).unwrap_or_default(), Vec::<String>::new());
        let left: Vec<String> =
            self.processes().into_iter().map(command_line).filter(|line| !may_be_the_supervisor(line)).collect();
        assert_eq!((left, self.containers()), (Vec::new(), Vec::new()));
        eventually("the supervisor's exit", || self.processes().is_empty().then_some(()));
        assert!(!self.exists(".runtime/active_training.txt") && !self.exists("ckpt.trainctl/owner.json"));
    }
}

impl Drop for Project {
    #[expect(clippy::print_stderr, reason = "the test runner shows it with the failure")]
    fn drop(&mut self) {
        self.mount.iter().for_each(|(mount, _)| mount.heal());
        if std::thread::panicking() {
            for line in ["status", "events", "logs -n 12"] {
                let said = self
                    .command(line)
                    .output()
                    .map(|output| [output.stdout, output.stderr].concat())
                    .unwrap_or_default();
                eprintln!("--- trainctl {line}\n{}", String::from_utf8_lossy(&said[said.len().saturating_sub(5000)..]));
            }
        }
        self.processes().into_iter().for_each(|pid| send(pid, Signal::SIGKILL));
        for container in self.containers() {
            let _ = Command::new("docker").args(["rm", "-f", &container]).output();
        }
        self.make_the_host_forget();
        // A container's root may have left files that this user cannot delete.
        if matches!(self.runtime, Runtime::Docker | Runtime::Exec) && !nix::unistd::geteuid().is_root() {
            let mount = format!("{}:/left", self.root.path().display());
            let _ = Command::new("docker")
                .args([
                    "run",
                    "--rm",
                    "--network=none",
                    "-v",
                    "/usr:/usr:ro",
                    "-v",
                    &mount,
                    &image(),
                    "chmod",
                    "-R",
                    "a+rwX",
                    "/left",
                ])
                .output();
        }
    }
}

fn merge(into: &mut Table, changes: Table) {
    for (key, value) in changes {
        match (into.get_mut(&key), value) {
            (Some(toml::Value::Table(into)), toml::Value::Table(changes)) => merge(into, changes),
            (_, value) => drop(into.insert(key, value)),
        }
    }
}

/// Checks a `saved` receipt against the tracker on disk, and returns its step.
#[track_caller]
pub fn saved_step(project: &Project, receipt: &Value) -> u64 {
    assert_eq!(receipt["outcome"], "saved", "{receipt}");
    let step = receipt["step"].as_u64().unwrap();
    assert_eq!(
        receipt["checkpoint"],
        project.path("ckpt").canonicalize().unwrap().join(format!("iter_{step:07}")).to_str().unwrap()
    );
    assert_eq!(project.read("ckpt/latest_checkpointed_iteration.txt"), step.to_string());
    step
}
