//! Watches a running job for hangs, slowdowns and bad losses.
//!
//! A job is hung when it has made no progress for longer than its current activity may take. Progress means steps,
//! saves and evaluations. Other log output does not count, because a hung job can print warnings for ever.
//!
//! This file holds the watchdog's state and clock. `progress` notices progress and times each activity, `limits` turns
//! those times into time limits, and `hang` acts when a limit is exceeded. `stall` sends an alert well before that.
//! `slowdown` and `loss` watch the step time and the loss, and `devices` asks for a save when a GPU reports new errors.

mod devices;
mod hang;
mod limits;
mod loss;
mod progress;
mod slowdown;
mod stall;

use std::time::Duration;

use super::{State, Transition, is_time_to_send, track_since};
use crate::domain::run::{Attempt, CheckpointReport, HangReport, JobReport, KillDecision, Presence, Record};
pub use devices::DeviceWatch;
pub use limits::activity;
use progress::ProgressTracker;

/// One poll advances the watchdog's clock by at most this. A longer gap was the supervisor's delay, not the job's.
const MAX_TIME_PER_POLL: Duration = Duration::from_secs(2);
/// A run that cannot go on is reported as stalled after this long, or after `watchdog.floor` if that is less.
const MAX_TIME_BLOCKED: Duration = Duration::from_secs(120);
/// A job that is still running this long after it was killed is reported as stalled.
const KILL_TIMEOUT: Duration = Duration::from_secs(120);

/// What the watchdog has seen of the open attempt.
#[derive(Debug, Default)]
pub(super) struct Watchdog {
    /// The watchdog's own clock: the total time for which the job was seen to be running, with working mounts.
    clock: Duration,
    /// The uptime of the last poll.
    last_poll_at: Option<Duration>,
    /// The time on `clock` when the job last showed a sign of progress.
    idle_since: Duration,
    /// The size of the unfinished checkpoints at the last scan that found any.
    unfinished_bytes: u64,
    progress: ProgressTracker,
    stage: Stage,
    /// The uptime at which a bad loss was last reported.
    loss_reported_at: Option<Duration>,
    /// The uptime since which the run has been unable to go on, because of its runtime or its scheduler.
    blocked_since: Option<Duration>,
}

/// How far the watchdog has got toward killing the job.
#[derive(Debug, Default, PartialEq)]
enum Stage {
    #[default]
    Watching,
    /// The job's next step is overdue, and a worker is dumping its stacks.
    DumpingStacks,
    /// What the stacks show. The alert waits for a report on the job that is newer than they are.
    StacksDumped(Vec<String>),
    /// The job has exceeded its time limit, and a worker is gathering evidence.
    Examining,
    /// The evidence arrived at `at` on the watchdog's clock. The decision waits for reports that are newer than that.
    Examined { report: HangReport, at: Duration },
    /// This supervisor has decided to kill the job. An earlier supervisor's decision may be hours old, and is ignored.
    Killing { since: Duration, sent_at: Option<Duration> },
}

impl Watchdog {
    /// Starts timing the job's start-up.
    pub fn observe_launch(&mut self) {
        self.progress.begin_start_up(self.clock);
    }

    /// Advances the clock by the time since the last poll, if the job was able to run during that time.
    pub fn observe_job(&mut self, job: &JobReport, mounts_are_healthy: bool, uptime: Duration) {
        self.progress.observe_ranks(job);
        let could_run = job.presence == Presence::Running && !job.is_queued && !job.is_held && mounts_are_healthy;
        let elapsed = match self.last_poll_at.replace(uptime) {
            Some(last_poll_at) if could_run => uptime - last_poll_at,
            _ => Duration::ZERO,
        };
        self.clock += elapsed.min(MAX_TIME_PER_POLL);
        if elapsed > 2 * MAX_TIME_PER_POLL || !mounts_are_healthy {
            self.progress.discard_current_timing();
        }
    }

    /// Counts a checkpoint that is growing as progress.
    pub fn observe_checkpoints(&mut self, report: &CheckpointReport) {
        if report.bytes > 0 && report.bytes != self.unfinished_bytes {
            self.unfinished_bytes = report.bytes;
            self.reset_idle_time();
        }
    }

    /// Whether any time has passed since the job last showed progress.
    pub fn is_job_idle(&self) -> bool {
        self.clock > self.idle_since
    }

    /// Gives the job its full time limit again. A kill that has begun goes on.
    pub fn reset_idle_time(&mut self) {
        self.idle_since = self.clock;
        if !self.is_killing() {
            self.stage = Stage::Watching;
        }
    }

    fn is_killing(&self) -> bool {
        matches!(self.stage, Stage::Killing { .. })
    }
}

impl Transition<'_> {
    pub(super) fn run_watchdog(&mut self) {
        if !self.state.callers.is_caught_up() {
            return;
        }
        self.track_progress();

        if !self.state.mounts_are_healthy() {
            // A job that seemed to hang may only have been waiting for the mount.
            let watchdog = &mut self.state.observed.watchdog;
            watchdog.blocked_since = None;
            if watchdog.stage != Stage::Watching && !watchdog.is_killing() {
                watchdog.reset_idle_time();
            }
            return;
        }

        self.report_blocked_run();
        let is_running = self.state.run.live_attempt().is_some_and(Attempt::was_launched)
            && self.state.job().is_some_and(|job| job.presence == Presence::Running);
        if is_running {
            self.check_for_stall();
            self.check_for_hang();
            self.check_loss();
            self.continue_killing();
        }
    }

    pub(super) fn handle_hang_report(&mut self, report: HangReport) {
        let observed = &mut self.state.observed;
        observed.watchdog.stage = match observed.watchdog.stage {
            Stage::Examining => Stage::Examined { report, at: observed.watchdog.clock },
            Stage::DumpingStacks => Stage::StacksDumped(report.findings),
            _ => return,
        };
        // The job may have moved on during the examination.
        observed.invalidate_reports();
    }

    /// Reports a run that is waiting for its runtime or its scheduler. It would wait for ever, so somebody must know.
    fn report_blocked_run(&mut self) {
        let uptime = self.now.uptime;
        let State { run, observed, .. } = &mut *self.state;
        let Some(attempt) = run.open_attempt() else { return };
        let obstacle = observed.job.latest().and_then(|job| match &job.presence {
            Presence::Unreachable(why) => Some(why),
            Presence::Running | Presence::Exited(_) => job.blocked_reason.as_ref(),
        });
        let launch_awaits_clean_up = attempt.has_ended() && run.pending_launch.is_some();
        let blocked_since = &mut observed.watchdog.blocked_since;
        track_since(blocked_since, obstacle.is_some() || launch_awaits_clean_up, uptime);

        let time_allowed = attempt.spec.watchdog.floor.0.min(MAX_TIME_BLOCKED);
        // A clean-up that keeps failing has left its error as the latest warning.
        if blocked_since.is_some_and(|since| uptime >= since + time_allowed)
            && let Some(trouble) = obstacle.or(attempt.warnings.last())
        {
            let why = format!("the run is blocked: {trouble}");
            self.report_stall(why, Vec::new());
        }
    }

    /// Records a stall that trainctl will not end, unless the attempt is already known to have one.
    fn report_stall(&mut self, why: String, evidence: Vec<String>) {
        if self.state.run.open_attempt().is_some_and(|attempt| !attempt.is_stalled_past_limit()) {
            self.record(Record::Stalled { why, evidence, within_limit: false });
        }
    }

    /// Records the decision to kill the job. [`Self::continue_killing`] carries it out.
    fn decide_to_kill(&mut self, decision: KillDecision) {
        self.record(Record::KillDecided(decision));
        self.state.observed.watchdog.stage = Stage::Killing { since: self.now.uptime, sent_at: None };
    }

    /// Sends the kill that the watchdog has decided on, and repeats it until the job is gone.
    fn continue_killing(&mut self) {
        let uptime = self.now.uptime;
        let Stage::Killing { since, sent_at } = &mut self.state.observed.watchdog.stage else { return };
        let is_overdue = uptime >= *since + KILL_TIMEOUT;
        if is_time_to_send(sent_at, uptime) {
            self.kill_job();
        }
        if is_overdue {
            let why = "the job's processes are still running after SIGKILL; look for a hung mount or GPU in `dmesg`";
            self.report_stall(why.to_owned(), Vec::new());
        }
    }
}
