//! A report that is asked for again and again, one request at a time.

use std::time::Duration;

#[derive(Debug, Default)]
pub(super) struct Polled<T> {
    /// The last report that could be read. A look that fails leaves it as it was.
    pub latest: Option<T>,
    /// An answer is on its way.
    pub asked: bool,
    /// When to ask next, unless the report is outdated before.
    pub due: Duration,
    /// Something may have changed, so it is asked for before it is due.
    pub nudged: bool,
    fresh: bool,
    /// The answer on its way was asked for before the last [`Polled::outdate`].
    overtaken: bool,
    has_failed: bool,
    last_asked: Duration,
    latest_asked: Duration,
}

impl<T> Polled<T> {
    /// The report, if it was taken after the last [`Polled::outdate`], and no later look has failed.
    pub fn fresh(&self) -> Option<&T> {
        self.latest.as_ref().filter(|_| self.fresh)
    }

    /// Whether the report is fresh, and was asked for at `uptime` or later.
    pub fn was_asked_since(&self, uptime: Duration) -> bool {
        self.fresh && self.latest_asked >= uptime
    }

    pub fn outdate(&mut self) {
        (self.fresh, self.overtaken) = (false, self.asked);
    }

    pub fn receive(&mut self, report: T, due: Duration) {
        (self.latest, self.latest_asked) = (Some(report), self.last_asked);
        (self.fresh, self.asked, self.has_failed, self.due) = (!self.overtaken, false, false, due);
    }

    /// For a look that has shown nothing.
    pub fn fail(&mut self, due: Duration) {
        (self.fresh, self.asked, self.has_failed, self.due) = (false, false, true, due);
    }

    pub fn ask_if_due(&mut self, uptime: Duration) -> bool {
        let is_urgent = !self.has_failed && (!self.fresh || self.nudged);
        let ask = !self.asked && (is_urgent || uptime >= self.due);
        if ask {
            (self.asked, self.overtaken, self.nudged, self.last_asked) = (true, false, false, uptime);
        }
        ask
    }
}
