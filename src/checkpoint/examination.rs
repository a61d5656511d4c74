//! The one reader of a checkpoint: its files as they are, beside what was recorded of its save.

use super::checksums::{self, Record};
use super::contents::{self, Contents};
use super::folder::CheckpointFolder;
use super::inventory::Inventory;
use crate::domain::health::{CheckpointDir, Flaw};
use crate::sys::reading::Unknown;

/// A save under way adds files between the listing and the questions by name, so a listing may be made this often.
const MOST_LISTINGS: usize = 8;

pub struct Examination {
    pub inventory: Inventory,
    pub contents: Result<Contents, Flaw>,
    /// The checksums of this very save.
    pub record: Option<Record>,
}

/// It reads no shard, so it knows of changed bytes only once a deep pass has found them.
pub fn examine(folder: &CheckpointFolder, found: &CheckpointDir, format: Option<&str>) -> Examination {
    let mut last = look(folder, found, format);
    for _ in 1..MOST_LISTINGS {
        if !matches!(last.contents, Err(Flaw::Unknown { .. })) || !folder.is_on_a_network() {
            break;
        }
        let before = std::mem::replace(&mut last, look(folder, found, format));
        if before.inventory.files.len() == last.inventory.files.len() {
            break;
        }
    }
    last
}

fn look(folder: &CheckpointFolder, found: &CheckpointDir, format: Option<&str>) -> Examination {
    let unread = |flaw: Flaw| Examination { inventory: Inventory::default(), contents: Err(flaw), record: None };
    let inventory = match Inventory::of(found) {
        Ok(inventory) => inventory,
        Err(flaw) => return unread(flaw),
    };
    let record = match checksums::load(folder, found).map_err(anyhow::Error::downcast::<Unknown>) {
        Ok(record) => record,
        Err(Ok(unknown)) => return unread(unknown.into()),
        Err(Err(error)) => return unread(Flaw::Unreadable(format!("{error:#}"))),
    };
    let unlisted = record.as_ref().and_then(|record| record.names().find(|name| inventory.get(name).is_none()));
    let contents = match unlisted.map(|name| inventory.confirm_missing(name)) {
        Some(Err(unknown)) => Err(unknown.into()),
        _ => contents::verify(found, &inventory, &folder.layout, format),
    };
    let record = record.filter(|record| record.is_of(&inventory, contents.as_ref().ok()));
    // It was whole once.
    let contents = match contents {
        Err(Flaw::Unfinished(why)) if record.is_some() => Err(Flaw::Damaged(why)),
        other => other,
    };
    Examination { inventory, contents, record }
}

impl Examination {
    pub fn flaw(&self) -> Option<Flaw> {
        let recorded = || self.record.as_ref()?.damage_in(&self.inventory).map(Flaw::Damaged);
        self.contents.as_ref().err().cloned().or_else(recorded)
    }

    /// Checksums are only taken of a save that has finished.
    pub fn is_sealed(&self) -> bool {
        self.record.is_some() || self.contents.as_ref().is_ok_and(|contents| contents.sealed)
    }
}
