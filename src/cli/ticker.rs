//! Shows the progress of a long wait on stderr.

use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressDrawTarget, ProgressFinish, ProgressStyle};

use super::output;
use crate::ops::ProgressLine;
use crate::text;

const TERMINAL_INTERVAL: Duration = Duration::from_millis(100);
const PLAIN_INTERVAL: Duration = Duration::from_secs(10);

/// A line of progress. On a terminal it is redrawn in place, and disappears when it is dropped. Elsewhere, such as in a
/// log file, a plain line is printed every ten seconds.
pub struct Ticker {
    can_redraw: bool,
    /// The line that is on the terminal now.
    bar: Option<ProgressBar>,
    next_update: Instant,
}

impl Ticker {
    pub fn new() -> Self {
        Self { can_redraw: !ProgressDrawTarget::stderr().is_hidden(), bar: None, next_update: Instant::now() }
    }
}

impl ProgressLine for Ticker {
    fn show(&mut self, line: &str) {
        if Instant::now() < self.next_update {
            return;
        }
        if self.can_redraw {
            self.next_update = Instant::now() + TERMINAL_INTERVAL;
            // The text may come from a job, and indicatif would pass its control codes on to the terminal.
            let message = text::printable(line).replace('\n', " ");
            self.bar.get_or_insert_with(new_bar).set_message(message);
        } else {
            self.next_update = Instant::now() + PLAIN_INTERVAL;
            output::note(line);
        }
    }

    fn clear(&mut self) {
        if let Some(bar) = self.bar.take() {
            bar.finish_and_clear();
        }
    }
}

/// A bar that shows only its message, cut to the terminal's width.
fn new_bar() -> ProgressBar {
    let style = ProgressStyle::with_template("{wide_msg}").expect("the template is valid");
    ProgressBar::no_length().with_style(style).with_finish(ProgressFinish::AndClear)
}
