//! Finds the documents that some steps of a run trained on.
//!
//! This file chooses the attempt that answers for each step, and [`crate::data::samples`] traces that attempt's
//! samples. It only reads, and needs no supervisor.

use std::ops::{Range, RangeInclusive};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Result, anyhow, bail};
use serde::Serialize;

use super::Frontend;
use super::project::{Project, Selection};
use crate::control::RunView;
use crate::data::Tokenizer;
use crate::data::samples::{DocumentPart, Order, Origins, SampleOrder, SampleRecord, Tracer};
use crate::domain::run::{Attempt, Record};
use crate::error::ExitError;
use crate::report::RunHistory;
use crate::shim::NodeFolder;
use crate::store::{Snapshot, Store};
use crate::{runtime, text};

/// The limit on the samples of one request. At a usual sequence length, they hold about a million documents.
const MAX_SAMPLES: u64 = 100_000;

pub struct Options {
    pub steps: RangeInclusive<u64>,
    /// The attempt to ask about, instead of the one whose result the run kept.
    pub attempt: Option<u32>,
    pub tokenizer: Option<PathBuf>,
}

/// The part of a document that one sample of a step holds.
#[derive(Serialize)]
pub struct StepDocument {
    pub step: u64,
    pub attempt: u32,
    /// The attempt's log or checkpoints show that it has reached this step.
    pub trained: bool,
    #[serde(flatten)]
    pub part: DocumentPart,
}

/// How the attempt that answers for a step is related to it.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Standing {
    Trained,
    /// The attempt trained the step, but the run has gone back to an earlier checkpoint since.
    Discarded,
    NotReached,
}

/// The steps of one attempt.
struct Span {
    /// The step that it began after.
    resumed_from: u64,
    /// The last step that it is known to have trained, or else `resumed_from`.
    reached: u64,
    saved: Vec<u64>,
    /// It got far enough to have data.
    has_data: bool,
}

/// The steps of all launched attempts, from which follows whose result the run kept.
struct AttemptSpans {
    spans: Vec<Span>,
    /// The step to which the resume point has been moved since the latest launch.
    rolled_back_to: Option<u64>,
}

/// A launched attempt, with what its probe recorded. A failed read matters only if the attempt is asked about.
struct Launch<'a> {
    attempt: &'a Attempt,
    folders: Vec<NodeFolder>,
    records: Result<Vec<SampleRecord>>,
}

/// A step, and where its samples are described.
struct Step<'a> {
    number: u64,
    launch: &'a Launch<'a>,
    standing: Standing,
    order: &'a SampleOrder,
    samples: Range<u64>,
}

/// Returns the documents of the steps in the order in which they were read. It fails unless every step can be traced.
pub fn documents(selection: &Selection, options: &Options, frontend: &dyn Frontend) -> Result<Vec<StepDocument>> {
    let (store, view) = Project::find(selection)?.current_run(frontend)?;
    let history = RunHistory::of(&store)?;
    let attempts = history.attempts.iter().map(|history| &history.attempt);
    let launches: Vec<Launch<'_>> =
        attempts.filter(|attempt| attempt.was_launched()).map(|attempt| Launch::read(&store, attempt)).collect();
    if launches.is_empty() {
        bail!(ExitError::WrongState("the run has read no data yet; `trainctl start` launches it".to_owned()));
    }
    let steps = find_steps(&store, &launches, &AttemptSpans::of(&launches, &history, &view), options)?;

    let mut documents = Vec::new();
    let mut notes = Vec::new();
    for steps in steps.chunk_by(|a, b| std::ptr::eq(a.order, b.order)) {
        documents.extend(trace(&store, steps, options.tokenizer.as_deref(), &mut notes)?);
    }
    for steps in steps.chunk_by(|a, b| std::ptr::eq(a.launch, b.launch) && a.standing == b.standing) {
        notes.extend(standing_note(steps));
    }
    let changes = &view.run.steering.applied;
    let skipped =
        changes.skips.iter().filter_map(|steps| steps.from(*options.steps.start())?.through(*options.steps.end()));
    notes.extend(skipped.map(|steps| {
        format!("note: the run skips {}, which reads these documents without training", steps.describe())
    }));
    for (index, note) in notes.iter().enumerate() {
        if !notes[..index].contains(note) {
            frontend.note(note);
        }
    }
    Ok(documents)
}

/// Finds the attempt and the samples of each requested step.
fn find_steps<'a>(
    store: &Store,
    launches: &'a [Launch<'a>],
    lineage: &AttemptSpans,
    options: &Options,
) -> Result<Vec<Step<'a>>> {
    let mut steps = Vec::new();
    let mut total = 0_u64;
    for number in options.steps.clone() {
        let (position, standing) = match options.attempt {
            Some(attempt) => named_attempt(launches, lineage, attempt, number)?,
            None => lineage.attempt_for(number).ok_or_else(|| {
                let first = lineage.spans.iter().map(|span| span.resumed_from).min().unwrap_or(0) + 1;
                ExitError::WrongState(format!(
                    "step {number} was trained before this run's attempts began; ask for step {first} or later"
                ))
            })?,
        };
        let launch = &launches[position];
        let (order, samples) = launch.samples_of(store, number)?;
        total = total.saturating_add((samples.end - samples.start).max(1));
        // One step is always allowed, because it cannot be divided.
        if total > MAX_SAMPLES && !steps.is_empty() {
            bail!(ExitError::Usage(format!(
                "those steps hold over {} samples; ask for {}-{} first",
                text::with_thousands_separators(MAX_SAMPLES),
                options.steps.start(),
                number - 1
            )));
        }
        steps.push(Step { number, launch, standing, order, samples });
    }
    Ok(steps)
}

/// Like [`AttemptSpans::attempt_for`], for an attempt that the user named.
fn named_attempt(
    launches: &[Launch<'_>],
    lineage: &AttemptSpans,
    attempt: u32,
    step: u64,
) -> Result<(usize, Standing)> {
    let Some(position) = launches.iter().position(|launch| launch.attempt.number == attempt) else {
        bail!(ExitError::Usage(format!("the run has launched no attempt {attempt}; `trainctl events` lists them")));
    };
    let Span { resumed_from, reached, .. } = lineage.spans[position];
    if step <= resumed_from {
        bail!(ExitError::Usage(format!(
            "attempt {attempt} began after step {resumed_from}; ask for a later step, or leave out --attempt"
        )));
    }
    let standing = match lineage.kept_by(step) {
        Some(kept) if kept == position => Standing::Trained,
        _ if step <= reached => Standing::Discarded,
        _ => Standing::NotReached,
    };
    Ok((position, standing))
}

impl AttemptSpans {
    fn of(launches: &[Launch<'_>], history: &RunHistory, view: &RunView) -> Self {
        let mut saves = Vec::new();
        let mut current = 0;
        let mut rolled_back_to = None;
        for entry in &history.entries {
            match &entry.record {
                Record::Launched { attempt, .. } | Record::Attached { attempt, .. } => {
                    current = *attempt;
                    rolled_back_to = None;
                }
                Record::CheckpointSaved { step, .. } => saves.push((current, *step)),
                Record::RolledBack { checkpoint, .. } | Record::PutBack { checkpoint } => {
                    rolled_back_to = Some(checkpoint.as_ref().map_or(0, |checkpoint| checkpoint.step));
                }
                _ => {}
            }
        }
        let span = |Launch { attempt, records, .. }: &Launch<'_>| {
            // The probe saw where the job really began. The journal has only where it was meant to.
            let recorded = records.iter().flatten().map(|record| record.first_step.saturating_sub(1)).min();
            let resumed_from = recorded.or(attempt.non_persistent).or(attempt.resumes_from).unwrap_or(0);
            let saved: Vec<u64> =
                saves.iter().filter(|(number, _)| *number == attempt.number).map(|(_, step)| *step).collect();
            let is_latest = view.run.attempt.as_ref().is_some_and(|latest| latest.number == attempt.number);
            let logged = attempt.result().and_then(|result| result.step).or(view.progress.step.filter(|_| is_latest));
            let reached = saved.iter().copied().chain(logged).fold(resumed_from, u64::max);
            Span { resumed_from, reached, saved, has_data: recorded.is_some() || attempt.has_trained() }
        };
        Self { spans: launches.iter().map(span).collect(), rolled_back_to }
    }

    /// Returns the position of the attempt that answers for `step`. That is the attempt whose result the run kept, or
    /// else the latest that trained the step, or else the latest that would have come to it.
    fn attempt_for(&self, step: u64) -> Option<(usize, Standing)> {
        let latest = |is_wanted: &dyn Fn(&Span) -> bool| {
            self.spans.iter().rposition(|span| span.resumed_from < step && is_wanted(span))
        };
        let kept = self.kept_by(step).map(|position| (position, Standing::Trained));
        kept.or_else(|| Some((latest(&|span| step <= span.reached)?, Standing::Discarded)))
            .or_else(|| Some((latest(&|span| span.has_data).or_else(|| latest(&|_| true))?, Standing::NotReached)))
    }

    /// Follows the run back from where it is now, from each attempt to the one that saved the checkpoint it resumed
    /// from, until it comes to the attempt that trained `step`.
    fn kept_by(&self, step: u64) -> Option<usize> {
        let (mut position, reached) = match self.rolled_back_to {
            Some(checkpoint) => (self.saver_of(checkpoint, self.spans.len())?, checkpoint),
            None => (self.spans.len().checked_sub(1)?, self.spans.last()?.reached),
        };
        while step <= self.spans[position].resumed_from {
            position = self.saver_of(self.spans[position].resumed_from, position)?;
        }
        (step <= reached).then_some(position)
    }

    /// Returns which of the first `count` attempts saved `checkpoint`. The journal may have missed the save, and the
    /// log the step, so this takes the latest attempt among those with the best evidence.
    fn saver_of(&self, checkpoint: u64, count: usize) -> Option<usize> {
        let candidates = self.spans[..count].iter().enumerate().filter(|(_, span)| span.resumed_from < checkpoint);
        let evidence = |span: &Span| (span.saved.contains(&checkpoint), span.reached >= checkpoint, span.has_data);
        candidates.max_by_key(|(_, span)| evidence(span)).map(|(position, _)| position)
    }
}

impl<'a> Launch<'a> {
    fn read(store: &Store, attempt: &'a Attempt) -> Self {
        let folders: Vec<NodeFolder> =
            (0..attempt.spec.nodes.len()).map(|node| store.node_folder(&attempt.id(), node)).collect();
        Self { attempt, records: SampleRecord::read_all(&folders), folders }
    }

    /// Returns the samples that this attempt reads in `step`, or the reason why they are not known.
    fn samples_of(&self, store: &Store, step: u64) -> Result<(&SampleOrder, Range<u64>)> {
        let records = self.records.as_ref().map_err(|error| anyhow!("{error:#}"))?;
        let reason = match records.iter().rfind(|record| record.first_step <= step) {
            Some(SampleRecord { first_step, order: Order::Known(order) }) => {
                if let Some(samples) = order.samples_after(step - first_step) {
                    return Ok((order, samples));
                }
                let last = first_step.saturating_add(order.steps()).saturating_sub(1);
                format!("its training or its data ends at step {last}; ask for that step or an earlier one")
            }
            Some(SampleRecord { order: Order::Unknown(reason), .. }) => reason.clone(),
            None => self.why_no_record(&Snapshot::load(store, &self.attempt.spec.snapshot)?).to_owned(),
        };
        bail!(ExitError::WrongState(format!("cannot trace step {step} in attempt {}: {reason}", self.attempt.number)))
    }

    fn why_no_record(&self, snapshot: &Snapshot) -> &'static str {
        let job = &snapshot.config.job;
        if !job.is_megatron() {
            "only the data order of Megatron-Bridge and Megatron-LM is known, and job.framework is neither"
        } else if self.attempt.attached {
            "an attached job has no probe to record its data; steps after a `trainctl restart` can be traced"
        } else if !job.probe {
            "job.probe was off, so nothing recorded its data; turn it on for later attempts"
        } else if self.attempt.has_trained() {
            "its data was not recorded, because an earlier trainctl launched it, or the probe was not loaded, or the \
             job does not use Megatron's own data loader; in the first case, steps after a `trainctl restart` can be \
             traced"
        } else if self.attempt.is_live() {
            "it has not built its datasets yet; try again once it is training"
        } else {
            "it ended before it had built its datasets; see `trainctl explain`"
        }
    }
}

/// Traces steps that share one record. It adds to `notes` what the user should know about the result.
fn trace(
    store: &Store,
    steps: &[Step<'_>],
    named_tokenizer: Option<&Path>,
    notes: &mut Vec<String>,
) -> Result<Vec<StepDocument>> {
    let Launch { attempt, folders, .. } = steps[0].launch;
    let snapshot = Arc::new(Snapshot::load(store, &attempt.spec.snapshot)?);
    let runtimes = runtime::for_nodes(&snapshot, store.runtime_dir(), &attempt.id(), folders);
    let order = steps[0].order.on_host(|path| runtimes.first()?.host_path(path))?;

    let configured = snapshot.config.data.as_ref().and_then(|data| data.tokenizer.as_deref());
    let tokenizer = match (named_tokenizer, configured.or(order.tokenizer.as_deref())) {
        (Some(path), _) => Some(Tokenizer::load(path)?),
        (None, Some(path)) => Tokenizer::load(path)
            .inspect_err(|error| notes.push(format!("warning: there is no text without --tokenizer: {error:#}")))
            .ok(),
        (None, None) => {
            notes.push("note: add --tokenizer to see the text".to_owned());
            None
        }
    };
    let origins = Origins::new(&snapshot.config);
    let samples: Vec<u64> = steps.iter().flat_map(|step| step.samples.clone()).collect();
    let parts = Tracer { order: &order, origins: &origins, tokenizer: tokenizer.as_ref() }.trace(&samples)?;

    for source in origins.changed_sources() {
        let source = source.display();
        notes.push(format!(
            "warning: {source} has changed since it was tokenized, or cannot be read; its rows may have moved"
        ));
    }
    let with_step = |part: DocumentPart| {
        let step = &steps[steps.partition_point(|step| step.samples.end <= part.sample)];
        StepDocument {
            step: step.number,
            attempt: attempt.number,
            trained: step.standing != Standing::NotReached,
            part,
        }
    };
    Ok(parts.into_iter().map(with_step).collect())
}

/// Says so if these steps, which have one attempt and one standing, are not part of the run's result.
fn standing_note(steps: &[Step<'_>]) -> Option<String> {
    let (first, last) = (steps.first()?, steps.last()?.number);
    let attempt = first.launch.attempt.number;
    let steps = if last == first.number { format!("step {last}") } else { format!("steps {}-{last}", first.number) };
    match first.standing {
        Standing::Trained => None,
        Standing::Discarded => Some(format!("note: attempt {attempt} trained {steps}, but the run did not keep that")),
        Standing::NotReached => {
            Some(format!("note: attempt {attempt} has not logged {steps}; this is the data that it would read"))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Standing::{Discarded, NotReached, Trained};
    use super::*;

    /// Each attempt is the step that it resumed from, the last that it logged, and the steps that it saved.
    fn lineage(attempts: &[(u64, u64, &[u64])], rolled_back_to: Option<u64>) -> AttemptSpans {
        let span = |&(resumed_from, reached, saved): &(u64, u64, &[u64])| Span {
            resumed_from,
            reached,
            saved: saved.to_vec(),
            has_data: reached > resumed_from,
        };
        AttemptSpans { spans: attempts.iter().map(span).collect(), rolled_back_to }
    }

    #[test]
    fn a_step_belongs_to_the_attempt_whose_result_was_kept() {
        // The second attempt repeats some steps, and the third is still setting up.
        let run = lineage(&[(10, 70, &[50]), (50, 60, &[55]), (55, 55, &[])], None);
        let expected = [None, Some((0, Trained)), Some((1, Trained)), Some((1, Discarded)), Some((0, Discarded))];
        assert_eq!([10, 50, 55, 56, 61].map(|step| run.attempt_for(step)), expected);
        assert_eq!(run.attempt_for(71), Some((1, NotReached)));
    }

    #[test]
    fn an_undone_rollback_gives_the_steps_back_to_the_earlier_attempt() {
        let attempts: [(u64, u64, &[u64]); 3] = [(0, 100, &[50, 100]), (50, 105, &[70]), (100, 120, &[])];
        for run in [lineage(&attempts[..2], Some(100)), lineage(&attempts, None)] {
            assert_eq!([60, 100].map(|step| run.attempt_for(step)), [Some((0, Trained)); 2]);
        }
        assert_eq!(lineage(&attempts[..2], None).attempt_for(60), Some((1, Trained)));
        assert_eq!(lineage(&attempts[..2], Some(50)).attempt_for(60), Some((1, Discarded)));
    }

    #[test]
    fn a_checkpoint_proves_steps_that_were_never_logged() {
        assert_eq!(lineage(&[(0, 40, &[]), (47, 60, &[])], None).attempt_for(45), Some((0, Trained)));
    }
}
