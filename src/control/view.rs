//! The run's current state, for `status` and every other command that reads it. Reading writes nothing, and needs no
//! supervisor.

use std::collections::VecDeque;
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use anyhow::{Result, bail};
use jiff::Timestamp;

use super::mount_monitor;
use crate::domain::data_state::DataState;
use crate::domain::framework::Progress;
use crate::domain::retention::Forecast;
use crate::domain::run::{
    self, Action, Event, JobOperation, JobReport, Now, Outage, Phase, Presence, Rank, Run, ScanRequest, State,
};
use crate::error::ExitError;
use crate::job::Job;
use crate::report::step_time::{self, StepTime};
use crate::shim::{NodeFolder, data_state};
use crate::store::preparing::Preparing;
use crate::store::timeline::Timeline;
use crate::store::{Cache, HookFiles, HooksProgress, HostRun, LogCursor, QueuedStart, Snapshot, Store};
use crate::sys::procfs::ProcessId;
use crate::sys::{disk, mounts, parallel, reading, user};

/// How long a command waits for an optional detail from a folder, so that a hung mount cannot block the command.
pub const FOLDER_TIMEOUT: Duration = Duration::from_millis(500);
const SCAN_TIMEOUT: Duration = Duration::from_secs(10);

/// The run at one moment, put together from the journal, the job's files and the job's runtime.
#[derive(Default)]
pub struct RunView {
    /// The run as the journal has it. With no supervisor, it also includes what a supervisor would conclude now.
    pub run: Run,
    /// A supervisor is running.
    pub supervised: bool,
    /// What a command is doing to prepare a launch, if one is.
    pub preparing: Option<Preparing>,
    /// The `start --after` that has yet to launch the run, or that failed to.
    pub queued: Option<QueuedStart>,
    /// What the run's hooks are doing, if it has any.
    pub hooks: Option<HooksProgress>,
    /// The journal has an open attempt. If `run` has none, the job ended while no supervisor was running.
    pub journal_has_open_attempt: bool,
    /// How many bytes of the journal `run` includes.
    pub journal_length: u64,
    /// What the job's logs say.
    pub progress: Progress,
    /// The ranks that are running.
    pub ranks: Vec<Rank>,
    /// The job would save on its stop signal.
    pub armed: bool,
    /// How much of the save that a stop waits for has reached the disk.
    pub bytes_arrived: u64,
    /// The supervisor's forecast of the disk space, while a supervisor watches an attempt.
    pub forecast: Option<Forecast>,
    /// Why the job's state cannot be confirmed.
    pub unreachable: Option<String>,
    /// The host that launched the open attempt, if that is not this host.
    pub other_host: Option<String>,
    /// The order in which the latest attempt reads the data of `[data]`, if that is known.
    pub data_state: Option<DataState>,
    /// The latest attempt's config.
    pub snapshot: Option<Snapshot>,
    /// The first node's container, while the job is running.
    pub container: Option<String>,
    /// The first node's log.
    pub log: Option<PathBuf>,
    /// The latest attempt's folder for each node.
    pub folders: Vec<NodeFolder>,
    /// The names of those nodes.
    pub nodes: Vec<String>,
    /// The job is waiting in a scheduler's queue.
    pub is_queued: bool,
    /// The recent step time, while the job is running.
    pub step_time: Option<StepTime>,
    /// When the step count last changed, while the job is running under a supervisor.
    pub last_step_at: Option<Timestamp>,
    pub supervisor_pid: Option<u32>,
    /// The disk with the job's log is full, so `progress` may be behind.
    pub log_is_full: bool,
    /// The run's folder is unavailable, and this view is the last state that a supervisor saved on this host.
    pub is_from_host_cache: bool,
}

impl RunView {
    /// Reads the run from its folder.
    pub fn of(store: &Store) -> Result<Self> {
        store.check_access()?;
        // The lock is checked before the journal is read, because a supervisor journals the end before it exits. It is
        // checked again afterwards, for a supervisor that has started in between.
        let was_supervised = store.is_supervised()?;
        let Cache { journal_length, run, cursor, bytes_arrived, armed, forecast, .. } = Cache::load(store)?;
        let supervised = was_supervised || store.is_supervised()?;
        let journal_has_open_attempt = run.open_attempt().is_some();
        let mut view =
            Self { run, supervised, journal_has_open_attempt, journal_length, bytes_arrived, armed, ..Self::default() };
        if supervised && journal_has_open_attempt {
            view.forecast = forecast;
        }
        if supervised {
            view.supervisor_pid = store.supervisor_pid();
        }
        view.preparing = Preparing::of(store, &view.run);
        if let Some(attempt) = &view.run.attempt {
            let job = Job::open(store, attempt, &cursor)?;
            view.read_job(store, job)?;
        }
        if !view.phase().is_active() {
            view.queued = QueuedStart::of(store)?;
        }
        if view.snapshot.as_ref().is_some_and(|snapshot| !snapshot.config.hooks().is_empty()) {
            view.hooks = HookFiles::of(store).progress();
        }
        Ok(view)
    }

    /// Like [`Self::of`], but returns `None` while the run's folder is unavailable. This is for a command that follows
    /// the run through an outage.
    pub fn read_if_available(store: &Store) -> Result<Option<Self>> {
        match Self::of(store) {
            Err(error) if reading::is_transient(&error) => Ok(None),
            view => view.map(Some),
        }
    }

    /// Reads the last state that a supervisor saved on this host's own disk, without using any mount. Returns `None` if
    /// there is no such state.
    pub fn from_host_cache(host: &HostRun) -> Option<Self> {
        let summary = host.summary()?;
        let Cache { run, cursor, bytes_arrived, armed, forecast, .. } = host.cache()?;
        let supervised = host.is_locked().ok()?;
        let is_running = is_job_running(&run);
        Some(Self {
            supervised,
            supervisor_pid: if supervised { host.supervisor_pid() } else { None },
            journal_has_open_attempt: run.open_attempt().is_some(),
            nodes: run.spec().map(|spec| spec.nodes.clone()).unwrap_or_default(),
            ranks: if is_running { cursor.ranks } else { Vec::new() },
            progress: cursor.progress,
            container: if is_running { summary.container } else { None },
            log: summary.log,
            is_from_host_cache: true,
            run,
            bytes_arrived,
            armed,
            forecast,
            ..Self::default()
        })
    }

    /// The outage that the supervisor is waiting out, and when it began.
    pub fn outage(&self) -> Option<&(Timestamp, Outage)> {
        if self.supervised || self.is_from_host_cache { self.run.outage.as_ref() } else { None }
    }

    /// Records the operator's assurance that a node is off. The supervisor finds that at its next poll.
    pub fn assume_dead(&self, store: &Store, node: &str) -> Result<()> {
        store.open_for_writing()?;
        let Some(attempt) = &self.run.attempt else {
            bail!(ExitError::WrongState("the run has never been launched; leave out --assume-dead".to_owned()));
        };
        Job::open(store, attempt, &LogCursor::default())?.assume_dead(node, &user::caller())
    }

    /// The run's state, as `status` names it.
    pub fn phase(&self) -> Phase {
        let phase = self.run.phase(self.supervised);
        if self.preparing.is_some() && !phase.is_active() { Phase::Preparing } else { phase }
    }

    /// The recent throughput of all ranks together, not counting saves and evaluations.
    pub fn tokens_per_second(&self) -> Option<f64> {
        Some(self.progress.tokens_per_step()? as f64 / self.step_time?.step_seconds)
    }

    /// The estimated time until the last step, including saves and evaluations.
    pub fn seconds_left(&self) -> Option<f64> {
        let steps_left = self.progress.target?.checked_sub(self.step()?)?;
        Some(steps_left as f64 * self.step_time?.overall_step_seconds)
    }

    /// When the newest good checkpoint was written. Returns `None` if its folder does not answer quickly.
    pub fn checkpoint_saved_at(&self) -> Option<SystemTime> {
        if self.is_from_host_cache || self.outage().is_some() {
            return None;
        }
        let path = self.run.checkpoint.as_ref()?.path.clone();
        parallel::with_timeout(FOLDER_TIMEOUT, move || path.metadata()?.modified())?.ok()
    }

    /// Whether the run is waiting for another. A request whose launch has failed stays on record, and does not count.
    pub fn is_queued(&self) -> bool {
        self.queued.as_ref().is_some_and(|queued| queued.error.is_none())
    }

    /// The earliest step that the job may still have to train.
    pub fn next_step(&self) -> u64 {
        let live = self.run.live_attempt();
        let trained = if live.is_some() { self.step() } else { self.run.checkpoint_step() };
        // A job that logs seldom is past its last logged step, at least as far as the change that it has just applied.
        let last_change = live.and_then(|attempt| attempt.last_change_at);
        trained.unwrap_or(0).saturating_add(1).max(last_change.unwrap_or(0))
    }

    /// The last step that is known to be trained.
    pub fn step(&self) -> Option<u64> {
        let attempt = self.run.attempt.as_ref()?;
        let checkpoint_step = self.run.checkpoint.as_ref().map(|checkpoint| checkpoint.step);
        if self.run.rolled_back {
            return checkpoint_step;
        }
        let final_step = attempt.result().and_then(|result| result.step);
        final_step.or(self.progress.step).or(self.progress.first_step).or(checkpoint_step)
    }

    /// Fills in what the latest attempt's job shows.
    fn read_job(&mut self, store: &Store, mut job: Job) -> Result<()> {
        let other_host = job.other_host()?;
        if self.journal_has_open_attempt {
            self.other_host = other_host.map(str::to_owned);
        }
        if self.journal_has_open_attempt && !self.supervised {
            self.simulate_supervisor(&mut job)?;
        } else {
            job.skim_logs();
        }
        self.log = job.first_log().map(ToOwned::to_owned);
        self.folders = job.folders().cloned().collect();
        self.nodes = job.node_names();
        if job.snapshot.config.blend.is_some() {
            self.data_state = data_state::read(&self.folders).ok().flatten();
        }
        if is_job_running(&self.run) {
            self.read_running_job(store, &job);
        }
        self.progress = job.cursor.progress;
        self.snapshot = Some(Snapshot::clone(&job.snapshot));
        // The log can be a moment ahead of the supervisor.
        if let Some(attempt) = &mut self.run.attempt
            && self.progress.training_began()
        {
            attempt.mark_trained();
        }
        Ok(())
    }

    fn read_running_job(&mut self, store: &Store, job: &Job) {
        self.ranks = job.cursor.ranks.iter().filter(|rank| may_be_running(rank)).cloned().collect();
        self.container = job.container();
        let was_launched = self.run.attempt.as_ref().is_some_and(|attempt| attempt.was_launched());
        self.is_queued = was_launched && job.is_queued();
        self.log_is_full = matches!(disk::free_space(store.runtime_dir()), Ok(Some((0, _))));
        let marks = Timeline::of(store, &job.cursor.attempt_id).last(step_time::RECENT_MARKS);
        self.step_time = StepTime::of(&marks);
        // Only a supervisor adds marks, so without one the last mark is not the last step.
        if self.supervised {
            self.last_step_at = marks.windows(2).rfind(|pair| pair[0].step != pair[1].step).map(|pair| pair[1].at);
        }
    }

    /// Works out what a supervisor would conclude if one started now, such as that the job has failed.
    ///
    /// It runs the state machine, answers its requests to read, and carries out none of its other actions.
    fn simulate_supervisor(&mut self, job: &mut Job) -> Result<()> {
        let mut state = State::recover(Run { outage: None, ..std::mem::take(&mut self.run) });
        let mut events = VecDeque::from([Event::Tick]);
        // The clock stands still, so that no poll comes due twice.
        let now = Now { wall: Timestamp::now(), uptime: Duration::ZERO };
        while let Some(event) = events.pop_front() {
            for action in run::step(&mut state, now, event) {
                if let Some(answer) = self.simulate_action(job, action)? {
                    events.push_back(answer);
                }
            }
        }
        self.armed = state.is_armed();
        if let Some(Presence::Unreachable(why)) = state.job().map(|job| &job.presence) {
            self.unreachable = Some(why.clone());
        }
        self.run = state.run;
        Ok(())
    }

    /// Returns the event that answers the action, if the simulation has one.
    fn simulate_action(&mut self, job: &mut Job, action: Action) -> Result<Option<Event>> {
        Ok(match action {
            Action::OnJob(_, JobOperation::Observe { .. }) => {
                let report = match job.observe_read_only() {
                    Err(failure) if !failure.is_transient => {
                        JobReport { presence: Presence::Unreachable(failure.to_string()), ..JobReport::default() }
                    }
                    report => report?,
                };
                Some(Event::Job(Box::new(report)))
            }
            Action::OnJob(_, JobOperation::CleanUp) => Some(Event::CleanedUp(Ok(()))),
            Action::Scan(_, request) => self.scan_checkpoints(job, request)?,
            Action::Maintain(_, request) => Some(Event::MaintenanceDone(request.task, Box::default())),
            _ => None,
        })
    }

    /// Returns `None` if the checkpoint folder is unavailable or the scan takes too long.
    fn scan_checkpoints(&mut self, job: &Job, request: ScanRequest) -> Result<Option<Event>> {
        // A scan of a healthy folder may be slow too, so a hung mount is detected by a quick probe first.
        let outage = match &job.snapshot.config.checkpoints.dir {
            Some(dir) if !mounts::is_local(dir) => mount_monitor::probe_in_child(dir)?,
            _ => None,
        };
        self.unreachable = outage.map(|outage| outage.to_string());
        if self.unreachable.is_some() {
            return Ok(None);
        }
        let mut scanner = job.scanner();
        Ok(parallel::with_timeout(SCAN_TIMEOUT, move || scanner.scan(&request)).map(Event::Checkpoints))
    }
}

fn is_job_running(run: &Run) -> bool {
    run.open_attempt().is_some_and(|attempt| attempt.is_live())
}

/// A rank whose process cannot be checked from this host is assumed to be running.
fn may_be_running(rank: &Rank) -> bool {
    rank.local_pid().is_none_or(|pid| ProcessId { pid, start: rank.start }.is_alive())
}
