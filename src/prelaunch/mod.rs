//! All that comes before a launch: check, download, the user's own steps, prepare the data, prewarm.

mod check;
pub mod checks;
mod dry_run;
pub mod layout;
mod nodes;
mod prepare_commands;
mod prewarm;

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail};
use bytesize::ByteSize;
use serde::Serialize;
use serde::de::DeserializeOwned;

pub use dry_run::DryRun;
pub use prewarm::Warmed;

use crate::config::{Blend, Config, DataConfig};
use crate::data::prepare::{DataPlan, Part};
use crate::data::{self, Manifest, Tokenizer, download, indexed, user_paths};
use crate::prelaunch::checks::{Findings, mounts};
use crate::progress_sink::ProgressSink;
use crate::store::{Snapshot, Store};
use crate::sys::{files, reading};
use crate::text;

pub struct Prelaunch<'a> {
    /// The real run's, since the scratch run has the same data.
    pub store: &'a Store,
    pub sink: &'a dyn ProgressSink,
    /// The config of the run's own job, while that lives.
    pub live: Option<&'a Config>,
}

#[derive(Default)]
pub struct Prepared {
    /// `None` with no `[data]`, and while other machines have shares of it to do.
    pub manifest: Option<Manifest>,
    pub converted_files: usize,
}

impl Prelaunch<'_> {
    /// Gives `snapshot` its blend.
    pub fn prepare(&self, snapshot: &mut Snapshot, part: Option<Part>) -> Result<Prepared> {
        for wanted in &snapshot.config.download {
            if download::is_done(wanted)? {
                continue;
            }
            let fetched = download::fetch(wanted, self.sink)?;
            let files = text::count(fetched.downloaded, "file");
            self.sink.note(&format!("downloaded {files} to {}", fetched.output.display()));
        }
        snapshot.config.blend = None;
        snapshot.config.prepare.iter().try_for_each(|step| self.run_step(snapshot, step, part.is_some()))?;
        let config = &snapshot.config;
        let Some(data) = &config.data else {
            mounts::remember_those_of_the_data(config, std::iter::empty());
            return Ok(Prepared::default());
        };
        let plan = sound_plan(config, data)?;
        mounts::remember_those_of_the_data(config, plan.files());
        plan.understood.iter().for_each(|line| self.sink.note(line));
        plan.warnings.iter().for_each(|line| self.sink.warn(line));

        let converted_files = plan.convert(part, self.sink)?;
        if converted_files > 0 {
            self.sink.note(&format!("converted {}", text::count(converted_files as u64, "file")));
        }
        if part.is_some() && !plan.to_do()?.is_empty() {
            return Ok(Prepared { manifest: None, converted_files });
        }
        let (manifest, warnings) = plan.manifest(plan.datasets(), train_tokens(config)).map_err(as_one)?;
        warnings.iter().for_each(|line| self.sink.warn(line));
        plan.publish(&manifest, &format!("{} in {}", config.name, config.workdir.display()))?;
        // This is only for a note.
        let unused: u64 = plan.leftovers().iter().flatten().map(|path| files::size_of(path)).sum();
        if unused > 0 {
            let unused = ByteSize(unused);
            self.sink.note(&format!(
                "note: {unused} of earlier data is no longer used; `trainctl prepare --clean` deletes it"
            ));
        }
        snapshot.config.blend = Some(with_its_folders(manifest.blend(&data.output), config));
        Ok(Prepared { manifest: Some(manifest), converted_files })
    }

    /// Returns the bytes that it freed.
    pub fn clean(&self, config: &Config) -> Result<u64> {
        let Some(data) = &config.data else { return Ok(0) };
        if self.live.is_some_and(|live| live.blend != config.blend) {
            bail!("the run is active on the earlier data; clean up after `trainctl restart`");
        }
        sound_plan(config, data)?.clean(self.sink)
    }

    /// What was noted when this work was last done.
    fn recall<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>> {
        Ok(user_paths::text_bytes(&self.memo(name))?.and_then(|bytes| serde_json::from_slice(&bytes).ok()))
    }

    fn remember(&self, name: &str, memo: Option<impl Serialize>) -> Result<()> {
        let path = self.memo(name);
        let stored = match memo {
            Some(memo) => files::create_private_dir(&self.store.file("done"))
                .and_then(|()| files::replace_durably(&path, &serde_json::to_vec(&memo)?, files::PRIVATE)),
            None => reading::of(&path, |path| fs::remove_file(path)).known().map(drop).map_err(Into::into),
        };
        stored.with_context(|| format!("cannot write {}", path.display()))
    }

    fn memo(&self, name: &str) -> PathBuf {
        self.store.file("done").join(format!("{}.json", data::digest(&name)))
    }
}

fn sound_plan<'a>(config: &'a Config, data: &'a DataConfig) -> Result<DataPlan<'a>> {
    let plan = DataPlan::of(config, data, &|_| false);
    if plan.problems.is_empty() { Ok(plan) } else { Err(as_one(plan.problems)) }
}

/// An outage comes alone, since it may have caused the other problems.
fn as_one(mut problems: Vec<anyhow::Error>) -> anyhow::Error {
    if let Some(outage) = problems.iter().position(reading::is_transient) {
        return problems.swap_remove(outage);
    }
    let findings =
        Findings { problems: problems.iter().map(|error| format!("{error:#}")).collect(), warnings: Vec::new() };
    findings.into_result().err().unwrap_or_else(|| anyhow!("the data cannot be prepared"))
}

/// `None` unless all of the data is prepared. It writes nothing.
pub fn prepared_blend(config: &Config) -> Option<Blend> {
    let plan = DataPlan::of(config, config.data.as_ref()?, &|_| false);
    let (manifest, _) = (plan.problems.is_empty() && plan.to_do().ok()?.is_empty())
        .then(|| plan.manifest(plan.datasets(), None))?
        .ok()?;
    Some(with_its_folders(manifest.blend(&plan.data.output), config))
}

/// Each file's folder, and the one that it really lies in if a link leads to it.
fn with_its_folders(blend: Blend, config: &Config) -> Blend {
    let tokenizer = config.data.iter().flat_map(|data| &data.tokenizer);
    let tokenizer = tokenizer.map(|path| {
        Tokenizer::locate(path).unwrap_or_else(|_| if path.is_dir() { path.join(".") } else { path.clone() })
    });
    let files = blend.prefixes().flat_map(indexed::files_of).chain(tokenizer);
    // A folder that cannot be looked at just now is mounted all the same.
    let files = files.filter(|file| user_paths::exists(file).unwrap_or_else(|why| why.is_transient));
    let folder_of = |file: PathBuf| {
        if file.is_dir() { Some(file.components().collect()) } else { file.parent().map(Path::to_owned) }
    };
    let folders: BTreeSet<PathBuf> = files
        .flat_map(|file| [file.canonicalize().unwrap_or_else(|_| user_paths::real(&file)), file])
        .filter_map(folder_of)
        .collect();
    Blend { folders: folders.into_iter().filter(|folder| folder.parent().is_some()).collect(), ..blend }
}

/// As the config gives it, or as the job's arguments do.
fn train_tokens(config: &Config) -> Option<u64> {
    let setting = |name: &str| crate::domain::framework::setting(config, name)?.parse::<u64>().ok();
    let samples =
        setting("train_samples").or_else(|| setting("train_iters")?.checked_mul(setting("global_batch_size")?));
    let given = config.data.as_ref()?.train_tokens.map(|count| count.0);
    given.or_else(|| samples?.checked_mul(setting("seq_length").or_else(|| setting("sequence_length"))?))
}
