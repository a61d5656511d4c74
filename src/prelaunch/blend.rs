//! Builds the blend that fills in a job's `{{data.*}}` placeholders, with the folders that a container must mount for
//! it.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use crate::config::{Blend, Config, DataConfig};
use crate::data::prepare::DataPlan;
use crate::data::{Prefix, Split, Tokenizer, indexed, user_paths};

/// Returns the blend if all of the data is prepared already. It writes nothing.
pub fn prepared_blend(config: &Config) -> Option<Blend> {
    let plan = DataPlan::of(config, config.data.as_ref()?, &|_| false);
    if !plan.problems.is_empty() || !plan.pending_groups().ok()?.is_empty() {
        return None;
    }
    let mut datasets = plan.check_datasets();
    if !plan.apply_stored_filter(&mut datasets) {
        return None;
    }
    let (manifest, _warnings) = plan.manifest(datasets, None).ok()?;
    Some(with_folders(manifest.blend(&plan.data.output), config))
}

/// A substitute for a blend that has yet to be prepared, so that the checks can build the job's command line.
///
/// It has the datasets that exist already. A split that has none gets a dummy path below `data.output`.
pub(super) fn provisional(data: &DataConfig, existing: &[Prefix]) -> Blend {
    let dummy = data.output.join(Blend::NOT_PREPARED);
    let existing_in = |split: Split| -> Vec<(f64, PathBuf)> {
        existing.iter().filter(|entry| entry.split == split).map(|entry| (1.0, entry.prefix.clone())).collect()
    };
    let mut train = existing_in(Split::Train);
    if train.is_empty() {
        train.push((1.0, dummy.clone()));
    }
    let mut valid = existing_in(Split::Valid);
    if valid.is_empty() && data.has_validation() {
        valid.push((1.0, dummy.clone()));
    }
    Blend { train, valid, file: dummy.clone(), cache: dummy, ..Blend::default() }
}

/// Fills in `blend.folders`: the folder of each dataset and of the tokenizer, both as named and with links resolved.
pub(super) fn with_folders(blend: Blend, config: &Config) -> Blend {
    let tokenizer = config.data.iter().flat_map(|data| &data.tokenizer).map(|path| tokenizer_path(path));
    let mut folders = BTreeSet::new();
    for file in blend.prefixes().flat_map(indexed::files_of).chain(tokenizer) {
        // A file that is unavailable just now has its folder mounted all the same.
        if !user_paths::exists(&file).unwrap_or_else(|why| why.is_transient) {
            continue;
        }
        let resolved = file.canonicalize().unwrap_or_else(|_| user_paths::real_path(&file));
        folders.extend([resolved, file].iter().filter_map(|path| folder_of(path)));
    }
    // The root folder is never mounted.
    folders.retain(|folder| folder.parent().is_some());
    Blend { folders: folders.into_iter().collect(), ..blend }
}

fn tokenizer_path(configured: &Path) -> PathBuf {
    match Tokenizer::locate(configured) {
        Ok(file) => file,
        Err(_) if configured.is_dir() => configured.join("."),
        Err(_) => configured.to_owned(),
    }
}

/// `path` itself if it is a folder, and otherwise the folder that it is in.
fn folder_of(path: &Path) -> Option<PathBuf> {
    if path.is_dir() { Some(path.components().collect()) } else { path.parent().map(Path::to_owned) }
}
