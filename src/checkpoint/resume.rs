//! Before a launch: choose the checkpoint to resume from, prove it, and leave the job no way to choose another.

use std::collections::HashMap;
use std::path::PathBuf;

use anyhow::{Context, Result, bail};

use super::aside::{self, Cause};
use super::catalog::{Activity, Catalog, Entry, Tracked};
use super::folder::{Folder, Found, Kind};
use super::hash::Effort;
use super::rollback;
use super::shards::METADATA;
use crate::retention::Health;
use crate::run::{Heritage, Record, ResumePoint, SetAside};

const ABANDONED: &str = "both trackers name an earlier step";

/// `tell` gets what is done, as it is done. The caller holds the owner record.
pub fn prepare(
    folder: &Folder,
    heritage: &Heritage,
    fresh: bool,
    effort: Effort<'_>,
    tell: &dyn Fn(Record),
) -> Result<ResumePoint> {
    rollback::finish_an_undo(folder)?;
    let activity = Activity::default();
    let catalog = Catalog::read(folder, &activity)?;
    let mut choice = Choice { folder, catalog: &catalog, heritage, effort, tell, unfit: HashMap::new() };
    let (persistent, transient) = if fresh { (choice.at_step_0()?, None) } else { choice.choose()? };
    let is_suspect = |entry: &Entry| entry.problem.is_none() && choice.suspicion(entry).is_some();
    let leaves_a_suspect = catalog.entries.iter().any(is_suspect);
    let (unfit, base) = (choice.unfit, persistent.map(|found| found.step));

    let lock = folder.lock()?;
    let now = rollback::still_with(folder, &activity, &persistent.into_iter().chain(transient).collect::<Vec<_>>())?;
    let is_in_the_way = |entry: &&Entry| {
        let Found { step, kind, path, .. } = &entry.found;
        let limit = if *kind == Kind::NonPersistent { transient.map(|found| found.step).or(base) } else { base };
        let is_litter =
            folder.layout.megatron && never_sealed(entry) && !entry.facts.pinned && entry.facts.apart.is_none();
        entry.is_recognised() && (Some(*step) > limit || unfit.contains_key(path) || is_litter)
    };
    let mut leaving: Vec<Entry> = now.entries.iter().filter(is_in_the_way).cloned().collect();
    for entry in &mut leaving {
        entry.problem = unfit.get(&entry.found.path).cloned().or(entry.problem.take());
    }
    let cause = match leaving.iter().any(|entry| entry.problem.is_none()) {
        _ if fresh => Cause::Fresh,
        _ if leaves_a_suspect => Cause::Suspect,
        true => Cause::Abandoned,
        false => Cause::Damaged,
    };
    let notes_up_to = transient.map(|found| found.step).or(base).filter(|_| !fresh);
    let (batch, _) = aside::set_aside(folder, &lock, &now, &leaving.iter().collect::<Vec<_>>(), cause, notes_up_to)?;
    if let Some(batch) = batch {
        let why = |problem: &Option<String>| {
            problem.clone().filter(|_| !fresh).unwrap_or_else(|| if fresh { "--fresh" } else { ABANDONED }.to_owned())
        };
        let checkpoints =
            batch.items.iter().map(|item| SetAside { step: item.step, why: why(&item.problem) }).collect();
        tell(Record::SetAside { batch: batch.number, path: batch.path, checkpoints });
    }
    rollback::point_trackers(folder, &lock, persistent)?;
    let named = now.persistent.by_text.map(|index| &now.entries[index].found.path);
    let moved =
        folder.layout.tracked && (now.tracker_problem.is_some() || named != persistent.map(|found| &found.path));
    if let Some(step) = base.filter(|_| moved && !fresh) {
        tell(Record::TrackersRepaired { step, problem: now.tracker_problem.clone() });
    }
    Ok(ResumePoint {
        checkpoint: persistent.and_then(Found::checkpoint),
        non_persistent: transient.and_then(Found::checkpoint),
    })
}

fn never_sealed(entry: &Entry) -> bool {
    entry.facts.health == Health::Incomplete && !entry.found.path.join(METADATA).exists()
}

struct Choice<'a> {
    folder: &'a Folder,
    catalog: &'a Catalog,
    heritage: &'a Heritage,
    effort: Effort<'a>,
    tell: &'a dyn Fn(Record),
    /// Those that were tried, and why each will not do.
    unfit: HashMap<PathBuf, String>,
}

impl<'a> Choice<'a> {
    /// The persistent checkpoint, and a non-persistent one that the job may prefer to it.
    fn choose(&mut self) -> Result<(Option<&'a Found>, Option<&'a Found>)> {
        let (own, abandoned) = self.candidates(Kind::Persistent);
        let persistent = self.first_good(own.iter().chain(&abandoned).copied())?;
        let step = persistent.map(|found| found.step);
        // Whoever turned the trackers back meant that for every kind.
        let turned_back = abandoned.iter().any(|entry| Some(entry.found.step) > step && entry.problem.is_none());
        let transient = self.candidates(Kind::NonPersistent).0.into_iter();
        let wins = |entry: &&Entry| Some(entry.found.step) == step || Some(entry.found.step) > step && !turned_back;
        let transient = self.first_good(transient.filter(wins))?;
        if persistent.is_some() {
            return Ok((persistent, transient));
        }
        if transient.is_none() {
            self.check_that_nothing_was_ever_saved()?;
        }
        match self.at_step_0()? {
            None if transient.is_none()
                && self.catalog.entries.iter().any(|entry| entry.found.step == 0 && entry.is_recognised()) =>
            {
                Err(self.refusal())
            }
            weights => Ok((weights, transient)),
        }
    }

    /// Converted weights, with which a run that has trained nothing begins.
    fn at_step_0(&mut self) -> Result<Option<&'a Found>> {
        let mut entries: Vec<&Entry> =
            self.catalog.entries.iter().filter(|entry| entry.found.step == 0 && entry.is_recognised()).collect();
        entries.sort_by_key(|entry| !entry.facts.tracked);
        self.first_good(entries.into_iter())
    }

    /// Newest first: the run's own, and those that somebody has turned the trackers back from.
    fn candidates(&self, kind: Kind) -> (Vec<&'a Entry>, Vec<&'a Entry>) {
        let Tracked { trackers, by_text, by_state } = self.catalog.tracked(kind);
        let named = match (&trackers.text, &trackers.state) {
            (Some(_), Some(_)) => by_text.filter(|_| by_text == by_state),
            (Some(_), None) => *by_text,
            (None, _) => *by_state,
        };
        let named = named.map(|index| self.catalog.entries[index].found.step).filter(|step| *step > 0);
        // The job died between its last file and the trackers.
        let unconfirmed = self.catalog.ledger.progress.saving;
        let is_own = |entry: &&Entry| {
            named.is_none_or(|named| entry.found.step <= named) || entry.sealed && Some(entry.found.step) == unconfirmed
        };
        let entries = self.catalog.entries.iter().rev();
        entries
            .filter(|entry| entry.found.kind == kind && entry.found.step > 0 && entry.is_recognised())
            .partition(is_own)
    }

    fn first_good(&mut self, candidates: impl Iterator<Item = &'a Entry>) -> Result<Option<&'a Found>> {
        for entry in candidates {
            if let Some(why) = self.suspicion(entry) {
                self.unfit.insert(entry.found.path.clone(), why);
                continue;
            }
            if entry.has_checksums {
                (self.tell)(Record::Verifying { step: entry.found.step, bytes: entry.facts.bytes });
            }
            let objection = rollback::objection(self.folder, entry, self.effort).with_context(|| {
                format!(
                    "cannot resume from step {}, and `trainctl rollback --to STEP` chooses another",
                    entry.found.step
                )
            })?;
            match objection
                .or_else(|| self.is_cut_short(entry).then(|| "nothing shows that its save finished".to_owned()))
            {
                Some(why) => drop(self.unfit.insert(entry.found.path.clone(), why)),
                None => return Ok(Some(&entry.found)),
            }
        }
        Ok(None)
    }

    /// What speaks against it, however whole it is.
    fn suspicion(&self, entry: &Entry) -> Option<String> {
        let is_past = |from: u64| entry.found.step >= from.max(1);
        let nan = self.catalog.ledger.notes.losses.lasting_nan().filter(|from| is_past(*from));
        let avoided = self.heritage.avoid.as_ref().filter(|avoid| is_past(avoid.from));
        nan.map(|from| format!("the loss is NaN from step {from}")).or(avoided.map(|avoid| avoid.why.clone()))
    }

    /// For one that looks whole and has no file that is written last.
    fn is_cut_short(&self, entry: &Entry) -> bool {
        let step = Some(entry.found.step);
        if entry.sealed || entry.facts.tracked {
            return false;
        }
        if !self.folder.layout.megatron {
            // A sparse log ends before the step that was being saved.
            let is_the_last = self.catalog.entries.last().is_some_and(|last| last.found.step == entry.found.step);
            let ended_in_it = self.folder.layout.tracked
                || self.heritage.ended_at.is_some_and(|ended_at| entry.found.step >= ended_at);
            return is_the_last && ended_in_it && step > self.heritage.checkpoint.as_ref().map(|known| known.step);
        }
        let before =
            self.catalog.entries.iter().rfind(|other| Some(other.found.step) < step && other.problem.is_none());
        let lacks_a_rank = before.is_some_and(|before| !before.weights.is_subset(&entry.weights));
        !entry.is_finished() && (lacks_a_rank || step == self.catalog.ledger.progress.saving)
    }

    fn check_that_nothing_was_ever_saved(&self) -> Result<()> {
        let catalog = self.catalog;
        let saves: Vec<&Entry> =
            catalog.entries.iter().filter(|entry| entry.found.step > 0 && entry.is_recognised()).collect();
        let known = self.heritage.checkpoint.as_ref().filter(|known| known.step > 0);
        if let Some(known) = known.filter(|known| saves.is_empty() && known.path.parent() != Some(&self.folder.dir)) {
            bail!(
                "{} has no checkpoint, but this run saved {}. Set checkpoints.dir to that one's folder, or move the \
                 checkpoints here; `trainctl start --fresh` trains from step 0",
                self.folder.dir.display(),
                known.path.display()
            );
        }
        let is_tracked = |Tracked { trackers, by_state, .. }: &Tracked| {
            let state_is_later = by_state.is_none_or(|index| catalog.entries[index].found.step > 0);
            trackers.text_step() > Some(0)
                || trackers.state.as_ref().is_some_and(|state| !state.is_empty()) && state_is_later
        };
        let tracked = is_tracked(&catalog.persistent) || is_tracked(&catalog.non_persistent);
        if saves.is_empty() && (known.is_some() || tracked) {
            let evidence = known.map_or_else(
                || "a tracker there names one".to_owned(),
                |known| format!("this run saved step {}", known.step),
            );
            bail!(
                "{} has no checkpoint, but {evidence}. Check that its disk is mounted, or put the checkpoints back \
                 (`trainctl rollback --undo`, if they were set aside); `trainctl start --fresh` trains from step 0",
                self.folder.dir.display()
            );
        }
        let is_suspect = |entry: &Entry| entry.problem.is_none() && self.suspicion(entry).is_some();
        let was_finished = |entry: &Entry| entry.sealed || entry.facts.health == Health::Corrupt || is_suspect(entry);
        let none_finished = !saves.iter().any(|entry| was_finished(entry))
            && (saves.len() <= 1 || self.folder.layout.megatron && saves.iter().all(|entry| never_sealed(entry)));
        // Old Bridge writes its trackers before a save's last files.
        if none_finished && known.is_none() && (!tracked || self.heritage.began_at_step_0) {
            Ok(())
        } else {
            Err(self.refusal())
        }
    }

    fn refusal(&self) -> anyhow::Error {
        let tried = self
            .catalog
            .entries
            .iter()
            .rev()
            .filter_map(|entry| Some((entry.found.step, self.unfit.get(&entry.found.path)?)));
        let reasons: String = tried.take(5).map(|(step, why)| format!("\n  step {step}: {why}")).collect();
        anyhow::anyhow!(
            "{} has checkpoints, and none is good:{reasons}\nRestore one, choose a whole one with `trainctl rollback --to STEP`, or run \
             `trainctl start --fresh` to set them aside and train from step 0",
            self.folder.dir.display()
        )
    }
}
