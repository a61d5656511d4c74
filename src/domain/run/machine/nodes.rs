//! Kills the remaining nodes of a job once one node has failed, as torchrun does for the ranks on a node.
//!
//! Without this, the other nodes would block until a collective times out, typically after ten minutes.

use std::time::Duration;

use super::{State, Transition, is_time_to_send};
use crate::domain::run::{Exit, NodeReport, Record};

/// The time that the other nodes get to log errors of their own.
const GRACE_PERIOD: Duration = Duration::from_secs(3);
/// A node that fails on its way out must not cost the last files of a save that the others are writing.
const GRACE_PERIOD_IN_A_SAVE: Duration = Duration::from_secs(120);

/// The timers for killing the remaining nodes.
#[derive(Debug, Default)]
pub(super) struct NodeFailureTimers {
    /// Since when every report has shown a failed node.
    failed_since: Option<Duration>,
    kill_sent_at: Option<Duration>,
}

impl Transition<'_> {
    /// Kills the job once a node's failure has shown in every report for the grace period.
    ///
    /// A node that only seemed to be gone for a moment therefore costs nothing.
    pub(super) fn kill_remaining_nodes(&mut self) {
        let uptime = self.now.uptime;
        let mounts_are_healthy = self.state.mounts_are_healthy();
        let State { run, observed, .. } = &mut *self.state;
        let Some(attempt) = run.live_attempt().filter(|attempt| attempt.was_launched()) else { return };
        let Some(job) = observed.job.latest() else { return };
        let timers = &mut observed.node_failure;

        let failure = if mounts_are_healthy { first_failure(&job.nodes) } else { None };
        let Some((node, exit)) = failure else {
            timers.failed_since = None;
            return;
        };
        let may_be_saving = job.signalled || job.progress.saving.is_some() || job.progress.is_exiting();
        let grace_period = if may_be_saving { GRACE_PERIOD_IN_A_SAVE } else { GRACE_PERIOD };
        let failed_since = *timers.failed_since.get_or_insert(uptime);
        if !observed.job.is_fresh_since(failed_since + grace_period) {
            return;
        }
        if !is_time_to_send(&mut timers.kill_sent_at, uptime) {
            return;
        }

        if !attempt.ending_nodes {
            let evidence = vec![format!("node {} {exit}", node.name)];
            self.record(Record::EndingNodes { evidence });
        }
        self.kill_job();
    }
}

/// The first node in the list that has failed, with its exit.
fn first_failure(nodes: &[NodeReport]) -> Option<(&NodeReport, &Exit)> {
    let node = nodes.iter().find(|node| node.has_failed())?;
    Some((node, node.exit()?))
}
