//! Restarts a run with its current config file.
//!
//! The new config is loaded, checked and prepared, and its recipe is tried, while the job keeps training. Only then is
//! the job stopped, so a mistake costs no GPU time.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};

use super::before_launch::{self, OtherJobs};
use super::project::Selection;
use super::stop::{self, ActiveRun, StopReply, StopRequest};
use super::trial::Purpose;
use super::{Frontend, LaterSignals, start};
use crate::config::Signal;
use crate::control::RunView;
use crate::domain::run::{Receipt, Record, Reply, StopKind};
use crate::error::ExitError;
use crate::store::{Snapshot, Store, read_journal};
use crate::sys::procfs::Process;
use crate::sys::raw;

/// The context of an error in checking or preparing the new config, which happens before the stop.
const JOB_LEFT_RUNNING: &str = "the job was left running";
const UPGRADE_TIMEOUT: Duration = Duration::from_secs(60);

/// The options of `trainctl restart`.
pub struct Options {
    pub stop: stop::Options,
    /// Leaves out the extra arguments that the run was started with.
    pub drop_args: bool,
    /// Stops the job without trying the new recipe, and whatever the checkpoint's settings are.
    pub no_trial: bool,
    /// Appended to `job.args`, after the extra arguments that the run was started with.
    pub extra_args: Vec<String>,
}

/// What `trainctl restart` did.
pub struct Outcome {
    pub store: Store,
    pub receipt: Receipt,
    /// The result of the launch, if one followed the stop. [`start::describe_reply`] interprets it.
    pub launch: Option<Reply>,
}

pub fn restart(selection: &Selection, options: &Options, frontend: &dyn Frontend) -> Result<Outcome> {
    let run = ActiveRun::find(selection, frontend)?;
    let mut snapshot = load_next_snapshot(&run, selection, options, frontend)?;
    require_supervisor_of_this_version(&run, frontend).context(JOB_LEFT_RUNNING)?;
    let ActiveRun { project, store, view: view_before } = run;

    let mut sink = frontend.begin_preparation()?;
    let other_jobs = OtherJobs::Refuse { found: Vec::new() };
    let purpose = if options.no_trial { Purpose::UntriedRestart } else { Purpose::Restart };
    let prepared = before_launch::make_ready(&project, &view_before, &mut snapshot, other_jobs, purpose, &*sink);
    let finished = sink.finish(LaterSignals::EndTheProcess).and(prepared);
    finished.inspect_err(|_| snapshot.discard_code()).context(JOB_LEFT_RUNNING)?;

    // The preparation can take hours, so the run may be in another state by now.
    let view = RunView::of(&store)?;
    if was_stopped_between(&view_before, &view) {
        snapshot.discard_code();
        bail!(ExitError::WrongState(
            "the run was stopped or has ended meanwhile, so it is not restarted; `trainctl start` launches it"
                .to_owned()
        ));
    }
    let (spec, config) = start::save_snapshot(&store, &view, &snapshot).context(JOB_LEFT_RUNNING)?;

    let request = StopRequest::new(StopKind::Restart { spec: spec.clone().into(), config }, options.stop);
    match stop::send(&store, &view, selection, &request, frontend) {
        Ok(StopReply { receipt, launch }) => Ok(Outcome { store, receipt, launch }),
        Err(error) => {
            // After a refusal nothing will use the snapshot. After any other error, the restart may still happen.
            if error.is::<ExitError>() {
                Snapshot::discard(&store, &spec);
                snapshot.discard_code();
            }
            Err(error)
        }
    }
}

/// Rereads the config file, and applies the overrides and extra arguments that the run was started with.
fn load_next_snapshot(
    ActiveRun { project, view, .. }: &ActiveRun,
    selection: &Selection,
    options: &Options,
    frontend: &dyn Frontend,
) -> Result<Snapshot> {
    // An attached job's snapshot describes that job only, so nothing of it carries over to a launch.
    let running = view.snapshot.as_ref().filter(|running| running.attached_job.is_none());
    let source = match running {
        Some(running) if !project.explicit => running.source.clone(),
        _ => project.source(view),
    };
    let mut overrides = Vec::new();
    let mut extra_args = Vec::new();
    if let Some(running) = running {
        overrides.clone_from(&running.overrides);
        if !options.drop_args && !running.extra_args.is_empty() {
            frontend.note("note: the job keeps the ARGS that it was started with; --drop-args leaves them out");
            extra_args.clone_from(&running.extra_args);
        }
    }
    overrides.extend_from_slice(&selection.overrides);
    extra_args.extend_from_slice(&options.extra_args);
    let mut snapshot = project.snapshot(&source, overrides, extra_args).context(JOB_LEFT_RUNNING)?;

    let Some(running) = running else { return Ok(snapshot) };
    // The run stays on its Docker engine, whatever this shell's Docker context is.
    if snapshot.docker_host.is_some() && running.docker_host.is_some() {
        snapshot.docker_host.clone_from(&running.docker_host);
    }
    Ok(snapshot)
}

/// A supervisor of another version may refuse this version's snapshot, and would do so only after it had stopped the
/// job. If its binary has been upgraded, it is told to switch to that.
fn require_supervisor_of_this_version(run: &ActiveRun, frontend: &dyn Frontend) -> Result<()> {
    let Some(pid) = run.view.supervisor_pid else { return Ok(()) };
    let other_version = || -> Result<Option<String>> {
        let mut latest = None;
        read_journal(&run.store, 0, |entry| {
            if let Record::SupervisorStarted { version, .. } = entry.record {
                latest = Some(version);
            }
        })?;
        Ok(latest.filter(|version| version != env!("CARGO_PKG_VERSION")))
    };
    let Some(version) = other_version()? else { return Ok(()) };
    if let Some(supervisor) = Process::read(pid).filter(Process::has_replaced_executable) {
        frontend
            .note(&format!("note: the supervisor is trainctl {version}, so the installed version takes over first"));
        raw::send_signal(supervisor.id, Signal::HUP.number()).context("cannot signal the supervisor")?;
        let began = Instant::now();
        while began.elapsed() < UPGRADE_TIMEOUT {
            if other_version()?.is_none() {
                return Ok(());
            }
            std::thread::sleep(Duration::from_millis(100));
        }
    }
    bail!(ExitError::WrongState(format!(
        "its supervisor is trainctl {version}, and this is {}. Run the supervisor's own binary, or replace that with \
         this one and try again",
        env!("CARGO_PKG_VERSION")
    )))
}

/// Whether the run has ended, or an operator has stopped or restarted it. An automatic restart does not count.
fn was_stopped_between(before: &RunView, now: &RunView) -> bool {
    let operators_request = |view: &RunView| {
        let stop = view.run.open_attempt()?.stop.as_ref()?;
        Some(stop.last_operator_request()?.request.clone())
    };
    let snapshot_id = |view: &RunView| view.run.spec().map(|spec| spec.snapshot.clone());

    let has_ended = !now.journal_has_open_attempt && now.run.pending_launch.is_none();
    let was_relaunched = snapshot_id(before) != snapshot_id(now);
    let has_new_request = operators_request(now).is_some() && operators_request(now) != operators_request(before);
    has_ended || was_relaunched || has_new_request
}
