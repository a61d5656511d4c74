//! Reads the job's output on every node, to follow its steps and losses.

use std::collections::BTreeSet;
use std::path::Path;
use std::time::Instant;

use super::Job;
use crate::domain::framework;
use crate::shim::log;
use crate::shim::log::ZEROS_GRACE;
use crate::shim::log_file::LogFile;
use crate::sys::reading::{self, ReadError};
use crate::sys::{disk, mounts};

/// How much of a log's end [`Job::skim_logs`] reads at first.
const SKIM_BYTES: u64 = 32 * 1024;
const LINES_PER_PROGRESS_CALL: u64 = 1024;

impl Job {
    /// Reads what is new in every node's log into the cursor, and calls `on_progress` as it goes.
    ///
    /// A last line without a newline is read only if the job `has_exited`.
    pub(super) fn read_logs(&mut self, has_exited: bool, on_progress: &dyn Fn()) -> Result<(), ReadError> {
        on_progress();
        self.check_for_zeros()?;
        for (node, offset) in self.nodes.iter().zip(&mut self.cursor.offsets) {
            // This works on copies, so that a read that fails half-way can be repeated from the same offset.
            let mut progress = self.cursor.progress.clone();
            let mut losses = self.cursor.losses.clone();
            let mut line_count = 0_u64;
            let read = reading::read_with(&node.output, |path| {
                log::read_lines(path, *offset, has_exited, |line| {
                    let previous_loss = progress.loss_line;
                    framework::read_line(&*self.framework, line, &mut progress);
                    losses.follow(previous_loss, progress.loss_line);
                    line_count += 1;
                    if line_count.is_multiple_of(LINES_PER_PROGRESS_CALL) {
                        on_progress();
                    }
                })
            });
            if let Some(end) = read.unless_transient()? {
                *offset = end;
                self.cursor.progress = progress;
                self.cursor.losses = losses;
            }
            on_progress();
        }
        Ok(())
    }

    /// Updates the cursor's progress, reading only as much of each log's end as it takes to find the latest step.
    pub fn skim_logs(&mut self) {
        for (node, offset) in self.nodes.iter().zip(&self.cursor.offsets) {
            let length = LogFile::open(&node.output).and_then(|log| log.length()).unwrap_or(0);
            let mut window = SKIM_BYTES;
            loop {
                let from = length.saturating_sub(window).max(*offset);
                let mut progress = self.cursor.progress.clone();
                let _ = log::read_lines(&node.output, from, false, |line| {
                    framework::read_line(&*self.framework, line, &mut progress)
                });
                if from == *offset || progress.step != self.cursor.progress.step {
                    self.cursor.progress = progress;
                    break;
                }
                window = window.saturating_mul(16);
            }
        }
    }

    /// The total size of the nodes' logs, and the free space on their disk. `None` if either cannot be read.
    pub fn log_size_and_free_space(&self) -> Option<(u64, u64)> {
        let logs: BTreeSet<&Path> = self.nodes.iter().map(|node| node.output.as_path()).collect();
        let size = logs.iter().map(|log| Some(log.metadata().ok()?.len())).sum::<Option<u64>>()?;
        let (free, _) = disk::free_space(logs.first()?).ok()??;
        Some((size, free))
    }

    /// Fails for up to [`ZEROS_GRACE`] while a log on a network mount reads as zeros or has shrunk. Reading on would
    /// skip the lines that the mount is not showing yet.
    fn check_for_zeros(&mut self) -> Result<(), ReadError> {
        let mut logs = self.nodes.iter().map(|node| &node.output).zip(&self.cursor.offsets);
        let blank = logs.find(|(path, offset)| !mounts::is_local(path) && log::is_blank_at(path, **offset));
        let Some((path, _)) = blank else {
            self.zeros_since = None;
            return Ok(());
        };
        if self.zeros_since.get_or_insert_with(Instant::now).elapsed() < ZEROS_GRACE {
            return Err(ReadError::implausible(path, "it reads as zeros, or is shorter than it was"));
        }
        Ok(())
    }
}
