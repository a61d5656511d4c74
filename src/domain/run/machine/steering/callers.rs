//! Takes the requests of `trainctl save`, `lr` and `skip`, and answers each when the job has acted on it.

use std::time::Duration;

use super::Steerability;
use crate::config::HumanDuration;
use crate::domain::run::machine::Transition;
use crate::domain::run::{Receipt, Record, Reply, Request, Run, SteeringAnswer, StopOutcome};
use crate::domain::steering::Change;

/// How long a command waits for a training job to apply its change. The change stays pending after that.
const CHANGE_TIMEOUT: Duration = Duration::from_secs(300);

/// The ids of the requests whose callers are waiting, each with the uptime at which it stops waiting.
#[derive(Debug, Default)]
pub struct SteeringCallers(Vec<(String, Duration)>);

impl SteeringCallers {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

impl Transition<'_> {
    pub fn handle_change(&mut self, request: &Request, change: Change) {
        if !is_in_journal(&self.state.run, &request.id) {
            // Once the job is being stopped, the change is for the next launch.
            let will_train_on = self.state.run.live_attempt().is_some_and(|attempt| attempt.stop.is_none());
            if will_train_on && let Steerability::No(why) = self.state.steerability() {
                return self.reply(&request.id, Reply::Refused { why });
            }
            self.record(Record::ChangeRequested { request: request.id.clone(), by: request.by.clone(), change });
        }
        self.wait_for_steering(request, CHANGE_TIMEOUT);
    }

    pub fn handle_save(&mut self, request: &Request, timeout: Option<HumanDuration>) {
        if !is_in_journal(&self.state.run, &request.id) {
            if self.state.run.live_attempt().is_none() {
                return self.reply(&request.id, Reply::NothingRunning);
            }
            if let Some(why) = self.state.why_no_save_is_possible() {
                return self.reply(&request.id, Reply::Refused { why });
            }
            self.record(Record::SaveRequested { request: request.id.clone(), by: request.by.clone() });
        }
        let stop_timeout = self.state.run.attempt.as_ref().map(|attempt| attempt.spec.stop.timeout());
        self.wait_for_steering(request, timeout.map(|timeout| timeout.0).or(stop_timeout).unwrap_or_default());
    }

    fn wait_for_steering(&mut self, request: &Request, timeout: Duration) {
        let waiting = &mut self.state.steering_callers.0;
        waiting.retain(|(id, _)| *id != request.id);
        waiting.push((request.id.clone(), self.now.uptime.saturating_add(timeout)));
    }

    /// Answers every caller whose wait is over.
    pub fn answer_steering_callers(&mut self) {
        for (id, deadline) in std::mem::take(&mut self.state.steering_callers.0) {
            match self.steering_reply(&id, self.now.uptime >= deadline) {
                Some(reply) => self.reply(&id, reply),
                None => self.state.steering_callers.0.push((id, deadline)),
            }
        }
    }

    fn steering_reply(&self, id: &str, has_timed_out: bool) -> Option<Reply> {
        let run = &self.state.run;
        if let Some(answer) = run.steering.answer(id) {
            return Some(match answer.clone() {
                SteeringAnswer::AppliedAt(step) => Reply::Changed { step: Some(step) },
                SteeringAnswer::Refused(why) => Reply::Refused { why },
                SteeringAnswer::Save(receipt) => Reply::Saved { receipt },
            });
        }
        if run.steering.is_pending(id) {
            let is_training = run.live_attempt().is_some_and(|attempt| attempt.has_trained() && attempt.stop.is_none());
            return (has_timed_out || !is_training).then_some(Reply::Changed { step: None });
        }
        let mut saves = run.undecided_attempt().into_iter().flat_map(|attempt| &attempt.pending_saves);
        let Some(save) = saves.find(|save| save.request == id) else { return Some(Reply::NothingRunning) };
        has_timed_out.then(|| {
            let was_accepted = self.state.job().is_some_and(|job| job.steering.accepted.contains_key(id));
            let detail = if was_accepted {
                "the job is still saving, and `trainctl events` will show the result"
            } else {
                "the job has not finished its step, and will save when it has"
            };
            let receipt = Receipt::new(StopOutcome::StillRunning, run.checkpoint.as_ref(), save.since, self.now.wall);
            Reply::Saved { receipt: Receipt { detail: Some(detail.to_owned()), ..receipt } }
        })
    }
}

/// Whether the request has been recorded before, as when its caller lost the connection and is asking again.
fn is_in_journal(run: &Run, id: &str) -> bool {
    let mut saves = run.attempt.iter().flat_map(|attempt| &attempt.pending_saves);
    run.steering.is_pending(id) || run.steering.answer(id).is_some() || saves.any(|save| save.request == id)
}
