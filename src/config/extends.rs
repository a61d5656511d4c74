//! Merges a config file with the files that it `extends`.

use std::path::{Path, PathBuf};

use toml::{Table, Value};

const EXTENDS: &str = "extends";

/// One file of a config. A config is a list of these, in which each file extends the next.
pub struct ConfigText {
    pub path: PathBuf,
    pub text: String,
}

impl ConfigText {
    /// The file that this one extends, even if the rest of this one is broken.
    pub fn extends(&self) -> Option<PathBuf> {
        Some(self.folder().join(self.salvage().get(EXTENDS)?.as_str()?))
    }

    /// The file's keys. If it is not valid TOML, they come from each line above the first table that is valid
    /// by itself.
    pub(super) fn salvage(&self) -> Table {
        self.text.parse().unwrap_or_else(|_| {
            let top_lines = self.text.lines().take_while(|line| !line.trim_start().starts_with('['));
            top_lines.filter_map(|line| line.parse::<Table>().ok()).flatten().collect()
        })
    }

    fn folder(&self) -> &Path {
        self.path.parent().unwrap_or(Path::new(""))
    }
}

/// Merges the tables of `files`, which are given in the same order. Tables merge, and any other value replaces.
pub(super) fn merge(files: &[ConfigText], tables: Vec<Table>) -> Table {
    let mut merged = Table::new();
    for (index, mut table) in tables.into_iter().enumerate().rev() {
        // These two paths are relative to the file that sets them.
        if index > 0 {
            let rebase = |value: Option<&mut Value>| {
                if let Some(Value::String(path)) = value {
                    *path = files[index].folder().join(&*path).to_string_lossy().into_owned();
                }
            };
            rebase(table.get_mut("workdir"));
            rebase(table.get_mut("parent").and_then(|parent| parent.get_mut("config")));
        }
        merge_into(&mut merged, table);
    }
    merged
}

fn merge_into(base: &mut Table, changes: Table) {
    for (key, value) in changes {
        match (base.get_mut(&key), value) {
            (Some(Value::Table(base)), Value::Table(changes)) => merge_into(base, changes),
            (_, value) => {
                base.insert(key, value);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::parse_files;

    const BASE: &str = "name = 'main'\nworkdir = 'work'\n[job]\nscript = 'a.py'\nargs = ['a', 'b']\nenv = { A = 1 }";

    fn files(child: &str, base: &str) -> [ConfigText; 2] {
        [("/runs/child.toml", child), ("/project/base.toml", base)]
            .map(|(path, text)| ConfigText { path: path.into(), text: text.to_owned() })
    }

    #[test]
    fn tables_merge_and_other_values_replace() {
        let config = parse_files(&files("name = 'child'\njob = { args = ['c'], env = { B = 2 } }", BASE), &[]).unwrap();
        assert_eq!((config.name.as_str(), config.job.script.as_deref()), ("child", Some("a.py")));
        assert_eq!((config.job.args.len(), config.job.env.len()), (1, 2));
        assert_eq!(config.workdir, Path::new("/project/work"));
    }

    #[test]
    fn a_mistake_is_shown_in_the_file_that_has_it() {
        let error = parse_files(&files("", &format!("{BASE}\nprobes = true")), &[]).unwrap_err();
        assert!(error.starts_with("in /project/base.toml") && error.contains("line 7"), "{error}");
        let error = parse_files(&files("\n[job]\nprobes = true", BASE), &[]).unwrap_err();
        assert!(!error.contains("base.toml") && error.contains("line 3"), "{error}");
    }
}
