//! Checks the `format` number that trainctl's stored JSON files carry.

use std::path::Path;

use anyhow::{Result, bail};
use serde::Deserialize;

/// Fails if `json` has a format newer than `known`. Call this before parsing the rest, which a newer format may have
/// changed in any way.
pub fn refuse_newer(path: &Path, json: &[u8], known: u32) -> Result<()> {
    #[derive(Deserialize)]
    struct Header {
        format: u32,
    }
    match serde_json::from_slice(json) {
        Ok(Header { format }) if format > known => {
            bail!("{} has format {format}, from a newer trainctl; upgrade this one", path.display())
        }
        _ => Ok(()),
    }
}
