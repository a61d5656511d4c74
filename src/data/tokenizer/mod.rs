//! Loads a `tokenizer.json`, and encodes text to the same ids as Hugging Face's `tokenizers` library.

mod rewrite;

use std::borrow::Cow;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail};
use serde_json::Value;

use super::indexed::Dtype;
use super::user_paths;
use crate::sys::reading::ReadError;
use crate::sys::{self, text_file};
use crate::text;
use rewrite::TextPrefix;

const FILE: &str = "tokenizer.json";
/// The files next to `tokenizer.json` that can name the end-of-document token.
const CONFIG_FILES: [&str; 2] = ["tokenizer_config.json", "special_tokens_map.json"];
/// The largest vocabulary whose ids Megatron stores in 16 bits. Its limit is lower than 65,536.
const MAX_VOCAB_FOR_U16: usize = 65_499;

/// The usual end-of-document tokens, for a hint.
const END_TOKENS: [&str; 5] = ["<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[SEP]"];

/// A loaded tokenizer, with truncation and padding turned off.
pub struct Tokenizer {
    engine: Engine,
    file: PathBuf,
    /// The end token that the tokenizer's config names, or why that cannot be read.
    configured_eod: Result<Option<String>, ReadError>,
}

enum Engine {
    /// The `fastokens` library, which is tried first.
    Fast(Box<fastokens::Tokenizer>, Option<TextPrefix>),
    /// Hugging Face's library, for what `fastokens` cannot load: Unigram, WordPiece and rare normalizers. The text
    /// says what `fastokens` objected to.
    HuggingFace(Box<tokenizers::Tokenizer>, String),
}

impl Engine {
    fn load(file: &Path) -> Result<Self> {
        // Each document is encoded by one of our workers, so the library's own thread pool would only waste CPU.
        sys::process::with_variable("FASTOKENS_BPE_THREADS", "1", fastokens::fanout::threads);
        let fast = |mut fast: fastokens::Tokenizer, prefix| {
            fast.set_truncation(None);
            fast.set_padding(None);
            Self::Fast(Box::new(fast), prefix)
        };
        let objection = match fastokens::Tokenizer::from_file(file) {
            Ok(loaded) => return Ok(fast(loaded, None)),
            Err(error) => error.to_string(),
        };
        let bytes = user_paths::read_text_file(file)?.with_context(|| format!("{} is gone", file.display()))?;
        let bytes = bytes.strip_prefix(b"\xef\xbb\xbf").unwrap_or(&bytes);
        if let Some((json, prefix)) = serde_json::from_slice(bytes).ok().and_then(rewrite::for_fastokens)
            && let Ok(loaded) = fastokens::Tokenizer::from_json(json)
        {
            return Ok(fast(loaded, prefix));
        }
        let inner = load_hugging_face(bytes).map_err(|error| {
            anyhow!("{} is not a tokenizer: {error}; save it again with `save_pretrained`", file.display())
        })?;
        Ok(Self::HuggingFace(Box::new(inner), objection))
    }
}

impl Tokenizer {
    /// Returns the path of the tokenizer's JSON file, given that file or its folder. If there is none, the error
    /// includes a command that creates it.
    pub fn locate(path: &Path) -> Result<PathBuf> {
        let file = if user_paths::is_dir(path)? { path.join(FILE) } else { path.to_owned() };
        if user_paths::is_file(&file)? && file.extension().is_some_and(|extension| extension == "json") {
            return Ok(file);
        }
        let folder = if user_paths::is_file(path)? { path.parent().unwrap_or(path) } else { path };
        let state = if user_paths::exists(path)? {
            format!("has no {FILE}. This command converts it")
        } else {
            "does not exist. Correct the path; if it is a model's name, this command fetches its tokenizer".to_owned()
        };
        let script = "import sys, transformers; \
                      transformers.AutoTokenizer.from_pretrained(sys.argv[1], \
                      use_fast=True).save_pretrained(sys.argv[2])";
        let source = text::shell_word(&folder.to_string_lossy());
        bail!("the tokenizer {} {state}:\n  python -c '{script}' {source} tokenizer-json", path.display())
    }

    /// Hashes the files that determine the token ids, without loading the tokenizer.
    pub fn digest(path: &Path) -> Result<String> {
        let file = Self::locate(path)?;
        let mut hasher = blake3::Hasher::new();
        hasher.update(&user_paths::read_text_file(&file)?.with_context(|| format!("{} is gone", file.display()))?);
        for name in CONFIG_FILES {
            hasher.update(&user_paths::read_text_file(&file.with_file_name(name))?.unwrap_or_default());
        }
        Ok(crate::text::short_hex(&hasher))
    }

    /// Loads the tokenizer at `path`, which is its JSON file or that file's folder.
    pub fn load(path: &Path) -> Result<Self> {
        let file = Self::locate(path)?;
        let engine = Engine::load(&file)?;
        // Parsing leaves tens of megabytes free in this thread's heap, which the workers cannot use.
        sys::heap::trim();
        Ok(Self { engine, configured_eod: eod_from_config(&file), file })
    }

    /// The name of the library that encodes.
    pub fn engine_name(&self) -> &'static str {
        match self.engine {
            Engine::Fast(..) => "fastokens",
            Engine::HuggingFace(..) => "tokenizers",
        }
    }

    /// A note for the user, if this tokenizer needs the slower library.
    pub fn slowness(&self) -> Option<String> {
        let Engine::HuggingFace(_, objection) = &self.engine else { return None };
        Some(format!(
            "note: tokenizing with Hugging Face's `tokenizers`, which is many times slower than `fastokens`. That \
             library cannot load this tokenizer: {objection:.200}"
        ))
    }

    /// Encodes `text`. `add_special_tokens` adds what the tokenizer puts around each text, such as BOS.
    pub fn encode(&self, text: &str, add_special_tokens: bool) -> Result<Vec<u32>, String> {
        match &self.engine {
            Engine::Fast(fast, prefix) => {
                let text = prefix.as_ref().map_or(Cow::Borrowed(text), |prefix| prefix.apply(text));
                fast.encode_with_special_tokens(&text, add_special_tokens).map_err(|error| error.to_string())
            }
            Engine::HuggingFace(inner, _) => {
                Ok(inner.encode_fast(text, add_special_tokens).map_err(|error| error.to_string())?.get_ids().to_vec())
            }
        }
    }

    /// The most memory that encoding takes for each byte of text. The worst case is a token for each byte.
    pub fn memory_per_byte(&self) -> u64 {
        match &self.engine {
            Engine::Fast(..) => 16,
            Engine::HuggingFace(..) => 450,
        }
    }

    /// Decodes `ids`, including any special tokens.
    pub fn decode(&self, ids: &[u32]) -> Result<String> {
        match &self.engine {
            Engine::Fast(fast, _) => Ok(fast.decode(ids, false)?),
            Engine::HuggingFace(inner, _) => inner.decode(ids, false).map_err(|error| anyhow!(error)),
        }
    }

    /// The size of the vocabulary, including added tokens.
    pub fn vocab_size(&self) -> usize {
        match &self.engine {
            Engine::Fast(fast, _) => fast.vocab_size(),
            Engine::HuggingFace(inner, _) => inner.get_vocab_size(true),
        }
    }

    /// The integer type in which Megatron would store this tokenizer's ids.
    pub fn dtype(&self) -> Dtype {
        if self.vocab_size() <= MAX_VOCAB_FOR_U16 { Dtype::U16 } else { Dtype::I32 }
    }

    fn id_of(&self, token: &str) -> Option<u32> {
        match &self.engine {
            Engine::Fast(fast, _) => fast.token_to_id(token),
            Engine::HuggingFace(inner, _) => inner.token_to_id(token),
        }
    }

    /// Whether the token is one of the special ones. RoBERTa's vocabulary has GPT-2's end token as an ordinary entry.
    fn is_special(&self, token: &str) -> bool {
        self.id_of(token).is_some_and(|id| self.encode(token, false).is_ok_and(|ids| ids == [id]))
    }

    /// Returns the id of the end-of-document token, which is `chosen` or else the token that the tokenizer's config
    /// names. An error tells the user to choose a token with the option `key`.
    pub fn eod_id(&self, chosen: Option<&str>, key: &str) -> Result<u32> {
        let token = match chosen {
            Some(token) => Some(token.to_owned()),
            None => self.configured_eod.clone()?,
        };
        let Some(token) = token else {
            let likely = END_TOKENS.into_iter().find(|token| self.is_special(token));
            let hint = likely.map(|token| format!("; it has {token}")).unwrap_or_default();
            bail!(
                "no config file next to {} names the token that ends a document; name it with {key}{hint}",
                self.file.display()
            );
        };
        self.id_of(&token)
            .with_context(|| format!("{} has no token `{token}`; name another with {key}", self.file.display()))
    }
}

/// Returns the end token that the files beside the tokenizer's `file` name.
fn eod_from_config(file: &Path) -> Result<Option<String>, ReadError> {
    let mut configs = Vec::new();
    for name in CONFIG_FILES {
        configs.extend(read_config(&file.with_file_name(name))?);
    }
    let token = |key: &str| configs.iter().find_map(|config| config[key].as_str().or(config[key]["content"].as_str()));
    if let Some(token) = token("eos_token").or(token("sep_token")) {
        return Ok(Some(token.to_owned()));
    }
    // GPT-2's end token is in no file. It is a default of its Python class.
    let model = read_config(&file.with_file_name("config.json"))?.unwrap_or_default();
    Ok((model["model_type"] == "gpt2").then(|| "<|endoftext|>".to_owned()))
}

/// Returns `None` if the JSON file is missing or invalid.
fn read_config(path: &Path) -> Result<Option<Value>, ReadError> {
    let Some(bytes) = user_paths::read_text_file(path)? else { return Ok(None) };
    Ok(text_file::decode(&bytes).ok().and_then(|text| serde_json::from_str(&text).ok()))
}

fn load_hugging_face(bytes: &[u8]) -> tokenizers::Result<tokenizers::Tokenizer> {
    let mut inner = tokenizers::Tokenizer::from_bytes(bytes)?;
    inner.with_truncation(None)?.with_padding(None);
    Ok(inner)
}
