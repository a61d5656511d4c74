//! Tells from their names which files of a folder are data, and which of those are test or validation data.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use super::rows::format::{COMPRESSED, name_without_compression};

/// The endings that trainctl 0.1.0 took from a folder, besides `.json`.
const FIRST_RELEASE_ENDINGS: [&str; 6] = [".parquet", ".jsonl", ".ndjson", ".gz", ".zst", ".zstd"];
/// The files with which `datasets` describes a saved dataset.
const DATASET_METADATA: [&str; 3] = ["/dataset_info.json", "/dataset_dict.json", "/state.json"];
/// The words by which `datasets` tells a file's split.
const TRAINING_WORDS: [&str; 2] = ["train", "training"];
const EVALUATION_WORDS: [&str; 8] = ["validation", "valid", "val", "dev", "test", "testing", "eval", "evaluation"];

/// How surely a file is data. A folder's data is its files of the surest kind, since beside those a `.json`, `.csv` or
/// `.txt` file usually only describes the data.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Kind {
    ParquetOrJsonLines,
    /// Beside Parquet or JSON Lines, this is usually a copy.
    Arrow,
    Json,
    Csv,
    Text,
}

pub fn has_suffix(file: &Path, suffix: &str) -> bool {
    file.to_string_lossy().to_lowercase().ends_with(suffix)
}

/// Keeps the data among the `files` of one folder, and returns the others that are worth a warning.
pub fn keep_data(files: &mut Vec<PathBuf>, as_first_release: bool) -> Vec<PathBuf> {
    let kind_of = if as_first_release { kind_in_first_release } else { kind_of };
    let surest = files.iter().filter_map(|file| kind_of(file)).min();
    let all: HashSet<PathBuf> = files.iter().cloned().collect();
    let is_also_unpacked =
        |file: &Path| (has_suffix(file, ".xz") || has_suffix(file, ".bz2")) && all.contains(&file.with_extension(""));
    let is_other = |file: &mut PathBuf| surest.is_none() || kind_of(file) != surest || is_also_unpacked(file);
    let mut others: Vec<PathBuf> = files.extract_if(.., is_other).collect();
    if surest == Some(Kind::Arrow) {
        others.retain(|file| !DATASET_METADATA.iter().any(|name| has_suffix(file, name)));
    }
    others
}

fn kind_of(file: &Path) -> Option<Kind> {
    let name = name_without_compression(file);
    let is_compressed = COMPRESSED.iter().any(|ending| has_suffix(file, ending));
    match name.rsplit_once('.') {
        Some((_, "tar") | ("readme" | "license", "txt")) => None,
        // `Dataset.map` leaves its results beside a saved dataset, and they repeat its rows.
        Some((stem, "arrow")) if stem.starts_with("cache-") => None,
        Some((_, "arrow" | "feather")) => Some(Kind::Arrow),
        Some((_, "csv" | "tsv")) => Some(Kind::Csv),
        Some((_, "txt")) => Some(Kind::Text),
        Some((_, "parquet" | "jsonl" | "ndjson")) => Some(Kind::ParquetOrJsonLines),
        _ if is_compressed => Some(Kind::ParquetOrJsonLines),
        Some((_, "json")) => Some(Kind::Json),
        _ => None,
    }
}

fn kind_in_first_release(file: &Path) -> Option<Kind> {
    if FIRST_RELEASE_ENDINGS.iter().any(|ending| has_suffix(file, ending)) && !has_suffix(file, ".tar.gz") {
        return Some(Kind::ParquetOrJsonLines);
    }
    has_suffix(file, ".json").then_some(Kind::Json)
}

/// Returns the files whose paths below `root` mark them as test or validation data. If that is all of them, they are
/// what the user asked for, and none is returned.
pub fn evaluation_splits(files: &[PathBuf], root: &Path) -> Vec<PathBuf> {
    let is_for_evaluation = |file: &&PathBuf| {
        let names = file.strip_prefix(root).unwrap_or(file).iter();
        names.rev().find_map(|name| is_named_for_evaluation(&name.to_string_lossy().to_lowercase())) == Some(true)
    };
    let evaluation_splits: Vec<PathBuf> = files.iter().filter(is_for_evaluation).cloned().collect();
    if evaluation_splits.len() == files.len() { Vec::new() } else { evaluation_splits }
}

/// Whether a file or folder is named as an evaluation split or as the training split. It is `None` if it is neither.
fn is_named_for_evaluation(name: &str) -> Option<bool> {
    let name = match name.split_once('=') {
        Some(("split", split)) => split,
        // Other Hive partitions say nothing about the split.
        Some(_) => return None,
        None => name,
    };
    let mut words = name.split(|letter: char| "-._ ".contains(letter) || letter.is_ascii_digit()).rev();
    words.find_map(|word| match word {
        _ if TRAINING_WORDS.contains(&word) => Some(false),
        _ if EVALUATION_WORDS.contains(&word) => Some(true),
        _ => None,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_innermost_name_of_a_split_decides() {
        let splits = "data/test-00000-of-00001.parquet en/c4-validation.00001-of-00008.json.gz Val.jsonl dev/a.arrow \
                        split=test/p.parquet train/x_eval2.csv";
        let others = "train-0.parquet test/train-0.parquet latest.jsonl contest/tests.jsonl lang=dev/p.parquet \
                      medieval.txt valley.jsonl";
        let root = Path::new("/test/hub");
        let paths = |names: &str| names.split(' ').map(|name| root.join(name)).collect::<Vec<_>>();
        assert_eq!(evaluation_splits(&[paths(others), paths(splits)].concat(), root), paths(splits));
        assert!(evaluation_splits(&paths(splits), root).is_empty());
    }
}
