//! `trainctl report`

mod page;
mod plot;

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use jiff::Timestamp;
use serde::Serialize;

use super::output;
use super::project::{Project, Selection};
use super::status::{self, Status};
use crate::domain::failure::FailureClass;
use crate::domain::run::{JournalEntry, Outcome, Record};
use crate::error::Refusal;
use crate::report::time_accounting::TimeAccounting;
use crate::report::{AttemptHistory, Logged, RunHistory, events, step_time};
use crate::store::timeline::Mark;

const USUAL_FILE: &str = "trainctl-report.html";

#[derive(clap::Args)]
pub struct Args {
    /// Where to write it; - is stdout [default: trainctl-report.html, and stdout for --json and --csv]
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// The page's numbers, with its curves thinned
    #[arg(long)]
    json: bool,
    /// A row for every step that was logged
    #[arg(long, conflicts_with = "json")]
    csv: bool,
}

#[derive(Serialize)]
struct Report {
    made_at: Timestamp,
    status: Status,
    ledger: TimeAccounting,
    attempts: Vec<AttemptReport>,
    checkpoints: Vec<Saved>,
    incidents: Vec<IncidentReport>,
}

type Points = Vec<(u64, f64)>;

#[derive(Serialize)]
struct AttemptReport {
    attempt: u32,
    began: Timestamp,
    resumed_from: Option<u64>,
    last_step: Option<u64>,
    /// Null where all its steps stand.
    kept_through: Option<u64>,
    outcome: Option<Outcome>,
    loss: Points,
    nan_steps: Vec<u64>,
    validation_loss: Points,
    seconds_per_step: Points,
    tokens_per_step: Option<u64>,
}

#[derive(Serialize)]
struct Saved {
    at: Timestamp,
    step: u64,
}

#[derive(Serialize)]
struct IncidentReport {
    at: Timestamp,
    attempt: u32,
    class: Option<FailureClass>,
    text: String,
    evidence: Vec<String>,
    remedy: Option<String>,
}

pub fn run(selection: &Selection, args: &Args) -> Result<()> {
    let (store, view) = Project::find(selection)?.current()?;
    let mut review = RunHistory::of(&store)?;
    if review.attempts.is_empty() {
        bail!(Refusal::WrongState("the run has nothing to report yet; `trainctl start` launches it".to_owned()));
    }
    let usual = Path::new(if args.json || args.csv { "-" } else { USUAL_FILE });
    let path = args.output.as_deref().unwrap_or(usual);
    if args.csv {
        return write(path, |out| csv(&mut review, out));
    }
    let report = Report::of(&mut review, Status::of(&status::with_a_forecast(view), None));
    if args.json {
        return write(path, |out| writeln!(out, "{}", serde_json::to_string(&report)?));
    }
    let page = page::render(&report, &events::lines(&events::tell(&store, &review.entries), true))?;
    write(path, |out| out.write_all(page.as_bytes()))
}

fn write(path: &Path, fill: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<()> {
    let fill = |out: &mut dyn Write| {
        let mut out = BufWriter::new(out);
        fill(&mut out).and_then(|()| out.flush())
    };
    if path == Path::new("-") {
        return output::written(fill(&mut io::stdout().lock()));
    }
    let written = File::create(path).and_then(|mut file| fill(&mut file));
    written.with_context(|| format!("cannot write {}; name another file with -o", path.display()))?;
    output::print(format_args!("Wrote {}.", path.display()))
}

fn csv(review: &mut RunHistory, out: &mut dyn Write) -> io::Result<()> {
    let mut written = writeln!(out, "attempt,step,kept,loss,validation_loss,seconds_per_step,tokens_per_second");
    for (limit, one) in review.kept_through().into_iter().zip(&mut review.attempts) {
        let attempt = one.attempt.number;
        one.read_logs(|Logged { step, loss, validation, tokens }, marks: &[Mark]| {
            let seconds = step_time::seconds_at(marks, step).filter(|_| loss.is_some());
            let tokens = tokens.zip(seconds).map(|(tokens, seconds)| (tokens as f64 / seconds).round());
            let seconds = seconds.map(|seconds| (seconds * 1e6).round() / 1e6);
            let cells =
                [loss, validation, seconds, tokens].map(|cell| cell.map(|it| it.to_string()).unwrap_or_default());
            if written.is_ok() {
                written = writeln!(out, "{attempt},{step},{},{}", step <= limit, cells.join(","));
            }
        });
    }
    written
}

impl Report {
    fn of(review: &mut RunHistory, status: Status) -> Self {
        let (made_at, mut attempt) = (Timestamp::now(), 1);
        let saved = |entry: &JournalEntry| match entry.record {
            Record::CheckpointSaved { step, .. } => Some(Saved { at: entry.at, step }),
            _ => None,
        };
        let incident = |JournalEntry { at, record }: &JournalEntry| {
            let (class, evidence, remedy) = match record {
                Record::Launching { attempt: number } | Record::Attached { attempt: number, .. } => {
                    attempt = *number;
                    return None;
                }
                Record::Ended { end, .. } => {
                    let failure = end.failure.clone()?;
                    (Some(failure.class), failure.evidence, Some(failure.remedy).filter(|remedy| !remedy.is_empty()))
                }
                Record::Stalled { evidence, .. } => (None, evidence.clone(), None),
                _ => record.is_an_incident().then(Default::default)?,
            };
            Some(IncidentReport { at: *at, attempt, class, text: record.headline()?, evidence, remedy })
        };
        Self {
            made_at,
            status,
            ledger: review.ledger(made_at),
            checkpoints: review.entries.iter().filter_map(saved).collect(),
            incidents: review.entries.iter().filter_map(incident).collect(),
            attempts: review.kept_through().into_iter().zip(&mut review.attempts).map(AttemptReport::of).collect(),
        }
    }
}

impl AttemptReport {
    fn of((kept_through, one): (u64, &mut AttemptHistory)) -> Self {
        one.read_logs(|_, _| {});
        let (attempt, loss) = (&one.attempt, one.loss.points());
        let last_step = attempt.result().and_then(|end| end.step).or(loss.last().map(|(step, _)| *step));
        Self {
            attempt: attempt.number,
            began: attempt.began,
            resumed_from: attempt.non_persistent.or(attempt.resumes_from),
            kept_through: Some(kept_through).filter(|kept| Some(*kept) < last_step),
            last_step,
            outcome: attempt.result().map(|end| end.outcome),
            loss,
            nan_steps: one.loss.nans().collect(),
            validation_loss: one.validation.points(),
            seconds_per_step: one.step_seconds().points(),
            tokens_per_step: one.tokens_per_step(),
        }
    }
}
