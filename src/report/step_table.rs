//! Writes a run's logged steps as CSV, for `trainctl report --csv`. Unlike the other forms, it is not downsampled.

use std::io::{self, Write};

use super::history::{LoggedStep, RunHistory};
use super::step_time;
use crate::store::timeline::TimelineEntry;

/// Writes one row for each training loss and each validation loss, as it reads the logs.
pub fn write_csv(history: &mut RunHistory, out: &mut dyn Write) -> io::Result<()> {
    writeln!(out, "attempt,step,kept,loss,validation_loss,seconds_per_step,tokens_per_second")?;
    for (kept_through, attempt) in history.kept_through().into_iter().zip(&mut history.attempts) {
        let number = attempt.attempt.number;
        let mut written = Ok(());
        attempt.read_logs(|logged, marks| {
            if written.is_ok() {
                let is_kept = logged.step <= kept_through;
                written = writeln!(out, "{number},{},{is_kept},{}", logged.step, measurements(logged, marks));
            }
        });
        written?;
    }
    Ok(())
}

/// The last four cells of a row. A value that is not known leaves its cell empty.
fn measurements(logged: LoggedStep, marks: &[TimelineEntry]) -> String {
    let seconds = if logged.loss.is_some() { step_time::seconds_at(marks, logged.step) } else { None };
    let tokens_per_second = match (logged.tokens_per_step, seconds) {
        (Some(tokens), Some(seconds)) => Some((tokens as f64 / seconds).round()),
        _ => None,
    };
    let rounded_seconds = seconds.map(|seconds| (seconds * 1e6).round() / 1e6);
    let cells = [logged.loss, logged.validation_loss, rounded_seconds, tokens_per_second];
    cells.map(|cell| cell.map(|value| value.to_string()).unwrap_or_default()).join(",")
}
