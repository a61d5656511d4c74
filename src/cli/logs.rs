//! `trainctl logs`, which prints the job's output, and the end of the log that other commands print after a failure.

use std::io::{self, IsTerminal, Read, Seek, SeekFrom, Write};
use std::time::Duration;

use anyhow::{Result, bail};
use bytesize::ByteSize;

use super::output;
use super::project::{Project, Selection};
use crate::control::RunView;
use crate::domain::run::Attempt;
use crate::error::ExitError;
use crate::job::compression::{self, Scope};
use crate::shim::log;
use crate::shim::log_file::LogFile;
use crate::store::{self, Snapshot, Store};
use crate::sys::process;
use crate::sys::reading;
use crate::text;

/// The most that is read from a log at once.
const CHUNK_BYTES: usize = 1 << 20;
const FOLLOW_INTERVAL: Duration = Duration::from_millis(200);
/// How much of the log is shown after a failure.
const FAILURE_LINES: usize = 40;
const FAILURE_BYTES: u64 = 16 * 1024;

#[derive(clap::Args)]
pub struct Args {
    /// Keep printing new output until the run ends, also across restarts
    #[arg(short, long)]
    follow: bool,
    /// Print only the last N lines of the latest attempt, or of the one that `--attempt` names [default: all lines]
    #[arg(short = 'n', long, visible_alias = "tail", value_name = "N")]
    lines: Option<usize>,
    /// Print only the attempt with this number [default: all attempts]
    #[arg(long, value_name = "N")]
    attempt: Option<u32>,
    /// Print only the node with this name or node rank [default: all nodes]
    #[arg(long)]
    node: Option<String>,
    /// Compress the logs of all attempts that have ended, including the latest, instead of printing them
    #[arg(long, conflicts_with_all = ["follow", "lines", "attempt", "node"])]
    pub compress: bool,
}

/// One node's log, open at the position up to which it has been read.
struct NodeLog {
    file: LogFile,
    /// The node's name, which is put before each line. `None` if only one node is shown.
    prefix: Option<String>,
    /// What has been read but not printed, because its line is not complete yet.
    pending: Vec<u8>,
}

/// What to do with a last line that has no newline.
#[derive(Clone, Copy, PartialEq)]
enum PartialLine {
    /// More may be written, and another node's line must not land in the middle of this one.
    HoldBack,
    Print,
}

pub fn run(selection: &Selection, args: &Args) -> Result<()> {
    let (store, _) = Project::find(selection)?.current()?;
    let mut attempts = choose_attempts(&store, args)?;
    if args.compress {
        return compress(&store);
    }
    if let Some(node) = &args.node
        && !attempts.iter().any(|attempt| has_node(&store, attempt, node))
    {
        bail!(ExitError::Usage(format!("the run has had no node {node}; `trainctl status` lists its nodes")));
    }

    let mut logs = Vec::new();
    for attempt in &attempts {
        if attempts.len() > 1 {
            print_heading(attempt);
        }
        logs = open_logs(&store, attempt, args.lines, args.node.as_deref())?;
        let partial_line = if args.follow && !attempt.is_closed() { PartialLine::HoldBack } else { PartialLine::Print };
        if let Err(error) = copy_to_stdout(&mut logs, partial_line) {
            return output::written(Err(error));
        }
    }
    if args.follow
        && let Some(latest) = attempts.pop()
    {
        return follow(&store, latest, logs, args);
    }
    Ok(())
}

fn compress(store: &Store) -> Result<()> {
    store.open_for_writing()?;
    let done = compression::compress_logs(store, Scope::AllClosed)?;
    if done.logs == 0 {
        return output::print("There is no log to compress. Small logs and those of a running job are left alone.");
    }
    let logs = text::pluralize(done.logs, "log");
    output::print(format_args!("Compressed {logs} from {} to {}.", ByteSize(done.before), ByteSize(done.after)))
}

/// The attempts to print, oldest first.
fn choose_attempts(store: &Store, args: &Args) -> Result<Vec<Attempt>> {
    let mut attempts = store::read_attempts(store)?;
    // The attempts of earlier runs are left out.
    attempts.drain(..attempts.iter().rposition(|attempt| attempt.number == 1).unwrap_or(0));
    let Some(latest) = attempts.last().map(|attempt| attempt.number) else {
        bail!(ExitError::WrongState("the run has no log yet; `trainctl start` launches it".to_owned()));
    };
    if args.attempt.is_some() || args.lines.is_some() {
        let wanted = args.attempt.unwrap_or(latest);
        attempts.retain(|attempt| attempt.number == wanted);
        if attempts.is_empty() {
            bail!(ExitError::Usage(format!("there is no attempt {wanted}; the latest is {latest}")));
        }
    }
    Ok(attempts)
}

/// Prints new output until the run ends, and moves on to each new attempt.
fn follow(store: &Store, mut attempt: Attempt, mut logs: Vec<NodeLog>, args: &Args) -> Result<()> {
    let mut last_warning = None;
    loop {
        // The state is read before the logs, so that the logs of an attempt that has ended are complete.
        let Some(view) = RunView::read_if_available(store)? else {
            std::thread::sleep(FOLLOW_INTERVAL);
            continue;
        };
        if let Some(why) = view.run.open_attempt().and_then(|attempt| attempt.no_handler.as_ref())
            && last_warning.as_ref() != Some(why)
        {
            output::note(format_args!("trainctl: warning: {why}"));
            last_warning = Some(why.clone());
        }
        if logs.is_empty() {
            logs = open_logs(store, &attempt, None, args.node.as_deref())?;
        }
        let is_running = view.run.open_attempt().is_some_and(|open| open.id() == attempt.id());
        let partial_line = if is_running { PartialLine::HoldBack } else { PartialLine::Print };
        if let Err(error) = copy_to_stdout(&mut logs, partial_line) {
            return output::written(Err(error));
        }
        match view.run.attempt.as_ref().filter(|latest| latest.id() != attempt.id()) {
            Some(next) if args.attempt.is_none() => {
                print_heading(next);
                attempt = next.clone();
                logs.clear();
            }
            None if view.phase().is_active() => std::thread::sleep(FOLLOW_INTERVAL),
            _ => return Ok(()),
        }
    }
}

fn print_heading(attempt: &Attempt) {
    output::note(format_args!("--- attempt {} ---", attempt.number));
}

/// The attempt's nodes in node rank order.
fn node_names(store: &Store, attempt: &Attempt) -> impl Iterator<Item = String> {
    (0..attempt.spec.nodes.len()).map(|node| store.node_name(attempt, node))
}

fn has_node(store: &Store, attempt: &Attempt, wanted: &str) -> bool {
    node_names(store, attempt).enumerate().any(|(index, name)| names_node(wanted, index, &name))
}

/// Whether `wanted` is the node's name or its node rank.
fn names_node(wanted: &str, index: usize, name: &str) -> bool {
    wanted == name || wanted.parse() == Ok(index)
}

/// Opens the attempt's logs, positioned at their start or before their `last_lines`.
fn open_logs(
    store: &Store,
    attempt: &Attempt,
    last_lines: Option<usize>,
    only_node: Option<&str>,
) -> Result<Vec<NodeLog>> {
    let paths = store.log_paths(&Snapshot::load(store, &attempt.spec.snapshot)?, attempt);
    let shows_several = paths.len() > 1 && only_node.is_none();
    // While a launch is under way or waits in a queue, some nodes have no log or no name yet.
    if shows_several
        && attempt.is_live()
        && !(0..paths.len()).all(|index| store.node_folder(&attempt.id(), index).is_claimed() == Ok(true))
    {
        return Ok(Vec::new());
    }
    process::with_many_open_files(|| {
        let mut logs = Vec::new();
        for (index, (path, name)) in paths.iter().zip(node_names(store, attempt)).enumerate() {
            if only_node.is_some_and(|wanted| !names_node(wanted, index, &name)) {
                continue;
            }
            // An attempt that never started has no log.
            let Some(mut file) = reading::read_with(path, LogFile::open).known()? else { continue };
            let start = match last_lines {
                Some(count) => log::start_of_last_lines(&mut file, count)?,
                None => 0,
            };
            file.seek(SeekFrom::Start(start))?;
            logs.push(NodeLog { file, prefix: shows_several.then_some(name), pending: Vec::new() });
        }
        Ok(logs)
    })
}

/// Prints what is new in the logs. A pipe gets the bytes as they are, and a terminal gets text that cannot act on it.
fn copy_to_stdout(logs: &mut [NodeLog], partial_line: PartialLine) -> io::Result<()> {
    let mut out = io::stdout().lock();
    let is_terminal = out.is_terminal();
    for log in logs {
        if !is_terminal && log.prefix.is_none() {
            log.file.copy_to(&mut out)?;
            continue;
        }
        while let Some(chunk) = log.next_chunk(partial_line)? {
            out.write_all(&if is_terminal { for_terminal(&chunk).into_bytes() } else { chunk })?;
        }
    }
    out.flush()
}

impl NodeLog {
    /// Reads the next bytes to print, with the node's name before each line. `None` if there is nothing to print yet.
    fn next_chunk(&mut self, partial_line: PartialLine) -> io::Result<Option<Vec<u8>>> {
        let read = Read::by_ref(&mut self.file).take(CHUNK_BYTES as u64).read_to_end(&mut self.pending)?;
        let Some(node) = &self.prefix else { return Ok((read > 0).then(|| std::mem::take(&mut self.pending))) };
        let ready = match memchr::memrchr(b'\n', &self.pending) {
            Some(newline) => newline + 1,
            None if partial_line == PartialLine::Print || self.pending.len() >= CHUNK_BYTES => self.pending.len(),
            None => 0,
        };
        if ready == 0 {
            return Ok(None);
        }
        let prefix = format!("[{node}] ");
        let mut chunk = Vec::new();
        for line in self.pending[..ready].split_inclusive(|byte| *byte == b'\n') {
            chunk.extend_from_slice(prefix.as_bytes());
            chunk.extend_from_slice(line.strip_suffix(b"\n").unwrap_or(line));
            chunk.push(b'\n');
        }
        self.pending.drain(..ready);
        Ok(Some(chunk))
    }
}

/// Removes colours and replaces other control codes. Carriage returns stay, so that progress bars still work.
fn for_terminal(bytes: &[u8]) -> String {
    let text = String::from_utf8_lossy(bytes);
    text::without_colours(&text).split('\r').map(text::printable).collect::<Vec<_>>().join("\r")
}

/// Prints the end of the latest attempt's log on stderr, from the node that failed or else from the first node.
pub fn show_last_lines(store: &Store) {
    let Some(attempt) = RunView::of(store).ok().and_then(|view| view.run.attempt) else { return };
    let node = attempt.exit().and_then(|exit| exit.node.as_deref()).unwrap_or("0");
    for log in open_logs(store, &attempt, Some(FAILURE_LINES), Some(node)).unwrap_or_default() {
        let mut end = Vec::new();
        if log.file.take(FAILURE_BYTES).read_to_end(&mut end).is_ok_and(|length| length > 0) {
            output::note(format_args!("The end of the log:\n{}", for_terminal(&end).replace('\r', "\n").trim_end()));
        }
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_terminal_gets_no_control_codes() {
        assert_eq!(super::for_terminal(b"\x1b[38;2;1mloss\x1b[0m 3\x1b]0;title\x07\xff\r\n"), "loss 3\u{fffd}\r\n");
    }
}
