//! Writes and reads the file that gives the source file and the row of each document of a shard.
//!
//! The file is little-endian. It begins with a magic string (8 bytes) and the format number (4). Each document then has
//! 12 bytes: the position of its file among the group's inputs (4), and its row in that file, counted from 1 (8).

use std::fs::File;
use std::io::{self, BufReader, BufWriter, Read, Write};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use tempfile::{NamedTempFile, TempPath};

use super::user_paths;
use crate::data::staging::part_file;
use crate::sys::reading::ReadError;

const MAGIC: &[u8; 8] = b"SRCROWS\0";
const FORMAT: u32 = 1;
const HEADER_BYTES: u64 = 12;
pub const BYTES_PER_DOCUMENT: u64 = 12;

/// A file of rows that is being written under a temporary name.
pub struct Writer(BufWriter<NamedTempFile>);

impl Writer {
    pub fn new(folder: &Path) -> io::Result<Self> {
        let mut file = BufWriter::with_capacity(1 << 16, part_file(folder)?);
        file.write_all(&[&MAGIC[..], &FORMAT.to_le_bytes()].concat())?;
        Ok(Self(file))
    }

    /// Adds one document for each of `rows`, which are rows of the input file at position `input`.
    pub fn append(&mut self, input: usize, rows: &[u64]) -> io::Result<()> {
        let input = u32::try_from(input).map_err(io::Error::other)?.to_le_bytes();
        for row in rows {
            self.0.write_all(&input)?;
            self.0.write_all(&row.to_le_bytes())?;
        }
        Ok(())
    }

    /// Syncs and closes the file. Dropping the result deletes it.
    pub fn finish(self) -> io::Result<TempPath> {
        let file = self.0.into_inner()?;
        file.as_file().sync_all()?;
        Ok(file.into_temp_path())
    }
}

/// An open file of rows with a valid header.
pub struct Reader {
    file: File,
    path: PathBuf,
    documents: u64,
}

impl Reader {
    /// Opens the rows of a shard that has `documents` documents. Returns `None` if there is no such file.
    pub fn open(path: &Path, documents: u64) -> Result<Option<Self>> {
        let Some(file) = user_paths::read_with(path, |path| File::open(path))? else { return Ok(None) };
        let size = file.metadata().map_err(|error| ReadError::new(path, &error))?.len();
        let reader = Self { file, path: path.to_owned(), documents };
        ensure!(size >= HEADER_BYTES && reader.read(0)? == *MAGIC, reader.damaged());
        let format = u32::from_le_bytes(reader.read(8)?);
        ensure!(format <= FORMAT, "{} has format {format}, from a newer trainctl; upgrade this one", path.display());
        ensure!(size == HEADER_BYTES + BYTES_PER_DOCUMENT * documents, reader.damaged());
        Ok(Some(reader))
    }

    /// Returns a document's file, which is one of the group's `inputs`, and its row.
    pub fn row_of<'a, T>(&self, document: u64, inputs: &'a [T]) -> Result<(&'a T, u64)> {
        let offset = HEADER_BYTES + BYTES_PER_DOCUMENT * document;
        let input = inputs.get(usize::try_from(u32::from_le_bytes(self.read(offset)?))?);
        let row = u64::from_le_bytes(self.read(offset + 4)?);
        input.filter(|_| row > 0).map(|input| (input, row)).ok_or_else(|| anyhow::anyhow!(self.damaged()))
    }

    /// Copies the rows of the documents that `is_wanted` to a temporary file in `folder`.
    pub fn copy(self, folder: &Path, is_wanted: impl Fn(u64) -> bool) -> Result<TempPath> {
        let mut copy = Writer::new(folder)?;
        let unreadable = |error| ReadError::new(&self.path, &error);
        let mut rows = BufReader::with_capacity(1 << 20, &self.file);
        rows.seek_relative(HEADER_BYTES.cast_signed()).map_err(unreadable)?;
        for document in 0..self.documents {
            let mut entry = [0; 12];
            rows.read_exact(&mut entry).map_err(unreadable)?;
            if is_wanted(document) {
                copy.0.write_all(&entry)?;
            }
        }
        Ok(copy.finish()?)
    }

    fn read<const N: usize>(&self, offset: u64) -> Result<[u8; N], ReadError> {
        let mut bytes = [0; N];
        self.file.read_exact_at(&mut bytes, offset).map_err(|error| ReadError::new(&self.path, &error))?;
        Ok(bytes)
    }

    fn damaged(&self) -> String {
        format!("{} is damaged; restore it, or remove it to do without that shard's rows", self.path.display())
    }
}
