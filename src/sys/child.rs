//! Helps to run other programs when the program, or a mount, may hang.

use std::fs::File;
use std::io::{self, Read, Seek};
use std::process::{Child, ExitStatus};
use std::time::{Duration, Instant};

use nix::libc;

/// Waits for `child` to exit, and returns `None` if that takes longer than `timeout`.
///
/// The child is then killed, but not waited for, because a faulty driver can block it so that even SIGKILL has no
/// effect.
pub fn wait_with_timeout(mut child: Child, timeout: Duration) -> io::Result<Option<ExitStatus>> {
    let started = Instant::now();
    while started.elapsed() < timeout {
        if let Some(status) = child.try_wait()? {
            return Ok(Some(status));
        }
        std::thread::sleep(Duration::from_millis(5));
    }
    let _ = child.kill();
    std::thread::spawn(move || child.wait());
    Ok(None)
}

/// Reads the first MiB of a file that was a child's stdout or stderr.
///
/// Callers give the child a file rather than a pipe, because reading a pipe would hang if the child did.
pub fn read_output(mut output: File) -> io::Result<String> {
    let mut bytes = Vec::new();
    output.rewind()?;
    output.take(1 << 20).read_to_end(&mut bytes)?;
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}

/// Gives the calling thread its own table of file descriptors, which holds only `/dev/null` as the standard streams.
///
/// A child process closes its copies of the parent's files as it starts, and closing a file on a hung mount hangs.
/// Children of this thread have no such files. The thread must own no file when it calls this, and must not be given
/// one by another thread later.
#[allow(unsafe_code)]
pub fn unshare_file_descriptors() {
    // SAFETY: the call takes only an integer. If it is refused, as in a container, the thread is unchanged.
    if unsafe { libc::unshare(libc::CLONE_FILES) } != 0 {
        return;
    }
    let entries = std::fs::read_dir("/proc/thread-self/fd").into_iter().flatten().flatten();
    let descriptors: Vec<i32> = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect();
    // SAFETY: the descriptors are this thread's own copies, and no value that the thread can reach refers to them.
    unsafe {
        for descriptor in descriptors {
            libc::close(descriptor);
        }
        for _standard_stream in 0..3 {
            libc::open(c"/dev/null".as_ptr(), libc::O_RDWR);
        }
    }
}
