//! Opens Unix sockets in a folder whose path may be of any length.
//!
//! A socket's address is limited to 107 bytes, so the folder is opened first and then named as `/proc/self/fd/N`.

use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;

use super::files;

/// Listens on the socket `name` in `folder`. It replaces a socket that an earlier listener has left behind.
pub fn listen(folder: &Path, name: &str) -> io::Result<UnixListener> {
    files::ignore_not_found(fs::remove_file(folder.join(name)))?;
    at_short_path(folder, name, UnixListener::bind)
}

/// Connects to the socket `name` in `folder`.
pub fn connect(folder: &Path, name: &str) -> io::Result<UnixStream> {
    at_short_path(folder, name, UnixStream::connect)
}

fn at_short_path<T>(folder: &Path, name: &str, open: impl FnOnce(String) -> io::Result<T>) -> io::Result<T> {
    let folder = File::open(folder)?;
    open(format!("/proc/self/fd/{}/{name}", folder.as_raw_fd()))
}
