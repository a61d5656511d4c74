//! Measures a file system's free space, and controls how this process's reads and writes reach the disk.
#![allow(unsafe_code)]

use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::path::Path;
use std::time::{Duration, Instant};

use nix::libc;

/// Returns the bytes and the inodes that an ordinary user can still use.
///
/// The inodes are `None` if the file system does not count them, and the whole result is `None` if it reports no size.
pub fn free_space(path: &Path) -> io::Result<Option<(u64, Option<u64>)>> {
    let counts = nix::sys::statvfs::statvfs(path)?;
    if counts.blocks() == 0 {
        return Ok(None);
    }
    let bytes = counts.blocks_available().saturating_mul(counts.fragment_size());
    let inodes = (counts.files() > 0).then_some(counts.files_available());
    Ok(Some((bytes, inodes)))
}

/// Writes, syncs and removes a 16 KiB file in `folder`. This detects a full quota, which [`free_space`] does not show.
pub fn test_write(folder: &Path) -> io::Result<()> {
    // `tempfile` is not used because its errors hide the errno, which callers need to detect an outage.
    let path = folder.join(format!(".trainctl-trial-{}", super::unique_token()));
    let written = std::fs::File::create_new(&path)
        .and_then(|mut file| file.write_all(&[0xa5; 16 * 1024]).and_then(|()| file.sync_data()));
    let _ = std::fs::remove_file(path);
    written
}

/// Moves a file that has just been closed into another folder.
///
/// BeeGFS refuses to move an open file, with EBUSY or EXDEV, and its server may learn of the close late. So the move is
/// retried for 3 seconds.
pub fn move_closed(from: &Path, to: &Path) -> io::Result<()> {
    let deadline = Instant::now() + Duration::from_secs(3);
    loop {
        let moved = std::fs::rename(from, to);
        let is_busy = |error: &io::Error| matches!(error.raw_os_error(), Some(libc::EBUSY | libc::EXDEV));
        if !moved.as_ref().is_err_and(is_busy) || Instant::now() > deadline {
            return moved;
        }
        std::thread::sleep(Duration::from_millis(20));
    }
}

/// Lowers the I/O and CPU priority of the calling thread, permanently.
///
/// It does not use the idle I/O class, in which a busy data loader would starve the thread.
pub fn lower_thread_priority() {
    const THIS_THREAD: libc::c_long = 0;
    const IOPRIO_WHO_PROCESS: libc::c_long = 1;
    const LOWEST_BEST_EFFORT: libc::c_long = 2 << 13 | 7;
    // SAFETY: both calls take only integers. If one is refused, the priority is unchanged.
    unsafe {
        libc::syscall(libc::SYS_ioprio_set, IOPRIO_WHO_PROCESS, THIS_THREAD, LOWEST_BEST_EFFORT);
        libc::setpriority(libc::PRIO_PROCESS, 0, 10);
    }
}

/// Starts writing a range of `file` to the disk without waiting, so that the final sync has little left to do.
pub fn start_writeback(file: &std::fs::File, start: u64, length: u64) {
    if let (Ok(start), Ok(length @ 1..)) = (start.try_into(), length.try_into()) {
        // SAFETY: the call takes an open descriptor and integers.
        unsafe { libc::sync_file_range(file.as_raw_fd(), start, length, libc::SYNC_FILE_RANGE_WRITE) };
    }
}
