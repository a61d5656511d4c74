//! What `prepare` publishes: `manifest.json`, `prefix_category_stats.json`, and the blend as Megatron reads it.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{Category, digest, user_paths};
use crate::config::Blend;
use crate::sys::{files, format};

const FORMAT: u32 = 1;
const WRITER: &str = "trainctl";
const MANIFEST: &str = "manifest.json";
const NAMES: [&str; 2] = ["prefix_category_stats.json", MANIFEST];
pub const INDEX_CACHE: &str = "index-cache";

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Split {
    #[default]
    Train,
    Valid,
}

#[derive(Clone, Debug, Default, Serialize)]
pub struct Prefix {
    pub prefix: PathBuf,
    pub split: Split,
    pub category: Option<String>,
    pub documents: u64,
    pub tokens: u64,
    pub weight: f64,
    /// For one that holds several categories: each one's tokens. `category` is then the largest.
    #[serde(skip_serializing_if = "BTreeMap::is_empty", rename = "category_tokens")]
    pub parts: BTreeMap<String, u64>,
    /// Of its `.idx`.
    #[serde(skip)]
    pub digest: String,
}

#[derive(Clone, Debug, Serialize)]
pub struct Manifest {
    pub prefixes: Vec<Prefix>,
    pub categories: Vec<Category>,
    /// What the epochs are for, if the run's length is known.
    pub train_tokens: Option<u64>,
    pub skipped_rows: u64,
}

/// The user's own scripts write files of the same names.
pub fn check_that_none_is_the_users(output: &Path) -> Result<()> {
    for path in NAMES.map(|name| output.join(name)) {
        let Some(bytes) = user_paths::text_bytes(&path)? else { continue };
        let old: Value = serde_json::from_slice(&bytes).unwrap_or_default();
        if old["written_by"] != WRITER {
            bail!(
                "trainctl did not write {}, and will not replace it; set data.output to another folder",
                path.display()
            );
        }
        format::refuse_newer(&path, &bytes, FORMAT)?;
    }
    Ok(())
}

/// The `.idx` of each prefix in the manifest that is there now.
pub fn earlier_prefixes(output: &Path) -> Result<Vec<PathBuf>> {
    let bytes = user_paths::text_bytes(&output.join(MANIFEST))?.unwrap_or_default();
    let old: Value = serde_json::from_slice(&bytes).unwrap_or_default();
    let prefixes = old["prefixes"].as_array().into_iter().flatten().filter_map(|entry| entry["prefix"].as_str());
    Ok(prefixes.map(|prefix| super::indexed::file_of(Path::new(prefix), "idx")).collect())
}

impl Manifest {
    fn used(&self, split: Split) -> impl Iterator<Item = &Prefix> {
        self.prefixes.iter().filter(move |prefix| prefix.split == split && prefix.weight > 0.0)
    }

    pub fn blend(&self, output: &Path) -> Blend {
        let [train, valid]: [Vec<(f64, PathBuf)>; 2] = [Split::Train, Split::Valid]
            .map(|split| self.used(split).map(|prefix| (prefix.weight, prefix.prefix.clone())).collect());
        let content: Vec<_> = self.prefixes.iter().map(|prefix| (&prefix.prefix, &prefix.digest)).collect();
        Blend {
            // Another blend gets another file, since a live run's other ranks may yet read this one.
            file: output.join("blends").join(format!("{}.json", digest(&(&train, &valid)))),
            cache: output.join(INDEX_CACHE).join(digest(&content)),
            digest: digest(
                &self
                    .used(Split::Train)
                    .map(|prefix| (prefix.weight, prefix.prefix.file_name(), &prefix.digest))
                    .collect::<Vec<_>>(),
            ),
            train,
            valid,
            folders: Vec::new(),
        }
    }

    /// Leaves alone what is as it should be.
    pub fn publish(&self, output: &Path, with_lists: bool) -> Result<()> {
        let blend = self.blend(output);
        let split = |split: &[(f64, PathBuf)]| Some(Blend::words(split)).filter(|words| !words.is_empty());
        let per_split = json!({ "train": split(&blend.train), "valid": split(&blend.valid), "test": null });
        let stats = json!({ "prefixes": self.used(Split::Train).collect::<Vec<_>>(), "categories": self.categories });
        let mut all = vec![(blend.file, per_split)];
        for (name, mut content) in NAMES.into_iter().zip([stats, serde_json::to_value(self)?]).filter(|_| with_lists) {
            (content["written_by"], content["format"]) = (WRITER.into(), FORMAT.into());
            all.push((output.join(name), content));
        }
        for (path, content) in all {
            let bytes = serde_json::to_string_pretty(&content)? + "\n";
            if user_paths::text_bytes(&path)?.is_none_or(|old| old != bytes.as_bytes()) {
                (path.parent().map_or(Ok(()), files::create_dir_all))
                    .and_then(|()| files::replace_durably(&path, bytes.as_bytes(), files::READABLE))
                    .with_context(|| format!("cannot write {}", path.display()))?;
            }
        }
        files::create_dir_all(&blend.cache).with_context(|| format!("cannot create {}", blend.cache.display()))
    }
}
