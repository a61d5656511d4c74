//! Finds the process that holds a file, a lock or a port, so that a message can name it.
//!
//! Only the processes that this user may inspect in `/proc` are found.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use procfs::net::{self, TcpState};

use super::procfs::{Process, ProcessTable};
use super::user;

/// Describes a process for a message: `python (pid 12, alice)`.
pub fn describe(pid: u32) -> String {
    let Some(process) = Process::read(pid) else { return format!("pid {pid}") };
    let owner = process.uid().map(|uid| format!(", {}", user::name_of(uid))).unwrap_or_default();
    let container = process.container_id().map(|id| format!(", container {id:.12}")).unwrap_or_default();
    format!("{} (pid {pid}{owner}{container})", process.comm)
}

/// Finds another process that has one of `paths`, or a file below one of them, open or mapped. Returns a description
/// of the process, and the file.
pub fn process_using(paths: &[PathBuf]) -> Option<(String, PathBuf)> {
    if paths.is_empty() {
        return None;
    }
    for process in ProcessTable::read().all().filter(|process| process.id.pid != std::process::id()) {
        let mut files = mapped_files(process.id.pid);
        files.extend(process.open_files().into_iter().map(|(file, _)| file));
        if let Some(file) = files.into_iter().find(|file| paths.iter().any(|path| file.starts_with(path))) {
            return Some((describe(process.id.pid), file));
        }
    }
    None
}

/// Lists the files that a process has mapped.
///
/// The `procfs` crate is not used here, because it rejects the whole table if one file name is not UTF-8. A dataset
/// that a job is reading would then look unused, and could be deleted.
fn mapped_files(pid: u32) -> Vec<PathBuf> {
    let maps = fs::read(format!("/proc/{pid}/maps")).unwrap_or_default();
    String::from_utf8_lossy(&maps).lines().filter_map(|line| Some(PathBuf::from(&line[line.find('/')?..]))).collect()
}

/// Describes the process that holds the lock on `path`.
pub fn lock_holder(path: &Path) -> String {
    match pid_holding_lock(path) {
        Some(pid) => describe(pid),
        None => "a process on another host or in another container".to_owned(),
    }
}

fn pid_holding_lock(path: &Path) -> Option<u32> {
    let inode = path.metadata().ok()?.ino();
    // The kernel lists the holder of a lock before the processes that wait for it.
    let locks = procfs::locks().ok()?;
    locks.iter().filter(|lock| lock.inode == inode).find_map(|lock| u32::try_from(lock.pid?).ok())
}

/// Describes the process that listens on a TCP port. Returns `None` if no process does.
pub fn port_listener(port: u16) -> Option<String> {
    let mut sockets = net::tcp().unwrap_or_default();
    sockets.extend(net::tcp6().unwrap_or_default());
    let listener =
        sockets.iter().find(|socket| socket.state == TcpState::Listen && socket.local_address.port() == port)?;

    let link_target = PathBuf::from(format!("socket:[{}]", listener.inode));
    let table = ProcessTable::read();
    match table.all().find(|process| process.open_files().iter().any(|(file, _)| *file == link_target)) {
        Some(holder) => Some(describe(holder.id.pid)),
        None => Some("another user's process".to_owned()),
    }
}
