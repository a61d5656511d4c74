//! What the journal says about an attempt's stop: who asked for it, and how far it has got.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::domain::run::{Baseline, KillReason, Record, StopKind, StopRequest};

/// A stop that is in progress or over. Every request that arrives while it is in progress joins it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct StopState {
    /// When the first request was recorded.
    pub began: Timestamp,
    /// The requests, oldest first. There is always at least one: withdrawing the last request cancels the stop.
    pub requests: Vec<StopRequest>,
    /// The ids of the requests that have timed out and stay in force.
    pub timed_out: Vec<String>,
    /// The latest baseline. It is out of date while `baseline_due` is set.
    pub baseline: Option<Baseline>,
    /// A request has arrived since the latest baseline was taken.
    pub baseline_due: bool,
    /// The baseline when the signal was sent. This is `None` if the shim sent the signal on its own.
    #[serde(rename = "at_signal")]
    pub baseline_at_signal: Option<Baseline>,
    #[serde(flatten)]
    signal: SignalState,
    /// If the stop has decided to kill the job, the reason.
    #[serde(rename = "ending")]
    pub kill_reason: Option<KillReason>,
}

/// How far the stop signal has got on its way to the job.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(from = "StoredSignalState", into = "StoredSignalState")]
enum SignalState {
    NotSent,
    /// The supervisor has decided to send the signal, and the job may already have got it.
    Sending,
    /// The shim has confirmed that it delivered the signal.
    Delivered,
}

/// A [`SignalState`] as the cache stores it.
#[derive(Serialize, Deserialize)]
struct StoredSignalState {
    signalling: bool,
    signalled: bool,
}

impl From<SignalState> for StoredSignalState {
    fn from(state: SignalState) -> Self {
        Self { signalling: state != SignalState::NotSent, signalled: state == SignalState::Delivered }
    }
}

impl From<StoredSignalState> for SignalState {
    fn from(stored: StoredSignalState) -> Self {
        match stored {
            StoredSignalState { signalled: true, .. } => Self::Delivered,
            StoredSignalState { signalling: true, .. } => Self::Sending,
            StoredSignalState { signalling: false, .. } => Self::NotSent,
        }
    }
}

impl StopState {
    /// A stop with no request yet. The caller must apply one straight away.
    pub(super) fn new(began: Timestamp) -> Self {
        Self {
            began,
            requests: Vec::new(),
            timed_out: Vec::new(),
            baseline: None,
            baseline_due: true,
            baseline_at_signal: None,
            signal: SignalState::NotSent,
            kill_reason: None,
        }
    }

    /// The latest request that is not a mere interruption by the shim or by a host that is going down.
    ///
    /// The supervisor's own stops, such as the one for a deadline, count as an operator's.
    pub fn last_operator_request(&self) -> Option<&StopRequest> {
        self.requests.iter().rfind(|request| !matches!(request.kind, StopKind::Interrupted | StopKind::HostShutdown))
    }

    /// Whether the run is to stay stopped, rather than restart or resume.
    pub fn is_permanent(&self) -> bool {
        self.last_operator_request().is_some_and(|request| !matches!(request.kind, StopKind::Restart { .. }))
    }

    pub fn has_request(&self, id: &str) -> bool {
        self.requests.iter().any(|known| known.request == id)
    }

    pub fn has_kill_request(&self) -> bool {
        self.requests.iter().any(|request| request.kind == StopKind::Kill)
    }

    /// Whether the stop has decided to kill the job whatever that loses.
    pub fn is_forced(&self) -> bool {
        matches!(
            self.kill_reason,
            Some(
                KillReason::Killed
                    | KillReason::TimedOut
                    | KillReason::WrongStart
                    | KillReason::NoRoom
                    | KillReason::Unsteerable
            )
        )
    }

    /// Whether the job may have got the stop signal, even if the shim has not confirmed it.
    pub fn may_have_signalled(&self) -> bool {
        self.signal != SignalState::NotSent
    }

    /// Whether the shim has confirmed that it delivered the stop signal.
    pub fn has_signalled(&self) -> bool {
        self.signal == SignalState::Delivered
    }

    /// The baseline, if it was taken after the latest request.
    pub fn current_baseline(&self) -> Option<&Baseline> {
        if self.baseline_due { None } else { self.baseline.as_ref() }
    }

    pub(super) fn apply(&mut self, record: &Record) {
        match record {
            Record::StopRequested(request) => {
                self.requests.push(request.clone());
                if !request.too_late {
                    self.baseline_due = true;
                }
            }
            Record::StopBaseline(baseline) => {
                self.baseline = Some(baseline.clone());
                self.baseline_due = false;
            }
            Record::Signalling { .. } => {
                if self.signal == SignalState::NotSent {
                    self.signal = SignalState::Sending;
                }
                self.kill_reason = None;
                self.baseline_at_signal = self.baseline.clone();
            }
            Record::Signalled => self.signal = SignalState::Delivered,
            Record::Ending { why, .. } => self.kill_reason = Some(*why),
            Record::StopTimedOut { request, withdrawn: true, .. } => {
                self.requests.retain(|known| known.request != *request);
            }
            Record::StopTimedOut { request, withdrawn: false, .. } => self.timed_out.push(request.clone()),
            _ => {}
        }
    }
}
