//! What somebody should hear of after a prune.

use bytesize::ByteSize;

use super::CheckpointManager;
use crate::checkpoint::Catalog;
use crate::checkpoint::prune::Pruned;
use crate::domain::framework::{self, DeclaredSettings};
use crate::domain::health::{Exclusion, Flaw, Health};

impl CheckpointManager {
    /// Each reads the same for as long as it holds, so that the journal has it once.
    pub fn warnings(&self, pruned: &Pruned) -> Vec<String> {
        let (catalog, policy) = (&pruned.catalog, &self.config.checkpoints);
        let kept = || pruned.kept();
        let mut warnings = Vec::new();
        if policy.prunes() || kept().any(|entry| entry.facts.pinned) {
            warnings.extend(self.upstream_retention(catalog));
        }
        warnings.extend(self.tracker_warning(catalog));
        let troubled = kept()
            .filter(|entry| {
                entry.facts.health == Health::Corrupt || entry.facts.exclusion == Some(Exclusion::Unreadable)
            })
            .filter(|entry| !(matches!(entry.flaw, Some(Flaw::Unknown { .. })) && self.folder.is_on_a_network()));
        warnings.extend(troubled.map(|entry| {
            let problem = entry.problem().unwrap_or_default();
            format!("the checkpoint of step {} does not count as good: {problem}", entry.found.step)
        }));
        let good = || kept().filter(|entry| entry.facts.is_good());
        let troubled = || kept().filter(|entry| entry.facts.is_damaged());
        if let Some(last) =
            troubled().last().filter(|_| policy.prunes() && good().count() == 0 && troubled().count() > 1)
        {
            let problem = last.problem().unwrap_or_default();
            warnings.push(format!("no checkpoint is good ({problem}), so none is removed; check job.framework"));
        }
        let known = catalog.entries.iter().any(|entry| entry.facts.validation_loss.is_some());
        if policy.keep_best.is_some()
            && !known
            && catalog.entries.iter().filter(|entry| entry.facts.is_good()).count() > 1
        {
            let fix = match catalog.has_a_log() {
                true => "have the job validate at the steps at which it saves",
                false => "pass the job's log as `trainctl prune --log FILE`, or use `trainctl attach`",
            };
            warnings.push(format!("keep_best keeps nothing, since no checkpoint has a known validation loss; {fix}"));
        }
        let total = good().map(|entry| entry.facts.bytes).fold(0, u64::saturating_add);
        if let Some(cap) = policy.keep_at_most.filter(|cap| total > cap.0) {
            warnings.push(format!(
                "the checkpoints that are never removed exceed keep_at_most ({}); see `trainctl prune --dry-run`",
                ByteSize(cap.0)
            ));
        }
        warnings
    }

    /// A live job's trackers are at odds for an instant in every save.
    pub fn tracker_warning(&self, catalog: &Catalog) -> Option<String> {
        let problem = catalog.tracker_problem.as_ref().filter(|_| !self.activity.live)?;
        Some(format!("{problem}; `trainctl start` repairs the trackers before it launches"))
    }

    pub fn upstream_retention(&self, catalog: &Catalog) -> Option<String> {
        let asked: DeclaredSettings =
            framework::settings_among(self.config.job.args.iter().map(|word| word.0.as_str()));
        let setting = asked.own_retention.or_else(|| catalog.settings().next()?.own_retention.clone())?;
        Some(format!(
            "the job prunes too ({setting}), and minds neither pins, keep_* keys nor damage; turn that setting off"
        ))
    }
}
