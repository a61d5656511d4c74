//! Rehearses a launch, a graceful stop and a resume with the real job, as the scratch run.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use serde::Serialize;

use super::checkpoints::{Access, RunCheckpoints, with_hash_progress};
use super::project::{Project, Selection};
use super::{Frontend, LaterSignals, scratch, start};
use crate::checkpoint::HashOptions;
use crate::checkpoint::checksums::{self, HashMode};
use crate::config::HumanDuration;
use crate::control::{RunView, client};
use crate::domain::run::{Command, Phase, Receipt, Record, Reply, SAVES_ELSEWHERE_PREFIX, StopKind, StopOutcome};
use crate::error::ExitError;
use crate::store::{self, Cache, Store};
use crate::text;

const POLL_INTERVAL: Duration = Duration::from_millis(50);
const FINISHED_TOO_SOON: &str =
    "the job finished before it could be stopped; give it more steps, as in `trainctl drill -- train.train_iters=1000`";

/// The options of `trainctl drill`.
pub struct Options {
    /// How many steps to train before the stop, and again after the resume.
    pub steps: u64,
    /// How long each of the two launches may take to train those steps.
    pub timeout: HumanDuration,
    pub keep_checkpoints: bool,
    /// Launches even if a job that trainctl did not launch uses the run's folder or its GPUs.
    pub ignore_other_jobs: bool,
    /// Appended to `job.args`.
    pub extra_args: Vec<String>,
}

/// How a drill ended, once its job was launched. In both cases the job is gone.
pub enum Outcome {
    Passed(DrillReport),
    /// `store` is the scratch run's state, in which the job's log may show the cause.
    Failed {
        store: Store,
        error: anyhow::Error,
    },
}

/// The measurements of a drill that passed. `drill --json` prints it.
#[derive(Serialize)]
pub struct DrillReport {
    /// The step that the stop saved.
    pub step: u64,
    /// The size of that checkpoint.
    pub bytes: u64,
    /// The time from the first launch until training began.
    pub start_seconds: f64,
    /// The time from the stop signal until the checkpoint was verified.
    pub save_seconds: f64,
    /// The time from the stop request until the job was gone.
    pub stop_seconds: f64,
    /// The time from the second launch until training began.
    pub resume_seconds: f64,
}

pub fn drill(selection: &Selection, options: &Options, frontend: &dyn Frontend) -> Result<Outcome> {
    let selection = Selection { scratch: true, ..selection.clone() };
    let store = Project::find(&selection)?.store();
    if RunView::of(&store)?.phase().is_active() {
        bail!(ExitError::WrongState("a scratch run is active; end it first with `trainctl kill --scratch`".to_owned()));
    }
    // If Ctrl-C simply ended this process, the job would stay on the GPUs.
    let interrupted = frontend.catch_interrupts()?;
    let drill = Drill { selection, options, store, interrupted, frontend };

    drill.launch(Launch::FromStepZero)?;
    let result = drill.stop_and_resume();
    drill.stop(StopKind::Kill).context("the drill's job may still run; `trainctl kill --scratch` ends it")?;
    let report = match result {
        Ok(report) => report,
        Err(error) => return Ok(Outcome::Failed { store: drill.store, error }),
    };
    if let Some(snapshot) = RunView::of(&drill.store)?.snapshot
        && !options.keep_checkpoints
        && let Err(error) = scratch::delete_checkpoints(&snapshot)
    {
        frontend.warn(&format!("{error:#}"));
    }
    Ok(Outcome::Passed(report))
}

/// A drill that is under way.
struct Drill<'a> {
    selection: Selection,
    options: &'a Options,
    store: Store,
    interrupted: Arc<AtomicBool>,
    frontend: &'a dyn Frontend,
}

#[derive(PartialEq)]
enum Launch {
    FromStepZero,
    Resume,
}

impl Drill<'_> {
    fn launch(&self, launch: Launch) -> Result<()> {
        let options = start::Options {
            fresh: launch == Launch::FromStepZero,
            later_signals: LaterSignals::AreHandled,
            ignore_other_jobs: self.options.ignore_other_jobs,
            extra_args: self.options.extra_args.clone(),
            ..start::Options::default()
        };
        if let start::Outcome::Replied { store, reply } = start::start(&self.selection, &options, self.frontend)?
            && !matches!(*reply, Reply::Launched { .. })
        {
            bail!("{}", start::describe_reply(&store, &reply, &RunView::of(&store)?)?);
        }
        Ok(())
    }

    /// Everything that follows the first launch. It may leave the job running.
    fn stop_and_resume(&self) -> Result<DrillReport> {
        let first = self.train_past(0)?;
        let attempt = first.run.attempt.as_ref().context("the journal has no attempt")?;
        if let Some(why) = &attempt.no_handler {
            bail!("{why}");
        }
        let start_seconds = self.start_up_seconds()?;

        self.frontend.note("stopping it");
        let receipt = self.stop(StopKind::Graceful)?.context("the job ended before it could be stopped")?;
        let (StopOutcome::Saved, Some(step)) = (&receipt.outcome, receipt.step) else { bail!("{receipt}") };
        let save_seconds = self.seconds_between(
            |record| matches!(record, Record::Signalling { .. } | Record::StopRequested(_)),
            |record| matches!(record, Record::CheckpointSaved { step: saved, .. } if *saved == step),
        )?;
        ensure!(RunView::of(&self.store)?.phase() != Phase::Finished, FINISHED_TOO_SOON);
        let bytes = self.record_checksums(step)?;

        self.frontend.note(&format!("resuming it from step {step}"));
        self.launch(Launch::Resume)?;
        let resumed = self.train_past(step)?;
        // Megatron announces the step at which it begins, and the supervisor kills it if that is wrong. For any other
        // job, the first logged step is the only evidence.
        let began = resumed.progress.first_step.or(resumed.progress.first_step_line).unwrap_or(0);
        ensure!(began >= step, "the job began at step {began}, not {step}; have it load from {{{{checkpoints.dir}}}}");
        let resume_seconds = self.start_up_seconds()?;
        Ok(DrillReport { step, bytes, start_seconds, save_seconds, stop_seconds: receipt.seconds, resume_seconds })
    }

    /// Waits until the job has trained the drill's number of steps beyond `step`, and it is known whether the job has a
    /// stop handler.
    fn train_past(&self, step: u64) -> Result<RunView> {
        let began = Instant::now();
        let mut progress = self.frontend.progress_line();
        loop {
            let view = RunView::of(&self.store)?;
            let attempt = view.run.attempt.as_ref();
            if let Some(attempt) = attempt
                && let Some(warning) =
                    attempt.warnings.iter().find(|warning| warning.starts_with(SAVES_ELSEWHERE_PREFIX))
            {
                bail!("{warning}");
            }
            ensure!(!self.is_interrupted(), "it was interrupted");

            // The view can be ahead of the journal, and the drill takes its times from the journal.
            let is_journaled = Cache::load(&self.store)?.run.attempt.is_some_and(|attempt| attempt.has_trained());
            let is_handler_known = view.armed || attempt.is_some_and(|attempt| attempt.no_handler.is_some());
            let is_far_enough = view.progress.step >= Some(step.saturating_add(self.options.steps));
            match attempt.and_then(|attempt| attempt.result()) {
                // After the resume, it is fine for the job to reach its last step.
                Some(end) if end.is_final() && step > 0 => return Ok(view),
                Some(end) if end.is_final() => bail!(FINISHED_TOO_SOON),
                Some(end) => bail!("the job {end}"),
                None if is_far_enough && view.phase().is_active() && is_journaled && is_handler_known => {
                    return Ok(view);
                }
                None => {}
            }
            if began.elapsed() > self.options.timeout.0 {
                bail!(
                    "the job did not log {} in {}; raise --timeout, or have it log every step",
                    text::pluralize(self.options.steps, "step"),
                    self.options.timeout
                );
            }

            let activity = match view.progress.step {
                Some(step) => format!("at step {step}"),
                None => "waiting for the first step".to_owned(),
            };
            progress.show(&format!("[{}] {activity}", text::format_duration(began.elapsed())));
            std::thread::sleep(POLL_INTERVAL);
        }
    }

    /// Stops the job, and returns `None` if nothing was running. An interrupt turns a graceful stop into a kill.
    fn stop(&self, kind: StopKind) -> Result<Option<Receipt>> {
        let request = |kind| client::request(Command::Stop { kind, policy: None, assume_armed: false });
        let mut is_killing = kind == StopKind::Kill;
        let reply = client::send_request(&self.store, &request(kind), || {
            if self.is_interrupted() && !is_killing {
                is_killing = true;
                let _ = client::send_request(&self.store, &request(StopKind::Kill), || ());
            }
        })?;
        match reply {
            Reply::Stopped { receipt, .. } => Ok(Some(receipt)),
            _ => Ok(None),
        }
    }

    /// Hashes the checkpoint now, so that the resume verifies it as a real resume would. Returns the checkpoint's size.
    fn record_checksums(&self, step: u64) -> Result<u64> {
        let manager = RunCheckpoints::open(&self.selection, Access::Write)?.manager;
        let catalog = manager.catalog()?;
        let entry =
            catalog.entries.iter().find(|entry| entry.dir.step == step).context("the stop's checkpoint is gone")?;
        if manager.config.checkpoints.checksums {
            with_hash_progress(HashOptions::FULL_SPEED, self.frontend, |hash_options| {
                checksums::hash_checkpoint(&manager.folder, &entry.dir, HashMode::Compare, hash_options)
            })?;
        }
        Ok(entry.facts.bytes)
    }

    /// The time from the latest launch until its training loop began.
    fn start_up_seconds(&self) -> Result<f64> {
        self.seconds_between(
            |record| matches!(record, Record::Launching { .. }),
            |record| matches!(record, Record::TrainingBegan { .. }),
        )
    }

    /// The time from the last journal record that matches `is_start` to the last that matches `is_end`, rounded to a
    /// millisecond.
    fn seconds_between(&self, is_start: impl Fn(&Record) -> bool, is_end: impl Fn(&Record) -> bool) -> Result<f64> {
        let mut start = None;
        let mut end = None;
        store::read_journal(&self.store, 0, |entry| {
            if is_start(&entry.record) {
                start = Some(entry.at);
            }
            if is_end(&entry.record) {
                end = Some(entry.at);
            }
        })?;
        let (Some(start), Some(end)) = (start, end) else { bail!("the journal lacks a record that the drill needs") };
        Ok((end.duration_since(start).as_secs_f64().max(0.0) * 1000.0).round() / 1000.0)
    }

    fn is_interrupted(&self) -> bool {
        self.interrupted.load(Ordering::Relaxed)
    }
}
