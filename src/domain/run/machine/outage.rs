//! Waits for a mount that hangs, fails or vanishes.
//!
//! While a mount is unavailable, nothing that the supervisor reads can be trusted. So it launches nothing, gives no
//! attempt a result, prunes nothing, and kills only what an operator has told it to. Trouble that lasts is an outage,
//! which is recorded once when it begins and once when it ends.

use std::time::Duration;

use super::{State, Transition, track_since};
use crate::domain::run::{Outage, Record};

/// Trouble that lasts this long is recorded as an outage. Shorter trouble is waited out silently.
const MIN_OUTAGE: Duration = Duration::from_secs(4);
/// Trouble is over once the mounts have worked for this long, so a mount that comes and goes makes only one outage.
const RECOVERY_TIME: Duration = Duration::from_secs(3);

/// What this supervisor has been told about the run's mounts.
#[derive(Debug, Default)]
pub(super) struct Mounts {
    trouble: Option<MountTrouble>,
    /// Since when every mount has worked, or `None` while one does not.
    working_since: Option<Duration>,
}

/// A period in which some mount does not work, or has not yet worked again for long enough.
#[derive(Debug)]
struct MountTrouble {
    /// The latest description of the problem.
    latest: Outage,
    since: Duration,
}

impl State {
    /// Tells the machine whether a mount is unavailable at this moment. Call it before each [`step`](super::step).
    pub fn observe_mounts(&mut self, unavailable: Option<Outage>, uptime: Duration) {
        let mounts = &mut self.mounts;
        track_since(&mut mounts.working_since, unavailable.is_none(), uptime);
        if let Some(latest) = unavailable {
            let since = mounts.trouble.as_ref().map_or(uptime, |trouble| trouble.since);
            mounts.trouble = Some(MountTrouble { latest, since });
        }
    }

    /// The mount problem that is being waited out, whether or not it has lasted long enough to be recorded.
    pub fn mount_trouble(&self) -> Option<&Outage> {
        let recorded = self.run.outage.as_ref().map(|(_, outage)| outage);
        self.mounts.trouble.as_ref().map(|trouble| &trouble.latest).or(recorded)
    }

    pub(super) fn mounts_are_healthy(&self) -> bool {
        self.mount_trouble().is_none()
    }
}

impl Transition<'_> {
    /// Records the beginning and the end of an outage.
    pub(super) fn track_outage(&mut self) {
        if let Some(outage) = self.new_outage() {
            self.record(Record::OutageBegan(outage));
        } else if self.state.mounts.working_since.is_some_and(|since| self.now.uptime >= since + RECOVERY_TIME) {
            self.end_mount_trouble();
        }
    }

    /// The current trouble, if it has just become an outage.
    fn new_outage(&self) -> Option<Outage> {
        let State { run, mounts, .. } = &*self.state;
        if run.outage.is_some() {
            return None;
        }
        let trouble = mounts.trouble.as_ref()?;
        let has_lasted = mounts.working_since.is_none() && self.now.uptime >= trouble.since + MIN_OUTAGE;
        // Even brief trouble is recorded if the job died during it, so that the job is not blamed.
        let job_has_died = run
            .undecided_attempt()
            .is_some_and(|attempt| attempt.stop.is_none() && attempt.exit().is_some_and(|exit| exit.code != Some(0)));
        (has_lasted || job_has_died).then(|| trouble.latest.clone())
    }

    fn end_mount_trouble(&mut self) {
        let State { run, mounts, observed, .. } = &mut *self.state;
        if mounts.trouble.take().is_some() {
            observed.invalidate_reports();
        }
        if let Some((began, Outage { mount, .. })) = run.outage.clone() {
            // The job gets its full time again, both to make progress and to stop.
            observed.watchdog.reset_idle_time();
            observed.stop.restart_timeouts();
            let seconds = self.now.wall.duration_since(began).as_secs_f64().max(0.0).round();
            self.record(Record::OutageEnded { mount, seconds });
        }
    }
}
