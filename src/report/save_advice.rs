//! Works out how often a run should save, so as to lose the least time to saves and failures together.
//!
//! It uses Young's formula: the best interval is `sqrt(2 * time of a save * time between failures)`.

use std::fmt;
use std::time::Duration;

use serde::Serialize;

use crate::domain::save_interval;
use crate::text;

/// What the run has shown so far.
pub struct SaveStatistics {
    /// The number of steps that were trained, whether they were kept or not.
    pub steps: u64,
    /// The time that those steps took.
    pub training_seconds: f64,
    /// The time of the steps, the saves and the evaluations.
    pub running_seconds: f64,
    pub failures: u32,
    /// The step of each checkpoint, in the order of saving.
    pub saved_steps: Vec<u64>,
    /// How long each save took.
    pub save_seconds: Vec<f64>,
}

/// The best interval between saves, and the figures that it rests on.
#[derive(Debug, Serialize)]
pub struct SaveAdvice {
    /// The median time of a save.
    pub save_seconds: f64,
    pub failures: u32,
    /// For a run with no failure, this is its running time so far.
    pub seconds_between_failures: f64,
    /// The best interval.
    pub interval_seconds: f64,
    /// The best interval, in steps.
    pub interval_steps: u64,
    /// The median interval at which the run has saved.
    pub current_interval_steps: u64,
}

impl SaveAdvice {
    /// Returns `None` until the run has trained, and has saved at least twice.
    pub fn of(statistics: SaveStatistics) -> Option<Self> {
        let SaveStatistics { steps, training_seconds, running_seconds, failures, saved_steps, mut save_seconds } =
            statistics;
        if steps == 0 || training_seconds <= 0.0 {
            return None;
        }
        let mut intervals: Vec<u64> = saved_steps.windows(2).filter_map(|pair| pair[1].checked_sub(pair[0])).collect();
        intervals.sort_unstable();
        let current_interval_steps = *intervals.get(intervals.len() / 2)?;
        // The mean would be too high, since an attempt's last save includes the time that the job takes to exit.
        save_seconds.sort_by(f64::total_cmp);
        let save_seconds = save_seconds[save_seconds.len().checked_sub(1)? / 2];

        let seconds_between_failures = running_seconds / f64::from(failures.max(1));
        let interval_seconds = save_interval::best_seconds(save_seconds, seconds_between_failures);
        #[expect(clippy::cast_possible_truncation, clippy::cast_sign_loss, reason = "positive, and it saturates")]
        let interval_steps = (interval_seconds * steps as f64 / training_seconds).round().max(1.0) as u64;
        Some(Self {
            save_seconds,
            failures,
            seconds_between_failures,
            interval_seconds,
            interval_steps,
            current_interval_steps,
        })
    }
}

impl fmt::Display for SaveAdvice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let duration = |seconds| text::format_duration(Duration::try_from_secs_f64(seconds).unwrap_or_default());
        let between = duration(self.seconds_between_failures);
        let failures = match self.failures {
            0 => format!("the job has run for {between} without a failure"),
            1 => format!("the job has failed once in {between}"),
            count => format!("the job has failed {count} times, once every {between}"),
        };
        // With no failure yet, the time between failures is only a lower bound, and so is the interval.
        let bound = if self.failures == 0 { " or more" } else { "" };
        write!(
            f,
            "A save takes {}, and {failures}. Saving every {}{bound} ({}) would lose the least time; \
             the current interval in steps is about {}.",
            duration(self.save_seconds),
            text::pluralize(self.interval_steps, "step"),
            duration(self.interval_seconds),
            self.current_interval_steps
        )
    }
}
