//! Takes callers' requests, and answers each once the run has come to what it asked for.

use super::history::{PendingLaunch, StopState};
use super::machine::{Observations, Transition};
use super::*;

#[derive(Debug, Default)]
pub(super) struct Callers {
    /// Not decided yet, because the job has not been looked at or its end is still being settled.
    queue: Vec<Request>,
    waiting: Vec<Waiter>,
    /// Some request has been decided: from then on, the run counts as supervised.
    briefed: bool,
}

#[derive(Debug)]
struct Waiter {
    request: String,
    /// It waits for a stop's receipt first.
    receipt: Option<Awaited>,
    launch: bool,
}

#[derive(Debug)]
enum Awaited {
    Pending,
    Got(Receipt),
}

impl Callers {
    pub fn arrive(&mut self, request: Request) {
        self.queue.push(request);
    }

    pub fn has_been_briefed(&self) -> bool {
        self.briefed && self.queue.is_empty()
    }

    pub fn is_waiting(&self, request: &str) -> bool {
        self.waiting.iter().any(|waiter| waiter.request == request)
    }

    pub fn all_answered(&self) -> bool {
        self.has_been_briefed() && self.waiting.is_empty()
    }
}

impl Transition<'_> {
    pub(super) fn reply(&mut self, request: &str, reply: Reply) {
        self.state.callers.waiting.retain(|waiter| waiter.request != request);
        self.actions.push(Action::Reply { request: request.to_owned(), reply });
    }

    pub(super) fn take_requests(&mut self) {
        for request in std::mem::take(&mut self.state.callers.queue) {
            if self.decide(&request) {
                self.state.callers.briefed = true;
            } else {
                self.state.callers.queue.push(request);
            }
        }
    }

    fn wait(&mut self, request: &Request) {
        let (stop, launch) = match &request.command {
            Command::Stop { kind, .. } => (true, matches!(kind, StopKind::Restart { .. })),
            _ => (false, true),
        };
        self.state.callers.waiting.push(Waiter {
            request: request.id.clone(),
            receipt: stop.then_some(Awaited::Pending),
            launch,
        });
    }

    /// Returns false if it cannot be decided yet.
    fn decide(&mut self, request: &Request) -> bool {
        let State { run, watch, callers, .. } = &*self.state;
        let Request { id, by, command, .. } = request.clone();
        let open = run.open_attempt();
        let can_look = !watch.launching && run.outage.is_none();
        if open.is_some_and(|attempt| attempt.is_live()) && watch.job.latest.is_none() && can_look {
            return false;
        }
        let live = open.filter(|attempt| attempt.is_live());
        let settling = open.is_some() && live.is_none();
        let taken = callers.briefed && (live.is_some() || run.pending_launch.is_some());

        match command {
            Command::Attach { .. } if is_known(run, &id) => self.reply(&id, Reply::Attached),
            _ if is_known(run, &id) => self.wait(request),
            Command::Settle
                if taken || live.is_some() || run.pending_launch.as_ref().is_some_and(|it| it.request.is_some()) =>
            {
                self.reply(&id, Reply::AlreadySupervised)
            }
            Command::Settle => {
                self.cancel_launch(by);
                if settling {
                    return false;
                }
                self.reply(&id, Reply::Noted);
            }
            Command::RolledBack { .. } if settling => return false,
            Command::RolledBack { .. } if live.is_some() => self.reply(&id, Reply::AlreadySupervised),
            Command::RolledBack { checkpoint } => {
                self.cancel_launch(by.clone());
                self.record(Record::RolledBack { by, checkpoint });
                self.reply(&id, Reply::Noted);
            }
            Command::ScheduleStop { .. } if live.is_none() && run.pending_launch.is_none() => {
                self.reply(&id, Reply::NothingRunning)
            }
            Command::ScheduleStop { .. }
                if live.is_some_and(|attempt| attempt.stop.as_ref().is_some_and(StopState::is_for_good)) =>
            {
                self.reply(&id, Reply::NothingRunning);
            }
            Command::ScheduleStop { time } => {
                self.record(Record::StopScheduled { by, time });
                self.reply(&id, Reply::Noted);
            }
            Command::Stop { kind, policy, assume_armed } => {
                self.state.host_is_going_down |= kind == StopKind::HostShutdown;
                return self.decide_stop(request, kind, policy, assume_armed);
            }
            Command::Attach { spec, job, began }
                if live.is_some_and(Attempt::is_only_watched) || open.is_none() && !taken =>
            {
                if !watch.is_quiet() {
                    return false;
                }
                self.record(Record::Attached {
                    attempt: run.next_number(&spec),
                    request: id.clone(),
                    by,
                    spec,
                    job,
                    began,
                });
                self.state.watch = Observations::default();
                self.reply(&id, Reply::Attached);
            }
            _ if taken => self.reply(&id, Reply::AlreadySupervised),
            Command::Attach { .. } if live.is_some() => self.reply(&id, Reply::AlreadySupervised),
            Command::Adopt | Command::Start { .. } if live.is_some() => {
                self.record(Record::Adopted { attempt: live.map_or(0, |attempt| attempt.number) });
                self.reply(&id, Reply::Adopted);
            }
            // A launch that was due goes ahead.
            Command::Adopt if run.pending_launch.is_some() => self.reply(&id, Reply::Adopted),
            _ if settling => {
                if let Some(PendingLaunch { request: None, .. }) = run.pending_launch {
                    // Or the close would wait for the runtime of a launch that this request replaces.
                    self.record(Record::LaunchCancelled { by });
                }
                return false;
            }
            Command::Adopt => self.reply(&id, Reply::NothingRunning),
            Command::Start { spec, .. } if run.has_finished(&spec) => {
                self.cancel_launch(by);
                self.reply(&id, Reply::AlreadyFinished);
            }
            Command::Start { spec, config } => {
                self.record(Record::StartRequested { request: id, by, spec, config });
                self.wait(request);
            }
            Command::Attach { .. } => self.reply(&id, Reply::AlreadySupervised),
        }
        true
    }

    fn decide_stop(
        &mut self,
        request: &Request,
        kind: StopKind,
        policy: Option<crate::config::StopConfig>,
        assume_armed: bool,
    ) -> bool {
        let run = &self.state.run;
        let Request { id, by, .. } = request.clone();
        // Once the job is gone, a request only joins a stop that has no verdict yet, or one that an outage holds up.
        let is_pending = |attempt: &Attempt| !attempt.has_ended() && (attempt.stop.is_some() || run.outage.is_some());
        let joinable = |attempt: &&Attempt| attempt.is_live() || is_pending(attempt);
        if let Some(attempt) = run.open_attempt().filter(joinable) {
            let policy = policy.unwrap_or_else(|| attempt.policy().clone());
            self.request_stop(StopRequest { request: id, by, kind, policy, assume_armed, too_late: self.is_ending() });
            self.wait(request);
            return true;
        }

        if kind == StopKind::HostShutdown {
            self.reply(&id, Reply::NothingRunning);
            return true;
        }
        // The job has ended. What is left to stop is a launch that is due, or a stop that is being closed.
        let attempt = run.attempt.as_ref();
        if attempt.is_some_and(|attempt| !attempt.has_ended()) {
            return false;
        }
        let last_receipt = attempt.and_then(|attempt| attempt.result()?.receipt.clone());
        let receipt = match (&run.pending_launch, last_receipt) {
            (Some(_), None) => {
                let receipt =
                    Receipt::new(StopOutcome::NothingToSave, run.checkpoint.as_ref(), self.now.wall, self.now.wall);
                let died_at = attempt.and_then(|attempt| attempt.result()?.step).filter(|_| !run.rolled_back);
                let lost = died_at.unwrap_or(0).saturating_sub(receipt.step.unwrap_or(0));
                let receipt = Receipt { steps_lost: Some(lost), ..receipt };
                let detail = Some("the job had died already, and its restart is called off".to_owned());
                match lost > 0 && kind == StopKind::Graceful {
                    true => Receipt { outcome: StopOutcome::Lost, detail, ..receipt },
                    false => receipt,
                }
            }
            (Some(_), Some(receipt)) => receipt,
            (None, Some(receipt)) if run.open_attempt().is_some() => receipt,
            (None, _) if run.open_attempt().is_some() && run.outage.is_none() => return false,
            (None, _) => {
                self.reply(&id, Reply::NothingRunning);
                return true;
            }
        };
        self.cancel_launch(by.clone());
        let launch = match kind {
            StopKind::Restart { spec, config } => {
                if !self.state.run.has_finished(&spec) {
                    let run = &self.state.run;
                    let of_the_config = spec.deadline.or(run.spec().and_then(|spec| spec.deadline));
                    let time = run.deadline.map(|deadline| deadline.at).filter(|_| of_the_config.is_none());
                    self.record(Record::StartRequested { request: id.clone(), by: by.clone(), spec: *spec, config });
                    time.is_some().then(|| self.record(Record::StopScheduled { by, time }));
                }
                true
            }
            _ => false,
        };
        self.state.callers.waiting.push(Waiter { request: id, receipt: Some(Awaited::Got(receipt)), launch });
        true
    }

    pub(super) fn cancel_launch(&mut self, by: String) {
        if self.state.run.pending_launch.is_some() {
            self.record(Record::LaunchCancelled { by });
        }
    }

    pub(super) fn answer_callers(&mut self) {
        for mut waiter in std::mem::take(&mut self.state.callers.waiting) {
            match answer(&mut waiter, &self.state.run, self.now) {
                Some(reply) => self.actions.push(Action::Reply { request: waiter.request, reply }),
                None => self.state.callers.waiting.push(waiter),
            }
        }
    }
}

/// Whether the journal already has this request.
fn is_known(run: &Run, id: &str) -> bool {
    let attempt = run.attempt.as_ref();
    let stop = attempt.and_then(|attempt| attempt.stop.as_ref());
    run.pending_launch.as_ref().is_some_and(|pending_launch| pending_launch.request.as_deref() == Some(id))
        || attempt.is_some_and(|attempt| attempt.request.as_deref() == Some(id))
        || stop.is_some_and(|stop| stop.has(id))
        || run.last_stop.as_ref().is_some_and(|(requests, _)| requests.iter().any(|known| known == id))
}

fn answer(waiter: &mut Waiter, run: &Run, now: Now) -> Option<Reply> {
    let id = waiter.request.as_str();
    let open = run.open_attempt();
    if matches!(waiter.receipt, Some(Awaited::Pending)) {
        if open.is_some_and(|attempt| !attempt.has_ended() && attempt.stop.as_ref().is_some_and(|stop| stop.has(id))) {
            return None;
        }
        // Without a receipt of its own, it is a restart that came between two attempts.
        let own = run.last_stop.as_ref().filter(|(requests, _)| requests.iter().any(|known| known == id));
        let none = || Receipt::new(StopOutcome::NothingToSave, run.checkpoint.as_ref(), now.wall, now.wall);
        waiter.receipt = Some(Awaited::Got(own.map_or_else(none, |(_, receipt)| receipt.clone())));
    }
    // Whoever hears that the job has ended finds nothing of it left, unless an outage holds up the cleaning.
    if open.is_some_and(|attempt| attempt.has_exited()) && (waiter.launch || run.outage.is_none()) {
        return None;
    }
    let then = if waiter.launch { Some(launch_result(id, run)?) } else { None };
    match &waiter.receipt {
        Some(Awaited::Got(receipt)) => Some(Reply::Stopped { receipt: receipt.clone(), then: then.map(Box::new) }),
        _ => then,
    }
}

fn launch_result(id: &str, run: &Run) -> Option<Reply> {
    if run.pending_launch.as_ref().is_some_and(|pending_launch| pending_launch.request.as_deref() == Some(id)) {
        return None;
    }
    let not_launched = |why: &str| Some(Reply::NotLaunched { why: why.to_owned() });
    match &run.attempt {
        Some(attempt) if attempt.request.as_deref() == Some(id) => match attempt.exit() {
            _ if attempt.was_launched() => Some(Reply::Launched { attempt: attempt.number }),
            Some(exit) => not_launched(exit.not_started.as_deref().unwrap_or_default()),
            None => None,
        },
        Some(attempt) if run.has_finished(&attempt.spec) && run.pending_launch.is_none() => {
            Some(Reply::AlreadyFinished)
        }
        _ => not_launched("a later request called the launch off; see `trainctl events`"),
    }
}
