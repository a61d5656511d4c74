//! Reads single integers from one of Megatron's index files, which are in NumPy's `.npy` format.
//!
//! Such a file has a magic string, a version, the length of its header, a header that is a Python dictionary, and then
//! the bare array. As for datasets, the reads do not evict the cached pages of a running job.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use anyhow::{Context, Result, ensure};
use regex::bytes::Regex;

use crate::data::user_paths;
use crate::sys::pages;
use crate::sys::reading::ReadError;

/// The magic string and the version. NumPy uses a later version only for arrays of records.
const MAGIC: &[u8] = b"\x93NUMPY\x01\x00";
/// Where the header begins, after its length of two bytes.
const HEADER_START: u64 = 10;

/// The header of an array of little-endian integers in C order. It captures the size of one in bytes.
static HEADER: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"^\{'descr': '<[iu]([248])', 'fortran_order': False, ").expect("the pattern is valid")
});

/// An open array of integers that are not negative. Its rows count as laid end to end.
pub struct Array {
    file: File,
    path: PathBuf,
    size: u64,
    /// The position of the first integer in the file.
    start: u64,
    /// The size of one integer in bytes.
    width: u8,
}

impl Array {
    /// Opens the file `INDEX-NAME.npy`.
    pub fn open(index: &Path, name: &str) -> Result<Self> {
        let mut path = index.as_os_str().to_owned();
        path.push(format!("-{name}.npy"));
        let path = PathBuf::from(path);
        let file = user_paths::read_with(&path, |path| File::open(path))?.with_context(|| {
            let fix = "a launch with the same data and settings builds it again";
            format!("Megatron's index file {} is gone; {fix}", path.display())
        })?;
        let size = file.metadata().map_err(|error| ReadError::new(&path, &error))?.len();
        let mut array = Self { file, path, size, start: 0, width: 0 };

        let mut start = [0; 10];
        array.read(&mut start, 0)?;
        ensure!(start.starts_with(MAGIC), array.damaged());
        let mut header = vec![0; u16::from_le_bytes([start[8], start[9]]).into()];
        array.read(&mut header, HEADER_START)?;
        array.width = HEADER.captures(&header).with_context(|| array.damaged())?[1][0] - b'0';
        array.start = HEADER_START + header.len() as u64;
        Ok(array)
    }

    pub fn get(&self, position: u64) -> Result<u64> {
        let mut bytes = [0; 8];
        let offset = position.saturating_mul(self.width.into()).saturating_add(self.start);
        self.read(&mut bytes[..self.width.into()], offset)?;
        Ok(u64::from_le_bytes(bytes))
    }

    fn read(&self, into: &mut [u8], offset: u64) -> Result<()> {
        ensure!(offset.saturating_add(into.len() as u64) <= self.size, self.damaged());
        Ok(pages::read_without_evicting(&self.file, into, offset)
            .map_err(|error| ReadError::new(&self.path, &error))?)
    }

    /// The message for a file that is not what the job used.
    pub fn damaged(&self) -> String {
        format!(
            "Megatron's index file {} is damaged, or does not fit the data; once the job has stopped, delete it, and \
             the next launch builds it again",
            self.path.display()
        )
    }
}
