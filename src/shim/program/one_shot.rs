//! Commands that do one thing to a job that has no shim as its parent: an attached job, or one whose shim was killed.
//!
//! They run as the job's user and in its container, where its environment can be read and its pids are valid. Each
//! `PROCESS` argument has the form `PID:START`.
//!
//! - `survey FOLDER PROCESS...` prints the launcher and the ranks among the processes and their descendants.
//! - `signal MARKER REQUEST` sends the stop signal once, and prints the outcome.
//! - `kill PROCESS...` kills the processes and their descendants.
//! - `members ATTEMPT PROCESS...` prints the attempt's marked processes, the given ones, and all their descendants.
//! - `paths PROCESS` prints the process's working folder, and then each file that its output reaches.

use std::io::{self, Write};
use std::path::Path;

use crate::protocol::{ATTEMPT_VARIABLE, ShimEvent, SignalRequest};
use crate::sys::procfs::{ProcessId, ProcessTable};
use crate::{job, roles};

pub fn run(command: &str, arguments: &[String]) -> io::Result<()> {
    let usage_error = || io::Error::other(format!("cannot understand `{command} {}`", arguments.join(" ")));
    let mut out = io::stdout();
    match (command, arguments) {
        ("survey", [folder, processes @ ..]) => {
            let table = ProcessTable::read();
            let members = table.with_descendants(&parse_processes(processes).ok_or_else(usage_error)?);
            // A container that trainctl did not launch has neither the folder nor a probe.
            let probe = job::read_probe(Path::new(folder)).unwrap_or_default();
            let survey = roles::survey(&table, &members, &probe);
            writeln!(out, "{}", ShimEvent::Surveyed(survey))
        }
        ("signal", [marker, request]) => {
            let request = SignalRequest::parse(request).ok_or_else(usage_error)?;
            writeln!(out, "{}", job::signal_once(&request, Path::new(marker)))
        }
        ("kill", processes) => {
            let roots = parse_processes(processes).ok_or_else(usage_error)?;
            job::kill(&ProcessTable::read().with_descendants(&roots))
        }
        ("members", [attempt_id, processes @ ..]) => {
            let table = ProcessTable::read();
            let mut roots = table.with_variable(ATTEMPT_VARIABLE, attempt_id);
            roots.extend(parse_processes(processes).ok_or_else(usage_error)?);
            table.with_descendants(&roots).iter().try_for_each(|process| writeln!(out, "{}", process.id))
        }
        ("paths", [process]) => {
            let table = ProcessTable::read();
            let family = table.with_descendants(&[ProcessId::parse(process).ok_or_else(usage_error)?]);
            let writer = family.first().ok_or_else(usage_error)?;
            let files = roles::output_files(&table, writer).into_iter().filter(|file| file.is_file());
            let mut paths = writer.link("cwd").into_iter().chain(files);
            paths.try_for_each(|path| writeln!(out, "{}", path.display()))
        }
        _ => Err(usage_error()),
    }
}

fn parse_processes(words: &[String]) -> Option<Vec<ProcessId>> {
    words.iter().map(|word| ProcessId::parse(word)).collect()
}
