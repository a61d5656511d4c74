//! The `[[download]]`, `[[prepare]]` and `[[prewarm]]` tables: work that is done before a launch.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use schemars::JsonSchema;
use serde::de::Error as _;
use serde::{Deserialize, Deserializer, Serialize};

use super::problems::Problems;
use super::{Config, HumanDuration, Scalar, ShardRanges, Size};

/// One set of files to download.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct DownloadConfig {
    /// The address of a file. For numbered files, put a range in braces, as in `c4-train.{00000..01023}.json.gz`, or
    /// write `{shard}` or `{shard:05}` and set `shards`.
    pub url: Option<String>,
    /// A dataset on the Hugging Face Hub, such as `"allenai/c4"`. The variable `HF_ENDPOINT` selects a mirror, and
    /// `HF_TOKEN` is sent only to that endpoint.
    pub repo: Option<String>,
    /// The files to take from `repo`, as globs or as names with a range in braces.
    #[serde(default)]
    pub include: Vec<String>,
    /// The branch or commit of `repo` to download.
    pub revision: Option<String>,
    /// Downloads only some of the numbered files, such as `"0-49"`. It picks numbers from a range in braces, fills in
    /// `{shard}`, or counts from 0 among the files that a glob matches.
    pub shards: Option<ShardRanges>,
    /// The folder to download into.
    pub output: PathBuf,
}

/// One of the user's own commands to run before a launch.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct PrepareCommand {
    /// A name for the command, which messages use. Each command needs a different one.
    pub name: String,
    /// The program and its arguments, such as `["bash", "convert.sh"]`. It may use `{{checkpoints.dir}}`, but not the
    /// `{{data.*}}` placeholders.
    pub command: Vec<Scalar>,
    /// Files or folders that the command reads. The command runs again when they change, and also when the command
    /// itself, a script that it names or the image changes. In Docker, they must be on a mount.
    #[serde(default)]
    pub inputs: Vec<PathBuf>,
    /// Files or folders that the command creates. The command runs again if one is missing. A command with neither
    /// inputs nor outputs always runs. In Docker, they must be on a mount.
    #[serde(default)]
    pub outputs: Vec<PathBuf>,
    /// How long the command may run.
    #[serde(default = "default_timeout")]
    pub timeout: HumanDuration,
}

/// One cache to fill before a launch.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct PrewarmConfig {
    /// What to prewarm. `"page-cache"` loads files into the kernel's page cache, indexes first. `"hf-datasets"` fills
    /// the cache of Hugging Face's `load_dataset`. `"megatron-index"` runs `job.script` up to `pretrain()` and has
    /// Megatron build its dataset index, for which the script must be given `{{data.cache}}`. `"command"` runs your own
    /// command before every launch.
    pub kind: PrewarmKind,
    /// For `"page-cache"`, the files or folders to load, which by default are the files of `[data]`. For
    /// `"hf-datasets"` it is required, and gives each path exactly as the job passes it to `load_dataset`. A single
    /// path can be written as `path = "..."`.
    #[serde(default, alias = "path", deserialize_with = "one_or_many")]
    pub paths: Vec<PathBuf>,
    /// For `"page-cache"`, the most to load. The default is half of the available memory.
    pub max_size: Option<Size>,
    /// For `"hf-datasets"`, the keyword arguments of `load_dataset`, exactly as the job passes them, such as
    /// `{ split = "train" }`.
    #[serde(default)]
    #[schemars(with = "BTreeMap<String, serde_json::Value>")]
    pub options: toml::Table,
    /// For the kind `"command"`, the program and its arguments. They may contain placeholders.
    #[serde(default)]
    pub command: Vec<Scalar>,
    /// How long the prewarm may run.
    #[serde(default = "default_timeout")]
    pub timeout: HumanDuration,
}

/// The values of `prewarm.kind`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema, clap::ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum PrewarmKind {
    PageCache,
    HfDatasets,
    MegatronIndex,
    Command,
}

fn default_timeout() -> HumanDuration {
    HumanDuration(Duration::from_secs(6 * 3600))
}

/// Reads a list of paths, or a single path in place of the list.
fn one_or_many<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<PathBuf>, D::Error> {
    match toml::Value::deserialize(deserializer)? {
        toml::Value::String(path) => Ok(vec![path.into()]),
        other => Vec::deserialize(other).map_err(|error| D::Error::custom(error.message())),
    }
}

impl DownloadConfig {
    /// The rules that this download breaks. `trainctl data download` checks its options by them too.
    pub fn problems(&self) -> impl Iterator<Item = &'static str> {
        let mut problems = Vec::new();
        if self.url.is_some() == self.repo.is_some() {
            problems.push("a download needs either `url` or `repo`");
        }
        if self.repo.is_none() && (!self.include.is_empty() || self.revision.is_some()) {
            problems.push("`include` and `revision` need `repo`");
        }
        problems.into_iter()
    }
}

impl PrepareCommand {
    pub(super) fn check(&self, problems: &mut Problems) {
        problems.require(!self.name.trim().is_empty(), "a [[prepare]] table needs a `name`");
        problems.require(
            !self.command.is_empty(),
            "a [[prepare]] table needs a `command`, such as [\"bash\", \"convert.sh\"]",
        );
    }
}

impl PrewarmConfig {
    /// Checks that this prewarm has the keys that its kind needs, and no others.
    pub(super) fn check(&self, config: &Config, problems: &mut Problems) {
        let has_command = !self.command.is_empty();
        problems.require(
            has_command == (self.kind == PrewarmKind::Command),
            "a [[prewarm]] needs `command` if its kind is `command`, and takes none otherwise",
        );
        let has_paths = !self.paths.is_empty();
        match self.kind {
            PrewarmKind::HfDatasets => problems
                .require(has_paths, "the hf-datasets prewarm needs `paths`, as the job gives them to `load_dataset`"),
            PrewarmKind::PageCache => problems
                .require(has_paths || config.data.is_some(), "the page-cache prewarm needs `paths`, or a [data] table"),
            PrewarmKind::MegatronIndex | PrewarmKind::Command => {
                problems.require(!has_paths, "only the page-cache and hf-datasets prewarms take `paths`");
            }
        }
        if self.kind != PrewarmKind::PageCache && self.max_size.is_some() {
            problems.add("only the page-cache prewarm takes `max_size`");
        }
        if self.kind != PrewarmKind::HfDatasets && !self.options.is_empty() {
            problems.add("only the hf-datasets prewarm takes `options`");
        }
        if self.kind == PrewarmKind::MegatronIndex && !config.is_megatron_script() {
            problems.add("the megatron-index prewarm needs job.script, and a Megatron framework");
        }
    }
}
