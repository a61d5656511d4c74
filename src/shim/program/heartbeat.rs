//! Lets a supervisor on another host see that the shim lives, and what the job has written.

use std::fs::{File, OpenOptions};
use std::io::Write;
use std::path::PathBuf;
use std::time::Duration;

use crate::protocol;

const EVERY: Duration = Duration::from_secs(1);

/// On a thread of its own, so that a slow file system holds up no signal.
pub fn start(folder: PathBuf) {
    std::thread::spawn(move || {
        let open = |name: &str| OpenOptions::new().write(true).open(folder.join(name));
        let mut appended = [protocol::SHIM_EVENTS, protocol::PROBE_EVENTS, protocol::LOG].map(|name| (open(name), 0));
        for count in 1_u64.. {
            let _ = open(protocol::BEAT).and_then(|mut beat| beat.write_all(format!("{count:20}").as_bytes()));
            // A network file system would keep appended bytes to itself for half a minute.
            for (file, flushed) in &mut appended {
                let length = |file: &File| file.metadata().map_or(0, |file| file.len());
                if let Some(file) = file.as_ref().ok().filter(|file| length(file) != *flushed) {
                    *flushed = length(file);
                    let _ = file.sync_data();
                }
            }
            std::thread::sleep(EVERY);
        }
    });
}
