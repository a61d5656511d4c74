//! Decides whether a stop saved the job's work, and writes the receipt that says so.
//!
//! A receipt claims `Saved` only on evidence. If the log and the checkpoints leave room for doubt, it says `Lost`.

use jiff::Timestamp;

use crate::domain::framework::Progress;
use crate::domain::run::{
    Attempt, Baseline, CheckpointReport, Exit, JobReport, KillReason, Receipt, Run, StopKind, StopOutcome, StopState,
};

/// Whether a checkpoint of `step`, which is complete now, holds everything that was trained before `baseline`.
///
/// Reaching the baseline's logged step is not enough, because a job may log only every hundredth step. The save must
/// also be known to have captured the model after the request.
pub fn checkpoint_covers(step: u64, baseline: &Baseline, progress: &Progress) -> bool {
    let completed_since = Some(step) > baseline.complete;
    let captured_since = completed_since && (!baseline.in_flight.contains(&step) || progress.logs_every_step());
    Some(step) >= baseline.step && (captured_since || is_the_last_step(step, progress))
}

/// Whether the job is known to have trained no step after `step`.
pub fn is_the_last_step(step: u64, progress: &Progress) -> bool {
    let exited_after_saving = (progress.exit_announced || progress.done) && progress.last_save == Some(step);
    exited_after_saving || progress.target.is_some_and(|target| step >= target)
}

/// Everything that a receipt is based on, once the job has exited.
pub struct StoppedJob<'a> {
    pub attempt: &'a Attempt,
    pub stop: &'a StopState,
    pub exit: &'a Exit,
    pub job: &'a JobReport,
    pub checkpoints: &'a CheckpointReport,
}

impl StoppedJob<'_> {
    /// The receipt for this attempt's own steps.
    pub fn receipt(&self, now: Timestamp) -> Receipt {
        let outcome = self.outcome();
        let mut receipt = Receipt::new(outcome, self.checkpoints.newest_complete(), self.stop.began, now);

        let progress = &self.job.progress;
        let unsaved_steps = progress.step.map(|last| last.saturating_sub(receipt.step.unwrap_or(0)));
        if outcome == StopOutcome::Lost {
            // Zero would claim that nothing was lost, which the log cannot show.
            receipt.steps_lost = unsaved_steps.filter(|steps| *steps > 0);
            receipt.detail = Some(self.why_lost());
        } else if progress.saves_in_background && self.stop.kill_reason.is_some() && !progress.logs_every_step() {
            // During a save in the background, any number of steps can go unlogged.
            receipt.steps_lost = None;
        } else {
            receipt.steps_lost = unsaved_steps.or(receipt.steps_lost);
        }
        receipt
    }

    fn outcome(&self) -> StopOutcome {
        let was_killed_before_loop = self.stop.kill_reason == Some(KillReason::BeforeLoop)
            && self.stop.current_baseline().is_some_and(|baseline| baseline.before_loop);
        if self.exit.not_started.is_some() || self.job.before_loop() {
            StopOutcome::NothingToSave
        } else if self.checkpoints.good_step().is_some_and(|step| self.is_saved_by(step)) {
            StopOutcome::Saved
        } else if was_killed_before_loop {
            StopOutcome::NothingToSave
        } else {
            StopOutcome::Lost
        }
    }

    /// Whether the checkpoint of `step` holds everything that was trained before the latest request.
    fn is_saved_by(&self, step: u64) -> bool {
        let progress = &self.job.progress;
        if self.stop.current_baseline().is_some_and(|baseline| checkpoint_covers(step, baseline, progress)) {
            return true;
        }
        // The checkpoint may be older than the request: the request came late, or the job had saved just before the
        // signal. It still counts if the job trained nothing after it.
        Some(step) >= progress.step && (is_the_last_step(step, progress) || self.seems_to_have_stopped_at(step))
    }

    /// Whether at least two of three signs show that the job trained nothing after `step`.
    fn seems_to_have_stopped_at(&self, step: u64) -> bool {
        // The start of a later checkpoint proves otherwise. A network file system may not show it as complete yet.
        if self.checkpoints.unfinished.iter().any(|later| *later > step) {
            return false;
        }
        let progress = &self.job.progress;
        let saved_since_signal = match &self.stop.baseline_at_signal {
            Some(baseline) => checkpoint_covers(step, baseline, progress),
            None => self.stop.has_signalled() && Some(step) > self.attempt.resumes_from,
        };
        // A job that announces its loop also announces its exit. If it did not, it crashed, whatever status it shows.
        let exited_cleanly = self.exit.code == Some(0) && (progress.exit_announced || !progress.loop_began);
        let signs = [exited_cleanly, progress.logs_every_step(), saved_since_signal];
        signs.into_iter().filter(|sign| *sign).count() >= 2
    }

    fn why_lost(&self) -> String {
        let exit = self.exit;
        if self.stop.kill_reason == Some(KillReason::NoRoom) {
            "the disk had no room for another save".to_owned()
        } else if self.stop.is_forced() {
            "the job was killed".to_owned()
        } else if let Some(problem) = &self.checkpoints.problem {
            format!("the job {exit}, and {problem}")
        } else {
            format!("the job {exit} without a new checkpoint")
        }
    }
}

/// Corrects the receipt of a stop that ended an automatic restart before its first step.
///
/// That attempt had nothing to save, but the steps that the failed attempt before it had not saved are still lost.
pub fn include_steps_of_failed_attempt(attempt: &Attempt, mut receipt: Receipt) -> Receipt {
    if attempt.restart.is_none() || receipt.outcome != StopOutcome::NothingToSave {
        return receipt;
    }
    let failed_at = attempt.resume_context.ended_at.unwrap_or(0);
    let steps_lost = failed_at.saturating_sub(receipt.step.unwrap_or(0));
    if steps_lost == 0 {
        return receipt;
    }
    receipt.steps_lost = Some(steps_lost);
    if attempt.operator_stop().is_some_and(|request| request.kind == StopKind::Graceful) {
        receipt.outcome = StopOutcome::Lost;
        receipt.detail = Some("the job had died already, and its restart had not begun to train".to_owned());
    }
    receipt
}

/// The receipt for a stop that came between two attempts, and so only cancels the pending launch.
pub fn for_cancelled_launch(run: &Run, kind: &StopKind, now: Timestamp) -> Receipt {
    let mut receipt = Receipt::new(StopOutcome::NothingToSave, run.checkpoint.as_ref(), now, now);
    // Steps that an operator has rolled back do not count as lost.
    let failed_at = if run.rolled_back { 0 } else { run.ended_at_step().unwrap_or(0) };
    let steps_lost = failed_at.saturating_sub(receipt.step.unwrap_or(0));
    receipt.steps_lost = Some(steps_lost);
    if steps_lost > 0 && *kind == StopKind::Graceful {
        receipt.outcome = StopOutcome::Lost;
        receipt.detail = Some("the job had died already, and its restart was cancelled".to_owned());
    }
    receipt
}
