//! `trainctl graceful-stop --at`, `--after` and `--cancel`

use anyhow::{Context, Result, bail};
use jiff::Timestamp;
use jiff::tz::TimeZone;
use serde_json::json;

use super::output::{self, Format};
use super::request;
use crate::config::{HumanDuration, HumanTime};
use crate::control::View;
use crate::domain::run::{Command, Reply};
use crate::error::Refusal;
use crate::store::Store;

#[derive(clap::Args, Default)]
#[group(id = "schedule", multiple = false, conflicts_with_all = ["timeout", "assume_armed"])]
pub struct Args {
    /// Return at once, and have the run stopped by this time, as in 18:00 or "2027-01-04 08:00"
    #[arg(long, value_name = "TIME")]
    at: Option<HumanTime>,
    /// The same, this long from now
    #[arg(long, value_name = "DURATION")]
    after: Option<HumanDuration>,
    /// Call off a stop that is scheduled
    #[arg(long)]
    cancel: bool,
}

impl Args {
    pub fn is_given(&self) -> bool {
        self.at.is_some() || self.after.is_some() || self.cancel
    }
}

pub fn run(store: &Store, view: &View, args: &Args, format: &Format) -> Result<()> {
    let now = Timestamp::now();
    let at = args.at.map(|at| at.resolve(now, &TimeZone::system()).filter(|at| *at > now));
    let at =
        at.map(|at| at.context(Refusal::Usage("that time has passed; name a later one".to_owned()))).transpose()?;
    let time = at.or(args.after.map(|after| now.checked_add(after.0)).transpose()?);
    // Or the supervisor that this starts would make a launch that nobody is waiting for.
    if !view.phase().is_active() || request::ask(store, view, Command::ScheduleStop { time })? != Reply::Noted {
        bail!(Refusal::WrongState(
            "the run has stopped or is stopping; set stop.at or stop.after for the next launch".to_owned()
        ));
    }
    match time {
        _ if format.json => output::json(&json!({ "stop_by": time })),
        Some(time) => output::print(format_args!("The run will have stopped by {}.", output::local_time(time))),
        None => output::print("No stop is scheduled."),
    }
}
