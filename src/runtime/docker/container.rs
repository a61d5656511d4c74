//! A container whose PID 1 is the shim.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use super::container_spec::{self, ContainerSpec};
use super::site::Site;
use super::{Engine, is_unreachable};
use crate::domain::run::{Exit, LaunchError};
use crate::runtime::{self, LaunchSpec, Liveness, Placement, Runtime, Variables};
use crate::shim::protocol::SignalRequest;
use crate::sys::procfs::ProcessId;

pub struct Container {
    site: Site,
    name: String,
}

impl Container {
    pub fn new(placement: Placement) -> Self {
        Self { name: placement.name(), site: Site::new(placement) }
    }

    fn start(&self, launch: &LaunchSpec) -> Result<()> {
        let (Placement { snapshot, runtime_dir, .. }, folder) = (&self.site.placement, self.site.folder());
        let (engine, settings) = (self.site.engine()?, self.site.settings());
        // Left by an earlier attempt that ended while the engine was down, or on a node that was given up for dead.
        let may_go = |is_running: bool| !is_running || self.site.is_remote();
        for (id, _) in engine
            .labelled(container_spec::RUNTIME_LABEL, &runtime_dir.to_string_lossy())?
            .iter()
            .filter(|(_, running)| may_go(*running))
        {
            engine.remove(id)?;
        }
        let image = engine.image(&settings.image)?;
        let image =
            image.with_context(|| format!("the image {} is gone; `trainctl start` pulls it", settings.image))?;
        let mut recipe = ContainerSpec::new(snapshot, settings, self.site.environment(launch)?);
        recipe.read_seccomp_profiles()?;

        // NVIDIA's entry point sets up CUDA's forward compatibility, so it keeps its place in front of the job.
        let argv = [settings.entrypoint.clone().or(image.entrypoint).unwrap_or_default(), launch.argv.clone()].concat();
        folder.prepare(&runtime::shim_spec(&snapshot.config, argv), recipe.access(image.user.as_deref()))?;
        loop {
            let Err(error) = engine.run(&self.name, recipe.body(&self.site.placement, &launch.passed)) else {
                return Ok(());
            };
            let said = format!("{error:#}");
            if !recipe.drop_absent_infiniband(&said) {
                let Some(dropped) = recipe.drop_refused_ulimit(&said) else {
                    return Err(recipe.with_advice(error));
                };
                folder.warn(&format!("the host refuses the default ulimit {dropped}, so the job runs without it. InfiniBand needs memlock: raise the limit of Docker's service, or give the host's in docker.ulimits"))?;
            }
            engine.remove(&self.name)?;
        }
    }
}

impl Runtime for Container {
    fn launch(&mut self, launch: &LaunchSpec) -> Result<(), LaunchError> {
        self.start(launch).map_err(runtime::launch_error)
    }

    fn liveness(&mut self) -> Liveness {
        self.site.liveness(|site| {
            let (engine, folder) = (site.engine()?, site.folder());
            let state = engine.state(&self.name)?;
            if state.as_ref().is_some_and(|state| state.running) {
                return Ok(Liveness::Running);
            }
            // The shim may have come and gone since the first look.
            if let Some(liveness) = runtime::by_shim(folder)? {
                return Ok(liveness);
            }
            Ok(match state {
                Some(state) if folder.is_claimed()? => Liveness::Exited(state.exit()),
                Some(state) if state.has_run => {
                    let why = format!("the shim could not start in the container. {}", engine.last_words(&self.name));
                    Liveness::Exited(Exit { not_started: Some(why), ..Exit::default() })
                }
                _ => Liveness::Absent,
            })
        })
    }

    fn signal(&mut self, request: &SignalRequest) -> Result<()> {
        Ok(self.site.folder().request_signal(request)?)
    }

    fn kill(&mut self) -> Result<()> {
        self.site.kill(|site| site.engine()?.kill(&self.name))
    }

    fn kill_directly(&mut self) -> Result<bool> {
        let kill = |engine: Result<Engine>| {
            let engine = engine?;
            engine.kill(&self.name)?;
            anyhow::Ok(engine.state(&self.name)?.is_none_or(|state| !state.running))
        };
        let results: Vec<Result<bool>> = self.site.possible_engines().into_iter().map(kill).collect();
        results.into_iter().try_fold(true, |all_gone, is_gone| Ok(all_gone && is_gone?))
    }

    fn variables(&mut self) -> Variables {
        let container = self.site.engine().and_then(|engine| engine.inspect(&self.name)).ok().flatten();
        runtime::parse_variables(container.and_then(|container| container.config?.env).unwrap_or_default())
    }

    fn clean_up(&mut self) -> Result<()> {
        match self.site.engine().and_then(|engine| engine.remove(&self.name)) {
            // The run may go on without this host, whose next launch removes it.
            Err(error) if self.site.is_remote() && is_unreachable(&error) => Ok(()),
            removed => removed.with_context(|| format!("container {} stays until Docker can remove it", self.name)),
        }
    }

    fn host_pids(&mut self, processes: &[ProcessId]) -> Vec<Option<u32>> {
        if self.site.is_remote() {
            return vec![None; processes.len()];
        }
        // Only this container has the node's folder mounted, so the engine need not be asked.
        runtime::host_pids_among(processes, |process| process.mounts().contains(&self.site.placement.attempt_id))
    }

    fn host_path(&self, path: &Path) -> Option<PathBuf> {
        self.site.host_path(path)
    }

    fn container(&self) -> Option<String> {
        Some(self.name.clone())
    }
}
