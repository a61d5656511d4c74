//! Reaches Docker's API on another host through the user's own `ssh`, as the `docker` command does.
//!
//! Each connection is an `ssh` process that runs `docker system dial-stdio`. It ends when its input closes, so a
//! supervisor that is killed leaves none behind.

use std::fs::File;
use std::future::{Ready, ready};
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixStream;
use std::process::Command;
use std::sync::Arc;
use std::task::{Context, Poll};

use bollard::errors::Error as ApiError;
use hyper_util::client::legacy::Client;
use hyper_util::rt::{TokioExecutor, TokioIo};

use crate::sys::raw;

/// With these, ssh never prompts, and gives up on a silent host within about 15 seconds.
const OPTIONS: [&str; 4] = ["BatchMode=yes", "ConnectTimeout=10", "ServerAliveInterval=5", "ServerAliveCountMax=3"];

/// Opens connections to one host's engine, for hyper's HTTP client.
#[derive(Clone)]
pub struct SshTransport {
    /// ssh's arguments for the user, the port and the host.
    destination: Vec<String>,
    /// A temporary file that gets the error output of every ssh process.
    stderr: Arc<File>,
}

impl SshTransport {
    pub fn new(host: &str, user: Option<&str>, port: Option<u16>) -> io::Result<Self> {
        let mut destination = Vec::new();
        if let Some(user) = user {
            destination.push(format!("-l{user}"));
        }
        if let Some(port) = port {
            destination.push(format!("-p{port}"));
        }
        destination.extend(["--".to_owned(), host.to_owned()]);
        Ok(Self { destination, stderr: Arc::new(tempfile::tempfile()?) })
    }

    /// Makes a Docker client that sends its requests through this transport.
    pub fn client(&self, timeout_seconds: u64) -> Result<bollard::Docker, ApiError> {
        let client = Client::builder(TokioExecutor::new()).build(self.clone());
        let send = move |request: bollard::BollardRequest| {
            let response = client.request(request);
            Box::pin(async move { Ok(response.await?) })
        };
        bollard::Docker::connect_with_custom_transport(
            send,
            Some("http://docker"),
            timeout_seconds,
            bollard::API_DEFAULT_VERSION,
        )
    }

    /// The last line of error output from `ssh`, or from the `docker` command on the other host.
    pub fn last_error(&self) -> Option<String> {
        let mut tail = [0; 2000];
        let offset = self.stderr.metadata().ok()?.len().saturating_sub(tail.len() as u64);
        let length = self.stderr.read_at(&mut tail, offset).ok()?;
        String::from_utf8_lossy(&tail[..length])
            .lines()
            .map(|line| line.trim().trim_end_matches('.'))
            .rfind(|line| !line.is_empty())
            .map(str::to_owned)
    }

    /// Starts `ssh`, and returns a socket that is connected to its input and output.
    fn dial(&self) -> io::Result<tokio::net::UnixStream> {
        let (our_end, ssh_end) = UnixStream::pair()?;
        let mut ssh = Command::new("ssh");
        ssh.arg("-T")
            .args(OPTIONS.map(|option| format!("-o{option}")))
            .args(&self.destination)
            .arg("docker system dial-stdio");
        ssh.stdin(OwnedFd::from(ssh_end.try_clone()?)).stdout(OwnedFd::from(ssh_end)).stderr(self.stderr.try_clone()?);
        let spawned = raw::start_clean(&mut ssh).spawn();
        let mut child = spawned.map_err(|error| io::Error::other(format!("cannot run ssh: {error}")))?;
        // This only reaps the process.
        std::thread::spawn(move || child.wait());
        our_end.set_nonblocking(true)?;
        tokio::net::UnixStream::from_std(our_end)
    }
}

impl tower_service::Service<hyper::Uri> for SshTransport {
    type Response = TokioIo<tokio::net::UnixStream>;
    type Error = io::Error;
    type Future = Ready<io::Result<Self::Response>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, _: hyper::Uri) -> Self::Future {
        ready(self.dial().map(TokioIo::new))
    }
}
