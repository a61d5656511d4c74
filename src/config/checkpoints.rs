//! `[checkpoints]`: where they lie, and which are kept.

use std::path::{Path, PathBuf};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{HumanDuration, Size};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct CheckpointsConfig {
    pub dir: Option<PathBuf>,
    pub state_dir: Option<PathBuf>,
    pub keep_last: Option<usize>,
    pub keep_every: Option<u64>,
    pub keep_best: Option<usize>,
    pub keep_within: Option<HumanDuration>,
    pub keep_at_most: Option<Size>,
    pub checksums: bool,
    pub stop_when_full: bool,
}

impl Default for CheckpointsConfig {
    fn default() -> Self {
        Self {
            dir: None,
            state_dir: None,
            keep_last: None,
            keep_every: None,
            keep_best: None,
            keep_within: None,
            keep_at_most: None,
            checksums: true,
            stop_when_full: true,
        }
    }
}

impl CheckpointsConfig {
    /// Some key says which checkpoints to keep, and not only how much.
    pub fn chooses(&self) -> bool {
        self.keep_last.is_some() || self.keep_every.is_some() || self.keep_best.is_some() || self.keep_within.is_some()
    }

    pub fn prunes(&self) -> bool {
        self.chooses() || self.keep_at_most.is_some()
    }

    /// Where trainctl keeps what it knows of the checkpoints: beside them, out of the trainer's sight.
    pub fn state_dir(&self) -> Option<PathBuf> {
        let beside = |dir: &Path| {
            let mut name = dir.as_os_str().to_owned();
            name.push(".trainctl");
            PathBuf::from(name)
        };
        self.state_dir.clone().or_else(|| self.dir.as_deref().map(beside))
    }
}
