//! Results go to stdout and progress to stderr. Neither fails when its reader has gone away.

use std::fmt::Display;
use std::io::{self, ErrorKind, IsTerminal, Write};
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use anstyle::{AnsiColor, Style};
use anyhow::{Context, Result};
use jiff::Timestamp;
use jiff::tz::TimeZone;
use serde::Serialize;

use crate::text;

#[derive(clap::Args, Default)]
pub struct Format {
    /// Print JSON
    #[arg(long)]
    pub json: bool,
}

impl Format {
    pub fn print<T: Serialize + Display>(&self, result: &T) -> Result<()> {
        if self.json { json(result) } else { print(result) }
    }
}

pub fn print(result: impl Display) -> Result<()> {
    written(writeln!(io::stdout(), "{}", text::printable(&result.to_string())))
}

#[derive(Clone, Copy, PartialEq)]
pub enum Tone {
    Plain,
    Faint,
    Good,
    Caution,
    Bad,
}

/// In colour on a terminal, unless `NO_COLOR` is set.
pub fn print_in_tones(mut lines: impl Iterator<Item = (String, Tone)>) -> Result<()> {
    let mut out = anstream::stdout().lock();
    written(lines.try_for_each(|(line, tone)| {
        let style = match tone {
            Tone::Plain => Style::new(),
            Tone::Faint => Style::new().dimmed(),
            Tone::Good => AnsiColor::Green.on_default().bold(),
            Tone::Caution => AnsiColor::Yellow.on_default(),
            Tone::Bad => AnsiColor::Red.on_default(),
        };
        writeln!(out, "{style}{}{style:#}", text::printable(&line))
    }))
}

pub fn json(result: &impl Serialize) -> Result<()> {
    written(writeln!(io::stdout(), "{}", serde_json::to_string_pretty(result)?))
}

/// `| head` closing the pipe is no error.
pub fn written(result: io::Result<()>) -> Result<()> {
    match result {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
        other => other.context("cannot write the output"),
    }
}

pub fn note(message: impl Display) {
    let _ = writeln!(io::stderr(), "{}", text::printable(&message.to_string()));
}

pub fn warn(message: impl Display) {
    note(format_args!("warning: {message}"));
}

pub fn table<const N: usize>(headings: [&str; N], rows: impl Iterator<Item = [String; N]>) -> Result<()> {
    print(tabulate(headings, rows))
}

/// A heading that begins with `>` is aligned to the right, with its column.
pub fn tabulate<const N: usize>(headings: [&str; N], rows: impl Iterator<Item = [String; N]>) -> String {
    let rows: Vec<[String; N]> =
        std::iter::once(headings.map(|heading| heading.trim_start_matches('>').to_owned())).chain(rows).collect();
    let widths: [usize; N] = std::array::from_fn(|column| rows.iter().map(|row| row[column].len()).max().unwrap_or(0));
    let line = |row: &[String; N]| {
        let cells = row.iter().zip(widths).zip(headings).enumerate().map(|(column, ((cell, width), heading))| {
            match heading.starts_with('>') {
                _ if column == N - 1 => cell.replace('\n', " "),
                true => format!("{cell:>width$}"),
                false => format!("{cell:width$}"),
            }
        });
        cells.collect::<Vec<_>>().join("  ").trim_end().to_owned()
    };
    rows.iter().map(line).collect::<Vec<_>>().join("\n")
}

pub fn local_time(at: Timestamp) -> String {
    // `TimeZone::system` lists every zone on the disk, which `status` is too quick to afford.
    static ZONE: LazyLock<TimeZone> = LazyLock::new(|| {
        let own = std::env::var_os("TZ").is_none().then(|| std::fs::read("/etc/localtime").ok()).flatten();
        own.and_then(|rules| TimeZone::tzif("Local", &rules).ok()).unwrap_or_else(TimeZone::system)
    });
    at.to_zoned_datetime(ZONE.clone()).strftime("%F %T").to_string()
}

pub fn log_to_stderr(with_time: bool) {
    let logger = tracing_subscriber::fmt()
        .with_writer(io::stderr)
        .with_target(false)
        .with_level(false)
        .log_internal_errors(false);
    if with_time { logger.init() } else { logger.without_time().init() }
}

/// A line of progress: rewritten in place on a terminal, and repeated now and then elsewhere.
pub struct Ticker {
    on_terminal: bool,
    shown: bool,
    next: Instant,
}

impl Ticker {
    pub fn new() -> Self {
        Self { on_terminal: io::stderr().is_terminal(), shown: false, next: Instant::now() }
    }

    pub fn show(&mut self, line: impl Display) {
        if Instant::now() < self.next {
            return;
        }
        self.next =
            Instant::now() + if self.on_terminal { Duration::from_millis(100) } else { Duration::from_secs(10) };
        if self.on_terminal {
            // With wrapping off, so that a narrow terminal still has only one line to rewrite.
            let _ = write!(io::stderr(), "\r\x1b[?7l{}\x1b[K\x1b[?7h", text::printable(&line.to_string()));
            self.shown = true;
        } else {
            note(line);
        }
    }

    pub fn clear(&mut self) {
        if std::mem::take(&mut self.shown) {
            let _ = write!(io::stderr(), "\r\x1b[K");
        }
    }
}

impl Drop for Ticker {
    fn drop(&mut self) {
        self.clear();
    }
}
