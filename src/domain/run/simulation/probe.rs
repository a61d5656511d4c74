//! The simulated steering hook, which does to the simulated trainer what `trainctl_steering.py` does to Megatron.

use crate::domain::run::SteeringReport;
use crate::domain::steering::{AppliedChanges, SteeringSpec};

/// How one step was trained: its learning rate scale, and whether it was skipped.
pub type StepTreatment = (f64, bool);

pub fn treatment(changes: &AppliedChanges, step: u64) -> StepTreatment {
    (changes.scale_at(step), changes.is_skipped(step))
}

/// The hook in one attempt's job.
#[derive(Debug, Default)]
pub struct SimulatedProbe {
    /// The steering file.
    pub file: SteeringSpec,
    /// The probe's events.
    pub report: SteeringReport,
    changes: AppliedChanges,
}

impl SimulatedProbe {
    /// Called before each step. Returns how the step is trained, or `None` if the job fails instead.
    pub fn before_step(&mut self, step: u64, all_ranks_have_the_hook: bool) -> Option<StepTreatment> {
        let is_first_step = self.report == SteeringReport::default();
        if is_first_step && all_ranks_have_the_hook {
            self.report.is_steerable = true;
            self.changes = self.file.applied.clone();
            self.apply_pending(step);
        } else if is_first_step {
            self.report.obstacle = Some("a rank lacks the hook".into());
            if self.file.is_required {
                return None;
            }
        }
        Some(treatment(&self.changes, step))
    }

    /// Called after each step. Returns whether the job is to save it.
    pub fn after_step(&mut self, step: u64) -> bool {
        if !self.report.is_steerable {
            return false;
        }
        self.apply_pending(step + 1);
        let mut should_save = false;
        for request in &self.file.saves {
            should_save |= !self.report.accepted.contains_key(request);
            self.report.accepted.entry(request.clone()).or_insert(step);
        }
        should_save
    }

    fn apply_pending(&mut self, step: u64) {
        for pending in &self.file.pending {
            if !self.report.accepted.contains_key(&pending.request) {
                self.report.accepted.insert(pending.request.clone(), step);
                self.changes.apply(pending.change, step);
            }
        }
    }
}
