//! Journal records that are waiting to be written, for example because the run's mount is unavailable.

use serde::{Deserialize, Serialize};

use crate::domain::run::JournalEntry;

/// Lines that have yet to be appended to the journal. They are kept on this host's own disk while the writes fail.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Backlog {
    /// The byte offset in the journal at which the lines belong.
    pub offset: u64,
    pub lines: String,
}

impl Backlog {
    pub fn push(&mut self, entry: &JournalEntry) -> serde_json::Result<()> {
        self.lines += &serde_json::to_string(entry)?;
        self.lines.push('\n');
        Ok(())
    }
}
