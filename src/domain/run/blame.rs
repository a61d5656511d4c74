//! Combines the reports of a job's nodes: whether the job as a whole has ended, and which node caused a failure.
//!
//! When one node fails, the others soon fail too, because their collectives break. The node at fault is the one whose
//! failure is not explained by another's. Nodes are identified by their index in the list of reports.

use crate::domain::run::{Exit, NodeReport, Presence};

/// At most this many nodes' logs are read. Reading a log is costly, and the first failures are the likeliest causes.
const MAX_SUSPECTS: usize = 16;

/// The nodes that have failed, with the likeliest cause first.
fn failed_nodes(nodes: &[NodeReport]) -> Vec<usize> {
    let mut failed: Vec<usize> = (0..nodes.len()).filter(|index| nodes[*index].has_failed()).collect();
    failed.sort_by_key(|index| {
        let node = &nodes[*index];
        // Lost nodes come first, then the rest by when they ended, then those that trainctl killed. A node that never
        // started comes last of all, because blaming it would hide that the others have trained.
        (!node.has_started, !node.is_lost(), node.was_killed_by_trainctl(), node.ended_at)
    });
    failed
}

/// The nodes whose logs must be read to assign the blame, likeliest first. It is empty unless several have failed.
pub fn suspect_nodes(nodes: &[NodeReport]) -> Vec<usize> {
    let failed = failed_nodes(nodes);
    if failed.len() <= 1 {
        return Vec::new();
    }
    let may_be_the_cause = |index: &usize| nodes[*index].has_started && !nodes[*index].was_killed_by_trainctl();
    failed.into_iter().take(MAX_SUSPECTS).take_while(may_be_the_cause).collect()
}

/// The first suspect whose failure is not just the result of another node's. Returns node 0 if no node has failed.
pub fn node_at_fault(nodes: &[NodeReport]) -> usize {
    let is_a_cause = |index: &usize| nodes[*index].is_lost() || !nodes[*index].only_lost_a_peer;
    suspect_nodes(nodes).into_iter().find(is_a_cause).or(failed_nodes(nodes).first().copied()).unwrap_or(0)
}

/// The presence of the whole job. It has exited only once every node has, and its exit is that of the node at fault.
pub fn job_presence(nodes: &[NodeReport]) -> Presence {
    if nodes.iter().any(|node| node.presence == Presence::Running) {
        return Presence::Running;
    }
    if let Some(unreachable) = nodes.iter().find(|node| matches!(node.presence, Presence::Unreachable(_))) {
        return unreachable.presence.clone();
    }
    let Some(node) = nodes.get(node_at_fault(nodes)) else { return Presence::Unreachable("it has no node".to_owned()) };
    // A node that trainctl asked to kill is not blamed for any exit status: it may have died of losing its peers first.
    let is_to_blame = nodes.len() > 1 && node.has_failed() && (node.is_lost() || !node.kill_requested);
    Presence::Exited(Exit { node: is_to_blame.then(|| node.name.clone()), ..node.exit().cloned().unwrap_or_default() })
}

/// In a job with several nodes, those that have already ended.
///
/// A kill skips these nodes. Otherwise they would look as if trainctl had killed them, and would escape the blame.
pub fn ended_nodes(nodes: &[NodeReport]) -> Vec<usize> {
    if nodes.len() <= 1 {
        return Vec::new();
    }
    (0..nodes.len()).filter(|index| nodes[*index].exit().is_some()).collect()
}

#[cfg(test)]
mod tests {
    use jiff::Timestamp;

    use super::*;

    fn exited(name: &str, code: i32, second: i64) -> NodeReport {
        NodeReport {
            name: name.to_owned(),
            presence: Presence::Exited(Exit { code: Some(code), ..Exit::default() }),
            has_started: true,
            has_an_exit_record: true,
            ended_at: Timestamp::from_second(second).ok(),
            ..NodeReport::default()
        }
    }

    fn blamed(nodes: &[NodeReport]) -> Option<String> {
        let Presence::Exited(exit) = job_presence(nodes) else { panic!("it has not ended") };
        exit.node
    }

    #[test]
    fn the_first_to_fail_is_blamed_unless_it_only_lost_contact_with_another() {
        assert_eq!(blamed(&[exited("a", 1, 9), exited("b", 1, 5), exited("c", 0, 1)]).unwrap(), "b");
        let victim = NodeReport { only_lost_a_peer: true, ..exited("b", 1, 5) };
        assert_eq!(blamed(&[exited("a", 1, 9), victim]).unwrap(), "a");
        let lost = NodeReport { has_an_exit_record: false, ..exited("b", 1, 20) };
        assert_eq!(blamed(&[exited("a", 1, 9), lost]).unwrap(), "b");
    }

    #[test]
    fn no_node_is_blamed_when_trainctl_killed_it() {
        let killed = |name| NodeReport { kill_requested: true, ..exited(name, 137, 1) };
        assert_eq!(blamed(&[killed("a"), killed("b")]), None);
        assert_eq!(blamed(&[killed("a"), exited("b", 1, 9)]).unwrap(), "b");
    }

    #[test]
    fn the_job_has_not_ended_while_a_node_is_out_of_reach() {
        let unreachable = NodeReport { presence: Presence::Unreachable("down".into()), ..NodeReport::default() };
        assert_eq!(job_presence(&[exited("a", 1, 1), unreachable.clone()]), unreachable.presence);
    }
}
