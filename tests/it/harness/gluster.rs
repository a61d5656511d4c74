//! A real GlusterFS volume with one brick, on loopback. It runs without `glusterd`, so all its state is in one folder.

use std::fs;
use std::net::{TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::process::Command;

use super::mount::unmount_lazily;
use super::{PLAIN_PYTHON, Running, eventually};

const VOLUME_ID: &str = "6b1f0c1e-5d0a-4c57-9a43-2f6a3b8d7e10";

/// A GlusterFS server and a client that has mounted it. Drop it before the folder that contains its mount point.
pub struct Gluster {
    point: PathBuf,
    port: u16,
    server: Option<Running>,
    client: Option<Running>,
    state: tempfile::TempDir,
}

/// Builds a volume file. Each translator, given by its type and options, is stacked on the previous one. The second to
/// last is named `brick`.
fn graph(translators: &[(&str, &[&str])]) -> String {
    let name = |level: usize| if level + 2 == translators.len() { "brick".to_owned() } else { format!("level{level}") };
    let volume = |(level, (kind, options)): (usize, &(&str, &[&str]))| {
        let options: String = options.iter().map(|option| format!("option {option}\n")).collect();
        let below = level.checked_sub(1).map(|below| format!("subvolumes {}\n", name(below))).unwrap_or_default();
        format!("volume {}\ntype {kind}\n{options}{below}end-volume\n", name(level))
    };
    translators.iter().enumerate().map(volume).collect()
}

impl Gluster {
    /// Creates a volume, starts its server, and mounts it at `point`.
    pub fn mount(point: &Path) -> Self {
        let state = tempfile::Builder::new().prefix("trainctl-gluster-").tempdir().unwrap();
        let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
        let mut gluster = Self { point: point.to_owned(), port, server: None, client: None, state };
        gluster.make_the_volume();
        gluster.start_the_server();
        fs::create_dir_all(point).unwrap();
        let mut client = gluster.program("glusterfs", "client");
        // Mount through a link, since `Project::processes` claims any process that names the project's folder.
        std::os::unix::fs::symlink(point, gluster.state.path().join("point")).unwrap();
        client.arg(gluster.state.path().join("point"));
        gluster.client = Some(Running::spawn(client));
        let entry = format!(" {} fuse.glusterfs ", point.display());
        eventually("the mount", || {
            (fs::read_to_string("/proc/mounts").unwrap().contains(&entry) && fs::read_dir(point).is_ok()).then_some(())
        });
        gluster
    }

    fn make_the_volume(&self) {
        fs::create_dir(self.brick()).unwrap();
        let mark = "import os, sys, uuid; \
                    os.setxattr(sys.argv[1], 'trusted.glusterfs.volume-id', uuid.UUID(sys.argv[2]).bytes)";
        let marked = Command::new(PLAIN_PYTHON).args(["-c", mark]).arg(self.brick()).arg(VOLUME_ID).status();
        assert!(marked.unwrap().success());
        let (tcp, ipv4) = ("transport-type tcp", "transport.address-family inet");
        let (directory, id) = (format!("directory {}", self.brick().display()), format!("volume-id {VOLUME_ID}"));
        let (listen, remote) =
            (format!("transport.socket.listen-port {}", self.port), format!("remote-port {}", self.port));
        let (bind, allow) = ("transport.socket.bind-address 127.0.0.1", "auth.addr.brick.allow 127.0.0.1");
        let server = graph(&[
            ("storage/posix", &[&directory, &id, "reserve 0"]),
            ("features/locks", &[]),
            ("performance/io-threads", &[]),
            ("protocol/server", &[tcp, ipv4, bind, &listen, allow, "rpc-auth-allow-insecure on"]),
        ]);
        let client = graph(&[
            ("protocol/client", &[tcp, ipv4, "remote-host 127.0.0.1", &remote, "remote-subvolume brick"]),
            ("performance/write-behind", &[]),
            ("performance/open-behind", &[]),
            ("performance/quick-read", &[]),
            ("performance/md-cache", &[]),
        ]);
        fs::write(self.state.path().join("server.vol"), server).unwrap();
        fs::write(self.state.path().join("client.vol"), client).unwrap();
    }

    fn program(&self, program: &str, side: &str) -> Command {
        let file = |extension| self.state.path().join(side).with_extension(extension);
        let mut command = Command::new(program);
        command.current_dir("/").arg("--no-daemon").arg("-f").arg(file("vol")).arg("-l").arg(file("log"));
        command
    }

    /// Returns the folder in which the server stores the files.
    pub fn brick(&self) -> PathBuf {
        self.state.path().join("brick")
    }

    /// Starts the server, and waits until it accepts connections.
    pub fn start_the_server(&mut self) {
        self.server = Some(Running::spawn(self.program("glusterfsd", "server")));
        eventually("the brick's port", || TcpStream::connect(("127.0.0.1", self.port)).ok());
    }

    /// Returns the pid of the running server.
    pub fn server_pid(&self) -> u64 {
        self.server.as_ref().unwrap().pid()
    }

    /// Kills the server with SIGKILL. The volume stays mounted.
    pub fn kill_the_server(&mut self) {
        self.server = None;
    }
}

impl Drop for Gluster {
    fn drop(&mut self) {
        unmount_lazily(&self.point);
    }
}
