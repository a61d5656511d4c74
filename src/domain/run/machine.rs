//! The step function, and an attempt's way from launch to close. Stops are in `stop/`, callers in `requests.rs`.

use std::time::Duration;

use jiff::Timestamp;

use super::maintenance::Maintenance;
use super::nodes::Survivors;
use super::outage::Mounts;
use super::polled::Polled;
use super::requests::Callers;
use super::saves::Awaited;
use super::stop::Stopping;
use super::watchdog::Watchdog;
use super::*;
use crate::domain::framework::HandlerClaim;
use crate::domain::retention::Forecast;

/// How the warning begins that every command repeats.
pub const SAVES_ELSEWHERE: &str = "THE JOB SAVES TO";

const CALM_JOB_POLL: Duration = Duration::from_secs(1);
const CALM_SCAN: Duration = Duration::from_secs(5);
const URGENT_JOB_POLL: Duration = Duration::from_millis(50);
const URGENT_SCAN: Duration = Duration::from_millis(250);
/// Between tries while the runtime is away.
const RETRY: Duration = Duration::from_secs(2);
const AFTER_A_FAILED_LOOK: Duration = Duration::from_millis(500);
/// Bad news of the checkpoints on a network file system is believed once it has held for this long.
pub(super) const SECOND_LOOK: Duration = Duration::from_secs(30);
/// After a kill, a checkpoint folder that stays unreadable keeps the attempt open for no longer than this.
const KILL_IS_CLOSED_WITHIN: Duration = Duration::from_secs(120);

#[derive(Clone, Copy, Debug)]
pub struct Now {
    pub wall: Timestamp,
    /// Since the supervisor began. Every deadline uses this, so that setting the clock moves none.
    pub uptime: Duration,
}

/// `run` is what the journal says. The rest is lost in a crash, and learnt again.
#[derive(Debug, Default)]
pub struct State {
    pub run: Run,
    pub(super) callers: Callers,
    pub(super) watch: Observations,
    pub(super) maintenance: Maintenance,
    pub(super) mounts: Mounts,
    not_before: Duration,
    /// When the back-off ends.
    launch_at: Option<Duration>,
    /// What is due is left for the next boot.
    pub host_is_going_down: bool,
}

/// What this supervisor has seen of the open attempt.
#[derive(Debug, Default)]
pub(super) struct Observations {
    pub job: Polled<JobReport>,
    pub checkpoints: Polled<CheckpointReport>,
    pub stopping: Stopping,
    pub watchdog: Watchdog,
    pub survivors: Survivors,
    pub awaited_save: Option<Awaited>,
    /// Since when the checkpoint folder has shown less than the journal knows of.
    shows_less_since: Option<Duration>,
    /// When the job's exit was first due for a verdict.
    verdict_due_since: Option<Duration>,
    pub launching: bool,
    pub examining: bool,
    cleaning: bool,
    vouched: bool,
}

impl Observations {
    /// No answer is on its way that could be taken for the next attempt's.
    pub fn is_quiet(&self) -> bool {
        !self.job.asked && !self.checkpoints.asked && !self.cleaning && !self.examining
    }

    /// `known` is the step of the newest checkpoint in the journal. A wrong answer must not make the run forget it.
    fn believes(&mut self, report: &CheckpointReport, known: Option<u64>, uptime: Duration) -> bool {
        if report.unreadable.is_some() {
            return false;
        }
        let shows_less = report.is_on_a_network && report.good.as_ref().map(|good| good.step) < known;
        self.shows_less_since = shows_less.then(|| self.shows_less_since.unwrap_or(uptime));
        self.shows_less_since.is_none_or(|since| uptime >= since + SECOND_LOOK)
    }
}

impl State {
    pub fn recover(run: Run) -> Self {
        Self { run, ..Self::default() }
    }

    pub fn job(&self) -> Option<&JobReport> {
        self.watch.job.latest.as_ref()
    }

    pub fn is_armed(&self) -> bool {
        self.job()
            .zip(self.run.open_attempt())
            .is_some_and(|(job, attempt)| assess(job, attempt.policy()) == Handler::Armed)
    }

    pub fn checkpoints(&self) -> Option<&CheckpointReport> {
        self.watch.checkpoints.latest.as_ref()
    }

    pub fn forecast(&self) -> Option<&Forecast> {
        self.maintenance.forecast.as_ref()
    }

    /// When to send an [`Event::Tick`] if nothing else happens.
    pub fn next_tick(&self, uptime: Duration) -> Duration {
        let timers = [
            self.watch.job.due,
            self.watch.checkpoints.due,
            self.maintenance.due,
            self.not_before,
            self.launch_at.unwrap_or_default(),
        ];
        timers.into_iter().filter(|due| *due > uptime).fold(uptime + CALM_JOB_POLL, Duration::min)
    }
}

pub fn step(state: &mut State, now: Now, event: Event) -> Vec<Action> {
    let mut turn = Transition { state, now, actions: Vec::new() };
    turn.take_in(event);
    turn.note_job();
    turn.note_checkpoints();
    turn.note_exit();
    turn.mind_the_mounts();
    turn.guard_checkpoint();
    turn.take_requests();
    turn.guard_disk();
    turn.watch_over_the_job();
    turn.watch_the_saves();
    turn.end_the_other_nodes();
    turn.keep_the_deadline();
    turn.drive_stop();
    turn.conclude();
    turn.ask_for_a_round();
    turn.launch_if_due();
    turn.answer_callers();
    turn.poll();
    let State { run, callers, host_is_going_down, .. } = &*turn.state;
    let is_at_rest = run.open_attempt().is_none() && (run.pending_launch.is_none() || *host_is_going_down);
    // A shutdown must not wait for a mount for ever. The next boot's supervisor closes the attempt.
    let can_do_no_more = |it: &Attempt| it.has_exited() || it.stop.as_ref().is_some_and(|it| !it.timed_out.is_empty());
    let gives_up = *host_is_going_down && run.outage.is_some() && run.open_attempt().is_some_and(can_do_no_more);
    if is_at_rest && callers.all_answered() || gives_up {
        turn.actions.push(Action::Exit);
    }
    turn.actions
}

pub(super) struct Transition<'a> {
    pub state: &'a mut State,
    pub now: Now,
    pub actions: Vec<Action>,
}

impl Transition<'_> {
    pub fn record(&mut self, record: Record) {
        let entry = JournalEntry { at: self.now.wall, record };
        self.state.run.apply(&entry);
        let spec = self.state.run.attempt.as_ref().map(|attempt| &attempt.spec).filter(|spec| spec.has_alerts);
        let alert = spec.and_then(|_| Some(Action::Alert(Incident::of(&entry, self.state)?.into())));
        self.actions.push(Action::Record(entry.into()));
        self.actions.extend(alert);
    }

    pub fn on_job(&mut self, operation: JobOperation) {
        let attempt = self.state.run.open_attempt().cloned();
        self.actions.extend(attempt.map(|attempt| Action::OnJob(Box::new(attempt), operation)));
    }

    pub fn warn(&mut self, message: String) {
        if self.state.run.open_attempt().is_some_and(|attempt| !attempt.warnings.contains(&message)) {
            self.record(Record::Warning { message });
        }
    }

    fn take_in(&mut self, event: Event) {
        let uptime = self.now.uptime;
        let attempt = self.state.run.open_attempt();
        let (number, urgent) = attempt.map_or((0, false), |attempt| (attempt.number, attempt.stop.is_some()));
        let known = self.state.run.checkpoint.as_ref().map(|checkpoint| checkpoint.step);
        let is_steady = self.state.mount_trouble().is_none();
        let watch = &mut self.state.watch;
        match event {
            Event::Tick => {}
            Event::Nudge => watch.job.nudged = true,
            Event::FolderChanged => (watch.job.nudged, watch.checkpoints.nudged) = (true, true),
            Event::Preparing(record) => self.record(*record),
            Event::Round(task, report) => self.take_in_round(task, *report),
            Event::Examined(examination) => self.take_in_examination(examination),
            Event::Request(request) => self.state.callers.arrive(*request),
            Event::KilledDirectly(is_gone) => watch.stopping.is_gone = is_gone,
            Event::Job(job) if job.is_unreadable => watch.job.fail(uptime + AFTER_A_FAILED_LOOK),
            Event::Checkpoints(report) if !watch.believes(&report, known, uptime) => {
                watch.checkpoints.fail(uptime + AFTER_A_FAILED_LOOK)
            }
            Event::Job(mut job) => {
                // A checkpoint stands in for a log that cannot be read.
                let checkpoints =
                    watch.checkpoints.latest.as_ref().filter(|report| report.handler_claim != HandlerClaim::Unknown);
                if let Some(report) = checkpoints.filter(|_| job.handler_claim == HandlerClaim::Unknown) {
                    (job.handler_claim, job.setup) = (report.handler_claim.clone(), SetupState::Over);
                }
                let before = watch.job.latest.as_ref();
                watch.stopping.note_job(before, &job, uptime);
                watch.watchdog.note_job(&job, is_steady, uptime);
                watch.checkpoints.nudged |= before.is_some_and(|before| may_have_saved(before, &job));
                let urgent = urgent && job.presence == Presence::Running;
                watch.job.receive(*job, uptime + if urgent { URGENT_JOB_POLL } else { CALM_JOB_POLL });
            }
            Event::Checkpoints(report) => {
                watch.stopping.note_checkpoints(watch.checkpoints.latest.as_ref(), &report, uptime);
                watch.watchdog.note_checkpoints(&report);
                watch.checkpoints.receive(report, uptime + if urgent { URGENT_SCAN } else { CALM_SCAN });
            }
            Event::Launched(result) => {
                watch.launching = false;
                watch.watchdog.note_launch();
                let unasked = attempt.is_some_and(|attempt| attempt.request.is_none());
                let record = match result {
                    Ok(point) => launched(number, point),
                    Err(error) => {
                        let exit = Exit {
                            not_started: Some(error.message),
                            retry: match error.cause {
                                LaunchFailure::Refused => false,
                                LaunchFailure::RuntimeUnreachable => unasked,
                                LaunchFailure::MountUnavailable => true,
                            },
                            ..Exit::default()
                        };
                        self.state.not_before = uptime + if exit.retry { RETRY } else { Duration::ZERO };
                        Record::Exited { attempt: number, exit }
                    }
                };
                self.record(record);
            }
            Event::Trouble(why) => self.warn(why),
            Event::CleanedUp(result) => {
                watch.cleaning = false;
                result.clone().unwrap_or_else(|why| self.warn(why));
                // A run that resumes by itself waits here for its runtime to come back.
                let resumes = self
                    .state
                    .run
                    .pending_launch
                    .as_ref()
                    .is_some_and(|pending_launch| pending_launch.request.is_none());
                if result.is_err() && resumes && !self.state.host_is_going_down {
                    self.state.not_before = uptime + RETRY;
                } else {
                    self.record(Record::Closed { attempt: number });
                }
            }
        }
    }

    /// Journals what the latest look at the job has shown.
    fn note_job(&mut self) {
        let State { run, watch, .. } = &mut *self.state;
        let Some((attempt, job)) =
            run.open_attempt().filter(|attempt| attempt.is_live()).zip(watch.job.latest.as_ref())
        else {
            return;
        };
        let mut news = Vec::new();
        let started = match &job.presence {
            Presence::Running => true,
            Presence::Exited(exit) => exit.not_started.is_none(),
            Presence::Unreachable(_) => false,
        };
        if started && !attempt.was_launched() {
            news.push(launched(attempt.number, attempt.chosen.clone().unwrap_or_default()));
        }
        if job.training_began() && !attempt.has_trained() {
            news.push(Record::TrainingBegan { step: job.progress.first_step.or(attempt.resumes_from) });
        }
        let awaits_signal = job.presence == Presence::Running
            && !job.signalled
            && attempt.stop.as_ref().is_none_or(|stop| stop.ending.is_none());
        let handler = if awaits_signal { assess(job, attempt.policy()) } else { Handler::Pending };
        match &handler {
            Handler::Missing(why) | Handler::Hopeless(why) if attempt.no_handler.as_ref() != Some(why) => {
                news.push(Record::NoHandler { why: why.clone() })
            }
            Handler::Armed if attempt.no_handler.is_some() => news.push(Record::HandlerArmed),
            _ => {}
        }
        // The shim sends the launch's signal, which a later request's policy may differ from.
        let probe_knows = job.ranks.iter().all(|rank| rank.handlers.is_some()) && !attempt.spec.stop.assume_armed;
        let vouch =
            !attempt.attached && !watch.vouched && !probe_knows && assess(job, &attempt.spec.stop) == Handler::Armed;
        watch.vouched |= vouch;
        let trouble = match &job.presence {
            Presence::Unreachable(why) => Some(why.clone()),
            _ => job.trouble.clone(),
        };
        let (terminated, signalled, is_cancelled) = (job.terminated, job.signalled, job.is_cancelled);

        news.into_iter().for_each(|record| self.record(record));
        trouble.into_iter().for_each(|why| self.warn(why));
        if vouch {
            self.on_job(JobOperation::Vouch);
        }
        self.note_shims_stop(terminated, signalled, is_cancelled);
    }

    fn note_checkpoints(&mut self) {
        let open = self.state.run.open_attempt().is_some_and(|attempt| attempt.was_launched() && !attempt.has_ended());
        let Some(report) = self.state.watch.checkpoints.latest.as_ref().filter(|_| open) else { return };
        let new = report.good.clone().filter(|good| Some(good) != self.state.run.checkpoint.as_ref());
        let out_of_reach = self
            .state
            .job()
            .filter(|job| job.job_saves_to.is_none())
            .and_then(|job| job.progress.declared.save_dir.as_ref());
        let astray = match (&report.elsewhere, out_of_reach) {
            (Some(dir), _) => {
                Some((dir.display().to_string(), "so its checkpoints are not pruned, or checked before a resume"))
            }
            (_, Some(dir)) => {
                Some((dir.clone(), "and that is on no mount, so its checkpoints VANISH WITH ITS CONTAINER"))
            }
            _ => None,
        };
        if let Some((dir, harm)) = astray {
            self.warn(format!(
                "{SAVES_ELSEWHERE} {dir}, NOT TO checkpoints.dir, {harm}; pass it {{{{checkpoints.dir}}}}"
            ));
        }
        if let Some(Checkpoint { step, path }) = new {
            self.record(Record::CheckpointSaved { step, path });
        }
    }

    fn note_exit(&mut self) {
        let Some(attempt) = self.state.run.open_attempt().filter(|attempt| attempt.is_live()) else { return };
        if let Some(Presence::Exited(exit)) = self.state.job().map(|job| &job.presence) {
            self.record(Record::Exited { attempt: attempt.number, exit: exit.clone() });
            // The verdict rests on what is on disk now that nothing writes.
            self.state.watch.checkpoints.outdate();
        }
    }

    /// The verdict on an attempt whose job has ended, once there is evidence for one.
    fn verdict(&mut self) -> Option<AttemptResult> {
        let (uptime, is_steady) = (self.now.uptime, self.state.mount_trouble().is_none());
        let State { run, watch, .. } = &mut *self.state;
        let attempt = run.open_attempt().filter(|attempt| !attempt.has_ended())?;
        let exit = attempt.exit()?;
        let due_since = *watch.verdict_due_since.get_or_insert(uptime);
        let was_killed = attempt.stop.as_ref().is_some_and(|stop| stop.has_a_kill());
        let as_journaled = CheckpointReport { good: run.checkpoint.clone(), ..CheckpointReport::default() };
        let (job, checkpoints) = match watch.checkpoints.fresh().filter(|_| is_steady) {
            _ if exit.not_started.is_some() => (&JobReport::default(), &as_journaled),
            Some(checkpoints) => (watch.job.latest.as_ref()?, checkpoints),
            // A kill claims nothing of the checkpoints, and is the way out where one can never be read again.
            None if was_killed && uptime >= due_since + KILL_IS_CLOSED_WITHIN => {
                (watch.job.latest.as_ref()?, &as_journaled)
            }
            None => return None,
        };
        let end = verdict::conclude(attempt, exit, job, checkpoints, self.now.wall);
        let is_bad_news = end.failure.is_some() && exit.code == Some(0);
        if is_bad_news && checkpoints.is_on_a_network && !watch.checkpoints.was_asked_since(due_since + SECOND_LOOK) {
            return None;
        }
        Some(recovery::Case { run, attempt, exit, job, checkpoints, now: self.now.wall }.decide(end))
    }

    fn conclude(&mut self) {
        let Some(attempt) = self.state.run.open_attempt().map(|attempt| attempt.number) else { return };
        if let Some(end) = self.verdict() {
            let seen = self.state.run.open_attempt().zip(self.state.job());
            let warning = seen.and_then(|(open, job)| verdict::failed_teardown(open, job, &end));
            warning.into_iter().for_each(|warning| self.warn(warning));
            self.record(Record::Ended { attempt, end });
        }
        self.note_finish();
        let is_held_up = self.awaits_last_round() || self.state.mount_trouble().is_some();
        let State { run, watch, not_before, .. } = &mut *self.state;
        let waiting = is_held_up || run.pending_launch.is_some() && self.now.uptime < *not_before;
        if run.open_attempt().is_some_and(|attempt| attempt.has_ended()) && watch.is_quiet() && !waiting {
            watch.cleaning = true;
            self.on_job(JobOperation::CleanUp);
        }
    }

    fn launch_if_due(&mut self) {
        let is_steady = self.state.mount_trouble().is_none();
        let State { run, callers, launch_at, host_is_going_down, .. } = &mut *self.state;
        let delay = run
            .pending_launch
            .as_ref()
            .and_then(|pending_launch| pending_launch.restart.as_ref())
            .map(|restart| restart.after.0);
        *launch_at = delay.map(|delay| launch_at.unwrap_or(self.now.uptime + delay));
        let is_time = launch_at.is_none_or(|at| self.now.uptime >= at) && !*host_is_going_down;
        // A supervisor that was revived for a stop must hear of it before it launches anything.
        let is_free = run.open_attempt().is_none() && callers.has_been_briefed() && is_steady;
        let Some(pending_launch) = run.pending_launch.as_ref().filter(|_| is_time && is_free) else { return };
        *launch_at = None;
        let attempt = run.next_number(&pending_launch.spec);
        self.record(Record::Launching { attempt });
        self.state.watch = Observations { launching: true, ..Observations::default() };
        self.on_job(JobOperation::Launch);
    }

    fn poll(&mut self) {
        let State { run, watch, .. } = &mut *self.state;
        let Some(attempt) = run.open_attempt().filter(|attempt| !attempt.has_ended() && !watch.launching) else {
            return;
        };
        let over = attempt.has_exited();
        if !(over && watch.job.latest.is_some()) && watch.job.ask_if_due(self.now.uptime) {
            self.actions.push(Action::OnJob(
                Box::new(attempt.clone()),
                JobOperation::Observe { fence: !attempt.was_launched() },
            ));
        }
        let Some(job) = &watch.job.latest else { return };
        if watch.checkpoints.ask_if_due(self.now.uptime) {
            let exited_cleanly = attempt.exit().is_some_and(|exit| exit.code == Some(0));
            let trained_past = job.progress.step.and_then(|step| step.checked_sub(1));
            let request = ScanRequest {
                job_saves_to: job.job_saves_to.clone(),
                saves_by_full_path: job.progress.declared.save_dir.as_ref().is_some_and(|dir| dir.starts_with('/')),
                format: job.progress.declared.format.clone(),
                settled_through: if exited_cleanly {
                    Some(u64::MAX)
                } else {
                    trained_past.max(run.checkpoint.as_ref().map(|known| known.step))
                },
                afresh: over,
                measure: (attempt.stop.is_some() || watch.watchdog.is_quiet()) && !over,
                overdue: watch.awaited_save.and_then(Awaited::overdue_step),
                settings_since: job.ranks.iter().any(|rank| rank.handlers.is_none()).then_some(attempt.began),
            };
            self.actions.push(Action::Scan(Box::new(attempt.clone()), request));
        }
    }
}

fn launched(attempt: u32, point: ResumePoint) -> Record {
    Record::Launched { attempt, resumes_from: point.checkpoint, non_persistent: point.non_persistent }
}

fn may_have_saved(before: &JobReport, job: &JobReport) -> bool {
    let saves = |job: &JobReport| (job.progress.last_save, job.progress.saving);
    job.progress.saving.is_none() && saves(before) != saves(job) || before.job_saves_to != job.job_saves_to
}
