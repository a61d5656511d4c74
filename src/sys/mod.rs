//! Thin wrappers around the operating system, which know nothing about training. All `unsafe` code is here.
//!
//! - Reading files: [`reading`] keeps "absent" apart from "could not read", [`network_fs`] double-checks what a network
//!   file system answers, [`text_file`] decodes files that people edit, and [`mod@format`] checks a stored file's
//!   version.
//! - Writing files: [`files`] writes atomically, [`lock`] takes file locks, and [`host_folder`] is a private folder on
//!   a local disk.
//! - File systems: [`mounts`], [`paths`], [`disk`] and [`pages`] (the page cache).
//! - Other processes: [`procfs`] lists them, [`holders`] finds the one that holds a file or a port, and [`child`] and
//!   [`fork`] run work that may hang.
//! - This process: [`parallel`], [`process`], [`heap`] and [`user`].
//! - Services: [`http`], [`socket`], [`systemd`] and [`kernel`].
//!
//! The shim compiles [`procfs`] and [`raw`] too, so those two files use only the standard library.

mod atomic_write;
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

/// Returns this host's name, or `localhost` if it cannot be read.
pub fn host_name() -> String {
    nix::unistd::gethostname().map_or_else(|_| "localhost".to_owned(), |name| name.to_string_lossy().into_owned())
}

/// Returns 16 random hex digits, for names that must not collide with those of other processes.
pub fn unique_token() -> String {
    format!("{:016x}", RandomState::new().hash_one(std::time::SystemTime::now()))
}
