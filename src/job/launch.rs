//! Launches an attempt in two stages: [`Job::prepare_launch`] makes the hosts and the checkpoint folder ready, and
//! [`Job::start`] starts the job on every node.
//!
//! Both take `stop_requested`, which another thread sets to cancel the launch, and `record`, which adds a record to the
//! journal.

use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};

use super::Job;
use super::node::{self, Node};
use crate::checkpoint::HashOptions;
use crate::checkpoint::manager::CheckpointManager;
use crate::domain::run::{self, Attempt, LaunchError, Presence, Record, ResumePoint};
use crate::prelaunch::checks;
use crate::prelaunch::checks::devices::{self, BusyPolicy};
use crate::prelaunch::checks::{Findings, port, readiness};
use crate::progress_sink::NoProgress;
use crate::runtime::{LaunchSpec, Variables};
use crate::store::owner::{self, Owner};
use crate::sys::{self, files, mounts};

/// The error message of a launch that was cancelled by a stop.
pub const CANCELLED: &str = "a stop cancelled the launch";
/// How long a restart waits for the job's port to become free.
const PORT_TIMEOUT: Duration = Duration::from_secs(60);
/// How long a shim may take to start the job.
const START_TIMEOUT: Duration = Duration::from_secs(120);
/// How long a launch that failed on some nodes keeps trying to kill the others.
const ABORT_TIMEOUT: Duration = Duration::from_secs(120);
const RETRY_INTERVAL: Duration = Duration::from_millis(100);

impl Job {
    /// Does all that comes before the job's start, and returns the checkpoint that the job will resume from.
    ///
    /// After a failure it is safe to call again.
    pub fn prepare_launch(
        &mut self,
        attempt: &Attempt,
        stop_requested: &AtomicBool,
        record: &dyn Fn(Record),
    ) -> Result<ResumePoint> {
        for folder in self.snapshot.folders() {
            mounts::require_mounted(&folder)?;
        }
        for node in self.nodes.iter().filter(|node| !mounts::is_local(node.folder.path())) {
            // A transient failure here is retried. Any other failure is reported when the job is started.
            if let Err(failure) = node.folder.create()
                && failure.is_transient
            {
                return Err(failure.into());
            }
        }
        self.claim_checkpoints()?;
        self.place_on_hosts(attempt, stop_requested, record)?;
        let is_automatic = attempt.request.is_none();
        if is_automatic && !self.snapshot.config.is_remote() {
            self.check_this_host(stop_requested, record)?;
        }
        let resume_point = self.prepare_checkpoints(attempt, stop_requested, record)?;
        let mut launch = self.prepare_code(attempt, &resume_point, stop_requested, record)?;
        launch.env.extend(self.hand_over_data_state(&resume_point, record)?);
        self.launch = Some(launch);
        Ok(resume_point)
    }

    /// Starts the job on every node. Values in `pass_env` override those in this process's own environment.
    pub fn start(
        &mut self,
        attempt: &Attempt,
        pass_env: &Variables,
        stop_requested: &AtomicBool,
        record: &dyn Fn(Record),
    ) -> Result<(), LaunchError> {
        let active_file_warning = checks::retire_stale_active_file(&self.store, &self.snapshot.config);
        let passed = self.resolve_pass_env(attempt, pass_env, record);
        let spec = self.launch.take().map(|spec| LaunchSpec { passed, ..spec });
        let spec = spec.ok_or_else(|| LaunchError::refused("the launch was not prepared"));
        if let Err(error) = spec.and_then(|spec| self.start_nodes(&spec, stop_requested)) {
            self.abort_launch(error, record)?;
        }
        if let Some(warning) = active_file_warning
            && let Some(node) = self.nodes.first()
        {
            let _ = node.folder.warn(&warning);
        }
        Ok(())
    }

    /// Makes this attempt the checkpoint folder's owner. Fails if an earlier owner may still write to the folder.
    pub fn claim_checkpoints(&self) -> Result<()> {
        let Some(state_dir) = self.snapshot.config.checkpoints.state_dir() else { return Ok(()) };
        let mut claimant = Owner::new(
            sys::host_name(),
            self.store.runtime_dir().to_owned(),
            self.cursor.attempt_id.clone(),
            self.snapshot.docker_host.clone(),
        );
        claimant.attached = self.snapshot.attached_job.as_ref().map(|job| (job.boot_id.clone(), job.pid, job.start));
        let is_attaching = claimant.attached.is_some();
        owner::claim(&state_dir, &claimant, |earlier| self.is_owner_gone(earlier, is_attaching))
    }

    /// Checks the devices and the job's port before an automatic restart. For any other launch, the command that asked
    /// for it has checked them.
    fn check_this_host(&self, stop_requested: &AtomicBool, record: &dyn Fn(Record)) -> Result<()> {
        let sink = &NoProgress(stop_requested);
        let check_devices = || {
            let mut findings = Findings::default();
            devices::NodeDevices { store: &self.store, snapshot: &self.snapshot, sink }
                .check(BusyPolicy::Warn, &mut findings);
            findings
        };
        let warn = |message| record(Record::Warning { message });
        let mut findings =
            readiness::repeat_until_ready(check_devices, readiness::first_problem_if_all_transient, sink, warn);
        if !findings.problems.is_empty() {
            ensure!(!stop_requested.load(Ordering::Relaxed), CANCELLED);
        } else if let Some(warning) = self.wait_for_port(stop_requested)? {
            // The job then fails by itself, and is launched again after the back-off.
            findings.warnings.push(warning);
        }
        for warning in findings.warnings {
            warn(warning);
        }
        ensure!(findings.problems.is_empty(), findings.problems.join("; "));
        Ok(())
    }

    /// Waits for the job's port to be free. If it is still taken at the timeout, returns a warning that says so.
    fn wait_for_port(&self, stop_requested: &AtomicBool) -> Result<Option<String>> {
        let began = Instant::now();
        while let Some(warning) = port::find_conflict(&self.snapshot.config) {
            ensure!(!stop_requested.load(Ordering::Relaxed), CANCELLED);
            if began.elapsed() > PORT_TIMEOUT {
                return Ok(Some(warning));
            }
            std::thread::sleep(RETRY_INTERVAL);
        }
        Ok(None)
    }

    /// Chooses and verifies the checkpoint to resume from, and leaves the checkpoint folder ready for the job.
    fn prepare_checkpoints(
        &mut self,
        attempt: &Attempt,
        stop_requested: &AtomicBool,
        record: &dyn Fn(Record),
    ) -> Result<ResumePoint> {
        let config = &self.snapshot.config;
        let (Some(dir), Some(folder_to_create)) = (&config.checkpoints.dir, config.checkpoint_dir_to_create()) else {
            return Ok(ResumePoint::default());
        };
        checks::require_no_writers(dir, &*self.framework)?;
        files::create_dir_all(folder_to_create)
            .with_context(|| format!("cannot create checkpoints.dir {}", dir.display()))?;

        // Verifying a large checkpoint takes minutes, so a stop can interrupt it.
        let is_cancelled = || stop_requested.load(Ordering::Relaxed);
        let hash_options = HashOptions { is_cancelled: &is_cancelled, ..HashOptions::FULL_SPEED };
        let logs = self.nodes.iter().map(|node| node.output.clone()).collect();
        let manager = CheckpointManager::new(&self.snapshot)?;
        let resume_point = match manager.before_launch(attempt, logs, hash_options, record) {
            Err(_) if is_cancelled() => bail!(CANCELLED),
            prepared => prepared?,
        };
        if dir != folder_to_create {
            self.remove_empty_checkpoint_folder(dir, &resume_point, record)?;
        }
        self.cursor.losses.clone_from(&resume_point.losses);
        record(Record::ResumeChosen(resume_point.clone()));
        Ok(resume_point)
    }

    /// Removes the checkpoint folder if it is empty, since torchtitan 0.2 loads its initial weights only if that folder
    /// does not exist.
    fn remove_empty_checkpoint_folder(
        &self,
        dir: &Path,
        resume_point: &ResumePoint,
        record: &dyn Fn(Record),
    ) -> Result<()> {
        let is_gone = std::fs::remove_dir(dir).is_ok() || !dir.exists();
        if is_gone || resume_point.checkpoint.is_some() {
            return Ok(());
        }
        let message =
            format!("{} cannot be removed, so torchtitan 0.2 ignores any initial_load_path; empty it", dir.display());
        if ["initial_load", "initial-load"].iter().any(|flag| self.snapshot.config.job_mentions(flag)) {
            bail!(message);
        }
        record(Record::Warning { message });
        Ok(())
    }

    /// Returns a value for each name in `job.pass_env` that has one, in `given` or in this process's environment.
    fn resolve_pass_env(&self, attempt: &Attempt, given: &Variables, record: &dyn Fn(Record)) -> Variables {
        let mut variables = Variables::new();
        for name in &self.snapshot.config.job.pass_env {
            if let Some(value) = given.get(name).cloned().or_else(|| std::env::var(name).ok()) {
                variables.insert(name.clone(), value);
            } else if attempt.request.is_none() {
                // Only an automatic restart needs this warning. A command has warned its user already.
                record(Record::Warning {
                    message: format!(
                        "the job runs without {name} of job.pass_env, since this supervisor has no value for it; \
                         set it and run `trainctl restart`"
                    ),
                });
            }
        }
        variables
    }

    /// Launches every node's shim, and then waits for each to start the job. Returns the first node's error.
    fn start_nodes(&self, spec: &LaunchSpec, stop_requested: &AtomicBool) -> Result<(), LaunchError> {
        let launched = node::in_parallel(&self.nodes, |node| {
            let launched = node.runtime().launch(spec);
            launched.map_err(|error| self.launch_failed(node, error))?;
            node.log.info("launched");
            Ok(())
        });
        launched.into_iter().collect::<Result<(), LaunchError>>()?;

        let launched_at = Instant::now();
        let started = node::in_parallel(&self.nodes, |node| {
            wait_for_start(node, launched_at, stop_requested).map_err(|error| self.launch_failed(node, error))
        });
        started.into_iter().collect()
    }

    /// Logs a node's failure to launch, and adds the node's name to the error where that helps.
    fn launch_failed(&self, node: &Node, error: LaunchError) -> LaunchError {
        node.log.info(&format!("could not launch: {}", error.message));
        // A scheduler with a queue accepts or rejects the job as a whole.
        if self.nodes.len() > 1 && node.runtime().queue_wait().is_none() {
            return LaunchError { message: format!("node {}: {}", node.name(), error.message), ..error };
        }
        error
    }

    /// Ends a launch that has failed on at least one node.
    ///
    /// It returns `error` only once it is certain that nothing runs or ever will. Otherwise the launch counts as a
    /// success, and later polls show what has become of the job.
    fn abort_launch(&mut self, error: LaunchError, record: &dyn Fn(Record)) -> Result<(), LaunchError> {
        let never_started = self.nodes.iter().filter(|node| prevent_start(node)).count();
        if never_started == 0 {
            return Ok(());
        }
        if never_started == self.nodes.len() {
            return Err(error);
        }
        // The nodes that did start would wait in vain for the others.
        record(Record::EndingNodes { evidence: vec![error.message.clone()] });
        let began = Instant::now();
        while !matches!(self.poll_nodes(), Ok(Presence::Exited(_))) {
            if began.elapsed() > ABORT_TIMEOUT {
                return Ok(());
            }
            if let Ok(controls) = self.controls() {
                let _ = controls.kill(&run::ended_nodes(&self.reports));
            }
            std::thread::sleep(RETRY_INTERVAL);
        }
        Err(error)
    }
}

/// Forbids the node's shim to start the job from now on. Returns whether it is certain that the job never ran there.
fn prevent_start(node: &Node) -> bool {
    if node.folder.revoke().is_ok() && node.folder.is_claimed() == Ok(false) {
        return true;
    }
    node.folder.report().is_ok_and(|report| report.exit.is_some_and(|exit| exit.not_started.is_some()))
}

/// Waits until the node's shim has started the job, or the job has ended. A job that stays in a scheduler's queue
/// counts as launched too.
fn wait_for_start(node: &Node, launched_at: Instant, stop_requested: &AtomicBool) -> Result<(), LaunchError> {
    let queue_timeout = node.runtime().queue_wait();
    let interval = Duration::from_millis(if node.is_remote { 20 } else { 2 });
    for iteration in 1_u32.. {
        // A report that cannot be read is treated like one that is still empty.
        let shim_report = node.folder.report().ok();
        if shim_report.as_ref().is_some_and(|report| report.started.is_some()) {
            return Ok(());
        }
        if let Some(timeout) = queue_timeout
            && (launched_at.elapsed() > timeout || stop_requested.load(Ordering::Relaxed))
        {
            return Ok(());
        }
        // Asking the runtime costs more than reading a file, so it is done less often.
        let should_poll = shim_report.is_some_and(|report| report.exit.is_some()) || iteration % 100 == 0;
        if should_poll
            && let Ok(report) = node.poll()
            && let Some(exit) = report.exit()
        {
            // An operator who cancels the job through its scheduler has stopped it, as the first poll will report.
            if node.runtime().is_cancelled() {
                return Ok(());
            }
            return match &exit.not_started {
                Some(why) => Err(LaunchError::refused(why)),
                None => Ok(()),
            };
        }
        if launched_at.elapsed() > START_TIMEOUT {
            break;
        }
        std::thread::sleep(interval);
    }
    Err(LaunchError::refused("the shim did not start the job in time"))
}
