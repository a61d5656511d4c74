//! Chooses the cause of a failure among the log lines that match a signature.
//!
//! An error that the job survived cannot be what killed it. So the classifier starts afresh whenever the job makes
//! progress, and at the end it picks the strongest of the matches that are left.

use std::collections::HashSet;

use super::signatures::{Signature, Signatures, Weight};
use super::torchrun::ExitSummary;
use super::traceback::{Context, Tracebacks};
use super::{FailureClass, Finding, line_kind};
use crate::domain::framework::{Framework, Progress};
use crate::{config, text};

/// torchrun's status for a rank that died of SIGABRT, which is how NCCL's watchdog ends a rank.
const ABORTED: i32 = -6;
/// torchrun's status for SIGKILL.
const KILLED: i32 = -9;
/// torchrun's statuses for SIGHUP and SIGTERM.
const STOPPED: [i32; 2] = [-1, -15];
const MAX_EVIDENCE_CHARS: usize = 400;
/// How many lines count as the end of a log, for signatures with `at_the_end`.
const LAST_LINES: u64 = 3;

/// Reads a job's log line by line, and then says why the job failed.
pub struct Classifier<'a> {
    framework: &'a dyn Framework,
    signatures: Signatures,
    progress: Progress,
    /// The matches since the job last made progress, in order. A signature has at most one mild hit and one other.
    hits: Vec<Hit>,
    /// The matches from just before that progress. They are kept because one rank may log a step after another rank has
    /// logged its fatal error.
    earlier_hits: Vec<Hit>,
    /// The signatures that matched even earlier, and that the job has therefore survived.
    survived: HashSet<usize>,
    /// The job has failed, and is now raising further exceptions while it handles the first.
    in_cleanup: bool,
    torchrun: ExitSummary,
    tracebacks: Tracebacks,
    /// The number of lines read, without the blank ones.
    line_count: u64,
    /// The number of steps since the last hit that were logged in a format which the framework does not parse. It is
    /// `None` until the log has had such a step.
    unparsed_steps: Option<u64>,
}

/// A line that matched a signature.
struct Hit {
    /// The signature's index in [`Signatures`].
    signature: usize,
    line: String,
    line_number: u64,
    /// The line was only a warning, quoted source code, or an exception that was caught.
    is_mild: bool,
    /// The line was an exception that ended its rank.
    ends_a_rank: bool,
}

impl<'a> Classifier<'a> {
    /// `own` holds the user's signatures. Fails if one of their patterns is invalid.
    pub fn new(framework: &'a dyn Framework, own: &[config::SignatureConfig]) -> Result<Self, regex::Error> {
        Ok(Self {
            framework,
            signatures: Signatures::new(own)?,
            progress: Progress::default(),
            hits: Vec::new(),
            earlier_hits: Vec::new(),
            survived: HashSet::new(),
            in_cleanup: false,
            torchrun: ExitSummary::default(),
            tracebacks: Tracebacks::default(),
            line_count: 0,
            unparsed_steps: None,
        })
    }

    /// Treats training as having begun, for a caller that skips the beginning of a log.
    pub fn assume_training(&mut self) {
        self.progress.loop_began = true;
    }

    /// Reads the next line of the job's log.
    pub fn read_line(&mut self, line: &str) {
        let plain = &*text::without_colours(line);
        self.follow_progress(line, plain);
        if !plain.trim().is_empty() {
            self.line_count += 1;
        }
        self.torchrun.read_line(plain);
        let has_failed = self.torchrun.saw_system_exit || self.hits.iter().any(|hit| !hit.is_mild);
        if has_failed && plain.contains("During handling of the above exception") {
            self.in_cleanup = true;
        }
        let matching = self.signatures.matching(line, plain);
        let context = self.tracebacks.read_line(plain, !matching.is_empty());
        self.record_hit(plain, &matching, context);
    }

    /// Reads a line that is not from the job's log, such as a message of the kernel.
    pub fn read_external_line(&mut self, line: &str) {
        self.record_hit(line, &self.signatures.matching(line, line), Context::default());
    }

    /// Says why the job failed. `died` means that the caller knows of a failure, even if the log does not show one.
    pub fn conclude(&self, died: bool) -> Finding {
        let died = died || self.torchrun.failed || self.tracebacks.any_is_unfinished();
        let mut finding = match self.cause(died) {
            Some(hit) => self.finding_of(hit),
            None if died => FailureClass::Unknown.finding(),
            None => FailureClass::None.finding(),
        };
        if let Some(first_failure) = self.torchrun.describe() {
            finding.evidence.push(first_failure);
        }
        finding.rank_codes.clone_from(&self.torchrun.codes);
        finding
    }

    fn follow_progress(&mut self, line: &str, plain: &str) {
        let milestones =
            |progress: &Progress| (progress.step, progress.declared.initialized, progress.loop_began, progress.done);
        let before = milestones(&self.progress);
        self.framework.read_line(line, &mut self.progress);
        if milestones(&self.progress) != before {
            self.start_afresh();
        } else if self.progress.step.is_none() && line_kind::is_a_step(plain) {
            // It takes two such steps to show progress. One proves little, since buffered output can follow a
            // traceback. Later ones change nothing, so that the last hits stay in `earlier_hits`.
            let steps = self.unparsed_steps.unwrap_or(0) + 1;
            self.unparsed_steps = Some(steps);
            if steps == 2 && !self.hits.is_empty() {
                self.start_afresh();
            }
        }
    }

    /// The job has made progress, so what has matched until now is less likely to be the cause of a failure.
    fn start_afresh(&mut self) {
        self.survived.extend(self.earlier_hits.iter().map(|hit| hit.signature));
        self.earlier_hits = std::mem::take(&mut self.hits);
        self.in_cleanup = false;
        self.torchrun = ExitSummary::default();
        self.tracebacks = Tracebacks::default();
    }

    fn has_stepped(&self) -> bool {
        self.progress.step.is_some() || self.unparsed_steps.is_some()
    }

    /// Records the line as a hit for the first of the `matching` signatures that applies, unless it is harmless.
    fn record_hit(&mut self, line: &str, matching: &[usize], context: Context) {
        let Some(&index) = matching.iter().find(|index| self.applies(&self.signatures[**index], context)) else {
            return;
        };
        let signature = &self.signatures[index];
        let is_mild = is_mild(signature, line, context);
        if signature.class == FailureClass::None || (is_mild && !signature.may_explain_as_a_warning()) {
            return;
        }
        if let Some(steps) = &mut self.unparsed_steps {
            *steps = 0;
        }
        let new_hit = || Hit {
            signature: index,
            line: line.trim().chars().take(MAX_EVIDENCE_CHARS).collect(),
            line_number: self.line_count,
            is_mild,
            ends_a_rank: context.ends_the_rank,
        };
        match self.hits.iter_mut().find(|hit| hit.signature == index && hit.is_mild == is_mild) {
            None => self.hits.push(new_hit()),
            // The first line is kept, unless only the last can count, or this one is the first to end a rank.
            Some(hit) => {
                if signature.at_the_end || (context.ends_the_rank && !hit.ends_a_rank) {
                    *hit = new_hit();
                }
            }
        }
    }

    /// Whether a signature's conditions hold at this point of the log.
    fn applies(&self, signature: &Signature, context: Context) -> bool {
        if signature.before_training && (self.progress.training_began() || self.has_stepped()) {
            return false;
        }
        if signature.within.is_some() && signature.within != context.origin {
            return false;
        }
        if signature.not_within.is_some() && signature.not_within == context.origin {
            return false;
        }
        if signature.is_often_caught && self.in_cleanup {
            return false;
        }
        // A kill that torchrun itself sent is not a cause.
        !(signature.weight == Weight::Killed && self.torchrun.sent_sigkill)
    }

    /// The hit that best explains the failure.
    fn cause(&self, died: bool) -> Option<&Hit> {
        let strongest = self.strongest_hit(died);
        if strongest.is_some_and(|hit| self.weight(hit) < Weight::Warned) {
            return strongest;
        }
        // Since the last progress there is at best a warning or a wrapper, so the real error may have come before it.
        if died && let Some(hit) = self.cause_before_the_last_step() {
            return Some(hit);
        }
        strongest.or_else(|| self.lasting_nan())
    }

    fn strongest_hit(&self, died: bool) -> Option<&Hit> {
        let candidates: Vec<&Hit> = self.hits.iter().filter(|hit| self.may_be_the_cause(hit)).collect();
        // A warning can explain a failure, but does not show that there was one.
        if !died && candidates.iter().all(|hit| hit.is_mild) {
            return None;
        }
        // Among equal weights the earliest line wins, except that specific hits go by the order of their signatures.
        // That order puts the kernel's report on a GPU before the job's, which is less exact.
        candidates.into_iter().min_by_key(|hit| match self.weight(hit) {
            Weight::Specific => (Weight::Specific, hit.signature),
            weight => (weight, 0),
        })
    }

    /// Rules out hits that the rest of the log shows to be routine, or to be effects of something else.
    fn may_be_the_cause(&self, hit: &Hit) -> bool {
        let signature = &self.signatures[hit.signature];
        let first_code = self.torchrun.first_code();

        // The job has survived this error before. It can be fatal now only if a rank exited as after an exception.
        if self.survived.contains(&hit.signature) {
            let exited_with_an_error = first_code.is_some_and(|code| code > 0);
            if hit.is_mild || (signature.weight < Weight::Hint && !exited_with_an_error) {
                return false;
            }
        }
        if signature.at_the_end && self.line_count - hit.line_number >= LAST_LINES {
            return false;
        }
        match signature.class {
            FailureClass::NcclRemote => {
                // A rank that a signal kills logs nothing, and its peers only report that it has gone.
                let died_of_a_signal = first_code.is_some_and(|code| code < 0 && code != ABORTED);
                // Ranks that exit one after another at the end of training warn about each other too.
                let ended_normally = self.progress.done && !self.torchrun.failed;
                !died_of_a_signal && !ended_normally
            }
            // torchrun signals the other ranks once one has failed. A signal is the cause only if it came first.
            FailureClass::StopLostCheckpoint if signature.weight >= Weight::Hint => {
                first_code.is_none_or(|code| STOPPED.contains(&code))
            }
            _ => true,
        }
    }

    /// The weight of a hit's signature, adjusted for what else the log shows.
    fn weight(&self, hit: &Hit) -> Weight {
        let signature = &self.signatures[hit.signature];
        if hit.is_mild {
            return Weight::Warned;
        }
        if signature.weight == Weight::Killed && self.torchrun.first_code() == Some(KILLED) {
            return Weight::KilledFirst;
        }
        // The job probably caught this error. It has survived it before, or something else ended a rank later.
        if self.survived.contains(&hit.signature) || (signature.is_often_caught && self.precedes_a_fatal_exception(hit))
        {
            return signature.weight.max(Weight::Hint);
        }
        if signature.only_if_first && self.follows_a_failure(hit) {
            return Weight::Hint;
        }
        signature.weight
    }

    fn precedes_a_fatal_exception(&self, hit: &Hit) -> bool {
        !hit.ends_a_rank && self.hits.iter().any(|other| other.ends_a_rank && other.line_number > hit.line_number)
    }

    fn follows_a_failure(&self, hit: &Hit) -> bool {
        self.hits.iter().any(|other| {
            let is_a_failure = !other.is_mild && self.signatures[other.signature].weight <= Weight::Consequence;
            // A SIGINT to the whole job reaches the ranks as soon as their launcher, so it is not an earlier failure.
            is_a_failure && other.line_number < hit.line_number && !other.line.contains("KeyboardInterrupt")
        })
    }

    fn cause_before_the_last_step(&self) -> Option<&Hit> {
        if !self.has_stepped() {
            return None;
        }
        self.earlier_hits.iter().filter(|hit| self.weight(hit) <= Weight::Broad).min_by_key(|hit| self.weight(hit))
    }

    /// The line that reported a NaN, if the last logged step still had no finite loss.
    fn lasting_nan(&self) -> Option<&Hit> {
        let ends_in_nan = self.progress.loss_line.is_some_and(|(_, loss)| loss.is_none());
        if !ends_in_nan {
            return None;
        }
        self.earlier_hits.iter().find(|hit| self.signatures[hit.signature].class == FailureClass::Nan)
    }

    fn finding_of(&self, hit: &Hit) -> Finding {
        let finding = Finding { evidence: vec![hit.line.clone()], ..self.signatures[hit.signature].finding() };
        // A guess from a warning must not fail the run, or cause a checkpoint to be set aside.
        if hit.is_mild {
            Finding { retry: true, retry_condition: None, is_specific: false, ..finding }
        } else {
            finding
        }
    }
}

/// Whether a line that matches `signature` is only a warning, quoted source code, or an exception that was caught.
fn is_mild(signature: &Signature, line: &str, context: Context) -> bool {
    // The user's own signatures always count in full.
    if signature.weight != Weight::UsersOwn && (context.is_caught || line_kind::is_source_code(line)) {
        return true;
    }
    if !signature.in_warnings && line_kind::is_a_warning(line) {
        return true;
    }
    signature.is_often_caught && line_kind::is_tolerated(line)
}

#[cfg(test)]
mod tests;
