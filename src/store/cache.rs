//! How far the supervisor has read, so that `status` reads only the rest. It can be deleted at any time.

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
/// Any other build folds the journal anew, since it may fold it differently under the same version number.
static WRITTEN_BY: LazyLock<String> = LazyLock::new(|| {
    let build = fs::metadata("/proc/self/exe").map(|program| format!("{} {}", program.len(), program.mtime()));
    format!("{} {}", env!("CARGO_PKG_VERSION"), build.unwrap_or_default())
});

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Cache {
    written_by: String,
    pub journal_length: u64,
    pub run: Run,
    #[serde(rename = "bookmark")]
    pub cursor: LogCursor,
    /// Of the save that a stop is waiting for.
    pub bytes_arrived: u64,
    pub armed: bool,
    pub forecast: Option<Forecast>,
}

/// What one attempt's logs had shown, up to these offsets.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct LogCursor {
    pub attempt_id: String,
    /// One for each node.
    pub offsets: Vec<u64>,
    pub progress: Progress,
    pub losses: LossWatch,
    pub ranks: Vec<Rank>,
}

impl Cache {
    pub fn new(run: Run, cursor: LogCursor) -> Self {
        Self { written_by: WRITTEN_BY.clone(), run, cursor, ..Self::default() }
    }

    /// With `run` brought up to date, by the journal and by the records that are waiting to be written to it.
    pub fn load(store: &Store) -> Result<Self> {
        let (bytes, length) = (fs::read(store.file(FILE)).unwrap_or_default(), journal::length(store)?);
        let usable = |cache: &Self| cache.written_by == *WRITTEN_BY && cache.journal_length <= length;
        let own = serde_json::from_slice(&bytes).ok().filter(usable);
        let mut cache = own.or_else(|| Self::of_another_build(&bytes)).unwrap_or_default();
        cache.journal_length = journal::read_journal(store, cache.journal_length, |entry| cache.run.apply(&entry))?;
        Ok(cache)
    }

    /// What its supervisor has seen of the processes still holds. What it has made of the journal and the logs may not.
    fn of_another_build(bytes: &[u8]) -> Option<Self> {
        #[derive(Deserialize)]
        struct Seen {
            armed: bool,
            bytes_arrived: u64,
            #[serde(rename = "bookmark")]
            cursor: SeenRanks,
        }
        #[derive(Deserialize)]
        struct SeenRanks {
            attempt_id: String,
            offsets: Vec<u64>,
            ranks: Vec<Rank>,
        }
        let Seen { armed, bytes_arrived, cursor: SeenRanks { attempt_id, offsets, ranks } } =
            serde_json::from_slice(bytes).ok()?;
        let cursor = LogCursor { attempt_id, offsets: vec![0; offsets.len()], ranks, ..LogCursor::default() };
        Some(Self { armed, bytes_arrived, cursor, ..Self::default() })
    }

    pub fn save(&self, store: &Store) -> Result<()> {
        Ok(files::replace(&store.file(FILE), &serde_json::to_vec(self)?, files::PRIVATE)?)
    }
}
