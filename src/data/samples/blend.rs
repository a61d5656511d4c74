//! Finds the dataset from which a blend takes a sample.
//!
//! Megatron stores a blend's index only if the job has a `path_to_cache`. Otherwise the needed part is computed again.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use serde::Deserialize;

use super::npy::Array;

/// The probe's description of a blend.
#[derive(Clone, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum BlendIndex {
    /// The paths of the index files begin with `index`.
    Stored {
        index: PathBuf,
    },
    Computed(BlendBlocks),
}

/// What it takes to compute any block of a blend's index without the blocks before it.
#[derive(Clone, Deserialize)]
pub struct BlendBlocks {
    /// Each dataset's weight, as a decimal number that parses to exactly the job's.
    weights: Vec<String>,
    /// The size of the blend.
    samples: u64,
    /// The size of each block but the last.
    block_samples: u64,
    blocks: Vec<Block>,
    continued: Option<Continued>,
}

/// How the blend of `data.on_change = "continue"` differs from Megatron's own.
#[derive(Clone, Deserialize)]
struct Continued {
    /// The job's sample at which the blend begins.
    start: u64,
    /// Each dataset's position at that sample, and its length, at which it begins again.
    offsets: Vec<u64>,
    lengths: Vec<u64>,
}

#[derive(Clone, Deserialize)]
struct Block {
    /// How many samples each dataset has given before this block.
    counts: Vec<u64>,
    /// The checksum of the job's own index for this block: each sample's dataset, as two little-endian bytes.
    crc32: u32,
}

/// Returns the position of each sample's dataset in the blend, and the sample's position in that dataset.
pub fn locate(blend: Option<&BlendIndex>, samples: &[u64]) -> Result<Vec<(usize, u64)>> {
    match blend {
        None => Ok(samples.iter().map(|sample| (0, *sample)).collect()),
        Some(BlendIndex::Stored { index }) => {
            let datasets = Array::open(index, "dataset_index")?;
            let positions = Array::open(index, "dataset_sample_index")?;
            samples.iter().map(|sample| Ok((datasets.get(*sample)?.try_into()?, positions.get(*sample)?))).collect()
        }
        Some(BlendIndex::Computed(blocks)) => blocks.locate(samples).context(
            "the job did not store the index of its blend, and trainctl cannot reproduce it; set \
             dataset.path_to_cache (--data-cache-path) for later attempts",
        ),
    }
}

impl BlendBlocks {
    fn locate(&self, samples: &[u64]) -> Result<Vec<(usize, u64)>> {
        let Some(Continued { start, offsets, lengths }) = &self.continued else { return self.locate_in_blend(samples) };
        let in_blend: Option<Vec<u64>> = samples.iter().map(|sample| sample.checked_sub(*start)).collect();
        let located = self.locate_in_blend(&in_blend.context("its record is damaged")?)?;
        let continued = |(dataset, position): (usize, u64)| {
            Some((dataset, position.checked_add(*offsets.get(dataset)?)?.checked_rem(*lengths.get(dataset)?)?))
        };
        located.into_iter().map(continued).collect::<Option<_>>().context("its record is damaged")
    }

    fn locate_in_blend(&self, samples: &[u64]) -> Result<Vec<(usize, u64)>> {
        let size = self.block_samples.max(1);
        let mut located = Vec::new();
        for in_one_block in samples.chunk_by(|a, b| a / size == b / size) {
            let block = self.compute(in_one_block[0] / size)?;
            for sample in in_one_block {
                located.push(*block.get(usize::try_from(sample % size)?).context("the blend is too short")?);
            }
        }
        Ok(located)
    }

    /// Computes one block. Each sample comes from the first of the datasets that are furthest behind their share.
    fn compute(&self, number: u64) -> Result<Vec<(usize, u64)>> {
        let weights = self.weights.iter().map(|weight| weight.parse()).collect::<Result<Vec<f64>, _>>()?;
        let block = self.blocks.get(usize::try_from(number)?).context("the blend is too short")?;
        let mut counts = block.counts.clone();
        ensure!(!counts.is_empty() && counts.len() == weights.len(), "its record is damaged");

        let start = number * self.block_samples;
        let mut located = Vec::new();
        let mut checksum = flate2::Crc::new();
        for sample in start..start.saturating_add(self.block_samples).min(self.samples) {
            let total = sample.max(1) as f64;
            let (mut dataset, mut largest_lag) = (0, f64::MIN);
            for (candidate, (weight, count)) in weights.iter().zip(&counts).enumerate() {
                let lag = weight * total - *count as f64;
                if lag > largest_lag {
                    (dataset, largest_lag) = (candidate, lag);
                }
            }
            checksum.update(&u16::try_from(dataset)?.to_le_bytes());
            located.push((dataset, counts[dataset]));
            counts[dataset] = counts[dataset].saturating_add(1);
        }
        ensure!(checksum.sum() == block.crc32, "the checksums differ");
        Ok(located)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn block(counts: [u64; 2], datasets: &[u16]) -> Block {
        let mut checksum = flate2::Crc::new();
        datasets.iter().for_each(|dataset| checksum.update(&dataset.to_le_bytes()));
        Block { counts: counts.into(), crc32: checksum.sum() }
    }

    #[test]
    fn a_block_is_computed_without_those_before_it_and_must_match_the_jobs() {
        let blocks = vec![block([0, 0], &[1, 1, 1, 1]), block([3, 1], &[0, 1, 0, 0]), block([6, 2], &[0, 1])];
        let weights = vec!["0.75".to_owned(), "0.25".to_owned()];
        let blend = BlendBlocks { weights, samples: 10, block_samples: 4, blocks, continued: None };
        assert_eq!(blend.locate(&[5, 7, 8, 9]).unwrap(), [(1, 1), (0, 5), (0, 6), (1, 2)]);
        assert_eq!(blend.locate(&[0]).unwrap_err().to_string(), "the checksums differ");
        assert!(blend.locate(&[10]).is_err() && blend.locate(&[u64::MAX]).is_err());

        let continued = Some(Continued { start: 100, offsets: vec![20, 3], lengths: vec![26, 50] });
        let blend = BlendBlocks { continued, ..blend };
        assert_eq!(blend.locate(&[105, 107, 108, 109]).unwrap(), [(1, 4), (0, 25), (0, 0), (1, 5)]);
    }
}
