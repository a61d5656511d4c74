//! Computes the weight of each dataset so that every category gets its share of `data.mix`. It does no I/O.

use std::collections::BTreeMap;

use super::manifest::{Category, Prefix, Split};
use crate::text;

/// The limit on rounds of fitting. More than one round is needed only when a dataset holds several categories.
const MAX_ROUNDS: usize = 2000;
/// The fit is done when every category's share is this close to its target.
const TOLERANCE: f64 = 1e-4;

/// The categories of one dataset, each with its fraction of the dataset's tokens.
type Composition = Vec<(Option<String>, f64)>;
/// Each category's share of the blend.
type Shares = BTreeMap<Option<String>, f64>;
type Categories = BTreeMap<Option<String>, Category>;

/// Sets the weight of each dataset, and returns the totals of each category of the training data.
///
/// Without a `mix`, and for validation data, the weights follow the token counts. Without `train_tokens`, the epochs
/// are those of a run as long as the data.
pub fn assign_weights(
    prefixes: &mut [Prefix],
    mix: &BTreeMap<String, f64>,
    train_tokens: Option<u64>,
) -> Result<Vec<Category>, String> {
    let (train, valid): (Vec<&mut Prefix>, Vec<&mut Prefix>) =
        prefixes.iter_mut().partition(|prefix| prefix.split == Split::Train);
    let compositions: Vec<Composition> = train.iter().map(|prefix| composition_of(prefix)).collect();
    let mut categories = Categories::new();
    for (prefix, composition) in train.iter().zip(&compositions) {
        add_to_totals(&mut categories, prefix, composition);
    }

    let mut weights: Vec<f64> = train.iter().map(|prefix| prefix.tokens as f64).collect();
    if !mix.is_empty() && categories.keys().any(Option::is_some) {
        check_mix(&categories, mix)?;
        let mix_total: f64 = mix.values().sum();
        let targets = mix.iter().map(|(name, weight)| (Some(name.clone()), weight / mix_total)).collect();
        weights = fit(&weights, &compositions, &targets);
    }
    let used_tokens: u64 =
        train.iter().zip(&weights).filter(|(_, weight)| **weight > 0.0).map(|(prefix, _)| prefix.tokens).sum();
    if used_tokens == 0 {
        return Err("the training data has no tokens; check data.sources and data.text_column".to_owned());
    }

    let total_weight: f64 = weights.iter().sum();
    let shares = shares(&weights, &compositions);
    for (name, category) in &mut categories {
        category.share = rounded(shares[name] / total_weight);
        category.epochs = category.share * train_tokens.unwrap_or(used_tokens) as f64 / category.tokens.max(1) as f64;
    }
    for (prefix, weight) in train.into_iter().zip(weights) {
        prefix.weight = rounded(weight / total_weight);
    }
    let validation_tokens: u64 = valid.iter().map(|prefix| prefix.tokens).sum();
    for prefix in valid {
        prefix.weight = rounded(prefix.tokens as f64 / validation_tokens as f64);
    }
    Ok(categories.into_values().collect())
}

/// Rounds to ten significant digits, which keeps the job's command line short.
fn rounded(number: f64) -> f64 {
    format!("{number:.9e}").parse().unwrap_or(number)
}

fn composition_of(prefix: &Prefix) -> Composition {
    if prefix.parts.is_empty() {
        return vec![(prefix.category.clone(), 1.0)];
    }
    let total: f64 = prefix.parts.values().map(|tokens| *tokens as f64).sum();
    prefix.parts.iter().map(|(name, tokens)| (Some(name.clone()), *tokens as f64 / total)).collect()
}

/// Adds a dataset's documents and tokens to its categories. Several categories divide them in proportion to tokens.
fn add_to_totals(categories: &mut Categories, prefix: &Prefix, composition: &Composition) {
    let listed_tokens: u128 = prefix.parts.values().map(|tokens| u128::from(*tokens)).sum();
    for (name, _) in composition {
        let category_tokens = name.as_ref().and_then(|name| prefix.parts.get(name));
        let portion = |count: u64| match category_tokens {
            Some(tokens) => (u128::from(count) * u128::from(*tokens) / listed_tokens).try_into().unwrap_or(count),
            None => count,
        };
        let empty = Category { category: name.clone(), prefixes: 0, documents: 0, tokens: 0, share: 0.0, epochs: 0.0 };
        let category = categories.entry(name.clone()).or_insert(empty);
        category.prefixes += 1;
        category.documents += portion(prefix.documents);
        category.tokens += portion(prefix.tokens);
    }
}

/// Returns what each category gets from these weights. The shares add up to the sum of the weights.
fn shares(weights: &[f64], compositions: &[Composition]) -> Shares {
    let mut shares = Shares::new();
    for (weight, composition) in weights.iter().zip(compositions) {
        for (name, fraction) in composition {
            *shares.entry(name.clone()).or_default() += weight * fraction;
        }
    }
    shares
}

/// Rescales the weights repeatedly until every category has its target share.
///
/// One round is exact when each dataset has a single category. If no weights can meet the targets, further rounds
/// would only concentrate the run on a few datasets, so the result of the first round is returned.
fn fit(weights: &[f64], compositions: &[Composition], targets: &Shares) -> Vec<f64> {
    let first_round = rescale(weights, compositions, targets);
    let mut weights = first_round.clone();
    for _ in 0..MAX_ROUNDS {
        if shares(&weights, compositions).iter().all(|(name, share)| (share - targets[name]).abs() < TOLERANCE) {
            return weights;
        }
        weights = rescale(&weights, compositions, targets);
    }
    first_round
}

/// Does one round of fitting: it scales each dataset by how far its categories are from their targets.
fn rescale(weights: &[f64], compositions: &[Composition], targets: &Shares) -> Vec<f64> {
    let shares = shares(weights, compositions);
    let factor = |(name, fraction): &(Option<String>, f64)| {
        if targets[name] > 0.0 { fraction * targets[name] / shares[name] } else { 0.0 }
    };
    let scaled = |(weight, composition): (&f64, &Composition)| weight * composition.iter().map(factor).sum::<f64>();
    weights.iter().zip(compositions).map(scaled).collect()
}

/// Checks that `mix` and the data name the same categories. The error has one line for each mismatch.
fn check_mix(categories: &Categories, mix: &BTreeMap<String, f64>) -> Result<(), String> {
    let names = || categories.keys().flatten().map(String::as_str);
    let mut problems = Vec::new();
    for (name, weight) in mix {
        if *weight > 0.0 && !names().any(|known| known == name) {
            let nearest = text::closest_match(name, names()).unwrap_or_default();
            problems
                .push(format!("data.mix has `{name}`, and the data has no such category. Did you mean `{nearest}`?"));
        }
    }
    for name in names() {
        if !mix.contains_key(name) {
            problems.push(format!("the data has the category `{name}`; add it to data.mix, with 0 to leave it out"));
        }
    }
    if let Some(uncategorized) = categories.get(&None) {
        let count = text::pluralize(uncategorized.documents, "document");
        problems.push(format!(
            "data.mix cannot be applied to {count} with no category; write that source as {{ path = ..., category = \
             ... }}"
        ));
    }
    if problems.is_empty() { Ok(()) } else { Err(problems.join("\n")) }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns each dataset's weight and each category's epochs. An empty name stands for no category.
    fn weights(data: &[(&str, u64)], mix: &[(&str, f64)]) -> Result<(Vec<f64>, Vec<f64>), String> {
        let prefix = |(category, tokens): &(&str, u64)| Prefix {
            category: (!category.is_empty()).then(|| (*category).to_owned()),
            tokens: *tokens,
            ..Prefix::default()
        };
        let mut prefixes: Vec<Prefix> = data.iter().map(prefix).collect();
        let mix = mix.iter().map(|(name, weight)| ((*name).to_owned(), *weight)).collect();
        let epochs = assign_weights(&mut prefixes, &mix, None)?.iter().map(|category| category.epochs).collect();
        Ok((prefixes.iter().map(|prefix| prefix.weight).collect(), epochs))
    }

    #[test]
    fn a_categorys_share_is_split_by_tokens() {
        let data = [("web", 600), ("web", 200), ("math", 200), ("junk", 50)];
        let mix = [("web", 50.0), ("math", 50.0), ("junk", 0.0)];
        assert_eq!(weights(&data, &mix), Ok((vec![0.375, 0.125, 0.5, 0.0], vec![0.0, 2.5, 0.625])));
        assert_eq!(weights(&[("", 300), ("", 100)], &mix), Ok((vec![0.75, 0.25], vec![1.0])));
        assert_eq!(weights(&data[..3], &[]).unwrap().0, [0.6, 0.2, 0.2]);
    }

    #[test]
    fn prefixes_of_several_categories_meet_the_mix_where_any_weights_can() {
        let shares = |web: f64| {
            let prefix = |web, code| Prefix {
                tokens: 1000,
                parts: [("web".into(), web), ("code".into(), code)].into(),
                ..Prefix::default()
            };
            let mut prefixes = [prefix(8, 2), prefix(4, 6)];
            let categories =
                assign_weights(&mut prefixes, &[("web".into(), web), ("code".into(), 1.0 - web)].into(), None).unwrap();
            format!("{:.3} from {:.2} and {:.2}", categories[1].share, prefixes[0].weight, prefixes[1].weight)
        };
        assert_eq!([shares(0.7), shares(1.0)], ["0.700 from 0.75 and 0.25", "0.667 from 0.67 and 0.33"]);
    }

    #[test]
    fn every_mismatch_between_the_mix_and_the_data_is_reported() {
        let problems = weights(&[("web", 1), ("math", 1), ("", 1)], &[("web", 1.0), ("maths", 1.0)]).unwrap_err();
        assert!(
            ["Did you mean `math`?", "category `math`; add it", "no category"]
                .iter()
                .all(|part| problems.contains(part))
        );
    }
}
