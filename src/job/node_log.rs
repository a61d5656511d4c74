//! One node's lines in the supervisor's log: its launch, changes of its state, and operations on it that fail.
//!
//! Polls and kills are repeated many times, so only the first of a series of like outcomes is logged.

use std::collections::HashSet;
use std::mem::{Discriminant, discriminant};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use anyhow::Result;
use tracing::{Span, info_span};

use crate::domain::run::Presence;

/// A function that logs a line in its caller's current span.
///
/// It must not block. The log may be on a mount that hangs, and a kill has to work even then.
pub type LogSink = Arc<dyn Fn(String) + Send + Sync>;

/// An operation on a node that is repeated until it succeeds.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Operation {
    Signal,
    MarkArmed,
    Steer,
    Kill,
    KillDirectly,
    CleanUp,
}

impl Operation {
    fn failure_message(self) -> &'static str {
        match self {
            Self::Signal => "could not signal the job",
            Self::MarkArmed => "could not mark the job as armed",
            Self::Steer => "could not write the steering file",
            Self::Kill => "could not kill the job",
            Self::KillDirectly => "could not kill the job directly",
            Self::CleanUp => "could not clean up",
        }
    }
}

/// Writes one node's lines. Its clones share what has been logged.
#[derive(Clone)]
pub struct NodeLog {
    /// `None` in a command, which logs nothing.
    sink: Option<LogSink>,
    state: Arc<Mutex<LogState>>,
}

struct LogState {
    /// The node's name as it was last read. It is kept here because logging must not read a file.
    name: String,
    presence: Discriminant<Presence>,
    /// The operations whose latest try failed.
    failing: HashSet<Operation>,
}

impl NodeLog {
    pub fn new(name: String) -> Self {
        // The launch or the adoption is logged already, so the first poll need not add that the job is running.
        let state = LogState { name, presence: discriminant(&Presence::Running), failing: HashSet::new() };
        Self { sink: None, state: Arc::new(Mutex::new(state)) }
    }

    pub fn set_sink(&mut self, sink: LogSink) {
        self.sink = Some(sink);
    }

    /// Sets the name for later spans, once it is known which host the node runs on.
    pub fn set_name(&self, name: &str) {
        name.clone_into(&mut self.state().name);
    }

    /// The node's span inside `parent`. `tracing` quotes and escapes the name, so it cannot act on a terminal.
    pub fn span(&self, parent: &Span) -> Span {
        let name = self.state().name.clone();
        info_span!(parent: parent, "node", name)
    }

    /// Logs one line. The caller must be in the node's span.
    pub fn info(&self, message: &str) {
        if let Some(sink) = &self.sink {
            sink(message.replace('\n', " "));
        }
    }

    /// Logs a failure, unless the previous try of the same operation failed too.
    pub fn record_outcome<T>(&self, operation: Operation, outcome: &Result<T>) {
        let Err(error) = outcome else {
            self.state().failing.remove(&operation);
            return;
        };
        let is_first_failure = self.state().failing.insert(operation);
        if is_first_failure {
            self.info(&format!("{}: {error:#}", operation.failure_message()));
        }
    }

    /// Logs the node's state, if it has changed between running, exited and unreachable.
    pub fn record_presence(&self, presence: &Presence) {
        let previous = std::mem::replace(&mut self.state().presence, discriminant(presence));
        if previous == discriminant(presence) {
            return;
        }
        match presence {
            Presence::Running => self.info("is reachable again"),
            Presence::Exited(exit) => self.info(&exit.to_string()),
            Presence::Unreachable(why) => self.info(&format!("is unreachable: {why}")),
        }
    }

    fn state(&self) -> MutexGuard<'_, LogState> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[cfg(test)]
mod tests {
    use anyhow::anyhow;

    use super::*;

    #[test]
    fn repeated_outcomes_are_logged_once() {
        let (sender, lines) = std::sync::mpsc::channel();
        let mut log = NodeLog::new("host".to_owned());
        log.set_sink(Arc::new(move |line| sender.send(line).unwrap()));

        for outcome in [Err(anyhow!("first\nfailure")), Err(anyhow!("second")), Ok(()), Err(anyhow!("third"))] {
            log.clone().record_outcome(Operation::Kill, &outcome);
        }
        let unreachable = |why: &str| Presence::Unreachable(why.to_owned());
        for presence in [Presence::Running, unreachable("1s"), unreachable("2s"), Presence::Running, Presence::Running]
        {
            log.record_presence(&presence);
        }
        let expected = [
            "could not kill the job: first failure",
            "could not kill the job: third",
            "is unreachable: 1s",
            "is reachable again",
        ];
        assert_eq!(lines.try_iter().collect::<Vec<_>>(), expected);
    }
}
