//! The calls to Docker that trainctl makes, as blocking functions with errors in the user's terms.
//!
//! Never use the archive API (`docker cp`) here. It mounts a container's volumes below its root folder, and a
//! `--rm` container that exits at that moment is deleted through them, with the user's data.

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

use super::ssh::Ssh;
use crate::config::{Host, Route};
use crate::domain::run::Exit;

/// Creating a container from a large image on a busy disk is slow.
const REQUEST_TIMEOUT_SECONDS: u64 = 300;
const QUESTION_TIMEOUT: Duration = Duration::from_secs(20);

#[derive(Debug, thiserror::Error)]
#[error("cannot reach Docker at {host}: {cause}; {fix}")]
struct Unreachable {
    host: String,
    cause: String,
    fix: &'static str,
}

pub fn is_unreachable(error: &anyhow::Error) -> bool {
    error.is::<Unreachable>()
}

/// Which engine, and what to do when it cannot be reached.
struct Way {
    host: String,
    fix: Option<&'static str>,
    ssh: Option<Ssh>,
}

pub struct Engine {
    way: Way,
    pub(super) api: bollard::Docker,
    pub(super) tokio: tokio::runtime::Runtime,
}

pub struct State {
    pub running: bool,
    pub has_run: bool,
    pub pid: u32,
    code: Option<i32>,
}

impl State {
    pub fn exit(&self) -> Exit {
        match self.code {
            Some(137) => Exit { signal: Some(9), ..Exit::default() },
            // What an engine reports for a container that ended while it was down.
            Some(255) => Exit::default(),
            code => Exit { code, ..Exit::default() },
        }
    }
}

impl Way {
    fn unreachable(&self, error: ApiError) -> anyhow::Error {
        let complaint = self.ssh.as_ref().and_then(Ssh::complaint);
        let cause = complaint.unwrap_or_else(|| anyhow::Error::new(error).root_cause().to_string());
        let fix = self.fix.unwrap_or(match cause.contains("ermission denied") {
            true => "join the docker group (`sudo usermod -aG docker $USER`) and log in again",
            false => "start it (`sudo systemctl start docker`), or correct DOCKER_HOST",
        });
        Unreachable { host: self.host.clone(), cause, fix }.into()
    }
}

impl Engine {
    pub fn connect(host: &str) -> Result<Self> {
        let open = || bollard::Docker::connect_with_unix(host, REQUEST_TIMEOUT_SECONDS, bollard::API_DEFAULT_VERSION);
        Self::open(Way { host: host.to_owned(), fix: None, ssh: None }, open)
    }

    /// `tls` is the folder with the certificates.
    pub fn reach(host: &Host, tls: Option<&Path>) -> Result<Self> {
        let way = |fix, ssh| Way { host: host.to_string(), fix: Some(fix), ssh };
        match &host.route {
            Route::Socket(_) => Self::connect(&host.to_string()),
            Route::Ssh { user, port } => {
                let ssh = Ssh::new(&host.name, user.as_deref(), *port)?;
                let fix = "check that the host is up, and that `ssh HOST docker ps` works with no prompt";
                Self::open(way(fix, Some(ssh.clone())), || ssh.api(REQUEST_TIMEOUT_SECONDS))
            }
            Route::Tls { .. } => {
                let [key, cert, ca] =
                    ["key.pem", "cert.pem", "ca.pem"].map(|name| tls.unwrap_or(Path::new("")).join(name));
                for file in [&key, &cert, &ca] {
                    std::fs::File::open(file)
                        .with_context(|| format!("cannot read {}; correct docker.tls", file.display()))?;
                }
                let (address, version) = (host.to_string(), bollard::API_DEFAULT_VERSION);
                let open =
                    || bollard::Docker::connect_with_ssl(&address, &key, &cert, &ca, REQUEST_TIMEOUT_SECONDS, version);
                Self::open(way("check that the host is up, and the certificates in docker.tls", None), open)
            }
        }
    }

    fn open(way: Way, open: impl FnOnce() -> Result<bollard::Docker, ApiError>) -> Result<Self> {
        let tokio = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let negotiate = async {
            timeout(QUESTION_TIMEOUT, open()?.negotiate_version()).await.unwrap_or(Err(ApiError::RequestTimeoutError))
        };
        let api = tokio.block_on(negotiate).map_err(|error| way.unreachable(error))?;
        let api = api.with_request_modifier(|mut request| {
            // bollard writes the login in standard base64, and Docker drops one that is not of the URL-safe kind.
            if let Some(login) = request.headers_mut().get_mut("x-registry-auth") {
                let safe = login.to_str().unwrap_or_default().replace('+', "-").replace('/', "_");
                safe.parse().into_iter().for_each(|safe| *login = safe);
            }
            request
        });
        Ok(Self { way, api, tokio })
    }

    pub(super) fn explain(&self, error: ApiError) -> anyhow::Error {
        match error {
            ApiError::DockerResponseServerError { message, .. } | ApiError::DockerStreamError { error: message } => {
                anyhow::anyhow!("Docker says: {}", message.trim())
            }
            ApiError::JsonDataError { .. } | ApiError::JsonSerdeError { .. } => {
                anyhow::anyhow!("cannot read Docker's answer: {error}")
            }
            other => self.way.unreachable(other),
        }
    }

    fn call<T>(&self, call: impl Future<Output = Result<T, ApiError>>) -> Result<T> {
        self.tokio.block_on(call).map_err(|error| self.explain(error))
    }

    /// `None` where Docker answers with one of `statuses`.
    fn call_unless<T>(&self, statuses: &[u16], call: impl Future<Output = Result<T, ApiError>>) -> Result<Option<T>> {
        match self.tokio.block_on(call) {
            Err(ApiError::DockerResponseServerError { status_code, .. }) if statuses.contains(&status_code) => Ok(None),
            other => other.map(Some).map_err(|error| self.explain(error)),
        }
    }

    pub fn image(&self, name: &str) -> Result<Option<ImageConfig>> {
        Ok(self.call_unless(&[404], self.api.inspect_image(name))?.map(|image| image.config.unwrap_or_default()))
    }

    pub fn inspect(&self, container: &str) -> Result<Option<ContainerInspectResponse>> {
        let api = self.api.clone().with_timeout(QUESTION_TIMEOUT);
        self.call_unless(&[404], api.inspect_container(container, None))
    }

    pub fn state(&self, container: &str) -> Result<Option<State>> {
        Ok(self.inspect(container)?.and_then(|container| container.state).map(|state| State {
            running: state.running == Some(true),
            has_run: state.status != Some(ContainerStateStatusEnum::CREATED),
            pid: state.pid.and_then(|pid| pid.try_into().ok()).unwrap_or(0),
            code: state.exit_code.and_then(|code| code.try_into().ok()),
        }))
    }

    /// The id of each container with this label, and whether it has processes.
    pub fn labelled(&self, label: &str, value: &str) -> Result<Vec<(String, bool)>> {
        let filters = Some(HashMap::from([("label".to_owned(), vec![format!("{label}={value}")])]));
        let found = self.call(self.api.list_containers(Some(ListContainersOptions {
            all: true,
            filters,
            ..Default::default()
        })))?;
        let is_live = |state: String| ["running", "paused", "restarting"].contains(&state.as_str());
        Ok(found
            .into_iter()
            .filter_map(|container| Some((container.id?, is_live(container.state?.to_string()))))
            .collect())
    }

    /// The id and the name of each running container.
    pub fn running(&self) -> Result<Vec<(String, String)>> {
        let name = |names: Vec<String>| Some(names.first()?.trim_start_matches('/').to_owned());
        let found = self.call(self.api.list_containers(None))?;
        Ok(found.into_iter().filter_map(|container| Some((container.id?, name(container.names?)?))).collect())
    }

    pub fn run(&self, name: &str, body: ContainerCreateBody) -> Result<()> {
        let options = CreateContainerOptions { name: Some(name.to_owned()), ..Default::default() };
        self.call(self.api.create_container(Some(options), body))?;
        self.call(self.api.start_container(name, None))
    }

    pub fn kill(&self, container: &str) -> Result<()> {
        self.call_unless(&[404, 409], self.api.kill_container(container, None)).map(drop)
    }

    /// Gives a container that is on its way out a moment to get there.
    pub fn await_exit(&self, container: &str, patience: Duration) {
        self.tokio.block_on(async { timeout(patience, self.api.wait_container(container, None).next()).await.ok() });
    }

    /// Runs a container to its end, which must be a success, and removes it.
    pub fn run_once(&self, name: &str, body: ContainerCreateBody) -> Result<()> {
        let ran = self.run(name, body).and_then(|()| {
            self.await_exit(name, Duration::from_secs(3600));
            match self.state(name)?.filter(|state| !state.running).map(|state| state.exit().code) {
                Some(Some(0)) => Ok(()),
                _ => bail!("{}", self.last_words(name)),
            }
        });
        self.remove(name).and(ran)
    }

    pub fn remove(&self, container: &str) -> Result<()> {
        self.await_exit(container, Duration::from_secs(5));
        for _ in 0..100 {
            let options = RemoveContainerOptions { force: true, v: true, ..Default::default() };
            // A conflict means that somebody else is removing it.
            if self.call_unless(&[404, 409], self.api.remove_container(container, Some(options)))?.is_some()
                || self.inspect(container)?.is_none()
            {
                return Ok(());
            }
            std::thread::sleep(Duration::from_millis(100));
        }
        bail!("Docker does not remove {container}; try `docker rm -f {container}`")
    }

    /// Appends the container's output from `since`, in seconds since the epoch. With `follow`, until it ends.
    pub fn copy_log(&self, container: &str, since: i32, follow: bool, to: &mut impl Write) -> Result<()> {
        let options =
            LogsOptions { stdout: true, stderr: true, since, follow, tail: "all".to_owned(), ..Default::default() };
        self.call(
            self.api
                .logs(container, Some(options))
                .try_for_each(|output| std::future::ready(to.write_all(output.as_ref()).map_err(ApiError::from))),
        )
    }

    pub fn last_words(&self, container: &str) -> String {
        let mut output = Vec::new();
        let _ = self.copy_log(container, 0, false, &mut output);
        String::from_utf8_lossy(&output).trim().to_owned()
    }

    /// `keep` gets the command's id before it starts.
    pub fn exec_detached(
        &self,
        container: &str,
        options: CreateExecOptions<String>,
        keep: impl FnOnce(&str) -> Result<()>,
    ) -> Result<()> {
        let exec = self.call(self.api.create_exec(container, options))?.id;
        keep(&exec)?;
        self.call(self.api.start_exec(&exec, Some(StartExecOptions { detach: true, ..Default::default() }))).map(drop)
    }

    pub fn exec_runs(&self, exec: &str) -> Result<bool> {
        let api = self.api.clone().with_timeout(QUESTION_TIMEOUT);
        Ok(self.call_unless(&[404], api.inspect_exec(exec))?.is_some_and(|state| state.running == Some(true)))
    }

    /// Returns the output of a short command, which must succeed.
    pub fn exec(&self, container: &str, user: &str, argv: Vec<String>, stdin: &[u8]) -> Result<String> {
        let options = CreateExecOptions {
            cmd: Some(argv),
            user: Some(user.to_owned()),
            attach_stdin: Some(true),
            attach_stdout: Some(true),
            attach_stderr: Some(true),
            ..Default::default()
        };
        let exec = self.call(self.api.create_exec(container, options))?.id;
        let run = async {
            let mut said = Vec::new();
            if let StartExecResults::Attached { mut output, mut input } = self.api.start_exec(&exec, None).await? {
                // A command that fails early stops reading, and says why.
                let _ = input.write_all(stdin).await.and(input.flush().await);
                while let Some(piece) = output.try_next().await? {
                    said.extend(piece.as_ref());
                }
            }
            // The output can end a moment before the exit code is known.
            loop {
                match self.api.inspect_exec(&exec).await? {
                    state if state.running == Some(true) => tokio::time::sleep(Duration::from_millis(5)).await,
                    state => return Ok((state.exit_code, String::from_utf8_lossy(&said).into_owned())),
                }
            }
        };
        let finished =
            self.tokio.block_on(async { timeout(QUESTION_TIMEOUT, run).await }).context("it did not finish in time")?;
        match finished.map_err(|error| self.explain(error))? {
            (Some(0), said) => Ok(said),
            (_, said) => bail!("{}", said.trim()),
        }
    }
}
