//! Learns what `attach` needs to know of a job that trainctl did not launch: its log, its framework and where it saves.

use std::fs::{File, OpenOptions};
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};

use super::discover::Candidate;
use crate::config::{FrameworkName, Signal};
use crate::domain::framework::{self, HandlerClaim, Progress};
use crate::runtime::docker::Engine;
use crate::shim::protocol::{self, ShimSpec};
use crate::shim::{Access, NodeFolder, log, roles};
use crate::store::AttachedJob;
use crate::sys::procfs::{ProcessId, ProcessTable};
use crate::sys::user;

/// How much of the start of a log is searched for the settings that a framework prints there.
const LOG_HEAD_BYTES: u64 = 2 << 20;

/// What [`examine`] has learnt about a job.
pub struct JobDetails {
    /// The candidate's job, with its working directory and its log filled in.
    pub job: AttachedJob,
    /// Whether the job's output can be read. A container's log counts only if it shows a training job, since it lacks
    /// the output of a job that was started with `docker exec`.
    pub has_log: bool,
    /// `None` if the log does not show it.
    pub framework: Option<FrameworkName>,
    /// The signal on which the job saves and exits, if its log says that it has such a handler.
    pub signal: Option<Signal>,
    /// The folder that the job saves to, as a path on the host.
    pub checkpoints: Option<PathBuf>,
}

/// Examines a running job. `named_log` is the value of `--log`, and `temp_dir` is an empty folder to work in.
pub fn examine(candidate: &Candidate, named_log: Option<PathBuf>, temp_dir: &Path) -> Result<JobDetails> {
    check_permission(candidate)?;
    let mut job = candidate.job.clone();
    let docker_host = candidate.docker_host.as_deref().unwrap_or_default();
    let folder = NodeFolder::new(temp_dir.to_owned());
    folder.prepare(&ShimSpec::default(), Access::Owner)?;
    let one_shot = super::one_shot_for(&job, docker_host, &folder)?;
    let launcher = ProcessId { pid: job.inner_pid, start: job.start };
    one_shot.update_survey(&folder, &[launcher])?;

    // This lists the launcher's working directory, and then the files that its output goes to. The launcher is asked
    // because its output includes every rank's, even where torchrun also gives each rank a file of its own.
    let paths = one_shot.run("paths", vec![launcher.to_string()])?;
    let mut paths = paths.lines().map(PathBuf::from);
    if let Some(workdir) = paths.next() {
        job.workdir = workdir;
    }
    job.log = match named_log {
        Some(log) => {
            File::open(&log).with_context(|| format!("cannot read --log {}", log.display()))?;
            Some(log)
        }
        None => paths.filter_map(|path| job.host_path(&path)).find(|path| File::open(path).is_ok()),
    };

    let log_copy = folder.file(protocol::LOG);
    if job.log.is_none()
        && let Some(container) = &job.container
    {
        let engine = Engine::connect(docker_host)?;
        // Some of Docker's logging drivers cannot be read. The job then has no log, but it can still be attached.
        let _ = engine.copy_log(&container.id, &mut OpenOptions::new().append(true).open(&log_copy)?);
    }
    let log_file = job.log.clone().unwrap_or(log_copy);
    let mut framework_name = None;
    log::read_lines(&log_file, 0, false, |line| {
        framework_name = framework_name.or_else(|| framework::recognise(line));
    })?;
    let framework = framework::by_name(framework_name.unwrap_or(FrameworkName::MegatronBridge))?;
    let mut progress = Progress::default();
    log::read_lines(&log_file, 0, false, |line| framework.read_line(line, &mut progress))?;

    let save_dir = progress.declared.save_dir.clone().or_else(|| save_argument(&candidate.process.arguments()));
    let signal = match framework.handler_claim(&progress.declared) {
        HandlerClaim::Armed(signal) => Some(signal),
        _ => None,
    };
    Ok(JobDetails {
        has_log: job.log.is_some() || progress != Progress::default(),
        framework: framework_name,
        signal,
        checkpoints: save_dir.and_then(|dir| job.host_path(Path::new(&dir))),
        job,
    })
}

/// Fails if the current user could not signal the job. A job in a container is reached through Docker instead.
fn check_permission(candidate: &Candidate) -> Result<()> {
    if let Some(owner) = candidate.process.uid()
        && candidate.job.container.is_none()
        && ![owner, 0].contains(&user::uid())
    {
        bail!(
            "{candidate} belongs to {}; \
             run this as that user, as root, or for a container as a member of the docker group",
            user::name_of(owner)
        );
    }
    Ok(())
}

/// Returns the job's log file if the job saves its checkpoints to `dir`. This runs nothing in the job's container.
pub fn log_if_saving_to(candidate: &Candidate, dir: &Path) -> Option<PathBuf> {
    let Candidate { job, process, .. } = candidate;
    let files = roles::output_files(&ProcessTable::read(), process);
    let log = files.iter().filter_map(|file| job.host_path(file)).find(|file| file.is_file())?;

    let mut head = Vec::new();
    File::open(&log).ok()?.take(LOG_HEAD_BYTES).read_to_end(&mut head).ok()?;
    let head = String::from_utf8_lossy(&head);
    let framework_name = head.lines().find_map(framework::recognise).unwrap_or(FrameworkName::MegatronBridge);
    let framework = framework::by_name(framework_name).ok()?;
    let mut progress = Progress::default();
    for line in head.lines() {
        framework.read_line(line, &mut progress);
    }

    let names_dir =
        |word: &str| job.host_path(Path::new(word)).and_then(|path| path.canonicalize().ok()).as_deref() == Some(dir);
    let saves_there = match &progress.declared.save_dir {
        Some(save_dir) => names_dir(save_dir),
        // The log does not say, so any argument that names the folder counts.
        None => process.arguments().iter().any(|word| word.rsplit('=').next().is_some_and(names_dir)),
    };
    saves_there.then_some(log)
}

/// The value of Bridge's `checkpoint.save=DIR`, or of Megatron-LM's `--save=DIR` or `--save DIR`.
fn save_argument(arguments: &[String]) -> Option<String> {
    let joined =
        arguments.iter().filter_map(|word| word.strip_prefix("checkpoint.save=").or(word.strip_prefix("--save=")));
    let separate = arguments.windows(2).filter(|pair| pair[0] == "--save").map(|pair| pair[1].as_str());
    joined.chain(separate).next_back().map(|dir| dir.trim_matches(['\'', '"']).to_owned())
}
