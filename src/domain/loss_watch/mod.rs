//! Follows the training loss, and detects three ways in which it goes bad.
//!
//! - A *NaN*: the loss is not a finite number.
//! - A *spike*: the loss is well above its recent median.
//! - A *collapse*: the loss is far below its recent values, as when the data has become trivial.
//!
//! Spikes and collapses are together called *jumps*. The watch sees only the steps that the job logs, so its windows
//! count logged steps. Its state is stored in the journal and next to the checkpoints, so field names never change.

#[cfg(test)]
mod tests;

use std::collections::VecDeque;

use serde::{Deserialize, Serialize};

/// How many good losses make up the window against which a new loss is judged.
const WINDOW: usize = 32;
/// How many good losses it takes to know the loss's level. Nothing counts as a jump before that.
const RECENT: usize = 5;
/// A spike exceeds the level by at least this many times the usual change between two logged steps.
const SPIKE_IN_CHANGES: f64 = 8.0;
/// A spike also exceeds the level by at least this share of the level.
const SPIKE_SHARE: f64 = 0.1;
/// This many good losses in a row end a NaN or a jump.
const LOSSES_TO_RECOVER: u8 = 3;
/// A NaN or a jump is reported once this many losses have been bad.
const LOSSES_TO_REPORT: u32 = 3;
/// A single loss is reported at once if it is this many times the value at which the spike would be over.
const TALL_SPIKE: f64 = 1.5;
/// A sudden collapse falls below this share of the window's lowest loss.
const COLLAPSE_SHARE: f64 = 0.5;
/// A gradual collapse falls below this share of the window's median.
const SLOW_COLLAPSE_SHARE: f64 = 0.1;
/// The history is thinned when it has more entries than this.
const MAX_HISTORY: usize = 256;
const HISTORY_AFTER_THINNING: usize = 208;
/// After thinning, the gap between two old entries is about their age in steps divided by this.
const AGE_PER_GAP: u64 = 8;

/// The recent losses of a run, and what is wrong with them.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct LossWatch {
    /// Good losses with their steps, oldest first. It has the whole window, and a thinned history before that, so that
    /// the level is also known for a job that goes back to an old checkpoint.
    good: VecDeque<(u64, f64)>,
    /// The NaN or jump from which the loss has not recovered.
    pub bad: Option<BadLoss>,
    /// The last jump that was tall or long enough to report, even if it is over.
    pub last_jump: Option<Jump>,
    /// The first step whose weights may hold a NaN, and how many logged steps have shown that NaN.
    nan: Option<(u64, u32)>,
    /// The last step whose loss was finite.
    last_finite: Option<u64>,
}

/// A NaN, a spike or a collapse from which the loss has not recovered.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct BadLoss {
    /// The first logged step whose loss was bad.
    pub since: u64,
    /// The last logged step before `since`.
    pub last_good: Option<u64>,
    /// How many losses have been bad since then.
    pub bad_lines: u32,
    pub values: Option<LossValues>,
    /// For a spike or a NaN: the highest loss that counts as recovered.
    recovered_below: Option<f64>,
    /// For a collapse: the lowest loss that counts as recovered.
    recovered_above: Option<f64>,
    /// How many losses in a row have counted as recovered.
    good_lines: u8,
}

/// The numbers for an alert: the last good loss, and the loss furthest from it since.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct LossValues {
    pub good_step: u64,
    pub good: f64,
    pub bad_step: u64,
    /// `None` while every bad loss has been a NaN.
    pub bad: Option<f64>,
}

/// A spike or a collapse.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Jump {
    /// The first logged step whose loss was bad.
    pub since: u64,
    pub is_a_collapse: bool,
    pub values: Option<LossValues>,
}

/// The two thresholds of a spike. The lower one keeps a loss near the threshold from flapping.
struct SpikeThresholds {
    begins_above: f64,
    recovered_below: f64,
}

impl BadLoss {
    pub fn as_a_jump(&self) -> Jump {
        Jump { since: self.since, is_a_collapse: self.recovered_above.is_some(), values: self.values }
    }

    /// Counts one more loss as recovered or as bad.
    fn observe(&mut self, step: u64, loss: Option<f64>) {
        if loss.is_some_and(|loss| self.counts_as_recovered(loss)) {
            self.good_lines = self.good_lines.saturating_add(1);
            return;
        }
        self.good_lines = 0;
        self.bad_lines = self.bad_lines.saturating_add(1);
        if let Some(loss) = loss
            && let Some(values) = &mut self.values
            && values.bad.is_none_or(|worst| (loss - values.good).abs() > (worst - values.good).abs())
        {
            values.bad_step = step;
            values.bad = Some(loss);
        }
    }

    fn counts_as_recovered(&self, loss: f64) -> bool {
        self.recovered_below.is_none_or(|limit| loss <= limit) && self.recovered_above.is_none_or(|limit| loss >= limit)
    }

    /// Whether it has become tall or long enough to report, now that `loss` has been counted.
    fn is_worth_reporting(&self, step: u64, loss: f64) -> bool {
        let is_tall = self.recovered_below.is_some_and(|limit| loss > TALL_SPIKE * limit.abs());
        step >= self.since && self.good_lines == 0 && (is_tall || self.bad_lines >= LOSSES_TO_REPORT)
    }
}

impl LossWatch {
    /// Follows one line of the log, given the job's last step and loss before and after that line.
    ///
    /// Most lines log no new step, and change nothing here.
    pub fn follow(&mut self, before: Option<(u64, Option<f64>)>, after: Option<(u64, Option<f64>)>) {
        let Some((step, loss)) = after else { return };
        match before {
            Some((previous_step, _)) if previous_step == step => return,
            Some(_) => {}
            // This is an attempt's first logged step, which need not follow the previous attempt's last.
            None => self.last_finite = None,
        }
        self.observe(step, loss);
    }

    /// If the loss has stayed NaN, the first step whose checkpoint may hold NaN weights.
    pub fn lasting_nan(&self) -> Option<u64> {
        let (from, count) = self.nan?;
        (count >= LOSSES_TO_REPORT).then_some(from)
    }

    /// The jump that the loss is in now, if it is tall or long enough to report.
    pub fn jump(&self) -> Option<Jump> {
        let (jump, bad) = (self.last_jump?, self.bad.as_ref()?);
        (bad.since == jump.since).then_some(jump)
    }

    /// The watch for a job that resumes from `step`. It keeps the level there, and a jump that had begun by then.
    pub fn up_to(&self, step: u64) -> Self {
        let mut good: VecDeque<_> = self.good.iter().copied().filter(|(earlier, _)| *earlier <= step).collect();
        good.drain(..good.len().saturating_sub(WINDOW));
        let last_jump = self.jump().filter(|jump| jump.since <= step);
        let bad = if last_jump.is_some() { self.bad.clone() } else { None };
        Self { good, bad, last_jump, ..Self::default() }
    }

    /// Forgets a NaN that began by `step`, because that step's loss was finite or an operator chose to resume from it.
    pub fn forget_nan_up_to(&mut self, step: u64) {
        self.nan.take_if(|(from, _)| *from <= step);
    }

    /// Takes the loss of one logged step. `None` stands for a loss that is not finite.
    pub fn observe(&mut self, step: u64, loss: Option<f64>) {
        self.compare_with_the_level(step, loss);
        let Some(loss) = loss else { return self.count_a_nan(step) };
        self.last_finite = Some(step);
        self.forget_nan_up_to(step);
        if let Some(bad) = &self.bad
            && bad.is_worth_reporting(step, loss)
        {
            self.last_jump = Some(bad.as_a_jump());
        }
    }

    fn count_a_nan(&mut self, step: u64) {
        self.nan = Some(match (self.nan, self.last_finite) {
            (Some((from, count)), _) if from <= step => (from, count.saturating_add(1)),
            // The job may log only some steps, so the NaN can have begun at any step since the last finite loss.
            (_, Some(last_finite)) if last_finite < step => (last_finite + 1, 1),
            _ => (step, 1),
        });
    }

    /// Begins, continues or ends a [`BadLoss`], and adds a good loss to the history.
    fn compare_with_the_level(&mut self, step: u64, loss: Option<f64>) {
        // If the job has gone back to a checkpoint, the losses from beyond it no longer show the level.
        self.good.truncate(self.good.partition_point(|(earlier, _)| *earlier < step));
        // A job that resumed from before the bad loss has recovered only once it has passed that step again.
        if let Some(bad) = &mut self.bad
            && step >= bad.since
        {
            bad.observe(step, loss);
            if bad.good_lines < LOSSES_TO_RECOVER {
                return;
            }
            self.bad = None;
            self.forget_a_stale_level(step, loss);
        }

        let Some(loss) = loss else {
            let recovered_below = self.spike_thresholds().map(|spike| spike.recovered_below);
            return self.begin_bad_loss(step, None, recovered_below, None);
        };
        // Most losses are close to the window's extremes. Checking that first saves sorting the window for medians.
        let lowest = self.window().fold(f64::INFINITY, f64::min);
        let highest = self.window().fold(0.0, f64::max);
        let may_be_a_spike = loss > lowest + SPIKE_SHARE * lowest.abs();
        let may_be_a_collapse = lowest > 0.0 && loss < (COLLAPSE_SHARE * lowest).max(SLOW_COLLAPSE_SHARE * highest);

        if may_be_a_spike
            && let Some(spike) = self.spike_thresholds()
            && loss > spike.begins_above
        {
            self.begin_bad_loss(step, Some(loss), Some(spike.recovered_below), None);
        } else if may_be_a_collapse && let Some(recovered_above) = self.collapse_threshold(loss, lowest) {
            self.begin_bad_loss(step, Some(loss), None, Some(recovered_above));
        } else {
            self.remember(step, loss);
        }
    }

    /// Forgets the level from before a long spike, if the model has plausibly learned its way far below that level.
    ///
    /// Otherwise the first losses after the spike would look like a collapse. A fall counts as plausible if the loss
    /// has fallen no faster than the step count has grown.
    fn forget_a_stale_level(&mut self, step: u64, loss: Option<f64>) {
        let (Some(&(level_step, level)), Some(loss)) = (self.good.back(), loss) else { return };
        let threshold = COLLAPSE_SHARE * level;
        if loss < threshold && loss * step as f64 >= threshold * level_step as f64 {
            self.good.clear();
        }
    }

    fn begin_bad_loss(
        &mut self,
        step: u64,
        loss: Option<f64>,
        recovered_below: Option<f64>,
        recovered_above: Option<f64>,
    ) {
        // A gradual collapse began at the first loss below its threshold, which was taken for good at the time.
        let mut since = step;
        while let Some(&(earlier_step, earlier_loss)) = self.good.back()
            && recovered_above.is_some_and(|threshold| earlier_loss < threshold)
        {
            since = earlier_step;
            self.good.pop_back();
        }
        let last_good = self.good.back().copied();
        self.bad = Some(BadLoss {
            since,
            last_good: last_good.map(|(step, _)| step),
            bad_lines: 1,
            values: last_good.map(|(good_step, good)| LossValues { good_step, good, bad_step: step, bad: loss }),
            recovered_below,
            recovered_above,
            good_lines: 0,
        });
    }

    /// Adds a good loss to the history, and thins the history when it has grown too long.
    fn remember(&mut self, step: u64, loss: f64) {
        self.good.push_back((step, loss));
        if self.good.len() <= MAX_HISTORY {
            return;
        }
        let window = self.good.split_off(self.good.len() - WINDOW);
        // Older steps are put into ever wider buckets, and only the first entry of each bucket stays. The widths are
        // powers of two, so that the next thinning keeps the same entries.
        let mut previous: Option<u64> = None;
        self.good.retain(|&(logged_step, _)| {
            let width_log2 = (step.abs_diff(logged_step) / AGE_PER_GAP).max(1).ilog2();
            let opens_a_bucket = previous.is_none_or(|previous| previous >> width_log2 != logged_step >> width_log2);
            previous = Some(logged_step);
            opens_a_bucket
        });
        self.good.extend(window);
        self.good.drain(..self.good.len().saturating_sub(HISTORY_AFTER_THINNING));
    }

    fn window(&self) -> impl Iterator<Item = f64> {
        self.good.range(self.good.len().saturating_sub(WINDOW)..).map(|(_, loss)| *loss)
    }

    /// The median change from one logged step to the next, once there are enough losses to know it.
    fn usual_change(&self) -> Option<f64> {
        if self.good.len() < RECENT {
            return None;
        }
        median(self.window().zip(self.window().skip(1)).map(|(earlier, later)| (earlier - later).abs()))
    }

    fn spike_thresholds(&self) -> Option<SpikeThresholds> {
        let recent = self.good.iter().rev().take(RECENT).map(|(_, loss)| *loss);
        // The lower of the two medians follows a falling loss at once, and a slowly rising one only late.
        let level = median(recent)?.min(median(self.window())?);
        let margin = (SPIKE_IN_CHANGES * self.usual_change()?).max(SPIKE_SHARE * level.abs());
        let thresholds = SpikeThresholds { begins_above: level + margin, recovered_below: level + margin / 2.0 };
        thresholds.begins_above.is_finite().then_some(thresholds)
    }

    /// If `loss` is a collapse, the lowest loss that will count as recovered. `lowest`, the window's, is positive.
    fn collapse_threshold(&self, loss: f64, lowest: f64) -> Option<f64> {
        let level = median(self.window())?;
        let usual_change = self.usual_change()?;
        if loss < COLLAPSE_SHARE * lowest && lowest - loss > SPIKE_IN_CHANGES * usual_change {
            Some(COLLAPSE_SHARE * lowest)
        } else if loss.abs() < SLOW_COLLAPSE_SHARE * level {
            Some(COLLAPSE_SHARE * level)
        } else {
            None
        }
    }
}

/// The middle value, or the upper of the two middle ones.
pub fn median(values: impl Iterator<Item = f64>) -> Option<f64> {
    let mut values: Vec<f64> = values.collect();
    values.sort_by(f64::total_cmp);
    values.get(values.len() / 2).copied()
}
