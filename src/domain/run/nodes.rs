//! An attempt's nodes as one job: when it has ended, which node is to blame, and when the others are ended.

use std::time::Duration;

use jiff::Timestamp;

use super::machine::Transition;
use super::*;

/// For the other nodes to leave their own last words.
const AFTER_A_FAILURE: Duration = Duration::from_secs(3);
/// A node that fails on its way out must not cost the last files of a save.
const AFTER_A_FAILURE_IN_A_SAVE: Duration = Duration::from_secs(120);
const RESEND: Duration = Duration::from_secs(2);
/// Reading a log is costly, and the first failures are the likeliest causes.
const MOST_SUSPECTS: usize = 16;

/// What one look has shown of one node.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct NodeReport {
    pub name: String,
    pub presence: Presence,
    /// A shim has claimed it.
    pub has_started: bool,
    pub has_an_exit_record: bool,
    /// trainctl has asked its shim to kill it.
    pub was_told_to_die: bool,
    /// When its shim last wrote.
    pub ended_at: Option<Timestamp>,
    /// Its log shows only that it missed another node. This is read for the [`suspects`] alone.
    pub is_a_victim: bool,
}

impl NodeReport {
    pub fn exit(&self) -> Option<&Exit> {
        if let Presence::Exited(exit) = &self.presence { Some(exit) } else { None }
    }

    pub fn has_failed(&self) -> bool {
        self.exit().is_some_and(|exit| exit.code != Some(0))
    }

    fn was_killed_by_trainctl(&self) -> bool {
        self.was_told_to_die && self.exit().is_some_and(Exit::is_by_sigkill)
    }

    /// Its shim did not see the job out.
    pub fn is_lost(&self) -> bool {
        self.has_started && !self.has_an_exit_record && !self.was_killed_by_trainctl()
    }
}

/// The nodes that have failed, the likeliest cause first.
fn failures(nodes: &[NodeReport]) -> Vec<usize> {
    let mut failed: Vec<usize> = (0..nodes.len()).filter(|index| nodes[*index].has_failed()).collect();
    failed.sort_by_key(|index| {
        let node = &nodes[*index];
        // One that never started must not hide that others have trained.
        (!node.has_started, !node.is_lost(), node.was_killed_by_trainctl(), node.ended_at)
    });
    failed
}

/// The nodes whose logs decide the blame, in the order in which they are tried.
pub fn suspects(nodes: &[NodeReport]) -> Vec<usize> {
    let failed = failures(nodes);
    let may_be_the_cause = |index: &usize| nodes[*index].has_started && !nodes[*index].was_killed_by_trainctl();
    let most = if failed.len() > 1 { MOST_SUSPECTS } else { 0 };
    failed.into_iter().take(most).take_while(may_be_the_cause).collect()
}

/// The earliest to fail, unless its log shows that it only missed another.
pub fn node_at_fault(nodes: &[NodeReport]) -> usize {
    let is_a_cause = |index: &usize| nodes[*index].is_lost() || !nodes[*index].is_a_victim;
    suspects(nodes).into_iter().find(is_a_cause).or(failures(nodes).first().copied()).unwrap_or(0)
}

/// The job has ended only once every node is known to have.
pub fn presence_of(nodes: &[NodeReport]) -> Presence {
    let presences = || nodes.iter().map(|node| &node.presence);
    let unreachable = || presences().find(|presence| matches!(presence, Presence::Unreachable(_)));
    if let Some(presence) = presences().find(|presence| **presence == Presence::Running).or_else(unreachable) {
        return presence.clone();
    }
    let Some(node) = nodes.get(node_at_fault(nodes)) else { return Presence::Unreachable("it has no node".to_owned()) };
    // One that was to be killed may have died of missing the others first.
    let is_to_blame = nodes.len() > 1 && node.has_failed() && (node.is_lost() || !node.was_told_to_die);
    Presence::Exited(Exit { node: is_to_blame.then(|| node.name.clone()), ..node.exit().cloned().unwrap_or_default() })
}

/// A kill leaves these alone, so that they do not pass for nodes that trainctl killed.
pub fn nodes_that_have_ended(nodes: &[NodeReport]) -> Vec<usize> {
    (0..nodes.len()).filter(|index| nodes.len() > 1 && nodes[*index].exit().is_some()).collect()
}

/// The clocks for ending the nodes that are left after one has failed.
#[derive(Debug, Default)]
pub(super) struct Survivors {
    failure_seen: Option<Duration>,
    kill_sent: Option<Duration>,
}

impl Transition<'_> {
    /// As torchrun does for ranks. They would otherwise wait out a collective's timeout.
    ///
    /// The failure must show in every look for a while, so a node that only seemed gone costs nothing.
    pub(super) fn end_the_other_nodes(&mut self) {
        let (uptime, is_steady) = (self.now.uptime, self.state.mount_trouble().is_none());
        let State { run, watch, .. } = &mut *self.state;
        let attempt = run.open_attempt().filter(|attempt| attempt.was_launched() && attempt.is_live());
        let Some((attempt, job)) = attempt.zip(watch.job.latest.as_ref()) else { return };
        let failed = job.nodes.iter().find(|node| node.has_failed()).filter(|_| is_steady);
        let clocks = &mut watch.survivors;
        let Some((node, exit)) = failed.and_then(|node| Some((node, node.exit()?))) else {
            clocks.failure_seen = None;
            return;
        };
        let is_saving = job.signalled || job.progress.saving.is_some() || job.progress.is_leaving();
        let grace = if is_saving { AFTER_A_FAILURE_IN_A_SAVE } else { AFTER_A_FAILURE };
        let due = *clocks.failure_seen.get_or_insert(uptime) + grace;
        if !watch.job.was_asked_since(due) || clocks.kill_sent.is_some_and(|sent| uptime < sent + RESEND) {
            return;
        }
        clocks.kill_sent = Some(uptime);
        if !attempt.ending_nodes {
            let evidence = vec![format!("node {} {exit}", node.name)];
            self.record(Record::EndingNodes { evidence });
        }
        self.kill_the_job();
    }

    pub(super) fn kill_the_job(&mut self) {
        let except = self.state.job().map(|job| nodes_that_have_ended(&job.nodes)).unwrap_or_default();
        self.on_job(JobOperation::Kill { except });
    }
}

#[cfg(test)]
mod tests {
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
        let Presence::Exited(exit) = presence_of(nodes) else { panic!("it has not ended") };
        exit.node
    }

    #[test]
    fn the_first_to_fail_is_blamed_unless_it_only_missed_another() {
        assert_eq!(blamed(&[exited("a", 1, 9), exited("b", 1, 5), exited("c", 0, 1)]).unwrap(), "b");
        let victim = NodeReport { is_a_victim: true, ..exited("b", 1, 5) };
        assert_eq!(blamed(&[exited("a", 1, 9), victim]).unwrap(), "a");
        let lost = NodeReport { has_an_exit_record: false, ..exited("b", 1, 20) };
        assert_eq!(blamed(&[exited("a", 1, 9), lost]).unwrap(), "b");
    }

    #[test]
    fn no_node_is_blamed_for_a_kill_of_trainctls() {
        let killed = |name| NodeReport { was_told_to_die: true, ..exited(name, 137, 1) };
        assert_eq!(blamed(&[killed("a"), killed("b")]), None);
        assert_eq!(blamed(&[killed("a"), exited("b", 1, 9)]).unwrap(), "b");
    }

    #[test]
    fn the_job_has_not_ended_while_a_node_is_out_of_reach() {
        let away = NodeReport { presence: Presence::Unreachable("down".into()), ..NodeReport::default() };
        assert_eq!(presence_of(&[exited("a", 1, 1), away.clone()]), away.presence);
    }
}
