//! The terminal as the observer of long work, and Ctrl-C as the way to call it off.

use std::collections::HashSet;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use anyhow::Result;
use signal_hook::SigId;
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};

use super::output::{self, Ticker};
use crate::progress_sink::ProgressSink;
use crate::store::preparing::Claim;

pub struct Console {
    screen: Mutex<Screen>,
    interrupted: Arc<AtomicBool>,
    handlers: Vec<SigId>,
    /// Lets `status` show the progress too.
    pub claim: Option<Claim>,
}

struct Screen {
    ticker: Ticker,
    /// The check and the work itself may come upon the same thing.
    said: HashSet<String>,
    told: Instant,
}

/// Under `nohup`, SIGHUP must stay ignored.
pub fn stop_signals() -> impl Iterator<Item = i32> {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let ignored = status.lines().find_map(|line| u64::from_str_radix(line.strip_prefix("SigIgn:")?.trim(), 16).ok());
    [SIGINT, SIGTERM, SIGHUP].into_iter().filter(move |signal| *signal != SIGHUP || ignored.unwrap_or(0) & 1 == 0)
}

impl Console {
    /// Or a signal would leave a container, or half a file, behind. A second Ctrl-C ends the process at once.
    pub fn catching_signals() -> Result<Self> {
        let screen = Mutex::new(Screen { ticker: Ticker::new(), said: HashSet::new(), told: Instant::now() });
        let mut console = Self { screen, interrupted: Arc::default(), handlers: Vec::new(), claim: None };
        console.handlers.push(signal_hook::flag::register_conditional_default(SIGINT, console.interrupted.clone())?);
        for signal in stop_signals() {
            console.handlers.push(signal_hook::flag::register(signal, console.interrupted.clone())?);
        }
        Ok(console)
    }

    /// Signals then end the process again, unless it has other handlers for them.
    pub fn release_signals(&mut self, to_other_handlers: bool) -> Result<()> {
        for signal in [SIGINT, SIGTERM].into_iter().filter(|_| !to_other_handlers) {
            signal_hook::flag::register_conditional_default(signal, Arc::new(AtomicBool::new(true)))?;
        }
        self.handlers.drain(..).for_each(|handler| _ = signal_hook::low_level::unregister(handler));
        self.clear();
        self.check_cancelled()
    }

    pub fn clear(&self) {
        self.screen.lock().unwrap_or_else(PoisonError::into_inner).ticker.clear();
    }
}

impl ProgressSink for Console {
    fn progress(&self, line: &str) {
        let Ok(mut screen) = self.screen.try_lock() else { return };
        screen.ticker.show(line);
        if let Some(claim) = self.claim.as_ref().filter(|_| screen.told.elapsed() > Duration::from_secs(1)) {
            claim.tell(line);
            screen.told = Instant::now();
        }
    }

    fn note(&self, line: &str) {
        let mut screen = self.screen.lock().unwrap_or_else(PoisonError::into_inner);
        if screen.said.insert(line.to_owned()) {
            screen.ticker.clear();
            output::note(line);
            self.claim.iter().for_each(|claim| claim.tell(line));
        }
    }

    fn is_cancelled(&self) -> bool {
        self.interrupted.load(Ordering::Relaxed)
    }
}
