//! The `tracing` spans that say which run and attempt a line of the supervisor's log is about.
//!
//! [`crate::job`] adds a span for the node, so after its timestamp a line reads:
//!
//! ```text
//! run{name="my-run"}:attempt{number=2}:node{name="gpu-07"}: exited with status 1
//! ```
//!
//! The log is the supervisor's stderr, which is usually `supervisor.log` and may be on a mount that hangs. So a thread
//! that must not block, such as one that kills the job, does not call `tracing::info!`. It gives the
//! [writer](super::writer) a [`LogLine`], which carries its span along.
//!
//! Names are recorded as strings, which `tracing` quotes and escapes. So a name cannot act on a terminal.

use tracing::{Span, info_span};

use crate::domain::run::{Attempt, JournalEntry, Record, Run};
use crate::text;

/// A line for the log, with the span that it belongs in. Any thread can write it.
pub struct LogLine {
    pub span: Span,
    pub text: String,
}

impl LogLine {
    /// A line in the calling thread's current span.
    pub fn in_current_span(text: String) -> Self {
        Self { span: Span::current(), text }
    }

    /// Writes the line without control characters. This blocks while the log's mount hangs.
    pub fn write(&self) {
        self.span.in_scope(|| tracing::info!("{}", text::printable(&self.text)));
    }
}

pub fn run_span(name: &str) -> Span {
    info_span!(parent: None, "run", name)
}

/// The span of an attempt, inside the span of its run. A worker enters it for each request.
pub fn attempt_span(attempt: &Attempt) -> Span {
    LogContext { run_name: Some(attempt.spec.name.clone()), attempt: Some(attempt.number) }.span()
}

/// The run and the attempt that the journal's next record is about.
///
/// It follows the records and not the state, since one turn of the event loop can close an attempt and launch the next.
#[derive(Clone, Default)]
pub struct LogContext {
    /// `None` for a run that has never been started.
    run_name: Option<String>,
    /// `None` between attempts.
    attempt: Option<u32>,
}

impl LogContext {
    pub fn of(run: &Run) -> Self {
        Self {
            run_name: run.spec().map(|spec| spec.name.clone()),
            attempt: run.open_attempt().map(|attempt| attempt.number),
        }
    }

    pub fn span(&self) -> Span {
        let Some(name) = &self.run_name else { return Span::none() };
        let run = run_span(name);
        match self.attempt {
            Some(number) => info_span!(parent: &run, "attempt", number),
            None => run,
        }
    }

    /// Returns the log lines for one turn's records, and moves past them. `run` is the run after that turn.
    pub fn describe(&mut self, entries: &[JournalEntry], run: &Run) -> Vec<LogLine> {
        let mut lines = Vec::new();
        for entry in entries {
            match &entry.record {
                Record::StartRequested { spec, .. } if self.attempt.is_none() => {
                    self.run_name = Some(spec.name.clone());
                }
                Record::Launching { attempt } | Record::Attached { attempt, .. } => {
                    // A restart may have changed the name.
                    self.run_name = run.spec().map(|spec| spec.name.clone());
                    self.attempt = Some(*attempt);
                }
                _ => {}
            }
            if let Some(text) = entry.record.describe() {
                lines.push(LogLine { span: self.span(), text });
            }
            if matches!(entry.record, Record::Closed { .. }) {
                self.attempt = None;
            }
        }
        lines
    }
}

#[cfg(test)]
mod tests {
    use std::io::{Read, Seek};

    use super::*;

    #[test]
    fn a_line_keeps_its_spans_and_no_name_can_act_on_a_terminal() {
        let mut log = tempfile::tempfile().unwrap();
        let subscriber =
            tracing_subscriber::fmt().with_writer(log.try_clone().unwrap()).with_target(false).with_level(false);
        tracing::subscriber::with_default(subscriber.without_time().finish(), || {
            let context = LogContext { run_name: Some("a\x1b[2J\n\u{9b}".to_owned()), attempt: Some(2) };
            let line = context.span().in_scope(|| LogLine::in_current_span("failed\x07".to_owned()));
            line.write();
        });
        let mut written = String::new();
        log.rewind().unwrap();
        log.read_to_string(&mut written).unwrap();
        assert_eq!(written, "run{name=\"a\\u{1b}[2J\\n\\u{9b}\"}:attempt{number=2}: failed\u{fffd}\n");
    }
}
