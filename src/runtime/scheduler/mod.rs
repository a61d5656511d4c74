//! Runs a job through a cluster's scheduler: Slurm or Ray.
//!
//! Each attempt is one job of the scheduler. On every node, the scheduler starts the shim's scheduler proxy
//! (`shim/program/scheduler_proxy.rs`), which starts the shim. Logs, stop requests and exit records then pass through
//! the node's folder, so every node must see the run's folder at the same path.
//!
//! `node` is the `Runtime` for all schedulers. `slurm` and `ray` only know how to talk to theirs.
//!
//! # Adding a scheduler
//!
//! 1. Give it a table in the config and a variant of `Backend`, in `config/cluster.rs`.
//! 2. Implement [`Cluster`] for that table, and [`ClusterJob`] to submit, query and cancel one job.
//! 3. Return the table from `runtime::cluster`.

mod node;
mod ray;
mod slurm;

use std::time::Duration;

use anyhow::Result;

pub use node::runtimes;

use super::placement::Placement;
use super::variables::Variables;
use crate::config::{Accelerator, Config};
use crate::domain::run::LaunchError;
use crate::store::Snapshot;

/// A cluster and its scheduler. It is implemented by the scheduler's table in the config.
pub trait Cluster {
    /// Returns a handle on the job of one attempt, given the attempt's first node. It submits nothing.
    fn job(&self, first_node: Placement) -> Box<dyn ClusterJob>;

    /// Returns a shell command that is equivalent to the submission.
    fn describe(&self, config: &Config, argv: &[String], env: Variables) -> String;

    /// Checks that the cluster would accept the job now.
    fn check(&self, snapshot: &Snapshot) -> Result<()>;

    /// A warning about the cluster's own configuration, to show before a launch.
    fn warning(&self) -> Option<String> {
        None
    }

    /// Whether jobs wait in a queue until nodes are free. If so, trainctl runs no checks on the nodes, and does not
    /// delay a launch because nodes are missing.
    fn has_queue(&self) -> bool;

    /// Whether the scheduler allocates this kind of device and checks its health, so that trainctl need not.
    fn manages(&self, accelerator: Accelerator) -> bool;

    /// The variables that the scheduler adds to the job's environment.
    fn variables(&self, _: &Config) -> Variables {
        Variables::new()
    }
}

/// One attempt's job in a scheduler, on all of its nodes.
///
/// An implementation must find the job by [`Placement::job_name`], never by an id that it keeps in memory. A supervisor
/// may be replaced at any time, and the answer to a submission may get lost.
pub trait ClusterJob: Send {
    /// Submits a job that runs the scheduler proxy once on each node, with `env` added to its environment.
    ///
    /// It must be safe to call again after an error.
    fn submit(&self, env: Variables) -> Result<(), LaunchError>;

    /// Asks the scheduler for the job's state. If the scheduler does not answer, this must return an error, because
    /// `Unknown` lets the next attempt start.
    fn state(&self) -> Result<JobState>;

    /// Asks the scheduler to end the job, or to take it out of the queue. It may be called repeatedly.
    fn cancel(&self) -> Result<()>;

    /// How long a launch waits for the job to start before it treats the job as queued.
    fn start_wait(&self) -> Duration;

    /// Whether the job has workers that are not the shim's descendants and may outlive it, such as Ray's actors. If so,
    /// the shim's exit record does not prove that the job has ended.
    fn has_outside_workers(&self) -> bool;
}

/// A job's state, according to its scheduler.
#[derive(Clone, Debug, PartialEq)]
pub enum JobState {
    /// It is in the queue, and will start when its turn comes.
    Waiting,
    /// It is in the queue, and will not start until somebody acts. The text says why.
    Held(String),
    /// It is starting, running or ending.
    Active,
    Suspended,
    Ended {
        is_cancelled: bool,
        /// The scheduler's explanation, which is shown if the job never started.
        reason: String,
    },
    /// The scheduler has no record of it.
    Unknown,
}
