//! Signals and kills an attempt's job, from another thread than the one that watches it.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Context, Result};

use super::{Job, Node};
use crate::config::Signal;
use crate::domain::run::Rank;
use crate::runtime;
use crate::shim::NodeFolder;
use crate::shim::protocol::{self, SignalRequest};
use crate::store::{Snapshot, Store};
use crate::sys::parallel;
use crate::sys::procfs::ProcessId;

#[derive(Clone)]
pub struct Controls {
    pub attempt_id: String,
    store: Store,
    snapshot: Arc<Snapshot>,
    /// Empty for a job that another host has launched.
    nodes: Vec<Node>,
    has_been_killed: Arc<AtomicBool>,
}

impl Job {
    pub fn controls(&self) -> Result<Controls> {
        Ok(Controls {
            attempt_id: self.cursor.attempt_id.clone(),
            store: self.store.clone(),
            snapshot: self.snapshot.clone(),
            nodes: if self.other_host()?.is_none() { self.nodes.clone() } else { Vec::new() },
            has_been_killed: self.has_been_killed.clone(),
        })
    }
}

impl Controls {
    pub fn is_remote(&self) -> bool {
        self.snapshot.config.is_remote()
    }

    pub fn signal(&self, signal: Signal, ranks: &[Rank]) -> Result<()> {
        self.on_every_node(|index, node| {
            let here = ranks.iter().filter(|rank| rank.node == index);
            let targets: Vec<ProcessId> =
                here.map(|rank| ProcessId { pid: rank.inner_pid, start: rank.start }).collect();
            if targets.is_empty() {
                Ok(())
            } else {
                node.runtime().signal(&SignalRequest { signal: signal.number(), targets })
            }
        })
        .context("could not signal the job")
    }

    pub fn vouch(&self) -> Result<()> {
        self.on_every_node(|_, node| Ok(node.folder.request(protocol::ARMED)?))
            .context("could not tell the shim that the job is armed")
    }

    pub fn kill(&self, except: &[usize]) -> Result<()> {
        self.has_been_killed.store(true, Ordering::Relaxed);
        self.on_every_node(|index, node| if except.contains(&index) { Ok(()) } else { node.runtime().kill() })
            .context("could not kill the job")
    }

    /// Returns whether the job is known to be gone. It has runtimes of its own, since a hung call may hold the others.
    pub fn kill_directly(&self) -> bool {
        if self.nodes.is_empty() {
            return false;
        }
        self.has_been_killed.store(true, Ordering::Relaxed);
        let folders: Vec<NodeFolder> = self.nodes.iter().map(|node| node.folder.clone()).collect();
        let mut runtimes = runtime::for_nodes(&self.snapshot, self.store.runtime_dir(), &self.attempt_id, &folders);
        parallel::each(&mut runtimes, |runtime| runtime.kill_directly()).into_iter().all(|it| matches!(it, Ok(true)))
    }

    /// A node that fails does not keep the others from their turn.
    pub(super) fn on_every_node(&self, act: impl Fn(usize, &Node) -> Result<()> + Sync) -> Result<()> {
        let mut nodes: Vec<(usize, &Node)> = self.nodes.iter().enumerate().collect();
        let act = |(index, node): &mut (usize, &Node)| match act(*index, node) {
            Err(error) if self.nodes.len() > 1 => Err(error.context(format!("node {}", node.name()))),
            done => done,
        };
        parallel::each(&mut nodes, act).into_iter().collect()
    }
}
