//! `trainctl graceful-stop`, `restart` and `kill`

use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use jiff::Timestamp;

use super::away::{self, Target};
use super::console::Console;
use super::output::{self, Format};
use super::project::{Project, Selection};
use super::{before_launch, request, schedule, start};
use crate::config::{self, HumanDuration, Signal};
use crate::control::View;
use crate::domain::framework::optimizer;
use crate::domain::run::{Command, Phase, Receipt, Reply, SAVES_ELSEWHERE, StopKind, StopOutcome};
use crate::error::Refusal;
use crate::runtime;
use crate::store::preparing::Preparing;
use crate::store::{Snapshot, Store};
use crate::sys::{self, raw};

#[derive(clap::Args, Default)]
pub struct Args {
    /// Give up waiting after this long, and leave the job alone [default: stop.timeout]
    #[arg(long, value_name = "DURATION")]
    timeout: Option<HumanDuration>,
    /// Send the signal although nothing shows that the job handles it
    #[arg(long)]
    assume_armed: bool,
    #[command(flatten)]
    format: Format,
}

#[derive(clap::Args)]
pub struct RestartArgs {
    #[command(flatten)]
    stop: Args,
    /// Leave out the ARGS that the run was started with
    #[arg(long)]
    drop_args: bool,
    /// Added to the job's arguments, after those that the run was started with
    #[arg(last = true, value_name = "ARGS")]
    extra_args: Vec<String>,
}

pub fn gracefully(selection: &Selection, args: &Args) -> Result<ExitCode> {
    stop_for_good(selection, &StopKind::Graceful, args, &args.format)
}

/// For `graceful-stop` and `kill`, which must answer in time whatever the mounts do.
fn stop_for_good(selection: &Selection, kind: &StopKind, args: &Args, format: &Format) -> Result<ExitCode> {
    let conclude = |receipt: Receipt| {
        let is_done =
            if *kind == StopKind::Kill { receipt.outcome != StopOutcome::StillRunning } else { receipt.is_proof() };
        format.print(&receipt).map(|()| if is_done { ExitCode::SUCCESS } else { ExitCode::FAILURE })
    };
    // Both ways ask under one id, so that the second joins the first if that got through.
    let (target, id) = (Target::of(selection), sys::unique_token());
    let through_the_run = || {
        if let Some(receipt) = cancel_preparing(selection)? {
            return conclude(receipt);
        }
        let (_, store, view) = active_run(selection)?;
        conclude(stop(&store, &view, kind.clone(), &id, selection, args)?.0)
    };
    target.run(through_the_run, |outage| {
        let (store, view) = target.run_to_stop(&outage)?;
        output::note(format_args!("note: {outage}; asking the supervisor directly"));
        conclude(stop(&store, &view, kind.clone(), &id, selection, args)?.0)
    })
}

pub fn later(selection: &Selection, args: &Args, when: &schedule::Args) -> Result<()> {
    let (_, store, view) = active_run(selection)?;
    schedule::run(&store, &view, when, &args.format)
}

pub fn kill(selection: &Selection, format: &Format) -> Result<ExitCode> {
    stop_for_good(selection, &StopKind::Kill, &Args::default(), format)
}

pub fn restart(
    selection: &Selection,
    RestartArgs { stop: args, drop_args, extra_args }: &RestartArgs,
) -> Result<ExitCode> {
    let (project, store, view) = active_run(selection)?;
    // What `attach` was told is about that job, not about a launch.
    let running = view.snapshot.as_ref().filter(|running| running.attached_job.is_none());
    let source =
        running.filter(|_| !project.explicit).map_or_else(|| project.source(&view), |running| running.source.clone());
    let overrides = running.map(|running| running.overrides.clone()).unwrap_or_default();
    let kept = running.filter(|_| !drop_args).map_or(&[][..], |running| &running.extra_args);
    if !kept.is_empty() {
        output::note("note: the job keeps the ARGS that it was started with; --drop-args leaves them out");
    }
    let extra_args = [kept, extra_args].concat();
    let untouched = |error: anyhow::Error| error.context("the job was left running");
    let mut snapshot =
        project.snapshot(&source, [overrides, selection.overrides.clone()].concat(), extra_args).map_err(untouched)?;
    if let Some(why) = running.and_then(|running| optimizer::warning_of_a_new_rate(&running.config, &snapshot.config)) {
        bail!(Refusal::Usage(format!(
            "the job was left running: {why}. If your version takes a new rate as it is, use `graceful-stop` and `start`"
        )));
    }
    // The run stays on its engine, whatever this shell's Docker context is.
    snapshot.docker_host =
        snapshot.docker_host.map(|host| running.and_then(|running| running.docker_host.clone()).unwrap_or(host));
    let mut console = Console::catching_signals()?;
    let ready = before_launch::get_ready(&project, &view, &mut snapshot, false, Vec::new(), &console);
    console.release_signals(false).and(ready).and_then(|()| store.open_for_writing()).map_err(untouched)?;
    // That can take hours.
    let (before, view) = (view, View::of(&store)?);
    if before_launch::has_work(&snapshot.config) && has_been_stopped_since(&before, &view) {
        bail!(Refusal::WrongState(
            "the run was stopped or has ended meanwhile, so it is not restarted; `trainctl start` launches it"
                .to_owned()
        ));
    }
    let (spec, config) = start::store_config(&store, &view, &snapshot).map_err(untouched)?;

    let kind = StopKind::Restart { spec: spec.clone().into(), config };
    let stopped = stop(&store, &view, kind, &sys::unique_token(), selection, args);
    let nothing_ran = stopped.as_ref().is_err_and(|error| error.is::<Refusal>());
    if nothing_ran {
        Snapshot::discard(&store, &spec);
    }
    let (receipt, launch) = stopped?;
    args.format.print(&receipt)?;
    if let Some(launch) = launch {
        let line = start::describe(&store, &launch, &View::of(&store)?)?;
        if args.format.json { output::note(line) } else { output::print(line)? }
    }
    Ok(if receipt.is_proof() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

/// Whether the run has ended, or an operator has had a word in it. A restart that it made by itself does not count.
fn has_been_stopped_since(before: &View, now: &View) -> bool {
    let last_word = |view: &View| {
        let stop = view.run.open_attempt()?.stop.as_ref()?;
        Some(stop.last_operators()?.request.clone())
    };
    let snapshot = |view: &View| view.run.spec().map(|spec| spec.snapshot.clone());
    let is_active = now.unsettled || now.run.pending_launch.is_some();
    !is_active || snapshot(before) != snapshot(now) || last_word(now).is_some() && last_word(now) != last_word(before)
}

/// `None` if no `start` was preparing, or if it got as far as the launch, which then needs stopping.
fn cancel_preparing(selection: &Selection) -> Result<Option<Receipt>> {
    let (project, since) = (Project::find(selection)?, Timestamp::now());
    runtime::end_abandoned_tasks(&project.real)
        .iter()
        .for_each(|_| output::note("ended a step that a killed trainctl had left running"));
    for store in [project.real.scratch(), project.store()].iter().filter(|store| Preparing::may_be(store)) {
        let (mut view, began) = (View::of(store)?, Instant::now());
        let was_preparing = view.phase() == Phase::Preparing;
        while let Some(preparing) = view.preparing.as_ref().filter(|_| view.phase() == Phase::Preparing) {
            ensure!(
                began.elapsed() < Duration::from_secs(120),
                "pid {} does not stop preparing; check the mounts",
                preparing.process().pid
            );
            let _ = raw::send_signal(preparing.process(), Signal::TERM.number());
            away::still_working();
            std::thread::sleep(Duration::from_millis(100));
            view = View::of(store)?;
        }
        if was_preparing && !view.phase().is_active() {
            return Ok(Some(Receipt::new(
                StopOutcome::NothingToSave,
                view.run.checkpoint.as_ref(),
                since,
                Timestamp::now(),
            )));
        }
    }
    Ok(None)
}

fn active_run(selection: &Selection) -> Result<(Project, Store, View)> {
    let mut project = Project::find(selection)?;
    let (store, view) = project.current()?;
    // A launch that is due would otherwise be made at the next boot.
    if !view.unsettled && !view.phase().is_active() && view.run.pending_launch.is_none() {
        bail!(nothing_running(&store));
    }
    // Two configs in one folder share its state.
    let other_file = view.snapshot.as_ref().is_some_and(|running| {
        project.explicit && running.attached_job.is_none() && running.source != project.config_path
    });
    let named = other_file.then(|| project.name(&selection.overrides)).flatten();
    if let Some((named, active)) = named.zip(view.run.spec()).filter(|(named, active)| *named != active.name) {
        bail!(Refusal::WrongState(format!(
            "the active run here is {}, not {named}; leave out -c to act on it",
            active.name
        )));
    }
    Ok((project, store, view))
}

fn stop(
    store: &Store,
    view: &View,
    kind: StopKind,
    id: &str,
    selection: &Selection,
    args: &Args,
) -> Result<(Receipt, Option<Reply>)> {
    let policy = view.run.spec().map(|spec| config::with_overrides("stop", &spec.stop, &selection.overrides));
    let policy = policy
        .transpose()
        .map_err(Refusal::Usage)?
        .map(|policy| config::StopConfig { timeout: args.timeout.or(policy.timeout), ..policy });
    let attempt = view.run.open_attempt();
    if attempt.is_some_and(|attempt| attempt.stop.is_some()) && kind != StopKind::Kill {
        output::note("joining the stop that is under way");
    }
    let as_launched =
        policy.as_ref().zip(attempt).is_some_and(|(policy, attempt)| policy.signal == attempt.policy().signal);
    if let Some(why) = attempt
        .and_then(|attempt| attempt.no_handler.as_ref())
        .filter(|_| (kind != StopKind::Kill || view.ranks.is_empty()) && !args.assume_armed && as_launched)
    {
        output::warn(why);
    }
    let warnings = attempt.iter().flat_map(|attempt| &attempt.warnings);
    warnings.filter(|warning| warning.starts_with(SAVES_ELSEWHERE)).for_each(output::warn);
    match request::ask_as(id, store, view, Command::Stop { kind, policy, assume_armed: args.assume_armed })? {
        Reply::Stopped { receipt, then } => Ok((receipt, then.map(|launch| *launch))),
        _ if view.is_remembered => bail!(Refusal::WrongState("nothing is running".to_owned())),
        _ => bail!(nothing_running(store)),
    }
}

fn nothing_running(store: &Store) -> Refusal {
    let view = View::of(store).unwrap_or_default();
    let past = view
        .run
        .attempt
        .and_then(|attempt| attempt.result().cloned())
        .map(|end| format!(" The last attempt {}.", end.to_string().trim_end_matches('.')));
    Refusal::WrongState(format!(
        "nothing is running.{} `trainctl start` launches the run, and `trainctl attach` finds a job that something else launched",
        past.unwrap_or_default()
    ))
}
