//! Reads the probe's record of the samples that an attempt reads. `src/shim/trainctl_datasets.py` writes it.
//!
//! The file has one JSON object on each line. Each holds from its `first_step` on, until a later line replaces it, as
//! happens when torchrun restarts the ranks within one attempt.

use std::ops::Range;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde::Deserialize;

use super::blend::BlendIndex;
use crate::domain::data_state::{self, Batches};
use crate::shim::NodeFolder;
use crate::shim::protocol;
use crate::sys::format;

const FILE: &str = "datasets.jsonl";
const FORMAT: u32 = 1;

/// One line of the file.
#[derive(Deserialize)]
pub struct SampleRecord {
    pub first_step: u64,
    pub order: Order,
}

/// Whether the probe knows in which order the job reads its samples.
#[derive(Deserialize)]
pub enum Order {
    #[serde(rename = "data")]
    Known(SampleOrder),
    /// It does not, for this reason.
    #[serde(rename = "untraceable")]
    Unknown(String),
}

/// The job's training data and its batches. The paths are the job's own until [`Self::on_host`] translates them.
#[derive(Clone, Deserialize)]
pub struct SampleOrder {
    pub(super) datasets: Vec<DatasetFiles>,
    /// `None` if the job reads a single dataset directly.
    pub(super) blend: Option<BlendIndex>,
    /// The first sample of the record's first step.
    first_sample: u64,
    /// The batches of all steps from that one to the job's last.
    batches: Vec<Batches>,
    pub(super) sequence_length: u64,
    /// A sample usually has one token more than the sequence length, which serves only as the last label.
    pub(super) extra_tokens: u64,
    /// The job's tokenizer, if that is a file or a folder.
    pub tokenizer: Option<PathBuf>,
}

/// One dataset of the job's training data.
#[derive(Clone, Deserialize)]
pub(super) struct DatasetFiles {
    pub prefix: PathBuf,
    /// The sizes of its `.bin` and `.idx` files, in bytes.
    pub sizes: [u64; 2],
    /// What the paths of its index files begin with.
    pub index: PathBuf,
}

impl SampleRecord {
    /// Reads an attempt's records, oldest first. They are in the folder of whichever node had rank 0.
    pub fn read_all(folders: &[NodeFolder]) -> Result<Vec<Self>> {
        for folder in folders {
            let Some(text) = folder.read(FILE)? else { continue };
            let path = folder.file(FILE);
            return protocol::whole_lines(&text).map(|line| Self::parse(line, &path)).collect();
        }
        Ok(Vec::new())
    }

    fn parse(line: &str, path: &Path) -> Result<Self> {
        format::refuse_newer(path, line.as_bytes(), FORMAT)?;
        serde_json::from_str(line)
            .with_context(|| format!("{} is damaged; restore it, or choose another --attempt", path.display()))
    }
}

impl SampleOrder {
    /// Returns the samples of the step that comes `steps_before` steps after the record's first, or `None` if the job
    /// ends before that step.
    pub fn samples_after(&self, steps_before: u64) -> Option<Range<u64>> {
        let (start, size) = data_state::batch_after(&self.batches, self.first_sample, steps_before)?;
        Some(start..start.checked_add(size?)?)
    }

    /// How many steps the record covers.
    pub fn steps(&self) -> u64 {
        self.batches.iter().fold(0, |sum, batches| sum.saturating_add(batches.steps))
    }

    /// Returns a copy with the host's paths. `host_path` returns `None` for a path that only the job's container has.
    pub fn on_host(&self, host_path: impl Fn(&Path) -> Option<PathBuf>) -> Result<Self> {
        let translate = |path: &mut PathBuf| {
            *path = host_path(path).with_context(|| {
                let folder = path.parent().unwrap_or(path).display();
                format!("{folder} is only in the job's container; put it on one of docker.mounts for later attempts")
            })?;
            anyhow::Ok(())
        };
        let mut order = self.clone();
        for dataset in &mut order.datasets {
            translate(&mut dataset.prefix)?;
            translate(&mut dataset.index)?;
        }
        if let Some(BlendIndex::Stored { index }) = &mut order.blend {
            translate(index)?;
        }
        order.tokenizer = self.tokenizer.as_deref().and_then(&host_path);
        Ok(order)
    }
}
