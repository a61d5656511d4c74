//! What a lasting NaN, a spike or a collapse leads to: a word, or a rollback where the user has opted for one.

use std::time::Duration;

use super::Stage;
use crate::config::OnBadLoss;
use crate::domain::loss_watch::{BadLoss, Jump};
use crate::domain::run::machine::Transition;
use crate::domain::run::*;

/// Most spikes are over sooner.
const LINES_BEFORE_A_ROLLBACK: u32 = 20;
/// Spikes that come closer are one incident.
const BETWEEN_SPIKES: Duration = Duration::from_secs(600);

impl Transition<'_> {
    pub(super) fn watch_the_loss(&mut self) {
        let State { run, watch, .. } = &mut *self.state;
        let Some((attempt, job)) = run.open_attempt().zip(watch.job.latest.as_ref()) else { return };
        if matches!(watch.watchdog.stage, Stage::Killing { .. }) {
            return;
        }
        let (settings, losses) = (&attempt.spec.watchdog, &job.losses);
        let may_kill = !attempt.attached && attempt.stop.is_none() && !job.progress.is_leaving();
        let nan = losses.lasting_nan().map(|since| TrainingFault::Nan { since });
        let can_be_redone = |since: u64| {
            let mut saved = watch.checkpoints.latest.iter().flat_map(|report| &report.recent);
            // With the same data it may well come back, and then it belongs to the run.
            saved.any(|step| *step < since) && Some(since) > run.restart_state.spike_redone_to
        };
        let is_for_redoing = |bad: &&BadLoss| {
            bad.bad_lines >= LINES_BEFORE_A_ROLLBACK && can_be_redone(bad.since) && !is_settled(bad, attempt, job)
        };
        let jump = losses.bad.as_ref().filter(|_| nan.is_none() && settings.on_spike == OnBadLoss::Rollback);
        let jump = jump.filter(is_for_redoing).map(|bad| fault_of(bad.as_a_jump()));
        let values = losses.bad.as_ref().and_then(|bad| bad.values);
        if let Some(fault) = nan.filter(|_| settings.on_nan == OnBadLoss::Rollback).or(jump).filter(|_| may_kill) {
            return self.decide_to_kill(KillDecision { fault, why: fault.with_values(values), evidence: Vec::new() });
        }

        let is_calm = watch.watchdog.spike_told.is_none_or(|told| self.now.uptime >= told + BETWEEN_SPIKES);
        // An attached job's log may go back for days.
        let is_current = losses.bad.is_some() || !attempt.attached;
        let jump = losses.last_jump.filter(|jump| is_current && is_calm && Some(jump.since) > attempt.last_spike);
        let news = nan.map(|nan| (nan, values)).or(jump.map(|jump| (fault_of(jump), jump.values)));
        match (news, attempt.bad_loss) {
            (Some((fault, values)), told) if told != Some(fault) => {
                watch.watchdog.spike_told = Some(self.now.uptime);
                self.record(Record::LossWentBad { fault, values });
            }
            (None, Some(_)) if losses.bad.is_none() => self.record(Record::LossRecovered),
            _ => {}
        }
    }
}

fn fault_of(Jump { since, is_a_collapse, .. }: Jump) -> TrainingFault {
    if is_a_collapse { TrainingFault::Collapse { since } } else { TrainingFault::Spike { since } }
}

/// Whether the run has chosen to live with this loss, so that no rollback may undo it.
fn is_settled(bad: &BadLoss, attempt: &Attempt, job: &JobReport) -> bool {
    // The operator may have changed the data, or chosen this very checkpoint.
    let came_with_a_start = attempt.request.is_some() && Some(bad.since) <= job.progress.first_step_line;
    let inherited = attempt.chosen.as_ref().and_then(|point| point.losses.bad.as_ref());
    let was_left_alone = inherited.is_some_and(|it| it.since == bad.since && it.bad_lines >= LINES_BEFORE_A_ROLLBACK);
    came_with_a_start || was_left_alone
}
