//! Parses the JSON list of indexed datasets that another tool wrote (`data.manifest` and `data.category_stats`).
//!
//! Such lists have no standard format. The parser therefore walks any JSON value, collects each string that names a
//! dataset, and takes its category, split and token count from the fields next to it and the keys above it. The tests
//! show the arrangements that it accepts. It does no I/O.

use serde_json::{Map, Value};

/// Fields that may hold a dataset's prefix, in order of preference.
const PREFIX_FIELDS: [&str; 8] =
    ["prefix", "data_prefix", "megatron_prefix", "document_prefix", "output_prefix", "path", "bin", "idx"];
/// How many of the first [`PREFIX_FIELDS`] are trusted to hold a prefix even if no such dataset exists.
const TRUSTED_PREFIX_FIELDS: usize = 4;
const CATEGORY_FIELDS: [&str; 5] = ["category", "domain", "dominant_category", "group", "label"];
const TOKEN_FIELDS: [&str; 6] = ["tokens", "num_tokens", "n_tokens", "token_count", "total_tokens", "tokens_total"];
/// Words in keys that only organize the list, and so never name a category or a split.
const STRUCTURAL_WORDS: [&str; 19] = [
    "prefixes",
    "shards",
    "datasets",
    "data",
    "files",
    "items",
    "entries",
    "outputs",
    "parts",
    "stats",
    "categories",
    "splits",
    "by",
    "category",
    "paths",
    "set",
    "split",
    "blend",
    "out",
];
/// The end of an error message, with an example of a list that can be parsed.
pub const EXPECTED: &str = r#"expected JSON such as [{"prefix": "/data/a_text_document", "category": "web", "tokens": 123}], or an object keyed by prefix or by category"#;

/// The split that a list assigns to a dataset. If a dataset is listed in several, the later variant wins.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub enum ListedSplit {
    Train,
    Valid,
    Test,
}

/// What a list says about one dataset.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ListedPrefix {
    /// The path as the list has it, without `.bin` or `.idx`.
    pub prefix: String,
    pub split: Option<ListedSplit>,
    pub category: Option<String>,
    pub tokens: Option<u64>,
    /// The token count of each category, if the list gives them separately.
    pub parts: Vec<(String, u64)>,
}

/// Parses a list, given as JSON or as JSON Lines.
///
/// `exists` says whether a string is the prefix of an existing dataset. A key that is among `categories` is always
/// taken as a category, even if it looks like a split, as `dev` does.
pub fn parse(text: &str, exists: &dyn Fn(&str) -> bool, categories: &[&str]) -> Result<Vec<ListedPrefix>, String> {
    let values = serde_json::Deserializer::from_str(text).into_iter().collect::<Result<Vec<Value>, _>>();
    let values = values.map_err(|error| format!("it is not JSON: {error}; {EXPECTED}"))?;
    let mut parser = Parser { exists, categories, found: Vec::new(), unknown_split: None };
    parser.visit_array(&values, &ListedPrefix::default());
    if let Some(split) = parser.unknown_split {
        return Err(format!("it has the split `{split}`; write train, valid or test"));
    }
    // A dataset may be listed twice, for example in the main list and in a summary.
    let mut merged: Vec<ListedPrefix> = Vec::new();
    for listed in parser.found {
        match merged.iter_mut().find(|known| known.prefix == listed.prefix) {
            Some(known) => known.merge(listed),
            None => merged.push(listed),
        }
    }
    if merged.is_empty() { Err(format!("no prefix was found in it; {EXPECTED}")) } else { Ok(merged) }
}

impl ListedPrefix {
    /// Adds what a second entry says about the same dataset.
    fn merge(&mut self, other: Self) {
        // Two entries that count different categories each describe a part of the dataset.
        if let (Some(category), Some(tokens)) = (&self.category, self.tokens)
            && let (Some(other_category), Some(other_tokens)) = (&other.category, other.tokens)
            && category != other_category
        {
            if self.parts.is_empty() {
                self.parts.push((category.clone(), tokens));
            }
            self.parts.push((other_category.clone(), other_tokens));
            self.tokens = Some(tokens.saturating_add(other_tokens));
        }
        self.parts.extend(other.parts);
        // A dataset that any entry holds out is not trained on.
        if other.split > self.split {
            self.split = other.split;
        }
        self.category = self.category.take().or(other.category);
        self.tokens = self.tokens.or(other.tokens);
    }
}

fn strip_extension(text: &str) -> &str {
    text.strip_suffix(".bin").or(text.strip_suffix(".idx")).unwrap_or(text)
}

/// Reads a count that is written as `1000`, `"1,000"` or `1e3`.
fn parse_count(value: &Value) -> Option<u64> {
    if let Some(count) = value.as_u64() {
        return Some(count);
    }
    if let Some(text) = value.as_str() {
        return text.replace([',', '_'], "").parse().ok();
    }
    let number = value.as_f64().filter(|number| number.fract() == 0.0 && *number > 1.0)?;
    format!("{number:.0}").parse().ok()
}

/// Returns the value of the first of `names` that the object has, ignoring case.
fn field<'a>(object: &'a Map<String, Value>, names: &[&str]) -> Option<&'a Value> {
    names.iter().find_map(|name| object.iter().find(|(key, _)| key.eq_ignore_ascii_case(name)).map(|(_, value)| value))
}

/// Splits a key into lowercase words of at least two letters.
fn words(key: &str) -> Vec<String> {
    key.to_lowercase()
        .split(|letter: char| !letter.is_alphabetic())
        .filter(|word| word.len() > 1)
        .map(str::to_owned)
        .collect()
}

fn is_structural(word: &str) -> bool {
    STRUCTURAL_WORDS.contains(&word) || PREFIX_FIELDS.contains(&word)
}

/// Returns the split that a key names. Each of its words must be structural or name a split, so `heldout_prefix` names
/// a split and `unit_test` does not.
fn split_named_by(key: &str) -> Option<ListedSplit> {
    let mut split = None;
    for word in words(key).iter().filter(|word| !is_structural(word)) {
        split = Some(match word.as_str() {
            "valid" | "validation" | "val" | "heldout" | "holdout" | "held" | "eval" | "dev" => ListedSplit::Valid,
            "test" => ListedSplit::Test,
            "train" | "training" | "pretrain" => ListedSplit::Train,
            _ => return None,
        });
    }
    split
}

/// Walks a JSON value. In its methods, `inherited` holds what the enclosing keys and fields have said so far.
struct Parser<'a> {
    exists: &'a dyn Fn(&str) -> bool,
    categories: &'a [&'a str],
    found: Vec<ListedPrefix>,
    /// The first value of a `split` field that names no known split.
    unknown_split: Option<String>,
}

impl Parser<'_> {
    fn is_prefix(&self, text: &str) -> bool {
        let prefix = strip_extension(text);
        prefix.ends_with("_document") || text.ends_with(".idx") || (self.exists)(prefix)
    }

    fn split_unless_category(&self, key: &str) -> Option<ListedSplit> {
        if self.categories.contains(&key) { None } else { split_named_by(key) }
    }

    fn visit(&mut self, value: &Value, inherited: &ListedPrefix) {
        match value {
            Value::String(text) if self.is_prefix(text) => {
                self.found.push(ListedPrefix { prefix: strip_extension(text).to_owned(), ..inherited.clone() })
            }
            Value::Array(items) => self.visit_array(items, inherited),
            Value::Object(object) => self.visit_object(value, object, inherited),
            _ => {}
        }
    }

    fn visit_array(&mut self, items: &[Value], inherited: &ListedPrefix) {
        let (prefixes, others): (Vec<&Value>, Vec<&Value>) =
            items.iter().partition(|item| item.as_str().is_some_and(|text| self.is_prefix(text)));
        let mut inherited = ListedPrefix { tokens: None, ..inherited.clone() };
        // A short array with one prefix is a row such as `[prefix, category, tokens]`, in any order.
        if prefixes.len() == 1 && others.len() <= 3 {
            let labels: Vec<&str> =
                others.iter().filter_map(|item| item.as_str()).filter(|text| text.parse::<f64>().is_err()).collect();
            if let Some(category) = labels.iter().find(|label| self.split_unless_category(label).is_none()) {
                inherited.category = Some((*category).to_owned());
            }
            if let Some(split) = labels.iter().find_map(|label| self.split_unless_category(label)) {
                inherited.split = Some(split);
            }
            inherited.tokens = others.iter().find_map(|item| item.as_u64());
        }
        for item in items {
            self.visit(item, &inherited);
        }
    }

    /// Returns `inherited`, overridden by the split and category fields of `value` if it is an object.
    fn with_fields_of(&mut self, value: &Value, inherited: &ListedPrefix) -> ListedPrefix {
        let text_field = |names: &[&str]| field(value.as_object()?, names)?.as_str();
        let mut listed = inherited.clone();
        // A `split` with no words is Megatron's ratio, such as "98,2,0".
        if let Some(name) = text_field(&["split"])
            && !words(name).is_empty()
        {
            if let Some(split) = split_named_by(name) {
                listed.split = Some(split);
            } else if self.unknown_split.is_none() {
                self.unknown_split = Some(name.to_owned());
            }
        }
        if let Some(category) = text_field(&CATEGORY_FIELDS) {
            listed.category = Some(category.to_owned());
        }
        listed
    }

    /// Returns the prefix that an object's own fields name, if the object describes one dataset.
    fn own_prefix<'v>(&self, object: &'v Map<String, Value>) -> Option<&'v str> {
        let mut candidates = PREFIX_FIELDS.iter().filter_map(|name| field(object, &[name])?.as_str());
        if let Some(prefix) = candidates.find(|text| self.is_prefix(text)) {
            return Some(prefix);
        }
        // A dataset that does not exist is still listed, so that it is reported as missing. That does not apply to an
        // object that holds a list of further entries.
        let holds_entries =
            object.values().any(|value| value.as_array().is_some_and(|items| items.iter().any(Value::is_object)));
        if holds_entries { None } else { field(object, &PREFIX_FIELDS[..TRUSTED_PREFIX_FIELDS])?.as_str() }
    }

    /// `object` is the content of `whole`.
    fn visit_object(&mut self, whole: &Value, object: &Map<String, Value>, inherited: &ListedPrefix) {
        let inherited = self.with_fields_of(whole, inherited);
        let own_prefix = self.own_prefix(object);
        if let Some(prefix) = own_prefix {
            self.found.push(describe(prefix, whole, &inherited));
        }
        for (key, value) in object {
            let may_be_category =
                self.categories.contains(&key.as_str()) || !words(key).iter().all(|word| is_structural(word));
            if self.is_prefix(key) {
                let inherited = self.with_fields_of(value, &inherited);
                self.found.push(describe(key, value, &inherited));
            } else if let Some(split) = self.split_unless_category(key) {
                self.visit(value, &ListedPrefix { split: Some(split), ..inherited.clone() });
            } else if own_prefix.is_none() || (!may_be_category && !value.is_string()) {
                let mut inherited = inherited.clone();
                if may_be_category && inherited.category.is_none() {
                    inherited.category = Some(key.clone());
                }
                self.visit(value, &inherited);
            }
        }
    }
}

/// Builds the entry for `prefix` from `details`, which is a token count, a category or an object of fields.
fn describe(prefix: &str, details: &Value, inherited: &ListedPrefix) -> ListedPrefix {
    let mut listed = ListedPrefix { prefix: strip_extension(prefix).to_owned(), ..inherited.clone() };
    let Some(object) = details.as_object() else {
        listed.tokens = parse_count(details);
        if let (None, Some(category)) = (listed.tokens, details.as_str()) {
            listed.category = Some(category.to_owned());
        }
        return listed;
    };
    listed.tokens = field(object, &TOKEN_FIELDS).and_then(parse_count);

    // The counts by category are in a field such as `category_tokens`, or else are the whole object.
    let nested_counts = object
        .iter()
        .filter(|(key, _)| key.contains("categor") || TOKEN_FIELDS.contains(&key.as_str()))
        .filter_map(|(key, value)| Some((key, value.as_object()?)))
        .max_by_key(|(key, _)| key.contains("token"));
    let holds_only_counts = listed.tokens.is_none()
        && object.values().all(|value| value.is_u64())
        && !object.keys().any(|key| key.contains("doc"));
    let counts = match nested_counts {
        Some((_, counts)) => counts,
        None if holds_only_counts => object,
        None => return listed,
    };
    for (category, value) in counts {
        let tokens = parse_count(value).or_else(|| parse_count(field(value.as_object()?, &TOKEN_FIELDS)?));
        if let Some(tokens @ 1..) = tokens {
            listed.parts.push((category.clone(), tokens));
        }
    }
    listed
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Parses `json` and prints each dataset as "prefix category tokens split". The datasets `a` and `b` exist.
    fn summary(json: &str) -> String {
        let line = |listed: &ListedPrefix| {
            let category =
                listed.category.iter().chain(listed.parts.iter().map(|(name, _)| name)).next().map_or("-", |name| name);
            let tokens = listed.tokens.or(listed.parts.first().map(|(_, tokens)| *tokens)).unwrap_or(0);
            let split = listed.split.filter(|split| *split != ListedSplit::Train).map(|split| format!(" {split:?}"));
            format!("{} {category} {tokens}{}", listed.prefix, split.unwrap_or_default())
        };
        parse(json, &|text| ["a", "b"].contains(&text), &["dev"])
            .unwrap()
            .iter()
            .map(line)
            .collect::<Vec<_>>()
            .join(", ")
    }

    #[test]
    fn every_plain_arrangement_reads_the_same() {
        for json in [
            r#"[{"prefix": "a", "category": "code", "tokens": 5}, {"prefix": "b", "category": "web", "tokens": 7}]"#,
            r#"{"prefix": "a", "Category": "code", "num_tokens": "5"} {"path": "b.bin", "domain": "web", "tokens": 7.0}"#,
            r#"{"version": 1, "tokenizer": "glm", "shards": [{"data_prefix": "a", "category": "code", "token_count": 5},
                {"path": "x.parquet", "output_prefix": "b", "category": "web", "tokens": 7}]}"#,
            r#"{"a": {"category": "code", "tokens": 5}, "b": {"category": "web", "tokens": 7}}"#,
            r#"{"prefix_stats": {"a": {"code": 5, "web": 0}, "b": {"category_tokens": {"web": 7}, "category_docs": {"x": 1}}}}"#,
            r#"{"code": {"a": 5}, "web": {"b": 7}}"#,
            r#"{"categories": {"code": [{"prefix": "a", "tokens": 5}], "web": {"prefixes": [{"prefix": "b", "tokens": 7}]}}}"#,
            r#"[["a", "code", 5], [7, "web", "b"]]"#,
            r#"{"prefixes": ["a", "b"], "stats": {"a": 5, "b": 7}, "categories": {"a": "code", "b": "web"}}"#,
        ] {
            assert_eq!(summary(json), "a code 5, b web 7", "{json}");
        }
    }

    #[test]
    fn held_out_data_is_never_taken_for_training_data() {
        for json in [
            r#"{"train": ["a"], "validation": ["b"], "split": "98,2,0"}"#,
            r#"{"prefix": "a", "heldout_prefix": "b"}"#,
            r#"[{"prefix": "a", "split": "train"}, {"prefix": "b", "split": "holdout"}]"#,
            r#"{"prefixes": ["a", "b"], "stats": {"b": {"split": "valid2k"}}}"#,
            r#"[["a", "train"], ["b", "valid"]]"#,
        ] {
            assert_eq!(summary(json), "a - 0, b - 0 Valid", "{json}");
        }
        assert_eq!(summary(r#"{"prefix": "a", "shards": [{"prefix": "b", "split": "test"}]}"#), "a - 0, b - 0 Test");
        assert_eq!(summary(r#"{"dev": ["a"], "unit_test_data": ["b"]}"#), "a dev 0, b unit_test_data 0");
        assert!(parse(r#"[{"prefix": "a", "split": "canary"}]"#, &|_| true, &[]).unwrap_err().contains("`canary`"));
    }

    #[test]
    fn a_prefix_that_is_gone_is_still_listed_and_a_file_with_none_names_the_fields() {
        assert_eq!(summary(r#"[{"prefix": "gone"}, "lost_text_document"]"#), "gone - 0, lost_text_document - 0");
        assert!(
            ["{}", "prefix,tokens", r#"{"tokens": 5}"#]
                .iter()
                .all(|json| parse(json, &|_| false, &[]).unwrap_err().contains("\"category\""))
        );
    }
}
