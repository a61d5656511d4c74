//! Restates two common kinds of `tokenizer.json` in terms that `fastokens` knows, without changing any id.
//!
//! They are RoBERTa's post-processor, and the Metaspace pre-tokenizer of SentencePiece models such as Llama 2 and
//! Mistral. Wherever an id might change, the tokenizer is left to Hugging Face's library.

use std::borrow::Cow;

use serde_json::{Value, json};

/// The marker that Metaspace puts before the start of a text, but not after each added token within it.
///
/// A normalizer cannot tell these places apart, so the marker is added before the tokenizer gets the text.
pub struct TextPrefix {
    marker: String,
    added_tokens: Vec<String>,
}

impl TextPrefix {
    pub fn apply<'a>(&self, text: &'a str) -> Cow<'a, str> {
        let starts_with_one = text.starts_with(' ') || text.starts_with(&self.marker);
        if text.is_empty() || starts_with_one || self.added_tokens.iter().any(|token| text.starts_with(token)) {
            return Cow::Borrowed(text);
        }
        Cow::Owned(format!("{}{text}", self.marker))
    }
}

/// Returns `None` if the tokenizer is of neither kind, or cannot be restated.
pub fn for_fastokens(mut tokenizer: Value) -> Option<(Value, Option<TextPrefix>)> {
    let is_roberta = tokenizer["post_processor"]["type"] == "RobertaProcessing";
    let is_metaspace = tokenizer["pre_tokenizer"]["type"] == "Metaspace";
    if is_roberta {
        tokenizer["post_processor"] = as_template(&tokenizer["post_processor"]);
    }
    let prefix = if is_metaspace { replace_metaspace(&mut tokenizer)? } else { None };
    (is_roberta || is_metaspace).then_some((tokenizer, prefix))
}

/// RoBERTa's post-processor puts one token before the text and one after it.
fn as_template(roberta: &Value) -> Value {
    let token = |name: &str| json!({ "id": name, "ids": [roberta[name][1]], "tokens": [roberta[name][0]] });
    let piece = |kind: &str, name: &str| json!({ kind: { "id": name, "type_id": 0 } });
    json!({
        "type": "TemplateProcessing",
        "single": [piece("SpecialToken", "cls"), piece("Sequence", "A"), piece("SpecialToken", "sep")],
        "pair": [],
        "special_tokens": { "cls": token("cls"), "sep": token("sep") },
    })
}

/// Metaspace turns spaces into a marker, puts a marker before a text that has none, and may split before each marker.
fn replace_metaspace(tokenizer: &mut Value) -> Option<Option<TextPrefix>> {
    let metaspace = tokenizer["pre_tokenizer"].take();
    let marker = metaspace["replacement"].as_str().filter(|marker| *marker == "▁")?;
    let mut added_tokens = Vec::new();
    for token in tokenizer["added_tokens"].as_array()? {
        let content = token["content"].as_str()?;
        // Such a token is matched differently once the markers are there earlier.
        if ["normalized", "single_word", "lstrip"].iter().any(|flag| token[flag] != false) || content.contains(marker) {
            return None;
        }
        added_tokens.push(content.to_owned());
    }
    if !tokenizer["normalizer"].is_null() || metaspace["add_prefix_space"] == false {
        return None;
    }

    let replace = |pattern: Value, content: &str| json!({ "type": "Replace", "pattern": pattern, "content": content });
    let mut normalizers = vec![replace(json!({ "String": " " }), marker)];
    let mut prefix = None;
    match metaspace["prepend_scheme"].as_str().unwrap_or("always") {
        "always" => {
            normalizers.push(json!({ "type": "Prepend", "prepend": marker }));
            normalizers.push(replace(json!({ "Regex": format!(r"\A{marker}{marker}") }), marker));
        }
        "first" => prefix = Some(TextPrefix { marker: marker.to_owned(), added_tokens }),
        "never" => {}
        _ => return None,
    }
    tokenizer["normalizer"] = json!({ "type": "Sequence", "normalizers": normalizers });
    if metaspace["split"] != false {
        let pattern = json!({ "Regex": format!("{marker}[^{marker}]*") });
        tokenizer["pre_tokenizer"] =
            json!({ "type": "Split", "pattern": pattern, "behavior": "Isolated", "invert": false });
    }
    if tokenizer["decoder"]["type"] == "Metaspace" {
        let leading_spaces = u8::from(tokenizer["decoder"]["prepend_scheme"] != "never");
        let strip = json!({ "type": "Strip", "content": " ", "start": leading_spaces, "stop": 0 });
        let decoders = [replace(json!({ "String": marker }), " "), json!({ "type": "Fuse" }), strip];
        tokenizer["decoder"] = json!({ "type": "Sequence", "decoders": decoders });
    }
    Some(prefix)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A small SentencePiece model, with merges within words, across them, and of markers alone.
    fn sentence_piece(scheme: &str, split: bool, byte_fallback: bool) -> Value {
        let merges = [["▁", "▁"], ["▁", "a"], ["a", "b"], ["▁a", "b"], ["b", "▁"], ["▁▁", "▁"], ["ab", "▁a"]];
        let mut tokens: Vec<String> = ["<unk>", "<s>", "<m>", "▁", "a", "b", "<", "s", ">"].map(String::from).into();
        tokens.extend(merges.map(|pair| pair.concat()));
        tokens.extend((0..=255).map(|byte| format!("<0x{byte:02X}>")));
        let added = |id: usize, strips: bool| {
            json!({
                "id": id, "content": tokens[id], "single_word": false, "lstrip": false, "rstrip": strips,
                "normalized": false, "special": true,
            })
        };
        let vocabulary: serde_json::Map<_, _> = tokens.iter().cloned().zip((0..).map(|id: u32| id.into())).collect();
        let metaspace = json!({ "type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": split });
        json!({
            "added_tokens": [added(0, false), added(1, false), added(2, true)],
            "pre_tokenizer": metaspace,
            "decoder": metaspace,
            "post_processor": { "type": "RobertaProcessing", "cls": ["<s>", 1], "sep": ["<m>", 2] },
            "model": {
                "type": "BPE", "unk_token": "<unk>", "fuse_unk": true, "byte_fallback": byte_fallback,
                "vocab": vocabulary, "merges": merges,
            },
        })
    }

    #[test]
    fn a_restated_tokenizer_gives_the_ids_of_the_original() {
        let pieces = ["a", "b", "ab", " ", "  ", "▁", "\n", "<s>", "<m>", "<s", "é", "训", "\u{3000}"];
        let mut random = fastrand::Rng::with_seed(1);
        for scheme in ["first", "always", "never"] {
            for (split, byte_fallback) in [(false, true), (true, true), (false, false), (true, false)] {
                let json = sentence_piece(scheme, split, byte_fallback);
                let original = tokenizers::Tokenizer::from_bytes(json.to_string()).unwrap();
                let (restated, prefix) = for_fastokens(json).unwrap();
                let restated = fastokens::Tokenizer::from_json(restated).unwrap();
                for _ in 0..1000 {
                    let text: String = (0..random.usize(..8)).map(|_| pieces[random.usize(..pieces.len())]).collect();
                    let given = prefix.as_ref().map_or(Cow::Borrowed(&*text), |prefix| prefix.apply(&text));
                    assert_eq!(
                        restated.encode_with_special_tokens(&given, true).unwrap(),
                        original.encode(&*text, true).unwrap().get_ids(),
                        "{text:?} with {scheme}, split {split}, byte fallback {byte_fallback}"
                    );
                }
            }
        }
    }

    #[test]
    fn a_tokenizer_whose_ids_might_change_is_not_restated() {
        let changes = [
            ("/added_tokens/1/normalized", json!(true)),
            ("/added_tokens/1/content", json!("▁<PRE>")),
            ("/added_tokens/1/lstrip", json!(true)),
            ("/pre_tokenizer/replacement", json!("^")),
        ];
        for (pointer, value) in changes {
            let mut json = sentence_piece("first", false, true);
            *json.pointer_mut(pointer).unwrap() = value;
            assert!(for_fastokens(json).is_none(), "{pointer}");
        }
        assert!(for_fastokens(json!([1])).is_none() && for_fastokens(json!({ "pre_tokenizer": 3 })).is_none());
    }
}
