//! `trainctl logs`

use std::fs::File;
use std::io::{self, IsTerminal, Read, Seek, SeekFrom, Write};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, bail};

use super::output;
use super::project::{Project, Selection};
use crate::control::View;
use crate::domain::run::{Attempt, Run};
use crate::error::Refusal;
use crate::shim::log;
use crate::store::{self, Snapshot, Store};
use crate::sys::process;
use crate::text;

const PIECE: usize = 1 << 20;
const FOLLOW_INTERVAL: Duration = Duration::from_millis(200);

#[derive(clap::Args)]
pub struct Args {
    /// Go on printing until the run ends
    #[arg(short, long)]
    follow: bool,
    /// Only the last N lines of the latest attempt
    #[arg(short = 'n', long, visible_alias = "tail", value_name = "N")]
    lines: Option<usize>,
    /// Only this attempt [default: all, in order]
    #[arg(long, value_name = "N")]
    attempt: Option<u32>,
    /// Only this node's, by its name or its node rank [default: all, each line behind its node's name]
    #[arg(long)]
    node: Option<String>,
}

struct Log {
    file: File,
    /// Where there are several.
    node: Option<String>,
    /// Of a line that is still being written.
    pending: Vec<u8>,
}

pub fn run(selection: &Selection, args: &Args) -> Result<()> {
    let (store, _) = Project::find(selection)?.current()?;
    let mut attempts = attempts(&store)?;
    let Some(latest) = attempts.last().map(|attempt| attempt.number) else {
        bail!(Refusal::WrongState("the run has no log yet; `trainctl start` launches it".to_owned()));
    };
    if let Some(wanted) = args.attempt.or(args.lines.map(|_| latest)) {
        attempts.retain(|attempt| attempt.number == wanted);
        if attempts.is_empty() {
            bail!(Refusal::Usage(format!("there is no attempt {wanted}; the latest is {latest}")));
        }
    }

    if let Some(node) = args.node.as_deref().filter(|node| {
        !attempts
            .iter()
            .any(|attempt| names(&store, attempt).enumerate().any(|(index, name)| is_meant(node, index, &name)))
    }) {
        bail!(Refusal::Usage(format!("the run has had no node {node}; `trainctl status` lists its nodes")));
    }
    let mut open = Vec::new();
    for attempt in &attempts {
        if attempts.len() > 1 {
            output::note(format_args!("--- attempt {} ---", attempt.number));
        }
        open = open_logs(&store, attempt, args.lines, args.node.as_deref())?;
        if let Err(error) = copy(&mut open, !args.follow || attempt.is_closed()) {
            return output::written(Err(error));
        }
    }
    match attempts.pop().filter(|_| args.follow) {
        Some(attempt) => follow(&store, attempt, open, args),
        None => Ok(()),
    }
}

fn follow(store: &Store, mut attempt: Attempt, mut open: Vec<Log>, args: &Args) -> Result<()> {
    let mut warned = None;
    loop {
        // The state first, so that what is copied after it includes the last line.
        let Some(view) = View::of_unless_away(store)? else {
            std::thread::sleep(FOLLOW_INTERVAL);
            continue;
        };
        let no_handler = view.run.open_attempt().and_then(|attempt| attempt.no_handler.clone());
        if let Some(why) = no_handler.filter(|why| warned.as_ref() != Some(why)) {
            output::note(format_args!("trainctl: warning: {}", warned.insert(why)));
        }
        if open.is_empty() {
            open = open_logs(store, &attempt, None, args.node.as_deref())?;
        }
        let is_over = view.run.open_attempt().is_none_or(|open| open.id() != attempt.id());
        if let Err(error) = copy(&mut open, is_over) {
            return output::written(Err(error));
        }
        match view.run.attempt.as_ref().filter(|latest| latest.id() != attempt.id()) {
            Some(next) if args.attempt.is_none() => {
                output::note(format_args!("--- attempt {} ---", next.number));
                (attempt, open) = (next.clone(), Vec::new());
            }
            None if view.phase().is_active() => std::thread::sleep(FOLLOW_INTERVAL),
            _ => return Ok(()),
        }
    }
}

/// Those of the latest run, oldest first.
fn attempts(store: &Store) -> Result<Vec<Attempt>> {
    let (mut run, mut attempts) = (Run::default(), Vec::<Attempt>::new());
    store::read_journal(store, 0, |entry| {
        run.apply(&entry);
        let is_news = |attempt: &&Attempt| {
            attempts.last().is_none_or(|last| {
                (last.id(), last.exit(), last.is_closed()) != (attempt.id(), attempt.exit(), attempt.is_closed())
            })
        };
        if let Some(attempt) = run.attempt.as_ref().filter(is_news) {
            attempts.retain(|earlier| earlier.number < attempt.number);
            attempts.push(attempt.clone());
        }
    })?;
    Ok(attempts)
}

fn names(store: &Store, attempt: &Attempt) -> impl Iterator<Item = String> {
    let name = |(index, listed): (usize, &String)| {
        store.node_folder(&attempt.id(), index).host().ok().flatten().unwrap_or(listed.clone())
    };
    attempt.spec.nodes.iter().enumerate().map(name)
}

fn is_meant(wanted: &str, index: usize, name: &str) -> bool {
    wanted == name || wanted.parse() == Ok(index)
}

fn open_logs(store: &Store, attempt: &Attempt, last_lines: Option<usize>, only: Option<&str>) -> Result<Vec<Log>> {
    let paths: Vec<PathBuf> = store.log_paths(&Snapshot::load(store, &attempt.spec.snapshot)?, attempt);
    let are_several = paths.len() > 1 && only.is_none();
    // While a launch is under way, or waits in a queue, some logs or names are yet to come.
    if are_several
        && attempt.is_live()
        && !(0..paths.len()).all(|index| store.node_folder(&attempt.id(), index).is_claimed() == Ok(true))
    {
        return Ok(Vec::new());
    }
    let logs = paths.iter().zip(names(store, attempt)).enumerate();
    let logs = logs.filter(|(index, (_, name))| only.is_none_or(|wanted| is_meant(wanted, *index, name)));
    // An attempt that never started has none.
    let files = logs.filter_map(|(_, (path, name))| Some((File::open(path).ok()?, name)));
    let position = |(mut file, name): (File, String)| {
        file.seek(SeekFrom::Start(last_lines.map_or(Ok(0), |count| log::start_of_last_lines(&file, count))?))?;
        Ok(Log { file, node: are_several.then_some(name), pending: Vec::new() })
    };
    process::with_many_open_files(|| files.map(position).collect())
}

/// A pipe gets the bytes as they are. A terminal gets text that cannot act on it.
fn copy(logs: &mut [Log], is_the_last_time: bool) -> io::Result<()> {
    let mut out = io::stdout().lock();
    for log in logs {
        if !out.is_terminal() && log.node.is_none() {
            io::copy(&mut log.file, &mut out)?;
            continue;
        }
        while let Some(piece) = log.next_piece(is_the_last_time)? {
            out.write_all(&if out.is_terminal() { for_terminal(&piece).into_bytes() } else { piece })?;
        }
    }
    out.flush()
}

impl Log {
    fn next_piece(&mut self, is_the_last_time: bool) -> io::Result<Option<Vec<u8>>> {
        let read = Read::by_ref(&mut self.file).take(PIECE as u64).read_to_end(&mut self.pending)?;
        let Some(node) = &self.node else { return Ok((read > 0).then(|| std::mem::take(&mut self.pending))) };
        let whole = match memchr::memrchr(b'\n', &self.pending) {
            Some(newline) => newline + 1,
            None if is_the_last_time || self.pending.len() >= PIECE => self.pending.len(),
            None => 0,
        };
        let lines: Vec<u8> = self.pending.drain(..whole).collect();
        let prefix = format!("[{node}] ");
        let named = |line: &[u8]| [prefix.as_bytes(), line.strip_suffix(b"\n").unwrap_or(line), b"\n"].concat();
        Ok((whole > 0).then(|| lines.split_inclusive(|byte| *byte == b'\n').flat_map(named).collect()))
    }
}

fn for_terminal(bytes: &[u8]) -> String {
    let text = String::from_utf8_lossy(bytes);
    text::without_colours(&text).split('\r').map(text::printable).collect::<Vec<_>>().join("\r")
}

/// For a command that reports a failed run.
pub fn show_last_lines(store: &Store) {
    let latest = View::of(store).ok().and_then(|view| view.run.attempt);
    let open = |attempt: Attempt| {
        let at_fault = attempt.exit().and_then(|exit| exit.node.as_deref());
        open_logs(store, &attempt, Some(40), at_fault.or(Some("0"))).ok()
    };
    for log in latest.and_then(open).unwrap_or_default() {
        let mut end = Vec::new();
        if log.file.take(16 * 1024).read_to_end(&mut end).is_ok_and(|length| length > 0) {
            output::note(format_args!("The end of the log:\n{}", for_terminal(&end).replace('\r', "\n").trim_end()));
        }
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_terminal_gets_no_control_codes() {
        assert_eq!(
            super::for_terminal(b"\x1b[38;2;1mloss\x1b[0m 3\x1b]0;title\x07\xff\r\n"),
            "loss 3]0;title\u{fffd}\u{fffd}\r\n"
        );
    }
}
