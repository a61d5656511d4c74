//! Tells code from data and from the job's own output, by the names of files and folders.
//!
//! The rules err on the side of leaving a file out. A file that the job writes must never count as code, because it
//! would be frozen, or reported as an edit.

use std::ffi::OsStr;
use std::path::Path;

use serde::{Deserialize, Serialize};

const SHELL_EXTENSIONS: [&str; 2] = ["sh", "bash"];
const COMPILED_EXTENSIONS: [&str; 8] = ["c", "cc", "cpp", "h", "hpp", "cu", "cuh", "pyx"];
const SETTINGS_EXTENSIONS: [&str; 8] = ["yaml", "yml", "toml", "json", "cfg", "ini", "gin", "jinja"];
const SETTINGS_FOLDERS: [&str; 3] = ["conf", "config", "configs"];
/// Installed packages and caches, and the folders in which experiment trackers keep their own copies of the code.
const SKIPPED_FOLDERS: [&str; 9] = [
    "__pycache__",
    "site-packages",
    "dist-packages",
    "node_modules",
    "wandb",
    "mlruns",
    "multirun",
    "nemo_experiments",
    "torch_compile_debug",
];
/// A folder that contains one of these is a virtual environment or a cache.
const SKIP_MARKERS: [&str; 3] = ["pyvenv.cfg", "conda-meta", "CACHEDIR.TAG"];
/// An option with one of these words in its name says where the job writes.
const OUTPUT_WORDS: [&str; 9] = ["out", "output", "save", "dump", "log", "result", "results", "metrics", "report"];

/// What a file of code is, which decides how it can be frozen.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    Python,
    Shell,
    /// The source of an extension, which the job may compile when it starts.
    Compiled,
    /// A file that the code reads, such as a recipe's YAML.
    Settings,
}

impl Kind {
    pub fn of(path: &Path) -> Option<Self> {
        match path.extension()?.to_str()? {
            "py" => Some(Self::Python),
            extension if SHELL_EXTENSIONS.contains(&extension) => Some(Self::Shell),
            extension if COMPILED_EXTENSIONS.contains(&extension) => Some(Self::Compiled),
            extension if SETTINGS_EXTENSIONS.contains(&extension) => Some(Self::Settings),
            _ => None,
        }
    }
}

/// Whether a file of settings is an input of the job. Jobs write YAML and JSON too, so its extension is not enough.
/// `relative` starts at the folder that is being searched.
pub fn is_input(relative: &Path, is_tracked: bool) -> bool {
    let is_json = relative.extension().is_some_and(|extension| extension == "json");
    let is_in_settings_folder = relative.iter().any(|part| SETTINGS_FOLDERS.iter().any(|name| part == *name));
    is_in_settings_folder || (is_tracked && !is_json)
}

/// Whether a folder with this name is never searched. That includes hidden ones, such as `.git` and `.cache`.
pub fn is_skipped_folder(name: &OsStr) -> bool {
    let name = name.to_string_lossy();
    name.starts_with('.') || name.starts_with("torchinductor_") || SKIPPED_FOLDERS.contains(&&*name)
}

/// Whether an entry with this name shows that its folder holds installed packages or a cache.
pub fn marks_skipped_folder(name: &OsStr) -> bool {
    let name = name.to_string_lossy();
    SKIP_MARKERS.contains(&&*name) || name.ends_with(".dist-info")
}

/// Whether the value of an option such as `--metrics-file` is likely to be written by the job.
pub fn names_an_output(option: &str) -> bool {
    option.to_lowercase().split(|character: char| !character.is_alphabetic()).any(|word| OUTPUT_WORDS.contains(&word))
}
