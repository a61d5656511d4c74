//! Takes another tool's manifest and category statistics into a plan.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};

use super::Plan;
use crate::config::{Config, Mount};
use crate::data::listing::{self, Listed};
use crate::data::{Prefix, Split, indexed};
use crate::sys::text_file;

const LARGEST_MEBIBYTES: u64 = 256;

impl Plan<'_> {
    /// With `adds`, its prefixes join the data; otherwise it only describes them. Those that are `given` have their
    /// category from the config.
    pub(super) fn take_in_list(&mut self, config: &Config, path: &Path, adds: bool, given: &[PathBuf]) -> Result<()> {
        let text = text_file::read_up_to(path, LARGEST_MEBIBYTES).map_err(anyhow::Error::msg)?;
        let folder = path.parent().unwrap_or(path);
        let categories: Vec<&str> = self.data.mix.keys().map(String::as_str).collect();
        let exists = |typed: &str| !typed.is_empty() && find(config, folder, typed).is_some();
        let listed = listing::read(&text, &exists, &categories).map_err(anyhow::Error::msg)?;
        let (mut known, mut sources) = (Vec::new(), HashMap::new());
        for one in &listed {
            let prefix: PathBuf =
                find(config, folder, &one.prefix).unwrap_or_else(|| folder.join(&one.prefix)).components().collect();
            if let Some(other) =
                one.prefix.starts_with('/').then(|| sources.insert(prefix.clone(), &one.prefix)).flatten()
            {
                bail!("{other} and {} both come to {}; correct the paths", one.prefix, prefix.display());
            }
            if adds && !self.indexed.iter().any(|entry| entry.prefix == prefix) {
                self.indexed.push(Prefix { prefix: prefix.clone(), ..Prefix::default() });
            }
            let mut entries = self.indexed.iter_mut().filter(|entry| entry.prefix == prefix).peekable();
            known.extend(entries.peek().map(|_| one));
            entries.for_each(|entry| describe(entry, one, given.contains(&prefix)));
            self.indexed.retain(|entry| {
                entry.prefix != prefix || one.split != Some(listing::Split::Test) || entry.split == Split::Valid
            });
        }
        let count = |holds: fn(&Listed) -> bool| known.iter().filter(|one| holds(one)).count();
        let with_category = count(|one| one.category.is_some() || !one.parts.is_empty());
        ensure!(adds || with_category > 0, "it gives none of the prefixes a category; {}", listing::EXPECTED);
        self.understood.push(format!(
            "{} lists {} of the prefixes: {with_category} with a category, {} with a token count, {} for validation, {} for testing and left out",
            path.display(),
            known.len(),
            count(|one| one.tokens.is_some()),
            count(|one| one.split == Some(listing::Split::Valid)),
            count(|one| one.split == Some(listing::Split::Test)),
        ));
        Ok(())
    }
}

fn describe(entry: &mut Prefix, listed: &Listed, has_its_category: bool) {
    entry.tokens = listed.tokens.unwrap_or(entry.tokens);
    if listed.split == Some(listing::Split::Valid) {
        entry.split = Split::Valid;
    }
    let largest = listed.parts.iter().max_by_key(|(_, tokens)| tokens).map(|(name, _)| name);
    if let Some(category) = largest.or(listed.category.as_ref()).filter(|_| !has_its_category) {
        entry.category = Some(category.clone());
        entry.parts =
            listed.parts.iter().filter(|(_, tokens)| *tokens > 0 && listed.parts.len() > 1).cloned().collect();
    }
}

/// Such a list often has a container's paths, or has been moved with its data.
fn find(config: &Config, folder: &Path, typed: &str) -> Option<PathBuf> {
    let typed = Path::new(typed);
    let mounted = config.docker.as_ref().and_then(|docker| Mount::host_path(&docker.mounts, typed));
    let endings = (1..typed.iter().count()).map(|skipped| folder.join(typed.iter().skip(skipped).collect::<PathBuf>()));
    let places = [folder.join(typed), config.workdir.join(typed)].into_iter().chain(mounted).chain(endings);
    let mut forms = places.flat_map(|place| [place.clone(), format!("{}_text_document", place.display()).into()]);
    forms.find(|prefix| indexed::file_of(prefix, "idx").is_file())
}
