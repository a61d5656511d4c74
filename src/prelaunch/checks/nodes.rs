//! Runs the checks that have to be made where the job runs: on this machine, on a cluster, or on each Docker host.

use std::sync::OnceLock;

use super::background_saves::{self, SaveSettings};
use super::devices::{self, BusyPolicy};
use super::inside::{self, NodeRole};
use super::{Findings, engine, hosts};
use crate::config::{Backend, Host};
use crate::prelaunch::Prelaunch;
use crate::runtime;
use crate::store::Snapshot;

impl Prelaunch<'_> {
    /// Checks that the devices of the job's first node are present, healthy and free.
    pub fn check_devices(&self, snapshot: &Snapshot, ignore_other_jobs: bool, findings: &mut Findings) {
        let busy = if self.running_config.is_some() {
            BusyPolicy::Ignore
        } else if ignore_other_jobs {
            BusyPolicy::Warn
        } else {
            BusyPolicy::Refuse
        };
        devices::NodeDevices { store: self.store, snapshot, sink: self.sink }.check(busy, findings);
    }

    /// Returns the version of Megatron-Bridge that the nodes have, if that is known.
    pub(super) fn check_nodes(
        &self,
        snapshot: &mut Snapshot,
        ignore_other_jobs: bool,
        findings: &mut Findings,
    ) -> Option<String> {
        if let Some(cluster) = runtime::cluster(&snapshot.config) {
            if let Some(warning) = cluster.warning() {
                findings.warnings.push(warning);
            }
            if let Err(error) = cluster.check(snapshot) {
                findings.add_error(&error);
                return None;
            }
            // A check would have to wait in the queue, and might then run on other nodes than the job.
            if cluster.has_queue() {
                return None;
            }
            self.check_devices(snapshot, ignore_other_jobs, findings);
        }
        match snapshot.config.backend() {
            Backend::DockerHosts(_) => self.check_docker_hosts(snapshot, ignore_other_jobs, findings),
            _ => self.check_inside(snapshot, NodeRole::in_job(&snapshot.config), findings),
        }
    }

    /// Checks every host and spare. In `snapshot`, a host that fails changes places with a spare that passes.
    fn check_docker_hosts(
        &self,
        snapshot: &mut Snapshot,
        ignore_other_jobs: bool,
        findings: &mut Findings,
    ) -> Option<String> {
        let settings = snapshot.config.docker.as_ref()?;
        let bridge_version = OnceLock::new();
        let check_host = |host: &Host| {
            let on_host = hosts::snapshot_for_host(snapshot, host);
            let mut findings = Findings::default();
            engine::check_docker(&on_host, &mut findings, self.sink);
            if findings.problems.is_empty() {
                let mut role = NodeRole::in_job(&snapshot.config);
                // The first of several hosts listens on the rendezvous port. A job that is running holds it already.
                if settings.hosts.len() > 1 && *host == settings.hosts[0] && self.running_config.is_none() {
                    role.port = Some(snapshot.config.master_port());
                }
                if let Some(version) = self.check_inside(&on_host, role, &mut findings) {
                    bridge_version.get_or_init(|| version);
                }
            }
            if findings.problems.is_empty() {
                self.check_devices(&on_host, ignore_other_jobs, &mut findings);
            }
            findings
        };
        let choice = hosts::choose(settings, &[], check_host);
        findings.warnings.extend(choice.warnings);
        let chosen = match choice.hosts {
            Ok(chosen) => chosen,
            Err(problems) => {
                findings.problems.extend(problems);
                return None;
            }
        };
        let unused = settings.spares.iter().chain(&settings.hosts).filter(|host| !chosen.contains(host));
        let spares = unused.cloned().collect();

        let settings = snapshot.config.docker.as_mut()?;
        settings.hosts = chosen;
        settings.spares = spares;
        bridge_version.into_inner()
    }

    /// Runs the checks that need the job's own environment on the first node of `snapshot`. Returns Bridge's version.
    fn check_inside(&self, snapshot: &Snapshot, role: NodeRole, findings: &mut Findings) -> Option<String> {
        let bridge_version = inside::check(self.store, snapshot, role, findings, self.sink);
        background_saves::check(
            self.store,
            snapshot,
            &SaveSettings::from_config(&snapshot.config),
            findings,
            self.sink,
        );
        bridge_version
    }
}
