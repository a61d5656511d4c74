//! Serves `[metrics]` and writes its textfile, from what `status` reads. Nothing that it does can reach the job.

use std::convert::Infallible;
use std::io;
use std::net::SocketAddr;
use std::path::Path;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::Duration;

use hyper::server::conn::http1;
use hyper::{Method, Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use tokio::net::TcpListener;
use tokio::sync::{Semaphore, oneshot};
use tokio::time::{sleep, timeout};

use super::event_loop::Message;
use super::metrics;
use crate::config::MetricsConfig;
use crate::control::View;
use crate::domain::run::Event;
use crate::store::{Snapshot, Store};
use crate::sys::{files, mounts, parallel};

const EVERY: Duration = Duration::from_secs(5);
/// Callers must not use up the supervisor's descriptors.
const MOST_CALLERS: usize = 16;
const CALL_LASTS: Duration = Duration::from_secs(10);
const ANSWERS_WITHIN: Duration = Duration::from_secs(2);
const LAST_WRITE_WITHIN: Duration = Duration::from_secs(2);

pub struct Exporter {
    store: Store,
    inbox: Sender<Message>,
    settings: Option<MetricsConfig>,
    /// Dropping the first ends the thread, which then drops the sender of the second.
    thread: Option<(oneshot::Sender<()>, Receiver<()>)>,
}

impl Exporter {
    pub fn new(store: Store, inbox: Sender<Message>) -> Self {
        Self { store, inbox, settings: None, thread: None }
    }

    /// Takes up the settings of the config that is in force from now on.
    pub fn configure(&mut self, snapshot: &Snapshot) {
        if snapshot.protected.is_some() {
            return;
        }
        let settings = snapshot.config.metrics.clone();
        if settings == self.settings {
            return;
        }
        self.thread = settings.clone().map(|settings| {
            let ((end, ended), (gone, is_gone)) = (oneshot::channel(), mpsc::channel());
            let (store, inbox) = (self.store.clone(), self.inbox.clone());
            std::thread::spawn(move || {
                let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
                let _ = runtime.map(|runtime| runtime.block_on(export(&store, &settings, &inbox, ended)));
                drop(gone);
            });
            (end, is_gone)
        });
        self.settings = settings;
    }

    /// Leaves the run's last state in the textfile.
    pub fn finish(&mut self) {
        if let Some((end, is_gone)) = self.thread.take() {
            drop(end);
            let _ = is_gone.recv_timeout(LAST_WRITE_WITHIN);
        }
    }
}

async fn export(store: &Store, settings: &MetricsConfig, inbox: &Sender<Message>, mut ended: oneshot::Receiver<()>) {
    let (mut unserved, mut is_over, mut is_the_first_try) = (settings.listen, false, true);
    let warn = |message| drop(inbox.send(Message::Event(Event::Trouble(message))));
    loop {
        if let Some(address) = unserved.map(|listen| listen.0).filter(|_| !is_over) {
            match listen(store, address).await {
                Ok(()) => unserved = None,
                // The last config's thread may still have it.
                Err(_) if is_the_first_try => {}
                Err(error) => warn(format!("no metrics are served on {address}: {error}; correct metrics.listen")),
            }
        }
        if let Some((file, view)) = settings.textfile.as_ref().and_then(|file| Some((file, look(store)?)))
            && let Some(Err(error)) = write_textfile(file, metrics::render(&view))
        {
            warn(format!("cannot write {}: {error}; correct metrics.textfile", file.display()));
        }
        if is_over {
            return;
        }
        (is_over, is_the_first_try) = (timeout(EVERY, &mut ended).await.is_ok(), false);
    }
}

/// While the run's folder does not answer, it is what the supervisor last knew.
fn look(store: &Store) -> Option<View> {
    let own = store.clone();
    let seen = match mounts::is_local(store.runtime_dir()) {
        true => Some(View::of(store)),
        false => parallel::within(ANSWERS_WITHIN, move || View::of(&own)),
    };
    seen.and_then(Result::ok).or_else(|| View::remembered(&store.host()?))
}

/// `None` if its mount does not answer.
fn write_textfile(file: &Path, text: String) -> Option<io::Result<()>> {
    let file = file.to_owned();
    parallel::within(ANSWERS_WITHIN, move || files::replace(&file, text.as_bytes(), files::READABLE))
}

async fn listen(store: &Store, address: SocketAddr) -> io::Result<()> {
    let (listener, store, seats) =
        (TcpListener::bind(address).await?, store.clone(), Arc::new(Semaphore::new(MOST_CALLERS)));
    tokio::spawn(async move {
        while let Ok(seat) = seats.clone().acquire_owned().await {
            let Ok((stream, _)) = listener.accept().await else {
                sleep(EVERY).await;
                continue;
            };
            let store = store.clone();
            let service = hyper::service::service_fn(move |request| {
                std::future::ready(Ok::<_, Infallible>(answer(&store, &request)))
            });
            tokio::spawn(async move {
                let call = http1::Builder::new().keep_alive(false).serve_connection(TokioIo::new(stream), service);
                let _ = timeout(CALL_LASTS, call).await;
                drop(seat);
            });
        }
    });
    Ok(())
}

fn answer<B>(store: &Store, request: &Request<B>) -> Response<String> {
    let (status, body) = match (request.method(), request.uri().path()) {
        (&Method::GET | &Method::HEAD, "/metrics") => match look(store) {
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
