//! Sends a request to the run's supervisor, and reports what happens until the supervisor replies.

use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use bytesize::ByteSize;

use super::Frontend;
use crate::control::{RunView, client};
use crate::domain::run::{Command, Exit, Record, Reply, Request, StopKind};
use crate::error::ExitError;
use crate::runtime::Variables;
use crate::store::{self, Snapshot, Store};
use crate::{sys, text};

/// A reply that comes sooner than this needs no line of progress.
const PROGRESS_DELAY: Duration = Duration::from_secs(1);

/// Sends `command` and waits for the reply. It starts a supervisor if none is running.
pub fn send(store: &Store, view: &RunView, command: Command, frontend: &dyn Frontend) -> Result<Reply> {
    send_with_id(&sys::unique_token(), store, view, command, frontend)
}

/// Like [`send`], for a request that may be sent twice. The supervisor acts only once on each `id`.
pub fn send_with_id(
    id: &str,
    store: &Store,
    view: &RunView,
    command: Command,
    frontend: &dyn Frontend,
) -> Result<Reply> {
    refuse_on_another_host(view)?;
    let began = Instant::now();
    let mut progress = frontend.progress_line();
    let mut journal_offset = view.journal_length;
    let request =
        Request { id: id.to_owned(), variables: passed_variables(store, &command)?, ..client::request(command) };
    client::send_request(store, &request, || {
        // The run's folder is unavailable, so reading the journal could hang.
        if view.is_from_host_cache {
            return;
        }
        frontend.keep_alive();
        let read = store::read_journal(store, journal_offset, |entry| {
            if is_worth_reporting(&entry.record)
                && let Some(line) = entry.record.describe()
            {
                progress.clear();
                frontend.note(&line);
            }
        });
        journal_offset = read.unwrap_or(journal_offset);
        if began.elapsed() > PROGRESS_DELAY
            && let Ok(current) = RunView::of(store)
            && let Some(activity) = stop_activity(&current).or_else(|| steering_activity(&current))
        {
            progress.show(&format!("[{}] {activity}", text::format_duration(began.elapsed())));
        }
    })
}

/// False for records that the operation's own result covers, or that its caller already knows.
fn is_worth_reporting(record: &Record) -> bool {
    !matches!(
        record,
        Record::StartRequested { .. }
            | Record::Launched { .. }
            | Record::Adopted { .. }
            | Record::Attached { .. }
            | Record::StopTimedOut { .. }
            | Record::Ended { .. }
            | Record::ChecksumsRecorded { .. }
            | Record::ChangeRequested { .. }
            | Record::ChangeApplied { .. }
            | Record::ChangeRefused { .. }
            | Record::SaveEnded { .. }
            | Record::Exited { exit: Exit { not_started: Some(_), .. }, .. }
    )
}

/// This process's values of `job.pass_env`, for a command that launches.
///
/// They travel with the request because a supervisor that is already running has its own environment, which may lack a
/// new variable or hold an old value.
fn passed_variables(store: &Store, command: &Command) -> Result<Variables> {
    let spec = match command {
        Command::Start { spec, .. } => spec,
        Command::Stop { kind: StopKind::Restart { spec, .. }, .. } => spec,
        _ => return Ok(Variables::new()),
    };
    let names = Snapshot::load(store, &spec.snapshot)?.config.job.pass_env;
    Ok(names.into_iter().filter_map(|name| Some((name.clone(), std::env::var(name).ok()?))).collect())
}

/// Fails if the run's job was launched on another host, since only that host can see its processes.
pub fn refuse_on_another_host(view: &RunView) -> Result<()> {
    if let Some(host) = &view.other_host {
        bail!(ExitError::WrongState(format!(
            "the job was launched on host {host}; run this command there. If that host is gone for good, move \
             .runtime/trainctl away and start again"
        )));
    }
    Ok(())
}

/// Describes what the stop that is under way is waiting for. `None` if the run is not being stopped.
pub fn stop_activity(view: &RunView) -> Option<String> {
    let attempt = view.run.open_attempt()?;
    let stop = attempt.stop.as_ref()?;
    let progress = &view.progress;
    if view.outage().is_some() {
        return Some("waiting for the mount".to_owned());
    }
    if attempt.has_exited() {
        return Some("verifying the checkpoint and cleaning up".to_owned());
    }

    let checkpoint = view.run.checkpoint.as_ref().map(|checkpoint| checkpoint.step);
    let has_saved = stop.baseline_at_signal.as_ref().is_some_and(|baseline| checkpoint > baseline.complete);
    let is_saving = progress.saving.is_some();
    let written = ByteSize(view.bytes_arrived);
    let at_step = progress.step.map(|step| format!(" (at step {step})")).unwrap_or_default();
    Some(if has_saved && !is_saving && stop.kill_reason.is_none() {
        format!("step {} is verified; waiting for the job to exit", checkpoint.unwrap_or_default())
    } else if stop.kill_reason.is_some() || (progress.exit_announced && !is_saving) {
        "waiting for the job to exit".to_owned()
    } else if let Some(step) = progress.saving {
        format!("saving step {step}: {written} written")
    } else if stop.may_have_signalled() && view.bytes_arrived > 0 {
        format!("saving: {written} written")
    } else if stop.may_have_signalled() {
        format!("waiting for the job to finish its step and save{at_step}")
    } else if attempt.no_handler.is_some() {
        format!("waiting for the next periodic checkpoint{at_step}")
    } else {
        "waiting for the job to arm its stop handler".to_owned()
    })
}

/// Describes what a requested save or a change is waiting for. `None` if the running job has no such request.
fn steering_activity(view: &RunView) -> Option<String> {
    let attempt = view.run.live_attempt().filter(|attempt| attempt.has_trained())?;
    if attempt.pending_saves.is_empty() && view.run.steering.pending.is_empty() {
        return None;
    }
    Some(match view.progress.saving {
        Some(step) => format!("saving step {step}"),
        None => "waiting for the job to finish its step".to_owned(),
    })
}
