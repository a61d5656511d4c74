//! Runs a command to its end where the job would run: in the job's image, with its mounts and its environment.
//!
//! Checks, preparation commands and prewarming are all tasks. A task is launched like a job, under a shim and by the
//! same runtime. Each task has a directory below `tasks/` in the run's store, which holds a lock and the folder of the
//! task's latest [`execution`].

mod execution;

use std::collections::VecDeque;
use std::fs;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail};
use serde_json::Value;

use super::accelerator;
use super::interface::{Liveness, Runtime};
use super::placement::TASK_PREFIX;
use crate::config::{Accelerator, CommandLine, Config, Gpus, HumanDuration, Scalar};
use crate::data::StagingDir;
use crate::domain::run::Exit;
use crate::progress_sink::ProgressSink;
use crate::shim::{NodeFolder, log, protocol};
use crate::store::{Snapshot, Store};
use crate::sys::procfs::Process;
use crate::sys::reading::ReadError;
use crate::sys::{files, holders, lock, mounts};
use crate::text;
pub use execution::end_abandoned_tasks;
use execution::{Execution, LOCK_FILE, TASKS_DIR};

/// trainctl's own scripts report their results by printing this prefix, followed by one line of JSON.
const REPORT_PREFIX: &str = "trainctl-report ";
/// How many lines of a failed task's log its error shows.
const TAIL_LINES: usize = 12;

/// A command to run in the job's environment.
pub struct Task {
    /// What messages call the task.
    pub name: String,
    /// Names the task's folder, and is `name` by default. Two tasks with one key never run at the same time on a host.
    pub key: String,
    pub command: Vec<Scalar>,
    /// Variables that override the job's.
    pub env: Vec<(&'static str, String)>,
    /// Whether the job's GPUs are visible to the task.
    pub uses_gpus: bool,
    /// Whether torchrun runs the command as each of the job's ranks. Otherwise it runs once, on the first node.
    pub on_every_rank: bool,
    /// Time spent in a scheduler's queue does not count toward it.
    pub timeout: HumanDuration,
    /// Where to keep a copy of the log. The log itself is deleted when the task next runs.
    pub log_copy: Option<PathBuf>,
}

/// The error for a task that the runtime refused to launch. It would refuse the job for the same reason.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct NotStarted(String);

/// The result of a task that has succeeded.
pub struct TaskOutput {
    /// The JSON of each `trainctl-report` line that the task printed.
    pub reports: Vec<Value>,
    pub log: PathBuf,
}

impl TaskOutput {
    /// The value of `key` in each report that has a string there.
    pub fn texts(&self, key: &'static str) -> impl Iterator<Item = &str> {
        self.reports.iter().filter_map(move |report| report[key].as_str())
    }

    /// Whether any report has a string for `key`.
    pub fn has(&self, key: &'static str) -> bool {
        self.texts(key).next().is_some()
    }
}

impl Task {
    /// Makes a task with no extra variables and no GPUs.
    pub fn new(name: impl Into<String>, command: Vec<Scalar>, timeout: HumanDuration) -> Self {
        let name = name.into();
        Self {
            key: name.clone(),
            name,
            command,
            env: Vec::new(),
            uses_gpus: false,
            on_every_rank: false,
            timeout,
            log_copy: None,
        }
    }

    /// Runs the task, and waits for it. If it fails, the error shows the end of its log.
    pub fn run(&self, store: &Store, snapshot: &Snapshot, sink: &dyn ProgressSink) -> Result<TaskOutput> {
        let snapshot = Arc::new(self.as_job(snapshot));
        let config = &snapshot.config;
        let task_dir = self.directory(store, config);
        files::create_private_dir(&task_dir).with_context(|| format!("cannot create {}", task_dir.display()))?;

        let keep_waiting = |holder: &str| {
            sink.progress(&format!("waiting for {holder}, which runs {}", self.name));
            !sink.is_cancelled()
        };
        let _lock = lock::wait_for(&task_dir.join(LOCK_FILE), false, keep_waiting)?;
        // On a network file system, that lock may only exclude processes on this host.
        let _cross_host_lock = if mounts::is_local(&task_dir) {
            None
        } else {
            Some(StagingDir::open_exclusive(
                &execution::watchers_dir(&task_dir),
                &format!("running {}", self.name),
                sink,
            )?)
        };
        sink.check_cancelled()?;

        // The container mounts the checkpoint folder, so it has to exist.
        if config.docker.is_some()
            && let Some(dir) = config.checkpoint_dir_to_create()
        {
            files::create_dir_all(dir).with_context(|| format!("cannot create checkpoints.dir {}", dir.display()))?;
        }
        execution::remove_earlier_executions(&snapshot, &task_dir)?;

        let mut execution = Execution::new(&snapshot, &task_dir);
        let result = match execution.launch(config) {
            Ok(()) => self.wait(&mut execution, sink),
            Err(why) => Err(NotStarted(why).into()),
        };
        let cleaned_up = execution.kill_and_clean_up();
        if let Some(copy) = &self.log_copy {
            let _ = fs::copy(execution.nodes[0].0.file(protocol::LOG), copy);
        }
        cleaned_up?;
        execution.close();
        result
    }

    /// The task's directory. Each Docker host has its own, so that a task can run on all hosts at once.
    fn directory(&self, store: &Store, config: &Config) -> PathBuf {
        let key = match config.docker.as_ref().and_then(|docker| docker.hosts.first()) {
            Some(host) => format!("{} on {}", self.key, host.name),
            None => self.key.clone(),
        };
        store.file(TASKS_DIR).join(text::digest(&key))
    }

    /// Returns a snapshot for a job that runs this task instead of the training script.
    fn as_job(&self, snapshot: &Snapshot) -> Snapshot {
        let mut config = if self.on_every_rank { snapshot.config.clone() } else { snapshot.config.on_one_node(None) };
        if let Some(slurm) = &mut config.slurm {
            // A task has nothing to save, so it needs no warning before the time limit.
            slurm.save_before = HumanDuration(Duration::ZERO);
        }
        // Docker refuses to hand out GPUs where there is no driver. Only this machine can be checked for one.
        let lacks_driver = config.job.accelerator == Accelerator::Nvidia
            && !config.is_remote()
            && !Path::new("/dev/nvidiactl").exists();
        if lacks_driver && let Some(docker) = &mut config.docker {
            docker.gpus = Gpus::None;
        }

        let mut overrides = self.env.clone();
        if !self.uses_gpus {
            // The GPUs are hidden rather than left out, because NVIDIA's libraries need the driver even to be imported.
            overrides.push((accelerator::of(&config).terms().visible_variable, String::new()));
        }
        config.job.torchrun_args.clear();
        let launcher = if self.on_every_rank { CommandLine::torchrun_for_a_program(&config) } else { Vec::new() };
        let job = &mut config.job;
        job.script = None;
        job.command = Some(launcher.into_iter().map(Scalar).chain(self.command.clone()).collect());
        job.probe = false;
        job.args.clear();
        if config.blend.is_none() {
            // These placeholders cannot be filled in until the data is prepared.
            job.env.retain(|_, value| !value.0.contains("{{data."));
        }
        for (name, value) in overrides {
            job.env.insert(name.to_owned(), Scalar(value));
            job.pass_env.retain(|passed| passed != name);
        }

        let mut snapshot = snapshot.clone();
        snapshot.config = config;
        snapshot
    }

    /// Follows the task's logs until the task ends on every node, fails on one, times out or is cancelled.
    fn wait(&self, execution: &mut Execution, sink: &dyn ProgressSink) -> Result<TaskOutput> {
        let mut logs: Vec<TaskLog> = execution.nodes.iter().map(|(folder, _)| TaskLog::new(folder)).collect();
        let mut began = Instant::now();
        loop {
            let mut running = None;
            for (index, ((_, runtime), log)) in execution.nodes.iter_mut().zip(&mut logs).enumerate() {
                if !self.has_succeeded(&mut **runtime, log, sink)? {
                    running.get_or_insert(index);
                }
            }
            let Some(index) = running else {
                let log = logs[0].path.clone();
                return Ok(TaskOutput { reports: logs.into_iter().flat_map(|log| log.reports).collect(), log });
            };
            let ((folder, runtime), log) = (&execution.nodes[index], &logs[index]);
            if is_queued(&**runtime, folder) {
                let held = runtime.hold_reason().map(|why| format!(": {why}")).unwrap_or_default();
                sink.progress(&format!("{} waits in the queue{held}", self.name));
                std::thread::sleep(Duration::from_millis(100));
                began = Instant::now();
                continue;
            }
            if began.elapsed() > self.timeout.0 {
                return Err(self.failure(&format!("was killed after {}; raise its `timeout`", self.timeout), log));
            }
            if began.elapsed() > Duration::from_secs(2) {
                let line = log.tail.back().map_or("running", String::as_str);
                sink.progress(&format!("[{}] {}: {line}", text::format_duration(began.elapsed()), self.name));
            }
            // Poll quickly at first, since most tasks are short.
            std::thread::sleep((began.elapsed() / 20).clamp(Duration::from_millis(2), Duration::from_millis(100)));
        }
    }

    /// Polls one node. Returns false while the task may still be running there, and an error if it has failed.
    fn has_succeeded(&self, runtime: &mut dyn Runtime, log: &mut TaskLog, sink: &dyn ProgressSink) -> Result<bool> {
        let liveness = runtime.liveness();
        let has_ended = matches!(liveness, Liveness::Exited(_) | Liveness::Absent);
        let read = log.read_new_lines(has_ended, |report| {
            if let Some(lock) = report["waits_for"].as_str() {
                let holder = holders::lock_holder(&runtime.host_path(Path::new(lock)).unwrap_or_default());
                sink.note(&format!("{}: waiting for {holder}, which holds {lock}", self.name));
            }
        });
        sink.check_cancelled()?;
        // The last lines have the task's reports, so its result is unknown until they have been read.
        if matches!(liveness, Liveness::Exited(Exit { code: Some(0), .. }))
            && read.is_err_and(|error| ReadError::new(&log.path, &error).is_transient)
        {
            return Ok(false);
        }
        if has_ended && let Some(error) = log.reports.iter().find_map(|report| report["error"].as_str()) {
            bail!("{}: {error}", self.name);
        }
        match liveness {
            Liveness::Exited(Exit { code: Some(0), .. }) => Ok(true),
            Liveness::Exited(Exit { not_started: Some(why), .. }) => Err(self.start_error(&why)),
            Liveness::Exited(exit) => Err(self.failure(&exit.to_string(), log)),
            Liveness::Absent => Err(self.failure("vanished", log)),
            Liveness::Running | Liveness::Unreachable(_) | Liveness::Unreadable(_) => Ok(false),
        }
    }

    /// The error for a task that never started. A missing program is the task's own fault, so it is no [`NotStarted`].
    fn start_error(&self, why: &str) -> anyhow::Error {
        if why.contains(protocol::CANNOT_RUN_ADVICE) {
            let fix = "correct its name, or install it where the job runs";
            anyhow!("{} could not start: {}", self.name, why.replace(protocol::CANNOT_RUN_ADVICE, fix))
        } else {
            NotStarted(format!("{} could not start: {why}", self.name)).into()
        }
    }

    /// The error for a task that started and did not succeed.
    fn failure(&self, how: &str, log: &TaskLog) -> anyhow::Error {
        let tail: String = log.tail.iter().map(|line| format!("\n  {line}")).collect();
        anyhow!("{} {how}. Its log is {}{tail}", self.name, self.log_copy.as_ref().unwrap_or(&log.path).display())
    }
}

/// What has been read so far of a task's log.
struct TaskLog {
    path: PathBuf,
    offset: u64,
    reports: Vec<Value>,
    /// The last lines that are neither reports nor blank.
    tail: VecDeque<String>,
}

impl TaskLog {
    fn new(folder: &NodeFolder) -> Self {
        Self { path: folder.file(protocol::LOG), offset: 0, reports: Vec::new(), tail: VecDeque::new() }
    }

    /// Reads on from the last call. Once the task has ended, that includes a last line with no newline.
    fn read_new_lines(&mut self, has_ended: bool, on_report: impl Fn(&Value)) -> io::Result<()> {
        self.offset = log::read_lines(&self.path, self.offset, has_ended, |line| {
            if let Some(report) = parse_report(line) {
                on_report(&report);
                self.reports.push(report);
            } else if !line.trim().is_empty() {
                if self.tail.len() == TAIL_LINES {
                    self.tail.pop_front();
                }
                self.tail.push_back(format!("{line:.300}"));
            }
        })?;
        Ok(())
    }
}

fn parse_report(line: &str) -> Option<Value> {
    let (_, json) = line.split_once(REPORT_PREFIX)?;
    serde_json::from_str(json).ok()
}

fn is_queued(runtime: &dyn Runtime, folder: &NodeFolder) -> bool {
    runtime.queue_wait().is_some() && folder.is_claimed() == Ok(false)
}

/// Whether the process belongs to a task, and not to a job.
pub fn is_of_a_task(process: &Process) -> bool {
    process.variable(protocol::ATTEMPT_VARIABLE).is_some_and(|id| id.starts_with(TASK_PREFIX))
}
