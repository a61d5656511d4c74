//! Writes the config of a new run that begins from a checkpoint of another.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use serde::Serialize;
use toml::{Table, Value};

use super::checkpoints::RunCheckpoints;
use super::project::{Project, Selection};
use super::{config_file, parent};
use crate::checkpoint::holds;
use crate::checkpoint::manager::CheckpointManager;
use crate::config::{self, CommandLine, ConfigText, FrameworkName, Override, ParentStep, placeholders};
use crate::domain::run::Phase;
use crate::error::ExitError;
use crate::progress_sink::ProgressSink;
use crate::store::Snapshot;
use crate::sys::{files, network_fs};

/// The options of `trainctl fork`.
pub struct Options {
    pub from: ParentStep,
    pub name: String,
    pub weights_only: bool,
}

/// What `trainctl fork` made. `--json` prints it.
#[derive(Serialize)]
pub struct Forked {
    pub name: String,
    pub config: PathBuf,
    pub checkpoints: Option<PathBuf>,
    pub parent: String,
    /// The step that was copied. It is `None` if the parent has yet to save it.
    pub step: Option<u64>,
}

/// The selection's overrides are written into the fork's config.
pub fn fork(selection: &Selection, options: &Options, sink: &dyn ProgressSink) -> Result<Forked> {
    let name = &options.name;
    let is_allowed = |character: char| character.is_alphanumeric() || "-_.".contains(character);
    if selection.scratch
        || name.len() > 100
        || !name.starts_with(char::is_alphanumeric)
        || !name.chars().all(is_allowed)
    {
        bail!(usage("a fork needs a --name made of letters, digits, - and _, and cannot be of the scratch run"));
    }
    let of_parent = Selection { overrides: Vec::new(), ..selection.clone() };
    let project = Project::find(&of_parent)?;
    let parent = parent::open(&of_parent)?;
    let path = config_file::folder_of(&project.config_path).join(format!("{name}.toml"));
    let is_taken =
        *name == parent.manager.config.name || project.other_runs()?.iter().any(|run| run.name.as_ref() == Some(name));
    if is_taken || network_fs::exists(&path)? {
        bail!(ExitError::WrongState(format!(
            "there is already a run or a file {name}.toml here; choose another --name"
        )));
    }
    let is_saved = is_saved_already(&parent, options.from)?;

    let keys = keys_of_fork(&project.config_path, &parent, options, &selection.overrides, sink)?;
    let text = format!("# A fork, which has the keys of the file that it extends unless it sets them here.\n{keys}");
    let snapshot = validate(&path, &text)?;
    // An override may be a secret.
    let has_overrides =
        !selection.overrides.is_empty() || parent.view.snapshot.iter().any(|run| !run.overrides.is_empty());
    let mode = if has_overrides { files::PRIVATE } else { project.config_path.metadata()?.mode() & 0o666 };
    files::create_durably(&path, text.as_bytes(), mode).with_context(|| format!("cannot write {}", path.display()))?;
    Project::find(&Selection::of_file(&path))?.create_state(name)?;

    if let ParentStep::Step(step) = options.from {
        files::create_dir_all(&parent.manager.folder.state_dir)?;
        holds::hold_for_fork(&parent.manager.folder, step, name)?;
    }
    let later = || format!("{} was written, and `trainctl start -c` with it tries the copy again", path.display());
    let step = if is_saved { parent::take_checkpoint(&snapshot, sink).with_context(later)? } else { None };
    let checkpoints = snapshot.config.checkpoints.dir;
    Ok(Forked { name: name.clone(), config: path, checkpoints, parent: parent.manager.config.name, step })
}

fn usage(message: &str) -> ExitError {
    ExitError::Usage(message.to_owned())
}

/// Whether the checkpoint exists. It is false if the parent may yet save it, and an error if it never will.
fn is_saved_already(parent: &RunCheckpoints, from: ParentStep) -> Result<bool> {
    let view = &parent.view;
    let catalog = parent.manager.catalog()?;
    let newest = catalog.newest_good().map(|entry| entry.dir.step);
    let may_train_on =
        view.phase().is_active() || view.preparing.is_some() || view.run.attempt.is_none() && newest.is_none();
    // A run that has been stopped, or has failed, may be resumed.
    let is_over = view.phase() == Phase::Finished || view.run.attempt.is_none();
    let ParentStep::Step(step) = from else { return Ok(newest.is_some() && is_over && !may_train_on) };
    let is_to_come = may_train_on && Some(step) > newest && view.progress.target.is_none_or(|last| step <= last);
    let is_off_the_interval = catalog
        .settings()
        .find_map(|settings| settings.save_interval)
        .is_some_and(|interval| !step.is_multiple_of(interval) && Some(step) != view.progress.target);
    if is_to_come && !is_off_the_interval {
        return Ok(false);
    }
    parent.good_checkpoint(step).map(|_| true)
}

/// The keys in which the fork differs from its parent's file.
fn keys_of_fork(
    parent_path: &Path,
    parent: &RunCheckpoints,
    options: &Options,
    overrides: &[Override],
    sink: &dyn ProgressSink,
) -> Result<Table> {
    let config = &parent.manager.config;
    if !CommandLine::saves_to_checkpoints_dir(config) {
        bail!(usage(
            "a fork would overwrite this run's checkpoints, because the job does not take its folder from \
             {{checkpoints.dir}}; pass that in job.args or job.env"
        ));
    }
    // The fork trains as its parent was last launched, which includes what was given on the command line.
    let launched = parent.view.snapshot.as_ref().filter(|launched| launched.attached_job.is_none());
    let mut all_overrides = launched.map(|launched| launched.overrides.clone()).unwrap_or_default();
    all_overrides.extend_from_slice(overrides);
    let written = config::table_of(&config_file::read_files(parent_path)?, &all_overrides).map_err(ExitError::Usage)?;

    let mut keys = Table::new();
    for change in &all_overrides {
        change.apply(&mut keys).map_err(ExitError::Usage)?;
    }
    let file_name = parent_path.file_name().unwrap_or_default().to_string_lossy().into_owned();
    keys.insert("extends".to_owned(), file_name.as_str().into());
    keys.insert("name".to_owned(), options.name.as_str().into());
    let step = options.from.to_string();
    let step = step.parse::<i64>().map_or_else(|_| step.as_str().into(), Value::from);
    keys.insert(
        "parent".to_owned(),
        toml::toml! { config = file_name step = step weights_only = (options.weights_only) }.into(),
    );

    // Whatever the parent writes to needs another name, unless it has the run's name in it.
    for (table, key) in [("checkpoints", "dir"), ("checkpoints", "state_dir"), ("metrics", "textfile")] {
        let is_overridden = overrides.iter().any(|change| change.key == format!("{table}.{key}"));
        if let Some(path) = written.get(table).and_then(|table| table.get(key)?.as_str())
            && !is_overridden
        {
            let parents_dir =
                written.get("checkpoints").and_then(|table| table.get("dir")?.as_str()).unwrap_or_default();
            let own = match Path::new(path).strip_prefix(parents_dir) {
                Ok(inside) if key == "state_dir" => {
                    Path::new(&with_suffix(parents_dir, &options.name)).join(inside).display().to_string()
                }
                _ => with_suffix(path, &options.name),
            };
            set(&mut keys, table, key, own.into());
        }
    }
    for (table, key) in [("copy", "to"), ("on_checkpoint", "export")] {
        if let Some(own) = with_own_places(written.get(table), key) {
            keys.insert(table.to_owned(), own);
        }
    }
    if config.metrics.as_ref().is_some_and(|metrics| metrics.listen.is_some()) {
        sink.warn("the fork has its parent's metrics.listen; give it another port if both are to run at once");
    }

    let mut args = written.get("job").and_then(|job| job.get("args")?.as_array()).cloned().unwrap_or_default();
    let parents_args = args.clone();
    args.extend(launched.iter().flat_map(|launched| &launched.extra_args).map(|arg| Value::from(arg.as_str())));
    remove_weights_arguments(&mut args);
    if options.weights_only {
        args.extend(weights_arguments(config, sink)?.into_iter().map(Value::from));
    }
    if args != parents_args {
        set(&mut keys, "job", "args", args.into());
    }
    Ok(keys)
}

fn set(keys: &mut Table, table: &str, key: &str, value: Value) {
    if let Value::Table(table) = keys.entry(table).or_insert_with(|| Table::new().into()) {
        table.insert(key.to_owned(), value);
    }
}

/// `ckpt` becomes `ckpt-NAME`, and `run.prom` becomes `run-NAME.prom`.
fn with_suffix(path: &str, name: &str) -> String {
    if path.contains(placeholders::NAME) {
        return path.to_owned();
    }
    match path.strip_suffix(".prom") {
        Some(stem) => format!("{stem}-{name}.prom"),
        None => format!("{}-{name}", path.trim_end_matches('/')),
    }
}

/// The parent's repeated tables, with `{{name}}` added to each place that lacks it. `None` if none does.
fn with_own_places(tables: Option<&Value>, key: &str) -> Option<Value> {
    let mut own = tables?.clone();
    for table in own.as_array_mut()? {
        if let Some(Value::String(place)) = table.get_mut(key)
            && !place.contains(placeholders::NAME)
        {
            let separator = if key == "to" { '/' } else { '-' };
            *place = format!("{}{separator}{}", place.trim_end_matches('/'), placeholders::NAME);
        }
    }
    Some(own).filter(|own| Some(own) != tables)
}

/// Removes the arguments by which the parent, if it is a fork itself, got its own parent's weights.
fn remove_weights_arguments(args: &mut Vec<Value>) {
    args.retain(|arg| !arg.as_str().is_some_and(|arg| arg.ends_with(&format!("={}", placeholders::PARENT_WEIGHTS))));
}

/// The arguments that make a job begin from the parent's weights, and resume from its own checkpoints once it has any.
fn weights_arguments(config: &config::Config, sink: &dyn ProgressSink) -> Result<Vec<String>> {
    let option = match config.job.framework {
        FrameworkName::MegatronBridge => "checkpoint.pretrained_checkpoint",
        FrameworkName::MegatronLm => "--pretrained-checkpoint",
        _ => bail!(usage(
            "--weights-only needs Megatron-Bridge or Megatron-LM; without it, the fork resumes as its parent would"
        )),
    };
    if config.job.framework == FrameworkName::MegatronBridge && !config.job_mentions("checkpoint.save=") {
        sink.warn(&format!(
            "the script may not take overrides such as `{option}=`. If it does not, edit job.args so that it gives \
             {} to that setting, or the fork will begin with random weights",
            placeholders::PARENT_WEIGHTS
        ));
    }
    Ok(vec![format!("{option}={}", placeholders::PARENT_WEIGHTS)])
}

/// Loads the config that is about to be written, and fails unless its checkpoint folder is free.
fn validate(path: &Path, text: &str) -> Result<Snapshot> {
    let own = ConfigText { path: path.to_owned(), text: text.to_owned() };
    let mut files = config_file::read_files(&own.extends().context("a fork extends its parent")?)?;
    files.insert(0, own);
    let config = config_file::parse(&files, &[])?;
    let snapshot = Snapshot::new(path.to_owned(), Vec::new(), Vec::new(), config);
    let manager = CheckpointManager::new(&snapshot)?;
    for dir in [manager.folder.dir, manager.folder.state_dir].into_iter().chain(snapshot.config.parent_weights()) {
        if crate::sys::reading::listing(&dir).known()?.is_some_and(|entries| !entries.is_empty()) {
            bail!(ExitError::WrongState(format!("{} is not empty; choose another --name", dir.display())));
        }
    }
    Ok(snapshot)
}
