//! Whether, when and from where a run is launched again after a failure.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::history::StopState;
use super::*;
use crate::config::HumanDuration;
use crate::domain::failure::{Condition, FailureClass};
use crate::text;

/// A failure within this many steps of a load may be the checkpoint's doing.
const SOON_AFTER_A_LOAD: u64 = 100;
const LONG_RUN: Duration = Duration::from_secs(3600);
/// A reboot is no failure of the job's, so it is got over even where restarts are off.
const LEAST_AFTER_A_REBOOT: u32 = 3;
/// Preemptions may well come one after another. A time limit that start-up uses up does so for ever.
const MOST_VAIN_INTERRUPTIONS: u32 = 10;
const RESUME_TO_DIAGNOSE: i32 = 16;
const FINAL_CODES: [(i32, &str); 2] = [
    (17, "status 17 is Megatron's verdict that its results are wrong"),
    (93, "status 93 is ft_launcher's word not to restart"),
];

/// What the run has been through since an operator last launched it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct RestartState {
    /// Since the last progress, which is a checkpoint past `furthest`.
    pub(super) restarts: u32,
    pub failures: u32,
    #[serde(default)]
    interruptions: u32,
    furthest: Option<u64>,
    /// The latest one, with its attempt.
    pub failure: Option<(u32, Failure)>,
    /// The checkpoint that was left for the one before, and the batch that holds it.
    left: Option<(u64, Option<u64>)>,
    /// The last step of the branch that a spike's rollback gave up.
    pub spike_redone_to: Option<u64>,
    /// It lasts until a checkpoint of that step or a later one is good.
    pub bad_save: Option<BadSave>,
    /// The latest NaN, spike or collapse, in words. The loss may have recovered since.
    pub bad_loss: Option<String>,
    /// In seconds, the longest that each has taken. It lasts for as long as the launch line does.
    pub longest_seconds: BTreeMap<Activity, f64>,
}

impl RestartState {
    pub(super) fn apply(&mut self, record: &Record) {
        if let Record::CheckpointSaved { step, .. } = record {
            self.bad_save.take_if(|bad| bad.step <= *step);
        }
        match record {
            Record::SaveWentBad(bad) => self.bad_save = Some(bad.clone()),
            Record::LossWentBad { fault, values } => self.bad_loss = Some(fault.with_values(*values)),
            Record::KillDecided(KillDecision { fault, why, .. }) if *fault != TrainingFault::Hang => {
                self.bad_loss = Some(why.clone());
            }
            Record::Launched { resumes_from, .. } => {
                self.furthest = self.furthest.or(resumes_from.as_ref().map(|checkpoint| checkpoint.step));
            }
            Record::CheckpointSaved { step, .. } if Some(*step) > self.furthest => {
                (self.furthest, self.restarts, self.failures, self.left) = (Some(*step), 0, 0, None);
                self.interruptions = 0;
            }
            Record::StopRequested(StopRequest { kind: StopKind::Interrupted, .. }) => self.interruptions += 1,
            Record::SetAside { batch, checkpoints, .. } => {
                let is_among = |step: u64| checkpoints.iter().any(|one| one.step == step);
                self.left
                    .iter_mut()
                    .filter(|(step, _)| is_among(*step))
                    .for_each(|left| left.1 = left.1.or(Some(*batch)));
            }
            Record::DurationMeasured { activity, seconds } => drop(self.longest_seconds.insert(*activity, *seconds)),
            Record::Ended { attempt, end } if end.failure.as_ref().is_some_and(Failure::is_an_outage) => {
                self.failure = end.failure.clone().map(|failure| (*attempt, failure));
            }
            Record::Ended { attempt, end } => {
                let earlier = self.failure.as_ref().map(|(_, failure)| failure);
                self.left.take_if(|_| end.failure.as_ref().is_some_and(|failure| !failure.repeats(earlier)));
                self.failure = end.failure.clone().map(|failure| (*attempt, failure)).or(self.failure.take());
                self.failures += u32::from(end.failure.is_some());
                let Some(restart) = &end.restart else { return };
                self.restarts = restart.number;
                match (&restart.avoid, &end.failure) {
                    (Some(avoid), Some(_)) => self.left = self.left.or(Some((avoid.from, None))),
                    (Some(_), None) => self.spike_redone_to = end.step,
                    (None, _) => {}
                }
            }
            _ => {}
        }
    }

    pub fn has_stepped(&self) -> bool {
        !self.longest_seconds.is_empty()
    }

    pub(super) fn begin_anew(&mut self, keeps_its_paces: bool) {
        let mut longest_seconds = std::mem::take(&mut self.longest_seconds);
        // The data or the script may have changed, and with it what has to be built.
        longest_seconds.remove(&Activity::StartUp);
        *self = Self {
            longest_seconds: if keeps_its_paces { longest_seconds } else { BTreeMap::new() },
            ..Self::default()
        };
    }
}

impl Failure {
    pub(super) fn is_an_outage(&self) -> bool {
        self.class == FailureClass::Outage
    }

    fn repeats(&self, earlier: Option<&Self>) -> bool {
        earlier.is_some_and(|earlier| (&earlier.class, earlier.step) == (&self.class, self.step))
    }
}

/// An attempt that has ended with nobody asking it to.
pub struct Case<'a> {
    pub run: &'a Run,
    pub attempt: &'a Attempt,
    pub exit: &'a Exit,
    pub job: &'a JobReport,
    pub checkpoints: &'a CheckpointReport,
    pub now: Timestamp,
}

impl Case<'_> {
    /// Adds to the verdict what follows from it.
    pub fn decide(&self, mut end: AttemptResult) -> AttemptResult {
        let Self { run, attempt, exit, job, .. } = *self;
        let is_interrupted = attempt.stop.as_ref().is_some_and(|stop| stop.last_operators().is_none());
        if is_interrupted && run.restart_state.interruptions >= MOST_VAIN_INTERRUPTIONS && !end.is_final() {
            let fix = "give the job time to reach a save, or have it save sooner";
            end.halted =
                Some(format!("{MOST_VAIN_INTERRUPTIONS} interruptions in a row brought no new checkpoint; {fix}"));
        }
        let may_have_misread = self.may_have_misread_its_trackers();
        if attempt.stop.is_some() && !may_have_misread || attempt.attached || end.is_final() || exit.retry {
            return end;
        }
        if let Some(mount) = attempt.met_outage.as_ref().filter(|_| self.may_have_died_of_an_outage(&end)) {
            return self.after_an_outage(end, mount);
        }
        let number = run.restart_state.restarts + 1;
        let spec = match (&mut end.failure, &attempt.kill_decision) {
            (Some(_), _) if exit.not_started.is_some() && attempt.request.is_some() => return end,
            (Some(_), _) if may_have_misread => Ok(None),
            // A mount or a driver may only be late.
            (Some(failure), _) if exit.not_started.is_some() => {
                let earlier = run
                    .restart_state
                    .failure
                    .as_ref()
                    .filter(|(_, it)| attempt.restart.is_some() && !it.is_an_outage());
                let unknown = || Failure::new(FailureClass::Unknown.finding(), String::new(), None);
                let message = format!("it could not be launched again: {}", failure.message);
                *failure = Failure { message, ..earlier.map_or_else(unknown, |(_, earlier)| earlier.clone()) };
                Ok(attempt.restart.as_ref().and_then(|restart| restart.avoid.clone()))
            }
            (Some(failure), _) => self.after_a_failure(failure),
            (
                None,
                Some(KillDecision {
                    fault: TrainingFault::Spike { since } | TrainingFault::Collapse { since },
                    why,
                    ..
                }),
            ) => Ok(Some(SetAsideFrom { from: *since, why: why.clone() })),
            (None, _) if job.progress.exit_is_planned && attempt.spec.restart.after_planned_exit => Ok(None),
            (None, _) => return end,
        };
        let has_rebooted =
            exit.rebooted || exit.not_started.is_some() && attempt.spec.restart.max_without_progress == 0;
        let most = attempt.spec.restart.max_without_progress.max(if has_rebooted { LEAST_AFTER_A_REBOOT } else { 0 });
        let spec = spec.and_then(|avoid| match most {
            _ if number <= most || end.failure.is_none() && avoid.is_some() => Ok(avoid),
            0 => Err("restart.max_without_progress is 0".to_owned()),
            _ => Err(format!("{} in a row brought no new checkpoint", text::count(most.into(), "restart"))),
        });
        match spec {
            Ok(avoid) => {
                let pause = job.finding.as_ref().map_or(Duration::ZERO, |finding| finding.pause);
                let after = HumanDuration(attempt.spec.restart.delay(number).max(pause));
                let bound = avoid.iter().map(|avoid| avoid.from).chain(job.losses.lasting_nan()).min();
                end.restart = Some(ScheduledRestart { number, after, resumes_at: self.newest_before(bound), avoid });
            }
            Err(why) => {
                // Going back did not help, so the later checkpoint was not to blame.
                let is_behind = |(step, _): &(u64, Option<u64>)| self.newest_before(None) < Some(*step);
                (end.halted, end.put_back) =
                    (Some(why), run.restart_state.left.filter(is_behind).and_then(|(_, batch)| batch));
            }
        }
        end
    }

    /// On a network mount, a job can miss its trackers once and begin at step 0. It was killed before it saved.
    fn may_have_misread_its_trackers(&self) -> bool {
        let Self { attempt, checkpoints, .. } = *self;
        let is_only_for_that =
            |stop: &StopState| stop.requests.iter().all(|request| request.kind == StopKind::WrongStart);
        let good = checkpoints.good.as_ref().map(|checkpoint| checkpoint.step);
        let is_intact = checkpoints.elsewhere.is_none() && good.is_some() && good == attempt.resumes_from;
        checkpoints.is_on_a_network && is_intact && attempt.stop.as_ref().is_some_and(is_only_for_that)
    }

    /// Whatever its log says: a job that has lost its files can fail with any error.
    fn may_have_died_of_an_outage(&self, end: &AttemptResult) -> bool {
        let has_a_bad_loss = self.attempt.kill_decision.as_ref().is_some_and(|it| it.fault != TrainingFault::Hang);
        end.failure.is_some() && !has_a_bad_loss && self.final_code().is_none()
    }

    /// The run goes on at once. No restart is counted, and no checkpoint or node is blamed.
    fn after_an_outage(&self, mut end: AttemptResult, mount: &Path) -> AttemptResult {
        end.failure = end.failure.map(|failure| Failure {
            class: FailureClass::Outage,
            message: format!("{}, after an outage of {}", failure.message, mount.display()),
            retry: true,
            remedy: FailureClass::Outage.finding().remedy,
            node: None,
            ..failure
        });
        let unfinished = self.attempt.restart.as_ref().filter(|_| !self.attempt.was_launched());
        let avoid = unfinished.and_then(|restart| restart.avoid.clone());
        let bound = avoid.iter().map(|avoid| avoid.from).chain(self.job.losses.lasting_nan()).min();
        let (number, after) = (self.run.restart_state.restarts, HumanDuration(Duration::ZERO));
        AttemptResult {
            restart: Some(ScheduledRestart { number, after, resumes_at: self.newest_before(bound), avoid }),
            ..end
        }
    }

    fn has_code(&self, code: i32) -> bool {
        self.exit.code == Some(code) || self.job.finding.as_ref().is_some_and(|it| it.rank_codes.contains(&code))
    }

    /// Why the job's own exit status forbids a restart.
    fn final_code(&self) -> Option<&'static str> {
        FINAL_CODES.into_iter().find(|(code, _)| self.has_code(*code)).map(|(_, why)| why)
    }

    fn newest_before(&self, bound: Option<u64>) -> Option<u64> {
        let CheckpointReport { good, fallback, recent, .. } = self.checkpoints;
        let newest = good.as_ref().or(fallback.as_ref()).map(|checkpoint| checkpoint.step);
        newest.iter().chain(recent).copied().find(|step| bound.is_none_or(|bound| *step < bound))
    }

    /// The checkpoints to leave out of the next launch, or why there is to be none.
    fn after_a_failure(&self, failure: &Failure) -> Result<Option<SetAsideFrom>, String> {
        let Self { run, attempt, exit, job, .. } = *self;
        let finding = job.finding.as_ref();
        if let Some(why) = self.final_code() {
            return Err(why.to_owned());
        }
        if self.has_code(RESUME_TO_DIAGNOSE) || exit.rebooted {
            return Ok(None);
        }
        let depends = finding.filter(|finding| finding.class == failure.class).and_then(|finding| finding.depends);
        let ran_for = Duration::try_from(self.now.duration_since(attempt.began)).unwrap_or_default();
        let has_stepped = job.progress.step > attempt.resumes_from;
        let may_retry = match depends {
            Some(Condition::RanLong) => has_stepped && ran_for >= LONG_RUN,
            Some(Condition::WorkedBefore) => has_stepped || run.restart_state.has_stepped(),
            Some(Condition::EarlierCheckpoint) => true,
            None => failure.retry,
        };
        // Code that has trained is seldom wrong for good, whatever its error looks like. So it gets one more launch,
        // unless the hardware is at fault or the user's own signature has spoken.
        let has_trained = has_stepped || run.restart_state.has_stepped();
        let is_certain = finding.is_some_and(|finding| finding.is_specific) || failure.class == FailureClass::BadSave;
        let earlier = run.restart_state.failure.as_ref().map(|(_, earlier)| earlier);
        let is_news = run.restart_state.failures == 0 || earlier.is_none_or(|earlier| earlier.class != failure.class);
        let gets_another_launch = has_trained && is_news && !is_certain;
        if !may_retry && !gets_another_launch {
            return Err("another launch would not help".to_owned());
        }

        let was_killed = exit.code.is_none() && attempt.kill_decision.is_none();
        let again = failure.repeats(earlier)
            && (failure.step.is_some() || run.restart_state.failures > 0)
            // With no log, nothing shows that it failed the same way, or that it got as far as its checkpoint.
            && !job.left_no_output
            && !was_killed
            && !failure.class.is_external();
        if let Some((step, _)) = run.restart_state.left.filter(|_| again) {
            return Err(format!("it failed the same way from before step {step} too"));
        }
        // Once may be the storage's doing.
        let cannot_load = again && depends == Some(Condition::EarlierCheckpoint) && !has_stepped;
        let loaded = attempt.non_persistent.or(attempt.resumes_from);
        // A job that died before its load, or between that and its first step, says nothing against the checkpoint.
        let has_used_it = cannot_load || job.progress.is_loading || job.training_began();
        let is_to_blame = |loaded: &u64| {
            let soon = failure.step.is_none_or(|step| step <= loaded.saturating_add(SOON_AFTER_A_LOAD));
            again && soon && has_used_it && self.newest_before(Some(*loaded)).is_some()
        };
        match loaded.filter(is_to_blame) {
            Some(from) if cannot_load => {
                Ok(Some(SetAsideFrom { from, why: format!("the job could not load step {from}") }))
            }
            Some(from) => Ok(Some(SetAsideFrom {
                from,
                why: format!("the job failed the same way twice soon after step {from}"),
            })),
            None if cannot_load => Err("there is no earlier checkpoint to try".to_owned()),
            None if again && failure.class == FailureClass::Nan => Err("the NaN came back at the same step".to_owned()),
            None => Ok(None),
        }
    }
}
