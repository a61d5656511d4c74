//! The thread that writes the journal, the log, the cache and `active_training.txt`, so that a hung mount cannot stop
//! the event loop.
//!
//! Records that cannot be written yet form the backlog. A copy of the backlog is kept on this host's own disk, where
//! the next supervisor finds it if this one dies.

use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use super::logging::{LogContext, LogLine};
use crate::control::mount_monitor::MountMonitor;
use crate::domain::run::JournalEntry;
use crate::job::LogSink;
use crate::store::{Backlog, Cache, HostRun, Journal, Store, active_file};
use crate::sys::reading::ReadError;

/// How long the event loop waits for a write before it goes on.
const WRITE_TIMEOUT: Duration = Duration::from_secs(2);
const RETRY_INTERVAL: Duration = Duration::from_millis(500);
/// This work's name in the [`MountMonitor`].
const TASK: &str = "writing";

/// What one turn of the event loop wants written.
#[derive(Default)]
pub struct Batch {
    pub entries: Vec<JournalEntry>,
    /// The log's lines for those entries.
    pub log: Vec<LogLine>,
    /// The run and the attempt to name if a failed write has to be logged.
    pub log_context: LogContext,
    /// `None` leaves the cache as it is.
    pub cache: Option<Cache>,
    /// `None` leaves `active_training.txt` as it is.
    pub active_file: Option<ActiveFile>,
}

/// The state that `active_training.txt` should be in.
#[derive(Clone, PartialEq)]
pub enum ActiveFile {
    Text(String),
    Removed,
}

/// A handle to the thread. Its clones share one queue.
#[derive(Clone)]
pub struct Writer(Arc<Shared>);

struct Shared {
    queue: Mutex<Queue>,
    /// Notified when there is new work, when a write has been tried, and when the writer is closed.
    changed: Condvar,
    host: Option<HostRun>,
}

/// All that is waiting to be written.
#[derive(Default)]
struct Queue {
    backlog: Backlog,
    /// The backlog as it was last saved on this host's own disk.
    saved_backlog: Backlog,
    log: Vec<LogLine>,
    log_context: LogContext,
    cache: Option<Cache>,
    active_file: Option<ActiveFile>,
    /// How many batches have been submitted.
    submitted: u64,
    /// How many of those the thread has tried to write, with or without success.
    tried: u64,
    /// Why the last write to the journal failed, if it did.
    journal_failure: Option<ReadError>,
    is_closed: bool,
}

impl Writer {
    /// Starts the thread. `backlog` holds the records that an earlier supervisor could not write.
    pub fn start(
        store: Store,
        journal: Journal,
        backlog: Backlog,
        host: Option<HostRun>,
        mount_monitor: MountMonitor,
    ) -> Self {
        let saved_backlog = host.as_ref().and_then(HostRun::backlog).unwrap_or_default();
        let queue = Mutex::new(Queue { backlog, saved_backlog, ..Queue::default() });
        let writer = Self(Arc::new(Shared { queue, changed: Condvar::new(), host }));
        let handle = writer.clone();
        std::thread::spawn(move || {
            while let Some(queue) = writer.wait_for_work() {
                writer.write(queue, &store, &journal, &mount_monitor);
            }
        });
        handle
    }

    /// Queues the batch, and returns once it is written, or is known to be slow or to have failed.
    pub fn submit(&self, batch: Batch) {
        let mut queue = self.lock();
        let is_empty = batch.entries.is_empty() && batch.cache.is_none() && batch.active_file.is_none();
        queue.add(batch);
        if !is_empty {
            // If the thread is still busy with an earlier batch, it is already known to be slow.
            let timeout = if queue.tried == queue.submitted { WRITE_TIMEOUT } else { Duration::ZERO };
            queue.submitted += 1;
            self.0.changed.notify_all();
            let waited = self.0.changed.wait_timeout_while(queue, timeout, |queue| queue.tried < queue.submitted);
            queue = waited.unwrap_or_else(PoisonError::into_inner).0;
        }
        if !queue.is_backlog_saved()
            && let Some(host) = &self.0.host
            && host.save_backlog(&queue.backlog).is_ok()
        {
            queue.saved_backlog = queue.backlog.clone();
        }
    }

    /// Returns a function that logs a line in its caller's current span, without waiting for the line to be written.
    pub fn log_sink(&self) -> LogSink {
        let writer = self.clone();
        Arc::new(move |text| {
            writer.lock().log.push(LogLine::in_current_span(text));
            writer.0.changed.notify_all();
        })
    }

    /// Returns whether every record is in the journal, or the error if the last write failed.
    pub fn has_caught_up(&self) -> Result<bool, ReadError> {
        let queue = self.lock();
        match &queue.journal_failure {
            Some(failure) => Err(failure.clone()),
            None => Ok(queue.backlog.lines.is_empty()),
        }
    }

    /// Ends the thread. No write begins after this call.
    pub fn close(&self) {
        self.lock().is_closed = true;
        self.0.changed.notify_all();
    }

    /// Waits until there is something to write or to retry. Returns `None` once the writer is closed.
    fn wait_for_work(&self) -> Option<MutexGuard<'_, Queue>> {
        let is_idle = |queue: &mut Queue| queue.tried == queue.submitted && queue.log.is_empty() && !queue.is_closed;
        let queue = self.lock();
        let needs_retry = !queue.backlog.lines.is_empty() || queue.active_file.is_some();
        let queue = if needs_retry {
            self.0.changed.wait_timeout_while(queue, RETRY_INTERVAL, is_idle).unwrap_or_else(PoisonError::into_inner).0
        } else {
            self.0.changed.wait_while(queue, is_idle).unwrap_or_else(PoisonError::into_inner)
        };
        if queue.is_closed { None } else { Some(queue) }
    }

    /// Tries once to write all that is in the queue. The queue is unlocked during the writes.
    fn write(&self, mut queue: MutexGuard<'_, Queue>, store: &Store, journal: &Journal, mount_monitor: &MountMonitor) {
        let submitted = queue.submitted;
        let backlog = queue.backlog.clone();
        let log = std::mem::take(&mut queue.log);
        let log_context = queue.log_context.clone();
        let cache = queue.cache.take();
        let active_file = queue.active_file.take();
        drop(queue);

        mount_monitor.begin(TASK, journal.path());
        let journal_length = if backlog.lines.is_empty() { Ok(backlog.offset) } else { journal.append(&backlog) };
        let journal_problem = self.record_journal_result(&backlog, &journal_length);
        if let (Some(mut cache), Ok(length)) = (cache, &journal_length) {
            cache.journal_length = *length;
            // A stale cache only makes `status` read more.
            let _ = cache.save(store);
        }
        let active_file_problem = active_file.and_then(|wanted| self.update_active_file(store, wanted));
        for line in log {
            line.write();
        }
        for text in [journal_problem, active_file_problem].into_iter().flatten() {
            LogLine { span: log_context.span(), text }.write();
        }
        mount_monitor.end(TASK, journal_length.as_ref().err());
        self.lock().tried = submitted;
        self.0.changed.notify_all();
    }

    /// Takes the records that were written off the backlog. If the write failed and the previous one had not, it
    /// returns a message for the log.
    fn record_journal_result(&self, written: &Backlog, journal_length: &Result<u64, ReadError>) -> Option<String> {
        let mut queue = self.lock();
        match journal_length {
            Ok(length) => {
                queue.backlog.lines.drain(..written.lines.len());
                queue.backlog.offset = *length;
                queue.journal_failure = None;
                None
            }
            Err(failure) => {
                if queue.journal_failure.replace(failure.clone()).is_some() {
                    return None;
                }
                let why = &failure.why;
                Some(format!("cannot write the journal: {why}. The job can still be stopped, but not launched"))
            }
        }
    }

    /// Writes or removes `active_training.txt`. A transient failure is retried later. For any other failure it returns
    /// a message for the log.
    fn update_active_file(&self, store: &Store, wanted: ActiveFile) -> Option<String> {
        let text = match &wanted {
            ActiveFile::Text(text) => Some(text.as_str()),
            ActiveFile::Removed => None,
        };
        let error = active_file::publish(store, text).err()?;
        let failure = ReadError::new(&active_file::path(store), &error);
        if failure.is_transient {
            // A newer update that has been queued in the meantime takes precedence.
            self.lock().active_file.get_or_insert(wanted);
            return None;
        }
        Some(format!("cannot update {}: {error}", failure.path.display()))
    }

    fn lock(&self) -> MutexGuard<'_, Queue> {
        self.0.queue.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Queue {
    fn add(&mut self, batch: Batch) {
        self.log_context = batch.log_context;
        self.log.extend(batch.log);
        for entry in &batch.entries {
            if let Err(error) = self.backlog.push(entry) {
                let text = format!("cannot journal {entry:?}: {error}");
                self.log.push(LogLine { span: self.log_context.span(), text });
            }
        }
        if batch.cache.is_some() {
            self.cache = batch.cache;
        }
        if batch.active_file.is_some() {
            self.active_file = batch.active_file;
        }
    }

    /// Whether the copy on this host's own disk holds the same records as the backlog.
    fn is_backlog_saved(&self) -> bool {
        let are_both_empty = self.saved_backlog.lines.is_empty() && self.backlog.lines.is_empty();
        are_both_empty || self.saved_backlog == self.backlog
    }
}
