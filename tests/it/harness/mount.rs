//! A FUSE file system that injects the faults that a test asks for. This drives `tests/rig/faulty_fs`, and needs root.
//!
//! A rule is `CALLS FAULT PATTERN [CALLER]`, such as `read,write EIO */journal.jsonl`. The first matching rule wins.
//!
//! - `CALLS` are among `getattr`, `setattr`, `truncate`, `readlink`, `open`, `create`, `opendir`, `readdir`, `mkdir`,
//!   `mknod`, `symlink`, `link`, `unlink`, `rmdir`, `rename`, `rename_flags` and `statfs`, which together are `meta`,
//!   and `fstat`, `read`, `write`, `fsync`, `flock` and `close`, on open files. `all` is every call except `close`.
//! - `FAULT` is an errno's name, `hang`, `stale` (for files that were opened before the rule came), or a wrong answer:
//!   `zeros` (bytes, sizes and free space), `empty` (files and folders) or `granted` (locks). It may follow `once:` or
//!   a share such as `30%`. The kernel repeats a call by path once after `ESTALE`, and a lookup after `ENOENT`.
//!   `count` injects nothing, and only counts the calls.
//! - `PATTERN` is a bash glob, which may use `@(one|other)`. It is matched against the path below the mount point,
//!   which starts with a slash. `*` also matches slashes.
//! - `CALLER` is a pattern for the name of the calling thread.
//!
//! A process in a call that hangs cannot die until the rule is gone.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::path::{Path, PathBuf};
use std::process::{Child, ChildStdout, Command, Stdio};
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};

use super::eventually;

/// Which kind of file system the mount imitates when no rule applies.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Habits {
    /// Every call is checked against the rules, and a lock applies across all mounts of the same disk.
    Plain,
    /// Like `Plain`, but the kernel caches folder lookups for a second, which avoids most calls.
    CachesFolders,
    /// Like BeeGFS: an open file cannot move to another folder, a lock applies to one mount only and ignores the rules,
    /// and `read` leaves nothing in the page cache.
    BeeGfs,
}

/// The path of the FUSE program, which is compiled on first use.
static PROGRAM: LazyLock<PathBuf> = LazyLock::new(|| {
    let sources = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/rig/faulty_fs");
    let text = ["main.c", "rules.c", "rules.h"].map(|file| fs::read(sources.join(file)).unwrap()).concat();
    let program = Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("faulty-{:.8}", blake3::hash(&text).to_hex()));
    // The sweep's cases build it concurrently, in namespaces with equal pids, so `mktemp` names the output.
    let build = r#"mkdir -p "${0%/*}" && own=$(mktemp "$0.XXXXXX") &&
        cc -O1 -Wall -Werror *.c $(pkg-config --cflags --libs fuse3) -o "$own" && mv "$own" "$0""#;
    if !program.exists() {
        assert!(Command::new("sh").args(["-c", build]).arg(&program).current_dir(sources).status().unwrap().success());
    }
    program
});

/// The FUSE process behind one mount. After a lazy unmount, it keeps serving the files that are still open.
struct Daemon {
    child: Child,
    answers: BufReader<ChildStdout>,
}

impl Daemon {
    /// Reads the process's reply: the number of faults injected, followed by the number of calls that each rule
    /// matched.
    fn answer(&mut self) -> Option<Vec<u64>> {
        let mut line = String::new();
        self.answers.read_line(&mut line).ok()?;
        line.trim().split(' ').map(|number| number.parse().ok()).collect()
    }

    fn ask(&mut self, line: &str) -> Option<Vec<u64>> {
        writeln!(self.child.stdin.as_ref()?, "{line}").ok()?;
        self.answer()
    }
}

/// A mount that passes calls through to a folder, except where a rule injects a fault.
pub struct FaultyMount {
    /// The mount point.
    pub point: PathBuf,
    /// The folder that really holds the files. Rules do not affect access through this path.
    pub disk: PathBuf,
    habits: Habits,
    daemons: Mutex<Vec<Daemon>>,
}

impl FaultyMount {
    /// Mounts the folder `disk` at `point`. Two mounts of one disk behave like two hosts. Drop the mount before the
    /// folder that contains it.
    pub fn new(disk: &Path, point: &Path, habits: Habits) -> Self {
        let [disk, point] = [disk, point].map(|folder| {
            fs::create_dir_all(folder).unwrap();
            folder.canonicalize().unwrap()
        });
        let mount = Self { point, disk, habits, daemons: Mutex::default() };
        mount.mount();
        mount
    }

    fn daemons(&self) -> MutexGuard<'_, Vec<Daemon>> {
        self.daemons.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Mounts the file system with no rules. Tests call this after `unmount`.
    pub fn mount(&self) {
        let mut command = Command::new(&*PROGRAM);
        command.current_dir("/").env("DISK", &self.disk).env("POINT", &self.point);
        match self.habits {
            Habits::Plain => &mut command,
            Habits::CachesFolders => command.env("CACHE_FOLDERS", "1"),
            Habits::BeeGfs => command.env("BEEGFS", "1"),
        };
        let mut child = eventually("the file system's program", || {
            command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().ok()
        });
        let mut daemon = Daemon { answers: BufReader::new(child.stdout.take().unwrap()), child };
        assert_eq!(daemon.answer(), Some(vec![0]), "{} could not be mounted", self.point.display());
        self.daemons().push(daemon);
    }

    /// Unmounts lazily, which leaves an empty mount point. Open files and containers keep using the old mount.
    pub fn unmount(&self) {
        assert!(unmount_lazily(&self.point));
    }

    /// Replaces the rules. The new rules are in effect when this returns.
    #[track_caller]
    pub fn set(&self, rules: &[&str]) {
        for daemon in self.daemons().iter_mut() {
            assert!(daemon.ask(&rules.join(";")).is_some(), "the file system did not take {rules:?}");
        }
    }

    /// Removes all rules, and lets hung calls continue.
    pub fn heal(&self) {
        for daemon in self.daemons().iter_mut() {
            daemon.ask("");
        }
    }

    /// Returns how many faults have been injected so far.
    pub fn fired(&self) -> u64 {
        self.daemons().iter_mut().filter_map(|daemon| daemon.ask("?")).map(|counts| counts[0]).sum()
    }

    /// Returns how many calls each current rule has matched on the newest mount.
    pub fn matched(&self) -> Vec<u64> {
        self.daemons().last_mut().unwrap().ask("?").unwrap().split_off(1)
    }

    /// Sets the rules, and waits until one of them has injected a fault.
    #[track_caller]
    pub fn set_until_fired(&self, rules: &[&str]) {
        let before = self.fired();
        self.set(rules);
        eventually("a call that meets the fault", || (self.fired() > before).then_some(()));
    }
}

/// Runs `umount --lazy`, and returns whether it succeeded.
pub fn unmount_lazily(point: &Path) -> bool {
    let unmount = Command::new("umount").args(["--lazy", "--no-canonicalize"]).arg(point).output();
    unmount.is_ok_and(|output| output.status.success())
}

impl Drop for FaultyMount {
    fn drop(&mut self) {
        self.heal();
        unmount_lazily(&self.point);
        for mut daemon in self.daemons().drain(..) {
            let _ = daemon.child.kill();
            let _ = daemon.child.wait();
        }
    }
}
