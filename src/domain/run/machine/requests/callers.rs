//! Keeps track of the commands that are waiting for a reply, and answers each once its stop or launch is over.

use jiff::Timestamp;

use crate::domain::run::machine::Transition;
use crate::domain::run::{Action, Attempt, Command, Receipt, Reply, Request, Run, StopKind, StopOutcome};

/// The requests that have not been answered yet.
#[derive(Debug, Default)]
pub struct Callers {
    /// Requests that are not decided yet, because the job has not been polled or its attempt is still being closed.
    queue: Vec<Request>,
    /// Requests that are decided, and whose callers wait for the outcome.
    waiting: Vec<Waiter>,
    /// This supervisor has decided at least one request. From then on, the run counts as supervised.
    has_decided_a_request: bool,
}

/// A caller that waits for a stop, for a launch, or in the case of a restart for both.
#[derive(Debug)]
struct Waiter {
    id: String,
    receipt: ReceiptStatus,
    awaits_launch: bool,
}

#[derive(Debug)]
enum ReceiptStatus {
    /// The caller did not ask for a stop.
    NotWanted,
    Pending,
    /// The stop is over. The receipt is kept until the attempt is closed and any launch has happened.
    Ready(Receipt),
}

impl Callers {
    pub fn enqueue(&mut self, request: Request) {
        self.queue.push(request);
    }

    /// Whether the supervisor has decided its first request and every one since.
    ///
    /// A supervisor is always started with a request, which may be a stop. Until it has caught up, it takes no
    /// initiative of its own, such as launching the job.
    pub fn is_caught_up(&self) -> bool {
        self.has_decided_a_request && self.queue.is_empty()
    }

    pub fn is_waiting(&self, id: &str) -> bool {
        self.waiting.iter().any(|waiter| waiter.id == id)
    }

    pub fn all_answered(&self) -> bool {
        self.is_caught_up() && self.waiting.is_empty()
    }

    pub(super) fn take_queue(&mut self) -> Vec<Request> {
        std::mem::take(&mut self.queue)
    }

    pub(super) fn has_decided_a_request(&self) -> bool {
        self.has_decided_a_request
    }

    pub(super) fn mark_a_request_decided(&mut self) {
        self.has_decided_a_request = true;
    }

    /// Makes the caller wait for the stop or the launch that it asked for.
    pub(super) fn wait(&mut self, request: &Request) {
        self.waiting.push(Waiter::new(request));
    }

    /// Like [`Self::wait`], for a stop request whose receipt is already known.
    pub(super) fn wait_with_receipt(&mut self, request: &Request, receipt: Receipt) {
        self.waiting.push(Waiter { receipt: ReceiptStatus::Ready(receipt), ..Waiter::new(request) });
    }
}

impl Waiter {
    fn new(request: &Request) -> Self {
        let (receipt, awaits_launch) = match &request.command {
            Command::Stop { kind: StopKind::Restart { .. }, .. } => (ReceiptStatus::Pending, true),
            Command::Stop { .. } => (ReceiptStatus::Pending, false),
            _ => (ReceiptStatus::NotWanted, true),
        };
        Self { id: request.id.clone(), receipt, awaits_launch }
    }

    /// The reply, once everything that this caller waits for has happened.
    fn reply_if_ready(&mut self, run: &Run, now: Timestamp) -> Option<Reply> {
        if matches!(self.receipt, ReceiptStatus::Pending) {
            self.receipt = ReceiptStatus::Ready(receipt_for(&self.id, run, now)?);
        }
        // A caller who hears that the job has ended must find nothing of it left, unless an outage delays the clean-up.
        let is_closing = run.open_attempt().is_some_and(Attempt::has_exited);
        if is_closing && (self.awaits_launch || run.outage.is_none()) {
            return None;
        }
        let launch = if self.awaits_launch { Some(launch_reply(&self.id, run)?) } else { None };
        match &self.receipt {
            ReceiptStatus::Ready(receipt) => {
                Some(Reply::Stopped { receipt: receipt.clone(), then: launch.map(Box::new) })
            }
            ReceiptStatus::NotWanted | ReceiptStatus::Pending => launch,
        }
    }
}

impl Transition<'_> {
    /// Answers the request with this id now.
    pub fn reply(&mut self, id: &str, reply: Reply) {
        self.state.callers.waiting.retain(|waiter| waiter.id != id);
        self.actions.push(Action::Reply { request: id.to_owned(), reply });
    }

    /// Answers every caller whose wait is over.
    pub fn answer_callers(&mut self) {
        for mut waiter in std::mem::take(&mut self.state.callers.waiting) {
            match waiter.reply_if_ready(&self.state.run, self.now.wall) {
                Some(reply) => self.actions.push(Action::Reply { request: waiter.id, reply }),
                None => self.state.callers.waiting.push(waiter),
            }
        }
    }
}

/// The receipt for the stop request with this id, or `None` while that stop is in progress.
fn receipt_for(id: &str, run: &Run, now: Timestamp) -> Option<Receipt> {
    let current_stop = run.undecided_attempt().and_then(|attempt| attempt.stop.as_ref());
    if current_stop.is_some_and(|stop| stop.has_request(id)) {
        return None;
    }
    Some(match &run.last_stop {
        Some((ids, receipt)) if ids.iter().any(|known| known == id) => receipt.clone(),
        // A request with no receipt of its own is a restart that came between two attempts.
        _ => Receipt::new(StopOutcome::NothingToSave, run.checkpoint.as_ref(), now, now),
    })
}

/// How the launch that this request asked for went, or `None` while that launch is pending or in progress.
fn launch_reply(id: &str, run: &Run) -> Option<Reply> {
    if run.pending_launch.as_ref().is_some_and(|launch| launch.request.as_deref() == Some(id)) {
        return None;
    }
    match &run.attempt {
        Some(attempt) if attempt.request.as_deref() == Some(id) => {
            if attempt.was_launched() {
                return Some(Reply::Launched { attempt: attempt.number });
            }
            Some(Reply::NotLaunched { why: attempt.exit()?.not_started.clone().unwrap_or_default() })
        }
        Some(attempt) if run.has_finished(&attempt.spec) && run.pending_launch.is_none() => {
            Some(Reply::AlreadyFinished)
        }
        _ => {
            let why = "a later request cancelled the launch; see `trainctl events`";
            Some(Reply::NotLaunched { why: why.to_owned() })
        }
    }
}
