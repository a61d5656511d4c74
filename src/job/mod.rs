//! One attempt's job on all of its nodes: launching it, observing it, signalling it and cleaning up after it.
//!
//! This module acts and reports. What to do next is decided by the state machine in [`crate::domain::run`]. The
//! supervisor uses all of [`Job`], and commands such as `status` use the methods that only read.
//!
//! [`node`] is one node, and [`node_log`] writes its lines in the supervisor's log. The other files add methods to
//! [`Job`]. In the order of an attempt's life:
//!
//! - [`launch`] prepares and starts the job, and [`spares`] chooses its Docker hosts. [`provenance`] records what
//!   it runs.
//! - [`observe`] polls it, with [`presence`] for the nodes' states and [`logs`] for their output. [`timeline`] records
//!   when it trained, saved and evaluated, and [`devices`] what its GPUs were doing.
//! - [`controls`] signals and kills it, and [`steering`] asks its probe for saves and changes.
//! - [`examine`] collects evidence on a job that hangs, and [`post_mortem`] on a job that has died.
//! - [`clean_up`] removes what is left of it, and [`compression`] later shrinks its logs.

mod clean_up;
pub mod compression;
mod controls;
mod data_state;
mod devices;
mod examine;
mod launch;
mod loggers;
mod logs;
mod node;
mod node_log;
mod observe;
mod post_mortem;
mod presence;
mod provenance;
mod slow_ranks;
mod spares;
mod steering;
mod timeline;

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Instant;

use anyhow::{Result, ensure};

use crate::checkpoint::Scanner;
use crate::domain::framework::{self, Framework};
use crate::domain::run::{Attempt, NodeReport};
use crate::runtime::{LaunchSpec, Variables};
use crate::shim::NodeFolder;
use crate::store::{LogCursor, Snapshot, Store};
use crate::sys;
use crate::sys::reading::ReadError;
pub use controls::Controls;
pub use data_state::keep_data_state;
pub use launch::CANCELLED;
use node::Node;
pub use node_log::LogSink;
pub use observe::PollHooks;
pub use provenance::latest_attempt;

/// A handle to one attempt's job, which may be about to start, running or over.
pub struct Job {
    store: Store,
    /// The config that the attempt runs with.
    pub snapshot: Arc<Snapshot>,
    pub framework: Arc<dyn Framework>,
    /// There is always at least one.
    nodes: Vec<Node>,
    /// How far the nodes' logs have been read, and what they have said so far.
    pub cursor: LogCursor,
    /// When the attempt began.
    began: jiff::Timestamp,
    oom_kills: post_mortem::OomKills,
    timeline: timeline::TimelineState,
    /// Set once trainctl itself has tried to kill the job, so that the SIGKILL is not blamed on a lack of memory.
    killed_by_trainctl: Arc<AtomicBool>,
    /// Each node's report from the latest poll. It is empty before the first poll.
    reports: Vec<NodeReport>,
    /// Since when the unread part of a log has read as zeros.
    zeros_since: Option<Instant>,
    /// The clean-up has already put back the checkpoints that were set aside, so a retry must not do so again.
    has_put_back: bool,
    /// What to launch, once [`Job::prepare_launch`] has worked that out.
    launch: Option<LaunchSpec>,
}

impl Job {
    /// Opens the attempt's job, which only reads its config. Reading the logs continues from `cursor` if that belongs
    /// to this attempt, and starts from their beginning otherwise.
    pub fn open(store: &Store, attempt: &Attempt, cursor: &LogCursor) -> Result<Self> {
        let snapshot = Arc::new(Snapshot::load(store, &attempt.spec.snapshot)?);
        let nodes = Node::all_of(store, attempt, &snapshot);
        ensure!(!nodes.is_empty(), "the journal lists no node for attempt {}", attempt.number);
        Ok(Self {
            store: store.clone(),
            framework: framework::for_job(&snapshot.config.job)?,
            snapshot,
            cursor: initial_cursor(attempt, cursor, nodes.len()),
            nodes,
            began: attempt.began,
            oom_kills: Default::default(),
            timeline: Default::default(),
            killed_by_trainctl: Arc::default(),
            reports: Vec::new(),
            zeros_since: None,
            has_put_back: false,
            launch: None,
        })
    }

    /// Makes the job log what happens on each node to `sink`. Without this it logs nothing, as commands need.
    pub fn log_to(mut self, sink: LogSink) -> Self {
        for node in &mut self.nodes {
            node.log.set_sink(sink.clone());
        }
        self
    }

    /// A new scanner for the job's checkpoint folder.
    pub fn scanner(&self) -> Scanner {
        Scanner::new(self.framework.clone(), self.snapshot.config.checkpoints.clone())
    }

    /// Each node's folder, in the order of the nodes.
    pub fn folders(&self) -> impl Iterator<Item = &NodeFolder> {
        self.nodes.iter().map(|node| &node.folder)
    }

    /// The name of the first node's container, if it runs in one.
    pub fn container(&self) -> Option<String> {
        self.nodes.first()?.runtime().container()
    }

    /// The file with the first node's output.
    pub fn first_log(&self) -> Option<&Path> {
        self.nodes.first().map(|node| node.output.as_path())
    }

    pub fn node_names(&self) -> Vec<String> {
        self.nodes.iter().map(Node::name).collect()
    }

    /// Returns the host that launched the job, if that is not this host.
    ///
    /// The job's locks and pids mean nothing on any other host, so a running job would look dead from here.
    pub fn other_host(&self) -> Result<Option<&str>, ReadError> {
        let Some(first) = self.nodes.first() else { return Ok(None) };
        let host = self.snapshot.launched_from.as_ref().unwrap_or(&first.listed_name);
        // A folder from this boot shows that it is this host, even if the host has been renamed since.
        let is_this_host = *host == sys::host_name() || first.folder.is_of_this_boot()?;
        Ok(if is_this_host { None } else { Some(host) })
    }

    /// Reads the values of `job.pass_env` from the job's environment.
    ///
    /// They are never stored, so this is how a new supervisor gets them for its restarts.
    pub fn passed_variables(&self) -> Variables {
        let names = &self.snapshot.config.job.pass_env;
        match self.nodes.first() {
            Some(node) if !names.is_empty() && !node.is_attached => {
                let environment = node.runtime().variables();
                environment.into_iter().filter(|(name, _)| names.contains(name)).collect()
            }
            _ => Variables::new(),
        }
    }
}

fn initial_cursor(attempt: &Attempt, saved: &LogCursor, node_count: usize) -> LogCursor {
    let mut cursor = if saved.attempt_id == attempt.id() && saved.offsets.len() == node_count {
        saved.clone()
    } else {
        LogCursor { attempt_id: attempt.id(), offsets: vec![0; node_count], ..LogCursor::default() }
    };
    // The attempt's first losses are compared with the ones that led up to its checkpoint.
    if let Some(resume_point) = &attempt.resume_point
        && cursor.offsets.iter().all(|offset| *offset == 0)
    {
        cursor.losses.clone_from(&resume_point.losses);
    }
    cursor
}
