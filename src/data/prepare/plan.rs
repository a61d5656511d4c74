//! Finds the files and datasets that `[data]` refers to. It writes nothing, and collects every problem instead of
//! stopping at the first.

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail};

use crate::config::{Config, DataConfig};
use crate::data::manifest::{self, Prefix, PreviousManifest, Split};
use crate::data::shards::{InputFile, ShardStore};
use crate::data::sources::{self, FileStamp, SourceFiles};
use crate::data::{Tokenizer, indexed, user_paths};
use crate::sys::reading::ReadError;
use crate::text;
use crate::text::digest;

/// Increase this when the same text would get different ids, so that existing shards are tokenized again.
const ENCODING_VERSION: u32 = 1;

/// The data that a config asks for, as it is on the disk now.
pub struct DataPlan<'a> {
    pub data: &'a DataConfig,
    pub shard_store: ShardStore<'a>,
    /// The files of text, whether or not they have been tokenized yet.
    pub inputs: Vec<InputFile>,
    /// The datasets that another tool tokenized. Their token counts are the ones that its list claims, or 0.
    pub imported_datasets: Vec<Prefix>,
    /// The reasons why the data cannot be prepared.
    pub problems: Vec<anyhow::Error>,
    pub warnings: Vec<String>,
    /// Notes for the user on how the config and another tool's lists were interpreted.
    pub notes: Vec<String>,
    /// `data.manifest` is in `data.output`, so trainctl writes no manifest of its own there.
    pub(super) output_has_users_manifest: bool,
    pub(super) empty_folders: Vec<PathBuf>,
    /// The files of `data.sources` that were passed over because they are named as test or validation data.
    pub(super) evaluation_splits: Vec<PathBuf>,
    /// Such files that are trained on all the same, since they were before.
    pub(super) evaluation_splits_in_use: Vec<PathBuf>,
    /// The files that trainctl 0.1.0 tokenized, once they have been looked up.
    pub(super) first_release_inputs: Option<HashMap<PathBuf, Split>>,
}

/// The config key that names another tool's list of datasets.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum ListKind {
    /// `data.manifest`, whose datasets are added to the data.
    Manifest,
    /// `data.category_stats`, which only describes datasets that are already part of the data.
    CategoryStats,
}

impl<'a> DataPlan<'a> {
    /// Examines the data. Problems with a path are ignored if `will_be_created` is true for it, which means that a
    /// download or a preparation command has yet to produce it.
    pub fn of(config: &'a Config, data: &'a DataConfig, will_be_created: &dyn Fn(&Path) -> bool) -> Self {
        let mut plan = Self {
            data,
            shard_store: ShardStore { output: &data.output, workdir: &config.workdir, options_digest: String::new() },
            inputs: Vec::new(),
            imported_datasets: Vec::new(),
            problems: Vec::new(),
            warnings: Vec::new(),
            notes: Vec::new(),
            output_has_users_manifest: false,
            empty_folders: Vec::new(),
            evaluation_splits: Vec::new(),
            evaluation_splits_in_use: Vec::new(),
            first_release_inputs: None,
        };
        let mut problems = Vec::new();
        let mut collect_problem = |path: &Path, result: Result<()>| {
            if let Err(error) = result
                && !will_be_created(path)
            {
                problems.push(error);
            }
        };

        for source in &data.sources {
            collect_problem(&source.path, plan.add_text(&source.path, Split::Train, &source.category));
        }
        for source in &data.prefixes {
            collect_problem(&source.path, plan.add_indexed(&source.path, Split::Train, &source.category));
        }
        for path in &data.validation {
            collect_problem(path, plan.add_validation(path));
        }
        plan.warn_about_evaluation_splits();
        let categorized: Vec<PathBuf> = plan
            .imported_datasets
            .iter()
            .filter(|entry| entry.category.is_some())
            .map(|entry| entry.prefix.clone())
            .collect();
        for (path, kind) in [(&data.manifest, ListKind::Manifest), (&data.category_stats, ListKind::CategoryStats)] {
            if let Some(path) = path {
                let imported = plan.import_list(config, path, kind, &categorized);
                collect_problem(path, imported.with_context(|| path.display().to_string()));
            }
        }
        if !plan.inputs.is_empty() {
            match &data.tokenizer {
                Some(path) => collect_problem(path, plan.hash_tokenizer_and_options(path)),
                None => problems.push(anyhow!("data.validation is not indexed, so it needs data.tokenizer")),
            }
        }
        let checks = [
            plan.check_output(),
            plan.check_empty_folders().and_then(|()| plan.check_empty_files()),
            plan.check_splits_were_skipped_before(),
            plan.remove_duplicates(),
        ];
        problems.extend(checks.into_iter().filter_map(Result::err));
        plan.problems = problems;
        plan
    }

    /// Computes the digest of everything that determines the shards' content. Records store it, so the shape of the
    /// hashed tuple must not change.
    fn hash_tokenizer_and_options(&mut self, tokenizer: &Path) -> Result<()> {
        let data = self.data;
        let tokenizer = Tokenizer::digest(tokenizer)?;
        let options = (ENCODING_VERSION, &data.text_column, &data.category_column, data.append_eod, &data.eod_token);
        self.shard_store.options_digest = digest(&(tokenizer, options, data.add_special_tokens, data.skip_bad_rows));
        Ok(())
    }

    /// Returns every file of text, and the `.idx` file of every dataset that another tool tokenized.
    pub fn files(&self) -> impl Iterator<Item = PathBuf> {
        let indexed = self.imported_datasets.iter().map(|entry| indexed::file_of(&entry.prefix, "idx"));
        self.inputs.iter().map(|input| self.shard_store.workdir.join(&input.path)).chain(indexed)
    }

    /// Fails if publishing would overwrite a manifest that trainctl did not write.
    fn check_output(&mut self) -> Result<()> {
        if let Some(folder) = self.data.manifest.as_deref().and_then(Path::parent)
            && canonical_or_given(folder)? == self.data.output
        {
            self.output_has_users_manifest = true;
            return Ok(());
        }
        manifest::check_can_overwrite(&self.data.output)
    }

    /// Warns about an empty folder, and fails if a file that was used earlier still exists in it. A failing file system
    /// may list a folder as empty without an error.
    fn check_empty_folders(&mut self) -> Result<()> {
        self.empty_folders.retain(|folder| !user_paths::real_path(folder).starts_with(&self.data.output));
        let Some(first) = self.empty_folders.first() else { return Ok(()) };
        self.warnings.push(format!("{} is empty; fill it, mount it, or remove it", first.display()));
        let sources =
            self.shard_store.recorded_inputs()?.into_iter().map(|input| self.shard_store.workdir.join(input.path));
        let previous = PreviousManifest::read(&self.data.output)?;
        for file in sources.chain(previous.prefixes.iter().map(|prefix| indexed::file_of(prefix, "idx"))) {
            let is_not_hidden = |below: &Path| !below.as_os_str().as_encoded_bytes().starts_with(b".");
            let holder = self.empty_folders.iter().find(|folder| file.strip_prefix(folder).is_ok_and(is_not_hidden));
            if let Some(folder) = holder
                && user_paths::exists(&file)?
            {
                let why = format!("it is listed as empty, although {} exists", file.display());
                bail!(ReadError::implausible(&user_paths::real_path(folder), &why));
            }
        }
        Ok(())
    }

    /// Fails if a file shows as empty although a record proves that it is not. A failing file system may report a size
    /// of 0 without an error.
    fn check_empty_files(&self) -> Result<()> {
        let empty: HashMap<&PathBuf, &FileStamp> =
            self.inputs.iter().filter(|input| input.stamp.size == 0).map(|input| (&input.path, &input.stamp)).collect();
        let earlier = if empty.is_empty() { Vec::new() } else { self.shard_store.recorded_inputs()? };
        let is_contradicted =
            |input: &&InputFile| empty.get(&input.path).is_some_and(|now| now.is_falsely_empty(&input.stamp));
        let Some(input) = earlier.iter().find(is_contradicted) else { return Ok(()) };
        let why = "it shows as empty, though it was not and has not changed; check its mount";
        bail!(ReadError::implausible(&user_paths::real_path(&self.shard_store.workdir.join(&input.path)), why))
    }

    /// Adds an entry of `data.validation`, which may be either text or indexed datasets.
    fn add_validation(&mut self, path: &Path) -> Result<()> {
        let [bin, idx] = indexed::files_of(&indexed::prefix_of(path));
        if user_paths::is_file(&bin)? || user_paths::is_file(&idx)? {
            return self.add_indexed(path, Split::Valid, &None);
        }
        // Beside indexed datasets, a `.txt` or `.csv` file is only a note.
        if self.text_by_first_release_rules(path)?.is_none()
            && files_if_any(path)?.files.iter().any(|file| is_idx(file))
        {
            return self.add_indexed(path, Split::Valid, &None);
        }
        match self.add_text(path, Split::Valid, &None) {
            Err(error) if user_paths::is_read_failure(&error) => Err(error),
            // This is probably a mistyped prefix, for which `check_prefix_exists` has the better message.
            Err(error) if path.extension().is_none() && !user_paths::exists(path)? => {
                indexed::check_prefix_exists(path).and(Err(error))
            }
            added => added,
        }
    }

    /// Adds indexed datasets. `path` is a prefix, either file of a dataset, a folder of datasets, or a glob.
    fn add_indexed(&mut self, path: &Path, split: Split, category: &Option<String>) -> Result<()> {
        let mut prefixes = vec![indexed::prefix_of(path)];
        if let Err(error) = indexed::check_prefix_exists(&prefixes[0]) {
            if user_paths::is_read_failure(&error) {
                return Err(error);
            }
            let SourceFiles { files, empty_folders, .. } = files_if_any(path)?;
            self.empty_folders.extend(empty_folders);
            prefixes = files.iter().filter(|file| is_idx(file)).map(|file| indexed::prefix_of(file)).collect();
            if prefixes.is_empty() {
                return Err(error);
            }
            if let Some(bin) = files.iter().find(|file| is_bin_without_idx(file)) {
                self.warnings.push(format!("{} has no .idx, and is left out; convert it again", bin.display()));
            }
        }
        self.imported_datasets.extend(prefixes.into_iter().map(|prefix| Prefix {
            prefix,
            split,
            category: category.clone(),
            ..Prefix::default()
        }));
        Ok(())
    }

    /// Keeps one entry for each file that is named more than once. A file that is named as validation data is thereby
    /// left out of training.
    fn remove_duplicates(&mut self) -> Result<()> {
        let workdir = self.shard_store.workdir;
        let count_before = self.inputs.len() + self.imported_datasets.len();
        let text_conflict = deduplicate(&mut self.inputs, |input| {
            FileUse::new(&workdir.join(&input.path), input.split, &input.category)
        })?;
        let indexed_conflict = deduplicate(&mut self.imported_datasets, |entry| {
            FileUse::new(&indexed::file_of(&entry.prefix, "idx"), entry.split, &entry.category)
        })?;
        if let Some(file) = text_conflict.or(indexed_conflict) {
            bail!("[data] gives {} two categories; narrow one of the entries", file.display());
        }
        let duplicates = count_before - self.inputs.len() - self.imported_datasets.len();
        if duplicates > 0 {
            self.notes.push(format!(
                "named more than once, and used only once: {}",
                text::pluralize(duplicates as u64, "file")
            ));
        }
        Ok(())
    }
}

/// Resolves the links in `path`, or returns it unchanged if it does not exist.
fn canonical_or_given(path: &Path) -> Result<PathBuf> {
    Ok(user_paths::read_with(path, Path::canonicalize)?.unwrap_or_else(|| path.to_owned()))
}

/// How one entry of the config uses a file.
struct FileUse {
    /// The path with its links resolved.
    file: PathBuf,
    split: Split,
    category: Option<String>,
}

impl FileUse {
    fn new(path: &Path, split: Split, category: &Option<String>) -> Result<Self> {
        Ok(Self { file: canonical_or_given(path)?, split, category: category.clone() })
    }
}

/// Keeps one item for each file. It prefers validation data, then an item with a category, and then the first item.
/// Returns a training file that was given two different categories, if there is one.
fn deduplicate<T>(items: &mut Vec<T>, use_of: impl Fn(&T) -> Result<FileUse>) -> Result<Option<PathBuf>> {
    let uses = items.iter().map(use_of).collect::<Result<Vec<_>>>()?;
    let mut by_preference: Vec<usize> = (0..uses.len()).collect();
    by_preference.sort_by_key(|&index| (uses[index].split == Split::Train, uses[index].category.is_none()));

    let mut kept_index: HashMap<&Path, usize> = HashMap::new();
    let mut conflict = None;
    for index in by_preference {
        let FileUse { file, category, .. } = &uses[index];
        let kept = &uses[*kept_index.entry(file).or_insert(index)];
        if conflict.is_none() && kept.split == Split::Train && category.is_some() && *category != kept.category {
            conflict = Some(file.clone());
        }
    }
    let kept: HashSet<usize> = kept_index.into_values().collect();
    let numbered = std::mem::take(items).into_iter().enumerate();
    *items = numbered.filter(|(index, _)| kept.contains(index)).map(|(_, item)| item).collect();
    Ok(conflict)
}

fn is_bin_without_idx(file: &Path) -> bool {
    file.extension().is_some_and(|extension| extension == "bin") && !file.with_extension("idx").exists()
}

fn is_idx(file: &Path) -> bool {
    file.extension().is_some_and(|extension| extension == "idx")
}

/// Like [`sources::files`], but a path that matches nothing is not an error. A failed read still is.
fn files_if_any(path: &Path) -> Result<SourceFiles> {
    match sources::files(path) {
        Err(error) if !user_paths::is_read_failure(&error) => Ok(SourceFiles::default()),
        result => result,
    }
}
