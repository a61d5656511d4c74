//! The machine itself: its [`State`], and the [`step`] function that advances it.
//!
//! `step` takes in one event and then runs every rule, in a fixed order. A rule looks at the current state, not at the
//! event, and does nothing unless its conditions hold. A supervisor that has just recovered from a crash therefore
//! needs no special code: it polls the job, and the same rules carry on.
//!
//! The rules are methods of [`Transition`], and each child module adds those for one concern:
//!
//! | Module | Concern |
//! |---|---|
//! | `events` | Taking an event into the state |
//! | `polling`, `polled` | Asking for reports on the job and its checkpoints |
//! | `observe` | Recording what those reports show |
//! | `requests` | Acting on commands' requests, and answering them |
//! | `launch`, `conclude` | Beginning an attempt; giving it a result and closing it |
//! | `stop` | Carrying out a stop |
//! | `wrong_start` | Stopping a job that did not resume from its checkpoint |
//! | `deadline` | Stopping in time for a time limit |
//! | `watchdog` | Hangs, slowdowns and bad losses |
//! | `saves` | Saves that fail or do not happen |
//! | `steering` | Saves on request, the learning rate and skipped steps |
//! | `nodes` | Killing the remaining nodes after one has failed |
//! | `outage` | Waiting for a mount that is unavailable |
//! | `maintenance` | Pruning, hashing and a full disk |

mod conclude;
mod deadline;
mod events;
mod launch;
mod maintenance;
mod nodes;
mod observe;
mod outage;
mod polled;
mod polling;
mod requests;
mod saves;
mod steering;
mod stop;
mod watchdog;
mod wrong_start;

use std::time::Duration;

use jiff::Timestamp;

use super::arming::{HandlerStatus, handler_status};
use crate::domain::retention::Forecast;
use crate::domain::run::{
    Action, CheckpointReport, Event, Incident, JobOperation, JobReport, JournalEntry, Record, Run, ended_nodes,
};
use maintenance::Maintenance;
use nodes::NodeFailureTimers;
pub use observe::SAVES_ELSEWHERE_PREFIX;
use outage::Mounts;
use polled::Polled;
use requests::Callers;
use saves::AwaitedSave;
use steering::{SteeringCallers, SteeringTracker};
use stop::StopTracker;
use watchdog::DeviceWatch;
use watchdog::Watchdog;
pub use watchdog::activity;

/// The machine gets an event at least this often.
const MAX_TICK_INTERVAL: Duration = Duration::from_secs(1);
/// Signals and kills are safe to repeat, and are repeated at this interval until they show an effect.
const RESEND_INTERVAL: Duration = Duration::from_secs(2);
/// A network file system can return stale contents. Bad news from one is believed once it has lasted this long.
const NETWORK_FS_SETTLE_TIME: Duration = Duration::from_secs(30);

/// The current time, which the machine is given because it reads no clock.
#[derive(Clone, Copy, Debug)]
pub struct Now {
    /// The wall clock, for the journal and for stops that are scheduled at a time of day.
    pub wall: Timestamp,
    /// The time since the supervisor started. Timers use this, so that setting the wall clock does not move them.
    pub uptime: Duration,
}

/// Everything that the machine knows. Only `run` survives a crash, and the rest is observed again afterwards.
///
/// A point in time is a `Duration` of uptime, here and in the child modules, unless a comment says otherwise.
#[derive(Debug, Default)]
pub struct State {
    /// What the journal says.
    pub run: Run,
    callers: Callers,
    steering_callers: SteeringCallers,
    observed: Observations,
    maintenance: Maintenance,
    mounts: Mounts,
    devices: DeviceWatch,
    /// After a transient failure to launch or to clean up, the attempt is not closed before this time.
    retry_at: Duration,
    /// When the back-off before the pending restart ends.
    launch_at: Option<Duration>,
    /// The host is shutting down, so a pending launch is left for the supervisor that starts after the boot.
    pub host_is_going_down: bool,
    /// This supervisor was started only to record a change to a run with no job, so it launches nothing.
    is_only_recording: bool,
}

/// What this supervisor has seen of the open attempt. Each attempt begins with a new one.
#[derive(Debug, Default)]
struct Observations {
    job: Polled<JobReport>,
    checkpoints: Polled<CheckpointReport>,
    /// The slow operation that a worker is carrying out on the job. There is never more than one.
    in_progress: Option<SlowOperation>,
    stop: StopTracker,
    steering: SteeringTracker,
    watchdog: Watchdog,
    node_failure: NodeFailureTimers,
    awaited_save: Option<AwaitedSave>,
    /// Since when scans have missed the newest checkpoint that the journal knows of.
    checkpoint_missing_since: Option<Duration>,
    /// When this supervisor first saw that the job had exited and that its attempt needed a result.
    result_due_since: Option<Duration>,
    /// The shim has been told that the stop handler is armed.
    shim_knows_armed: bool,
}

/// An operation on the job whose answer the machine has to wait for.
#[derive(Clone, Copy, Debug, PartialEq)]
enum SlowOperation {
    Launch,
    Examine,
    CleanUp,
}

impl Observations {
    fn is_launching(&self) -> bool {
        self.in_progress == Some(SlowOperation::Launch)
    }

    /// Whether no worker owes an answer about this attempt. A late answer could be mistaken for the next attempt's.
    fn awaits_no_answer(&self) -> bool {
        !self.job.is_in_flight() && !self.checkpoints.is_in_flight() && self.in_progress.is_none()
    }

    /// Marks the reports on the job and its checkpoints as out of date, so that new ones are requested.
    fn invalidate_reports(&mut self) {
        self.job.invalidate();
        self.checkpoints.invalidate();
    }
}

impl State {
    /// The state of a supervisor that has just started, and knows only what the journal says.
    pub fn recover(run: Run) -> Self {
        Self { run, ..Self::default() }
    }

    /// The latest report on the job that could be read.
    pub fn job(&self) -> Option<&JobReport> {
        self.observed.job.latest()
    }

    /// The latest scan of the checkpoint folder that could be believed.
    pub fn checkpoints(&self) -> Option<&CheckpointReport> {
        self.observed.checkpoints.latest()
    }

    /// Whether the stop signal would make the job save and exit.
    pub fn is_armed(&self) -> bool {
        let (Some(job), Some(attempt)) = (self.job(), self.run.open_attempt()) else { return false };
        handler_status(job, attempt.policy()) == HandlerStatus::Armed
    }

    /// The latest forecast for the checkpoint disk.
    pub fn forecast(&self) -> Option<&Forecast> {
        self.maintenance.forecast.as_ref()
    }

    /// The uptime at which to send an [`Event::Tick`], if no other event comes first.
    pub fn next_tick(&self, uptime: Duration) -> Duration {
        let timers = [
            self.observed.job.next_due(),
            self.observed.checkpoints.next_due(),
            self.maintenance.next_disk_poll,
            self.retry_at,
            self.launch_at.unwrap_or_default(),
        ];
        timers.into_iter().filter(|due| *due > uptime).fold(uptime + MAX_TICK_INTERVAL, Duration::min)
    }

    /// Whether a pending launch is to be left for the next supervisor.
    fn leaves_launch_pending(&self) -> bool {
        self.host_is_going_down || self.is_only_recording
    }

    /// Whether the supervisor has nothing left to do.
    fn should_exit(&self) -> bool {
        let Some(attempt) = self.run.open_attempt() else {
            let will_launch = self.run.pending_launch.is_some() && !self.leaves_launch_pending();
            return !will_launch && self.callers.all_answered() && self.steering_callers.is_empty();
        };
        // A host's shutdown must not wait for a mount for ever. The supervisor after the boot closes the attempt.
        let can_do_no_more =
            attempt.has_exited() || attempt.stop.as_ref().is_some_and(|stop| !stop.timed_out.is_empty());
        self.host_is_going_down && self.run.outage.is_some() && can_do_no_more
    }
}

/// Advances the machine by one event, and returns what the supervisor must do, in order.
pub fn step(state: &mut State, now: Now, event: Event) -> Vec<Action> {
    let mut transition = Transition { state, now, actions: Vec::new() };

    // Bring the state and the journal up to date.
    transition.handle_event(event);
    transition.record_job_changes();
    transition.record_applied_changes();
    transition.record_checkpoint_changes();
    transition.record_exit();
    transition.track_outage();

    // Decide whether the job should be stopped or killed.
    transition.stop_after_wrong_start();
    transition.handle_requests();
    transition.stop_before_disk_fills();
    transition.run_watchdog();
    transition.check_saves();
    transition.kill_remaining_nodes();
    transition.stop_before_deadline();
    transition.steer();
    transition.poll_devices();

    // Move the run along, and ask for the next reports.
    transition.advance_stop();
    transition.conclude_attempt();
    transition.schedule_maintenance();
    transition.launch_if_due();
    transition.answer_callers();
    transition.answer_steering_callers();
    transition.poll();

    if transition.state.should_exit() {
        transition.actions.push(Action::Exit);
    }
    transition.actions
}

/// One call of [`step`] in progress: the state that it changes, and the actions that it has produced so far.
struct Transition<'a> {
    state: &'a mut State,
    now: Now,
    actions: Vec<Action>,
}

impl Transition<'_> {
    /// Applies a record to the run, has it written to the journal, and sends an alert if it deserves one.
    fn record(&mut self, record: Record) {
        let entry = JournalEntry { at: self.now.wall, record };
        self.state.run.apply(&entry);

        let run = &self.state.run;
        let incident = if run.attempt.as_ref().is_some_and(|attempt| attempt.spec.has_alerts) {
            Incident::for_entry(&entry, run, self.state.job().and_then(|job| job.progress.step))
        } else {
            None
        };
        self.actions.push(Action::Record(entry.into()));
        if let Some(incident) = incident {
            self.actions.push(Action::Alert(incident.into()));
        }
    }

    /// Records a warning for the open attempt, unless it already has the same one.
    fn warn(&mut self, message: String) {
        if self.state.run.open_attempt().is_some_and(|attempt| !attempt.warnings.contains(&message)) {
            self.record(Record::Warning { message });
        }
    }

    /// Asks for an operation on the open attempt's job.
    fn on_job(&mut self, operation: JobOperation) {
        if let Some(attempt) = self.state.run.open_attempt() {
            self.actions.push(Action::OnJob(Box::new(attempt.clone()), operation));
        }
    }

    /// Kills the job on every node where it has not ended. The caller must have recorded the reason first.
    fn kill_job(&mut self) {
        let except = self.state.job().map(|job| ended_nodes(&job.nodes)).unwrap_or_default();
        self.on_job(JobOperation::Kill { except });
    }
}

/// Keeps `since` at the time when a condition last became true, and at `None` while the condition is false.
fn track_since(since: &mut Option<Duration>, holds: bool, now: Duration) {
    if holds {
        since.get_or_insert(now);
    } else {
        *since = None;
    }
}

/// Returns whether a signal or a kill should be sent now, and if so sets `last_sent` to `now`.
fn is_time_to_send(last_sent: &mut Option<Duration>, now: Duration) -> bool {
    let is_time = last_sent.is_none_or(|sent| now >= sent + RESEND_INTERVAL);
    if is_time {
        *last_sent = Some(now);
    }
    is_time
}
