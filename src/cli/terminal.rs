//! The frontend through which operations report to the user who ran the command.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use anyhow::Result;

use super::console::{self, Console};
use super::ticker::Ticker;
use super::{mount_guard, output};
use crate::ops::{Frontend, PreparationSink, ProgressLine};

/// Prints an operation's notes and progress on stderr, and turns signals into interrupts.
pub struct Terminal;

impl Frontend for Terminal {
    fn note(&self, line: &str) {
        output::note(line);
    }

    fn progress_line(&self) -> Box<dyn ProgressLine> {
        Box::new(Ticker::new())
    }

    fn keep_alive(&self) {
        mount_guard::keep_alive();
    }

    fn begin_preparation(&self) -> Result<Box<dyn PreparationSink>> {
        Ok(Box::new(Console::catching_signals()?))
    }

    fn catch_interrupts(&self) -> Result<Arc<AtomicBool>> {
        let interrupted = Arc::new(AtomicBool::new(false));
        for signal in console::interrupt_signals() {
            // The first handler ends the process if the flag is already set, so it must run before the second sets it.
            signal_hook::flag::register_conditional_default(signal, interrupted.clone())?;
            signal_hook::flag::register(signal, interrupted.clone())?;
        }
        Ok(interrupted)
    }
}
