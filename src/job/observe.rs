//! From the job's files to a [`JobReport`].

use std::collections::HashMap;
use std::path::Path;
use std::time::{Duration, Instant};

use super::Job;
use crate::config::Signal;
use crate::domain::failure::FailureClass;
use crate::domain::framework;
use crate::domain::run::{self, Handlers, JobReport, Presence, Rank, SetupState};
use crate::shim::log;
use crate::shim::protocol::{Phase, Probed};
use crate::sys::mounts;
use crate::sys::procfs::ProcessId;
use crate::sys::reading::{self, Unknown};

/// How much of a log's end a quick look reads at first.
const SKIM: u64 = 32 * 1024;
/// A client's crash can leave zeros in a log for good. A mount can show them for a while.
const ZEROS_ARE_REAL_AFTER: Duration = Duration::from_secs(30);

impl Job {
    /// A full look, which may also do what a missing shim would. Returns trouble in doing that as well.
    ///
    /// It calls `is_reading` whenever a file has answered, and `is_asking` before it asks a runtime, which may be slow.
    pub fn observe(
        &mut self,
        fence: bool,
        is_reading: &dyn Fn(),
        is_asking: &dyn Fn(),
    ) -> Result<(JobReport, Option<String>), Unknown> {
        let (is_here, mut trouble) = (self.other_host()?.is_none(), None);
        for node in self.nodes.iter().filter(|_| is_here) {
            if fence {
                node.folder.revoke().map_err(|error| Unknown::new(node.folder.path(), &error))?;
            }
            is_reading();
        }
        if self.snapshot.config.is_remote()
            || self.snapshot.config.docker.is_some()
            || self.snapshot.attached_job.is_some()
        {
            // A hang of these files must show as one, and not as a slow runtime.
            self.nodes[0].folder.report()?;
            self.nodes[0].folder.shim_holds_its_lock().ok();
            is_asking();
        }
        for node in self.nodes.iter().filter(|_| is_here) {
            let failure = node.runtime().stand_in().err().filter(|error| !reading::is_transient(error));
            trouble = trouble.or(failure.map(|error| format!("{error:#}")));
        }
        let presence = self.presence()?;
        let exited = matches!(presence, Presence::Exited(_));
        self.memory_kills.look();
        self.read_logs(exited, is_reading)?;
        let has_failed =
            matches!(&presence, Presence::Exited(exit) if exit.not_started.is_none() && exit.code != Some(0));
        let is_silent = self.snapshot.attached_job.is_none() && self.cursor.offsets.iter().all(|offset| *offset == 0);
        let report = JobReport { left_no_output: has_failed && is_silent, ..self.report(presence)? };
        if report.left_no_output && !mounts::is_local(self.store.runtime_dir()) {
            self.nodes[run::node_at_fault(&self.reports)].folder.note_an_empty_log().unless_transient()?;
        }
        self.mark_the_timeline(&report);
        Ok((report, trouble.filter(|_| !exited)))
    }

    fn read_logs(&mut self, is_whole: bool, is_reading: &dyn Fn()) -> Result<(), Unknown> {
        is_reading();
        let mut logs = self.nodes.iter().map(|node| &node.log).zip(&self.cursor.offsets);
        let blank = logs.find(|(log, offset)| !mounts::is_local(log) && log::is_blank_at(log, **offset));
        self.zeros_since = blank.map(|_| self.zeros_since.unwrap_or_else(Instant::now));
        if let Some((log, _)) = blank.filter(|_| self.zeros_since.is_some_and(|at| at.elapsed() < ZEROS_ARE_REAL_AFTER))
        {
            return Err(Unknown::implausible(log, "it reads as zeros, or is shorter than it was"));
        }
        for (node, offset) in self.nodes.iter().zip(&mut self.cursor.offsets) {
            // A read that fails half-way is made again from the same place.
            let (mut progress, mut losses) = (self.cursor.progress.clone(), self.cursor.losses.clone());
            let mut lines = 0_u64;
            let read = reading::of(&node.log, |log| {
                log::read_lines(log, *offset, is_whole, |line| {
                    let before = progress.loss_line;
                    framework::read_line(&*self.framework, line, &mut progress);
                    losses.follow(before, progress.loss_line);
                    lines += 1;
                    if lines.is_multiple_of(1024) {
                        is_reading();
                    }
                })
            });
            if let Some(end) = read.unless_transient()? {
                (*offset, self.cursor.progress, self.cursor.losses) = (end, progress, losses);
            }
            is_reading();
        }
        Ok(())
    }

    /// A look that changes nothing, and takes no longer for a long log.
    pub fn glance(&mut self) -> Result<JobReport, Unknown> {
        let presence = self.presence()?;
        self.skim_logs();
        self.report(presence)
    }

    /// Reads only as much of the logs' ends as it takes to find the latest step.
    pub fn skim_logs(&mut self) {
        for (node, offset) in self.nodes.iter().zip(&self.cursor.offsets) {
            let length = std::fs::metadata(&node.log).map_or(0, |log| log.len());
            let mut window = SKIM;
            loop {
                let from = length.saturating_sub(window).max(*offset);
                let mut progress = self.cursor.progress.clone();
                let _ = log::read_lines(&node.log, from, false, |line| {
                    framework::read_line(&*self.framework, line, &mut progress)
                });
                if from == *offset || progress.step != self.cursor.progress.step {
                    self.cursor.progress = progress;
                    break;
                }
                window = window.saturating_mul(16);
            }
        }
    }

    /// Call after reading the logs: a step line must not be paired with what the probe said before it.
    fn report(&mut self, presence: Presence) -> Result<JobReport, Unknown> {
        let progress = self.cursor.progress.clone();
        let saves_to = progress.declared.save_dir.as_deref().zip(self.nodes.first());
        let mut report = JobReport {
            handler_claim: self.framework.handler_claim(&progress.declared),
            job_saves_to: saves_to.and_then(|(dir, node)| node.runtime().host_path(Path::new(dir))),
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
        if let Some(finding) = report.finding.as_mut().filter(|finding| finding.class == FailureClass::NcclTimeout) {
            finding.evidence.extend(self.flight_recorder_findings());
        }
        report.hindrance = self.nodes.iter().find_map(|node| node.runtime().held_back());
        report.is_held = report.hindrance.is_some();
        report.trouble.clone_from(&report.hindrance);
        let mut setups = Vec::new();
        let known: HashMap<_, _> =
            self.cursor.ranks.iter().map(|rank| ((rank.node, rank.inner_pid, rank.start), rank.host_pid)).collect();
        for (index, (node, seen)) in self.nodes.iter().zip(&self.reports).enumerate() {
            let (shim, probe) = (node.folder.report()?, node.folder.probe()?);
            report.behind = report.behind.or(shim.survey.client.clone());
            report.step_counter =
                if report.step_counter.is_some() { report.step_counter } else { node.folder.step_counter()? };
            report.has_lost_a_rank |= seen.exit().is_some() && report.presence == Presence::Running;
            report.has_lost_a_rank |= shim.survey.launcher.is_some() && shim.survey.ranks.len() < shim.most_ranks;
            report.is_past_its_launcher |= shim.survey.launcher.is_none() && shim.had_ranks;
            report.terminated |= shim.terminated;
            report.signalled |= shim.signalled;
            let assumed = if node.is_remote { node.folder.assumed_dead_by()? } else { None };
            let away = match &seen.presence {
                Presence::Unreachable(why) => Some(report.hindrance.insert(why.clone()).clone()),
                _ => assumed.map(|by| format!("node {} is taken for dead, on the word of {by}", seen.name)),
            };
            report.trouble = away.or(report.trouble).or(shim.trouble);
            // An attached job's past is unknown, so its having no rank now proves nothing.
            let no_rank_yet = shim.survey.launcher.is_some()
                && !shim.had_ranks
                && !probe.saw_a_rank()
                && self.snapshot.attached_job.is_none();
            setups.push(match probe.phase() {
                Phase::Loop => SetupState::Over,
                Phase::Caching => SetupState::Caching,
                Phase::Setup => SetupState::UnderWay,
                Phase::Unknown if no_rank_yet || report.is_queued => SetupState::UnderWay,
                Phase::Unknown => SetupState::Unknown,
            });
            if seen.presence != Presence::Running || report.presence != Presence::Running {
                continue;
            }

            let processes: Vec<ProcessId> = shim.survey.ranks.iter().map(|(_, process)| *process).collect();
            let known = |process: &ProcessId| known.get(&(index, process.pid, process.start)).copied();
            let host_pids = processes
                .iter()
                .map(known)
                .collect::<Option<Vec<_>>>()
                .unwrap_or_else(|| node.runtime().host_pids(&processes));
            for ((rank, process), host_pid) in shim.survey.ranks.iter().zip(host_pids) {
                let probed = probe.of(process.pid);
                report.saves_nothing |= probed.is_some_and(|probed| probed.saves_nothing);
                let handlers = probed.map(handlers);
                report.ranks.push(Rank {
                    rank: *rank,
                    node: index,
                    inner_pid: process.pid,
                    host_pid,
                    is_remote: node.is_remote,
                    start: process.start,
                    handlers,
                });
            }
        }
        let cautious_first = [SetupState::Over, SetupState::Unknown, SetupState::Caching, SetupState::UnderWay];
        report.setup = cautious_first.into_iter().find(|setup| setups.contains(setup)).unwrap_or_default();
        report.ranks.sort_by_key(|rank| rank.rank);
        self.cursor.ranks.clone_from(&report.ranks);
        Ok(report)
    }
}

fn handlers(probed: &Probed) -> Handlers {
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
