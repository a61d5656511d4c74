//! Tells a hang from a job that is only slow, by its steps and saves and never by its output.

mod limits;
mod loss;
mod slowdown;

use std::time::Duration;

use super::machine::Transition;
use super::*;
use crate::config::{OnHang, StallTimeout};
use crate::text;
use limits::Limits;
pub use limits::activity;
use slowdown::Slowdown;

/// A longer time between two looks was the supervisor's absence, not the job's.
const LONGEST_LOOK: Duration = Duration::from_secs(2);
const FOLDER_ANSWERS_WITHIN: Duration = Duration::from_secs(60);
const AWAY_FOR_LONG: Duration = Duration::from_secs(120);
const GAPS_TO_LEARN_FROM: u32 = 3;
/// Only a pace that has grown by this much is journaled again.
const NEWS: f64 = 1.25;
const FLOORS_AFTER_A_KILL: u32 = 3;
const RESEND: Duration = Duration::from_secs(2);
const DIES_WITHIN: Duration = Duration::from_secs(120);

#[derive(Debug, Default)]
pub(super) struct Watchdog {
    /// Time during which the job was seen to run. All times here are by this clock.
    clock: Duration,
    last_look: Option<Duration>,
    has_looked: bool,
    mark: Mark,
    /// When the job came to `mark`, if that was seen, and what it has been doing since.
    marked: Option<Duration>,
    activity: Option<Activity>,
    quiet_since: Duration,
    bytes: u64,
    /// When the youngest of the ranks that took the last step began.
    ranks_began: Option<u64>,
    /// At the look before, and at the latest.
    youngest_rank: [Option<u64>; 2],
    step_gaps: (u32, Duration),
    stage: Stage,
    slowdown: Slowdown,
    spike_told: Option<Duration>,
    /// By the supervisor's own clock.
    out_of_reach_since: Option<Duration>,
}

/// Any change in it is progress.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
struct Mark {
    step: Option<u64>,
    step_counter: Option<StepCounter>,
    saving: Option<u64>,
    saved: Option<u64>,
    validated: Option<u64>,
    done: bool,
    has_lost_a_rank: bool,
}

#[derive(Debug, Default, PartialEq)]
enum Stage {
    #[default]
    Calm,
    Examining,
    Examined(HangReport, Duration),
    /// Only this supervisor's own verdict is acted on: an earlier one's may be hours old.
    Killing {
        since: Duration,
        sent: Option<Duration>,
    },
}

impl Watchdog {
    pub fn note_launch(&mut self) {
        (self.has_looked, self.marked, self.activity) = (true, Some(self.clock), Some(Activity::StartUp));
    }

    /// The clock stands still unless the mounts are steady.
    pub fn note_job(&mut self, job: &JobReport, is_steady: bool, uptime: Duration) {
        self.youngest_rank = [self.youngest_rank[1], job.ranks.iter().map(|rank| rank.start).max()];
        let last = self
            .last_look
            .replace(uptime)
            .filter(|_| job.presence == Presence::Running && !job.is_queued && !job.is_held);
        let since = last.filter(|_| is_steady).map_or(Duration::ZERO, |last| uptime - last);
        self.clock += since.min(LONGEST_LOOK);
        if since > 2 * LONGEST_LOOK || !is_steady {
            self.marked = None;
            self.slowdown.interrupt();
        }
    }

    pub fn note_checkpoints(&mut self, report: &CheckpointReport) {
        if report.bytes > 0 && std::mem::replace(&mut self.bytes, report.bytes) != report.bytes {
            self.reprieve();
        }
    }

    /// Then a save's bytes are worth counting.
    pub fn is_quiet(&self) -> bool {
        self.clock > self.quiet_since
    }

    /// A script, or torchrun itself, may start the ranks anew within one attempt.
    fn activity(&self, job: &JobReport, checkpoints: Option<&CheckpointReport>) -> Activity {
        let oldest = job.ranks.iter().map(|rank| rank.start).min();
        let are_new = self.ranks_began.is_some_and(|began| oldest > Some(began));
        if are_new { Activity::StartUp } else { limits::activity(job, checkpoints) }
    }

    pub fn reprieve(&mut self) {
        self.quiet_since = self.clock;
        if !matches!(self.stage, Stage::Killing { .. }) {
            self.stage = Stage::Calm;
        }
    }
}

impl Transition<'_> {
    pub(super) fn take_in_examination(&mut self, examination: HangReport) {
        let watch = &mut self.state.watch;
        watch.examining = false;
        if watch.watchdog.stage == Stage::Examining {
            watch.watchdog.stage = Stage::Examined(examination, watch.watchdog.clock);
            watch.job.outdate();
            watch.checkpoints.outdate();
        }
    }

    pub(super) fn watch_over_the_job(&mut self) {
        let is_live = self.state.run.open_attempt().is_some_and(|attempt| attempt.was_launched() && attempt.is_live());
        if !self.state.callers.has_been_briefed() {
            return;
        }
        self.note_progress();
        let is_running = is_live && self.state.job().is_some_and(|job| job.presence == Presence::Running);
        if self.state.mount_trouble().is_some() {
            // The job may only have been waiting for the mount.
            let watchdog = &mut self.state.watch.watchdog;
            watchdog.out_of_reach_since = None;
            if matches!(watchdog.stage, Stage::Examining | Stage::Examined(..)) {
                watchdog.reprieve();
            }
            return;
        }
        self.mind_the_runtime();
        if is_running {
            self.look_for_a_hang();
            self.watch_the_loss();
            self.keep_killing();
        }
    }

    /// A run waits for its runtime without end, so somebody has to hear of that.
    fn mind_the_runtime(&mut self) {
        let State { run, watch, .. } = &mut *self.state;
        let Some(attempt) = run.open_attempt() else { return };
        let unreachable = watch.job.latest.as_ref().and_then(|job| match &job.presence {
            Presence::Unreachable(why) => Some(why),
            _ => job.hindrance.as_ref(),
        });
        let is_stuck = unreachable.is_some() || attempt.has_ended() && run.pending_launch.is_some();
        let since = &mut watch.watchdog.out_of_reach_since;
        *since = is_stuck.then(|| since.unwrap_or(self.now.uptime));
        let trouble = unreachable.or(attempt.warnings.last()).filter(|_| {
            since.is_some_and(|since| self.now.uptime >= since + attempt.spec.watchdog.floor.0.min(AWAY_FOR_LONG))
        });
        if let Some(why) = trouble.map(|trouble| format!("the run waits, and cannot go on: {trouble}")) {
            self.tell_of_a_stall(why, Vec::new());
        }
    }

    fn note_progress(&mut self) {
        let State { run, watch, .. } = &mut *self.state;
        let attempt = run.open_attempt().filter(|attempt| !attempt.has_ended());
        let Some((attempt, job)) = attempt.zip(watch.job.latest.as_ref()) else { return };
        let (watchdog, progress) = (&mut watch.watchdog, &job.progress);
        let mark = Mark {
            step: progress.step,
            step_counter: job.step_counter,
            saving: progress.saving,
            saved: match progress.loop_began {
                true => progress.last_save,
                false => run
                    .checkpoint
                    .as_ref()
                    .map(|checkpoint| checkpoint.step)
                    .filter(|step| Some(*step) > attempt.resumes_from),
            },
            validated: progress.validation.map(|(step, _)| step),
            done: progress.done,
            has_lost_a_rank: job.has_lost_a_rank,
        };
        let before = std::mem::replace(&mut watchdog.mark, mark);
        if mark.step.is_some() && mark.step != before.step || mark.step_counter != before.step_counter {
            // One look can show the old ranks' last steps, and the new ranks.
            watchdog.ranks_began = watchdog.youngest_rank[0].or(watchdog.youngest_rank[1]);
        }
        let shown = watchdog.activity(job, watch.checkpoints.latest.as_ref());
        if mark == before || matches!(job.presence, Presence::Unreachable(_)) {
            (watchdog.mark, watchdog.has_looked) = (before, true);
            return;
        }
        // An adopted job came to its first mark at some time before.
        let is_first_look = !std::mem::replace(&mut watchdog.has_looked, true);
        let took = watchdog.marked.filter(|_| attempt.stalled.is_none()).map(|marked| watchdog.clock - marked);
        watchdog.marked = Some(watchdog.clock).filter(|_| !is_first_look);
        watchdog.reprieve();
        watchdog.out_of_reach_since = None;
        let spent_on = match watchdog.activity.replace(shown) {
            Some(Activity::Step) if mark.validated != before.validated => Some(Activity::Evaluation),
            Some(Activity::Step) if mark.saved != before.saved && mark.saving.is_none() => Some(Activity::Save),
            Some(Activity::StartUp) if shown == Activity::StartUp => None,
            other => other,
        };

        let mut news = Vec::new();
        if spent_on != Some(Activity::Step) {
            watchdog.slowdown.interrupt();
        }
        if let Some(step) = mark.step.filter(|_| mark.step != before.step && !is_first_look) {
            let slowed = watchdog.slowdown.note(step, progress.batch, watchdog.clock, attempt.spec.watchdog.floor.0);
            news.extend(slowed.map(|(usual_seconds, seconds)| Record::SlowedDown { usual_seconds, seconds }));
        }
        let learnt = spent_on.zip(took).and_then(|(activity, took)| match activity {
            Activity::Step => {
                watchdog.step_gaps = (watchdog.step_gaps.0.saturating_add(1), watchdog.step_gaps.1.max(took));
                (watchdog.step_gaps.0 >= GAPS_TO_LEARN_FROM).then_some((activity, watchdog.step_gaps.1))
            }
            _ => Some((activity, took)),
        });
        // Looks are a second apart, so nothing is known to take less.
        let learnt = learnt.map(|(activity, took)| (activity, took.as_secs_f64().round().max(1.0)));
        let is_news = |(activity, seconds): &(Activity, f64)| {
            run.restart_state.longest_seconds.get(activity).is_none_or(|known| *seconds > NEWS * known)
        };
        news.extend(learnt.filter(is_news).map(|(activity, seconds)| Record::DurationMeasured { activity, seconds }));
        let is_spared = attempt.kill_decision.is_some() && watchdog.stage == Stage::Calm;
        let has_moved = !is_first_look
            && job.presence == Presence::Running
            && watchdog.stage == Stage::Calm
            && attempt.stop.as_ref().is_none_or(|stop| !stop.is_forced());
        news.extend((has_moved && (attempt.stalled.is_some() || is_spared)).then_some(Record::ProgressResumed));
        news.into_iter().for_each(|record| self.record(record));
    }

    fn look_for_a_hang(&mut self) {
        let State { run, watch, .. } = &mut *self.state;
        let Some((attempt, job)) = run.open_attempt().zip(watch.job.latest.as_ref()) else { return };
        let (settings, shown) =
            (&attempt.spec.watchdog, watch.watchdog.activity(job, watch.checkpoints.latest.as_ref()));
        let limit = Limits {
            settings,
            longest_seconds: &run.restart_state.longest_seconds,
            save_deadline: attempt.policy().timeout(),
        }
        .for_job(job, shown);
        let quiet = watch.watchdog.clock - watch.watchdog.quiet_since;
        if settings.stall_timeout == StallTimeout::Off || quiet < limit {
            return;
        }
        let (examination, since) = match &watch.watchdog.stage {
            Stage::Calm if !watch.examining => {
                (watch.watchdog.stage, watch.examining) = (Stage::Examining, true);
                return self.on_job(JobOperation::Examine);
            }
            Stage::Examined(examination, since) => (examination.clone(), *since),
            _ => return,
        };
        let folder_answers = watch.checkpoints.fresh().is_some();
        if watch.job.fresh().is_none() || !folder_answers && watch.watchdog.clock < since + FOLDER_ANSWERS_WITHIN {
            return;
        }

        let spared_because = [
            (attempt.attached, "trainctl did not launch it"),
            (settings.on_hang == OnHang::Alert, "watchdog.on_hang is \"alert\""),
            (attempt.stop.as_ref().is_some_and(|stop| stop.last_operators().is_some()), "it is being stopped"),
            (shown == Activity::StartUp && !run.restart_state.has_stepped(), "no step of this run has been seen yet"),
            (job.is_past_its_launcher && job.progress.is_leaving(), "its training is over"),
            (job.setup == SetupState::Caching, "it is writing its index cache"),
            (!examination.log_is_writable, "its log cannot be written, so its steps may not show"),
            (!folder_answers, "its checkpoint folder does not answer"),
        ];
        let spared_because = spared_because.into_iter().find_map(|(holds, why)| holds.then_some(why));
        let place = match (shown, job.progress.step) {
            _ if job.has_lost_a_rank => "since one of its ranks ended".to_owned(),
            (Activity::Step, Some(step)) => format!("after step {step}"),
            (activity, _) => format!("in its {activity}"),
        };
        let why = format!("the job has made no progress for {} {place}", text::span(quiet));
        let evidence = examination.findings;
        match spared_because {
            None => {
                // It may only have been slower than before, and must not be killed at the same point again and again.
                let seconds = (FLOORS_AFTER_A_KILL * settings.floor.0).as_secs_f64();
                if shown != Activity::Step
                    && run.restart_state.longest_seconds.get(&shown).is_some_and(|known| *known < seconds)
                {
                    self.record(Record::DurationMeasured { activity: shown, seconds });
                }
                self.decide_to_kill(KillDecision { fault: TrainingFault::Hang, why, evidence });
            }
            Some(reason) => {
                watch.watchdog.reprieve();
                self.tell_of_a_stall(format!("{why}. It is left alone, since {reason}"), evidence);
            }
        }
    }

    fn tell_of_a_stall(&mut self, why: String, evidence: Vec<String>) {
        if self.state.run.open_attempt().is_some_and(|attempt| attempt.stalled.is_none()) {
            self.record(Record::Stalled { why, evidence });
        }
    }

    fn decide_to_kill(&mut self, kill_decision: KillDecision) {
        self.record(Record::KillDecided(kill_decision));
        self.state.watch.watchdog.stage = Stage::Killing { since: self.now.uptime, sent: None };
    }

    fn keep_killing(&mut self) {
        let uptime = self.now.uptime;
        let Stage::Killing { since, sent } = &mut self.state.watch.watchdog.stage else { return };
        let is_overdue = uptime >= *since + DIES_WITHIN;
        if sent.is_none_or(|sent| uptime >= sent + RESEND) {
            *sent = Some(uptime);
            self.kill_the_job();
        }
        if is_overdue {
            let why = "the job's processes outlive SIGKILL; look for a hung mount or GPU in `dmesg`";
            self.tell_of_a_stall(why.to_owned(), Vec::new());
        }
    }
}
