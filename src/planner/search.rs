//! Searches all the layouts that Megatron accepts for a workload.
//!
//! A *grid* is one way to divide the devices: a choice of `tp`, `pp`, `cp` and `ep`. On each grid, the search varies
//! the micro-batch, `vpp`, recomputation and sharding. The caller passes the `shardings` to try, and the first of them
//! wins a tie.

use std::cmp::Ordering;

use super::{Estimate, Layout, Recompute, Sharding, Workload};

const MAX_MICRO_BATCH: u64 = 32;
const MAX_VPP: u64 = 32;
const MAX_CP: u64 = 1024;
/// Attention on fewer tokens than this does not keep a device busy, so a sequence is never cut shorter.
const MIN_TOKENS_PER_CP_RANK: u64 = 1024;
/// The largest number of devices that is ever suggested.
const MAX_SUGGESTED_DEVICES: u64 = 1 << 17;

fn divisors(number: u64, max: u64) -> impl Iterator<Item = u64> {
    (1..=max.min(number)).filter(move |divisor| number.is_multiple_of(*divisor))
}

pub(super) fn by_step_time(a: &Estimate, b: &Estimate) -> Ordering {
    a.step_seconds.total.total_cmp(&b.step_seconds.total)
}

/// Counts the settings in which two layouts differ, ignoring `sequence_parallel`.
fn differences(a: &Layout, b: &Layout) -> usize {
    let differs = [
        a.tp != b.tp,
        a.pp != b.pp,
        a.vpp != b.vpp,
        a.cp != b.cp,
        a.ep != b.ep,
        a.micro_batch != b.micro_batch,
        a.recompute != b.recompute,
        a.sharding != b.sharding,
    ];
    differs.into_iter().map(usize::from).sum()
}

impl Workload {
    /// Returns every valid grid, with defaults for the other settings. Tensor parallelism stays within a node.
    fn grids(&self) -> Vec<Layout> {
        let model = &self.model;
        let max_cp = (self.sequence_length / MIN_TOKENS_PER_CP_RANK).clamp(1, MAX_CP);
        let mut grids = Vec::new();
        for tp in divisors(model.kv_heads(), self.hardware.devices_per_node) {
            for pp in divisors(self.devices / tp, model.layers) {
                for cp in divisors(self.devices / tp / pp, max_cp) {
                    for ep in divisors(model.experts.unwrap_or(1), self.devices / pp) {
                        let grid = Layout { tp, pp, cp, ep, ..Layout::default() };
                        if self.accepts(&grid) {
                            grids.push(grid);
                        }
                    }
                }
            }
        }
        grids
    }

    /// Estimates every valid layout on one grid.
    fn estimates_on(&self, grid: Layout, shardings: &[Sharding]) -> Vec<Estimate> {
        let mut estimates = Vec::new();
        for micro_batch in divisors(self.global_batch / self.data_parallel(&grid), MAX_MICRO_BATCH) {
            for vpp in 1..=MAX_VPP {
                let layout = Layout { micro_batch, vpp, ..grid };
                if !self.accepts(&layout) {
                    continue;
                }
                for recompute in [Recompute::None, Recompute::Mlp, Recompute::Full] {
                    for &sharding in shardings {
                        estimates.push(self.estimate(&Layout { recompute, sharding, ..layout }));
                    }
                }
            }
        }
        estimates
    }

    fn all_estimates(&self, shardings: &[Sharding]) -> impl Iterator<Item = Estimate> {
        self.grids().into_iter().flat_map(move |grid| self.estimates_on(grid, shardings))
    }

    /// Returns the fastest layout that fits on each grid, fastest first.
    pub fn search(&self, shardings: &[Sharding]) -> Vec<Estimate> {
        let fastest_on =
            |grid| self.estimates_on(grid, shardings).into_iter().filter(|estimate| estimate.fits).min_by(by_step_time);
        let mut found: Vec<Estimate> = self.grids().into_iter().filter_map(fastest_on).collect();
        found.sort_by(by_step_time);
        found
    }

    /// Returns the layout that fits and differs from `wanted` in the fewest settings. The fastest wins a tie.
    pub fn nearest(&self, wanted: &Layout, shardings: &[Sharding]) -> Option<Estimate> {
        let changes = |estimate: &Estimate| differences(&estimate.layout, wanted);
        self.all_estimates(shardings)
            .filter(|estimate| estimate.fits)
            .min_by(|a, b| changes(a).cmp(&changes(b)).then(by_step_time(a, b)))
    }

    /// Returns the layout that needs the least memory, whether or not it fits.
    pub fn smallest(&self, shardings: &[Sharding]) -> Option<Estimate> {
        self.all_estimates(shardings).min_by(|a, b| a.memory_bytes.total.total_cmp(&b.memory_bytes.total))
    }

    /// Doubles the number of devices, up to ten times, and returns the first number on which some layout fits.
    pub fn devices_needed(&self, shardings: &[Sharding]) -> Option<u64> {
        (1..=10)
            .map(|doublings| self.devices << doublings)
            .take_while(|devices| *devices <= MAX_SUGGESTED_DEVICES)
            .find(|&devices| Self { devices, ..self.clone() }.all_estimates(shardings).any(|estimate| estimate.fits))
    }
}
