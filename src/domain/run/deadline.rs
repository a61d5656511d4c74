//! A stop that is to be over by a given time.

use std::time::Duration;

use super::machine::Transition;
use super::*;

const DEADLINE: &str = "deadline";
/// For the job to exit, and its checkpoint to be verified.
const MARGIN: Duration = Duration::from_secs(60);

impl Transition<'_> {
    /// This alone goes by the wall clock, since that is what the user named.
    pub(super) fn keep_the_deadline(&mut self) {
        let State { run, callers, .. } = &*self.state;
        let Some(deadline) = run.deadline.filter(|_| callers.has_been_briefed()) else { return };
        let left = Duration::try_from(deadline.at.duration_since(self.now.wall)).unwrap_or_default();
        let Some(attempt) = run.open_attempt().filter(|attempt| !attempt.has_ended()) else {
            return if left.is_zero() {
                self.cancel_launch("the time limit".to_owned())
            };
        };
        let longest = |activity| {
            run.restart_state
                .longest_seconds
                .get(&activity)
                .and_then(|seconds| Duration::try_from_secs_f64(*seconds).ok())
        };
        // A guess must not use up a short run.
        let most_for_a_guess = Duration::try_from(deadline.at.duration_since(deadline.set)).unwrap_or_default() / 4;
        let known: Duration = [Activity::Step, Activity::Evaluation, Activity::Save, Activity::Save]
            .into_iter()
            .filter_map(longest)
            .sum();
        let guessed = if longest(Activity::Save).is_some() { MARGIN } else { attempt.policy().timeout() };
        let is_free = attempt.stop.as_ref().is_none_or(|stop| stop.last_operators().is_none());
        if left <= known + guessed.min(most_for_a_guess) && attempt.is_live() && is_free {
            self.stop_unasked(DEADLINE, StopKind::Deadline);
        }
    }
}
