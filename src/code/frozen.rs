//! Makes a launch run the frozen copy of the code.
//!
//! The job keeps its real working folder, so whatever it writes lands there. Only its reads of code are redirected:
//!
//! - Python reads modules, scripts and settings from the copy under their usual paths. `loader.py` does that, and every
//!   runtime puts it on `PYTHONPATH`.
//! - Other programs, such as a shell or a compiler, know nothing of the loader. In a container that trainctl creates,
//!   the copy of such a file is mounted over the original. Anywhere else, a shell script that the command line names is
//!   run from the copy's own path.
//!
//! What remains cannot be frozen, and is reported if it has changed.

use std::fs;
use std::path::Path;

use anyhow::{Result, bail};

use super::capture::{self, Capture, Changes};
use super::kinds::Kind;
use super::roots;
use super::search::CodeFile;
use crate::config::{BindMount, CommandLine, Config};
use crate::runtime::LaunchSpec;
use crate::sys::reading;

/// A script that has one of these looks for its own folder, and must not find the copy's.
const SELF_REFERENCES: [&str; 3] = ["$0", "${0", "BASH_SOURCE"];

impl Capture {
    /// Fails unless every file is in `copy`, at its full size. A power cut just after a `start` can leave it empty.
    pub fn check_copy(&self, copy: &Path) -> Result<()> {
        for (path, file) in &self.files {
            let path = capture::in_copy(copy, path);
            if reading::symlink_metadata(&path).known()?.is_none_or(|copied| copied.len() != file.size) {
                bail!("{} is missing or damaged", path.display());
            }
        }
        Ok(())
    }

    /// The script that would keep the loader out of the job's Python, because it replaces `PYTHONPATH`.
    pub(super) fn script_that_drops_loader(&self, config: &Config, copy: &Path) -> Option<String> {
        let replaces_path = |line: &str| {
            let line = line.split('#').next().unwrap_or_default();
            line.contains("unset PYTHONPATH")
                || line.split_once("PYTHONPATH=").is_some_and(|(_, value)| !value.contains("PYTHONPATH"))
        };
        let argv = CommandLine::of(config).ok()?.argv;
        argv.into_iter().find_map(|word| {
            let path = roots::in_workdir(config, &word);
            let (name, text) = match self.files.get(&path) {
                Some(file) if file.kind == Kind::Shell => {
                    (word, fs::read_to_string(capture::in_copy(copy, &path)).ok()?)
                }
                _ => ("the job's command".to_owned(), word),
            };
            text.lines().any(replaces_path).then_some(name)
        })
    }

    /// Points `launch` at the copy of each file that the loader does not cover. Returns the changes that the job will
    /// see all the same.
    pub fn redirect(&self, config: &Config, copy: &Path, launch: &mut LaunchSpec) -> Changes {
        let has_loader = self.script_that_drops_loader(config, copy).is_none();
        let can_mount = config.docker.is_some() && config.existing_container().is_none();
        let named: Vec<_> = launch.argv.iter().map(|word| roots::in_workdir(config, word)).collect();
        let runs_scripts = config.job.command.is_some() || config.job.source.iter().flatten().next().is_some();
        let mut changes = Changes::default();
        for (path, file) in &self.files {
            let needs_help = match file.kind {
                Kind::Python | Kind::Settings => !has_loader,
                Kind::Shell => runs_scripts,
                Kind::Compiled => true,
            };
            if !needs_help {
                continue;
            }
            let has_changed = capture::differs(file).unwrap_or_else(|error| {
                changes.unreadable.get_or_insert(error);
                false
            });
            let position = named.iter().position(|word| word == path);
            if !has_changed && position.is_none() {
                continue;
            }
            let copied = capture::in_copy(copy, path);
            // Docker would create a missing mount point, as an empty file in the user's project.
            if can_mount && file.on_host.is_file() && !file.on_host.is_symlink() {
                launch.mounts.push(BindMount { source: copied, target: Some(path.clone()), read_only: true });
            } else if !can_mount
                && can_run_elsewhere(file, &copied)
                && let Some(position) = position
            {
                launch.argv[position] = copied.display().to_string();
            } else if has_changed {
                changes.files.push(capture::display_name(path, &config.workdir));
            }
        }
        changes
    }
}

fn can_run_elsewhere(file: &CodeFile, copied: &Path) -> bool {
    file.kind == Kind::Shell
        && fs::read_to_string(copied).is_ok_and(|text| !SELF_REFERENCES.iter().any(|word| text.contains(word)))
}
