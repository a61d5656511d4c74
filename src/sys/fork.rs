//! Runs work in a forked child process, which the parent can abandon if it hangs.
//!
//! A system call on a hung mount may ignore even SIGKILL, and a process cannot exit while one of its threads is in such
//! a call. So a command that has to return in time lets a child make those calls.
#![allow(unsafe_code)]

use std::fs::File;
use std::io::{self, BufRead, BufReader, PipeReader, PipeWriter, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::Duration;

use nix::sys::prctl;
use nix::sys::signal::{self, Signal};
use nix::unistd::{self, ForkResult, Pid};

use super::procfs::Process;

const OUTPUT_DRAIN_TIMEOUT: Duration = Duration::from_secs(1);

/// The parent's handle on the child. Dropping it kills the child, and waits at most 100 ms for it to exit.
pub struct Child {
    pid: Pid,
    /// The lines that the child sends to the parent.
    lines: Receiver<String>,
    /// Disconnects once everything that the child printed has been forwarded.
    output_forwarded: Receiver<()>,
}

/// The pipes that replace the child's stdout and stderr.
///
/// A program that reads trainctl's output through a pipe waits until every writer has closed it, including a stuck
/// child. So where a stream is a pipe or a socket, the child gets a new pipe, and the parent forwards what arrives.
struct OutputPipes {
    stdout: Option<(PipeReader, PipeWriter)>,
    stderr: Option<(PipeReader, PipeWriter)>,
    /// Both streams lead to the same place, so they share one pipe, which keeps their lines in order.
    stderr_joins_stdout: bool,
}

/// Forks, and runs `work` in the child.
///
/// `work` can send lines to the parent through the pipe that it is given, and its result is sent as the last line. No
/// other thread of this process may hold a lock that `work` needs.
pub fn start(work: impl FnOnce(PipeWriter) -> String) -> io::Result<Child> {
    let (from_child, to_parent) = io::pipe()?;
    let output = OutputPipes::new()?;
    // SAFETY: the caller's other threads hold no lock that the child needs, and glibc's allocator is safe after a fork.
    let ForkResult::Parent { child: pid } = unsafe { unistd::fork() }? else {
        drop(from_child);
        let result = run_in_child(work, &to_parent, output);
        std::process::exit(i32::from(result.is_err()))
    };

    let output_forwarded = output.forward()?;
    let (sender, lines) = mpsc::channel();
    std::thread::spawn(move || {
        BufReader::new(from_child).lines().map_while(Result::ok).try_for_each(|line| sender.send(line))
    });
    Ok(Child { pid, lines, output_forwarded })
}

fn run_in_child(
    work: impl FnOnce(PipeWriter) -> String,
    mut to_parent: &PipeWriter,
    output: OutputPipes,
) -> io::Result<()> {
    prctl::set_pdeathsig(Signal::SIGKILL)?;
    output.redirect()?;
    let result = work(to_parent.try_clone()?);

    // Close the output pipes before sending the result, so that the parent need not wait for this process to exit.
    let null = File::options().write(true).open("/dev/null")?;
    let _ = io::stdout().flush();
    unistd::dup2_stdout(&null)?;
    unistd::dup2_stderr(&null)?;
    writeln!(to_parent, "{result}")
}

impl OutputPipes {
    fn new() -> io::Result<Self> {
        let stdout_inode = pipe_inode(io::stdout().as_fd());
        let stderr_inode = pipe_inode(io::stderr().as_fd());
        let stderr_joins_stdout = stderr_inode.is_some() && stderr_inode == stdout_inode;
        let stdout = if stdout_inode.is_some() { Some(io::pipe()?) } else { None };
        let stderr = if stderr_inode.is_some() && !stderr_joins_stdout { Some(io::pipe()?) } else { None };
        Ok(Self { stdout, stderr, stderr_joins_stdout })
    }

    /// In the child: points the standard streams at the pipes.
    fn redirect(self) -> io::Result<()> {
        if let Some((_, writer)) = &self.stdout {
            unistd::dup2_stdout(writer)?;
        }
        let for_stderr = if self.stderr_joins_stdout { &self.stdout } else { &self.stderr };
        if let Some((_, writer)) = for_stderr {
            unistd::dup2_stderr(writer)?;
        }
        Ok(())
    }

    /// In the parent: copies from the pipes to the standard streams, on one thread for each pipe. The returned channel
    /// disconnects when those threads have finished.
    fn forward(self) -> io::Result<Receiver<()>> {
        let (running, finished) = mpsc::channel();
        for (pipe, stream) in [(self.stdout, io::stdout().as_fd()), (self.stderr, io::stderr().as_fd())] {
            let Some((mut reader, _)) = pipe else { continue };
            let mut stream = File::from(stream.try_clone_to_owned()?);
            let running = running.clone();
            std::thread::spawn(move || {
                let _ = io::copy(&mut reader, &mut stream);
                drop(running);
            });
        }
        Ok(finished)
    }
}

/// Returns the inode of `stream` if it is a pipe or a socket. No reader waits for a terminal or a file to be closed.
fn pipe_inode(stream: BorrowedFd<'_>) -> Option<u64> {
    let metadata = File::from(stream.try_clone_to_owned().ok()?).metadata().ok()?;
    (metadata.file_type().is_fifo() || metadata.file_type().is_socket()).then(|| metadata.ino())
}

impl Child {
    /// Waits for the child's next line. Only time in which the child is blocked counts toward `timeout`, so that a busy
    /// machine is not mistaken for a hung mount.
    pub fn next_line(&self, timeout: Duration) -> Result<String, RecvTimeoutError> {
        const POLL_INTERVAL: Duration = Duration::from_millis(100);
        let mut waited = Duration::ZERO;
        loop {
            match self.lines.recv_timeout(POLL_INTERVAL) {
                Err(RecvTimeoutError::Timeout) if waited < timeout => {}
                line => return line,
            }
            let process = u32::try_from(self.pid.as_raw()).ok().and_then(Process::read);
            let is_runnable = process.is_some_and(|process| process.state == 'R');
            if !is_runnable {
                waited += POLL_INTERVAL;
            }
        }
    }

    /// Waits briefly until the child's output has been forwarded. Call this after the child has sent its result.
    pub fn finish(self) {
        let _ = self.output_forwarded.recv_timeout(OUTPUT_DRAIN_TIMEOUT);
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        // The child has not been reaped, so its pid cannot have been reused.
        let _ = signal::kill(self.pid, Signal::SIGKILL);
        let pid = self.pid;
        // Reap the child, or it would stay a zombie in a container whose PID 1 reaps nothing.
        super::parallel::with_timeout(Duration::from_millis(100), move || nix::sys::wait::waitpid(pid, None));
    }
}
