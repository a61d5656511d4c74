//! The interface through which long work, such as tokenizing or hashing, reports progress and learns that it has been
//! cancelled.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use bytesize::ByteSize;

use crate::text;

/// Receives the messages of a long operation, and says whether the operation should stop.
pub trait ProgressSink: Sync {
    /// Shows a status line, which replaces the previous one.
    fn progress(&self, line: &str);

    /// Shows a message that stays visible.
    fn note(&self, line: &str);

    /// Whether the operation should stop, for example because the user pressed Ctrl-C.
    fn is_cancelled(&self) -> bool;

    fn warn(&self, line: &str) {
        self.note(&format!("warning: {line}"));
    }

    /// Returns an error if the operation has been cancelled, so that a loop can stop with `?`.
    fn check_cancelled(&self) -> Result<()> {
        if self.is_cancelled() {
            bail!("it was interrupted; run the same command again to continue");
        }
        Ok(())
    }
}

/// Formats the progress of a transfer that began at `since`: `1.2 GB of 5.0 GB, 210.0 MB/s, 18.0s left`.
pub fn rate_and_time_left(done: u64, total: u64, since: Instant) -> String {
    let millis = since.elapsed().as_millis().max(1);
    let bytes_per_second = u64::try_from(u128::from(done) * 1000 / millis).unwrap_or(u64::MAX);
    let size = |bytes| ByteSize(bytes).display().si();
    let mut line = format!("{} of {}, {}/s", size(done), size(total), size(bytes_per_second));
    if let Some(seconds_left) = total.saturating_sub(done).checked_div(bytes_per_second) {
        line += &format!(", {} left", text::format_duration(Duration::from_secs(seconds_left)));
    }
    line
}

/// A sink that discards every message. Setting the flag cancels the operation.
pub struct NoProgress<'a>(pub &'a AtomicBool);

impl ProgressSink for NoProgress<'_> {
    fn progress(&self, _: &str) {}

    fn note(&self, _: &str) {}

    fn is_cancelled(&self) -> bool {
        self.0.load(Ordering::Relaxed)
    }
}
