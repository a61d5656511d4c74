//! The process's own memory.
#![allow(unsafe_code)]

/// Gives free memory back to the system.
pub fn trim() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it takes a number, and touches only free memory.
    unsafe {
        nix::libc::malloc_trim(0);
    }
}

/// Unmaps this program's code and constants. What the idle loop uses comes back from the page cache.
pub fn release_unused_code() {
    const PIECE: usize = 64 << 10;
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap_or_default();
    let Ok(program) = std::env::current_exe() else { return };
    let never_written = maps.lines().filter(|line| line.ends_with(&*program.to_string_lossy())).filter_map(|line| {
        let (start, end) =
            line.split_once(" r-xp ").or_else(|| line.split_once(" r--p 00000000 "))?.0.split_once('-')?;
        Some(usize::from_str_radix(start, 16).ok()?..usize::from_str_radix(end, 16).ok()?)
    });
    // SAFETY: these pages are as the file has them, so they come back the same.
    let advise =
        |start, length, advice| unsafe { nix::libc::madvise(std::ptr::without_provenance_mut(start), length, advice) };
    for range in never_written {
        // New kernels map a megabyte or more at each fault, unless the mapping is in pieces. Marking a piece that is
        // one already would join it to its neighbours.
        for start in range.clone().step_by(2 * PIECE).filter(|_| range.len() > PIECE) {
            advise(start, PIECE.min(range.end - start), nix::libc::MADV_RANDOM);
        }
        advise(range.start, range.len(), nix::libc::MADV_DONTNEED);
    }
}
