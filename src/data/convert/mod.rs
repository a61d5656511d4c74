//! Files of text to indexed datasets, on all cores.
//!
//! Every worker does every stage in turn: it reads a batch from the oldest job whose reader is free, tokenizes it, and
//! hands it to that job's sink, which writes batches in their order. So the bytes do not depend on who did what.

mod encode;
mod sample;
mod sink;

use std::collections::{BTreeMap, VecDeque};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use super::Tokenizer;
use super::indexed::{Dtype, Written};
use super::rows::{Batch, Reader};
use crate::progress_sink::{self, ProgressSink};
use crate::sys::{parallel, process};
pub use sample::check_inputs_and_room;
use sink::Sink;

/// More readers than this outrun any storage, and each job holds files open.
const MOST_JOBS_AT_ONCE: usize = 16;
/// The tokenizer keeps a cache of words for each thread, which only the thread's end frees.
const BATCHES_IN_A_SHIFT: usize = 64;

/// Files whose documents go, in order, into one dataset for each text column and category.
pub struct Conversion {
    pub files: Vec<PathBuf>,
    pub text_columns: Vec<String>,
    pub category_column: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Output {
    pub column: usize,
    pub category: Option<String>,
}

pub struct Settings<'a> {
    pub tokenizer: &'a Tokenizer,
    pub dtype: Dtype,
    pub with_template: bool,
    pub eod: Option<u32>,
    pub skip_bad_rows: bool,
    /// How the user asks for that.
    pub skip_option: &'static str,
    pub workers: Option<usize>,
    /// On the file system where the datasets will lie.
    pub staging: &'a Path,
    pub with_digest: bool,
}

pub struct Converted {
    pub outputs: BTreeMap<Output, Written>,
    pub skipped_rows: u64,
    pub first_skipped: Option<String>,
}

impl Conversion {
    fn columns(&self) -> Vec<String> {
        self.text_columns.iter().chain(&self.category_column).cloned().collect()
    }
}

/// `publish` gets each job's index and datasets as soon as it is done.
pub fn convert(
    jobs: &[Conversion],
    settings: &Settings<'_>,
    sink: &dyn ProgressSink,
    publish: &(dyn Fn(usize, Converted) -> Result<()> + Sync),
) -> Result<()> {
    let workers = settings.workers.unwrap_or_else(parallel::cores).clamp(1, 1024);
    let total = check_inputs_and_room(jobs, settings, false)?;
    let queue = Mutex::new(Queue { free: VecDeque::new(), reading: 0, next_job: 0, unwritten: 0, error: None });
    let (done, began) = (AtomicU64::new(0), Instant::now());
    let pool = Pool { jobs, settings, sink, publish, workers, queue, changed: Condvar::new(), total, done, began };
    process::with_many_open_files(|| parallel::map(&vec![(); workers], workers, || (), |(), ()| pool.work()));
    locked(&pool.queue).error.take().map_or(Ok(()), Err)
}

fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

struct Pool<'a> {
    jobs: &'a [Conversion],
    settings: &'a Settings<'a>,
    sink: &'a dyn ProgressSink,
    publish: &'a (dyn Fn(usize, Converted) -> Result<()> + Sync),
    workers: usize,
    queue: Mutex<Queue>,
    changed: Condvar,
    total: u64,
    done: AtomicU64,
    began: Instant,
}

struct Queue {
    /// Jobs that have more to read and nobody reading, oldest first.
    free: VecDeque<Source>,
    reading: usize,
    next_job: usize,
    /// Batches in memory, which pile up behind one that takes long.
    unwritten: usize,
    error: Option<anyhow::Error>,
}

struct Source {
    job: usize,
    file: usize,
    reader: Option<Reader>,
    batches: u64,
    sink: Arc<Mutex<Option<Sink>>>,
}

impl Source {
    fn next(&mut self, job: &Conversion) -> Result<Option<Batch>> {
        while let Some(file) = job.files.get(self.file) {
            let mut reader = self.reader.take().map_or_else(|| Reader::open(file, &job.columns()), Ok)?;
            if let Some(batch) = reader.next(file)? {
                self.reader = Some(reader);
                return Ok(Some(batch));
            }
            self.file += 1;
        }
        Ok(None)
    }
}

impl Pool<'_> {
    fn work(&self) {
        while parallel::on_a_new_thread(|| self.one_shift()) {}
    }

    /// Returns whether there may be more to do.
    fn one_shift(&self) -> bool {
        for _ in 0..BATCHES_IN_A_SHIFT {
            let Some(source) = self.take_a_source() else { return false };
            let written = self.sink.check_cancelled().and_then(|()| {
                // The other workers would wait for its batch for ever.
                process::without_panic(|| self.one_batch(source)).context("the tokenizer broke down on some text")?
            });
            let mut queue = locked(&self.queue);
            match written {
                Ok(batches) => queue.unwritten -= batches,
                Err(error) => drop(queue.error.get_or_insert(error)),
            }
            self.changed.notify_all();
        }
        true
    }

    fn take_a_source(&self) -> Option<Source> {
        let mut queue = locked(&self.queue);
        loop {
            let has_more_jobs = queue.next_job < self.jobs.len();
            if queue.error.is_some() || !has_more_jobs && queue.reading == 0 && queue.free.is_empty() {
                return None;
            }
            // As few jobs at once as keep the workers busy, since a kill loses those that are open.
            if queue.free.is_empty() && has_more_jobs && queue.reading < self.workers.div_ceil(2).min(MOST_JOBS_AT_ONCE)
            {
                let source = Source {
                    job: queue.next_job,
                    file: 0,
                    reader: None,
                    batches: 0,
                    sink: Arc::new(Mutex::new(Some(Sink::default()))),
                };
                queue.free.push_back(source);
                queue.next_job += 1;
            }
            if queue.unwritten < 4 * self.workers
                && let Some(source) = queue.free.pop_front()
            {
                (queue.reading, queue.unwritten) = (queue.reading + 1, queue.unwritten + 1);
                return Some(source);
            }
            queue = self.changed.wait_timeout(queue, Duration::from_secs(1)).unwrap_or_else(PoisonError::into_inner).0;
        }
    }

    /// Returns how many batches it wrote, its own or others' that had waited for it.
    fn one_batch(&self, mut source: Source) -> Result<usize> {
        let (index, job) = (source.job, &self.jobs[source.job]);
        let batch = source.next(job)?;
        let (number, file, sink) = (source.batches, source.file, source.sink.clone());
        source.batches += 1;
        let mut queue = locked(&self.queue);
        queue.reading -= 1;
        if batch.is_some() {
            let place = queue.free.partition_point(|other| other.job < index);
            queue.free.insert(place, source);
        }
        drop(queue);
        self.changed.notify_all();

        let encoded = batch.as_ref().map(|batch| (file, encode::encode(batch, &job.files[file], job, self.settings)));
        let mut sink = locked(&sink);
        let written = sink.as_mut().map_or(Ok(0), |sink| sink.take_in(number, encoded, job, self.settings))?;
        let whole = sink.take_if(|sink| sink.is_whole());
        drop(sink);
        whole.map_or(Ok(()), |sink| (self.publish)(index, sink.finish(self.settings)?))?;

        let bytes = batch.map_or(0, |batch| batch.bytes);
        let done = self.done.fetch_add(bytes, Ordering::Relaxed) + bytes;
        self.sink.progress(&format!("tokenizing: {}", progress_sink::rate_and_time_left(done, self.total, self.began)));
        Ok(written)
    }
}
