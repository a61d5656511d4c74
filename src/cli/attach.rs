//! `trainctl attach`

use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use jiff::Timestamp;

use super::output::{self, Format};
use super::project::{self, Project, Selection};
use super::request;
use super::status::Status;
use crate::config::{self, Config, FrameworkName, Override};
use crate::control::View;
use crate::domain::run::{Attempt, Command, Reply};
use crate::error::Refusal;
use crate::runtime::attached::{self, Candidate, JobDetails, Target};
use crate::store::Snapshot;
use crate::sys::paths;

#[derive(clap::Args)]
pub struct Args {
    /// The job's container [default: the job that uses this folder]
    #[arg(long, value_name = "NAME", conflicts_with = "pid")]
    container: Option<String>,
    /// Any process of the job: its script, torchrun or a rank
    #[arg(long)]
    pid: Option<u32>,
    /// The file that has the job's output [default: found from the job]
    #[arg(long, value_name = "FILE")]
    log: Option<PathBuf>,
    #[command(flatten)]
    format: Format,
}

pub fn run(selection: &Selection, args: &Args) -> Result<()> {
    let here = || Project::at(std::env::current_dir()?.join(config::FILE_NAME), selection);
    let project = Project::find_if_any(selection)?.map_or_else(here, Ok)?;
    let store = project.real.clone();
    let view = View::of(&store)?;
    if view.phase().is_active() && !view.run.open_attempt().is_some_and(Attempt::is_only_watched) {
        bail!(already_active());
    }
    let has_config = project.config_path.exists();
    let mut config = if has_config {
        project::load(&project.config_path, &selection.overrides)?
    } else {
        blank(&project, &selection.overrides)?
    };

    let target = args.container.clone().map(Target::Container).or(args.pid.map(Target::Pid)).unwrap_or(Target::Here);
    let candidate = attached::find(&target, &attached::Clues::of_run(&store, &config))?;
    let log = args.log.as_ref().map(std::path::absolute).transpose()?;
    store.open_for_writing()?;
    let findings = attached::examine(&candidate, log, tempfile::tempdir_in(store.private_dir())?.path())?;
    fill_in(&mut config, &candidate, &findings, |key| {
        has_config || selection.overrides.iter().any(|change| change.key == key)
    });

    if config.is_remote() {
        anyhow::bail!(crate::error::Refusal::Usage("`attach` takes a job on this machine alone, and the config is for other hosts; stop that job with its own scripts, then `trainctl start`".to_owned()));
    }
    let mut snapshot = Snapshot::new(project.config_path.clone(), Vec::new(), Vec::new(), config);
    (snapshot.attached_job, snapshot.docker_host) = (Some(findings.job), candidate.docker_host.clone());
    let spec = snapshot.save(&store, None)?;
    // /proc gives whole seconds, rounded down. Too late is the safe side: an earlier checkpoint is another launch's.
    let began = candidate.process.started_at().and_then(|second| Timestamp::from_second(second.try_into().ok()?).ok());
    let command =
        Command::Attach { spec: spec.clone(), job: candidate.to_string(), began: began.unwrap_or_else(Timestamp::now) };
    if request::ask(&store, &view, command)? != Reply::Attached {
        Snapshot::discard(&store, &spec);
        bail!(already_active());
    }

    output::note(format_args!("Attached {candidate}. `trainctl graceful-stop` stops it; nothing else will touch it."));
    Status::of(&first_look(&store)?, None).print(&args.format)
}

fn already_active() -> Refusal {
    Refusal::WrongState("a run is already active here; see `trainctl status`".to_owned())
}

/// Stands in for a config that is not written yet.
fn blank(project: &Project, overrides: &[Override]) -> Result<Config> {
    let mut config =
        config::parse("name = 'attached'\n[job]\ncommand = ['attached']", overrides).map_err(Refusal::Usage)?;
    config.anchor(project::folder_of(&project.config_path), paths::resolve);
    Ok(config)
}

/// What the job itself shows serves for each key that the user has not given.
fn fill_in(config: &mut Config, candidate: &Candidate, findings: &JobDetails, is_given: impl Fn(&str) -> bool) {
    if !is_given("name") {
        let container = candidate.job.container.as_ref().map(|container| container.name.clone());
        config.name = container
            .or_else(|| Some(config.workdir.file_name()?.to_string_lossy().into_owned()))
            .unwrap_or_else(|| config.name.clone());
    }
    if !is_given("job.framework") {
        config.job.framework = findings.framework.unwrap_or(FrameworkName::MegatronBridge);
    }
    if !is_given("stop.signal") {
        config.stop.signal = findings.signal.unwrap_or(config.stop.signal);
    }
    if let Some(actual) = findings.checkpoints.as_deref().map(paths::resolve)
        && let Some(configured) =
            config.checkpoints.dir.replace(actual.clone()).filter(|configured| *configured != actual)
    {
        output::warn(format_args!(
            "the job saves to {}, but checkpoints.dir is {}; correct that before `trainctl start`, or it will not resume",
            actual.display(),
            configured.display()
        ));
        // The rules were written for another folder.
        config.checkpoints = config::CheckpointsConfig { dir: Some(actual), ..Default::default() };
    }
    if !findings.has_log && config.job.framework != FrameworkName::Generic {
        output::warn(
            "no Megatron output was found, so the job's step may stay unknown; `trainctl attach --log FILE` names it",
        );
    }
    if config.checkpoints.dir.is_none() {
        output::warn("where the job saves is not known yet; `trainctl attach --set checkpoints.dir=DIR` names it");
    }
}

/// Waits a little for the supervisor to find the ranks and judge the handler.
fn first_look(store: &crate::store::Store) -> Result<View> {
    let deadline = Instant::now() + Duration::from_secs(3);
    loop {
        let view = View::of(store)?;
        let judged = view.armed || view.run.open_attempt().is_none_or(|attempt| attempt.no_handler.is_some());
        if judged || Instant::now() > deadline {
            return Ok(view);
        }
        std::thread::sleep(Duration::from_millis(20));
    }
}
