//! Hands alerts and heartbeats to child processes. So no endpoint can delay the supervisor, and the last alert of a
//! run outlives it.
//!
//! The alert that a mount has gone must not need that mount. So the child is given its settings, and is started by a
//! thread that has none of the supervisor's files open: a child closes those as it starts, and that can hang.

use std::io::Write;
use std::path::PathBuf;
use std::process::{Child, Stdio};
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::{Duration, Instant};

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::event_loop::Message;
use crate::config::{AlertConfig, HeartbeatConfig};
use crate::control::client;
use crate::domain::run::{Event, Incident, Outage, Run};
use crate::store::{Snapshot, Store};
use crate::sys::{child, mounts, text_file};

/// Where the supervisor's exit ends a container or a boot, its children get this long.
const LAST_WORDS_WITHIN: Duration = Duration::from_secs(3);
/// A supervisor that keeps crashing sends none.
const FIRST_BEAT: Duration = Duration::from_secs(15);

/// What `trainctl deliver` gets on its input. The installed binary may be newer, so this only ever grows.
#[derive(Clone, Serialize, Deserialize)]
pub struct Parcel {
    pub alerts: Vec<AlertConfig>,
    pub heartbeat: Option<HeartbeatConfig>,
    pub workdir: PathBuf,
    /// `None` for a heartbeat.
    pub incident: Option<Incident>,
}

/// Whom one config tells.
pub struct Recipients {
    as_configured: Parcel,
    /// With the addresses from its files read in advance.
    in_an_outage: Parcel,
}

pub struct Notifier {
    /// `None` until the run's config has been read.
    recipients: Option<Recipients>,
    unsent: Vec<Incident>,
    parcels: Sender<Parcel>,
    /// The thread drops the other end when its children are done.
    finished: Receiver<()>,
    began: Instant,
    last_beat: Option<Instant>,
}

impl Parcel {
    /// In the place of a snapshot's name, it tells `trainctl deliver` to read one from its input.
    pub const ON_STDIN: &str = "-";

    pub fn of(snapshot: &Snapshot) -> Self {
        let config = &snapshot.config;
        let (alerts, heartbeat, workdir) = (config.alert.clone(), config.heartbeat.clone(), config.workdir.clone());
        Self { alerts, heartbeat, workdir, incident: None }
    }
}

impl Recipients {
    /// This reads files.
    pub fn of(snapshot: &Arc<Snapshot>) -> Self {
        let (as_configured, mut in_an_outage) = (Parcel::of(snapshot), Parcel::of(snapshot));
        let of_alerts = in_an_outage.alerts.iter_mut().map(|alert| (&mut alert.url, &mut alert.url_file));
        let of_the_heartbeat = in_an_outage.heartbeat.iter_mut().map(|beat| (&mut beat.url, &mut beat.url_file));
        for (url, file) in of_alerts.chain(of_the_heartbeat) {
            if let Some(text) =
                file.as_deref().filter(|it| !mounts::is_local(it)).and_then(|it| text_file::read(it).ok())
            {
                (*url, *file) = (Some(text), None);
            }
        }
        Self { as_configured, in_an_outage }
    }

    fn parcel(&self, incident: Option<Incident>, outage: Option<&Outage>) -> Parcel {
        let mut parcel = if outage.is_some() { &self.in_an_outage } else { &self.as_configured }.clone();
        if outage.is_some_and(|outage| mounts::point_of(&parcel.workdir) == outage.mount) {
            parcel.workdir = "/".into();
        }
        Parcel { incident, ..parcel }
    }
}

impl Notifier {
    /// The children write to the log in `log_folder`.
    pub fn new(store: Store, log_folder: PathBuf, inbox: Sender<Message>) -> Self {
        let ((parcels, to_send), (is_running, finished)) = (mpsc::channel::<Parcel>(), mpsc::channel());
        let (is_apart, has_parted) = mpsc::channel::<()>();
        std::thread::spawn(move || {
            child::leave_the_open_files();
            drop(is_apart);
            let (mut alerts, mut heartbeat): (Vec<Child>, Option<Child>) = (Vec::new(), None);
            for parcel in to_send {
                alerts.retain_mut(is_alive);
                if parcel.incident.is_none() {
                    heartbeat = heartbeat.take().and_then(|mut child| is_alive(&mut child).then_some(child));
                    heartbeat = heartbeat.or_else(|| deliver(&store, &log_folder, &parcel).ok());
                    continue;
                }
                match deliver(&store, &log_folder, &parcel) {
                    Ok(child) => alerts.push(child),
                    Err(error) => {
                        drop(inbox.send(Message::Event(Event::Trouble(format!("cannot send an alert: {error:#}")))))
                    }
                }
            }
            alerts.iter_mut().for_each(|child| drop(child.wait()));
            drop::<Sender<()>>(is_running);
        });
        // Until then the thread has a copy of every lock.
        let _ = has_parted.recv();
        Self { recipients: None, unsent: Vec::new(), parcels, finished, began: Instant::now(), last_beat: None }
    }

    pub fn tell(&mut self, recipients: Recipients) {
        self.recipients = Some(recipients);
    }

    pub fn alert(&mut self, incident: Incident) {
        self.unsent.push(incident);
    }

    pub fn has_unsent_alerts(&self) -> bool {
        !self.unsent.is_empty()
    }

    /// Called from the event loop, so that the heartbeat stops when that does.
    pub fn turn(&mut self, run: &Run, outage: Option<&Outage>) {
        let Some(recipients) = &self.recipients else { return };
        for incident in self.unsent.drain(..) {
            let _ = self.parcels.send(recipients.parcel(Some(incident), outage));
        }
        let Some(every) = run.spec().and_then(|spec| spec.heartbeat).map(|every| every.0) else { return };
        let is_due = self.last_beat.map_or(self.began.elapsed() >= every.min(FIRST_BEAT), |at| at.elapsed() >= every);
        if is_due && run.phase(true).is_active() {
            self.last_beat = Some(Instant::now());
            let _ = self.parcels.send(recipients.parcel(None, outage));
        }
    }

    pub fn linger(self) {
        drop(self.parcels);
        let _ = self.finished.recv_timeout(LAST_WORDS_WITHIN);
    }
}

fn deliver(store: &Store, log_folder: &std::path::Path, parcel: &Parcel) -> Result<Child> {
    let mut command = client::helper(store, "deliver", log_folder)?;
    let what = if parcel.incident.is_some() { "alert" } else { "heartbeat" };
    let mut child = command.args([Parcel::ON_STDIN, what]).stdin(Stdio::piped()).spawn()?;
    let json = serde_json::to_vec(parcel)?;
    child.stdin.take().map(|mut input| input.write_all(&json)).transpose()?;
    Ok(child)
}

fn is_alive(child: &mut Child) -> bool {
    child.try_wait().is_ok_and(|status| status.is_none())
}
