//! Waiting for a program that may never end.

use std::fs::File;
use std::io::{self, Read, Seek};
use std::process::{Child, ExitStatus};
use std::time::{Duration, Instant};

/// `None` if it took longer. It is then killed and left behind, since a sick driver can hang it beyond any signal.
pub fn wait_within(mut child: Child, patience: Duration) -> io::Result<Option<ExitStatus>> {
    let began = Instant::now();
    while began.elapsed() < patience {
        if let Some(status) = child.try_wait()? {
            return Ok(Some(status));
        }
        std::thread::sleep(Duration::from_millis(5));
    }
    let _ = child.kill();
    std::thread::spawn(move || child.wait());
    Ok(None)
}

/// The first MiB of a file that it had as its output. With a pipe, a reader would hang along with it.
pub fn said_in(mut output: File) -> io::Result<String> {
    let mut bytes = Vec::new();
    output.rewind()?;
    output.take(1 << 20).read_to_end(&mut bytes)?;
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}
