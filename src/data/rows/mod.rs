//! Reads chosen columns from a Parquet or JSON Lines file, in batches.
//!
//! Reading and parsing are separate steps. [`RowReader`] only cuts a file into batches, which one thread at a time can
//! do. Any thread can then parse a [`Batch`] into rows.

mod json_lines;
mod parquet;

use std::borrow::Cow;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;

use anyhow::{Result, bail};

/// The amount of text in a batch. It is large enough to make handing over a batch cheap, and small enough that several
/// workers can share a small file.
const BATCH_BYTES: usize = 1 << 20;

/// The value of one column in one row.
#[derive(Clone, Debug)]
pub enum Cell<'a> {
    /// The row has no such column.
    Missing,
    Null,
    Text(Cow<'a, str>),
    /// A list of strings, which become the sequences of one document.
    Texts(Vec<Cow<'a, str>>),
    Number(i64),
    /// A value of an unusable type, described for an error message, as in "an object".
    Other(&'static str),
}

/// One cell for each requested column, or the reason why the row cannot be parsed.
pub type Row<'a> = Result<Vec<Cell<'a>>, String>;

/// Consecutive rows of one file that have been read but not parsed.
pub struct Batch {
    content: Content,
    /// The number of its first line or row in the file, counted from 1.
    first_row: u64,
    /// How many of the file's bytes it accounts for.
    pub bytes: u64,
}

enum Content {
    Lines(Vec<u8>),
    Columns(Vec<parquet::Column>),
}

/// An open data file.
pub enum RowReader {
    JsonLines(json_lines::Reader),
    Parquet(Box<parquet::Reader>),
}

impl RowReader {
    /// Opens a file to read `columns` from it. The format is detected from the file's first bytes, not from its name.
    pub fn open(path: &Path, columns: &[String]) -> Result<Self> {
        let open = || {
            let file = File::open(path)?;
            let size = file.metadata()?.len();
            let mut magic = [0; 6];
            let cannot_be_empty = path
                .extension()
                .is_some_and(|kind| ["parquet", "gz", "zst", "zstd"].iter().any(|known| kind == *known));
            if file.read_at(&mut magic, 0)? == 0 && size == 0 && cannot_be_empty {
                bail!("it is empty, probably after a failed copy; fetch it again");
            }
            Ok(match magic {
                [b'P', b'A', b'R', b'1', ..] => Self::Parquet(Box::new(parquet::Reader::new(file, columns)?)),
                [0xff, 0xfe, ..] | [0xfe, 0xff, ..] => bail!("it is UTF-16; save it as UTF-8"),
                [b'A', b'R', b'R', b'O', b'W', _] | [0xff, 0xff, 0xff, 0xff, ..] => {
                    bail!("it is an Arrow file; export it with `Dataset.to_parquet`")
                }
                [b'P', b'K', 3, 4, ..] | [0xfd, b'7', b'z', ..] | [b'B', b'Z', b'h', ..] => {
                    bail!("it is compressed with neither gzip nor zstd; unpack it")
                }
                _ => Self::JsonLines(json_lines::Reader::new(file, size, magic)?),
            })
        };
        open().map_err(|error| in_file(path, error))
    }

    /// Reads the next batch, or returns `None` at the end of the file. `path` names the file in errors.
    pub fn next_batch(&mut self, path: &Path) -> Result<Option<Batch>> {
        let batch = match self {
            Self::JsonLines(reader) => reader.next_batch(),
            Self::Parquet(reader) => reader.next_batch(),
        };
        batch.map_err(|error| in_file(path, error))
    }
}

/// Adds the file's path to `error`. A failed read is reported as such, and not as a damaged file.
fn in_file(path: &Path, error: anyhow::Error) -> anyhow::Error {
    super::user_paths::reduce_to_read_failure(path, error.context(path.display().to_string()))
}

impl Batch {
    /// Parses the batch, and calls `visit` with each row's number in the file and its cells.
    pub fn for_each_row(&self, columns: &[String], mut visit: impl FnMut(u64, Row<'_>)) {
        let visit = |index: usize, row: Row<'_>| visit(self.first_row + index as u64, row);
        match &self.content {
            Content::Lines(lines) => json_lines::parse(lines, columns, visit),
            Content::Columns(columns_read) => parquet::parse(columns_read, visit),
        }
    }

    /// The word for a row of this format in messages.
    pub fn unit(&self) -> &'static str {
        if matches!(self.content, Content::Lines(_)) { "line" } else { "row" }
    }
}
