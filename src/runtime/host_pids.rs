//! Translates the pids inside a container to pids on the host.

use crate::sys::procfs::{self, Process, ProcessId};

/// Returns the host's pid for each of `processes`, which are ids as their container sees them.
///
/// `is_in_container` says whether a process of the host belongs to that container.
pub fn find(processes: &[ProcessId], is_in_container: impl Fn(&Process) -> bool) -> Vec<Option<u32>> {
    let mut found = vec![None; processes.len()];
    // A job's processes are usually among the newest, so the search can end long before all of /proc is read.
    let mut candidates = procfs::processes_by_descending_pid();
    while found.contains(&None)
        && let Some(candidate) = candidates.next()
    {
        let is_same = |inner: &ProcessId| {
            candidate.id.start == inner.start && candidate.inner_pid() == inner.pid && is_in_container(&candidate)
        };
        if let Some(index) = processes.iter().position(is_same) {
            found[index] = Some(candidate.id.pid);
        }
    }
    found
}
