//! Reads the documents of a dataset in order, without decoding them.

use anyhow::{Context, Result, ensure};

use super::{Dataset, HEADER_BYTES, file_of};
use crate::data::user_paths;
use crate::sys::pages;
use crate::sys::reading::ReadError;

/// One document as a dataset stores it.
pub struct RawDocument<'a> {
    /// Its position in the dataset, counted from 0.
    pub index: u64,
    /// The number of tokens in each of its sequences.
    pub lengths: &'a [u32],
    /// Its part of the `.bin` file.
    pub bytes: &'a [u8],
}

impl Dataset {
    /// Calls `visit` with each document that `is_wanted`. Call it after [`Dataset::check`].
    ///
    /// Each read of the `.bin` takes at least `read_ahead` bytes, which should be 0 if few documents are wanted.
    pub fn scan(
        &self,
        read_ahead: u64,
        is_wanted: impl Fn(u64) -> bool,
        mut visit: impl FnMut(RawDocument<'_>) -> Result<()>,
    ) -> Result<()> {
        let unreadable =
            |extension| move |error| ReadError::new(&user_paths::real_path(&file_of(&self.prefix, extension)), &error);
        let changed = || format!("{} changed while it was read; run this again", self.prefix.display());
        let size = self.bin.metadata().map_err(unreadable("bin"))?.len();
        let mut all_lengths = self.read_numbers(HEADER_BYTES, self.sequences);
        let (mut sequence, mut end) = (0, 0);
        let mut lengths = Vec::new();
        let (mut buffer, mut buffered) = (Vec::new(), 0..0);

        for (index, bound) in (0..).zip(self.read_numbers(self.bounds_start() + 8, self.documents)) {
            let bound = u64::from_le_bytes(bound.map_err(unreadable("idx"))?);
            let start = end;
            lengths.clear();
            for _ in std::mem::replace(&mut sequence, bound)..bound {
                let length = u32::from_le_bytes(all_lengths.next().with_context(changed)?.map_err(unreadable("idx"))?);
                end += u64::from(length) * u64::from(self.dtype.bytes);
                lengths.push(length);
            }
            ensure!(end <= size, changed());
            if !is_wanted(index) {
                continue;
            }
            if end > buffered.end {
                buffered = start..end.max(size.min(start + read_ahead));
                buffer.resize(usize::try_from(buffered.end - start)?, 0);
                pages::read_without_evicting(&self.bin, &mut buffer, start).map_err(unreadable("bin"))?;
            }
            let bytes = &buffer[usize::try_from(start - buffered.start)?..usize::try_from(end - buffered.start)?];
            visit(RawDocument { index, lengths: &lengths, bytes })?;
        }
        ensure!(end == size, changed());
        Ok(())
    }
}
