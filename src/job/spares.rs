//! Examines the Docker hosts before a launch, and remembers which to avoid. `run::spares` chooses among them.

use std::sync::atomic::AtomicBool;

use anyhow::{Result, anyhow, bail};

use super::Job;
use crate::config::{Backend, Host};
use crate::domain::run::{self, Attempt, Record};
use crate::prelaunch::checks::devices::{self, Busy};
use crate::prelaunch::checks::{hosts, inside, late};
use crate::progress_sink::NoProgress;
use crate::runtime;
use crate::shim::protocol;
use crate::sys::files;
use crate::sys::reading::{self, Unknown};

/// One name on each line. A launch that an operator asks for begins anew.
const EXCLUDED_HOSTS_FILE: &str = "benched";

impl Job {
    fn excluded(&self) -> Result<Vec<String>, Unknown> {
        let text = reading::text(&self.store.file(EXCLUDED_HOSTS_FILE)).known()?;
        Ok(text.iter().flat_map(|text| text.lines()).map(str::to_owned).collect())
    }

    pub(super) fn has_a_spare(&self) -> Result<bool, Unknown> {
        let spares = self.snapshot.config.docker.as_ref().map_or(0, |docker| docker.spares.len());
        Ok(spares > 0 && spares > self.excluded()?.len())
    }

    pub(super) fn exclude_the_node_at_fault(&mut self, attempt: &Attempt) -> Result<()> {
        let (Backend::Hosts(_), Some(failure)) =
            (self.snapshot.config.place(), attempt.result().and_then(|end| end.failure.as_ref()))
        else {
            return Ok(());
        };
        // An earlier supervisor may have seen the end.
        if self.reports.is_empty() {
            self.presence()?;
        }
        let mut excluded = self.excluded()?;
        excluded.extend(run::hosts_to_exclude(failure, &self.reports).into_iter().map(str::to_owned));
        excluded.sort();
        excluded.dedup();
        Ok(files::replace(&self.store.file(EXCLUDED_HOSTS_FILE), excluded.join("\n").as_bytes(), files::PRIVATE)?)
    }

    /// An error holds back the launch that is due.
    pub(super) fn check_that_enough_nodes_answer(&self) -> Result<()> {
        let snapshot = &self.snapshot;
        if let Backend::Hosts(settings) = snapshot.config.place()
            && let Err(problems) = hosts::choose(settings, &[], |host| hosts::answers(snapshot, host)).hosts
        {
            bail!("the next launch waits, with no spare left: {}", problems.join("; "));
        }
        let cluster = runtime::cluster(&snapshot.config).filter(|cluster| !cluster.has_a_queue());
        cluster.map_or(Ok(()), |cluster| cluster.check(snapshot))
    }

    pub(super) fn place_on_hosts(
        &self,
        attempt: &Attempt,
        is_cancelled: &AtomicBool,
        tell: &dyn Fn(Record),
    ) -> Result<()> {
        let Backend::Hosts(settings) = self.snapshot.config.place() else { return Ok(()) };
        // `start` has just checked them.
        if attempt.request.is_some() {
            return Ok(files::optional(std::fs::remove_file(self.store.file(EXCLUDED_HOSTS_FILE))).map(drop)?);
        }
        let (store, snapshot) = (&self.store, &*self.snapshot);
        let role = inside::Role::in_job(&snapshot.config);
        let examine = |host: &Host| {
            let (mut findings, snapshot) = (hosts::answers(snapshot, host), &hosts::alone(snapshot, host));
            let sink = &NoProgress(is_cancelled);
            if findings.problems.is_empty() {
                // A host that has rebooted may lack its mounts.
                inside::check(store, snapshot, role, &mut findings, sink);
            }
            if findings.problems.is_empty() {
                let busy = if settings.spares.contains(host) { Busy::Refuse } else { Busy::Warn };
                devices::Node { store, snapshot, sink }.check(busy, &mut findings);
            }
            findings
        };
        let excluded = self.excluded()?;
        let choice = late::wait_out(
            || hosts::choose(settings, &excluded, examine),
            |choice| choice.hosts.as_ref().err()?.iter().find(|problem| late::may_pass(problem)),
            &NoProgress(is_cancelled),
            |message| tell(Record::Warning { message }),
        );
        choice.warnings.into_iter().for_each(|message| tell(Record::Warning { message }));
        let hosts = choice.hosts.map_err(|problems| anyhow!(problems.join("; ")))?;
        Ok(self.nodes.iter().zip(hosts).try_for_each(|(node, host)| node.folder.note(protocol::HOST, &host.name))?)
    }
}
