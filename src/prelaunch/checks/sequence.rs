//! Runs all the checks in order, and skips those that an earlier problem would make meaningless.

use std::path::{Path, PathBuf};

use super::{Findings, datasets, engine, file_systems, free_space, job_files, mounts, parallelism, port};
use crate::alert;
use crate::config::Config;
use crate::data::download;
use crate::data::prepare::DataPlan;
use crate::prelaunch::{Prelaunch, blend, prepare_commands};
use crate::store::Snapshot;

impl Prelaunch<'_> {
    /// Runs every check, and returns the version of Megatron-Bridge that the job would use, if that is known.
    ///
    /// It also updates `snapshot`. The blend is set, provisionally if the data is not prepared yet, and a spare takes
    /// the place of any Docker host that fails its checks.
    pub fn check(&self, snapshot: &mut Snapshot, ignore_other_jobs: bool, findings: &mut Findings) -> Option<String> {
        snapshot.config.blend = None;
        // With a mount missing, the other checks would examine the empty mount point, and some would create folders
        // there.
        let missing_mounts = mounts::missing(&snapshot.config);
        if !missing_mounts.is_empty() {
            findings.problems.extend(missing_mounts.iter().map(ToString::to_string));
            return None;
        }

        let mut basics = job_files::check_files(snapshot, self.running_config);
        // For a job on other hosts, `check_nodes` makes these checks there.
        if !snapshot.config.is_remote() {
            engine::check_docker(snapshot, &mut basics, self.sink);
            self.check_devices(snapshot, ignore_other_jobs, findings);
        }
        let can_run_tasks = basics.problems.is_empty() || can_run_task(snapshot);
        findings.append(basics);

        check_alert_urls(&snapshot.config, findings);
        // A job that is running holds the port itself.
        if self.running_config.is_none()
            && let Some(problem) = port::find_conflict(&snapshot.config)
        {
            findings.problems.push(problem);
        }
        free_space::check(snapshot, findings);
        parallelism::check(&snapshot.config, findings);
        let pending = self.check_preparation(snapshot, findings);
        check_data_and_set_blend(&mut snapshot.config, &pending, findings);

        // The store is opened before any file system is tried out, because that makes root act as the run's owner.
        let store_is_open =
            can_run_tasks && self.store.open_for_writing().inspect_err(|error| findings.add_error(error)).is_ok();
        let runtime_dir_works = file_systems::check(&snapshot.config, findings);
        if !store_is_open || !runtime_dir_works {
            return None;
        }
        self.check_nodes(snapshot, ignore_other_jobs, findings)
    }

    /// Checks the downloads and the preparation commands, and returns the outputs that they have yet to create.
    fn check_preparation(&self, snapshot: &Snapshot, findings: &mut Findings) -> PendingOutputs {
        let config = &snapshot.config;
        let mut pending = PendingOutputs::default();
        for wanted in &config.download {
            let is_done = download::is_done(wanted).inspect_err(|error| findings.add_error(error)).unwrap_or(false);
            if !is_done {
                pending.0.push(wanted.output.clone());
            }
        }
        match download::hub_tokenizer::missing(config) {
            Ok(None) => {}
            Ok(Some((id, folder))) => {
                findings
                    .warnings
                    .push(format!("`{id}` is not a folder here, so its tokenizer is fetched from the Hub"));
                pending.0.push(folder);
            }
            Err(error) => findings.add_error(&error),
        }
        for command in &config.prepare {
            findings.problems.extend(prepare_commands::missing_inputs(command, &|path| pending.overlaps(path)));
            if let Err(error) = prepare_commands::require_mounted(snapshot, command) {
                findings.add_error(&error);
            }
            let is_due = self.is_due(config, command).inspect_err(|error| findings.add_error(error)).unwrap_or(true);
            if is_due {
                pending.0.extend_from_slice(&command.outputs);
            }
        }
        pending
    }
}

/// The paths that downloads and preparation commands will create before the launch. They may be missing for now.
#[derive(Default)]
struct PendingOutputs(Vec<PathBuf>);

impl PendingOutputs {
    /// Whether `path` is one of the outputs, lies inside one, or contains one.
    fn overlaps(&self, path: &Path) -> bool {
        self.0.iter().any(|output| path.starts_with(output) || output.starts_with(path))
    }
}

/// Whether a command could be run in the job's environment, whatever else may be wrong with the job.
pub fn can_run_task(snapshot: &Snapshot) -> bool {
    let config = &snapshot.config;
    let has_folders = config.workdir.is_dir() && !config.checkpoints.dir.as_ref().is_some_and(|dir| dir.is_file());
    if !has_folders || !mounts::missing(config).is_empty() {
        return false;
    }
    match &config.docker {
        // The engines of other hosts are checked later, each on its own.
        Some(settings) if !config.is_remote() => {
            engine::is_ready(snapshot, settings) && job_files::missing_mount_sources(settings).is_empty()
        }
        _ => true,
    }
}

/// Checks that the URL of each alert and of the heartbeat can be read. Nothing is sent.
fn check_alert_urls(config: &Config, findings: &mut Findings) {
    let mut check = |table: &str, url: Option<&str>, url_file: Option<&Path>| {
        if let Err(why) = alert::url(url, url_file) {
            findings.problems.push(format!("{table}: {why:#}"));
        }
    };
    for alert in config.alert.iter().filter(|alert| alert.command.is_empty()) {
        check("an [[alert]]", alert.url.as_deref(), alert.url_file.as_deref());
    }
    if let Some(heartbeat) = &config.heartbeat {
        check("[heartbeat]", heartbeat.url.as_deref(), heartbeat.url_file.as_deref());
    }
}

fn check_data_and_set_blend(config: &mut Config, pending: &PendingOutputs, findings: &mut Findings) {
    let Some(data) = &config.data else { return };
    let plan = DataPlan::of(config, data, &|path| pending.overlaps(path));
    let has_all_sources = pending.0.is_empty();
    let (existing, manifest) = datasets::check(config, &plan, has_all_sources, findings);
    let blend = match manifest {
        Some(manifest) => manifest.blend(&data.output),
        None => blend::provisional(data, &existing),
    };
    config.blend = Some(blend::with_folders(blend, config));
}
