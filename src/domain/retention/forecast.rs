//! How many more saves fit on the disk, with the policy pruning after each.

use std::fmt;
use std::time::Duration;

use bytesize::ByteSize;
use serde::{Deserialize, Serialize};

use super::plan;
use crate::config::CheckpointsConfig;
use crate::domain::health::CheckpointFacts;
use crate::domain::loss_watch::BadLoss;
use crate::domain::space::Space;
use crate::text;

/// How far ahead a policy is played, less far where each plan is a large one.
const MOST_SAVES: usize = 1000;
const MOST_DECISIONS: usize = 200_000;
const FEW_SAVES: u64 = 5;
const FEW_HOURS: f64 = 24.0;

/// What is known of how saves come and go.
#[derive(Clone, Copy, Debug, Default)]
pub struct SaveRate {
    pub steps_per_save: Option<u64>,
    pub seconds_per_step: Option<f64>,
    pub target: Option<u64>,
    pub cannot_prune: bool,
    /// By a rule of its own, which this forecast cannot play.
    pub job_prunes: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Forecast {
    pub outlook: Outlook,
    pub free_bytes: u64,
    pub free_inodes: Option<u64>,
    /// What one save takes, once there has been one.
    pub save_bytes: Option<u64>,
    pub save_inodes: Option<u64>,
    /// With no pruning.
    pub saves_by_bytes: Option<u64>,
    pub saves_by_inodes: Option<u64>,
    /// With pruning. `None` beside a known `save_bytes` means that no end is in sight.
    pub saves_left: Option<u64>,
    pub hours_left: Option<f64>,
    /// A real write failed, whatever the file system says is free.
    pub write_error: Option<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, PartialOrd, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Outlook {
    #[default]
    Ample,
    Low,
    /// After the next save and its prune, another would not fit.
    OneSave,
    Full,
}

pub fn forecast(
    checkpoints: &[CheckpointFacts],
    policy: &CheckpointsConfig,
    bad_loss: Option<&BadLoss>,
    free: Space,
    pace: SaveRate,
) -> Forecast {
    let free_inodes = Some(free.inodes).filter(|inodes| *inodes != u64::MAX);
    let unknown = Forecast { free_bytes: free.bytes, free_inodes, ..Forecast::default() };
    let mut good: Vec<&CheckpointFacts> = checkpoints.iter().filter(|facts| facts.is_good()).collect();
    good.sort_by_key(|facts| std::cmp::Reverse(facts.step));
    // One at step 0 is converted weights, with no optimizer state to show what a save takes.
    let Some(newest) = good.first().filter(|newest| newest.step > 0) else { return unknown };
    let save = Space { bytes: newest.room.bytes + newest.room.bytes / 64, inodes: newest.room.inodes };

    let mut periodic = good.iter().filter(|facts| !facts.from_a_stop);
    let last_two = periodic.next().zip(periodic.next());
    let seen_interval = last_two.map(|(last, before)| last.step - before.step);
    let interval = pace.steps_per_save.or(seen_interval).filter(|steps| *steps > 0);
    let seconds_per_save = interval.zip(pace.seconds_per_step).map(|(steps, seconds)| steps as f64 * seconds);
    let saves_by_bytes = free.bytes.checked_div(save.bytes);
    let saves_by_inodes = free_inodes.and_then(|inodes| inodes.checked_div(save.inodes));
    let unpruned = saves_by_bytes.into_iter().chain(saves_by_inodes).min();
    let between = (seconds_per_save.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok()))
        .or(last_two.and_then(|(last, before)| before.age.checked_sub(last.age)));
    let saves_left = match policy.prunes() && !pace.cannot_prune {
        true => {
            let future = Future { newest, save, interval, between: between.unwrap_or_default() };
            future.saves_that_fit(checkpoints.to_vec(), policy, bad_loss, free)
        }
        false => unpruned,
    };
    let hours_left = saves_left.zip(seconds_per_save).map(|(saves, seconds)| saves as f64 * seconds / 3600.0);

    let needed = pace.target.zip(interval).map(|(target, steps)| match target > newest.step {
        true => target.div_ceil(steps) - newest.step / steps,
        false => 0,
    });
    let too_few = |saves: &u64| needed.is_none_or(|needed| *saves < needed);
    // No job is stopped on a guess.
    let is_sure = !pace.job_prunes && (between.is_some() || policy.keep_within.is_none());
    let outlook = match saves_left.filter(too_few) {
        Some(0) if is_sure => Outlook::Full,
        Some(1) if is_sure => Outlook::OneSave,
        // A stop's checkpoint pushes no other out.
        _ if unpruned.filter(too_few).is_some_and(|saves| saves < 2) => Outlook::Low,
        Some(left) if left <= FEW_SAVES || hours_left.is_some_and(|hours| hours <= FEW_HOURS) => Outlook::Low,
        _ => Outlook::Ample,
    };
    Forecast {
        outlook,
        save_bytes: Some(save.bytes),
        save_inodes: Some(save.inodes),
        saves_by_bytes,
        saves_by_inodes,
        saves_left,
        hours_left,
        ..unknown
    }
}

/// The saves to come, each like the newest.
struct Future<'a> {
    newest: &'a CheckpointFacts,
    save: Space,
    interval: Option<u64>,
    between: Duration,
}

impl Future<'_> {
    fn saves_that_fit(
        &self,
        mut checkpoints: Vec<CheckpointFacts>,
        policy: &CheckpointsConfig,
        bad_loss: Option<&BadLoss>,
        mut free: Space,
    ) -> Option<u64> {
        let (mut step, interval, mut decisions_made) = (self.newest.step, self.interval.unwrap_or(1), 0);
        for saves in 0..MOST_SAVES as u64 {
            if !free.holds(self.save) {
                return Some(saves);
            }
            if decisions_made > MOST_DECISIONS && saves > FEW_SAVES {
                break;
            }
            for facts in &mut checkpoints {
                (facts.tracked, facts.in_use, facts.age) = (false, false, facts.age.saturating_add(self.between));
            }
            step = (step - step % interval).checked_add(interval)?;
            checkpoints.push(CheckpointFacts {
                step,
                bytes: self.newest.bytes,
                room: self.save,
                ..CheckpointFacts::default()
            });
            free = free.minus(self.save);
            let mut decisions = plan(&checkpoints, policy, bad_loss).into_iter();
            decisions_made += checkpoints.len();
            checkpoints.retain(|facts| {
                let keep = decisions.next().is_none_or(|decision| decision.keep);
                free = if keep { free } else { free.plus(facts.room) };
                keep
            });
        }
        None
    }
}

impl Forecast {
    /// A failed write may be this user's quota and not the job's, so it is told of and stops nothing.
    pub fn concern(&self) -> Option<Outlook> {
        self.write_error
            .as_ref()
            .map(|_| Outlook::Full)
            .or(Some(self.outlook))
            .filter(|outlook| *outlook > Outlook::Ample)
    }

    /// What is wrong, and the ways out.
    pub fn warning(&self) -> Option<String> {
        let state = match self.concern()? {
            Outlook::Ample => return None,
            Outlook::Low => "the checkpoint disk is filling up",
            Outlook::OneSave => "the checkpoint disk has room for only one more save",
            Outlook::Full => "the checkpoint disk has no room for another save",
        };
        Some(format!(
            "{state} ({self}). Free some space, keep fewer with the keep_* keys, or run `trainctl prune --set-aside`"
        ))
    }
}

impl fmt::Display for Forecast {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let save = self.save_bytes.zip(self.save_inodes).filter(|_| self.write_error.is_none());
        match (save, self.saves_left) {
            (None, _) => {}
            (Some(_), None) if self.outlook == Outlook::Low => write!(
                f,
                "with pruning, no end is in sight, but a stop's checkpoint would take the last of the room; "
            )?,
            (Some(_), None) => write!(f, "with pruning, no end is in sight; ")?,
            (Some(_), Some(saves)) => {
                let time = self.hours_left.and_then(|hours| Duration::try_from_secs_f64(hours * 3600.0).ok());
                let time = time.filter(|_| saves > 0).map(|time| format!(", or {}", text::span(time)));
                write!(f, "room for {}{}; ", text::count(saves, "more save"), time.unwrap_or_default())?
            }
        }
        write!(f, "{}", ByteSize(self.free_bytes))?;
        self.free_inodes.iter().try_for_each(|inodes| write!(f, " and {}", text::count(*inodes, "inode")))?;
        write!(f, " free")?;
        self.write_error.iter().try_for_each(|error| write!(f, ", yet a write fails: {error}"))?;
        save.iter().try_for_each(|(bytes, inodes)| {
            write!(f, "; a save takes {} and {}", ByteSize(*bytes), text::count(*inodes, "inode"))
        })
    }
}
