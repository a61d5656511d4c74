//! The `[data]` table: the training data, and how it is tokenized and blended.

use std::collections::BTreeMap;
use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;

use schemars::JsonSchema;
use serde::de::Error as _;
use serde::{Deserialize, Deserializer, Serialize};

use super::problems::Problems;
use super::values::serde_as_text;
use super::{Count, Scalar};

/// The folder of `data.output` that holds tokenizers from the Hugging Face Hub, each at the path of its id.
const HUB_TOKENIZERS: &str = "hub-tokenizers";

/// The `[data]` table.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct DataConfig {
    /// Text to tokenize: files, folders or globs of Parquet, Arrow, JSON Lines, CSV or plain text, compressed or not.
    /// To give all rows of an entry one category, write it as `{ path = "proofs/", category = "math" }`.
    pub sources: Vec<Source>,
    /// Data that is already in Megatron's indexed format: prefixes, folders or globs. A prefix is a dataset's path
    /// without `.bin` or `.idx`. An entry can have a category, as in `sources`.
    pub prefixes: Vec<Source>,
    /// A JSON file in which another tool lists the prefixes of indexed data.
    pub manifest: Option<PathBuf>,
    /// A JSON file in which another tool lists the categories of those prefixes. It needs `manifest` or `prefixes`.
    pub category_stats: Option<PathBuf>,
    /// Validation data, as text or in the indexed format. Its files are left out of training, even if `sources`
    /// includes them. Copies of its documents in other files are counted, and `dedupe` drops them.
    pub validation: Vec<PathBuf>,
    /// Moves some training documents to the validation data: a percentage such as `"0.1%"`, or a number of documents.
    /// Their tokens decide which ones, so every machine chooses the same.
    pub holdout: Option<Holdout>,
    /// Drops each training document whose tokens are exactly those of an earlier one, or of a validation document.
    pub dedupe: bool,
    /// A Hugging Face `tokenizer.json`, the folder that holds it, or a model's id on the Hub, such as
    /// `"openai-community/gpt2"`. It is required with `sources`.
    pub tokenizer: Option<PathBuf>,
    /// The folder for the tokenized data, its manifest and Megatron's index cache.
    pub output: PathBuf,
    /// The column or JSON field that holds each document's text. A dotted name, such as `meta.body`, selects a nested
    /// field.
    pub text_column: String,
    /// Appends the end-of-document token to each document.
    pub append_eod: bool,
    /// The end-of-document token. The default is the `eos_token` in the tokenizer's config.
    pub eod_token: Option<String>,
    /// Keeps the tokens that the tokenizer itself puts around each text, such as BOS.
    pub add_special_tokens: bool,
    /// The column or JSON field that holds each document's category, for `mix`. A dotted name, such as `meta.source`,
    /// selects a nested field. It may also be in the names of folders, as `lang` is in `lang=en/`.
    pub category_column: Option<String>,
    /// Each category's share of the training data, in any unit, such as `{ web = 50, code = 30, math = 20 }`. Every
    /// category needs a share, and `0` leaves a category out. By default, the shares follow the numbers of tokens.
    pub mix: BTreeMap<String, f64>,
    /// What a resumed run does when the mix or the sources have changed. With `"warn"`, Megatron repeats some data and
    /// skips some, and you are told how much. With `"continue"`, each category goes on with what it has not read.
    pub on_change: OnChange,
    /// The number of tokens that the run trains on, such as `"200B"`. It does not limit training. `trainctl prepare`
    /// uses it to show the epochs of each category, and `trainctl plan` to estimate the run's length. By default,
    /// `prepare` works it out from the job's arguments.
    pub train_tokens: Option<Count>,
    /// Skips and counts rows that are invalid, or that have no text or no category. Otherwise such a row is an error.
    pub skip_bad_rows: bool,
    /// The number of threads that tokenize. The default is one for each core. The output does not depend on it.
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
            holdout: None,
            dedupe: false,
            tokenizer: None,
            output: "prepared".into(),
            text_column: "text".to_owned(),
            append_eod: true,
            eod_token: None,
            add_special_tokens: true,
            category_column: None,
            mix: BTreeMap::new(),
            on_change: OnChange::Warn,
            train_tokens: None,
            skip_bad_rows: false,
            workers: None,
        }
    }
}

/// The value of `data.on_change`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum OnChange {
    Warn,
    Continue,
}

/// How much of the training data `data.holdout` takes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Holdout {
    Percent(f64),
    Documents(u64),
}

serde_as_text!(Holdout);

impl FromStr for Holdout {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        const MAX_DOCUMENTS: u64 = 10_000_000;
        let holdout = match text.trim().strip_suffix('%') {
            Some(percent) => percent.trim().parse().ok().map(Self::Percent),
            // Somebody who writes 0.5 means a share, and `Count` would round it.
            None if text.parse::<f64>().is_ok_and(|number| number.fract() != 0.0) => None,
            None => text.parse().ok().map(|Count(documents)| Self::Documents(documents)),
        };
        match holdout {
            Some(holdout @ Self::Percent(percent)) if percent > 0.0 && percent <= 50.0 => Ok(holdout),
            Some(holdout @ Self::Documents(..=MAX_DOCUMENTS)) => Ok(holdout),
            _ => Err(format!(
                "`{text}` is not a holdout; write a percentage up to 50, such as \"0.1%\", or a number of documents up \
                 to 10 million"
            )),
        }
    }
}

impl fmt::Display for Holdout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Percent(percent) => write!(f, "{percent}%"),
            Self::Documents(documents) => documents.fmt(f),
        }
    }
}

/// An entry of `data.sources` or `data.prefixes`: a path, written alone or as `{ path = ..., category = ... }`.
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
                Ok(Table { path, category }) => Ok(Self { path, category: category.map(|category| category.0) }),
                Err(error) => Err(D::Error::custom(error.message())),
            },
        }
    }
}

impl DataConfig {
    /// Whether the config asks for validation data. Another tool's manifest may list some too.
    pub fn has_validation(&self) -> bool {
        !self.validation.is_empty() || self.holdout.is_some()
    }

    /// The folder in which the tokenizer of the model with this id is kept.
    pub fn hub_tokenizer_folder(&self, id: &str) -> PathBuf {
        self.output.join(HUB_TOKENIZERS).join(id)
    }

    /// The model's id, if the tokenizer comes from the Hub. Loading the config has replaced that id with its folder.
    pub fn hub_tokenizer_id(&self) -> Option<&str> {
        self.tokenizer.as_ref()?.strip_prefix(self.output.join(HUB_TOKENIZERS)).ok()?.to_str()
    }

    pub(super) fn check(&self, problems: &mut Problems) {
        let has_text = !self.sources.is_empty();
        let has_indexed = !self.prefixes.is_empty() || self.manifest.is_some();
        problems.require(has_text || has_indexed, "[data] needs `sources`, `prefixes` or `manifest`");
        if has_text {
            problems.require(self.tokenizer.is_some(), "data.sources needs data.tokenizer");
        }
        if self.category_stats.is_some() {
            problems.require(has_indexed, "data.category_stats needs data.manifest or data.prefixes");
        }
        if !self.mix.is_empty() {
            let all_are_valid = self.mix.values().all(|weight| weight.is_finite() && *weight >= 0.0);
            let some_are_used = self.mix.values().any(|weight| *weight > 0.0);
            problems.require(all_are_valid && some_are_used, "data.mix takes numbers of 0 or more, not all of them 0");
        }
        problems.require(self.workers != Some(0), "data.workers must be 1 or more");
        if self.category_column.as_ref() == Some(&self.text_column) {
            problems.add("data.category_column must differ from data.text_column");
        }
    }
}
