//! Reads `/proc`. The shim compiles this file too, so it uses the standard library alone.

use std::collections::HashMap;
use std::path::PathBuf;
use std::{fmt, fs};

/// A process within one boot. The start time tells it from a later one with the same pid.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ProcessId {
    pub pid: u32,
    /// Clock ticks since boot: the same number inside and outside a container.
    pub start: u64,
}

impl ProcessId {
    pub fn of(pid: u32) -> Option<Self> {
        Process::read(pid).map(|process| process.id)
    }

    pub fn is_alive(self) -> bool {
        Self::of(self.pid) == Some(self)
    }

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

#[derive(Clone, Debug)]
pub struct Process {
    pub id: ProcessId,
    pub parent: u32,
    pub comm: String,
    pub state: char,
    pub resident_pages: u64,
    /// It is a fork that has run no program of its own.
    pub is_a_copy: bool,
    /// Its command line and environment may be gone already.
    pub is_exiting: bool,
}

impl Process {
    /// `None` for a process that is gone or a zombie.
    pub fn read(pid: u32) -> Option<Self> {
        Self::parse(pid, &String::from_utf8_lossy(&fs::read(file(pid, "stat")).ok()?))
    }

    fn parse(pid: u32, stat: &str) -> Option<Self> {
        const PF_EXITING: u64 = 0x4;
        const PF_FORKNOEXEC: u64 = 0x40;
        // The name may hold spaces and parentheses itself.
        let (head, tail) = stat.rsplit_once(')')?;
        let fields: Vec<&str> = tail.split_ascii_whitespace().collect();
        let number = |index: usize| fields.get(index)?.parse::<u64>().ok();
        // A leader shows as a zombie while its other threads still hold files and GPUs.
        if matches!(*fields.first()?, "Z" | "X") && number(17)? <= 1 {
            return None;
        }
        Some(Self {
            id: ProcessId { pid, start: number(19)? },
            parent: u32::try_from(number(1)?).ok()?,
            comm: head.split_once('(')?.1.to_owned(),
            state: fields.first()?.chars().next()?,
            resident_pages: number(21)?,
            is_a_copy: number(6)? & PF_FORKNOEXEC != 0,
            is_exiting: number(6)? & PF_EXITING != 0,
        })
    }

    pub fn arguments(&self) -> Vec<String> {
        self.nul_separated("cmdline")
    }

    /// `NAME=value` entries as of the last exec; empty for another user's process.
    pub fn environment(&self) -> Vec<String> {
        self.nul_separated("environ")
    }

    pub fn variable(&self, name: &str) -> Option<String> {
        self.environment().iter().find_map(|entry| Some(entry.strip_prefix(name)?.strip_prefix('=')?.to_owned()))
    }

    pub fn runs_a_replaced_program(&self) -> bool {
        self.link("exe").is_some_and(|program| program.to_string_lossy().ends_with(" (deleted)"))
    }

    /// Where `exe`, `cwd` or `fd/N` points.
    pub fn link(&self, name: &str) -> Option<PathBuf> {
        fs::read_link(file(self.id.pid, name)).ok()
    }

    /// The pid that the process sees for itself, which differs in a container.
    pub fn inner_pid(&self) -> u32 {
        self.status_numbers("NSpid:").last().copied().unwrap_or(self.id.pid)
    }

    pub fn uid(&self) -> Option<u32> {
        self.status_numbers("Uid:").get(1).copied()
    }

    pub fn gid(&self) -> Option<u32> {
        self.status_numbers("Gid:").get(1).copied()
    }

    /// `kind` is `uid` or `gid`. A kernel with no user namespaces has no such file.
    pub fn id_map(&self, kind: &str) -> String {
        fs::read_to_string(file(self.id.pid, &format!("{kind}_map"))).unwrap_or_else(|_| format!("0 0 {}", u32::MAX))
    }

    /// The 64-digit id that container engines put in the cgroup's name.
    pub fn container_id(&self) -> Option<String> {
        let cgroups = fs::read_to_string(file(self.id.pid, "cgroup")).ok()?;
        cgroups
            .rsplit(|character: char| !character.is_ascii_hexdigit())
            .find(|word| word.len() == 64)
            .map(str::to_owned)
    }

    /// The kernel function in which it sleeps.
    pub fn waits_in(&self) -> String {
        fs::read_to_string(file(self.id.pid, "wchan")).unwrap_or_default()
    }

    /// Its mount table, which any user may read.
    pub fn mounts(&self) -> String {
        String::from_utf8_lossy(&fs::read(file(self.id.pid, "mountinfo")).unwrap_or_default()).into_owned()
    }

    /// Seconds since the epoch.
    pub fn started_at(&self) -> Option<u64> {
        const TICKS_PER_SECOND: u64 = 100;
        let stat = fs::read_to_string("/proc/stat").ok()?;
        let booted: u64 = stat.lines().find_map(|line| line.strip_prefix("btime "))?.parse().ok()?;
        Some(booted + self.id.start.div_ceil(TICKS_PER_SECOND))
    }

    pub fn files_being_written(&self) -> Vec<PathBuf> {
        self.open_files().into_iter().filter_map(|(file, for_writing)| for_writing.then_some(file)).collect()
    }

    /// Each with whether it is open for writing.
    pub fn open_files(&self) -> Vec<(PathBuf, bool)> {
        use std::os::unix::fs::MetadataExt;
        let descriptors = fs::read_dir(file(self.id.pid, "fd")).into_iter().flatten().flatten();
        // The link's own mode shows how the file was opened.
        descriptors
            .filter_map(|entry| Some((fs::read_link(entry.path()).ok()?, entry.metadata().ok()?.mode() & 0o200 != 0)))
            .collect()
    }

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

/// Every live process at about one instant.
pub struct Table {
    processes: HashMap<u32, Process>,
    children: HashMap<u32, Vec<u32>>,
}

impl Table {
    pub fn read() -> Self {
        let mut table = Self { processes: HashMap::new(), children: HashMap::new() };
        for process in highest_first() {
            table.children.entry(process.parent).or_default().push(process.id.pid);
            table.processes.insert(process.id.pid, process);
        }
        table.children.values_mut().for_each(|children| children.sort_unstable());
        table
    }

    pub fn all(&self) -> impl Iterator<Item = &Process> {
        self.processes.values()
    }

    pub fn get(&self, pid: u32) -> Option<&Process> {
        self.processes.get(&pid)
    }

    /// Those of `roots` that are alive and all that is below them, each process once.
    pub fn family(&self, roots: &[ProcessId]) -> Vec<&Process> {
        let alive = roots.iter().filter(|root| self.get(root.pid).is_some_and(|process| process.id == **root));
        let mut queue: std::collections::VecDeque<u32> = alive.map(|root| root.pid).collect();
        let mut seen = std::collections::HashSet::new();
        let mut family = Vec::new();
        while let Some(pid) = queue.pop_front() {
            if seen.insert(pid) {
                family.extend(self.get(pid));
                queue.extend(self.children.get(&pid).into_iter().flatten());
            }
        }
        family
    }

    /// Parent first. Bounded, because a table that was read while pids were reused can hold a cycle.
    pub fn ancestors<'a>(&'a self, process: &Process) -> impl Iterator<Item = &'a Process> + use<'a> {
        std::iter::successors(self.get(process.parent), |process| self.get(process.parent)).take(256)
    }

    pub fn with_variable(&self, name: &str, value: &str) -> Vec<ProcessId> {
        self.all()
            .filter(|process| process.variable(name).as_deref() == Some(value))
            .map(|process| process.id)
            .collect()
    }
}

/// Each is read only when it is asked for.
pub fn highest_first() -> impl Iterator<Item = Process> {
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    let pids: Vec<u32> = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect();
    pids.into_iter().rev().filter_map(Process::read)
}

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
