//! Protects a run's checkpoints from a job that did not resume from the checkpoint that was chosen for it.
//!
//! A job with a wrong `--load` option starts from step 0. Its first save would then point the tracker files at that
//! early step, and would overwrite any checkpoint of the same step. So the job is killed before it can save.

use super::Transition;
use super::stop::WRONG_START_REQUEST_ID;
use crate::domain::run::result::{saves_to_protected_folder, wrong_start_advice};
use crate::domain::run::{Attempt, CheckpointReport, JobReport, StopKind};

/// How the step at which a job began compares with the checkpoint that was chosen for it.
enum Start {
    /// The job began where it should, or its first step is not known yet.
    Fine,
    /// The job began at the wrong step, but none of the run's checkpoints is in danger.
    WrongButHarmless,
    /// The job began at the wrong step, and must not save.
    Dangerous,
}

impl Transition<'_> {
    pub(super) fn stop_after_wrong_start(&mut self) {
        let state = &*self.state;
        let (Some(attempt), Some(job), Some(checkpoints)) =
            (state.run.live_attempt(), state.job(), state.checkpoints())
        else {
            return;
        };
        if !state.mounts_are_healthy() && state.observed.checkpoints.fresh().is_none() {
            return;
        }
        let is_already_handled = self.current_stop().is_some_and(|stop| stop.has_request(WRONG_START_REQUEST_ID));
        if attempt.attached || is_already_handled {
            return;
        }
        match judge_start(attempt, job, checkpoints) {
            Start::Fine => {}
            Start::WrongButHarmless => self.warn(wrong_start_advice(attempt, &job.progress)),
            Start::Dangerous => self.request_own_stop(WRONG_START_REQUEST_ID, StopKind::WrongStart),
        }
    }
}

fn judge_start(attempt: &Attempt, job: &JobReport, checkpoints: &CheckpointReport) -> Start {
    if saves_to_protected_folder(attempt, checkpoints) {
        return Start::Dangerous;
    }
    let expected = attempt.resumes_from.unwrap_or(0);
    let Some(began) = job.progress.resumed_from(expected) else { return Start::Fine };

    let saves_non_persistent = job.progress.declared.saves_non_persistent;
    let ignored_non_persistent = began == 0 && attempt.non_persistent.is_some() && saves_non_persistent;
    if (began == expected && !ignored_non_persistent) || Some(began) == attempt.non_persistent {
        return Start::Fine;
    }
    // The job may have loaded a later non-persistent checkpoint, from a folder that trainctl does not scan.
    if began > expected && saves_non_persistent && !attempt.resume_context.rolled_back {
        return Start::Fine;
    }

    let good = checkpoints.good_step();
    let saves_elsewhere = checkpoints.saves_elsewhere.is_some();
    let has_saved = good != attempt.resumes_from && (good.is_some() || !saves_elsewhere);
    // A launcher that restarts its ranks by itself has them resume from this attempt's own saves.
    if began > expected && (has_saved || checkpoints.unfinished.contains(&began)) {
        return Start::Fine;
    }

    let is_past_the_checkpoints = good > attempt.resumes_from;
    let has_no_checkpoint_to_harm = expected == 0 && !ignored_non_persistent;
    if is_past_the_checkpoints || (has_saved && saves_elsewhere) || has_no_checkpoint_to_harm {
        Start::WrongButHarmless
    } else {
        Start::Dangerous
    }
}
