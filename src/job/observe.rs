//! Polls the job: builds a [`JobReport`] from its runtime, its logs, and the files that its shims and probes write.

use std::collections::HashMap;
use std::path::Path;

use super::Job;
use super::node::Node;
use crate::config::Signal;
use crate::domain::failure::FailureClass;
use crate::domain::run::{self, Handlers, JobReport, NodeReport, Presence, Rank, SetupState};
use crate::shim::protocol::{ProbePhase, ProbedProcess};
use crate::sys::mounts;
use crate::sys::procfs::ProcessId;
use crate::sys::reading::{self, ReadError};

/// Callbacks through which a poll says what it is waiting for, so that a hung mount can be told from a slow runtime.
pub struct PollHooks<'a> {
    /// Called before files are read, and again whenever the reading has made progress.
    pub reading_files: &'a dyn Fn(),
    /// Called before a call to Docker or a scheduler.
    pub asking_runtime: &'a dyn Fn(),
}

/// The result of the supervisor's poll.
pub struct Observation {
    pub report: JobReport,
    /// Why the supervisor could not do the shim's work for a job that has no shim.
    pub warning: Option<String>,
}

/// The host's pid for each rank of the previous poll, by the node's index, the pid inside the job and the start time.
type KnownPids = HashMap<(usize, u32, u64), Option<u32>>;

impl Job {
    /// Polls the job for the supervisor. This reads all new output, and does the shim's work where the job has no shim.
    ///
    /// With `fence`, a node on which the job has not started yet is forbidden to start it.
    pub fn observe(&mut self, fence: bool, hooks: &PollHooks<'_>) -> Result<Observation, ReadError> {
        let was_launched_here = self.other_host()?.is_none();
        if was_launched_here {
            for node in &self.nodes {
                if fence {
                    node.folder.revoke().map_err(|error| ReadError::new(node.folder.path(), &error))?;
                }
                (hooks.reading_files)();
            }
        }
        let config = &self.snapshot.config;
        let is_attached = self.snapshot.attached_job.is_some();
        if config.is_remote() || config.docker.is_some() || is_attached {
            // The runtime reads these files too. Reading them first makes a hung mount show as such, and not as a slow
            // runtime.
            self.nodes[0].folder.report()?;
            let _ = self.nodes[0].folder.shim_holds_its_lock();
            (hooks.asking_runtime)();
        }
        let warning = if was_launched_here { self.stand_in_for_shims() } else { None };

        let presence = self.poll_nodes()?;
        let has_exited = matches!(presence, Presence::Exited(_));
        self.oom_kills.poll();
        self.read_logs(has_exited, hooks.reading_files)?;
        let has_failed =
            matches!(&presence, Presence::Exited(exit) if exit.not_started.is_none() && exit.code != Some(0));
        let are_logs_empty = !is_attached && self.cursor.offsets.iter().all(|offset| *offset == 0);
        let report = JobReport { left_no_output: has_failed && are_logs_empty, ..self.build_report(presence)? };
        if report.left_no_output && !mounts::is_local(self.store.runtime_dir()) {
            self.nodes[run::node_at_fault(&self.reports)].folder.write_empty_log_notice().unless_transient()?;
        }
        self.update_timeline(&report);
        Ok(Observation { report, warning: if has_exited { None } else { warning } })
    }

    /// Polls the job for a command. This writes nothing, and takes no longer for a long log than for a short one.
    pub fn observe_read_only(&mut self) -> Result<JobReport, ReadError> {
        let presence = self.poll_nodes()?;
        self.skim_logs();
        self.build_report(presence)
    }

    /// Does the shim's work on each node that has no shim. Returns the first error that is not transient.
    fn stand_in_for_shims(&self) -> Option<String> {
        let mut first_error = None;
        for node in &self.nodes {
            let outcome = node.runtime().substitute_for_shim();
            if let Err(error) = outcome
                && !reading::is_transient(&error)
                && first_error.is_none()
            {
                first_error = Some(format!("{error:#}"));
            }
        }
        first_error
    }

    /// Call this after reading the logs, so that a logged step is never paired with an older report from the probe.
    fn build_report(&mut self, presence: Presence) -> Result<JobReport, ReadError> {
        let mut report = self.job_wide_report(presence)?;
        let known_pids: KnownPids =
            self.cursor.ranks.iter().map(|rank| ((rank.node, rank.inner_pid, rank.start), rank.host_pid)).collect();
        let mut setups = Vec::new();
        for (node, node_report) in self.nodes.iter().zip(&self.reports) {
            setups.push(add_node(&mut report, node, node_report, &known_pids)?);
        }
        // A job that is still setting up may be ended without a save, so the node that speaks most against that counts.
        let most_cautious_first = [SetupState::Over, SetupState::Unknown, SetupState::Caching, SetupState::UnderWay];
        report.setup = most_cautious_first.into_iter().find(|setup| setups.contains(setup)).unwrap_or_default();
        report.ranks.sort_by_key(|rank| rank.rank);
        self.cursor.ranks.clone_from(&report.ranks);
        Ok(report)
    }

    /// The part of the report that comes from the logs and the runtimes.
    fn job_wide_report(&self, presence: Presence) -> Result<JobReport, ReadError> {
        let progress = self.cursor.progress.clone();
        let save_dir = progress.declared.save_dir.as_deref();
        let mut report = JobReport {
            handler_claim: self.framework.handler_claim(&progress.declared),
            job_saves_to: save_dir.and_then(|dir| self.nodes.first()?.runtime().host_path(Path::new(dir))),
            saves_nothing: progress.declared.saves_nothing,
            how_to_save: self.framework.how_to_save(),
            is_queued: self.is_queued(),
            is_cancelled: self.nodes.iter().any(|node| node.runtime().is_cancelled()),
            losses: self.cursor.losses.clone(),
            finding: if let Presence::Exited(exit) = &presence { self.post_mortem(exit)? } else { None },
            nodes: self.reports.clone(),
            progress,
            presence,
            ..JobReport::default()
        };
        if let Some(finding) = &mut report.finding
            && finding.class == FailureClass::NcclTimeout
        {
            finding.evidence.extend(self.flight_recorder_findings());
        }
        report.blocked_reason = self.nodes.iter().find_map(|node| node.runtime().hold_reason());
        report.is_held = report.blocked_reason.is_some();
        report.warning.clone_from(&report.blocked_reason);
        Ok(report)
    }
}

/// Adds to `report` what one node's shim and probe have written. Returns how far that node is with its setup.
fn add_node(
    report: &mut JobReport,
    node: &Node,
    node_report: &NodeReport,
    known_pids: &KnownPids,
) -> Result<SetupState, ReadError> {
    let shim = node.folder.report()?;
    let probe = node.folder.probe(&mut report.steering)?;
    if report.wrapping_client.is_none() {
        report.wrapping_client.clone_from(&shim.survey.client);
    }
    if report.step_counter.is_none() {
        report.step_counter = node.folder.step_counter()?;
    }
    let has_launcher = shim.survey.launcher.is_some();
    report.has_lost_a_rank |= node_report.exit().is_some() && report.presence == Presence::Running;
    report.has_lost_a_rank |= has_launcher && shim.survey.ranks.len() < shim.max_ranks;
    report.launcher_has_exited |= !has_launcher && shim.had_ranks;
    report.shim_got_sigterm |= shim.terminated;
    report.signalled |= shim.signalled;

    let assumed_dead_by = if node.is_remote { node.folder.assumed_dead_by()? } else { None };
    if let Presence::Unreachable(why) = &node_report.presence {
        report.blocked_reason = Some(why.clone());
        report.warning = Some(why.clone());
    } else if let Some(by) = assumed_dead_by {
        report.warning = Some(format!("node {} is assumed to be dead, as declared by {by}", node_report.name));
    } else if report.warning.is_none() {
        report.warning = shim.warning;
    }

    if node_report.presence == Presence::Running && report.presence == Presence::Running {
        let processes: Vec<ProcessId> = shim.survey.ranks.iter().map(|(_, process)| *process).collect();
        for ((rank, process), host_pid) in shim.survey.ranks.iter().zip(host_pids(node, &processes, known_pids)) {
            let probed = probe.of(process.pid);
            report.saves_nothing |= probed.is_some_and(|probed| probed.saves_nothing);
            report.ranks.push(Rank {
                rank: *rank,
                node: node.index,
                inner_pid: process.pid,
                host_pid,
                is_remote: node.is_remote,
                start: process.start,
                handlers: probed.map(handlers_of),
            });
        }
    }

    // An attached job's past is unknown, so the absence of ranks does not show that it never had any.
    let has_no_rank_yet = has_launcher && !shim.had_ranks && !probe.saw_a_rank() && !node.is_attached;
    Ok(match probe.phase() {
        ProbePhase::Loop => SetupState::Over,
        ProbePhase::Caching => SetupState::Caching,
        ProbePhase::Setup => SetupState::UnderWay,
        ProbePhase::Unknown if has_no_rank_yet || report.is_queued => SetupState::UnderWay,
        ProbePhase::Unknown => SetupState::Unknown,
    })
}

/// Translates the job's own pids to the host's. The runtime is asked only if one of the processes is new.
fn host_pids(node: &Node, processes: &[ProcessId], known_pids: &KnownPids) -> Vec<Option<u32>> {
    let all_known: Option<Vec<_>> =
        processes.iter().map(|process| known_pids.get(&(node.index, process.pid, process.start)).copied()).collect();
    all_known.unwrap_or_else(|| node.runtime().host_pids(processes))
}

fn handlers_of(probed: &ProbedProcess) -> Handlers {
    Handlers {
        armed: probed.armed.iter().filter_map(|number| Signal::from_number(*number)).collect(),
        other: probed
            .other_handlers
            .iter()
            .filter_map(|(number, name)| Some((Signal::from_number(*number)?, name.clone())))
            .collect(),
        released: probed.released,
    }
}
