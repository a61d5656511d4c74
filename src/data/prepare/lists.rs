//! Takes another tool's manifest and category statistics into a plan.

use std::cell::RefCell;
use std::collections::HashMap;
use std::ffi::OsString;
use std::fs::File;
use std::io::{ErrorKind, Read};
use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};

use super::DataPlan;
use crate::config::{BindMount, Config};
use crate::data::listing::{self, Listed};
use crate::data::{Prefix, Split, indexed, user_paths};
use crate::sys::reading::Unknown;
use crate::sys::text_file;

const LARGEST_MEBIBYTES: u64 = 256;

impl DataPlan<'_> {
    /// With `adds`, its prefixes join the data; otherwise it only describes them. Those that are `given` have their
    /// category from the config.
    pub(super) fn take_in_list(&mut self, config: &Config, path: &Path, adds: bool, given: &[PathBuf]) -> Result<()> {
        let text = text_file::read_up_to(path, LARGEST_MEBIBYTES).map_err(|why| {
            // That gives only words, and a caller may want to know an outage from a bad file.
            let failed = user_paths::with(path, |path| File::open(path)?.read(&mut [0])).err();
            failed.map_or_else(|| anyhow::Error::msg(why), anyhow::Error::new)
        })?;
        let folder = path.parent().unwrap_or(path);
        let categories: Vec<&str> = self.data.mix.keys().map(String::as_str).collect();
        let finder = Finder { config, folder, names: RefCell::default(), doubts: RefCell::default() };
        let exists = |typed: &str| !typed.is_empty() && finder.find(typed).is_some();
        let listed = listing::read(&text, &exists, &categories);
        finder.require_answers()?;
        let listed = listed.map_err(anyhow::Error::msg)?;
        let (mut known, mut sources) = (Vec::new(), HashMap::new());
        for one in &listed {
            let prefix: PathBuf =
                finder.find(&one.prefix).unwrap_or_else(|| folder.join(&one.prefix)).components().collect();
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
        finder.require_answers()?;
        let closed = finder.doubts.into_inner().into_iter().next();
        self.warnings.extend(closed.map(|why| format!("{} may name data that is left out: {why}", path.display())));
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

/// Finds the dataset that some text of a list names, if it names one.
struct Finder<'a> {
    config: &'a Config,
    folder: &'a Path,
    /// What each folder holds. Most text names no dataset, and one listing is the witness for all of it.
    names: RefCell<HashMap<PathBuf, Result<Vec<OsString>, Unknown>>>,
    /// The looks that failed, where they could have changed the answer.
    doubts: RefCell<Vec<Unknown>>,
}

impl Finder<'_> {
    /// Such a list often has a container's paths, or has been moved with its data.
    fn find(&self, typed: &str) -> Option<PathBuf> {
        let (Self { config, folder, .. }, typed) = (self, Path::new(typed));
        let mounted = config.docker.as_ref().and_then(|docker| BindMount::host_path(&docker.mounts, typed));
        let endings =
            (1..typed.iter().count()).map(|skipped| folder.join(typed.iter().skip(skipped).collect::<PathBuf>()));
        let places = [folder.join(typed), config.workdir.join(typed)].into_iter().chain(mounted).chain(endings);
        let mut forms = places.flat_map(|place| [place.clone(), format!("{}_text_document", place.display()).into()]);
        let mut doubts = Vec::new();
        let found = forms.find(|prefix| self.has_an_idx(prefix).map_err(|why| doubts.push(why)) == Ok(true));
        // A path of another machine may lead into a folder that is closed here.
        doubts.retain(|why| why.is_transient || found.is_none() && typed.extension().is_none());
        self.doubts.borrow_mut().extend(doubts);
        found
    }

    fn has_an_idx(&self, prefix: &Path) -> Result<bool, Unknown> {
        let idx = indexed::file_of(prefix, "idx");
        match (idx.metadata(), idx.parent().zip(idx.file_name())) {
            (Ok(entry), _) => Ok(entry.is_file()),
            (Err(error), Some((folder, name))) if error.kind() == ErrorKind::NotFound => {
                let mut all = self.names.borrow_mut();
                let names =
                    all.entry(folder.to_owned()).or_insert_with(|| Ok(user_paths::names(folder)?.unwrap_or_default()));
                let is_absent = names.as_ref().is_ok_and(|names| names.binary_search(&name.to_owned()).is_err());
                Ok(!is_absent && user_paths::is_file(&idx)?)
            }
            _ => user_paths::is_file(&idx),
        }
    }

    fn require_answers(&self) -> Result<(), Unknown> {
        self.doubts.borrow().iter().find(|why| why.is_transient).cloned().map_or(Ok(()), Err)
    }
}
