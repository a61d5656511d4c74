//! The checks that are made where the job runs.

use std::sync::OnceLock;

use super::Prelaunch;
use crate::config::{Backend, Host};
use crate::prelaunch::checks::devices::{self, Busy};
use crate::prelaunch::checks::{self, Findings, background_saves, hosts, inside};
use crate::runtime;
use crate::store::Snapshot;

impl Prelaunch<'_> {
    pub fn check_devices(&self, snapshot: &Snapshot, ignore_other_jobs: bool, findings: &mut Findings) {
        let busy = match self.live {
            Some(_) => Busy::Expect,
            None if ignore_other_jobs => Busy::Warn,
            None => Busy::Refuse,
        };
        devices::Node { store: self.store, snapshot, sink: self.sink }.check(busy, findings);
    }

    /// Returns Bridge's version. A spare takes the place in `snapshot` of a host that is unfit.
    pub(super) fn check_nodes(
        &self,
        snapshot: &mut Snapshot,
        ignore_other_jobs: bool,
        findings: &mut Findings,
    ) -> Option<String> {
        if let Some(cluster) = runtime::cluster(&snapshot.config) {
            findings.warnings.extend(cluster.warning());
            cluster.check(snapshot).map_err(|error| findings.problems.push(format!("{error:#}"))).ok()?;
            if cluster.has_a_queue() {
                return None;
            }
            self.check_devices(snapshot, ignore_other_jobs, findings);
        }
        let role = inside::Role::in_job(&snapshot.config);
        let check_inside = |snapshot: &Snapshot, role, findings: &mut Findings| {
            let version = inside::check(self.store, snapshot, role, findings, self.sink);
            let intent = background_saves::Intent::in_the_config(&snapshot.config);
            background_saves::check(self.store, snapshot, &intent, findings, self.sink);
            version
        };
        let Backend::Hosts(settings) = snapshot.config.place() else { return check_inside(snapshot, role, findings) };
        let version = OnceLock::new();
        let examine = |host: &Host| {
            let (alone, mut findings) = (hosts::alone(snapshot, host), Findings::default());
            checks::check_docker(&alone, &mut findings, self.sink);
            if findings.problems.is_empty() {
                let listens = settings.hosts.len() > 1 && *host == settings.hosts[0] && self.live.is_none();
                let port = listens.then_some(snapshot.config.master_port());
                check_inside(&alone, role.listening_on(port), &mut findings)
                    .inspect(|found| _ = version.set(found.clone()));
            }
            if findings.problems.is_empty() {
                self.check_devices(&alone, ignore_other_jobs, &mut findings);
            }
            findings
        };
        let choice = hosts::choose(settings, &[], examine);
        findings.warnings.extend(choice.warnings);
        let chosen = choice.hosts.map_err(|problems| findings.problems.extend(problems)).ok()?;
        let spares =
            settings.spares.iter().chain(&settings.hosts).filter(|host| !chosen.contains(host)).cloned().collect();
        let settings = snapshot.config.docker.as_mut()?;
        (settings.hosts, settings.spares) = (chosen, spares);
        version.into_inner()
    }
}
