//! `trainctl drill`: launch, stop and resume the real job, as the scratch run.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use bytesize::ByteSize;
use jiff::Timestamp;
use serde::Serialize;

use super::checkpoints::{self, Access};
use super::output::{self, Format, Ticker};
use super::project::{Project, Selection};
use super::{logs, start};
use crate::checkpoint::checksums::{self, Pass};
use crate::config::HumanDuration;
use crate::control::{View, client};
use crate::domain::run::{Command, Phase, Receipt, Record, Reply, SAVES_ELSEWHERE, StopKind, StopOutcome};
use crate::error::Refusal;
use crate::store::{self, Cache, Store};
use crate::text;

/// What torchrun gives its ranks after a signal, unless told otherwise.
const TORCHRUNS_GRACE: f64 = 30.0;

#[derive(clap::Args)]
pub struct Args {
    /// Steps to train before the stop, and again after the resume
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u64).range(1..))]
    steps: u64,
    /// How long each of the two launches may take to train them
    #[arg(long, value_name = "DURATION", default_value = "1h")]
    timeout: HumanDuration,
    /// Keep the scratch checkpoints
    #[arg(long)]
    keep: bool,
    /// Launch although a job that trainctl did not launch uses this folder
    #[arg(long)]
    ignore_other_jobs: bool,
    #[command(flatten)]
    format: Format,
    /// Added to the job's arguments
    #[arg(last = true, value_name = "ARGS")]
    extra_args: Vec<String>,
}

#[derive(Serialize)]
struct Report {
    step: u64,
    bytes: u64,
    /// From the launch until the loop began.
    start_seconds: f64,
    /// From the signal until the checkpoint was verified.
    save_seconds: f64,
    stop_seconds: f64,
    resume_seconds: f64,
}

struct Drill<'a> {
    selection: Selection,
    args: &'a Args,
    store: Store,
    interrupted: Arc<AtomicBool>,
}

pub fn run(selection: &Selection, args: &Args) -> Result<()> {
    let selection = Selection { scratch: true, ..selection.clone() };
    let drill = Drill { store: Project::find(&selection)?.store(), selection, args, interrupted: Arc::default() };
    if View::of(&drill.store)?.phase().is_active() {
        bail!(Refusal::WrongState("a scratch run is active; end it first with `trainctl kill --scratch`".to_owned()));
    }
    // Or a Ctrl-C would leave the job on the GPUs.
    for signal in super::console::stop_signals() {
        signal_hook::flag::register_conditional_default(signal, drill.interrupted.clone())?;
        signal_hook::flag::register(signal, drill.interrupted.clone())?;
    }
    drill.launch(true)?;
    let report = drill.rehearse();
    drill.stop(StopKind::Kill).context("the drill's job may still run; `trainctl kill --scratch` ends it")?;
    let report = report.inspect_err(|_| logs::show_last_lines(&drill.store)).context("the drill failed")?;
    if let Some(snapshot) = View::of(&drill.store)?.snapshot.filter(|_| !args.keep) {
        start::clear_scratch(&snapshot).unwrap_or_else(|error| output::warn(format_args!("{error:#}")));
    }
    args.format.print(&report)
}

impl Drill<'_> {
    fn launch(&self, fresh: bool) -> Result<()> {
        let Args { ignore_other_jobs, extra_args, .. } = self.args;
        let args = start::Args {
            fresh,
            keep_signals: true,
            ignore_other_jobs: *ignore_other_jobs,
            extra_args: extra_args.clone(),
            ..Default::default()
        };
        match start::submit(&self.selection, &args)? {
            (_, Some(Reply::Launched { .. }) | None) => Ok(()),
            (store, Some(reply)) => bail!("{}", start::describe(&store, &reply, &View::of(&store)?)?),
        }
    }

    fn rehearse(&self) -> Result<Report> {
        let first = self.train_past(0)?;
        let attempt = first.run.attempt.as_ref().context("the journal has no attempt")?;
        if let Some(why) = &attempt.no_handler {
            bail!("{why}");
        }
        let start_seconds = self.seconds_between(|record| matches!(record, Record::Launching { .. }), is_training)?;

        output::note("stopping it");
        let receipt = self.stop(StopKind::Graceful)?.context("the job ended before it could be stopped")?;
        let step =
            receipt.step.filter(|_| receipt.outcome == StopOutcome::Saved).with_context(|| receipt.to_string())?;
        let is_saved =
            |record: &Record| matches!(record, Record::CheckpointSaved { step: saved, .. } if *saved == step);
        let save_seconds = self.seconds_between(
            |record| matches!(record, Record::Signalling { .. } | Record::StopRequested(_)),
            is_saved,
        )?;
        ensure!(View::of(&self.store)?.phase() != Phase::Finished, "{}", too_short());
        let bytes = self.take_checksums(step)?;

        output::note(format_args!("resuming it from step {step}"));
        self.launch(false)?;
        let resumed = self.train_past(step)?;
        // Megatron says where it begins, and is killed if that is wrong. Any other job shows it by its first line.
        let began = resumed.progress.first_step.or(resumed.progress.first_step_line).unwrap_or(0);
        ensure!(began >= step, "the job began at step {began}, not {step}; have it load from {{{{checkpoints.dir}}}}");
        let resume_seconds = self.seconds_between(|record| matches!(record, Record::Launching { .. }), is_training)?;
        Ok(Report { step, bytes, start_seconds, save_seconds, stop_seconds: receipt.seconds, resume_seconds })
    }

    fn train_past(&self, step: u64) -> Result<View> {
        let (began, mut ticker) = (Instant::now(), Ticker::new());
        loop {
            let view = View::of(&self.store)?;
            let attempt = view.run.attempt.as_ref();
            let warnings = attempt.iter().flat_map(|attempt| &attempt.warnings);
            if let Some(astray) = warnings.into_iter().find(|warning| warning.starts_with(SAVES_ELSEWHERE)) {
                bail!("{astray}");
            }
            ensure!(!self.interrupted.load(Ordering::Relaxed), "it was interrupted");
            let (far_enough, active) =
                (view.progress.step >= Some(step.saturating_add(self.args.steps)), view.phase().is_active());
            // The view runs ahead of the journal, from which the times are taken.
            let is_journaled = Cache::load(&self.store)?.run.attempt.is_some_and(|attempt| attempt.has_trained());
            let judged = is_journaled && (view.armed || attempt.is_some_and(|attempt| attempt.no_handler.is_some()));
            match attempt.and_then(|attempt| attempt.result()) {
                Some(end) if end.is_final() && step > 0 => return Ok(view),
                Some(end) if end.is_final() => bail!("{}", too_short()),
                Some(end) => bail!("the job {end}"),
                None if far_enough && active && judged => return Ok(view),
                None if began.elapsed() > self.args.timeout.0 => bail!(
                    "the job did not log {} in {}; raise --timeout, or have it log every step",
                    text::count(self.args.steps, "step"),
                    self.args.timeout
                ),
                None => {}
            }
            let doing = view
                .progress
                .step
                .map_or_else(|| "waiting for the first step".to_owned(), |step| format!("at step {step}"));
            ticker.show(format_args!("[{}] {doing}", text::span(began.elapsed())));
            std::thread::sleep(Duration::from_millis(50));
        }
    }

    /// `None` if nothing was running.
    fn stop(&self, kind: StopKind) -> Result<Option<Receipt>> {
        let stop = |kind| client::request(Command::Stop { kind, policy: None, assume_armed: false });
        let mut may_hurry = kind != StopKind::Kill;
        let reply = client::ask(&self.store, &stop(kind), || {
            if self.interrupted.load(Ordering::Relaxed) && std::mem::take(&mut may_hurry) {
                let _ = client::ask(&self.store, &stop(StopKind::Kill), || ());
            }
        })?;
        Ok(if let Reply::Stopped { receipt, .. } = reply { Some(receipt) } else { None })
    }

    /// Now, so that the resume is checked against them as a real one is. Returns the checkpoint's size.
    fn take_checksums(&self, step: u64) -> Result<u64> {
        let manager = checkpoints::open(&self.selection, Access::Write)?.manager;
        let catalog = manager.catalog()?;
        let entry =
            catalog.entries.iter().find(|entry| entry.found.step == step).context("the stop's checkpoint is gone")?;
        if manager.config.checkpoints.checksums {
            checkpoints::with_progress(false, false, |hash_options| {
                checksums::deep_pass(&manager.folder, &entry.found, Pass::Compare, hash_options)
            })?;
        }
        Ok(entry.facts.bytes)
    }

    /// From the last record of one kind in the journal to the last of another.
    fn seconds_between(&self, from: impl Fn(&Record) -> bool, to: impl Fn(&Record) -> bool) -> Result<f64> {
        let mut times: [Option<Timestamp>; 2] = [None; 2];
        store::read_journal(&self.store, 0, |entry| {
            times = [
                from(&entry.record).then_some(entry.at).or(times[0]),
                to(&entry.record).then_some(entry.at).or(times[1]),
            ];
        })?;
        let (from, to) = times[0].zip(times[1]).context("the journal lacks a record of the drill's")?;
        Ok((to.duration_since(from).as_secs_f64().max(0.0) * 1000.0).round() / 1000.0)
    }
}

fn is_training(record: &Record) -> bool {
    matches!(record, Record::TrainingBegan { .. })
}

fn too_short() -> &'static str {
    "the job finished before it could be stopped; give it more steps, as in `trainctl drill -- train.train_iters=1000`"
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let span = |seconds| text::span(Duration::try_from_secs_f64(seconds).unwrap_or_default());
        writeln!(f, "The drill passed: the job stopped with a verified checkpoint, and resumed from it.")?;
        writeln!(f, "  start   {} until training began", span(self.start_seconds))?;
        writeln!(
            f,
            "  save    {} from the signal, for {} at step {}",
            span(self.save_seconds),
            ByteSize(self.bytes),
            self.step
        )?;
        writeln!(f, "  stop    {} until the job was gone", span(self.stop_seconds))?;
        write!(f, "  resume  {} until training began", span(self.resume_seconds))?;
        if self.save_seconds > TORCHRUNS_GRACE {
            write!(
                f,
                "\nThat is more than the 30 s that torchrun allows by default: never signal it to stop this job."
            )?;
        }
        Ok(())
    }
}
