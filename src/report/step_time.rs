//! How fast the steps come.

use crate::store::timeline::{Doing, Mark};

/// How many marks show the recent pace.
pub const RECENT: usize = 300;

/// Looks that come closer than this, as in a stop, time themselves and not the steps.
const SHORTEST_STRIDE: f64 = 0.25;

/// The steps after `from`, through `to`.
#[derive(Clone, Copy)]
pub struct Stride {
    pub from: u64,
    pub to: u64,
    pub seconds: f64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct StepTime {
    pub step_seconds: f64,
    /// With its share of the saves and evaluations.
    pub overall_step_seconds: f64,
}

impl Stride {
    pub fn between(first: &Mark, last: &Mark) -> Option<Self> {
        let (from, to, seconds) = (first.step?, last.step?, last.at.duration_since(first.at).as_secs_f64());
        (to > from && seconds >= SHORTEST_STRIDE).then_some(Self { from, to, seconds })
    }

    pub fn seconds_per_step(self) -> f64 {
        self.seconds / (self.to - self.from) as f64
    }
}

/// A job that logs seldom may have trained past the step at which it came back from a pause, so only a mark that is
/// news of a step, or the end of a save, begins one.
pub fn strides(marks: &[Mark]) -> impl Iterator<Item = Stride> {
    let stride = |three: &[Mark]| {
        let is_exact = is_news(&three[..2]) || three[0].doing == Doing::Save;
        let is_clean = three[1].doing == Doing::Step && is_exact && three[2].doing != Doing::Over;
        Stride::between(&three[1], &three[2]).filter(|_| is_clean)
    };
    marks.windows(3).filter_map(stride)
}

fn is_news(pair: &[Mark]) -> bool {
    pair[0].step.is_some() && pair[1].step > pair[0].step
}

pub fn seconds_at(marks: &[Mark], step: u64) -> Option<f64> {
    let reached = marks.partition_point(|mark| mark.step < Some(step));
    let stride = strides(marks.get(reached.checked_sub(2)?..=reached)?).next()?;
    (stride.from < step).then(|| stride.seconds_per_step())
}

impl StepTime {
    pub fn of(marks: &[Mark]) -> Option<Self> {
        // torchrun, or a script, may have started the ranks anew.
        let marks =
            &marks[marks.windows(2).rposition(|pair| pair[1].step < pair[0].step).map_or(0, |index| index + 1)..];
        let add =
            |(steps, seconds), stride: Stride| (steps + (stride.to - stride.from) as f64, seconds + stride.seconds);
        let (steps, seconds) = strides(marks).fold((0.0, 0.0), add);
        let mut stepped = marks.windows(2).filter(|pair| is_news(pair));
        let overall = Stride::between(&stepped.next()?[1], &stepped.next_back()?[1])?.seconds_per_step();
        Some(Self { step_seconds: if steps > 0.0 { seconds / steps } else { overall }, overall_step_seconds: overall })
    }
}
