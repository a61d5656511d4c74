//! The burn-in of `trainctl check`: it loads every device and link of the job, and names those that are slow or wrong.
//!
//! `burn_in.py` measures. A speed is judged only beside its peers, so no table of what a GPU should manage is needed.

use std::time::Duration;

use anyhow::{Result, bail};
use serde::{Deserialize, Serialize};

use super::Prelaunch;
use super::checks::{Findings, devices};
use crate::config::{Config, HumanDuration, Scalar};
use crate::domain::loss_watch::median;
use crate::domain::slow_ranks;
use crate::runtime::Task;
use crate::runtime::accelerator;
use crate::store::Snapshot;
use crate::text;

/// The time for starting the ranks and for the collectives, on top of the time for the matrix products.
const OVERHEAD: Duration = Duration::from_secs(15 * 60);
/// A device is slow below this share of its peers' speed. CPU cores are shared with other work, and so vary more.
const SLOW_GPU: f64 = 0.88;
const SLOW_CPU: f64 = 0.7;
/// A link that has trained at a lower rate or width has half of its speed or less.
const SLOW_LINK: f64 = 0.6;
const SLOW_LINK_ON_CPU: f64 = 0.3;

/// What the burn-in measured. `check --json` prints it.
#[derive(Default, Serialize)]
pub struct BurnIn {
    pub devices: Vec<DeviceResult>,
    pub links: Vec<LinkResult>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct DeviceResult {
    pub rank: u32,
    node_rank: usize,
    pub node: String,
    /// `None` if the rank ran on the CPU.
    pub gpu: Option<u32>,
    uuid: Option<String>,
    /// The library of collectives, such as `nccl`.
    pub library: String,
    pub flops: f64,
    wrong_products: u64,
    pub all_reduce_bytes_per_second: f64,
    wrong_sums: u64,
}

#[derive(Serialize, Deserialize)]
pub struct LinkResult {
    ranks: [u32; 2],
    pub bytes_per_second: f64,
    wrong: u64,
}

#[derive(Deserialize)]
#[serde(tag = "kind", rename_all = "lowercase")]
enum Report {
    Device(DeviceResult),
    Link(LinkResult),
}

impl Prelaunch<'_> {
    /// Tries the links, and then multiplies matrices for `duration` on every rank. Each fault is added as a problem.
    pub fn burn_in(&self, snapshot: &Snapshot, duration: Duration, findings: &mut Findings) -> Option<BurnIn> {
        let burn_in = self.measure(snapshot, duration).map_err(|error| findings.add_error(&error)).ok()?;
        burn_in.judge(findings);
        if burn_in.is_on_the_cpu() && devices::are_checked(&snapshot.config) {
            findings.problems.push("PyTorch finds no GPU where the job runs, so the burn-in ran on the CPU".to_owned());
        }
        Some(burn_in)
    }

    fn measure(&self, snapshot: &Snapshot, duration: Duration) -> Result<BurnIn> {
        let config = &snapshot.config;
        if config.ray.is_some() {
            bail!(
                "the burn-in cannot run on Ray, which chooses the job's GPUs itself; run it on each node without [ray]"
            );
        }
        if config.job.script.is_none() && config.job.nproc_per_node.is_none() {
            bail!("the burn-in cannot tell how many ranks job.command starts; add `--set job.nproc_per_node=N`");
        }
        let (seconds, accelerator) =
            (duration.as_secs_f64().to_string(), serde_json::to_value(config.job.accelerator)?);
        let argv =
            [config.job.python(), "-c", include_str!("burn_in.py"), &seconds, accelerator.as_str().unwrap_or("")];
        let command = argv.map(|word| Scalar(word.to_owned())).to_vec();
        let timeout = HumanDuration(duration.saturating_add(OVERHEAD));
        let task = Task { uses_gpus: true, on_every_rank: true, ..Task::new("the burn-in", command, timeout) };

        let mut burn_in = BurnIn::default();
        for report in task.run(self.store, snapshot, self.sink)?.reports {
            match serde_json::from_value(report)? {
                Report::Device(device) => burn_in.devices.push(device),
                Report::Link(link) => burn_in.links.push(link),
            }
        }
        let expected = config.node_count() * config.job.nproc_per_node.unwrap_or(1) as usize;
        if burn_in.devices.len() < expected {
            bail!("only {} of {expected} ranks reported on the burn-in; run it again", burn_in.devices.len());
        }
        burn_in.devices.sort_by_key(|device| device.rank);
        burn_in.links.sort_by_key(|link| link.ranks);
        burn_in.use_the_hosts_names(config);
        Ok(burn_in)
    }
}

impl BurnIn {
    /// A container has a host name and GPU numbers of its own, which the user would not recognise.
    fn use_the_hosts_names(&mut self, config: &Config) {
        let tool = accelerator::of(config).terms().tool;
        let local_tool = |arguments: &[&str]| accelerator::run_tool_locally(tool, arguments);
        let indexes = (!config.is_remote()).then(|| devices::indexes_of_job(config, &local_tool)).flatten();
        let names = config.node_names().unwrap_or_else(|| vec![crate::sys::host_name()]);
        for device in &mut self.devices {
            // Only Slurm knows which nodes it chose.
            if config.slurm.is_none()
                && let Some(name) = names.get(device.node_rank)
            {
                device.node.clone_from(name);
            }
            let listed = device.gpu.map(|gpu| indexes.iter().flatten().nth(gpu as usize).copied().unwrap_or(gpu));
            device.gpu = listed.map(|index| devices::index_on_host(config, index));
        }
    }

    fn is_on_the_cpu(&self) -> bool {
        self.devices.iter().any(|device| device.gpu.is_none())
    }

    fn device(&self, rank: u32) -> Option<&DeviceResult> {
        self.devices.iter().find(|device| device.rank == rank)
    }

    /// The links inside the nodes, and those between them.
    pub fn links_by_kind(&self) -> (Vec<&LinkResult>, Vec<&LinkResult>) {
        let node_of = |rank| self.device(rank).map(|device| device.node_rank);
        self.links.iter().partition(|link| node_of(link.ranks[0]) == node_of(link.ranks[1]))
    }

    fn judge(&self, findings: &mut Findings) {
        let (slow_device, slow_link) =
            if self.is_on_the_cpu() { (SLOW_CPU, SLOW_LINK_ON_CPU) } else { (SLOW_GPU, SLOW_LINK) };
        let usual = median(self.devices.iter().map(|device| device.flops)).unwrap_or_default();
        for device in &self.devices {
            if device.wrong_products > 0 {
                let count = text::pluralize(device.wrong_products, "matrix product");
                findings.problems.push(format!("{device} got {count} wrong; do not train on it, and have it replaced"));
            }
            if device.flops < slow_device * usual {
                findings.problems.push(format!(
                    "{device} is {:.0}% slower than its peers, with {}FLOP/s against {}FLOP/s; \
                     check its cooling, its power limit and what else is using it",
                    100.0 * (1.0 - device.flops / usual),
                    text::format_number(device.flops),
                    text::format_number(usual)
                ));
            }
        }
        let wrong_sums: Vec<_> = self.devices.iter().filter(|device| device.wrong_sums > 0).collect();
        if let Some(first) = wrong_sums.first() {
            let others =
                if wrong_sums.len() > 1 { format!(" and on {} more", wrong_sums.len() - 1) } else { String::new() };
            findings
                .problems
                .push(format!("the all-reduce gave a wrong sum on {first}{others}; do not train on these nodes"));
        }
        let (inside, between) = self.links_by_kind();
        for link in self.links.iter().filter(|link| link.wrong > 0) {
            findings
                .problems
                .push(format!("{} changed the data that it carried; do not train on it", self.name_of(link)));
        }
        let (slow_inside, slow_between) = (slow_links(&inside, slow_link), slow_links(&between, slow_link));
        let list = if self.are_slow_by_design(&slow_inside) { &mut findings.warnings } else { &mut findings.problems };
        list.extend(
            slow_inside.iter().map(|slow| self.describe(slow, "see `nvidia-smi topo -m` and `nvidia-smi nvlink -s`")),
        );
        findings
            .problems
            .extend(slow_between.iter().map(|slow| self.describe(slow, "check its cable and the rate of its ports")));
        if self.devices.len() == 1 {
            findings
                .warnings
                .push("the job has one rank, so the burn-in had no peer to compare its speed with".to_owned());
        }
    }

    /// Whether these slow links inside the nodes are how the nodes are built, as with NVLink bridges between some GPUs.
    /// Then every node has several, with no GPU in common.
    fn are_slow_by_design(&self, slow: &[(&LinkResult, f64)]) -> bool {
        self.devices.chunk_by(|a, b| a.node_rank == b.node_rank).all(|node| {
            let is_on_node = |link: &&LinkResult| node.iter().any(|device| device.rank == link.ranks[0]);
            let links: Vec<&LinkResult> = slow.iter().map(|(link, _)| *link).filter(is_on_node).collect();
            !node.iter().any(|device| links.iter().all(|link| link.ranks.contains(&device.rank)))
        })
    }

    fn name_of(&self, link: &LinkResult) -> String {
        let [one, other] = link.ranks.map(|rank| self.device(rank).map(ToString::to_string).unwrap_or_default());
        format!("the link between {one} and {other}")
    }

    fn describe(&self, (link, usual): &(&LinkResult, f64), advice: &str) -> String {
        let [speed, usual] = [link.bytes_per_second, *usual].map(text::format_number);
        format!("{} is slow, with {speed}B/s against {usual}B/s on others; {advice}", self.name_of(link))
    }
}

/// The links below this share of a good link's speed, each with that speed.
fn slow_links<'a>(links: &[&'a LinkResult], share: f64) -> Vec<(&'a LinkResult, f64)> {
    // A bad device or node spoils two links of each ring, which in a small job is most of them.
    let mut speeds: Vec<f64> = links.iter().map(|link| link.bytes_per_second).collect();
    speeds.sort_by(f64::total_cmp);
    let usual = speeds.get(speeds.len() * 3 / 4).copied().unwrap_or_default();
    links.iter().filter(|link| link.bytes_per_second < share * usual).map(|link| (*link, usual)).collect()
}

impl std::fmt::Display for DeviceResult {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&slow_ranks::name_of(self.rank, &self.node, self.gpu, self.uuid.as_deref()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The problems with three nodes of two GPUs each, after `spoil` has changed their results.
    fn problems(spoil: impl Fn(&mut BurnIn)) -> Vec<String> {
        let device = |rank: u32| {
            let (node_rank, flops) = (rank as usize / 2, 6e14 + f64::from(rank) * 1e13);
            DeviceResult {
                rank,
                node_rank,
                node: format!("n{node_rank}"),
                gpu: Some(rank % 2),
                flops,
                ..Default::default()
            }
        };
        let link = |ranks: [u32; 2]| LinkResult {
            ranks,
            bytes_per_second: if ranks[0] / 2 == ranks[1] / 2 { 3e11 } else { 4e10 },
            wrong: 0,
        };
        let links = [[0, 2], [2, 4], [4, 0], [1, 3], [3, 5], [5, 1], [0, 1], [2, 3], [4, 5]].map(link).into();
        let (mut burn_in, mut findings) =
            (BurnIn { devices: (0..6).map(device).collect(), links }, Findings::default());
        spoil(&mut burn_in);
        burn_in.judge(&mut findings);
        findings.problems
    }

    #[test]
    fn bridges_between_some_gpus_are_no_fault_but_one_badly_linked_gpu_is() {
        for (slow, problems) in [([1, 3], 0), ([1, 2], 2)] {
            let device = |rank| DeviceResult { rank, gpu: Some(rank), ..DeviceResult::default() };
            let speed = |rank| if slow.contains(&rank) { 5e10 } else { 3e11 };
            let link = |rank| LinkResult { ranks: [rank, (rank + 1) % 4], bytes_per_second: speed(rank), wrong: 0 };
            let mut findings = Findings::default();
            BurnIn { devices: (0..4).map(device).collect(), links: (0..4).map(link).collect() }.judge(&mut findings);
            assert_eq!((findings.problems.len(), findings.warnings.len()), (problems, 2 - problems));
        }
    }

    #[test]
    fn each_device_and_link_is_judged_beside_its_own_kind() {
        assert_eq!(problems(|_| ()), [""; 0]);
        let [slow] = &problems(|burn_in| burn_in.devices[3].flops *= 0.8)[..] else { panic!("one device is slow") };
        assert!(slow.starts_with("rank 3 (node n1, GPU 1) is 19% slower"), "{slow}");
        let bad_node =
            problems(|burn_in| [0, 1, 3, 4].into_iter().for_each(|link| burn_in.links[link].bytes_per_second /= 2.0));
        assert!(bad_node.len() == 4 && bad_node.iter().all(|problem| problem.contains("node n1")), "{bad_node:?}");
    }
}
