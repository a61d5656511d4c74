//! `trainctl prepare`: downloads, then the user's preparation commands, then tokenizing and blending the data.

use anyhow::{Result, anyhow, bail};
use bytesize::ByteSize;

use super::checks::{Findings, mounts};
use super::{Prelaunch, blend};
use crate::config::{Blend, Config, DataConfig};
use crate::data::download::hub_tokenizer;
use crate::data::prepare::{DataPlan, Urgency, WorkShare};
use crate::data::{Manifest, download};
use crate::domain::framework;
use crate::store::Snapshot;
use crate::sys::{files, reading};
use crate::text;

/// The result of [`Prelaunch::prepare`].
#[derive(Default)]
pub struct Prepared {
    /// `None` if the config has no `[data]`, or if other machines have yet to finish their shards.
    pub manifest: Option<Manifest>,
    /// How many source files were tokenized this time.
    pub converted_files: usize,
}

impl Prelaunch<'_> {
    /// Does whatever is out of date, and sets the blend in `snapshot`'s config once all of the data is ready.
    ///
    /// With a `shard`, this machine tokenizes only its own share of the files.
    pub fn prepare(&self, snapshot: &mut Snapshot, shard: Option<WorkShare>, urgency: Urgency) -> Result<Prepared> {
        self.download(&snapshot.config)?;
        snapshot.config.blend = None;
        for command in &snapshot.config.prepare {
            if shard.is_some() {
                self.require_up_to_date(&snapshot.config, command)?;
            } else {
                self.run_if_due(snapshot, command)?;
            }
        }

        let config = &snapshot.config;
        let Some(data) = &config.data else {
            mounts::remember_data_mounts(config, std::iter::empty());
            return Ok(Prepared::default());
        };
        let prepared = self.prepare_data(config, data, shard, urgency)?;
        if let Some(manifest) = &prepared.manifest {
            snapshot.config.blend = Some(blend::with_folders(manifest.blend(&data.output), config));
            if prepared.converted_files > 0 {
                self.compare_with_auto_tokenizer(snapshot);
            }
        }
        Ok(prepared)
    }

    /// Deletes prepared data that the config no longer uses, and returns how many bytes that freed.
    pub fn clean(&self, config: &Config) -> Result<u64> {
        let Some(data) = &config.data else { return Ok(0) };
        // The contents follow from the rest, and a job that trainctl 0.1.0 launched has none.
        let blend_of = |config: &Config| config.blend.clone().map(|blend| Blend { contents: Vec::new(), ..blend });
        if self.running_config.is_some_and(|running| blend_of(running) != blend_of(config)) {
            bail!("the running job still uses the earlier data; clean up after `trainctl restart`");
        }
        valid_plan(config, data)?.clean(self.sink)
    }

    fn download(&self, config: &Config) -> Result<()> {
        for wanted in &config.download {
            if download::is_done(wanted)? {
                continue;
            }
            let fetched = download::fetch(wanted, self.sink)?;
            let files = text::pluralize(fetched.downloaded, "file");
            self.sink.note(&format!("downloaded {files} to {}", fetched.output.display()));
        }
        if let Some((id, folder)) = hub_tokenizer::missing(config)? {
            hub_tokenizer::fetch(id, &folder, self.sink)?;
            self.sink.note(&format!("fetched the tokenizer of {id} to {}", folder.display()));
        }
        Ok(())
    }

    fn prepare_data(
        &self,
        config: &Config,
        data: &DataConfig,
        shard: Option<WorkShare>,
        urgency: Urgency,
    ) -> Result<Prepared> {
        let plan = valid_plan(config, data)?;
        mounts::remember_data_mounts(config, plan.files());
        for note in &plan.notes {
            self.sink.note(note);
        }
        for warning in &plan.warnings {
            self.sink.warn(warning);
        }

        let converted_files = plan.convert(shard, self.sink)?;
        if converted_files > 0 {
            self.sink.note(&format!("converted {}", text::pluralize(converted_files as u64, "file")));
        }
        if shard.is_some() && !plan.pending_groups()?.is_empty() {
            return Ok(Prepared { manifest: None, converted_files });
        }

        let mut datasets = plan.check_datasets();
        let _staging = plan.filter(&mut datasets, urgency, self.sink)?;
        let (manifest, warnings) = plan.manifest(datasets, train_tokens(config)).map_err(combine_errors)?;
        for warning in &warnings {
            self.sink.warn(warning);
        }
        plan.publish(&manifest, &format!("{} in {}", config.name, config.workdir.display()))?;
        self.report_unused_data(&plan);
        Ok(Prepared { manifest: Some(manifest), converted_files })
    }

    /// This is only a note, so a failure to list the files is ignored.
    fn report_unused_data(&self, plan: &DataPlan<'_>) {
        let bytes: u64 = plan.unused_paths().iter().flatten().map(|path| files::size_of(path)).sum();
        if bytes > 0 {
            let unused = ByteSize(bytes);
            self.sink.note(&format!(
                "note: {unused} of earlier data is no longer used; `trainctl prepare --clean` deletes it"
            ));
        }
    }
}

/// Plans the data's preparation, and fails if the plan has any problem.
fn valid_plan<'a>(config: &'a Config, data: &'a DataConfig) -> Result<DataPlan<'a>> {
    let plan = DataPlan::of(config, data, &|_| false);
    if plan.problems.is_empty() { Ok(plan) } else { Err(combine_errors(plan.problems)) }
}

/// Makes one error of several. An unavailable mount is reported alone, since it may have caused the others.
fn combine_errors(mut errors: Vec<anyhow::Error>) -> anyhow::Error {
    if let Some(outage) = errors.iter().position(reading::is_transient) {
        return errors.swap_remove(outage);
    }
    let mut findings = Findings::default();
    findings.add_errors(&errors);
    findings.into_result().err().unwrap_or_else(|| anyhow!("the data cannot be prepared"))
}

/// How many tokens the run trains on: `data.train_tokens`, or else what follows from the job's arguments.
fn train_tokens(config: &Config) -> Option<u64> {
    if let Some(tokens) = config.data.as_ref()?.train_tokens {
        return Some(tokens.0);
    }
    let setting = |name: &str| framework::setting(config, name)?.parse::<u64>().ok();
    let samples = match setting("train_samples") {
        Some(samples) => samples,
        None => setting("train_iters")?.checked_mul(setting("global_batch_size")?)?,
    };
    samples.checked_mul(setting("seq_length").or_else(|| setting("sequence_length"))?)
}
