//! A job in a container of the user's, which runs before it and after it. The container's state says little of the job.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};

use super::container_spec::ContainerSpec;
use super::site::Site;
use super::{Engine, mounts};
use crate::config::{self, BindMount};
use crate::domain::run::{Exit, LaunchError};
use crate::runtime::one_shot::OneShot;
use crate::runtime::{self, LaunchSpec, Liveness, Placement, Runtime};
use crate::shim::Access;
use crate::shim::protocol::{self, SignalRequest};
use crate::store::{AttachedContainer, Snapshot};
use crate::sys::procfs::ProcessId;

/// Docker's ids of the container, and of the shim in it. A container may be replaced under its name.
const IDS: &str = "exec";

pub struct Exec {
    site: Site,
    name: String,
}

/// Returns its id, if it runs and sees what the job needs where this machine does.
pub fn check_container(engine: &Engine, snapshot: &Snapshot, settings: &config::DockerConfig) -> Result<String> {
    let name = settings.container.as_deref().unwrap_or_default();
    let found = engine
        .inspect(name)?
        .with_context(|| format!("there is no container {name}; create it, or correct docker.container"))?;
    ensure!(
        found.state.is_some_and(|state| state.running == Some(true) && state.paused != Some(true)),
        "container {name} is not running; run `docker start {name}`"
    );
    let bound = |mount: &bollard::models::MountPoint| {
        Some(BindMount {
            source: mount.source.clone()?.into(),
            target: Some(mount.destination.clone()?.into()),
            read_only: false,
        })
    };
    let has: Vec<BindMount> = found.mounts.iter().flatten().filter_map(bound).collect();
    let real = |path: &Path| path.canonicalize().unwrap_or_else(|_| path.to_owned());
    for needed in
        mounts(snapshot, settings).into_iter().chain([BindMount::in_place(&snapshot.config.runtime_dir, false)])
    {
        let (source, target) = (needed.source.display(), needed.target().display());
        ensure!(
            BindMount::host_path(&has, needed.target()).is_some_and(|path| real(&path) == real(&needed.source)),
            "container {name} does not see {source} at {target}; create it with `-v {source}:{target}`, or with a folder above it"
        );
    }
    found.id.context("Docker gives the container no id")
}

impl Exec {
    pub fn new(placement: Placement, name: String) -> Self {
        Self { site: Site::new(placement), name }
    }

    fn start(&self, launch: &LaunchSpec) -> Result<()> {
        let (snapshot, settings, folder) = (&self.site.placement.snapshot, self.site.settings(), self.site.folder());
        let engine = self.site.engine()?;
        let container = check_container(&engine, snapshot, settings)?;
        let options = ContainerSpec::new(snapshot, settings, self.site.environment(launch)?)
            .exec(&self.site.placement, &launch.passed);
        folder.prepare(&runtime::shim_spec(&snapshot.config, launch.argv.clone()), Access::Owner)?;
        engine.exec_detached(&container, options, |exec| Ok(folder.note(IDS, &format!("{container} {exec}"))?))
    }
}

fn ids(site: &Site) -> Result<Option<(String, String)>> {
    let text = site.folder().read(IDS)?.unwrap_or_default();
    Ok(text.split_once(' ').map(|(container, exec)| (container.to_owned(), exec.to_owned())))
}

/// `None` where the container is not running, and so has nothing of the job.
fn one_shot(site: &Site, engine: Engine) -> Result<Option<OneShot>> {
    ids(site)?.map_or(Ok(None), |(id, _)| one_shot_in(site, engine, id))
}

fn one_shot_in(site: &Site, engine: Engine, id: String) -> Result<Option<OneShot>> {
    let is_running = engine.state(&id)?.is_some_and(|state| state.running);
    let (name, user) =
        (site.settings().container.clone().unwrap_or_default(), super::container_spec::user_of(site.settings()));
    let container = AttachedContainer { id, name, user: user.unwrap_or_default(), mounts: Vec::new() };
    Ok(is_running.then(|| OneShot::InContainer(Box::new(engine), container)))
}

/// Every process of the attempt, found without the shim's help.
fn members(site: &Site, one_shot: &OneShot) -> Result<Vec<ProcessId>> {
    family(site, one_shot, &site.folder().report()?.processes())
}

/// The processes that carry the attempt's mark, the `recorded` ones, and all below them.
fn family(site: &Site, one_shot: &OneShot, recorded: &[ProcessId]) -> Result<Vec<ProcessId>> {
    let arguments = [site.placement.attempt_id.clone()].into_iter().chain(recorded.iter().map(ProcessId::to_string));
    Ok(one_shot.run("members", arguments.collect())?.lines().filter_map(ProcessId::parse).collect())
}

/// Returns whether there were any.
fn kill_members(site: &Site) -> Result<bool> {
    let Some(one_shot) = one_shot(site, site.engine()?)? else { return Ok(false) };
    let members = members(site, &one_shot)?;
    one_shot.run("kill", members.iter().map(ProcessId::to_string).collect()).map(|_| !members.is_empty())
}

impl Runtime for Exec {
    fn launch(&mut self, launch: &LaunchSpec) -> Result<(), LaunchError> {
        self.start(launch).map_err(runtime::launch_error)
    }

    fn liveness(&mut self) -> Liveness {
        self.site.liveness(|site| {
            let (folder, Some((_, exec))) = (site.folder(), ids(site)?) else { return Ok(Liveness::Absent) };
            let engine = site.engine()?;
            if engine.exec_runs(&exec)? {
                return Ok(Liveness::Running);
            }
            if let Some(liveness) = runtime::by_shim(folder)? {
                return Ok(liveness);
            }
            if !folder.is_claimed()? && !folder.is_revoked()? {
                let why = "the shim could not start in the container; its user must be root or you, so set docker.user";
                return Ok(Liveness::Exited(Exit { not_started: Some(why.to_owned()), ..Exit::default() }));
            }
            let members = one_shot(site, engine)?.map(|one_shot| members(site, &one_shot)).transpose()?;
            Ok(if folder.report()?.lives_among(&members.unwrap_or_default()) {
                Liveness::Running
            } else {
                Liveness::Absent
            })
        })
    }

    fn signal(&mut self, request: &SignalRequest) -> Result<()> {
        let folder = self.site.folder();
        let asked = folder.request_signal(request);
        if asked.is_ok() && (folder.shim_holds_its_lock()? || self.site.is_remote()) {
            return Ok(());
        }
        let one_shot = one_shot(&self.site, self.site.engine()?)?.context("its container is not running")?;
        one_shot.signal(folder, &folder.file(protocol::SIGNALLED).to_string_lossy(), request)
    }

    fn kill(&mut self) -> Result<()> {
        self.site.kill(|site| kill_members(site).map(drop))
    }

    fn kill_directly(&mut self) -> Result<bool> {
        let mut is_gone = true;
        for engine in self.site.possible_engines() {
            let Some(one_shot) = one_shot_in(&self.site, engine?, self.name.clone())? else { continue };
            let members = family(&self.site, &one_shot, &[])?;
            one_shot.run("kill", members.iter().map(ProcessId::to_string).collect())?;
            is_gone &= members.is_empty();
        }
        Ok(is_gone)
    }

    fn clean_up(&mut self) -> Result<()> {
        let (folder, deadline) = (self.site.folder(), Instant::now() + Duration::from_secs(60));
        // The shim writes its record once nothing else is left.
        let is_settled =
            !folder.is_claimed()? || folder.report()?.exit.is_some() || folder.assumed_dead_by()?.is_some();
        while !is_settled && kill_members(&self.site)? {
            if Instant::now() > deadline {
                bail!(
                    "processes of the job outlive SIGKILL in container {}; look for a hung mount or GPU in `dmesg`",
                    self.name
                );
            }
        }
        Ok(())
    }

    fn host_pids(&mut self, processes: &[ProcessId]) -> Vec<Option<u32>> {
        match ids(&self.site).ok().flatten().filter(|_| !self.site.is_remote()) {
            Some((id, _)) => {
                runtime::host_pids_among(processes, |process| process.container_id().as_ref() == Some(&id))
            }
            None => vec![None; processes.len()],
        }
    }

    fn host_path(&self, path: &Path) -> Option<PathBuf> {
        self.site.host_path(path)
    }

    fn container(&self) -> Option<String> {
        Some(self.name.clone())
    }
}
