//! Fetches the tokenizer of a model on the Hugging Face Hub, by the model's id.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};

use super::transfer::{Client, NotFound};
use crate::config::Config;
use crate::data::user_paths;
use crate::progress_sink::ProgressSink;
use crate::sys::{files, reading};

/// The first file is the tokenizer. The others may name its end token, and a model need not have them.
const FILES: [&str; 4] = ["tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "config.json"];

/// Returns `name` if it is a model's id and not a path from `base`: it is like `owner/model`, and `owner` is known not
/// to exist. So a mistyped name in a folder that does exist is never sent to the Hub.
pub fn model_id<'a>(name: &'a Path, base: &Path) -> Option<&'a str> {
    let id = name.to_str()?;
    let (owner, model) = id.split_once('/')?;
    let is_a_name = |part: &str| {
        part.starts_with(|first: char| first.is_ascii_alphanumeric())
            && part.chars().all(|letter| letter.is_ascii_alphanumeric() || "-_.".contains(letter))
    };
    let is_an_id = is_a_name(owner) && is_a_name(model) && !model.ends_with(".json");
    (is_an_id && matches!(reading::symlink_metadata(&base.join(owner)).exists(), Ok(false))).then_some(id)
}

/// Returns the id and the folder of `data.tokenizer`, if it comes from the Hub and has not been fetched. It is never
/// fetched again, so that the token ids cannot change.
pub fn missing(config: &Config) -> Result<Option<(&str, PathBuf)>> {
    let Some(data) = &config.data else { return Ok(None) };
    let Some(id) = data.hub_tokenizer_id() else { return Ok(None) };
    let folder = data.hub_tokenizer_folder(id);
    Ok((!user_paths::is_file(&folder.join(FILES[0]))?).then_some((id, folder)))
}

/// Writes the tokenizer's files to `folder`. They come from Hugging Face's cache on this machine, if it has them.
pub fn fetch(id: &str, folder: &Path, sink: &dyn ProgressSink) -> Result<()> {
    let contents = match cached_snapshot(id) {
        Some(snapshot) => FILES.iter().map(|name| Ok(user_paths::read_text_file(&snapshot.join(name))?)).collect(),
        None => download(id, sink),
    };
    let contents: Vec<Option<Vec<u8>>> = contents.with_context(|| {
        format!("the tokenizer `{id}` is not a folder here, and cannot be fetched from the Hugging Face Hub")
    })?;
    let cannot_write = || format!("cannot write to {}", folder.display());
    files::create_dir_all(folder).with_context(cannot_write)?;
    // The first file is written last, since it marks the folder as complete.
    for (name, content) in FILES.iter().zip(contents).rev() {
        if let Some(content) = content {
            files::replace_durably(&folder.join(name), &content, files::READABLE).with_context(cannot_write)?;
        }
    }
    Ok(())
}

fn download(id: &str, sink: &dyn ProgressSink) -> Result<Vec<Option<Vec<u8>>>> {
    sink.progress(&format!("fetching the tokenizer of {id}"));
    let client = Client::new(true, sink)?;
    let url_of = |name| client.hub_url(id.split('/').chain(["resolve", "main", name]));
    let download_file = |name: &&'static str| match client.get_page(&url_of(*name)) {
        Ok((content, _)) => Ok(Some(content)),
        Err(error) if error.is::<NotFound>() && *name != FILES[0] => Ok(None),
        Err(error) if error.is::<NotFound>() => bail!("it has no such model with a {name}; correct the name"),
        Err(error) => Err(error),
    };
    FILES.iter().map(download_file).collect()
}

/// The folder in which `transformers` keeps the model's files, if it has loaded this tokenizer before.
fn cached_snapshot(id: &str) -> Option<PathBuf> {
    let folder = |variable: &str, below: &str| Some(Path::new(&std::env::var_os(variable)?).join(below));
    let cache = folder("HF_HUB_CACHE", "")
        .or_else(|| folder("HF_HOME", "hub"))
        .or_else(|| folder("XDG_CACHE_HOME", "huggingface/hub"))
        .or_else(|| folder("HOME", ".cache/huggingface/hub"))?;
    let model = cache.join(format!("models--{}", id.replace('/', "--")));
    let snapshot = model.join("snapshots").join(fs::read_to_string(model.join("refs/main")).ok()?.trim());
    FILES[..2].iter().all(|name| snapshot.join(name).is_file()).then_some(snapshot)
}
