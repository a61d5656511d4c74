//! Returns this process's unused heap memory to the operating system.
#![allow(unsafe_code)]

/// Releases the memory that glibc's allocator has kept after a burst of work. With another libc it does nothing.
pub fn trim() {
    #[cfg(target_env = "gnu")]
    // SAFETY: the call takes an integer, and touches only free memory.
    unsafe {
        nix::libc::malloc_trim(0);
    }
}
