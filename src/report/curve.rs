//! A value over any number of steps, in bounded memory. Each stretch keeps its lowest and its highest, so no spike is lost.

const MOST_STRETCHES: usize = 1024;

type Point = (u64, f64);

#[derive(Clone, Debug, Default)]
pub struct Curve {
    stretches: Vec<Stretch>,
    /// Each stretch takes this power of two of points.
    doublings: u32,
    in_the_last: u64,
    last: Option<Point>,
}

#[derive(Clone, Copy, Debug, Default)]
struct Stretch {
    extremes: Option<[Point; 2]>,
    first_nan: Option<u64>,
}

impl Stretch {
    fn merge(self, later: Self) -> Self {
        let both = self.extremes.zip(later.extremes).map(|([low, high], [lower, higher])| {
            [if lower.1 < low.1 { lower } else { low }, if higher.1 > high.1 { higher } else { high }]
        });
        Self { extremes: both.or(self.extremes).or(later.extremes), first_nan: self.first_nan.or(later.first_nan) }
    }
}

impl Curve {
    pub fn add(&mut self, step: u64, value: f64) {
        let point = Some((step, value)).filter(|_| value.is_finite());
        let new = Stretch { extremes: point.map(|point| [point; 2]), first_nan: point.is_none().then_some(step) };
        self.last = point.or(self.last);
        if let Some(last) = self.stretches.last_mut().filter(|_| self.in_the_last < 1 << self.doublings) {
            (*last, self.in_the_last) = (last.merge(new), self.in_the_last + 1);
            return;
        }
        if self.stretches.len() == MOST_STRETCHES {
            self.stretches = self.stretches.chunks_exact(2).map(|pair| pair[0].merge(pair[1])).collect();
            self.doublings += 1;
        }
        self.stretches.push(new);
        self.in_the_last = 1;
    }

    /// In the order of their steps.
    pub fn points(&self) -> Vec<Point> {
        let extremes = self.stretches.iter().filter_map(|stretch| stretch.extremes).flatten();
        let mut points: Vec<Point> = extremes.chain(self.last).collect();
        points.sort_by_key(|(step, _)| *step);
        points.dedup();
        points
    }

    /// The first step of each stretch at which the value was no number.
    pub fn nans(&self) -> impl Iterator<Item = u64> {
        self.stretches.iter().filter_map(|stretch| stretch.first_nan)
    }
}

/// The lowest and the highest, a little apart if they are equal.
pub fn bounds(values: impl Iterator<Item = f64>) -> Option<[f64; 2]> {
    let (low, high) = values.map(|value| (value, value)).reduce(|a, b| (a.0.min(b.0), a.1.max(b.1)))?;
    let margin = if high - low > 1e-9 * high.abs() { 0.0 } else { (high.abs() / 20.0).max(1e-3) };
    Some([low - margin, high + margin])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_million_steps_keep_each_spike_dip_and_nan() {
        let mut random = fastrand::Rng::with_seed(7);
        let odd: Vec<Point> = (0..20)
            .map(|part| (part * 50_000 + random.u64(1..40_000), [90.0, -90.0][usize::from(part % 2 == 0)]))
            .collect();
        let mut curve = Curve::default();
        for step in 1..=1_000_000 {
            let usual = if step == 777_777 { f64::NAN } else { random.f64() };
            curve.add(step, odd.iter().find(|(at, _)| *at == step).map_or(usual, |(_, value)| *value));
        }
        let points = curve.points();
        assert!(points.len() <= 2 * MOST_STRETCHES + 1 && odd.iter().all(|point| points.contains(point)));
        assert_eq!((points.last().unwrap().0, curve.nans().collect::<Vec<_>>()), (1_000_000, vec![777_777]));
    }
}
