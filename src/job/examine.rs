//! Collects the evidence on a job that makes no progress. A stall gets each rank's stack and its processes' states. A
//! hang, before the job is killed, also gets NCCL's flight recorder and the state of the GPUs.

use std::fmt::Write;
use std::fs::OpenOptions;
use std::sync::atomic::AtomicBool;

use super::Job;
use super::node::Node;
use crate::domain::run::{HangReport, Rank};
use crate::prelaunch::checks::{devices, hosts};
use crate::progress_sink::NoProgress;
use crate::shim::stacks::{self, Stack};
use crate::shim::{NodeFolder, flight_records};
use crate::store::{Snapshot, Store};
use crate::sys::procfs::{ProcessId, ProcessTable};
use crate::sys::{disk, files, parallel};

/// The files in the first node's folder that get the full evidence.
const STALL_FILE: &str = "stall.txt";
const HANG_FILE: &str = "hang.txt";

impl Job {
    /// Saves the ranks' stacks to a file, and returns a summary of them.
    pub fn dump_stacks(&self) -> HangReport {
        let stacks = stacks::dump_from_threads(&self.all_folders(), &self.cursor.ranks).unwrap_or_default();
        let mut findings = Vec::from_iter(stacks::odd_one_out(&stacks));
        if let Some((rank, frames)) = stacks::most_suspicious(&stacks) {
            let node =
                self.cursor.ranks.iter().find(|known| known.rank == rank).and_then(|rank| self.nodes.get(rank.node));
            findings.push(format!(
                "the stack of rank {rank}, on node {}: {frames}",
                node.map(Node::name).unwrap_or_default()
            ));
        }
        HangReport { findings: self.save_evidence(STALL_FILE, findings, &stacks, ""), ..HangReport::default() }
    }

    /// Saves all the evidence to a file, and returns a summary of it.
    pub fn examine(&self) -> HangReport {
        let stacks = stacks::dump(&self.all_folders(), &self.cursor.ranks).unwrap_or_default();
        let mut findings = Vec::from_iter(stacks::odd_one_out(&stacks));
        if self.snapshot.attached_job.is_none() {
            flight_records::collect(&self.all_folders());
            findings.extend(self.flight_recorder_findings());
        }
        let devices =
            parallel::each(&mut self.node_names(), |name| describe_devices(&self.store, &self.snapshot, name));
        let findings = self.save_evidence(HANG_FILE, findings, &stacks, &devices.concat());
        HangReport { findings, log_is_writable: self.nodes.iter().all(is_log_writable) }
    }

    fn all_folders(&self) -> Vec<NodeFolder> {
        self.folders().cloned().collect()
    }

    /// Writes the file, and adds its path to the findings.
    fn save_evidence(&self, name: &str, mut findings: Vec<String>, stacks: &[Stack], rest: &str) -> Vec<String> {
        let mut evidence = format!("{:.0}: {}\n", jiff::Timestamp::now(), findings.join("\n"));
        let processes = ProcessTable::read();
        let node_names = self.node_names();
        for (rank, stack) in self.cursor.ranks.iter().zip(stacks) {
            let node_name = node_names.get(rank.node).map_or("", String::as_str);
            let _ = writeln!(evidence, "\nRank {}, on {node_name}", rank.rank);
            evidence += &describe_processes(rank, &processes);
            evidence += stack.text.as_deref().unwrap_or("No stack trace was available.\n");
        }
        let file = self.nodes[0].folder.file(name);
        if files::replace(&file, (evidence + rest).as_bytes(), files::PRIVATE).is_ok() {
            findings.push(format!("stacks and states are in {}", file.display()));
        }
        findings
    }

    /// What the ranks' flight recorder dumps show. It is empty if no rank has written one.
    pub(super) fn flight_recorder_findings(&self) -> Vec<String> {
        let ranks: Vec<u32> = self.cursor.ranks.iter().map(|rank| rank.rank).collect();
        flight_records::findings(&self.all_folders(), &ranks)
    }
}

/// One line for the rank's process and for each of its descendants. It is empty for a rank on another host.
fn describe_processes(rank: &Rank, processes: &ProcessTable) -> String {
    let mut text = String::new();
    let Some(pid) = rank.local_pid() else { return text };
    for process in processes.with_descendants(&[ProcessId { pid, start: rank.start }]) {
        let _ = writeln!(
            text,
            "pid {}  {}  state {}  kernel wait {}",
            process.id.pid,
            process.comm,
            process.state,
            process.wait_channel()
        );
    }
    text
}

fn describe_devices(store: &Store, snapshot: &Snapshot, node_name: &str) -> String {
    let mut docker_hosts = snapshot.config.docker.iter().flat_map(|docker| docker.hosts_and_spares());
    let for_this_host =
        docker_hosts.find(|host| host.name == node_name).map(|host| hosts::snapshot_for_host(snapshot, host));
    let snapshot = for_this_host.as_ref().unwrap_or(snapshot);
    let sink = &NoProgress(&AtomicBool::new(false));
    format!("\nGPUs of {node_name}\n{}\n", devices::NodeDevices { store, snapshot, sink }.describe())
}

/// A job that cannot write its log, as on a full disk, only seems to hang. An attached job's log is not checked.
fn is_log_writable(node: &Node) -> bool {
    if node.is_attached {
        return true;
    }
    OpenOptions::new().append(true).open(&node.output).is_ok() && disk::test_write(node.folder.path()).is_ok()
}
