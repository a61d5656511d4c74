//! Tokenizes one batch of rows.

use std::collections::BTreeMap;
use std::path::Path;

use super::{Conversion, ConvertOptions, OutputKey};
use crate::data::indexed::Documents;
use crate::data::rows::{Batch, Cell, Row};

/// The token ids of one batch, divided by the dataset that they go to.
#[derive(Default)]
pub struct EncodedBatch {
    pub outputs: BTreeMap<OutputKey, EncodedRows>,
    /// The number of rows, including the bad ones.
    pub rows: u64,
    pub bad_rows: u64,
    /// The file, line and fault of the first bad row.
    pub first_bad_row: Option<String>,
}

/// The documents of one batch that go to one dataset.
#[derive(Default)]
pub struct EncodedRows {
    pub documents: Documents,
    /// The number of each document's row in its file.
    pub numbers: Vec<u64>,
}

impl EncodedBatch {
    /// Fails if the batch has a bad row, unless the user chose to skip such rows.
    pub fn check_bad_rows(&self, options: &ConvertOptions<'_>) -> anyhow::Result<()> {
        if let Some(why) = &self.first_bad_row
            && !options.skip_bad_rows
        {
            anyhow::bail!("{why}. Fix that row, or skip and count such rows with {}", options.skip_option);
        }
        Ok(())
    }
}

/// Parses and tokenizes `batch`, which was read from `file`. Bad rows are counted and left out.
pub fn encode(batch: &Batch, file: &Path, conversion: &Conversion, options: &ConvertOptions<'_>) -> EncodedBatch {
    let mut encoded = EncodedBatch::default();
    batch.for_each_row(&conversion.columns(), |number, row| {
        encoded.rows += 1;
        if let Err(why) = add_row(row, number, conversion, options, &mut encoded.outputs) {
            encoded.bad_rows += 1;
            encoded
                .first_bad_row
                .get_or_insert_with(|| format!("{}, {} {number}: {why}", file.display(), batch.unit()));
        }
    });
    encoded
}

/// Adds the row to the dataset of every text column or of none, so that their documents stay aligned.
fn add_row(
    row: Row<'_>,
    number: u64,
    conversion: &Conversion,
    options: &ConvertOptions<'_>,
    outputs: &mut BTreeMap<OutputKey, EncodedRows>,
) -> Result<(), String> {
    let cells = row?;
    let category = match (&conversion.category_column, cells.last()) {
        (Some(column), Some(cell)) => Some(category_in(column, cell)?),
        _ => None,
    };
    let text_cells = conversion.text_columns.iter().zip(&cells);
    let documents =
        text_cells.map(|(column, cell)| encode_document(column, cell, options)).collect::<Result<Vec<_>, _>>()?;
    for (column, sequences) in documents.into_iter().enumerate() {
        let output = outputs.entry(OutputKey { column, category: category.clone() }).or_default();
        output.documents.push(sequences, options.eod, options.dtype)?;
        output.numbers.push(number);
    }
    Ok(())
}

fn category_in(column: &str, cell: &Cell<'_>) -> Result<String, String> {
    match cell {
        Cell::Text(text) if text.trim().is_empty() => Err(format!("`{column}` is empty")),
        Cell::Text(text) => Ok(text.trim().to_owned()),
        Cell::Number(number) => Ok(number.to_string()),
        other => Err(explain_wrong_type(column, other)),
    }
}

/// Returns the ids of each sequence of a document. A string is one sequence, and a list has one for each string.
fn encode_document(column: &str, cell: &Cell<'_>, options: &ConvertOptions<'_>) -> Result<Vec<Vec<u32>>, String> {
    let ids = |text: &str| options.tokenizer.encode(text, options.add_special_tokens);
    match cell {
        Cell::Text(text) => Ok(vec![ids(text)?]),
        Cell::Texts(texts) => texts.iter().map(|text| ids(text)).collect(),
        other => Err(explain_wrong_type(column, other)),
    }
}

fn explain_wrong_type(column: &str, cell: &Cell<'_>) -> String {
    match cell {
        Cell::Missing => format!("the row has no `{column}` field"),
        Cell::Null => format!("`{column}` is null"),
        Cell::Other(what) => format!("`{column}` is {what}"),
        Cell::Number(_) => format!("`{column}` is a number"),
        Cell::Text(_) | Cell::Texts(_) => format!("`{column}` is a list"),
    }
}
