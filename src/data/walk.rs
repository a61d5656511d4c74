//! Expands globs and folders. What cannot be listed or looked at is an error, and never one file fewer.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use glob::Pattern;

use super::user_paths;
use crate::sys::reading::{self, Unknown};

const DEEPEST: usize = 32;
const ANY_FOLDERS: &str = "**";

/// Hidden names are passed over.
#[derive(Default)]
pub struct Walk<'a> {
    /// A folder that is not entered.
    except: Option<&'a Path>,
    /// Each of these may stand for a file or a folder that is away.
    pub dead_links: Vec<PathBuf>,
    pub empty_folders: Vec<PathBuf>,
}

#[derive(PartialEq)]
enum Kind {
    File,
    Folder,
    DeadLink,
}

impl<'a> Walk<'a> {
    pub fn new(except: Option<&'a Path>) -> Self {
        Self { except, ..Self::default() }
    }

    /// The files and folders that `pattern` names, of which there must be some.
    pub fn matches(&mut self, pattern: &Path) -> Result<Vec<PathBuf>> {
        // What exists is a name, brackets and all.
        let existing = user_paths::nearest(pattern)?;
        let compile = |part: &std::ffi::OsStr| Pattern::new(&part.to_string_lossy());
        let parts = pattern.strip_prefix(existing)?.iter().map(compile).collect::<Result<Vec<_>, _>>();
        let mut parts = parts.with_context(|| pattern.display().to_string())?;
        parts.dedup_by(|a, b| a == b && a.as_str() == ANY_FOLDERS);
        let mut found = Vec::new();
        self.expand(existing, &parts, 0, &mut found)?;
        ensure!(!found.is_empty(), "{} does not exist, or matches nothing; correct the path", pattern.display());
        Ok(found)
    }

    /// The order decides the blend, so it must never change: by name, and a folder's own matches before deeper ones.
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
        if !path.as_os_str().is_empty() && self.kind(path)? != Kind::Folder {
            return Ok(());
        }
        let is_recursive = part.as_str() == ANY_FOLDERS;
        let next = if is_recursive { rest.split_first() } else { Some((part, rest)) };
        for entry in self.entries(path, depth)? {
            let name = entry.file_name().unwrap_or_default().to_string_lossy();
            if let Some((_, rest)) = next.filter(|(part, _)| part.matches(&name))
                && self.kind(&entry)? != Kind::DeadLink
            {
                self.expand(&entry, rest, depth, found)?;
            }
            if is_recursive && self.kind(&entry)? == Kind::Folder {
                found.extend(rest.is_empty().then(|| entry.clone()));
                self.expand(&entry, parts, depth + 1, found)?;
            }
        }
        Ok(())
    }

    /// The files that a match is or holds, sorted.
    pub fn files(&mut self, path: &Path) -> Result<Vec<PathBuf>> {
        let mut found = Vec::new();
        self.descend(path, 0, &mut found).map(|()| found)
    }

    fn descend(&mut self, path: &Path, depth: usize, found: &mut Vec<PathBuf>) -> Result<()> {
        match self.kind(path)? {
            Kind::File => found.push(path.to_owned()),
            Kind::Folder if !self.is_excepted(path)? => {
                self.entries(path, depth)?.iter().try_for_each(|entry| self.descend(entry, depth + 1, found))?
            }
            Kind::Folder | Kind::DeadLink => {}
        }
        Ok(())
    }

    fn is_excepted(&self, folder: &Path) -> Result<bool, Unknown> {
        let Some(except) = self.except else { return Ok(false) };
        Ok(folder.canonicalize().map_err(|error| Unknown::new(&user_paths::real(folder), &error))? == except)
    }

    fn entries(&mut self, folder: &Path, depth: usize) -> Result<Vec<PathBuf>> {
        ensure!(depth < DEEPEST, "{} is nested too deeply; remove the link that leads in a circle", folder.display());
        let names = user_paths::names(folder)?.ok_or_else(|| gone(folder))?;
        self.empty_folders.extend(names.is_empty().then(|| folder.to_owned()));
        Ok(names.iter().map(|name| folder.join(name)).collect())
    }

    /// For a path that has been seen.
    fn kind(&mut self, path: &Path) -> Result<Kind> {
        match user_paths::at(path)? {
            Some(entry) if entry.is_dir() => Ok(Kind::Folder),
            Some(_) => Ok(Kind::File),
            None if reading::entry(path).known()?.is_some_and(|entry| entry.is_symlink()) => {
                self.dead_links.push(path.to_owned());
                Ok(Kind::DeadLink)
            }
            None => bail!(gone(path)),
        }
    }
}

fn gone(path: &Path) -> Unknown {
    Unknown::implausible(&user_paths::real(path), "it was there a moment ago; try again")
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
