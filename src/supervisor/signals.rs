//! Forwards the signals that the supervisor receives to its event loop.
//!
//! SIGTERM and SIGINT ask for a graceful stop. SIGHUP asks the supervisor to replace itself with the installed binary.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, LazyLock};

use anyhow::Result;
use nix::sys::signal::{SigSet, Signal};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};

use super::message::{Inbox, Message};
use crate::sys::systemd;

/// The number of a stop signal that arrived before [`forward`] was called, or 0.
static EARLY_SIGNAL: LazyLock<Arc<AtomicUsize>> = LazyLock::new(Arc::default);

/// Remembers a SIGTERM or SIGINT that arrives from now on, so that the supervisor acts on it once it has started.
///
/// A command calls this before it gives up its own handlers to become the supervisor.
pub fn capture_early_signals() -> Result<()> {
    for signal in [SIGTERM, SIGINT] {
        signal_hook::flag::register_usize(signal, EARLY_SIGNAL.clone(), signal.try_into()?)?;
    }
    Ok(())
}

/// Starts the thread that sends a message for each signal.
pub fn forward(inbox: Inbox) -> Result<()> {
    let mut signals = signal_hook::iterator::Signals::new([SIGTERM, SIGINT, SIGHUP])?;
    // They are still blocked if an earlier supervisor replaced itself with this one.
    handled_signals().thread_unblock()?;
    let early = i32::try_from(EARLY_SIGNAL.swap(0, Ordering::SeqCst)).ok().filter(|signal| *signal != 0);
    std::thread::spawn(move || {
        for signal in early.into_iter().chain(signals.forever()) {
            if !inbox.try_send(message_for(signal)) {
                break;
            }
        }
    });
    Ok(())
}

/// Runs `work` with the signals blocked. A binary that `work` executes inherits the block, so a signal cannot kill it
/// before it has installed its handlers.
pub fn while_blocked<T>(work: impl FnOnce() -> T) -> T {
    let _ = handled_signals().thread_block();
    let result = work();
    let _ = handled_signals().thread_unblock();
    result
}

fn handled_signals() -> SigSet {
    [Signal::SIGTERM, Signal::SIGINT, Signal::SIGHUP].into_iter().collect()
}

fn message_for(signal: i32) -> Message {
    if signal == SIGTERM && systemd::host_is_shutting_down() { Message::HostShutdown } else { Message::Signal(signal) }
}
