//! Claiming the checkpoint folder, and starting the job.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};

use super::{Job, Node};
use crate::checkpoint::HashOptions;
use crate::checkpoint::manager::CheckpointManager;
use crate::domain::run::{self, Attempt, Exit, LaunchError, NodeReport, Presence, Record, ResumePoint};
use crate::prelaunch::checks;
use crate::prelaunch::checks::devices::{self, Busy};
use crate::prelaunch::checks::{Findings, late, port};
use crate::progress_sink::NoProgress;
use crate::runtime::{self, LaunchSpec, Variables};
use crate::store::owner::{self, Owner};
use crate::sys;
use crate::sys::{files, mounts, parallel};

pub const CANCELLED: &str = "a stop called the launch off";
const PORT_IS_FREE_WITHIN: Duration = Duration::from_secs(60);
const SHIM_STARTS_WITHIN: Duration = Duration::from_secs(120);

impl Job {
    /// Does all that comes before the job's start, and returns the checkpoint that it will resume from.
    ///
    /// After a failure it is safe to call again.
    pub fn prepare_launch(
        &mut self,
        attempt: &Attempt,
        stop_is_wanted: &AtomicBool,
        tell: &dyn Fn(Record),
    ) -> Result<ResumePoint> {
        for folder in self.snapshot.folders() {
            mounts::require(&folder)?;
        }
        for node in self.nodes.iter().filter(|node| !mounts::is_local(node.folder.path())) {
            // Any other failure is reported by the start itself.
            node.folder.create().or_else(|unknown| if unknown.is_transient { Err(unknown) } else { Ok(()) })?;
        }
        self.claim_checkpoints()?;
        self.place_on_hosts(attempt, stop_is_wanted, tell)?;
        if attempt.request.is_none() && !self.snapshot.config.is_remote() {
            self.check_the_host(stop_is_wanted, tell)?;
        }
        let mut resumes_from = ResumePoint::default();
        if let Some((dir, home)) =
            self.snapshot.config.checkpoints.dir.as_ref().zip(self.snapshot.config.checkpoint_home())
        {
            checks::nobody_writes_to(dir, &*self.framework)?;
            files::create_dir_all(home).with_context(|| format!("cannot create checkpoints.dir {}", dir.display()))?;
            // Reading a large checkpoint takes minutes.
            let is_cancelled = || stop_is_wanted.load(Ordering::Relaxed);
            let hash_options = HashOptions { is_cancelled: &is_cancelled, ..HashOptions::FULL };
            let logs = self.nodes.iter().map(|node| node.log.clone()).collect();
            resumes_from =
                match CheckpointManager::new(&self.snapshot)?.before_launch(attempt, logs, hash_options, tell) {
                    Err(_) if is_cancelled() => bail!(CANCELLED),
                    prepared => prepared?,
                };
            // That fails unless the folder is empty.
            if dir != home && std::fs::remove_dir(dir).is_err() && dir.exists() && resumes_from.checkpoint.is_none() {
                let why = format!(
                    "{} cannot be removed, so torchtitan 0.2 ignores any initial_load_path; empty it",
                    dir.display()
                );
                match ["initial_load", "initial-load"].iter().any(|flag| self.snapshot.config.mentions(flag)) {
                    true => bail!(why),
                    false => tell(Record::Warning { message: why }),
                }
            }
            self.cursor.losses.clone_from(&resumes_from.losses);
            tell(Record::ResumeChosen(resumes_from.clone()));
        }
        Ok(resumes_from)
    }

    /// `given` overrides this process's own variables.
    pub fn start(
        &mut self,
        attempt: &Attempt,
        given: &Variables,
        stop_is_wanted: &AtomicBool,
        tell: &dyn Fn(Record),
    ) -> Result<(), LaunchError> {
        let file_stays = checks::retire_stale_active_file(&self.store, &self.snapshot.config);
        let mut passed = Variables::new();
        for name in &self.snapshot.config.job.pass_env {
            match given.get(name).cloned().or_else(|| std::env::var(name).ok()) {
                Some(value) => drop(passed.insert(name.clone(), value)),
                // `start` has warned its caller already.
                None if attempt.request.is_some() => {}
                None => tell(Record::Warning {
                    message: format!(
                        "the job runs without {name} of job.pass_env, since this supervisor has no value for it; \
                         set it and run `trainctl restart`"
                    ),
                }),
            }
        }
        let launch = LaunchSpec::new(&self.snapshot.config, passed).map_err(LaunchError::refused)?;
        self.start_nodes(&launch, stop_is_wanted, tell)?;
        if let Some((warning, node)) = file_stays.zip(self.nodes.first()) {
            let _ = node.folder.warn(&warning);
        }
        Ok(())
    }

    /// A failure may only be reported once it is certain that nothing runs, or ever will.
    fn start_nodes(
        &mut self,
        launch: &LaunchSpec,
        stop_is_wanted: &AtomicBool,
        tell: &dyn Fn(Record),
    ) -> Result<(), LaunchError> {
        let are_several = self.nodes.len() > 1;
        let named =
            |node: &Node, error: LaunchError| match are_several && node.runtime().patience_with_its_queue().is_none() {
                true => LaunchError { message: format!("node {}: {}", node.name(), error.message), ..error },
                false => error,
            };
        let launched = parallel::each(&mut self.nodes, |node| {
            let launched = node.runtime().launch(launch);
            launched.map_err(|error| named(node, error))
        });
        let since = Instant::now();
        let wait = |node: &mut Node| await_start(node, since, stop_is_wanted).map_err(|error| named(node, error));
        let first_error = |results: Vec<Result<(), LaunchError>>| results.into_iter().find_map(Result::err);
        let Some(error) = first_error(launched).or_else(|| first_error(parallel::each(&mut self.nodes, wait))) else {
            return Ok(());
        };

        let never_ran = |node: &Node| {
            let is_fenced = node.folder.revoke().is_ok() && node.folder.is_claimed() == Ok(false);
            is_fenced || node.folder.report().is_ok_and(|it| it.exit.is_some_and(|exit| exit.not_started.is_some()))
        };
        match self.nodes.iter().filter(|node| never_ran(node)).count() {
            0 => return Ok(()),
            count if count == self.nodes.len() => return Err(error),
            _ => {}
        }
        // The others would wait for it in vain.
        tell(Record::EndingNodes { evidence: vec![error.message.clone()] });
        let since = Instant::now();
        while !matches!(self.presence(), Ok(Presence::Exited(_))) {
            if since.elapsed() > SHIM_STARTS_WITHIN {
                return Ok(());
            }
            let _ = self.controls().and_then(|controls| controls.kill(&run::nodes_that_have_ended(&self.reports)));
            std::thread::sleep(Duration::from_millis(100));
        }
        Err(error)
    }

    /// For a launch that no `start` has checked.
    fn check_the_host(&self, stop_is_wanted: &AtomicBool, tell: &dyn Fn(Record)) -> Result<()> {
        let sink = &NoProgress(stop_is_wanted);
        let check = || {
            let mut findings = Findings::default();
            devices::Node { store: &self.store, snapshot: &self.snapshot, sink }.check(Busy::Warn, &mut findings);
            findings
        };
        let mut findings =
            late::wait_out(check, late::all_that_is_wrong, sink, |message| tell(Record::Warning { message }));
        ensure!(findings.problems.is_empty() || !stop_is_wanted.load(Ordering::Relaxed), CANCELLED);
        let (config, began) = (&self.snapshot.config, Instant::now());
        while let Some(holder) = port::taken(config).filter(|_| findings.problems.is_empty()) {
            if stop_is_wanted.load(Ordering::Relaxed) {
                bail!(CANCELLED);
            }
            // The launch then fails by itself, and is tried again after the back-off.
            if began.elapsed() > PORT_IS_FREE_WITHIN {
                findings.warnings.push(holder);
                break;
            }
            std::thread::sleep(Duration::from_millis(100));
        }
        findings.warnings.into_iter().for_each(|message| tell(Record::Warning { message }));
        ensure!(findings.problems.is_empty(), findings.problems.join("; "));
        Ok(())
    }

    pub fn claim_checkpoints(&self) -> Result<()> {
        let Some(state_dir) = self.snapshot.config.checkpoints.state_dir() else { return Ok(()) };
        let (runtime_dir, attempt) = (self.store.runtime_dir().to_owned(), self.cursor.attempt_id.clone());
        let mut me = Owner::new(sys::host_name(), runtime_dir, attempt, self.snapshot.docker_host.clone());
        me.attached = self.snapshot.attached_job.as_ref().map(|job| (job.boot_id.clone(), job.pid, job.start));
        owner::claim(&state_dir, &me, |earlier| runtime::is_absent(earlier, &self.store, me.attached.is_some()))
    }
}

fn await_start(node: &mut Node, since: Instant, stop_is_wanted: &AtomicBool) -> Result<(), LaunchError> {
    let patience = node.runtime().patience_with_its_queue();
    let pause = Duration::from_millis(if node.is_remote { 20 } else { 2 });
    for round in 1_u32.. {
        // A report that cannot be read is waited for like one that has nothing in it yet.
        let report = node.folder.report().ok();
        if report.as_ref().is_some_and(|report| report.started.is_some())
            || patience.is_some_and(|patience| since.elapsed() > patience || stop_is_wanted.load(Ordering::Relaxed))
        {
            return Ok(());
        }
        // Asking the runtime costs more than reading a file.
        let is_worth_a_look = report.is_some_and(|report| report.exit.is_some()) || round % 100 == 0;
        let seen = is_worth_a_look.then(|| node.look().ok()).flatten();
        match seen.as_ref().and_then(NodeReport::exit) {
            // It is an operator's stop, which the first look will show.
            Some(_) if node.runtime().is_cancelled() => return Ok(()),
            Some(Exit { not_started: Some(why), .. }) => return Err(LaunchError::refused(why)),
            Some(_) => return Ok(()),
            None if since.elapsed() > SHIM_STARTS_WITHIN => break,
            None => std::thread::sleep(pause),
        }
    }
    Err(LaunchError::refused("the shim did not start the job in time"))
}
