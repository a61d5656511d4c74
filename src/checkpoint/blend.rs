//! Reads the blend that a job names by itself, in its arguments or in a checkpoint's settings, and compares two blends.
//!
//! A job that was attached, or that has no `[data]`, has no other record of what it trained on.

use std::path::{Path, PathBuf};

use serde_json::{Map, Value};

use super::provenance::Dataset;
use crate::config;

/// Two shares that are closer than this are the same, written with different precision.
const SHARE_TOLERANCE: f64 = 1e-6;

/// The training data in Bridge's `dataset` table.
pub fn of_dataset_table(table: &Value) -> Option<Vec<Dataset>> {
    let of_pair = |pair: &Value| -> Option<Vec<Dataset>> {
        let prefixes = pair[0].as_array()?.iter().enumerate();
        prefixes
            .map(|(at, prefix)| Some(Dataset { prefix: prefix.as_str()?.into(), weight: pair[1][at].as_f64() }))
            .collect()
    };
    of_pair(&table["blend_per_split"][0]).or_else(|| of_pair(&table["blend"])).or_else(|| {
        let word = |value: &Value| value.as_str().map_or_else(|| value.to_string(), str::to_owned);
        match &table["data_path"] {
            Value::Array(words) => of_words(&words.iter().map(word).collect::<Vec<_>>().join(" ")),
            other => of_words(other.as_str()?),
        }
    })
}

/// The training data in Bridge's `dataset.*` overrides, or in Megatron-LM's `--data-path` or `--train-data-path`.
pub fn of_arguments(arguments: &[String]) -> Option<Vec<Dataset>> {
    let mut table = Map::new();
    for (index, word) in arguments.iter().enumerate() {
        let (name, value) = word.split_once('=').unwrap_or((word, ""));
        if ["--data-path", "--train-data-path"].contains(&name) {
            let rest = arguments[index + 1..].iter().take_while(|word| !word.starts_with("--")).map(String::as_str);
            table.insert("data_path".to_owned(), std::iter::once(value).chain(rest).collect::<Vec<_>>().into());
        } else if let Some(key) = name.trim_start_matches('+').strip_prefix("dataset.") {
            table.insert(key.to_owned(), config::parse_yaml(value).unwrap_or_default());
        }
    }
    of_dataset_table(&table.into())
}

/// Reads `WEIGHT PREFIX WEIGHT PREFIX`, or prefixes alone.
fn of_words(text: &str) -> Option<Vec<Dataset>> {
    let mut datasets = Vec::new();
    let mut weight = None;
    for word in text.split_whitespace() {
        match word.parse() {
            Ok(number) => weight = Some(number),
            Err(_) => datasets.push(Dataset { prefix: word.into(), weight: weight.take() }),
        }
    }
    (!datasets.is_empty()).then_some(datasets)
}

/// Whether two blends are known to give different samples. Relative prefixes start at `workdir`.
///
/// The same data may have moved, or have another path in a container. So datasets with the same name count as the same,
/// unless both are here and their indexes differ in size.
pub fn differ(old: &[Dataset], new: &[Dataset], workdir: &Path) -> bool {
    let index_size = |prefix: &Path| {
        let mut path = workdir.join(prefix).into_os_string();
        path.push(".idx");
        PathBuf::from(path).metadata().ok().map(|index| index.len())
    };
    let is_same_data = |(old, new): (&Dataset, &Dataset)| {
        old.prefix == new.prefix
            || (old.prefix.file_name() == new.prefix.file_name()
                && index_size(&old.prefix).zip(index_size(&new.prefix)).is_none_or(|(old, new)| old == new))
    };
    let have_same_shares = match (shares(old), shares(new)) {
        (Some(old), Some(new)) => old.iter().zip(new).all(|(old, new)| (old - new).abs() < SHARE_TOLERANCE),
        (None, None) => true,
        _ => old.len() == 1,
    };
    old.len() != new.len() || !have_same_shares || !old.iter().zip(new).all(is_same_data)
}

fn shares(blend: &[Dataset]) -> Option<Vec<f64>> {
    let weights: Vec<f64> = blend.iter().map(|dataset| dataset.weight).collect::<Option<_>>()?;
    let total: f64 = weights.iter().sum();
    Some(weights.iter().map(|weight| weight / total).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn blend(arguments: &str) -> Vec<Dataset> {
        of_arguments(&arguments.split('|').map(str::to_owned).collect::<Vec<_>>()).unwrap()
    }

    #[test]
    fn only_other_data_or_other_shares_make_another_blend() {
        let old = blend("--data-path|0.75|/d/a|0.25|/d/b|--lr|1");
        for (new, differs) in [
            ("dataset.blend=[[/d/a,/d/b],[3,1]]", false),
            ("dataset.blend=null|dataset.blend_per_split=[[[/d/a,/d/b],[0.75,0.25]],[[/v],null],null]", false),
            ("++dataset.data_path='75 /moved/a 25 /moved/b'", false),
            ("dataset.data_path=[0.25,/d/a,0.75,/d/b]", true),
            ("--train-data-path=0.75 /d/a 0.25 /d/c", true),
            ("--data-path|/d/a|/d/b", true),
            ("--data-path|/d/a", true),
        ] {
            assert_eq!(differ(&old, &blend(new), Path::new("/")), differs, "{new}");
        }
    }
}
