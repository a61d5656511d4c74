//! Collects the Python stack of each rank, and finds the rank that is most likely to be the cause of a hang.
//!
//! The shim signals each rank, and the probe in the rank appends its stacks to a file in the node's folder.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};
use std::{fs, io};

use super::{NodeFolder, protocol};
use crate::domain::run::Rank;
use crate::sys::procfs::Process;

const DUMP_TIMEOUT: Duration = Duration::from_secs(5);

/// One rank's answer to a request for its stack.
pub struct Stack {
    pub rank: u32,
    /// The rank's pid on its host, if it is known.
    pub pid: Option<u32>,
    /// The process's state as `ps` shows it. It is known only for a rank on this host.
    pub state: Option<char>,
    /// Whether the probe is loaded in the rank. Without the probe, a rank cannot answer.
    pub has_probe: bool,
    /// The stacks of all threads, as Python's `faulthandler` prints them. It is `None` if the rank did not answer.
    pub text: Option<String>,
}

/// Asks every rank for its stacks, and waits up to 5 seconds for the answers. `folders` has one folder for each node.
pub fn dump(folders: &[NodeFolder], ranks: &[Rank]) -> io::Result<Vec<Stack>> {
    collect(folders, ranks, protocol::REQUEST_STACKS)
}

/// Does the same in the way that is safe for ranks which may be running. A rank that is badly stuck does not answer.
pub fn dump_from_threads(folders: &[NodeFolder], ranks: &[Rank]) -> io::Result<Vec<Stack>> {
    collect(folders, ranks, protocol::REQUEST_THREAD_STACKS)
}

fn collect(folders: &[NodeFolder], ranks: &[Rank], request: &str) -> io::Result<Vec<Stack>> {
    let mut files = Vec::new();
    let mut stacks = Vec::new();
    for rank in ranks {
        let file = dump_file(folders, rank).unwrap_or_default();
        stacks.push(Stack {
            rank: rank.rank,
            pid: rank.host_pid,
            state: rank.local_pid().and_then(Process::read).map(|process| process.state),
            has_probe: file.exists(),
            text: None,
        });
        files.push(file);
    }

    // The probe appends to its file, so the new dump is whatever follows the present content.
    let old_lengths: Vec<usize> = files.iter().map(|file| fs::read(file).unwrap_or_default().len()).collect();
    let started = Instant::now();
    for folder in folders {
        folder.request(request)?;
    }
    loop {
        std::thread::sleep(Duration::from_millis(100));
        let mut is_settled = true;
        for (index, stack) in stacks.iter_mut().enumerate() {
            let text = text_after(&files[index], old_lengths[index]);
            let is_still_writing = text != stack.text;
            let is_yet_to_answer = text.is_none() && stack.has_probe && !stack.is_stopped();
            if is_still_writing || is_yet_to_answer {
                is_settled = false;
            }
            stack.text = text;
        }
        if is_settled || started.elapsed() > DUMP_TIMEOUT {
            return Ok(stacks);
        }
    }
}

fn dump_file(folders: &[NodeFolder], rank: &Rank) -> Option<PathBuf> {
    Some(folders.get(rank.node)?.file(protocol::STACKS_DIR).join(rank.inner_pid.to_string()))
}

/// Returns what `file` holds after its first `offset` bytes, or `None` if there is nothing.
fn text_after(file: &Path, offset: usize) -> Option<String> {
    let bytes = fs::read(file).ok()?;
    (bytes.len() > offset).then(|| String::from_utf8_lossy(&bytes[offset..]).into_owned())
}

impl Stack {
    fn is_stopped(&self) -> bool {
        matches!(self.state, Some('T' | 't'))
    }

    /// Returns the frames of the main thread, innermost first. `faulthandler` prints that thread last.
    fn frames(&self) -> Vec<&str> {
        let main = self.text.as_deref().and_then(|text| text.rsplit("most recent call first):").next());
        main.into_iter().flat_map(str::lines).filter_map(|line| line.trim().strip_prefix("File ")).collect()
    }

    /// Describes where the rank is, in words that can follow "rank 3 is".
    fn location(&self) -> String {
        if self.is_stopped() {
            return "stopped by a signal".to_owned();
        }
        match self.frames().first() {
            Some(frame) => format!("at {frame}"),
            None if self.state == Some('D') => "stuck in the kernel, on a disk or a device".to_owned(),
            None if self.has_probe => "not answering".to_owned(),
            None => "running without the probe".to_owned(),
        }
    }

    /// Whether the rank is in a collective or a synchronization. Such a rank is probably blocked by the one at fault.
    fn is_waiting_for_peers(&self) -> bool {
        let is_a_wait = |frame: &&str| {
            ["torch/distributed/", "synchronize", "p2p_communication"].iter().any(|mark| frame.contains(mark))
        };
        self.frames().iter().take(3).any(is_a_wait)
    }
}

/// The stacks by where their ranks are.
struct Groups<'a>(HashMap<String, Vec<&'a Stack>>);

impl<'a> Groups<'a> {
    fn new(stacks: &'a [Stack]) -> Self {
        let mut by_location: HashMap<String, Vec<&Stack>> = HashMap::new();
        for stack in stacks {
            by_location.entry(stack.location()).or_default().push(stack);
        }
        Self(by_location)
    }

    fn of(&self, stack: &Stack) -> &[&'a Stack] {
        &self.0[&stack.location()]
    }

    /// The lowest key is the most suspicious: a stopped rank, then a rank that did not answer, then a rank that is not
    /// waiting for its peers, and then the rank at the rarest location.
    fn sort_key(&self, stack: &Stack) -> (bool, bool, bool, usize) {
        (!stack.is_stopped(), stack.text.is_some(), stack.is_waiting_for_peers(), self.of(stack).len())
    }
}

/// The most suspicious rank, and the innermost frames of its stack.
pub fn most_suspicious(stacks: &[Stack]) -> Option<(u32, String)> {
    const MAX_FRAMES: usize = 5;
    let groups = Groups::new(stacks);
    let odd = stacks.iter().min_by_key(|stack| groups.sort_key(stack))?;
    let frames = odd.frames().into_iter().take(MAX_FRAMES).collect::<Vec<_>>().join(", called from ");
    Some((odd.rank, if frames.is_empty() { "no stack was dumped".to_owned() } else { frames }))
}

/// Names the ranks that are most likely to be holding up the others, in one sentence. Returns `None` with no stacks.
pub fn odd_one_out(stacks: &[Stack]) -> Option<String> {
    let groups = Groups::new(stacks);
    let odd = stacks.iter().min_by_key(|stack| groups.sort_key(stack))?;

    let elsewhere = stacks.iter().filter(|other| other.location() != odd.location());
    let Some(other) = elsewhere.max_by_key(|other| groups.of(other).len()) else {
        return Some(format!("every rank is {}", odd.location()));
    };
    let names: Vec<String> = groups.of(odd).iter().take(4).map(|stack| format!("rank {}", stack.rank)).collect();
    let names = names.join(", ");
    let verdict = if groups.sort_key(odd) == groups.sort_key(other) { "no rank stands out" } else { "the odd one out" };
    Some(format!("{verdict}: {names} is {}, while rank {} is {}", odd.location(), other.rank, other.location()))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn verdict(files: &[&str]) -> String {
        let stacks: Vec<Stack> = (0..).zip(files).map(|(rank, file)| stack_in(rank, file)).collect();
        odd_one_out(&stacks).unwrap()
    }

    /// Makes the stack of a rank whose main thread is in `file`, or of a stopped rank if `file` is empty.
    fn stack_in(rank: u32, file: &str) -> Stack {
        let text = format!(
            "Thread 0x1 (most recent call first):\n  File \"{rank}.py\"\n\n\
             Thread 0x2 (most recent call first):\n  File \"{file}\"\n"
        );
        let (state, text) = if file.is_empty() { ('T', None) } else { ('S', Some(text)) };
        Stack { rank, pid: None, state: Some(state), has_probe: true, text }
    }

    #[test]
    fn the_odd_rank_is_the_silent_one_the_one_that_waits_for_nobody_or_the_rare_one() {
        assert!(verdict(&["a.py", "", "b.py"]).starts_with("the odd one out: rank 1 is stopped"));
        assert!(
            verdict(&["torch/distributed/c10d.py", "data.py"]).starts_with("the odd one out: rank 1 is at \"data.py\"")
        );
        assert!(verdict(&["a.py", "a.py", "b.py"]).starts_with("the odd one out: rank 2"));
        assert!(verdict(&["a.py", "b.py"]).starts_with("no rank stands out"));
        assert_eq!(verdict(&["a.py", "a.py"]), "every rank is at \"a.py\"");
    }
}
