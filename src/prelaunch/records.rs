//! Records of finished work, by which a preparation command or a prewarm is skipped the next time.
//!
//! Each record is a JSON file in the store's `done/` folder, named by a digest of the record's name.

use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::data::user_paths;
use crate::store::Store;
use crate::sys::{files, reading};
use crate::text;

const RECORDS_DIR: &str = "done";

/// Returns `None` if the record is missing or cannot be parsed. A failed read is an error.
pub fn load<T: DeserializeOwned>(store: &Store, name: &str) -> Result<Option<T>> {
    let bytes = user_paths::read_text_file(&path_of(store, name))?;
    Ok(bytes.and_then(|bytes| serde_json::from_slice(&bytes).ok()))
}

pub fn save(store: &Store, name: &str, record: &impl Serialize) -> Result<()> {
    let path = path_of(store, name);
    files::create_private_dir(&store.file(RECORDS_DIR))
        .and_then(|()| files::replace_durably(&path, &serde_json::to_vec(record)?, files::PRIVATE))
        .with_context(|| format!("cannot write {}", path.display()))
}

/// It is no error if the record does not exist.
pub fn delete(store: &Store, name: &str) -> Result<()> {
    let path = path_of(store, name);
    reading::read_with(&path, |path| fs::remove_file(path))
        .known()
        .map_err(std::io::Error::from)
        .with_context(|| format!("cannot write {}", path.display()))?;
    Ok(())
}

fn path_of(store: &Store, name: &str) -> PathBuf {
    store.file(RECORDS_DIR).join(format!("{}.json", text::digest(&name)))
}
