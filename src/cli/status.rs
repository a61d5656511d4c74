//! `trainctl status`

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use jiff::Timestamp;
use serde::Serialize;

use super::away::Target;
use super::output::{self, Format, Tone};
use super::project::{Project, Selection};
use super::request;
use crate::checkpoint::manager::CheckpointManager;
use crate::control::{FOLDER_ANSWERS_WITHIN, View};
use crate::domain::framework::optimizer;
use crate::domain::retention::{Forecast, Outlook};
use crate::domain::run::{Failure, Outage, Phase, Receipt, ScheduledRestart};
use crate::supervisor::metrics;
use crate::sys::parallel;
use crate::sys::procfs::Process;
use crate::text;

#[derive(Serialize)]
pub struct Status {
    name: Option<String>,
    state: Phase,
    attempt: Option<u32>,
    step: Option<u64>,
    target_step: Option<u64>,
    loss: Option<f64>,
    checkpoint_step: Option<u64>,
    checkpoint: Option<PathBuf>,
    checkpoint_saved_at: Option<Timestamp>,
    steps_at_risk: Option<u64>,
    seconds_per_step: Option<f64>,
    tokens_per_second: Option<f64>,
    seconds_left: Option<f64>,
    finishes_at: Option<Timestamp>,
    last_incident: Option<LastIncident>,
    supervisor_pid: Option<u32>,
    ranks: Vec<RankStatus>,
    nodes: Vec<String>,
    /// A scheduler has yet to start it.
    queued: bool,
    failure: Option<Failure>,
    started_at: Option<Timestamp>,
    attached: bool,
    scratch: bool,
    container: Option<String>,
    log_file: Option<PathBuf>,
    /// `armed`, `missing`, or null while it is too early to tell.
    stop_handler: Option<&'static str>,
    exit_code: Option<i32>,
    exit_signal: Option<i32>,
    receipt: Option<Receipt>,
    restart: Option<ScheduledRestart>,
    halted: Option<String>,
    stop_by: Option<Timestamp>,
    disk: Option<Forecast>,
    outage: Option<OutageStatus>,
    /// What `start` is doing, before the launch.
    preparing: Option<String>,
    warnings: Vec<String>,
    #[serde(skip)]
    stop_activity: Option<String>,
    #[serde(skip)]
    is_troubled: bool,
}

#[derive(Serialize)]
struct RankStatus {
    rank: u32,
    node: Option<String>,
    pid: Option<u32>,
}

pub type Row = (&'static str, String, Tone);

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
    look(selection, |view, project| {
        let name = project.filter(|_| view.run.spec().is_none()).and_then(|project| project.name(&selection.overrides));
        let status = Status::of(view, name);
        Status { scratch: project.map_or(status.scratch, |project| project.scratch), ..status }.print(format)
    })
}

pub fn metrics(selection: &Selection) -> Result<ExitCode> {
    look(selection, |view, _| output::print(metrics::render(view).trim_end()))
}

/// While the run's folder is away, `show` gets what the supervisor last saw, and no project.
fn look(selection: &Selection, show: impl Fn(&View, Option<&Project>) -> Result<()>) -> Result<ExitCode> {
    let target = Target::of(selection);
    let from_the_run = || {
        let mut project = Project::find(selection)?;
        let (_, view) = project.current()?;
        show(&with_a_forecast(view), Some(&project)).map(|()| ExitCode::SUCCESS)
    };
    target.run(from_the_run, |outage| {
        let (_, mut view) = target.supervised_run(&outage)?;
        view.run.outage.get_or_insert((Timestamp::now(), outage));
        show(&view, None).map(|()| ExitCode::SUCCESS)
    })
}

pub fn with_a_forecast(mut view: View) -> View {
    if !view.phase().is_active() {
        view.forecast = forecast_at_rest(&view);
    }
    view
}

/// With no supervisor to make one.
fn forecast_at_rest(view: &View) -> Option<Forecast> {
    let manager = CheckpointManager::new(view.snapshot.as_ref()?).ok()?;
    let forecast = parallel::within(FOLDER_ANSWERS_WITHIN, move || manager.forecast())?.ok()??;
    Some(if view.phase() == Phase::Finished { Forecast { outlook: Outlook::Ample, ..forecast } } else { forecast })
}

impl Status {
    /// `name` serves a run that has never been started.
    pub fn of(view: &View, name: Option<String>) -> Self {
        let (attempt, open) = (view.run.attempt.as_ref(), view.run.open_attempt());
        let end = attempt.and_then(|attempt| attempt.result()).filter(|_| !view.run.rolled_back);
        let exit = attempt.and_then(|attempt| attempt.exit());
        let no_handler = open.and_then(|attempt| attempt.no_handler.as_deref());
        let node = |index: usize| view.nodes.get(index).cloned();

        let mut warnings: Vec<String> =
            no_handler.map(str::to_owned).into_iter().chain(view.unreachable.clone()).collect();
        warnings.extend(
            attempt
                .iter()
                .flat_map(|attempt| &attempt.warnings)
                .filter(|warning| Some(*warning) != view.unreachable.as_ref())
                .cloned(),
        );
        let live = open.filter(|attempt| attempt.is_live());
        warnings.extend(live.and_then(|attempt| attempt.stalled.clone()));
        warnings.extend(live.and_then(|_| view.run.bad_loss()));
        let bad_save = view.run.restart_state.bad_save.as_ref();
        warnings.extend(bad_save.map(ToString::to_string));
        warnings
            .extend(live.and(view.snapshot.as_ref()).and_then(|running| optimizer::warning_of_a_drop(&running.config)));
        warnings.extend(view.forecast.as_ref().and_then(Forecast::warning));
        if view.log_is_full {
            warnings.push("the disk of the job's log is full, so the job may be past this step; make room".to_owned());
        }
        if view.is_remembered {
            warnings.push("the run's folder cannot be read, so this is what the supervisor last saw".to_owned());
        }
        if open.is_some() && !view.supervised && view.other_host.is_none() {
            warnings.push("no supervisor is watching the job; `trainctl start` adopts it".to_owned());
        }
        let supervisor_pid = view.supervisor_pid;
        let is_old = |pid: &u32| Process::read(*pid).is_some_and(|process| process.runs_a_replaced_program());
        warnings.extend(supervisor_pid.filter(is_old).map(|pid| {
            format!("the supervisor runs a binary that has been replaced; `kill -HUP {pid}` starts the new one, and leaves the job alone")
        }));
        let saved = view.run.checkpoint.as_ref().map_or(0, |checkpoint| checkpoint.step);
        let after = |seconds| Timestamp::now().checked_add(Duration::try_from_secs_f64(seconds).ok()?).ok();
        Self {
            checkpoint_saved_at: view.checkpoint_saved_at().and_then(|at| at.try_into().ok()),
            steps_at_risk: live.and(view.step()).filter(|_| !view.log_is_full).map(|step| step.saturating_sub(saved)),
            seconds_per_step: view.pace.map(|pace| pace.step_seconds),
            tokens_per_second: view.tokens_per_second(),
            seconds_left: view.seconds_left(),
            finishes_at: view.seconds_left().and_then(after),
            last_incident: view.run.last_incident.clone().map(|(at, text)| LastIncident { at, text }),
            is_troubled: !view.supervised
                || view.outage().is_some()
                || live.is_some_and(|it| it.stalled.is_some() || it.bad_loss.is_some() || bad_save.is_some()),
            name: view.run.spec().map(|spec| spec.name.clone()).or(name),
            state: view.phase(),
            attempt: attempt.map(|attempt| attempt.number),
            step: view.step(),
            target_step: view.progress.target,
            loss: view.progress.loss.filter(|_| !view.run.rolled_back),
            checkpoint_step: view.run.checkpoint.as_ref().map(|checkpoint| checkpoint.step),
            checkpoint: view.run.checkpoint.as_ref().map(|checkpoint| checkpoint.path.clone()),
            supervisor_pid,
            ranks: view
                .ranks
                .iter()
                .map(|rank| RankStatus { rank: rank.rank, node: node(rank.node), pid: rank.host_pid })
                .collect(),
            nodes: if view.is_queued { Vec::new() } else { view.nodes.clone() },
            queued: view.is_queued,
            failure: end.and_then(|end| end.failure.clone()),
            started_at: attempt.map(|attempt| attempt.began),
            attached: attempt.is_some_and(|attempt| attempt.attached),
            scratch: view.snapshot.as_ref().is_some_and(|snapshot| snapshot.protected.is_some()),
            container: view.container.clone(),
            log_file: view.log.clone(),
            stop_handler: if no_handler.is_some() {
                Some("missing")
            } else {
                (view.armed && open.is_some()).then_some("armed")
            },
            exit_code: exit.and_then(|exit| exit.code),
            exit_signal: exit.and_then(|exit| exit.signal),
            receipt: end.and_then(|end| end.receipt.clone()),
            restart: end.and_then(|end| end.restart.clone()).filter(|_| view.phase() == Phase::Restarting),
            halted: end.and_then(|end| end.halted.clone()),
            stop_by: view.run.deadline.map(|deadline| deadline.at).filter(|_| view.phase().is_active()),
            disk: view.forecast.clone(),
            outage: view.outage().cloned().map(|(since, outage)| OutageStatus { outage, since }),
            preparing: view.preparing.clone().filter(|_| view.phase() == Phase::Preparing).map(|state| state.activity),
            warnings,
            stop_activity: request::stop_activity(view),
        }
    }
}

impl Status {
    pub fn headline(&self) -> String {
        let notes = [(self.attached, ", attached"), (self.scratch, ", scratch")];
        let notes: String = notes.into_iter().filter_map(|(holds, note)| holds.then_some(note)).collect();
        let rest = match self.attempt {
            _ if self.preparing.is_some() => String::new(),
            Some(attempt) => format!(" (attempt {attempt}{notes})"),
            None => "; `trainctl start` launches it".to_owned(),
        };
        format!("{}: {}{rest}", self.name.as_deref().unwrap_or("this run"), self.state)
    }

    pub fn tone(&self) -> Tone {
        match self.state {
            Phase::Failed => Tone::Bad,
            Phase::Training if self.is_troubled => Tone::Caution,
            Phase::Training | Phase::Finished => Tone::Good,
            Phase::New | Phase::Stopped => Tone::Plain,
            _ => Tone::Caution,
        }
    }

    /// What somebody wants to know first, with its labels.
    pub fn vitals(&self) -> Vec<Row> {
        let span = |seconds| text::span(Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX));
        let ago = |at: Timestamp| format!("{} ago", span(Timestamp::now().duration_since(at).as_secs_f64().max(0.0)));
        let joined = |parts: &[Option<String>]| parts[0].as_ref().map(|_| parts.iter().flatten().cloned().collect());
        let step = [
            self.step.map(|step| step.to_string()),
            self.target_step.map(|target| format!(" of {target}")),
            self.seconds_left.map(|seconds| format!(", {} left", span(seconds))),
            self.finishes_at.map(|at| format!(", until {:.16}", output::local_time(at))),
        ];
        let throughput = [
            self.seconds_per_step.map(|seconds| format!("{} s a step", text::figure(seconds))),
            self.tokens_per_second.map(|tokens| format!(", {} tokens/s", text::figure(tokens))),
        ];
        let checkpoint = [
            self.checkpoint_step.map(|step| format!("step {step}")),
            self.checkpoint_saved_at.map(|at| format!(", saved {}", ago(at))),
        ];
        let at_risk = [
            self.steps_at_risk.map(|steps| format!("{} would be lost if it died now", text::count(steps, "step"))),
            self.steps_at_risk
                .zip(self.seconds_per_step)
                .map(|(steps, each)| format!(" ({})", span(steps as f64 * each))),
        ];
        let told = self.receipt.as_ref().and_then(|receipt| receipt.detail.as_ref());
        let failure = self.failure.as_ref().filter(|failure| Some(&failure.message) != told);
        let incident = self.last_incident.as_ref().filter(|_| self.failure.is_none() && self.outage.is_none());
        let restart = self.restart.as_ref().map(ScheduledRestart::to_string);
        let outage = self.outage.as_ref().map(|it| format!("{}; noticed {}, and waited for", it.outage, ago(it.since)));
        let rows = [
            ("outage", outage, Tone::Bad),
            ("preparing", self.preparing.clone(), Tone::Plain),
            ("queue", self.queued.then(|| "the scheduler has yet to start it".to_owned()), Tone::Plain),
            ("step", joined(&step), Tone::Plain),
            ("loss", self.loss.map(|loss| format!("{loss:.4}")), Tone::Plain),
            ("throughput", joined(&throughput), Tone::Plain),
            ("checkpoint", joined(&checkpoint), Tone::Plain),
            ("at risk", joined(&at_risk), Tone::Plain),
            ("disk", self.disk.as_ref().map(Forecast::to_string), Tone::Plain),
            ("stop", self.stop_activity.clone().or_else(|| self.receipt.as_ref().map(Receipt::to_string)), Tone::Plain),
            ("failure", failure.map(|it| format!("{}: {}; see `trainctl explain`", it.class, it.message)), Tone::Bad),
            ("restart", restart.or(self.halted.as_ref().map(|why| format!("none: {why}"))), Tone::Caution),
            ("incident", incident.map(|incident| format!("{}: {}", ago(incident.at), incident.text)), Tone::Caution),
            ("stop by", self.stop_by.map(output::local_time), Tone::Plain),
        ];
        rows.into_iter().filter_map(|(label, value, tone)| Some((label, value?, tone))).collect()
    }

    pub fn warnings(&self) -> impl Iterator<Item = Row> {
        self.warnings.iter().map(|warning| ("warning", warning.clone(), Tone::Caution))
    }

    fn whereabouts(&self) -> impl Iterator<Item = Row> {
        let pids: Vec<String> =
            self.ranks.iter().map(|rank| rank.pid.map_or_else(|| "?".to_owned(), |pid| pid.to_string())).collect();
        let rows = [
            ("stop handler", self.stop_handler.map(str::to_owned)),
            ("nodes", (self.nodes.len() > 1).then(|| self.nodes.join(" "))),
            ("rank pids", (!pids.is_empty() && self.nodes.len() == 1).then(|| pids.join(" "))),
            ("container", self.container.clone()),
            ("supervisor", self.supervisor_pid.map(|pid| format!("pid {pid}"))),
            ("saved in", self.checkpoint.as_ref().map(|path| path.display().to_string())),
            ("log", self.log_file.as_ref().map(|log| log.display().to_string())),
        ];
        rows.into_iter().filter_map(|(label, value)| Some((label, value?, Tone::Faint)))
    }

    pub fn print(&self, format: &Format) -> Result<()> {
        if format.json {
            return output::json(self);
        }
        let rows = self.vitals().into_iter().chain(self.whereabouts()).chain(self.warnings());
        let rows = rows.filter(|(label, ..)| self.preparing.is_none() || *label == "preparing");
        let lines = rows.map(|(label, value, tone)| (format!("  {label:<13}{value}"), tone));
        output::print_in_tones(std::iter::once((self.headline(), self.tone())).chain(lines))
    }
}
