//! Saves all that can be seen of a job that makes no progress, before anything is done to it.

use std::fmt::Write;
use std::fs::OpenOptions;
use std::sync::atomic::AtomicBool;

use super::Job;
use crate::domain::run::HangReport;
use crate::prelaunch::checks::{devices, hosts};
use crate::progress_sink::NoProgress;
use crate::shim::{flight_records, stacks};
use crate::sys::procfs::{ProcessId, Table};
use crate::sys::{disk, files, parallel};

const REPORT: &str = "hang.txt";

impl Job {
    pub fn examine(&self) -> HangReport {
        let (folders, ranks) = (self.folders().cloned().collect::<Vec<_>>(), &self.cursor.ranks);
        let stacks = stacks::dump(&folders, ranks).unwrap_or_default();
        let mut findings = Vec::from_iter(stacks::odd_one_out(&stacks));
        if self.snapshot.attached_job.is_none() {
            flight_records::collect(&folders);
            findings.extend(self.flight_recorder_findings());
        }
        let mut report = format!("{:.0}: {}\n", jiff::Timestamp::now(), findings.join("\n"));
        let (table, names) = (Table::read(), self.node_names());
        for (rank, stack) in ranks.iter().zip(&stacks) {
            let _ = writeln!(report, "\nRank {}, on {}", rank.rank, names.get(rank.node).map_or("", String::as_str));
            for process in
                table.family(&Vec::from_iter(rank.local_pid().map(|pid| ProcessId { pid, start: rank.start })))
            {
                let (pid, waits_in) = (process.id.pid, process.waits_in());
                let _ =
                    writeln!(report, "pid {pid}  {}  state {}  kernel wait {waits_in}", process.comm, process.state);
            }
            report += stack.text.as_deref().unwrap_or("It gave no stack.\n");
        }
        report += &self.describe_devices(names);
        let file = folders.first().map(|folder| folder.file(REPORT));
        let saved = file.filter(|file| files::replace(file, report.as_bytes(), files::PRIVATE).is_ok());
        findings.extend(saved.map(|file| format!("stacks and states are in {}", file.display())));

        let takes_lines = |node: &super::Node| {
            self.snapshot.attached_job.is_some()
                || OpenOptions::new().append(true).open(&node.log).is_ok()
                    && disk::try_a_write(node.folder.path()).is_ok()
        };
        HangReport { findings, log_is_writable: self.nodes.iter().all(takes_lines) }
    }

    /// Empty where no rank has dumped its flight recorder.
    pub(super) fn flight_recorder_findings(&self) -> Vec<String> {
        let ranks = Vec::from_iter(self.cursor.ranks.iter().map(|rank| rank.rank));
        flight_records::findings(&Vec::from_iter(self.folders().cloned()), &ranks)
    }

    fn describe_devices(&self, mut names: Vec<String>) -> String {
        let (store, snapshot, sink) = (&self.store, &*self.snapshot, &NoProgress(&AtomicBool::new(false)));
        let describe = |name: &mut String| {
            let host = snapshot
                .config
                .docker
                .iter()
                .flat_map(|docker| docker.hosts_and_spares())
                .find(|host| host.name == *name);
            let alone = host.map(|host| hosts::alone(snapshot, host));
            format!(
                "\nGPUs of {name}\n{}\n",
                devices::Node { store, snapshot: alone.as_ref().unwrap_or(snapshot), sink }.describe()
            )
        };
        parallel::each(&mut names, describe).concat()
    }
}
