//! A `tokenizer.json`, with the ids that Hugging Face's library gives.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail};
use serde_json::Value;

use super::indexed::Dtype;
use super::user_paths;
use crate::sys::{self, text_file};
use crate::text;

const FILE: &str = "tokenizer.json";
const CONFIGS: [&str; 2] = ["tokenizer_config.json", "special_tokens_map.json"];
/// Megatron's own limit, which is not 65,536.
const MOST_FOR_16_BITS: usize = 65_499;

pub struct Tokenizer {
    engine: Engine,
    file: PathBuf,
}

enum Engine {
    Fast(Box<fastokens::Tokenizer>),
    /// For what the first does not take: Unigram, WordPiece and rare normalisers.
    General(Box<tokenizers::Tokenizer>),
}

impl Tokenizer {
    /// `path` is the file or its folder.
    pub fn locate(path: &Path) -> Result<PathBuf> {
        let file = if user_paths::is_dir(path)? { path.join(FILE) } else { path.to_owned() };
        if user_paths::is_file(&file)? && file.extension().is_some_and(|extension| extension == "json") {
            return Ok(file);
        }
        let folder = if user_paths::is_file(path)? { path.parent().unwrap_or(path) } else { path };
        let state = match user_paths::exists(path)? {
            true => format!("has no {FILE}. This converts it"),
            false => "does not exist. Correct the path; if it is a model's name, this fetches its tokenizer".to_owned(),
        };
        let script = "import sys, transformers; \
                      transformers.AutoTokenizer.from_pretrained(sys.argv[1], use_fast=True).save_pretrained(sys.argv[2])";
        let source = text::shell_word(&folder.to_string_lossy());
        bail!("the tokenizer {} {state}:\n  python -c '{script}' {source} tokenizer-json", path.display())
    }

    /// Of all that decides the ids, without loading it.
    pub fn digest(path: &Path) -> Result<String> {
        let file = Self::locate(path)?;
        let mut hasher = blake3::Hasher::new();
        hasher.update(&user_paths::text_bytes(&file)?.with_context(|| format!("{} is gone", file.display()))?);
        for name in CONFIGS {
            hasher.update(&user_paths::text_bytes(&file.with_file_name(name))?.unwrap_or_default());
        }
        Ok(super::short(&hasher))
    }

    pub fn load(path: &Path) -> Result<Self> {
        let file = Self::locate(path)?;
        // Each document is one worker's, so the library's own pool would only spin beside them.
        sys::process::with_variable("FASTOKENS_BPE_THREADS", "1", fastokens::fanout::threads);
        let engine = match fastokens::Tokenizer::from_file(&file) {
            Ok(mut fast) => {
                fast.set_truncation(None);
                fast.set_padding(None);
                Engine::Fast(Box::new(fast))
            }
            Err(_) => {
                let bytes = user_paths::text_bytes(&file)?.with_context(|| format!("{} is gone", file.display()))?;
                Engine::General(Box::new(load_general(&bytes).map_err(|error| {
                    anyhow!("{} is not a tokenizer: {error}; save it again with `save_pretrained`", file.display())
                })?))
            }
        };
        // Parsing leaves tens of megabytes free in this thread's heap, which the workers cannot use.
        sys::heap::trim();
        Ok(Self { engine, file })
    }

    /// `with_template` adds what the tokenizer puts around each text, such as BOS.
    pub fn encode(&self, text: &str, with_template: bool) -> Result<Vec<u32>, String> {
        match &self.engine {
            Engine::Fast(fast) => {
                fast.encode_with_special_tokens(text, with_template).map_err(|error| error.to_string())
            }
            Engine::General(general) => {
                Ok(general.encode_fast(text, with_template).map_err(|error| error.to_string())?.get_ids().to_vec())
            }
        }
    }

    pub fn decode(&self, ids: &[u32]) -> Result<String> {
        match &self.engine {
            Engine::Fast(fast) => Ok(fast.decode(ids, false)?),
            Engine::General(general) => general.decode(ids, false).map_err(|error| anyhow!(error)),
        }
    }

    /// With the added tokens.
    pub fn size(&self) -> usize {
        match &self.engine {
            Engine::Fast(fast) => fast.vocab_size(),
            Engine::General(general) => general.get_vocab_size(true),
        }
    }

    pub fn dtype(&self) -> Dtype {
        if self.size() <= MOST_FOR_16_BITS { Dtype::U16 } else { Dtype::I32 }
    }

    fn id_of(&self, token: &str) -> Option<u32> {
        match &self.engine {
            Engine::Fast(fast) => fast.token_to_id(token),
            Engine::General(general) => general.token_to_id(token),
        }
    }

    /// The id that ends a document. `named` is the user's choice, and `key` is how they make one.
    pub fn eod(&self, named: Option<&str>, key: &str) -> Result<u32> {
        let Some(token) = named.map_or_else(|| self.eod_by_its_config(), |named| Ok(Some(named.to_owned())))? else {
            let likely = ["<|endoftext|>", "<|end_of_text|>", "</s>", "[SEP]"]
                .into_iter()
                .find(|token| self.id_of(token).is_some());
            let hint = likely.map(|token| format!("; it has {token}")).unwrap_or_default();
            bail!(
                "nothing beside {} names the token that ends a document; name it with {key}{hint}",
                self.file.display()
            );
        };
        self.id_of(&token)
            .with_context(|| format!("{} has no token `{token}`; name another with {key}", self.file.display()))
    }

    fn eod_by_its_config(&self) -> Result<Option<String>> {
        let read = |name: &str| {
            let bytes = user_paths::text_bytes(&self.file.with_file_name(name))?;
            anyhow::Ok(bytes.and_then(|bytes| serde_json::from_str::<Value>(&text_file::decode(&bytes).ok()?).ok()))
        };
        let configs: Vec<Value> =
            CONFIGS.into_iter().filter_map(|name| read(name).transpose()).collect::<Result<_>>()?;
        let token =
            |key: &str| configs.iter().find_map(|config| config[key].as_str().or(config[key]["content"].as_str()));
        if let Some(token) = token("eos_token").or(token("sep_token")) {
            return Ok(Some(token.to_owned()));
        }
        // GPT-2's is a default of its Python class.
        let is_gpt2 = read("config.json")?.is_some_and(|model| model["model_type"] == "gpt2");
        Ok(is_gpt2.then(|| "<|endoftext|>".to_owned()))
    }
}

fn load_general(bytes: &[u8]) -> tokenizers::Result<tokenizers::Tokenizer> {
    let mut general = tokenizers::Tokenizer::from_bytes(bytes.strip_prefix(b"\xef\xbb\xbf").unwrap_or(bytes))?;
    general.with_truncation(None)?.with_padding(None);
    Ok(general)
}
