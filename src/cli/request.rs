//! Sends a request to the supervisor, and tells the user what happens until it is answered.

use std::time::{Duration, Instant};

use anyhow::{Result, bail};

use super::away;
use super::output::{self, Ticker};
use crate::control::{View, client};
use crate::domain::run::{self, Command, Record, Reply, Request, StopKind};
use crate::error::Refusal;
use crate::runtime::Variables;
use crate::store::{self, Snapshot, Store};
use crate::{sys, text};

pub fn ask(store: &Store, view: &View, command: Command) -> Result<Reply> {
    ask_as(&sys::unique_token(), store, view, command)
}

/// Asking twice under one `id` asks once.
pub fn ask_as(id: &str, store: &Store, view: &View, command: Command) -> Result<Reply> {
    refuse_on_another_host(view)?;
    let (began, mut ticker, mut offset) = (Instant::now(), Ticker::new(), view.journal_length);
    let request =
        Request { id: id.to_owned(), variables: passed_variables(store, &command)?, ..client::request(command) };
    client::ask(store, &request, || {
        if view.is_remembered {
            return;
        }
        away::still_working();
        let told = store::read_journal(store, offset, |entry| {
            // The command says these itself, or its caller knows them.
            let is_news = !matches!(
                entry.record,
                Record::StartRequested { .. }
                    | Record::Launched { .. }
                    | Record::Adopted { .. }
                    | Record::Attached { .. }
                    | Record::StopTimedOut { .. }
                    | Record::Ended { .. }
                    | Record::ChecksumsRecorded { .. }
                    | Record::Exited { exit: run::Exit { not_started: Some(_), .. }, .. }
            );
            if let Some(line) = entry.record.describe().filter(|_| is_news) {
                ticker.clear();
                output::note(line);
            }
        });
        offset = told.unwrap_or(offset);
        if let Some(doing) =
            (began.elapsed() > Duration::from_secs(1)).then(|| stop_activity(&View::of(store).ok()?)).flatten()
        {
            ticker.show(format_args!("[{}] {doing}", text::span(began.elapsed())));
        }
    })
}

/// A supervisor that is already running has its own environment, which may lack a new key or hold an old one.
fn passed_variables(store: &Store, command: &Command) -> Result<Variables> {
    let spec = match command {
        Command::Start { spec, .. } => spec,
        Command::Stop { kind: StopKind::Restart { spec, .. }, .. } => spec,
        _ => return Ok(Variables::new()),
    };
    let names = Snapshot::load(store, &spec.snapshot)?.config.job.pass_env;
    Ok(names.into_iter().filter_map(|name| Some((name.clone(), std::env::var(name).ok()?))).collect())
}

pub fn refuse_on_another_host(view: &View) -> Result<()> {
    match &view.other_host {
        Some(host) => bail!(Refusal::WrongState(format!(
            "the job was launched on host {host}; run this command there. If that host is gone for good, move \
             .runtime/trainctl away and start again"
        ))),
        None => Ok(()),
    }
}

/// What a stop is waiting for.
pub fn stop_activity(view: &View) -> Option<String> {
    let attempt = view.run.open_attempt()?;
    let (stop, progress) = (attempt.stop.as_ref()?, &view.progress);
    let written = bytesize::ByteSize(view.bytes_arrived);
    let at_step = progress.step.map(|step| format!(" (at step {step})")).unwrap_or_default();
    let checkpoint = view.run.checkpoint.as_ref().map(|checkpoint| checkpoint.step);
    let saved = stop.at_signal.as_ref().is_some_and(|baseline| checkpoint > baseline.complete);
    Some(match progress.saving {
        _ if view.outage().is_some() => "waiting for the mount".to_owned(),
        _ if attempt.has_exited() => "verifying the checkpoint and cleaning up".to_owned(),
        None if saved && stop.ending.is_none() => {
            format!("step {} is verified; waiting for the job to exit", checkpoint.unwrap_or_default())
        }
        _ if stop.ending.is_some() || progress.exit_announced && progress.saving.is_none() => {
            "waiting for the job to exit".to_owned()
        }
        Some(step) => format!("saving step {step}: {written} written"),
        None if view.bytes_arrived > 0 && stop.signalling => format!("saving: {written} written"),
        None if stop.signalling => format!("waiting for the job to finish its step and save{at_step}"),
        None if attempt.no_handler.is_some() => format!("waiting for the next periodic checkpoint{at_step}"),
        None => "waiting for the job to arm its stop handler".to_owned(),
    })
}
