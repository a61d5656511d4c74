//! How often a run should save, so as to lose the least time to saves and failures together.

/// The best time between two saves, by Young's formula.
pub fn best_seconds(save_seconds: f64, seconds_between_failures: f64) -> f64 {
    (2.0 * save_seconds * seconds_between_failures).sqrt()
}
