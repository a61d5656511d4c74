//! Records in the journal whatever the latest reports show that the journal does not have yet.

use super::Transition;
use crate::domain::run::arming::{HandlerStatus, handler_status};
use crate::domain::run::{
    Attempt, Checkpoint, CheckpointReport, JobOperation, JobReport, Presence, Record, ResumePoint,
};

/// How the warning begins that the job does not save to `checkpoints.dir`.
///
/// Commands find that warning by this text in order to repeat it. Journals hold the text, so it must not change.
pub const SAVES_ELSEWHERE_PREFIX: &str = "THE JOB SAVES TO";

impl Transition<'_> {
    /// Records that the job has started, begun to train, armed its handler or been stopped by its shim.
    pub(super) fn record_job_changes(&mut self) {
        let (Some(attempt), Some(job)) = (self.state.run.live_attempt(), self.state.job()) else { return };
        let records = new_facts_about_job(attempt, job);
        let warning = match &job.presence {
            Presence::Unreachable(why) => Some(why.clone()),
            Presence::Running | Presence::Exited(_) => job.warning.clone(),
        };
        let must_tell_shim = !self.state.observed.shim_knows_armed && is_armed_unknown_to_shim(attempt, job);

        for record in records {
            self.record(record);
        }
        if let Some(warning) = warning {
            self.warn(warning);
        }
        if must_tell_shim {
            self.state.observed.shim_knows_armed = true;
            self.on_job(JobOperation::ConfirmArmed);
        }
        self.record_external_stops();
    }

    /// Records a new checkpoint, and warns if the job saves to the wrong place.
    pub(super) fn record_checkpoint_changes(&mut self) {
        let run = &self.state.run;
        if !run.undecided_attempt().is_some_and(Attempt::was_launched) {
            return;
        }
        let Some(report) = self.state.checkpoints() else { return };
        let new_checkpoint = report.good.clone().filter(|good| Some(good) != run.checkpoint.as_ref());

        if let Some(warning) = wrong_folder_warning(report, self.state.job()) {
            self.warn(warning);
        }
        if let Some(Checkpoint { step, path }) = new_checkpoint {
            self.record(Record::CheckpointSaved { step, path });
        }
    }

    /// Records that the job has exited.
    pub(super) fn record_exit(&mut self) {
        let (Some(attempt), Some(job)) = (self.state.run.live_attempt(), self.state.job()) else { return };
        if let Presence::Exited(exit) = &job.presence {
            self.record(Record::Exited { attempt: attempt.number, exit: exit.clone() });
            // The attempt's result must rest on what is on disk now that nothing writes to it.
            self.state.observed.checkpoints.invalidate();
        }
    }
}

/// The records for what `job` shows and `attempt` does not have yet.
fn new_facts_about_job(attempt: &Attempt, job: &JobReport) -> Vec<Record> {
    let mut records = Vec::new();

    // A supervisor that died in mid-launch may have started the job without recording that.
    let has_started = match &job.presence {
        Presence::Running => true,
        Presence::Exited(exit) => exit.not_started.is_none(),
        Presence::Unreachable(_) => false,
    };
    if has_started && !attempt.was_launched() {
        let ResumePoint { checkpoint, non_persistent, .. } = attempt.resume_point.clone().unwrap_or_default();
        records.push(Record::Launched { attempt: attempt.number, resumes_from: checkpoint, non_persistent });
    }

    if job.training_began() && !attempt.has_trained() {
        records.push(Record::TrainingBegan { step: job.progress.first_step.or(attempt.resumes_from) });
    }

    let may_yet_be_signalled = job.presence == Presence::Running && !job.signalled && attempt.kill_reason().is_none();
    if may_yet_be_signalled {
        match handler_status(job, attempt.policy()) {
            HandlerStatus::Missing(why) | HandlerStatus::CannotSave(why)
                if attempt.no_handler.as_ref() != Some(&why) =>
            {
                records.push(Record::NoHandler { why });
            }
            HandlerStatus::Armed if attempt.no_handler.is_some() => records.push(Record::HandlerArmed),
            _ => {}
        }
    }
    records
}

/// Whether the job is armed, and its shim cannot see that from the probe.
///
/// The shim needs to know, because it signals the job on its own when it gets SIGTERM. It then sends the signal that
/// was configured at the launch, so this uses the spec's policy and not that of a later stop request.
fn is_armed_unknown_to_shim(attempt: &Attempt, job: &JobReport) -> bool {
    let policy = &attempt.spec.stop;
    let probe_is_enough = !job.has_a_rank_without_probe() && !policy.assume_armed;
    !attempt.attached && !probe_is_enough && handler_status(job, policy) == HandlerStatus::Armed
}

/// The warning for a job that saves somewhere other than `checkpoints.dir`.
fn wrong_folder_warning(report: &CheckpointReport, job: Option<&JobReport>) -> Option<String> {
    let (dir, harm) = if let Some(dir) = &report.saves_elsewhere {
        (dir.display().to_string(), "so its checkpoints are not pruned, or checked before a resume")
    } else if let Some(job) = job
        && job.job_saves_to.is_none()
        && let Some(dir) = &job.progress.declared.save_dir
    {
        // The job names a folder that has no path on the host.
        (dir.clone(), "and that folder is not mounted from the host, so its checkpoints VANISH WITH ITS CONTAINER")
    } else {
        return None;
    };
    Some(format!("{SAVES_ELSEWHERE_PREFIX} {dir}, NOT TO checkpoints.dir, {harm}; pass it {{{{checkpoints.dir}}}}"))
}
