//! A node of a job that a scheduler runs. The scheduler starts the shim's tether, and has the last word on its end.

use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use anyhow::Result;

use super::remote::{Beat, Recent};
use super::{LaunchSpec, Liveness, Placement, Runtime, ShimsTurn, Variables};
use crate::config::{Accelerator, Config};
use crate::domain::run::{Exit, LaunchError};
use crate::shim::protocol::{self, SignalRequest};
use crate::shim::{Access, NodeFolder};
use crate::store::Snapshot;
use crate::sys::procfs::ProcessId;

/// In the first node's folder, so that trainctl's own cancelling is not taken for an operator's.
const CANCELLED: &str = "cancelled";
const SOONEST_QUESTION: Duration = Duration::from_millis(500);
const RAREST_QUESTION: Duration = Duration::from_secs(30);
/// The scheduler says why a job was ended, unless an epilog hangs.
const VERDICT_WITHIN: Duration = Duration::from_secs(120);
/// For a job whose shims are done to end by itself.
const WINDS_UP_WITHIN: Duration = Duration::from_secs(10);

/// A scheduler as a whole, by its table of the config.
pub trait Cluster {
    fn job(&self, first: Placement) -> Box<dyn Scheduler>;

    /// The submission, as a line for a shell.
    fn describe(&self, config: &Config, argv: &[String], env: Variables) -> String;

    /// That it would take the job now.
    fn check(&self, snapshot: &Snapshot) -> Result<()>;

    fn warning(&self) -> Option<String> {
        None
    }

    /// Jobs wait their turn. So nothing is checked on its nodes, and no launch is held back for them.
    fn has_a_queue(&self) -> bool;

    /// It hands out these devices, and minds their health, itself.
    fn minds(&self, accelerator: Accelerator) -> bool;

    /// What it adds to the job's environment.
    fn variables(&self, _: &Config) -> Variables {
        Variables::new()
    }
}

pub trait Scheduler: Send {
    /// Safe to call again after an error.
    fn submit(&self, env: Variables) -> Result<(), LaunchError>;

    fn state(&self) -> Result<JobState>;

    fn cancel(&self) -> Result<()>;

    /// How long a launch waits to see the job start.
    fn patience(&self) -> Duration;

    /// Whether processes that are not below the shim may outlive it.
    fn has_helpers(&self) -> bool;
}

#[derive(Clone, Debug, PartialEq)]
pub enum JobState {
    Waiting,
    /// In the queue for a reason that does not pass by itself.
    Held(String),
    Active,
    Suspended,
    Over {
        is_cancelled: bool,
        how: String,
    },
    /// The scheduler has no record of it.
    Unknown,
}

/// One job, whose state is asked for once for all its nodes.
struct Job {
    scheduler: Box<dyn Scheduler>,
    state: Recent<Result<JobState, String>>,
    opened: Instant,
    cancelled: Recent<Result<(), String>>,
    has_begun: bool,
    is_cleaned_up: bool,
}

pub struct Node {
    placement: Placement,
    job: Arc<Mutex<Job>>,
    beat: Beat,
    is_heard: bool,
    exit_seen: Option<Instant>,
    shims_turn: ShimsTurn,
}

pub fn nodes(scheduler: Box<dyn Scheduler>, placements: Vec<Placement>) -> Vec<Box<dyn Runtime>> {
    let (state, cancelled) = Default::default();
    let job = Arc::new(Mutex::new(Job {
        scheduler,
        state,
        opened: Instant::now(),
        cancelled,
        has_begun: false,
        is_cleaned_up: false,
    }));
    let node = |placement| -> Box<dyn Runtime> {
        let (beat, shims_turn) = Default::default();
        Box::new(Node { placement, job: job.clone(), beat, is_heard: false, exit_seen: None, shims_turn })
    };
    placements.into_iter().map(node).collect()
}

impl Job {
    fn is_in_the_queue(&self) -> bool {
        matches!(self.state.last(), Some(Ok(JobState::Waiting | JobState::Held(_))))
    }

    fn state(&mut self) -> Result<JobState, String> {
        // A queue can last for days, and a controller is shared by many.
        let lasts = if self.is_in_the_queue() { self.opened.elapsed() / 10 } else { Duration::ZERO };
        let ask = || self.scheduler.state().map_err(|error| format!("{error:#}"));
        self.state.get(lasts.clamp(SOONEST_QUESTION, RAREST_QUESTION), ask)
    }

    fn cancel(&mut self, first: &NodeFolder) -> Result<()> {
        let cancelled = self.cancelled.get(SOONEST_QUESTION, || {
            self.state.forget();
            // With no folder, nothing was submitted. A full disk must not keep the job from ending.
            let _ = first.request(CANCELLED);
            self.scheduler.cancel().map_err(|error| format!("{error:#}"))
        });
        cancelled.map_err(anyhow::Error::msg)
    }
}

impl Node {
    fn job(&self) -> MutexGuard<'_, Job> {
        self.job.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn look(&mut self) -> Result<Liveness> {
        let folder = self.placement.folder().clone();
        self.is_heard = self.beat.is_heard(&folder);
        let report = folder.report()?;
        let is_overdue =
            report.exit.is_some() && self.exit_seen.get_or_insert_with(Instant::now).elapsed() > VERDICT_WITHIN;
        let is_its_own_end =
            (is_overdue || !report.terminated && !report.cut_off) && !self.job().scheduler.has_helpers();
        match &report.exit {
            Some(exit) if is_its_own_end || exit.not_started.is_some() => return Ok(Liveness::Exited(exit.clone())),
            None if self.is_heard => return Ok(Liveness::Running),
            _ => {}
        }
        let (is_claimed, mut job) = (folder.is_claimed()?, self.job());
        // An answer from before the start would be taken for a requeue.
        if is_claimed && job.is_in_the_queue() && !std::mem::replace(&mut job.has_begun, true) {
            job.state.forget();
        }
        Ok(match job.state() {
            Ok(JobState::Over { is_cancelled: false, how }) if !folder.is_claimed()? && !folder.is_revoked()? => {
                Liveness::Exited(Exit { not_started: Some(how), ..Exit::default() })
            }
            _ if folder.is_revoked()? => Liveness::Absent,
            Err(why) => Liveness::Unreachable(why),
            Ok(JobState::Active | JobState::Suspended) => Liveness::Running,
            Ok(JobState::Waiting | JobState::Held(_)) if !is_claimed => Liveness::Running,
            Ok(_) => folder.report()?.exit.map_or(Liveness::Absent, Liveness::Exited),
        })
    }
}

impl Runtime for Node {
    fn launch(&mut self, launch: &LaunchSpec) -> Result<(), LaunchError> {
        let Placement { snapshot, folders, node: 0, .. } = &self.placement else { return Ok(()) };
        let spec = super::shim_spec(&snapshot.config, launch.argv.clone());
        folders.iter().try_for_each(|folder| folder.prepare(&spec, Access::Owner)).map_err(super::launch_error)?;
        let mut env = launch.env.clone();
        env.extend(launch.passed.clone());
        self.job().scheduler.submit(env)
    }

    fn liveness(&mut self) -> Liveness {
        Liveness::from_result(self.look())
    }

    fn signal(&mut self, request: &SignalRequest) -> Result<()> {
        Ok(self.placement.folder().request_signal(request)?)
    }

    fn kill(&mut self) -> Result<()> {
        let folder = self.placement.folder().clone();
        folder.revoke()?;
        if folder.is_claimed()? && self.shims_turn.takes_afar(&folder) {
            return Ok(());
        }
        self.beat.forget();
        self.job().cancel(&self.placement.folders[0])
    }

    fn kill_directly(&mut self) -> Result<bool> {
        if self.placement.node > 0 {
            return Ok(true);
        }
        let job = self.job();
        job.scheduler.cancel()?;
        Ok(matches!(job.scheduler.state()?, JobState::Over { .. } | JobState::Unknown))
    }

    /// A job that was requeued could never start, since its shims would find their folders claimed.
    fn clean_up(&mut self) -> Result<()> {
        let (folder, first) = (self.placement.folder(), &self.placement.folders[0]);
        if !folder.has(protocol::SPEC)? {
            return Ok(());
        }
        folder.revoke()?;
        // For a node that was cut off, and comes back.
        let _ = folder.request(protocol::REQUEST_KILL);
        let (mut job, began) = (self.job(), Instant::now());
        while !job.is_cleaned_up {
            job.state.forget();
            match job.state().map_err(anyhow::Error::msg)? {
                JobState::Active if began.elapsed() < WINDS_UP_WITHIN => std::thread::sleep(SOONEST_QUESTION),
                JobState::Over { .. } | JobState::Unknown => job.is_cleaned_up = true,
                _ => job.is_cleaned_up = job.cancel(first).map(|()| true)?,
            }
        }
        Ok(())
    }

    fn patience_with_its_queue(&self) -> Option<Duration> {
        Some(self.job().scheduler.patience())
    }

    fn held_back(&self) -> Option<String> {
        match self.job().state.last().filter(|_| !self.is_heard)? {
            Ok(JobState::Held(why)) => Some(why.clone()),
            Ok(JobState::Suspended) => Some("the scheduler has suspended the job".to_owned()),
            _ => None,
        }
    }

    fn is_cancelled(&self) -> bool {
        matches!(self.job().state.last(), Some(Ok(JobState::Over { is_cancelled: true, .. })))
            && self.placement.folders[0].has(CANCELLED) == Ok(false)
    }

    fn host_pids(&mut self, processes: &[ProcessId]) -> Vec<Option<u32>> {
        processes.iter().map(|process| Some(process.pid)).collect()
    }

    fn host_path(&self, path: &Path) -> Option<PathBuf> {
        Some(self.placement.snapshot.config.workdir.join(path))
    }

    fn container(&self) -> Option<String> {
        None
    }
}
