//! Writes the shim's events file. An event that cannot be written is kept in memory until the mount is available again.

use std::fs::{File, OpenOptions};
use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use crate::protocol::{self, ShimEvent};

const RETRY_INTERVAL: Duration = Duration::from_millis(200);
/// How long a container's shim tries to write its last event. This is short because a container's mount may never
/// recover, and because the container engine records the exit status too.
const CLOSE_TIMEOUT_IN_CONTAINER: Duration = Duration::from_secs(10);
/// How long any other shim tries to write its last event, which is the only record of the exit status.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(24 * 3600);

/// Appends events to the events file, in order.
pub struct EventWriter {
    path: PathBuf,
    /// The open file. It is closed after a failed write, because the handle may have gone stale.
    file: Option<File>,
    /// The lines that have not been written yet.
    unwritten: String,
}

#[derive(Clone, Copy, PartialEq)]
enum Durability {
    Buffered,
    Synced,
}

impl EventWriter {
    /// Opens the file and writes the format event. It fails if that write does, so that no job starts without a record.
    pub fn open(folder: &Path) -> io::Result<Self> {
        let unwritten = format!("{}\n", ShimEvent::Format(protocol::FORMAT));
        let mut events = Self { path: folder.join(protocol::SHIM_EVENTS), file: None, unwritten };
        events.write(Durability::Buffered)?;
        Ok(events)
    }

    /// Writes an event, or keeps it for later if the write fails. A failed write must not end the shim of a running
    /// job.
    pub fn record(&mut self, event: &ShimEvent) {
        self.unwritten += &format!("{event}\n");
        self.retry_unwritten();
    }

    /// Tries again to write the events that are still waiting.
    pub fn retry_unwritten(&mut self) {
        if !self.unwritten.is_empty() {
            let _ = self.write(Durability::Buffered);
        }
    }

    /// Writes the last event durably, and retries during an outage until the timeout.
    pub fn close_with(&mut self, event: &ShimEvent) {
        self.unwritten += &format!("{event}\n");
        let timeout = if std::process::id() == 1 { CLOSE_TIMEOUT_IN_CONTAINER } else { CLOSE_TIMEOUT };
        let started = Instant::now();
        while let Err(error) = self.write(Durability::Synced) {
            // A full disk is not waited for, because it must not keep a stop from finishing.
            if matches!(error.kind(), ErrorKind::StorageFull | ErrorKind::QuotaExceeded) || started.elapsed() > timeout
            {
                let _ = writeln!(io::stderr(), "trainctl-shim: cannot record `{event}`: {error}");
                return;
            }
            std::thread::sleep(RETRY_INTERVAL);
        }
    }

    fn write(&mut self, durability: Durability) -> io::Result<()> {
        let mut file = match self.file.take() {
            Some(file) => file,
            None => OpenOptions::new().append(true).open(&self.path)?,
        };
        let mut result = file.write_all(self.unwritten.as_bytes());
        if result.is_ok() && durability == Durability::Synced {
            result = file.sync_data();
        }
        if let Err(error) = result {
            // Part of a line may have reached the file. The next write ends that line so that readers skip it.
            if !self.unwritten.starts_with(protocol::TORN) {
                self.unwritten.insert_str(0, protocol::TORN);
            }
            return Err(error);
        }
        self.unwritten.clear();
        self.file = Some(file);
        Ok(())
    }
}
