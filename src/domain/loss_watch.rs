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
/// A collapse is below this share of the window's lowest loss at once, or creeps below the second share of its median.
const COLLAPSE_SHARE: f64 = 0.5;
const SLOW_COLLAPSE_SHARE: f64 = 0.1;
/// Lines before the window are thinned until they are this share of their age apart, whenever there are too many.
const THINNED_TO_AGE_OVER: u64 = 8;
const MOST_LINES: usize = 256;
const LINES_AFTER_THINNING: usize = 208;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct LossWatch {
    /// Good lines, as step and loss: the last ones, and a few from before for a job that goes back to a checkpoint.
    good: VecDeque<(u64, f64)>,
    pub bad: Option<BadLoss>,
    /// The last spike or collapse that was tall or lasted, even if it is over.
    pub last_jump: Option<Jump>,
    /// The first step whose weights may not be numbers, and the lines that have said so.
    nan: Option<(u64, u32)>,
    last_finite: Option<u64>,
}

/// A NaN, a spike or a collapse that has not recovered.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct BadLoss {
    /// The first step whose line was bad, and the last before it that has a line.
    pub since: u64,
    pub last_good: Option<u64>,
    pub bad_lines: u32,
    pub values: Option<LossValues>,
    recovered_below: Option<f64>,
    /// Only a collapse has one.
    recovered_above: Option<f64>,
    good_lines: u8,
}

/// The last good loss, and the one furthest from it since.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct LossValues {
    pub good_step: u64,
    pub good: f64,
    pub bad_step: u64,
    /// `None` while no bad loss has been a number.
    pub bad: Option<f64>,
}

/// A spike or a collapse.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Jump {
    pub since: u64,
    pub is_a_collapse: bool,
    pub values: Option<LossValues>,
}

impl BadLoss {
    pub fn as_a_jump(&self) -> Jump {
        Jump { since: self.since, is_a_collapse: self.recovered_above.is_some(), values: self.values }
    }

    fn take_in(&mut self, step: u64, loss: Option<f64>) {
        let is_back = |loss: f64| {
            self.recovered_below.is_none_or(|limit| loss <= limit)
                && self.recovered_above.is_none_or(|limit| loss >= limit)
        };
        if loss.is_some_and(is_back) {
            self.good_lines = self.good_lines.saturating_add(1);
            return;
        }
        (self.good_lines, self.bad_lines) = (0, self.bad_lines.saturating_add(1));
        if let Some((values, loss)) = self.values.as_mut().zip(loss)
            && values.bad.is_none_or(|bad| (loss - values.good).abs() > (bad - values.good).abs())
        {
            (values.bad_step, values.bad) = (step, Some(loss));
        }
    }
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

    /// The spike or collapse that the loss is in, if it is tall or has lasted.
    pub fn jump(&self) -> Option<Jump> {
        self.last_jump.filter(|jump| self.bad.as_ref().is_some_and(|bad| bad.since == jump.since))
    }

    /// What a job that resumes from `step` is held against: the level there, and a jump that was under way.
    pub fn up_to(&self, step: u64) -> Self {
        let mut good: VecDeque<_> = self.good.iter().copied().filter(|(earlier, _)| *earlier <= step).collect();
        good.drain(..good.len().saturating_sub(WINDOW));
        let last_jump = self.jump().filter(|jump| jump.since <= step);
        Self { good, bad: last_jump.and(self.bad.clone()), last_jump, ..Self::default() }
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
        self.last_jump = self.bad.as_ref().filter(is_news).map(BadLoss::as_a_jump).or(self.last_jump);
    }

    fn watch_the_level(&mut self, step: u64, loss: Option<f64>) {
        // A job that went back is where the loss had another level.
        self.good.truncate(self.good.partition_point(|(earlier, _)| *earlier < step));
        // A job that resumes from before the trouble has recovered only once it is past it.
        if let Some(bad) = self.bad.as_mut().filter(|bad| step >= bad.since) {
            bad.take_in(step, loss);
            if bad.good_lines < LINES_TO_RECOVER {
                return;
            }
            self.bad = None;
            self.forget_a_level_long_past(step, loss);
        }
        let Some(loss) = loss else { return self.go_bad(step, None, self.limits_of_a_spike(), None) };
        let (lowest, highest) = self.window().fold((f64::INFINITY, 0.0), |(a, b), it| (it.min(a), it.max(b)));
        // Within these bounds the medians could only agree, and most lines are.
        let may_be_high = loss > lowest + SPIKE_SHARE * lowest.abs();
        let may_be_low = lowest > 0.0 && loss < (COLLAPSE_SHARE * lowest).max(SLOW_COLLAPSE_SHARE * highest);
        let spike = may_be_high.then(|| self.limits_of_a_spike()).flatten().filter(|(limit, _)| loss > *limit);
        if spike.is_some() {
            return self.go_bad(step, Some(loss), spike, None);
        }
        match may_be_low.then(|| self.bound_of_a_collapse(loss, lowest)).flatten() {
            Some(bound) => self.go_bad(step, Some(loss), None, Some(bound)),
            None => self.remember(step, loss),
        }
    }

    /// The model has gone on learning during a long spike, so a much lower loss after it need not be a collapse. A
    /// healthy loss falls no faster than the number of steps grows.
    fn forget_a_level_long_past(&mut self, step: u64, loss: Option<f64>) {
        let Some(((then, level), loss)) = self.good.back().copied().zip(loss) else { return };
        let bound = COLLAPSE_SHARE * level;
        if loss < bound && loss * step as f64 >= bound * then as f64 {
            self.good.clear();
        }
    }

    fn go_bad(&mut self, step: u64, loss: Option<f64>, spike: Option<(f64, f64)>, recovered_above: Option<f64>) {
        // A collapse that crept began with the first of the lines that are below its bound.
        let mut since = step;
        while let Some((earlier, _)) = self.good.back().filter(|(_, loss)| Some(*loss) < recovered_above) {
            since = *earlier;
            self.good.pop_back();
        }
        let last_good = self.good.back().copied();
        self.bad = Some(BadLoss {
            since,
            last_good: last_good.map(|(step, _)| step),
            bad_lines: 1,
            values: last_good.map(|(good_step, good)| LossValues { good_step, good, bad_step: step, bad: loss }),
            recovered_below: spike.map(|(_, recovered_below)| recovered_below),
            recovered_above,
            good_lines: 0,
        });
    }

    fn remember(&mut self, step: u64, loss: f64) {
        self.good.push_back((step, loss));
        if self.good.len() <= MOST_LINES {
            return;
        }
        let window = self.good.split_off(self.good.len() - WINDOW);
        // Of each stretch of steps only the first line stays. Stretches are powers of two, so that it stays next time too.
        let mut previous = None;
        self.good.retain(|(line, _)| {
            let doublings = (step.abs_diff(*line) / THINNED_TO_AGE_OVER).max(1).ilog2();
            previous.replace(*line).is_none_or(|previous| previous >> doublings != line >> doublings)
        });
        self.good.extend(window);
        self.good.drain(..self.good.len().saturating_sub(LINES_AFTER_THINNING));
    }

    fn window(&self) -> impl Iterator<Item = f64> {
        self.good.range(self.good.len().saturating_sub(WINDOW)..).map(|(_, loss)| *loss)
    }

    /// The usual change from one line to the next, once there are enough lines to know the level.
    fn usual_change(&self) -> Option<f64> {
        let changes = self.window().zip(self.window().skip(1)).map(|(a, b)| (a - b).abs());
        median(changes).filter(|_| self.good.len() >= RECENT)
    }

    /// The loss above which a spike begins, and the one below which it has recovered.
    fn limits_of_a_spike(&self) -> Option<(f64, f64)> {
        let recent = self.good.iter().rev().take(RECENT).map(|(_, loss)| *loss);
        // The lower of two medians follows a falling loss at once, and a creeping one only slowly.
        let level = median(recent)?.min(median(self.window())?);
        let margin = (SPIKE_IN_CHANGES * self.usual_change()?).max(SPIKE_SHARE * level.abs());
        Some((level + margin, level + margin / 2.0)).filter(|(limit, _)| limit.is_finite())
    }

    /// If `loss` has collapsed, the loss above which it has recovered. The window's losses are all positive.
    fn bound_of_a_collapse(&self, loss: f64, lowest: f64) -> Option<f64> {
        let (level, change) = (median(self.window())?, self.usual_change()?);
        let is_sudden = loss < COLLAPSE_SHARE * lowest && lowest - loss > SPIKE_IN_CHANGES * change;
        let is_next_to_nothing = loss.abs() < SLOW_COLLAPSE_SHARE * level;
        match (is_sudden, is_next_to_nothing) {
            (true, _) => Some(COLLAPSE_SHARE * lowest),
            (_, true) => Some(COLLAPSE_SHARE * level),
            _ => None,
        }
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
        assert_eq!((lasting.lasting_nan(), lasting.last_jump), (Some(501), None));
        let resumed = after(lasting, 491, &[2.45; 10]);
        assert_eq!((resumed.lasting_nan(), after(resumed, 501, &[2.45]).lasting_nan()), (Some(501), None));
    }

    #[test]
    fn a_spike_is_news_if_it_is_tall_or_lasts() {
        let spike = |losses: &[f64]| after(trained(), 501, &[losses, &[2.45; 9]].concat()).last_jump.map(|it| it.since);
        assert_eq!([spike(&[3.2]), spike(&[3.2; 3]), spike(&[9.0])], [None, Some(501), Some(501)]);
    }

    #[test]
    fn a_collapse_counts_like_a_spike() {
        for low in [0.0, 1e-4, 1.0, -3.0] {
            let watch = after(trained(), 501, &[low; 50]);
            let jump = watch.jump().unwrap();
            assert_eq!((bounds(&watch), jump.is_a_collapse), (Some((Some(500), 501)), true), "{low}");
            assert_eq!(jump.values.map(|it| (it.good_step, it.bad)), Some((500, Some(low))));
            assert_eq!(bounds(&after(watch, 551, &[2.45; 3])), None);
        }
        // One batch that is all padding.
        assert_eq!(after(trained(), 501, &[0.0, 2.45, 2.45, 2.45]).last_jump, None);
    }

    #[test]
    fn a_collapse_that_creeps_is_dated_from_where_the_loss_had_halved() {
        let falling: Vec<f64> = (1..30).map(|line| 2.45 * 0.8_f64.powi(line)).collect();
        assert_eq!(bounds(&after(trained(), 501, &falling)), Some((Some(503), 504)));
    }

    #[test]
    fn a_sparse_log_of_a_quick_start_and_a_loss_around_zero_are_no_collapse() {
        let start = [11.9, 7.4, 6.1, 5.2, 4.4, 3.9, 3.5, 3.2, 3.0, 2.9];
        assert_eq!(after(LossWatch::default(), 1, &start).bad, None);
        let policy = [0.02, -0.01, 0.03, 0.01, -0.02, 0.0, 0.0, -0.01, 0.0];
        assert_eq!(after(LossWatch::default(), 1, &policy).bad, None);
    }

    #[test]
    fn what_was_learnt_during_a_long_spike_is_no_collapse() {
        let spiked = after(trained(), 501, &[9.0; 2000]);
        assert_eq!(after(spiked.clone(), 2501, &[1.0; 9]).bad, None);
        assert!(after(spiked, 2501, &[0.0; 9]).jump().is_some_and(|jump| jump.is_a_collapse));
    }

    #[test]
    fn the_level_is_known_however_far_the_job_goes_back() {
        let long = after(trained(), 501, &vec![2.45; 200_000]);
        assert!(long.good.len() <= MOST_LINES);
        for step in [200_455, 199_000, 150_000, 100_000] {
            for watch in [long.clone(), long.up_to(step)] {
                assert_eq!(after(watch.clone(), step + 1, &[2.45; 3]).bad, None);
                for jump in [9.0, 0.0] {
                    assert_eq!(after(watch.clone(), step + 1, &[jump; 3]).jump().map(|it| it.since), Some(step + 1));
                }
            }
        }
    }

    #[test]
    fn a_resume_inherits_only_a_jump_that_its_checkpoint_is_in() {
        let watch = after(trained(), 501, &[9.0; 30]);
        assert_eq!((watch.up_to(500).jump(), watch.up_to(510).jump()), (None, watch.jump()));
        assert!(watch.jump().is_some());
    }

    #[test]
    fn the_first_steps_of_fp16_are_soon_forgotten() {
        assert_eq!(bounds(&after(LossWatch::default(), 1, &[f64::NAN, f64::NAN, 11.0, 10.9, 10.7])), None);
    }
}
