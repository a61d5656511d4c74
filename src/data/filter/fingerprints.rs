//! Computes and stores a 128-bit hash of each document of a dataset.
//!
//! Among a billion documents, the chance that any two different ones share a hash is about 1 in 10^21.
//!
//! A file of fingerprints has 16 little-endian bytes for each document, and no header. Its name includes its format.

use std::fs::File;
use std::io::{BufReader, BufWriter, Read, Write};
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use twox_hash::XxHash3_128;

use crate::data::indexed::{Dataset, Dtype};
use crate::data::staging::part_file;
use crate::data::user_paths;
use crate::progress_sink::ProgressSink;
use crate::sys::disk;
use crate::sys::reading::ReadError;

/// The fingerprint of a document that has no tokens. It is not 0, because a failing file system may return zeros.
pub const EMPTY: u128 = u128::MAX;
/// How many bytes of a dataset are read at once.
pub const READ_AHEAD: u64 = 4 << 20;
/// How many documents are handled between two checks for a cancellation.
pub const CANCEL_INTERVAL: u64 = 1 << 12;

/// A complete file of fingerprints.
pub struct Fingerprints {
    path: PathBuf,
    documents: u64,
}

impl Fingerprints {
    /// Returns the fingerprints at `path`, and computes them first if they are not there.
    pub fn of(dataset: &Dataset, path: &Path, staging: &Path, sink: &dyn ProgressSink) -> Result<Self> {
        if user_paths::size(path)? != Some(16 * dataset.documents) {
            let mut file = BufWriter::with_capacity(1 << 16, part_file(staging)?);
            let mut wide = Vec::new();
            dataset.scan(
                READ_AHEAD,
                |_| true,
                |document| {
                    if document.index % CANCEL_INTERVAL == 0 {
                        sink.check_cancelled()?;
                    }
                    Ok(file.write_all(&fingerprint(document.bytes, dataset.dtype, &mut wide).to_le_bytes())?)
                },
            )?;
            let file = file.into_inner().map_err(std::io::Error::from)?;
            file.as_file().sync_all()?;
            let finished = file.into_temp_path();
            disk::move_closed(&finished, path)?;
            finished.keep()?;
        }
        Ok(Self { path: path.to_owned(), documents: dataset.documents })
    }

    /// Calls `visit` with each document's fingerprint, in order.
    pub fn for_each(&self, visit: &mut dyn FnMut(u128)) -> Result<()> {
        let unreadable = |error| ReadError::new(&self.path, &error);
        let mut file = BufReader::with_capacity(1 << 20, File::open(&self.path).map_err(unreadable)?);
        for _ in 0..self.documents {
            let mut bytes = [0; 16];
            file.read_exact(&mut bytes).map_err(unreadable)?;
            ensure!(
                bytes != [0; 16],
                ReadError::implausible(&self.path, "it reads as zeros; remove it if that persists")
            );
            visit(u128::from_le_bytes(bytes));
        }
        Ok(())
    }
}

/// Hashes the ids as 32-bit integers, so that the type in which a dataset stores them does not matter.
fn fingerprint(bytes: &[u8], dtype: Dtype, wide: &mut Vec<u8>) -> u128 {
    if bytes.is_empty() {
        return EMPTY;
    }
    wide.clear();
    match dtype {
        Dtype::I32 => return XxHash3_128::oneshot(bytes),
        Dtype::U16 => wide.extend(bytes.as_chunks().0.iter().flat_map(|[low, high]| [*low, *high, 0, 0])),
        _ => dtype.ids(bytes).for_each(|id| wide.extend_from_slice(&id.to_le_bytes()[..4])),
    }
    XxHash3_128::oneshot(wide)
}
