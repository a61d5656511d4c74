//! What `[data]` stands for on the disk now. It writes nothing, and finds every fault in one pass.

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail};

use crate::config::{Config, DataConfig};
use crate::data::manifest::{self, Prefix, Split};
use crate::data::shards::{Input, Shelf};
use crate::data::sources::{self, Found, Stamp};
use crate::data::{Tokenizer, digest, indexed, user_paths};
use crate::sys::reading::Unknown;
use crate::text;

/// Raise it when the same text would get other ids.
const METHOD: u32 = 1;

pub struct DataPlan<'a> {
    pub data: &'a DataConfig,
    pub shelf: Shelf<'a>,
    pub inputs: Vec<Input>,
    /// Data that was indexed elsewhere, with the token counts that its list claims.
    pub indexed: Vec<Prefix>,
    pub problems: Vec<anyhow::Error>,
    pub warnings: Vec<String>,
    /// What was made of another tool's lists.
    pub understood: Vec<String>,
    /// `data.output` holds the user's own manifest. Then that serves, and none is written.
    pub(super) is_in_the_users_folder: bool,
    empty_folders: Vec<PathBuf>,
}

impl<'a> DataPlan<'a> {
    /// A path for which `is_to_come` holds is passed over while it is missing.
    pub fn of(config: &'a Config, data: &'a DataConfig, is_to_come: &dyn Fn(&Path) -> bool) -> Self {
        let shelf = Shelf { output: &data.output, workdir: &config.workdir, method: String::new() };
        let (inputs, indexed, problems, warnings, understood, is_in_the_users_folder, empty_folders) =
            Default::default();
        let mut plan = Self {
            data,
            shelf,
            inputs,
            indexed,
            problems,
            warnings,
            understood,
            is_in_the_users_folder,
            empty_folders,
        };
        let mut problems = Vec::new();
        let mut attempt = |path: &Path, done: Result<()>| problems.extend(done.err().filter(|_| !is_to_come(path)));

        for source in &data.sources {
            attempt(&source.path, plan.add_raw(&source.path, Split::Train, &source.category));
        }
        for source in &data.prefixes {
            attempt(&source.path, plan.add_indexed(&source.path, Split::Train, &source.category));
        }
        for path in &data.validation {
            attempt(path, plan.add_validation(path));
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
        problems.extend(plan.look_at_the_output().err());
        problems.extend(plan.doubt_empty_folders().and_then(|()| plan.doubt_empty_files()).err());
        problems.extend(plan.hold_out().err());
        plan.problems = problems;
        plan
    }

    /// Each file that the data is made of.
    pub fn files(&self) -> impl Iterator<Item = PathBuf> {
        let indexed = self.indexed.iter().map(|entry| indexed::file_of(&entry.prefix, "idx"));
        self.inputs.iter().map(|input| self.shelf.workdir.join(&input.path)).chain(indexed)
    }

    fn look_at_the_output(&mut self) -> Result<()> {
        let folder = self.data.manifest.as_deref().and_then(Path::parent).map(real).transpose()?;
        self.is_in_the_users_folder = folder.as_ref() == Some(&self.data.output);
        if self.is_in_the_users_folder { Ok(()) } else { manifest::check_that_none_is_the_users(&self.data.output) }
    }

    /// A file system in trouble may list nothing, and give no error. The files that were there before are the witness.
    fn doubt_empty_folders(&mut self) -> Result<()> {
        self.empty_folders.retain(|folder| !user_paths::real(folder).starts_with(&self.data.output));
        let Some(first) = self.empty_folders.first() else { return Ok(()) };
        self.warnings.push(format!("{} is empty; fill it, mount it, or remove it", first.display()));
        let sources = self.shelf.earlier_inputs()?.into_iter().map(|input| self.shelf.workdir.join(input.path));
        for file in sources.chain(manifest::earlier_prefixes(&self.data.output)?) {
            let is_shown = |below: &Path| !below.as_os_str().as_encoded_bytes().starts_with(b".");
            let holder = self.empty_folders.iter().find(|folder| file.strip_prefix(folder).is_ok_and(is_shown));
            if let Some(folder) = holder
                && user_paths::exists(&file)?
            {
                let why = format!("it is listed as empty, and holds {}", file.display());
                bail!(Unknown::implausible(&user_paths::real(folder), &why));
            }
        }
        Ok(())
    }

    /// It may also give a file no size.
    fn doubt_empty_files(&self) -> Result<()> {
        let empty: HashMap<&PathBuf, &Stamp> =
            self.inputs.iter().filter(|input| input.stamp.size == 0).map(|input| (&input.path, &input.stamp)).collect();
        let earlier = if empty.is_empty() { Vec::new() } else { self.shelf.earlier_inputs()? };
        let is_contradicted = |input: &&Input| empty.get(&input.path).is_some_and(|now| now.contradicts(&input.stamp));
        let Some(input) = earlier.iter().find(is_contradicted) else { return Ok(()) };
        let why = "it shows as empty, though it was not and has not changed; check its mount";
        bail!(Unknown::implausible(&user_paths::real(&self.shelf.workdir.join(&input.path)), why))
    }

    /// Text, or data that is indexed already.
    fn add_validation(&mut self, path: &Path) -> Result<()> {
        let [bin, idx] = indexed::files_of(&indexed::prefix_of(path));
        if user_paths::is_file(&bin)? || user_paths::is_file(&idx)? {
            return self.add_indexed(path, Split::Valid, &None);
        }
        match self.add_raw(path, Split::Valid, &None) {
            Err(error) if user_paths::has_failed(&error) => Err(error),
            Err(_) if files_if_any(path)?.files.iter().any(|file| is_idx(file)) => {
                self.add_indexed(path, Split::Valid, &None)
            }
            Err(error) if path.extension().is_none() && !user_paths::exists(path)? => {
                indexed::find_prefix(path).and(Err(error))
            }
            added => added,
        }
    }

    fn add_raw(&mut self, path: &Path, split: Split, category: &Option<String>) -> Result<()> {
        let Found { files, left_out, empty_folders } = sources::data_files(path, Some(&self.data.output))?;
        self.empty_folders.extend(empty_folders);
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
            if user_paths::has_failed(&error) {
                return Err(error);
            }
            let Found { files, empty_folders, .. } = files_if_any(path)?;
            self.empty_folders.extend(empty_folders);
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
    fn hold_out(&mut self) -> Result<()> {
        let workdir = self.shelf.workdir;
        let before = self.inputs.len() + self.indexed.len();
        let of_text = keep_once(&mut self.inputs, |input| {
            Ok((real(&workdir.join(&input.path))?, input.split, input.category.clone()))
        })?;
        let of_indexed = keep_once(&mut self.indexed, |entry| {
            Ok((real(&indexed::file_of(&entry.prefix, "idx"))?, entry.split, entry.category.clone()))
        })?;
        if let Some(file) = of_text.or(of_indexed) {
            bail!("[data] gives {} two categories; narrow one of the entries", file.display());
        }
        let twice = before - self.inputs.len() - self.indexed.len();
        self.understood
            .extend((twice > 0).then(|| format!("named twice, and used once: {}", text::count(twice as u64, "file"))));
        Ok(())
    }
}

/// With its links followed, if it exists.
fn real(path: &Path) -> Result<PathBuf> {
    Ok(user_paths::with(path, Path::canonicalize)?.unwrap_or_else(|| path.to_owned()))
}

/// `facts` gives an item's file, split and category. Returns a file that has two categories, if there is one.
fn keep_once<T>(
    items: &mut Vec<T>,
    facts: impl Fn(&T) -> Result<(PathBuf, Split, Option<String>)>,
) -> Result<Option<PathBuf>> {
    let facts = items.iter().map(facts).collect::<Result<Vec<_>>>()?;
    let mut by_right: Vec<_> = facts.into_iter().zip(0_usize..).collect();
    by_right.sort_by_key(|((_, split, category), _)| (*split == Split::Train, category.is_none()));
    let (mut first, mut clash) = (HashMap::new(), None);
    for ((file, split, category), index) in by_right {
        let (_, own_split, own) = first.entry(file.clone()).or_insert((index, split, category.clone()));
        clash = clash.or((*own_split == Split::Train && category.is_some() && category != *own).then_some(file));
    }
    let kept: HashSet<usize> = first.into_values().map(|(index, ..)| index).collect();
    let mut indices = 0..;
    items.retain(|_| indices.next().is_some_and(|index| kept.contains(&index)));
    Ok(clash)
}

fn is_idx(file: &Path) -> bool {
    file.extension().is_some_and(|extension| extension == "idx")
}

fn files_if_any(path: &Path) -> Result<Found> {
    sources::files(path).or_else(|error| if user_paths::has_failed(&error) { Err(error) } else { Ok(Found::default()) })
}
