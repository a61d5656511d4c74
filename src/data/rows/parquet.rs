//! Reads Parquet files one page at a time, so that memory use does not depend on the size of a row group.
//!
//! Parquet stores only the values that are present, with two numbers for each entry. The *definition level* says how
//! many of the optional levels above the value exist, which distinguishes a null, an empty list and a value. A
//! *repetition level* above 0 says that the entry continues the list of the previous entry.

use std::borrow::Cow;
use std::fs::File;

use anyhow::{Context, Result, anyhow, bail, ensure};
use parquet::basic::Type;
use parquet::column::reader::ColumnReader;
use parquet::data_type::ByteArray;
use parquet::file::reader::{FileReader, SerializedFileReader};
use parquet::schema::types::{ColumnDescPtr, SchemaDescriptor};

use super::{BATCH_BYTES, Batch, Cell, Content, Row};

const ROWS_PER_READ: usize = 32;
const MAX_BATCH_ROWS: usize = 1 << 16;
const DAMAGED: &str = "it is cut short or damaged; fetch it again";

/// Cuts the requested columns of a Parquet file into batches.
pub struct Reader {
    file: SerializedFileReader<File>,
    size: u64,
    /// The position of each requested column in the file's schema.
    column_indices: Vec<usize>,
    /// The index of the next row group to open.
    next_group: usize,
    /// One reader for each requested column of the current row group.
    columns: Vec<ColumnReader>,
    /// How many rows have been read.
    rows: u64,
}

/// Some rows of one column, as Parquet encodes them. The values are in either `texts` or `numbers`.
pub struct Column {
    schema: ColumnDescPtr,
    definitions: Vec<i16>,
    repetitions: Vec<i16>,
    texts: Vec<ByteArray>,
    numbers: Vec<i64>,
    rows: usize,
}

/// Turns a panic into an error, because the `parquet` crate panics on some damaged pages.
fn catch_panic<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    crate::sys::process::catch_panic(work).unwrap_or_else(|| Err(anyhow!("the Parquet reader crashed on its data")))
}

impl Reader {
    pub fn new(file: File, columns: &[String]) -> Result<Self> {
        let size = file.metadata()?.len();
        let file = catch_panic(|| Ok(SerializedFileReader::new(file)?)).context(DAMAGED)?;
        let schema = file.metadata().file_metadata().schema_descr();
        let column_indices = columns.iter().map(|name| find_column(schema, name)).collect::<Result<_>>()?;
        Ok(Self { file, size, column_indices, next_group: 0, columns: Vec::new(), rows: 0 })
    }

    pub fn next_batch(&mut self) -> Result<Option<Batch>> {
        let before = self.rows;
        let columns = catch_panic(|| self.read_columns()).with_context(|| format!("after row {before}, {DAMAGED}"))?;
        // The batch is credited with a share of the file's bytes in proportion to its rows.
        let total = u128::try_from(self.file.metadata().file_metadata().num_rows()).unwrap_or(0).max(1);
        let share = |rows: u64| u64::try_from(u128::from(self.size) * u128::from(rows) / total).unwrap_or(self.size);
        let bytes = share(self.rows) - share(before);
        Ok((self.rows > before).then_some(Batch { content: Content::Columns(columns), first_row: before + 1, bytes }))
    }

    /// Reads rows until the batch is full or the file ends, opening row groups as needed.
    fn read_columns(&mut self) -> Result<Vec<Column>> {
        let schema = self.file.metadata().file_metadata().schema_descr();
        let mut read: Vec<Column> =
            self.column_indices.iter().map(|index| Column::new(schema.column(*index))).collect();
        let mut bytes = 0;
        let mut rows = 0;
        while bytes < BATCH_BYTES && rows < MAX_BATCH_ROWS {
            for (column, reader) in read.iter_mut().zip(&mut self.columns) {
                bytes += column.read_more(reader)?;
            }
            let now = read.first().map_or(0, |column| column.rows);
            ensure!(read.iter().all(|column| column.rows == now), "its columns differ in length");
            if now > rows {
                rows = now;
                continue;
            }
            // No row was read, so the current row group is used up.
            if self.next_group == self.file.num_row_groups() {
                let expected = self.file.metadata().row_groups().iter().map(|group| group.num_rows()).sum::<i64>();
                ensure!(u64::try_from(expected) == Ok(self.rows + rows as u64), "it should have {expected} rows");
                break;
            }
            let group = self.file.get_row_group(self.next_group)?;
            self.columns =
                self.column_indices.iter().map(|index| group.get_column_reader(*index)).collect::<Result<_, _>>()?;
            self.next_group += 1;
        }
        self.rows += rows as u64;
        Ok(read)
    }
}

/// Returns the position of the column `name` in the schema, and checks that it holds text or integers.
fn find_column(schema: &SchemaDescriptor, name: &str) -> Result<usize> {
    let name_of = |column: &ColumnDescPtr| {
        let parts = column.path().parts();
        // The items of a list are two levels below its name, as in `text.list.element`.
        let depth = if column.max_rep_level() > 0 { parts.len().saturating_sub(2).max(1) } else { parts.len() };
        parts[..depth.min(parts.len())].join(".")
    };
    let names: Vec<String> = schema.columns().iter().map(name_of).collect();
    let Some(index) = names.iter().position(|known| known == name) else {
        bail!(
            "it has no column `{name}`; its columns are {}. To give a whole source one category, write it as {{ path \
             = ..., category = ... }}",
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
        Self {
            schema,
            definitions: Vec::new(),
            repetitions: Vec::new(),
            texts: Vec::new(),
            numbers: Vec::new(),
            rows: 0,
        }
    }

    /// Reads up to [`ROWS_PER_READ`] more rows, and returns how many bytes of text they hold.
    fn read_more(&mut self, reader: &mut ColumnReader) -> Result<usize> {
        let (definitions, repetitions) = (Some(&mut self.definitions), Some(&mut self.repetitions));
        let before = self.texts.len();
        let (rows, ..) = match reader {
            ColumnReader::ByteArrayColumnReader(reader) => {
                reader.read_records(ROWS_PER_READ, definitions, repetitions, &mut self.texts)?
            }
            ColumnReader::Int64ColumnReader(reader) => {
                reader.read_records(ROWS_PER_READ, definitions, repetitions, &mut self.numbers)?
            }
            ColumnReader::Int32ColumnReader(reader) => {
                let mut numbers = Vec::new();
                let read = reader.read_records(ROWS_PER_READ, definitions, repetitions, &mut numbers)?;
                self.numbers.extend(numbers.into_iter().map(i64::from));
                read
            }
            _ => bail!("a column is not of the type that it says"),
        };
        self.rows += rows;
        Ok(self.texts[before..].iter().map(ByteArray::len).sum())
    }

    /// Decodes the column into one cell for each row.
    fn cells(&self) -> impl Iterator<Item = Cell<'_>> {
        let text = |bytes| simdutf8::basic::from_utf8(ByteArray::data(bytes)).map(Cow::Borrowed);
        let texts = self.texts.iter().map(move |bytes| text(bytes).map_or(Cell::Other("not UTF-8"), Cell::Text));
        let mut values = texts.chain(self.numbers.iter().copied().map(Cell::Number));
        let is_list = self.schema.max_rep_level() > 0;
        // The definition levels of an entry that has a value, and of an empty list. A lower level is a null list.
        let value_level = self.schema.max_def_level();
        let empty_list_level = value_level - 1 - i16::from(self.schema.self_type().is_optional());
        let mut position = 0;
        (0..self.rows).map(move |_| {
            // Returns the next entry's definition level, its value, and whether the same row has another entry.
            let mut next_entry = || {
                let definition = self.definitions.get(position).copied().unwrap_or(value_level);
                position += 1;
                let value = if definition == value_level { values.next() } else { None };
                let row_continues = self.repetitions.get(position).is_some_and(|level| *level > 0);
                (definition, value.unwrap_or(Cell::Null), row_continues)
            };
            let (definition, first, mut row_continues) = next_entry();
            if !is_list || definition < empty_list_level {
                return first;
            }
            let mut items = if definition > empty_list_level { vec![first] } else { Vec::new() };
            while row_continues {
                let (_, item, more) = next_entry();
                items.push(item);
                row_continues = more;
            }
            let texts = items.into_iter().map(|item| if let Cell::Text(text) = item { Some(text) } else { None });
            texts.collect::<Option<_>>().map_or(Cell::Other("a list of values that are not all text"), Cell::Texts)
        })
    }
}

/// Calls `visit` with the index and the cells of each row.
pub fn parse(columns: &[Column], mut visit: impl FnMut(usize, Row<'_>)) {
    let mut cells: Vec<_> = columns.iter().map(Column::cells).collect();
    for index in 0..columns.first().map_or(0, |column| column.rows) {
        visit(index, Ok(cells.iter_mut().map(|column| column.next().unwrap_or(Cell::Null)).collect()));
    }
}
