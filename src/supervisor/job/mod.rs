//! One attempt's job on all its nodes, as the machine sees it.

mod examine;
mod launch;
mod nodes;
mod observe;
mod post_mortem;
mod spares;
mod timeline;

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result};

use crate::checkpoint::{Scanner, owner, rollback};
use crate::config::Signal;
use crate::framework::{self, Framework};
use crate::keeper::Keeper;
use crate::run::{Attempt, Presence, Rank, Record};
use crate::runtime;
use crate::shim::NodeFolder;
use crate::shim::protocol::{self, SignalRequest};
use crate::store::{Bookmark, Snapshot, Store};
use crate::sys::{self, procfs::ProcessId};
use nodes::Node;

pub struct Job {
    store: Store,
    pub snapshot: Arc<Snapshot>,
    pub framework: Arc<dyn Framework>,
    nodes: Vec<Node>,
    pub bookmark: Bookmark,
    began: jiff::Timestamp,
    memory_kills: post_mortem::MemoryKills,
    marker: timeline::Marker,
    has_been_killed: bool,
    first_failure: Option<std::time::Instant>,
    /// Once it has ended.
    at_fault: usize,
}

impl Job {
    /// Goes on from `bookmark`, if that is this attempt's.
    pub fn open(store: &Store, attempt: &Attempt, bookmark: &Bookmark) -> Result<Self> {
        let snapshot = Arc::new(Snapshot::load(store, &attempt.plan.snapshot)?);
        let (id, names) = (attempt.id(), &attempt.plan.nodes);
        let folders: Vec<NodeFolder> = (0..names.len()).map(|index| store.node_folder(&id, index)).collect();
        let runtimes = runtime::for_nodes(&snapshot, store.runtime_dir(), &id, &folders);
        let (is_remote, is_attached) = (snapshot.config.is_remote(), snapshot.foreign.is_some());
        let parts = names.iter().cloned().zip(folders).zip(store.log_paths(&snapshot, attempt)).zip(runtimes);
        let node = |(((listed, folder), log), runtime)| Node {
            listed,
            folder,
            log,
            runtime,
            is_remote,
            is_attached,
            presence: Presence::Running,
        };
        let nodes: Vec<Node> = parts.map(node).collect();
        anyhow::ensure!(!nodes.is_empty(), "the journal lists no node for attempt {}", attempt.number);
        let bookmark = match bookmark.attempt_id == attempt.id() && bookmark.offsets.len() == nodes.len() {
            true => bookmark.clone(),
            false => Bookmark { attempt_id: attempt.id(), offsets: vec![0; nodes.len()], ..Bookmark::default() },
        };
        Ok(Self {
            store: store.clone(),
            framework: framework::of(&snapshot.config.job)?,
            snapshot,
            nodes,
            bookmark,
            began: attempt.began,
            memory_kills: Default::default(),
            marker: Default::default(),
            has_been_killed: false,
            first_failure: None,
            at_fault: 0,
        })
    }

    pub fn scanner(&self) -> Scanner {
        Scanner::new(self.framework.clone(), self.snapshot.config.checkpoints.clone())
    }

    pub fn folders(&self) -> impl Iterator<Item = &NodeFolder> {
        self.nodes.iter().map(|node| &node.folder)
    }

    pub fn container(&self) -> Option<String> {
        self.nodes.first()?.runtime.container()
    }

    pub fn log(&self) -> Option<&Path> {
        self.nodes.first().map(|node| node.log.as_path())
    }

    pub fn node_names(&self) -> Vec<String> {
        self.nodes.iter().map(Node::name).collect()
    }

    /// The host that launched it, if that is not this one. Its locks and pids would make a live job look dead.
    pub fn other_host(&self) -> Option<&str> {
        let first = self.nodes.first()?;
        let host = self.snapshot.launched_from.as_ref().unwrap_or(&first.listed);
        (*host != sys::host_name() && !first.folder.is_of_this_boot()).then_some(host)
    }

    pub fn signal(&mut self, signal: Signal, ranks: &[Rank]) -> Result<()> {
        self.on_every_node(|index, node| {
            let here = ranks.iter().filter(|rank| rank.node == index);
            let targets: Vec<ProcessId> =
                here.map(|rank| ProcessId { pid: rank.inner_pid, start: rank.start }).collect();
            if targets.is_empty() {
                Ok(())
            } else {
                node.runtime.signal(&SignalRequest { signal: signal.number(), targets })
            }
        })
        .context("could not signal the job")
    }

    pub fn vouch(&mut self) -> Result<()> {
        self.on_every_node(|_, node| Ok(node.folder.request(protocol::ARMED)?))
            .context("could not tell the shim that the job is armed")
    }

    pub fn kill(&mut self) -> Result<()> {
        self.has_been_killed = true;
        self.kill_what_is_left().context("could not kill the job")
    }

    pub fn clean_up(&mut self, attempt: &Attempt, tell: &dyn Fn(Record)) -> Result<()> {
        // A full disk must not leave the job's remains.
        self.bench_the_node_at_fault(attempt)
            .unwrap_or_else(|error| tell(Record::Warning { message: format!("{error:#}") }));
        self.on_every_node(|_, node| match node.runtime.clean_up() {
            Err(_) if node.folder.assumed_dead_by().is_some() => Ok(()),
            cleaned => cleaned.map(|()| node.folder.tidy()),
        })?;
        attempt.resumes_by_itself().then(|| self.check_that_enough_nodes_answer()).transpose()?;
        if let Some(batch) = attempt.end.as_ref().and_then(|end| end.put_back) {
            tell(match Keeper::new(&self.snapshot).and_then(|keeper| rollback::undo(&keeper.folder, Some(batch))) {
                Ok(moved) => Record::PutBack { checkpoint: moved.checkpoint },
                Err(error) => Record::Warning { message: format!("batch {batch} was not put back: {error:#}") },
            });
        }
        let state_dir = self.snapshot.config.checkpoints.state_dir();
        state_dir.map_or(Ok(()), |state_dir| owner::release(&state_dir, &self.bookmark.attempt_id))
    }
}
