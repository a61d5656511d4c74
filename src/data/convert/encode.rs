//! One batch of rows to token ids.

use std::collections::BTreeMap;
use std::path::Path;

use super::{Conversion, Output, Settings};
use crate::data::indexed::Documents;
use crate::data::rows::{Batch, Cell, Row};

#[derive(Default)]
pub struct Encoded {
    pub outputs: BTreeMap<Output, Documents>,
    pub rows: u64,
    pub bad_rows: u64,
    /// With its file and line.
    pub first_bad_row: Option<String>,
}

impl Encoded {
    pub fn refuse_a_bad_row(&self, settings: &Settings<'_>) -> anyhow::Result<()> {
        match self.first_bad_row.as_ref().filter(|_| !settings.skip_bad_rows) {
            Some(why) => anyhow::bail!("{why}. Mend it, or skip and count such rows with {}", settings.skip_option),
            None => Ok(()),
        }
    }
}

pub fn encode(batch: &Batch, file: &Path, job: &Conversion, settings: &Settings<'_>) -> Encoded {
    let mut encoded = Encoded::default();
    batch.for_each(&job.columns(), |number, row| {
        encoded.rows += 1;
        if let Err(why) = add(row, job, settings, &mut encoded.outputs) {
            encoded.bad_rows += 1;
            encoded
                .first_bad_row
                .get_or_insert_with(|| format!("{}, {} {number}: {why}", file.display(), batch.unit()));
        }
    });
    encoded
}

/// Adds the row to every output or to none, so that their documents stay in step.
fn add(
    row: Row<'_>,
    job: &Conversion,
    settings: &Settings<'_>,
    outputs: &mut BTreeMap<Output, Documents>,
) -> Result<(), String> {
    let cells = row?;
    let category = job.category_column.as_ref().zip(cells.last()).map(|(name, cell)| match cell {
        Cell::Text(text) if text.trim().is_empty() => Err(format!("`{name}` is empty")),
        Cell::Text(text) => Ok(text.trim().to_owned()),
        Cell::Number(number) => Ok(number.to_string()),
        other => Err(complaint(name, other)),
    });
    let category = category.transpose()?;
    let ids = |text: &str| settings.tokenizer.encode(text, settings.with_template);
    let document = |(name, cell): (&String, &Cell<'_>)| match cell {
        Cell::Text(text) => Ok(vec![ids(text)?]),
        Cell::Texts(texts) => texts.iter().map(|text| ids(text)).collect(),
        other => Err(complaint(name, other)),
    };
    let documents = job.text_columns.iter().zip(&cells).map(document).collect::<Result<Vec<_>, _>>()?;
    for (column, sequences) in documents.into_iter().enumerate() {
        let output = outputs.entry(Output { column, category: category.clone() }).or_default();
        output.push(sequences, settings.eod, settings.dtype)?;
    }
    Ok(())
}

fn complaint(column: &str, cell: &Cell<'_>) -> String {
    match cell {
        Cell::Missing => format!("it has no `{column}`"),
        Cell::Null => format!("`{column}` is null"),
        Cell::Other(what) => format!("`{column}` is {what}"),
        Cell::Number(_) => format!("`{column}` is a number"),
        Cell::Text(_) | Cell::Texts(_) => format!("`{column}` is a list"),
    }
}
