//! The run as it is now, for the commands that look. It writes nothing and needs no supervisor.

use std::collections::VecDeque;
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use anyhow::Result;
use jiff::Timestamp;

use super::mount_monitor;
use crate::domain::framework::Progress;
use crate::domain::retention::Forecast;
use crate::domain::run::{
    self, Action, Event, JobOperation, JobReport, Now, Outage, Phase, Presence, Rank, Run, State,
};
use crate::error::Refusal;
use crate::job::Job;
use crate::report::step_time::{self, StepTime};
use crate::shim::NodeFolder;
use crate::store::preparing::Preparing;
use crate::store::timeline::Timeline;
use crate::store::{Cache, HostRun, Snapshot, Store};
use crate::sys::procfs::ProcessId;
use crate::sys::{disk, mounts, parallel, reading, user};

/// A mount that hangs must not keep a look from answering.
pub const FOLDER_ANSWERS_WITHIN: Duration = Duration::from_millis(500);
const SCAN_ENDS_WITHIN: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct View {
    pub run: Run,
    pub supervised: bool,
    pub preparing: Option<Preparing>,
    /// The journal has an open attempt. If `run` has none, the job ended while no supervisor lived.
    pub unsettled: bool,
    pub journal_length: u64,
    pub progress: Progress,
    pub ranks: Vec<Rank>,
    pub armed: bool,
    pub bytes_arrived: u64,
    /// The supervisor's, while there is one.
    pub forecast: Option<Forecast>,
    /// Why the job's state cannot be confirmed.
    pub unreachable: Option<String>,
    pub other_host: Option<String>,
    pub snapshot: Option<Snapshot>,
    pub container: Option<String>,
    pub log: Option<PathBuf>,
    pub folders: Vec<NodeFolder>,
    pub nodes: Vec<String>,
    pub is_queued: bool,
    /// Of a job that runs.
    pub pace: Option<StepTime>,
    pub stepped_at: Option<Timestamp>,
    pub supervisor_pid: Option<u32>,
    /// The job's log cannot grow, so `progress` may be behind.
    pub log_is_full: bool,
    /// The run's folder does not answer, and this is what the host last heard from a supervisor.
    pub is_remembered: bool,
}

impl View {
    pub fn of(store: &Store) -> Result<Self> {
        store.check_access()?;
        // The lock first: a supervisor that exits in between has by then journaled the end.
        let supervised = store.is_supervised()?;
        let Cache { journal_length, run, cursor, bytes_arrived, armed, forecast, .. } = Cache::load(store)?;
        let supervised = supervised || store.is_supervised()?;
        let unsettled = run.open_attempt().is_some();
        let mut view = Self { run, supervised, unsettled, journal_length, bytes_arrived, armed, ..Self::default() };
        view.forecast = forecast.filter(|_| supervised && unsettled);
        view.supervisor_pid = supervised.then(|| store.supervisor_pid()).flatten();
        view.preparing = Preparing::of(store, &view.run);
        let Some(attempt) = &view.run.attempt else { return Ok(view) };

        let mut job = Job::open(store, attempt, &cursor)?;
        view.other_host = job.other_host()?.filter(|_| unsettled).map(str::to_owned);
        if unsettled && !supervised {
            view.preview(&mut job)?;
        } else {
            job.skim_logs();
        }
        let lives = |rank: &Rank| rank.local_pid().is_none_or(|pid| ProcessId { pid, start: rank.start }.is_alive());
        let running = view.run.open_attempt().is_some_and(|attempt| attempt.is_live());
        view.ranks = job.cursor.ranks.iter().filter(|rank| running && lives(rank)).cloned().collect();
        view.container = job.container().filter(|_| running);
        view.log = job.log().map(ToOwned::to_owned);
        view.folders = job.folders().cloned().collect();
        view.nodes = job.node_names();
        let has_launched = view.run.attempt.as_ref().is_some_and(|attempt| attempt.was_launched());
        view.is_queued = running && has_launched && job.is_queued();
        if running {
            view.log_is_full =
                disk::free(store.runtime_dir()).is_ok_and(|free| free.is_some_and(|(bytes, _)| bytes == 0));
            let marks = Timeline::of(store, &job.cursor.attempt_id).last(step_time::RECENT);
            view.pace = StepTime::of(&marks);
            // With no supervisor, the marks fall behind.
            let last = marks.windows(2).rfind(|pair| pair[0].step != pair[1].step).filter(|_| supervised);
            view.stepped_at = last.map(|pair| pair[1].at);
        }
        view.progress = job.cursor.progress;
        view.snapshot = Some(Snapshot::clone(&job.snapshot));
        // The log can be a moment ahead of the supervisor.
        if let Some(attempt) = &mut view.run.attempt
            && view.progress.training_began()
        {
            attempt.note_training();
        }
        Ok(view)
    }

    /// For a command that follows the run through an outage. `None` while the run's folder fails.
    pub fn of_unless_away(store: &Store) -> Result<Option<Self>> {
        match Self::of(store) {
            Err(error) if reading::is_transient(&error) => Ok(None),
            view => view.map(Some),
        }
    }

    /// It reads nothing but this host's own disk. `None` if no supervisor has left anything there.
    pub fn remembered(host: &HostRun) -> Option<Self> {
        let (summary, Cache { run, cursor, bytes_arrived, armed, forecast, .. }) = (host.summary()?, host.cache()?);
        let supervised = host.is_locked().ok()?;
        let running = run.open_attempt().is_some_and(|attempt| attempt.is_live());
        Some(Self {
            supervised,
            supervisor_pid: host.supervisor_pid().filter(|_| supervised),
            unsettled: run.open_attempt().is_some(),
            nodes: run.spec().map(|spec| spec.nodes.clone()).unwrap_or_default(),
            ranks: if running { cursor.ranks } else { Vec::new() },
            progress: cursor.progress,
            container: summary.container.filter(|_| running),
            log: summary.log,
            is_remembered: true,
            run,
            bytes_arrived,
            armed,
            forecast,
            ..Self::default()
        })
    }

    /// The outage that the supervisor is waiting out, and when it began.
    pub fn outage(&self) -> Option<&(Timestamp, Outage)> {
        self.run.outage.as_ref().filter(|_| self.supervised || self.is_remembered)
    }

    /// Runs the machine on what a supervisor would see, keeping its conclusions and doing none of its actions.
    fn preview(&mut self, job: &mut Job) -> Result<()> {
        let mut state = State::recover(Run { outage: None, ..std::mem::take(&mut self.run) });
        let mut events = VecDeque::from([Event::Tick]);
        // Time stands still, so no poll comes due twice.
        let now = Now { wall: Timestamp::now(), uptime: Duration::ZERO };
        while let Some(event) = events.pop_front() {
            for action in run::step(&mut state, now, event) {
                events.extend(match action {
                    Action::OnJob(_, JobOperation::Observe { .. }) => Some(Event::Job(Box::new(match job.glance() {
                        Err(unknown) if !unknown.is_transient => {
                            JobReport { presence: Presence::Unreachable(unknown.to_string()), ..JobReport::default() }
                        }
                        seen => seen?,
                    }))),
                    Action::OnJob(_, JobOperation::CleanUp) => Some(Event::CleanedUp(Ok(()))),
                    Action::Scan(_, request) => {
                        let mut scanner = job.scanner();
                        self.unreachable = checkpoint_folder_trouble(job)?.map(|outage| outage.to_string());
                        let scan = || parallel::within(SCAN_ENDS_WITHIN, move || scanner.scan(&request));
                        self.unreachable.is_none().then(scan).flatten().map(Event::Checkpoints)
                    }
                    Action::Round(_, round) => Some(Event::Round(round.task, Box::default())),
                    _ => None,
                });
            }
        }
        self.armed = state.is_armed();
        if let Some(Presence::Unreachable(why)) = state.job().map(|job| &job.presence) {
            self.unreachable = Some(why.clone());
        }
        self.run = state.run;
        Ok(())
    }

    /// The supervisor hears of it at its next look.
    pub fn assume_dead(&self, store: &Store, node: &str) -> Result<()> {
        let missing = || Refusal::WrongState("the run has never been launched; leave out --assume-dead".to_owned());
        store.open_for_writing()?;
        Job::open(store, self.run.attempt.as_ref().ok_or_else(missing)?, &Default::default())?
            .assume_dead(node, &user::caller())
    }

    pub fn phase(&self) -> Phase {
        let phase = self.run.phase(self.supervised);
        if self.preparing.is_some() && !phase.is_active() { Phase::Preparing } else { phase }
    }

    pub fn tokens_per_second(&self) -> Option<f64> {
        Some(self.progress.tokens_per_step()? as f64 / self.pace?.step_seconds)
    }

    pub fn seconds_left(&self) -> Option<f64> {
        Some(self.progress.target?.checked_sub(self.step()?)? as f64 * self.pace?.overall_step_seconds)
    }

    pub fn checkpoint_saved_at(&self) -> Option<SystemTime> {
        let path =
            self.run.checkpoint.as_ref().filter(|_| !self.is_remembered && self.outage().is_none())?.path.clone();
        parallel::within(FOLDER_ANSWERS_WITHIN, move || path.metadata()?.modified())?.ok()
    }

    /// The last step known to be trained.
    pub fn step(&self) -> Option<u64> {
        let attempt = self.run.attempt.as_ref()?;
        if self.run.rolled_back {
            return self.run.checkpoint.as_ref().map(|checkpoint| checkpoint.step);
        }
        let at_end = attempt.result().and_then(|end| end.step);
        at_end.or(self.progress.step).or(self.progress.first_step).or(self
            .run
            .checkpoint
            .as_ref()
            .map(|checkpoint| checkpoint.step))
    }
}

/// A scan of a healthy folder may take long, so a hung one is told by a quick probe first.
fn checkpoint_folder_trouble(job: &Job) -> Result<Option<Outage>> {
    let dir = job.snapshot.config.checkpoints.dir.as_ref().filter(|dir| !mounts::is_local(dir));
    Ok(dir.map(|dir| mount_monitor::probe_from_a_command(dir)).transpose()?.flatten())
}
