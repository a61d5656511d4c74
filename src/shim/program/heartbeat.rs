//! Lets a supervisor on another host see that the shim is running, and read the job's output without delay.

use std::fs::{File, OpenOptions};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use crate::protocol;

const INTERVAL: Duration = Duration::from_secs(1);

/// Starts a thread that increases the heartbeat count and flushes the log and the event files every second.
///
/// It is a separate thread so that a slow file system cannot delay a signal.
pub fn start(folder: PathBuf) {
    std::thread::spawn(move || {
        let names = [protocol::SHIM_EVENTS, protocol::PROBE_EVENTS, protocol::LOG];
        let mut files: Vec<GrowingFile> =
            names.iter().filter_map(|name| GrowingFile::open(&folder.join(name)).ok()).collect();
        for count in 1_u64.. {
            let _ = write_count(&folder, count);
            for file in &mut files {
                file.flush_if_changed();
            }
            std::thread::sleep(INTERVAL);
        }
    });
}

/// Overwrites the count in place. Its fixed width means that the file never has to be truncated.
fn write_count(folder: &Path, count: u64) -> io::Result<()> {
    OpenOptions::new().write(true).open(folder.join(protocol::HEARTBEAT))?.write_all(format!("{count:20}").as_bytes())
}

/// A file that is appended to on this host. Unless it is flushed, a network file system may keep the new bytes in this
/// host's cache for half a minute.
struct GrowingFile {
    file: File,
    flushed_length: u64,
}

impl GrowingFile {
    fn open(path: &Path) -> io::Result<Self> {
        Ok(Self { file: OpenOptions::new().write(true).open(path)?, flushed_length: 0 })
    }

    fn flush_if_changed(&mut self) {
        let length = self.file.metadata().map_or(0, |metadata| metadata.len());
        if length != self.flushed_length {
            self.flushed_length = length;
            let _ = self.file.sync_data();
        }
    }
}
