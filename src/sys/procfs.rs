//! Reads the table of processes, and facts about each process, from `/proc`.
//!
//! The shim compiles this file too, so it uses only the standard library and not the `procfs` crate. A process can exit
//! at any moment, and may belong to another user, so a failed read gives `None` or an empty value.

use std::collections::{HashMap, HashSet, VecDeque};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::{fmt, fs};

/// Identifies a process within one boot. The start time distinguishes it from a later process with the same pid.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ProcessId {
    pub pid: u32,
    /// The start time in clock ticks since boot. It is the same inside and outside a container.
    pub start: u64,
}

impl ProcessId {
    /// Identifies the process that has `pid` now, if there is one.
    pub fn of(pid: u32) -> Option<Self> {
        Process::read(pid).map(|process| process.id)
    }

    pub fn is_alive(self) -> bool {
        Self::of(self.pid) == Some(self)
    }

    /// Parses `PID:START`, which is the form that `Display` writes.
    pub fn parse(text: &str) -> Option<Self> {
        let (pid, start) = text.split_once(':')?;
        Some(Self { pid: pid.parse().ok()?, start: start.parse().ok()? })
    }
}

impl fmt::Display for ProcessId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.pid, self.start)
    }
}

/// A process, as `/proc/PID/stat` described it at one moment. The methods read further files when they are called.
#[derive(Clone, Debug)]
pub struct Process {
    pub id: ProcessId,
    pub parent: u32,
    /// The process's name, which the kernel cuts to 15 bytes.
    pub comm: String,
    /// The state as `ps` shows it, such as `R` (runnable), `D` (blocked in the kernel) or `T` (stopped).
    pub state: char,
    pub resident_pages: u64,
    /// The process was forked and has not called `exec`, like a data loader's worker.
    pub is_fork_without_exec: bool,
    /// The process is exiting, so its command line and environment may be gone already.
    pub is_exiting: bool,
}

impl Process {
    /// Reads a process. Returns `None` if it is gone or is a zombie.
    pub fn read(pid: u32) -> Option<Self> {
        Self::parse(pid, &String::from_utf8_lossy(&fs::read(file(pid, "stat")).ok()?))
    }

    fn parse(pid: u32, stat: &str) -> Option<Self> {
        // The positions of the fields that follow the name.
        const STATE: usize = 0;
        const PARENT: usize = 1;
        const FLAGS: usize = 6;
        const THREADS: usize = 17;
        const START_TIME: usize = 19;
        const RESIDENT_PAGES: usize = 21;

        const PF_EXITING: u64 = 0x4;
        const PF_FORKNOEXEC: u64 = 0x40;

        // The name is in parentheses, and may itself contain spaces and parentheses.
        let (head, tail) = stat.rsplit_once(')')?;
        let fields: Vec<&str> = tail.split_ascii_whitespace().collect();
        let number = |index: usize| fields.get(index)?.parse::<u64>().ok();
        let state = *fields.get(STATE)?;
        // A process whose main thread has exited shows as a zombie, while its other threads still hold files and GPUs.
        if matches!(state, "Z" | "X") && number(THREADS)? <= 1 {
            return None;
        }
        Some(Self {
            id: ProcessId { pid, start: number(START_TIME)? },
            parent: u32::try_from(number(PARENT)?).ok()?,
            comm: head.split_once('(')?.1.to_owned(),
            state: state.chars().next()?,
            resident_pages: number(RESIDENT_PAGES)?,
            is_fork_without_exec: number(FLAGS)? & PF_FORKNOEXEC != 0,
            is_exiting: number(FLAGS)? & PF_EXITING != 0,
        })
    }

    /// Returns the command line, starting with the program. Empty arguments are left out.
    pub fn arguments(&self) -> Vec<String> {
        self.nul_separated("cmdline")
    }

    /// Returns the `NAME=value` entries as of the last `exec`. The list is empty for another user's process.
    pub fn environment(&self) -> Vec<String> {
        self.nul_separated("environ")
    }

    /// Returns the value of one environment variable.
    pub fn variable(&self, name: &str) -> Option<String> {
        self.environment().iter().find_map(|entry| Some(entry.strip_prefix(name)?.strip_prefix('=')?.to_owned()))
    }

    /// Whether the process's executable has been deleted or replaced since it started, as by an upgrade.
    pub fn has_replaced_executable(&self) -> bool {
        self.link("exe").is_some_and(|program| program.to_string_lossy().ends_with(" (deleted)"))
    }

    /// Returns the target of a link in `/proc/PID`, such as `exe`, `cwd` or `fd/1`.
    pub fn link(&self, name: &str) -> Option<PathBuf> {
        fs::read_link(file(self.id.pid, name)).ok()
    }

    /// Returns the pid that the process sees for itself, which differs from the host's if it is in a container.
    pub fn inner_pid(&self) -> u32 {
        self.status_numbers("NSpid:").last().copied().unwrap_or(self.id.pid)
    }

    /// Returns the effective user id.
    pub fn uid(&self) -> Option<u32> {
        self.status_numbers("Uid:").get(1).copied()
    }

    /// Returns the effective group id.
    pub fn gid(&self) -> Option<u32> {
        self.status_numbers("Gid:").get(1).copied()
    }

    /// Returns the text of `uid_map` or `gid_map`, for a `kind` of `uid` or `gid`. A kernel without user namespaces has
    /// no such file, and gives the identity map.
    pub fn id_map(&self, kind: &str) -> String {
        fs::read_to_string(file(self.id.pid, &format!("{kind}_map"))).unwrap_or_else(|_| format!("0 0 {}", u32::MAX))
    }

    /// Returns the id of the process's container, which container engines put in the cgroup's name as 64 hex digits.
    pub fn container_id(&self) -> Option<String> {
        let cgroups = fs::read_to_string(file(self.id.pid, "cgroup")).ok()?;
        cgroups
            .rsplit(|character: char| !character.is_ascii_hexdigit())
            .find(|word| word.len() == 64)
            .map(str::to_owned)
    }

    /// Returns the name of the kernel function in which the process is sleeping.
    pub fn wait_channel(&self) -> String {
        fs::read_to_string(file(self.id.pid, "wchan")).unwrap_or_default()
    }

    /// Returns the text of the process's `mountinfo`, which any user may read.
    pub fn mounts(&self) -> String {
        String::from_utf8_lossy(&fs::read(file(self.id.pid, "mountinfo")).unwrap_or_default()).into_owned()
    }

    /// Returns the start time in seconds since the Unix epoch.
    pub fn started_at(&self) -> Option<u64> {
        const TICKS_PER_SECOND: u64 = 100;
        let stat = fs::read_to_string("/proc/stat").ok()?;
        let booted: u64 = stat.lines().find_map(|line| line.strip_prefix("btime "))?.parse().ok()?;
        Some(booted + self.id.start.div_ceil(TICKS_PER_SECOND))
    }

    /// Lists the files that the process has open for writing.
    pub fn files_being_written(&self) -> Vec<PathBuf> {
        self.open_files().into_iter().filter_map(|(file, for_writing)| for_writing.then_some(file)).collect()
    }

    /// Lists the process's open files, each with whether it is open for writing.
    pub fn open_files(&self) -> Vec<(PathBuf, bool)> {
        let descriptors = fs::read_dir(file(self.id.pid, "fd")).into_iter().flatten().flatten();
        // The link's own mode shows how the file was opened.
        descriptors
            .filter_map(|entry| Some((fs::read_link(entry.path()).ok()?, entry.metadata().ok()?.mode() & 0o200 != 0)))
            .collect()
    }

    /// Returns the numbers on the line of `/proc/PID/status` that starts with `label`.
    fn status_numbers(&self, label: &str) -> Vec<u32> {
        let status = fs::read(file(self.id.pid, "status")).unwrap_or_default();
        let status = String::from_utf8_lossy(&status);
        let line = status.lines().find_map(|line| line.strip_prefix(label)).unwrap_or_default();
        line.split_ascii_whitespace().filter_map(|word| word.parse().ok()).collect()
    }

    fn nul_separated(&self, name: &str) -> Vec<String> {
        let bytes = fs::read(file(self.id.pid, name)).unwrap_or_default();
        let entries = bytes.split(|byte| *byte == 0).filter(|entry| !entry.is_empty());
        entries.map(|entry| String::from_utf8_lossy(entry).into_owned()).collect()
    }
}

/// A snapshot of all running processes. Reading it takes time, so it may not be exactly consistent.
pub struct ProcessTable {
    processes: HashMap<u32, Process>,
    children: HashMap<u32, Vec<u32>>,
}

impl ProcessTable {
    pub fn read() -> Self {
        let mut table = Self { processes: HashMap::new(), children: HashMap::new() };
        for process in processes_by_descending_pid() {
            table.children.entry(process.parent).or_default().push(process.id.pid);
            table.processes.insert(process.id.pid, process);
        }
        for children in table.children.values_mut() {
            children.sort_unstable();
        }
        table
    }

    pub fn all(&self) -> impl Iterator<Item = &Process> {
        self.processes.values()
    }

    pub fn get(&self, pid: u32) -> Option<&Process> {
        self.processes.get(&pid)
    }

    /// Returns those of `roots` that are running, and all their descendants, in breadth-first order. Each process
    /// appears once.
    pub fn with_descendants(&self, roots: &[ProcessId]) -> Vec<&Process> {
        let running = roots.iter().filter(|root| self.get(root.pid).is_some_and(|process| process.id == **root));
        let mut queue: VecDeque<u32> = running.map(|root| root.pid).collect();
        let mut seen = HashSet::new();
        let mut family = Vec::new();
        while let Some(pid) = queue.pop_front() {
            if !seen.insert(pid) {
                continue;
            }
            if let Some(process) = self.get(pid) {
                family.push(process);
            }
            if let Some(children) = self.children.get(&pid) {
                queue.extend(children);
            }
        }
        family
    }

    /// Iterates over a process's ancestors, starting with its parent. It stops after 256, because a table that was read
    /// while pids were being reused can contain a cycle.
    pub fn ancestors<'a>(&'a self, process: &Process) -> impl Iterator<Item = &'a Process> + use<'a> {
        std::iter::successors(self.get(process.parent), |process| self.get(process.parent)).take(256)
    }

    /// Lists the processes whose environment has `name` set to `value`.
    pub fn with_variable(&self, name: &str, value: &str) -> Vec<ProcessId> {
        self.all()
            .filter(|process| process.variable(name).as_deref() == Some(value))
            .map(|process| process.id)
            .collect()
    }
}

/// Iterates over the running processes from the highest pid down. Each process is read only when the iterator reaches
/// it.
pub fn processes_by_descending_pid() -> impl Iterator<Item = Process> {
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    let pids: Vec<u32> = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect();
    pids.into_iter().rev().filter_map(Process::read)
}

/// Returns the kernel's random id for this boot. A [`ProcessId`] is meaningful only within one boot.
pub fn boot_id() -> String {
    fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default().trim().to_owned()
}

fn file(pid: u32, name: &str) -> PathBuf {
    PathBuf::from(format!("/proc/{pid}/{name}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn stat(name: &str, state: &str, threads: u32) -> String {
        format!("7 ({name}) {state} 3 7 7 0 -1 0 0 0 0 0 0 0 0 0 20 0 {threads} 0 555 1000 42 0")
    }

    #[test]
    fn a_name_cannot_forge_the_fields_after_it() {
        let process = Process::parse(7, &stat("a) Z 1 (b", "S", 1)).unwrap();
        assert_eq!((process.comm.as_str(), process.parent, process.id.start), ("a) Z 1 (b", 3, 555));
    }

    #[test]
    fn a_zombie_is_dead_once_its_threads_are() {
        assert!(Process::parse(7, &stat("python", "Z", 1)).is_none());
        assert!(Process::parse(7, &stat("python", "Z", 4)).is_some());
    }

    #[test]
    fn a_reused_pid_is_another_process() {
        let me = ProcessId::of(std::process::id()).unwrap();
        assert!(me.is_alive());
        assert!(!ProcessId { start: me.start + 1, ..me }.is_alive());
    }
}
