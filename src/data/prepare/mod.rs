//! From `[data]` to a manifest: convert what is not converted yet, check every dataset, and weigh them.

mod lists;
mod plan;
mod survey;

use std::collections::HashSet;
use std::fs::{self, File};
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use anyhow::{Context, Result, bail};

pub use plan::DataPlan;

use super::convert::{self, Settings};
use super::manifest::{INDEX_CACHE, Manifest};
use super::shards::{self, Group, Input};
use super::{StagingDir, Tokenizer, user_paths};
use crate::progress_sink::ProgressSink;
use crate::sys::reading::Unknown;
use crate::sys::{files, lock};

/// One machine's share of the work, counted from 0.
#[derive(Clone, Copy)]
pub struct Part {
    index: usize,
    of: usize,
}

impl FromStr for Part {
    type Err = String;

    /// `N/N` stands for `0/N`, so that an array may count from 0 or from 1.
    fn from_str(text: &str) -> Result<Self, String> {
        let numbers =
            text.split_once('/').and_then(|(index, of)| index.trim().parse().ok().zip(of.trim().parse().ok()));
        let numbers = numbers.filter(|(index, of): &(usize, usize)| *of > 0 && index <= of);
        numbers
            .map(|(index, of)| Self { index: index % of, of })
            .ok_or_else(|| "write it as I/N, such as 0/4".to_owned())
    }
}

impl DataPlan<'_> {
    /// The groups of files that are still to be converted, each with its place among all.
    pub fn to_do(&self) -> Result<Vec<(usize, Vec<Input>)>> {
        let groups = self.shelf.groups(&self.inputs)?.into_iter().enumerate();
        Ok(groups
            .filter_map(|(place, group)| if let Group::ToDo(inputs) = group { Some((place, inputs)) } else { None })
            .collect())
    }

    /// Calls `work` with the jobs for these groups, and the settings that the config stands for.
    fn with_settings(
        &self,
        to_do: &[(usize, Vec<Input>)],
        staging: &Path,
        work: impl FnOnce(&[convert::Conversion], &Settings<'_>) -> Result<()>,
    ) -> Result<()> {
        let data = self.data;
        let tokenizer = Tokenizer::load(data.tokenizer.as_ref().context("there is no data.tokenizer")?)?;
        let settings = Settings {
            tokenizer: &tokenizer,
            dtype: tokenizer.dtype(),
            with_template: data.add_special_tokens,
            eod: data.append_eod.then(|| tokenizer.eod(data.eod_token.as_deref(), "data.eod_token")).transpose()?,
            skip_bad_rows: data.skip_bad_rows,
            skip_option: "data.skip_bad_rows = true",
            workers: data.workers,
            staging,
            with_digest: true,
        };
        let job = |(_, inputs): &(usize, Vec<Input>)| {
            self.shelf.job(inputs, &data.text_column, data.category_column.as_ref())
        };
        work(&to_do.iter().map(job).collect::<Vec<_>>(), &settings)
    }

    /// Tries the tokenizer, the first rows of some files and the room, and writes nothing.
    pub fn rehearse(&self) -> Result<()> {
        let place = user_paths::nearest(&self.data.output)?;
        self.with_settings(&self.to_do()?, place, |jobs, settings| {
            convert::check_inputs_and_room(jobs, settings, true).map(drop)
        })
    }

    /// Returns how many files it converted.
    pub fn convert(&self, part: Option<Part>, sink: &dyn ProgressSink) -> Result<usize> {
        if self.to_do()?.is_empty() {
            // It clears what a killed run left. Data that is ready may be read-only.
            let _ = self.work().exists().then(|| StagingDir::open(&self.work())?.others());
            return Ok(0);
        }
        let name = part.map_or_else(|| "all".to_owned(), |Part { index, of }| format!("{index}-of-{of}"));
        let _locks = (self.lock("prepare", part.is_some(), sink)?, self.lock(&name, false, sink)?);
        let workplace = StagingDir::open(&self.work()).with_context(|| self.unwritable())?;
        let others = workplace.others()?;

        let mut to_do = self.to_do()?;
        to_do.retain(|(place, _)| part.is_none_or(|part| place % part.of == part.index));
        if to_do.is_empty() {
            return Ok(0);
        }
        // Both make the same shards, so this costs only time.
        for other in others.iter().take(1).filter(|_| part.is_none()) {
            sink.note(&format!("note: {} may be preparing this too, and its work is left alone", other.who()));
        }
        let publish = |index: usize, converted| self.shelf.publish(&to_do[index].1, converted);
        self.with_settings(&to_do, workplace.path(), |jobs, settings| {
            convert::convert(jobs, settings, sink, &publish)
        })?;
        Ok(to_do.iter().map(|(_, inputs)| inputs.len()).sum())
    }

    fn work(&self) -> PathBuf {
        shards::own_folder(&self.data.output).join("work")
    }

    /// It only saves doing the same work twice, so where it cannot be had the work goes on without it.
    fn lock(&self, name: &str, is_shared: bool, sink: &dyn ProgressSink) -> Result<Option<File>> {
        let folder = shards::own_folder(&self.data.output);
        files::create_dir_all(&folder).with_context(|| self.unwritable())?;
        let waiting = |holder: &str| {
            sink.progress(&format!("waiting for {holder}, which is preparing {}", self.data.output.display()));
            !sink.is_cancelled()
        };
        let lock = match lock::wait_for(&folder.join(format!("{name}.lock")), is_shared, waiting) {
            // It is a teammate's.
            Err(error) if error.kind() == ErrorKind::PermissionDenied => None,
            lock => lock.with_context(|| self.unwritable())?,
        };
        sink.check_cancelled().map(|()| lock)
    }

    fn unwritable(&self) -> String {
        format!("cannot write to {}; make it writable, or set data.output", self.data.output.display())
    }

    /// `user` names the config, since several may share one output.
    pub fn publish(&self, manifest: &Manifest, user: &str) -> Result<()> {
        manifest.publish(&self.data.output, !self.is_in_the_users_folder)?;
        let prefixes = manifest.prefixes.iter().map(|entry| entry.prefix.clone());
        let used = prefixes.chain([manifest.blend(&self.data.output).cache]);
        let lines = used.filter_map(|path| Some(format!("{}\n", path.strip_prefix(&self.data.output).ok()?.display())));
        let text = format!("# {}\n{}", user.replace('\n', " "), lines.collect::<String>());
        let path = self.users().join(super::digest(&user));
        if user_paths::text_bytes(&path)?.is_some_and(|old| old == text.as_bytes()) {
            return Ok(());
        }
        let written = files::create_dir_all(&self.users())
            .and_then(|()| files::replace_durably(&path, text.as_bytes(), files::READABLE));
        written.with_context(|| self.unwritable())
    }

    fn users(&self) -> PathBuf {
        shards::own_folder(&self.data.output).join("users")
    }

    /// The shards and index caches that no config has used since it was last prepared. Call it after `publish`.
    pub fn leftovers(&self) -> Result<Vec<PathBuf>> {
        let (mut in_use, users) = (HashSet::new(), self.users());
        let names = user_paths::names(&users)?.filter(|names| !names.is_empty());
        for name in names.ok_or_else(|| Unknown::implausible(&users, "it lacks what was just written there"))? {
            let path = users.join(name);
            let bytes =
                user_paths::text_bytes(&path)?.filter(|bytes| bytes.starts_with(b"# ") && bytes.ends_with(b"\n"));
            let bytes = bytes.ok_or_else(|| Unknown::implausible(&path, "it is not whole; remove it if that lasts"))?;
            in_use.extend(String::from_utf8_lossy(&bytes).lines().map(|line| self.data.output.join(line)));
        }
        let is_a_cache = |path: &Path| {
            path.file_name()
                .and_then(|name| name.to_str())
                .is_some_and(|name| name.len() == 16 && u64::from_str_radix(name, 16).is_ok())
        };
        let folder = self.data.output.join(INDEX_CACHE);
        let caches = user_paths::names(&folder)?.into_iter().flatten().map(|name| folder.join(name));
        Ok(self
            .shelf
            .leftovers(&in_use)?
            .into_iter()
            .chain(caches.filter(|cache| !in_use.contains(cache) && is_a_cache(cache)))
            .collect())
    }

    /// Returns the bytes that it freed.
    pub fn clean(&self, sink: &dyn ProgressSink) -> Result<u64> {
        let _lock = self.lock("prepare", false, sink)?;
        let workplace = StagingDir::open(&self.work()).with_context(|| self.unwritable())?;
        // No config is known to use the shards that it has finished so far.
        if let Some(other) = workplace.others()?.first() {
            bail!("{} is preparing data there, so clean up later; {}", other.who(), other.way_out());
        }
        // Only what two looks agree on is deleted.
        let (first, mut leftovers): (HashSet<PathBuf>, _) =
            (self.leftovers()?.into_iter().collect(), self.leftovers()?);
        leftovers.retain(|path| first.contains(path));
        if let Some((reader, file)) = crate::sys::holders::reader_of(&leftovers) {
            bail!("{reader} is reading {}; clean up once it has ended", file.display());
        }
        let bytes = leftovers.iter().map(|path| files::size_of(path)).sum();
        for path in leftovers {
            let removed =
                if path.is_dir() && !path.is_symlink() { fs::remove_dir_all(&path) } else { fs::remove_file(&path) };
            removed.with_context(|| format!("cannot remove {}", path.display()))?;
        }
        Ok(bytes)
    }
}
