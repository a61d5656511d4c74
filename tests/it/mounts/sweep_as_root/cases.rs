//! Defines the sweep's cases, their names, and how they are sampled.

use std::fmt;

use fastrand::Rng;

use crate::harness::OnMount::{self, Checkpoints, Everything, RuntimeDir};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Phase {
    Launch,
    Training,
    Save,
    Stop,
    Restart,
    Adoption,
    Prune,
}

pub const PHASES: [Phase; 7] = {
    use Phase::*;
    [Launch, Training, Save, Stop, Restart, Adoption, Prune]
};

const PARTS: [OnMount; 3] = [Everything, RuntimeDir, Checkpoints];

/// A kind of file: its name, the part of a project that holds it, and its path pattern. The pattern also matches the
/// temporary files that replace it.
type Kind = (&'static str, OnMount, &'static str);

const FILES: [Kind; 19] = [
    ("journal", RuntimeDir, "*journal.jsonl*"),
    ("snapshot", RuntimeDir, "*/snapshots*"),
    ("cache", RuntimeDir, "*cache.json*"),
    ("locks", Everything, "*@(.lock|/lock|supervisor.id)*"),
    ("shim-events", RuntimeDir, "*/shim.events"),
    ("probe-events", RuntimeDir, "*/@(probe.events|pulse)"),
    ("log", RuntimeDir, "*/job.log"),
    ("requests", RuntimeDir, "*/@(requests|signalled)*"),
    ("claim", RuntimeDir, "*/@(claim|boot)"),
    ("active-file", RuntimeDir, "*active_training.txt*"),
    ("runtime-dir", RuntimeDir, "/run/.runtime*"),
    ("owner", Checkpoints, "*owner.json*"),
    ("trackers", Checkpoints, "*latest_@(train_state|checkpointed)*"),
    ("metadata", Checkpoints, "*/iter_*/@(.metadata|metadata.json|train_state.pt|run_config.yaml)"),
    ("shards", Checkpoints, "*.distcp"),
    ("checksums", Checkpoints, "*/checksums*"),
    ("pins", Checkpoints, "*/pins*"),
    ("checkpoint-dir", Checkpoints, "/run/ckpt?(/*)"),
    ("everything", Everything, "*"),
];

const ERRORS: [&str; 5] = ["ENOENT", "EIO", "ESTALE", "EACCES", "hang"];

/// A kind of call: its name, the file system calls that it covers, and the wrong answers that they can give.
type Call = (&'static str, &'static str, &'static [&'static str]);

const CALLS: [Call; 12] = [
    ("getattr", "getattr,fstat", &["zeros"]),
    ("open", "open,create,opendir,mknod,symlink,link,readlink", &[]),
    ("read", "read", &["zeros", "empty"]),
    ("write", "write,truncate", &["stale"]),
    ("readdir", "readdir", &["empty"]),
    ("rename", "rename", &[]),
    ("unlink", "unlink,rmdir", &[]),
    ("mkdir", "mkdir", &[]),
    ("fsync", "fsync", &["stale"]),
    ("flock", "flock", &["granted"]),
    ("statfs", "statfs", &["zeros"]),
    ("all", "all", &["zeros", "empty", "stale"]),
];

/// How long a fault lasts. One duration is below trainctl's threshold for an outage, and the other is above it.
const SECONDS: [u64; 2] = [3, 7];

#[derive(Clone, Copy)]
pub struct Case {
    pub phase: Phase,
    file: Kind,
    call: Call,
    fault: &'static str,
    pub part: OnMount,
    pub seconds: u64,
}

impl Case {
    pub fn rule(&self) -> String {
        format!("{} {} {}", self.call.1, self.fault, self.file.2)
    }

    fn variants(self) -> Vec<Self> {
        let parts = PARTS.into_iter().filter(|part| [*part, self.file.1].contains(&Everything) || *part == self.file.1);
        parts.flat_map(|part| SECONDS.map(|seconds| Self { part, seconds, ..self })).collect()
    }

    pub fn named(name: &str) -> Self {
        let words: Vec<&str> = name.split('/').collect();
        let is_named = |(file, call): (Kind, Call)| u64::from(words.get(1..3) == Some(&[file.0, call.0]));
        let all = possible(PHASES.map(|_| pairs().map(is_named).collect()));
        let found = all.into_iter().flat_map(Self::variants).find(|case| case.to_string() == name);
        found.unwrap_or_else(|| panic!("no case is named {name}"))
    }
}

impl fmt::Display for Case {
    fn fmt(&self, to: &mut fmt::Formatter) -> fmt::Result {
        let Self { phase, file, call, fault, part, seconds } = self;
        write!(to, "{phase:?}/{}/{}/{fault}/{part:?}/{seconds}s", file.0, call.0)
    }
}

fn pairs() -> impl Iterator<Item = (Kind, Call)> {
    FILES.into_iter().flat_map(|file| CALLS.map(|call| (file, call)))
}

/// Returns one rule for each kind of file and call. These rules count calls, and inject nothing.
pub fn counting_rules() -> Vec<String> {
    pairs().map(|(file, call)| format!("{} count {}", call.1, file.2)).collect()
}

/// The combinations that can occur, given what `counting_rules` counted in each of `PHASES`.
pub fn possible(counts: impl IntoIterator<Item = Vec<u64>>) -> Vec<Case> {
    let mut cases = Vec::new();
    for (phase, counts) in PHASES.into_iter().zip(counts) {
        for ((file, call), _) in pairs().zip(counts).filter(|(_, count)| *count > 0) {
            let case = |fault: &&'static str| Case { phase, file, call, fault, part: Everything, seconds: 0 };
            cases.extend(ERRORS.iter().chain(call.2).map(case));
        }
    }
    cases
}

/// Samples `count` cases, and repeats none until all have been drawn. Each case is ranked independently, so a seed
/// draws nearly the same cases even if `possible` varies a little.
pub fn draw(possible: &[Case], count: usize, seed: u64) -> Vec<Case> {
    let round = |round: u64| {
        let ticket = |case: &Case| {
            let hash = blake3::hash(format!("{seed} {round} {case}").as_bytes());
            let mut random = Rng::with_seed(u64::from_le_bytes(*hash.as_bytes().first_chunk().unwrap()));
            (random.u64(..), random.choice(case.variants()).unwrap())
        };
        let mut tickets: Vec<(u64, Case)> = possible.iter().map(ticket).collect();
        tickets.sort_by_key(|(place, _)| *place);
        tickets.into_iter().map(|(_, case)| case)
    };
    (0..).flat_map(round).take(count).collect()
}
