//! A job's environment variables, and their conversion to and from `NAME=value` entries.

use std::collections::BTreeMap;

use crate::text;

/// Environment variables, by name.
pub type Variables = BTreeMap<String, String>;

/// Parses `NAME=value` entries, and skips any that have no `=`.
pub fn from_entries(entries: &[String]) -> Variables {
    let pairs = entries.iter().filter_map(|entry| entry.split_once('='));
    pairs.map(|(name, value)| (name.to_owned(), value.to_owned())).collect()
}

/// Formats each variable as `NAME=value`.
pub fn to_entries(env: &Variables) -> Vec<String> {
    env.iter().map(|(name, value)| format!("{name}={value}")).collect()
}

/// Replaces each value that looks like a secret with a placeholder, so that `env` can be shown.
pub fn hide_secrets(env: &mut Variables) {
    for (name, value) in env {
        if text::looks_secret(name, value) {
            text::HIDDEN.clone_into(value);
        }
    }
}
