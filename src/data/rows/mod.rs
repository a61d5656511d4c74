//! Reads the wanted columns of a data file, in batches that any thread can then parse.

mod json_lines;
mod parquet;

use std::borrow::Cow;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;

use anyhow::{Result, bail};

/// Bytes of text in a batch: enough to make the hand-over cheap, and few enough to share out a small file.
const BATCH: usize = 1 << 20;

#[derive(Clone, Debug)]
pub enum Cell<'a> {
    Missing,
    Null,
    Text(Cow<'a, str>),
    /// The sequences of one document.
    Texts(Vec<Cow<'a, str>>),
    Number(i64),
    /// What it is instead.
    Other(&'static str),
}

/// One cell for each wanted column, or why there are none.
pub type Row<'a> = Result<Vec<Cell<'a>>, String>;

pub struct Batch {
    content: Content,
    /// The number of its first line or row, from 1.
    first: u64,
    /// Its share of the file's bytes.
    pub bytes: u64,
}

enum Content {
    Lines(Vec<u8>),
    Columns(Vec<parquet::Column>),
}

pub enum Reader {
    JsonLines(json_lines::Reader),
    Parquet(Box<parquet::Reader>),
}

impl Reader {
    /// The format is told by the file's first bytes, whatever its name.
    pub fn open(path: &Path, columns: &[String]) -> Result<Self> {
        let open = || {
            let file = File::open(path)?;
            let (size, mut magic) = (file.metadata()?.len(), [0; 6]);
            let is_packed = path
                .extension()
                .is_some_and(|kind| ["parquet", "gz", "zst", "zstd"].iter().any(|known| kind == *known));
            if file.read_at(&mut magic, 0)? == 0 && size == 0 && is_packed {
                bail!("it is empty, as a failed copy is; fetch it again");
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
        open().map_err(|error| failure(path, error))
    }

    /// `path` is what it was opened with.
    pub fn next(&mut self, path: &Path) -> Result<Option<Batch>> {
        let batch = match self {
            Self::JsonLines(reader) => reader.next(),
            Self::Parquet(reader) => reader.next(),
        };
        batch.map_err(|error| failure(path, error))
    }
}

/// A file that cannot be read is not called damaged.
fn failure(path: &Path, error: anyhow::Error) -> anyhow::Error {
    super::user_paths::without_a_verdict(path, error.context(path.display().to_string()))
}

impl Batch {
    /// Calls `take` with each row's number and cells.
    pub fn for_each(&self, columns: &[String], mut take: impl FnMut(u64, Row<'_>)) {
        let take = |index: usize, row: Row<'_>| take(self.first + index as u64, row);
        match &self.content {
            Content::Lines(lines) => json_lines::parse(lines, columns, take),
            Content::Columns(read) => parquet::parse(read, take),
        }
    }

    pub fn unit(&self) -> &'static str {
        if matches!(self.content, Content::Lines(_)) { "line" } else { "row" }
    }
}
