//! What an operation needs from its caller: somewhere to report progress, and a way to be interrupted.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use anyhow::Result;

use crate::data::Manifest;
use crate::domain::run::{Command, Reply};
use crate::progress_sink::ProgressSink;
use crate::store::Store;
use crate::store::preparing::PreparingGuard;

/// The caller's side of an operation. The command line implements it with the terminal and with signal handlers.
pub trait Frontend {
    /// Reports something that has happened. An operation's result is returned instead.
    fn note(&self, line: &str);

    fn warn(&self, line: &str) {
        self.note(&format!("warning: {line}"));
    }

    /// Opens a line of progress for one long wait. The line disappears when it is dropped.
    fn progress_line(&self) -> Box<dyn ProgressLine>;

    /// Says that the operation is still making progress, so that its silence is not taken for a hung mount.
    fn keep_alive(&self);

    /// Begins the preparation before a launch. Until that ends, an interrupt cancels the work cleanly.
    fn begin_preparation(&self) -> Result<Box<dyn PreparationSink>>;

    /// From now on, an interrupt sets the returned flag, and only a second interrupt ends the process.
    fn catch_interrupts(&self) -> Result<Arc<AtomicBool>>;
}

/// One line of progress, in which each message replaces the one before.
pub trait ProgressLine: Send {
    fn show(&mut self, line: &str);

    /// Removes the line, so that a note can be printed in its place.
    fn clear(&mut self);
}

/// Receives the progress of the checks, data preparation and prewarming that come before a launch.
pub trait PreparationSink: ProgressSink {
    /// Holds the claim that marks the run as being prepared, and copies progress to it for `status` to show.
    fn hold_claim(&mut self, claim: PreparingGuard);

    fn take_claim(&mut self) -> Option<PreparingGuard>;

    /// Reports the data that has been prepared.
    fn note_manifest(&self, manifest: &Manifest);

    /// Ends the preparation, and fails if it was cancelled. The claim is held until the sink is dropped.
    fn finish(&mut self, later_signals: LaterSignals) -> Result<()>;
}

/// What SIGINT and SIGTERM do once the preparation has ended.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum LaterSignals {
    #[default]
    EndTheProcess,
    /// The process has installed other handlers for them.
    AreHandled,
}

/// Makes the calling process the run's supervisor, for `start --foreground` and the systemd service.
pub trait ForegroundSupervisor {
    /// Records any SIGINT or SIGTERM from now on, so that the supervisor acts on one that arrives before it is running.
    fn reserve_signals(&self) -> Result<()>;

    /// Carries out `command` and supervises the run until it ends, then returns `None`. If the command is declined, it
    /// returns the reply.
    fn supervise(&self, store: &Store, command: Command) -> Result<Option<Reply>>;
}
