//! A blocking client for the parts of Docker's API that trainctl uses. Its errors say what the user should correct.
//!
//! Never use the archive API (`docker cp`) here. It mounts a container's volumes below its root folder. If a `--rm`
//! container exits at that moment, its removal descends into those volumes and deletes the user's data.

use std::collections::HashMap;
use std::io::Write;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use bollard::errors::Error as ApiError;
use bollard::exec::{CreateExecOptions, StartExecOptions, StartExecResults};
use bollard::models::{ContainerCreateBody, ContainerInspectResponse, ContainerStateStatusEnum, ImageConfig};
use bollard::query_parameters::{CreateContainerOptions, ListContainersOptions, LogsOptions, RemoveContainerOptions};
use futures_util::{StreamExt, TryStreamExt};
use tokio::io::AsyncWriteExt;
use tokio::time::timeout;

use super::ssh::SshTransport;
use crate::config::{Host, Transport};
use crate::domain::run::Exit;

/// The limit for any request. It is long because creating a container from a large image on a busy disk is slow.
const REQUEST_TIMEOUT_SECONDS: u64 = 300;
/// The limit for connecting, for reading a container's state, and for a short command in a container.
const QUERY_TIMEOUT: Duration = Duration::from_secs(20);

const NOT_FOUND: u16 = 404;
const CONFLICT: u16 = 409;

#[derive(Debug, thiserror::Error)]
#[error("cannot reach Docker at {host}: {cause}; {fix}")]
struct Unreachable {
    host: String,
    cause: String,
    fix: &'static str,
}

/// Whether `error` means that the engine did not answer, as opposed to refusing a request.
pub fn is_unreachable(error: &anyhow::Error) -> bool {
    error.is::<Unreachable>()
}

/// Where an engine is, with what is needed to explain a failure to reach it.
struct Endpoint {
    host: String,
    /// The advice for an engine on another host. For a local socket, the advice depends on the error.
    fix: Option<&'static str>,
    ssh: Option<SshTransport>,
}

impl Endpoint {
    fn unreachable(&self, error: ApiError) -> anyhow::Error {
        // What ssh printed says more than the broken connection that follows from it.
        let ssh_error = self.ssh.as_ref().and_then(SshTransport::last_error);
        let cause = ssh_error.unwrap_or_else(|| anyhow::Error::new(error).root_cause().to_string());
        let fix = match self.fix {
            Some(fix) => fix,
            None if cause.contains("ermission denied") => {
                "join the docker group (`sudo usermod -aG docker $USER`) and log in again"
            }
            None => "start it (`sudo systemctl start docker`), or correct DOCKER_HOST",
        };
        Unreachable { host: self.host.clone(), cause, fix }.into()
    }
}

/// A container's state, according to the engine.
pub struct ContainerState {
    pub is_running: bool,
    /// False if the container was created and never started.
    pub has_started: bool,
    /// The host's pid of the container's first process, or 0.
    pub pid: u32,
    exit_code: Option<i32>,
}

impl ContainerState {
    /// How the container ended.
    pub fn exit(&self) -> Exit {
        match self.exit_code {
            // Docker reports a signal as 128 plus its number. This one is SIGKILL.
            Some(137) => Exit { signal: Some(9), ..Exit::default() },
            // An engine reports this for a container that ended while the engine was down, so the real code is unknown.
            Some(255) => Exit::default(),
            code => Exit { code, ..Exit::default() },
        }
    }
}

/// A container that [`Engine::containers_with_label`] has found.
pub struct LabelledContainer {
    pub id: String,
    /// This is also true if it is paused or restarting.
    pub is_running: bool,
}

/// An image that an engine has.
pub struct Image {
    pub id: String,
    pub config: ImageConfig,
}

/// A connection to one Docker engine.
pub struct Engine {
    endpoint: Endpoint,
    pub(super) api: bollard::Docker,
    pub(super) tokio: tokio::runtime::Runtime,
}

impl Engine {
    /// Connects to an engine on this machine. `socket` is a `unix://` address.
    pub fn connect(socket: &str) -> Result<Self> {
        Self::open(Endpoint { host: socket.to_owned(), fix: None, ssh: None }, || {
            bollard::Docker::connect_with_unix(socket, REQUEST_TIMEOUT_SECONDS, bollard::API_DEFAULT_VERSION)
        })
    }

    /// Connects to one of `docker.hosts`. `tls_dir` is the folder with the certificates for a host that uses TLS.
    pub fn connect_to_host(host: &Host, tls_dir: Option<&Path>) -> Result<Self> {
        match &host.transport {
            Transport::Socket(_) => Self::connect(&host.to_string()),
            Transport::Ssh { user, port } => {
                let ssh = SshTransport::new(&host.name, user.as_deref(), *port)?;
                let fix = "check that the host is up, and that `ssh HOST docker ps` works with no prompt";
                let endpoint = Endpoint { host: host.to_string(), fix: Some(fix), ssh: Some(ssh.clone()) };
                Self::open(endpoint, || ssh.client(REQUEST_TIMEOUT_SECONDS))
            }
            Transport::Tls { .. } => Self::connect_with_tls(&host.to_string(), tls_dir.unwrap_or(Path::new(""))),
        }
    }

    fn connect_with_tls(address: &str, tls_dir: &Path) -> Result<Self> {
        let [key, cert, ca] = ["key.pem", "cert.pem", "ca.pem"].map(|name| tls_dir.join(name));
        for file in [&key, &cert, &ca] {
            std::fs::File::open(file).with_context(|| format!("cannot read {}; correct docker.tls", file.display()))?;
        }
        let fix = "check that the host is up, and the certificates in docker.tls";
        Self::open(Endpoint { host: address.to_owned(), fix: Some(fix), ssh: None }, || {
            let version = bollard::API_DEFAULT_VERSION;
            bollard::Docker::connect_with_ssl(address, &key, &cert, &ca, REQUEST_TIMEOUT_SECONDS, version)
        })
    }

    /// Negotiates the API version, which also shows that the engine answers.
    fn open(endpoint: Endpoint, make_client: impl FnOnce() -> Result<bollard::Docker, ApiError>) -> Result<Self> {
        let tokio = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let negotiate = async {
            let negotiated = timeout(QUERY_TIMEOUT, make_client()?.negotiate_version()).await;
            negotiated.unwrap_or(Err(ApiError::RequestTimeoutError))
        };
        let api = tokio.block_on(negotiate).map_err(|error| endpoint.unreachable(error))?;
        let api = api.with_request_modifier(|mut request| {
            // bollard encodes the registry login in standard base64, and Docker ignores one that is not URL-safe.
            if let Some(login) = request.headers_mut().get_mut("x-registry-auth")
                && let Ok(url_safe) = login.to_str().unwrap_or_default().replace('+', "-").replace('/', "_").parse()
            {
                *login = url_safe;
            }
            request
        });
        Ok(Self { endpoint, api, tokio })
    }

    /// Turns one of bollard's errors into a message for the user.
    pub(super) fn explain(&self, error: ApiError) -> anyhow::Error {
        match error {
            ApiError::DockerResponseServerError { message, .. } | ApiError::DockerStreamError { error: message } => {
                anyhow::anyhow!("Docker says: {}", message.trim())
            }
            ApiError::JsonDataError { .. } | ApiError::JsonSerdeError { .. } => {
                anyhow::anyhow!("cannot read Docker's answer: {error}")
            }
            other => self.endpoint.unreachable(other),
        }
    }

    fn call<T>(&self, call: impl Future<Output = Result<T, ApiError>>) -> Result<T> {
        self.tokio.block_on(call).map_err(|error| self.explain(error))
    }

    /// Like [`Self::call`], but returns `None` if Docker answers with one of the HTTP `statuses`.
    fn call_allowing<T>(&self, statuses: &[u16], call: impl Future<Output = Result<T, ApiError>>) -> Result<Option<T>> {
        match self.tokio.block_on(call) {
            Ok(answer) => Ok(Some(answer)),
            Err(ApiError::DockerResponseServerError { status_code, .. }) if statuses.contains(&status_code) => Ok(None),
            Err(error) => Err(self.explain(error)),
        }
    }

    /// The image with this name or id, or `None` if the engine does not have it.
    pub fn image(&self, name: &str) -> Result<Option<Image>> {
        let image = self.call_allowing(&[NOT_FOUND], self.api.inspect_image(name))?;
        Ok(image.map(|image| Image {
            id: image.id.unwrap_or_else(|| name.to_owned()),
            config: image.config.unwrap_or_default(),
        }))
    }

    /// What `docker inspect` shows, or `None` if there is no such container.
    pub fn inspect(&self, container: &str) -> Result<Option<ContainerInspectResponse>> {
        let api = self.api.clone().with_timeout(QUERY_TIMEOUT);
        self.call_allowing(&[NOT_FOUND], api.inspect_container(container, None))
    }

    /// The container's state, or `None` if there is no such container.
    pub fn state(&self, container: &str) -> Result<Option<ContainerState>> {
        Ok(self.inspect(container)?.and_then(|container| container.state).map(|state| ContainerState {
            is_running: state.running == Some(true),
            has_started: state.status != Some(ContainerStateStatusEnum::CREATED),
            pid: state.pid.and_then(|pid| pid.try_into().ok()).unwrap_or(0),
            exit_code: state.exit_code.and_then(|code| code.try_into().ok()),
        }))
    }

    /// Whether the container exists and is running.
    pub fn is_running(&self, container: &str) -> Result<bool> {
        Ok(self.state(container)?.is_some_and(|state| state.is_running))
    }

    /// Every container, running or not, whose `label` has this value.
    pub fn containers_with_label(&self, label: &str, value: &str) -> Result<Vec<LabelledContainer>> {
        let filters = HashMap::from([("label".to_owned(), vec![format!("{label}={value}")])]);
        let options = ListContainersOptions { all: true, filters: Some(filters), ..Default::default() };
        let mut found = Vec::new();
        for container in self.call(self.api.list_containers(Some(options)))? {
            if let (Some(id), Some(state)) = (container.id, container.state) {
                let is_running = ["running", "paused", "restarting"].contains(&state.to_string().as_str());
                found.push(LabelledContainer { id, is_running });
            }
        }
        Ok(found)
    }

    /// The id and the name of each running container.
    pub fn running_containers(&self) -> Result<Vec<(String, String)>> {
        let first_name = |names: Vec<String>| Some(names.first()?.trim_start_matches('/').to_owned());
        let containers = self.call(self.api.list_containers(None))?;
        Ok(containers
            .into_iter()
            .filter_map(|container| Some((container.id?, first_name(container.names?)?)))
            .collect())
    }

    /// Creates a container and starts it.
    pub fn run(&self, name: &str, request: ContainerCreateBody) -> Result<()> {
        let options = CreateContainerOptions { name: Some(name.to_owned()), ..Default::default() };
        self.call(self.api.create_container(Some(options), request))?;
        self.call(self.api.start_container(name, None))
    }

    /// Sends SIGKILL. It is no error if the container has stopped or is gone.
    pub fn kill(&self, container: &str) -> Result<()> {
        self.call_allowing(&[NOT_FOUND, CONFLICT], self.api.kill_container(container, None))?;
        Ok(())
    }

    /// Waits for up to `limit` for the container to exit. The caller has to check whether it did.
    pub fn wait_for_exit(&self, container: &str, limit: Duration) {
        self.tokio.block_on(async { timeout(limit, self.api.wait_container(container, None).next()).await.ok() });
    }

    /// Runs a container for up to an hour, and removes it. Unless it succeeds, the error is the container's output.
    pub fn run_to_completion(&self, name: &str, request: ContainerCreateBody) -> Result<()> {
        let result = self.run(name, request).and_then(|()| {
            self.wait_for_exit(name, Duration::from_secs(3600));
            match self.state(name)? {
                Some(state) if !state.is_running && state.exit().code == Some(0) => Ok(()),
                _ => bail!("{}", self.output(name)),
            }
        });
        self.remove(name)?;
        result
    }

    /// Removes the container and its anonymous volumes. If it is running, it gets 5 seconds to exit by itself.
    pub fn remove(&self, container: &str) -> Result<()> {
        self.wait_for_exit(container, Duration::from_secs(5));
        for _ in 0..100 {
            let options = RemoveContainerOptions { force: true, v: true, ..Default::default() };
            // A conflict means that somebody else is removing it, so wait until it is gone.
            let removed =
                self.call_allowing(&[NOT_FOUND, CONFLICT], self.api.remove_container(container, Some(options)))?;
            if removed.is_some() || self.inspect(container)?.is_none() {
                return Ok(());
            }
            std::thread::sleep(Duration::from_millis(100));
        }
        bail!("Docker does not remove {container}; try `docker rm -f {container}`")
    }

    /// Writes all that the container has printed so far to `destination`.
    pub fn copy_log(&self, container: &str, destination: &mut impl Write) -> Result<()> {
        self.write_log(container, whole_log(), destination)
    }

    /// Writes the container's output to `destination` until the container ends. `since` is in seconds since the epoch.
    pub fn follow_log(&self, container: &str, since: i32, destination: &mut impl Write) -> Result<()> {
        self.write_log(container, LogsOptions { since, follow: true, ..whole_log() }, destination)
    }

    fn write_log(&self, container: &str, options: LogsOptions, destination: &mut impl Write) -> Result<()> {
        let chunks = self.api.logs(container, Some(options));
        self.call(
            chunks.try_for_each(|chunk| {
                std::future::ready(destination.write_all(chunk.as_ref()).map_err(ApiError::from))
            }),
        )
    }

    /// As much of the container's output as can be read, for an error message.
    pub fn output(&self, container: &str) -> String {
        let mut output = Vec::new();
        let _ = self.copy_log(container, &mut output);
        String::from_utf8_lossy(&output).trim().to_owned()
    }

    /// Starts a command in a running container, and does not wait for it.
    ///
    /// `record_id` gets the command's id before the command starts, so that no command ever runs unrecorded.
    pub fn exec_detached(
        &self,
        container: &str,
        options: CreateExecOptions<String>,
        record_id: impl FnOnce(&str) -> Result<()>,
    ) -> Result<()> {
        let exec_id = self.call(self.api.create_exec(container, options))?.id;
        record_id(&exec_id)?;
        self.call(self.api.start_exec(&exec_id, Some(StartExecOptions { detach: true, ..Default::default() })))?;
        Ok(())
    }

    /// Whether a command that [`Self::exec_detached`] has started is still running.
    pub fn is_exec_running(&self, exec_id: &str) -> Result<bool> {
        let api = self.api.clone().with_timeout(QUERY_TIMEOUT);
        let state = self.call_allowing(&[NOT_FOUND], api.inspect_exec(exec_id))?;
        Ok(state.is_some_and(|state| state.running == Some(true)))
    }

    /// Runs a short command in a running container, and returns its output. If it fails, that output is the error.
    pub fn exec(&self, container: &str, user: &str, argv: Vec<String>, stdin: &[u8]) -> Result<String> {
        let options = CreateExecOptions {
            cmd: Some(argv),
            user: Some(user.to_owned()),
            attach_stdin: Some(true),
            attach_stdout: Some(true),
            attach_stderr: Some(true),
            ..Default::default()
        };
        let exec_id = self.call(self.api.create_exec(container, options))?.id;
        let (exit_code, output) = self
            .tokio
            .block_on(async { timeout(QUERY_TIMEOUT, self.run_attached(&exec_id, stdin)).await })
            .context("it did not finish in time")?
            .map_err(|error| self.explain(error))?;
        if exit_code != Some(0) {
            bail!("{}", output.trim());
        }
        Ok(output)
    }

    /// Starts a command that has been created, and returns its exit code and its output.
    async fn run_attached(&self, exec_id: &str, stdin: &[u8]) -> Result<(Option<i64>, String), ApiError> {
        let mut printed = Vec::new();
        if let StartExecResults::Attached { mut output, mut input } = self.api.start_exec(exec_id, None).await? {
            // A command that fails early stops reading. Its output says more than the failed write would.
            let _ = input.write_all(stdin).await;
            let _ = input.flush().await;
            while let Some(chunk) = output.try_next().await? {
                printed.extend(chunk.as_ref());
            }
        }
        // The output can end a moment before the exit code is known.
        loop {
            let state = self.api.inspect_exec(exec_id).await?;
            if state.running != Some(true) {
                return Ok((state.exit_code, String::from_utf8_lossy(&printed).into_owned()));
            }
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
    }
}

fn whole_log() -> LogsOptions {
    LogsOptions { stdout: true, stderr: true, since: 0, follow: false, tail: "all".to_owned(), ..Default::default() }
}
