//! One attempt's job on all its nodes, as the machine sees it.

mod controls;
mod examine;
mod launch;
mod nodes;
mod observe;
mod post_mortem;
mod spares;
mod timeline;

use std::path::Path;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use anyhow::Result;

use crate::checkpoint::manager::CheckpointManager;
use crate::checkpoint::{Scanner, rollback};
use crate::domain::framework::{self, Framework};
use crate::domain::run::{Attempt, NodeReport, Record};
use crate::runtime::{self, Variables};
use crate::shim::NodeFolder;
use crate::store::{LogCursor, Snapshot, Store, owner};
use crate::sys;
use crate::sys::reading::{self, Unknown};
pub use controls::Controls;
pub use launch::CANCELLED;
use nodes::Node;

pub struct Job {
    store: Store,
    pub snapshot: Arc<Snapshot>,
    pub framework: Arc<dyn Framework>,
    nodes: Vec<Node>,
    pub cursor: LogCursor,
    began: jiff::Timestamp,
    memory_kills: post_mortem::MemoryKills,
    marker: timeline::Marker,
    has_been_killed: Arc<AtomicBool>,
    /// Of the latest look, one for each node.
    reports: Vec<NodeReport>,
    /// Since when a log has gone on in zeros.
    zeros_since: Option<Instant>,
    has_put_back: bool,
}

impl Job {
    /// Goes on from `bookmark`, if that is this attempt's.
    pub fn open(store: &Store, attempt: &Attempt, cursor: &LogCursor) -> Result<Self> {
        let snapshot = Arc::new(Snapshot::load(store, &attempt.spec.snapshot)?);
        let (id, names) = (attempt.id(), &attempt.spec.nodes);
        let folders: Vec<NodeFolder> = (0..names.len()).map(|index| store.node_folder(&id, index)).collect();
        let runtimes = runtime::for_nodes(&snapshot, store.runtime_dir(), &id, &folders);
        let (is_remote, is_attached) = (snapshot.config.is_remote(), snapshot.attached_job.is_some());
        let parts = names.iter().cloned().zip(folders).zip(store.log_paths(&snapshot, attempt)).zip(runtimes);
        let node = |(((listed, folder), log), runtime)| Node {
            listed,
            folder,
            log,
            runtime: Arc::new(Mutex::new(runtime)),
            is_remote,
            is_attached,
        };
        let nodes: Vec<Node> = parts.map(node).collect();
        anyhow::ensure!(!nodes.is_empty(), "the journal lists no node for attempt {}", attempt.number);
        let mut cursor = match cursor.attempt_id == attempt.id() && cursor.offsets.len() == nodes.len() {
            true => cursor.clone(),
            false => LogCursor { attempt_id: attempt.id(), offsets: vec![0; nodes.len()], ..LogCursor::default() },
        };
        if let Some(point) = attempt.chosen.as_ref().filter(|_| cursor.offsets.iter().all(|offset| *offset == 0)) {
            cursor.losses.clone_from(&point.losses);
        }
        Ok(Self {
            store: store.clone(),
            framework: framework::of(&snapshot.config.job)?,
            snapshot,
            nodes,
            cursor,
            began: attempt.began,
            memory_kills: Default::default(),
            marker: Default::default(),
            has_been_killed: Arc::default(),
            reports: Vec::new(),
            zeros_since: None,
            has_put_back: false,
        })
    }

    pub fn scanner(&self) -> Scanner {
        Scanner::new(self.framework.clone(), self.snapshot.config.checkpoints.clone())
    }

    pub fn folders(&self) -> impl Iterator<Item = &NodeFolder> {
        self.nodes.iter().map(|node| &node.folder)
    }

    pub fn container(&self) -> Option<String> {
        self.nodes.first()?.runtime().container()
    }

    pub fn log(&self) -> Option<&Path> {
        self.nodes.first().map(|node| node.log.as_path())
    }

    pub fn node_names(&self) -> Vec<String> {
        self.nodes.iter().map(Node::name).collect()
    }

    /// The host that launched it, if that is not this one. Its locks and pids would make a live job look dead.
    pub fn other_host(&self) -> Result<Option<&str>, Unknown> {
        let Some(first) = self.nodes.first() else { return Ok(None) };
        let host = self.snapshot.launched_from.as_ref().unwrap_or(&first.listed);
        Ok((*host != sys::host_name() && !first.folder.is_of_this_boot()?).then_some(host))
    }

    /// The values of `job.pass_env` that the job has. They are stored nowhere, so a new supervisor gets them here.
    pub fn passed_variables(&self) -> Variables {
        let names = &self.snapshot.config.job.pass_env;
        let first = self.nodes.first().filter(|node| !names.is_empty() && !node.is_attached);
        let all = first.map(|node| node.runtime().variables()).unwrap_or_default();
        all.into_iter().filter(|(name, _)| names.contains(name)).collect()
    }

    pub fn clean_up(&mut self, attempt: &Attempt, tell: &dyn Fn(Record)) -> Result<()> {
        let warn = |error: anyhow::Error| tell(Record::Warning { message: format!("{error:#}") });
        match self.exclude_the_node_at_fault(attempt) {
            Err(error) if reading::is_transient(&error) => return Err(error),
            // A full disk must not leave the job's remains.
            excluded => excluded.unwrap_or_else(warn),
        }
        let removed = self.controls()?.on_every_node(|_, node| match node.runtime().clean_up() {
            Err(_) if node.folder.assumed_dead_by()?.is_some() => Ok(()),
            cleaned => cleaned.map(|()| node.folder.tidy()),
        });
        // The job has ended, so this does not depend on its remains being gone.
        if let Some(batch) = attempt.result().and_then(|end| end.put_back).filter(|_| !self.has_put_back) {
            match CheckpointManager::new(&self.snapshot)
                .and_then(|manager| rollback::undo(&manager.folder, Some(batch)))
            {
                Ok(moved) => tell(Record::PutBack { checkpoint: moved.checkpoint }),
                Err(error) if reading::is_transient(&error) => return Err(error),
                Err(error) => warn(error.context(format!("batch {batch} was not put back"))),
            }
            self.has_put_back = true;
        }
        removed?;
        attempt.resumes_by_itself().then(|| self.check_that_enough_nodes_answer()).transpose()?;
        let state_dir = self.snapshot.config.checkpoints.state_dir();
        state_dir.map_or(Ok(()), |state_dir| owner::release(&state_dir, &self.cursor.attempt_id))
    }
}
