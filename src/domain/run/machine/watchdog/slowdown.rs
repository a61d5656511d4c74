//! Detects that steps have become slower, and have stayed so.
//!
//! The step time is averaged over windows of a tenth of `watchdog.floor` (a minute by default), or of one logged step
//! if that is longer. A slowdown is ten windows in a row that are over 1.5 times the median of the normal windows.

use std::collections::VecDeque;
use std::time::Duration;

use crate::domain::loss_watch::median;

/// This many slow windows in a row make a slowdown, and this many normal ones in a row end it.
const WINDOWS_IN_A_SLOWDOWN: usize = 10;
/// The usual step time is unknown until there have been this many normal windows.
const MIN_NORMAL_WINDOWS: usize = 5;
const MAX_NORMAL_WINDOWS: usize = 100;
const SLOW_FACTOR: f64 = 1.5;

/// The recent step times of one attempt, at one global batch size.
#[derive(Debug, Default)]
pub struct SlowdownDetector {
    /// The last step that was seen, and when. A save or an evaluation clears it, so that their time is not counted.
    last_step: Option<(u64, Duration)>,
    batch: Option<u64>,
    window_steps: u64,
    window_time: Duration,
    /// The seconds per step in the latest normal windows.
    normal: VecDeque<f64>,
    /// The seconds per step in the current series of slow windows. Once full, it stays so until the slowdown ends.
    slow: Vec<f64>,
    normal_windows_in_a_row: usize,
}

impl SlowdownDetector {
    /// Leaves the time until the next step out of the measurement.
    pub fn interrupt(&mut self) {
        self.last_step = None;
    }

    /// Call this when the step has changed. Once for each slowdown, it returns the usual and the new seconds per step.
    pub fn observe_step(
        &mut self,
        step: u64,
        batch: Option<u64>,
        now: Duration,
        floor: Duration,
    ) -> Option<(f64, f64)> {
        // Step times at different batch sizes cannot be compared.
        if batch != self.batch {
            *self = Self { batch, ..Self::default() };
        }
        let (previous_step, previous_time) = self.last_step.replace((step, now))?;
        if step <= previous_step {
            return None;
        }
        self.window_steps = self.window_steps.saturating_add(step - previous_step);
        self.window_time += now - previous_time;
        if self.window_time < floor / 10 {
            return None;
        }
        let step_time = self.window_time.as_secs_f64() / self.window_steps as f64;
        self.window_steps = 0;
        self.window_time = Duration::ZERO;

        match self.usual_step_time() {
            Some(usual) if step_time > SLOW_FACTOR * usual => self.add_slow_window(step_time).map(|slow| (usual, slow)),
            _ => {
                self.add_normal_window(step_time);
                None
            }
        }
    }

    fn usual_step_time(&self) -> Option<f64> {
        if self.normal.len() < MIN_NORMAL_WINDOWS { None } else { median(self.normal.iter().copied()) }
    }

    fn is_in_a_slowdown(&self) -> bool {
        self.slow.len() >= WINDOWS_IN_A_SLOWDOWN
    }

    fn add_normal_window(&mut self, step_time: f64) {
        self.normal.push_back(step_time);
        if self.normal.len() > MAX_NORMAL_WINDOWS {
            self.normal.pop_front();
        }
        self.normal_windows_in_a_row += 1;
        // A slowdown that was reported ends as slowly as it began, so that it is not reported again after a brief lull.
        if !self.is_in_a_slowdown() || self.normal_windows_in_a_row >= WINDOWS_IN_A_SLOWDOWN {
            self.slow.clear();
        }
    }

    /// Returns the median of the slow windows, if this is the window that makes them a slowdown.
    fn add_slow_window(&mut self, step_time: f64) -> Option<f64> {
        self.normal_windows_in_a_row = 0;
        if self.is_in_a_slowdown() {
            return None;
        }
        self.slow.push(step_time);
        if self.is_in_a_slowdown() { median(self.slow.iter().copied()) } else { None }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The slowdowns that are reported. Each stretch is a number of steps, the seconds for each, and the batch size.
    fn alarms(stretches: &[(usize, u64, u64)]) -> Vec<(f64, f64)> {
        let mut detector = SlowdownDetector::default();
        let mut now = Duration::ZERO;
        let mut step = 0;
        let mut alarms = Vec::new();
        for &(steps, seconds, batch) in stretches {
            for _ in 0..steps {
                step += 1;
                now += Duration::from_secs(seconds);
                if let Some(alarm) = detector.observe_step(step, Some(batch), now, Duration::from_secs(600)) {
                    alarms.push(alarm);
                }
            }
        }
        alarms
    }

    #[test]
    fn only_a_lasting_slowdown_is_reported_and_only_once() {
        assert_eq!(alarms(&[(900, 2, 8), (900, 4, 8), (60, 2, 8), (900, 4, 8)]), [(2.0, 4.0)]);
        assert_eq!(alarms(&[(900, 2, 8), (100, 4, 8), (900, 2, 8)]), []);
        assert_eq!(alarms(&[(900, 2, 8), (900, 4, 16)]), [], "a larger batch takes longer");
    }
}
