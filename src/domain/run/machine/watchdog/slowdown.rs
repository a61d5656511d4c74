//! Detects that steps have become slower, and have stayed so.
//!
//! The step time is averaged over windows of a tenth of `watchdog.floor` (a minute by default), or of one logged step
//! if that is longer. The latest ten windows are compared with those before them, or at first with earlier attempts.
//! A slowdown is a rise of 4%, or of more if the step time is too noisy to show so little.

use std::collections::VecDeque;
use std::time::Duration;

use crate::domain::loss_watch::median;
use crate::domain::run::Speed;

const RECENT_WINDOWS: usize = 10;
/// The usual step time is unknown until there have been this many windows before the recent ones.
const MIN_NORMAL_WINDOWS: usize = 5;
const MAX_NORMAL_WINDOWS: usize = 360;
/// The usual step time is recorded for later attempts after the first of these numbers of normal windows, and after
/// each multiple of the second.
const WINDOWS_PER_RECORD: [usize; 2] = [10, 60];
/// A slowdown that lasts this many windows after its report is the usual speed from then on.
const WINDOWS_UNTIL_USUAL: usize = 60;
/// A loss of 5% in throughput is a rise of 5.3%, which must be found despite a little noise.
const MIN_RISE: f64 = 0.04;
const MAX_RISE: f64 = 0.5;
/// The rise must be this many times the windows' usual deviation from their median.
const SPREADS: f64 = 4.0;
/// Steps are seen at polls a second apart, so a measured time may be wrong by that much at either end.
const TIMING_ERROR_SECONDS: f64 = 2.0;
/// A slowdown that was reported is reported again if steps become slower still by at least this much.
const MIN_FURTHER_RISE: f64 = 0.15;

/// The recent step times of one attempt, at one global batch size.
#[derive(Debug, Default)]
pub struct SlowdownDetector {
    /// The last step that was seen, and when. A save or an evaluation clears it, so that their time is not counted.
    last_step: Option<(u64, Duration)>,
    batch: Option<u64>,
    window_steps: u64,
    window_time: Duration,
    /// The seconds per step in each of the latest windows, and the window's length.
    recent: VecDeque<(f64, Duration)>,
    /// The seconds per step in the windows before those, except during a slowdown.
    normal: VecDeque<f64>,
    normal_count: usize,
    /// The step time that was last reported, until the slowdown ends.
    reported: Option<f64>,
    /// The seconds per step in the windows since that report.
    slow: VecDeque<f64>,
}

#[derive(Debug, PartialEq)]
pub enum Finding {
    /// With `since_launch`, the usual time is that of earlier attempts.
    Slowdown { usual_seconds: f64, seconds: f64, since_launch: bool },
    /// The speed for later attempts to be compared with.
    Usual(Speed),
}

impl SlowdownDetector {
    /// Leaves the time until the next step out of the measurement.
    pub fn interrupt(&mut self) {
        self.last_step = None;
    }

    /// Call this when the step has changed. `earlier` is the last [`Finding::Usual`] for the same work.
    pub fn observe_step(
        &mut self,
        step: u64,
        batch: Option<u64>,
        now: Duration,
        floor: Duration,
        earlier: Option<Speed>,
    ) -> Option<Finding> {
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
        let length = std::mem::take(&mut self.window_time);
        self.recent.push_back((length.as_secs_f64() / std::mem::take(&mut self.window_steps) as f64, length));
        let usual = self.retire_oldest_window();
        self.compare(earlier).or(usual)
    }

    fn retire_oldest_window(&mut self) -> Option<Finding> {
        if self.recent.len() <= RECENT_WINDOWS {
            return None;
        }
        let (step_time, _) = self.recent.pop_front()?;
        if self.reported.is_some() {
            self.slow.push_back(step_time);
            if self.slow.len() < WINDOWS_UNTIL_USUAL {
                return None;
            }
            (self.normal, self.reported) = (std::mem::take(&mut self.slow), None);
            return self.own_speed().map(Finding::Usual);
        }
        self.normal.push_back(step_time);
        if self.normal.len() > MAX_NORMAL_WINDOWS {
            self.normal.pop_front();
        }
        self.normal_count += 1;
        let [first, then_every] = WINDOWS_PER_RECORD;
        let is_due = self.normal_count == first || self.normal_count.is_multiple_of(then_every);
        if is_due { self.own_speed().map(Finding::Usual) } else { None }
    }

    fn own_speed(&self) -> Option<Speed> {
        if self.normal.len() < MIN_NORMAL_WINDOWS {
            return None;
        }
        let seconds = median(self.normal.iter().copied())?;
        let spread = median(self.normal.iter().map(|other| (other / seconds - 1.0).abs()))?;
        Some(Speed { seconds, spread })
    }

    fn compare(&mut self, earlier: Option<Speed>) -> Option<Finding> {
        if self.recent.len() != RECENT_WINDOWS {
            return None;
        }
        let own = if earlier.is_none() || self.normal.len() >= RECENT_WINDOWS { self.own_speed() } else { None };
        let usual = own.or(earlier)?;
        let recent_seconds: f64 = self.recent.iter().map(|(_, length)| length.as_secs_f64()).sum();
        let rise = (SPREADS * usual.spread).max(TIMING_ERROR_SECONDS / recent_seconds).clamp(MIN_RISE, MAX_RISE);

        let mut times: Vec<f64> = self.recent.iter().map(|(step_time, _)| *step_time).collect();
        times.sort_by(f64::total_cmp);
        let (second_fastest, seconds, second_slowest) =
            (times[1], times[RECENT_WINDOWS / 2], times[RECENT_WINDOWS - 2]);
        // A slowdown ends as slowly as it begins, so that it is not reported again after a brief lull.
        if second_slowest < usual.seconds * (1.0 + rise) && seconds < usual.seconds * (1.0 + rise / 2.0) {
            self.reported = None;
        }
        let (base, rise) =
            self.reported.map_or((usual.seconds, rise), |reported| (reported, rise.max(MIN_FURTHER_RISE)));
        if seconds <= base * (1.0 + rise) || second_fastest <= base * (1.0 + rise / 2.0) {
            return None;
        }
        self.reported = Some(seconds);
        self.slow.clear();
        Some(Finding::Slowdown { usual_seconds: usual.seconds, seconds, since_launch: own.is_none() })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The step times that are reported as slowdowns, and the last usual speed. Each stretch is a number of steps, the
    /// seconds for each, and the batch size. Steps vary by up to `noise`, and are seen at polls a second apart.
    fn run(stretches: &[(usize, f64, u64)], noise: f64, earlier: Option<Speed>) -> (Vec<f64>, Option<Speed>) {
        let (mut detector, mut random) = (SlowdownDetector::default(), fastrand::Rng::with_seed(3));
        let (mut now, mut step, mut alarms, mut usual) = (0.0_f64, 0, Vec::new(), earlier);
        for &(steps, seconds, batch) in stretches {
            for _ in 0..steps {
                step += 1;
                now += seconds * (1.0 + noise * (2.0 * random.f64() - 1.0));
                let seen_at = Duration::from_secs_f64(now.ceil());
                match detector.observe_step(
                    step,
                    Some(batch),
                    seen_at,
                    Duration::from_secs(600),
                    usual.filter(|_| batch == 8),
                ) {
                    Some(Finding::Slowdown { seconds, .. }) => alarms.push((seconds * 10.0).round() / 10.0),
                    Some(Finding::Usual(speed)) if batch == 8 => usual = Some(speed),
                    _ => {}
                }
            }
        }
        (alarms, usual)
    }

    fn alarms(stretches: &[(usize, f64, u64)]) -> Vec<f64> {
        run(stretches, 0.0, None).0
    }

    #[test]
    fn only_a_lasting_slowdown_is_reported_and_only_once() {
        assert_eq!(alarms(&[(900, 2.0, 8), (900, 4.0, 8), (60, 2.0, 8), (900, 4.0, 8)]), [4.0]);
        assert_eq!(alarms(&[(900, 2.0, 8), (100, 4.0, 8), (900, 2.0, 8)]), [0.0; 0]);
        assert_eq!(alarms(&[(900, 2.0, 8), (900, 4.0, 16)]), [0.0; 0], "a larger batch takes longer");
        assert_eq!(
            alarms(&[(900, 2.0, 8), (900, 2.2, 8), (900, 3.0, 8), (900, 2.0, 8), (900, 2.2, 8)]),
            [2.2, 3.0, 2.2]
        );
    }

    #[test]
    fn a_loss_of_five_percent_is_found_within_an_attempt_and_against_earlier_ones() {
        for seconds in [1.3, 2.0, 7.7, 45.0] {
            let (none, usual) = run(&[(2000, seconds, 8)], 0.02, None);
            let slower = (600, seconds / 0.95, 8);
            assert!(none.is_empty() && usual.is_some());
            assert_eq!(run(&[(2000, seconds, 8), slower], 0.02, None).0.len(), 1, "{seconds}");
            assert_eq!(run(&[slower], 0.02, usual).0.len(), 1, "{seconds}");
            assert_eq!(run(&[(600, seconds, 8)], 0.02, usual).0.len(), 0, "{seconds}");
        }
    }

    #[test]
    fn a_slower_speed_that_the_user_has_put_up_with_becomes_the_usual_one() {
        let (alarms, usual) = run(&[(900, 2.0, 8), (3000, 3.0, 8), (900, 3.2, 8)], 0.0, None);
        assert_eq!((alarms, run(&[(900, 3.0, 8)], 0.0, usual).0), (vec![3.0, 3.2], vec![]));
    }

    #[test]
    fn a_noisy_week_raises_no_alarm() {
        for (steps, seconds, noise) in
            [(300_000, 2.0, 0.05), (300_000, 2.0, 0.5), (10_000, 60.0, 0.03), (10_000, 60.0, 0.3)]
        {
            assert_eq!(run(&[(steps, seconds, 8)], noise, None).0, [0.0; 0], "{seconds} {noise}");
        }
    }
}
