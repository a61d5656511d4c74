//! The policy: keep or remove each checkpoint, and why.

use std::cmp::Reverse;
use std::fmt;
use std::time::Duration;

use serde::Serialize;

use crate::config::CheckpointsConfig;
use crate::domain::health::{CheckpointFacts, Exclusion, Health};
use crate::domain::loss_watch::BadLoss;

/// An incomplete checkpoint may be a copy that somebody is still making, on another host perhaps.
const ABANDONED_AFTER: Duration = Duration::from_secs(3600);

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Reason {
    NewestGood,
    Tracked,
    BeingWritten,
    InUse,
    Pinned,
    ReferredTo,
    BeforeBadLoss,
    Unrecognised,
    Unreadable,
    Link,
    Release,
    NonPersistent,
    AheadOfTrackers,
    Unproven,
    ModelAlone,
    NoGoodOneIsNewer,
    NoPolicy,
    /// It was to go, but something changed meanwhile, or it could not be moved.
    Postponed,

    KeepBest,
    KeepEvery,
    KeepLast,
    KeepWithin,
    KeepAtMost,
    NoLossIsKnown,

    NoRuleKeepsIt,
    Damaged,
    OverTheCap,
    SetAside,
}

#[derive(Clone, Debug, Default)]
pub struct Decision {
    pub keep: bool,
    pub reasons: Vec<Reason>,
}

impl Decision {
    pub fn postponed() -> Self {
        Self { keep: true, reasons: vec![Reason::Postponed] }
    }
}

/// The good checkpoint that no prune may be without.
pub fn anchor(checkpoints: &[CheckpointFacts]) -> Option<usize> {
    newest_good_up_to(checkpoints, u64::MAX)
}

fn newest_good_up_to(checkpoints: &[CheckpointFacts], step: u64) -> Option<usize> {
    let good = checkpoints.iter().enumerate().filter(|(_, facts)| facts.is_good() && facts.step <= step);
    good.max_by_key(|(_, facts)| facts.step).map(|(index, _)| index)
}

/// One decision for each checkpoint, in the order given.
pub fn plan(checkpoints: &[CheckpointFacts], policy: &CheckpointsConfig, bad_loss: Option<&BadLoss>) -> Vec<Decision> {
    let mut reasons = whatever_the_policy(checkpoints, bad_loss);
    let protected: Vec<bool> = reasons.iter().map(|reasons| !reasons.is_empty()).collect();
    for (index, reason) in by_policy(checkpoints, policy) {
        reasons[index].push(reason);
    }
    let decide = |(facts, reasons): (&CheckpointFacts, Vec<Reason>)| match reasons.is_empty() {
        false => Decision { keep: true, reasons },
        true if !policy.prunes() => Decision { keep: true, reasons: vec![Reason::NoPolicy] },
        true if facts.is_damaged() => Decision { keep: false, reasons: vec![Reason::Damaged] },
        true => Decision { keep: false, reasons: vec![Reason::NoRuleKeepsIt] },
    };
    let mut decisions: Vec<Decision> = checkpoints.iter().zip(reasons).map(decide).collect();
    if let Some(cap) = policy.keep_at_most {
        fit_under(cap.0, checkpoints, &protected, &mut decisions);
    }
    decisions
}

/// As [`plan`], where damage may be a wrong answer of the file system: what would stay if it were whole stays.
pub fn plan_in_doubt(
    checkpoints: &[CheckpointFacts],
    policy: &CheckpointsConfig,
    bad_loss: Option<&BadLoss>,
) -> Vec<Decision> {
    let mut decisions = plan(checkpoints, policy, bad_loss);
    let mut supposed = checkpoints.to_vec();
    for (index, decision) in decisions.iter_mut().enumerate() {
        if !decision.keep && checkpoints[index].is_damaged() {
            supposed[index].health = Health::Complete;
            let if_whole = plan(&supposed, policy, bad_loss).swap_remove(index);
            supposed[index].health = checkpoints[index].health;
            if if_whole.keep {
                *decision = if_whole;
            }
        }
    }
    decisions
}

fn whatever_the_policy(checkpoints: &[CheckpointFacts], bad_loss: Option<&BadLoss>) -> Vec<Vec<Reason>> {
    let newest_good = anchor(checkpoints).map(|index| checkpoints[index].step);
    // With a sparse log, the loss went bad somewhere between two lines: both ends get a checkpoint. A step's loss is
    // that of the weights before it, so the last good line vouches only for those.
    let before = |step: Option<u64>| step?.checked_sub(1);
    let bounds =
        bad_loss.into_iter().flat_map(|bad| [before(bad.last_good), bad.last_good, before(Some(bad.since))]).flatten();
    let before_bad_loss: Vec<usize> = bounds.filter_map(|step| newest_good_up_to(checkpoints, step)).collect();
    let reasons = |(index, facts): (usize, &CheckpointFacts)| {
        let may_grow = facts.health == Health::Incomplete && facts.age < ABANDONED_AFTER;
        let rules = [
            (facts.is_good() && Some(facts.step) == newest_good, Reason::NewestGood),
            (facts.tracked, Reason::Tracked),
            (facts.health == Health::Writing || may_grow && facts.exclusion.is_none(), Reason::BeingWritten),
            (facts.in_use, Reason::InUse),
            (facts.pinned, Reason::Pinned),
            (facts.referred_to, Reason::ReferredTo),
            (before_bad_loss.contains(&index), Reason::BeforeBadLoss),
            (
                facts.is_damaged() && Some(facts.step) >= newest_good && facts.exclusion.is_none(),
                Reason::NoGoodOneIsNewer,
            ),
        ];
        let exclusion = facts.exclusion.map(|exclusion| match exclusion {
            Exclusion::Unrecognised => Reason::Unrecognised,
            Exclusion::Unreadable => Reason::Unreadable,
            Exclusion::Link => Reason::Link,
            Exclusion::Release => Reason::Release,
            Exclusion::NonPersistent => Reason::NonPersistent,
            Exclusion::Ahead => Reason::AheadOfTrackers,
            Exclusion::Unproven => Reason::Unproven,
            Exclusion::ModelAlone => Reason::ModelAlone,
        });
        rules.into_iter().filter_map(|(holds, reason)| holds.then_some(reason)).chain(exclusion).collect()
    };
    checkpoints.iter().enumerate().map(reasons).collect()
}

/// A damaged checkpoint fills no quota, but stays wherever a good one would: part of it may be worth having.
fn by_policy(checkpoints: &[CheckpointFacts], policy: &CheckpointsConfig) -> Vec<(usize, Reason)> {
    let mut newest_first: Vec<(usize, &CheckpointFacts)> =
        checkpoints.iter().enumerate().filter(|(_, facts)| facts.exclusion.is_none()).collect();
    newest_first.sort_by_key(|(_, facts)| Reverse(facts.step));
    let mut kept = Vec::new();

    let mut scored: Vec<(usize, f64)> = newest_first
        .iter()
        .filter(|(_, facts)| facts.is_good())
        .filter_map(|(index, facts)| Some((*index, facts.validation_loss.filter(|loss| loss.is_finite())?)))
        .collect();
    scored.sort_by(|a, b| a.1.total_cmp(&b.1));
    kept.extend(scored.iter().take(policy.keep_best.unwrap_or(0)).map(|(index, _)| (*index, Reason::KeepBest)));

    let only_best = policy.keep_best.is_some() && !CheckpointsConfig { keep_best: None, ..policy.clone() }.chooses();
    let (mut newer, mut newer_periodic) = (0, 0);
    for (index, facts) in newest_first {
        let rank = if facts.from_a_stop { newer } else { newer_periodic };
        let rules = [
            (policy.keep_every.is_some_and(|every| facts.step.is_multiple_of(every)), Reason::KeepEvery),
            (policy.keep_last.is_some_and(|last| rank < last), Reason::KeepLast),
            (policy.keep_within.is_some_and(|within| facts.age <= within.0), Reason::KeepWithin),
            (policy.keep_at_most.is_some() && !policy.chooses(), Reason::KeepAtMost),
            (only_best && scored.is_empty(), Reason::NoLossIsKnown),
        ];
        kept.extend(rules.into_iter().filter_map(|(holds, reason)| holds.then_some((index, reason))));
        newer += usize::from(facts.is_good());
        newer_periodic += usize::from(facts.is_good() && !facts.from_a_stop);
    }
    kept
}

/// Gives up first what is soonest replaced: the recent before the milestones, and those before the best.
fn fit_under(cap: u64, checkpoints: &[CheckpointFacts], protected: &[bool], decisions: &mut [Decision]) {
    let kept = || (0..checkpoints.len()).filter(|index| decisions[*index].keep);
    let counted = |index: usize| if checkpoints[index].is_good() { checkpoints[index].bytes } else { 0 };
    let mut total = kept().map(counted).fold(0, u64::saturating_add);
    let worth = |index: usize| {
        let rules = [Reason::KeepLast, Reason::KeepEvery, Reason::KeepBest];
        rules.iter().rposition(|rule| decisions[index].reasons.contains(rule))
    };
    let mut cheapest_first: Vec<usize> = kept().filter(|index| !protected[*index]).collect();
    cheapest_first.sort_by_cached_key(|index| (worth(*index), checkpoints[*index].step));
    for index in cheapest_first {
        if total <= cap {
            break;
        }
        total = total.saturating_sub(counted(index));
        decisions[index] = Decision { keep: false, reasons: vec![Reason::OverTheCap] };
    }
}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::NewestGood => "the newest good one",
            Self::Tracked => "a tracker names it",
            Self::BeingWritten => "it may still be being written",
            Self::InUse => "it is being read",
            Self::Pinned => "pinned",
            Self::ReferredTo => "a link or a job argument names it",
            Self::BeforeBadLoss => "the last from before the loss went bad",
            Self::Unrecognised => "not recognised",
            Self::Unreadable => "it cannot be read",
            Self::Link => "a link",
            Self::Release => "the release checkpoint",
            Self::NonPersistent => "non-persistent, so the job's own to remove",
            Self::AheadOfTrackers => "past the trackers",
            Self::Unproven => "nothing shows yet that its save finished",
            Self::ModelAlone => "the model alone, so not one to resume from",
            Self::NoGoodOneIsNewer => "no good one is newer",
            Self::NoPolicy => "no keep_* key is set",
            Self::Postponed => "left for the next prune",
            Self::KeepBest => "keep_best",
            Self::KeepEvery => "keep_every",
            Self::KeepLast => "keep_last",
            Self::KeepWithin => "keep_within",
            Self::KeepAtMost => "within keep_at_most",
            Self::NoLossIsKnown => "keep_best is the only rule, and no validation loss is known",
            Self::NoRuleKeepsIt => "no rule keeps it",
            Self::Damaged => "damaged, and no rule keeps it",
            Self::OverTheCap => "over keep_at_most",
            Self::SetAside => "set aside",
        })
    }
}
