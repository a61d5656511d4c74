//! Looks at an attempt's nodes. What follows from their states is decided in `run::nodes`.

use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use anyhow::{Context, Result, bail};

use super::Job;
use crate::domain::run::{self, Exit, NodeReport, Presence};
use crate::error::Refusal;
use crate::runtime::{Liveness, Runtime};
use crate::shim::{NodeFolder, protocol};
use crate::sys::parallel;
use crate::sys::reading::{self, Unknown};

/// One node of an attempt. Its copies share the runtime, so that a kill need not wait for a log to be read.
#[derive(Clone)]
pub struct Node {
    /// As the plan has it.
    pub listed: String,
    pub folder: NodeFolder,
    pub log: PathBuf,
    pub runtime: Arc<Mutex<Box<dyn Runtime>>>,
    pub is_remote: bool,
    pub is_attached: bool,
}

impl Node {
    pub fn runtime(&self) -> MutexGuard<'_, Box<dyn Runtime>> {
        self.runtime.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// For messages. A [`NodeReport`] has the name that decisions go by.
    pub fn name(&self) -> String {
        self.placed_name().unwrap_or_else(|_| self.listed.clone())
    }

    fn placed_name(&self) -> Result<String, Unknown> {
        Ok(if self.is_remote { self.folder.host()? } else { None }.unwrap_or_else(|| self.listed.clone()))
    }

    pub fn look(&self) -> Result<NodeReport, Unknown> {
        let (folder, name) = (&self.folder, self.placed_name()?);
        let mut report = NodeReport { presence: self.presence(&name)?, name, ..NodeReport::default() };
        if report.exit().is_some() {
            let events = reading::entry(&folder.file(protocol::SHIM_EVENTS)).known()?;
            report.ended_at = events.and_then(|events| events.modified().ok()?.try_into().ok());
            report.has_started = folder.is_claimed()?;
            report.has_an_exit_record = folder.report()?.exit.is_some();
            report.was_told_to_die = folder.has(protocol::REQUEST_KILL)?;
        }
        Ok(report)
    }

    fn presence(&self, name: &str) -> Result<Presence, Unknown> {
        let is_assumed_dead = self.is_remote && self.folder.assumed_dead_by()?.is_some();
        let liveness = if is_assumed_dead { Liveness::Absent } else { self.runtime().liveness() };
        Ok(match liveness {
            Liveness::Running => Presence::Running,
            Liveness::Exited(exit) => Presence::Exited(exit),
            Liveness::Unreadable(unknown) => return Err(unknown),
            Liveness::Unreachable(why) if self.is_remote => Presence::Unreachable(format!(
                "node {name} may still be writing, so nothing is launched: {why}. If it is off for certain, run \
                 `trainctl start --assume-dead {name}`"
            )),
            Liveness::Unreachable(why) => Presence::Unreachable(why),
            Liveness::Absent if self.is_attached || self.folder.is_claimed()? => {
                let rebooted = !self.is_attached && !self.is_remote && !self.folder.is_of_this_boot()?;
                Presence::Exited(Exit { rebooted, ..Exit::default() })
            }
            Liveness::Absent => Presence::Exited(Exit {
                not_started: Some("its launch was cut short".to_owned()),
                retry: true,
                ..Exit::default()
            }),
        })
    }
}

impl Job {
    /// Looks at every node, and keeps the reports.
    pub(super) fn presence(&mut self) -> Result<Presence, Unknown> {
        if let Some(host) = self.other_host()? {
            let why = format!("the job was launched on host {host}, and cannot be reached from here");
            return Ok(Presence::Unreachable(why));
        }
        let mut reports: Vec<NodeReport> =
            parallel::each(&mut self.nodes, |node| node.look()).into_iter().collect::<Result<_, _>>()?;
        let never_started = reports.iter().any(|node| node.exit().is_some_and(|exit| exit.retry));
        // Files that somebody has deleted would pass for those of a job that never started.
        if never_started && !reading::entry(&self.store.private_dir()).exists()? {
            let why = format!("cannot read {}: it is gone; check its mount", self.store.private_dir().display());
            return Ok(Presence::Unreachable(why));
        }
        if reports.iter().all(|node| node.exit().is_some()) {
            for index in run::suspects(&reports) {
                let finding = self.classify(&self.nodes[index])?.map(|log| log.conclude(true));
                reports[index].is_a_victim = finding.is_some_and(|it| it.class.may_be_caused_by_a_peer());
            }
        }
        self.reports = reports;
        Ok(run::presence_of(&self.reports))
    }

    pub fn is_queued(&self) -> bool {
        let waits = |node: &Node| node.runtime().patience_with_its_queue().is_some();
        self.nodes.iter().all(|node| waits(node) && node.folder.is_claimed() == Ok(false))
    }

    pub fn assume_dead(&mut self, name: &str, by: &str) -> Result<()> {
        let names = self.node_names().join(", ");
        let Some(node) = self.nodes.iter().find(|node| node.is_remote && node.name() == name) else {
            bail!(Refusal::Usage(format!("the job has no node {name} on another host; its nodes are {names}")));
        };
        if node.look()?.presence == Presence::Running {
            bail!(Refusal::WrongState(format!(
                "node {name} answers, and its job is running; `trainctl kill` ends that"
            )));
        }
        node.folder.assume_dead(by).with_context(|| format!("cannot write to {}", node.folder.path().display()))
    }
}
