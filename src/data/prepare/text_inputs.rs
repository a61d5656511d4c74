//! Adds the files of text that an entry of `data.sources` or `data.validation` stands for to a [`DataPlan`].
//!
//! trainctl 0.1.0 trained on test and validation splits, and read fewer formats. An upgrade must not change a run's
//! data, so a source that it prepared keeps its choice of files, with a warning.

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};

use super::DataPlan;
use crate::data::manifest::{PreviousManifest, Split};
use crate::data::shards::{self, InputFile};
use crate::data::sources::{self, FileStamp, Rules, SourceFiles};
use crate::data::user_paths;

impl DataPlan<'_> {
    /// Adds the files of text that a file, folder or glob stands for.
    pub(super) fn add_text(&mut self, path: &Path, split: Split, category: &Option<String>) -> Result<()> {
        let mut found = self.find_text(path)?;
        if split == Split::Train {
            self.keep_splits_in_use(&mut found);
            found.remove_evaluation_splits();
            self.evaluation_splits.append(&mut found.evaluation_splits);
        }
        self.empty_folders.extend(found.empty_folders);
        if !found.left_out.is_empty() {
            let files = sources::describe(&found.left_out);
            self.warnings.push(format!("left out {files}; if that is data, name it with a glob"));
        }
        for file in found.files {
            ensure!(
                user_paths::metadata(&file)?.is_none_or(|found| found.is_file()),
                "{} is a pipe or a device, which cannot be read twice; save it as a file, or use `trainctl data \
                 tokenize`",
                file.display()
            );
            let stamp = FileStamp::of(&file)?;
            if stamp.size == 0 {
                self.warnings.push(format!("{} is empty; fetch it again, or remove it", file.display()));
            }
            let path = file.strip_prefix(self.shard_store.workdir).unwrap_or(&file).to_owned();
            self.inputs.push(InputFile { path, stamp, split, category: category.clone() });
        }
        Ok(())
    }

    fn find_text(&mut self, path: &Path) -> Result<SourceFiles> {
        if self.first_release_inputs.is_none() {
            let mut inputs = self.shard_store.inputs_of_first_release()?;
            // A file may have a record for each split. The later entry wins, and training is the one to preserve.
            inputs.sort_by_key(|input| input.split == Split::Train);
            let absolute = inputs.into_iter().map(|input| (self.shard_store.workdir.join(input.path), input.split));
            self.first_release_inputs = Some(absolute.collect::<HashMap<_, _>>());
        }
        if self.first_release_inputs.as_ref().is_some_and(|inputs| !inputs.is_empty())
            && let Some(found) = self.text_by_first_release_rules(path)?
            && found.files.iter().any(|file| self.split_in_first_release(file).is_some())
        {
            return Ok(found);
        }
        sources::data_files(path, Some(&self.data.output))
    }

    /// Returns what trainctl 0.1.0 would take from `path`, or `None` if that is nothing.
    pub(super) fn text_by_first_release_rules(&self, path: &Path) -> Result<Option<SourceFiles>> {
        match sources::data_files_by(path, Some(&self.data.output), Rules::FirstRelease) {
            Err(error) if user_paths::is_read_failure(&error) => Err(error),
            found => Ok(found.ok()),
        }
    }

    /// Whether trainctl 0.1.0 used this file in the same way. Its new record must then say so too.
    pub(super) fn is_from_first_release(&self, input: &InputFile) -> bool {
        self.split_in_first_release(&self.shard_store.workdir.join(&input.path)) == Some(input.split)
    }

    fn split_in_first_release(&self, file: &Path) -> Option<Split> {
        self.first_release_inputs.as_ref()?.get(file).copied()
    }

    /// Goes on training on the test and validation files that trainctl 0.1.0 prepared for training.
    fn keep_splits_in_use(&mut self, found: &mut SourceFiles) {
        let is_in_use = |file: &mut PathBuf| self.split_in_first_release(file) == Some(Split::Train);
        let in_use: Vec<PathBuf> = found.evaluation_splits.extract_if(.., is_in_use).collect();
        self.evaluation_splits_in_use.extend(in_use);
    }

    /// Fails if files would be skipped that the run may be training on. Only the records show which files trainctl
    /// 0.1.0 chose, so this cannot be ruled out while a shard of the previous manifest has lost its record.
    pub(super) fn check_splits_were_skipped_before(&self) -> Result<()> {
        if self.evaluation_splits.is_empty() {
            return Ok(());
        }
        let output = &self.data.output;
        let previous = PreviousManifest::read(output)?;
        let origins = self.shard_store.origins()?;
        let recorded: HashSet<_> = origins.iter().map(|origin| origin.prefix.file_name()).collect();
        let has_lost_its_record =
            |prefix: &PathBuf| shards::output_folder_of(prefix).is_some() && !recorded.contains(&prefix.file_name());
        let is_imported = |prefix: &&PathBuf| self.imported_datasets.iter().any(|entry| entry.prefix == **prefix);
        ensure!(
            previous.skipped_split_files >= self.evaluation_splits.len() as u64
                || !previous.prefixes.iter().filter(|prefix| !is_imported(prefix)).any(has_lost_its_record),
            "some records in {} are missing or damaged, so it is unknown whether the run trains on {}. Check the \
             mount. To train on that data, name it in data.sources; to leave it out, delete {}",
            shards::state_folder(output).display(),
            sources::describe(&self.evaluation_splits),
            output.join("manifest.json").display()
        );
        Ok(())
    }

    /// Warns about the test and validation files, except for those that another entry of the config names.
    pub(super) fn warn_about_evaluation_splits(&mut self) {
        let workdir = self.shard_store.workdir;
        let files_where = |is_wanted: fn(&&InputFile) -> bool| -> HashSet<PathBuf> {
            self.inputs.iter().filter(is_wanted).map(|input| workdir.join(&input.path)).collect()
        };
        let (named, validation) = (files_where(|_| true), files_where(|input| input.split == Split::Valid));
        self.evaluation_splits.retain(|file| !named.contains(file));
        self.evaluation_splits_in_use.retain(|file| !validation.contains(file));
        if !self.evaluation_splits.is_empty() {
            self.warnings.push(format!(
                "left out {}, as test or validation data; to use that, name it in data.validation or data.sources",
                sources::describe(&self.evaluation_splits)
            ));
        }
        if !self.evaluation_splits_in_use.is_empty() {
            self.warnings.push(format!(
                "the training data includes test or validation data: {}. It is kept, because it was prepared that \
                 way before; to leave it out, name only the training files in data.sources",
                sources::describe(&self.evaluation_splits_in_use)
            ));
        }
    }
}
