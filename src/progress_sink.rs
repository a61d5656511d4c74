//! Whoever waits for long work: told how it goes, and able to call it off.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use bytesize::ByteSize;

use crate::text;

pub trait ProgressSink: Sync {
    /// The next one replaces it.
    fn progress(&self, line: &str);

    fn note(&self, line: &str);

    fn is_cancelled(&self) -> bool;

    fn warn(&self, line: &str) {
        self.note(&format!("warning: {line}"));
    }

    fn check_cancelled(&self) -> Result<()> {
        if self.is_cancelled() {
            bail!("it was interrupted; the same command goes on from here");
        }
        Ok(())
    }
}

/// `1.2 GB of 5.0 GB, 210.0 MB/s, 18.0s left`
pub fn rate_and_time_left(done: u64, total: u64, since: Instant) -> String {
    let millis = since.elapsed().as_millis().max(1);
    let rate = u64::try_from(u128::from(done) * 1000 / millis).unwrap_or(u64::MAX);
    let size = |bytes| ByteSize(bytes).display().si();
    let left = total.saturating_sub(done).checked_div(rate).map(|seconds| text::span(Duration::from_secs(seconds)));
    let left = left.map(|left| format!(", {left} left")).unwrap_or_default();
    format!("{} of {}, {}/s{left}", size(done), size(total), size(rate))
}

/// For work that nobody watches.
pub struct NoProgress<'a>(pub &'a AtomicBool);

impl ProgressSink for NoProgress<'_> {
    fn progress(&self, _: &str) {}

    fn note(&self, _: &str) {}

    fn is_cancelled(&self) -> bool {
        self.0.load(Ordering::Relaxed)
    }
}
