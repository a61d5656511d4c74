//! One node's place on a Docker engine: here, or on another host that shares the run's folder.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Result;

use super::{Engine, engine_of, mounts};
use crate::config::{self, BindMount, Host};
use crate::runtime::remote::{Beat, Recent};
use crate::runtime::{LaunchSpec, Liveness, Placement, ShimsTurn, Variables};
use crate::shim::{NodeFolder, protocol};
use crate::sys::parallel;

const ANSWER_LASTS: Duration = Duration::from_millis(500);

pub struct Site {
    pub placement: Placement,
    beat: Beat,
    answer: Recent<Liveness>,
    shims_turn: ShimsTurn,
}

impl Site {
    pub fn new(placement: Placement) -> Self {
        Self { placement, beat: Beat::default(), answer: Recent::default(), shims_turn: ShimsTurn::default() }
    }

    pub fn folder(&self) -> &NodeFolder {
        self.placement.folder()
    }

    pub fn settings(&self) -> &config::DockerConfig {
        self.placement.snapshot.config.docker.as_ref().expect("only a config with [docker] is placed on an engine")
    }

    pub fn is_remote(&self) -> bool {
        self.placement.snapshot.config.is_remote()
    }

    /// A launch may have put a spare in the listed one's place.
    fn host_of(&self, node: usize) -> Result<Option<&Host>> {
        let Some(listed) = self.settings().hosts.get(node) else { return Ok(None) };
        let placed = self.placement.folders[node].host()?.filter(|name| *name != listed.name);
        Ok(placed.and_then(|name| self.settings().hosts_and_spares().find(|host| host.name == name)).or(Some(listed)))
    }

    /// A connection for each use: the engine is seldom needed, and may have restarted since.
    pub fn engine(&self) -> Result<Engine> {
        engine_of(&self.placement.snapshot, self.host_of(self.placement.node)?)
    }

    /// This node's engine and, for the first node, those of the spares. It does not read the node's folder.
    pub fn possible_engines(&self) -> Vec<Result<Engine>> {
        let settings = self.settings();
        let mut hosts: Vec<Option<&Host>> = vec![settings.hosts.get(self.placement.node)];
        hosts.extend(settings.spares.iter().filter(|_| self.placement.node == 0).map(Some));
        parallel::each(&mut hosts, |host| engine_of(&self.placement.snapshot, *host))
    }

    pub fn environment(&self, launch: &LaunchSpec) -> Result<Variables> {
        let mut env = launch.env.clone();
        if let Some(first) = self.host_of(0)? {
            add_rendezvous(&mut env, self.settings(), self.placement.node, first);
        }
        Ok(env)
    }

    /// `ask` is for when the shim's files do not settle it.
    pub fn liveness(&mut self, ask: impl FnOnce(&Self) -> Result<Liveness>) -> Liveness {
        Liveness::from_result(if self.is_remote() { self.liveness_afar(ask) } else { self.liveness_here(ask) })
    }

    fn liveness_here(&self, ask: impl FnOnce(&Self) -> Result<Liveness>) -> Result<Liveness> {
        match crate::runtime::by_shim(self.folder())? {
            Some(liveness) => Ok(liveness),
            // The engine may not be up yet, and no container outlives a boot.
            None if self.folder().is_of_another_boot()? => Ok(Liveness::Absent),
            None => ask(self),
        }
    }

    fn liveness_afar(&mut self, ask: impl FnOnce(&Self) -> Result<Liveness>) -> Result<Liveness> {
        let folder = self.folder().clone();
        Ok(match crate::runtime::by_files(&folder, self.beat.is_heard(&folder))? {
            Some(liveness) => liveness,
            None if folder.is_revoked()? => Liveness::Absent,
            None => {
                let mut answer = std::mem::take(&mut self.answer);
                let liveness = answer.get(ANSWER_LASTS, || Liveness::from_result(ask(self)));
                self.answer = answer;
                liveness
            }
        })
    }

    /// `by_force` is for a shim that has had its turn.
    pub fn kill(&mut self, by_force: impl FnOnce(&Self) -> Result<()>) -> Result<()> {
        let folder = self.placement.folder();
        let is_left_to_the_shim = match self.placement.snapshot.config.is_remote() {
            // The request waits in the folder of a host that is away.
            true => self.shims_turn.takes_afar(folder) || matches!(self.answer.last(), Some(Liveness::Unreachable(_))),
            false => self.shims_turn.takes(folder),
        };
        if is_left_to_the_shim {
            return Ok(());
        }
        self.beat.forget();
        by_force(self)
    }

    pub fn host_path(&self, path: &Path) -> Option<PathBuf> {
        let snapshot = &self.placement.snapshot;
        BindMount::host_path(&mounts(snapshot, self.settings()), &snapshot.config.workdir.join(path))
    }
}

/// The user's own `MASTER_ADDR` stands.
pub fn add_rendezvous(env: &mut Variables, settings: &config::DockerConfig, node: usize, first: &Host) {
    if settings.hosts.len() > 1 {
        let master = env.get("MASTER_ADDR").unwrap_or(&first.name).clone();
        env.extend(
            [protocol::rendezvous("NODE_RANK", node.to_string()), protocol::rendezvous("MASTER_ADDR", master)].concat(),
        );
    }
}
