//! The columns that are wanted from a file: finding them, and explaining why one is not there.

use std::borrow::Cow;
use std::path::Path;

use anyhow::{Result, bail};
use percent_encoding::percent_decode_str;

use super::Cell;
use crate::text;

/// The names under which datasets usually hold conversations.
const CHAT_COLUMNS: [&str; 4] = ["messages", "conversations", "conversation", "dialog"];
pub const CHAT_ADVICE: &str =
    "It looks like chat data; first turn each conversation into text, with the model's chat template";
const MAX_LISTED_NAMES: usize = 20;
/// What Hive, Spark and Arrow write in a folder's name for a null.
const NULL_PARTITION: &str = "__HIVE_DEFAULT_PARTITION__";

/// The columns to read from one file.
#[derive(Clone)]
pub struct Columns {
    /// The text columns, and then the category column if there is one.
    pub(super) names: Vec<String>,
    has_category: bool,
    /// The category that a folder above the file gives, as `lang=en/` does. It is for rows that have none of their own.
    pub(super) partition: Option<Cell<'static>>,
}

impl Columns {
    pub fn new(file: &Path, text: &[String], category: Option<&String>) -> Self {
        let names = text.iter().chain(category).cloned().collect();
        Self { names, has_category: category.is_some(), partition: category.and_then(|name| partition_of(file, name)) }
    }

    /// Returns where each wanted column is among a table's. A category that only the folder gives is left off the end.
    pub(super) fn positions_in(&self, available: &[String]) -> Result<Vec<usize>> {
        let mut positions = Vec::new();
        for (index, name) in self.names.iter().enumerate() {
            let is_category = self.has_category && index + 1 == self.names.len();
            let advice = match available.iter().position(|known| known == name) {
                Some(position) => {
                    positions.push(position);
                    continue;
                }
                None if is_category && self.partition.is_some() => continue,
                None if is_category => {
                    "To give a whole source one category, write it as { path = ..., category = ... }"
                }
                None if looks_like_chat(available) => CHAT_ADVICE,
                None => "Name the one that holds the text",
            };
            bail!("it has no column `{name}`; its columns are {}. {advice}", list_names(available));
        }
        Ok(positions)
    }
}

pub fn looks_like_chat(names: &[String]) -> bool {
    names.iter().any(|name| CHAT_COLUMNS.contains(&name.as_str()))
}

/// Joins the names for a message. They come from a file that may not be what it seems, so the result is kept short.
pub fn list_names(names: &[String]) -> String {
    let mut names = names.to_vec();
    names.dedup();
    let shortened = names.iter().map(|name| format!("{name:.60}"));
    if names.is_empty() { "none".to_owned() } else { text::list_at_most(shortened, MAX_LISTED_NAMES) }
}

fn partition_of(file: &Path, column: &str) -> Option<Cell<'static>> {
    let value =
        file.parent()?.iter().rev().find_map(|folder| folder.to_str()?.strip_prefix(column)?.strip_prefix('='))?;
    Some(match percent_decode_str(value).decode_utf8() {
        _ if value == NULL_PARTITION => Cell::Null,
        Ok(text) => Cell::Text(Cow::Owned(text.into_owned())),
        Err(_) => Cell::Other("not UTF-8"),
    })
}
