//! Whether a node of a job of several would use InfiniBand or RoCE.
//!
//! Where it cannot, NCCL falls back to TCP and says so only at the level INFO. Such a run is slow from its first step,
//! so no slowdown shows.

use serde_json::Value;

use super::Findings;
use crate::runtime::Variables;

/// In KiB. NCCL registers some hundreds of MiB for each rank.
const LEAST_MEMLOCK: u64 = 1 << 20;
/// The bit of `CAP_IPC_LOCK`, which lifts that limit.
const IPC_LOCK: u64 = 1 << 14;

/// One node, as `infiniband.sh` found it.
pub struct Node<'a> {
    /// NCCL, or another with the same variables.
    pub library: &'a str,
    pub env: &'a Variables,
    pub reports: &'a [Value],
    pub is_in_docker: bool,
}

impl Node<'_> {
    pub fn check(&self, findings: &mut Findings) {
        let (library, net) = (self.library, self.variable("NET").map(str::to_lowercase));
        // The user has chosen TCP, or a plugin whose needs are not known here.
        let has_a_plugin = self.variable("NET_PLUGIN").is_some_and(|plugin| plugin != "none");
        if net.as_ref().map_or(has_a_plugin, |net| !net.starts_with("ib")) {
            return;
        }
        match (self.obstacle(), net) {
            (Some((why, fix)), Some(_)) => {
                findings.problems.push(format!("{library}_NET asks for InfiniBand, and {why}; {fix}, or remove that"));
            }
            (Some((why, fix)), None) => findings.warnings.push(format!(
                "{library} would fall back to TCP between the nodes, which is many times slower, since {why}; {fix}. \
                 If TCP is meant, set job.env.{library}_NET = \"Socket\""
            )),
            (None, _) => findings.warnings.extend(self.low_memlock()),
        }
    }

    fn variable(&self, name: &str) -> Option<&str> {
        self.env.get(&format!("{}_{name}", self.library)).map(String::as_str).filter(|value| !value.is_empty())
    }

    fn said(&self, key: &'static str) -> impl Iterator<Item = &str> {
        self.reports.iter().filter_map(move |report| report[key].as_str())
    }

    /// What keeps the job from InfiniBand, and the fix.
    fn obstacle(&self) -> Option<(String, String)> {
        let library = self.library;
        // Each is like `mlx5_0 1 4: ACTIVE`. A port whose state cannot be read may well be up.
        let ports: Vec<Vec<&str>> = self.said("ib_port").map(|port| port.split_whitespace().collect()).collect();
        let is_up = |port: &&Vec<&str>| port.len() >= 2 && port.get(3).is_none_or(|state| *state == "ACTIVE");
        let up: Vec<(&str, &str)> = ports.iter().filter(is_up).map(|port| (port[0], port[1])).collect();
        let has_nodes = self.said("ib_node").next().is_some();
        let unmatched = self.variable("IB_HCA").filter(|list| !up.iter().any(|port| is_chosen(list, *port)));
        let pair = |why: &str, fix: &str| Some((why.to_owned(), fix.to_owned()));
        if self.variable("IB_DISABLE").is_some_and(|value| value != "0") {
            pair(&format!("{library}_IB_DISABLE is set"), "unset it")
        } else if ports.is_empty() && !has_nodes {
            pair("the job sees no InfiniBand or RoCE adapter", "check the adapter's driver with `ibstat`")
        } else if !ports.is_empty() && up.is_empty() {
            pair("no InfiniBand port is active", "check the cables and the subnet manager with `ibstat`")
        } else if !has_nodes {
            let of_docker = if self.is_in_docker { ", and give the container /dev/infiniband" } else { "" };
            pair("the job has no /dev/infiniband/uverbs*", &format!("run `modprobe ib_uverbs` on the host{of_docker}"))
        } else if self.said("ib_node").all(|node| node == "closed") {
            let of_docker = if self.is_in_docker { ", or add their group to docker.group_add" } else { "" };
            pair("the job may not open /dev/infiniband/uverbs*", &format!("correct their permissions{of_docker}"))
        } else if self.said("ib_library").next().is_none() {
            pair("libibverbs is not found", "install rdma-core where the job runs")
        } else {
            let list = unmatched.filter(|_| !up.is_empty())?;
            let names: Vec<String> = up.iter().map(|(adapter, port)| format!("{adapter}:{port}")).collect();
            pair(
                &format!("{library}_IB_HCA={list} leaves no active port"),
                &format!("choose among {}", names.join(", ")),
            )
        }
    }

    fn low_memlock(&self) -> Option<String> {
        let limit = self.said("memlock").find_map(|limit| limit.parse::<u64>().ok())?;
        let capabilities = self.said("capabilities").find_map(|bits| u64::from_str_radix(bits, 16).ok())?;
        let fix = match self.is_in_docker {
            true => "raise docker.ulimits.memlock, or add \"IPC_LOCK\" to docker.cap_add",
            false => "raise `ulimit -l`",
        };
        (limit < LEAST_MEMLOCK && capabilities & IPC_LOCK == 0)
            .then(|| format!("the job may lock only {limit} KiB of memory, too little for InfiniBand; {fix}"))
    }
}

/// The list has prefixes, each with an optional `:port`. A `^` before it leaves them out, and an `=` asks for whole names.
fn is_chosen(list: &str, (adapter, port): (&str, &str)) -> bool {
    let (is_negated, list) = list.strip_prefix('^').map_or((false, list), |rest| (true, rest));
    let (is_exact, list) = list.strip_prefix('=').map_or((false, list), |rest| (true, rest));
    let names_it = |entry: &str| {
        let mut parts = entry.split(':');
        let name = parts.next().unwrap_or_default();
        let is_its_name = if is_exact { adapter == name } else { !name.is_empty() && adapter.starts_with(name) };
        is_its_name && parts.next().is_none_or(|number| number.is_empty() || number == port)
    };
    list.split(',').any(names_it) != is_negated
}

#[cfg(test)]
mod tests {
    use super::*;

    const SOUND: &str =
        "ib_port=mlx5_0 1 4: ACTIVE;ib_port=mlx5_1 1 1: DOWN;ib_node=open;ib_library=;memlock=unlimited;capabilities=0";

    fn findings(found: &str, variables: &str) -> String {
        let pairs = |text: &str| {
            let pairs = text.split(';').filter_map(|pair| pair.split_once('='));
            pairs.map(|(name, value)| (name.to_owned(), value.to_owned())).collect::<Vec<_>>()
        };
        let reports: Vec<Value> =
            pairs(found).into_iter().map(|(key, value)| serde_json::json!({ key: value })).collect();
        let (env, mut findings) = (pairs(variables).into_iter().collect(), Findings::default());
        Node { library: "NCCL", env: &env, reports: &reports, is_in_docker: true }.check(&mut findings);
        findings.problems.iter().map(|problem| format!("problem: {problem}")).chain(findings.warnings).collect()
    }

    #[test]
    fn each_cause_of_a_fall_back_is_named() {
        let cases = [
            ("", "", "no InfiniBand or RoCE adapter"),
            ("", "NCCL_NET=IB", "problem: NCCL_NET asks for InfiniBand"),
            (SOUND, "NCCL_IB_DISABLE=1", "NCCL_IB_DISABLE is set"),
            (&SOUND.replace("4: ACTIVE", "2: INIT"), "", "no InfiniBand port is active"),
            (&SOUND.replace("ib_node=open", ""), "", "give the container /dev/infiniband"),
            (&SOUND.replace("open", "closed"), "", "may not open"),
            (&SOUND.replace("ib_library=", ""), "", "libibverbs"),
            (SOUND, "NCCL_IB_HCA=mlx5_1", "choose among mlx5_0:1"),
            (SOUND, "NCCL_IB_HCA==mlx5", "leaves no active port"),
            (SOUND, "NCCL_IB_HCA=^mlx5", "leaves no active port"),
            (SOUND, "NCCL_IB_HCA=mlx5_0:2", "leaves no active port"),
            (&SOUND.replace("unlimited", "8192"), "", "only 8192 KiB"),
        ];
        for (found, variables, expected) in cases {
            assert!(findings(found, variables).contains(expected), "{expected}: {}", findings(found, variables));
        }
    }

    #[test]
    fn nothing_is_said_of_a_sound_node_a_choice_or_what_cannot_be_read() {
        let cases = [
            (SOUND, "NCCL_NET=IB;NCCL_IB_DISABLE=0;NCCL_IB_HCA=ibp,mlx5"),
            (SOUND, "NCCL_IB_HCA==mlx5_0:1"),
            (SOUND, "NCCL_IB_HCA=^=mlx5_1"),
            ("", "NCCL_NET=Socket"),
            ("", "NCCL_NET_PLUGIN=ofi"),
            (&SOUND.replace("4: ACTIVE", ""), ""),
            ("ib_node=open;ib_library=", "NCCL_IB_HCA=mlx5"),
            (&SOUND.replace("unlimited;capabilities=0", "64;capabilities=4000"), ""),
        ];
        for (found, variables) in cases {
            assert_eq!(findings(found, variables), "", "{found}, {variables}");
        }
    }
}
