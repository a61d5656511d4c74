//! Sends alerts and heartbeats, each through a child process. So a slow endpoint cannot delay the supervisor, and a
//! run's last alert is delivered even after the supervisor has exited.
//!
//! A child closes the files that it inherits as it starts, and that hangs if one of them is on a hung mount. So the
//! children are started by a thread that has none of the supervisor's files open.

use std::convert::Infallible;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Child, Stdio};
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::{Duration, Instant};

use anyhow::Result;

use super::delivery::{DeliveryPayload, Recipients};
use super::message::Inbox;
use crate::control::client;
use crate::domain::run::{Incident, Outage, Run};
use crate::store::Store;
use crate::sys::child;

/// How long an exiting supervisor waits for its alerts to be delivered. Its exit may end a container or let a shutdown
/// go ahead, which would kill the children.
const EXIT_GRACE: Duration = Duration::from_secs(3);
/// The first heartbeat waits this long, so that a supervisor that keeps crashing sends none.
const FIRST_HEARTBEAT_DELAY: Duration = Duration::from_secs(15);

/// Decides when an alert or a heartbeat goes out, and passes it to the thread that starts the children.
pub struct Notifier {
    /// `None` until the run's config has been loaded.
    recipients: Option<Recipients>,
    unsent: Vec<Incident>,
    payloads: Sender<DeliveryPayload>,
    /// Disconnects when the thread has ended, which is after the last alert's child has.
    thread_ended: Receiver<Infallible>,
    started: Instant,
    last_heartbeat: Option<Instant>,
}

impl Notifier {
    /// Starts the thread. Its children write their errors to the `supervisor.log` in `log_folder`.
    pub fn start(store: Store, log_folder: PathBuf, inbox: Inbox) -> Self {
        let (payloads, queue) = mpsc::channel();
        let (thread_running, thread_ended) = mpsc::channel();
        let (sharing_files, files_closed) = mpsc::channel::<Infallible>();
        std::thread::spawn(move || {
            child::unshare_file_descriptors();
            drop(sharing_files);
            deliver_all(queue, &store, &log_folder, &inbox);
            drop(thread_running);
        });
        // Until the thread has closed its copies of the open files, it would keep every lock held.
        let _ = files_closed.recv();
        Self {
            recipients: None,
            unsent: Vec::new(),
            payloads,
            thread_ended,
            started: Instant::now(),
            last_heartbeat: None,
        }
    }

    pub fn set_recipients(&mut self, recipients: Recipients) {
        self.recipients = Some(recipients);
    }

    /// Keeps the incident for [`Self::send_what_is_due`].
    pub fn queue_alert(&mut self, incident: Incident) {
        self.unsent.push(incident);
    }

    pub fn has_unsent_alerts(&self) -> bool {
        !self.unsent.is_empty()
    }

    /// Sends the queued alerts, and a heartbeat if one is due.
    ///
    /// The event loop calls this on every turn, so the heartbeats stop if the loop does.
    pub fn send_what_is_due(&mut self, run: &Run, outage: Option<&Outage>) {
        let Some(recipients) = &self.recipients else { return };
        for incident in self.unsent.drain(..) {
            let _ = self.payloads.send(recipients.payload(Some(incident), outage));
        }
        let Some(interval) = run.spec().and_then(|spec| spec.heartbeat) else { return };
        let is_due = match self.last_heartbeat {
            Some(last) => last.elapsed() >= interval.0,
            None => self.started.elapsed() >= interval.0.min(FIRST_HEARTBEAT_DELAY),
        };
        if is_due && run.phase(true).is_active() {
            self.last_heartbeat = Some(Instant::now());
            let _ = self.payloads.send(recipients.payload(None, outage));
        }
    }

    /// Waits a few seconds at most for the alerts that are still being delivered.
    pub fn finish(self) {
        drop(self.payloads);
        let _ = self.thread_ended.recv_timeout(EXIT_GRACE);
    }
}

/// Starts a child for each payload. Once the queue is closed, it waits for the children that send alerts.
fn deliver_all(queue: Receiver<DeliveryPayload>, store: &Store, log_folder: &Path, inbox: &Inbox) {
    let mut alerts: Vec<Child> = Vec::new();
    let mut heartbeat: Option<Child> = None;
    for payload in queue {
        alerts.retain_mut(is_running);
        if payload.incident.is_some() {
            match spawn_child(store, log_folder, &payload) {
                Ok(child) => alerts.push(child),
                Err(error) => inbox.warn(format!("cannot send an alert: {error:#}")),
            }
        } else if !heartbeat.as_mut().is_some_and(is_running) {
            // A heartbeat is skipped while the previous one is still being sent.
            heartbeat = spawn_child(store, log_folder, &payload).ok();
        }
    }
    for mut child in alerts {
        let _ = child.wait();
    }
}

fn spawn_child(store: &Store, log_folder: &Path, payload: &DeliveryPayload) -> Result<Child> {
    let mut command = client::hidden_command(store, "deliver", log_folder)?;
    let kind = if payload.incident.is_some() { "alert" } else { "heartbeat" };
    let mut child = command.args([DeliveryPayload::ON_STDIN, kind]).stdin(Stdio::piped()).spawn()?;
    let json = serde_json::to_vec(payload)?;
    if let Some(mut stdin) = child.stdin.take() {
        stdin.write_all(&json)?;
    }
    Ok(child)
}

fn is_running(child: &mut Child) -> bool {
    child.try_wait().is_ok_and(|status| status.is_none())
}
