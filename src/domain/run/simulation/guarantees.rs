//! Checks each record and each reply against what has really happened in the world.

use super::Simulation;
use crate::domain::run::{AttemptResult, JournalEntry, Record, Reply, StopKind, StopRequest, UNSTEERABLE};

impl Simulation {
    /// Checks a record against the world and the journal so far, and then appends it.
    pub(super) fn record(&mut self, entry: JournalEntry) {
        match &entry.record {
            Record::StopRequested(StopRequest { kind: StopKind::DiskFull { .. }, .. }) => {
                assert!(self.world.is_out_of_room(), "stopped for a disk that has room");
                self.count("disk full");
            }
            Record::StopRequested(request) if !request.too_late => self.remember_trained_step(&request.request),
            Record::SaveRequested { request, by } => {
                self.count(format!("save for {by}"));
                self.remember_trained_step(request);
            }
            Record::ChangeApplied { .. } => self.count("change applied"),
            Record::ChangeRefused { .. } => self.count("change refused"),
            Record::Launching { .. } => self.check_that_a_launch_is_wanted(),
            Record::Ending { why, .. } => self.count(format!("{why:?}")),
            Record::EndingNodes { .. } => self.count("ending nodes"),
            Record::OutageBegan(_) => assert!(self.replay_journal().outage.is_none(), "one outage was recorded twice"),
            Record::OutageEnded { .. } => {
                assert!(self.replay_journal().outage.is_some(), "an outage ended that never began");
            }
            Record::CheckpointSaved { step, .. } => {
                let known = self.replay_journal().checkpoint;
                assert!(known.is_none_or(|known| known.step <= *step), "a checkpoint was forgotten");
            }
            Record::Ended { end, .. } => self.check_result(end),
            Record::KillDecided(decision) => self.count(format!("{:?}", decision.fault)),
            Record::StopTimedOut { withdrawn, .. } => self.count(format!("timed out, withdrawn: {withdrawn}")),
            _ => {}
        }
        // The entry goes through JSON, as in the real journal.
        self.journal.push(serde_json::from_str(&serde_json::to_string(&entry).unwrap()).unwrap());
    }

    /// Notes how far the job has really trained, which is what the receipt for this stop request will have to cover.
    fn remember_trained_step(&mut self, request: &str) {
        if let Some(attempt) = self.replay_journal().open_attempt()
            && let Some(caller) = self.callers.iter_mut().find(|caller| caller.request.id == request)
        {
            caller.trained_before_request.get_or_insert((attempt.id(), self.world.trained(&attempt.id())));
        }
    }

    fn check_result(&mut self, result: &AttemptResult) {
        let run = self.replay_journal();
        let (Some(attempt), Some(failure)) = (run.open_attempt(), &result.failure) else { return };
        if failure.message.starts_with(UNSTEERABLE) {
            assert!(!self.world.has_the_hook(), "a job that can be steered was failed");
            self.count("could not apply its changes");
        }
        if let Some(blamed) = &failure.node {
            assert_eq!(Some(blamed), self.world.node_that_failed(&attempt.id()).as_ref(), "the wrong node is blamed");
            self.count("blamed");
        }
        if attempt.outage_mount.is_some() && attempt.stop.is_none() && attempt.was_launched() {
            let restarts = result.restart.as_ref().map(|restart| restart.number);
            assert_eq!(restarts, Some(run.restart_state.restarts_without_progress), "an outage cost a restart");
            self.count("waited out");
        }
    }

    /// Checks that an operator's stop always wins: unless it was withdrawn, only a later request may launch the job.
    fn check_that_a_launch_is_wanted(&self) {
        let mut withdrawn = Vec::new();
        for entry in self.journal.iter().rev() {
            match &entry.record {
                Record::StopTimedOut { request, withdrawn: true, .. } => withdrawn.push(request),
                Record::StopRequested(StopRequest { request, .. }) if withdrawn.contains(&request) => {}
                Record::StartRequested { .. }
                | Record::StopRequested(StopRequest { kind: StopKind::Restart { .. }, .. }) => return,
                Record::StopRequested(StopRequest { kind: StopKind::Interrupted, .. }) => {}
                Record::StopRequested(_) | Record::LaunchCancelled { .. } => break,
                _ => {}
            }
        }
        panic!("launched against an operator's stop");
    }

    /// Hands a reply to its caller, and checks that a successful receipt tells the truth.
    pub(super) fn check_reply(&mut self, request: &str, reply: &Reply) {
        let Some(index) = self.callers.iter().position(|caller| caller.request.id == request) else { return };
        let caller = self.callers.remove(index);
        let (Reply::Stopped { receipt, .. } | Reply::Saved { receipt }) = reply else { return };
        let is_a_save = matches!(reply, Reply::Saved { .. });
        self.count(format!("{}{:?}", if is_a_save { "save: " } else { "" }, receipt.outcome));
        if receipt.is_success()
            && let Some((attempt, trained)) = caller.trained_before_request
        {
            assert!(
                receipt.step.unwrap_or(0) >= trained || trained == 0,
                "step {trained} was trained before the request, yet: {receipt:?}"
            );
            assert!(receipt.step.is_none_or(|step| self.world.has_saved(step)), "no such checkpoint: {receipt:?}");
            assert!(is_a_save || !self.world.is_live(&attempt), "a receipt for a job that still runs");
        }
    }
}
