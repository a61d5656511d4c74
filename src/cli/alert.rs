//! `trainctl test-alerts`, and the hidden `deliver` command, in which the supervisor sends its alerts and heartbeats.

use std::path::PathBuf;

use anyhow::Result;

use super::output;
use super::project::Selection;
use crate::ops::alerts;
use crate::store::{Snapshot, Store};
use crate::supervisor::DeliveryPayload;
use crate::{alert, text};

// A supervisor passes these arguments to the installed binary, which may be newer, so they must never change.
#[derive(clap::Args)]
pub struct DeliverArgs {
    /// The run's state folder
    runtime_dir: PathBuf,
    /// `-` if the recipients come on standard input too. A supervisor of version 0.1.0 names its snapshot instead
    snapshot: String,
    /// `heartbeat`, or `alert` with the incident on standard input
    what: String,
}

pub fn test(selection: &Selection) -> Result<()> {
    alerts::send_test(selection, |recipient, result| match result {
        Ok(()) => output::print(format_args!("{recipient}: sent")),
        Err(error) => output::print(format_args!("{recipient}: {error:#}")),
    })
}

/// Sends one heartbeat, or one incident to all its recipients at once. A failure to send is only logged.
pub fn deliver(args: &DeliverArgs) -> Result<()> {
    let delivery = read_delivery(args)?;
    let Some(incident) = &delivery.incident else {
        if let Some(heartbeat) = &delivery.heartbeat
            && let Err(error) = alert::send_heartbeat(heartbeat)
        {
            log_failure("the heartbeat", &error);
        }
        return Ok(());
    };
    let workdir = &delivery.workdir;
    std::thread::scope(|threads| {
        for (index, recipient) in delivery.alerts.iter().enumerate() {
            if incident.is_routine() && !recipient.on_finish {
                continue;
            }
            threads.spawn(move || {
                if let Err(error) = alert::deliver(recipient, incident, workdir) {
                    log_failure(&alerts::label(index, recipient), &error);
                }
            });
        }
    });
    Ok(())
}

fn read_delivery(args: &DeliverArgs) -> Result<DeliveryPayload> {
    if args.snapshot == DeliveryPayload::ON_STDIN {
        return Ok(serde_json::from_reader(std::io::stdin())?);
    }
    let incident = if args.what == "heartbeat" { None } else { serde_json::from_reader(std::io::stdin())? };
    let snapshot = Snapshot::load(&Store::new(args.runtime_dir.clone()), &args.snapshot)?;
    Ok(DeliveryPayload { incident, ..DeliveryPayload::of(&snapshot) })
}

fn log_failure(what: &str, error: &anyhow::Error) {
    tracing::warn!("{what} was not sent: {}", text::printable(&format!("{error:#}")));
}
