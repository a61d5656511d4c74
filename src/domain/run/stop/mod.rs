//! A stop, from the request until the job is gone.
//!
//! In order of preference: end a job whose loop has not begun, signal an armed handler, or end the job just after
//! its next periodic checkpoint. Until one of these applies, the job is left alone.

mod timeout;

use std::collections::HashMap;
use std::time::Duration;

use super::history::StopState;
use super::machine::Transition;
use super::*;

const INTERRUPTION: &str = "interruption";
const CANCELLED: &str = "called-off";
const WRONG_START: &str = "wrong-start";
/// Megatron leaves within a step of the signal. A job whose log moves on this often afterwards has not heard it.
const STEPS_THAT_IGNORE_A_SIGNAL: u32 = 5;
/// Signals and kills are safe to repeat, and are repeated until they show an effect.
const RESEND: Duration = Duration::from_secs(2);
/// Old Bridge writes files after its trackers. Without a log to confirm the save, they get this long.
const UNCONFIRMED_SAVE_SETTLES: Duration = Duration::from_secs(2);
/// After this long the job has trained on, and ending it would waste more than waiting does.
const JUST_SAVED: Duration = Duration::from_secs(30);

#[derive(Debug, Default)]
pub(super) struct Stopping {
    /// When this supervisor first saw each request: time with no supervisor does not count against the job.
    since: HashMap<String, Duration>,
    sent: Option<Duration>,
    bytes_arrived: Option<Duration>,
    stepped: Option<Duration>,
    steps_since_signal: u32,
    saved: Option<Duration>,
    /// A look that fails, and then finds the same checkpoint again, has seen no save.
    last_good: Option<Checkpoint>,
    exited: Option<Duration>,
    /// When the job was first told to die.
    first_kill: Option<Duration>,
    /// The runtime has said that the job is gone, though its exit record cannot be read yet.
    pub is_gone: bool,
}

impl Stopping {
    /// Gives every request its whole timeout again.
    pub fn restart_the_clocks(&mut self) {
        self.since.clear();
        self.exited = None;
    }

    pub fn note_job(&mut self, before: Option<&JobReport>, job: &JobReport, uptime: Duration) {
        if before.is_some_and(|before| before.progress.step != job.progress.step) {
            self.stepped = Some(uptime);
            self.steps_since_signal += u32::from(before.is_some_and(|before| before.signalled));
        }
    }

    pub fn saw_a_save_just_now(&self, uptime: Duration) -> bool {
        self.saved.is_some_and(|saved| uptime <= saved + JUST_SAVED)
    }

    fn signal_was_ignored(&self) -> bool {
        self.steps_since_signal >= STEPS_THAT_IGNORE_A_SIGNAL
    }

    pub fn note_checkpoints(&mut self, before: Option<&CheckpointReport>, report: &CheckpointReport, uptime: Duration) {
        let Some(before) = before else { return };
        self.last_good = before.good.clone().or(self.last_good.take());
        let saved = report.good.is_some() && self.last_good != report.good;
        if saved {
            self.saved = Some(uptime);
        }
        if saved || report.bytes > 0 && before.bytes != report.bytes {
            self.bytes_arrived = Some(uptime);
        }
    }
}

impl Transition<'_> {
    fn stop(&self) -> Option<&StopState> {
        self.state.run.open_attempt()?.stop.as_ref()
    }

    /// A decision to end the job counts only while it is fresh: an earlier supervisor's may be hours old.
    pub(super) fn is_ending(&self) -> bool {
        let just_sent = self.state.watch.stopping.sent.is_some_and(|sent| self.now.uptime < sent + 2 * RESEND);
        just_sent && self.stop().is_some_and(|stop| stop.ending.is_some())
    }

    pub(super) fn request_stop(&mut self, request: StopRequest) {
        let kill = request.kind == StopKind::Kill;
        self.record(Record::StopRequested(request));
        self.state.watch.job.outdate();
        self.state.watch.checkpoints.outdate();
        self.state.watch.stopping.sent.take_if(|_| kill);
    }

    /// The shim stops the job by itself when it gets SIGTERM.
    pub(super) fn note_shims_stop(&mut self, terminated: bool, signalled: bool, is_cancelled: bool) {
        // A signal with no stop on record is one whose request could not be journaled.
        let is_unexplained = signalled && self.stop().is_none();
        let stops = [
            (terminated, INTERRUPTION, "the shim", StopKind::Interrupted),
            (is_unexplained, INTERRUPTION, "the shim", StopKind::Shutdown),
            (is_cancelled, CANCELLED, "whoever cancelled the job", StopKind::Shutdown),
        ];
        for (_, request, by, kind) in stops.into_iter().filter(|(holds, ..)| *holds) {
            let is_news = |attempt: &&Attempt| !attempt.stop.as_ref().is_some_and(|stop| stop.has(request));
            let Some(attempt) = self.state.run.open_attempt().filter(is_news) else { continue };
            let (request, by, policy) = (request.to_owned(), by.to_owned(), attempt.policy().clone());
            self.request_stop(StopRequest {
                request,
                by,
                kind,
                policy,
                assume_armed: false,
                too_late: self.is_ending(),
            });
        }
        if signalled && self.stop().is_some_and(|stop| !stop.signalled) {
            self.record(Record::Signalled);
        }
    }

    /// A job that did not resume from the checkpoint that was chosen for it must not get to save.
    pub(super) fn guard_checkpoint(&mut self) {
        let Some(attempt) = self.state.run.open_attempt().filter(|attempt| attempt.is_live()) else { return };
        let Some((job, checkpoints)) = self.state.job().zip(self.state.checkpoints()) else { return };
        if self.state.mount_trouble().is_some() && self.state.watch.checkpoints.fresh().is_none() {
            return;
        }
        let told = attempt.attached || self.stop().is_some_and(|stop| stop.has(WRONG_START));
        if !told && verdict::strays_into_the_real_folder(attempt, checkpoints) {
            return self.stop_unasked(WRONG_START, StopKind::WrongStart);
        }
        let expected = attempt.resumes_from.unwrap_or(0);
        let Some(began) = job.progress.began_at(expected).filter(|_| !told) else { return };
        // Non-persistent checkpoints may lie where trainctl does not look.
        let from_its_own =
            began > expected && job.progress.declared.saves_non_persistent && !attempt.resume_context.rolled_back;
        let ignored_the_only_one =
            began == 0 && attempt.non_persistent.is_some() && job.progress.declared.saves_non_persistent;
        if began == expected && !ignored_the_only_one || Some(began) == attempt.non_persistent || from_its_own {
            return;
        }
        let good = checkpoints.good.as_ref().map(|checkpoint| checkpoint.step);
        let has_saved = good != attempt.resumes_from && (good.is_some() || checkpoints.elsewhere.is_none());
        // A launcher that restarts its ranks by itself has them resume from this attempt's own saves.
        if began > expected && (has_saved || checkpoints.unfinished.contains(&began)) {
            return;
        }
        // No checkpoint of the run's is in harm's way: the job is past them, or saves elsewhere, or there is none.
        let is_clear = good > attempt.resumes_from || has_saved && checkpoints.elsewhere.is_some();
        if is_clear || expected == 0 && !ignored_the_only_one {
            return self.warn(verdict::wrong_start_advice(attempt, &job.progress));
        }
        self.stop_unasked(WRONG_START, StopKind::WrongStart);
    }

    pub(super) fn stop_unasked(&mut self, request: &str, kind: StopKind) {
        let Some(policy) = self.state.run.open_attempt().map(|attempt| attempt.policy().clone()) else { return };
        let (request, by) = (request.to_owned(), "the supervisor".to_owned());
        self.request_stop(StopRequest { request, by, kind, policy, assume_armed: false, too_late: false });
    }

    pub(super) fn drive_stop(&mut self) {
        let Some(attempt) =
            self.state.run.open_attempt().filter(|attempt| attempt.stop.is_some() && !attempt.has_ended())
        else {
            return;
        };
        if attempt.is_live() && !self.state.watch.launching {
            self.take_baseline();
            self.act_on_job();
        }
        self.time_out();
    }

    fn take_baseline(&mut self) {
        let watch = &self.state.watch;
        let Some(((stop, job), checkpoints)) = self.stop().zip(watch.job.fresh()).zip(watch.checkpoints.fresh()) else {
            return;
        };
        if !stop.baseline_due {
            return;
        }
        let progress = &job.progress;
        let good = checkpoints.good.as_ref().map(|checkpoint| checkpoint.step);
        // A mount may hide a save for a while, which would then pass for one that was made after the request.
        let logged = progress.last_save.filter(|step| checkpoints.is_on_a_network && progress.saving != Some(*step));
        let baseline = Baseline {
            step: progress.step,
            before_loop: job.before_loop(),
            complete: good.max(logged).max(self.state.run.checkpoint.as_ref().map(|checkpoint| checkpoint.step)),
            in_flight: match progress.loop_began && !progress.saves_in_background {
                // Nothing is trained during a save in the foreground.
                true => Vec::new(),
                false => checkpoints.unfinished.iter().copied().chain(progress.saving).collect(),
            },
        };
        self.record(Record::StopBaseline(baseline));
    }

    fn act_on_job(&mut self) {
        let Some(attempt) = self.state.run.open_attempt() else { return };
        let (Some(stop), watch) = (&attempt.stop, &self.state.watch) else { return };
        if stop.has(WRONG_START) {
            return self.end_job(KillReason::WrongStart);
        }
        if stop.has_a_kill() {
            return self.end_job(KillReason::Killed);
        }
        // Later than that, the job has steps to lose and there may be room, so it is asked to save.
        let is_fresh = watch.stopping.saw_a_save_just_now(self.now.uptime) || self.is_ending();
        if is_fresh && stop.requests.iter().any(|request| request.kind == StopKind::DiskFull { room_to_save: false }) {
            return self.end_job(KillReason::NoRoom);
        }
        if let Some(why) = stop.ending.filter(|why| stop.is_forced() && *why != KillReason::NoRoom) {
            return self.end_job(why);
        }
        let Some((job, baseline)) = watch.job.fresh().zip(stop.baseline.as_ref()) else { return };
        if stop.baseline_due || job.presence != Presence::Running {
            return;
        }
        if stop.signalled {
            if watch.stopping.signal_was_ignored() {
                let has_just_saved = self.has_just_saved(job, baseline);
                self.warn(
                    "the job trains on after the signal, so it will be ended after its next checkpoint".to_owned(),
                );
                has_just_saved.then(|| self.end_job(KillReason::AfterCheckpoint));
            }
            return;
        }
        if job.before_loop() && !stop.signalling {
            if job.setup == SetupState::UnderWay {
                self.end_job(KillReason::BeforeLoop);
            }
            return;
        }

        let policy = attempt.policy();
        let ranks = arming::targets(job, policy).to_vec();
        let vouched_for = stop.requests.iter().any(|request| request.assume_armed) && !ranks.is_empty();
        if vouched_for || assess(job, policy) == Handler::Armed {
            let signal = policy.signal;
            if !stop.signalling || stop.ending.is_some() {
                self.record(Record::Signalling { signal, ranks: ranks.iter().map(|rank| rank.rank).collect() });
            }
            if self.is_time_to_send() {
                self.on_job(JobOperation::Signal { signal, ranks });
            }
        } else if job.behind.is_none() && self.has_just_saved(job, baseline) {
            self.end_job(KillReason::AfterCheckpoint);
        }
    }

    fn has_just_saved(&self, job: &JobReport, baseline: &Baseline) -> bool {
        let watch = &self.state.watch;
        let good = watch.checkpoints.fresh().and_then(|report| report.good.as_ref());
        let Some((checkpoint, saved)) = good.zip(watch.stopping.saved) else { return false };
        let (progress, age) = (&job.progress, self.now.uptime.saturating_sub(saved));
        let confirmed = progress.last_save >= Some(checkpoint.step) && progress.saving != Some(checkpoint.step);
        // A checkpoint that the job has trained past was written whole, unless that happens in the background.
        let left_behind = progress.step > Some(checkpoint.step) && progress.saving != Some(checkpoint.step);
        let settled = confirmed
            || progress.tracker_confirms_saves
            || left_behind
            || progress.last_save.is_none() && age >= UNCONFIRMED_SAVE_SETTLES;
        let leaving = progress.is_leaving() || progress.target.is_some_and(|target| checkpoint.step >= target);
        settled && !leaving && age <= JUST_SAVED && verdict::covers(checkpoint.step, baseline, progress)
    }

    fn end_job(&mut self, why: KillReason) {
        if self.stop().is_some_and(|stop| stop.ending != Some(why)) {
            self.record(Record::Ending { why, evidence: self.evidence_for(why) });
            self.state.watch.stopping.sent = None;
        }
        if !self.is_time_to_send() {
            return;
        }
        self.kill_the_job();
        // The shim gets its request through the run's folder, so it has had one turn at least.
        let first_kill = *self.state.watch.stopping.first_kill.get_or_insert(self.now.uptime);
        if self.state.mount_trouble().is_some() && self.now.uptime > first_kill {
            self.on_job(JobOperation::KillDirectly);
        }
    }

    /// What was seen that justifies the kill. The stop's requests are in the journal already.
    fn evidence_for(&self, why: KillReason) -> Vec<String> {
        let progress = self.state.job().map(|job| &job.progress);
        let saved = self.state.run.checkpoint.as_ref().map(|checkpoint| checkpoint.step);
        let step = |step: Option<u64>| step.map_or_else(|| "none".to_owned(), |step| step.to_string());
        let mut evidence = vec![format!(
            "last step logged: {}, last verified checkpoint: {}",
            step(progress.and_then(|progress| progress.step)),
            step(saved)
        )];
        evidence.extend(match why {
            KillReason::WrongStart => Some(format!("it began at step {}", step(progress.and_then(|it| it.first_step)))),
            KillReason::NoRoom => self.state.forecast().map(|forecast| format!("disk: {forecast}")),
            KillReason::BeforeLoop | KillReason::AfterCheckpoint | KillReason::Killed | KillReason::TimedOut => None,
        });
        evidence
    }

    fn is_time_to_send(&mut self) -> bool {
        let (sent, uptime) = (&mut self.state.watch.stopping.sent, self.now.uptime);
        let is_time = sent.is_none_or(|sent| uptime >= sent + RESEND);
        *sent = if is_time { Some(uptime) } else { *sent };
        is_time
    }
}
