//! Gives each process its own folder for unfinished output, which also shows other processes that the work is in
//! progress.
//!
//! A file lock cannot show that, because on a network file system locks may apply to one host only, or not exist.
//! Instead the folder's name identifies its owner, and the owner rewrites a heartbeat file in it every 5 seconds.
//! Another process removes the folder only when the owner is known to have ended, or has been silent for a long time.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{FileExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread::JoinHandle;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, bail};

use tempfile::NamedTempFile;

use super::user_paths;
use crate::progress_sink::ProgressSink;
use crate::sys::procfs::ProcessId;
use crate::sys::{self, files, lock, mounts, reading, user};
use crate::text;

const HEARTBEAT_FILE: &str = ".beat";
/// The content of the heartbeat file when its owner holds a lock on it.
const LOCKED: &[u8] = b"locked";
const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(5);
/// A folder from another host counts as abandoned once nothing in it has changed for this long.
const MAX_SILENCE: Duration = Duration::from_secs(15 * 60);
/// The same limit for a folder from this host's previous boot, or from another of its containers. It is shorter because
/// no network lies in between.
const MAX_SILENCE_ON_THIS_HOST: Duration = Duration::from_secs(60);

/// This process's folder for unfinished output. Dropping it removes the folder.
pub struct StagingDir {
    folder: PathBuf,
    heartbeat: Option<Heartbeat>,
}

/// The thread that rewrites the heartbeat file.
struct Heartbeat {
    /// Dropping this ends the thread.
    stop: mpsc::Sender<()>,
    thread: JoinHandle<()>,
}

/// The staging folder of another process, which may still be working.
pub struct OtherWorker {
    folder: PathBuf,
    /// `None` if the folder's name cannot be parsed.
    owner: Option<Owner>,
}

/// The process that a staging folder belongs to. The folder's name encodes these fields.
struct Owner {
    host: String,
    process: ProcessId,
    /// A digest of the boot, the PID namespace and the user. `process` can be looked up only within the same scope.
    scope: String,
    /// The folder is on the owner's own disk.
    is_local: bool,
}

impl StagingDir {
    /// Creates this process's folder in `parent_dir`, which must hold nothing but staging folders.
    pub fn open(parent_dir: &Path) -> Result<Self> {
        if parent_dir.is_symlink() {
            bail!("{} is a link, which trainctl does not follow; remove it", parent_dir.display());
        }
        let folder = parent_dir.join(Owner::this_process(parent_dir)?.name());
        // Try twice, because the last process to finish removes `parent_dir`, and may be doing so right now.
        let created = files::create_dir_all(&folder).or_else(|_| files::create_dir_all(&folder));
        let cannot_write = || format!("cannot write to {}", parent_dir.display());
        created.with_context(cannot_write)?;
        let mut staging = Self { folder, heartbeat: None };
        staging.heartbeat = Some(start_heartbeat(staging.folder.join(HEARTBEAT_FILE)).with_context(cannot_write)?);
        Ok(staging)
    }

    /// Like [`Self::open`], but waits until no other process works in `parent_dir`. `activity` describes the other
    /// process's work to the user, as in "downloading to c4".
    ///
    /// Each process creates its folder before it checks for others. So if two start at once, at least one sees the
    /// other.
    pub fn open_exclusive(parent_dir: &Path, activity: &str, sink: &dyn ProgressSink) -> Result<Self> {
        let mut has_reported = false;
        loop {
            sink.check_cancelled()?;
            let staging = Self::open(parent_dir)?;
            let Some(other) = staging.others()?.pop() else { return Ok(staging) };
            drop(staging);
            if !has_reported {
                has_reported = true;
                sink.note(&format!("waiting for {}, which is {activity}; {}", other.describe(), other.remedy()));
            }
            // The pause is random, so that two processes that both backed off do not collide again.
            let pause = u64::from_str_radix(&sys::unique_token(), 16).unwrap_or(0) % 900;
            std::thread::sleep(Duration::from_millis(100 + pause));
        }
    }

    pub fn path(&self) -> &Path {
        &self.folder
    }

    /// Returns the other processes that may be working in the same parent folder, and removes abandoned folders.
    pub fn others(&self) -> Result<Vec<OtherWorker>> {
        // The hosts' clocks may differ, so the time is taken from the file system.
        let now = last_change(&self.folder)?
            .context("this command's work folder was removed while it ran; run the command again")?;
        let parent_dir = self.folder.parent().unwrap_or(&self.folder);
        let mut others = Vec::new();
        for other in workers_in(parent_dir)?.into_iter().filter(|other| other.folder != self.folder) {
            if other.is_abandoned(now)? {
                // Removal can fail if the folder belongs to another user.
                let _ = fs::remove_dir_all(&other.folder).or_else(|_| fs::remove_file(&other.folder));
            } else {
                others.push(other);
            }
        }
        Ok(others)
    }

    /// Whether any process may be working in `parent_dir`. Unlike [`Self::others`], it changes nothing.
    pub fn has_active_worker(parent_dir: &Path) -> Result<bool> {
        for worker in workers_in(parent_dir)? {
            if !worker.is_abandoned(SystemTime::now())? {
                return Ok(true);
            }
        }
        Ok(false)
    }
}

impl Drop for StagingDir {
    fn drop(&mut self) {
        if let Some(Heartbeat { stop, thread }) = self.heartbeat.take() {
            drop(stop);
            let _ = thread.join();
        }
        let _ = fs::remove_dir_all(&self.folder);
        if let Some(parent_dir) = self.folder.parent() {
            // This succeeds only if no other staging folder is left.
            let _ = fs::remove_dir(parent_dir);
        }
    }
}

fn start_heartbeat(path: PathBuf) -> io::Result<Heartbeat> {
    let held = File::options().write(true).create(true).truncate(false).mode(files::PRIVATE).open(&path)?;
    let text = if held.try_lock().is_ok() { LOCKED } else { b"beating" };
    held.write_all_at(text, 0)?;
    let (stop, stopped) = mpsc::channel();
    let thread = std::thread::Builder::new().spawn(move || {
        while stopped.recv_timeout(HEARTBEAT_INTERVAL) == Err(RecvTimeoutError::Timeout) {
            // Reopen the file each time: other hosts see a write only after a close, and an old handle may be stale.
            let _ = File::options().write(true).open(&path).and_then(|file| file.write_all_at(text, 0));
        }
        drop(held);
    })?;
    Ok(Heartbeat { stop, thread })
}

fn workers_in(parent_dir: &Path) -> Result<Vec<OtherWorker>> {
    let entries = reading::listing(&user_paths::real_path(parent_dir)).known()?.into_iter().flatten();
    let other = |name: std::ffi::OsString| OtherWorker {
        owner: name.to_str().and_then(Owner::parse),
        folder: parent_dir.join(name),
    };
    Ok(entries.map(|entry| other(entry.file_name())).collect())
}

/// Returns the latest modification time of `path` and everything in it, or `None` if it is gone.
fn last_change(path: &Path) -> Result<Option<SystemTime>> {
    let Some(entry) = reading::symlink_metadata(path).known()? else { return Ok(None) };
    let mut last = Some(entry.modified()?);
    if entry.is_dir() {
        // Another user's folder may be unreadable, and then only its own time is known.
        for child in reading::listing(path).unless_transient()?.unwrap_or_default() {
            last = last.max(last_change(&child.path())?);
        }
    }
    Ok(last)
}

impl OtherWorker {
    /// Names the process in a message.
    pub fn describe(&self) -> String {
        match &self.owner {
            Some(owner) => format!("pid {} on {}", owner.process.pid, owner.host),
            None => "another trainctl".to_owned(),
        }
    }

    /// Says what the user can do if that process is no longer running.
    pub fn remedy(&self) -> String {
        let max_wait = text::pluralize(MAX_SILENCE.as_secs() / 60, "minute");
        format!("if that process has ended, remove {}, or wait up to {max_wait}", self.folder.display())
    }

    /// Whether the owner has ended. This checks the process if it can, then its lock, and otherwise how long it has
    /// been silent.
    fn is_abandoned(&self, now: SystemTime) -> Result<bool> {
        let own = Owner::this_process(&self.folder)?;
        let mut max_silence = MAX_SILENCE;
        if let Some(owner) = &self.owner {
            if owner.scope == own.scope {
                return Ok(!owner.process.is_alive());
            }
            // The folder is on a local disk for both processes, so they share a kernel and the lock is reliable.
            let heartbeat_file = self.folder.join(HEARTBEAT_FILE);
            if owner.is_local
                && own.is_local
                && fs::read(&heartbeat_file).is_ok_and(|text| text == LOCKED)
                && let Ok(is_held) = lock::is_held(&heartbeat_file)
            {
                return Ok(!is_held);
            }
            if owner.host == own.host {
                max_silence = MAX_SILENCE_ON_THIS_HOST;
            }
        }
        Ok(last_change(&self.folder)?
            .is_none_or(|last| now.duration_since(last).is_ok_and(|silence| silence > max_silence)))
    }
}

impl Owner {
    fn this_process(folder: &Path) -> io::Result<Self> {
        let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id")?;
        let namespace = fs::read_link("/proc/self/ns/pid").unwrap_or_default();
        let is_plain = |letter: char| letter.is_ascii_alphanumeric() || "-.".contains(letter);
        Ok(Self {
            host: sys::host_name().replace(|letter| !is_plain(letter), "-"),
            process: ProcessId::of(std::process::id()).ok_or(ErrorKind::NotFound)?,
            scope: crate::text::digest(&(boot, namespace, user::uid())),
            is_local: mounts::is_local(&user_paths::real_path(folder)),
        })
    }

    fn name(&self) -> String {
        let Self { host, process: ProcessId { pid, start }, scope, is_local } = self;
        format!("{host}_{pid}_{start}_{scope}_{}", if *is_local { "local" } else { "shared" })
    }

    fn parse(name: &str) -> Option<Self> {
        let [host, pid, start, scope, disk] = name.split('_').collect::<Vec<_>>().try_into().ok()?;
        let process = ProcessId { pid: pid.parse().ok()?, start: start.parse().ok()? };
        Some(Self { host: host.to_owned(), process, scope: scope.to_owned(), is_local: disk == "local" })
    }
}

/// Creates a temporary file in `folder`, which gets its final name once it is complete. The umask decides its mode.
pub(super) fn part_file(folder: &Path) -> io::Result<NamedTempFile> {
    tempfile::Builder::new()
        .prefix(".trainctl-part-")
        .permissions(fs::Permissions::from_mode(0o666))
        .tempfile_in(folder)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn work_is_cleared_only_once_its_owner_has_ended_or_has_long_been_silent() {
        let parent_dir = tempfile::tempdir().unwrap();
        let own = Owner::this_process(parent_dir.path()).unwrap();
        let Owner { host, scope, .. } = &own;
        let parent = ProcessId::of(std::os::unix::process::parent_id()).unwrap();
        // Each case has a folder's name, its minutes of silence, and whether it should be kept.
        let cases = [
            (format!("{host}_{}_{}_{scope}_shared", parent.pid, parent.start), 600, true),
            (format!("{host}_{}_{}_{scope}_shared", parent.pid, parent.start + 1), 0, false),
            (format!("{host}_1_1_rebooted_shared"), 0, true),
            (format!("{host}_2_1_rebooted_shared"), 2, false),
            ("far_1_1_elsewhere_shared".to_owned(), 14, true),
            ("far_2_1_elsewhere_shared".to_owned(), 16, false),
            ("far_3_1_container_local".to_owned(), 0, !own.is_local),
            ("0-of-2".to_owned(), 14, true),
            ("all".to_owned(), 16, false),
        ];
        for (name, minutes, _) in &cases {
            let folder = parent_dir.path().join(name);
            let then = SystemTime::now() - Duration::from_secs(minutes * 60);
            fs::create_dir(&folder).unwrap();
            fs::write(folder.join(HEARTBEAT_FILE), LOCKED).unwrap();
            for path in [folder.join(HEARTBEAT_FILE), folder] {
                File::open(path).unwrap().set_modified(then).unwrap();
            }
        }
        let others = StagingDir::open(parent_dir.path()).unwrap().others().unwrap();
        for (name, _, stays) in &cases {
            assert_eq!(parent_dir.path().join(name).exists(), *stays, "{name}");
        }
        assert_eq!(others.len(), fs::read_dir(parent_dir.path()).unwrap().count());
    }
}
