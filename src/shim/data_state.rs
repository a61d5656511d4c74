//! Passes the [`DataState`] to and from the probe's `trainctl_blend.py`, through the node folders.

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::{Context, Result};
use serde::Serialize;

use super::NodeFolder;
use crate::domain::data_state::{DataState, FORMAT};
use crate::sys::format;
use crate::sys::reading::ReadError;

const HANDOVER_FILE: &str = "data-handover.json";
const STATE_FILE: &str = "data-state.json";
/// Turns on `data.on_change = "continue"`. It is a variable so that all ranks agree on it even if a read fails.
pub const CONTINUE_VARIABLE: &str = "TRAINCTL_CONTINUE_DATA";

/// What a job is told about the attempts before it.
#[derive(Default, Serialize)]
pub struct Handover {
    /// The step of the checkpoint that the job is expected to load.
    pub step: Option<u64>,
    /// The state of the attempt that wrote that checkpoint.
    pub checkpoint: Option<DataState>,
    /// The state of the latest attempt that resumed from the same checkpoint, or else again of its writer.
    pub latest: Option<DataState>,
    pub parent: Option<ParentPosition>,
    /// The category of each dataset that has only one.
    pub categories: BTreeMap<PathBuf, String>,
}

/// Where the parent of a fork stood in its data, if the fork takes only its weights.
#[derive(Serialize)]
pub struct ParentPosition {
    pub state: DataState,
    pub sample: u64,
}

impl Handover {
    pub fn write(&self, folder: &NodeFolder) -> Result<()> {
        let text = serde_json::to_string(self)?;
        Ok(folder.write_file(HANDOVER_FILE, &text).map_err(|error| ReadError::new(folder.path(), &error))?)
    }
}

/// Reads an attempt's state. Returns `None` if its job has not built its data, or the probe could not follow that.
pub fn read(folders: &[NodeFolder]) -> Result<Option<DataState>> {
    for folder in folders {
        if let Some(text) = folder.read(STATE_FILE)? {
            let path = folder.file(STATE_FILE);
            format::refuse_newer(&path, text.as_bytes(), FORMAT)?;
            return serde_json::from_str(&text).with_context(|| format!("{} is damaged", path.display()));
        }
    }
    Ok(None)
}
