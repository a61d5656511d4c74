//! Has the probe say where each rank is, and tells which rank is somewhere else than the others.

use std::collections::HashMap;
use std::path::PathBuf;
use std::time::{Duration, Instant};
use std::{fs, io};

use super::{NodeFolder, protocol};
use crate::domain::run::Rank;
use crate::sys::procfs::Process;

const ANSWERS_WITHIN: Duration = Duration::from_secs(5);

pub struct Stack {
    pub rank: u32,
    pub pid: Option<u32>,
    /// As `ps` shows it.
    pub state: Option<char>,
    pub has_the_probe: bool,
    /// `None` for a rank that did not answer.
    pub text: Option<String>,
}

pub fn dump(folders: &[NodeFolder], ranks: &[Rank]) -> io::Result<Vec<Stack>> {
    let file_of =
        |rank: &Rank| Some(folders.get(rank.node)?.file(protocol::STACKS_DIR).join(rank.inner_pid.to_string()));
    let files: Vec<PathBuf> = ranks.iter().map(|rank| file_of(rank).unwrap_or_default()).collect();
    let stack = |(rank, file): (&Rank, &PathBuf)| Stack {
        rank: rank.rank,
        pid: rank.host_pid,
        state: rank.local_pid().and_then(Process::read).map(|process| process.state),
        has_the_probe: file.exists(),
        text: None,
    };
    let mut stacks: Vec<Stack> = ranks.iter().zip(&files).map(stack).collect();
    // Each dump is appended to the ones before.
    let read = || files.iter().map(|file| fs::read(file).unwrap_or_default()).collect::<Vec<_>>();
    let (before, began) = (read(), Instant::now());
    folders.iter().try_for_each(|folder| folder.request(protocol::REQUEST_STACKS))?;
    loop {
        std::thread::sleep(Duration::from_millis(100));
        let mut is_settled = true;
        for ((stack, before), after) in stacks.iter_mut().zip(&before).zip(read()) {
            let new = after.get(before.len()..).filter(|new| !new.is_empty());
            let text = new.map(|new| String::from_utf8_lossy(new).into_owned());
            is_settled &= text == stack.text && (text.is_some() || !stack.has_the_probe || stack.is_stopped());
            stack.text = text;
        }
        if is_settled || began.elapsed() > ANSWERS_WITHIN {
            return Ok(stacks);
        }
    }
}

impl Stack {
    fn is_stopped(&self) -> bool {
        matches!(self.state, Some('T' | 't'))
    }

    /// Of the main thread, which comes last. Innermost first.
    fn frames(&self) -> Vec<&str> {
        let main = self.text.as_deref().and_then(|text| text.rsplit("most recent call first):").next());
        main.into_iter().flat_map(str::lines).filter_map(|line| line.trim().strip_prefix("File ")).collect()
    }

    fn place(&self) -> String {
        match self.frames().first() {
            _ if self.is_stopped() => "stopped by a signal".to_owned(),
            Some(frame) => format!("at {frame}"),
            None if self.state == Some('D') => "stuck in the kernel, on a disk or a device".to_owned(),
            None if self.has_the_probe => "not answering".to_owned(),
            None => "running without the probe".to_owned(),
        }
    }

    /// Then it is a victim.
    fn waits_for_others(&self) -> bool {
        let is_a_wait = |frame: &&str| {
            ["torch/distributed/", "synchronize", "p2p_communication"].iter().any(|mark| frame.contains(mark))
        };
        self.frames().iter().take(3).any(is_a_wait)
    }
}

pub fn odd_one_out(stacks: &[Stack]) -> Option<String> {
    let mut by_place: HashMap<String, Vec<&Stack>> = HashMap::new();
    stacks.iter().for_each(|stack| by_place.entry(stack.place()).or_default().push(stack));
    let alike = |stack: &Stack| &by_place[&stack.place()];
    let suspicion =
        |stack: &&Stack| (!stack.is_stopped(), stack.text.is_some(), stack.waits_for_others(), alike(stack).len());
    let odd = stacks.iter().min_by_key(suspicion)?;
    let Some(other) = stacks.iter().filter(|other| other.place() != odd.place()).max_by_key(|other| alike(other).len())
    else {
        return Some(format!("every rank is {}", odd.place()));
    };
    let names =
        |stack| alike(stack).iter().map(|stack| format!("rank {}", stack.rank)).take(4).collect::<Vec<_>>().join(", ");
    let verdict = if suspicion(&odd) == suspicion(&other) { "no rank stands out" } else { "the odd one out" };
    Some(format!("{verdict}: {} is {}, while rank {} is {}", names(odd), odd.place(), other.rank, other.place()))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn verdict(files: &[&str]) -> String {
        let stack = |(rank, file): (u32, &&str)| {
            Stack {
            rank,
            pid: None,
            state: Some(if file.is_empty() { 'T' } else { 'S' }),
            has_the_probe: true,
            text: (!file.is_empty()).then(|| {
                format!("Thread 0x1 (most recent call first):\n  File \"{rank}.py\"\n\nThread 0x2 (most recent call first):\n  File \"{file}\"\n")
            }),
        }
        };
        odd_one_out(&(0..).zip(files).map(stack).collect::<Vec<_>>()).unwrap()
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
