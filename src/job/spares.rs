//! Replaces a faulty Docker host by a spare. This file checks the hosts before a restart, and remembers which of them
//! to avoid. Which hosts are to blame for a failure is decided in [`crate::domain::run`].

use std::sync::atomic::AtomicBool;

use anyhow::{Result, anyhow, bail};

use super::Job;
use crate::config::{Backend, Host};
use crate::domain::run::{self, Attempt, Record};
use crate::prelaunch::checks::devices::{self, BusyPolicy};
use crate::prelaunch::checks::{Findings, hosts, inside, readiness};
use crate::progress_sink::NoProgress;
use crate::runtime;
use crate::shim::protocol;
use crate::store::{Snapshot, Store};
use crate::sys::files;
use crate::sys::reading::{self, ReadError};

/// The file that lists the hosts to avoid, one name on each line. A launch that an operator asks for removes it.
const EXCLUDED_HOSTS_FILE: &str = "benched";

impl Job {
    /// Whether the config lists more spares than hosts have been excluded.
    pub(super) fn has_a_spare(&self) -> Result<bool, ReadError> {
        let spares = self.snapshot.config.docker.as_ref().map_or(0, |docker| docker.spares.len());
        Ok(spares > 0 && spares > self.excluded_hosts()?.len())
    }

    /// Adds the hosts that are to blame for the attempt's failure to those that restarts avoid.
    pub(super) fn exclude_faulty_hosts(&mut self, attempt: &Attempt) -> Result<()> {
        let Backend::DockerHosts(_) = self.snapshot.config.backend() else { return Ok(()) };
        let Some(failure) = attempt.result().and_then(|result| result.failure.as_ref()) else { return Ok(()) };
        // There are no reports if it was an earlier supervisor that saw the job end.
        if self.reports.is_empty() {
            self.poll_nodes()?;
        }
        let mut excluded = self.excluded_hosts()?;
        excluded.extend(run::hosts_to_exclude(failure, &self.reports).into_iter().map(str::to_owned));
        excluded.sort();
        excluded.dedup();
        Ok(files::replace(&self.store.file(EXCLUDED_HOSTS_FILE), excluded.join("\n").as_bytes(), files::PRIVATE)?)
    }

    /// Fails if too few hosts answer for a restart, or if a cluster without a queue is not ready for one. The error
    /// delays the restart.
    pub(super) fn check_enough_nodes_answer(&self) -> Result<()> {
        let snapshot = &self.snapshot;
        if let Backend::DockerHosts(settings) = snapshot.config.backend()
            && let Err(problems) = hosts::choose(settings, &[], |host| hosts::check_reachable(snapshot, host)).hosts
        {
            bail!("the next launch is waiting for a host, and no spare is left: {}", problems.join("; "));
        }
        match runtime::cluster(&snapshot.config) {
            Some(cluster) if !cluster.has_queue() => cluster.check(snapshot),
            _ => Ok(()),
        }
    }

    /// Chooses a healthy Docker host for each node of an automatic restart, and records it in the node's folder.
    pub(super) fn place_on_hosts(
        &self,
        attempt: &Attempt,
        stop_requested: &AtomicBool,
        record: &dyn Fn(Record),
    ) -> Result<()> {
        let Backend::DockerHosts(settings) = self.snapshot.config.backend() else { return Ok(()) };
        // The command that asked for this launch has just checked the hosts.
        if attempt.request.is_some() {
            files::ignore_not_found(std::fs::remove_file(self.store.file(EXCLUDED_HOSTS_FILE)))?;
            return Ok(());
        }
        let check = |host: &Host| {
            // A spare whose devices are in use belongs to somebody else for now.
            let if_busy = if settings.spares.contains(host) { BusyPolicy::Refuse } else { BusyPolicy::Warn };
            check_host(&self.store, &self.snapshot, host, if_busy, stop_requested)
        };
        let excluded = self.excluded_hosts()?;
        let choice = readiness::repeat_until_ready(
            || hosts::choose(settings, &excluded, check),
            |choice| choice.hosts.as_ref().err()?.iter().find(|problem| readiness::is_transient(problem)),
            &NoProgress(stop_requested),
            |message| record(Record::Warning { message }),
        );
        for message in choice.warnings {
            record(Record::Warning { message });
        }
        let chosen = choice.hosts.map_err(|problems| anyhow!(problems.join("; ")))?;
        for (node, host) in self.nodes.iter().zip(chosen) {
            node.folder.write_file(protocol::HOST, &host.name)?;
            node.log.set_name(&host.name);
        }
        Ok(())
    }

    fn excluded_hosts(&self) -> Result<Vec<String>, ReadError> {
        let text = reading::text(&self.store.file(EXCLUDED_HOSTS_FILE)).known()?.unwrap_or_default();
        Ok(text.lines().map(str::to_owned).collect())
    }
}

/// Checks that the host answers, that a container on it has what the job needs, and that its devices work. It stops at
/// the first of those checks that finds a problem.
fn check_host(
    store: &Store,
    snapshot: &Snapshot,
    host: &Host,
    if_busy: BusyPolicy,
    stop_requested: &AtomicBool,
) -> Findings {
    let role = inside::NodeRole::in_job(&snapshot.config);
    let mut findings = hosts::check_reachable(snapshot, host);
    let snapshot = &hosts::snapshot_for_host(snapshot, host);
    let sink = &NoProgress(stop_requested);
    if findings.problems.is_empty() {
        // A host that has rebooted may lack its mounts.
        inside::check(store, snapshot, role, &mut findings, sink);
    }
    if findings.problems.is_empty() {
        devices::NodeDevices { store, snapshot, sink }.check(if_busy, &mut findings);
    }
    findings
}
