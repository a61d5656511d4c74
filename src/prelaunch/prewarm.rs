//! `[[prewarm]]`: what every rank would otherwise wait for, done once, in one process.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Context, Result, bail};
use bytesize::ByteSize;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::Prelaunch;
use super::dry_run::CannotRun;
use crate::config::{Backend, BindMount, CommandLine, Host, PrewarmConfig, PrewarmKind, Scalar};
use crate::data::page_cache::{self, Residence};
use crate::data::sources::{self, Stamp};
use crate::data::{self, indexed, user_paths};
use crate::prelaunch::checks::hosts;
use crate::runtime::{Task, docker};
use crate::store::Snapshot;
use crate::sys::parallel;
use crate::text;

const INDEX: &str = "the megatron-index prewarm";

#[derive(Serialize)]
pub struct Warmed {
    kind: PrewarmKind,
    /// False if it was warm already.
    built: bool,
    seconds: f64,
    pub summary: String,
    /// For the page cache.
    bytes: Option<u64>,
    resident_bytes: Option<u64>,
    /// The part of those that was only read, because the kernel does not tell whether it has stayed.
    unmeasured_bytes: Option<u64>,
}

/// The index files that a launch line needs, with their sizes.
#[derive(Serialize, Deserialize)]
struct Index {
    key: String,
    files: BTreeMap<PathBuf, u64>,
}

impl Prelaunch<'_> {
    /// The first host goes alone, so that a cache which all share is built once.
    pub fn prewarm(&self, snapshot: &Snapshot, prewarm: &PrewarmConfig, rebuild: bool) -> Result<Warmed> {
        let began = Instant::now();
        let mut all: Vec<&Host> = snapshot.config.docker.iter().flat_map(|docker| &docker.hosts).collect();
        if all.len() < 2 || prewarm.kind == PrewarmKind::MegatronIndex {
            return self.prewarm_one_node(snapshot, prewarm, rebuild);
        }
        let on = |host: &Host, rebuild| {
            self.prewarm_one_node(&hosts::alone(snapshot, host), prewarm, rebuild)
                .with_context(|| format!("node {}", host.name))
        };
        let first = on(all[0], rebuild)?;
        let others = parallel::each(&mut all[1..], |host| on(host, false)).into_iter().collect::<Result<Vec<_>>>()?;
        // Each host has a page cache of its own, and the one that holds the least sets the pace.
        let coldest = others.iter().chain([&first]).min_by_key(|warmed| warmed.resident_bytes).unwrap_or(&first);
        let summary = match coldest.resident_bytes == first.resident_bytes {
            true => format!("{}, and likewise on {}", first.summary, text::count(others.len() as u64, "other node")),
            false => format!("on the node that holds the least, {}", coldest.summary),
        };
        let built = first.built || others.iter().any(|other| other.built);
        Ok(Warmed { built, seconds: began.elapsed().as_secs_f64(), summary, ..*coldest })
    }

    fn warm_its_host(&self, snapshot: &Snapshot, prewarm: &PrewarmConfig, files: &[PathBuf]) -> Result<Residence> {
        let budget = prewarm.max_size.map_or(0, |size| size.0).to_string();
        let line = [snapshot.config.job.python(), "-c", include_str!("page_cache.py"), &budget].map(str::to_owned);
        let line = line.into_iter().chain(files.iter().map(|file| file.display().to_string()));
        let ran = Task::new("the page-cache prewarm", line.map(Scalar).collect(), prewarm.timeout)
            .run(self.store, snapshot, self.sink)?;
        Ok(Residence::deserialize(ran.reports.last().context("the prewarm reported nothing")?)?)
    }

    fn prewarm_one_node(&self, snapshot: &Snapshot, prewarm: &PrewarmConfig, rebuild: bool) -> Result<Warmed> {
        let began = Instant::now();
        let mut residence = None;
        let (built, summary) = match prewarm.kind {
            PrewarmKind::MegatronIndex => self.megatron_index(snapshot, prewarm, rebuild)?,
            PrewarmKind::HfDatasets => self.hf_datasets(snapshot, prewarm, rebuild)?,
            PrewarmKind::Command => {
                let name =
                    format!("the prewarm `{}`", text::shell_line(prewarm.command.iter().take(2).map(|word| &word.0)));
                Task::new(&name, prewarm.command.clone(), prewarm.timeout).run(self.store, snapshot, self.sink)?;
                (true, format!("ran {name}"))
            }
            PrewarmKind::PageCache if !matches!(snapshot.config.place(), Backend::Here | Backend::Hosts(_)) => {
                (false, "the page cache is not warmed, since the scheduler has yet to choose the nodes".to_owned())
            }
            PrewarmKind::PageCache => {
                let (mut files, budget) = (files_to_read(snapshot, prewarm)?, prewarm.max_size.map(|size| size.0));
                let in_vain = files.extract_if(.., |file| page_cache::is_in_vain(file)).count();
                let warmed = match snapshot.config.is_remote() {
                    true => self.warm_its_host(snapshot, prewarm, &files)?,
                    false => page_cache::warm(&files, budget, began + prewarm.timeout.0, self.sink)?,
                };
                (true, describe(residence.insert(warmed), in_vain))
            }
        };
        Ok(Warmed {
            kind: prewarm.kind,
            built,
            seconds: began.elapsed().as_secs_f64(),
            summary,
            bytes: residence.as_ref().map(|residence| residence.bytes),
            resident_bytes: residence.as_ref().map(|residence| residence.resident),
            unmeasured_bytes: residence.map(|residence| residence.unmeasured),
        })
    }

    /// Importing Megatron takes long, so it is skipped while the line and the script are those of the last time. If the
    /// recipe has changed elsewhere, the ranks build what is missing, as they would have.
    fn megatron_index(&self, snapshot: &Snapshot, prewarm: &PrewarmConfig, rebuild: bool) -> Result<(bool, String)> {
        let config = &snapshot.config;
        let CommandLine { argv, env } = CommandLine::of(config).map_err(anyhow::Error::msg)?;
        let script = config.job.script.as_ref().and_then(|script| Stamp::of(&config.workdir.join(script)).ok());
        let key = data::digest(&(argv, env, script, config.docker.as_ref().map(|docker| &docker.image), &config.blend));
        let is_whole = |index: &Index| {
            index.files.iter().all(|(file, size)| file.metadata().is_ok_and(|file| file.len() == *size))
        };
        if !rebuild && self.recall(INDEX)?.is_some_and(|index: Index| index.key == key && is_whole(&index)) {
            return Ok((false, "Megatron's index is up to date".to_owned()));
        }
        self.sink.note("building Megatron's index");
        let ran = match self.run_recipe(INDEX, snapshot, if rebuild { "rebuild" } else { "index" }, prewarm.timeout) {
            Err(error) if error.is::<CannotRun>() => {
                self.sink.warn(&format!("{INDEX} cannot run the recipe, since {error}"));
                return Ok((false, "Megatron's index is left for the ranks to build".to_owned()));
            }
            ran => ran?,
        };
        let cache = ran
            .reports
            .iter()
            .find_map(|report| report["settings"]["cache"].as_str())
            .context("the recipe reported nothing")?;
        let on_host = lasting(snapshot, cache, "pass {{data.cache}} for it")?;
        let named = |key: &'static str| {
            ran.reports.iter().filter_map(move |report| Path::new(report[key].as_str()?).file_name())
        };
        let files = named("built").chain(named("reused")).map(|name| on_host.join(name));
        let files: BTreeMap<PathBuf, u64> =
            files.filter_map(|file| Some((file.clone(), file.metadata().ok()?.len()))).collect();
        let (built, size) = (named("built").count(), ByteSize(files.values().sum()));
        let summary = format!(
            "Megatron's index has {} files ({size}), {built} of them new, in {}",
            files.len(),
            on_host.display()
        );
        self.remember(INDEX, Some(Index { key, files }))?;
        Ok((built > 0, summary))
    }

    fn hf_datasets(&self, snapshot: &Snapshot, prewarm: &PrewarmConfig, rebuild: bool) -> Result<(bool, String)> {
        if rebuild && self.live.is_some() {
            bail!("a rebuild would take the datasets cache from under the live job; stop the run first");
        }
        let (mut built, mut summaries) = (false, Vec::new());
        for path in &prewarm.paths {
            let request = json!({ "path": path, "options": prewarm.options, "rebuild": rebuild }).to_string();
            let line = [snapshot.config.job.python(), "-c", include_str!("hf_datasets.py"), &request]
                .map(|word| Scalar(word.to_owned()));
            let name = format!("the hf-datasets prewarm of {}", path.display());
            let ran = Task::new(name, line.to_vec(), prewarm.timeout).run(self.store, snapshot, self.sink)?;
            let report = ran.reports.last().context("`datasets` reported nothing")?;
            lasting(
                snapshot,
                report["cache"].as_str().unwrap_or_default(),
                "set job.env.HF_DATASETS_CACHE to a mounted folder",
            )?;
            built |= report["built"] == true;
            summaries.push(format!(
                "{} has {} rows in {}",
                path.display(),
                report["rows"],
                report["cache"].as_str().unwrap_or_default()
            ));
        }
        Ok((built, summaries.join("\n")))
    }
}

/// Where the host keeps a cache that a task has filled.
fn lasting(snapshot: &Snapshot, cache: &str, fix: &str) -> Result<PathBuf> {
    let Some(settings) = &snapshot.config.docker else { return Ok(cache.into()) };
    let on_host = BindMount::host_path(&docker::mounts(snapshot, settings), Path::new(cache));
    on_host.with_context(|| format!("the cache {cache} is on no mount, so it has gone with its container; {fix}"))
}

/// Indexes first, since every sample needs them. With no `paths`, it is the blend's own files.
fn files_to_read(snapshot: &Snapshot, prewarm: &PrewarmConfig) -> Result<Vec<PathBuf>> {
    let config = &snapshot.config;
    let mut files = Vec::new();
    for path in prewarm.paths.iter().map(|path| config.workdir.join(path)) {
        let is_a_prefix = !user_paths::exists(&path)? && indexed::find_prefix(&path).is_ok();
        files.extend(if is_a_prefix {
            indexed::files_of(&path).to_vec()
        } else {
            sources::files_without_dead_links(&path)?
        });
    }
    for blend in config.blend.iter().filter(|_| prewarm.paths.is_empty()) {
        files.extend(
            blend.prefixes().flat_map(indexed::files_of).chain(sources::files_without_dead_links(&blend.cache)?),
        );
    }
    let mut seen = std::collections::HashSet::new();
    files.retain(|file| seen.insert(file.clone()));
    // A file that cannot be looked at stays, and so is reported.
    files.retain(|file| !matches!(user_paths::is_file(file), Ok(false)));
    files.sort_by_key(|file| !page_cache::is_an_index(file));
    Ok(files)
}

fn describe(residence: &Residence, in_vain: usize) -> String {
    let Residence { bytes, resident, unmeasured, budget, timed_out } = *residence;
    let remarks = [
        timed_out.then(|| "its `timeout` ran out".to_owned()),
        (!timed_out && bytes > budget).then(|| format!("the budget, `max_size`, is {}", ByteSize(budget))),
        (!timed_out && resident < bytes.min(budget) / 2)
            .then(|| "the rest did not stay, for lack of memory or because its file system caches nothing".to_owned()),
        (unmeasured > 0).then(|| {
            format!("{} of that was read and cannot be measured, as this user may not write it", ByteSize(unmeasured))
        }),
        (in_vain > 0).then(|| {
            format!(
                "left out {}, whose pages BeeGFS drops when the job opens them",
                text::count(in_vain as u64, "index file")
            )
        }),
    ];
    let remarks: String = remarks.iter().flatten().map(|remark| format!("; {remark}")).collect();
    format!("{} of {} is in the page cache{remarks}", ByteSize(resident), ByteSize(bytes))
}
