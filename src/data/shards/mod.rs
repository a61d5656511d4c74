//! Stores the datasets that `prepare` writes, and the records that say which input files are already tokenized.
//!
//! A group of input files is tokenized together, into one shard for each category. A shard's name contains the digest
//! of its bytes, so no shard is ever replaced by different data. A running job therefore keeps reading what it was
//! given, and Megatron's index caches, which are keyed by name, stay valid.

mod publish;

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::convert::{Conversion, Oddities};
use super::indexed::{self, Dataset};
use super::manifest::Split;
use super::sources::FileStamp;
use super::{source_rows, user_paths};
use crate::sys::format;
pub use publish::SubsetShard;

const FORMAT: u32 = 1;
/// The folder of `data.output` that holds the shards.
const SHARDS: &str = "shards";
/// More input files than this are combined into about this many groups. Each prefix slows Megatron's start, and one
/// command-line argument can hold only about a thousand prefixes.
const TARGET_GROUPS: usize = 64;

/// One file of text to tokenize. It is stored in records, and hashed for their names.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct InputFile {
    /// Relative to `workdir` if the file is inside it, so that the project can be moved.
    pub path: PathBuf,
    pub stamp: FileStamp,
    pub split: Split,
    /// The category that the config gives to the whole file.
    pub category: Option<String>,
}

impl InputFile {
    /// Whether the file is known to be as it was when it was tokenized. One that cannot be read is not.
    pub fn is_unchanged(&self, workdir: &Path) -> bool {
        FileStamp::of(&workdir.join(&self.path)).is_ok_and(|now| now == self.stamp)
    }
}

/// The stored proof that a group of files has been tokenized, in `.trainctl/done/`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct GroupRecord {
    format: u32,
    /// The digest of the tokenizer and the options that were used.
    #[serde(rename = "method")]
    tokenized_with: String,
    pub inputs: Vec<InputFile>,
    pub shards: Vec<Shard>,
    pub skipped_rows: u64,
    /// The file, line and fault of the first row that was skipped.
    pub first_skipped: Option<String>,
    /// A record from trainctl 0.1.0 has none.
    pub oddities: Option<Oddities>,
    /// Whether trainctl 0.1.0 first chose these files. That version's own records lack the field.
    #[serde(default = "default_true")]
    is_from_first_release: bool,
}

fn default_true() -> bool {
    true
}

/// One dataset in the `shards/` folder.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Shard {
    pub name: String,
    pub category: Option<String>,
    /// The sizes of its `.bin` and `.idx` files, in bytes.
    sizes: [u64; 2],
}

/// What one record says about where a shard's documents came from.
pub struct ShardOrigin {
    pub prefix: PathBuf,
    pub category: Option<String>,
    pub inputs: Arc<[InputFile]>,
    /// The file that gives each document's input and row. A shard from trainctl 0.1.0 has none at this path.
    pub rows_file: PathBuf,
}

impl ShardOrigin {
    /// Finds the record that has the source rows of `dataset`, and opens them.
    ///
    /// A shard has several records if a file was moved or edited, and then gave the same tokens again. The record whose
    /// files are unchanged has the rows that hold today.
    pub fn rows_of<'a>(
        origins: &'a [Self],
        dataset: &Dataset,
        is_unchanged: impl Fn(&InputFile) -> bool,
    ) -> Result<Option<(&'a Self, source_rows::Reader)>> {
        let mut records: Vec<&Self> = origins.iter().filter(|origin| origin.prefix == dataset.prefix).collect();
        records.sort_by_cached_key(|record| !record.inputs.iter().all(&is_unchanged));
        for record in records {
            if let Some(rows) = source_rows::Reader::open(&record.rows_file, dataset.documents)? {
                return Ok(Some((record, rows)));
            }
        }
        Ok(None)
    }
}

/// Input files that are tokenized together.
pub enum Group {
    Done(GroupRecord),
    Pending(Vec<InputFile>),
}

impl Group {
    pub fn inputs(&self) -> &[InputFile] {
        match self {
            Self::Done(GroupRecord { inputs, .. }) | Self::Pending(inputs) => inputs,
        }
    }
}

/// The shards and records in `data.output`, as seen with one tokenizer and set of options.
pub struct ShardStore<'a> {
    pub output: &'a Path,
    pub workdir: &'a Path,
    /// The digest of the tokenizer and the options. It is empty if there is no text or the tokenizer cannot be read.
    pub options_digest: String,
}

/// Returns the folder in which `prepare` keeps its records, locks and unfinished work.
pub fn state_folder(output: &Path) -> PathBuf {
    output.join(".trainctl")
}

/// Returns the `data.output` that `prefix` belongs to, if its path is like that of a shard.
pub fn output_folder_of(prefix: &Path) -> Option<&Path> {
    prefix.parent().filter(|folder| folder.ends_with(SHARDS))?.parent()
}

impl ShardStore<'_> {
    pub fn prefix(&self, shard: &Shard) -> PathBuf {
        self.output.join(SHARDS).join(&shard.name)
    }

    fn records_folder(&self) -> PathBuf {
        state_folder(self.output).join("done")
    }

    fn record_path(&self, key: &str) -> PathBuf {
        self.records_folder().join(format!("{key}.json"))
    }

    fn rows_folder(&self) -> PathBuf {
        state_folder(self.output).join("rows")
    }

    /// The file with the rows of the shard at `position` in a record. It is named after the record and not the shard,
    /// because different files can give the same shard.
    fn rows_file(&self, record_path: &Path, position: usize) -> PathBuf {
        self.rows_folder().join(format!("{}-{position}", record_path.file_stem().unwrap_or_default().display()))
    }

    /// Reads every record, with its path. A record that cannot be parsed is skipped.
    fn records(&self) -> Result<Vec<(PathBuf, GroupRecord)>> {
        let mut records = Vec::new();
        let folder = self.records_folder();
        for name in user_paths::visible_names(&folder)?.unwrap_or_default() {
            let path = folder.join(name);
            if let Some(record) = read_record(&path)? {
                records.push((path, record));
            }
        }
        // The largest group comes first. Ties are broken by path, so that every machine sees the same order.
        records.sort_by(|(a_path, a), (b_path, b)| b.inputs.len().cmp(&a.inputs.len()).then(a_path.cmp(b_path)));
        Ok(records)
    }

    /// Returns every input file that has a record, whatever tokenizer and options were used.
    pub fn recorded_inputs(&self) -> Result<Vec<InputFile>> {
        Ok(self.records()?.into_iter().flat_map(|(_, record)| record.inputs).collect())
    }

    /// Returns the input files that trainctl 0.1.0 tokenized, which chose other files from a folder than this version.
    pub fn inputs_of_first_release(&self) -> Result<Vec<InputFile>> {
        let records = self.records()?.into_iter().filter(|(_, record)| record.is_from_first_release);
        Ok(records.flat_map(|(_, record)| record.inputs).collect())
    }

    /// Returns the origin of every shard that has a record, once for each of its records.
    pub fn origins(&self) -> Result<Vec<ShardOrigin>> {
        let mut origins = Vec::new();
        for (path, record) in self.records()? {
            let inputs: Arc<[InputFile]> = record.inputs.into();
            origins.extend(record.shards.iter().enumerate().map(|(position, shard)| ShardOrigin {
                prefix: self.prefix(shard),
                category: shard.category.clone(),
                inputs: inputs.clone(),
                rows_file: self.rows_file(&path, position),
            }));
        }
        Ok(origins)
    }

    /// Whether both files of each shard exist and have the recorded sizes.
    pub fn are_complete(&self, shards: &[Shard]) -> Result<bool> {
        for shard in shards {
            let [bin, idx] = indexed::files_of(&self.prefix(shard));
            if [user_paths::size(&bin)?, user_paths::size(&idx)?] != shard.sizes.map(Some) {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Divides `inputs` into finished and pending groups, in the order of `inputs`.
    ///
    /// Finishing some groups never changes the others. An interrupted `prepare` therefore ends with the same shards as
    /// an uninterrupted one, and machines that share the work agree on the groups.
    pub fn groups(&self, inputs: &[InputFile]) -> Result<Vec<Group>> {
        let mut pending: HashSet<&InputFile> = inputs.iter().collect();
        let mut groups = Vec::new();
        for (_, record) in self.records()? {
            let is_current = record.tokenized_with == self.options_digest
                && record.inputs.iter().all(|input| pending.contains(input));
            if is_current && self.are_complete(&record.shards)? {
                for input in &record.inputs {
                    pending.remove(input);
                }
                groups.push(Group::Done(record));
            }
        }
        groups.extend(group_pending(inputs, &pending));
        let positions: HashMap<&InputFile, usize> = inputs.iter().zip(0..).collect();
        groups.sort_by_cached_key(|group| group.inputs().first().and_then(|first| positions.get(first)).copied());
        Ok(groups)
    }

    /// Describes how to tokenize one group. The category column is not read for validation data, or for files that have
    /// a category from the config.
    pub fn conversion(&self, inputs: &[InputFile], text_column: &str, category_column: Option<&String>) -> Conversion {
        let reads_category = inputs.iter().all(|input| input.split == Split::Train && input.category.is_none());
        Conversion {
            files: inputs.iter().map(|input| self.workdir.join(&input.path)).collect(),
            text_columns: vec![text_column.to_owned()],
            category_column: if reads_category { category_column.cloned() } else { None },
        }
    }

    /// Returns the files of the shards whose prefixes are not in `in_use`, and the records that name those shards,
    /// with their rows. A file that no record names is never returned.
    pub fn unused_files(&self, in_use: &HashSet<PathBuf>) -> Result<Vec<PathBuf>> {
        let mut unused = Vec::new();
        for (record_path, record) in self.records()? {
            let mut has_unused_shard = false;
            for shard in &record.shards {
                let prefix = self.prefix(shard);
                // A name with a slash could lead out of the `shards/` folder.
                if shard.name.contains('/') || in_use.contains(&prefix) {
                    continue;
                }
                has_unused_shard = true;
                for file in indexed::files_of(&prefix) {
                    if user_paths::exists(&file)? {
                        unused.push(file);
                    }
                }
            }
            if has_unused_shard {
                for file in (0..record.shards.len()).map(|position| self.rows_file(&record_path, position)) {
                    if user_paths::exists(&file)? {
                        unused.push(file);
                    }
                }
                unused.push(record_path);
            }
        }
        let mut seen = HashSet::new();
        unused.retain(|path| seen.insert(path.clone()));
        Ok(unused)
    }
}

/// Returns `None` if the record is missing or cannot be parsed.
fn read_record(path: &Path) -> Result<Option<GroupRecord>> {
    let Some(bytes) = user_paths::read_text_file(path)? else { return Ok(None) };
    format::refuse_newer(path, &bytes, FORMAT)?;
    Ok(serde_json::from_slice(&bytes).ok())
}

/// Groups the `pending` files among `inputs`. A group ends where the split or the category changes, and a group of
/// training data also ends when it has its share of all the bytes.
fn group_pending(inputs: &[InputFile], pending: &HashSet<&InputFile>) -> Vec<Group> {
    let total_bytes: u64 = inputs.iter().map(|input| input.stamp.size).sum();
    let target_bytes = if inputs.len() > TARGET_GROUPS { total_bytes / TARGET_GROUPS as u64 } else { 0 };
    let mut groups = Vec::new();
    let mut current = Vec::new();
    let mut current_bytes = 0;
    for (index, input) in inputs.iter().enumerate() {
        if pending.contains(input) {
            current.push(input.clone());
            current_bytes += input.stamp.size;
        }
        let next_is_alike =
            inputs.get(index + 1).is_some_and(|next| next.split == input.split && next.category == input.category);
        let is_full = input.split == Split::Train && current_bytes >= target_bytes;
        if !current.is_empty() && (is_full || !next_is_alike) {
            groups.push(Group::Pending(std::mem::take(&mut current)));
            current_bytes = 0;
        }
    }
    groups
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;
    use crate::data::convert::Converted;

    #[test]
    fn many_files_make_few_groups_which_stay_the_same_as_some_get_done() {
        let dir = tempfile::TempDir::new().unwrap();
        let input = |number: usize| {
            let path = dir.path().join(format!("{number:04}"));
            fs::write(&path, vec![0; number % 50]).unwrap();
            let category = (number > 700).then(|| "math".to_owned());
            InputFile {
                stamp: FileStamp::of(&path).unwrap(),
                path,
                split: if number < 990 { Split::Train } else { Split::Valid },
                category,
            }
        };
        let inputs: Vec<InputFile> = (0..1000).map(input).collect();
        let store = ShardStore { output: dir.path(), workdir: dir.path(), options_digest: String::new() };
        let groups = || store.groups(&inputs).unwrap().iter().map(|group| group.inputs().to_vec()).collect::<Vec<_>>();
        let planned = groups();
        assert!((50..=TARGET_GROUPS + 2).contains(&planned.len()) && planned.concat() == inputs);
        assert_eq!(planned.last().unwrap().len(), 10);
        for group in planned.iter().rev().step_by(3) {
            let nothing = Converted::default();
            store.publish(group, nothing, false).unwrap();
            assert!(groups() == planned);
        }
    }
}
