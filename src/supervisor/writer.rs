//! The thread that writes the journal, the log and the files derived from them, so that a hung mount cannot stop the
//! event loop.

use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use crate::control::mount_monitor::MountMonitor;
use crate::domain::run::JournalEntry;
use crate::store::{Backlog, Cache, HostRun, Journal, Store, active_file};
use crate::sys::reading::Unknown;
use crate::text;

/// How long the event loop waits for a write. After that it goes on, and the records wait on this host's own disk.
const WRITES_WITHIN: Duration = Duration::from_secs(2);
const RETRY: Duration = Duration::from_millis(500);
const TASK: &str = "writing";

/// What one turn of the event loop wants written.
#[derive(Default)]
pub struct Batch {
    pub entries: Vec<JournalEntry>,
    pub cache: Option<Cache>,
    /// The text of `active_training.txt`, or `None` inside to remove it.
    pub active_file: Option<Option<String>>,
}

#[derive(Clone)]
pub struct Writer(Arc<Shared>);

struct Shared {
    queue: Mutex<Queue>,
    changed: Condvar,
    host: Option<HostRun>,
}

#[derive(Default)]
struct Queue {
    backlog: Backlog,
    /// The backlog as the host has it.
    saved_backlog: Backlog,
    log: Vec<String>,
    cache: Option<Cache>,
    active_file: Option<Option<String>>,
    /// Batches that have been handed in, and those that the thread has had a try at.
    submitted: u64,
    tried: u64,
    journal_failure: Option<Unknown>,
    is_closed: bool,
}

impl Writer {
    pub fn start(
        store: Store,
        journal: Journal,
        backlog: Backlog,
        host: Option<HostRun>,
        health: MountMonitor,
    ) -> Self {
        let saved_backlog = host.as_ref().and_then(HostRun::backlog).unwrap_or_default();
        let queue = Mutex::new(Queue { backlog, saved_backlog, ..Queue::default() });
        let writer = Self(Arc::new(Shared { queue, changed: Condvar::new(), host }));
        let own = writer.clone();
        std::thread::spawn(move || while own.write_once(&store, &journal, &health) {});
        writer
    }

    /// Returns once the batch is written, or is known to be slow or to have failed.
    pub fn submit(&self, batch: Batch) {
        let mut queue = self.queue();
        let is_empty = batch.entries.is_empty() && batch.cache.is_none() && batch.active_file.is_none();
        for entry in &batch.entries {
            queue.log.extend(entry.record.describe());
            if let Err(error) = queue.backlog.push(entry) {
                queue.log.push(format!("cannot journal {entry:?}: {error}"));
            }
        }
        queue.cache = batch.cache.or(queue.cache.take());
        queue.active_file = batch.active_file.or(queue.active_file.take());
        if !is_empty {
            let patience = if queue.tried == queue.submitted { WRITES_WITHIN } else { Duration::ZERO };
            queue.submitted += 1;
            self.0.changed.notify_all();
            let waited = self.0.changed.wait_timeout_while(queue, patience, |queue| queue.tried < queue.submitted);
            queue = waited.unwrap_or_else(PoisonError::into_inner).0;
        }
        let is_saved = queue.saved_backlog == queue.backlog
            || queue.saved_backlog.lines.is_empty() && queue.backlog.lines.is_empty();
        if !is_saved && self.0.host.as_ref().is_some_and(|host| host.save_backlog(&queue.backlog).is_ok()) {
            queue.saved_backlog = queue.backlog.clone();
        }
    }

    /// Whether every record is in the journal. An error is that of the last try.
    pub fn has_caught_up(&self) -> Result<bool, Unknown> {
        let queue = self.queue();
        queue.journal_failure.clone().map_or(Ok(queue.backlog.lines.is_empty()), Err)
    }

    /// No write begins after this.
    pub fn close(&self) {
        self.queue().is_closed = true;
        self.0.changed.notify_all();
    }

    /// Waits for work, and does it. Returns false once the writer is closed.
    fn write_once(&self, store: &Store, journal: &Journal, health: &MountMonitor) -> bool {
        let is_idle = |queue: &mut Queue| queue.tried == queue.submitted && !queue.is_closed;
        let queue = self.queue();
        let mut queue = if queue.backlog.lines.is_empty() && queue.active_file.is_none() {
            self.0.changed.wait_while(queue, is_idle).unwrap_or_else(PoisonError::into_inner)
        } else {
            self.0.changed.wait_timeout_while(queue, RETRY, is_idle).unwrap_or_else(PoisonError::into_inner).0
        };
        if queue.is_closed {
            return false;
        }
        let (batch, backlog, mut log) = (queue.submitted, queue.backlog.clone(), std::mem::take(&mut queue.log));
        let (cache, active) = (queue.cache.take(), queue.active_file.take());
        drop(queue);

        health.begin(TASK, journal.path());
        let end = if backlog.lines.is_empty() { Ok(backlog.offset) } else { journal.append(&backlog) };
        log.extend(self.note_the_journal(&backlog, &end));
        if let (Some(mut cache), Ok(end)) = (cache, &end) {
            cache.journal_length = *end;
            // A stale cache only makes `status` read more.
            let _ = cache.save(store);
        }
        if let Some((text, Err(error))) =
            active.as_ref().map(|text| (text, active_file::publish(store, text.as_deref())))
        {
            let unknown = Unknown::new(&active_file::path(store), &error);
            match unknown.is_transient {
                true => drop(self.queue().active_file.get_or_insert_with(|| text.clone())),
                false => log.push(format!("cannot update {}: {error}", unknown.path.display())),
            }
        }
        log.iter().for_each(|line| tracing::info!("{}", text::printable(line)));
        health.end(TASK, end.as_ref().err());
        self.queue().tried = batch;
        self.0.changed.notify_all();
        true
    }

    /// Takes what was `written` off the backlog. Returns a line for the log, at the first of a row of failures.
    fn note_the_journal(&self, written: &Backlog, end: &Result<u64, Unknown>) -> Option<String> {
        let mut queue = self.queue();
        if let Ok(end) = end {
            queue.backlog.lines.drain(..written.lines.len());
            queue.backlog.offset = *end;
        }
        let was_failing = std::mem::replace(&mut queue.journal_failure, end.clone().err()).is_some();
        let why = &end.as_ref().err().filter(|_| !was_failing)?.why;
        Some(format!("cannot write the journal: {why}. A stop still works; a launch does not"))
    }

    fn queue(&self) -> MutexGuard<'_, Queue> {
        self.0.queue.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
