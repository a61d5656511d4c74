//! What `[data]` stands for on the disk now. It writes nothing, and finds every fault in one pass.

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow};

use crate::config::{Config, Data};
use crate::data::manifest::{self, Prefix, Split};
use crate::data::shards::{Input, Shelf};
use crate::data::sources::{self, Stamp};
use crate::data::{Tokenizer, digest, indexed};
use crate::text;

/// Raise it when the same text would get other ids.
const METHOD: u32 = 1;

pub struct Plan<'a> {
    pub data: &'a Data,
    pub shelf: Shelf<'a>,
    pub inputs: Vec<Input>,
    /// Data that was indexed elsewhere, with the token counts that its list claims.
    pub indexed: Vec<Prefix>,
    pub problems: Vec<String>,
    pub warnings: Vec<String>,
    /// What was made of another tool's lists.
    pub understood: Vec<String>,
}

impl<'a> Plan<'a> {
    /// A path for which `is_to_come` holds is passed over while it is missing.
    pub fn of(config: &'a Config, data: &'a Data, is_to_come: &dyn Fn(&Path) -> bool) -> Self {
        let shelf = Shelf { output: &data.output, workdir: &config.workdir, method: String::new() };
        let (inputs, indexed, problems, warnings, understood) = Default::default();
        let mut plan = Self { data, shelf, inputs, indexed, problems, warnings, understood };
        let mut problems = Vec::new();
        let mut attempt = |path: &Path, done: Result<()>| problems.extend(done.err().filter(|_| !is_to_come(path)));

        for source in &data.sources {
            attempt(&source.path, plan.add_raw(&source.path, Split::Train, &source.category));
        }
        for source in &data.prefixes {
            attempt(&source.path, plan.add_indexed(&source.path, Split::Train, &source.category));
        }
        for path in &data.validation {
            let is_indexed = indexed::files_of(&indexed::prefix_of(path)).iter().any(|file| file.is_file())
                || holds_only_indexed(path);
            let added = if is_indexed {
                plan.add_indexed(path, Split::Valid, &None)
            } else {
                plan.add_raw(path, Split::Valid, &None)
            };
            let looks_indexed = !path.exists() && path.extension().is_none();
            attempt(path, added.or_else(|error| if looks_indexed { indexed::find_prefix(path) } else { Err(error) }));
        }
        let given: Vec<PathBuf> =
            plan.indexed.iter().filter(|entry| entry.category.is_some()).map(|entry| entry.prefix.clone()).collect();
        for (path, adds) in
            data.manifest.iter().map(|path| (path, true)).chain(data.category_stats.iter().map(|path| (path, false)))
        {
            attempt(path, plan.take_in_list(config, path, adds, &given).with_context(|| path.display().to_string()));
        }
        match &data.tokenizer {
            Some(path) if !plan.inputs.is_empty() => {
                let options = (METHOD, &data.text_column, &data.category_column, data.append_eod, &data.eod_token);
                let method = |tokenizer| digest(&(tokenizer, options, data.add_special_tokens, data.skip_bad_rows));
                attempt(path, Tokenizer::digest(path).map(|tokenizer| plan.shelf.method = method(tokenizer)));
            }
            None if !plan.inputs.is_empty() => {
                problems.push(anyhow!("data.validation is not indexed, so it needs data.tokenizer"))
            }
            _ => {}
        }
        if !plan.is_in_the_users_folder() {
            problems.extend(manifest::check_that_none_is_the_users(&data.output).err());
        }
        plan.problems = problems.iter().map(|problem| format!("{problem:#}")).collect();
        plan.hold_out();
        plan
    }

    /// Then their manifest serves, and none is written.
    pub fn is_in_the_users_folder(&self) -> bool {
        let folder = self.data.manifest.as_deref().and_then(Path::parent).and_then(|folder| folder.canonicalize().ok());
        folder.as_ref() == Some(&self.data.output)
    }

    fn add_raw(&mut self, path: &Path, split: Split, category: &Option<String>) -> Result<()> {
        let (files, left_out) = sources::data_files(path, Some(&self.data.output))?;
        if let Some(file) = left_out.first() {
            let count = text::count(left_out.len() as u64, "file");
            self.warnings
                .push(format!("{count} left out, such as {}; a glob takes them, if they are data", file.display()));
        }
        for file in files {
            let (stamp, category) = (Stamp::of(&file)?, category.clone());
            if stamp.size == 0 {
                self.warnings.push(format!("{} is empty; fetch it again, or remove it", file.display()));
            }
            let path = file.strip_prefix(self.shelf.workdir).unwrap_or(&file).to_owned();
            self.inputs.push(Input { path, stamp, split, category });
        }
        Ok(())
    }

    /// A prefix, either of its files, a folder of them, or a glob.
    fn add_indexed(&mut self, path: &Path, split: Split, category: &Option<String>) -> Result<()> {
        let mut prefixes = vec![indexed::prefix_of(path)];
        if let Err(error) = indexed::find_prefix(&prefixes[0]) {
            let files = sources::files(path, None).unwrap_or_default();
            prefixes = files.iter().filter(|file| is_idx(file)).map(|file| indexed::prefix_of(file)).collect();
            if prefixes.is_empty() {
                return Err(error);
            }
            let is_alone = |file: &&PathBuf| {
                file.extension().is_some_and(|it| it == "bin") && !file.with_extension("idx").exists()
            };
            let warning = |bin: &PathBuf| format!("{} has no .idx, and is left out; convert it again", bin.display());
            self.warnings.extend(files.iter().find(is_alone).map(warning));
        }
        self.indexed.extend(prefixes.into_iter().map(|prefix| Prefix {
            prefix,
            split,
            category: category.clone(),
            ..Prefix::default()
        }));
        Ok(())
    }

    /// What is named twice counts once, and as validation data if it is that.
    fn hold_out(&mut self) {
        let real = |path: &Path| path.canonicalize().unwrap_or_else(|_| path.to_owned());
        let workdir = self.shelf.workdir;
        let before = self.inputs.len() + self.indexed.len();
        let clash = keep_once(&mut self.inputs, |input| {
            (real(&workdir.join(&input.path)), input.split, input.category.clone())
        })
        .or(keep_once(&mut self.indexed, |entry| {
            (real(&indexed::file_of(&entry.prefix, "idx")), entry.split, entry.category.clone())
        }));
        self.problems.extend(
            clash.map(|file| format!("[data] gives {} two categories; narrow one of the entries", file.display())),
        );
        let twice = before - self.inputs.len() - self.indexed.len();
        self.understood
            .extend((twice > 0).then(|| format!("named twice, and used once: {}", text::count(twice as u64, "file"))));
    }
}

/// `facts` gives an item's file, split and category. Returns a file that has two categories, if there is one.
fn keep_once<T>(items: &mut Vec<T>, facts: impl Fn(&T) -> (PathBuf, Split, Option<String>)) -> Option<PathBuf> {
    let mut by_right: Vec<_> = items.iter().map(facts).zip(0_usize..).collect();
    by_right.sort_by_key(|((_, split, category), _)| (*split == Split::Train, category.is_none()));
    let (mut first, mut clash) = (HashMap::new(), None);
    for ((file, split, category), index) in by_right {
        let (_, own_split, own) = first.entry(file.clone()).or_insert((index, split, category.clone()));
        clash = clash.or((*own_split == Split::Train && category.is_some() && category != *own).then_some(file));
    }
    let kept: HashSet<usize> = first.into_values().map(|(index, ..)| index).collect();
    let mut indices = 0..;
    items.retain(|_| indices.next().is_some_and(|index| kept.contains(&index)));
    clash
}

fn is_idx(file: &Path) -> bool {
    file.extension().is_some_and(|extension| extension == "idx")
}

fn holds_only_indexed(path: &Path) -> bool {
    sources::data_files(path, None).is_err()
        && sources::files(path, None).is_ok_and(|files| files.iter().any(|file| is_idx(file)))
}
