//! `trainctl test-alerts`, and the hidden command by which the supervisor sends the real ones.

use std::path::PathBuf;

use anyhow::{Result, bail, ensure};
use jiff::Timestamp;

use super::output;
use super::project::{self, Project, Selection};
use crate::config::{AlertConfig, Config};
use crate::domain::run::{Incident, IncidentKind};
use crate::error::Refusal;
use crate::store::{Snapshot, Store};
use crate::supervisor::Parcel;
use crate::{alert, sys};

/// A supervisor passes these to the installed binary, which may be newer: they never change.
#[derive(clap::Args)]
pub struct Delivery {
    runtime_dir: PathBuf,
    /// `-` where the settings come on standard input too. Version 0.1.0 names its snapshot
    snapshot: String,
    /// `heartbeat`, or `alert` with the incident on standard input
    what: String,
}

fn name(index: usize, alert: &AlertConfig) -> String {
    format!("[[alert]] {} ({})", index + 1, format!("{:?}", alert.kind).to_lowercase())
}

pub fn deliver(delivery: &Delivery) -> Result<()> {
    let from_the_snapshot = || Snapshot::load(&Store::new(delivery.runtime_dir.clone()), &delivery.snapshot);
    let parcel = match delivery.what.as_str() {
        _ if delivery.snapshot == Parcel::ON_STDIN => serde_json::from_reader(std::io::stdin())?,
        "heartbeat" => Parcel::of(&from_the_snapshot()?),
        _ => Parcel { incident: serde_json::from_reader(std::io::stdin())?, ..Parcel::of(&from_the_snapshot()?) },
    };
    let complain = |what: &str, error: anyhow::Error| {
        tracing::warn!("{what} was not sent: {}", crate::text::printable(&format!("{error:#}")))
    };
    let (Some(incident), workdir) = (&parcel.incident, &parcel.workdir) else {
        let failure = parcel.heartbeat.as_ref().and_then(|heartbeat| alert::beat(heartbeat).err());
        failure.into_iter().for_each(|error| complain("the heartbeat", error));
        return Ok(());
    };
    std::thread::scope(|threads| {
        for (index, to) in parcel.alerts.iter().enumerate().filter(|(_, to)| to.on_finish || !incident.is_routine()) {
            threads.spawn(move || {
                alert::deliver(to, incident, workdir).map_err(|error| complain(&name(index, to), error))
            });
        }
    });
    Ok(())
}

pub fn test(selection: &Selection) -> Result<()> {
    let config = project::load(&Project::find(selection)?.config_path, &selection.overrides)?;
    if config.alert.is_empty() && config.heartbeat.is_none() {
        bail!(Refusal::Usage("the config has no [[alert]] and no [heartbeat]; add one".to_owned()));
    }
    let incident =
        outside_an_attempt(&config, IncidentKind::Test, format!("{} ran `trainctl test-alerts`", sys::user::caller()));
    let alerts = config
        .alert
        .iter()
        .enumerate()
        .map(|(index, to)| (name(index, to), alert::try_once(to, &incident, &config.workdir)));
    let mut all_sent = true;
    for (name, result) in
        alerts.chain(config.heartbeat.iter().map(|heartbeat| ("[heartbeat]".to_owned(), alert::beat(heartbeat))))
    {
        all_sent &= result.is_ok();
        output::print(result.map_or_else(|error| format!("{name}: {error:#}"), |()| format!("{name}: sent")))?;
    }
    ensure!(all_sent, "not all were sent");
    Ok(())
}

pub fn tell_of_a_failed_start(config: &Config, error: &anyhow::Error) {
    let incident =
        outside_an_attempt(config, IncidentKind::Halted, format!("the unit could not launch the run: {error:#}"));
    for (index, to) in config.alert.iter().enumerate() {
        let sent = alert::try_once(to, &incident, &config.workdir);
        sent.unwrap_or_else(|error| output::warn(format_args!("{} was not sent: {error:#}", name(index, to))));
    }
}

fn outside_an_attempt(config: &Config, event: IncidentKind, message: String) -> Incident {
    Incident {
        event,
        run: config.name.clone(),
        node: sys::host_name(),
        attempt: 0,
        at: Timestamp::now(),
        cause: None,
        message,
        step: None,
        steps_lost: None,
        evidence: Vec::new(),
        remedy: None,
    }
}
