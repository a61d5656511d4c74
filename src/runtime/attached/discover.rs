//! Finds the training jobs on this machine that trainctl did not launch, and decides which of them belong to a run.
//!
//! It only reads `/proc` and asks Docker, and changes nothing.

use std::fmt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};

use crate::config::Config;
use crate::error::ExitError;
use crate::runtime::docker::{self, Engine};
use crate::shim::{protocol, roles};
use crate::store::active_file::ExternalFile;
use crate::store::{AttachedContainer, AttachedJob, Store, active_file};
use crate::sys::procfs::{self, Process, ProcessTable};

/// Which job the user has asked to attach to.
pub enum AttachTarget {
    /// The job in the container with this name or id.
    Container(String),
    /// The job that this process belongs to or has started.
    Pid(u32),
    /// The job that uses the run's folders.
    Here,
}

/// A running job that trainctl could attach to.
pub struct Candidate {
    pub job: AttachedJob,
    /// The socket of the engine that runs the job's container, if it has one.
    pub docker_host: Option<String>,
    /// The job's launcher: torchrun, or else the trainer itself.
    pub process: Process,
    /// The pids of the launcher, of its descendants, and of the scripts that started it.
    related_pids: Vec<u32>,
}

/// The facts about a run by which its job is recognised.
pub struct RunMarkers {
    pub workdir: PathBuf,
    pub checkpoints: Option<PathBuf>,
    /// The file in which the user's own launch script has recorded its job, if there is one.
    pub active_file: Option<ExternalFile>,
}

impl RunMarkers {
    pub fn of_run(store: &Store, config: &Config) -> Self {
        Self {
            workdir: config.workdir.clone(),
            checkpoints: config.checkpoints.dir.clone(),
            active_file: active_file::external(store),
        }
    }

    fn folders(&self) -> impl Iterator<Item = &PathBuf> {
        std::iter::once(&self.workdir).chain(&self.checkpoints)
    }
}

impl Candidate {
    fn new(table: &ProcessTable, process: &Process) -> Self {
        let in_docker = DockerDetails::of(process);
        let scripts = table.ancestors(process).take_while(|ancestor| is_script(ancestor));
        let relatives = table.with_descendants(&[process.id]).into_iter().chain(scripts);
        let container_workdir = in_docker.as_ref().map(|details| details.workdir.clone());
        Self {
            job: AttachedJob {
                boot_id: procfs::boot_id(),
                pid: process.id.pid,
                inner_pid: if in_docker.is_some() { process.inner_pid() } else { process.id.pid },
                start: process.id.start,
                workdir: process.link("cwd").or(container_workdir).unwrap_or_else(|| "/".into()),
                container: in_docker.as_ref().map(|details| details.container.clone()),
                log: None,
            },
            docker_host: in_docker.map(|details| details.host),
            process: process.clone(),
            related_pids: relatives.map(|process| process.id.pid).collect(),
        }
    }

    /// Whether there is positive evidence that this job belongs to the run.
    pub fn matches(&self, clues: &RunMarkers) -> bool {
        self.uses_a_path_in_run(clues) || self.is_in_active_file(clues) || self.runs_a_script_of_run(clues)
    }

    /// Whether the job might be using the run's folders without that being visible.
    ///
    /// Only root can read the working directory of a job that runs as root in a container. So if that is hidden, it is
    /// enough that one of the container's mounts includes a folder of the run.
    pub fn may_use_folders_of(&self, clues: &RunMarkers) -> bool {
        let mut sources = self.mount_sources().filter_map(|source| source.canonicalize().ok());
        self.process.link("cwd").is_none()
            && sources.any(|source| clues.folders().any(|folder| folder.starts_with(&source)))
    }

    /// The command that attaches to this job.
    pub fn attach_command(&self) -> String {
        match &self.job.container {
            Some(container) => format!("trainctl attach --container {}", container.name),
            None => format!("trainctl attach --pid {}", self.job.pid),
        }
    }

    /// Whether one of the job's arguments, its working directory or one of its mounts lies in a folder of the run.
    fn uses_a_path_in_run(&self, clues: &RunMarkers) -> bool {
        let arguments = self.process.arguments();
        // The first two are the interpreter and torchrun, which may come from an environment that many jobs share.
        let values =
            arguments.iter().skip(2).map(|word| word.rsplit('=').next().unwrap_or(word).trim_matches(['\'', '"']));
        let paths = values.chain(["."]).filter_map(|path| self.job.host_path(Path::new(path)));
        paths.chain(self.mount_sources().cloned()).any(|path| {
            let path = path.canonicalize().unwrap_or(path);
            clues.folders().any(|folder| path.starts_with(folder))
        })
    }

    fn is_in_active_file(&self, clues: &RunMarkers) -> bool {
        let Some(file) = &clues.active_file else { return false };
        self.job.container.as_ref().is_some_and(|container| file.mentions_container(&container.id, &container.name))
            || self.related_pids.iter().any(|pid| file.mentions_pid(*pid))
    }

    /// For a job whose working directory is hidden: whether it names, by a relative path, a script that the run has.
    fn runs_a_script_of_run(&self, clues: &RunMarkers) -> bool {
        let is_script_of_run =
            |word: &String| word.ends_with(".py") && !word.starts_with('/') && clues.workdir.join(word).is_file();
        self.may_use_folders_of(clues) && self.process.arguments().iter().any(is_script_of_run)
    }

    /// The host's folders that the job's container mounts.
    fn mount_sources(&self) -> impl Iterator<Item = &PathBuf> {
        self.job.container.iter().flat_map(|container| &container.mounts).map(|(source, _)| source)
    }
}

impl fmt::Display for Candidate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.job.container {
            Some(container) => write!(f, "container {}", container.name),
            None => write!(f, "pid {}", self.job.pid),
        }
    }
}

/// Whether `process` runs a script or a command. A login shell does not, and it is an ancestor of all its user's jobs.
fn is_script(process: &Process) -> bool {
    process.id.pid != 1 && process.arguments().len() > 1
}

/// What Docker knows of the container that a process runs in.
struct DockerDetails {
    host: String,
    container: AttachedContainer,
    workdir: PathBuf,
}

impl DockerDetails {
    /// `None` if the process is in no container or in trainctl's own, or if Docker cannot say.
    fn of(process: &Process) -> Option<Self> {
        let own_container = Process::read(std::process::id()).and_then(|own| own.container_id());
        let id = process.container_id()?;
        if own_container.as_ref() == Some(&id) {
            return None;
        }
        let host = docker::resolve_host().ok()?;
        let inspected = Engine::connect(&host).ok()?.inspect(&id).ok()??;
        let name = inspected.name?.trim_start_matches('/').to_owned();
        let uid = id_in_container(&process.id_map("uid"), process.uid()?)?;
        let gid = id_in_container(&process.id_map("gid"), process.gid()?)?;
        let mounts = inspected.mounts.into_iter().flatten();
        let mounts = mounts.filter_map(|mount| Some((mount.source?.into(), mount.destination?.into()))).collect();
        Some(Self {
            host,
            container: AttachedContainer { id, name, user: format!("{uid}:{gid}"), mounts },
            workdir: Path::new("/").join(inspected.config?.working_dir.unwrap_or_default()),
        })
    }
}

/// Translates one of the host's user or group ids through a process's `uid_map` or `gid_map`.
///
/// The ids differ under a rootless engine, and under one that remaps users.
fn id_in_container(map: &str, host_id: u32) -> Option<u32> {
    map.lines().find_map(|line| {
        let numbers: Vec<u32> = line.split_ascii_whitespace().filter_map(|word| word.parse().ok()).collect();
        let [first_inner, first_outer, count] = numbers[..] else { return None };
        let offset = host_id.checked_sub(first_outer)?;
        if offset < count { first_inner.checked_add(offset) } else { None }
    })
}

fn was_launched_by_trainctl(table: &ProcessTable, process: &Process) -> bool {
    std::iter::once(process).chain(table.ancestors(process)).any(|process| process.comm == protocol::PROGRAM)
        || process.variable(protocol::ATTEMPT_VARIABLE).is_some()
}

/// Every torchrun that is not below another one, in the order of their pids.
fn launchers(table: &ProcessTable) -> Vec<&Process> {
    let mut found: Vec<&Process> = table
        .all()
        .filter(|process| roles::is_launcher(process) && !table.ancestors(process).any(roles::is_launcher))
        .collect();
    found.sort_by_key(|process| process.id.pid);
    found
}

/// Returns every torchrun job on this machine that trainctl did not launch.
pub fn candidates() -> Vec<Candidate> {
    let table = ProcessTable::read();
    launchers(&table)
        .into_iter()
        .filter(|process| !was_launched_by_trainctl(&table, process))
        .map(|process| Candidate::new(&table, process))
        .collect()
}

/// Finds the one job that `target` means. If there is none, or more than one, the error says how to name it.
pub fn find(target: &AttachTarget, clues: &RunMarkers) -> Result<Candidate> {
    let table = ProcessTable::read();
    let launcher = match target {
        AttachTarget::Here => return find_by_clues(clues),
        AttachTarget::Pid(pid) => find_by_pid(&table, *pid)?,
        AttachTarget::Container(name) => find_in_container(&table, name)?,
    };
    if was_launched_by_trainctl(&table, launcher) {
        bail!(ExitError::WrongState(
            "trainctl launched that job; run `trainctl start` in its folder to adopt it".to_owned()
        ));
    }
    Ok(Candidate::new(&table, launcher))
}

/// The pid may be the launcher's own, a rank's, or that of a script that started the launcher.
fn find_by_pid(table: &ProcessTable, pid: u32) -> Result<&Process> {
    let Some(named) = table.get(pid) else {
        bail!(ExitError::WrongState(format!("no process has pid {pid}; `trainctl attach` alone looks for the job")));
    };
    let is_at_or_above = |upper: &Process, lower: &Process| {
        upper.id == lower.id || table.ancestors(lower).any(|ancestor| ancestor.id == upper.id)
    };
    let mut related = launchers(table);
    related.retain(|launcher| is_at_or_above(named, launcher) || is_at_or_above(launcher, named));
    single_launcher(table, named, &related)
}

fn find_in_container<'a>(table: &'a ProcessTable, name: &str) -> Result<&'a Process> {
    let mut inside = launchers(table);
    let state = match Engine::connect(&docker::resolve_host()?)?.state(name)? {
        Some(state) if state.is_running => state,
        _ => bail!(ExitError::WrongState(format!("no container {name} is running; see `docker ps`"))),
    };
    let first_process =
        table.get(state.pid).context("the container's processes cannot be seen from here; run trainctl on the host")?;
    inside.retain(|launcher| {
        launcher.container_id().is_some() && launcher.container_id() == first_process.container_id()
    });
    single_launcher(table, first_process, &inside)
}

/// Returns the only one of `launchers`. If there is none, returns the first Python process at or below `root`, which is
/// taken for a trainer that runs without torchrun.
fn single_launcher<'a>(table: &'a ProcessTable, root: &Process, launchers: &[&'a Process]) -> Result<&'a Process> {
    match launchers {
        [launcher] => Ok(launcher),
        [] => match table.with_descendants(&[root.id]).into_iter().find(|process| roles::is_python(process)) {
            Some(trainer) => Ok(trainer),
            None => bail!(ExitError::WrongState(
                "no torchrun or Python runs there; `trainctl attach` alone looks for the job".to_owned()
            )),
        },
        several => {
            let pids: Vec<String> = several.iter().map(|launcher| launcher.id.pid.to_string()).collect();
            bail!(ExitError::Usage(format!("several jobs run there; choose one with --pid: {}", pids.join(", "))))
        }
    }
}

/// Finds the job that belongs to the run. A job that does not match may be a colleague's, so it is listed in the error,
/// but never chosen.
fn find_by_clues(clues: &RunMarkers) -> Result<Candidate> {
    let (mut matching, others): (Vec<Candidate>, Vec<Candidate>) =
        candidates().into_iter().partition(|candidate| candidate.matches(clues));
    // If several match, the active file may single one out.
    let recorded: Vec<usize> = (0..matching.len()).filter(|index| matching[*index].is_in_active_file(clues)).collect();
    if let [index] = recorded[..] {
        return Ok(matching.swap_remove(index));
    }
    let workdir = clues.workdir.display();
    match matching.len() {
        1 => Ok(matching.swap_remove(0)),
        0 if others.is_empty() => bail!(ExitError::WrongState(
            "no torchrun job is running on this machine; for another kind of job, give --pid or --container".to_owned()
        )),
        0 => bail!(ExitError::WrongState(format!(
            "no running job uses {workdir}. If yours is one of these, name it:{}",
            list_attach_commands(&others)
        ))),
        _ => bail!(ExitError::Usage(format!(
            "several running jobs use {workdir}. Name yours:{}",
            list_attach_commands(&matching)
        ))),
    }
}

fn list_attach_commands(candidates: &[Candidate]) -> String {
    candidates
        .iter()
        .map(|candidate| format!("\n  {}    # in {}", candidate.attach_command(), candidate.job.workdir.display()))
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_id_is_translated_for_a_rootless_engine() {
        let rootless = "  0  1000  1\n  1  100000  65536\n";
        assert_eq!([1000, 100_999, 1001].map(|id| id_in_container(rootless, id)), [Some(0), Some(1000), None]);
        assert_eq!(id_in_container("0 0 4294967295", 1000), Some(1000));
    }
}
