//! Decides how an attempt went, once its job has exited: whether it finished, stopped or failed, and why.
//!
//! The exit status alone cannot say. `torchrun ... | tee` exits with status 0 after a crash, and a job can fail in its
//! teardown after its last checkpoint is safe. So the log and the checkpoint folder are weighed too.

use jiff::Timestamp;

use super::receipt::{self, StoppedJob};
use crate::domain::failure::{FailureClass, Finding};
use crate::domain::framework::Progress;
use crate::domain::run::{
    Attempt, AttemptResult, CheckpointReport, Exit, Failure, JobReport, KillDecision, KillReason, Outcome, Receipt,
    StopKind, StopState, TrainingFault,
};

const DISK_FULL_ADVICE: &str = "the checkpoint disk is full; make room, then `trainctl start` resumes the run";
/// How a launch fails if the job cannot apply the run's changes, and the way out.
pub const UNSTEERABLE: &str = "the job cannot apply this run's learning rate scale and skipped steps";
pub const UNSTEERABLE_ADVICE: &str = "To train without them, run `trainctl lr --scale 1` and `trainctl skip --clear`";
const SCRATCH_ADVICE: &str = "the scratch job was about to save among the real checkpoints; \
    pass {{checkpoints.dir}} as checkpoint.save (--save)";

/// An attempt whose job has exited, with the final reports on the job and its checkpoints.
#[derive(Clone, Copy)]
pub struct ExitedAttempt<'a> {
    pub attempt: &'a Attempt,
    pub exit: &'a Exit,
    pub job: &'a JobReport,
    pub checkpoints: &'a CheckpointReport,
    pub now: Timestamp,
}

/// What the exit of a job that nobody stopped looks like.
enum ExitKind {
    /// The job ended in good order.
    Orderly(Outcome),
    /// The job died. `detail` is put after its exit status, to say why that status does not mean success.
    Abnormal { detail: &'static str },
}

impl ExitedAttempt<'_> {
    /// The attempt's result, without a decision on a restart. `recovery` adds that.
    pub fn result(&self) -> AttemptResult {
        let Self { attempt, exit, job, checkpoints, now } = *self;
        let mut receipt = None;
        let (outcome, failure) = if attempt.kill_reason() == Some(KillReason::WrongStart) {
            (Outcome::Failed, Some(self.failure(FailureClass::ImportConfig, self.explain_wrong_start())))
        } else if self.could_not_apply_its_changes() {
            let message = format!("{UNSTEERABLE}: {}. {UNSTEERABLE_ADVICE}", why_unsteerable(attempt, job));
            (Outcome::Failed, Some(self.failure(FailureClass::ImportConfig, message)))
        } else if let Some(stop) = &attempt.stop {
            let own_receipt = StoppedJob { attempt, stop, exit, job, checkpoints }.receipt(now);
            let ending = self.outcome_of_stop(stop, &own_receipt);
            receipt = Some(receipt::include_steps_of_failed_attempt(attempt, own_receipt));
            ending
        } else {
            self.outcome_without_stop()
        };

        let saved_by_this_attempt = checkpoints.good_step().filter(|step| Some(*step) > attempt.resumes_from);
        AttemptResult {
            outcome,
            step: job.progress.step.max(saved_by_this_attempt).or(attempt.resumes_from),
            target_saved: self.target_saved(),
            failure: failure.map(|failure| Failure { node: exit.node.clone(), ..failure }),
            receipt,
            restart: None,
            halted: None,
            put_back: None,
        }
    }

    /// Whether the job was killed, or failed by itself, because it could not be steered as its launch required.
    fn could_not_apply_its_changes(&self) -> bool {
        let Self { attempt, job, .. } = *self;
        let has_refused = job.steering.obstacle.is_some() && !job.steering.is_steerable && attempt.stop.is_none();
        attempt.kill_reason() == Some(KillReason::Unsteerable)
            || (has_refused && attempt.steering_at_launch.matters_after(attempt.resume_step()))
    }

    fn target_saved(&self) -> bool {
        self.job.progress.target.is_some_and(|target| self.checkpoints.good_step() >= Some(target))
    }

    /// A failure of this class at the last logged step.
    fn failure(&self, class: FailureClass, message: String) -> Failure {
        Failure::new(class.finding(), message, self.job.progress.step)
    }

    fn explain_wrong_start(&self) -> String {
        if saves_to_protected_folder(self.attempt, self.checkpoints) {
            return SCRATCH_ADVICE.to_owned();
        }
        let advice = wrong_start_advice(self.attempt, &self.job.progress);
        match (self.attempt.resumes_from, self.checkpoints.good_step()) {
            (Some(step), Some(saved)) if saved < step => {
                format!("{advice}. It had already saved, so first run `trainctl rollback --to {step}`")
            }
            _ => advice,
        }
    }

    fn outcome_of_stop(&self, stop: &StopState, receipt: &Receipt) -> (Outcome, Option<Failure>) {
        if self.target_saved() {
            return (Outcome::Finished, None);
        }
        let failure = if stop.requests.iter().any(|request| matches!(request.kind, StopKind::DiskFull { .. })) {
            Some(self.failure(FailureClass::DiskFull, DISK_FULL_ADVICE.to_owned()))
        } else if receipt.is_success() || stop.is_forced() {
            None
        } else {
            Some(self.failure(FailureClass::StopLostCheckpoint, receipt.detail.clone().unwrap_or_default()))
        };
        (Outcome::Stopped, failure)
    }

    fn outcome_without_stop(&self) -> (Outcome, Option<Failure>) {
        if let Some(why) = &self.exit.not_started {
            if self.exit.retry {
                return (Outcome::Stopped, None);
            }
            return (Outcome::Failed, Some(self.failure(FailureClass::ImportConfig, why.clone())));
        }
        let detail = match self.exit_kind() {
            ExitKind::Abnormal { detail } => detail,
            ExitKind::Orderly(outcome) => {
                return match self.bad_last_save() {
                    Some(why) => (Outcome::Failed, Some(self.failure(FailureClass::BadSave, why))),
                    None => (outcome, None),
                };
            }
        };
        if self.target_saved() && (self.attempt.kill_decision.is_some() || self.trainer_failed()) {
            return (Outcome::Finished, None);
        }
        let failure = match &self.attempt.kill_decision {
            Some(kill_decision) => self.failure_behind_kill(kill_decision),
            None => Some(self.crash_failure(detail)),
        };
        (if failure.is_some() { Outcome::Failed } else { Outcome::Stopped }, failure)
    }

    fn exit_kind(&self) -> ExitKind {
        let progress = &self.job.progress;
        let saved = self.checkpoints.good_step();
        let reaches_target = |step: Option<u64>| progress.target.is_some_and(|target| step >= Some(target));
        let has_no_exit_record = self.exit.code.is_none() && self.exit.signal.is_none();

        if self.exit.code != Some(0) && !has_no_exit_record {
            ExitKind::Abnormal { detail: "" }
        } else if progress.launcher_failed {
            ExitKind::Abnormal { detail: ", but torchrun reported a failure" }
        } else if reaches_target(saved) {
            ExitKind::Orderly(Outcome::Finished)
        } else if progress.saving > saved {
            ExitKind::Abnormal { detail: " before its save was complete" }
        } else if progress.exit_announced {
            ExitKind::Orderly(Outcome::Stopped)
        } else if has_no_exit_record {
            // Megatron-LM logs that it is done before it begins its last save, so that proves nothing if it saves.
            if progress.done && self.job.saves_nothing {
                ExitKind::Orderly(Outcome::Finished)
            } else {
                ExitKind::Abnormal { detail: "" }
            }
        } else if progress.done || reaches_target(progress.step) || (progress.target.is_none() && !progress.loop_began)
        {
            ExitKind::Orderly(Outcome::Finished)
        } else if progress.loop_began {
            ExitKind::Abnormal { detail: " in the middle of training" }
        } else {
            ExitKind::Orderly(Outcome::Stopped)
        }
    }

    /// If the job logged its last save as done, and that checkpoint is not complete, says what is wrong with it.
    fn bad_last_save(&self) -> Option<String> {
        let step = self.job.confirmed_save()?;
        let newest = self.checkpoints.newest_complete().map(|checkpoint| checkpoint.step);
        // A script may move its last checkpoint elsewhere, so a checkpoint that is missing altogether is no failure.
        let is_bad = Some(step) > newest && self.checkpoints.unfinished.contains(&step);
        is_bad.then(|| self.checkpoints.describe_bad_save(step, Some(step)))
    }

    /// Whether a rank failed or the job was killed.
    ///
    /// Any other bad status may come from a later command in the job's script, such as an export. The operator must
    /// hear about that failure even though training has finished.
    fn trainer_failed(&self) -> bool {
        // A shell reports a death by a signal as a status above 128.
        self.job.progress.launcher_failed || self.exit.code.is_none_or(|code| code > 128)
    }

    /// The cause of death that the job's log shows, if it shows one.
    fn finding(&self) -> Option<Finding> {
        self.job.finding.clone().filter(|finding| finding.class != FailureClass::None)
    }

    /// The failure of a job that died by itself.
    fn crash_failure(&self, detail: &str) -> Failure {
        let exit = self.exit;
        let step = self.job.progress.step;
        let finding = match self.finding() {
            Some(finding) if finding.is_specific => finding,
            _ if exit.rebooted => {
                let finding = Finding {
                    remedy: "Check the host's system log from the previous boot (`journalctl -b -1`).".to_owned(),
                    ..FailureClass::Unknown.finding()
                };
                return Failure::new(finding, "the host went down while the job was running".to_owned(), step);
            }
            // SIGKILL leaves no message, so a vague error earlier in the log is not the cause.
            _ if exit.is_by_sigkill() => FailureClass::Sigkill.finding(),
            Some(finding) => finding,
            None => FailureClass::Unknown.finding(),
        };
        Failure::new(finding, format!("the job {exit}{detail}"), step)
    }

    /// The failure for which the watchdog killed the job.
    ///
    /// Returns `None` if the job had not failed: it hung on its way out with everything saved, or its loss jumped.
    fn failure_behind_kill(&self, kill_decision: &KillDecision) -> Option<Failure> {
        let progress = &self.job.progress;
        let (mut finding, step) = match kill_decision.fault {
            TrainingFault::Hang if progress.exit_announced && self.checkpoints.good_step() >= progress.step => {
                return None;
            }
            TrainingFault::Hang => {
                let specific = self.finding().filter(|finding| finding.is_specific);
                (specific.unwrap_or_else(|| FailureClass::Hang.finding()), progress.step)
            }
            TrainingFault::Nan { since } => (FailureClass::Nan.finding(), Some(since)),
            TrainingFault::Spike { .. } | TrainingFault::Collapse { .. } => return None,
        };
        finding.evidence.extend(kill_decision.evidence.clone());
        Some(Failure::new(finding, kill_decision.why.clone(), step))
    }
}

/// A warning for a run that has finished although its job did not exit cleanly.
pub fn teardown_warning(attempt: &Attempt, job: &JobReport, result: &AttemptResult) -> Option<String> {
    if attempt.stop.is_some() || attempt.kill_decision.is_some() || result.outcome != Outcome::Finished {
        return None;
    }
    let exit = attempt.exit()?;
    let has_failed = job.progress.launcher_failed || exit.signal.is_some() || exit.code.is_some_and(|code| code != 0);
    has_failed.then(|| "the job failed after its last step was saved and verified; see `trainctl logs`".to_owned())
}

/// Whether the job of a scratch run is set to save into the real run's checkpoint folder.
pub fn saves_to_protected_folder(attempt: &Attempt, checkpoints: &CheckpointReport) -> bool {
    attempt.spec.protected.is_some() && attempt.spec.protected == checkpoints.saves_elsewhere
}

/// Says that the job did not resume from the checkpoint that was chosen for it, and how to fix that.
pub fn wrong_start_advice(attempt: &Attempt, progress: &Progress) -> String {
    let began = progress.first_step.unwrap_or(0);
    let expected = match attempt.non_persistent.or(attempt.resumes_from) {
        Some(step) => format!("not from its checkpoint of step {step}"),
        None => "although this run had no checkpoint to resume from".to_owned(),
    };
    if progress.declared.saves_non_persistent
        && Some(began) > attempt.resumes_from
        && attempt.resume_context.rolled_back
    {
        return format!("the job began at step {began}, {expected}; move its non-persistent checkpoints away");
    }
    let going_back = if began == 0 { "" } else { ", set no ckpt_step, and go back with `trainctl rollback`" };
    format!(
        "the job began at step {began}, {expected}; \
         pass {{{{checkpoints.dir}}}} as checkpoint.load (--load){going_back}"
    )
}

/// Says why a job that does not act on requests for saves and changes does not, and how to fix that.
pub fn why_unsteerable(attempt: &Attempt, job: &JobReport) -> String {
    if attempt.attached {
        "trainctl did not launch this job, so the job has no probe; stop it, and launch it with `trainctl start`"
            .to_owned()
    } else if let Some(obstacle) = &job.steering.obstacle {
        obstacle.clone()
    } else if job.has_a_rank_without_probe() {
        "the job's ranks do not have trainctl's probe; if one of its scripts sets PYTHONPATH, make it keep the \
         existing value"
            .to_owned()
    } else {
        "the probe has not hooked the job's training loop; if an older trainctl launched the job, run \
         `trainctl restart`, and otherwise check that it trains with Megatron's own `pretrain()` and keeps PYTHONPATH"
            .to_owned()
    }
}
