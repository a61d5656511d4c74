//! Collects the evidence on a job that makes no progress, before the job is killed: each rank's stack, its processes'
//! states, NCCL's flight recorder, and the state of the GPUs.

use std::fmt::Write;
use std::fs::OpenOptions;
use std::sync::atomic::AtomicBool;

use super::Job;
use super::node::Node;
use crate::domain::run::{HangReport, Rank};
use crate::prelaunch::checks::{devices, hosts};
use crate::progress_sink::NoProgress;
use crate::shim::{NodeFolder, flight_records, stacks};
use crate::store::{Snapshot, Store};
use crate::sys::procfs::{ProcessId, ProcessTable};
use crate::sys::{disk, files, parallel};

/// The file in the first node's folder that gets the full evidence.
const EVIDENCE_FILE: &str = "hang.txt";

impl Job {
    /// Saves the evidence to a file, and returns a summary of it.
    pub fn examine(&self) -> HangReport {
        let folders: Vec<NodeFolder> = self.folders().cloned().collect();
        let stacks = stacks::dump(&folders, &self.cursor.ranks).unwrap_or_default();
        let mut findings = Vec::new();
        if let Some(outlier) = stacks::odd_one_out(&stacks) {
            findings.push(outlier);
        }
        if self.snapshot.attached_job.is_none() {
            flight_records::collect(&folders);
            findings.extend(self.flight_recorder_findings());
        }

        let mut evidence = format!("{:.0}: {}\n", jiff::Timestamp::now(), findings.join("\n"));
        let processes = ProcessTable::read();
        let mut node_names = self.node_names();
        for (rank, stack) in self.cursor.ranks.iter().zip(&stacks) {
            let node_name = node_names.get(rank.node).map_or("", String::as_str);
            let _ = writeln!(evidence, "\nRank {}, on {node_name}", rank.rank);
            evidence += &describe_processes(rank, &processes);
            evidence += stack.text.as_deref().unwrap_or("No stack trace was available.\n");
        }
        evidence +=
            &parallel::each(&mut node_names, |name| describe_devices(&self.store, &self.snapshot, name)).concat();

        if let Some(folder) = folders.first() {
            let file = folder.file(EVIDENCE_FILE);
            if files::replace(&file, evidence.as_bytes(), files::PRIVATE).is_ok() {
                findings.push(format!("stacks and states are in {}", file.display()));
            }
        }
        HangReport { findings, log_is_writable: self.nodes.iter().all(is_log_writable) }
    }

    /// What the ranks' flight recorder dumps show. It is empty if no rank has written one.
    pub(super) fn flight_recorder_findings(&self) -> Vec<String> {
        let folders: Vec<NodeFolder> = self.folders().cloned().collect();
        let ranks: Vec<u32> = self.cursor.ranks.iter().map(|rank| rank.rank).collect();
        flight_records::findings(&folders, &ranks)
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
