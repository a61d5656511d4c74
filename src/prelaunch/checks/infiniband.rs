//! Checks that a node of a multi-node job would use InfiniBand or RoCE.
//!
//! Where NCCL cannot, it falls back to TCP, and says so only at the log level INFO. Such a run is slow from its first
//! step, so the watchdog never sees it slow down.

use super::Findings;
use crate::runtime::{TaskOutput, Variables};

/// NCCL registers some hundreds of MiB for each rank.
const MIN_MEMLOCK_KIBIBYTES: u64 = 1 << 20;
/// The bit of the capability `CAP_IPC_LOCK`, which lifts the limit on locked memory.
const CAP_IPC_LOCK: u64 = 1 << 14;

/// Judges what `infiniband.sh` has reported from one node.
pub struct InfinibandCheck<'a> {
    /// `NCCL`, or another library whose variables have the same names after that prefix.
    pub library: &'a str,
    /// The job's environment.
    pub env: &'a Variables,
    pub output: &'a TaskOutput,
    pub is_in_docker: bool,
}

/// Something that keeps the job from using InfiniBand.
struct Obstacle {
    why: String,
    fix: String,
}

impl Obstacle {
    fn new(why: impl Into<String>, fix: impl Into<String>) -> Self {
        Self { why: why.into(), fix: fix.into() }
    }
}

/// One port of an InfiniBand adapter, such as port 1 of `mlx5_0`.
struct AdapterPort<'a> {
    adapter: &'a str,
    number: &'a str,
}

impl InfinibandCheck<'_> {
    /// A fallback to TCP is a problem if the user has asked for InfiniBand, and otherwise a warning.
    pub fn run(&self, findings: &mut Findings) {
        let library = self.library;
        let requested_network = self.variable("NET").map(str::to_lowercase);
        let uses_other_network = match &requested_network {
            Some(network) => !network.starts_with("ib"),
            // What a network plugin needs is not known here.
            None => self.variable("NET_PLUGIN").is_some_and(|plugin| plugin != "none"),
        };
        if uses_other_network {
            return;
        }
        match self.obstacle() {
            Some(Obstacle { why, fix }) if requested_network.is_some() => {
                findings.problems.push(format!("{library}_NET asks for InfiniBand, and {why}; {fix}, or remove that"));
            }
            Some(Obstacle { why, fix }) => findings.warnings.push(format!(
                "{library} would fall back to TCP between the nodes, which is many times slower, since {why}; {fix}. \
                 If TCP is meant, set job.env.{library}_NET = \"Socket\""
            )),
            None => self.check_memlock(findings),
        }
    }

    /// The value of one of the library's variables, such as `NCCL_NET` for `NET`. An empty value counts as unset.
    fn variable(&self, name: &str) -> Option<&str> {
        self.env.get(&format!("{}_{name}", self.library)).map(String::as_str).filter(|value| !value.is_empty())
    }

    /// The ports that are active. A port whose state could not be read is assumed to be.
    fn active_ports(&self) -> Vec<AdapterPort<'_>> {
        let mut active = Vec::new();
        for report in self.output.texts("ib_port") {
            // A report looks like `mlx5_0 1 4: ACTIVE`.
            let words: Vec<&str> = report.split_whitespace().collect();
            if let [adapter, number, ..] = words[..]
                && words.get(3).is_none_or(|state| *state == "ACTIVE")
            {
                active.push(AdapterPort { adapter, number });
            }
        }
        active
    }

    /// The first thing that would make the library fall back to TCP.
    fn obstacle(&self) -> Option<Obstacle> {
        let library = self.library;
        let has_ports = self.output.has("ib_port");
        let has_device_nodes = self.output.has("ib_node");
        let active = self.active_ports();
        let obstacle = if self.variable("IB_DISABLE").is_some_and(|value| value != "0") {
            Obstacle::new(format!("{library}_IB_DISABLE is set"), "unset it")
        } else if !has_ports && !has_device_nodes {
            Obstacle::new("the job sees no InfiniBand or RoCE adapter", "check the adapter's driver with `ibstat`")
        } else if has_ports && active.is_empty() {
            Obstacle::new("no InfiniBand port is active", "check the cables and the subnet manager with `ibstat`")
        } else if !has_device_nodes {
            let in_docker = if self.is_in_docker { ", and give the container /dev/infiniband" } else { "" };
            let fix = format!("run `modprobe ib_uverbs` on the host{in_docker}");
            Obstacle::new("the job has no /dev/infiniband/uverbs*", fix)
        } else if self.output.texts("ib_node").all(|access| access == "closed") {
            let in_docker = if self.is_in_docker { ", or add their group to docker.group_add" } else { "" };
            Obstacle::new(
                "the job may not open /dev/infiniband/uverbs*",
                format!("correct their permissions{in_docker}"),
            )
        } else if !self.output.has("ib_library") {
            Obstacle::new("libibverbs is not found", "install rdma-core where the job runs")
        } else if let Some(list) = self.variable("IB_HCA")
            && !active.is_empty()
            && !active.iter().any(|port| is_selected(list, port))
        {
            let names: Vec<String> = active.iter().map(|port| format!("{}:{}", port.adapter, port.number)).collect();
            let fix = format!("choose among {}", names.join(", "));
            Obstacle::new(format!("{library}_IB_HCA={list} leaves no active port"), fix)
        } else {
            return None;
        };
        Some(obstacle)
    }

    fn check_memlock(&self, findings: &mut Findings) {
        // The limit does not parse if it is `unlimited`.
        if let Some(limit) = self.output.texts("memlock").find_map(|limit| limit.parse::<u64>().ok())
            && limit < MIN_MEMLOCK_KIBIBYTES
            && let Some(capabilities) =
                self.output.texts("capabilities").find_map(|hex| u64::from_str_radix(hex, 16).ok())
            && capabilities & CAP_IPC_LOCK == 0
        {
            let fix = if self.is_in_docker {
                "raise docker.ulimits.memlock, or add \"IPC_LOCK\" to docker.cap_add"
            } else {
                "raise `ulimit -l`"
            };
            findings
                .warnings
                .push(format!("the job may lock only {limit} KiB of memory, too little for InfiniBand; {fix}"));
        }
    }
}

/// Whether `list`, a value of `NCCL_IB_HCA`, lets the library use `port`.
///
/// The list has prefixes of adapters' names, each with an optional `:port`. A `^` in front of the list excludes them
/// instead, and an `=` makes them whole names.
fn is_selected(list: &str, port: &AdapterPort<'_>) -> bool {
    let is_negated = list.starts_with('^');
    let list = list.strip_prefix('^').unwrap_or(list);
    let is_exact = list.starts_with('=');
    let list = list.strip_prefix('=').unwrap_or(list);
    let is_listed = list.split(',').any(|entry| {
        let mut parts = entry.split(':');
        let name = parts.next().unwrap_or_default();
        let name_matches =
            if is_exact { port.adapter == name } else { !name.is_empty() && port.adapter.starts_with(name) };
        name_matches && parts.next().is_none_or(|number| number.is_empty() || number == port.number)
    });
    is_listed != is_negated
}

#[cfg(test)]
mod tests {
    use super::*;

    const HEALTHY: &str =
        "ib_port=mlx5_0 1 4: ACTIVE;ib_port=mlx5_1 1 1: DOWN;ib_node=open;ib_library=;memlock=unlimited;capabilities=0";

    /// Both arguments are `name=value` pairs separated by semicolons: the script's reports, and the job's variables.
    fn findings(found: &str, variables: &str) -> String {
        let pairs = |text: &str| {
            let pairs = text.split(';').filter_map(|pair| pair.split_once('='));
            pairs.map(|(name, value)| (name.to_owned(), value.to_owned())).collect::<Vec<_>>()
        };
        let reports = pairs(found).into_iter().map(|(key, value)| serde_json::json!({ key: value })).collect();
        let output = TaskOutput { reports, log: Default::default() };
        let env = pairs(variables).into_iter().collect();
        let mut findings = Findings::default();
        InfinibandCheck { library: "NCCL", env: &env, output: &output, is_in_docker: true }.run(&mut findings);
        findings.problems.iter().map(|problem| format!("problem: {problem}")).chain(findings.warnings).collect()
    }

    #[test]
    fn each_cause_of_a_fallback_is_named() {
        let cases = [
            ("", "", "no InfiniBand or RoCE adapter"),
            ("", "NCCL_NET=IB", "problem: NCCL_NET asks for InfiniBand"),
            (HEALTHY, "NCCL_IB_DISABLE=1", "NCCL_IB_DISABLE is set"),
            (&HEALTHY.replace("4: ACTIVE", "2: INIT"), "", "no InfiniBand port is active"),
            (&HEALTHY.replace("ib_node=open", ""), "", "give the container /dev/infiniband"),
            (&HEALTHY.replace("open", "closed"), "", "may not open"),
            (&HEALTHY.replace("ib_library=", ""), "", "libibverbs"),
            (HEALTHY, "NCCL_IB_HCA=mlx5_1", "choose among mlx5_0:1"),
            (HEALTHY, "NCCL_IB_HCA==mlx5", "leaves no active port"),
            (HEALTHY, "NCCL_IB_HCA=^mlx5", "leaves no active port"),
            (HEALTHY, "NCCL_IB_HCA=mlx5_0:2", "leaves no active port"),
            (&HEALTHY.replace("unlimited", "8192"), "", "only 8192 KiB"),
        ];
        for (found, variables, expected) in cases {
            assert!(findings(found, variables).contains(expected), "{expected}: {}", findings(found, variables));
        }
    }

    #[test]
    fn nothing_is_reported_for_a_healthy_node_a_deliberate_choice_or_an_unreadable_state() {
        let cases = [
            (HEALTHY, "NCCL_NET=IB;NCCL_IB_DISABLE=0;NCCL_IB_HCA=ibp,mlx5"),
            (HEALTHY, "NCCL_IB_HCA==mlx5_0:1"),
            (HEALTHY, "NCCL_IB_HCA=^=mlx5_1"),
            ("", "NCCL_NET=Socket"),
            ("", "NCCL_NET_PLUGIN=ofi"),
            (&HEALTHY.replace("4: ACTIVE", ""), ""),
            ("ib_node=open;ib_library=", "NCCL_IB_HCA=mlx5"),
            (&HEALTHY.replace("unlimited;capabilities=0", "64;capabilities=4000"), ""),
        ];
        for (found, variables) in cases {
            assert_eq!(findings(found, variables), "", "{found}, {variables}");
        }
    }
}
