//! Keeps track of a report that is requested again and again, with one request in flight at a time.
//!
//! Some decisions need a report that was taken after a certain moment, such as a stop request. The machine calls
//! [`Polled::invalidate`] at that moment, and then waits until [`Polled::fresh`] returns a report.

use std::time::Duration;

/// The latest report of type `T`, and the state of the request for the next one.
#[derive(Debug, Default)]
pub(super) struct Polled<T> {
    latest: Option<T>,
    /// When `latest` was requested.
    latest_requested_at: Duration,
    freshness: Freshness,
    request: RequestState,
    /// When the most recent request was made.
    requested_at: Duration,
    /// When to request the next report, if nothing calls for one sooner.
    next_due: Duration,
    /// Something may have changed, so the next report is requested before it is due.
    is_wanted_early: bool,
}

#[derive(Debug, Default, PartialEq)]
enum Freshness {
    /// There is no report yet, or it was requested before the last invalidation.
    #[default]
    Outdated,
    Fresh,
    /// The last request produced no usable report. The next is not made until it is due.
    Failed,
}

#[derive(Debug, Default, PartialEq)]
enum RequestState {
    #[default]
    Idle,
    InFlight,
    /// The request in flight was made before the last invalidation, so its answer will be out of date on arrival.
    InFlightButOutdated,
}

impl<T> Polled<T> {
    /// The last report that could be read, however old it is.
    pub fn latest(&self) -> Option<&T> {
        self.latest.as_ref()
    }

    /// The latest report, if it was requested after the last invalidation and no later request has failed.
    pub fn fresh(&self) -> Option<&T> {
        if self.freshness == Freshness::Fresh { self.latest() } else { None }
    }

    /// Whether the latest report is fresh, and was requested at `uptime` or later.
    pub fn is_fresh_since(&self, uptime: Duration) -> bool {
        self.freshness == Freshness::Fresh && self.latest_requested_at >= uptime
    }

    pub fn is_in_flight(&self) -> bool {
        self.request != RequestState::Idle
    }

    pub fn next_due(&self) -> Duration {
        self.next_due
    }

    /// Has the next report requested early. The latest report stays fresh.
    pub fn poll_soon(&mut self) {
        self.is_wanted_early = true;
    }

    /// Marks the latest report, and any that is on its way, as out of date.
    pub fn invalidate(&mut self) {
        if self.freshness == Freshness::Fresh {
            self.freshness = Freshness::Outdated;
        }
        if self.is_in_flight() {
            self.request = RequestState::InFlightButOutdated;
        }
    }

    /// Takes the answer to the request in flight.
    pub fn receive(&mut self, report: T, next_due: Duration) {
        let is_outdated = self.request == RequestState::InFlightButOutdated;
        self.latest = Some(report);
        self.latest_requested_at = self.requested_at;
        self.freshness = if is_outdated { Freshness::Outdated } else { Freshness::Fresh };
        self.request = RequestState::Idle;
        self.next_due = next_due;
    }

    /// Ends the request in flight without a usable report. The latest report is kept.
    pub fn fail(&mut self, next_due: Duration) {
        self.freshness = Freshness::Failed;
        self.request = RequestState::Idle;
        self.next_due = next_due;
    }

    /// Returns whether a report should be requested now. If so, the caller must request it.
    pub fn begin_request_if_due(&mut self, uptime: Duration) -> bool {
        let is_urgent = match self.freshness {
            Freshness::Outdated => true,
            Freshness::Fresh => self.is_wanted_early,
            Freshness::Failed => false,
        };
        let is_due = is_urgent || uptime >= self.next_due;
        if self.is_in_flight() || !is_due {
            return false;
        }
        self.request = RequestState::InFlight;
        self.requested_at = uptime;
        self.is_wanted_early = false;
        true
    }
}
