//! The datasets that are there, checked and weighed.

use anyhow::anyhow;

use super::DataPlan;
use crate::data::blend::{self, Category};
use crate::data::indexed::Dataset;
use crate::data::manifest::{Manifest, Prefix, Split};
use crate::data::shards::Group;
use crate::data::user_paths;
use crate::sys::parallel;
use crate::text;

/// Megatron's own limit.
const MOST_PREFIXES: usize = 32_766;

#[derive(Default)]
pub struct Checked {
    /// Those that are whole.
    pub prefixes: Vec<Prefix>,
    pub problems: Vec<anyhow::Error>,
    /// Some file has yet to be converted.
    is_partial: bool,
    warnings: Vec<String>,
    skipped_rows: u64,
}

impl DataPlan<'_> {
    pub fn datasets(&self) -> Checked {
        let (mut checked, mut listed, mut first_skipped) = (Checked::default(), Vec::new(), None);
        let groups = self.shelf.groups(&self.inputs).map_err(|error| checked.problems.push(error));
        for group in groups.into_iter().flatten() {
            let Group::Done(record) = group else {
                checked.is_partial = true;
                continue;
            };
            let split = record.inputs.first().map(|input| input.split).unwrap_or_default();
            for shard in &record.shards {
                listed.push(Prefix {
                    prefix: self.shelf.prefix(shard),
                    split,
                    category: shard.category.clone(),
                    ..Prefix::default()
                });
            }
            checked.skipped_rows += record.skipped_rows;
            first_skipped = first_skipped.or(record.first_skipped);
        }
        let skipped = text::count(checked.skipped_rows, "bad row");
        checked.warnings.extend(first_skipped.map(|first| format!("skipped {skipped}, the first at {first}")));

        listed.extend(self.indexed.clone());
        let summaries =
            parallel::map(&listed, parallel::cores().min(16), || (), |(), entry| Dataset::open(&entry.prefix)?.check());
        let mut miscounted = Vec::new();
        for (entry, summary) in listed.into_iter().zip(summaries) {
            let name = entry.prefix.display();
            match summary {
                Err(error) if user_paths::has_failed(&error) => checked.problems.push(error),
                Err(error) if !self.indexed.iter().any(|attached_job| attached_job.prefix == entry.prefix) => {
                    checked
                        .problems
                        .push(anyhow!("{error:#}. Delete its .bin and .idx, and `trainctl prepare` makes them anew"));
                }
                Err(error) => checked.problems.push(error),
                Ok(summary) if summary.tokens == 0 => {
                    checked.problems.push(anyhow!("{name} has no tokens; leave it out"))
                }
                Ok(summary) => {
                    // A list may or may not count each document's EOD.
                    if entry.tokens > 0 && entry.tokens.abs_diff(summary.tokens) > summary.documents {
                        miscounted
                            .push(format!("{name} has {} tokens, and is listed with {}", summary.tokens, entry.tokens));
                    }
                    checked.prefixes.push(Prefix {
                        documents: summary.documents,
                        tokens: summary.tokens,
                        digest: summary.digest,
                        ..entry
                    });
                }
            }
        }
        let count = miscounted.len();
        checked.warnings.extend(
            miscounted
                .first()
                .map(|first| format!("{first} ({count} in all differ); the datasets' own counts are used")),
        );
        checked
    }

    /// Call it once nothing is left to convert. It returns what to warn of too, or else every problem.
    pub fn manifest(
        &self,
        checked: Checked,
        train_tokens: Option<u64>,
    ) -> Result<(Manifest, Vec<String>), Vec<anyhow::Error>> {
        let Checked { mut prefixes, mut problems, is_partial, mut warnings, skipped_rows } = checked;
        if is_partial {
            let output = self.data.output.display();
            problems.push(anyhow!("some shards are missing from {output}; check its mount, and run this again"));
        }
        if prefixes.len() > MOST_PREFIXES {
            problems.push(anyhow!("Megatron takes at most {MOST_PREFIXES} prefixes; merge some"));
        }
        if problems.is_empty()
            && !self.data.validation.is_empty()
            && prefixes.iter().all(|prefix| prefix.split == Split::Train)
        {
            problems.push(anyhow!("the validation data has no tokens; check data.validation"));
        }
        if !problems.is_empty() {
            return Err(problems);
        }
        let categories =
            blend::weigh(&mut prefixes, &self.data.mix, train_tokens).map_err(|problems| vec![anyhow!(problems)])?;
        if !self.data.mix.is_empty() && categories.iter().all(|category| category.category.is_none()) {
            warnings.push(
                "the data has no categories, so data.mix is not used and the weights follow the token counts"
                    .to_owned(),
            );
        }
        let whole: f64 = self.data.mix.values().sum();
        let gap = |category: &Category| {
            Some((self.data.mix.get(category.category.as_ref()?)? / whole - category.share).abs())
        };
        if categories.iter().filter_map(gap).any(|gap| gap > 0.005) {
            warnings.push("the prefixes each hold several categories, and no weights meet data.mix; the shares shown are the real ones".to_owned());
        }
        Ok((Manifest { prefixes, categories, train_tokens, skipped_rows }, warnings))
    }
}
