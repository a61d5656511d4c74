//! Acts on the requests that commands send to the supervisor.
//!
//! A request is queued when it arrives, and stays queued until it can be decided. Some requests are then answered at
//! once. A start or a stop is recorded in the journal, and its caller waits in `callers` until the launch or the stop
//! is over.

mod callers;

use jiff::Timestamp;

use super::{Observations, State, Transition};
use crate::config::StopConfig;
use crate::domain::run::receipt;
use crate::domain::run::{
    Attempt, Checkpoint, Command, PendingLaunch, Record, Reply, Request, Run, RunSpec, StopKind, StopRequest, StopState,
};
pub(super) use callers::Callers;

/// What became of a queued request.
#[derive(PartialEq)]
enum Handling {
    /// The request was answered, or its caller now waits for the outcome.
    Decided,
    /// The request cannot be decided yet, and is tried again after the next event.
    Deferred,
}

impl Transition<'_> {
    /// Tries to decide each queued request, oldest first.
    pub(super) fn handle_requests(&mut self) {
        for request in self.state.callers.take_queue() {
            let was_idle = self.state.is_only_recording || !self.state.callers.has_decided_a_request();
            match self.handle_request(&request) {
                Handling::Decided => {
                    let only_steers = matches!(request.command, Command::Save { .. } | Command::Change { .. });
                    self.state.is_only_recording = was_idle && only_steers && !self.has_live_attempt();
                    self.state.callers.mark_a_request_decided();
                }
                Handling::Deferred => self.state.callers.enqueue(request),
            }
        }
    }

    fn handle_request(&mut self, request: &Request) -> Handling {
        let State { run, observed, .. } = &*self.state;
        // The journal may call a job live that died while there was no supervisor, so the job is polled first.
        let can_poll = !observed.is_launching() && run.outage.is_none();
        if run.live_attempt().is_some() && observed.job.latest().is_none() && can_poll {
            return Handling::Deferred;
        }

        // A caller that lost its connection is asking again.
        if is_in_journal(run, &request.id) {
            if matches!(request.command, Command::Attach { .. }) {
                return self.answer(request, Reply::Attached);
            }
            self.state.callers.wait(request);
            return Handling::Decided;
        }

        match request.command.clone() {
            Command::Start { spec, config } => self.handle_start(request, spec, config),
            Command::Adopt => self.handle_adopt(request),
            Command::Attach { spec, job, began } => self.handle_attach(request, spec, job, began),
            Command::Settle => self.handle_settle(request),
            Command::RolledBack { checkpoint, batch, put_back } => {
                self.handle_rollback(request, checkpoint, batch, put_back)
            }
            Command::Save { timeout } => {
                self.handle_save(request, timeout);
                Handling::Decided
            }
            Command::Change { change } => {
                self.handle_change(request, change);
                Handling::Decided
            }
            Command::ScheduleStop { time } => self.handle_schedule_stop(request, time),
            Command::Stop { kind, policy, assume_armed } => self.handle_stop(request, kind, policy, assume_armed),
        }
    }

    fn answer(&mut self, request: &Request, reply: Reply) -> Handling {
        self.reply(&request.id, reply);
        Handling::Decided
    }

    fn has_live_attempt(&self) -> bool {
        self.state.run.live_attempt().is_some()
    }

    /// Whether the job has exited, and its attempt is not closed yet.
    fn is_closing_attempt(&self) -> bool {
        self.state.run.open_attempt().is_some_and(Attempt::has_exited)
    }

    /// Whether an earlier request has already put this supervisor in charge of a running job or a pending launch.
    fn is_already_supervising(&self) -> bool {
        self.state.callers.has_decided_a_request()
            && !self.state.is_only_recording
            && (self.has_live_attempt() || self.state.run.pending_launch.is_some())
    }

    fn handle_start(&mut self, request: &Request, spec: RunSpec, config: serde_json::Value) -> Handling {
        if self.is_already_supervising() || self.has_live_attempt() {
            return self.handle_adopt(request);
        }
        if self.is_closing_attempt() {
            return self.defer_until_closed(request);
        }
        if self.state.run.has_finished(&spec) {
            self.cancel_launch(&request.by);
            return self.answer(request, Reply::AlreadyFinished);
        }
        self.record(Record::StartRequested { request: request.id.clone(), by: request.by.clone(), spec, config });
        self.state.callers.wait(request);
        Handling::Decided
    }

    fn handle_adopt(&mut self, request: &Request) -> Handling {
        if self.is_already_supervising() {
            self.answer(request, Reply::AlreadySupervised)
        } else if let Some(attempt) = self.state.run.live_attempt() {
            self.record(Record::Adopted { attempt: attempt.number });
            self.answer(request, Reply::Adopted)
        } else if self.state.run.pending_launch.is_some() {
            // The pending launch goes ahead.
            self.answer(request, Reply::Adopted)
        } else if self.is_closing_attempt() {
            Handling::Deferred
        } else {
            self.answer(request, Reply::NothingRunning)
        }
    }

    fn handle_attach(&mut self, request: &Request, spec: RunSpec, job: String, began: Timestamp) -> Handling {
        let replaces_an_attached_job = self.state.run.live_attempt().is_some_and(Attempt::is_replaceable_by_attach);
        if !replaces_an_attached_job && (self.is_already_supervising() || self.has_live_attempt()) {
            return self.answer(request, Reply::AlreadySupervised);
        }
        if self.is_closing_attempt() {
            return self.defer_until_closed(request);
        }
        if !self.state.observed.awaits_no_answer() {
            return Handling::Deferred;
        }
        let attempt = self.state.run.next_attempt_number(&spec);
        self.record(Record::Attached {
            attempt,
            request: request.id.clone(),
            by: request.by.clone(),
            spec,
            job,
            began,
        });
        self.state.observed = Observations::default();
        self.answer(request, Reply::Attached)
    }

    /// Holds back a request for a new attempt until the previous attempt is closed.
    fn defer_until_closed(&mut self, request: &Request) -> Handling {
        // The request replaces any automatic launch. If that stayed pending, the clean-up would wait for its runtime.
        if self.state.run.pending_launch.as_ref().is_some_and(PendingLaunch::is_automatic) {
            self.cancel_launch(&request.by);
        }
        Handling::Deferred
    }

    fn handle_settle(&mut self, request: &Request) -> Handling {
        let has_requested_launch = self.state.run.pending_launch.as_ref().is_some_and(|launch| !launch.is_automatic());
        if self.is_already_supervising() || self.has_live_attempt() || has_requested_launch {
            return self.answer(request, Reply::AlreadySupervised);
        }
        self.cancel_launch(&request.by);
        if self.is_closing_attempt() { Handling::Deferred } else { self.answer(request, Reply::Noted) }
    }

    fn handle_rollback(
        &mut self,
        request: &Request,
        checkpoint: Option<Checkpoint>,
        batch: Option<u64>,
        put_back: Option<u64>,
    ) -> Handling {
        if self.is_closing_attempt() {
            return Handling::Deferred;
        }
        if self.has_live_attempt() {
            return self.answer(request, Reply::AlreadySupervised);
        }
        self.cancel_launch(&request.by);
        let step = checkpoint.as_ref().map_or(0, |checkpoint| checkpoint.step);
        let later_rates = self.state.run.steering.applied.rates_after(step);
        let dropped_rates = if put_back.is_none() { later_rates.to_vec() } else { Vec::new() };
        self.record(Record::RolledBack { by: request.by.clone(), checkpoint, batch, put_back, dropped_rates });
        self.answer(request, Reply::Noted)
    }

    fn handle_schedule_stop(&mut self, request: &Request, time: Option<Timestamp>) -> Handling {
        let will_keep_running = match self.state.run.live_attempt() {
            Some(attempt) => !attempt.stop.as_ref().is_some_and(StopState::is_permanent),
            None => self.state.run.pending_launch.is_some(),
        };
        if !will_keep_running {
            return self.answer(request, Reply::NothingRunning);
        }
        self.record(Record::StopScheduled { by: request.by.clone(), time });
        self.answer(request, Reply::Noted)
    }

    fn handle_stop(
        &mut self,
        request: &Request,
        kind: StopKind,
        policy: Option<StopConfig>,
        assume_armed: bool,
    ) -> Handling {
        if kind == StopKind::HostShutdown {
            self.state.host_is_going_down = true;
        }
        let run = &self.state.run;
        // Once the job has exited, a request can only join a stop, or an attempt whose result an outage is delaying.
        if let Some(attempt) = run.undecided_attempt()
            && (attempt.is_live() || attempt.stop.is_some() || run.outage.is_some())
        {
            self.request_stop(StopRequest {
                request: request.id.clone(),
                by: request.by.clone(),
                kind,
                policy: policy.unwrap_or_else(|| attempt.policy().clone()),
                assume_armed,
                too_late: self.is_killing_for_stop(),
            });
            self.state.callers.wait(request);
            return Handling::Decided;
        }

        if kind == StopKind::HostShutdown {
            self.answer(request, Reply::NothingRunning)
        } else if run.undecided_attempt().is_some() {
            Handling::Deferred
        } else {
            self.handle_stop_between_attempts(request, kind)
        }
    }

    /// Handles a stop request when no job is running. It can cancel a pending launch, or share the last stop's receipt.
    fn handle_stop_between_attempts(&mut self, request: &Request, kind: StopKind) -> Handling {
        let run = &self.state.run;
        let last_receipt = run.attempt.as_ref().and_then(|attempt| attempt.result()?.receipt.clone());
        let is_closing = self.is_closing_attempt();
        let receipt = match last_receipt {
            Some(receipt) if run.pending_launch.is_some() || is_closing => receipt,
            None if run.pending_launch.is_some() => receipt::for_cancelled_launch(run, &kind, self.now.wall),
            None if is_closing && run.outage.is_none() => return Handling::Deferred,
            _ => return self.answer(request, Reply::NothingRunning),
        };

        self.cancel_launch(&request.by);
        if let StopKind::Restart { spec, config } = kind
            && !self.state.run.has_finished(&spec)
        {
            self.request_launch_for_restart(request, *spec, config);
        }
        self.state.callers.wait_with_receipt(request, receipt);
        Handling::Decided
    }

    fn request_launch_for_restart(&mut self, request: &Request, spec: RunSpec, config: serde_json::Value) {
        let run = &self.state.run;
        let a_config_sets_a_deadline = spec.deadline.is_some() || run.spec().is_some_and(|old| old.deadline.is_some());
        let scheduled_stop = run.deadline.map(|deadline| deadline.at);

        self.record(Record::StartRequested { request: request.id.clone(), by: request.by.clone(), spec, config });
        // That record resets the deadline, but a stop that a command scheduled must survive a restart.
        if scheduled_stop.is_some() && !a_config_sets_a_deadline {
            self.record(Record::StopScheduled { by: request.by.clone(), time: scheduled_stop });
        }
    }
}

/// Whether the journal already has the request with this id.
fn is_in_journal(run: &Run, id: &str) -> bool {
    let attempt = run.attempt.as_ref();
    run.pending_launch.as_ref().is_some_and(|launch| launch.request.as_deref() == Some(id))
        || attempt.is_some_and(|attempt| attempt.request.as_deref() == Some(id))
        || attempt.and_then(|attempt| attempt.stop.as_ref()).is_some_and(|stop| stop.has_request(id))
        || run.last_stop.as_ref().is_some_and(|(ids, _)| ids.iter().any(|known| known == id))
}
