//! The datasets that `prepare` makes, and the records by which it knows what is done.
//!
//! A group of files is converted as one, into a shard for each category. A shard is named after its own bytes, so none
//! is ever replaced: a live run keeps reading what it was given, and Megatron's caches, which go by name, stay right.

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use super::convert::{Conversion, Converted};
use super::manifest::Split;
use super::sources::Stamp;
use super::{indexed, user_paths};
use crate::sys::{files, format};

const FORMAT: u32 = 1;
/// Megatron's start takes longer with each prefix, and an argument can hold only about a thousand.
const MOST_GROUPS: usize = 64;

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Input {
    /// From `workdir` if it lies there, so that the project can be moved.
    pub path: PathBuf,
    pub stamp: Stamp,
    pub split: Split,
    /// Given in the config, for the whole file.
    pub category: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Record {
    format: u32,
    /// Stands for the tokenizer and the options.
    method: String,
    pub inputs: Vec<Input>,
    pub shards: Vec<Shard>,
    pub skipped_rows: u64,
    pub first_skipped: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Shard {
    pub name: String,
    pub category: Option<String>,
    sizes: [u64; 2],
}

pub enum Group {
    Done(Record),
    ToDo(Vec<Input>),
}

impl Group {
    pub fn inputs(&self) -> &[Input] {
        match self {
            Self::Done(Record { inputs, .. }) | Self::ToDo(inputs) => inputs,
        }
    }
}

/// `data.output`, for one tokenizer and set of options.
pub struct Shelf<'a> {
    pub output: &'a Path,
    pub workdir: &'a Path,
    pub method: String,
}

pub fn own_folder(output: &Path) -> PathBuf {
    output.join(".trainctl")
}

impl Shelf<'_> {
    pub fn prefix(&self, shard: &Shard) -> PathBuf {
        self.output.join("shards").join(&shard.name)
    }

    fn records(&self) -> Result<Vec<(PathBuf, Record)>> {
        let mut records = Vec::new();
        let done = own_folder(self.output).join("done");
        for path in user_paths::names(&done)?.into_iter().flatten().map(|name| done.join(name)) {
            let Some(bytes) = user_paths::text_bytes(&path)? else { continue };
            format::refuse_newer(&path, &bytes, FORMAT)?;
            records.extend(serde_json::from_slice::<Record>(&bytes).ok().map(|record| (path, record)));
        }
        // The largest first, and otherwise the same on every machine.
        records.sort_by(|(a_path, a), (b_path, b)| b.inputs.len().cmp(&a.inputs.len()).then(a_path.cmp(b_path)));
        Ok(records)
    }

    /// Every source file that has been converted, in whatever way.
    pub fn earlier_inputs(&self) -> Result<Vec<Input>> {
        Ok(self.records()?.into_iter().flat_map(|(_, record)| record.inputs).collect())
    }

    fn are_whole(&self, shards: &[Shard]) -> Result<bool> {
        for shard in shards {
            let [bin, idx] = indexed::files_of(&self.prefix(shard));
            if [user_paths::size(&bin)?, user_paths::size(&idx)?] != shard.sizes.map(Some) {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// In the order of `inputs`. Finishing some groups changes none of the others, so a killed run ends as a whole one
    /// does, and machines that share the work agree on it.
    pub fn groups(&self, inputs: &[Input]) -> Result<Vec<Group>> {
        let mut left: HashSet<&Input> = inputs.iter().collect();
        let mut groups = Vec::new();
        for (_, record) in self.records()? {
            let is_current = record.method == self.method && record.inputs.iter().all(|input| left.contains(input));
            if is_current && self.are_whole(&record.shards)? {
                record.inputs.iter().for_each(|input| _ = left.remove(input));
                groups.push(Group::Done(record));
            }
        }
        let total: u64 = inputs.iter().map(|input| input.stamp.size).sum();
        let enough = if inputs.len() > MOST_GROUPS { total / MOST_GROUPS as u64 } else { 0 };
        let (mut open, mut bytes) = (Vec::new(), 0);
        for (index, input) in inputs.iter().enumerate() {
            if left.contains(input) {
                open.push(input.clone());
                bytes += input.stamp.size;
            }
            let is_alike = inputs
                .get(index + 1)
                .is_some_and(|next| (next.split, &next.category) == (input.split, &input.category));
            if !open.is_empty() && (!is_alike || bytes >= enough && input.split == Split::Train) {
                groups.push(Group::ToDo(std::mem::take(&mut open)));
                bytes = 0;
            }
        }
        let places: HashMap<&Input, usize> = inputs.iter().zip(0..).collect();
        groups.sort_by_cached_key(|group| group.inputs().first().and_then(|first| places.get(first)).copied());
        Ok(groups)
    }

    pub fn job(&self, inputs: &[Input], text_column: &str, category_column: Option<&String>) -> Conversion {
        let by_column = inputs.iter().all(|input| input.split == Split::Train && input.category.is_none());
        Conversion {
            files: inputs.iter().map(|input| self.workdir.join(&input.path)).collect(),
            text_columns: vec![text_column.to_owned()],
            category_column: category_column.filter(|_| by_column).cloned(),
        }
    }

    /// The record comes last, so what a crash leaves is only done again.
    pub fn publish(&self, inputs: &[Input], converted: Converted) -> Result<()> {
        for input in inputs {
            let path = self.workdir.join(&input.path);
            ensure!(
                Stamp::of(&path)? == input.stamp,
                "{} changed while it was read; run this again once it is whole",
                path.display()
            );
        }
        let unwritable = || format!("cannot write to {}", self.output.display());
        let done = own_folder(self.output).join("done");
        files::create_dir_all(&done)
            .and(files::create_dir_all(&self.output.join("shards")))
            .with_context(unwritable)?;
        let mut shards = Vec::new();
        for (output, written) in converted.outputs.into_iter().filter(|(_, written)| written.tokens > 0) {
            let category = output.category.or(inputs[0].category.clone());
            let label = if inputs[0].split == Split::Valid { "valid" } else { category.as_deref().unwrap_or("train") };
            let label: String = label
                .chars()
                .map(|letter| if letter.is_ascii_alphanumeric() { letter } else { '_' })
                .take(24)
                .collect();
            let name = format!("{label}-{}_text_document", written.digest.clone().unwrap_or_default());
            let shard = Shard { name, category, sizes: written.sizes };
            if !self.are_whole(std::slice::from_ref(&shard))? {
                written.publish(&self.prefix(&shard)).with_context(unwritable)?;
            }
            shards.push(shard);
        }
        let Converted { skipped_rows, first_skipped, .. } = converted;
        let record = Record {
            format: FORMAT,
            method: self.method.clone(),
            inputs: inputs.to_vec(),
            shards,
            skipped_rows,
            first_skipped,
        };
        let path = done.join(format!("{}.json", super::digest(&(&self.method, inputs))));
        files::replace_durably(&path, &serde_json::to_vec(&record)?, files::READABLE).with_context(unwritable)
    }

    /// The records and the shards' files that none of `in_use` needs. Only what a record names is among them.
    pub fn leftovers(&self, in_use: &HashSet<PathBuf>) -> Result<Vec<PathBuf>> {
        let mut leftovers = Vec::new();
        for (path, record) in self.records()? {
            let is_a_name = |shard: &&Shard| !shard.name.contains('/');
            let unused = record
                .shards
                .iter()
                .filter(is_a_name)
                .map(|shard| self.prefix(shard))
                .filter(|prefix| !in_use.contains(prefix));
            let files: Vec<PathBuf> = unused.flat_map(|prefix| indexed::files_of(&prefix)).collect();
            let record = (!files.is_empty()).then_some(path);
            for file in files {
                leftovers.extend(user_paths::exists(&file)?.then_some(file));
            }
            leftovers.extend(record);
        }
        let mut seen = HashSet::new();
        leftovers.retain(|path| seen.insert(path.clone()));
        Ok(leftovers)
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn many_files_make_few_groups_which_stay_the_same_as_some_get_done() {
        let dir = tempfile::TempDir::new().unwrap();
        let input = |number: usize| {
            let path = dir.path().join(format!("{number:04}"));
            fs::write(&path, vec![0; number % 50]).unwrap();
            let category = (number > 700).then(|| "math".to_owned());
            Input {
                stamp: Stamp::of(&path).unwrap(),
                path,
                split: if number < 990 { Split::Train } else { Split::Valid },
                category,
            }
        };
        let inputs: Vec<Input> = (0..1000).map(input).collect();
        let shelf = Shelf { output: dir.path(), workdir: dir.path(), method: String::new() };
        let groups = || shelf.groups(&inputs).unwrap().iter().map(|group| group.inputs().to_vec()).collect::<Vec<_>>();
        let planned = groups();
        assert!((50..=MOST_GROUPS + 2).contains(&planned.len()) && planned.concat() == inputs);
        assert_eq!(planned.last().unwrap().len(), 10);
        for group in planned.iter().rev().step_by(3) {
            let nothing = Converted { outputs: Default::default(), skipped_rows: 0, first_skipped: None };
            shelf.publish(group, nothing).unwrap();
            assert!(groups() == planned);
        }
    }
}
