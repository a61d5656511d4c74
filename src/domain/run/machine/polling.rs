//! Asks the workers for new reports on the job and its checkpoint folder.

use super::saves::AwaitedSave;
use super::{State, Transition};
use crate::domain::run::{Action, Attempt, JobOperation, JobReport, Run, ScanRequest};

impl Transition<'_> {
    /// Requests whichever reports are due. Polling lasts from the end of the launch until the attempt has a result.
    pub(super) fn poll(&mut self) {
        let uptime = self.now.uptime;
        let State { run, observed, .. } = &mut *self.state;
        let Some(attempt) = run.undecided_attempt() else { return };
        if observed.is_launching() {
            return;
        }

        let has_final_report = attempt.has_exited() && observed.job.latest().is_some();
        if !has_final_report && observed.job.begin_request_if_due(uptime) {
            let observe = JobOperation::Observe { fence: !attempt.was_launched() };
            self.actions.push(Action::OnJob(Box::new(attempt.clone()), observe));
        }

        // A scan needs to know where and how the job saves, so it waits for the first report on the job.
        let Some(job) = observed.job.latest() else { return };
        if observed.checkpoints.begin_request_if_due(uptime) {
            let declared = &job.progress.declared;
            let request = ScanRequest {
                job_saves_to: job.job_saves_to.clone(),
                saves_by_full_path: declared.save_dir.as_ref().is_some_and(|dir| dir.starts_with('/')),
                format: declared.format.clone(),
                assume_complete_through: last_step_fully_written(run, attempt, job),
                recheck_all: attempt.has_exited(),
                // A checkpoint that grows shows that a job which logs nothing is still saving.
                measure_bytes: attempt.is_live() && (attempt.stop.is_some() || observed.watchdog.is_job_idle()),
                overdue_step: observed.awaited_save.and_then(AwaitedSave::overdue_step),
                settings_since: job.has_a_rank_without_probe().then_some(attempt.began),
            };
            self.actions.push(Action::Scan(Box::new(attempt.clone()), request));
        }
    }
}

/// The last step whose checkpoint, if it has one, the job must have finished writing.
fn last_step_fully_written(run: &Run, attempt: &Attempt, job: &JobReport) -> Option<u64> {
    if attempt.exit().is_some_and(|exit| exit.code == Some(0)) {
        return Some(u64::MAX);
    }
    let trained_past = job.progress.step.and_then(|step| step.checked_sub(1));
    trained_past.max(run.checkpoint_step())
}
