//! The runtime for one node of a job that a scheduler runs.
//!
//! The shim's heartbeat and exit record usually show the job's state. Where they do not, the scheduler is asked.

use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use anyhow::Result;

use super::{ClusterJob, JobState};
use crate::domain::run::LaunchError;
use crate::runtime::cached::Cached;
use crate::runtime::heartbeat::Heartbeat;
use crate::runtime::interface::{Liveness, Runtime, launch_error};
use crate::runtime::launch_spec::{LaunchSpec, PYTHON_PATH};
use crate::runtime::placement::Placement;
use crate::runtime::shim_control::{self, KillRequest};
use crate::shim::protocol::{self, SignalRequest};
use crate::shim::{Access, NodeFolder};
use crate::sys::procfs::ProcessId;

/// Created in the first node's folder when trainctl cancels the job, so that this is not taken for an operator's doing.
const CANCELLED_FILE: &str = "cancelled";
const MIN_POLL_INTERVAL: Duration = Duration::from_millis(500);
const MAX_POLL_INTERVAL: Duration = Duration::from_secs(30);
/// How long to wait for the scheduler to say why it ended a job. There has to be a limit, since an epilog can hang.
const END_REASON_TIMEOUT: Duration = Duration::from_secs(120);
/// How long a job whose shims have exited gets to end by itself, before it is cancelled.
const SHUTDOWN_GRACE_PERIOD: Duration = Duration::from_secs(10);

/// Makes a runtime for each node of `job`.
pub fn runtimes(job: Box<dyn ClusterJob>, placements: Vec<Placement>) -> Vec<Box<dyn Runtime>> {
    let job = Arc::new(Mutex::new(SharedJob::new(job)));
    let mut runtimes: Vec<Box<dyn Runtime>> = Vec::new();
    for placement in placements {
        runtimes.push(Box::new(ScheduledNode {
            placement,
            job: job.clone(),
            heartbeat: Heartbeat::default(),
            is_beating: false,
            exit_first_seen: None,
            kill_request: KillRequest::default(),
        }));
    }
    runtimes
}

/// The scheduler's job, which all nodes of the attempt share so that one query serves them all.
struct SharedJob {
    handle: Box<dyn ClusterJob>,
    state: Cached<Result<JobState, String>>,
    cancellation: Cached<Result<(), String>>,
    watched_since: Instant,
    /// Whether a shim has been seen to start while the cached state still said that the job was queued.
    has_left_queue: bool,
    is_cleaned_up: bool,
}

impl SharedJob {
    fn new(handle: Box<dyn ClusterJob>) -> Self {
        Self {
            handle,
            state: Cached::default(),
            cancellation: Cached::default(),
            watched_since: Instant::now(),
            has_left_queue: false,
            is_cleaned_up: false,
        }
    }

    fn was_queued(&self) -> bool {
        matches!(self.state.last(), Some(Ok(JobState::Waiting | JobState::Held(_))))
    }

    fn state(&mut self) -> Result<JobState, String> {
        // A job can be queued for days, and many users share the scheduler. So the longer it waits, the rarer the
        // polls.
        let max_age = if self.was_queued() {
            (self.watched_since.elapsed() / 10).clamp(MIN_POLL_INTERVAL, MAX_POLL_INTERVAL)
        } else {
            MIN_POLL_INTERVAL
        };
        self.state.get(max_age, || self.handle.state().map_err(|error| format!("{error:#}")))
    }

    /// Cancels the job. Calls in quick succession, as from all the nodes, lead to one request.
    fn cancel(&mut self, first_folder: &NodeFolder) -> Result<()> {
        let result = self.cancellation.get(MIN_POLL_INTERVAL, || {
            self.state.clear();
            // If the folder is missing, nothing was submitted. And a full disk must not keep the job from ending.
            let _ = first_folder.request(CANCELLED_FILE);
            self.handle.cancel().map_err(|error| format!("{error:#}"))
        });
        result.map_err(anyhow::Error::msg)
    }
}

struct ScheduledNode {
    placement: Placement,
    job: Arc<Mutex<SharedJob>>,
    heartbeat: Heartbeat,
    /// Whether the shim had a heartbeat at the last check of liveness.
    is_beating: bool,
    exit_first_seen: Option<Instant>,
    kill_request: KillRequest,
}

impl ScheduledNode {
    fn job(&self) -> MutexGuard<'_, SharedJob> {
        self.job.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn read_liveness(&mut self) -> Result<Liveness> {
        match self.liveness_from_shim()? {
            Some(liveness) => Ok(liveness),
            None => self.liveness_from_scheduler(),
        }
    }

    /// Returns `None` if the heartbeat and the exit record are not enough, and the scheduler has to be asked.
    fn liveness_from_shim(&mut self) -> Result<Option<Liveness>> {
        let folder = self.placement.folder();
        self.is_beating = self.heartbeat.is_beating(folder);
        let report = folder.report()?;
        let Some(exit) = report.exit else { return Ok(self.is_beating.then_some(Liveness::Running)) };

        // If the scheduler ended the job, wait for its reason: a job that an operator cancelled must not be restarted.
        let is_overdue = self.exit_first_seen.get_or_insert_with(Instant::now).elapsed() > END_REASON_TIMEOUT;
        let awaits_reason = (report.terminated || report.proxy_killed) && !is_overdue;
        let is_final = !awaits_reason && !self.job().handle.has_outside_workers();
        if is_final || exit.not_started.is_some() { Ok(Some(Liveness::Exited(exit))) } else { Ok(None) }
    }

    fn liveness_from_scheduler(&self) -> Result<Liveness> {
        let folder = self.placement.folder();
        let is_claimed = folder.is_claimed()?;
        let mut job = self.job();
        // A state that was cached before the job started would be mistaken for a requeue.
        if is_claimed && job.was_queued() && !job.has_left_queue {
            job.has_left_queue = true;
            job.state.clear();
        }
        Ok(match job.state() {
            Ok(JobState::Ended { is_cancelled: false, reason }) if !folder.is_claimed()? && !folder.is_revoked()? => {
                Liveness::not_started(reason)
            }
            // No shim can start in a revoked folder, whatever the scheduler says.
            _ if folder.is_revoked()? => Liveness::Absent,
            Err(why) => Liveness::Unreachable(why),
            Ok(JobState::Active | JobState::Suspended) => Liveness::Running,
            Ok(JobState::Waiting | JobState::Held(_)) if !is_claimed => Liveness::Running,
            // The job has ended, or was requeued after it had started.
            Ok(_) => folder.report()?.exit.map_or(Liveness::Absent, Liveness::Exited),
        })
    }
}

impl Runtime for ScheduledNode {
    /// The first node prepares every node's folder and submits the job. The others do nothing.
    fn launch(&mut self, launch: &LaunchSpec) -> Result<(), LaunchError> {
        if self.placement.node > 0 {
            return Ok(());
        }
        let spec = shim_control::spec(&self.placement.snapshot, launch.argv.clone());
        for folder in self.placement.folders.iter() {
            folder.prepare(&spec, Access::Owner).map_err(launch_error)?;
        }
        // Slurm passes this process's environment on to the job, and Ray does not.
        let inherited = || std::env::var(PYTHON_PATH).ok().filter(|_| self.placement.snapshot.config.slurm.is_some());
        let LaunchSpec { mut env, passed, .. } = launch.with_loader(self.placement.loader().as_deref(), inherited);
        env.extend(passed);
        self.job().handle.submit(env)
    }

    fn liveness(&mut self) -> Liveness {
        Liveness::from_result(self.read_liveness())
    }

    fn signal(&mut self, request: &SignalRequest) -> Result<()> {
        Ok(self.placement.folder().request_signal(request)?)
    }

    fn kill(&mut self) -> Result<()> {
        let folder = self.placement.folder();
        folder.revoke()?;
        if folder.is_claimed()? && self.kill_request.leave_to_shim(folder) {
            return Ok(());
        }
        self.heartbeat.reset();
        self.job().cancel(&self.placement.folders[0])
    }

    /// The first node cancels the job, and answers for all nodes.
    fn kill_directly(&mut self) -> Result<bool> {
        if self.placement.node > 0 {
            return Ok(true);
        }
        let job = self.job();
        job.handle.cancel()?;
        Ok(matches!(job.handle.state()?, JobState::Ended { .. } | JobState::Unknown))
    }

    /// Cancels the job unless it ends by itself. That includes a job that the scheduler has requeued, which could never
    /// start, since its shims would find their folders claimed.
    fn clean_up(&mut self) -> Result<()> {
        let folder = self.placement.folder();
        if !folder.has(protocol::SPEC)? {
            // Nothing was submitted.
            return Ok(());
        }
        folder.revoke()?;
        // If this node was cut off and comes back, its shim finds the request and kills the job.
        let _ = folder.request(protocol::REQUEST_KILL);
        let mut job = self.job();
        let began = Instant::now();
        while !job.is_cleaned_up {
            job.state.clear();
            match job.state().map_err(anyhow::Error::msg)? {
                JobState::Active if began.elapsed() < SHUTDOWN_GRACE_PERIOD => std::thread::sleep(MIN_POLL_INTERVAL),
                JobState::Ended { .. } | JobState::Unknown => job.is_cleaned_up = true,
                _ => {
                    job.cancel(&self.placement.folders[0])?;
                    job.is_cleaned_up = true;
                }
            }
        }
        Ok(())
    }

    fn queue_wait(&self) -> Option<Duration> {
        Some(self.job().handle.start_wait())
    }

    fn hold_reason(&self) -> Option<String> {
        // The scheduler is not asked while the heartbeat goes on, so its last answer may be out of date.
        if self.is_beating {
            return None;
        }
        match self.job().state.last()? {
            Ok(JobState::Held(why)) => Some(why.clone()),
            Ok(JobState::Suspended) => Some("the scheduler has suspended the job".to_owned()),
            _ => None,
        }
    }

    fn is_cancelled(&self) -> bool {
        matches!(self.job().state.last(), Some(Ok(JobState::Ended { is_cancelled: true, .. })))
            && self.placement.folders[0].has(CANCELLED_FILE) == Ok(false)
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
