//! Finds training jobs that trainctl did not launch, and tells which belongs to a folder. It only reads.

use std::fmt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};

use crate::config::Config;
use crate::error::Refusal;
use crate::runtime::docker::{self, Engine};
use crate::shim::{protocol, roles};
use crate::store::active_file::ExternalFile;
use crate::store::{AttachedContainer, AttachedJob, Store, active_file};
use crate::sys::procfs::{self, Process, Table};

pub enum Target {
    Container(String),
    Pid(u32),
    /// The job that the clues point to.
    Here,
}

pub struct Candidate {
    pub job: AttachedJob,
    pub docker_host: Option<String>,
    pub process: Process,
    /// Its own pid, its ranks', and those of the scripts above it.
    related_pids: Vec<u32>,
}

/// What ties a job to a run.
pub struct Clues {
    pub workdir: PathBuf,
    pub checkpoints: Option<PathBuf>,
    pub active_file: Option<ExternalFile>,
}

impl Clues {
    pub fn of_run(store: &Store, config: &Config) -> Self {
        Self {
            workdir: config.workdir.clone(),
            checkpoints: config.checkpoints.dir.clone(),
            active_file: active_file::external(store),
        }
    }
}

impl Candidate {
    fn new(table: &Table, process: &Process) -> Self {
        let in_docker = in_docker(process);
        let workdir = in_docker.as_ref().map(|(.., workdir)| workdir.clone());
        let relatives =
            table.family(&[process.id]).into_iter().chain(table.ancestors(process).take_while(|up| is_script(up)));
        Self {
            job: AttachedJob {
                boot_id: procfs::boot_id(),
                pid: process.id.pid,
                inner_pid: if in_docker.is_some() { process.inner_pid() } else { process.id.pid },
                start: process.id.start,
                workdir: process.link("cwd").or(workdir).unwrap_or_else(|| "/".into()),
                container: in_docker.as_ref().map(|(_, container, _)| container.clone()),
                log: None,
            },
            docker_host: in_docker.map(|(host, ..)| host),
            process: process.clone(),
            related_pids: relatives.map(|process| process.id.pid).collect(),
        }
    }

    fn is_named_in(&self, file: &ExternalFile) -> bool {
        self.job.container.as_ref().is_some_and(|container| file.names_container(&container.id, &container.name))
            || self.related_pids.iter().any(|pid| file.names_pid(*pid))
    }

    pub fn matches(&self, clues: &Clues) -> bool {
        let arguments = self.process.arguments();
        // The interpreter and torchrun may come from a shared environment.
        let values =
            arguments.iter().skip(2).map(|word| word.rsplit('=').next().unwrap_or(word).trim_matches(['\'', '"']));
        let paths = values.map(Path::new).chain([Path::new(".")]);
        let mounts =
            self.job.container.iter().flat_map(|container| &container.mounts).map(|(source, _)| source.clone());
        let is_ours =
            |path: &Path| std::iter::once(&clues.workdir).chain(&clues.checkpoints).any(|ours| path.starts_with(ours));
        paths
            .filter_map(|path| self.job.host_path(path))
            .chain(mounts)
            .any(|path| is_ours(&path.canonicalize().unwrap_or(path)))
            || clues.active_file.as_ref().is_some_and(|file| self.is_named_in(file))
            || self.runs_a_script_of(clues)
    }

    /// Only root sees the working folder of a root container's job, so any that has the run's folders mounted may
    /// be using them.
    pub fn may_use(&self, clues: &Clues) -> bool {
        let mounts = self.job.container.iter().flat_map(|container| &container.mounts);
        let mut sources = mounts.filter_map(|(source, _)| source.canonicalize().ok());
        let holds_ours = |source: PathBuf| {
            std::iter::once(&clues.workdir).chain(&clues.checkpoints).any(|ours| ours.starts_with(&source))
        };
        self.process.link("cwd").is_none() && sources.any(holds_ours)
    }

    /// Its script, named by a relative path, is there in the run's folder.
    fn runs_a_script_of(&self, clues: &Clues) -> bool {
        let is_here =
            |word: &String| word.ends_with(".py") && !word.starts_with('/') && clues.workdir.join(word).is_file();
        self.may_use(clues) && self.process.arguments().iter().any(is_here)
    }

    pub fn attach_command(&self) -> String {
        match &self.job.container {
            Some(container) => format!("trainctl attach --container {}", container.name),
            None => format!("trainctl attach --pid {}", self.job.pid),
        }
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

/// A shell that runs a script or a command, unlike the login shell, which is above every job of its user.
fn is_script(process: &Process) -> bool {
    process.id.pid != 1 && process.arguments().len() > 1
}

/// The engine, the container, and its working folder.
fn in_docker(process: &Process) -> Option<(String, AttachedContainer, PathBuf)> {
    let mine = Process::read(std::process::id()).and_then(|me| me.container_id());
    let id = process.container_id().filter(|id| Some(id) != mine.as_ref())?;
    let host = docker::resolve_host().ok()?;
    let found = Engine::connect(&host).ok()?.inspect(&id).ok()??;
    let mounts =
        found.mounts.into_iter().flatten().filter_map(|mount| Some((mount.source?.into(), mount.destination?.into())));
    let container = AttachedContainer {
        id,
        name: found.name?.trim_start_matches('/').to_owned(),
        user: format!(
            "{}:{}",
            inside(&process.id_map("uid"), process.uid()?)?,
            inside(&process.id_map("gid"), process.gid()?)?
        ),
        mounts: mounts.collect(),
    };
    Some((host, container, Path::new("/").join(found.config?.working_dir.unwrap_or_default())))
}

/// What a rootless or remapping engine calls one of the host's ids.
fn inside(map: &str, id: u32) -> Option<u32> {
    map.lines().find_map(|line| {
        let numbers: Vec<u32> = line.split_ascii_whitespace().filter_map(|word| word.parse().ok()).collect();
        let [inner, outer, count] = numbers[..] else { return None };
        inner.checked_add(id.checked_sub(outer).filter(|offset| *offset < count)?)
    })
}

fn is_trainctls(table: &Table, process: &Process) -> bool {
    std::iter::once(process).chain(table.ancestors(process)).any(|up| up.comm == protocol::PROGRAM)
        || process.variable(protocol::ATTEMPT_VARIABLE).is_some()
}

fn launchers(table: &Table) -> Vec<&Process> {
    let mut found: Vec<&Process> = table
        .all()
        .filter(|process| roles::is_launcher(process) && !table.ancestors(process).any(roles::is_launcher))
        .collect();
    found.sort_by_key(|process| process.id.pid);
    found
}

/// Every torchrun on this machine that is not trainctl's.
pub fn candidates() -> Vec<Candidate> {
    let table = Table::read();
    launchers(&table)
        .into_iter()
        .filter(|process| !is_trainctls(&table, process))
        .map(|process| Candidate::new(&table, process))
        .collect()
}

pub fn find(target: &Target, clues: &Clues) -> Result<Candidate> {
    let table = Table::read();
    let launchers = launchers(&table).into_iter();
    let (root, found): (&Process, Vec<&Process>) = match target {
        Target::Here => return find_here(clues),
        Target::Pid(pid) => {
            let root = table.get(*pid).ok_or_else(|| {
                Refusal::WrongState(format!("no process has pid {pid}; `trainctl attach` alone looks for the job"))
            })?;
            let is_above = |upper: &Process, lower: &Process| {
                upper.id == lower.id || table.ancestors(lower).any(|up| up.id == upper.id)
            };
            (root, launchers.filter(|launcher| is_above(root, launcher) || is_above(launcher, root)).collect())
        }
        Target::Container(name) => {
            let state = Engine::connect(&docker::resolve_host()?)?.state(name)?.filter(|state| state.running);
            let state =
                state.ok_or_else(|| Refusal::WrongState(format!("no container {name} is running; see `docker ps`")))?;
            let root = table
                .get(state.pid)
                .context("the container's processes cannot be seen from here; run trainctl on the host")?;
            (
                root,
                launchers
                    .filter(|launcher| {
                        launcher.container_id().is_some() && launcher.container_id() == root.container_id()
                    })
                    .collect(),
            )
        }
    };
    let process = match found.as_slice() {
        [launcher] => *launcher,
        // A trainer that runs without torchrun.
        [] => table.family(&[root.id]).into_iter().find(|process| roles::is_python(process)).ok_or_else(|| {
            Refusal::WrongState(
                "no torchrun or Python runs there; `trainctl attach` alone looks for the job".to_owned(),
            )
        })?,
        several => {
            let pids: Vec<String> = several.iter().map(|launcher| launcher.id.pid.to_string()).collect();
            bail!(Refusal::Usage(format!("several jobs run there; choose one with --pid: {}", pids.join(", "))))
        }
    };
    if is_trainctls(&table, process) {
        bail!(Refusal::WrongState(
            "trainctl launched that job; run `trainctl start` in its folder to adopt it".to_owned()
        ));
    }
    Ok(Candidate::new(&table, process))
}

/// A job with no tie to this folder may be a colleague's, so it is offered, never taken.
fn find_here(clues: &Clues) -> Result<Candidate> {
    let (mut tied, others): (Vec<Candidate>, Vec<Candidate>) =
        candidates().into_iter().partition(|candidate| candidate.matches(clues));
    let named: Vec<usize> = (0..tied.len())
        .filter(|index| clues.active_file.as_ref().is_some_and(|file| tied[*index].is_named_in(file)))
        .collect();
    let choices = |candidates: &[Candidate]| -> String {
        let line = |candidate: &Candidate| {
            format!("\n  {}    # in {}", candidate.attach_command(), candidate.job.workdir.display())
        };
        candidates.iter().map(line).collect()
    };
    let workdir = clues.workdir.display();
    match (tied.len(), named.as_slice()) {
        (_, [index]) => Ok(tied.swap_remove(*index)),
        (1, _) => Ok(tied.swap_remove(0)),
        (0, _) if others.is_empty() => {
            bail!(Refusal::WrongState(
                "no torchrun job is running on this machine; for another kind of job, give --pid or --container"
                    .to_owned()
            ))
        }
        (0, _) => bail!(Refusal::WrongState(format!(
            "no running job uses {workdir}. If yours is one of these, name it:{}",
            choices(&others)
        ))),
        _ => bail!(Refusal::Usage(format!("several running jobs use {workdir}. Name yours:{}", choices(&tied)))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_id_is_translated_for_a_rootless_engine() {
        let rootless = "  0  1000  1\n  1  100000  65536\n";
        assert_eq!([1000, 100_999, 1001].map(|id| inside(rootless, id)), [Some(0), Some(1000), None]);
        assert_eq!(inside("0 0 4294967295", 1000), Some(1000));
    }
}
