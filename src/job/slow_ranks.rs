//! Reads the ranks' timing, and says which GPU a slow rank has.

use super::Job;
use crate::domain::run::SlowRank;
use crate::domain::slow_ranks::{Comparison, RankTiming};
use crate::prelaunch::checks::devices;
use crate::shim::timing;

impl Job {
    /// What the probe has last reported from each rank.
    pub fn rank_timings(&self) -> Vec<RankTiming> {
        self.nodes.iter().flat_map(|node| timing::read(&node.folder, node.index)).collect()
    }

    /// Finds a slow rank's node and GPU. The GPU has the index that its vendor's tool shows, if that is known.
    pub fn locate(&self, timing: &RankTiming, Comparison { seconds, peers_seconds }: Comparison) -> SlowRank {
        let node = &self.nodes[timing.node];
        let position = timing.device.unwrap_or(timing.local_rank);
        let listed = node.device_indexes.get().and_then(|indexes| indexes.get(position).copied());
        let gpu = listed.or_else(|| timing.device?.try_into().ok());
        let gpu = gpu.map(|index| devices::index_on_host(&self.snapshot.config, index));
        SlowRank { rank: timing.rank, node: node.name(), gpu, uuid: timing.uuid.clone(), seconds, peers_seconds }
    }
}
