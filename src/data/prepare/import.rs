//! Adds to a [`DataPlan`] what another tool's lists say: its datasets, and their categories, splits and token counts.

use std::cell::RefCell;
use std::collections::HashMap;
use std::ffi::OsString;
use std::fs::File;
use std::io::{ErrorKind, Read};
use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow, bail, ensure};

use super::plan::{DataPlan, ListKind};
use crate::config::{BindMount, Config};
use crate::data::prefix_list::{self, ListedPrefix, ListedSplit};
use crate::data::{Prefix, Split, indexed, user_paths};
use crate::sys::reading::ReadError;
use crate::sys::text_file;

const MAX_LIST_MIB: u64 = 256;

impl DataPlan<'_> {
    /// Applies the list at `path` to the plan. The prefixes in `categorized` keep the category that the config gives.
    pub(super) fn import_list(
        &mut self,
        config: &Config,
        path: &Path,
        kind: ListKind,
        categorized: &[PathBuf],
    ) -> Result<()> {
        let text = read_list(path)?;
        let folder = path.parent().unwrap_or(path);
        let categories: Vec<&str> = self.data.mix.keys().map(String::as_str).collect();
        let finder = PrefixFinder { config, folder, listings: RefCell::default(), failed_reads: RefCell::default() };
        let exists = |written: &str| !written.is_empty() && finder.find(written).is_some();
        let parsed = prefix_list::parse(&text, &exists, &categories);
        // An outage can be the cause of a parse error, so it is reported first.
        finder.check_no_outage()?;
        let list = parsed.map_err(anyhow::Error::msg)?;

        let mut applied = Vec::new();
        let mut absolute_paths = HashMap::new();
        for listed in &list {
            let prefix: PathBuf =
                finder.find(&listed.prefix).unwrap_or_else(|| folder.join(&listed.prefix)).components().collect();
            if listed.prefix.starts_with('/')
                && let Some(other) = absolute_paths.insert(prefix.clone(), &listed.prefix)
            {
                bail!("{other} and {} both resolve to {}; correct the paths", listed.prefix, prefix.display());
            }
            if !self.imported_datasets.iter().any(|entry| entry.prefix == prefix) {
                if kind == ListKind::CategoryStats {
                    continue;
                }
                self.imported_datasets.push(Prefix { prefix: prefix.clone(), ..Prefix::default() });
            }
            applied.push(listed);
            for entry in self.imported_datasets.iter_mut().filter(|entry| entry.prefix == prefix) {
                apply(entry, listed, categorized);
            }
            // Test data is left out, unless it is also named as validation data.
            if listed.split == Some(ListedSplit::Test) {
                self.imported_datasets.retain(|entry| entry.prefix != prefix || entry.split == Split::Valid);
            }
        }
        finder.check_no_outage()?;
        if let Some(why) = finder.failed_reads.into_inner().first() {
            self.warnings.push(format!("{} may name data that is left out: {why}", path.display()));
        }

        let count = |condition: fn(&ListedPrefix) -> bool| applied.iter().filter(|listed| condition(listed)).count();
        let with_category = count(|listed| listed.category.is_some() || !listed.parts.is_empty());
        ensure!(
            kind == ListKind::Manifest || with_category > 0,
            "it gives none of the prefixes a category; {}",
            prefix_list::EXPECTED
        );
        self.notes.push(format!(
            "{} lists {} of the prefixes: {with_category} with a category, {} with a token count, {} for validation, \
             {} for testing and left out",
            path.display(),
            applied.len(),
            count(|listed| listed.tokens.is_some()),
            count(|listed| listed.split == Some(ListedSplit::Valid)),
            count(|listed| listed.split == Some(ListedSplit::Test)),
        ));
        Ok(())
    }
}

fn read_list(path: &Path) -> Result<String> {
    text_file::read_up_to(path, MAX_LIST_MIB).map_err(|why| {
        // `why` is only a message. Read again for a typed error, so that callers can distinguish an outage.
        match user_paths::read_with(path, |path| File::open(path)?.read(&mut [0])) {
            Err(transient_read_error) => transient_read_error.into(),
            Ok(_) => anyhow!(why),
        }
    })
}

/// Copies what the list says about a dataset into the plan's entry for it.
fn apply(entry: &mut Prefix, listed: &ListedPrefix, categorized: &[PathBuf]) {
    entry.tokens = listed.tokens.unwrap_or(entry.tokens);
    if listed.split == Some(ListedSplit::Valid) {
        entry.split = Split::Valid;
    }
    if categorized.contains(&entry.prefix) {
        return;
    }
    let largest = listed.parts.iter().max_by_key(|(_, tokens)| tokens).map(|(name, _)| name);
    if let Some(category) = largest.or(listed.category.as_ref()) {
        entry.category = Some(category.clone());
        entry.parts.clear();
        if listed.parts.len() > 1 {
            entry.parts.extend(listed.parts.iter().filter(|(_, tokens)| *tokens > 0).cloned());
        }
    }
}

/// Finds the dataset that a string in a list refers to, if it refers to one.
struct PrefixFinder<'a> {
    config: &'a Config,
    /// The folder that holds the list.
    folder: &'a Path,
    /// The names in each folder that has been listed. Most strings name no dataset, and one listing of a folder
    /// confirms the absence of them all.
    listings: RefCell<HashMap<PathBuf, Result<Vec<OsString>, ReadError>>>,
    /// The reads that failed and might have changed a result.
    failed_reads: RefCell<Vec<ReadError>>,
}

impl PrefixFinder<'_> {
    /// Returns the existing prefix that `written` stands for.
    ///
    /// A list often has a container's paths, or has been moved together with its data. So this tries the path from the
    /// list's folder, from `workdir` and through `docker.mounts`, and then ever shorter tails of it in the list's
    /// folder.
    fn find(&self, written: &str) -> Option<PathBuf> {
        let Self { config, folder, .. } = self;
        let written = Path::new(written);
        let on_host = config.docker.as_ref().and_then(|docker| BindMount::host_path(&docker.mounts, written));
        let tails =
            (1..written.iter().count()).map(|skipped| folder.join(written.iter().skip(skipped).collect::<PathBuf>()));
        let places = [folder.join(written), config.workdir.join(written)].into_iter().chain(on_host).chain(tails);
        let candidates = places.flat_map(|place| [place.clone(), format!("{}_text_document", place.display()).into()]);

        let mut found = None;
        let mut failed_reads = Vec::new();
        for candidate in candidates {
            match self.has_idx(&candidate) {
                Ok(true) => {
                    found = Some(candidate);
                    break;
                }
                Ok(false) => {}
                Err(why) => failed_reads.push(why),
            }
        }
        // A path from another machine may lead into a folder that this user cannot read. That matters only if nothing
        // was found and the string looks like a prefix.
        let may_be_missed = found.is_none() && written.extension().is_none();
        failed_reads.retain(|why| why.is_transient || may_be_missed);
        self.failed_reads.borrow_mut().extend(failed_reads);
        found
    }

    fn has_idx(&self, prefix: &Path) -> Result<bool, ReadError> {
        let idx = indexed::file_of(prefix, "idx");
        match idx.metadata() {
            Ok(entry) => Ok(entry.is_file()),
            Err(error) if error.kind() == ErrorKind::NotFound && self.listing_lacks(&idx) => Ok(false),
            Err(_) => user_paths::is_file(&idx),
        }
    }

    /// Whether the folder of `file` can be listed, and the listing does not have the file.
    fn listing_lacks(&self, file: &Path) -> bool {
        let (Some(folder), Some(name)) = (file.parent(), file.file_name()) else { return false };
        let mut listings = self.listings.borrow_mut();
        let names = listings
            .entry(folder.to_owned())
            .or_insert_with(|| Ok(user_paths::visible_names(folder)?.unwrap_or_default()));
        names.as_ref().is_ok_and(|names| names.binary_search(&name.to_owned()).is_err())
    }

    /// Fails if any read so far failed with a transient error.
    fn check_no_outage(&self) -> Result<(), ReadError> {
        self.failed_reads.borrow().iter().find(|why| why.is_transient).cloned().map_or(Ok(()), Err)
    }
}
