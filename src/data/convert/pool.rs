//! The worker threads that tokenize, and the queue from which they take their work.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use super::encode::encode;
use super::ordered_writer::{OrderedWriter, WriterInput};
use super::precheck::{Sampling, precheck};
use super::{Conversion, ConvertOptions, Converted};
use crate::data::rows::{Batch, RowReader};
use crate::progress_sink::{self, ProgressSink};
use crate::sys::{parallel, process};

const MAX_WORKERS: usize = 1024;
/// More readers than this outrun any storage, and each open conversion holds files open.
const MAX_READERS: usize = 16;
/// Batches pile up in memory behind a slow one. Reading pauses when there are this many for each worker.
const MAX_UNWRITTEN_PER_WORKER: usize = 4;

/// Runs all the conversions, and stops at the first error. It calls `publish` with each conversion's index and result
/// as soon as that conversion is done.
pub fn convert(
    conversions: &[Conversion],
    options: &ConvertOptions<'_>,
    sink: &dyn ProgressSink,
    publish: &(dyn Fn(usize, Converted) -> Result<()> + Sync),
) -> Result<()> {
    let workers = options.workers.unwrap_or_else(parallel::cores).clamp(1, MAX_WORKERS);
    let total_bytes = precheck(conversions, options, Sampling::IfSpaceIsTight)?;
    let pool = Pool {
        conversions,
        options,
        sink,
        publish,
        workers,
        queue: Mutex::default(),
        queue_changed: Condvar::new(),
        total_bytes,
        done_bytes: AtomicU64::new(0),
        began: Instant::now(),
    };
    let work = |(): &mut (), (): &()| parallel::on_a_new_thread(|| pool.work());
    process::with_many_open_files(|| parallel::map(&vec![(); workers], workers, || (), work));
    locked(&pool.queue).error.take().map_or(Ok(()), Err)
}

fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The state that all workers share.
struct Pool<'a> {
    conversions: &'a [Conversion],
    options: &'a ConvertOptions<'a>,
    sink: &'a dyn ProgressSink,
    publish: &'a (dyn Fn(usize, Converted) -> Result<()> + Sync),
    workers: usize,
    queue: Mutex<Queue>,
    queue_changed: Condvar,
    /// The size of all input files.
    total_bytes: u64,
    done_bytes: AtomicU64,
    began: Instant,
}

#[derive(Default)]
struct Queue {
    /// The open conversions that no worker is reading right now, oldest first.
    idle: VecDeque<OpenConversion>,
    /// How many workers are reading a batch.
    readers: usize,
    /// The index of the first conversion that has not been opened.
    next_conversion: usize,
    /// How many batches have been started but not yet written.
    unwritten: usize,
    /// The first error, which stops all workers.
    error: Option<anyhow::Error>,
}

/// A conversion that has been started and has not been read to its end. One worker holds it at a time.
struct OpenConversion {
    index: usize,
    /// The index of the file that `reader` reads.
    file: usize,
    reader: Option<RowReader>,
    batches_read: u64,
    /// The worker that writes the last batch takes the writer out, to finish the datasets.
    writer: Arc<Mutex<Option<OrderedWriter>>>,
}

impl OpenConversion {
    fn new(index: usize) -> Self {
        let writer = Arc::new(Mutex::new(Some(OrderedWriter::default())));
        Self { index, file: 0, reader: None, batches_read: 0, writer }
    }

    /// Reads the next batch, moving on to the next file as needed. Returns `None` after the last file.
    fn read_batch(&mut self, conversion: &Conversion) -> Result<Option<Batch>> {
        while let Some(file) = conversion.files.get(self.file) {
            let mut reader = match self.reader.take() {
                Some(reader) => reader,
                None => conversion.open(file)?,
            };
            if let Some(batch) = reader.next_batch(file)? {
                self.reader = Some(reader);
                return Ok(Some(batch));
            }
            self.file += 1;
        }
        Ok(None)
    }
}

impl Pool<'_> {
    /// Processes batches until none is left.
    ///
    /// The tokenizer keeps a cache of words for each thread, which takes up to about 130 MB and makes it a quarter
    /// faster. Only the end of the thread frees it.
    fn work(&self) {
        while let Some(open) = self.wait_for_work() {
            let written = self.sink.check_cancelled().and_then(|()| {
                // A panic must become an error, or the other workers would wait forever for this batch.
                process::catch_panic(|| self.process_batch(open)).context("the tokenizer crashed on some text")?
            });
            let mut queue = locked(&self.queue);
            match written {
                Ok(batches) => queue.unwritten -= batches,
                Err(error) if queue.error.is_none() => queue.error = Some(error),
                Err(_) => {}
            }
            self.queue_changed.notify_all();
        }
    }

    /// Waits for a conversion to read from. Returns `None` when everything has been read, or a worker has failed.
    fn wait_for_work(&self) -> Option<OpenConversion> {
        let max_readers = self.workers.div_ceil(2).min(MAX_READERS);
        let mut queue = locked(&self.queue);
        loop {
            let has_unopened = queue.next_conversion < self.conversions.len();
            let is_all_read = !has_unopened && queue.readers == 0 && queue.idle.is_empty();
            if queue.error.is_some() || is_all_read {
                return None;
            }
            // Open only as many conversions as keep the workers busy, because the open ones are lost in a kill.
            if queue.idle.is_empty() && has_unopened && queue.readers < max_readers {
                let open = OpenConversion::new(queue.next_conversion);
                queue.idle.push_back(open);
                queue.next_conversion += 1;
            }
            if queue.unwritten < MAX_UNWRITTEN_PER_WORKER * self.workers
                && let Some(open) = queue.idle.pop_front()
            {
                queue.readers += 1;
                queue.unwritten += 1;
                return Some(open);
            }
            let waited = self.queue_changed.wait_timeout(queue, Duration::from_secs(1));
            queue = waited.unwrap_or_else(PoisonError::into_inner).0;
        }
    }

    /// Records that this worker has finished reading. `unfinished` goes back in the queue, for another worker to read.
    fn finish_reading(&self, unfinished: Option<OpenConversion>) {
        let mut queue = locked(&self.queue);
        queue.readers -= 1;
        if let Some(open) = unfinished {
            let position = queue.idle.partition_point(|other| other.index < open.index);
            queue.idle.insert(position, open);
        }
        drop(queue);
        self.queue_changed.notify_all();
    }

    /// Reads, tokenizes and submits one batch. Returns how many batches were written as a result, which is none if an
    /// earlier batch is still missing, and several if later ones were waiting for this one.
    fn process_batch(&self, mut open: OpenConversion) -> Result<usize> {
        let index = open.index;
        let conversion = &self.conversions[index];
        let batch = open.read_batch(conversion)?;
        let batch_number = open.batches_read;
        let file = open.file;
        let writer = Arc::clone(&open.writer);
        open.batches_read += 1;
        self.finish_reading(batch.is_some().then_some(open));

        let input = match &batch {
            Some(batch) => {
                WriterInput::Batch { file, encoded: encode(batch, &conversion.files[file], conversion, self.options)? }
            }
            None => WriterInput::End,
        };
        let mut writer = locked(&writer);
        let written = match writer.as_mut() {
            Some(writer) => writer.submit(batch_number, input, conversion, self.options)?,
            None => 0,
        };
        let complete = writer.take_if(|writer| writer.is_complete());
        drop(writer);
        if let Some(writer) = complete {
            (self.publish)(index, writer.finish(self.options)?)?;
        }

        let bytes = batch.map_or(0, |batch| batch.bytes);
        let done = self.done_bytes.fetch_add(bytes, Ordering::Relaxed) + bytes;
        let rate = progress_sink::rate_and_time_left(done, self.total_bytes, self.began);
        self.sink.progress(&format!("tokenizing: {rate}"));
        Ok(written)
    }
}
