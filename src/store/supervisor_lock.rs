//! Ensures that a run has only one supervisor, even if the run's file system has no working locks.
//!
//! Three guards work together:
//!
//! - A lock on this host's own disk keeps out other supervisors on this host.
//! - On a network file system, an exclusively created record in the runtime folder keeps out supervisors on other
//!   hosts.
//! - A lock file in the runtime folder is also taken where locks work, because it is the only guard that version 0.1.0
//!   uses.

use std::fs::{self, File};
use std::io::{ErrorKind, Write};
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use serde::{Deserialize, Serialize};

use super::{HostRun, Store};
use crate::error::ExitError;
use crate::sys::procfs::{self, Process, ProcessId};
use crate::sys::{self, files, format, host_folder, lock, mounts, parallel, reading};

const LOCK_FILE: &str = "supervisor.lock";
const PID_FILE: &str = "supervisor.id";
const HOST_FILE: &str = "supervisor.host";
const FORMAT: u32 = 1;
/// How long to wait for another host to finish writing its record.
const RECORD_WRITE_TIMEOUT: Duration = Duration::from_secs(2);
const RELEASE_TIMEOUT: Duration = Duration::from_secs(2);

/// The exclusive right to write to the run's journal and to act on its job.
pub struct SupervisorLock {
    store: Store,
    /// The lock on this host's own disk. It is `None` if that disk is full or read-only.
    host_lock: Option<(HostRun, File)>,
    /// The lock in the runtime folder. It is `None` on a file system with no locks.
    run_lock: Option<File>,
}

/// The record of which host supervises the run.
#[derive(Serialize, Deserialize)]
struct HostRecord {
    format: u32,
    host: String,
    boot_id: String,
}

impl Store {
    /// Takes the supervisor's lock. Returns `None` if another supervisor still holds it after `timeout`.
    pub fn lock_supervisor(&self, timeout: Duration) -> Result<Option<SupervisorLock>> {
        let deadline = Instant::now() + timeout;
        let host_lock = host_folder::create().and_then(|folder| {
            let host = HostRun::in_folder(&folder, &self.runtime_dir);
            Ok(host.lock(deadline)?.map(|lock| (host, lock)))
        });
        if matches!(host_lock, Ok(None)) {
            return Ok(None);
        }
        let path = self.file(LOCK_FILE);
        let run_lock = match lock::acquire(&path, files::PRIVATE, timeout) {
            Ok(None) => return Ok(None),
            Err(error) if lock::is_unsupported(&error) && host_lock.is_ok() => None,
            Err(error) => {
                let cause = reading::ReadError::new(&path, &error);
                return Err(cause)
                    .context("cannot lock the run; check its mount, or set runtime_dir to a local folder");
            }
            Ok(lock) => lock,
        };
        if !mounts::is_local(&path) {
            if self.has_legacy_supervisor()? {
                return Ok(None);
            }
            claim_for_this_host(&self.file(HOST_FILE))?;
        }
        let host_lock = host_lock.ok().flatten();
        if let Some(me) = ProcessId::of(std::process::id()) {
            if let Some((host, _)) = &host_lock {
                write_pid_file(host.path(), me);
            }
            write_pid_file(&self.private_dir(), me);
        }
        Ok(Some(SupervisorLock { store: self.clone(), host_lock, run_lock }))
    }

    /// Whether a supervisor is running. One on another host is detected only if the file system's locks span hosts.
    pub fn is_supervised(&self) -> Result<bool> {
        if self.host_run().is_some_and(|host| host.is_locked().is_ok_and(|is_locked| is_locked)) {
            return Ok(true);
        }
        let path = self.file(LOCK_FILE);
        let is_locked = lock::is_held(&path).map_err(|error| reading::ReadError::new(&path, &error))?;
        Ok(is_locked || !mounts::is_local(&path) && self.has_legacy_supervisor()?)
    }

    /// Whether a supervisor of version 0.1.0 is running whose lock was lost when the mount was replaced.
    fn has_legacy_supervisor(&self) -> Result<bool> {
        let Some(text) = reading::text(&self.file(PID_FILE)).known()? else { return Ok(false) };
        let Some(id) = ProcessId::parse(&text) else { return Ok(false) };
        if !id.is_alive() || id.pid == std::process::id() {
            return Ok(false);
        }
        // Such a supervisor keeps the lock file open for as long as it supervises. A later version would have been
        // detected already, by its lock on this host's disk.
        let Some(process) = Process::read(id.pid) else { return Ok(false) };
        Ok(process.open_files().iter().any(|(file, _)| file.ends_with(LOCK_FILE)))
    }

    /// Returns the pid of the supervisor, if it is running on this host.
    pub fn supervisor_pid(&self) -> Option<u32> {
        self.host_run().and_then(|host| host.supervisor_pid()).or_else(|| read_pid_file(&self.private_dir()))
    }
}

impl HostRun {
    /// Returns the pid of the running supervisor, without reading the runtime folder.
    pub fn supervisor_pid(&self) -> Option<u32> {
        read_pid_file(self.path())
    }
}

/// A failure is ignored, because a full disk must not prevent a stop.
fn write_pid_file(folder: &Path, process: ProcessId) {
    let _ = files::replace(&folder.join(PID_FILE), process.to_string().as_bytes(), files::PRIVATE);
}

/// Returns the pid in the folder's pid file, if that process is still running.
fn read_pid_file(folder: &Path) -> Option<u32> {
    ProcessId::parse(&fs::read_to_string(folder.join(PID_FILE)).ok()?).filter(|id| id.is_alive()).map(|id| id.pid)
}

/// Records that this host supervises the run, or fails if another host's record is there.
///
/// The caller holds this host's lock, so an existing record of this host can only have been left by a dead supervisor.
fn claim_for_this_host(path: &Path) -> Result<()> {
    let me = HostRecord { format: FORMAT, host: sys::host_name(), boot_id: procfs::boot_id() };
    let bytes = serde_json::to_vec(&me)?;
    let started = Instant::now();
    loop {
        match File::create_new(path).and_then(|mut file| file.write_all(&bytes).and_then(|()| file.sync_data())) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => {}
            // A full disk must not prevent a stop.
            Err(error) if matches!(error.kind(), ErrorKind::StorageFull | ErrorKind::QuotaExceeded) => return Ok(()),
            created => return Ok(created.map_err(|error| reading::ReadError::new(path, &error))?),
        }
        let Some(stored) = reading::bytes(path).known()? else { continue };
        format::refuse_newer(path, &stored, FORMAT)?;
        match serde_json::from_slice::<HostRecord>(&stored) {
            Ok(other) if other.host == me.host || other.boot_id == me.boot_id => return Ok(()),
            Ok(HostRecord { host, .. }) => bail!(ExitError::Usage(format!(
                "the run is supervised on host {host}; run this command there. If no supervisor is left on that host, \
                 delete {}",
                path.display()
            ))),
            Err(_) if started.elapsed() < RECORD_WRITE_TIMEOUT => std::thread::sleep(Duration::from_millis(100)),
            Err(_) if stored.is_empty() => return Ok(files::replace_durably(path, &bytes, files::PRIVATE)?),
            Err(_) => {
                let cause = reading::ReadError::implausible(path, "it names no host");
                return Err(cause).context("if no other host supervises the run, delete that file");
            }
        }
    }
}

impl SupervisorLock {
    /// Returns the run's folder on this host's own disk, unless it could not be locked.
    pub fn host(&self) -> Option<&HostRun> {
        self.host_lock.as_ref().map(|(host, _)| host)
    }

    /// Releases the run for its next supervisor, and removes this supervisor's `socket`. A hung mount delays this by at
    /// most 2 seconds.
    pub fn release(self, socket: &'static str) {
        let Self { store, host_lock, run_lock } = self;
        if let Some((host, _)) = &host_lock {
            let _ = fs::remove_file(host.path().join(socket));
        }
        parallel::with_timeout(RELEASE_TIMEOUT, move || {
            let _ = fs::remove_file(store.file(socket));
            let _ = fs::remove_file(store.file(HOST_FILE));
            drop(run_lock);
        });
        if let Some((host, lock)) = host_lock {
            host.remove_unless_needed();
            // Unlock explicitly, because a child that is being started may have a copy of the descriptor.
            let _ = lock.unlock();
        }
    }
}
