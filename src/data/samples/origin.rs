//! Finds where a dataset's documents came from: their category, and for a shard also their source files and rows.

use std::collections::{BTreeSet, HashMap};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};

use anyhow::Result;

use crate::config::Config;
use crate::data::indexed::Dataset;
use crate::data::prepare::DataPlan;
use crate::data::shards::{self, InputFile, ShardOrigin, ShardStore};
use crate::data::{source_rows, user_paths};

/// Looks up the origins of the datasets that one config trains on, and remembers what it has read.
pub struct Origins<'a> {
    config: &'a Config,
    /// The records of each output folder that has been read.
    shards: Mutex<HashMap<PathBuf, Arc<Vec<ShardOrigin>>>>,
    /// The category of each dataset that another tool tokenized, by its real path.
    imported: OnceLock<HashMap<PathBuf, String>>,
    /// Whether each source file that has been looked at is still as it was when it was tokenized.
    unchanged: Mutex<HashMap<InputFile, bool>>,
    /// The source files that have changed, among those that rows were given for.
    changed_sources: Mutex<BTreeSet<PathBuf>>,
}

/// The origin of one dataset's documents.
pub(super) struct Origin<'a> {
    origins: &'a Origins<'a>,
    pub category: Option<String>,
    /// The dataset's rows and the files that they refer to, if they were recorded.
    rows: Option<(source_rows::Reader, Arc<[InputFile]>)>,
}

fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl<'a> Origins<'a> {
    pub fn new(config: &'a Config) -> Self {
        Self {
            config,
            shards: Mutex::default(),
            imported: OnceLock::new(),
            unchanged: Mutex::default(),
            changed_sources: Mutex::default(),
        }
    }

    /// The source files that have changed since they were tokenized, or cannot be read. Their rows may have moved.
    pub fn changed_sources(&self) -> Vec<PathBuf> {
        locked(&self.changed_sources).iter().cloned().collect()
    }

    pub(super) fn of(&self, dataset: &Dataset) -> Result<Origin<'_>> {
        let all = self.shards_beside(&dataset.prefix)?;
        let Some(first) = all.iter().find(|shard| shard.prefix == dataset.prefix) else {
            return Ok(Origin { origins: self, category: self.imported_category(&dataset.prefix), rows: None });
        };
        Ok(match ShardOrigin::rows_of(&all, dataset, |input| self.is_unchanged(input))? {
            Some((record, rows)) => {
                Origin { origins: self, category: record.category.clone(), rows: Some((rows, record.inputs.clone())) }
            }
            None => Origin { origins: self, category: first.category.clone(), rows: None },
        })
    }

    /// Returns the records of all shards in the output folder that holds `prefix`, if it is in one.
    fn shards_beside(&self, prefix: &Path) -> Result<Arc<Vec<ShardOrigin>>> {
        let Some(output) = shards::output_folder_of(prefix) else { return Ok(Arc::default()) };
        let mut known = locked(&self.shards);
        if !known.contains_key(output) {
            let store = ShardStore { output, workdir: &self.config.workdir, options_digest: String::new() };
            known.insert(output.to_owned(), Arc::new(store.origins()?));
        }
        Ok(known[output].clone())
    }

    /// The category that `[data]` gives to all of a dataset. A dataset that holds several categories has none.
    fn imported_category(&self, prefix: &Path) -> Option<String> {
        let data = self.config.data.as_ref()?;
        let categories = self.imported.get_or_init(|| {
            let datasets = DataPlan::of(self.config, data, &|_| false).imported_datasets;
            let unmixed = datasets.into_iter().filter(|dataset| dataset.parts.len() <= 1);
            unmixed.filter_map(|dataset| Some((user_paths::real_path(&dataset.prefix), dataset.category?))).collect()
        });
        categories.get(&user_paths::real_path(prefix)).cloned()
    }

    /// Whether a source file is known to be as it was when it was tokenized. The answer does not need the file, so one
    /// that cannot be read is not an error.
    fn is_unchanged(&self, input: &InputFile) -> bool {
        let has_its_stamp = || input.is_unchanged(&self.config.workdir);
        *locked(&self.unchanged).entry(input.clone()).or_insert_with(has_its_stamp)
    }
}

impl Origin<'_> {
    /// Returns a document's source file and row, if they were recorded.
    pub fn row_of(&self, document: u64) -> Result<Option<(PathBuf, u64)>> {
        let Some((rows, inputs)) = &self.rows else { return Ok(None) };
        let (input, row) = rows.row_of(document, inputs)?;
        let source = self.origins.config.workdir.join(&input.path);
        if !self.origins.is_unchanged(input) {
            locked(&self.origins.changed_sources).insert(source.clone());
        }
        Ok(Some((source, row)))
    }
}
