//! `[[prewarm]]`: builds each cache once, in one process, so that the job's ranks do not all wait for it on their GPUs.

use std::collections::{BTreeMap, HashSet};
use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Context, Result, bail};
use bytesize::ByteSize;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::checks::hosts;
use super::dry_run::{CannotRun, Mode};
use super::{Prelaunch, records};
use crate::config::{Backend, BindMount, CommandLine, Config, Host, PrewarmConfig, PrewarmKind, Scalar};
use crate::data::page_cache::{self, WarmResult};
use crate::data::sources::{self, FileStamp};
use crate::data::{indexed, user_paths};
use crate::runtime::{Task, docker};
use crate::store::Snapshot;
use crate::sys::parallel;
use crate::text;

/// The name of the task that builds Megatron's index, and of its record.
const INDEX_TASK: &str = "the megatron-index prewarm";

/// The result of one prewarm. `trainctl prewarm --json` prints it, so the field names are fixed.
#[derive(Serialize)]
pub struct PrewarmResult {
    kind: PrewarmKind,
    /// False if there was nothing to do.
    built: bool,
    seconds: f64,
    pub summary: String,
    /// The total size of the files. This and the next two are given only for the page cache.
    bytes: Option<u64>,
    /// How much of the files is in the page cache.
    resident_bytes: Option<u64>,
    /// The part of `resident_bytes` that was read, but for which the kernel does not say whether it has stayed.
    unmeasured_bytes: Option<u64>,
}

/// What one kind of prewarm has done on one node.
struct NodeResult {
    built: bool,
    summary: String,
    /// Only for the page cache.
    residence: Option<WarmResult>,
}

impl NodeResult {
    fn new(built: bool, summary: String) -> Self {
        Self { built, summary, residence: None }
    }

    fn skipped(why: &str) -> Self {
        Self::new(false, why.to_owned())
    }
}

/// The record of the last build of Megatron's index.
#[derive(Serialize, Deserialize)]
struct IndexRecord {
    /// The [`index_fingerprint`] of that build.
    key: String,
    /// The size of each index file that the job needs.
    files: BTreeMap<PathBuf, u64>,
}

impl IndexRecord {
    fn files_are_intact(&self) -> bool {
        self.files.iter().all(|(file, size)| file.metadata().is_ok_and(|metadata| metadata.len() == *size))
    }
}

impl Prelaunch<'_> {
    /// Runs one prewarm. With `rebuild`, a cache is built anew even if it is up to date.
    ///
    /// With several Docker hosts it runs on each of them, except for Megatron's index, which they all share.
    pub fn prewarm(&self, snapshot: &Snapshot, prewarm: &PrewarmConfig, rebuild: bool) -> Result<PrewarmResult> {
        let began = Instant::now();
        let mut all_hosts: Vec<&Host> = snapshot.config.docker.iter().flat_map(|docker| &docker.hosts).collect();
        if all_hosts.len() < 2 || prewarm.kind == PrewarmKind::MegatronIndex {
            return self.prewarm_one_node(snapshot, prewarm, rebuild);
        }
        let run_on = |host: &Host, rebuild| {
            self.prewarm_one_node(&hosts::snapshot_for_host(snapshot, host), prewarm, rebuild)
                .with_context(|| format!("node {}", host.name))
        };
        // The first host goes alone, so that a cache on a shared file system is built only once.
        let first = run_on(all_hosts[0], rebuild)?;
        let others = parallel::each(&mut all_hosts[1..], |host| run_on(host, false));
        let others: Vec<PrewarmResult> = others.into_iter().collect::<Result<_>>()?;

        // Each host has a page cache of its own, and the host that has cached the least slows down all the others.
        let coldest = others.iter().chain([&first]).min_by_key(|warmed| warmed.resident_bytes).unwrap_or(&first);
        let summary = if coldest.resident_bytes == first.resident_bytes {
            format!("{}, and likewise on {}", first.summary, text::pluralize(others.len() as u64, "other node"))
        } else {
            format!("on the node that has cached the least, {}", coldest.summary)
        };
        let built = first.built || others.iter().any(|other| other.built);
        Ok(PrewarmResult { built, seconds: began.elapsed().as_secs_f64(), summary, ..*coldest })
    }

    fn prewarm_one_node(&self, snapshot: &Snapshot, prewarm: &PrewarmConfig, rebuild: bool) -> Result<PrewarmResult> {
        let began = Instant::now();
        let NodeResult { built, summary, residence } = match prewarm.kind {
            PrewarmKind::MegatronIndex => self.build_megatron_index(snapshot, prewarm, rebuild)?,
            PrewarmKind::HfDatasets => self.build_hf_datasets(snapshot, prewarm, rebuild)?,
            PrewarmKind::Command => self.run_prewarm_command(snapshot, prewarm)?,
            PrewarmKind::PageCache => self.warm_page_cache(snapshot, prewarm)?,
        };
        Ok(PrewarmResult {
            kind: prewarm.kind,
            built,
            seconds: began.elapsed().as_secs_f64(),
            summary,
            bytes: residence.as_ref().map(|residence| residence.bytes),
            resident_bytes: residence.as_ref().map(|residence| residence.resident),
            unmeasured_bytes: residence.map(|residence| residence.unmeasured),
        })
    }

    fn run_prewarm_command(&self, snapshot: &Snapshot, prewarm: &PrewarmConfig) -> Result<NodeResult> {
        let name = format!("the prewarm `{}`", text::shell_line(prewarm.command.iter().take(2).map(|word| &word.0)));
        Task::new(&name, prewarm.command.clone(), prewarm.timeout).run(self.store, snapshot, self.sink)?;
        Ok(NodeResult::new(true, format!("ran {name}")))
    }

    fn warm_page_cache(&self, snapshot: &Snapshot, prewarm: &PrewarmConfig) -> Result<NodeResult> {
        let began = Instant::now();
        if !matches!(snapshot.config.backend(), Backend::Local | Backend::DockerHosts(_)) {
            return Ok(NodeResult::skipped(
                "the page cache is not warmed, since the scheduler has yet to choose the nodes",
            ));
        }
        let mut files = files_to_read(&snapshot.config, prewarm)?;
        let left_out = files.extract_if(.., |file| page_cache::is_pointless_to_warm(file)).count();
        // Reading the files here would fill this machine's page cache, and not that of the job's host.
        let residence = if snapshot.config.is_remote() {
            self.warm_remote_page_cache(snapshot, prewarm, &files)?
        } else {
            let budget = prewarm.max_size.map(|size| size.0);
            page_cache::warm(&files, budget, began + prewarm.timeout.0, self.sink)?
        };
        Ok(NodeResult { built: true, summary: describe_residence(&residence, left_out), residence: Some(residence) })
    }

    fn warm_remote_page_cache(
        &self,
        snapshot: &Snapshot,
        prewarm: &PrewarmConfig,
        files: &[PathBuf],
    ) -> Result<WarmResult> {
        let budget = prewarm.max_size.map_or(0, |size| size.0).to_string();
        let script = [snapshot.config.job.python(), "-c", include_str!("page_cache.py"), &budget].map(str::to_owned);
        let argv = script.into_iter().chain(files.iter().map(|file| file.display().to_string()));
        let task = Task::new("the page-cache prewarm", argv.map(Scalar).collect(), prewarm.timeout);
        let output = task.run(self.store, snapshot, self.sink)?;
        Ok(WarmResult::deserialize(output.reports.last().context("the prewarm reported nothing")?)?)
    }

    /// Has the recipe build the index by which Megatron finds its samples.
    ///
    /// Importing Megatron is slow, so this is skipped while the fingerprint is the same as the last time. If the recipe
    /// has changed in a way that the fingerprint misses, the ranks build what is missing, as they would with no
    /// prewarm.
    fn build_megatron_index(&self, snapshot: &Snapshot, prewarm: &PrewarmConfig, rebuild: bool) -> Result<NodeResult> {
        let key = index_fingerprint(&snapshot.config)?;
        if !rebuild
            && let Some(record) = records::load::<IndexRecord>(self.store, INDEX_TASK)?
            && record.key == key
            && record.files_are_intact()
        {
            return Ok(NodeResult::skipped("Megatron's index is up to date"));
        }

        self.sink.note("building Megatron's index");
        let mode = if rebuild { Mode::RebuildIndex } else { Mode::BuildIndex };
        let output = match self.run_recipe(INDEX_TASK, snapshot, mode, prewarm.timeout) {
            Err(error) if error.is::<CannotRun>() => {
                self.sink.warn(&format!("{INDEX_TASK} cannot run the recipe, since {error}"));
                return Ok(NodeResult::skipped("Megatron's index is left for the ranks to build"));
            }
            result => result?,
        };
        let cache = output.reports.iter().find_map(|report| report["settings"]["cache"].as_str());
        let cache = cache.context("the recipe reported nothing")?;
        let cache = cache_on_host(snapshot, cache, "pass {{data.cache}} for it")?;

        let file_names = |key| output.texts(key).filter_map(|path| Path::new(path).file_name());
        let mut files = BTreeMap::new();
        for file in file_names("built").chain(file_names("reused")).map(|name| cache.join(name)) {
            if let Ok(metadata) = file.metadata() {
                files.insert(file, metadata.len());
            }
        }
        let built = file_names("built").count();
        let size = ByteSize(files.values().sum());
        let summary =
            format!("Megatron's index has {} files ({size}), {built} of them new, in {}", files.len(), cache.display());
        records::save(self.store, INDEX_TASK, &IndexRecord { key, files })?;
        Ok(NodeResult::new(built > 0, summary))
    }

    /// Has Hugging Face's `datasets` convert each of `prewarm.paths` into its cache.
    fn build_hf_datasets(&self, snapshot: &Snapshot, prewarm: &PrewarmConfig, rebuild: bool) -> Result<NodeResult> {
        if rebuild && self.running_config.is_some() {
            bail!("a rebuild would replace the datasets cache while the job is using it; stop the run first");
        }
        let mut built = false;
        let mut summaries = Vec::new();
        for path in &prewarm.paths {
            let request = json!({ "path": path, "options": prewarm.options, "rebuild": rebuild }).to_string();
            let argv = [snapshot.config.job.python(), "-c", include_str!("hf_datasets.py"), &request]
                .map(|word| Scalar(word.to_owned()));
            let name = format!("the hf-datasets prewarm of {}", path.display());
            let output = Task::new(name, argv.to_vec(), prewarm.timeout).run(self.store, snapshot, self.sink)?;
            let report = output.reports.last().context("`datasets` reported nothing")?;
            let cache = report["cache"].as_str().unwrap_or_default();
            cache_on_host(snapshot, cache, "set job.env.HF_DATASETS_CACHE to a mounted folder")?;
            built |= report["built"] == true;
            summaries.push(format!("{} has {} rows in {cache}", path.display(), report["rows"]));
        }
        Ok(NodeResult::new(built, summaries.join("\n")))
    }
}

/// A digest of the job's command line, environment, script, image and blend.
fn index_fingerprint(config: &Config) -> Result<String> {
    let CommandLine { argv, env } = CommandLine::of(config).map_err(anyhow::Error::msg)?;
    let script = config.job.script.as_ref().and_then(|script| FileStamp::of(&config.workdir.join(script)).ok());
    let image = config.docker.as_ref().map(|docker| &docker.image);
    Ok(text::digest(&(argv, env, script, image, &config.blend)))
}

/// Returns the host's path for a cache that a task has filled. Fails, with `fix`, if it was only in the task's
/// container.
fn cache_on_host(snapshot: &Snapshot, cache: &str, fix: &str) -> Result<PathBuf> {
    let Some(settings) = &snapshot.config.docker else { return Ok(cache.into()) };
    let on_host = BindMount::host_path(&docker::job_mounts(snapshot, settings), Path::new(cache));
    on_host.with_context(|| format!("the cache {cache} is not on a mount, so it was deleted with its container; {fix}"))
}

/// The files to bring into the page cache: those of `prewarm.paths`, or else those of the blend.
///
/// Index files come first, since every sample needs them and the budget may not cover all files.
fn files_to_read(config: &Config, prewarm: &PrewarmConfig) -> Result<Vec<PathBuf>> {
    let mut files = Vec::new();
    for path in prewarm.paths.iter().map(|path| config.workdir.join(path)) {
        let is_dataset_prefix = !user_paths::exists(&path)? && indexed::check_prefix_exists(&path).is_ok();
        if is_dataset_prefix {
            files.extend(indexed::files_of(&path));
        } else {
            files.extend(sources::files_without_dead_links(&path)?);
        }
    }
    if prewarm.paths.is_empty()
        && let Some(blend) = &config.blend
    {
        files.extend(blend.prefixes().flat_map(indexed::files_of));
        files.extend(sources::files_without_dead_links(&blend.cache)?);
    }
    let mut seen = HashSet::new();
    files.retain(|file| seen.insert(file.clone()));
    // A file that cannot be examined stays in the list, so that the failure to read it is reported.
    files.retain(|file| !matches!(user_paths::is_file(file), Ok(false)));
    files.sort_by_key(|file| !page_cache::is_index_file(file));
    Ok(files)
}

/// Says how much is in the page cache, and why the rest is not. `left_out` counts the files that were not worth
/// reading.
fn describe_residence(residence: &WarmResult, left_out: usize) -> String {
    let WarmResult { bytes, resident, unmeasured, budget, timed_out } = *residence;
    let mut parts = vec![format!("{} of {} is in the page cache", ByteSize(resident), ByteSize(bytes))];
    if timed_out {
        parts.push("its `timeout` ran out".to_owned());
    }
    if !timed_out && bytes > budget {
        parts.push(format!("the budget, `max_size`, is {}", ByteSize(budget)));
    }
    if !timed_out && resident < bytes.min(budget) / 2 {
        parts.push("the rest did not stay, for lack of memory or because its file system caches nothing".to_owned());
    }
    if unmeasured > 0 {
        let size = ByteSize(unmeasured);
        parts.push(format!("{size} of that was read and cannot be measured, as this user may not write it"));
    }
    if left_out > 0 {
        let files = text::pluralize(left_out as u64, "index file");
        parts.push(format!("left out {files}, whose pages BeeGFS drops when the job opens them"));
    }
    parts.join("; ")
}
