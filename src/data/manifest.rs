//! The files that `prepare` publishes: `manifest.json`, `prefix_category_stats.json`, and the blend in the form that
//! Megatron reads.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::user_paths;
use crate::config::{Blend, DatasetContent};
use crate::sys::{files, format};
use crate::text::digest;

const FORMAT: u32 = 1;
/// The value of `written_by`, which marks a file as trainctl's own.
const WRITTEN_BY: &str = "trainctl";
const MANIFEST: &str = "manifest.json";
const STATS: &str = "prefix_category_stats.json";
/// The folder of `data.output` that holds one Megatron index cache for each version of the data.
pub const INDEX_CACHE: &str = "index-cache";

/// Whether data is trained on or held out for validation.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Split {
    #[default]
    Train,
    Valid,
}

/// One indexed dataset of the blend.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Prefix {
    /// The path of its `.bin` and `.idx` files, without the extension.
    pub prefix: PathBuf,
    pub split: Split,
    pub category: Option<String>,
    pub documents: u64,
    pub tokens: u64,
    /// Its share of the samples of its split, from 0 to 1.
    pub weight: f64,
    /// The token count of each category, if the dataset holds several. `category` is then the largest of them.
    #[serde(skip_serializing_if = "BTreeMap::is_empty", rename = "category_tokens")]
    pub parts: BTreeMap<String, u64>,
    /// The digest of its `.idx` file.
    #[serde(skip)]
    pub digest: String,
}

/// The totals of one category of the training data.
#[derive(Clone, Debug, Serialize)]
pub struct Category {
    /// The category's name, or `None` for the data that has no category.
    pub category: Option<String>,
    /// How many datasets hold some of it.
    pub prefixes: usize,
    pub documents: u64,
    pub tokens: u64,
    /// Its share of the training samples, from 0 to 1.
    pub share: f64,
    /// How many times the run sees each of its tokens.
    pub epochs: f64,
}

/// All the prepared data, with its weights. This is the content of `manifest.json`.
#[derive(Clone, Debug, Serialize)]
pub struct Manifest {
    pub prefixes: Vec<Prefix>,
    pub categories: Vec<Category>,
    /// The length of the run in tokens, if it is known. The categories' epochs are computed from it.
    pub train_tokens: Option<u64>,
    /// How many bad rows `data.skip_bad_rows` left out.
    pub skipped_rows: u64,
    /// How many training documents the validation data has too, before `data.dedupe`. `None` if that was not counted.
    pub documents_in_both: Option<u64>,
    /// How many training documents were dropped as copies of others.
    pub duplicate_documents: u64,
    pub held_out_documents: u64,
    /// How many files of the sources were left out because their names mark them as test or validation data.
    pub skipped_split_files: usize,
    /// The datasets and files that the job does not read, but that save work the next time.
    #[serde(skip)]
    pub working_files: Vec<PathBuf>,
}

/// Fails if `output` holds a manifest or statistics that another tool, or a newer trainctl, wrote. Users' own scripts
/// often write files with these same names.
pub fn check_can_overwrite(output: &Path) -> Result<()> {
    for path in [STATS, MANIFEST].map(|name| output.join(name)) {
        let Some(bytes) = user_paths::read_text_file(&path)? else { continue };
        let old: Value = serde_json::from_slice(&bytes).unwrap_or_default();
        if old["written_by"] != WRITTEN_BY {
            bail!(
                "trainctl did not write {}, and will not replace it; set data.output to another folder",
                path.display()
            );
        }
        format::refuse_newer(&path, &bytes, FORMAT)?;
    }
    Ok(())
}

fn write_if_changed(path: &Path, content: &Value) -> Result<()> {
    let text = serde_json::to_string_pretty(content)? + "\n";
    if user_paths::read_text_file(path)?.is_some_and(|old| old == text.as_bytes()) {
        return Ok(());
    }
    let cannot_write = || format!("cannot write {}", path.display());
    if let Some(folder) = path.parent() {
        files::create_dir_all(folder).with_context(cannot_write)?;
    }
    files::replace_durably(path, text.as_bytes(), files::READABLE).with_context(cannot_write)
}

/// What the manifest that `data.output` already holds says. It is empty if there is none.
#[derive(Default)]
pub struct PreviousManifest {
    pub prefixes: Vec<PathBuf>,
    /// See [`Manifest::skipped_split_files`]. trainctl 0.1.0 skipped none.
    pub skipped_split_files: u64,
}

impl PreviousManifest {
    pub fn read(output: &Path) -> Result<Self> {
        let bytes = user_paths::read_text_file(&output.join(MANIFEST))?.unwrap_or_default();
        let old: Value = serde_json::from_slice(&bytes).unwrap_or_default();
        let prefixes = old["prefixes"].as_array().into_iter().flatten().filter_map(|entry| entry["prefix"].as_str());
        Ok(Self {
            prefixes: prefixes.map(PathBuf::from).collect(),
            skipped_split_files: old["skipped_split_files"].as_u64().unwrap_or(0),
        })
    }
}

impl Prefix {
    fn content(&self) -> DatasetContent {
        let all_parts: u128 = self.parts.values().map(|tokens| u128::from(*tokens)).sum();
        // The parts are what another tool's list claims, so they are scaled to the dataset's real size.
        let scaled = |part: u64| u64::try_from(u128::from(part) * u128::from(self.tokens) / all_parts).unwrap_or(part);
        let tokens = match all_parts {
            0 => vec![(self.category.clone(), self.tokens)],
            _ => self.parts.iter().map(|(name, part)| (Some(name.clone()), scaled(*part))).collect(),
        };
        DatasetContent { prefix: user_paths::real_prefix(&self.prefix), tokens }
    }
}

impl Manifest {
    /// The datasets of `split` that have a weight above zero.
    fn used(&self, split: Split) -> impl Iterator<Item = &Prefix> {
        self.prefixes.iter().filter(move |prefix| prefix.split == split && prefix.weight > 0.0)
    }

    fn weighted_prefixes(&self, split: Split) -> Vec<(f64, PathBuf)> {
        self.used(split).map(|prefix| (prefix.weight, prefix.prefix.clone())).collect()
    }

    /// Returns the values that the job's `{{data.*}}` placeholders expand to.
    pub fn blend(&self, output: &Path) -> Blend {
        let train = self.weighted_prefixes(Split::Train);
        let valid = self.weighted_prefixes(Split::Valid);
        let all_data: Vec<_> = self.prefixes.iter().map(|prefix| (&prefix.prefix, &prefix.digest)).collect();
        let training_data: Vec<_> =
            self.used(Split::Train).map(|prefix| (prefix.weight, prefix.prefix.file_name(), &prefix.digest)).collect();
        Blend {
            // Each blend has its own file, because some ranks of a running job may not have read the old file yet.
            file: output.join("blends").join(format!("{}.json", digest(&(&train, &valid)))),
            cache: output.join(INDEX_CACHE).join(digest(&all_data)),
            digest: digest(&training_data),
            train,
            valid,
            folders: Vec::new(),
            contents: self.prefixes.iter().filter(|prefix| prefix.split == Split::Train).map(Prefix::content).collect(),
        }
    }

    /// Writes the blend file and creates the index cache's folder. With `write_manifest`, it also writes the statistics
    /// and the manifest. A file that already has the right content is not touched.
    pub fn publish(&self, output: &Path, write_manifest: bool) -> Result<()> {
        let blend = self.blend(output);
        let words = |split: &[(f64, PathBuf)]| Some(Blend::data_path_args(split)).filter(|words| !words.is_empty());
        let per_split = json!({ "train": words(&blend.train), "valid": words(&blend.valid), "test": null });
        let stats = json!({ "prefixes": self.used(Split::Train).collect::<Vec<_>>(), "categories": self.categories });
        let mut manifest = serde_json::to_value(self)?;
        // A manifest that trainctl 0.1.0 wrote stays the same if there is nothing to add, since it may be read-only.
        let counts = ["documents_in_both", "duplicate_documents", "held_out_documents", "skipped_split_files"];
        if let Some(fields) = manifest.as_object_mut() {
            fields.retain(|name, value| !counts.contains(&name.as_str()) || value.as_u64() > Some(0));
        }

        write_if_changed(&blend.file, &per_split)?;
        if write_manifest {
            for (name, mut content) in [(STATS, stats), (MANIFEST, manifest)] {
                content["written_by"] = WRITTEN_BY.into();
                content["format"] = FORMAT.into();
                write_if_changed(&output.join(name), &content)?;
            }
        }
        files::create_dir_all(&blend.cache).with_context(|| format!("cannot create {}", blend.cache.display()))
    }
}
