//! Publishes the manifest, and deletes the shards and index caches that no config uses any more.
//!
//! Several configs may share one `data.output`. Each therefore has a usage file in `.trainctl/users/`, which starts
//! with a `# ` line that names the config, and then lists one path on each line, relative to `data.output`.

use std::collections::HashSet;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};

use super::DataPlan;
use super::tokenize::LockMode;
use crate::data::manifest::{INDEX_CACHE, Manifest};
use crate::data::{filter, shards, user_paths};
use crate::progress_sink::ProgressSink;
use crate::sys::reading::ReadError;
use crate::sys::{files, holders};
use crate::text::digest;

impl DataPlan<'_> {
    /// Writes the manifest and the blend, and the usage file of the config that `config_name` identifies.
    pub fn publish(&self, manifest: &Manifest, config_name: &str) -> Result<()> {
        let output = &self.data.output;
        manifest.publish(output, !self.output_has_users_manifest)?;

        let cache = manifest.blend(output).cache;
        let mut text = format!("# {}\n", config_name.replace('\n', " "));
        for path in manifest.prefixes.iter().map(|entry| &entry.prefix).chain(&manifest.working_files).chain([&cache]) {
            if let Ok(relative) = path.strip_prefix(output) {
                text += &format!("{}\n", relative.display());
            }
        }
        let path = self.usage_folder().join(digest(&config_name));
        if user_paths::read_text_file(&path)?.is_some_and(|old| old == text.as_bytes()) {
            return Ok(());
        }
        files::create_dir_all(&self.usage_folder()).with_context(|| self.cannot_write())?;
        files::replace_durably(&path, text.as_bytes(), files::READABLE).with_context(|| self.cannot_write())
    }

    fn usage_folder(&self) -> PathBuf {
        shards::state_folder(&self.data.output).join("users")
    }

    /// Returns every path that a usage file lists. A missing or truncated usage file is an error, because data that is
    /// in use would otherwise be deleted.
    fn paths_in_use(&self) -> Result<HashSet<PathBuf>> {
        let folder = self.usage_folder();
        let names = user_paths::visible_names(&folder)?.unwrap_or_default();
        if names.is_empty() {
            bail!(ReadError::implausible(&folder, "a file that was just written to this folder is missing"));
        }
        let mut in_use = HashSet::new();
        for name in names {
            let path = folder.join(name);
            let bytes = user_paths::read_text_file(&path)?.unwrap_or_default();
            if !bytes.starts_with(b"# ") || !bytes.ends_with(b"\n") {
                bail!(ReadError::implausible(&path, "the file is incomplete; remove it if this error persists"));
            }
            in_use.extend(String::from_utf8_lossy(&bytes).lines().map(|line| self.data.output.join(line)));
        }
        Ok(in_use)
    }

    /// Returns the shard files, records, fingerprints and index caches that no config uses. Call it after
    /// [`Self::publish`].
    pub fn unused_paths(&self) -> Result<Vec<PathBuf>> {
        let in_use = self.paths_in_use()?;
        let mut unused = self.shard_store.unused_files(&in_use)?;
        for folder in [self.data.output.join(INDEX_CACHE), filter::folder(&self.data.output)] {
            let paths =
                user_paths::visible_names(&folder)?.unwrap_or_default().into_iter().map(|name| folder.join(name));
            unused.extend(paths.filter(|path| !in_use.contains(path) && is_named_by_digest(path)));
        }
        Ok(unused)
    }

    /// Deletes what no config uses, and returns how many bytes that freed.
    pub fn clean(&self, sink: &dyn ProgressSink) -> Result<u64> {
        let _lock = self.lock("prepare", LockMode::Exclusive, sink)?;
        let staging = self.open_staging()?;
        // The shards that another `prepare` has finished so far are in no usage file yet, and would look unused.
        if let Some(other) = staging.others()?.first() {
            bail!("{} is preparing data there, so clean up later; {}", other.describe(), other.remedy());
        }
        // Scan twice, and delete only what both scans found unused.
        let first_scan: HashSet<PathBuf> = self.unused_paths()?.into_iter().collect();
        let mut unused = self.unused_paths()?;
        unused.retain(|path| first_scan.contains(path));
        if let Some((reader, file)) = holders::process_using(&unused) {
            bail!("{reader} is reading {}; clean up once it has ended", file.display());
        }
        let bytes = unused.iter().map(|path| files::size_of(path)).sum();
        for path in unused {
            let removed =
                if path.is_dir() && !path.is_symlink() { fs::remove_dir_all(&path) } else { fs::remove_file(&path) };
            removed.with_context(|| format!("cannot remove {}", path.display()))?;
        }
        Ok(bytes)
    }
}

/// Whether the name is 16 hex digits, as the names of trainctl's own index caches and fingerprints are.
fn is_named_by_digest(path: &Path) -> bool {
    let name = path.file_name().and_then(|name| name.to_str());
    name.is_some_and(|name| name.len() == 16 && u64::from_str_radix(name, 16).is_ok())
}
