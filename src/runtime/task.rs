//! A command that runs to its end where the job would run: in its image, with its mounts and its environment.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use serde_json::Value;

use super::remote::Beat;
use super::{LaunchSpec, Liveness, Runtime, Variables};
use crate::config::{Accelerator, Gpus, HumanDuration, Scalar};
use crate::data::{StagingDir, user_paths};
use crate::domain::run::{Exit, LaunchError};
use crate::progress_sink::ProgressSink;
use crate::runtime::accelerator;
use crate::shim::{NodeFolder, log, protocol};
use crate::store::{Snapshot, Store};
use crate::sys::{self, files, holders, lock, mounts, reading};
use crate::text;

/// Begins a line of JSON from one of trainctl's own scripts.
const REPORT: &str = "trainctl-report ";

const LAST_LINES: usize = 12;

pub struct Task {
    /// For people. Two of one name do not run at once.
    pub name: String,
    pub command: Vec<Scalar>,
    pub env: Vec<(&'static str, String)>,
    pub takes_gpus: bool,
    pub timeout: HumanDuration,
}

/// The runtime refused it, as it would the job.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct NotStarted(String);

pub struct TaskOutput {
    pub reports: Vec<Value>,
    pub log: PathBuf,
}

impl Task {
    pub fn new(name: impl Into<String>, command: Vec<Scalar>, timeout: HumanDuration) -> Self {
        Self { name: name.into(), command, env: Vec::new(), takes_gpus: false, timeout }
    }

    /// Its failure is an error that shows the end of its log.
    pub fn run(&self, store: &Store, snapshot: &Snapshot, sink: &dyn ProgressSink) -> Result<TaskOutput> {
        let snapshot = Arc::new(self.in_the_jobs_place(snapshot));
        let host = snapshot.config.docker.as_ref().and_then(|docker| docker.hosts.first());
        let key = host.map_or_else(|| self.name.clone(), |host| format!("{} on {}", self.name, host.name));
        let home = store.file("tasks").join(crate::data::digest(&key));
        files::create_private_dir(&home).with_context(|| format!("cannot create {}", home.display()))?;
        let waiting = |holder: &str| {
            sink.progress(&format!("waiting for {holder}, which runs {}", self.name));
            !sink.is_cancelled()
        };
        let _lock = lock::wait_for(&home.join("lock"), false, waiting)?;
        // That lock may hold for this host alone.
        let alone = || StagingDir::open_alone(&watchers(&home), &format!("running {}", self.name), sink);
        let _watching = (!mounts::is_local(&home)).then(alone).transpose()?;
        sink.check_cancelled()?;
        // A container has it mounted.
        if let Some(dir) = snapshot.config.checkpoint_home().filter(|_| snapshot.config.docker.is_some()) {
            files::create_dir_all(dir).with_context(|| format!("cannot create checkpoints.dir {}", dir.display()))?;
        }
        let at = |folder: PathBuf| {
            let attempt_id = format!("task-{}", folder.file_name().unwrap_or_default().display());
            // Tasks run side by side, and a launch clears away what has its label.
            super::for_nodes(&snapshot, &home, &attempt_id, &[NodeFolder::new(folder)]).remove(0)
        };
        // One whose trainctl was killed may still be writing what this one is about to.
        for earlier in runs_in(&home)? {
            if !reading::entry(&earlier.join("closed")).exists()? {
                end(&mut *at(earlier.clone()))?;
            }
            let _ = fs::remove_dir_all(earlier);
        }

        let folder = NodeFolder::new(home.join(sys::unique_token()));
        let mut runtime = at(folder.path().to_owned());
        let value = |name: &String| Some((name.clone(), std::env::var(name).ok()?));
        let passed: Variables = snapshot.config.job.pass_env.iter().filter_map(value).collect();
        let launch = LaunchSpec::new(&snapshot.config, passed).map_err(LaunchError::refused);
        let launched =
            launch.and_then(|launch| runtime.launch(&launch)).map_err(|error| NotStarted(error.message).into());
        let ran = launched.and_then(|()| self.watch(&mut *runtime, &folder, sink));
        end(&mut *runtime)?;
        folder.tidy();
        let _ = folder.request("closed");
        ran
    }

    fn in_the_jobs_place(&self, snapshot: &Snapshot) -> Snapshot {
        let mut snapshot = snapshot.clone();
        snapshot.config = snapshot.config.on_one_node(None);
        snapshot.config.slurm.iter_mut().for_each(|slurm| slurm.save_before = HumanDuration(Duration::ZERO));
        let visible_variable = accelerator::of(&snapshot.config).terms().visible_variable;
        let has_no_driver = snapshot.config.job.accelerator == Accelerator::Nvidia
            && !snapshot.config.is_remote()
            && !Path::new("/dev/nvidiactl").exists();
        let job = &mut snapshot.config.job;
        (job.script, job.command, job.probe) = (None, Some(self.command.clone()), false);
        (job.args, job.torchrun_args) = Default::default();
        if snapshot.config.blend.is_none() {
            job.env.retain(|_, value| !value.0.contains("{{data."));
        }
        // They are hidden and not left out, because NVIDIA's libraries need the driver even to be imported.
        let hidden = (!self.takes_gpus).then(|| (visible_variable, String::new()));
        let set: Vec<_> = self.env.iter().cloned().chain(hidden).collect();
        job.env.extend(set.iter().map(|(name, value)| ((*name).to_owned(), Scalar(value.clone()))));
        job.pass_env.retain(|name| !set.iter().any(|(own, _)| own == name));
        if let Some(docker) = snapshot.config.docker.as_mut().filter(|_| has_no_driver) {
            docker.gpus = Gpus::None;
        }
        snapshot
    }

    fn watch(&self, runtime: &mut dyn Runtime, folder: &NodeFolder, sink: &dyn ProgressSink) -> Result<TaskOutput> {
        let log = folder.file(protocol::LOG);
        let (mut began, mut offset, mut reports, mut last_lines) = (Instant::now(), 0, Vec::new(), Vec::new());
        loop {
            let liveness = runtime.liveness();
            let is_over = matches!(liveness, Liveness::Exited(_) | Liveness::Absent);
            let take_in = |line: &str| match line
                .split_once(REPORT)
                .and_then(|(_, json)| serde_json::from_str::<Value>(json).ok())
            {
                Some(report) => {
                    if let Some(lock) = report["waits_for"].as_str() {
                        let holder = holders::of_lock(&runtime.host_path(Path::new(lock)).unwrap_or_default());
                        sink.note(&format!("{}: waiting for {holder}, which holds {lock}", self.name));
                    }
                    reports.push(report);
                }
                None if line.trim().is_empty() => {}
                None => {
                    last_lines.drain(..last_lines.len().saturating_sub(LAST_LINES - 1));
                    last_lines.push(format!("{line:.300}"));
                }
            };
            offset = log::read_lines(&log, offset, is_over, take_in).unwrap_or(offset);
            sink.check_cancelled()?;
            if let Some(error) = reports.iter().find_map(|report| report["error"].as_str()).filter(|_| is_over) {
                bail!("{}: {error}", self.name);
            }
            let failure = match liveness {
                Liveness::Exited(Exit { code: Some(0), .. }) => return Ok(TaskOutput { reports, log }),
                Liveness::Exited(Exit { not_started: Some(why), .. }) if !why.contains(protocol::CHECK_THE_PROGRAM) => {
                    bail!(NotStarted(format!("{} could not start: {why}", self.name)))
                }
                Liveness::Exited(Exit { not_started: Some(why), .. }) => {
                    let fix = "correct its name, or install it where the job runs";
                    bail!("{} could not start: {}", self.name, why.replace(protocol::CHECK_THE_PROGRAM, fix))
                }
                Liveness::Exited(exit) => exit.to_string(),
                Liveness::Absent => "vanished".to_owned(),
                Liveness::Running
                    if runtime.patience_with_its_queue().is_some() && folder.is_claimed() == Ok(false) =>
                {
                    let held = runtime.held_back().map(|why| format!(": {why}")).unwrap_or_default();
                    sink.progress(&format!("{} waits in the queue{held}", self.name));
                    std::thread::sleep(Duration::from_millis(100));
                    began = Instant::now();
                    continue;
                }
                _ if began.elapsed() > self.timeout.0 => {
                    format!("was killed after {}; raise its `timeout`", self.timeout)
                }
                _ => {
                    let line = last_lines.last().map_or("running", String::as_str);
                    if began.elapsed() > Duration::from_secs(2) {
                        sink.progress(&format!("[{}] {}: {line}", text::span(began.elapsed()), self.name));
                    }
                    std::thread::sleep(
                        (began.elapsed() / 20).clamp(Duration::from_millis(2), Duration::from_millis(100)),
                    );
                    continue;
                }
            };
            let end: String = last_lines.iter().map(|line| format!("\n  {line}")).collect();
            bail!("{} {failure}. Its log is {}{end}", self.name, log.display());
        }
    }
}

/// Those whose trainctl was killed: nothing keeps their deadlines, and they may hold the GPUs. Returns their folders.
pub fn end_abandoned_tasks(store: &Store) -> Vec<NodeFolder> {
    let entries = |folder: PathBuf| fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path());
    let is_unwatched = |home: &PathBuf| {
        lock::is_held(&home.join("lock")).is_ok_and(|held| !held)
            && StagingDir::is_attended(&watchers(home)).is_ok_and(|attended| !attended)
    };
    let unwatched = entries(store.file("tasks")).filter(is_unwatched);
    let folders = unwatched.flat_map(|home| runs_in(&home)).flatten().map(NodeFolder::new);
    // One that is still in a queue must never start.
    let folders =
        folders.filter(|folder| folder.report().is_ok_and(|report| report.exit.is_none()) && folder.revoke().is_ok());
    let lives = |folder: &NodeFolder| folder.shim_holds_its_lock() == Ok(true) || Beat::default().is_heard(folder);
    folders.filter(|folder| lives(folder) && folder.request(protocol::REQUEST_KILL).is_ok()).collect()
}

/// Where whoever runs a task shows that it still does.
fn watchers(home: &Path) -> PathBuf {
    home.join(".watchers")
}

/// The folder of each run of a task that has not been cleared away.
fn runs_in(home: &Path) -> Result<Vec<PathBuf>> {
    let names = user_paths::names(home)?.into_iter().flatten();
    Ok(names.filter(|name| name != "lock").map(|name| home.join(name)).collect())
}

fn end(runtime: &mut dyn Runtime) -> Result<()> {
    let deadline = Instant::now() + Duration::from_secs(60);
    while runtime.liveness() == Liveness::Running && Instant::now() < deadline {
        runtime.kill()?;
        std::thread::sleep(Duration::from_millis(10));
    }
    runtime.clean_up()
}
