//! The keys for what comes before a launch: `[data]`, `[[download]]`, `[[prepare]]` and `[[prewarm]]`.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::Duration;

use schemars::JsonSchema;
use serde::de::Error as _;
use serde::{Deserialize, Deserializer, Serialize};

use super::{Count, HumanDuration, Scalar, ShardRanges, Size};

const DEFAULT_TIMEOUT: HumanDuration = HumanDuration(Duration::from_secs(6 * 3600));

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct DataConfig {
    pub sources: Vec<Source>,
    pub prefixes: Vec<Source>,
    pub manifest: Option<PathBuf>,
    pub category_stats: Option<PathBuf>,
    pub validation: Vec<PathBuf>,
    pub tokenizer: Option<PathBuf>,
    pub output: PathBuf,
    pub text_column: String,
    pub append_eod: bool,
    pub eod_token: Option<String>,
    /// What the tokenizer itself puts around each text, such as BOS.
    pub add_special_tokens: bool,
    pub category_column: Option<String>,
    pub mix: BTreeMap<String, f64>,
    /// How many the run trains on, for the epochs that are shown.
    pub train_tokens: Option<Count>,
    pub skip_bad_rows: bool,
    pub workers: Option<usize>,
}

impl Default for DataConfig {
    fn default() -> Self {
        Self {
            sources: Vec::new(),
            prefixes: Vec::new(),
            manifest: None,
            category_stats: None,
            validation: Vec::new(),
            tokenizer: None,
            output: "prepared".into(),
            text_column: "text".to_owned(),
            append_eod: true,
            eod_token: None,
            add_special_tokens: true,
            category_column: None,
            mix: BTreeMap::new(),
            train_tokens: None,
            skip_bad_rows: false,
            workers: None,
        }
    }
}

/// A path, alone or as `{ path = ..., category = ... }`.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Source {
    pub path: PathBuf,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub category: Option<String>,
}

impl<'de> Deserialize<'de> for Source {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        #[derive(Deserialize)]
        #[serde(deny_unknown_fields, expecting = "a path, or { path = \"...\", category = \"...\" }")]
        struct Table {
            path: PathBuf,
            category: Option<Scalar>,
        }
        match toml::Value::deserialize(deserializer)? {
            toml::Value::String(path) => Ok(Self { path: path.into(), category: None }),
            other => match Table::deserialize(other) {
                Ok(Table { path, category }) => Ok(Self { path, category: category.map(|word| word.0) }),
                Err(error) => Err(D::Error::custom(error.message())),
            },
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct DownloadConfig {
    /// With a range in braces for numbered files.
    pub url: Option<String>,
    /// A Hugging Face dataset.
    pub repo: Option<String>,
    #[serde(default)]
    pub include: Vec<String>,
    pub revision: Option<String>,
    pub shards: Option<ShardRanges>,
    pub output: PathBuf,
}

/// One of the user's own.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct PrepareCommand {
    pub name: String,
    pub command: Vec<Scalar>,
    #[serde(default)]
    pub inputs: Vec<PathBuf>,
    #[serde(default)]
    pub outputs: Vec<PathBuf>,
    #[serde(default = "default_timeout")]
    pub timeout: HumanDuration,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct PrewarmConfig {
    pub kind: PrewarmKind,
    #[serde(default, alias = "path", deserialize_with = "one_or_many")]
    pub paths: Vec<PathBuf>,
    pub max_size: Option<Size>,
    /// Keyword arguments of `load_dataset`.
    #[serde(default)]
    #[schemars(with = "BTreeMap<String, serde_json::Value>")]
    pub options: toml::Table,
    #[serde(default)]
    pub command: Vec<Scalar>,
    #[serde(default = "default_timeout")]
    pub timeout: HumanDuration,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema, clap::ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum PrewarmKind {
    PageCache,
    HfDatasets,
    MegatronIndex,
    Command,
}

fn default_timeout() -> HumanDuration {
    DEFAULT_TIMEOUT
}

fn one_or_many<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<PathBuf>, D::Error> {
    match toml::Value::deserialize(deserializer)? {
        toml::Value::String(path) => Ok(vec![path.into()]),
        other => Vec::deserialize(other).map_err(|error| D::Error::custom(error.message())),
    }
}

impl DataConfig {
    pub(super) fn anchor(&mut self, workdir: &Path, resolve: impl Fn(&Path) -> PathBuf) {
        self.output = resolve(&workdir.join(&self.output));
        // Not resolved: a link's own name may be all that tells what it is.
        let sources = self.sources.iter_mut().chain(&mut self.prefixes).map(|source| &mut source.path);
        let single = [&mut self.manifest, &mut self.category_stats, &mut self.tokenizer].into_iter().flatten();
        for path in sources.chain(single).chain(&mut self.validation) {
            *path = workdir.join(&path).components().collect();
        }
    }

    pub(super) fn problems(&self) -> impl Iterator<Item = &'static str> {
        let has_indexed = !self.prefixes.is_empty() || self.manifest.is_some();
        let is_weight = |weight: &f64| weight.is_finite() && *weight >= 0.0;
        let is_mix = self.mix.values().all(is_weight) && self.mix.values().any(|weight| *weight > 0.0);
        broken([
            (has_indexed || !self.sources.is_empty(), "[data] needs `sources`, `prefixes` or `manifest`"),
            (self.sources.is_empty() || self.tokenizer.is_some(), "data.sources needs data.tokenizer"),
            (has_indexed || self.category_stats.is_none(), "data.category_stats needs data.manifest or data.prefixes"),
            (self.mix.is_empty() || is_mix, "data.mix takes numbers of 0 or more, not all of them 0"),
            (self.workers != Some(0), "data.workers must be 1 or more"),
            (self.category_column.as_ref() != Some(&self.text_column), "data.category_column is the text's column"),
        ])
    }
}

impl DownloadConfig {
    pub fn problems(&self) -> impl Iterator<Item = &'static str> {
        broken([
            (self.url.is_some() != self.repo.is_some(), "a download needs either `url` or `repo`"),
            (
                self.repo.is_some() || self.include.is_empty() && self.revision.is_none(),
                "`include` and `revision` need `repo`",
            ),
        ])
    }
}

impl PrepareCommand {
    pub(super) fn problems(&self) -> impl Iterator<Item = &'static str> {
        broken([
            (!self.name.trim().is_empty(), "a [[prepare]] step needs a `name`"),
            (!self.command.is_empty(), "a [[prepare]] step needs a `command`, such as [\"bash\", \"convert.sh\"]"),
        ])
    }
}

impl PrewarmConfig {
    pub(super) fn problems(&self, has_data: bool, has_a_recipe: bool) -> impl Iterator<Item = &'static str> {
        use PrewarmKind::*;
        let (kind, has_paths) = (self.kind, !self.paths.is_empty());
        broken([
            (
                (kind == Command) != self.command.is_empty(),
                "a [[prewarm]] has `command` if, and only if, that is its kind",
            ),
            (
                kind != HfDatasets || has_paths,
                "the hf-datasets prewarm needs `paths`, as the job gives them to `load_dataset`",
            ),
            (kind != PageCache || has_paths || has_data, "the page-cache prewarm needs `paths`, or a [data] table"),
            (
                matches!(kind, PageCache | HfDatasets) || !has_paths,
                "only the page-cache and hf-datasets prewarms take `paths`",
            ),
            (kind == PageCache || self.max_size.is_none(), "only the page-cache prewarm takes `max_size`"),
            (kind == HfDatasets || self.options.is_empty(), "only the hf-datasets prewarm takes `options`"),
            (
                kind != MegatronIndex || has_a_recipe,
                "the megatron-index prewarm needs job.script, and a Megatron framework",
            ),
        ])
    }
}

fn broken<const N: usize>(rules: [(bool, &'static str); N]) -> impl Iterator<Item = &'static str> {
    rules.into_iter().filter_map(|(holds, problem)| (!holds).then_some(problem))
}
