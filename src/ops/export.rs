//! Exports a checkpoint as a Hugging Face model. Megatron-Bridge does the conversion, in the job's environment.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Context, Result, bail};
use serde::Serialize;
use serde_json::json;

use super::beside_the_job;
use super::checkpoints::{Access, RunCheckpoints};
use super::project::Selection;
use crate::checkpoint::HashOptions;
use crate::checkpoint::checksums::{self, HashMode, HashOutcome};
use crate::checkpoint::holds::Hold;
use crate::config::{BindMount, FrameworkName, Gpus, HumanDuration, Scalar};
use crate::domain::health::CheckpointDir;
use crate::error::ExitError;
use crate::prelaunch::checks::{self, Findings};
use crate::progress_sink::ProgressSink;
use crate::runtime::Task;
use crate::store::{Snapshot, Store};
use crate::sys::{self, files, lock, paths, reading};
use crate::text;

const SCRIPT: &str = include_str!("export.py");
/// The file in each export that says where it came from.
const MARKER: &str = "trainctl-export.json";

/// The options of `trainctl export`.
pub struct Options {
    pub step: u64,
    pub to: PathBuf,
    pub like: Option<String>,
    pub timeout: HumanDuration,
}

/// What `trainctl export` did. `--json` prints it.
#[derive(Serialize)]
pub struct Exported {
    pub step: u64,
    pub path: PathBuf,
    pub bytes: u64,
    pub seconds: f64,
}

pub fn export(selection: &Selection, options: &Options, sink: &dyn ProgressSink) -> Result<Exported> {
    let began = Instant::now();
    let checkpoints = RunCheckpoints::open(selection, Access::Write)?;
    if checkpoints.manager.config.job.framework != FrameworkName::MegatronBridge {
        bail!(ExitError::Usage(
            "`export` needs a run of Megatron-Bridge; use your framework's own converter".to_owned()
        ));
    }
    let folder = &checkpoints.manager.folder;
    checkpoints.good_checkpoint(options.step)?;
    let _hold = Hold::take(folder, options.step, "an export")?;
    // It may have been pruned before the hold was taken.
    let entry = checkpoints.good_checkpoint(options.step)?;
    let hashing = HashOptions { is_cancelled: &|| sink.is_cancelled(), ..HashOptions::FULL_SPEED };
    if entry.has_checksums
        && let HashOutcome::Damaged(why) = checksums::hash_checkpoint(folder, &entry.dir, HashMode::Compare, hashing)?
    {
        bail!("the checkpoint of step {} cannot be used: {why}", options.step);
    }

    let to = std::path::absolute(&options.to)?;
    let mut task = Task::new("the export", Vec::new(), options.timeout);
    task.key = format!("export to {}", to.display());
    let mut snapshot = beside_the_job::snapshot_for(&checkpoints.snapshot, false, &Gpus::None, &mut task);
    if snapshot.config.docker.is_some() && !snapshot.config.is_remote() && snapshot.docker_host.is_none() {
        snapshot.docker_host = Some(crate::runtime::docker::resolve_host()?);
    }
    checkpoints.store.open_for_writing()?;
    let mut findings = Findings::default();
    checks::check_docker(&snapshot, &mut findings, sink);
    findings.into_result()?;
    let request =
        Request { checkpoint: &entry.dir, to: &to, like: options.like.as_deref(), base: &std::env::current_dir()? };
    run(&checkpoints.store, snapshot, task, &request, sink)?;
    Ok(Exported { step: options.step, bytes: files::size_of(&to), path: to, seconds: began.elapsed().as_secs_f64() })
}

/// One export, for the command or for a hook.
pub struct Request<'a> {
    pub checkpoint: &'a CheckpointDir,
    pub to: &'a Path,
    /// A folder or an id on the Hub, whose `config.json` describes the same model.
    pub like: Option<&'a str>,
    /// The folder to which `like` is relative.
    pub base: &'a Path,
}

/// Runs the conversion as `task`. The model is written beside its folder, and renamed once it has been checked.
pub fn run(
    store: &Store,
    mut snapshot: Snapshot,
    mut task: Task,
    request: &Request<'_>,
    sink: &dyn ProgressSink,
) -> Result<()> {
    let Request { checkpoint, to, .. } = request;
    // Two exports to one folder would delete each other's unfinished files.
    let _lock = lock::wait_for(&store.file(&format!("export-{}.lock", text::digest(to))), false, |holder| {
        sink.progress(&format!("waiting for {holder}, which is exporting to {}", to.display()));
        !sink.is_cancelled()
    })?;
    sink.check_cancelled()?;
    let config = &mut snapshot.config;
    let origin = json!({ "format": 1, "run": config.name, "step": checkpoint.step });
    let is_in_the_way = reading::listing(to).known()?.is_some_and(|entries| !entries.is_empty());
    let earlier = reading::bytes(&to.join(MARKER)).known()?.and_then(|bytes| serde_json::from_slice(&bytes).ok());
    let is_inside_checkpoints =
        config.checkpoints.dir.as_ref().is_some_and(|dir| paths::resolve(to).starts_with(paths::resolve(dir)));
    let (Some(name), false) = (to.file_name(), is_inside_checkpoints) else {
        bail!(ExitError::Usage("export to a folder of its own, outside the checkpoint folder".to_owned()));
    };
    if is_in_the_way && earlier.as_ref() != Some(&origin) {
        bail!("{} is not empty; remove it, or export to another folder", to.display());
    }

    let staging = to.with_file_name(format!(".trainctl-partial-{}", name.display()));
    files::ignore_not_found(fs::remove_dir_all(&staging))
        .and_then(|_| files::create_dir_all(&staging))
        .with_context(|| format!("cannot create {}", staging.display()))?;
    let like_folder = request.like.map(|like| request.base.join(like)).filter(|folder| folder.exists());
    let tokenizer = config.data.as_ref().and_then(|data| data.tokenizer.clone()).filter(|path| path.exists());
    let tokenizer =
        tokenizer.and_then(|path| if path.is_dir() { Some(path) } else { path.parent().map(Path::to_owned) });
    if let Some(docker) = &mut config.docker {
        let inputs = like_folder.iter().chain(&tokenizer).map(|folder| BindMount::at_same_path(folder, true));
        for mount in inputs.chain([BindMount::at_same_path(&staging, false)]) {
            if !mount.source.starts_with(&config.workdir)
                && !docker.mounts.iter().any(|other| other.target() == mount.source)
            {
                docker.mounts.push(mount);
            }
        }
    }
    let like = like_folder.map(|folder| folder.display().to_string()).or(request.like.map(str::to_owned));
    let arguments = json!({ "checkpoint": checkpoint.path, "out": staging, "like": like, "tokenizer": tokenizer });
    task.command =
        [config.job.python(), "-c", SCRIPT, &arguments.to_string()].map(|word| Scalar(word.to_owned())).into();

    let output = task.run(store, &snapshot, sink).inspect_err(|_| drop(fs::remove_dir_all(&staging)))?;
    output.texts("warning").for_each(|warning| sink.warn(warning));
    let publish = || {
        files::replace_durably(&staging.join(MARKER), origin.to_string().as_bytes(), files::READABLE)?;
        // It is an export of another save of this step, to which the user may have added files.
        if is_in_the_way {
            fs::rename(to, to.with_file_name(format!("replaced-{}-{}", sys::unique_token(), name.display())))?;
        }
        fs::rename(&staging, to)
    };
    publish().with_context(|| format!("cannot move {} to {}", staging.display(), to.display()))
}
