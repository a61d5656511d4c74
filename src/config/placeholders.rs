//! Expands placeholders, such as `{{checkpoints.dir}}` and `{{data.blend}}`, in commands and in the job's variables.
//!
//! A placeholder takes the form that its position needs: plain text, several arguments, or a value in Hydra's syntax.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::{Config, FrameworkName};
use crate::text;

pub const CHECKPOINTS_DIR: &str = "{{checkpoints.dir}}";
pub const BLEND: &str = "{{data.blend}}";
pub const VALIDATION: &str = "{{data.validation}}";
pub const BLEND_PER_SPLIT: &str = "{{data.blend_per_split}}";
pub const BLEND_FILE: &str = "{{data.blend_file}}";
pub const CACHE: &str = "{{data.cache}}";
pub const NAME: &str = "{{name}}";
pub const ATTEMPT: &str = "{{attempt}}";
pub const PARENT_WEIGHTS: &str = "{{parent.weights}}";
pub const CHECKPOINT_PATH: &str = "{{checkpoint.path}}";
pub const CHECKPOINT_STEP: &str = "{{checkpoint.step}}";
const ALL: [&str; 11] = [
    CHECKPOINTS_DIR,
    BLEND,
    VALIDATION,
    BLEND_PER_SPLIT,
    BLEND_FILE,
    CACHE,
    NAME,
    ATTEMPT,
    PARENT_WEIGHTS,
    CHECKPOINT_PATH,
    CHECKPOINT_STEP,
];
/// The kernel's limit on the length of one argument.
const MAX_ARGUMENT_BYTES: usize = (128 << 10) - 1;

/// The prepared data, from which the `{{data.*}}` placeholders get their values. Each path is the same for the job as
/// on the host.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Blend {
    /// The weight and the prefix of each training dataset.
    pub train: Vec<(f64, PathBuf)>,
    /// The weight and the prefix of each validation dataset.
    pub valid: Vec<(f64, PathBuf)>,
    /// The JSON file that lists both splits, for `{{data.blend_file}}`.
    pub file: PathBuf,
    /// The folder for Megatron's index cache, for `{{data.cache}}`.
    pub cache: PathBuf,
    /// The folders that a container must mount to read the data and the tokenizer.
    pub folders: Vec<PathBuf>,
    /// A hash of the training data's names, indexes and weights. It does not change when the data is moved.
    pub digest: String,
    /// What each training dataset holds, including those with no weight. A snapshot from trainctl 0.1.0 has none.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub contents: Vec<DatasetContent>,
}

/// The categories that one training dataset holds.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct DatasetContent {
    /// The prefix with its links resolved, which is how the probe names it.
    pub prefix: PathBuf,
    /// Each category with its tokens. `None` stands for data that has no category.
    pub tokens: Vec<(Option<String>, u64)>,
}

impl DatasetContent {
    pub fn total_tokens(&self) -> u64 {
        self.tokens.iter().fold(0, |sum, (_, tokens)| sum.saturating_add(*tokens))
    }
}

impl Blend {
    /// A stand-in name for the data, for a check that runs before the data has been prepared.
    pub const NOT_PREPARED: &str = "not-prepared-yet";

    /// The prefixes of both splits.
    pub fn prefixes(&self) -> impl Iterator<Item = &Path> {
        self.train.iter().chain(&self.valid).map(|(_, prefix)| prefix.as_path())
    }

    /// A split as arguments of Megatron's `--data-path`: weights and prefixes in turn, or one prefix with no weight.
    pub fn data_path_args(split: &[(f64, PathBuf)]) -> Vec<String> {
        if let [(_, prefix)] = split {
            return vec![prefix.display().to_string()];
        }
        split.iter().flat_map(|(weight, prefix)| [format!("{weight:?}"), prefix.display().to_string()]).collect()
    }
}

/// Expands one argument of the job. A list placeholder that stands alone becomes several arguments.
pub fn expand_argument(config: &Config, arg: &str) -> Result<Vec<String>, String> {
    // This also refuses placeholders that are unknown, or that the config gives no value.
    let without_data = expand(config, None, arg)?;
    if let Some(blend) = &config.blend {
        match arg {
            BLEND => return Ok(Blend::data_path_args(&blend.train)),
            VALIDATION => return Ok(Blend::data_path_args(&blend.valid)),
            _ => {}
        }
    }
    let Some((key, value)) = as_hydra_override(config, arg) else {
        return Ok(vec![text(config, arg)?]);
    };
    let expanded = match &config.blend {
        Some(blend) if value == BLEND && key.ends_with(".blend") => format!("{key}={}", hydra_list(&blend.train)),
        None if value.starts_with("{{data.") => without_data,
        // Its value is in Hydra's syntax already.
        _ if value == BLEND_PER_SPLIT => text(config, arg)?,
        _ => format!("{key}={}", hydra_string(&text(config, value)?)),
    };
    Ok(vec![expanded])
}

/// Expands the placeholders in plain text, such as the value of a variable.
pub fn text(config: &Config, template: &str) -> Result<String, String> {
    expand(config, config.blend.as_ref(), template)
}

/// Fills in `{{name}}`, which is the only placeholder that the config's own folders can have.
pub fn path_with_name(path: &Path, name: &str) -> PathBuf {
    path.to_str().map_or_else(|| path.to_owned(), |text| text.replace(NAME, name).into())
}

/// Splits an argument like `a.b={{placeholder}}` into its key and value, if the framework will parse it with Hydra.
fn as_hydra_override<'a>(config: &Config, arg: &'a str) -> Option<(&'a str, &'a str)> {
    let (key, value) = arg.split_once('=')?;
    let uses_hydra = matches!(config.job.framework, FrameworkName::MegatronBridge | FrameworkName::Verl);
    let is_hydra_key = key.contains('.') && !key.starts_with('-') && !key.contains(' ');
    let starts_with_placeholder = ALL.iter().any(|placeholder| value.starts_with(placeholder));
    // The run's name may need quotes wherever it stands, unless the user has written the value in Hydra's syntax.
    let has_bare_name = value.contains(NAME) && !value.starts_with(['\'', '"', '[', '{']) && !value.contains("${");
    (uses_hydra && is_hydra_key && (starts_with_placeholder || has_bare_name)).then_some((key, value))
}

/// Replaces each placeholder in `template`. With no `blend`, the data's placeholders are checked and left as they are.
fn expand(config: &Config, blend: Option<&Blend>, template: &str) -> Result<String, String> {
    let mut pieces = template.split("{{");
    let mut expanded = pieces.next().unwrap_or_default().to_owned();
    for piece in pieces {
        if let Some((name, rest)) = piece.split_once("}}")
            && is_meant_for_trainctl(name)
        {
            let placeholder = ["{{", name, "}}"].concat();
            expanded += &value_of(config, blend, &placeholder)?.unwrap_or(placeholder);
            expanded += rest;
        } else {
            expanded += "{{";
            expanded += piece;
        }
    }
    if expanded.len() > MAX_ARGUMENT_BYTES {
        return Err(format!(
            "`{template:.60}` is over 128 KiB, too long for one argument; pass the data as {BLEND_FILE}"
        ));
    }
    Ok(expanded)
}

/// Whether a name in double braces is one of trainctl's placeholders, or a likely misspelling of one. Other uses of
/// double braces, such as a chat template, belong to the job.
fn is_meant_for_trainctl(name: &str) -> bool {
    ["name", "attempt", "parent.weights"].contains(&name)
        || ["checkpoint", "ckpt", "data."].iter().any(|start| name.trim().starts_with(start))
}

/// The text that a placeholder stands for, or `None` if that needs a `blend` and there is none.
fn value_of(config: &Config, blend: Option<&Blend>, placeholder: &str) -> Result<Option<String>, String> {
    let shown = |path: &PathBuf| path.display().to_string();
    let checkpoint = config.checkpoint.as_ref();
    let (value, needs) = match placeholder {
        NAME => return Ok(Some(config.name.clone())),
        ATTEMPT => return Ok(Some(config.attempt.to_string())),
        CHECKPOINTS_DIR => (config.checkpoints.dir.as_ref().map(shown), "needs `dir` under [checkpoints]"),
        PARENT_WEIGHTS => (config.parent_weights().as_ref().map(shown), "needs `weights_only` under [parent]"),
        CHECKPOINT_PATH => (checkpoint.map(|(_, path)| shown(path)), "works only in [[on_checkpoint]]"),
        CHECKPOINT_STEP => (checkpoint.map(|(step, _)| step.to_string()), "works only in [[on_checkpoint]]"),
        _ if ALL.contains(&placeholder) => return value_of_data(config, blend, placeholder),
        _ => {
            let nearest = text::closest_match(placeholder, ALL).unwrap_or_default();
            return Err(format!("there is no placeholder {placeholder}. Did you mean {nearest}?"));
        }
    };
    value.map(Some).ok_or_else(|| format!("{placeholder} {needs}"))
}

fn value_of_data(config: &Config, blend: Option<&Blend>, placeholder: &str) -> Result<Option<String>, String> {
    let Some(data) = &config.data else {
        return Err(format!("{placeholder} needs a [data] table"));
    };
    if placeholder == VALIDATION {
        // Another tool's manifest may list validation data, which shows only once the data is prepared.
        let may_have_some = data.has_validation() || data.manifest.is_some();
        let none_was_found = config.blend.as_ref().is_some_and(|blend| blend.valid.is_empty());
        if !may_have_some || none_was_found {
            return Err(format!("{VALIDATION} needs data.validation or data.holdout"));
        }
    }
    let Some(blend) = blend else { return Ok(None) };
    let value = match placeholder {
        BLEND => joined_with_spaces(&blend.train, placeholder)?,
        VALIDATION => joined_with_spaces(&blend.valid, placeholder)?,
        BLEND_PER_SPLIT => format!("[{},{},null]", hydra_list(&blend.train), hydra_list(&blend.valid)),
        BLEND_FILE => blend.file.display().to_string(),
        // Only `CACHE` is left.
        _ => blend.cache.display().to_string(),
    };
    Ok(Some(value))
}

/// A split as one string. Fails if a path has a space, at which the job would split it.
fn joined_with_spaces(split: &[(f64, PathBuf)], placeholder: &str) -> Result<String, String> {
    let args = Blend::data_path_args(split);
    if args.iter().any(|arg| arg.contains(char::is_whitespace)) {
        return Err(format!(
            "a data path has a space, so {placeholder} must be an argument of its own; or use {BLEND_PER_SPLIT}"
        ));
    }
    Ok(args.join(" "))
}

/// Quotes a string if necessary. Outside quotes, Hydra's grammar rejects most characters, including Chinese ones.
fn hydra_string(value: &str) -> String {
    let is_plain = value.chars().all(|character| character.is_ascii_alphanumeric() || "/_-+.@:%".contains(character));
    if is_plain { value.to_owned() } else { format!("'{}'", value.replace('\'', "\\'")) }
}

/// A split as Bridge's `blend` takes it: `[[prefixes],[weights]]`.
fn hydra_list(split: &[(f64, PathBuf)]) -> String {
    let prefixes: Vec<String> = split.iter().map(|(_, prefix)| hydra_string(&prefix.to_string_lossy())).collect();
    let weights: Vec<String> = split.iter().map(|(weight, _)| format!("{weight:?}")).collect();
    match prefixes.as_slice() {
        [] => "null".to_owned(),
        [prefix] => format!("[[{prefix}],null]"),
        _ => format!("[[{}],[{}]]", prefixes.join(","), weights.join(",")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn config(prefix: &str) -> Config {
        let text = "name = 'n'\n[job]\nscript = 'a.py'\n[data]\nprefixes = ['a']\nvalidation = ['v']";
        let train = vec![(0.75, prefix.into()), (0.25, "/b".into())];
        let valid = vec![(1.0, "/v".into())];
        let blend = Some(Blend { train, valid, cache: "/缓存".into(), ..Blend::default() });
        Config { blend, ..crate::config::parse(text, &[]).unwrap() }
    }

    #[test]
    fn each_place_gets_the_form_that_it_reads() {
        let cases = [
            (BLEND, "0.75|/a|0.25|/b"),
            (VALIDATION, "/v"),
            ("--data={{data.blend}}", "--data=0.75 /a 0.25 /b"),
            ("dataset.data_path={{data.blend}}", "dataset.data_path='0.75 /a 0.25 /b'"),
            ("dataset.blend={{data.blend}}", "dataset.blend=[[/a,/b],[0.75,0.25]]"),
            ("d.x={{data.blend_per_split}}", "d.x=[[[/a,/b],[0.75,0.25]],[[/v],null],null]"),
            ("dataset.path_to_cache={{data.cache}}/x", "dataset.path_to_cache='/缓存/x'"),
            ("{{ role }}{{ name }}{{", "{{ role }}{{ name }}{{"),
            ("logger.dir=tb 1/{{name}}-{{attempt}}", "logger.dir='tb 1/n-0'"),
            ("logger.tags=[{{name}},a]", "logger.tags=[n,a]"),
        ];
        for (word, expected) in cases {
            assert_eq!(expand_argument(&config("/a"), word).unwrap().join("|"), expected);
        }
    }

    #[test]
    fn what_the_job_would_misread_is_refused() {
        let error = |prefix: &str, word| expand_argument(&config(prefix), word).unwrap_err();
        assert_eq!(expand_argument(&config("/a b"), BLEND).unwrap()[1], "/a b");
        assert!(error("/a b", "--data={{data.blend}}").contains("has a space"));
        assert!(error(&"a".repeat(200_000), "d.x={{data.blend_per_split}}").contains(BLEND_FILE));
        assert!(error("/a", "{{data.blend_per_splt}}").contains("Did you mean {{data.blend_per_split}}?"));
    }
}
