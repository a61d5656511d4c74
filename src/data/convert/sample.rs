//! What can be told of the files before any is converted.

use std::path::PathBuf;

use anyhow::{Result, bail};
use bytesize::ByteSize;

use super::{Conversion, Settings, encode};
use crate::data::indexed::Documents;
use crate::data::rows::Reader;
use crate::data::sources::Stamp;
use crate::sys::{disk, parallel};

const SAMPLED_FILES: usize = 16;

/// Returns the bytes to read. A missing column in the last file is found before the first is converted.
pub fn check_inputs_and_room(jobs: &[Conversion], settings: &Settings<'_>, always_sample: bool) -> Result<u64> {
    let files: Vec<(&Conversion, &PathBuf)> =
        jobs.iter().flat_map(|job| job.files.iter().map(move |file| (job, file))).collect();
    let size = |(): &mut (), (job, file): &(&Conversion, &PathBuf)| {
        Reader::open(file, &job.columns())?;
        anyhow::Ok(Stamp::of(file)?.size)
    };
    let total: u64 = parallel::map(&files, 8, || (), size).into_iter().sum::<Result<u64>>()?;
    // Where the room cannot be told, a full disk shows at the write.
    let free = disk::free(settings.staging).ok().flatten().map_or(u64::MAX, |(bytes, _)| bytes);
    if free / 16 > total && !always_sample {
        return Ok(total);
    }

    let (mut read, mut written) = (1_u128, 0_u128);
    for (job, file) in files.iter().step_by(files.len().div_ceil(SAMPLED_FILES).max(1)) {
        if let Some(batch) = Reader::open(file, &job.columns())?.next(file)? {
            let encoded = encode::encode(&batch, file, job, settings);
            encoded.refuse_a_bad_row(settings)?;
            let bytes: u64 = encoded.outputs.values().map(Documents::bytes).sum();
            (read, written) = (read + u128::from(batch.bytes), written + u128::from(bytes));
        }
    }
    let needed = u64::try_from(u128::from(total) * written / read).unwrap_or(u64::MAX);
    if needed > free {
        let (needed, free, place) = (ByteSize(needed), ByteSize(free), settings.staging.display());
        bail!("the tokens will take about {needed}, and {place} has {free} free; make room, or write them elsewhere");
    }
    Ok(total)
}
