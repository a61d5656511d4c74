//! Watches the heartbeat file that a shim on another host rewrites every second.
//!
//! While the heartbeat goes on, there is no need to ask Docker or the scheduler, which is slow and may be unavailable.

use std::time::{Duration, Instant, SystemTime};

use crate::shim::{NodeFolder, protocol};

/// After this long without a heartbeat, the runtime is asked. A missing heartbeat alone proves nothing.
const TIMEOUT: Duration = Duration::from_secs(10);

/// What has been seen of one shim's heartbeat.
#[derive(Default)]
pub struct Heartbeat {
    last_value: Option<String>,
    last_change: Option<Instant>,
}

impl Heartbeat {
    /// Reads the heartbeat, and returns whether it has changed recently. One that cannot be read counts as stopped.
    pub fn is_beating(&mut self, folder: &NodeFolder) -> bool {
        let Ok(Some(value)) = folder.read(protocol::HEARTBEAT) else { return false };
        let has_changed = match &self.last_value {
            Some(last_value) => *last_value != value,
            // The first read has nothing to compare with, so it has to trust the other host's clock.
            None => was_written_recently(folder),
        };
        if has_changed && !value.is_empty() {
            self.last_change = Some(Instant::now());
        }
        self.last_value = Some(value);
        self.last_change.is_some_and(|last_change| last_change.elapsed() < TIMEOUT)
    }

    /// Discounts the heartbeats seen so far. Call this when the shim is killed, so that it does not seem to run on.
    pub fn reset(&mut self) {
        self.last_change = None;
    }
}

fn was_written_recently(folder: &NodeFolder) -> bool {
    let Ok(written) = std::fs::metadata(folder.file(protocol::HEARTBEAT)).and_then(|file| file.modified()) else {
        return false;
    };
    // The other host's clock may be ahead of this one.
    let distance = SystemTime::now().duration_since(written).unwrap_or_else(|ahead| ahead.duration());
    distance < TIMEOUT
}
