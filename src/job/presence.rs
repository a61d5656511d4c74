//! Finds out whether the job is running, by polling every node. What follows from the nodes' states, such as which node
//! is to blame, is decided in [`crate::domain::run`].

use anyhow::{Context, Result, bail};
use tracing::Span;

use super::Job;
use super::node::{self, Node};
use crate::domain::run::{self, NodeReport, Presence};
use crate::error::ExitError;
use crate::sys::reading::{self, ReadError};

impl Job {
    /// Polls every node, keeps their reports, and returns the state of the job as a whole.
    pub(super) fn poll_nodes(&mut self) -> Result<Presence, ReadError> {
        if let Some(host) = self.other_host()? {
            let why = format!("the job was launched on host {host}, and cannot be reached from here");
            return Ok(Presence::Unreachable(why));
        }
        let mut reports: Vec<NodeReport> =
            node::in_parallel(&self.nodes, Node::poll).into_iter().collect::<Result<_, _>>()?;
        // A job whose files have been deleted looks like one that never started, but may still be running.
        let seems_never_started = reports.iter().any(|report| report.exit().is_some_and(|exit| exit.retry));
        if seems_never_started && !reading::symlink_metadata(&self.store.private_dir()).exists()? {
            let why = format!("cannot read {}: it is gone; check its mount", self.store.private_dir().display());
            return Ok(Presence::Unreachable(why));
        }
        // A node whose log only shows that it lost contact with another node should not get the blame.
        if reports.iter().all(|report| report.exit().is_some()) {
            for index in run::suspect_nodes(&reports) {
                let finding = self.classify_log(&self.nodes[index])?.map(|classifier| classifier.conclude(true));
                reports[index].only_lost_a_peer =
                    finding.is_some_and(|finding| finding.class.may_be_caused_by_a_peer());
            }
        }
        for (node, report) in self.nodes.iter().zip(&reports) {
            node.log.span(&Span::current()).in_scope(|| node.log.record_presence(&report.presence));
        }
        self.reports = reports;
        Ok(run::job_presence(&self.reports))
    }

    /// Whether the job is waiting in a scheduler's queue, with no shim started on any node.
    pub fn is_queued(&self) -> bool {
        self.nodes.iter().all(|node| {
            let has_queue = node.runtime().queue_wait().is_some();
            has_queue && node.folder.is_claimed() == Ok(false)
        })
    }

    /// Records that the operator `by` knows an unreachable node to be off, so that the run may go on without it.
    pub fn assume_dead(&mut self, name: &str, by: &str) -> Result<()> {
        let names = self.node_names().join(", ");
        let Some(node) = self.nodes.iter().find(|node| node.is_remote && node.name() == name) else {
            bail!(ExitError::Usage(format!("the job has no node {name} on another host; its nodes are {names}")));
        };
        if node.poll()?.presence == Presence::Running {
            bail!(ExitError::WrongState(format!(
                "node {name} answers, and its job is running; `trainctl kill` ends that"
            )));
        }
        node.folder.assume_dead(by).with_context(|| format!("cannot write to {}", node.folder.path().display()))
    }
}
