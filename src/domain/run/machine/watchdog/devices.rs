//! Watches the job's devices for new errors, and has the job save when one appears.
//!
//! An uncorrected memory error is often followed by a crash, and a job that has crashed can no longer save.

use std::time::Duration;

use crate::domain::run::machine::Transition;
use crate::domain::run::{Action, Record};

/// The devices are asked this many times in each `watchdog.floor`, which is once a minute by default.
const POLLS_PER_FLOOR: u32 = 10;

/// What the devices have reported. It is kept from one attempt to the next, because a poll can outlast an attempt.
#[derive(Debug, Default)]
pub struct DeviceWatch {
    is_polling: bool,
    next_poll: Duration,
    /// The problems that are not news: those at this supervisor's first poll, or at its last report since.
    known: Option<Vec<String>>,
    /// A device whose error count keeps rising causes no further alert or save before this time.
    quiet_until: Duration,
}

impl Transition<'_> {
    pub fn poll_devices(&mut self) {
        let Some(attempt) = self.state.run.live_attempt() else { return };
        let watch = &mut self.state.devices;
        let is_due = !watch.is_polling && self.now.uptime >= watch.next_poll;
        if is_due && attempt.has_trained() && attempt.stop.is_none() && !attempt.attached {
            watch.is_polling = true;
            watch.next_poll = self.now.uptime + attempt.spec.watchdog.floor.0 / POLLS_PER_FLOOR;
            self.actions.push(Action::PollDevices(Box::new(attempt.clone())));
        }
    }

    pub fn handle_device_report(&mut self, problems: Option<Vec<String>>) {
        let watch = &mut self.state.devices;
        watch.is_polling = false;
        let (Some(problems), Some(attempt)) = (problems, self.state.run.live_attempt()) else { return };
        if self.now.uptime < watch.quiet_until {
            return;
        }
        let Some(known) = watch.known.replace(problems.clone()) else { return };
        let new: Vec<String> = problems.into_iter().filter(|problem| !known.contains(problem)).collect();
        if !new.is_empty() {
            watch.quiet_until = self.now.uptime.saturating_add(attempt.spec.watchdog.floor.0);
            self.record(Record::DeviceErrors { message: new.join("; ") });
            self.request_own_save("the device watch");
        }
    }
}
