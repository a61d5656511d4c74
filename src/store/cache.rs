//! Caches what the supervisor has derived from the journal and the logs, so that `status` reads only what is newer.
//!
//! The file can be deleted at any time.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::sync::LazyLock;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::{Store, journal};
use crate::domain::framework::Progress;
use crate::domain::loss_watch::LossWatch;
use crate::domain::retention::Forecast;
use crate::domain::run::{Rank, Run};
use crate::sys::files;

const FILE: &str = "cache.json";
/// Identifies this executable. Another build replays the journal from the start, because it may derive a different
/// state from it, even if it has the same version number.
static THIS_BUILD: LazyLock<String> = LazyLock::new(|| {
    let build = fs::metadata("/proc/self/exe").map(|program| format!("{} {}", program.len(), program.mtime()));
    format!("{} {}", env!("CARGO_PKG_VERSION"), build.unwrap_or_default())
});

/// The state of a run as its supervisor last saw it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Cache {
    /// The build that wrote the cache.
    written_by: String,
    /// How many bytes of the journal have been applied to `run`.
    pub journal_length: u64,
    pub run: Run,
    #[serde(rename = "bookmark")]
    pub cursor: LogCursor,
    /// How many bytes have been written of the checkpoint that a stop is waiting for.
    pub bytes_arrived: u64,
    /// Whether the job has a handler for the stop signal that leads to a save.
    pub armed: bool,
    /// The latest forecast of the disk space that checkpoints will need.
    pub forecast: Option<Forecast>,
}

/// How far one attempt's logs have been read, and what was found in them up to that point.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct LogCursor {
    pub attempt_id: String,
    /// The byte offset in each node's log.
    pub offsets: Vec<u64>,
    pub progress: Progress,
    pub losses: LossWatch,
    pub ranks: Vec<Rank>,
}

impl Cache {
    pub fn new(run: Run, cursor: LogCursor) -> Self {
        Self { written_by: THIS_BUILD.clone(), run, cursor, ..Self::default() }
    }

    /// Loads the cache, and brings `run` up to date from the journal and its backlog. A cache that is missing or
    /// unusable is rebuilt.
    pub fn load(store: &Store) -> Result<Self> {
        let bytes = fs::read(store.file(FILE)).unwrap_or_default();
        let journal_length = journal::length(store)?;
        let mut cache = match serde_json::from_slice::<Self>(&bytes) {
            Ok(cache) if cache.written_by == *THIS_BUILD && cache.journal_length <= journal_length => cache,
            _ => Self::from_another_build(&bytes).unwrap_or_default(),
        };
        cache.journal_length = journal::read_journal(store, cache.journal_length, |entry| cache.run.apply(&entry))?;
        Ok(cache)
    }

    /// Keeps only what the other build's supervisor observed about the job's processes. What it derived from the
    /// journal and the logs is dropped, and will be derived again.
    fn from_another_build(bytes: &[u8]) -> Option<Self> {
        #[derive(Deserialize)]
        struct Observed {
            armed: bool,
            bytes_arrived: u64,
            #[serde(rename = "bookmark")]
            cursor: ObservedRanks,
        }
        #[derive(Deserialize)]
        struct ObservedRanks {
            attempt_id: String,
            offsets: Vec<u64>,
            ranks: Vec<Rank>,
        }
        let Observed { armed, bytes_arrived, cursor: ObservedRanks { attempt_id, offsets, ranks } } =
            serde_json::from_slice(bytes).ok()?;
        let cursor = LogCursor { attempt_id, offsets: vec![0; offsets.len()], ranks, ..LogCursor::default() };
        Some(Self { armed, bytes_arrived, cursor, ..Self::default() })
    }

    pub fn save(&self, store: &Store) -> Result<()> {
        Ok(files::replace(&store.file(FILE), &serde_json::to_vec(self)?, files::PRIVATE)?)
    }
}
