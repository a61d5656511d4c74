//! Parquet, a page at a time, so that the size of a row group does not matter.

use std::borrow::Cow;
use std::fs::File;

use anyhow::{Context, Result, anyhow, bail, ensure};
use parquet::basic::Type;
use parquet::column::reader::ColumnReader;
use parquet::data_type::ByteArray;
use parquet::file::reader::{FileReader, SerializedFileReader};
use parquet::schema::types::{ColumnDescPtr, SchemaDescriptor};

use super::{BATCH, Batch, Cell, Content, Row};

const ROWS_AT_ONCE: usize = 32;
const MOST_ROWS: usize = 1 << 16;
const DAMAGED: &str = "it is cut short or damaged; fetch it again";

pub struct Reader {
    file: SerializedFileReader<File>,
    size: u64,
    wanted: Vec<usize>,
    next_group: usize,
    columns: Vec<ColumnReader>,
    rows: u64,
}

/// Some rows of one column, as parquet encodes them.
pub struct Column {
    schema: ColumnDescPtr,
    definitions: Vec<i16>,
    repetitions: Vec<i16>,
    texts: Vec<ByteArray>,
    numbers: Vec<i64>,
    rows: usize,
}

/// The library panics on some damaged pages.
fn guarded<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    crate::sys::process::without_panic(work).unwrap_or_else(|| Err(anyhow!("its data makes no sense")))
}

impl Reader {
    pub fn new(file: File, columns: &[String]) -> Result<Self> {
        let size = file.metadata()?.len();
        let file = guarded(|| Ok(SerializedFileReader::new(file)?)).context(DAMAGED)?;
        let schema = file.metadata().file_metadata().schema_descr();
        let wanted = columns.iter().map(|name| find(schema, name)).collect::<Result<_>>()?;
        Ok(Self { file, size, wanted, next_group: 0, columns: Vec::new(), rows: 0 })
    }

    pub fn next(&mut self) -> Result<Option<Batch>> {
        let before = self.rows;
        let columns = guarded(|| self.read()).with_context(|| format!("after row {before}, {DAMAGED}"))?;
        let total = u128::try_from(self.file.metadata().file_metadata().num_rows()).unwrap_or(0).max(1);
        let share = |rows: u64| u64::try_from(u128::from(self.size) * u128::from(rows) / total).unwrap_or(self.size);
        let bytes = share(self.rows) - share(before);
        Ok((self.rows > before).then_some(Batch { content: Content::Columns(columns), first: before + 1, bytes }))
    }

    fn read(&mut self) -> Result<Vec<Column>> {
        let schema = self.file.metadata().file_metadata().schema_descr();
        let mut read: Vec<Column> = self.wanted.iter().map(|index| Column::new(schema.column(*index))).collect();
        let (mut bytes, mut rows) = (0, 0);
        while bytes < BATCH && rows < MOST_ROWS {
            for (column, reader) in read.iter_mut().zip(&mut self.columns) {
                bytes += column.read_more(reader)?;
            }
            let now = read.first().map_or(0, |column| column.rows);
            ensure!(read.iter().all(|column| column.rows == now), "its columns differ in length");
            if std::mem::replace(&mut rows, now) < now {
                continue;
            }
            if self.next_group == self.file.num_row_groups() {
                let expected = self.file.metadata().row_groups().iter().map(|group| group.num_rows()).sum::<i64>();
                ensure!(u64::try_from(expected) == Ok(self.rows + rows as u64), "it should have {expected} rows");
                break;
            }
            let group = self.file.get_row_group(self.next_group)?;
            self.columns = self.wanted.iter().map(|index| group.get_column_reader(*index)).collect::<Result<_, _>>()?;
            self.next_group += 1;
        }
        self.rows += rows as u64;
        Ok(read)
    }
}

/// A list of strings lies two levels below its name.
fn find(schema: &SchemaDescriptor, name: &str) -> Result<usize> {
    let name_of = |column: &ColumnDescPtr| {
        let parts = column.path().parts();
        let depth = if column.max_rep_level() > 0 { parts.len().saturating_sub(2).max(1) } else { parts.len() };
        parts[..depth.min(parts.len())].join(".")
    };
    let names: Vec<String> = schema.columns().iter().map(name_of).collect();
    let Some(index) = names.iter().position(|known| known == name) else {
        bail!(
            "it has no column `{name}`; its columns are {}. A source with no categories takes one as {{ path = ..., category = ... }}",
            names.join(", ")
        );
    };
    let column = schema.column(index);
    let is_readable = [Type::BYTE_ARRAY, Type::INT32, Type::INT64].contains(&column.physical_type());
    ensure!(is_readable && column.max_rep_level() <= 1, "its column `{name}` holds neither text nor whole numbers");
    Ok(index)
}

impl Column {
    fn new(schema: ColumnDescPtr) -> Self {
        let (definitions, repetitions, texts, numbers) = Default::default();
        Self { schema, definitions, repetitions, texts, numbers, rows: 0 }
    }

    /// Returns how many bytes of text it got.
    fn read_more(&mut self, reader: &mut ColumnReader) -> Result<usize> {
        let (definitions, repetitions) = (Some(&mut self.definitions), Some(&mut self.repetitions));
        let before = self.texts.len();
        let (rows, ..) = match reader {
            ColumnReader::ByteArrayColumnReader(reader) => {
                reader.read_records(ROWS_AT_ONCE, definitions, repetitions, &mut self.texts)?
            }
            ColumnReader::Int64ColumnReader(reader) => {
                reader.read_records(ROWS_AT_ONCE, definitions, repetitions, &mut self.numbers)?
            }
            ColumnReader::Int32ColumnReader(reader) => {
                let mut numbers = Vec::new();
                let read = reader.read_records(ROWS_AT_ONCE, definitions, repetitions, &mut numbers)?;
                self.numbers.extend(numbers.into_iter().map(i64::from));
                read
            }
            _ => bail!("a column is not of the type that it says"),
        };
        self.rows += rows;
        Ok(self.texts[before..].iter().map(ByteArray::len).sum())
    }

    fn cells(&self) -> impl Iterator<Item = Cell<'_>> {
        let text = |bytes| simdutf8::basic::from_utf8(ByteArray::data(bytes)).map(Cow::Borrowed);
        let texts = self.texts.iter().map(move |bytes| text(bytes).map_or(Cell::Other("not UTF-8"), Cell::Text));
        let mut values = texts.chain(self.numbers.iter().copied().map(Cell::Number));
        let (defined, is_list) = (self.schema.max_def_level(), self.schema.max_rep_level() > 0);
        let no_items = defined - 1 - i16::from(self.schema.self_type().is_optional());
        let mut level = 0;
        (0..self.rows).map(move |_| {
            let mut next = || {
                let definition = self.definitions.get(level).copied().unwrap_or(defined);
                level += 1;
                let value = if definition == defined { values.next() } else { None };
                (
                    definition,
                    value.unwrap_or(Cell::Null),
                    self.repetitions.get(level).is_some_and(|repeats| *repeats > 0),
                )
            };
            let (definition, first, mut goes_on) = next();
            if !is_list || definition < no_items {
                return first;
            }
            let mut items = Vec::from_iter((definition > no_items).then_some(first));
            while goes_on {
                let (_, item, more) = next();
                items.push(item);
                goes_on = more;
            }
            let texts = items.into_iter().map(|item| if let Cell::Text(text) = item { Some(text) } else { None });
            texts.collect::<Option<_>>().map_or(Cell::Other("a list of something else than text"), Cell::Texts)
        })
    }
}

pub fn parse(columns: &[Column], mut take: impl FnMut(usize, Row<'_>)) {
    let mut cells: Vec<_> = columns.iter().map(Column::cells).collect();
    for index in 0..columns.first().map_or(0, |column| column.rows) {
        take(index, Ok(cells.iter_mut().map(|column| column.next().unwrap_or(Cell::Null)).collect()));
    }
}
