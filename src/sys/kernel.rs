//! Reads the kernel's log and counters, which can explain why a job died.

use std::fs::OpenOptions;
use std::io::{ErrorKind, Read};
use std::os::unix::fs::OpenOptionsExt;
use std::time::Duration;

use procfs::{Current, Uptime};

/// Returns the messages in the kernel's log, each with its age. Most systems show the log only to root, and other users
/// get an empty list.
pub fn messages() -> Vec<(Duration, String)> {
    let Ok(mut log) = OpenOptions::new().read(true).custom_flags(nix::libc::O_NONBLOCK).open("/dev/kmsg") else {
        return Vec::new();
    };
    let Ok(uptime) = Uptime::current().map(|uptime| uptime.uptime_duration()) else { return Vec::new() };
    let mut messages = Vec::new();
    let mut record = [0; 8192];
    loop {
        match log.read(&mut record) {
            Ok(length @ 1..) => {
                if let Some(message) = parse_record(&String::from_utf8_lossy(&record[..length]), uptime) {
                    messages.push(message);
                }
            }
            // The kernel overwrote a record before it was read. The next read continues with the oldest one left.
            Err(error) if error.kind() == ErrorKind::BrokenPipe => {}
            _ => return messages,
        }
    }
}

/// Parses a record of `/dev/kmsg`, which has the form `PRIORITY,SEQUENCE,MICROSECONDS,FLAGS;TEXT`.
fn parse_record(record: &str, uptime: Duration) -> Option<(Duration, String)> {
    let (head, text) = record.lines().next()?.split_once(';')?;
    let logged_at = Duration::from_micros(head.split(',').nth(2)?.parse().ok()?);
    Some((uptime.saturating_sub(logged_at), text.to_owned()))
}

/// Returns how many processes the OOM killer has killed since boot. Unlike the log, any user may read this counter.
pub fn out_of_memory_kills() -> Option<u64> {
    let counters = procfs::vmstat().ok()?;
    u64::try_from(*counters.get("oom_kill")?).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_record_gives_its_age_and_its_first_line() {
        let record = "4,812,90000000,-;NVRM: Xid; 79\n SUBSYSTEM=pci\n";
        assert_eq!(
            parse_record(record, Duration::from_secs(100)),
            Some((Duration::from_secs(10), "NVRM: Xid; 79".to_owned()))
        );
    }
}
