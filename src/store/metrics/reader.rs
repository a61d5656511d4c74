//! Reads the numbers of one log: from its stored segments as far as they go, and from the log itself after that.

use std::ops::RangeInclusive;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::OnRows;
use super::segment::Segment;
use crate::domain::framework::{self, Framework, Progress};
use crate::shim::log;
use crate::shim::log::ZEROS_GRACE;
use crate::sys::reading::{self, ReadError};
use crate::sys::{mounts, user};

/// The segment that is not full yet is stored at most this often.
const SAVE_INTERVAL: Duration = Duration::from_secs(10);

/// A log, and the place where its segments are kept.
#[derive(Clone)]
pub struct LogSource {
    pub framework: Arc<dyn Framework>,
    pub log: PathBuf,
    /// The log is a file of the user's, which another job may write to after this one.
    pub is_shared: bool,
    pub folder: PathBuf,
    pub node: usize,
}

/// A position in a log. Each call of [`Self::read`] goes on from there.
pub struct LogReader {
    source: LogSource,
    /// The segment that new rows go into, and its number. `None` before the first read.
    open: Option<(usize, Segment)>,
    /// Where in the log the stored form of that segment ends.
    saved_end: u64,
    saved_at: Option<Instant>,
    /// When zeros were first met on a network mount. They may be hiding lines, so nothing is stored from there on.
    zeros_since: Option<Instant>,
    believes_zeros: bool,
}

impl LogSource {
    fn path(&self, number: usize) -> PathBuf {
        self.folder.join(format!("node{}-{number:06}", self.node))
    }

    /// A failure is ignored, since it only makes the next reader parse more. Root stores nothing in another user's run.
    fn save(&self, number: usize, segment: &Segment) {
        let is_own = |folder: &Path| folder.metadata().is_ok_and(|folder| folder.uid() == user::uid());
        if self.folder.parent().is_some_and(is_own) {
            let _ = std::fs::DirBuilder::new().mode(0o700).create(&self.folder);
            let _ = segment.save(&self.path(number));
        }
    }

    /// Passes the stored rows to `each`, and returns the segment that the next row belongs in, with its number.
    fn load(&self, wanted: &RangeInclusive<u64>, each: OnRows<'_>) -> (usize, Segment) {
        let (mut number, mut empty) = (0, Segment::default());
        while let Some(stored) = Segment::load(&self.path(number), wanted)
            && stored.header.start == empty.header.start
        {
            each(&stored.rows, 0);
            if !stored.header.is_full {
                return (number, stored);
            }
            (number, empty) = (number + 1, stored.next());
        }
        (number, empty)
    }
}

impl LogReader {
    pub fn new(source: LogSource) -> Self {
        Self { source, open: None, saved_end: 0, saved_at: None, zeros_since: None, believes_zeros: false }
    }

    /// Another reader of the same log, at its start.
    pub fn rewound(&self) -> Self {
        Self::new(self.source.clone())
    }

    /// What the log has shown so far.
    pub fn progress(&self) -> Option<&Progress> {
        self.open.as_ref().map(|(_, segment)| &segment.header.progress)
    }

    /// How much of the log is left to read. It is 0 if that is unknown.
    pub fn unread_bytes(&self) -> u64 {
        let read = self.open.as_ref().map_or(0, |(_, segment)| segment.header.end);
        self.source.log.metadata().map_or(0, |log| log.len().saturating_sub(read))
    }

    /// Goes back to the last stored segment if this reader met zeros a while ago. This time they will be believed.
    pub fn retry_after_zeros(&mut self) {
        if self.zeros_since.is_some_and(|since| since.elapsed() > ZEROS_GRACE) {
            *self = Self { believes_zeros: true, ..self.rewound() };
        }
    }

    /// Passes the new rows to `each`, and stores what it had to parse. It may leave out rows that are not `wanted`.
    pub fn read(&mut self, has_exited: bool, wanted: &RangeInclusive<u64>, each: OnRows<'_>) -> Result<(), ReadError> {
        let Self { source, open, saved_end, saved_at, zeros_since, believes_zeros } = self;
        let (number, segment) = open.get_or_insert_with(|| {
            let (number, segment) = source.load(wanted, each);
            *saved_end = segment.header.end;
            (number, segment)
        });
        if segment.header.is_final {
            return Ok(());
        }
        let doubts_zeros = !std::mem::take(believes_zeros) && !mounts::is_local(&source.log);
        if doubts_zeros && log::is_blank_at(&source.log, segment.header.end) {
            zeros_since.get_or_insert_with(Instant::now);
        }

        let mut first_new_row = segment.rows.steps.len();
        let read = reading::read_with(&source.log, |path| {
            log::read_lines_with_ends(path, segment.header.end, has_exited, |line, end| {
                if doubts_zeros && line.contains('\0') {
                    zeros_since.get_or_insert_with(Instant::now);
                }
                add_line(&*source.framework, line, segment);
                segment.header.end = end;
                if segment.has_no_room() {
                    segment.header.is_full = true;
                    each(&segment.rows, std::mem::take(&mut first_new_row));
                    if zeros_since.is_none() {
                        source.save(*number, segment);
                    }
                    (*number, *segment, *saved_end) = (*number + 1, segment.next(), end);
                }
            })
        });
        each(&segment.rows, first_new_row);
        let Some(end) = read.known()? else { return Ok(()) };

        if zeros_since.is_none() {
            segment.header.end = end;
            segment.header.is_final = has_exited && source.is_shared;
            let is_due = has_exited || saved_at.is_none_or(|at| at.elapsed() >= SAVE_INTERVAL);
            if segment.header.is_final || (is_due && end != *saved_end) {
                source.save(*number, segment);
                (*saved_end, *saved_at) = (end, Some(Instant::now()));
            }
        }
        Ok(())
    }
}

fn add_line(framework: &dyn Framework, line: &str, Segment { header, rows }: &mut Segment) {
    let mut step_of_row = None;
    framework::read_numbers(framework, line, &mut header.progress, &mut |step, name, value| {
        if step_of_row.replace(step) != Some(step) {
            rows.steps.push(step);
        }
        rows.set(name, value);
    });
}
