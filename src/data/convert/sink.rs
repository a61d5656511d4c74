//! Writes one job's batches in their order, whatever the order in which they come.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;

use anyhow::{Context, Result, bail};

use super::encode::Encoded;
use super::{Conversion, Converted, Output, Settings};
use crate::data::indexed::Writer;

/// Each holds three files open.
const MOST_CATEGORIES: usize = 200;

#[derive(Default)]
pub struct Sink {
    /// By number, each with the index of its file. `None` marks the end.
    early: BTreeMap<u64, Option<(usize, Encoded)>>,
    next: u64,
    is_whole: bool,
    writers: BTreeMap<Output, Writer>,
    skipped_rows: u64,
    first_skipped: Option<String>,
    /// The file that is being written, and what is wrong with its first row for as long as all its rows are bad.
    file: Option<(usize, Option<String>)>,
}

impl Sink {
    /// Returns how many batches it wrote.
    pub fn take_in(
        &mut self,
        number: u64,
        batch: Option<(usize, Encoded)>,
        job: &Conversion,
        settings: &Settings<'_>,
    ) -> Result<usize> {
        self.early.insert(number, batch);
        let mut written = 0;
        while let Some(batch) = self.early.remove(&self.next) {
            let file = batch.as_ref().map(|(file, _)| *file);
            if let Some((_, Some(why))) = self.file.take_if(|(current, _)| Some(*current) != file) {
                bail!("{why}, and no other row of that file is good; check the names of the columns");
            }
            match batch {
                Some((file, encoded)) => self.write(file, encoded, job, settings)?,
                None => self.is_whole = true,
            }
            (self.next, written) = (self.next + 1, written + 1);
        }
        Ok(written)
    }

    fn write(&mut self, file: usize, encoded: Encoded, job: &Conversion, settings: &Settings<'_>) -> Result<()> {
        encoded.refuse_a_bad_row(settings)?;
        let Encoded { outputs, rows, bad_rows, first_bad_row } = encoded;
        if rows > 0 {
            self.file.get_or_insert((file, first_bad_row.clone())).1.take_if(|_| bad_rows < rows);
        }
        self.skipped_rows += bad_rows;
        self.first_skipped = self.first_skipped.take().or(first_bad_row);
        for (output, documents) in outputs {
            if let Some(column) = job.category_column.as_ref().filter(|_| self.writers.len() > MOST_CATEGORIES) {
                bail!(
                    "`{column}` has over {MOST_CATEGORIES} values in {}; name a column of categories",
                    job.files[file].display()
                );
            }
            let writer = match self.writers.entry(output) {
                Entry::Occupied(writer) => writer.into_mut(),
                Entry::Vacant(place) => place.insert(
                    Writer::new(settings.staging, settings.dtype, settings.with_digest)
                        .with_context(|| unwritable(settings))?,
                ),
            };
            writer.append(&documents).with_context(|| unwritable(settings))?;
        }
        Ok(())
    }

    pub fn is_whole(&self) -> bool {
        self.is_whole
    }

    pub fn finish(self, settings: &Settings<'_>) -> Result<Converted> {
        let finish =
            |(output, writer): (Output, Writer)| Ok((output, writer.finish().with_context(|| unwritable(settings))?));
        let outputs = self.writers.into_iter().map(finish).collect::<Result<_>>()?;
        Ok(Converted { outputs, skipped_rows: self.skipped_rows, first_skipped: self.first_skipped })
    }
}

fn unwritable(settings: &Settings<'_>) -> String {
    format!("cannot write to {}; check its room and its permissions", settings.staging.display())
}
