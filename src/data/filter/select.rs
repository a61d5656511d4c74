//! Decides from the fingerprints what becomes of each training document. It does no I/O of its own.

use std::collections::{BTreeSet, HashSet};

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

use super::fingerprints::EMPTY;
use crate::config::Holdout;
use crate::data::manifest::Split;

/// The most memory that a `HashSet` takes for each fingerprint, which is while it grows.
const SET_BYTES_PER_DOCUMENT: u64 = 60;

/// What becomes of one training document.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fate {
    Kept,
    Dropped,
    HeldOut,
}

/// What a filter found.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Counts {
    /// Training documents that the validation data has too. `data.dedupe` drops them.
    pub in_both: u64,
    /// Training documents that were dropped as copies of earlier ones.
    pub duplicates: u64,
    pub held_out: u64,
}

pub struct Selection {
    /// The fate of each document of each dataset. The list of a validation dataset is empty.
    pub fates: Vec<Vec<Fate>>,
    pub counts: Counts,
}

/// Calls its second argument with each fingerprint of the dataset at a position.
type Scan<'a> = dyn Fn(usize, &mut dyn FnMut(u128)) -> Result<()> + 'a;

/// In how many passes the search for copies fits into `max_bytes` of memory.
pub fn passes(documents: u64, max_bytes: u64) -> u64 {
    documents.saturating_mul(SET_BYTES_PER_DOCUMENT).div_ceil(max_bytes.max(1 << 20)).max(1)
}

/// `splits` gives the split of each dataset. The result does not depend on the number of `passes`.
///
/// A document is held out if its fingerprint is small enough. All of its copies then leave the training data with it.
pub fn select(
    splits: &[Split],
    scan: &Scan<'_>,
    holdout: Option<Holdout>,
    dedupe: bool,
    passes: u64,
) -> Result<Selection> {
    let positions_of = |wanted: Split| (0..splits.len()).filter(move |position| splits[*position] == wanted);
    let mut validation = HashSet::new();
    for position in positions_of(Split::Valid) {
        scan(position, &mut |fingerprint| _ = validation.insert(fingerprint))?;
    }
    let held_out_below = match holdout {
        None => 0,
        Some(Holdout::Percent(percent)) => share_of_all_fingerprints(percent / 100.0),
        Some(Holdout::Documents(count)) => next_after_smallest(count, positions_of(Split::Train), scan, &validation)?,
    };

    let mut fates = vec![Vec::new(); splits.len()];
    let mut counts = Counts::default();
    // Each pass looks at its own part of all possible fingerprints, and remembers only those.
    let passes = u128::from(if dedupe || holdout.is_some() { passes } else { 1 });
    for pass in 0..passes {
        let mut seen = HashSet::new();
        for position in positions_of(Split::Train) {
            let fates = &mut fates[position];
            let mut next_index = 0;
            scan(position, &mut |fingerprint| {
                let index = next_index;
                next_index += 1;
                if pass == 0 {
                    fates.push(Fate::Kept);
                }
                if fingerprint == EMPTY || fingerprint % passes != pass {
                    return;
                }
                let is_held_out = fingerprint < held_out_below;
                if validation.contains(&fingerprint) {
                    counts.in_both += 1;
                    fates[index] = if dedupe { Fate::Dropped } else { Fate::Kept };
                } else if (dedupe || is_held_out) && !seen.insert(fingerprint) {
                    counts.duplicates += 1;
                    fates[index] = Fate::Dropped;
                } else if is_held_out {
                    counts.held_out += 1;
                    fates[index] = Fate::HeldOut;
                }
            })?;
        }
    }
    Ok(Selection { fates, counts })
}

#[expect(clippy::cast_possible_truncation, clippy::cast_sign_loss, reason = "a share is between 0 and 1")]
fn share_of_all_fingerprints(share: f64) -> u128 {
    (share * u128::MAX as f64) as u128
}

/// Returns the fingerprint below which the training data has exactly `count` different ones.
fn next_after_smallest(
    count: u64,
    training: impl Iterator<Item = usize>,
    scan: &Scan<'_>,
    validation: &HashSet<u128>,
) -> Result<u128> {
    let mut smallest = BTreeSet::new();
    let mut limit = EMPTY;
    for position in training {
        scan(position, &mut |fingerprint| {
            if fingerprint < limit && !validation.contains(&fingerprint) {
                smallest.insert(fingerprint);
                if smallest.len() as u64 > count {
                    limit = smallest.pop_last().unwrap_or(limit);
                }
            }
        })?;
    }
    ensure!(
        limit < EMPTY,
        "data.holdout would take all {} different documents of the training data; lower it",
        smallest.len()
    );
    Ok(limit)
}

#[cfg(test)]
mod tests {
    use super::Fate::{Dropped, HeldOut, Kept};
    use super::*;

    /// The last dataset is the validation data.
    fn selected(datasets: &[Vec<u128>], holdout: Option<Holdout>, dedupe: bool, passes: u64) -> Result<Selection> {
        let mut splits = vec![Split::Train; datasets.len() - 1];
        splits.push(Split::Valid);
        let scan = |position: usize, visit: &mut dyn FnMut(u128)| {
            datasets[position].iter().copied().for_each(visit);
            Ok(())
        };
        select(&splits, &scan, holdout, dedupe, passes)
    }

    #[test]
    fn the_first_copy_stays_and_a_held_out_document_takes_its_copies_along() {
        let data = [vec![5, 2, 7, 5, EMPTY], vec![EMPTY, 2, 1, 7, 3], vec![1, EMPTY]];
        let counted = selected(&data, None, false, 1).unwrap();
        assert_eq!(
            (counted.fates.concat(), counted.counts),
            (vec![Kept; 10], Counts { in_both: 1, ..Counts::default() })
        );

        let held = selected(&data, Some(Holdout::Documents(2)), false, 1).unwrap();
        assert_eq!(held.fates[..2], [[Kept, HeldOut, Kept, Kept, Kept], [Kept, Dropped, Kept, Kept, HeldOut]]);
        let deduped = selected(&data, None, true, 1).unwrap();
        assert_eq!(deduped.fates[..2], [[Kept, Kept, Kept, Dropped, Kept], [Kept, Dropped, Dropped, Dropped, Kept]]);
        assert_eq!(deduped.counts, Counts { in_both: 1, duplicates: 3, held_out: 0 });
        assert!(selected(&data, Some(Holdout::Documents(4)), false, 1).is_err());
    }

    #[test]
    fn the_result_does_not_depend_on_the_memory() {
        let mut random = fastrand::Rng::with_seed(1);
        let pool: Vec<u128> = (0..2000).map(|_| random.u128(1..EMPTY)).collect();
        let data = [1500, 1500, 100].map(|size| (0..size).map(|_| pool[random.usize(..2000)]).collect::<Vec<_>>());
        let [one, seven] = [1, 7].map(|passes| selected(&data, Some(Holdout::Percent(10.0)), true, passes).unwrap());
        assert!(one.fates == seven.fates && one.counts == seven.counts);
        assert!((110..190).contains(&one.counts.held_out), "{:?}", one.counts);
        assert_eq!([passes(0, 8 << 30), passes(1_000_000_000, 8 << 30)], [1, 7]);
    }
}
