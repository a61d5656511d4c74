//! Prints results to stdout, and notes and warnings to stderr.
//!
//! Text may come from a job, so control codes are replaced before it is printed. A reader that has closed its pipe, as
//! `head` does, is not an error.

use std::fmt::Display;
use std::io::{self, ErrorKind, Write};
use std::process::ExitCode;

use anstyle::{AnsiColor, Style};
use anyhow::{Context, Result};
use jiff::Timestamp;
use jiff::tz::TimeZone;
use serde::Serialize;

use crate::{error, text};

/// The `--json` option of a command that reports a result.
#[derive(clap::Args, Default)]
pub struct Format {
    /// Print the result as JSON
    #[arg(long)]
    pub json: bool,
}

impl Format {
    /// Prints `result` as JSON or as text, whichever the user asked for.
    pub fn print<T: Serialize + Display>(&self, result: &T) -> Result<()> {
        if self.json { json(result) } else { print(result) }
    }
}

/// Prints a result to stdout, followed by a newline.
pub fn print(result: impl Display) -> Result<()> {
    written(writeln!(io::stdout(), "{}", text::printable(&result.to_string())))
}

/// How much attention a line deserves, which decides its colour.
#[derive(Clone, Copy, PartialEq)]
pub enum Tone {
    Plain,
    Faint,
    Good,
    Caution,
    Bad,
}

impl Tone {
    fn ansi_style(self) -> Style {
        match self {
            Self::Plain => Style::new(),
            Self::Faint => Style::new().dimmed(),
            Self::Good => AnsiColor::Green.on_default().bold(),
            Self::Caution => AnsiColor::Yellow.on_default(),
            Self::Bad => AnsiColor::Red.on_default(),
        }
    }
}

/// Prints lines to stdout. They are coloured on a terminal, unless `NO_COLOR` is set.
pub fn print_coloured(lines: &[(String, Tone)]) -> Result<()> {
    let mut out = anstream::stdout().lock();
    written(lines.iter().try_for_each(|(line, tone)| {
        let style = tone.ansi_style();
        writeln!(out, "{style}{}{style:#}", text::printable(line))
    }))
}

/// Prints a result to stdout as indented JSON.
pub fn json(result: &impl Serialize) -> Result<()> {
    written(writeln!(io::stdout(), "{}", serde_json::to_string_pretty(result)?))
}

/// Converts the result of a write to stdout, and treats a closed pipe as success.
pub fn written(result: io::Result<()>) -> Result<()> {
    match result {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
        other => other.context("cannot write the output"),
    }
}

/// Prints a line to stderr.
pub fn note(message: impl Display) {
    let _ = writeln!(io::stderr(), "{}", text::printable(&message.to_string()));
}

/// Prints a line to stderr, after `warning:`.
pub fn warn(message: impl Display) {
    note(format_args!("warning: {message}"));
}

/// Prints the error that ended a command, and returns the exit status for it.
pub fn report_error(error: &anyhow::Error) -> u8 {
    note(format_args!("error: {error:#}"));
    error::exit_status(error)
}

/// Exit status 0 or 1, for a command whose printed result already says what went wrong.
pub fn exit_code(succeeded: bool) -> ExitCode {
    if succeeded { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

/// Prints a table that is laid out by [`tabulate`].
pub fn table<const N: usize>(headings: [&str; N], rows: impl Iterator<Item = [String; N]>) -> Result<()> {
    print(tabulate(headings, rows))
}

/// Lays out rows in columns. A column whose heading begins with `>` is aligned to the right, and the `>` is not shown.
/// The last column is never padded.
pub fn tabulate<const N: usize>(headings: [&str; N], rows: impl Iterator<Item = [String; N]>) -> String {
    let heading_row = headings.map(|heading| heading.trim_start_matches('>').to_owned());
    let rows: Vec<[String; N]> = std::iter::once(heading_row).chain(rows).collect();
    let widths: [usize; N] = std::array::from_fn(|column| rows.iter().map(|row| row[column].len()).max().unwrap_or(0));
    let mut lines = Vec::new();
    for row in &rows {
        let mut cells = Vec::new();
        for (column, cell) in row.iter().enumerate() {
            let width = widths[column];
            cells.push(if column == N - 1 {
                cell.replace('\n', " ")
            } else if headings[column].starts_with('>') {
                format!("{cell:>width$}")
            } else {
                format!("{cell:width$}")
            });
        }
        lines.push(cells.join("  ").trim_end().to_owned());
    }
    lines.join("\n")
}

/// Formats a time in the system's time zone, as in `2027-01-04 08:00:00`.
pub fn local_time(at: Timestamp) -> String {
    at.to_zoned_datetime(TimeZone::system()).strftime("%F %T").to_string()
}

/// Whether log lines begin with the time. That is wanted in the supervisor's log, but not in a command's output.
pub enum LogStyle {
    Timestamped,
    Plain,
}

/// Sends the process's `tracing` events to stderr.
pub fn log_to_stderr(style: LogStyle) {
    let logger = tracing_subscriber::fmt()
        .with_writer(io::stderr)
        .with_target(false)
        .with_level(false)
        .log_internal_errors(false);
    match style {
        LogStyle::Timestamped => logger.init(),
        LogStyle::Plain => logger.without_time().init(),
    }
}
