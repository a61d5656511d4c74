//! Reads JSON Lines files, whether plain or compressed with gzip or zstd.

use std::borrow::Cow;
use std::fmt;
use std::fs::File;
use std::io::{BufReader, Read, Seek};

use anyhow::{Context, Result, bail};
use serde::de::{self, DeserializeSeed, IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};

use super::{BATCH_BYTES, Batch, Cell, Content, Row};

const BOM: &[u8] = b"\xef\xbb\xbf";
/// This limit keeps a file without line breaks from filling the memory.
const MAX_LINE_BYTES: usize = 2 << 30;

/// Cuts a JSON Lines file into batches of whole lines.
pub struct Reader {
    /// The decompressed content.
    text: Box<dyn Read + Send>,
    /// A second handle that shares its position with the one that `text` reads, to see how far reading has got.
    file: File,
    /// The position in `file` after the previous batch.
    position: u64,
    size: u64,
    /// The start of a line that the last batch did not finish.
    rest: Vec<u8>,
    /// How many lines have been read.
    lines: u64,
}

impl Reader {
    /// `magic` is the first bytes of the file, which show how it is compressed.
    pub fn new(file: File, size: u64, magic: [u8; 6]) -> Result<Self> {
        let source = file.try_clone()?;
        let text: Box<dyn Read + Send> = match magic {
            [0x1f, 0x8b, ..] => {
                Box::new(flate2::bufread::MultiGzDecoder::new(BufReader::with_capacity(1 << 16, source)))
            }
            // The second pattern is a skippable frame, with which pzstd begins its files.
            [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => {
                let mut decoder = zstd::Decoder::new(source)?;
                // The Pile and others were compressed with `--long=31`.
                decoder.window_log_max(31)?;
                Box::new(decoder)
            }
            _ => Box::new(source),
        };
        Ok(Self { text, file, position: 0, size, rest: Vec::new(), lines: 0 })
    }

    /// Reads about [`BATCH_BYTES`] of whole lines, or more if a single line is longer. Returns `None` at the end.
    pub fn next_batch(&mut self) -> Result<Option<Batch>> {
        let mut lines = std::mem::take(&mut self.rest);
        let first = self.lines + 1;
        loop {
            let before = lines.len();
            lines.reserve(BATCH_BYTES);
            let read = self.text.by_ref().take(BATCH_BYTES as u64).read_to_end(&mut lines);
            let read =
                read.with_context(|| format!("it is cut short or damaged after line {}; fetch it again", self.lines))?;
            if read < BATCH_BYTES {
                break;
            }
            if let Some(end) = memchr::memrchr(b'\n', &lines[before..]) {
                self.rest = lines.split_off(before + end + 1);
                break;
            }
            if lines.len() > MAX_LINE_BYTES {
                bail!("line {first} is over 2 GiB long; write one JSON object on each line");
            }
        }
        self.lines += memchr::memchr_iter(b'\n', &lines).count() as u64;
        let before = std::mem::replace(&mut self.position, self.file.stream_position()?);
        // A failing file system may end a file early without an error.
        if lines.is_empty() && self.position < self.size {
            bail!(
                "only {} of its {} bytes could be read; check its mount, and run this again",
                self.position,
                self.size
            );
        }
        Ok((!lines.is_empty()).then(|| Batch {
            content: Content::Lines(lines),
            first_row: first,
            bytes: self.position - before,
        }))
    }
}

/// Calls `visit` with the index and the cells of each line that is not blank.
pub fn parse(lines: &[u8], columns: &[String], mut visit: impl FnMut(usize, Row<'_>)) {
    let columns: Vec<Option<&str>> = columns.iter().map(|column| Some(column.as_str())).collect();
    let mut start = 0;
    for (index, end) in memchr::memchr_iter(b'\n', lines).chain([lines.len()]).enumerate() {
        let line = &lines[start..end];
        start = end + 1;
        // Any line can start with a byte order mark, if several files were concatenated.
        let line = line.strip_prefix(BOM).unwrap_or(line).trim_ascii();
        if line.is_empty() {
            continue;
        }
        let Ok(line) = simdutf8::basic::from_utf8(line) else {
            visit(index, Err("it is not UTF-8".to_owned()));
            continue;
        };
        match parse_line(line, &columns) {
            Ok(cells) => visit(index, Ok(cells)),
            Err(error) => {
                let repaired = replace_nan_and_infinity(line);
                visit(index, parse_line(&repaired, &columns).map_err(|_| explain_invalid_json(line, &error)));
            }
        }
    }
}

fn parse_line<'a>(line: &'a str, columns: &[Option<&str>]) -> serde_json::Result<Vec<Cell<'a>>> {
    let mut json = serde_json::Deserializer::from_str(line);
    let cells = ColumnPicker(columns).deserialize(&mut json)?;
    json.end().map(|()| cells)
}

fn explain_invalid_json(line: &str, error: &serde_json::Error) -> String {
    if line.contains("}\r{") {
        return "its lines end in CR alone; save the file with LF or CRLF".to_owned();
    }
    if line.starts_with('[') || line == "{" {
        return "it is not a whole JSON object. The file needs one object on each line; `jq -c '.[]'` converts a JSON list to that form"
            .to_owned();
    }
    format!("it is not valid JSON: {}", error.to_string().replace("line 1 column", "byte"))
}

/// Replaces `NaN` and `Infinity` outside strings with `null`. They are not valid JSON, but Python's `json` writes them.
fn replace_nan_and_infinity(line: &str) -> String {
    let mut replaced = String::new();
    let mut rest = line;
    let mut in_string = false;
    while let Some(character) = rest.chars().next() {
        if !in_string
            && let Some(after) = ["NaN", "Infinity", "-Infinity"].iter().find_map(|word| rest.strip_prefix(word))
        {
            replaced.push_str("null");
            rest = after;
            continue;
        }
        if character == '"' {
            in_string = !in_string;
        }
        // A backslash is copied together with the character that it escapes.
        let length = rest.chars().take(if character == '\\' { 2 } else { 1 }).map(char::len_utf8).sum();
        replaced.push_str(&rest[..length]);
        rest = &rest[length..];
    }
    replaced
}

/// Deserializes the named columns of a JSON object into one cell each, and skips the other fields.
///
/// A name such as `meta.source` refers to a nested object. Within that object, the columns that lie elsewhere are
/// `None`.
struct ColumnPicker<'a>(&'a [Option<&'a str>]);

impl<'de> DeserializeSeed<'de> for ColumnPicker<'_> {
    type Value = Vec<Cell<'de>>;

    fn deserialize<D: Deserializer<'de>>(self, json: D) -> Result<Self::Value, D::Error> {
        json.deserialize_map(self)
    }
}

impl<'de> Visitor<'de> for ColumnPicker<'_> {
    type Value = Vec<Cell<'de>>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut object: A) -> Result<Self::Value, A::Error> {
        let mut cells = vec![Cell::Missing; self.0.len()];
        while let Some(Cell::Text(key)) = object.next_key()? {
            if let Some(index) = self.0.iter().position(|column| *column == Some(&key)) {
                cells[index] = object.next_value()?;
            } else if self.0.iter().any(|column| name_below(*column, &key).is_some()) {
                let nested: Vec<Option<&str>> = self.0.iter().map(|column| name_below(*column, &key)).collect();
                for (cell, found) in cells.iter_mut().zip(object.next_value_seed(ColumnPicker(&nested))?) {
                    if !matches!(found, Cell::Missing) {
                        *cell = found;
                    }
                }
            } else {
                object.next_value::<IgnoredAny>()?;
            }
        }
        Ok(cells)
    }
}

/// Returns a column's name within the object under `key`. For example, `meta.source` is `source` within `meta`.
fn name_below<'a>(column: Option<&'a str>, key: &str) -> Option<&'a str> {
    column?.strip_prefix(key)?.strip_prefix('.')
}

impl<'de> Deserialize<'de> for Cell<'de> {
    fn deserialize<D: Deserializer<'de>>(json: D) -> Result<Self, D::Error> {
        json.deserialize_any(CellVisitor)
    }
}

/// Turns any JSON value into a [`Cell`]. It borrows a string that has no escapes.
struct CellVisitor;

impl<'de> Visitor<'de> for CellVisitor {
    type Value = Cell<'de>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("any value")
    }

    fn visit_borrowed_str<E: de::Error>(self, text: &'de str) -> Result<Cell<'de>, E> {
        Ok(Cell::Text(Cow::Borrowed(text)))
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<Cell<'de>, E> {
        Ok(Cell::Text(Cow::Owned(text.to_owned())))
    }

    fn visit_unit<E: de::Error>(self) -> Result<Cell<'de>, E> {
        Ok(Cell::Null)
    }

    fn visit_i64<E: de::Error>(self, number: i64) -> Result<Cell<'de>, E> {
        Ok(Cell::Number(number))
    }

    fn visit_u64<E: de::Error>(self, number: u64) -> Result<Cell<'de>, E> {
        Ok(number.try_into().map_or(Cell::Other("a huge number"), Cell::Number))
    }

    fn visit_f64<E: de::Error>(self, _: f64) -> Result<Cell<'de>, E> {
        Ok(Cell::Other("a fraction"))
    }

    fn visit_bool<E: de::Error>(self, _: bool) -> Result<Cell<'de>, E> {
        Ok(Cell::Other("true or false"))
    }

    fn visit_map<A: MapAccess<'de>>(self, object: A) -> Result<Cell<'de>, A::Error> {
        IgnoredAny.visit_map(object).map(|_| Cell::Other("an object"))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<Cell<'de>, A::Error> {
        let mut texts = Some(Vec::new());
        while let Some(item) = list.next_element()? {
            match (item, &mut texts) {
                (Cell::Text(text), Some(texts)) => texts.push(text),
                _ => texts = None,
            }
        }
        Ok(texts.map_or(Cell::Other("a list of values that are not all text"), Cell::Texts))
    }
}
