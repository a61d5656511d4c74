//! A folder for one process's work in progress, which also shows other processes that the work goes on.
//!
//! A lock cannot show that: on a network file system it may hold for one host alone, or not exist. So the folder's
//! name says whose it is, and its owner keeps rewriting a file in it. It is removed only once that owner is known to
//! have ended, or has long been silent.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread::JoinHandle;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, bail};

use super::user_paths;
use crate::progress_sink::ProgressSink;
use crate::sys::procfs::ProcessId;
use crate::sys::{self, files, lock, mounts, reading, user};
use crate::text;

const BEAT: &str = ".beat";
/// What that file holds once its owner has locked it.
const LOCKED: &[u8] = b"locked";
const BEAT_EVERY: Duration = Duration::from_secs(5);
const LONGEST_SILENCE: Duration = Duration::from_secs(15 * 60);
/// From before this host's last boot, or from another of its containers. No network lies between.
const LONGEST_SILENCE_ON_THIS_HOST: Duration = Duration::from_secs(60);

pub struct StagingDir {
    folder: PathBuf,
    beating: Option<(mpsc::Sender<()>, JoinHandle<()>)>,
}

/// Work that another process may still be doing.
pub struct Other {
    folder: PathBuf,
    owner: Option<Owner>,
}

struct Owner {
    host: String,
    process: ProcessId,
    /// Stands for the boot, the namespace and the user, within which `process` can be looked up.
    scope: String,
    /// The folder is on the owner's own disk.
    is_local: bool,
}

impl StagingDir {
    /// `home` holds nothing but workplaces.
    pub fn open(home: &Path) -> Result<Self> {
        if home.is_symlink() {
            bail!("{} is a link, which trainctl does not follow; remove it", home.display());
        }
        let folder = home.join(Owner::this_process(home)?.name());
        // The last to leave removes `home`, perhaps at this very moment.
        let created = files::create_dir_all(&folder).or_else(|_| files::create_dir_all(&folder));
        let unwritable = || format!("cannot write to {}", home.display());
        created.with_context(unwritable)?;
        let mut workplace = Self { folder, beating: None };
        workplace.beating = Some(keep_beating(workplace.folder.join(BEAT)).with_context(unwritable)?);
        Ok(workplace)
    }

    /// Waits until nobody else works in `home`. Of two that come at once, at least one sees the other.
    pub fn open_alone(home: &Path, doing: &str, sink: &dyn ProgressSink) -> Result<Self> {
        let mut is_the_first_look = true;
        loop {
            sink.check_cancelled()?;
            let workplace = Self::open(home)?;
            let Some(other) = workplace.others()?.pop() else { return Ok(workplace) };
            drop(workplace);
            if std::mem::take(&mut is_the_first_look) {
                sink.note(&format!("waiting for {}, which is {doing}; {}", other.who(), other.way_out()));
            }
            // At random, so that two who have both stepped back do not meet again.
            let pause = u64::from_str_radix(&sys::unique_token(), 16).unwrap_or(0) % 900;
            std::thread::sleep(Duration::from_millis(100 + pause));
        }
    }

    pub fn path(&self) -> &Path {
        &self.folder
    }

    /// Those that may be at work beside this one. It removes what the rest have left.
    pub fn others(&self) -> Result<Vec<Other>> {
        // The hosts' clocks may differ, so the time is taken from the file system.
        let now = last_change(&self.folder)?.context("its own folder has been removed; run it again")?;
        let (mut others, home) = (Vec::new(), self.folder.parent().unwrap_or(&self.folder));
        for other in all_in(home)?.into_iter().filter(|other| other.folder != self.folder) {
            if other.is_abandoned(now)? {
                // A teammate's may be closed to this user.
                let _ = fs::remove_dir_all(&other.folder).or_else(|_| fs::remove_file(&other.folder));
            } else {
                others.push(other);
            }
        }
        Ok(others)
    }

    /// Whether anybody may be at work in `home`. It changes nothing.
    pub fn is_attended(home: &Path) -> Result<bool> {
        all_in(home)?.iter().try_fold(false, |found, other| Ok(found || !other.is_abandoned(SystemTime::now())?))
    }
}

impl Drop for StagingDir {
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.beating.take() {
            drop(stop);
            let _ = thread.join();
        }
        let _ = fs::remove_dir_all(&self.folder);
        let _ = self.folder.parent().map(fs::remove_dir);
    }
}

fn keep_beating(path: PathBuf) -> io::Result<(mpsc::Sender<()>, JoinHandle<()>)> {
    let held = File::options().write(true).create(true).truncate(false).mode(files::PRIVATE).open(&path)?;
    let text = if held.try_lock().is_ok() { LOCKED } else { b"beating" };
    held.write_all_at(text, 0)?;
    let (stop, stopped) = mpsc::channel();
    let thread = std::thread::Builder::new().spawn(move || {
        while stopped.recv_timeout(BEAT_EVERY) == Err(RecvTimeoutError::Timeout) {
            // Opened anew, because closing is what shows a write to other hosts, and an old handle may be stale.
            let _ = File::options().write(true).open(&path).and_then(|file| file.write_all_at(text, 0));
        }
        drop(held);
    })?;
    Ok((stop, thread))
}

fn all_in(home: &Path) -> Result<Vec<Other>> {
    let entries = reading::listing(&user_paths::real(home)).known()?.into_iter().flatten();
    let other =
        |name: std::ffi::OsString| Other { owner: name.to_str().and_then(Owner::parse), folder: home.join(name) };
    Ok(entries.map(|entry| other(entry.file_name())).collect())
}

/// Of an entry and all that it holds. `None` if it is gone.
fn last_change(path: &Path) -> Result<Option<SystemTime>> {
    let Some(entry) = reading::entry(path).known()? else { return Ok(None) };
    let mut last = Some(entry.modified()?);
    let inside = if entry.is_dir() { reading::listing(path).known() } else { Ok(None) };
    // A teammate's folder may be closed, and then nothing more can be learned of it.
    for entry in inside.or_else(|why| if why.is_transient { Err(why) } else { Ok(None) })?.into_iter().flatten() {
        last = last.max(last_change(&entry.path())?);
    }
    Ok(last)
}

impl Other {
    pub fn who(&self) -> String {
        let named = |owner: &Owner| format!("pid {} on {}", owner.process.pid, owner.host);
        self.owner.as_ref().map_or_else(|| "another trainctl".to_owned(), named)
    }

    pub fn way_out(&self) -> String {
        let patience = text::count(LONGEST_SILENCE.as_secs() / 60, "minute");
        format!("if that has ended, remove {}, or wait up to {patience}", self.folder.display())
    }

    fn is_abandoned(&self, now: SystemTime) -> Result<bool> {
        let (own, mut patience) = (Owner::this_process(&self.folder)?, LONGEST_SILENCE);
        if let Some(owner) = &self.owner {
            if owner.scope == own.scope {
                return Ok(!owner.process.is_alive());
            }
            // Both see it on their own disk, so one kernel keeps its lock.
            let beat = self.folder.join(BEAT);
            if owner.is_local
                && own.is_local
                && fs::read(&beat).is_ok_and(|text| text == LOCKED)
                && let Ok(is_held) = lock::is_held(&beat)
            {
                return Ok(!is_held);
            }
            patience = if owner.host == own.host { LONGEST_SILENCE_ON_THIS_HOST } else { patience };
        }
        Ok(last_change(&self.folder)?.is_none_or(|last| now.duration_since(last).is_ok_and(|span| span > patience)))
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
            scope: super::digest(&(boot, namespace, user::uid())),
            is_local: mounts::is_local(&user_paths::real(folder)),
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn work_is_cleared_only_once_its_owner_has_ended_or_has_long_been_silent() {
        let home = tempfile::tempdir().unwrap();
        let own = Owner::this_process(home.path()).unwrap();
        let (host, scope, parent) =
            (&own.host, &own.scope, ProcessId::of(std::os::unix::process::parent_id()).unwrap());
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
            let (folder, then) = (home.path().join(name), SystemTime::now() - Duration::from_secs(minutes * 60));
            fs::create_dir(&folder).unwrap();
            fs::write(folder.join(BEAT), LOCKED).unwrap();
            [folder.join(BEAT), folder].iter().for_each(|path| File::open(path).unwrap().set_modified(then).unwrap());
        }
        let others = StagingDir::open(home.path()).unwrap().others().unwrap();
        for (name, _, stays) in &cases {
            assert_eq!(home.path().join(name).exists(), *stays, "{name}");
        }
        assert_eq!(others.len(), fs::read_dir(home.path()).unwrap().count());
    }
}
