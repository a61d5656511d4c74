//! Brings files into the page cache, on several threads and within a budget, and measures what has stayed there.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Instant;

use anyhow::Result;
use serde::Deserialize;

use super::user_paths;
use crate::progress_sink::{self, ProgressSink};
use crate::sys::reading::Unknown;
use crate::sys::{mounts, pages, parallel};

const PIECE: u64 = 32 << 20;
/// For the queue of a disk or a server, not for the cores.
const THREADS: usize = 8;

#[derive(Deserialize)]
pub struct Residence {
    pub bytes: u64,
    /// Measured once everything was read, but for the part that is `unmeasured`.
    pub resident: u64,
    /// What was read of files about which the kernel does not tell this user.
    pub unmeasured: u64,
    pub budget: u64,
    #[serde(default)]
    pub timed_out: bool,
}

struct Piece<'a> {
    file: &'a Path,
    start: u64,
    length: u64,
    is_wanted: bool,
}

pub fn is_an_index(file: &Path) -> bool {
    file.extension().is_some_and(|extension| extension == "idx" || extension == "npy")
}

/// Whether the job would drop the file's pages before it used them.
pub fn is_in_vain(file: &Path) -> bool {
    is_an_index(file) && mounts::of(&user_paths::real(file)).is_some_and(|mount| drops_pages_at_a_read(&mount.fs_type))
}

/// Megatron reads an index's header before it maps the rest.
fn drops_pages_at_a_read(fs_type: &str) -> bool {
    fs_type == "beegfs"
}

/// Takes `files` in their order until the budget is spent. The default leaves half of the available memory to the job.
pub fn warm(files: &[PathBuf], budget: Option<u64>, deadline: Instant, sink: &dyn ProgressSink) -> Result<Residence> {
    let budget = budget.unwrap_or_else(|| pages::available_memory() / 2);
    let (mut pieces, mut bytes) = (Vec::new(), 0);
    for file in files {
        let size = file.metadata().map_err(|error| Unknown::new(&user_paths::real(file), &error))?.len();
        let wanted = size.min(budget.saturating_sub(bytes));
        let piece = |start: u64, end: u64, is_wanted| Piece { file, start, length: PIECE.min(end - start), is_wanted };
        pieces.extend((0..wanted.div_ceil(PIECE)).map(|index| piece(index * PIECE, wanted, true)));
        let rest = wanted.next_multiple_of(pages::size()).min(size);
        pieces.extend((0..(size - rest).div_ceil(PIECE)).map(|index| piece(rest + index * PIECE, size, false)));
        bytes += size;
    }
    let (done, began) = (AtomicU64::new(0), Instant::now());
    let read = |(): &mut (), piece: &Piece<'_>| {
        if !piece.is_wanted || Instant::now() >= deadline || sink.is_cancelled() {
            return Ok(0);
        }
        let read = piece.with_its_file(|file| match pages::resident(file, piece.start, piece.length)? {
            Some(resident) if resident == piece.length => Ok(resident),
            _ if mounts::is_local(&user_paths::real(piece.file)) => {
                pages::read_in_from_a_disk(file, piece.start, piece.length)
            }
            _ => pages::read_in(file, piece.start, piece.length),
        })?;
        let done = done.fetch_add(piece.length, Ordering::Relaxed) + piece.length;
        sink.progress(&format!("reading ahead: {}", progress_sink::rate_and_time_left(done, bytes.min(budget), began)));
        anyhow::Ok(read)
    };
    let read = parallel::map(&pieces, THREADS, || (), read).into_iter().collect::<Result<Vec<u64>>>()?;
    sink.check_cancelled()?;

    // Only now, because a later piece may have pushed out an earlier one.
    let measure =
        |(): &mut (), piece: &Piece<'_>| piece.with_its_file(|file| pages::resident(file, piece.start, piece.length));
    let (mut resident, mut unmeasured) = (0, 0);
    for (measured, read) in parallel::map(&pieces, THREADS, || (), measure).into_iter().zip(read) {
        let measured = measured?;
        resident += measured.unwrap_or(read);
        unmeasured += if measured.is_none() { read } else { 0 };
    }
    Ok(Residence { bytes, resident, unmeasured, budget, timed_out: done.into_inner() < bytes.min(budget) })
}

impl Piece<'_> {
    fn with_its_file<T>(&self, work: impl FnOnce(&File) -> io::Result<T>) -> Result<T, Unknown> {
        File::open(self.file)
            .and_then(|file| work(&file))
            .map_err(|error| Unknown::new(&user_paths::real(self.file), &error))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_beegfs_drops_a_files_pages_at_a_read() {
        assert_eq!(
            ["beegfs", "nfs4", "fuse.glusterfs", "ext4"].map(drops_pages_at_a_read),
            [true, false, false, false]
        );
    }
}
