//! Finds the tokens of a sample, through the three index files that Megatron builds for each dataset.

use std::ops::Range;
use std::path::Path;

use anyhow::{Result, ensure};

use super::npy::Array;
use crate::data::indexed::Dataset;

/// The open index files of one dataset.
pub struct SampleIndex {
    /// The dataset's sequences in the order in which they are laid end to end, for all epochs.
    sequences: Array,
    /// Two numbers for each cut between samples: a position in `sequences`, and an offset in that sequence.
    cuts: Array,
    /// For each sample in the order of training, the cut at which it begins.
    shuffle: Array,
    sequence_length: u64,
    extra_tokens: u64,
}

/// Consecutive tokens of one document. Both ranges count the tokens of the whole dataset.
pub struct Tokens {
    pub range: Range<u64>,
    pub document: u64,
    pub document_range: Range<u64>,
}

impl SampleIndex {
    /// Opens the files whose paths begin with `index`.
    pub fn open(index: &Path, sequence_length: u64, extra_tokens: u64) -> Result<Self> {
        Ok(Self {
            sequences: Array::open(index, "document_index")?,
            cuts: Array::open(index, "sample_index")?,
            shuffle: Array::open(index, "shuffle_index")?,
            sequence_length,
            extra_tokens,
        })
    }

    /// Returns the tokens that make up one of the dataset's samples, in order.
    pub fn tokens_of(&self, sample: u64, dataset: &Dataset) -> Result<Vec<Tokens>> {
        let cut = self.shuffle.get(sample)?.saturating_mul(2);
        let [first, first_offset, last, last_offset] = [0, 1, 2, 3].map(|next| self.cuts.get(cut.saturating_add(next)));
        let (first, first_offset, last, last_offset) = (first?, first_offset?, last?, last_offset?);
        let expected = self.sequence_length.saturating_add(self.extra_tokens);

        let mut found = Vec::new();
        let mut total = 0;
        for position in first..=last {
            let sequence = self.sequences.get(position)?;
            ensure!(sequence < dataset.sequences, self.sequences.damaged());
            let whole = dataset.token_range(sequence..sequence + 1)?;
            let length = whole.end - whole.start;
            let start = if position == first { first_offset } else { 0 };
            let end = if position == last { last_offset.saturating_add(self.extra_tokens) } else { length };
            ensure!(start <= end && end <= length && end - start <= expected - total, self.cuts.damaged());
            total += end - start;
            if start < end {
                let (document, sequences) = dataset.document_of(sequence)?;
                let document_range = dataset.token_range(sequences)?;
                ensure!(document_range.start <= whole.start, self.cuts.damaged());
                found.push(Tokens { range: whole.start + start..whole.start + end, document, document_range });
            }
        }
        // An index that was built for other data is very unlikely to give a sample of the right length.
        ensure!(total == expected, self.cuts.damaged());
        Ok(found)
    }
}
