//! The operating system: `/proc`, signals, locks and atomic writes. All `unsafe` lives here.

pub mod child;
pub mod disk;
pub mod files;
pub mod fork;
pub mod format;
pub mod heap;
pub mod holders;
pub mod host_folder;
pub mod http;
pub mod kernel;
pub mod lock;
pub mod mounts;
pub mod network_fs;
pub mod pages;
pub mod parallel;
pub mod paths;
pub mod process;
pub mod procfs;
#[expect(dead_code, reason = "shared with the shim, which uses the rest")]
pub mod raw;
pub mod reading;
pub mod socket;
pub mod systemd;
pub mod text_file;
pub mod user;

use std::hash::{BuildHasher, RandomState};

pub fn host_name() -> String {
    nix::unistd::gethostname().map_or_else(|_| "localhost".to_owned(), |name| name.to_string_lossy().into_owned())
}

/// Sixteen hex digits that no other process will come up with.
pub fn unique_token() -> String {
    format!("{:016x}", RandomState::new().hash_one(std::time::SystemTime::now()))
}
