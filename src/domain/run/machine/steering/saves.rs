//! Asks for saves by the clock, and writes the receipt of every requested save.
//!
//! The job accepts a request at the end of a step, so that step holds everything that was trained before the request.
//! A receipt claims `Saved` only once a scan has found a good checkpoint of that step or a later one.

use std::time::Duration;

use jiff::Timestamp;

use super::Steerability;
use crate::config::SaveEvery;
use crate::domain::retention::Outlook;
use crate::domain::run::machine::saves::settle_time;
use crate::domain::run::machine::{State, Transition, track_since};
use crate::domain::run::receipt::is_the_last_step;
use crate::domain::run::{Activity, CheckpointReport, JobReport, Receipt, Record, Run, StopOutcome};
use crate::domain::save_interval;

/// With `save_every = "auto"`, the first save comes after this long. It shows how long a save takes.
const FIRST_AUTOMATIC_INTERVAL: Duration = Duration::from_secs(1800);
/// A young run has no failures to go by, so it is taken to have had one in this much time before it began.
const ASSUMED_SECONDS_BETWEEN_FAILURES: f64 = 24.0 * 3600.0;

impl State {
    /// Why a request for a save would be pointless or harmful now, with the way out.
    pub(super) fn why_no_save_is_possible(&self) -> Option<String> {
        let attempt = self.run.live_attempt()?;
        if let Steerability::No(why) = self.steerability() {
            return Some(why);
        }
        if !attempt.has_trained() {
            return Some("the job has not begun to train, so it has nothing to save yet".to_owned());
        }
        let Some(job) = self.job() else {
            return Some("the job's files cannot be read at the moment; see `trainctl status`".to_owned());
        };
        if job.saves_nothing {
            return Some(format!("the job saves no checkpoints; {}", job.how_to_save));
        }
        if self.checkpoints().is_some_and(|scan| scan.has_no_folder) {
            return Some("this host cannot see the job's checkpoint folder; set checkpoints.dir".to_owned());
        }
        let is_full = self.forecast().is_some_and(|forecast| forecast.outlook == Outlook::Full);
        is_full
            .then(|| "the disk has no room for another checkpoint; free some space, or run `trainctl prune`".to_owned())
    }
}

impl Transition<'_> {
    /// Requests a save in the name of `by`, unless one is already on its way or cannot be made.
    pub fn request_own_save(&mut self, by: &str) {
        let state = &*self.state;
        let (Some(attempt), Some(job)) = (state.run.live_attempt(), state.job()) else { return };
        let is_saving = !attempt.pending_saves.is_empty() || job.progress.saving.is_some();
        let is_ending = attempt.stop.is_some() || attempt.kill_decision.is_some() || job.progress.is_exiting();
        let is_ready = state.callers.is_caught_up() && state.mounts_are_healthy() && job.steering.is_steerable;
        if is_ready && !is_saving && !is_ending && state.why_no_save_is_possible().is_none() {
            // The probe ignores an id that it has seen, so each request needs a new one.
            let request = format!("save-{}-{}", attempt.number, attempt.requested_saves + 1);
            self.record(Record::SaveRequested { request, by: by.to_owned() });
        }
    }

    pub(super) fn save_by_the_clock(&mut self) {
        let run = &self.state.run;
        let Some(attempt) = run.live_attempt() else { return };
        let (Some(every), Some(since)) = (attempt.spec.save_every, attempt.unsaved_since) else { return };
        let interval = match every {
            SaveEvery::Every(interval) => interval.0,
            SaveEvery::Auto => {
                let this_attempt = self.now.wall.duration_since(attempt.began).as_secs_f64().max(0.0);
                automatic_interval(run, run.seconds_run + this_attempt)
            }
        };
        // The wall clock lets the interval outlast a supervisor. If that clock is set back, the save is not put off.
        if self.now.wall.duration_since(since).unsigned_abs() >= interval {
            self.request_own_save("checkpoints.save_every");
        }
    }

    /// Writes the receipts of the saves that a running job has completed, or has clearly failed at.
    pub(super) fn finish_requested_saves(&mut self) {
        let mounts_are_healthy = self.state.mounts_are_healthy();
        let State { run, observed, .. } = &mut *self.state;
        let (Some(attempt), Some(job), Some(scan)) =
            (run.live_attempt(), observed.job.latest(), observed.checkpoints.latest())
        else {
            return;
        };
        let step_of = |request: &String| job.steering.accepted.get(request).copied();
        let is_missing = |step: u64| job.confirmed_save() >= Some(step) && scan.good_step() < Some(step);
        let misses_a_save = attempt.pending_saves.iter().filter_map(|save| step_of(&save.request)).any(is_missing);
        let missing_since = &mut observed.steering.save_missing_since;
        track_since(missing_since, misses_a_save && mounts_are_healthy, self.now.uptime);
        let has_settled =
            missing_since.is_some_and(|since| observed.checkpoints.is_fresh_since(since + settle_time(scan)));

        let mut records = Vec::new();
        for save in &attempt.pending_saves {
            let problem = match step_of(&save.request) {
                Some(step) if scan.good_step() >= Some(step) => None,
                Some(step) if has_settled && is_missing(step) => Some(scan.describe_bad_save(step, Some(step))),
                _ => continue,
            };
            let receipt = receipt(scan, problem, save.since, self.now.wall);
            records.push(Record::SaveEnded { request: save.request.clone(), receipt });
        }
        for record in records {
            self.record(record);
        }
    }

    /// Writes the receipts of the saves that are still pending when the job has exited.
    pub fn finish_saves_of_exited_job(&mut self) {
        let state = &*self.state;
        let (Some(attempt), Some(job)) = (state.run.undecided_attempt(), state.job()) else { return };
        let Some(scan) = state.observed.checkpoints.fresh() else {
            return self.fail_requested_saves("the job has ended, and its checkpoint folder cannot be read");
        };
        let mut records = Vec::new();
        for save in &attempt.pending_saves {
            let problem =
                (!is_covered(&save.request, job, scan)).then(|| "the job ended before it had saved".to_owned());
            let receipt = receipt(scan, problem, save.since, self.now.wall);
            records.push(Record::SaveEnded { request: save.request.clone(), receipt });
        }
        for record in records {
            self.record(record);
        }
    }

    pub(super) fn fail_requested_saves(&mut self, why: &str) {
        let known = CheckpointReport { good: self.state.run.checkpoint.clone(), ..CheckpointReport::default() };
        let saves = self.state.run.open_attempt().map(|attempt| attempt.pending_saves.clone()).unwrap_or_default();
        for save in saves {
            let receipt = receipt(&known, Some(why.to_owned()), save.since, self.now.wall);
            self.record(Record::SaveEnded { request: save.request, receipt });
        }
    }
}

/// Whether the last checkpoint of a job that has exited serves the request. That of a stop or of the final step does.
fn is_covered(request: &str, job: &JobReport, scan: &CheckpointReport) -> bool {
    let Some(saved) = scan.good_step() else { return false };
    job.steering.accepted.get(request).is_some_and(|step| saved >= *step) || is_the_last_step(saved, &job.progress)
}

/// The receipt of a save that has worked, or that has failed because of `problem`.
fn receipt(scan: &CheckpointReport, problem: Option<String>, since: Timestamp, now: Timestamp) -> Receipt {
    let outcome = if problem.is_some() { StopOutcome::Lost } else { StopOutcome::Saved };
    Receipt { detail: problem, ..Receipt::new(outcome, scan.good.as_ref(), since, now) }
}

fn automatic_interval(run: &Run, seconds_run: f64) -> Duration {
    let Some(save_seconds) = run.restart_state.longest_seconds.get(&Activity::Save) else {
        return FIRST_AUTOMATIC_INTERVAL;
    };
    let between_failures = (seconds_run + ASSUMED_SECONDS_BETWEEN_FAILURES) / (f64::from(run.failures) + 1.0);
    Duration::try_from_secs_f64(save_interval::best_seconds(*save_seconds, between_failures)).unwrap_or(Duration::MAX)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_automatic_interval_follows_the_time_of_a_save_and_the_failures() {
        let minutes = |run: &Run, hours_run: f64| automatic_interval(run, hours_run * 3600.0).as_secs() / 60;
        let mut run = Run::default();
        assert_eq!(minutes(&run, 0.0), 30);
        run.restart_state.longest_seconds.insert(Activity::Save, 60.0);
        // These are the square roots of 2 * 1 minute * 24, 168 and 4 hours.
        assert_eq!((minutes(&run, 0.0), minutes(&run, 144.0)), (53, 141));
        run.failures = 11;
        assert_eq!(minutes(&run, 24.0), 21);
    }
}
