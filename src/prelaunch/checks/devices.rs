//! Whether the job's accelerators are there, healthy and free.

use super::{Findings, late};
use crate::config::{Backend, Config, Gpus, HumanDuration, Scalar};
use crate::progress_sink::ProgressSink;
use crate::runtime::accelerator::{self, Device, Silence, Terms};
use crate::runtime::{self, Task};
use crate::store::{Snapshot, Store};
use crate::sys::holders;
use crate::text;

/// What to make of a device that somebody is using.
#[derive(Clone, Copy, PartialEq)]
pub enum Busy {
    Refuse,
    Warn,
    /// It is the run's own job.
    Expect,
}

/// One node: this machine, or the only one that `snapshot` has.
pub struct Node<'a> {
    pub store: &'a Store,
    pub snapshot: &'a Snapshot,
    pub sink: &'a dyn ProgressSink,
}

fn visible(config: &Config) -> Option<Vec<String>> {
    let name = accelerator::of(config).terms().visible_variable;
    let own = || std::env::var(name).ok();
    let is_inherited = config.docker.is_none() && !config.is_remote();
    let passed = own().filter(|_| config.job.pass_env.iter().any(|passed| passed == name));
    let visible = passed
        .or_else(|| config.job.env.get(name).map(|word| word.0.clone()))
        .or_else(|| own().filter(|_| is_inherited));
    visible.map(|list| {
        list.split(',').map(|id| id.trim().to_owned()).filter(|id| !["", "-1"].contains(&id.as_str())).collect()
    })
}

pub(super) fn has_none_to_check(config: &Config) -> bool {
    runtime::cluster(config).is_some_and(|cluster| cluster.minds(config.job.accelerator))
        || config.docker.as_ref().is_some_and(|docker| docker.gpus == Gpus::None)
        || visible(config).is_some_and(|ids| ids.is_empty())
}

pub fn has_all(config: &Config) -> bool {
    config.docker.as_ref().is_none_or(|docker| docker.gpus == Gpus::All) && visible(config).is_none()
}

/// Whether a launch is refused if one of the job's devices is sick.
pub fn are_checked(config: &Config) -> bool {
    let tool = accelerator::of(config).terms().tool;
    let is_on_the_path =
        || std::env::var_os("PATH").iter().flat_map(std::env::split_paths).any(|folder| folder.join(tool).is_file());
    match config.place() {
        _ if has_none_to_check(config) => false,
        Backend::Here => is_on_the_path(),
        Backend::Hosts(_) => true,
        Backend::Slurm(_) | Backend::Ray(_) => false,
    }
}

impl Node<'_> {
    fn ask(&self, arguments: &[&str]) -> Result<String, Silence> {
        let config = &self.snapshot.config;
        let tool = accelerator::of(config).terms().tool;
        if !config.is_remote() {
            return accelerator::ask_here(tool, arguments);
        }
        let line = std::iter::once(&tool).chain(arguments).map(|word| Scalar((*word).to_owned())).collect();
        let task = Task { takes_gpus: true, ..Task::new(tool, line, HumanDuration(accelerator::PATIENCE)) };
        let ran = task.run(self.store, self.snapshot, self.sink);
        let said = ran.and_then(|ran| Ok(std::fs::read(ran.log)?));
        said.map(|said| String::from_utf8_lossy(&said).into_owned())
            .map_err(|error| Silence::Failed(format!("fails: {error:#}")))
    }

    pub fn describe(&self) -> String {
        let Terms { tool, report, .. } = accelerator::of(&self.snapshot.config).terms();
        match (!has_none_to_check(&self.snapshot.config)).then(|| self.ask(report)) {
            None => "trainctl sees none of the job's.".to_owned(),
            Some(Ok(said)) => said,
            Some(Err(Silence::NoProgram)) => format!("There is no {tool} here."),
            Some(Err(Silence::Failed(why))) => format!("{tool} {why}"),
        }
    }

    pub fn check(&self, busy: Busy, findings: &mut Findings) {
        let config = &self.snapshot.config;
        if has_none_to_check(config) {
            return;
        }
        let vendor = accelerator::of(config);
        let Terms { noun, tool, .. } = vendor.terms();
        match vendor.inventory(&|arguments| self.ask(arguments)) {
            Ok(Some(all)) => {
                let chosen = choose(config, all, findings);
                chosen.iter().for_each(|one| judge(config, one, busy, findings));
                findings.problems.extend(not_ready(noun, &chosen));
            }
            Ok(None) => findings.warnings.push(format!("{tool} lists no {noun}, so they are not checked")),
            // Plain processes may well be meant for the CPU.
            Err(Silence::NoProgram) if config.docker.is_none() => {}
            Err(Silence::NoProgram) => findings.problems.push(format!(
                "there is no {tool} here; install the driver, correct job.accelerator, or set docker.gpus = \"none\""
            )),
            Err(Silence::Failed(why)) => findings.problems.push(format!(
                "{tool} {why}; look for the driver's errors in `dmesg`, and reset the {noun}s or reboot"
            )),
        }
    }
}

/// Those that the job will use.
fn choose(config: &Config, mut devices: Vec<Device>, findings: &mut Findings) -> Vec<Device> {
    let Terms { noun, visible_variable, .. } = accelerator::of(config).terms();
    // On another host the tool ran in the container, which has only these.
    let given = match config.docker.as_ref().filter(|_| !config.is_remote()).map(|docker| &docker.gpus) {
        Some(Gpus::Only(ids)) => Some(ids.clone()),
        _ => None,
    };
    // Docker goes by the host's numbers, the variable counts within what is left, and a MIG device's id is no GPU's.
    for (ids, by_position) in [(given, false), (visible(config), true)] {
        let Some(ids) = ids.filter(|ids| !ids.iter().any(|id| id.starts_with("MIG-") || id.contains(':'))) else {
            continue;
        };
        let find = |id: &String| match id.parse::<usize>() {
            Ok(position) if by_position => devices.get(position),
            _ => devices
                .iter()
                .find(|one| one.index == *id || one.uuid.as_ref().is_some_and(|uuid| uuid.starts_with(id))),
        };
        let absent = ids.iter().filter(|id| find(id).is_none());
        findings
            .problems
            .extend(absent.map(|id| format!("there is no {noun} {id}; correct docker.gpus or {visible_variable}")));
        devices = ids.iter().filter_map(find).cloned().collect();
    }
    let ranks = config.job.nproc_per_node.unwrap_or(1);
    if devices.len() < ranks as usize {
        let found = text::count(devices.len() as u64, noun);
        findings.problems.push(format!(
            "job.nproc_per_node is {ranks}, and the job gets {found}; if one has fallen off the bus, reboot. For a job on the CPU, set job.env.{visible_variable} = \"\""
        ));
    }
    // A job leaves alone those that it has no rank for.
    devices.truncate(if config.job.script.is_some() { ranks as usize } else { usize::MAX });
    devices
}

/// They all wait for the same thing, so it is said once.
fn not_ready(noun: &str, devices: &[Device]) -> Option<String> {
    let what = devices.iter().find_map(|device| device.awaits.as_ref())?;
    let waiting: Vec<&str> = devices.iter().filter(|one| one.awaits.is_some()).map(|one| one.index.as_str()).collect();
    let verb = if waiting.len() == 1 { "is" } else { "are" };
    Some(format!(
        "{noun}{} {} {verb} {}: {what}",
        if waiting.len() == 1 { "" } else { "s" },
        waiting.join(", "),
        late::NOT_READY
    ))
}

fn judge(config: &Config, device: &Device, busy: Busy, findings: &mut Findings) {
    let noun = accelerator::of(config).terms().noun;
    let name = format!("{noun} {}", device.index);
    match (&device.fault, &device.caution) {
        (Some(fault), _) => findings.problems.push(format!("{name} {fault}")),
        (None, caution) => findings.warnings.extend(caution.as_ref().map(|caution| format!("{name} {caution}"))),
    }
    if !device.is_busy || busy == Busy::Expect {
        return;
    }
    let describe = |pid: &u32| if config.is_remote() { format!("pid {pid}") } else { holders::describe(*pid) };
    let holders = match device.holders.iter().map(describe).collect::<Vec<_>>() {
        none if none.is_empty() => "a process that cannot be seen from here".to_owned(),
        holders => holders.join(" and "),
    };
    let finding = format!(
        "{name} has {} MiB in use, by {holders}; end that, choose other {noun}s, or pass --ignore-other-jobs",
        device.used_mebibytes
    );
    if busy == Busy::Warn { &mut findings.warnings } else { &mut findings.problems }.push(finding);
}
