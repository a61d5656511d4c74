//! Traces a Megatron job's training samples back to their documents, for `trainctl data at-step`.
//!
//! A *sample* is one sequence of a batch. Megatron cuts samples from the shuffled documents of a dataset, laid end to
//! end, so a sample holds parts of one or more documents. Four lookups lead from a step to the text:
//!
//! 1. `record` reads what the probe wrote, which gives each step's samples and names the index files.
//! 2. `blend` gives a sample's dataset, and its number within that dataset.
//! 3. `index` gives the tokens that make up that sample. Both read Megatron's index files with `npy`.
//! 4. `origin` gives a document's category, source file and row.
//!
//! The indexes may hold billions of entries, so only those that are needed are read.

mod blend;
mod index;
mod npy;
mod origin;
mod record;

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde::Serialize;

use super::indexed::{self, Dataset};
use super::{Tokenizer, user_paths};
use crate::sys::parallel;
use index::SampleIndex;
pub use origin::Origins;
use record::DatasetFiles;
pub use record::{Order, SampleOrder, SampleRecord};

/// How much text is given, in characters. No more tokens than this are decoded either.
const TEXT_LENGTH: usize = 200;
/// The reads are small and scattered, so on a network file system most of their time is spent waiting.
const READERS: usize = 16;
/// How many samples a thread traces each time that it opens a dataset.
const SAMPLES_PER_TASK: usize = 64;

/// The part of one document that is in one sample.
#[derive(Serialize)]
pub struct DocumentPart {
    /// The sample's position in the training data, counted from 0.
    pub sample: u64,
    pub prefix: PathBuf,
    /// The document's position in its dataset, counted from 0.
    pub document: u64,
    pub category: Option<String>,
    pub source: Option<PathBuf>,
    /// The line or the row of `source`, counted from 1.
    pub row: Option<u64>,
    /// How many of the document's tokens come before this part.
    pub offset: u64,
    /// The length of this part.
    pub tokens: u64,
    pub document_tokens: u64,
    /// The start of the document.
    pub text: Option<String>,
    /// The start of this part.
    pub excerpt: Option<String>,
}

/// Traces the samples of one attempt.
pub struct Tracer<'a> {
    pub order: &'a SampleOrder,
    pub origins: &'a Origins<'a>,
    /// Without a tokenizer, the parts have no text.
    pub tokenizer: Option<&'a Tokenizer>,
}

impl Tracer<'_> {
    /// Returns the parts that make up each of `samples`, in order.
    pub fn trace(&self, samples: &[u64]) -> Result<Vec<DocumentPart>> {
        let mut by_dataset: BTreeMap<usize, Vec<(u64, u64)>> = BTreeMap::new();
        for (sample, (dataset, within)) in samples.iter().zip(blend::locate(self.order.blend.as_ref(), samples)?) {
            by_dataset.entry(dataset).or_default().push((*sample, within));
        }
        let mut tasks = Vec::new();
        for (dataset, samples) in &by_dataset {
            let files = self.order.datasets.get(*dataset).context(
                "the blend's index names a dataset that the job did not have; restore Megatron's index cache",
            )?;
            tasks.extend(samples.chunks(SAMPLES_PER_TASK).map(|samples| (files, samples)));
        }
        let traced = parallel::map(&tasks, READERS, || (), |(), (files, samples)| self.trace_in(files, samples));
        let mut parts = Vec::new();
        for traced in traced {
            parts.extend(traced?);
        }
        parts.sort_by_key(|part| part.sample);
        Ok(parts)
    }

    /// Traces samples of one dataset. Each is given by its position in the blend, and then in the dataset.
    fn trace_in(&self, files: &DatasetFiles, samples: &[(u64, u64)]) -> Result<Vec<DocumentPart>> {
        let prefix = &files.prefix;
        check_unchanged(prefix, files.sizes)?;
        let dataset = Dataset::open(prefix)?;
        let index = SampleIndex::open(&files.index, self.order.sequence_length, self.order.extra_tokens)?;
        let origin = self.origins.of(&dataset)?;
        let mut parts = Vec::new();
        for &(sample, within) in samples {
            for tokens in index.tokens_of(within, &dataset)? {
                let (source, row) = origin.row_of(tokens.document)?.unzip();
                let in_document = &tokens.document_range;
                let offset = tokens.range.start - in_document.start;
                let text = self.decode(&dataset, in_document)?;
                let is_whole = tokens.range == *in_document;
                parts.push(DocumentPart {
                    sample,
                    prefix: prefix.clone(),
                    document: tokens.document,
                    category: origin.category.clone(),
                    source,
                    row,
                    offset,
                    tokens: tokens.range.end - tokens.range.start,
                    document_tokens: in_document.end - in_document.start,
                    excerpt: if is_whole { text.clone() } else { self.decode(&dataset, &tokens.range)? },
                    text,
                });
            }
        }
        Ok(parts)
    }

    /// Decodes the beginning of the dataset's tokens at these positions.
    fn decode(&self, dataset: &Dataset, &Range { start, end }: &Range<u64>) -> Result<Option<String>> {
        let Some(tokenizer) = self.tokenizer else { return Ok(None) };
        let cut = end.min(start + TEXT_LENGTH as u64);
        let ids: Option<Vec<u32>> = dataset.tokens(start..cut)?.into_iter().map(|id| id.try_into().ok()).collect();
        // Ids that the tokenizer lacks have no text. The rest of the answer still helps, since they may be the fault.
        let Some(text) = ids.and_then(|ids| tokenizer.decode(&ids).ok()) else { return Ok(None) };
        // The cut may fall inside a character.
        let text = if cut < end { text.trim_end_matches('\u{fffd}') } else { &text };
        Ok(Some(text.chars().take(TEXT_LENGTH).collect()))
    }
}

/// Fails unless both files of a dataset still have the `sizes` that the job saw.
fn check_unchanged(prefix: &Path, sizes: [u64; 2]) -> Result<()> {
    for (file, size) in indexed::files_of(prefix).iter().zip(sizes) {
        let now = user_paths::size(file)?;
        let what = if now.is_some() { "has been replaced" } else { "has been deleted or moved" };
        ensure!(now == Some(size), "{} {what} since the job read it; put the earlier data back", file.display());
    }
    Ok(())
}
