//! Shows the progress of long work, such as tokenizing, on stderr, and lets Ctrl-C cancel that work cleanly.

use std::collections::HashSet;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use anyhow::Result;
use signal_hook::SigId;
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};

use super::ticker::Ticker;
use super::{manifest_table, output};
use crate::data::Manifest;
use crate::ops::{LaterSignals, PreparationSink, ProgressLine};
use crate::progress_sink::ProgressSink;
use crate::store::preparing::PreparingGuard;

/// How often progress is copied to the claim, which is a write to disk.
const CLAIM_UPDATE_INTERVAL: Duration = Duration::from_secs(1);

/// The [`ProgressSink`] of a command.
pub struct Console {
    screen: Mutex<Screen>,
    interrupted: Arc<AtomicBool>,
    signal_handlers: Vec<SigId>,
    /// While `start` prepares the run, progress is copied here for `status` to show.
    claim: Option<PreparingGuard>,
}

struct Screen {
    ticker: Ticker,
    /// Each note is printed only once, since a check and the work itself may find the same thing.
    printed_notes: HashSet<String>,
    claim_updated_at: Instant,
}

/// The signals that interrupt a command. SIGHUP is left out if it is ignored, as it is under `nohup`.
pub fn interrupt_signals() -> Vec<i32> {
    if is_sighup_ignored() { vec![SIGINT, SIGTERM] } else { vec![SIGINT, SIGTERM, SIGHUP] }
}

fn is_sighup_ignored() -> bool {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let mask = status.lines().find_map(|line| u64::from_str_radix(line.strip_prefix("SigIgn:")?.trim(), 16).ok());
    // The lowest bit stands for signal 1, which is SIGHUP.
    mask.is_some_and(|mask| mask & 1 == 1)
}

impl Console {
    /// Makes a console that turns signals into a request to cancel, so that the work leaves no container or partial
    /// file behind. A second Ctrl-C ends the process at once.
    pub fn catching_signals() -> Result<Self> {
        let interrupted = Arc::new(AtomicBool::new(false));
        let mut signal_handlers = vec![signal_hook::flag::register_conditional_default(SIGINT, interrupted.clone())?];
        for signal in interrupt_signals() {
            signal_handlers.push(signal_hook::flag::register(signal, interrupted.clone())?);
        }
        let screen = Screen { ticker: Ticker::new(), printed_notes: HashSet::new(), claim_updated_at: Instant::now() };
        Ok(Self { screen: Mutex::new(screen), interrupted, signal_handlers, claim: None })
    }

    /// Removes the line of progress, so that a result can be printed.
    pub fn clear(&self) {
        self.screen.lock().unwrap_or_else(PoisonError::into_inner).ticker.clear();
    }
}

impl ProgressSink for Console {
    fn progress(&self, line: &str) {
        // A worker thread skips its update instead of waiting for another thread's.
        let Ok(mut screen) = self.screen.try_lock() else { return };
        screen.ticker.show(line);
        if let Some(claim) = &self.claim
            && screen.claim_updated_at.elapsed() > CLAIM_UPDATE_INTERVAL
        {
            claim.set_activity(line);
            screen.claim_updated_at = Instant::now();
        }
    }

    fn note(&self, line: &str) {
        let mut screen = self.screen.lock().unwrap_or_else(PoisonError::into_inner);
        if screen.printed_notes.insert(line.to_owned()) {
            screen.ticker.clear();
            output::note(line);
            if let Some(claim) = &self.claim {
                claim.set_activity(line);
            }
        }
    }

    fn is_cancelled(&self) -> bool {
        self.interrupted.load(Ordering::Relaxed)
    }
}

impl PreparationSink for Console {
    fn hold_claim(&mut self, claim: PreparingGuard) {
        self.claim = Some(claim);
    }

    fn take_claim(&mut self) -> Option<PreparingGuard> {
        self.claim.take()
    }

    fn note_manifest(&self, manifest: &Manifest) {
        self.note(&manifest_table::render(manifest));
    }

    fn finish(&mut self, later_signals: LaterSignals) -> Result<()> {
        // Unregistering a handler does not restore the default action, so another handler has to imitate that.
        if later_signals == LaterSignals::EndTheProcess {
            for signal in [SIGINT, SIGTERM] {
                signal_hook::flag::register_conditional_default(signal, Arc::new(AtomicBool::new(true)))?;
            }
        }
        for handler in self.signal_handlers.drain(..) {
            signal_hook::low_level::unregister(handler);
        }
        self.clear();
        self.check_cancelled()
    }
}
