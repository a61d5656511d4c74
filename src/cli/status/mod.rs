//! `trainctl status` and `trainctl metrics`. Both must answer even if the run's mounts hang.
//!
//! This file defines [`Status`], which several other commands print too. `collect` fills it in from a view of the run,
//! and `display` turns it into text.

mod collect;
mod display;

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use jiff::Timestamp;
use serde::Serialize;

pub use collect::with_forecast;
pub use display::Row;

use super::changes::Changes;
use super::mount_guard;
use super::output::{self, Format};
use super::project::{Project, Selection};
use crate::control::RunView;
use crate::domain::data_state::CategoryProgress;
use crate::domain::retention::Forecast;
use crate::domain::run::{Failure, Outage, Phase, Receipt, ScheduledRestart};
use crate::ops::locate::RunLocation;
use crate::store::HookProgress;
use crate::supervisor::metrics;

/// The state of a run as the user sees it. Its fields are the JSON that `docs/reference/output.md` describes.
#[derive(Serialize)]
pub struct Status {
    name: Option<String>,
    state: Phase,
    attempt: Option<u32>,
    step: Option<u64>,
    /// The step at which training will finish.
    target_step: Option<u64>,
    loss: Option<f64>,
    /// How much of each category of the data has been read.
    categories: Option<Vec<CategoryProgress>>,
    #[serde(flatten)]
    changes: Changes,
    /// The step of the newest verified checkpoint.
    checkpoint_step: Option<u64>,
    checkpoint: Option<PathBuf>,
    checkpoint_saved_at: Option<Timestamp>,
    /// The steps that a running job has trained since that checkpoint.
    steps_at_risk: Option<u64>,
    seconds_per_step: Option<f64>,
    tokens_per_second: Option<f64>,
    seconds_left: Option<f64>,
    finishes_at: Option<Timestamp>,
    last_incident: Option<LastIncident>,
    supervisor_pid: Option<u32>,
    ranks: Vec<RankStatus>,
    nodes: Vec<String>,
    /// Whether the job is waiting in a scheduler's queue.
    queued: bool,
    failure: Option<Failure>,
    /// When the latest attempt began.
    started_at: Option<Timestamp>,
    attached: bool,
    scratch: bool,
    container: Option<String>,
    log_file: Option<PathBuf>,
    /// `None` if no job is running, or while it is too early to know.
    stop_handler: Option<StopHandler>,
    exit_code: Option<i32>,
    exit_signal: Option<i32>,
    /// The receipt of the stop that ended the attempt.
    receipt: Option<Receipt>,
    restart: Option<ScheduledRestart>,
    /// Why a failed run will not be restarted.
    halted: Option<String>,
    /// The time of a scheduled stop.
    stop_by: Option<Timestamp>,
    disk: Option<Forecast>,
    outage: Option<OutageStatus>,
    /// What `start` is doing before the launch.
    preparing: Option<String>,
    /// The run that this one is queued after.
    after: Option<String>,
    hooks: Vec<HookProgress>,
    warnings: Vec<String>,
    /// What the stop that is under way is waiting for.
    #[serde(skip)]
    stop_activity: Option<String>,
    /// Whether the run needs attention even if it is training, for example because it has no supervisor.
    #[serde(skip)]
    is_troubled: bool,
}

/// Whether the job will save and exit on the stop signal.
#[derive(Clone, Copy, Serialize, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
enum StopHandler {
    Armed,
    Missing,
}

#[derive(Serialize)]
struct RankStatus {
    rank: u32,
    node: Option<String>,
    pid: Option<u32>,
}

#[derive(Serialize)]
struct LastIncident {
    at: Timestamp,
    text: String,
}

#[derive(Serialize)]
struct OutageStatus {
    #[serde(flatten)]
    outage: Outage,
    since: Timestamp,
}

pub fn run(selection: &Selection, format: &Format) -> Result<ExitCode> {
    show_run(selection, |view, project| {
        let Some(project) = project else { return Status::of(view, None).print(format) };
        // A run that has never been started has its name only in the config file.
        let name = if view.run.spec().is_none() { project.name(&selection.overrides) } else { None };
        Status { scratch: project.scratch, ..Status::of(view, name) }.print(format)
    })
}

pub fn metrics(selection: &Selection) -> Result<ExitCode> {
    show_run(selection, |view, _| output::print(metrics::render(view).trim_end()))
}

/// Calls `show` with the run's state. While the run's folder is unavailable, `show` gets what the supervisor last saw,
/// and no project.
fn show_run(selection: &Selection, show: impl Fn(&RunView, Option<&Project>) -> Result<()>) -> Result<ExitCode> {
    let location = RunLocation::of(selection);
    mount_guard::run(
        &location,
        || {
            let mut project = Project::find(selection)?;
            let (_, view) = project.current()?;
            show(&with_forecast(view), Some(&project))?;
            Ok(ExitCode::SUCCESS)
        },
        |outage| {
            let (_, mut view) = location.supervised_run(&outage)?;
            view.run.outage.get_or_insert((Timestamp::now(), outage));
            show(&view, None)?;
            Ok(ExitCode::SUCCESS)
        },
    )
}
