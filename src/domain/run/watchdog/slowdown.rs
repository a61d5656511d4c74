//! Notices steps that have become slower, and stay so.

use std::collections::VecDeque;
use std::time::Duration;

use crate::domain::loss_watch::median;

/// Each is a tenth of the floor, or one logged step if that is longer.
const SLOW_WINDOWS: usize = 10;
const USUAL_WINDOWS: std::ops::RangeInclusive<usize> = 5..=100;
const SLOW: f64 = 1.5;

#[derive(Debug, Default)]
pub struct Slowdown {
    /// The step that was last seen to begin, and when. A save or an evaluation drops it.
    last: Option<(u64, Duration)>,
    batch: Option<u64>,
    window: (u64, Duration),
    /// Seconds per step.
    usual: VecDeque<f64>,
    slow: VecDeque<f64>,
    fast_windows: usize,
}

impl Slowdown {
    pub fn interrupt(&mut self) {
        self.last = None;
    }

    /// Call when the step has changed. Returns the usual and the present seconds per step, once for each slowdown.
    pub fn note(&mut self, step: u64, batch: Option<u64>, now: Duration, floor: Duration) -> Option<(f64, f64)> {
        if batch != self.batch {
            *self = Self { batch, ..Self::default() };
        }
        let (before, then) = self.last.replace((step, now)).filter(|(before, _)| *before < step)?;
        self.window = (self.window.0.saturating_add(step - before), self.window.1 + (now - then));
        if self.window.1 < floor / 10 {
            return None;
        }
        let (steps, time) = std::mem::take(&mut self.window);
        let pace = time.as_secs_f64() / steps as f64;
        let usual = median(self.usual.iter().copied()).filter(|_| self.usual.len() >= *USUAL_WINDOWS.start());
        if usual.is_none_or(|usual| pace <= SLOW * usual) {
            self.usual.push_back(pace);
            self.usual.drain(..self.usual.len().saturating_sub(*USUAL_WINDOWS.end()));
            // One that was told of ends as slowly as it began.
            self.fast_windows += 1;
            if self.slow.len() < SLOW_WINDOWS || self.fast_windows >= SLOW_WINDOWS {
                self.slow.clear();
            }
            return None;
        }
        self.fast_windows = 0;
        (self.slow.len() < SLOW_WINDOWS).then(|| self.slow.push_back(pace))?;
        usual.filter(|_| self.slow.len() == SLOW_WINDOWS).zip(median(self.slow.iter().copied()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each stretch is a count of steps, the seconds that each takes, and its batch.
    fn alarms(stretches: &[(usize, u64, u64)]) -> Vec<(f64, f64)> {
        let (mut slowdown, mut now) = (Slowdown::default(), Duration::ZERO);
        let steps =
            stretches.iter().flat_map(|(count, seconds, batch)| std::iter::repeat_n((*seconds, *batch), *count));
        let note = |(step, (seconds, batch))| {
            now += Duration::from_secs(seconds);
            slowdown.note(step, Some(batch), now, Duration::from_secs(600))
        };
        (1..).zip(steps).filter_map(note).collect()
    }

    #[test]
    fn only_a_lasting_slowdown_is_told_and_only_once() {
        assert_eq!(alarms(&[(900, 2, 8), (900, 4, 8), (60, 2, 8), (900, 4, 8)]), [(2.0, 4.0)]);
        assert_eq!(alarms(&[(900, 2, 8), (100, 4, 8), (900, 2, 8)]), []);
        assert_eq!(alarms(&[(900, 2, 8), (900, 4, 16)]), [], "a larger batch takes longer");
    }
}
