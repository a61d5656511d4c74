//! Takes a small sample of the text, with its token ids, for comparison with another tokenizer.

use anyhow::Result;
use serde::Serialize;

use super::DataPlan;
use crate::data::rows::{Cell, Columns, RowReader};

const FILES: usize = 8;
const DOCUMENTS: usize = 400;
/// Only this much of each document is taken, in bytes.
const TEXT_BYTES: usize = 4096;

#[derive(Serialize)]
pub struct SampledDocument {
    /// Its file and row, for a message.
    pub place: String,
    text: String,
    ids: Vec<u32>,
}

impl DataPlan<'_> {
    /// Returns the first documents of some evenly spaced files.
    pub fn sample_documents(&self) -> Result<Vec<SampledDocument>> {
        let tokenizer = self.load_tokenizer()?;
        let inputs = self.inputs.iter().step_by(self.inputs.len().div_ceil(FILES).max(1));
        let for_each_file = DOCUMENTS / inputs.len().max(1);
        let mut documents = Vec::new();
        for input in inputs {
            let file = self.shard_store.workdir.join(&input.path);
            let columns = Columns::new(&file, std::slice::from_ref(&self.data.text_column), None);
            let Some(batch) = RowReader::open(&file, columns)?.next_batch(&file)? else { continue };
            let limit = documents.len() + for_each_file;
            batch.for_each_row(|number, row| {
                if documents.len() < limit
                    && let Ok([Cell::Text(text)]) = row.as_deref()
                    && let text = &text[..text.floor_char_boundary(TEXT_BYTES)]
                    && let Ok(ids) = tokenizer.encode(text, self.data.add_special_tokens)
                {
                    let place = format!("{}, {} {number}", input.path.display(), batch.unit());
                    documents.push(SampledDocument { place, text: text.to_owned(), ids });
                }
            });
        }
        Ok(documents)
    }
}
