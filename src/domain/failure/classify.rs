//! Chooses among the lines that match. Only what the job did not live past can have killed it.

use std::collections::HashSet;

use super::launcher::Summary;
use super::signatures::{Signature, Signatures, Weight};
use super::traceback::{Context, Tracebacks};
use super::{FailureClass, Finding, tone};
use crate::domain::framework::{Framework, Progress};
use crate::{config, text};

/// How NCCL's watchdog ends a rank.
const ABORTED: i32 = -6;
const KILLED: i32 = -9;
/// SIGHUP and SIGTERM.
const STOPPED: [i32; 2] = [-1, -15];
const LONGEST_EVIDENCE: usize = 400;
/// How many lines make the end of a log.
const LAST_LINES: u64 = 3;

pub struct Classifier<'a> {
    framework: &'a dyn Framework,
    signatures: Signatures,
    progress: Progress,
    /// Since the job last moved on: the first line for each signature, in order.
    hits: Vec<Hit>,
    /// From just before that. One rank's step line can come after another's last words.
    earlier_hits: Vec<Hit>,
    survived: HashSet<usize>,
    in_cleanup: bool,
    launcher: Summary,
    tracebacks: Tracebacks,
    /// How many were read that are not blank.
    lines: u64,
    /// Whether there were steps in a form that the framework does not know, and how many came since the last hit.
    foreign_steps: Option<u64>,
}

struct Hit {
    signature: usize,
    line: String,
    number: u64,
    /// It was only a warning, a line of code, or an exception that something caught.
    is_mild: bool,
    ends_a_rank: bool,
}

impl Hit {
    fn finding(&self, signature: &Signature) -> Finding {
        let finding = Finding { evidence: vec![self.line.clone()], ..signature.finding() };
        // A guess from a warning must not halt a run, or have a checkpoint set aside.
        if self.is_mild { Finding { retry: true, depends: None, is_specific: false, ..finding } } else { finding }
    }
}

impl<'a> Classifier<'a> {
    pub fn new(framework: &'a dyn Framework, own: &[config::SignatureConfig]) -> Result<Self, regex::Error> {
        Ok(Self {
            framework,
            signatures: Signatures::with(own)?,
            progress: Progress::default(),
            hits: Vec::new(),
            earlier_hits: Vec::new(),
            survived: HashSet::new(),
            in_cleanup: false,
            launcher: Summary::default(),
            tracebacks: Tracebacks::default(),
            lines: 0,
            foreign_steps: None,
        })
    }

    /// For a caller that skips the beginning of a log.
    pub fn assume_training(&mut self) {
        self.progress.loop_began = true;
    }

    pub fn read_line(&mut self, line: &str) {
        let plain = &*text::without_colours(line);
        let stage =
            |progress: &Progress| (progress.step, progress.declared.initialized, progress.loop_began, progress.done);
        let before = stage(&self.progress);
        self.framework.read_line(line, &mut self.progress);
        if stage(&self.progress) != before {
            self.move_on();
        } else if self.progress.step.is_none() && tone::is_a_step(plain) {
            self.take_a_foreign_step();
        }
        self.lines += u64::from(!plain.trim().is_empty());
        self.launcher.read_line(plain);
        let has_failed = self.launcher.saw_an_exit || self.hits.iter().any(|hit| !hit.is_mild);
        self.in_cleanup |= has_failed && plain.contains("During handling of the above exception");
        let matching = self.signatures.matching(line, plain);
        let context = self.tracebacks.read_line(plain, !matching.is_empty());
        self.note(plain, &matching, context);
    }

    /// For a line from beside the job's log, such as the kernel's.
    pub fn take_in(&mut self, line: &str) {
        self.note(line, &self.signatures.matching(line, line), Context::default());
    }

    fn move_on(&mut self) {
        let older = std::mem::replace(&mut self.earlier_hits, std::mem::take(&mut self.hits));
        self.survived.extend(older.into_iter().map(|hit| hit.signature));
        (self.in_cleanup, self.launcher, self.tracebacks) = (false, Summary::default(), Tracebacks::default());
    }

    /// One such step proves little, and buffered ones come out after a traceback, so the last hits stay in reach.
    fn take_a_foreign_step(&mut self) {
        let steps = self.foreign_steps.unwrap_or(0) + 1;
        self.foreign_steps = Some(steps);
        if steps == 2 && !self.hits.is_empty() {
            self.move_on();
        }
    }

    fn has_stepped(&self) -> bool {
        self.progress.step.is_some() || self.foreign_steps.is_some()
    }

    fn note(&mut self, line: &str, matching: &[usize], context: Context) {
        let Some(&index) = matching.iter().find(|index| self.fits(&self.signatures[**index], context)) else { return };
        let signature = &self.signatures[index];
        let is_mild = signature.weight != Weight::UsersOwn && (context.is_caught || tone::is_source_code(line))
            || !signature.in_warnings && tone::is_a_warning(line)
            || signature.is_often_caught && tone::does_without(line);
        let is_nothing = is_mild && !signature.may_explain_as_a_warning();
        if signature.class == FailureClass::None || is_nothing {
            return;
        }
        self.foreign_steps = self.foreign_steps.map(|_| 0);
        let same = self.hits.iter().position(|hit| (hit.signature, hit.is_mild) == (index, is_mild));
        let hit = || Hit {
            signature: index,
            line: line.trim().chars().take(LONGEST_EVIDENCE).collect(),
            number: self.lines,
            is_mild,
            ends_a_rank: context.ends_the_rank,
        };
        match same {
            None => self.hits.push(hit()),
            Some(same) if signature.at_the_end || context.ends_the_rank && !self.hits[same].ends_a_rank => {
                self.hits[same] = hit();
            }
            Some(_) => {}
        }
    }

    fn fits(&self, signature: &Signature, context: Context) -> bool {
        let is_out_of_place = signature.before_training && (self.progress.training_began() || self.has_stepped())
            || signature.within.is_some() && signature.within != context.place
            || signature.not_within.is_some() && signature.not_within == context.place
            || signature.is_often_caught && self.in_cleanup
            || signature.weight == Weight::Killed && self.launcher.forced;
        !is_out_of_place
    }

    /// `died`: the caller knows that the job failed, though its log may not say.
    pub fn conclude(&self, died: bool) -> Finding {
        let died = died || self.launcher.failed || self.tracebacks.is_one_cut_short();
        let strongest = self.strongest(died);
        let earlier = || self.just_before_the_last_step().filter(|_| died);
        let wraps = |hit: &&Hit| self.weight(hit) >= Weight::Warned;
        let hit = strongest.filter(|hit| !wraps(hit)).or_else(earlier).or(strongest).or_else(|| self.lasting_nan());
        let mut finding = match hit {
            Some(hit) => hit.finding(&self.signatures[hit.signature]),
            None if died => FailureClass::Unknown.finding(),
            None => FailureClass::None.finding(),
        };
        finding.evidence.extend(self.launcher.describe());
        Finding { rank_codes: self.launcher.codes.clone(), ..finding }
    }

    fn strongest(&self, died: bool) -> Option<&Hit> {
        let candidates = || self.hits.iter().filter(|hit| self.may_count(hit));
        // A warning explains a death, but is no sign of one.
        let died = died || candidates().any(|hit| !hit.is_mild);
        // The kernel's word on a GPU is more exact than the job's, and comes first among the signatures.
        let rank =
            |hit: &&Hit| (self.weight(hit), if self.weight(hit) == Weight::Specific { hit.signature } else { 0 });
        candidates().filter(|_| died).min_by_key(rank)
    }

    fn may_count(&self, hit: &Hit) -> bool {
        let signature = &self.signatures[hit.signature];
        let root = self.launcher.root.map(|(_, code)| code);
        let is_routine = self.survived.contains(&hit.signature)
            && (hit.is_mild || signature.weight < Weight::Hint && root.is_none_or(|code| code <= 0));
        // Its peers only saw it go.
        let died_in_silence = root.is_some_and(|code| code < 0 && code != ABORTED);
        let is_long_past = signature.at_the_end && self.lines - hit.number >= LAST_LINES;
        // Ranks that leave one after another warn of each other's going.
        let is_a_farewell = signature.class == FailureClass::NcclRemote && self.progress.done && !self.launcher.failed;
        // torchrun signals the other ranks once one has failed.
        let is_tidying_up = signature.class == FailureClass::StopLostCheckpoint
            && signature.weight >= Weight::Hint
            && root.is_some_and(|code| !STOPPED.contains(&code));
        !(is_routine
            || is_tidying_up
            || died_in_silence && signature.class == FailureClass::NcclRemote
            || is_long_past
            || is_a_farewell)
    }

    fn weight(&self, hit: &Hit) -> Weight {
        let signature = &self.signatures[hit.signature];
        let is_outlived = || !hit.ends_a_rank && self.hits.iter().any(|it| it.ends_a_rank && it.number > hit.number);
        let is_late = || {
            let is_a_failure = |it: &Hit| !it.is_mild && self.signatures[it.signature].weight <= Weight::Consequence;
            // A SIGINT to the whole job reaches a rank as soon as its launcher.
            self.hits
                .iter()
                .any(|it| it.number < hit.number && is_a_failure(it) && !it.line.contains("KeyboardInterrupt"))
        };
        match signature.weight {
            _ if hit.is_mild => Weight::Warned,
            Weight::Killed if self.launcher.root.is_some_and(|(_, code)| code == KILLED) => Weight::KilledFirst,
            // A job that catches an error and goes on prints it again and again.
            weight if self.survived.contains(&hit.signature) => weight.max(Weight::Hint),
            weight if signature.is_often_caught && is_outlived() => weight.max(Weight::Hint),
            _ if signature.only_if_first && is_late() => Weight::Hint,
            weight => weight,
        }
    }

    fn just_before_the_last_step(&self) -> Option<&Hit> {
        let is_a_cause = |hit: &&Hit| self.has_stepped() && self.weight(hit) <= Weight::Broad;
        self.earlier_hits.iter().filter(is_a_cause).min_by_key(|hit| self.weight(hit))
    }

    fn lasting_nan(&self) -> Option<&Hit> {
        let ends_in_nan = self.progress.loss_line.is_some_and(|(_, loss)| loss.is_none());
        self.earlier_hits.iter().find(|hit| ends_in_nan && self.signatures[hit.signature].class == FailureClass::Nan)
    }
}

#[cfg(test)]
mod tests;
