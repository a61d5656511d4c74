//! What the supervisor passes to `trainctl deliver`, the child process that sends an alert or a heartbeat.
//!
//! The alert that a mount is unavailable must not need that mount. So the child is given its settings on stdin, and
//! does not read them from the run's folder.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::config::{AlertConfig, HeartbeatConfig};
use crate::domain::run::{Incident, Outage};
use crate::store::Snapshot;
use crate::sys::{mounts, text_file};

/// The JSON that `trainctl deliver` reads from stdin.
///
/// The installed binary may be newer than the supervisor. So fields may be added here, but never changed or removed.
#[derive(Clone, Serialize, Deserialize)]
pub struct DeliveryPayload {
    pub alerts: Vec<AlertConfig>,
    pub heartbeat: Option<HeartbeatConfig>,
    /// The folder in which an alert's command runs.
    pub workdir: PathBuf,
    /// What to send an alert about. `None` asks for a heartbeat.
    pub incident: Option<Incident>,
}

impl DeliveryPayload {
    /// The argument, in the place of a snapshot's name, that makes `trainctl deliver` read its settings from stdin.
    pub const ON_STDIN: &str = "-";

    /// The settings of this config, with no incident.
    pub fn of(snapshot: &Snapshot) -> Self {
        let config = &snapshot.config;
        Self {
            alerts: config.alert.clone(),
            heartbeat: config.heartbeat.clone(),
            workdir: config.workdir.clone(),
            incident: None,
        }
    }
}

/// Where one config sends its alerts and heartbeats.
pub struct Recipients {
    as_configured: DeliveryPayload,
    /// The same, but each `url_file` on a network mount has been read in advance.
    during_outage: DeliveryPayload,
}

impl Recipients {
    /// This reads files, so the event loop must not call it.
    pub fn load(snapshot: &Snapshot) -> Self {
        let mut during_outage = DeliveryPayload::of(snapshot);
        for alert in &mut during_outage.alerts {
            preload_url(&mut alert.url, &mut alert.url_file);
        }
        if let Some(heartbeat) = &mut during_outage.heartbeat {
            preload_url(&mut heartbeat.url, &mut heartbeat.url_file);
        }
        Self { as_configured: DeliveryPayload::of(snapshot), during_outage }
    }

    /// The input for one child: an alert about `incident`, or a heartbeat if there is none.
    pub fn payload(&self, incident: Option<Incident>, outage: Option<&Outage>) -> DeliveryPayload {
        let Some(outage) = outage else {
            return DeliveryPayload { incident, ..self.as_configured.clone() };
        };
        let mut payload = DeliveryPayload { incident, ..self.during_outage.clone() };
        if mounts::mount_point_of(&payload.workdir) == outage.mount {
            payload.workdir = "/".into();
        }
        payload
    }
}

/// Replaces a `url_file` on a network mount by the URL in it, if the file can be read.
fn preload_url(url: &mut Option<String>, url_file: &mut Option<PathBuf>) {
    if let Some(file) = url_file.as_deref()
        && !mounts::is_local(file)
        && let Ok(text) = text_file::read(file)
    {
        *url = Some(text);
        *url_file = None;
    }
}
