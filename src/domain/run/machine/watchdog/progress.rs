//! Notices when a job makes progress, and measures how long its start-up, steps, evaluations and saves take.
//!
//! All times in this file are on the watchdog's clock.

use std::time::Duration;

use super::Stage;
use super::limits;
use super::slowdown::{Finding, SlowdownDetector};
use super::stall::StepIntervals;
use crate::domain::run::machine::{State, Transition};
use crate::domain::run::{
    Activity, Attempt, CheckpointReport, JobReport, Presence, Record, RestartState, Run, StepCounter, StopState,
    UsualStepTime,
};

/// The step time is recorded only after this many intervals between steps have been timed.
const MIN_STEP_INTERVALS: u32 = 3;
/// An activity's time is recorded again only if it has grown by this factor, which keeps the journal short.
const GROWTH_TO_RECORD: f64 = 1.25;

/// Follows the job from one sign of progress to the next.
#[derive(Debug, Default)]
pub(super) struct ProgressTracker {
    position: Position,
    /// The job was launched by this supervisor or has been polled before, so a change of position has just happened.
    has_observed_job: bool,
    /// When the job reached `position`, if that moment was seen and the job has been watched ever since.
    reached_at: Option<Duration>,
    /// What the job has been doing since it reached `position`.
    activity: Option<Activity>,
    /// The start time of the youngest of the ranks that made the last step.
    stepping_ranks_started: Option<u64>,
    /// The start time of the youngest rank at the latest poll.
    youngest_rank: Option<u64>,
    /// The start time of the youngest rank at the poll before that.
    previous_youngest_rank: Option<u64>,
    step_intervals: u32,
    longest_step_interval: Duration,
    pub intervals: StepIntervals,
    slowdown: SlowdownDetector,
}

/// Where the job is in its work. Any change to this counts as progress.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
struct Position {
    step: Option<u64>,
    step_counter: Option<StepCounter>,
    saving: Option<u64>,
    saved: Option<u64>,
    validated: Option<u64>,
    done: bool,
    has_lost_a_rank: bool,
}

impl Position {
    fn new(run: &Run, attempt: &Attempt, job: &JobReport) -> Self {
        let progress = &job.progress;
        // A job that logs the start of its loop also logs its saves. For any other job, only scans show them.
        let saved = if progress.loop_began {
            progress.last_save
        } else {
            run.checkpoint_step().filter(|step| Some(*step) > attempt.resumes_from)
        };
        Self {
            step: progress.step,
            step_counter: job.step_counter,
            saving: progress.saving,
            saved,
            validated: progress.validation.map(|(step, _)| step),
            done: progress.done,
            has_lost_a_rank: job.has_lost_a_rank,
        }
    }

    fn has_stepped_since(&self, previous: &Self) -> bool {
        (self.step.is_some() && self.step != previous.step) || self.step_counter != previous.step_counter
    }
}

impl ProgressTracker {
    pub fn begin_start_up(&mut self, now: Duration) {
        self.has_observed_job = true;
        self.reached_at = Some(now);
        self.activity = Some(Activity::StartUp);
    }

    pub fn observe_ranks(&mut self, job: &JobReport) {
        self.previous_youngest_rank = self.youngest_rank;
        self.youngest_rank = job.ranks.iter().map(|rank| rank.start).max();
    }

    /// Gives up timing the current activity, because the job was not watched for part of it.
    pub fn discard_current_timing(&mut self) {
        self.reached_at = None;
        self.slowdown.interrupt();
    }

    /// What the job is doing now.
    ///
    /// A script, or torchrun itself, may restart the ranks within one attempt. The job is then starting up again.
    pub fn current_activity(&self, job: &JobReport, checkpoints: Option<&CheckpointReport>) -> Activity {
        let oldest_rank = job.ranks.iter().map(|rank| rank.start).min();
        let ranks_were_restarted = self.stepping_ranks_started.is_some_and(|started| oldest_rank > Some(started));
        if ranks_were_restarted { Activity::StartUp } else { limits::activity(job, checkpoints) }
    }

    /// Moves on to a new position and activity, and returns the activity that the job has just completed.
    fn advance(&mut self, position: Position, activity: Activity) -> Option<Activity> {
        let previous = std::mem::replace(&mut self.position, position);
        match self.activity.replace(activity) {
            // An evaluation or a save that was not announced shows only once it is over.
            Some(Activity::Step) if position.validated != previous.validated => Some(Activity::Evaluation),
            Some(Activity::Step) if position.saved != previous.saved && position.saving.is_none() => {
                Some(Activity::Save)
            }
            Some(Activity::StartUp) if activity == Activity::StartUp => None,
            completed => completed,
        }
    }

    /// Takes the time of a completed activity. Returns the seconds to record for it, if they exceed those on record.
    fn measure(&mut self, activity: Activity, mut took: Duration, history: &RestartState) -> Option<f64> {
        if activity == Activity::Step {
            self.intervals.add_step_interval(took);
            self.step_intervals = self.step_intervals.saturating_add(1);
            self.longest_step_interval = self.longest_step_interval.max(took);
            if self.step_intervals < MIN_STEP_INTERVALS {
                return None;
            }
            took = self.longest_step_interval;
        }
        // Polls are a second apart, so nothing is known to take less than that.
        let seconds = took.as_secs_f64().round().max(1.0);
        let is_a_record = history.longest_seconds.get(&activity).is_none_or(|known| seconds > GROWTH_TO_RECORD * known);
        is_a_record.then_some(seconds)
    }
}

impl Transition<'_> {
    /// On progress, resets the job's idle time, and records any slowdown, new longest time or end of a stall.
    pub(super) fn track_progress(&mut self) {
        let State { run, observed, .. } = &mut *self.state;
        let (Some(attempt), Some(job)) = (run.undecided_attempt(), observed.job.latest()) else { return };
        let watchdog = &mut observed.watchdog;
        let now = watchdog.clock;
        let tracker = &mut watchdog.progress;

        let previous = tracker.position;
        let position = Position::new(run, attempt, job);
        if position.has_stepped_since(&previous) {
            // One poll can show both the old ranks' last steps and the new ranks, so the earlier poll's ranks count.
            tracker.stepping_ranks_started = tracker.previous_youngest_rank.or(tracker.youngest_rank);
        }
        // At the first poll of an adopted job, nothing shows when the job reached its position.
        let is_first_poll = !tracker.has_observed_job;
        tracker.has_observed_job = true;
        if position == previous || matches!(job.presence, Presence::Unreachable(_)) {
            return;
        }

        let completed = tracker.advance(position, tracker.current_activity(job, observed.checkpoints.latest()));
        // A dying job changes its position too, but has not finished its step, evaluation or save.
        let is_dying = position.has_lost_a_rank
            || previous.has_lost_a_rank
            || job.launcher_has_exited
            || job.presence != Presence::Running;
        let was_cut_short = is_dying && completed != Some(Activity::StartUp) && position.saved == previous.saved;
        // The length of a hang must not be taken for the normal time of an activity.
        // Nor must the speed of skipped steps.
        let has_skipped = job.progress.last_skipped.is_some() && job.progress.last_skipped >= previous.step;
        let is_typical = !attempt.is_stalled_past_limit() && !was_cut_short && !has_skipped;
        if attempt.stalled.is_some() && !is_first_poll {
            tracker.intervals.add_stall(now - watchdog.idle_since);
        }
        let took = if is_typical { tracker.reached_at.map(|reached_at| now - reached_at) } else { None };
        tracker.reached_at = if is_first_poll { None } else { Some(now) };

        let mut records = Vec::new();
        if completed != Some(Activity::Step) || has_skipped {
            tracker.slowdown.interrupt();
        }
        if !is_first_poll
            && position.step != previous.step
            && let Some(step) = position.step
        {
            let (batch, nodes) = (job.progress.batch, attempt.spec.nodes.len());
            let earlier = run.usual_step_time.filter(|usual| (usual.batch, usual.nodes) == (batch, nodes));
            let earlier = earlier.map(|usual| usual.speed);
            match tracker.slowdown.observe_step(step, batch, now, attempt.spec.watchdog.floor.0, earlier) {
                Some(Finding::Slowdown { usual_seconds, seconds, since_launch }) => {
                    records.push(Record::SlowedDown { usual_seconds, seconds, since_launch });
                }
                Some(Finding::Usual(speed)) => {
                    records.push(Record::StepTimeMeasured(UsualStepTime { speed, batch, nodes }))
                }
                None => {}
            }
        }
        if let (Some(activity), Some(took)) = (completed, took)
            && let Some(seconds) = tracker.measure(activity, took, &run.restart_state)
        {
            records.push(Record::DurationMeasured { activity, seconds });
        }

        watchdog.reset_idle_time();
        watchdog.blocked_since = None;
        // A kill decision that this supervisor is not acting on was an earlier supervisor's, and progress cancels it.
        let was_thought_stuck = attempt.stalled.is_some() || attempt.kill_decision.is_some();
        let is_being_killed =
            watchdog.stage != Stage::Watching || attempt.stop.as_ref().is_some_and(StopState::is_forced);
        // The loss of a rank starts a new time limit, but the job is no less stuck for it.
        let has_only_lost_a_rank =
            position.has_lost_a_rank && !previous.has_lost_a_rank && position.step == previous.step;
        let has_resumed = !is_first_poll && job.presence == Presence::Running && !has_only_lost_a_rank;
        if was_thought_stuck && has_resumed && !is_being_killed {
            records.push(Record::ProgressResumed);
        }

        for record in records {
            self.record(record);
        }
    }
}
