//! Applies journal records to a [`Run`]. The same code runs as each record is made and when the journal is replayed.

use jiff::Timestamp;

use super::Deadline;
use super::attempt::Stage;
use crate::domain::run::{
    Attempt, AttemptResult, Checkpoint, JournalEntry, KillReason, PendingLaunch, PendingSave, Record, RestartState,
    ResumeContext, ResumePoint, Run, StopState, TrainingFault,
};
use crate::domain::steering::AppliedChanges;

/// How the warning begins that a supervisor could not be replaced by the installed binary.
///
/// The warning is dropped when another supervisor adopts the job. Journals hold this text, so it must not change.
pub const UPGRADE_FAILED_PREFIX: &str = "this supervisor stays";

impl Run {
    /// Updates the run with the next entry of its journal.
    pub fn apply(&mut self, entry: &JournalEntry) {
        let record = &entry.record;
        self.restart_state.apply(record);
        self.steering.apply(record);
        if record.is_an_incident() {
            if matches!(record, Record::Ended { .. }) {
                self.failures += 1;
            }
            self.last_incident = record.headline().map(|headline| (entry.at, headline));
        }

        match record {
            Record::StartRequested { request, spec, .. } => {
                self.pending_launch = Some(PendingLaunch::requested(spec, request));
                self.schedule_stop(spec.deadline, entry.at);
            }
            Record::StopScheduled { time, .. } => self.schedule_stop(*time, entry.at),
            Record::LaunchCancelled { .. } => {
                self.pending_launch = None;
                self.launch_cancelled = true;
            }
            Record::Launching { attempt } => self.begin_attempt(*attempt, entry.at),
            Record::Launched { resumes_from, non_persistent, .. } => {
                let Some(attempt) = &mut self.attempt else { return };
                attempt.launched = true;
                attempt.non_persistent = non_persistent.as_ref().map(|checkpoint| checkpoint.step);
                attempt.resumes_from = resumes_from.as_ref().map(|checkpoint| checkpoint.step);
                self.checkpoint.clone_from(resumes_from);
                // A launch that starts over takes no changes along.
                self.steering.applied.clone_from(&attempt.steering_at_launch.applied);
            }
            Record::Attached { attempt, request, spec, began, .. } => {
                let mut attempt = Attempt::new(*attempt, PendingLaunch::requested(spec, request), *began);
                attempt.attached = true;
                attempt.launched = true;
                let steering = std::mem::take(&mut self.steering);
                *self = Self { attempt: Some(attempt), steering, ..Self::default() };
            }
            Record::CheckpointSaved { step, path } => {
                self.apply_save(Checkpoint { step: *step, path: path.clone() }, entry.at);
            }
            Record::SetAside { batch, .. } => {
                // Checkpoints that are set aside as damaged belong to the line of training that goes on.
                let leaves_their_line =
                    |attempt: &Attempt| attempt.spec.fresh || attempt.resume_context.avoid.is_some();
                if self.attempt.as_ref().is_some_and(leaves_their_line) {
                    self.steering.remember_for(*batch);
                }
            }
            Record::PutBack { checkpoint } => self.checkpoint.clone_from(checkpoint),
            Record::RolledBack { checkpoint, .. } => {
                self.checkpoint.clone_from(checkpoint);
                self.rolled_back = self.checkpoint_step() < self.ended_at_step();
            }
            Record::OutageBegan(outage) => {
                self.outage = Some((entry.at, outage.clone()));
                if let Some(attempt) = &mut self.attempt
                    && !attempt.has_ended()
                {
                    attempt.outage_mount = Some(outage.mount.clone());
                }
            }
            Record::OutageEnded { .. } => self.outage = None,
            Record::StepTimeMeasured(usual) => self.usual_step_time = Some(*usual),
            Record::Ended { end, .. } => self.end_attempt(end, entry.at),
            _ => {
                if let Some(attempt) = &mut self.attempt {
                    attempt.apply(entry);
                }
            }
        }
    }

    fn schedule_stop(&mut self, time: Option<Timestamp>, now: Timestamp) {
        self.deadline = time.map(|at| Deadline { at, set: now });
    }

    /// Turns the pending launch into the latest attempt.
    fn begin_attempt(&mut self, number: u32, now: Timestamp) {
        let Some(launch) = self.pending_launch.take() else { return };
        if number == 1 {
            self.checkpoint = None;
            self.failures = 0;
            self.seconds_run = 0.0;
            self.last_incident = None;
        }
        if number == 1 || launch.spec.fresh {
            self.usual_step_time = None;
        }
        if !launch.is_automatic() {
            let previous = self.attempt.as_ref().map(|attempt| &attempt.spec);
            self.restart_state = if previous.is_some_and(|spec| spec.command_id == launch.spec.command_id) {
                self.restart_state.with_only_measured_times()
            } else {
                RestartState::default()
            };
            // A stop that a command scheduled survives a `restart`. One that came from the old config does not.
            if launch.spec.deadline != previous.and_then(|spec| spec.deadline) {
                self.schedule_stop(launch.spec.deadline, now);
            }
        }
        let resume_context = self.resume_context(number, &launch);
        if self.attempt.is_none()
            && let Some(inherited) = &launch.spec.inherited
        {
            self.steering.applied.clone_from(inherited);
        }
        let starts_over = launch.spec.fresh || (number == 1 && self.attempt.is_some());
        if starts_over {
            self.steering.forget_watchdog_skips();
        }
        let mut steering_at_launch = self.steering.spec();
        if starts_over {
            steering_at_launch.applied = AppliedChanges::default();
        }
        let begins_a_branch = number == 1 || launch.spec.fresh || self.rolled_back || resume_context.avoid.is_some();
        let branch =
            self.attempt.take().map(|previous| previous.branch).filter(|id| !id.is_empty() && !begins_a_branch);
        let attempt = Attempt { resume_context, steering_at_launch, ..Attempt::new(number, launch, now) };
        self.attempt = Some(Attempt { branch: branch.unwrap_or_else(|| attempt.id()), ..attempt });
        self.rolled_back = false;
        self.launch_cancelled = false;
    }

    /// Sums up the run's past for the attempt that is about to begin.
    fn resume_context(&self, number: u32, launch: &PendingLaunch) -> ResumeContext {
        let mut context = match &self.attempt {
            Some(previous) if number > 1 => previous.context_for_next_attempt(),
            _ => ResumeContext::default(),
        };
        context.checkpoint.clone_from(&self.checkpoint);
        context.avoid = launch.restart.as_ref().and_then(|restart| restart.avoid.clone());
        context.rolled_back |= self.rolled_back;
        context
    }

    fn apply_save(&mut self, checkpoint: Checkpoint, now: Timestamp) {
        let step = checkpoint.step;
        let previous = self.checkpoint.replace(checkpoint);
        let Some(attempt) = &mut self.attempt else { return };

        attempt.unsaved_since = Some(now);
        // The checkpoint that the job resumed from may be a stop's, which says nothing about how often the job saves.
        if let Some(previous) = previous
            && Some(previous.step) > attempt.resumes_from
            && step > previous.step
        {
            attempt.longest_save_gap = attempt.longest_save_gap.max(Some(step - previous.step));
        }
        if attempt.is_live() && self.outage.is_none() {
            attempt.outage_mount = None;
        }
    }

    fn end_attempt(&mut self, result: &AttemptResult, now: Timestamp) {
        let Some(attempt) = &mut self.attempt else { return };
        self.seconds_run += now.duration_since(attempt.began).as_secs_f64().max(0.0);
        self.pending_launch = attempt.next_launch(result);
        if let (Some(stop), Some(receipt)) = (&attempt.stop, &result.receipt) {
            let ids = stop.requests.iter().map(|request| request.request.clone()).collect();
            self.last_stop = Some((ids, receipt.clone()));
        }
        attempt.stage = Stage::Ended(attempt.exit().cloned().unwrap_or_default(), result.clone());
    }
}

impl Attempt {
    /// Applies a record that concerns this attempt alone.
    fn apply(&mut self, entry: &JournalEntry) {
        match &entry.record {
            Record::ResumeChosen(point) => self.apply_resume_point(point),
            Record::TrainingBegan { .. } => {
                self.trained = true;
                self.unsaved_since = Some(entry.at);
            }
            Record::ChangeApplied { step, .. } => self.last_change_at = Some(*step),
            Record::SaveRequested { request, .. } => {
                self.pending_saves.push(PendingSave { request: request.clone(), since: entry.at });
                self.requested_saves += 1;
            }
            Record::SaveEnded { request, .. } => {
                self.pending_saves.retain(|save| save.request != *request);
                self.unsaved_since = Some(entry.at);
            }
            Record::NoHandler { why } => self.no_handler = Some(why.clone()),
            Record::HandlerArmed => self.no_handler = None,
            Record::Stalled { why, evidence, within_limit } => {
                self.stall_is_within_limit = *within_limit;
                self.stalled = Some(why.clone());
                self.stall_evidence.clone_from(evidence);
            }
            Record::ProgressResumed => {
                self.stalled = None;
                self.kill_decision = None;
            }
            Record::KillDecided(decision) => {
                self.stalled = None;
                self.kill_decision = Some(decision.clone());
            }
            Record::EndingNodes { .. } => self.ending_nodes = true,
            Record::LossWentBad { fault, .. } => {
                self.bad_loss = Some(*fault);
                self.last_spike = fault.jump_step().or(self.last_spike);
            }
            Record::LossRecovered => self.bad_loss = None,
            Record::Warning { message } => self.warnings.push(message.clone()),
            Record::Adopted { .. } => self.warnings.retain(|warning| !warning.starts_with(UPGRADE_FAILED_PREFIX)),
            Record::Exited { exit, .. } => self.stage = Stage::Exited(exit.clone()),
            Record::Closed { .. } => {
                self.stage = Stage::Closed(self.exit().cloned().unwrap_or_default(), self.result().cloned());
            }
            record @ Record::StopRequested(_) => {
                self.stop.get_or_insert_with(|| StopState::new(entry.at)).apply(record);
            }
            record => {
                if let Some(stop) = &mut self.stop {
                    stop.apply(record);
                }
                self.stop.take_if(|stop| stop.requests.is_empty());
            }
        }
    }

    fn apply_resume_point(&mut self, point: &ResumePoint) {
        // If the checkpoint was saved during a spike that the last attempt reported, that spike is not reported again.
        let spike_at_checkpoint = point.losses.jump().map(|jump| jump.since);
        let is_the_same_spike =
            |fault: &TrainingFault| spike_at_checkpoint.is_some() && fault.jump_step() == spike_at_checkpoint;
        self.bad_loss = self.resume_context.bad_loss.filter(is_the_same_spike);
        self.last_spike = self.bad_loss.and_then(TrainingFault::jump_step);
        self.resume_point = Some(point.clone());
    }

    /// What this attempt passes on to the next. An attempt whose job never started passes on what it was given.
    fn context_for_next_attempt(&self) -> ResumeContext {
        if !self.was_launched() {
            return self.resume_context.clone();
        }
        let had_no_checkpoint = self.resumes_from.is_none_or(|step| step == 0) && self.non_persistent.is_none();
        let resumed_properly = self.has_trained() && self.kill_reason() != Some(KillReason::WrongStart);
        ResumeContext {
            checkpoint: None,
            avoid: None,
            bad_loss: self.bad_loss,
            ended_at: self.result().and_then(|result| result.step),
            began_at_step_0: !self.attached && had_no_checkpoint,
            rolled_back: self.resume_context.rolled_back && !resumed_properly,
        }
    }
}
