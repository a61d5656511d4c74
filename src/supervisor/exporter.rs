//! The thread that serves the run's metrics over HTTP and writes them to a textfile, as `[metrics]` configures.
//!
//! It reads the run in the same way as `trainctl status`, so nothing that it does can affect the job.

use std::convert::Infallible;
use std::io;
use std::net::SocketAddr;
use std::path::Path;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver};
use std::time::Duration;

use hyper::server::conn::http1;
use hyper::{Method, Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use tokio::net::TcpListener;
use tokio::sync::{Semaphore, oneshot};
use tokio::time::{sleep, timeout};

use super::message::Inbox;
use super::{logging, metrics};
use crate::config::MetricsConfig;
use crate::control::RunView;
use crate::store::{Snapshot, Store};
use crate::sys::{files, mounts, parallel};

/// How often the textfile is written, and a failure to listen is retried.
const INTERVAL: Duration = Duration::from_secs(5);
/// Clients must not be able to use up the supervisor's file descriptors.
const MAX_CONNECTIONS: usize = 16;
const CONNECTION_TIMEOUT: Duration = Duration::from_secs(10);
/// How long a read or a write on a mount may take before it is given up.
const MOUNT_TIMEOUT: Duration = Duration::from_secs(2);
/// How long an exiting supervisor waits for the textfile's last update.
const FINAL_WRITE_TIMEOUT: Duration = Duration::from_secs(2);

/// Keeps a thread running for the current `[metrics]` settings, if there are any.
pub struct Exporter {
    store: Store,
    inbox: Inbox,
    settings: Option<MetricsConfig>,
    thread: Option<ExportThread>,
}

struct ExportThread {
    /// Dropping this makes the thread write the textfile once more and end.
    stop: oneshot::Sender<()>,
    /// Disconnects when the thread has ended.
    ended: Receiver<Infallible>,
}

impl Exporter {
    pub fn new(store: Store, inbox: Inbox) -> Self {
        Self { store, inbox, settings: None, thread: None }
    }

    /// Applies the settings of the config that is in force from now on. A scratch run's settings are ignored.
    pub fn configure(&mut self, snapshot: &Snapshot) {
        let is_scratch_run = snapshot.protected.is_some();
        if is_scratch_run || snapshot.config.metrics == self.settings {
            return;
        }
        self.settings.clone_from(&snapshot.config.metrics);
        self.thread = self.settings.clone().map(|settings| self.spawn(settings, &snapshot.config.name));
    }

    /// Ends the thread, and leaves the run's last state in the textfile.
    pub fn finish(&mut self) {
        if let Some(thread) = self.thread.take() {
            drop(thread.stop);
            let _ = thread.ended.recv_timeout(FINAL_WRITE_TIMEOUT);
        }
    }

    fn spawn(&self, settings: MetricsConfig, run_name: &str) -> ExportThread {
        let (stop, stopped) = oneshot::channel();
        let (running, ended) = mpsc::channel();
        let store = self.store.clone();
        let inbox = self.inbox.clone();
        let span = logging::run_span(run_name);
        std::thread::spawn(move || {
            let _span = span.entered();
            if let Ok(runtime) = tokio::runtime::Builder::new_current_thread().enable_all().build() {
                runtime.block_on(export(&store, &settings, &inbox, stopped));
            }
            drop(running);
        });
        ExportThread { stop, ended }
    }
}

async fn export(store: &Store, settings: &MetricsConfig, inbox: &Inbox, mut stopped: oneshot::Receiver<()>) {
    let mut address_to_bind = settings.listen.map(|listen| listen.0);
    let mut is_first_try = true;
    loop {
        if let Some(address) = address_to_bind {
            match start_server(store, address).await {
                Ok(()) => address_to_bind = None,
                // The previous config's thread may still hold the address.
                Err(_) if is_first_try => {}
                Err(error) => {
                    inbox.warn(format!("no metrics are served on {address}: {error}; correct metrics.listen"));
                }
            }
        }
        is_first_try = false;
        update_textfile(store, settings, inbox);
        if timeout(INTERVAL, &mut stopped).await.is_ok() {
            break;
        }
    }
    update_textfile(store, settings, inbox);
}

fn update_textfile(store: &Store, settings: &MetricsConfig, inbox: &Inbox) {
    if let Some(file) = &settings.textfile
        && let Some(view) = read_run(store)
        && let Some(Err(error)) = write_with_timeout(file, metrics::render(&view))
    {
        inbox.warn(format!("cannot write {}: {error}; correct metrics.textfile", file.display()));
    }
}

/// Reads the run. While the run's folder is unavailable, it returns the last state that was saved on this host.
fn read_run(store: &Store) -> Option<RunView> {
    let view = if mounts::is_local(store.runtime_dir()) {
        Some(RunView::of(store))
    } else {
        let store = store.clone();
        parallel::with_timeout(MOUNT_TIMEOUT, move || RunView::of(&store))
    };
    match view {
        Some(Ok(view)) => Some(view),
        Some(Err(_)) | None => RunView::from_host_cache(&store.host_run()?),
    }
}

/// Returns `None` if the file's mount does not answer.
fn write_with_timeout(file: &Path, text: String) -> Option<io::Result<()>> {
    let file = file.to_owned();
    parallel::with_timeout(MOUNT_TIMEOUT, move || files::replace(&file, text.as_bytes(), files::READABLE))
}

/// Binds the address, and serves it in the background until the thread ends.
async fn start_server(store: &Store, address: SocketAddr) -> io::Result<()> {
    let listener = TcpListener::bind(address).await?;
    tokio::spawn(accept_connections(listener, store.clone()));
    Ok(())
}

async fn accept_connections(listener: TcpListener, store: Store) {
    let permits = Arc::new(Semaphore::new(MAX_CONNECTIONS));
    while let Ok(permit) = permits.clone().acquire_owned().await {
        let Ok((stream, _)) = listener.accept().await else {
            sleep(INTERVAL).await;
            continue;
        };
        let store = store.clone();
        let service = hyper::service::service_fn(move |request| {
            std::future::ready(Ok::<_, Infallible>(respond(&store, &request)))
        });
        tokio::spawn(async move {
            let connection = http1::Builder::new().keep_alive(false).serve_connection(TokioIo::new(stream), service);
            let _ = timeout(CONNECTION_TIMEOUT, connection).await;
            drop(permit);
        });
    }
}

fn respond<B>(store: &Store, request: &Request<B>) -> Response<String> {
    let (status, body) = match (request.method(), request.uri().path()) {
        (&Method::GET | &Method::HEAD, "/metrics") => match read_run(store) {
            Some(view) => (StatusCode::OK, metrics::render(&view)),
            None => (StatusCode::SERVICE_UNAVAILABLE, "the run cannot be read; see `trainctl status`\n".to_owned()),
        },
        (&Method::GET | &Method::HEAD, _) => (StatusCode::NOT_FOUND, "see /metrics\n".to_owned()),
        _ => (StatusCode::METHOD_NOT_ALLOWED, "metrics can only be read\n".to_owned()),
    };
    let response =
        Response::builder().status(status).header("content-type", "text/plain; version=0.0.4; charset=utf-8");
    response.body(body).unwrap_or_default()
}
