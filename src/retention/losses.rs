//! Follows the training loss, to tell whether it has gone bad and not recovered.

use std::collections::VecDeque;

use serde::{Deserialize, Serialize};

const WINDOW: usize = 32;
/// Lines that it takes to know the loss's level.
const RECENT: usize = 5;
/// A spike is above the level by this many usual changes from line to line, and by this share of it.
const SPIKE_IN_CHANGES: f64 = 8.0;
const SPIKE_SHARE: f64 = 0.1;
const LINES_TO_RECOVER: u8 = 3;
const LINES_TO_LAST: u32 = 3;
/// A loss this many times its limit is news at once.
const TALL_SPIKE: f64 = 1.5;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct LossWatch {
    /// The last good lines, as step and loss.
    good: VecDeque<(u64, f64)>,
    pub bad: Option<BadLoss>,
    /// Where the last spike that was tall or lasted began, even if it is over.
    pub spike: Option<u64>,
    /// The first step whose weights may not be numbers, and the lines that have said so.
    nan: Option<(u64, u32)>,
    last_finite: Option<u64>,
}

/// A NaN or a spike that has not recovered.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct BadLoss {
    /// The first step whose line was bad, and the last before it that has a line.
    pub since: u64,
    pub last_good: Option<u64>,
    pub bad_lines: u32,
    recovered_below: Option<f64>,
    good_lines: u8,
}

impl LossWatch {
    /// Takes in a line of the log, by the last step and loss before and after it.
    pub fn follow(&mut self, before: Option<(u64, Option<f64>)>, after: Option<(u64, Option<f64>)>) {
        if let Some((step, loss)) = after.filter(|(step, _)| Some(*step) != before.map(|(step, _)| step)) {
            self.last_finite.take_if(|_| before.is_none());
            self.observe(step, loss);
        }
    }

    /// The first step whose checkpoint may hold it.
    pub fn lasting_nan(&self) -> Option<u64> {
        self.nan.filter(|(_, lines)| *lines >= LINES_TO_LAST).map(|(from, _)| from)
    }

    /// An operator has chosen to resume from this step.
    pub fn accept(&mut self, step: u64) {
        self.nan.take_if(|(from, _)| *from <= step);
    }

    /// `None` for a loss that is not a number.
    pub fn observe(&mut self, step: u64, loss: Option<f64>) {
        self.watch_the_level(step, loss);
        let Some(loss) = loss else {
            // With a log interval, it may have begun at any step since the last line.
            let from = self.last_finite.filter(|last| *last < step).map_or(step, |last| last + 1);
            let (from, lines) = self.nan.filter(|(known, _)| *known <= step).unwrap_or((from, 0));
            self.nan = Some((from, lines.saturating_add(1)));
            return;
        };
        self.last_finite = Some(step);
        self.accept(step);
        let is_news = |bad: &&BadLoss| {
            let is_tall = bad.recovered_below.is_some_and(|limit| loss > TALL_SPIKE * limit.abs());
            step >= bad.since && bad.good_lines == 0 && (is_tall || bad.bad_lines >= LINES_TO_LAST)
        };
        self.spike = self.bad.as_ref().filter(is_news).map(|bad| bad.since).or(self.spike);
    }

    fn watch_the_level(&mut self, step: u64, loss: Option<f64>) {
        // A job that went back is where the loss had another level.
        self.good.retain(|(earlier, _)| *earlier < step);
        // A job that resumes from before the trouble has recovered only once it is past it.
        if let Some(bad) = self.bad.as_mut().filter(|bad| step >= bad.since) {
            let is_good = loss.is_some_and(|loss| bad.recovered_below.is_none_or(|limit| loss <= limit));
            bad.good_lines = if is_good { bad.good_lines.saturating_add(1) } else { 0 };
            bad.bad_lines = bad.bad_lines.saturating_add((!is_good).into());
            if bad.good_lines < LINES_TO_RECOVER {
                return;
            }
            self.bad = None;
        }
        // Near the window's lowest loss, the medians could only agree.
        let lowest = self.good.iter().fold(f64::INFINITY, |lowest, (_, loss)| lowest.min(*loss));
        let is_low = loss.is_some_and(|loss| loss <= lowest + SPIKE_SHARE * lowest.abs());
        let level = if is_low { None } else { self.level_and_margin() };
        match loss.filter(|loss| level.is_none_or(|(level, margin)| *loss <= level + margin)) {
            Some(loss) => {
                self.good.push_back((step, loss));
                self.good.drain(..self.good.len().saturating_sub(WINDOW));
            }
            None => {
                let recovered_below = level.map(|(level, margin)| level + margin / 2.0);
                let last_good = self.good.back().map(|(step, _)| *step);
                self.bad = Some(BadLoss { since: step, last_good, bad_lines: 1, recovered_below, good_lines: 0 });
            }
        }
    }

    /// The lower of two medians follows a falling loss at once, and a creeping one only slowly.
    fn level_and_margin(&self) -> Option<(f64, f64)> {
        let losses = || self.good.iter().map(|(_, loss)| *loss);
        let level = median(losses().skip(self.good.len().checked_sub(RECENT)?))?.min(median(losses())?);
        let change = median(losses().zip(losses().skip(1)).map(|(a, b)| (a - b).abs()))?;
        Some((level, (SPIKE_IN_CHANGES * change).max(SPIKE_SHARE * level.abs()))).filter(|(a, b)| (a + b).is_finite())
    }
}

pub fn median(values: impl Iterator<Item = f64>) -> Option<f64> {
    let mut values: Vec<f64> = values.collect();
    values.sort_by(f64::total_cmp);
    values.get(values.len() / 2).copied()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A noisy loss that falls from 11 toward 2, for steps 1 to 500.
    fn trained() -> LossWatch {
        let (mut watch, mut random) = (LossWatch::default(), fastrand::Rng::with_seed(3));
        for step in 1..=500_u32 {
            watch.observe(step.into(), Some(2.0 + 9.0 / f64::from(step).sqrt() + 0.1 * random.f64()));
            assert_eq!(watch.bad, None, "at step {step}");
        }
        watch
    }

    fn after(mut watch: LossWatch, first: u64, losses: &[f64]) -> LossWatch {
        (first..).zip(losses).for_each(|(step, loss)| watch.observe(step, loss.is_finite().then_some(*loss)));
        watch
    }

    fn bounds(watch: &LossWatch) -> Option<(Option<u64>, u64)> {
        watch.bad.as_ref().map(|bad| (bad.last_good, bad.since))
    }

    #[test]
    fn a_spike_or_a_nan_lasts_until_three_good_lines() {
        for bad in [3.5, f64::NAN] {
            let watch = after(trained(), 501, &[bad, bad, 2.45, 2.45, bad, 2.45, 2.45]);
            assert_eq!(bounds(&watch), Some((Some(500), 501)));
            assert_eq!(bounds(&after(watch, 508, &[2.45])), None);
        }
    }

    #[test]
    fn a_loss_that_creeps_up_or_settles_higher_is_bad() {
        let creeping: Vec<f64> = (1..40).map(|line| 2.45 * 1.02_f64.powi(line)).collect();
        assert!(after(trained(), 501, &creeping).bad.is_some());
        assert!(after(trained(), 501, &[[9.0].as_slice(), &[3.2; 200]].concat()).bad.is_some());
    }

    #[test]
    fn going_back_is_no_recovery_until_the_job_is_past_the_trouble() {
        let resumed = after(after(trained(), 501, &[f64::NAN; 9]), 491, &[2.45; 10]);
        assert_eq!(bounds(&resumed), Some((Some(500), 501)));
        assert_eq!(bounds(&after(resumed, 501, &[2.45; 3])), None);
    }

    #[test]
    fn a_spike_just_after_a_resume_or_a_recovery_is_seen() {
        assert_eq!(bounds(&after(trained(), 491, &[2.45, 9.0])), Some((Some(491), 492)));
        assert_eq!(bounds(&after(trained(), 501, &[9.0, 2.45, 2.45, 2.45, 9.0])), Some((Some(504), 505)));
    }

    #[test]
    fn a_nan_lasts_from_its_third_line_until_a_number_comes_past_it() {
        assert_eq!(after(trained(), 501, &[f64::NAN; 2]).lasting_nan(), None);
        let lasting = after(trained(), 510, &[f64::NAN; 3]);
        assert_eq!((lasting.lasting_nan(), lasting.spike), (Some(501), None));
        let resumed = after(lasting, 491, &[2.45; 10]);
        assert_eq!((resumed.lasting_nan(), after(resumed, 501, &[2.45]).lasting_nan()), (Some(501), None));
    }

    #[test]
    fn a_spike_is_news_if_it_is_tall_or_lasts() {
        let spike = |losses: &[f64]| after(trained(), 501, &[losses, &[2.45; 9]].concat()).spike;
        assert_eq!([spike(&[3.2]), spike(&[3.2; 3]), spike(&[9.0])], [None, Some(501), Some(501)]);
    }

    #[test]
    fn the_first_steps_of_fp16_are_soon_forgotten() {
        assert_eq!(bounds(&after(LossWatch::default(), 1, &[f64::NAN, f64::NAN, 11.0, 10.9, 10.7])), None);
    }
}
