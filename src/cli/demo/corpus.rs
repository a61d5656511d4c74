//! Writes the demo's data: documents that count up or down, and a tokenizer that has a token for each number.

use std::fs;
use std::path::Path;

use anyhow::Result;
use serde_json::{Map, Value, json};

const DOCUMENTS: usize = 2000;
/// Counting wraps around at this number. With the end token, that makes the vocabulary of 64 that `train.py` expects.
const NUMBERS: usize = 63;
const END_TOKEN: &str = "<end>";

/// Writes `corpus.jsonl` and `tokenizer.json` to `folder`.
pub fn write(folder: &Path) -> Result<()> {
    fs::write(folder.join("corpus.jsonl"), (0..DOCUMENTS).map(document_line).collect::<String>())?;
    fs::write(folder.join("tokenizer.json"), tokenizer().to_string())?;
    Ok(())
}

/// One document as a line of JSON. Every fifth document counts down.
fn document_line(index: usize) -> String {
    let (category, stride) = if index.is_multiple_of(5) { ("down", NUMBERS - 1) } else { ("up", 1) };
    let length = 40 + index % 60;
    let words: Vec<String> = (0..length).map(|position| ((index + position * stride) % NUMBERS).to_string()).collect();
    format!("{}\n", json!({ "text": words.join(" "), "category": category }))
}

/// A tokenizer in Hugging Face's format.
fn tokenizer() -> Value {
    let mut vocab = Map::new();
    for number in 0..NUMBERS {
        vocab.insert(number.to_string(), number.into());
    }
    vocab.insert(END_TOKEN.to_owned(), NUMBERS.into());
    let model = json!({ "type": "WordLevel", "vocab": vocab, "unk_token": END_TOKEN });
    json!({ "version": "1.0", "pre_tokenizer": { "type": "WhitespaceSplit" }, "model": model })
}
