//! Signals and kills an attempt's job, from a different thread than the one that polls it.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Context, Result};
use tracing::Span;

use super::Job;
use super::node::{self, Node};
use super::node_log::Operation;
use crate::config::Signal;
use crate::domain::run::Rank;
use crate::runtime;
use crate::shim::NodeFolder;
use crate::shim::protocol::{self, SignalRequest};
use crate::store::{Snapshot, Store};
use crate::sys::parallel;
use crate::sys::procfs::ProcessId;

/// The part of a [`Job`] that signals and kills it. It can be cloned and sent to another thread.
#[derive(Clone)]
pub struct Controls {
    pub attempt_id: String,
    store: Store,
    snapshot: Arc<Snapshot>,
    /// Empty for a job that another host has launched, since this host cannot reach that job.
    nodes: Vec<Node>,
    killed_by_trainctl: Arc<AtomicBool>,
}

impl Job {
    pub fn controls(&self) -> Result<Controls> {
        Ok(Controls {
            attempt_id: self.cursor.attempt_id.clone(),
            store: self.store.clone(),
            snapshot: self.snapshot.clone(),
            nodes: if self.other_host()?.is_none() { self.nodes.clone() } else { Vec::new() },
            killed_by_trainctl: self.killed_by_trainctl.clone(),
        })
    }
}

impl Controls {
    /// Whether the job runs on other hosts than this one.
    pub fn is_remote(&self) -> bool {
        self.snapshot.config.is_remote()
    }

    /// Sends the signal to these ranks.
    pub fn signal(&self, signal: Signal, ranks: &[Rank]) -> Result<()> {
        self.on_every_node(Operation::Signal, |node| {
            let on_this_node = ranks.iter().filter(|rank| rank.node == node.index);
            let targets: Vec<ProcessId> =
                on_this_node.map(|rank| ProcessId { pid: rank.inner_pid, start: rank.start }).collect();
            if targets.is_empty() {
                return Ok(());
            }
            node.runtime().signal(&SignalRequest { signal: signal.number(), targets })
        })
        .context("could not signal the job")
    }

    /// Lets each shim know that the job is armed, so that the shim may send the stop signal by itself.
    pub fn mark_armed(&self) -> Result<()> {
        self.on_every_node(Operation::MarkArmed, |node| Ok(node.folder.request(protocol::ARMED)?))
            .context("could not tell the shim that the job is armed")
    }

    /// Kills the job on every node whose index is not in `except`.
    pub fn kill(&self, except: &[usize]) -> Result<()> {
        self.killed_by_trainctl.store(true, Ordering::Relaxed);
        self.on_every_node(
            Operation::Kill,
            |node| {
                if except.contains(&node.index) { Ok(()) } else { node.runtime().kill() }
            },
        )
        .context("could not kill the job")
    }

    /// Kills the job without using any mount. Returns whether the job is known to be gone.
    pub fn kill_directly(&self) -> bool {
        if self.nodes.is_empty() {
            return false;
        }
        self.killed_by_trainctl.store(true, Ordering::Relaxed);
        // This uses new runtimes, since a hung call may be holding the lock on a node's own.
        let folders: Vec<NodeFolder> = self.nodes.iter().map(|node| node.folder.clone()).collect();
        let runtimes = runtime::for_nodes(&self.snapshot, self.store.runtime_dir(), &self.attempt_id, &folders);
        let mut targets: Vec<_> = self.nodes.iter().zip(runtimes).collect();
        let parent = Span::current();
        let outcomes = parallel::each(&mut targets, |(node, runtime)| {
            let _span = node.log.span(&parent).entered();
            let outcome = runtime.kill_directly();
            node.log.record_outcome(Operation::KillDirectly, &outcome);
            outcome
        });
        outcomes.into_iter().all(|outcome| matches!(outcome, Ok(true)))
    }

    /// Runs `work` on all nodes in parallel, even if it fails on some, and returns the first node's error.
    pub(super) fn on_every_node(&self, operation: Operation, work: impl Fn(&Node) -> Result<()> + Sync) -> Result<()> {
        let outcomes = node::in_parallel(&self.nodes, |node| {
            let outcome = work(node);
            node.log.record_outcome(operation, &outcome);
            if self.nodes.len() > 1 { outcome.with_context(|| format!("node {}", node.name())) } else { outcome }
        });
        outcomes.into_iter().collect()
    }
}
