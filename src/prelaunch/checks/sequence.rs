//! Every check in one pass.

use std::path::{Path, PathBuf};

use super::Prelaunch;
use crate::checkpoint::manager::CheckpointManager;
use crate::config::{Blend, Config};
use crate::data::prepare::DataPlan;
use crate::data::{Prefix, Split, download};
use crate::prelaunch::checks::{self, Findings, datasets, port};
use crate::store::Snapshot;
use crate::sys::disk;

/// For the journal and the first of the log.
const LEAST_RUNTIME_ROOM: u64 = 64 << 20;

impl Prelaunch<'_> {
    /// It gives `snapshot` the blend of the data as far as that is there, and returns Bridge's version.
    pub fn check(&self, snapshot: &mut Snapshot, ignore_other_jobs: bool, findings: &mut Findings) -> Option<String> {
        snapshot.config.blend = None;
        // Every other finding would be about the empty folder underneath, and some checks create folders.
        let missing = checks::mounts::missing(&snapshot.config);
        if !missing.is_empty() {
            findings.problems.extend(missing.iter().map(ToString::to_string));
            return None;
        }
        let mut of_the_host = checks::check_files(snapshot, self.live);
        if !snapshot.config.is_remote() {
            checks::check_docker(snapshot, &mut of_the_host, self.sink);
            self.check_devices(snapshot, ignore_other_jobs, findings);
        }
        let can_run = of_the_host.problems.is_empty() || checks::can_run_a_task(snapshot);
        findings.problems.extend(of_the_host.problems);
        findings.warnings.extend(of_the_host.warnings);

        let config = &snapshot.config;

        let urls = config
            .alert
            .iter()
            .filter(|alert| alert.command.is_empty())
            .map(|alert| ("an [[alert]]", &alert.url, &alert.url_file));
        for (table, url, file) in
            urls.chain(config.heartbeat.iter().map(|beat| ("[heartbeat]", &beat.url, &beat.url_file)))
        {
            findings.problems.extend(
                crate::alert::url(url.as_deref(), file.as_deref()).err().map(|why| format!("{table}: {why:#}")),
            );
        }
        findings.problems.extend(port::taken(config).filter(|_| self.live.is_none()));
        check_room(snapshot, findings);
        super::layout::check(config, findings);
        let mut to_come = Vec::new();
        for wanted in &config.download {
            let is_done = download::is_done(wanted).map_err(|error| findings.problems.push(format!("{error:#}")));
            to_come.extend((is_done != Ok(true)).then_some(&wanted.output));
        }
        for step in &config.prepare {
            findings.problems.extend(super::prepare_commands::missing_inputs(step, &|path| is_to_come(&to_come, path)));
            findings.problems.extend(super::prepare_commands::out_of_reach(snapshot, step));
            let is_due = self.is_due(config, step).map_err(|error| findings.problems.push(format!("{error:#}")));
            to_come.extend((is_due != Ok(false)).then_some(&step.outputs).into_iter().flatten());
        }
        if let Some(data) = &config.data {
            let plan = DataPlan::of(config, data, &|path| is_to_come(&to_come, path));
            let (prefixes, manifest) = datasets::check(config, &plan, to_come.is_empty(), findings);
            let blend = manifest.map_or_else(|| so_far(config, &prefixes), |manifest| manifest.blend(&data.output));
            snapshot.config.blend = Some(super::with_its_folders(blend, config));
        }
        // This comes first because it makes root act as the run's owner.
        let open = || self.store.open_for_writing().map_err(|error| findings.problems.push(format!("{error:#}")));
        let is_open = can_run.then(open) == Some(Ok(()));
        let can_execute = checks::file_systems::check(&snapshot.config, findings);
        (is_open && can_execute).then(|| self.check_nodes(snapshot, ignore_other_jobs, findings))?
    }
}

fn is_to_come(outputs: &[&PathBuf], path: &Path) -> bool {
    outputs.iter().any(|output| path.starts_with(output) || output.starts_with(path))
}

/// Stands in for a blend that is yet to be prepared.
fn so_far(config: &Config, prefixes: &[Prefix]) -> Blend {
    let output = config.data.as_ref().map(|data| data.output.clone()).unwrap_or_default();
    let of = |split: Split, is_declared: bool| {
        let there: Vec<_> =
            prefixes.iter().filter(|entry| entry.split == split).map(|entry| (1.0, entry.prefix.clone())).collect();
        if there.is_empty() && is_declared { vec![(1.0, output.join(Blend::NOT_PREPARED))] } else { there }
    };
    let has_validation = config.data.as_ref().is_some_and(|data| !data.validation.is_empty());
    let (file, cache) = (output.join(Blend::NOT_PREPARED), output.join(Blend::NOT_PREPARED));
    Blend { train: of(Split::Train, true), valid: of(Split::Valid, has_validation), file, cache, ..Blend::default() }
}

/// A launch prunes first, and refuses only if that does not help.
fn check_room(snapshot: &Snapshot, findings: &mut Findings) {
    let forecast = CheckpointManager::new(snapshot).and_then(|manager| manager.forecast()).ok().flatten();
    findings.warnings.extend(forecast.and_then(|forecast| forecast.warning()));

    let runtime_dir = &snapshot.config.runtime_dir;
    let free = runtime_dir.ancestors().find_map(|folder| disk::free(folder).ok()).flatten();
    if let Some((free, _)) = free.filter(|(free, _)| *free < LEAST_RUNTIME_ROOM) {
        let (folder, free) = (runtime_dir.display(), bytesize::ByteSize(free));
        findings
            .warnings
            .push(format!("{folder} has {free} free, and the job's log goes there; make room, or move runtime_dir"));
    }
}
