//! Waiting out a mount that hangs, fails or vanishes.
//!
//! While a mount is in trouble, nothing that the supervisor reads can be trusted. So it launches nothing, gives no
//! verdict, prunes nothing and kills only what an operator has told it to. Trouble that lasts is an outage, which is
//! journaled once as it begins and once as it ends.

use std::time::Duration;

use super::machine::Transition;
use super::*;

/// Shorter trouble is waited out without a word.
const TOLD_AFTER: Duration = Duration::from_secs(4);
/// A mount that comes and goes makes one outage, which ends when it has answered for this long.
const STEADY_AFTER: Duration = Duration::from_secs(3);

/// What this supervisor has heard of the run's mounts.
#[derive(Debug, Default)]
pub(super) struct Mounts {
    /// Since the trouble began: the latest word of it, and when the first came.
    trouble: Option<(Outage, Duration)>,
    /// `None` while a mount does not answer.
    answers_since: Option<Duration>,
}

impl State {
    /// Call before each [`step`], with the trouble that some mount is in at that moment.
    pub fn note_mounts(&mut self, trouble: Option<Outage>, uptime: Duration) {
        let mounts = &mut self.mounts;
        mounts.answers_since = trouble.is_none().then(|| mounts.answers_since.unwrap_or(uptime));
        if let Some(trouble) = trouble {
            mounts.trouble = Some((trouble, mounts.trouble.as_ref().map_or(uptime, |(_, since)| *since)));
        }
    }

    /// The trouble that is being waited out, whether or not it has lasted long enough to be journaled.
    pub fn mount_trouble(&self) -> Option<&Outage> {
        let journaled = self.run.outage.as_ref().map(|(_, outage)| outage);
        self.mounts.trouble.as_ref().map(|(trouble, _)| trouble).or(journaled)
    }
}

impl Transition<'_> {
    pub(super) fn mind_the_mounts(&mut self) {
        let (State { run, mounts, watch, .. }, uptime) = (&mut *self.state, self.now.uptime);
        if let Some((trouble, since)) = mounts.trouble.as_ref().filter(|_| run.outage.is_none()) {
            let has_lasted = mounts.answers_since.is_none() && uptime >= *since + TOLD_AFTER;
            let has_failed = |attempt: &Attempt| {
                !attempt.has_ended() && attempt.stop.is_none() && attempt.exit().is_some_and(|it| it.code != Some(0))
            };
            if has_lasted || run.open_attempt().is_some_and(has_failed) {
                let outage = trouble.clone();
                return self.record(Record::OutageBegan(outage));
            }
        }
        if mounts.answers_since.is_none_or(|since| uptime < since + STEADY_AFTER) {
            return;
        }
        if mounts.trouble.take().is_some() {
            watch.job.outdate();
            watch.checkpoints.outdate();
        }
        if let Some((began, Outage { mount, .. })) = run.outage.clone() {
            // The job gets all its time anew, to make progress and to stop.
            watch.watchdog.reprieve();
            watch.stopping.restart_the_clocks();
            let seconds = self.now.wall.duration_since(began).as_secs_f64().max(0.0).round();
            self.record(Record::OutageEnded { mount, seconds });
        }
    }
}
