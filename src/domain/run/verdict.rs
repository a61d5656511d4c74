//! What an attempt's end means, and whether a stop proved itself.

use jiff::Timestamp;

use super::history::{Attempt, StopState};
use super::{
    AttemptResult, Baseline, CheckpointReport, Exit, Failure, JobReport, KillReason, Outcome, Receipt, StopKind,
    StopOutcome, TrainingFault, saves,
};
use crate::domain::failure::{FailureClass, Finding};
use crate::domain::framework::Progress;

const DISK_FULL: &str = "the checkpoint disk is full; make room, then `trainctl start` resumes the run";
const STRAYED: &str = "the scratch job was about to save among the real checkpoints; pass {{checkpoints.dir}} as checkpoint.save (--save)";

/// Whether a checkpoint of this step, complete now, holds all that was trained before the baseline was taken.
///
/// Reaching the logged step is not enough, because a job may log only every hundredth. The save must also be known
/// to have frozen the model after the request.
pub fn covers(step: u64, baseline: &Baseline, progress: &Progress) -> bool {
    let completed_since = Some(step) > baseline.complete;
    let frozen_since = completed_since && (!baseline.in_flight.contains(&step) || progress.logs_every_step());
    Some(step) >= baseline.step && (frozen_since || is_the_last(step, progress))
}

/// The job trained no step after this one.
fn is_the_last(step: u64, progress: &Progress) -> bool {
    let left_after_it = (progress.exit_announced || progress.done) && progress.last_save == Some(step);
    left_after_it || progress.target.is_some_and(|target| step >= target)
}

pub fn conclude(
    attempt: &Attempt,
    exit: &Exit,
    job: &JobReport,
    checkpoints: &CheckpointReport,
    now: Timestamp,
) -> AttemptResult {
    let progress = &job.progress;
    let saved = checkpoints.good.as_ref().map(|checkpoint| checkpoint.step);
    let step = progress.step.max(saved.filter(|saved| Some(*saved) > attempt.resumes_from)).or(attempt.resumes_from);
    let receipt = attempt.stop.as_ref().map(|stop| receipt(attempt, stop, exit, job, checkpoints, now));
    let target_saved = progress.target.is_some_and(|target| saved >= Some(target));
    let failed = |class: FailureClass, message: String| Some(Failure::new(class.finding(), message, progress.step));
    let wrong_start = attempt.stop.as_ref().is_some_and(|stop| stop.ending == Some(KillReason::WrongStart));

    let mut requests = attempt.stop.iter().flat_map(|stop| &stop.requests);
    let disk_full = requests.any(|request| matches!(request.kind, StopKind::DiskFull { .. }));

    let (outcome, failure) = match (&receipt, &exit.not_started) {
        _ if wrong_start => {
            let advice = match attempt.resumes_from.filter(|chosen| saved.is_some_and(|saved| saved < *chosen)) {
                _ if strays_into_the_real_folder(attempt, checkpoints) => STRAYED.to_owned(),
                Some(step) => format!(
                    "{}. It had already saved, so first run `trainctl rollback --to {step}`",
                    wrong_start_advice(attempt, progress)
                ),
                None => wrong_start_advice(attempt, progress),
            };
            (Outcome::Failed, failed(FailureClass::ImportConfig, advice))
        }
        (Some(_), _) if target_saved => (Outcome::Finished, None),
        (Some(_), _) if disk_full => (Outcome::Stopped, failed(FailureClass::DiskFull, DISK_FULL.to_owned())),
        (Some(receipt), _) if receipt.is_proof() || attempt.stop.as_ref().is_some_and(StopState::is_forced) => {
            (Outcome::Stopped, None)
        }
        (Some(receipt), _) => {
            (Outcome::Stopped, failed(FailureClass::StopLostCheckpoint, receipt.detail.clone().unwrap_or_default()))
        }
        (None, Some(_)) if exit.retry => (Outcome::Stopped, None),
        (None, Some(why)) => (Outcome::Failed, failed(FailureClass::ImportConfig, why.clone())),
        (None, None) => match unasked_end(exit, job, saved) {
            Ok(outcome) => match bad_last_save(job, checkpoints) {
                Some(why) => (Outcome::Failed, Some(Failure::new(FailureClass::BadSave.finding(), why, progress.step))),
                None => (outcome, None),
            },
            Err(_) if target_saved && (attempt.kill_decision.is_some() || is_the_trainers_failure(exit, progress)) => {
                (Outcome::Finished, None)
            }
            Err(how) => match death(attempt, exit, job, saved, how) {
                Some(failure) => (Outcome::Failed, Some(failure)),
                None => (Outcome::Stopped, None),
            },
        },
    };
    let receipt = receipt.filter(|_| !wrong_start).map(|receipt| count_the_dead_attempts_steps(attempt, receipt));
    let failure = failure.map(|failure| Failure { node: exit.node.clone(), ..failure });
    AttemptResult { outcome, step, target_saved, failure, receipt, restart: None, halted: None, put_back: None }
}

/// A stop that ends an automatic restart before its first step leaves the steps of the attempt that died unsaved, just
/// as one during the back-off does.
fn count_the_dead_attempts_steps(attempt: &Attempt, receipt: Receipt) -> Receipt {
    let died_at = attempt.restart.as_ref().and(attempt.resume_context.ended_at).unwrap_or(0);
    let lost = died_at.saturating_sub(receipt.step.unwrap_or(0));
    if receipt.outcome != StopOutcome::NothingToSave || lost == 0 {
        return receipt;
    }
    let receipt = Receipt { steps_lost: Some(lost), ..receipt };
    if attempt.stop.as_ref().and_then(StopState::last_operators).is_none_or(|it| it.kind != StopKind::Graceful) {
        return receipt;
    }
    let detail = Some("the job had died already, and its restart had not begun to train".to_owned());
    Receipt { outcome: StopOutcome::Lost, detail, ..receipt }
}

/// What is wrong with the last save of a job that has left in good order, and said that the save worked.
fn bad_last_save(job: &JobReport, checkpoints: &CheckpointReport) -> Option<String> {
    let saved = checkpoints.good.as_ref().or(checkpoints.fallback.as_ref()).map(|checkpoint| checkpoint.step);
    let step = saves::confirmed(&job.progress).filter(|step| Some(*step) > saved)?;
    // A script may move its last checkpoint elsewhere, so only one that is there counts.
    checkpoints.unfinished.contains(&step).then(|| saves::describe(step, &job.progress, checkpoints))
}

/// Whether a rank failed or the job was killed. Any other status may be that of a later command in the job's script,
/// such as an export, and is the operator's to know.
fn is_the_trainers_failure(exit: &Exit, progress: &Progress) -> bool {
    // A shell reports a death by a signal as a status above 128.
    progress.launcher_failed || exit.code.is_none_or(|code| code > 128)
}

/// A warning for a run that has finished although its job did not exit cleanly.
pub fn failed_teardown(attempt: &Attempt, job: &JobReport, end: &AttemptResult) -> Option<String> {
    let exit = attempt.exit().filter(|_| attempt.stop.is_none() && attempt.kill_decision.is_none())?;
    let has_failed = job.progress.launcher_failed || exit.signal.is_some() || exit.code.is_some_and(|code| code != 0);
    let warning = "the job failed after its last step was saved and verified; see `trainctl logs`";
    (has_failed && end.outcome == Outcome::Finished).then(|| warning.to_owned())
}

/// `None` for a job that the supervisor ended, though it had not failed.
fn death(attempt: &Attempt, exit: &Exit, job: &JobReport, saved: Option<u64>, how: &str) -> Option<Failure> {
    let found = job.finding.clone().filter(|finding| finding.class != FailureClass::None);
    let progress = &job.progress;
    let Some(kill_decision) = &attempt.kill_decision else {
        let finding = match found {
            Some(found) if found.is_specific => found,
            _ if exit.rebooted => {
                let finding = Finding {
                    remedy: "Look in the host's journal of the boot before.".to_owned(),
                    ..FailureClass::Unknown.finding()
                };
                return Some(Failure::new(finding, "the host went down under the job".to_owned(), progress.step));
            }
            // What the job printed before is not why it died.
            _ if exit.is_by_sigkill() => FailureClass::Sigkill.finding(),
            found => found.unwrap_or_else(|| FailureClass::Unknown.finding()),
        };
        return Some(Failure::new(finding, format!("the job {exit}{how}"), progress.step));
    };
    let (mut finding, step) = match kill_decision.fault {
        TrainingFault::Hang if progress.exit_announced && saved >= progress.step => return None,
        TrainingFault::Hang => {
            (found.filter(|found| found.is_specific).unwrap_or_else(|| FailureClass::Hang.finding()), progress.step)
        }
        TrainingFault::Nan { since } => (FailureClass::Nan.finding(), Some(since)),
        TrainingFault::Spike { .. } | TrainingFault::Collapse { .. } => return None,
    };
    finding.evidence.extend(kill_decision.evidence.clone());
    Some(Failure::new(finding, kill_decision.why.clone(), step))
}

/// Only a scratch run has a real folder beside its own.
pub fn strays_into_the_real_folder(attempt: &Attempt, checkpoints: &CheckpointReport) -> bool {
    attempt.spec.protected.is_some() && attempt.spec.protected == checkpoints.elsewhere
}

pub fn wrong_start_advice(attempt: &Attempt, progress: &Progress) -> String {
    let began = progress.first_step.unwrap_or(0);
    let expected = match attempt.non_persistent.or(attempt.resumes_from) {
        Some(step) => format!("not from its checkpoint of step {step}"),
        None => "from no checkpoint of this run's".to_owned(),
    };
    if progress.declared.saves_non_persistent
        && Some(began) > attempt.resumes_from
        && attempt.resume_context.rolled_back
    {
        return format!("the job began at step {began}, {expected}; move its non-persistent checkpoints away");
    }
    let going_back = if began == 0 { "" } else { ", set no ckpt_step, and go back with `trainctl rollback`" };
    format!(
        "the job began at step {began}, {expected}; pass {{{{checkpoints.dir}}}} as checkpoint.load (--load){going_back}"
    )
}

/// How a job ended that nobody stopped. The error qualifies its exit status, since `torchrun | tee` exits 0 regardless.
fn unasked_end(exit: &Exit, job: &JobReport, saved: Option<u64>) -> Result<Outcome, &'static str> {
    let progress = &job.progress;
    let reaches_target = |step: Option<u64>| progress.target.is_some_and(|target| step >= Some(target));
    let no_record = exit.code.is_none() && exit.signal.is_none();
    if exit.code != Some(0) && !no_record {
        Err("")
    } else if progress.launcher_failed {
        Err(", but torchrun reported a failure")
    } else if reaches_target(saved) {
        Ok(Outcome::Finished)
    } else if progress.saving > saved {
        Err(" before its save was complete")
    } else if progress.exit_announced {
        Ok(Outcome::Stopped)
    } else if no_record {
        // Megatron-LM says that it is done before it begins its last save.
        if progress.done && job.saves_nothing { Ok(Outcome::Finished) } else { Err("") }
    } else if progress.done || reaches_target(progress.step) || progress.target.is_none() && !progress.loop_began {
        Ok(Outcome::Finished)
    } else if progress.loop_began {
        Err(" in the middle of training")
    } else {
        Ok(Outcome::Stopped)
    }
}

fn receipt(
    attempt: &Attempt,
    stop: &StopState,
    exit: &Exit,
    job: &JobReport,
    checkpoints: &CheckpointReport,
    now: Timestamp,
) -> Receipt {
    let progress = &job.progress;
    let baseline = stop.baseline.as_ref();
    // For a request that came after the stop's checkpoint, or a job that had saved just before the signal. Any two
    // of these three signs show that the job trained nothing past the checkpoint.
    let stopped_at = |step: u64| {
        let since_signal = match &stop.at_signal {
            Some(baseline) => covers(step, baseline, progress),
            None => stop.signalled && Some(step) > attempt.resumes_from,
        };
        // A job that announces its exits and has not done so crashed, whatever a wrapper made of the status.
        let left_cleanly = exit.code == Some(0) && (progress.exit_announced || !progress.loop_began);
        let signs = [left_cleanly, progress.logs_every_step(), since_signal];
        Some(step) >= progress.step && signs.into_iter().filter(|sign| *sign).count() >= 2
    };
    let saved = checkpoints.good.as_ref().is_some_and(|checkpoint| {
        let step = checkpoint.step;
        let since_request = baseline.is_some_and(|baseline| !stop.baseline_due && covers(step, baseline, progress));
        since_request || Some(step) >= progress.step && is_the_last(step, progress) || stopped_at(step)
    });
    let ended_before_loop = !stop.baseline_due
        && stop.ending == Some(KillReason::BeforeLoop)
        && baseline.is_some_and(|baseline| baseline.before_loop);
    let outcome = if exit.not_started.is_some() || job.before_loop() {
        StopOutcome::NothingToSave
    } else if saved {
        StopOutcome::Saved
    } else if ended_before_loop {
        StopOutcome::NothingToSave
    } else {
        StopOutcome::Lost
    };

    let newest = checkpoints.good.as_ref().or(checkpoints.fallback.as_ref());
    let mut receipt = Receipt::new(outcome, newest, stop.began, now);
    let counted = progress.step.map(|last| last.saturating_sub(receipt.step.unwrap_or(0)));
    receipt.steps_lost = match outcome {
        // Zero would be a claim that the log cannot back.
        StopOutcome::Lost => counted.filter(|lost| *lost > 0),
        // During a save in the background, any number of steps can go unlogged.
        _ if progress.saves_in_background && stop.ending.is_some() && !progress.logs_every_step() => None,
        _ => counted.or(receipt.steps_lost),
    };
    if outcome == StopOutcome::Lost {
        let cause = match &checkpoints.problem {
            _ if stop.ending == Some(KillReason::NoRoom) => "the disk had no room for another save".to_owned(),
            _ if stop.is_forced() => "the job was killed".to_owned(),
            Some(problem) => format!("the job {exit}, and {problem}"),
            None => format!("the job {exit} without a new checkpoint"),
        };
        receipt.detail = Some(cause);
    }
    receipt
}
