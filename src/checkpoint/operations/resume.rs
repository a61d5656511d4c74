//! Prepares the checkpoint folder for a launch, so that the job can load only the checkpoint that trainctl has chosen.
//!
//! `domain::resume` makes the choice. This file gathers the evidence for it, hashes the checkpoints that it asks about,
//! and waits until the choice is stable on a network file system. It then sets aside the checkpoints that the job must
//! not load, and rewrites the tracker files.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Context, Result, bail};

use super::{aside, repoint, rollback};
use crate::checkpoint::activity::JobActivity;
use crate::checkpoint::catalog::Catalog;
use crate::checkpoint::folder::{CheckpointFolder, Lock};
use crate::checkpoint::inspect::hash::HashOptions;
use crate::checkpoint::records::checksums;
use crate::checkpoint::records::groups::{GroupItem, SetAsideCause};
use crate::domain::health::{CatalogEntry, CheckpointDir, Flaw};
use crate::domain::loss_watch::LossWatch;
use crate::domain::resume::{self, Choice, Confirmation, Evidence, Need, ResumePlan, Risk, Wait};
use crate::domain::run::{Record, ResumeContext, ResumePoint, SetAside};
use crate::sys::network_fs;
use crate::sys::reading::ReadError;
use crate::text;

/// The reason that the journal gives for setting aside a checkpoint with nothing wrong with it.
const ABANDONED: &str = "both tracker files name an earlier step";
/// How often a choice may turn out to be outdated once the lock is held, before the launch gives up.
const MAX_TRIES: usize = 5;

/// Chooses the checkpoint to resume from, and makes the folder agree with that choice. With `fresh`, the run starts
/// again from step 0. `journal` is called with a record of each thing that is done, as it is done.
///
/// The caller must hold the owner record.
pub fn prepare(
    folder: &CheckpointFolder,
    resume_context: &ResumeContext,
    fresh: bool,
    hash_options: HashOptions<'_>,
    journal: &dyn Fn(Record),
) -> Result<ResumePoint> {
    rollback::finish_interrupted_undo(folder)?;
    let mut chooser = Chooser {
        folder,
        resume_context,
        fresh,
        hash_options,
        journal,
        compared: HashMap::new(),
        announced: HashSet::new(),
    };
    for _ in 0..MAX_TRIES {
        let chosen = match chooser.stable_choice()? {
            Choice::Launch(chosen) => chosen,
            Choice::Refuse(why) => bail!(why),
        };
        // Choose once more with the lock held, because a prune may have run while checkpoints were being hashed.
        let lock = folder.lock()?;
        if let (catalog, Choice::Launch(current), _) = chooser.choose()?
            && is_covered_by(&current, &chosen)
        {
            return chooser.apply(&lock, &catalog, &current);
        }
    }
    Err(keeps_changing(folder))
}

/// Whether `current` resumes from the same checkpoints as `earlier`, and changes nothing that `earlier` would not.
fn is_covered_by(current: &ResumePlan, earlier: &ResumePlan) -> bool {
    current.persistent == earlier.persistent
        && current.non_persistent == earlier.non_persistent
        && current.to_set_aside.keys().all(|path| earlier.to_set_aside.contains_key(path))
        && (!current.repairs_trackers || earlier.repairs_trackers)
}

fn keeps_changing(folder: &CheckpointFolder) -> anyhow::Error {
    ReadError::implausible(&folder.dir, "its contents keep changing; stop whatever else writes to it").into()
}

/// The state of one call of [`prepare`].
struct Chooser<'a> {
    folder: &'a CheckpointFolder,
    resume_context: &'a ResumeContext,
    fresh: bool,
    hash_options: HashOptions<'a>,
    journal: &'a dyn Fn(Record),
    /// The checkpoints that have been compared with their checksums, each with the damage that was found, if any.
    compared: HashMap<PathBuf, Option<String>>,
    /// The checkpoints for which the journal already has a `Verifying` record.
    announced: HashSet<PathBuf>,
}

impl Chooser<'_> {
    /// Chooses once on a local disk. On a network file system, it chooses repeatedly until the result can be trusted.
    fn stable_choice(&mut self) -> Result<Choice> {
        let started = Instant::now();
        let mut patience = Confirmation::default();
        let mut has_warned = false;
        loop {
            let (_, choice, doubt) = self.choose()?;
            if !self.folder.is_on_a_network() {
                return Ok(choice);
            }
            let pause = match patience.observe(started.elapsed(), &choice, doubt) {
                Wait::Over => return Ok(choice),
                Wait::GiveUp => return Err(keeps_changing(self.folder)),
                Wait::RecheckIn(pause) => pause,
            };
            if doubt == Risk::High && !has_warned {
                has_warned = true;
                (self.journal)(Record::Warning { message: self.waiting_message() });
            }
            // Bytes that matched their checksums were read correctly. A mismatch may have been a bad read.
            self.compared.retain(|_, damage| damage.is_none());
            self.hash_options.sleep(pause)?;
        }
    }

    fn waiting_message(&self) -> String {
        format!(
            "a checkpoint in {} looked damaged or missing; the mount may be at fault, so trainctl keeps checking for \
             {} before \
             it acts on that",
            self.folder.dir.display(),
            text::format_duration(resume::CONFIRM_LOSS_AFTER)
        )
    }

    /// Reads the folder once, and makes a choice from what it finds.
    fn choose(&mut self) -> Result<(Catalog, Choice, Risk)> {
        let Self { folder, resume_context, fresh, .. } = *self;
        let catalog = Catalog::read(folder, &JobActivity::default())?;
        if let Some(error) = &catalog.tracker_read_error
            && !fresh
        {
            return Err(error.clone().into());
        }
        let mut hashed_steps = BTreeSet::new();
        if folder.is_on_a_network() {
            let hashed_keys = checksums::keys(folder)?;
            self.confirm_nothing_is_omitted(&catalog, &hashed_keys)?;
            hashed_steps.extend(hashed_keys.iter().filter_map(|key| folder.step_of_key(key)));
        }
        loop {
            let evidence = Evidence {
                dir: &folder.dir,
                dead_saves_are_recognisable: folder.layout.dead_saves_are_recognisable,
                has_trackers: folder.layout.has_trackers(),
                entries: &catalog.entries,
                persistent: &catalog.persistent,
                non_persistent: &catalog.non_persistent,
                trackers_are_inconsistent: catalog.tracker_problem.is_some(),
                saving: catalog.loss_history.progress.saving,
                lasting_nan: catalog.loss_history.steps.losses.lasting_nan(),
                hashed_steps: &hashed_steps,
                compared: &self.compared,
                resume_context,
                fresh,
            };
            match resume::choose(&evidence) {
                Ok(choice) => {
                    let doubt = Risk::of(&choice, &evidence);
                    return Ok((catalog, choice, doubt));
                }
                Err((entry, need)) => self.verify(&entry.clone(), need)?,
            }
        }
    }

    /// Fails if the catalog omits a checkpoint that exists. It looks up by name those that the journal or the stored
    /// checksums know of.
    fn confirm_nothing_is_omitted(&self, catalog: &Catalog, hashed_keys: &[String]) -> Result<(), ReadError> {
        let folder = self.folder;
        let in_journal = self.resume_context.checkpoint.iter().map(|checkpoint| checkpoint.path.clone());
        let in_journal = in_journal.filter(|path| path.parent() == Some(&folder.dir));
        for path in in_journal.chain(hashed_keys.iter().filter_map(|key| folder.path_of_key(key))) {
            if !catalog.contains_path(&path) {
                network_fs::confirm_unlisted(&path)?;
            }
        }
        Ok(())
    }

    /// Compares a checkpoint with its checksums, or fails with the reason why it cannot be judged.
    fn verify(&mut self, entry: &CatalogEntry, need: Need) -> Result<()> {
        let checkpoint = &entry.dir;
        if need == Need::Comparison && self.announced.insert(checkpoint.path.clone()) {
            (self.journal)(Record::Verifying { step: checkpoint.step, bytes: entry.facts.bytes });
        }
        let damage = rollback::reason_not_to_resume(self.folder, entry, self.hash_options).with_context(|| {
            format!("cannot resume from step {} (use `trainctl rollback --to STEP` to choose another)", checkpoint.step)
        })?;
        self.compared.insert(checkpoint.path.clone(), damage);
        Ok(())
    }

    fn apply(&self, lock: &Lock, catalog: &Catalog, chosen: &ResumePlan) -> Result<ResumePoint> {
        self.set_aside(lock, catalog, chosen)?;
        let persistent = chosen.persistent.as_ref();
        let non_persistent = chosen.non_persistent.as_ref();
        repoint::all_trackers(self.folder, lock, persistent, non_persistent)?;
        if let Some(checkpoint) = persistent
            && chosen.repairs_trackers
            && !self.fresh
        {
            (self.journal)(Record::TrackersRepaired {
                step: checkpoint.step,
                problem: catalog.tracker_problem.clone(),
            });
        }
        Ok(ResumePoint {
            checkpoint: persistent.and_then(CheckpointDir::checkpoint),
            non_persistent: non_persistent.and_then(CheckpointDir::checkpoint),
            losses: match non_persistent.or(persistent) {
                Some(checkpoint) => catalog.loss_history.steps.losses.up_to(checkpoint.step),
                None => LossWatch::default(),
            },
        })
    }

    fn set_aside(&self, lock: &Lock, catalog: &Catalog, chosen: &ResumePlan) -> Result<()> {
        // The group's manifest records the problem that the choice found, which the catalog may not know of.
        let mut entries = Vec::new();
        for entry in &catalog.entries {
            if let Some(problem) = chosen.to_set_aside.get(&entry.dir.path) {
                entries.push(CatalogEntry { flaw: problem.clone().map(Flaw::Damaged), ..entry.clone() });
            }
        }
        let cause = if self.fresh {
            SetAsideCause::Fresh
        } else if chosen.skips_a_suspect {
            SetAsideCause::Suspect
        } else if chosen.to_set_aside.values().any(Option::is_none) {
            SetAsideCause::Abandoned
        } else {
            SetAsideCause::Damaged
        };
        let base = if self.fresh { None } else { chosen.step() };
        let (group, _) = aside::set_aside(self.folder, lock, catalog, &Vec::from_iter(&entries), cause, base)?;
        if let Some(group) = group {
            let checkpoints = group.items.iter().map(|item| self.describe(item)).collect();
            (self.journal)(Record::SetAside { batch: group.number, path: group.path, checkpoints });
        }
        Ok(())
    }

    fn describe(&self, item: &GroupItem) -> SetAside {
        let why = if self.fresh { "--fresh" } else { item.problem.as_deref().unwrap_or(ABANDONED) };
        SetAside { step: item.step, why: why.to_owned() }
    }
}
