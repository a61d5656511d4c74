//! Turns a pending launch into an attempt, once nothing stands in its way.

use super::{Observations, SlowOperation, Transition};
use crate::domain::run::{JobOperation, Record};

impl Transition<'_> {
    /// Launches when the back-off is over, the previous attempt is closed and the mounts work.
    pub(super) fn launch_if_due(&mut self) {
        let uptime = self.now.uptime;
        let state = &mut *self.state;
        let Some(launch) = &state.run.pending_launch else {
            state.launch_at = None;
            return;
        };
        // The back-off counts from when this supervisor first saw the pending restart.
        state.launch_at = launch.restart.as_ref().map(|restart| state.launch_at.unwrap_or(uptime + restart.after.0));

        let may_launch = state.launch_at.is_none_or(|launch_at| uptime >= launch_at)
            && !state.leaves_launch_pending()
            && state.run.open_attempt().is_none()
            // A supervisor that was started in order to stop the run must see that request before it launches anything.
            && state.callers.is_caught_up()
            && state.mounts_are_healthy();
        if !may_launch {
            return;
        }

        let attempt = state.run.next_attempt_number(&launch.spec);
        state.launch_at = None;
        self.record(Record::Launching { attempt });
        self.state.observed = Observations { in_progress: Some(SlowOperation::Launch), ..Observations::default() };
        let run = &self.state.run;
        if run.attempt.as_ref().is_some_and(|attempt| attempt.steering_at_launch.applied != run.steering.applied) {
            self.warn(
                "this launch starts a new run, without the earlier learning rate scale and skipped steps".to_owned(),
            );
        }
        self.on_job(JobOperation::Launch);
    }

    /// Cancels the pending launch, if there is one.
    pub(super) fn cancel_launch(&mut self, by: &str) {
        if self.state.run.pending_launch.is_some() {
            self.record(Record::LaunchCancelled { by: by.to_owned() });
        }
    }
}
