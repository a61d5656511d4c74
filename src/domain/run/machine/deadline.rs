//! Begins a graceful stop early enough for it to be over by the run's deadline.

use std::time::Duration;

use super::Transition;
use crate::domain::run::{Activity, Attempt, RestartState, StopKind};

/// The id of the stop request that a deadline causes.
const REQUEST_ID: &str = "deadline";
/// The time allowed for the job to exit and for its checkpoint to be verified.
const EXIT_MARGIN: Duration = Duration::from_secs(60);

impl Transition<'_> {
    /// Stops the job when the deadline is near, and cancels a pending launch once the deadline has passed.
    ///
    /// This is the only timer that uses the wall clock, because the user named a time of day.
    pub(super) fn stop_before_deadline(&mut self) {
        let run = &self.state.run;
        let Some(deadline) = run.deadline else { return };
        if !self.state.callers.is_caught_up() {
            return;
        }
        let time_left = Duration::try_from(deadline.at.duration_since(self.now.wall)).unwrap_or_default();
        let Some(attempt) = run.undecided_attempt() else {
            if time_left.is_zero() {
                self.cancel_launch("the time limit");
            }
            return;
        };

        let time_limit = Duration::try_from(deadline.at.duration_since(deadline.set)).unwrap_or_default();
        let time_needed = time_needed_to_stop(attempt, &run.restart_state, time_limit);
        if time_left <= time_needed && attempt.is_live() && attempt.operator_stop().is_none() {
            self.request_own_stop(REQUEST_ID, StopKind::Deadline);
        }
    }
}

/// How long a graceful stop may take: a step, an evaluation and two saves at their longest so far, plus a margin.
fn time_needed_to_stop(attempt: &Attempt, history: &RestartState, time_limit: Duration) -> Duration {
    let longest = |activity| {
        let seconds = history.longest_seconds.get(&activity)?;
        Duration::try_from_secs_f64(*seconds).ok()
    };
    let measured: Duration =
        [Activity::Step, Activity::Evaluation, Activity::Save, Activity::Save].into_iter().filter_map(longest).sum();
    // Until a save has been timed, the stop's timeout is the only estimate of how long one takes.
    let margin = if longest(Activity::Save).is_some() { EXIT_MARGIN } else { attempt.policy().timeout() };
    // The margin is a guess, and must not use up a short run.
    measured + margin.min(time_limit / 4)
}
