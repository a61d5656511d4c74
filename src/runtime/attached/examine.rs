//! Learns what `attach` needs of a foreign job: its log, its framework and where it saves.

use std::fs::{File, OpenOptions};
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};

use super::Candidate;
use crate::config::{FrameworkName, Signal};
use crate::domain::framework::{self, HandlerClaim, Progress};
use crate::runtime::docker::Engine;
use crate::shim::protocol::{self, Spec};
use crate::shim::{Access, NodeFolder, log, roles};
use crate::store::AttachedJob;
use crate::sys::procfs::{ProcessId, Table};
use crate::sys::user;

/// Bytes from the start of a log.
const SETTINGS_WITHIN: u64 = 2 << 20;

pub struct JobDetails {
    pub job: AttachedJob,
    /// A container's log may be another process's, if the job was started by `docker exec`.
    pub has_log: bool,
    pub framework: Option<FrameworkName>,
    pub signal: Option<Signal>,
    /// On the host.
    pub checkpoints: Option<PathBuf>,
}

/// Works in `scratch`, an empty folder. `log` is a file that the user has named.
pub fn examine(candidate: &Candidate, log: Option<PathBuf>, scratch: &Path) -> Result<JobDetails> {
    let mut job = candidate.job.clone();
    if let Some(owner) =
        candidate.process.uid().filter(|owner| job.container.is_none() && ![*owner, 0].contains(&user::uid()))
    {
        bail!(
            "{candidate} belongs to {}; run this as that user, as root, or for a container as a member of the docker group",
            user::name_of(owner)
        );
    }
    let docker_host = candidate.docker_host.as_deref().unwrap_or_default();
    let folder = NodeFolder::new(scratch.to_owned());
    folder.prepare(&Spec::default(), Access::Owner)?;
    let one_shot = super::one_shot(&job, docker_host, &folder)?;
    let launcher = ProcessId { pid: job.inner_pid, start: job.start };
    one_shot.keep_survey(&folder, &[launcher])?;

    // Where torchrun gives each rank a file of its own, its own output has them all.
    let paths = one_shot.run("paths", vec![launcher.to_string()])?;
    let mut paths = paths.lines().map(PathBuf::from);
    job.workdir = paths.next().unwrap_or(job.workdir);
    if let Some(log) = &log {
        File::open(log).with_context(|| format!("cannot read --log {}", log.display()))?;
    }
    job.log = log.or_else(|| paths.filter_map(|path| job.host_path(&path)).find(|path| File::open(path).is_ok()));

    let copy = folder.file(protocol::LOG);
    if let (Some(container), None) = (&job.container, &job.log) {
        // Some logging drivers cannot be read. That leaves the job without a log, not out of reach.
        let _ = Engine::connect(docker_host)?.copy_log(
            &container.id,
            0,
            false,
            &mut OpenOptions::new().append(true).open(&copy)?,
        );
    }
    let readable = job.log.clone().unwrap_or(copy);
    let mut name = None;
    log::read_lines(&readable, 0, false, |line| name = name.or_else(|| framework::recognise(line)))?;
    let framework = framework::named(name.unwrap_or(FrameworkName::MegatronBridge))?;
    let mut progress = Progress::default();
    log::read_lines(&readable, 0, false, |line| framework.read_line(line, &mut progress))?;

    let saves_to = progress.declared.save_dir.clone().or_else(|| save_argument(&candidate.process.arguments()));
    Ok(JobDetails {
        has_log: job.log.is_some() || progress != Progress::default(),
        framework: name,
        signal: if let HandlerClaim::Armed(signal) = framework.handler_claim(&progress.declared) {
            Some(signal)
        } else {
            None
        },
        checkpoints: saves_to.and_then(|dir| job.host_path(Path::new(&dir))),
        job,
    })
}

/// The file that a job's output goes to, if the job saves to `dir`. Nothing is run in its container for this.
pub fn log_of_saves_to(candidate: &Candidate, dir: &Path) -> Option<PathBuf> {
    let Candidate { job, process, .. } = candidate;
    let files = roles::output_files(&Table::read(), process);
    let log = files.iter().filter_map(|file| job.host_path(file)).find(|file| file.is_file())?;
    let mut head = Vec::new();
    File::open(&log).ok()?.take(SETTINGS_WITHIN).read_to_end(&mut head).ok()?;
    let head = String::from_utf8_lossy(&head);
    let name = head.lines().find_map(framework::recognise).unwrap_or(FrameworkName::MegatronBridge);
    let (framework, mut progress) = (framework::named(name).ok()?, Progress::default());
    head.lines().for_each(|line| framework.read_line(line, &mut progress));

    let is_dir =
        |word: &str| job.host_path(Path::new(word)).and_then(|path| path.canonicalize().ok()).as_deref() == Some(dir);
    let is_named = || process.arguments().iter().any(|word| word.rsplit('=').next().is_some_and(is_dir));
    progress.declared.save_dir.as_deref().map_or_else(is_named, is_dir).then_some(log)
}

fn save_argument(arguments: &[String]) -> Option<String> {
    let joined =
        arguments.iter().filter_map(|word| word.strip_prefix("checkpoint.save=").or(word.strip_prefix("--save=")));
    let apart = arguments.windows(2).filter(|pair| pair[0] == "--save").map(|pair| pair[1].as_str());
    joined.chain(apart).next_back().map(|dir| dir.trim_matches(['\'', '"']).to_owned())
}
