//! Expands globs and walks folders. A path that cannot be listed or read is an error, so no file is ever silently
//! missed.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use glob::Pattern;

use super::user_paths;
use crate::sys::reading::{self, ReadError};

/// Folders that are nested deeper than this are taken to be a loop of links.
const MAX_DEPTH: usize = 32;
const RECURSIVE_GLOB: &str = "**";

/// A walk over the file system, which skips hidden names and collects what its caller may need to warn about.
#[derive(Default)]
pub struct Walk<'a> {
    /// A folder that is not entered.
    except: Option<&'a Path>,
    /// Links whose target is missing. Each may point to data on an unavailable file system.
    pub dead_links: Vec<PathBuf>,
    pub empty_folders: Vec<PathBuf>,
}

#[derive(PartialEq)]
enum EntryKind {
    File,
    Folder,
    DeadLink,
}

impl<'a> Walk<'a> {
    pub fn new(except: Option<&'a Path>) -> Self {
        Self { except, ..Self::default() }
    }

    /// Returns the files and folders that `pattern` matches. It is an error if there are none.
    pub fn matches(&mut self, pattern: &Path) -> Result<Vec<PathBuf>> {
        // The part of the pattern that exists is taken literally, even if it contains brackets.
        let existing = user_paths::nearest_existing(pattern)?;
        let compile = |part: &std::ffi::OsStr| Pattern::new(&part.to_string_lossy());
        let parts = pattern.strip_prefix(existing)?.iter().map(compile).collect::<Result<Vec<_>, _>>();
        let mut parts = parts.with_context(|| pattern.display().to_string())?;
        parts.dedup_by(|a, b| a == b && a.as_str() == RECURSIVE_GLOB);
        let mut found = Vec::new();
        self.expand(existing, &parts, 0, &mut found)?;
        ensure!(!found.is_empty(), "{} does not exist, or matches nothing; correct the path", pattern.display());
        Ok(found)
    }

    /// Adds to `found` whatever below `path` matches the remaining `parts` of the pattern.
    ///
    /// The order determines the blend, so it must never change. Entries are visited by name, and an entry's own match
    /// comes before the matches below it.
    fn expand(&mut self, path: &Path, parts: &[Pattern], depth: usize, found: &mut Vec<PathBuf>) -> Result<()> {
        let Some((part, rest)) = parts.split_first() else {
            found.push(path.to_owned());
            return Ok(());
        };
        if !part.as_str().contains(['*', '?', '[']) {
            let named = path.join(part.as_str());
            if user_paths::exists(&named)? {
                self.expand(&named, rest, depth, found)?;
            } else if named.is_symlink() {
                self.dead_links.push(named);
            }
            return Ok(());
        }
        if !path.as_os_str().is_empty() && self.kind(path)? != EntryKind::Folder {
            return Ok(());
        }
        let is_recursive = part.as_str() == RECURSIVE_GLOB;
        // `**` can match no folder at all, so each entry is also tried against the part that follows it.
        let next = if is_recursive { rest.split_first() } else { Some((part, rest)) };
        for entry in self.entries(path, depth)? {
            let name = entry.file_name().unwrap_or_default().to_string_lossy();
            if let Some((part, rest)) = next
                && part.matches(&name)
                && self.kind(&entry)? != EntryKind::DeadLink
            {
                self.expand(&entry, rest, depth, found)?;
            }
            if is_recursive && self.kind(&entry)? == EntryKind::Folder {
                if rest.is_empty() {
                    found.push(entry.clone());
                }
                self.expand(&entry, parts, depth + 1, found)?;
            }
        }
        Ok(())
    }

    /// Returns `path` if it is a file, and otherwise every file below it, sorted.
    pub fn files(&mut self, path: &Path) -> Result<Vec<PathBuf>> {
        let mut found = Vec::new();
        self.descend(path, 0, &mut found)?;
        Ok(found)
    }

    fn descend(&mut self, path: &Path, depth: usize, found: &mut Vec<PathBuf>) -> Result<()> {
        match self.kind(path)? {
            EntryKind::File => found.push(path.to_owned()),
            EntryKind::Folder if !self.is_excluded(path)? => {
                for entry in self.entries(path, depth)? {
                    self.descend(&entry, depth + 1, found)?;
                }
            }
            EntryKind::Folder | EntryKind::DeadLink => {}
        }
        Ok(())
    }

    fn is_excluded(&self, folder: &Path) -> Result<bool, ReadError> {
        let Some(except) = self.except else { return Ok(false) };
        Ok(folder.canonicalize().map_err(|error| ReadError::new(&user_paths::real_path(folder), &error))? == except)
    }

    fn entries(&mut self, folder: &Path, depth: usize) -> Result<Vec<PathBuf>> {
        ensure!(
            depth < MAX_DEPTH,
            "{} is nested too deeply; remove the symbolic link that forms a loop",
            folder.display()
        );
        let names = user_paths::visible_names(folder)?.ok_or_else(|| vanished(folder))?;
        if names.is_empty() {
            self.empty_folders.push(folder.to_owned());
        }
        Ok(names.iter().map(|name| folder.join(name)).collect())
    }

    /// Classifies a path that was just seen to exist, so it is an error if it is missing now.
    fn kind(&mut self, path: &Path) -> Result<EntryKind> {
        match user_paths::metadata(path)? {
            Some(entry) if entry.is_dir() => Ok(EntryKind::Folder),
            Some(_) => Ok(EntryKind::File),
            None if reading::symlink_metadata(path).known()?.is_some_and(|entry| entry.is_symlink()) => {
                self.dead_links.push(path.to_owned());
                Ok(EntryKind::DeadLink)
            }
            None => bail!(vanished(path)),
        }
    }
}

fn vanished(path: &Path) -> ReadError {
    ReadError::implausible(&user_paths::real_path(path), "it disappeared while its folder was being read; try again")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn globs_match_what_the_glob_crate_does_and_in_its_order() {
        let folder = tempfile::tempdir().unwrap();
        for file in ["a.x", "a/b.x", "a/a/c.x", "a/a/a/b.x", "a/z.x", "a/.h/d.x", "b/a/b.x", "b/.e.x", "c.y", "z.x"] {
            let path = folder.path().join(file);
            std::fs::create_dir_all(path.parent().unwrap()).unwrap();
            std::fs::write(path, "").unwrap();
        }
        let options = glob::MatchOptions { require_literal_leading_dot: true, ..glob::MatchOptions::new() };
        for pattern in "* *.x */* ** a/** **/* **/*.x **/a/*.x **/**/b.x */a/b.x [ab]/?.x */.h/* **/a/**".split(' ') {
            let pattern = folder.path().join(pattern);
            let expected: Vec<_> = glob::glob_with(pattern.to_str().unwrap(), options).unwrap().flatten().collect();
            assert_eq!(Walk::default().matches(&pattern).unwrap(), expected, "{}", pattern.display());
        }
    }
}
