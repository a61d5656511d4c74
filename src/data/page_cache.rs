//! Loads files into the page cache before a launch, on several threads and within a memory budget, and then measures
//! how much of them is cached.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Instant;

use anyhow::Result;
use serde::Deserialize;

use super::user_paths;
use crate::progress_sink::{self, ProgressSink};
use crate::sys::reading::ReadError;
use crate::sys::{mounts, pages, parallel};

/// How much of a file one thread reads at a time.
const CHUNK_BYTES: u64 = 32 << 20;
/// This is sized to keep the queue of a disk or a file server full, so it does not depend on the number of cores.
const THREADS: usize = 8;

/// The result of warming the page cache, in bytes. `prelaunch/page_cache.py` reports the same fields from other hosts.
#[derive(Deserialize)]
pub struct WarmResult {
    /// The total size of the files.
    pub bytes: u64,
    /// How much was in the cache once everything had been read. It includes `unmeasured`.
    pub resident: u64,
    /// How much was read from files whose cached pages the kernel does not report to this user.
    pub unmeasured: u64,
    /// The limit on how much to read.
    pub budget: u64,
    /// The deadline passed before everything within the budget had been read.
    #[serde(default)]
    pub timed_out: bool,
}

/// A range of bytes in a file.
struct Chunk<'a> {
    file: &'a Path,
    start: u64,
    length: u64,
    /// A chunk beyond the budget is measured but not read.
    is_within_budget: bool,
}

/// Whether `file` is a dataset's `.idx`, or a `.npy` file of Megatron's index cache.
pub fn is_index_file(file: &Path) -> bool {
    file.extension().is_some_and(|extension| extension == "idx" || extension == "npy")
}

/// Whether warming `file` is pointless, because the job would drop its cached pages before using them.
pub fn is_pointless_to_warm(file: &Path) -> bool {
    is_index_file(file)
        && mounts::of(&user_paths::real_path(file)).is_some_and(|mount| drops_pages_on_read(&mount.fs_type))
}

/// Whether a plain read makes this file system drop a file's cached pages. That affects index files, because Megatron
/// reads their header before it maps the rest.
fn drops_pages_on_read(fs_type: &str) -> bool {
    fs_type == "beegfs"
}

/// Reads `files` into the page cache, in order, until `budget` bytes are read or `deadline` passes. The default budget
/// is half of the available memory, which leaves the other half to the job.
pub fn warm(files: &[PathBuf], budget: Option<u64>, deadline: Instant, sink: &dyn ProgressSink) -> Result<WarmResult> {
    let budget = budget.unwrap_or_else(|| pages::available_memory() / 2);
    let (chunks, bytes) = split_into_chunks(files, budget)?;
    let bytes_to_read = bytes.min(budget);
    let bytes_done = AtomicU64::new(0);
    let began = Instant::now();
    let load = |(): &mut (), chunk: &Chunk<'_>| {
        if !chunk.is_within_budget || Instant::now() >= deadline || sink.is_cancelled() {
            return Ok(0);
        }
        let loaded = chunk.load()?;
        let done = bytes_done.fetch_add(chunk.length, Ordering::Relaxed) + chunk.length;
        sink.progress(&format!("reading ahead: {}", progress_sink::rate_and_time_left(done, bytes_to_read, began)));
        anyhow::Ok(loaded)
    };
    let loaded = parallel::map(&chunks, THREADS, || (), load).into_iter().collect::<Result<Vec<u64>>>()?;
    sink.check_cancelled()?;

    // Measure only after all the reading, because a later chunk may have evicted an earlier one.
    let measure =
        |(): &mut (), chunk: &Chunk<'_>| chunk.with_file(|file| pages::resident(file, chunk.start, chunk.length));
    let mut resident = 0;
    let mut unmeasured = 0;
    for (measured, loaded) in parallel::map(&chunks, THREADS, || (), measure).into_iter().zip(loaded) {
        if let Some(measured) = measured? {
            resident += measured;
        } else {
            resident += loaded;
            unmeasured += loaded;
        }
    }
    Ok(WarmResult { bytes, resident, unmeasured, budget, timed_out: bytes_done.into_inner() < bytes_to_read })
}

/// Divides the files into chunks, and returns those with the files' total size.
fn split_into_chunks(files: &[PathBuf], budget: u64) -> Result<(Vec<Chunk<'_>>, u64)> {
    let mut chunks = Vec::new();
    let mut total = 0;
    for file in files {
        let size = file.metadata().map_err(|error| ReadError::new(&user_paths::real_path(file), &error))?.len();
        let budget_end = size.min(budget.saturating_sub(total));
        // Measuring has to start at a page boundary.
        let rest_start = budget_end.next_multiple_of(pages::page_size()).min(size);
        for (mut start, end, is_within_budget) in [(0, budget_end, true), (rest_start, size, false)] {
            while start < end {
                let length = CHUNK_BYTES.min(end - start);
                chunks.push(Chunk { file, start, length, is_within_budget });
                start += length;
            }
        }
        total += size;
    }
    Ok((chunks, total))
}

impl Chunk<'_> {
    /// Reads the chunk into the cache unless it is all there already, and returns how many of its bytes are cached.
    fn load(&self) -> Result<u64, ReadError> {
        self.with_file(|file| {
            if pages::resident(file, self.start, self.length)? == Some(self.length) {
                Ok(self.length)
            } else if mounts::is_local(&user_paths::real_path(self.file)) {
                pages::load_into_cache_from_local_disk(file, self.start, self.length)
            } else {
                pages::load_into_cache(file, self.start, self.length)
            }
        })
    }

    /// Opens the chunk's file and calls `work` with it.
    fn with_file<T>(&self, work: impl FnOnce(&File) -> io::Result<T>) -> Result<T, ReadError> {
        File::open(self.file)
            .and_then(|file| work(&file))
            .map_err(|error| ReadError::new(&user_paths::real_path(self.file), &error))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_beegfs_drops_a_files_pages_at_a_read() {
        assert_eq!(["beegfs", "nfs4", "fuse.glusterfs", "ext4"].map(drops_pages_on_read), [true, false, false, false]);
    }
}
