//! Starts a run: adopts its job if one is running, and otherwise prepares and launches the next attempt.

use anyhow::{Result, bail};
use jiff::Timestamp;

use super::before_launch::{self, OtherJobs};
use super::project::{Project, Selection};
use super::trial::Purpose;
use super::{ForegroundSupervisor, Frontend, LaterSignals, PreparationSink, install, request, scratch};
use crate::checkpoint::backlog;
use crate::checkpoint::lineage::Lineage;
use crate::checkpoint::manager::CheckpointManager;
use crate::code::Redactor;
use crate::config::Config;
use crate::control::{RunView, background};
use crate::domain::run::{Command, Phase, Reply, RunSpec};
use crate::domain::steering::AppliedChanges;
use crate::error::ExitError;
use crate::prelaunch::{self, checks};
use crate::runtime;
use crate::store::preparing::Preparing;
use crate::store::{QueuedStart, Snapshot, Store};
use crate::sys::reading;
use crate::text;

/// The options of `trainctl start`.
#[derive(Default)]
pub struct Options<'a> {
    /// Makes this process the supervisor until the run ends. With `None`, the supervisor runs in the background.
    pub foreground: Option<&'a dyn ForegroundSupervisor>,
    /// Sets the checkpoints aside and trains from step 0.
    pub fresh: bool,
    /// Launches even if a job that trainctl did not launch uses the run's folder or its GPUs.
    pub ignore_other_jobs: bool,
    /// Unreachable nodes whose jobs the user declares to be gone.
    pub assume_dead: Vec<String>,
    /// Appended to `job.args`.
    pub extra_args: Vec<String>,
    /// What signals do after the preparation. A foreground supervisor always handles them.
    pub later_signals: LaterSignals,
    /// This is the launch that `start --after` has queued.
    pub is_queued: bool,
}

/// What `trainctl start` did.
pub enum Outcome {
    /// The supervisor replied, which may be with a refusal. [`describe_reply`] interprets the reply.
    Replied { store: Store, reply: Box<Reply> },
    /// This process supervised the run until it ended.
    RunEnded,
    /// A signal cancelled the preparation of a start in the foreground.
    StoppedBeforeLaunch,
}

pub fn start(selection: &Selection, options: &Options<'_>, frontend: &dyn Frontend) -> Result<Outcome> {
    let project = Project::find(selection)?;
    let start = Start { began: Timestamp::now(), store: project.store(), project, selection, options, frontend };
    start.run()
}

/// One call of [`start`].
struct Start<'a> {
    began: Timestamp,
    project: Project,
    store: Store,
    selection: &'a Selection,
    options: &'a Options<'a>,
    frontend: &'a dyn Frontend,
}

impl Start<'_> {
    fn run(&self) -> Result<Outcome> {
        let mut view = RunView::of(&self.store)?;
        request::refuse_on_another_host(&view)?;
        for node in &self.options.assume_dead {
            view.assume_dead(&self.store, node)?;
            self.frontend.note(&format!("Node {node} is assumed to be dead."));
        }
        if !self.options.assume_dead.is_empty() && view.supervised && self.options.foreground.is_none() {
            return Ok(self.outcome(Some(Reply::Noted)));
        }
        if view.phase().is_active() {
            match self.adopt(&view)? {
                // The job has ended in the meantime, so the run needs a launch after all.
                Some(Reply::NothingRunning) => view = RunView::of(&self.store)?,
                reply => return Ok(self.outcome(reply)),
            }
        }
        if let Some(queued) = view.queued.as_ref().filter(|queued| queued.error.is_none() && !self.options.is_queued) {
            bail!(ExitError::WrongState(format!(
                "the run is queued after {}. To launch it now, cancel that with `trainctl graceful-stop` first",
                queued.after
            )));
        }
        self.prepare_and_launch(&view)
    }

    /// Has a supervisor take over the running job. That uses the job's snapshot, so it needs no valid config file.
    fn adopt(&self, view: &RunView) -> Result<Option<Reply>> {
        if self.options.fresh {
            bail!(ExitError::WrongState("the run is active; stop it before `trainctl start --fresh`".to_owned()));
        }
        if let Some(running) = &view.snapshot
            && !view.supervised
            && running.attached_job.is_none()
            && !self.file_matches(view, &running.config)
        {
            self.frontend
                .note("note: the job keeps the config that it was started with; `trainctl restart` applies the file");
        }
        self.submit(view, Command::Adopt)
    }

    /// Whether the config file is valid and says the same as `running`. The blend is not in the file, so it is ignored.
    fn file_matches(&self, view: &RunView, running: &Config) -> bool {
        self.load_snapshot(view).is_ok_and(|file| Config { blend: running.blend.clone(), ..file.config } == *running)
    }

    fn prepare_and_launch(&self, view: &RunView) -> Result<Outcome> {
        let mut snapshot = self.load_snapshot(view)?;
        snapshot.deadline()?;
        checks::mounts::require(&snapshot.config)?;
        let other_jobs = if self.options.ignore_other_jobs {
            OtherJobs::Ignore
        } else {
            OtherJobs::Refuse { found: checks::find_other_jobs(&self.project.real, &snapshot.config) }
        };
        self.refuse_if_sibling_run_is_active()?;
        self.refuse_if_folder_is_shared(&snapshot.config)?;

        // The sink holds the claim on the run until this function returns, so that no other `start` begins meanwhile.
        let mut sink = self.frontend.begin_preparation()?;
        let is_first_start = !self.project.real.runtime_dir().exists();
        if snapshot.config.workdir.is_dir() {
            self.open_for_writing()?;
            sink.hold_claim(Preparing::claim(&self.store, &view.run, &snapshot.config.name)?);
        }
        let prepared = self.prepare(view, &mut snapshot, other_jobs, &*sink);

        let mut later_signals = self.options.later_signals;
        if let Some(supervisor) = self.options.foreground {
            supervisor.reserve_signals()?;
            later_signals = LaterSignals::AreHandled;
        }
        if let Err(error) = sink.finish(later_signals).and(prepared) {
            snapshot.discard_code();
            if self.options.foreground.is_some() && sink.is_cancelled() {
                return Ok(Outcome::StoppedBeforeLaunch);
            }
            if is_first_start && let Some(claim) = sink.take_claim() {
                claim.remove_with_empty_folders();
            }
            return Err(error);
        }
        self.open_for_writing()?;
        self.launch(view, &snapshot)
    }

    fn prepare(
        &self,
        view: &RunView,
        snapshot: &mut Snapshot,
        other_jobs: OtherJobs,
        sink: &dyn PreparationSink,
    ) -> Result<()> {
        if !snapshot.config.hooks().is_empty() {
            // What keeps the checkpoints from being read is reported by the checks.
            let manager = CheckpointManager::new(snapshot)?;
            let _ = manager.catalog().and_then(|catalog| backlog::retry_failed(&manager.folder, &catalog.entries));
        }
        if !self.options.fresh
            && !self.project.scratch
            && let Some(finished) = as_finished_launch(view, snapshot)
        {
            // The supervisor will reply that the run has finished, so nothing needs to be ready.
            background::revive_all(&self.store, Some(&finished.config), |warning| sink.warn(warning))?;
            *snapshot = finished;
            return Ok(());
        }
        if !self.project.scratch
            && let Some(warning) = dropped_arguments_warning(view, snapshot)
        {
            sink.warn(&warning);
        }
        let starts_over = self.options.fresh || (self.project.scratch && !can_resume_scratch_run(view)?);
        let purpose = if starts_over { Purpose::Fresh } else { Purpose::Start };
        before_launch::make_ready(&self.project, view, snapshot, other_jobs, purpose, sink)
    }

    fn launch(&self, view: &RunView, snapshot: &Snapshot) -> Result<Outcome> {
        let (mut spec, config) = save_snapshot(&self.store, view, snapshot)?;
        spec.prepared_since = Some(self.began);
        let scratch_starts_over = self.project.scratch && !can_resume_scratch_run(view)?;
        if self.options.fresh || scratch_starts_over {
            spec.fresh = true;
            spec.command_id = spec.snapshot.clone();
            if self.project.scratch {
                scratch::delete_checkpoints(snapshot)?;
            }
        }
        if view.run.attempt.is_none() && !spec.fresh {
            spec.inherited = self.changes_of_the_checkpoints(snapshot)?;
        }
        if view.queued.is_some() {
            QueuedStart::remove(&self.store)?;
        }
        let reply = self.submit(view, Command::Start { spec: spec.clone(), config })?;
        match reply {
            Some(Reply::AlreadySupervised | Reply::AlreadyFinished | Reply::Adopted) => {
                Snapshot::discard(&self.store, &spec);
                snapshot.discard_code();
            }
            Some(Reply::Launched { .. }) if !self.project.scratch => {
                install::suggest_starting_service(&snapshot.source, self.frontend);
            }
            _ => {}
        }
        Ok(self.outcome(reply))
    }

    /// The real run and the scratch run need the same GPUs, so only one of them may be active.
    fn refuse_if_sibling_run_is_active(&self) -> Result<()> {
        let real = &self.project.real;
        let (other_store, other_name) =
            if self.project.scratch { (real.clone(), "real") } else { (real.scratch(), "scratch") };
        let phase = RunView::of(&other_store)?.phase();
        if phase.is_active() || phase == Phase::Preparing {
            bail!(ExitError::WrongState(format!(
                "the {other_name} run is active; stop it first with `trainctl graceful-stop`"
            )));
        }
        Ok(())
    }

    /// The changes that the checkpoints were trained with, for a run whose journal is new: a fork, or a run that was
    /// fetched from a copy or has lost its runtime folder.
    fn changes_of_the_checkpoints(&self, snapshot: &Snapshot) -> Result<Option<AppliedChanges>> {
        if snapshot.config.checkpoints.dir.is_none() {
            return Ok(None);
        }
        let manager = CheckpointManager::new(snapshot)?;
        let changes = Lineage::of(&manager.folder)?.changes;
        if changes == AppliedChanges::default() {
            return Ok(None);
        }
        let Some(step) = manager.catalog()?.newest_good().map(|entry| entry.dir.step) else { return Ok(None) };
        if changes.affects_steps_after(step) {
            self.frontend.note(
                "note: the run keeps the learning rate and the skips of its checkpoint; \
                 `trainctl lr` and `trainctl skip` show them",
            );
        }
        Ok(Some(changes))
    }

    /// Runs in one runtime folder can be active together, but only if each is known to have its own checkpoints.
    fn refuse_if_folder_is_shared(&self, config: &Config) -> Result<()> {
        for other in self.project.other_runs()?.iter().filter(|other| other.is_active()) {
            let theirs = other.snapshot()?.and_then(|snapshot| snapshot.config.checkpoints.dir);
            let are_apart = theirs.is_some() && config.checkpoints.dir.is_some() && theirs != config.checkpoints.dir;
            if !are_apart && RunView::of(&other.store)?.phase().is_active() {
                bail!(ExitError::WrongState(format!(
                    "the run {} is active here, and may save to the same folder; stop it first, or give each run its \
                     own checkpoints.dir",
                    other.name.as_deref().unwrap_or_default()
                )));
            }
        }
        Ok(())
    }

    fn load_snapshot(&self, view: &RunView) -> Result<Snapshot> {
        let source = self.project.source(view);
        self.project.snapshot(&source, self.selection.overrides.clone(), self.options.extra_args.clone())
    }

    /// Opens the real run's state folder too, because the scratch run's lies inside it and both must have one owner.
    fn open_for_writing(&self) -> Result<()> {
        self.project.real.open_for_writing()?;
        self.store.open_for_writing()
    }

    /// Hands `command` to a supervisor. `None` means that this process was the supervisor, and the run has ended.
    fn submit(&self, view: &RunView, command: Command) -> Result<Option<Reply>> {
        match self.options.foreground {
            Some(supervisor) => supervisor.supervise(&self.store, command),
            None => request::send(&self.store, view, command, self.frontend).map(Some),
        }
    }

    fn outcome(&self, reply: Option<Reply>) -> Outcome {
        match reply {
            Some(reply) => Outcome::Replied { store: self.store.clone(), reply: Box::new(reply) },
            None => Outcome::RunEnded,
        }
    }
}

/// If `snapshot` would only repeat the launch that finished the run, returns it with that launch's data blend.
fn as_finished_launch(view: &RunView, snapshot: &Snapshot) -> Option<Snapshot> {
    let last = view.snapshot.as_ref()?;
    let attempt = view.run.attempt.as_ref()?;
    let mut candidate = snapshot.clone();
    candidate.config.blend.clone_from(&last.config.blend);
    let is_same_launch = candidate.config.name == last.config.name
        && candidate.config.data == last.config.data
        && candidate.has_same_launch(last);
    (is_same_launch && view.run.has_finished(&attempt.spec)).then_some(candidate)
}

/// Names the arguments that the last launch had after `--`, and that this one has nowhere.
fn dropped_arguments_warning(view: &RunView, snapshot: &Snapshot) -> Option<String> {
    let last = view.snapshot.as_ref().filter(|last| last.config.name == snapshot.config.name)?;
    let kept: Vec<String> = snapshot.config.job.args.iter().map(|argument| argument.0.clone()).collect();
    let shown = Redactor::for_run(&last.config).arguments(&last.extra_args);
    let mut dropped = Vec::new();
    let mut start = 0;
    // A flag and the values that follow it are one argument.
    for argument in last.extra_args.chunk_by(|_, next| !next.starts_with('-') && !next.contains('=')) {
        let is_kept = kept.windows(argument.len()).any(|words| words == argument);
        let name = argument[0].split('=').next();
        let is_replaced = snapshot.extra_args.iter().any(|word| word.split('=').next() == name);
        if !is_kept && !is_replaced {
            dropped.extend_from_slice(&shown[start..start + argument.len()]);
        }
        start += argument.len();
    }
    (!dropped.is_empty()).then(|| {
        format!(
            "this start drops `-- {}`, which the last launch had; pass that again, or add it to job.args",
            text::shell_line(&dropped)
        )
    })
}

/// A scratch run resumes only if it was stopped and its checkpoint is not gone. Any other starts over, so that a trial
/// can be repeated.
fn can_resume_scratch_run(view: &RunView) -> Result<bool> {
    if view.phase() != Phase::Stopped {
        return Ok(false);
    }
    match &view.run.checkpoint {
        Some(checkpoint) => Ok(reading::symlink_metadata(&checkpoint.path).exists()?),
        None => Ok(true),
    }
}

/// Writes `snapshot` to the state folder. Returns the run's spec, and the config without secrets for the journal.
pub fn save_snapshot(store: &Store, view: &RunView, snapshot: &Snapshot) -> Result<(RunSpec, serde_json::Value)> {
    let spec = snapshot.save(store, view.run.attempt.as_ref().map(|attempt| &attempt.spec))?;
    Ok((spec, serde_json::to_value(snapshot.config.without_secrets())?))
}

/// Turns the supervisor's reply to a launch into a sentence for the user, or into an error if the launch was refused.
pub fn describe_reply(store: &Store, reply: &Reply, view: &RunView) -> Result<String> {
    let name = view.run.spec().map_or("the run", |spec| &spec.name);
    let attempt = view.run.attempt.as_ref();
    Ok(match reply {
        Reply::Noted => format!("The supervisor of {name} will act on that; see `trainctl status`."),
        Reply::Launched { attempt: number } if view.is_queued => {
            format!("Submitted {name}, attempt {number}, which waits in the queue. Follow it with `trainctl status`.")
        }
        Reply::Launched { attempt: number } => {
            let resumes_from = attempt.and_then(|attempt| attempt.non_persistent.or(attempt.resumes_from));
            let resuming = resumes_from.map(|step| format!(", resuming from step {step}")).unwrap_or_default();
            format!(
                "Launched {name}, attempt {number}{resuming}. Follow it with `trainctl status` and `trainctl logs -f`."
            )
        }
        Reply::Adopted if view.phase() == Phase::Stopping => {
            format!("Adopted {name}. A stop was under way, and it continues.")
        }
        Reply::Adopted => format!("Adopted {name}, whose job was left as it was."),
        Reply::AlreadyFinished => {
            let at = view.step().map(|step| format!(" at step {step}")).unwrap_or_default();
            format!(
                "{name} has finished{at}. To launch it again, change its arguments, for instance to train for more \
                 steps, or use `trainctl rollback`."
            )
        }
        Reply::NotLaunched { why } => bail!("{name} was not launched: {why}"),
        _ => {
            let by = store.supervisor_pid().map(|pid| format!(" by pid {pid}")).unwrap_or_default();
            bail!(ExitError::WrongState(format!(
                "{name} is already supervised{by}; see `trainctl status`, or use `trainctl restart`"
            )))
        }
    })
}

/// What `start` would launch.
pub struct LaunchPreview {
    pub snapshot: Snapshot,
    /// The launch as a command line for a shell, with secrets hidden.
    pub command: String,
}

/// Works out the launch without changing anything.
pub fn preview(selection: &Selection, extra_args: &[String], frontend: &dyn Frontend) -> Result<LaunchPreview> {
    let project = Project::find(selection)?;
    let view = RunView::of(&project.store())?;
    let mut snapshot = project.snapshot(&project.source(&view), selection.overrides.clone(), extra_args.to_vec())?;
    snapshot.config.attempt = view.run.attempt.map_or(1, |latest| latest.number + 1);
    snapshot.config.blend = prelaunch::prepared_blend(&snapshot.config);
    if snapshot.config.data.is_some() && snapshot.config.blend.is_none() {
        frontend.note("note: the data's placeholders are filled in once `trainctl prepare` has run");
    }
    let command = runtime::describe(&snapshot).map_err(ExitError::Usage)?;
    Ok(LaunchPreview { snapshot, command })
}

impl LaunchPreview {
    /// Checks the files that the config names. The config may be meant for another machine, so even a problem is only
    /// a warning here.
    pub fn warnings(&self) -> Vec<String> {
        let findings = checks::check_files(&self.snapshot, None);
        [findings.problems, findings.warnings].concat()
    }
}
