//! Tries every layout that divides.

use super::{Estimate, Layout, Recompute, Sharding, Workload};

const LARGEST_MICRO_BATCH: u64 = 32;
const MOST_CHUNKS: u64 = 32;
/// Attention on fewer tokens than this does not fill a device.
const SHORTEST_PIECE: u64 = 1024;

fn divisors(number: u64, most: u64) -> impl Iterator<Item = u64> + Clone {
    (1..=most.min(number)).filter(move |divisor| number.is_multiple_of(*divisor))
}

pub(super) fn quickest(a: &Estimate, b: &Estimate) -> std::cmp::Ordering {
    a.step_seconds.total.total_cmp(&b.step_seconds.total)
}

impl Workload {
    /// Each way to divide the devices.
    fn grids(&self) -> Vec<Layout> {
        let (model, mut grids) = (&self.model, Vec::new());
        for tp in divisors(model.kv_heads(), self.hardware.devices_per_node) {
            for pp in divisors(self.devices / tp, model.layers) {
                for cp in divisors(self.devices / tp / pp, (self.sequence_length / SHORTEST_PIECE).clamp(1, 1024)) {
                    let eps = divisors(model.experts.unwrap_or(1), self.devices / pp);
                    grids.extend(
                        eps.map(|ep| Layout { tp, pp, cp, ep, ..Layout::default() }).filter(|it| self.divides(it)),
                    );
                }
            }
        }
        grids
    }

    /// `shardings` are those to try, the one to prefer first.
    fn on_the_grid(&self, grid: Layout, shardings: &[Sharding]) -> Vec<Estimate> {
        let mut estimates = Vec::new();
        for micro_batch in divisors(self.global_batch / self.data_parallel(&grid), LARGEST_MICRO_BATCH) {
            for layout in (1..=MOST_CHUNKS).map(|vpp| Layout { micro_batch, vpp, ..grid }).filter(|it| self.divides(it))
            {
                for recompute in [Recompute::None, Recompute::Mlp, Recompute::Full] {
                    estimates.extend(
                        shardings.iter().map(|&sharding| self.estimate(&Layout { recompute, sharding, ..layout })),
                    );
                }
            }
        }
        estimates
    }

    fn every_layout(&self, shardings: &[Sharding]) -> impl Iterator<Item = Estimate> {
        self.grids().into_iter().flat_map(move |grid| self.on_the_grid(grid, shardings))
    }

    /// The quickest that fits on each grid, quickest first.
    pub fn search(&self, shardings: &[Sharding]) -> Vec<Estimate> {
        let best = |grid| self.on_the_grid(grid, shardings).into_iter().filter(|it| it.fits).min_by(quickest);
        let mut found: Vec<Estimate> = self.grids().into_iter().filter_map(best).collect();
        found.sort_by(quickest);
        found
    }

    /// Of those that fit, the one that changes fewest settings, and then the quickest.
    pub fn nearest(&self, to: &Layout, shardings: &[Sharding]) -> Option<Estimate> {
        let changes = |Estimate { layout: it, .. }: &Estimate| {
            let counts = [it.tp == to.tp, it.pp == to.pp, it.vpp == to.vpp, it.cp == to.cp, it.ep == to.ep];
            let rest = [it.micro_batch == to.micro_batch, it.recompute == to.recompute, it.sharding == to.sharding];
            counts.into_iter().chain(rest).filter(|is_the_same| !is_the_same).count()
        };
        self.every_layout(shardings)
            .filter(|it| it.fits)
            .min_by(|a, b| changes(a).cmp(&changes(b)).then(quickest(a, b)))
    }

    pub fn smallest(&self, shardings: &[Sharding]) -> Option<Estimate> {
        self.every_layout(shardings).min_by(|a, b| a.memory_bytes.total.total_cmp(&b.memory_bytes.total))
    }

    /// By doubling.
    pub fn devices_that_would_do(&self, shardings: &[Sharding]) -> Option<u64> {
        let fits = |devices: &u64| Self { devices: *devices, ..self.clone() }.every_layout(shardings).any(|it| it.fits);
        (1..=10).map(|doublings| self.devices << doublings).take_while(|devices| *devices <= 1 << 17).find(fits)
    }
}
