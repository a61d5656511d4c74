//! The journal, folded: all that is known of a run without looking at its job.

use std::path::PathBuf;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{
    AttemptResult, Baseline, Checkpoint, Exit, JournalEntry, KillDecision, KillReason, Outage, Outcome, Receipt,
    Record, RestartState, ResumePoint, RunSpec, ScheduledRestart, SetAsideFrom, StopKind, StopRequest, TrainingFault,
};
use crate::config;

/// Begins a warning that holds until another supervisor takes over.
pub const SUPERVISOR_STAYS: &str = "this supervisor stays";

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Run {
    /// Of attempts.
    pub failures: u32,
    pub last_incident: Option<(Timestamp, String)>,
    /// The latest one, open or not.
    pub attempt: Option<Attempt>,
    pub pending_launch: Option<PendingLaunch>,
    pub checkpoint: Option<Checkpoint>,
    /// The resume point has been moved to before the latest attempt's end.
    #[serde(default)]
    pub rolled_back: bool,
    /// The last stop's requests and its receipt, for a caller that asks again.
    pub last_stop: Option<(Vec<String>, Receipt)>,
    pub restart_state: RestartState,
    pub deadline: Option<Deadline>,
    /// The launch that was to follow the latest attempt was called off.
    pub launch_cancelled: bool,
    /// The outage that is under way, and when it was noticed.
    pub outage: Option<(Timestamp, Outage)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Deadline {
    pub at: Timestamp,
    pub set: Timestamp,
}

/// A launch that is due.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PendingLaunch {
    pub spec: RunSpec,
    /// `None` when the run resumes by itself.
    pub request: Option<String>,
    pub restart: Option<ScheduledRestart>,
}

impl PendingLaunch {
    fn asked(spec: &RunSpec, request: &str) -> Self {
        Self { spec: spec.clone(), request: Some(request.to_owned()), restart: None }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Attempt {
    pub number: u32,
    pub spec: RunSpec,
    pub request: Option<String>,
    pub began: Timestamp,
    /// Something else launched it.
    pub attached: bool,
    pub stage: Stage,
    /// The job was started. This stays true after it has exited.
    launched: bool,
    /// The job reached its training loop. This stays true after it has exited.
    trained: bool,
    pub resumes_from: Option<u64>,
    pub non_persistent: Option<u64>,
    pub resume_context: ResumeContext,
    /// Known before the job starts, so that a supervisor which dies in the launch leaves it to the next.
    pub chosen: Option<ResumePoint>,
    pub no_handler: Option<String>,
    pub warnings: Vec<String>,
    /// The one that launched it.
    pub restart: Option<ScheduledRestart>,
    pub stalled: Option<String>,
    pub stall_evidence: Vec<String>,
    pub bad_loss: Option<TrainingFault>,
    /// Where the last spike or collapse that was told of began.
    pub last_spike: Option<u64>,
    /// The most steps between two of its good checkpoints.
    pub longest_save_gap: Option<u64>,
    pub kill_decision: Option<KillDecision>,
    /// The nodes that were left after one had failed are being killed.
    pub ending_nodes: bool,
    /// The mount of an outage that the job has not got over, which a later save would show.
    pub met_outage: Option<PathBuf>,
    pub stop: Option<StopState>,
}

/// Where an attempt is in its life. It passes through these stages in order.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Stage {
    /// The job is being launched or is running, as far as the journal knows.
    Live,
    /// No process of the job trains any more, and its last checkpoint is being verified.
    Exited(Exit),
    /// The result is recorded, and the job's container and owner record are being removed.
    Ended(Exit, AttemptResult),
    /// Nothing of the job is left, and another attempt may write to the checkpoint folder.
    Closed(Exit, AttemptResult),
}

/// What the attempts before it have shown, for a launch to hold the checkpoint folder against.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ResumeContext {
    pub checkpoint: Option<Checkpoint>,
    /// The last step of the last attempt that ran.
    pub ended_at: Option<u64>,
    /// trainctl launched that attempt with no checkpoint.
    pub began_at_step_0: bool,
    /// No job has yet resumed from where a rollback left the run.
    pub rolled_back: bool,
    pub avoid: Option<SetAsideFrom>,
    /// The loss had not recovered from this when that attempt ended.
    pub bad_loss: Option<TrainingFault>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct StopState {
    pub began: Timestamp,
    /// Never empty.
    pub requests: Vec<StopRequest>,
    pub timed_out: Vec<String>,
    pub baseline: Option<Baseline>,
    /// A request has come since the baseline was taken.
    pub baseline_due: bool,
    /// The baseline when the signal was sent, unless the shim sent it on its own.
    pub at_signal: Option<Baseline>,
    pub signalling: bool,
    pub signalled: bool,
    pub ending: Option<KillReason>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Phase {
    New,
    /// A `start` is getting ready to launch.
    Preparing,
    Starting,
    Training,
    Stopping,
    Restarting,
    Stopped,
    Finished,
    Failed,
}

impl Phase {
    pub fn is_active(self) -> bool {
        matches!(self, Self::Starting | Self::Training | Self::Stopping | Self::Restarting)
    }
}

impl Attempt {
    fn new(number: u32, pending_launch: PendingLaunch, began: Timestamp) -> Self {
        Self {
            number,
            spec: pending_launch.spec,
            request: pending_launch.request,
            began,
            attached: false,
            stage: Stage::Live,
            launched: false,
            trained: false,
            resumes_from: None,
            non_persistent: None,
            resume_context: ResumeContext::default(),
            chosen: None,
            no_handler: None,
            warnings: Vec::new(),
            restart: pending_launch.restart,
            stalled: None,
            stall_evidence: Vec::new(),
            bad_loss: None,
            last_spike: None,
            longest_save_gap: None,
            kill_decision: None,
            ending_nodes: false,
            met_outage: None,
            stop: None,
        }
    }

    pub fn was_launched(&self) -> bool {
        self.launched
    }

    pub fn has_trained(&self) -> bool {
        self.trained
    }

    /// For a reader of the log who has seen a step that the journal does not have yet.
    pub fn note_training(&mut self) {
        self.trained = true;
    }

    pub fn is_live(&self) -> bool {
        self.stage == Stage::Live
    }

    pub fn has_exited(&self) -> bool {
        !self.is_live()
    }

    pub fn has_ended(&self) -> bool {
        self.result().is_some()
    }

    pub fn is_closed(&self) -> bool {
        matches!(self.stage, Stage::Closed(..))
    }

    pub fn exit(&self) -> Option<&Exit> {
        match &self.stage {
            Stage::Live => None,
            Stage::Exited(exit) | Stage::Ended(exit, _) | Stage::Closed(exit, _) => Some(exit),
        }
    }

    pub fn result(&self) -> Option<&AttemptResult> {
        match &self.stage {
            Stage::Live | Stage::Exited(_) => None,
            Stage::Ended(_, result) | Stage::Closed(_, result) => Some(result),
        }
    }

    /// Unique among all runs, since a snapshot's name is.
    pub fn id(&self) -> String {
        format!("{}-{}", self.number, self.spec.snapshot)
    }

    /// Another `attach` may replace it, to correct what the first one found.
    pub fn is_only_watched(&self) -> bool {
        self.attached && self.stop.is_none() && self.is_live()
    }

    /// The latest operator's request has the last word.
    pub fn policy(&self) -> &config::StopConfig {
        self.stop.as_ref().and_then(StopState::last_operators).map_or(&self.spec.stop, |request| &request.policy)
    }

    pub fn resumes_by_itself(&self) -> bool {
        self.result().and_then(|end| self.successor(end)).is_some_and(|pending_launch| pending_launch.request.is_none())
    }

    /// The launch that follows its end.
    fn successor(&self, end: &AttemptResult) -> Option<PendingLaunch> {
        let finished = |spec: &RunSpec| end.is_final() && spec.line == self.spec.line;
        let again = |restart| PendingLaunch {
            spec: RunSpec { fresh: self.spec.fresh && !self.was_launched(), ..self.spec.clone() },
            request: None,
            restart,
        };
        // A launch that never happened is still to do what it was to do.
        let unfinished = self.restart.clone().filter(|_| !self.was_launched());
        let pending_launch = match self.stop.as_ref().map(StopState::last_operators) {
            Some(Some(StopRequest { kind: StopKind::Restart { spec, .. }, request, .. })) => {
                PendingLaunch::asked(spec, request)
            }
            Some(None) if !self.attached && end.halted.is_none() => again(unfinished),
            Some(_) if end.restart.is_some() => again(end.restart.clone()),
            Some(_) => return None,
            None if self.exit()?.retry => PendingLaunch { request: self.request.clone(), ..again(unfinished) },
            None => again(Some(end.restart.clone()?)),
        };
        (!finished(&pending_launch.spec)).then_some(pending_launch)
    }
}

impl StopState {
    pub fn last_operators(&self) -> Option<&StopRequest> {
        self.requests.iter().rfind(|request| !matches!(request.kind, StopKind::Interrupted | StopKind::HostShutdown))
    }

    /// No launch follows it.
    pub fn is_for_good(&self) -> bool {
        self.last_operators().is_some_and(|request| !matches!(request.kind, StopKind::Restart { .. }))
    }

    pub fn has(&self, request: &str) -> bool {
        self.requests.iter().any(|known| known.request == request)
    }

    pub fn has_a_kill(&self) -> bool {
        self.requests.iter().any(|request| request.kind == StopKind::Kill)
    }

    pub fn is_forced(&self) -> bool {
        matches!(
            self.ending,
            Some(KillReason::Killed | KillReason::TimedOut | KillReason::WrongStart | KillReason::NoRoom)
        )
    }
}

impl Run {
    pub fn open_attempt(&self) -> Option<&Attempt> {
        self.attempt.as_ref().filter(|attempt| !attempt.is_closed())
    }

    /// The plan in force: the one about to be launched, else the latest attempt's.
    pub fn spec(&self) -> Option<&RunSpec> {
        let pending_launch = self.pending_launch.as_ref().filter(|_| self.open_attempt().is_none());
        pending_launch.map(|pending_launch| &pending_launch.spec).or(self.attempt.as_ref().map(|attempt| &attempt.spec))
    }

    /// In words, the bad loss that the latest attempt has not recovered from.
    pub fn bad_loss(&self) -> Option<String> {
        let fault = self.attempt.as_ref()?.bad_loss?;
        Some(self.restart_state.bad_loss.clone().unwrap_or_else(|| fault.to_string()))
    }

    pub fn has_finished(&self, spec: &RunSpec) -> bool {
        self.attempt.as_ref().is_some_and(|attempt| {
            let finished = attempt.result().is_some_and(AttemptResult::is_final);
            finished && !self.rolled_back && attempt.spec.name == spec.name && attempt.spec.line == spec.line
        })
    }

    /// Without a supervisor, a launch that is due does not happen.
    pub fn phase(&self, supervised: bool) -> Phase {
        let launch_due = self.pending_launch.is_some() && supervised;
        let Some(attempt) = &self.attempt else { return if launch_due { Phase::Starting } else { Phase::New } };
        match attempt.result().map(|end| end.outcome) {
            Some(_) if launch_due => Phase::Restarting,
            Some(_) if self.rolled_back || self.launch_cancelled && attempt.is_closed() => Phase::Stopped,
            Some(Outcome::Stopped) if attempt.is_closed() => Phase::Stopped,
            Some(Outcome::Finished) if attempt.is_closed() => Phase::Finished,
            Some(Outcome::Failed) if attempt.is_closed() => Phase::Failed,
            _ if attempt.stop.is_some() => Phase::Stopping,
            _ if attempt.has_trained() => Phase::Training,
            _ => Phase::Starting,
        }
    }

    /// Another name is another run, which counts its attempts from 1.
    pub fn next_number(&self, spec: &RunSpec) -> u32 {
        self.attempt.as_ref().filter(|attempt| attempt.spec.name == spec.name).map_or(1, |attempt| attempt.number + 1)
    }

    fn resume_context(&self, number: u32, pending_launch: &PendingLaunch) -> ResumeContext {
        let past = match self.attempt.as_ref().filter(|_| number > 1) {
            Some(last) if last.was_launched() => ResumeContext {
                checkpoint: None,
                avoid: None,
                bad_loss: last.bad_loss,
                ended_at: last.result().and_then(|end| end.step),
                began_at_step_0: !last.attached
                    && last.resumes_from.is_none_or(|step| step == 0)
                    && last.non_persistent.is_none(),
                rolled_back: last.resume_context.rolled_back
                    && (!last.has_trained()
                        || last.stop.as_ref().is_some_and(|stop| stop.ending == Some(KillReason::WrongStart))),
            },
            Some(last) => last.resume_context.clone(),
            None => ResumeContext::default(),
        };
        let avoid = pending_launch.restart.as_ref().and_then(|restart| restart.avoid.clone());
        ResumeContext {
            avoid,
            checkpoint: self.checkpoint.clone(),
            rolled_back: past.rolled_back || self.rolled_back,
            ..past
        }
    }

    fn schedule_stop(&mut self, time: Option<Timestamp>, now: Timestamp) {
        self.deadline = time.map(|at| Deadline { at, set: now });
    }

    pub fn apply(&mut self, entry: &JournalEntry) {
        self.restart_state.apply(&entry.record);
        if entry.record.is_an_incident() {
            self.failures += u32::from(matches!(entry.record, Record::Ended { .. }));
            self.last_incident = entry.record.headline().map(|headline| (entry.at, headline));
        }
        match &entry.record {
            Record::StartRequested { request, spec, .. } => {
                self.pending_launch = Some(PendingLaunch::asked(spec, request));
                self.schedule_stop(spec.deadline, entry.at);
            }
            Record::StopScheduled { time, .. } => self.schedule_stop(*time, entry.at),
            Record::LaunchCancelled { .. } => (self.pending_launch, self.launch_cancelled) = (None, true),
            Record::PutBack { checkpoint } => self.checkpoint.clone_from(checkpoint),
            Record::Launching { attempt } => {
                if let Some(pending_launch) = self.pending_launch.take() {
                    if *attempt == 1 {
                        (self.checkpoint, self.failures, self.last_incident) = Default::default();
                    }
                    if pending_launch.request.is_some() {
                        let before = self.attempt.as_ref().map(|attempt| &attempt.spec);
                        self.restart_state.begin_anew(before.is_some_and(|spec| spec.line == pending_launch.spec.line));
                        // A stop that was scheduled by a command outlasts a `restart`, and one of the old config's
                        // does not.
                        if pending_launch.spec.deadline != before.and_then(|spec| spec.deadline) {
                            self.schedule_stop(pending_launch.spec.deadline, entry.at);
                        }
                    }
                    let resume_context = self.resume_context(*attempt, &pending_launch);
                    self.attempt = Some(Attempt { resume_context, ..Attempt::new(*attempt, pending_launch, entry.at) });
                    (self.rolled_back, self.launch_cancelled) = (false, false);
                }
            }
            Record::Attached { attempt, request, spec, began, .. } => {
                let attempt = Attempt::new(*attempt, PendingLaunch::asked(spec, request), *began);
                *self =
                    Self { attempt: Some(Attempt { attached: true, launched: true, ..attempt }), ..Self::default() };
            }
            Record::CheckpointSaved { step, path } => {
                let before = self.checkpoint.replace(Checkpoint { step: *step, path: path.clone() });
                if let Some(attempt) = &mut self.attempt {
                    // The checkpoint that it resumed from may be a stop's, which says nothing of its habits.
                    let before = before.map(|it| it.step).filter(|before| Some(*before) > attempt.resumes_from);
                    let gap = before.and_then(|before| step.checked_sub(before)).filter(|gap| *gap > 0);
                    attempt.longest_save_gap = attempt.longest_save_gap.max(gap);
                }
                if let Some(attempt) = self.attempt.as_mut().filter(|it| it.is_live() && self.outage.is_none()) {
                    attempt.met_outage = None;
                }
            }
            Record::OutageBegan(outage) => {
                self.outage = Some((entry.at, outage.clone()));
                if let Some(attempt) = self.attempt.as_mut().filter(|attempt| !attempt.has_ended()) {
                    attempt.met_outage = Some(outage.mount.clone());
                }
            }
            Record::OutageEnded { .. } => self.outage = None,
            Record::RolledBack { checkpoint, .. } => {
                let ended_at = self.attempt.as_ref().and_then(|attempt| attempt.result()?.step);
                self.rolled_back = checkpoint.as_ref().map(|checkpoint| checkpoint.step) < ended_at;
                self.checkpoint.clone_from(checkpoint);
            }
            _ => self.apply_to_attempt(entry),
        }
    }

    fn apply_to_attempt(&mut self, entry: &JournalEntry) {
        let Some(attempt) = &mut self.attempt else { return };
        match &entry.record {
            Record::Launched { resumes_from, non_persistent, .. } => {
                attempt.launched = true;
                attempt.non_persistent = non_persistent.as_ref().map(|checkpoint| checkpoint.step);
                attempt.resumes_from = resumes_from.as_ref().map(|checkpoint| checkpoint.step);
                self.checkpoint.clone_from(resumes_from);
            }
            Record::ResumeChosen(point) => {
                // A spike that the checkpoint is in the middle of has been told of already.
                let goes_on = |fault: &TrainingFault| point.losses.jump().map(|jump| jump.since) == fault.jumped_at();
                attempt.bad_loss =
                    attempt.resume_context.bad_loss.filter(|it| it.jumped_at().is_some()).filter(goes_on);
                attempt.last_spike = attempt.bad_loss.and_then(TrainingFault::jumped_at);
                attempt.chosen = Some(point.clone());
            }
            Record::TrainingBegan { .. } => attempt.trained = true,
            Record::NoHandler { why } => attempt.no_handler = Some(why.clone()),
            Record::Stalled { why, evidence } => {
                (attempt.stalled, attempt.stall_evidence) = (Some(why.clone()), evidence.clone());
            }
            Record::ProgressResumed => (attempt.stalled, attempt.kill_decision) = (None, None),
            Record::KillDecided(why) => (attempt.stalled, attempt.kill_decision) = (None, Some(why.clone())),
            Record::EndingNodes { .. } => attempt.ending_nodes = true,
            Record::LossWentBad { fault, .. } => {
                attempt.bad_loss = Some(*fault);
                attempt.last_spike = fault.jumped_at().or(attempt.last_spike);
            }
            Record::LossRecovered => attempt.bad_loss = None,
            Record::HandlerArmed => attempt.no_handler = None,
            Record::Warning { message } => attempt.warnings.push(message.clone()),
            Record::Adopted { .. } => attempt.warnings.retain(|it| !it.starts_with(SUPERVISOR_STAYS)),
            Record::StopRequested(request) => {
                let stop = attempt.stop.get_or_insert_with(|| StopState {
                    began: entry.at,
                    requests: Vec::new(),
                    timed_out: Vec::new(),
                    baseline: None,
                    baseline_due: true,
                    at_signal: None,
                    signalling: false,
                    signalled: false,
                    ending: None,
                });
                stop.requests.push(request.clone());
                stop.baseline_due |= !request.too_late;
            }
            Record::Exited { exit, .. } => attempt.stage = Stage::Exited(exit.clone()),
            Record::Ended { end, .. } => {
                self.pending_launch = attempt.successor(end);
                if let Some((stop, receipt)) = attempt.stop.as_ref().zip(end.receipt.clone()) {
                    self.last_stop =
                        Some((stop.requests.iter().map(|request| request.request.clone()).collect(), receipt));
                }
                attempt.stage = Stage::Ended(attempt.exit().cloned().unwrap_or_default(), end.clone());
            }
            Record::Closed { .. } => {
                if let Stage::Ended(exit, result) = &attempt.stage {
                    attempt.stage = Stage::Closed(exit.clone(), result.clone());
                }
            }
            record => {
                attempt.stop.iter_mut().for_each(|stop| stop.apply(record));
                attempt.stop.take_if(|stop| stop.requests.is_empty());
            }
        }
    }
}

impl StopState {
    fn apply(&mut self, record: &Record) {
        match record {
            Record::StopBaseline(baseline) => (self.baseline, self.baseline_due) = (Some(baseline.clone()), false),
            Record::Signalling { .. } => {
                (self.signalling, self.ending, self.at_signal) = (true, None, self.baseline.clone())
            }
            Record::Signalled => (self.signalling, self.signalled) = (true, true),
            Record::Ending { why, .. } => self.ending = Some(*why),
            Record::StopTimedOut { request, withdrawn: true, .. } => {
                self.requests.retain(|known| known.request != *request)
            }
            Record::StopTimedOut { request, .. } => self.timed_out.push(request.clone()),
            _ => {}
        }
    }
}
