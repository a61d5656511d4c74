//! A private Docker engine, which a test may stop or kill without affecting other tests.

use std::path::PathBuf;
use std::process::Command;

use nix::sys::signal::Signal;

use super::*;

/// A `dockerd` and a `containerd` with their own socket and storage. Dropping it removes their containers and stops
/// both.
pub struct PrivateEngine {
    dir: PathBuf,
    daemon: Option<Running>,
    containerd: Option<Running>,
}

impl PrivateEngine {
    /// Starts the engine, builds the test image in it, and points the project's `DOCKER_HOST` at it.
    pub fn start(project: &mut Project) -> Self {
        let dir = project.dir.with_file_name("engine");
        std::fs::create_dir(&dir).unwrap();
        std::fs::write(dir.join("daemon.json"), "{}").unwrap();
        std::fs::write(dir.join("containerd.toml"), "version = 2\ndisabled_plugins = [\"io.containerd.grpc.v1.cri\"]")
            .unwrap();
        let mut containerd = Command::new("containerd");
        for (flag, name) in
            [("--config", "containerd.toml"), ("--root", "c-root"), ("--state", "c-state"), ("--address", "c.sock")]
        {
            containerd.arg(flag).arg(dir.join(name));
        }
        let mut engine = Self { containerd: Some(Running::spawn(containerd)), daemon: None, dir };
        eventually("containerd", || engine.dir.join("c.sock").exists().then_some(()));
        engine.resume();
        let mut make_image = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/rig/make-image"));
        assert!(make_image.arg(image()).env("DOCKER_HOST", engine.host()).output().unwrap().status.success());
        project.env.push(("DOCKER_HOST".to_owned(), engine.host()));
        engine
    }

    fn host(&self) -> String {
        format!("unix://{}/docker.sock", self.dir.display())
    }

    /// Starts `dockerd`, as after `stop` or `crash`, and waits until it answers.
    pub fn resume(&mut self) {
        let mut daemon = Command::new("dockerd");
        // The machine's own engine uses the same network, so this one must not reconfigure the network.
        daemon.args([
            "--bridge=none",
            "--iptables=false",
            "--ip-forward=false",
            "--ip-masq=false",
            "--storage-driver=vfs",
            "--host",
            &self.host(),
        ]);
        let paths = [
            ("--config-file", "daemon.json"),
            ("--data-root", "data"),
            ("--exec-root", "exec"),
            ("--pidfile", "pid"),
            ("--containerd", "c.sock"),
        ];
        for (flag, name) in paths {
            daemon.arg(flag).arg(self.dir.join(name));
        }
        self.daemon = Some(Running::spawn(daemon));
        eventually("the engine", || self.docker(&["ps"]).map(drop));
    }

    /// Stops `dockerd` cleanly with SIGTERM, and waits for it to exit.
    pub fn stop(&mut self) {
        let daemon = self.daemon.take().unwrap();
        send(daemon.pid(), Signal::SIGTERM);
        daemon.finish();
    }

    /// Kills `dockerd` with SIGKILL. `containerd` keeps running.
    pub fn crash(&mut self) {
        self.daemon = None;
    }

    /// Returns the ids of all containers, one on each line.
    pub fn containers(&self) -> String {
        self.docker(&["ps", "-aq"]).unwrap()
    }

    fn docker(&self, arguments: &[&str]) -> Option<String> {
        let output = Command::new("docker").args(["--host", &self.host()]).args(arguments).output().unwrap();
        output.status.success().then(|| String::from_utf8_lossy(&output.stdout).into_owned())
    }
}

impl Drop for PrivateEngine {
    fn drop(&mut self) {
        if self.daemon.is_none() {
            self.resume();
        }
        for container in self.docker(&["ps", "-aq"]).unwrap_or_default().lines() {
            self.docker(&["rm", "-f", container]);
        }
        self.stop();
        self.containerd = None;
        // The engine leaves the first of these mounted, and after a crash the second too. That would keep the folder from
        // being removed.
        let _ = Command::new("umount").args(["exec/netns/default", "data"].map(|name| self.dir.join(name))).output();
    }
}
