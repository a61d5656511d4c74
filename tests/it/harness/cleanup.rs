//! Finding the processes and containers of a project, and removing them when the test ends.

use super::*;

impl Project {
    /// Returns the pids of the project's supervisors, shims and jobs: all processes that work in its temporary folder
    /// or have that folder in their command line.
    pub fn processes(&self) -> Vec<u64> {
        processes_in(self.root.path())
    }

    /// Returns the names of the containers that trainctl created for this project. It is empty except for
    /// `Runtime::Docker`.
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

    /// Asserts that the run has left no process, container, cluster job, `active_training.txt` or owner record. Only
    /// the supervisor gets time to exit. The existing container of `Runtime::Exec` must still be running.
    #[track_caller]
    pub fn assert_nothing_left(&self) {
        // A process that is exiting has an empty command line.
        let may_be_the_supervisor = |line: &String| {
            line.is_empty() || ["trainctl supervise", "trainctl start"].iter().any(|start| line.contains(start))
        };
        let is_running = |idle_container: &IdleContainer| {
            docker(&["inspect", "-f", "{{.State.Running}}", &idle_container.0]) == "true"
        };
        assert!(self.idle_container.as_ref().is_none_or(is_running));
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
        if let Some((mount, _)) = &self.mount {
            mount.heal();
        }
        if std::thread::panicking() {
            for line in ["status", "events", "logs -n 12"] {
                let printed = self
                    .command(line)
                    .output()
                    .map(|output| [output.stdout, output.stderr].concat())
                    .unwrap_or_default();
                eprintln!(
                    "--- trainctl {line}\n{}",
                    String::from_utf8_lossy(&printed[printed.len().saturating_sub(5000)..])
                );
            }
        }
        for pid in self.processes() {
            send(pid, Signal::SIGKILL);
        }
        for container in self.containers() {
            let _ = Command::new("docker").args(["rm", "-f", &container]).output();
        }
        self.remove_host_records();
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
