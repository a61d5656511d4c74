//! One execution of a task: its nodes, launching and ending them, and dealing with those that an earlier command left.
//!
//! An execution on one node has one folder, which is the node's. On several nodes, it has a subfolder for each.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;

use crate::config::Config;
use crate::data::{StagingDir, user_paths};
use crate::runtime::heartbeat::Heartbeat;
use crate::runtime::interface::{Liveness, Runtime};
use crate::runtime::launch_spec::LaunchSpec;
use crate::runtime::placement::TASK_PREFIX;
use crate::runtime::select;
use crate::runtime::variables::Variables;
use crate::shim::{NodeFolder, protocol};
use crate::store::{Snapshot, Store};
use crate::sys::{self, lock, parallel, reading};

pub const TASKS_DIR: &str = "tasks";
/// In a task's directory. It is held for as long as a trainctl process is running that task.
pub const LOCK_FILE: &str = "lock";
/// In an execution's folder. It says that the execution has ended and has been cleaned up.
const CLOSED_FILE: &str = "closed";
/// How long a task that is being killed may take to end.
const KILL_TIMEOUT: Duration = Duration::from_secs(60);

pub struct Execution {
    path: PathBuf,
    /// The folder and the runtime of each node. There is at least one.
    pub nodes: Vec<(NodeFolder, Box<dyn Runtime>)>,
}

impl Execution {
    /// A new execution on the nodes of `snapshot`.
    pub fn new(snapshot: &Arc<Snapshot>, task_dir: &Path) -> Self {
        let path = task_dir.join(sys::unique_token());
        let folders = match snapshot.config.node_count() {
            1 => vec![NodeFolder::new(path.clone())],
            count => (0..count).map(|node| node_folder(&path, node)).collect(),
        };
        Self::at(snapshot, task_dir, path, folders)
    }

    fn at(snapshot: &Arc<Snapshot>, task_dir: &Path, path: PathBuf, folders: Vec<NodeFolder>) -> Self {
        let attempt_id = format!("{TASK_PREFIX}{}", path.file_name().unwrap_or_default().display());
        // A launch removes old containers that are labelled with its runtime directory. Passing the task's own directory
        // keeps it from removing those of the job or of other tasks.
        let runtimes = select::for_nodes(snapshot, task_dir, &attempt_id, &folders);
        Self { path, nodes: folders.into_iter().zip(runtimes).collect() }
    }

    /// The error is the reason why a runtime refused.
    pub fn launch(&mut self, config: &Config) -> Result<(), String> {
        let with_value = |name: &String| Some((name.clone(), std::env::var(name).ok()?));
        let passed: Variables = config.job.pass_env.iter().filter_map(with_value).collect();
        let spec = LaunchSpec::new(config, passed)?;
        let launched = parallel::each(&mut self.nodes, |(_, runtime)| runtime.launch(&spec));
        launched.into_iter().collect::<Result<(), _>>().map_err(|error| error.message)
    }

    pub fn kill_and_clean_up(&mut self) -> Result<()> {
        let deadline = Instant::now() + KILL_TIMEOUT;
        let killed = parallel::each(&mut self.nodes, |(_, runtime)| {
            while runtime.liveness() == Liveness::Running && Instant::now() < deadline {
                runtime.kill()?;
                std::thread::sleep(Duration::from_millis(10));
            }
            Ok(())
        });
        killed.into_iter().collect::<Result<()>>()?;
        parallel::each(&mut self.nodes, |(_, runtime)| runtime.clean_up()).into_iter().collect()
    }

    /// Call this once the execution has been cleaned up.
    pub fn close(self) {
        self.nodes.iter().for_each(|(folder, _)| folder.remove_shim_and_probe());
        let _ = NodeFolder::new(self.path).request(CLOSED_FILE);
    }
}

fn node_folder(execution: &Path, node: usize) -> NodeFolder {
    NodeFolder::new(execution.join(protocol::node_folder_name(node)))
}

/// The node folders of an earlier execution.
fn node_folders(execution: &Path) -> Result<Vec<NodeFolder>> {
    let mut subfolders = Vec::new();
    while reading::symlink_metadata(node_folder(execution, subfolders.len()).path()).exists()? {
        subfolders.push(node_folder(execution, subfolders.len()));
    }
    Ok(if subfolders.is_empty() { vec![NodeFolder::new(execution.to_owned())] } else { subfolders })
}

/// Deletes the folders of a task's earlier executions. One whose trainctl process was killed may still be writing the
/// task's outputs, so it is killed first.
pub fn remove_earlier_executions(snapshot: &Arc<Snapshot>, task_dir: &Path) -> Result<()> {
    for earlier in executions(task_dir)? {
        if !reading::symlink_metadata(&earlier.join(CLOSED_FILE)).exists()? {
            Execution::at(snapshot, task_dir, earlier.clone(), node_folders(&earlier)?).kill_and_clean_up()?;
        }
        let _ = fs::remove_dir_all(earlier);
    }
    Ok(())
}

/// The folder of each execution of a task that has not been deleted yet.
fn executions(task_dir: &Path) -> Result<Vec<PathBuf>> {
    let names = user_paths::visible_names(task_dir)?.into_iter().flatten();
    Ok(names.filter(|name| name != LOCK_FILE).map(|name| task_dir.join(name)).collect())
}

/// The directory in which a trainctl process shows other hosts that it is still running the task.
pub fn watchers_dir(task_dir: &Path) -> PathBuf {
    task_dir.join(".watchers")
}

/// Asks for the tasks whose trainctl process was killed to be killed too, and returns their folders.
///
/// Nothing enforces the timeout of such a task any more, and it may hold the GPUs.
pub fn end_abandoned_tasks(store: &Store) -> Vec<NodeFolder> {
    let mut killed = Vec::new();
    let Ok(entries) = fs::read_dir(store.file(TASKS_DIR)) else { return killed };
    for task_dir in entries.flatten().map(|entry| entry.path()) {
        if !is_abandoned(&task_dir) {
            continue;
        }
        let executions = executions(&task_dir).unwrap_or_default();
        for folder in executions.iter().flat_map(|execution| node_folders(execution).unwrap_or_default()) {
            let is_unfinished = folder.report().is_ok_and(|report| report.exit.is_none());
            // Revoking it keeps a task that is still in a scheduler's queue from ever starting.
            if !is_unfinished || folder.revoke().is_err() {
                continue;
            }
            let is_running = folder.shim_holds_its_lock() == Ok(true) || Heartbeat::default().is_beating(&folder);
            if is_running && folder.request(protocol::REQUEST_KILL).is_ok() {
                killed.push(folder);
            }
        }
    }
    killed
}

/// Whether it is certain that no trainctl process, on any host, is running the task.
fn is_abandoned(task_dir: &Path) -> bool {
    matches!(lock::is_held(&task_dir.join(LOCK_FILE)), Ok(false))
        && matches!(StagingDir::has_active_worker(&watchers_dir(task_dir)), Ok(false))
}
