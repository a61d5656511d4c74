//! Moves files in parts, on several threads and in bounded memory, and compares each file with its checksum.
//!
//! A part is a whole number of hash segments. So the parts of one file can be hashed in any order, and even by
//! different processes, and still give the file's hash. A file is finished only if that hash is the recorded one.

use std::path::Path;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use anyhow::{Result, bail};

use super::part_log::{Entry, FileProgress, PartLog, WrittenPart};
use super::storage::{Part, Storage, UploadGone};
use crate::checkpoint::inspect::hash::{self, SEGMENT_BYTES};
use crate::checkpoint::records::checksums::FileChecksum;
use crate::config::Bandwidth;
use crate::progress_sink::{self, ProgressSink};
use crate::sys::{network_fs, parallel};

/// Each thread holds one part in memory.
const THREADS: usize = 8;
/// S3's limit on the parts of one file. A part is larger than one segment only for a file of over 80 GiB.
const MAX_PARTS: u64 = 10_000;

/// How a transfer should run.
#[derive(Clone, Copy)]
pub struct TransferOptions<'a> {
    pub bandwidth: Option<Bandwidth>,
    pub sink: &'a dyn ProgressSink,
}

/// One file, with its paths in the source and in the target.
pub struct FileToMove<'a> {
    pub from: String,
    pub to: String,
    pub checksum: &'a FileChecksum,
}

/// A file of the source is not what its checksum says.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Damaged(pub String);

/// Copies `files`, and goes on from wherever the log at `log_path` says that an earlier try got to.
pub fn move_files(
    files: &[FileToMove<'_>],
    source: &dyn Storage,
    target: &dyn Storage,
    log_path: &Path,
    options: TransferOptions<'_>,
) -> Result<()> {
    let mut tries = 0;
    loop {
        let (log, mut logged) = PartLog::open(log_path)?;
        let progress = files.iter().map(|file| logged.remove(&file.to).unwrap_or_default()).collect();
        match Transfer::new(files, progress, source, Some((target, &log)), options).run() {
            // A server drops unfinished uploads after some days. Each try finds at least one of them.
            Err(error) if error.is::<UploadGone>() && tries < 2 * THREADS => tries += 1,
            result => return result,
        }
    }
}

/// Reads `files`, and fails with [`Damaged`] if one is missing or differs from its checksum.
pub fn check_files(files: &[FileToMove<'_>], source: &dyn Storage, options: TransferOptions<'_>) -> Result<()> {
    let progress = files.iter().map(|_| FileProgress::default()).collect();
    Transfer::new(files, progress, source, None, options).run()
}

/// One file during a transfer.
struct Moving<'a> {
    file: &'a FileToMove<'a>,
    parts: Vec<Part>,
    progress: Mutex<FileProgress>,
    parts_left: AtomicUsize,
}

impl<'a> Moving<'a> {
    fn new(file: &'a FileToMove<'a>, progress: FileProgress) -> Self {
        let size = file.checksum.size;
        let part_bytes = size.div_ceil(MAX_PARTS * SEGMENT_BYTES).max(1) * SEGMENT_BYTES;
        let part = |(index, number): (usize, u64)| {
            let offset = number * part_bytes;
            Part { index, offset, length: usize::try_from(part_bytes.min(size - offset)).unwrap_or(usize::MAX) }
        };
        let parts: Vec<Part> = (0..size.div_ceil(part_bytes).max(1)).enumerate().map(part).collect();
        Self { file, parts_left: AtomicUsize::new(parts.len()), parts, progress: Mutex::new(progress) }
    }

    fn progress(&self) -> MutexGuard<'_, FileProgress> {
        self.progress.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn hash(&self, part: Part, bytes: &[u8]) -> Vec<[u8; 32]> {
        hash::hash_in_memory(bytes, part.offset, self.file.checksum.size)
    }
}

/// One try at a transfer.
struct Transfer<'a> {
    files: Vec<Moving<'a>>,
    source: &'a dyn Storage,
    /// `None` if the files are only checked.
    target: Option<(&'a dyn Storage, &'a PartLog)>,
    options: TransferOptions<'a>,
    began: Instant,
    /// The bytes that have been moved, and those that needed no moving.
    moved: AtomicU64,
    skipped: AtomicU64,
    /// The time before which the bandwidth limit allows no further part.
    next_part_at: Mutex<Instant>,
    has_failed: AtomicBool,
}

impl<'a> Transfer<'a> {
    fn new(
        files: &'a [FileToMove<'a>],
        progress: Vec<FileProgress>,
        source: &'a dyn Storage,
        target: Option<(&'a dyn Storage, &'a PartLog)>,
        options: TransferOptions<'a>,
    ) -> Self {
        let files = files.iter().zip(progress).map(|(file, progress)| Moving::new(file, progress)).collect();
        let began = Instant::now();
        let (moved, skipped, has_failed) = Default::default();
        Self { files, source, target, options, began, moved, skipped, next_part_at: Mutex::new(began), has_failed }
    }

    fn run(&self) -> Result<()> {
        self.for_each(&self.files, |moving| self.check_size(moving))?;
        let parts: Vec<(&Moving<'_>, Part)> =
            self.files.iter().flat_map(|moving| moving.parts.iter().map(move |part| (moving, *part))).collect();
        self.for_each(&parts, |(moving, part)| {
            let result = self.move_part(moving, *part);
            if result.as_ref().is_err_and(|error| error.is::<UploadGone>() || error.is::<Damaged>()) {
                self.abandon(moving);
            }
            result
        })
    }

    /// Runs `work` on several threads, and begins no more of it once any has failed.
    fn for_each<T: Sync>(&self, items: &[T], work: impl Fn(&T) -> Result<()> + Sync) -> Result<()> {
        let unless_failed = |(): &mut (), item: &T| {
            if self.has_failed.load(Ordering::Relaxed) {
                return Ok(());
            }
            let result = self.options.sink.check_cancelled().and_then(|()| work(item));
            self.has_failed.fetch_or(result.is_err(), Ordering::Relaxed);
            result
        };
        parallel::map(items, THREADS, || (), unless_failed).into_iter().collect()
    }

    /// Finds a missing or truncated file before any time is spent on the others. It also finds out whether a file that
    /// an earlier try finished is still there.
    fn check_size(&self, moving: &Moving<'_>) -> Result<()> {
        let FileToMove { from, to, checksum } = moving.file;
        let shown = self.source.describe(from);
        match self.source.size(from)? {
            None => bail!(Damaged(format!("{shown} is missing"))),
            Some(size) if size != checksum.size => {
                bail!(Damaged(format!("{shown} has {size} bytes, but was saved with {}", checksum.size)))
            }
            Some(_) => {}
        }
        let mut progress = moving.progress();
        if let Some((target, _)) = self.target
            && progress.is_finished
            && target.size(to)? != Some(checksum.size)
        {
            *progress = FileProgress::default();
        }
        progress.is_finished &= self.target.is_some_and(|(target, _)| target.writes_are_durable());
        Ok(())
    }

    fn move_part(&self, moving: &Moving<'_>, part: Part) -> Result<()> {
        if self.has_arrived(moving, part) {
            self.skipped.fetch_add(part.length as u64, Ordering::Relaxed);
        } else {
            self.wait_for_bandwidth(part.length)?;
            let written = self.read_and_write(moving, part)?;
            moving.progress().parts.insert(part.index, written);
            self.report_progress(part.length as u64);
        }
        if moving.parts_left.fetch_sub(1, Ordering::AcqRel) == 1 { self.finish(moving) } else { Ok(()) }
    }

    /// Whether an earlier try has written the part. Where a power cut could have lost it, it is read back.
    fn has_arrived(&self, moving: &Moving<'_>, part: Part) -> bool {
        let (Some((target, _)), Some(written)) = (self.target, moving.progress().parts.get(&part.index).cloned())
        else {
            return false;
        };
        target.writes_are_durable()
            || target.read_part(&moving.file.to, part).is_ok_and(|bytes| moving.hash(part, &bytes) == written.hashes)
    }

    fn read_and_write(&self, moving: &Moving<'_>, part: Part) -> Result<WrittenPart> {
        let FileToMove { from, to, .. } = moving.file;
        let bytes = self.source.read_part(from, part)?;
        if bytes.len() != part.length {
            bail!("{} gave fewer bytes than its size", self.source.describe(from));
        }
        let hashes = moving.hash(part, &bytes);
        let Some((target, log)) = self.target else { return Ok(WrittenPart { hashes, receipt: String::new() }) };
        // A file of one part is visible as soon as it is written.
        if moving.parts.len() == 1 {
            self.require_match(moving, &hashes)?;
        }
        let upload = {
            let mut progress = moving.progress();
            if progress.upload.is_none() {
                let upload = target.begin_file(to, moving.parts.len())?;
                log.append(&Entry::Began { path: to.clone(), upload: upload.clone() });
                progress.upload = Some(upload);
            }
            progress.upload.clone().unwrap_or_default()
        };
        let written = WrittenPart { hashes, receipt: target.write_part(to, &upload, part, bytes)? };
        log.append(&Entry::Wrote { path: to.clone(), index: part.index, part: written.clone() });
        Ok(written)
    }

    fn finish(&self, moving: &Moving<'_>) -> Result<()> {
        let progress = moving.progress();
        let hashes: Vec<[u8; 32]> = progress.parts.values().flat_map(|part| part.hashes.clone()).collect();
        self.require_match(moving, &hashes)?;
        if let Some((target, log)) = self.target
            && !progress.is_finished
        {
            let FileToMove { to, checksum, .. } = moving.file;
            let receipts = progress.parts.values().map(|part| part.receipt.clone()).collect();
            target.finish_file(to, progress.upload.as_deref().unwrap_or_default(), receipts, checksum)?;
            log.append(&Entry::Finished { path: to.clone() });
        }
        Ok(())
    }

    fn require_match(&self, moving: &Moving<'_>, hashes: &[[u8; 32]]) -> Result<()> {
        if hashes.is_empty() || hash::root_hash(hashes).to_string() != moving.file.checksum.blake3 {
            let shown = self.source.describe(&moving.file.from);
            // If a network file system gave wrong bytes, the next try must ask its server again.
            network_fs::drop_cached_pages_of(Path::new(&shown));
            bail!(Damaged(format!("{shown} does not match its checksum")));
        }
        Ok(())
    }

    fn abandon(&self, moving: &Moving<'_>) {
        if let Some((target, log)) = self.target
            && let Some(upload) = &moving.progress().upload
        {
            log.append(&Entry::Abandoned { path: moving.file.to.clone() });
            target.abandon_file(&moving.file.to, upload);
        }
    }

    /// Waits before a part is moved, and not afterwards, so that the average never exceeds the limit.
    fn wait_for_bandwidth(&self, bytes: usize) -> Result<()> {
        let Some(Bandwidth(per_second)) = self.options.bandwidth else { return Ok(()) };
        let until = {
            let mut next_part_at = self.next_part_at.lock().unwrap_or_else(PoisonError::into_inner);
            *next_part_at =
                Instant::now().max(*next_part_at) + Duration::from_secs_f64(bytes as f64 / per_second as f64);
            *next_part_at
        };
        while let Some(remaining) = until.checked_duration_since(Instant::now()) {
            self.options.sink.check_cancelled()?;
            std::thread::sleep(remaining.min(Duration::from_millis(100)));
        }
        Ok(())
    }

    fn report_progress(&self, bytes: u64) {
        let moved = self.moved.fetch_add(bytes, Ordering::Relaxed) + bytes;
        let all: u64 = self.files.iter().map(|moving| moving.file.checksum.size).sum();
        let total = all - self.skipped.load(Ordering::Relaxed);
        let verb = if self.target.is_some() { "copying" } else { "reading" };
        if self.began.elapsed() > Duration::from_secs(1) {
            self.options
                .sink
                .progress(&format!("{verb}: {}", progress_sink::rate_and_time_left(moved, total, self.began)));
        }
    }
}
