//! Before a launch: look until the choice of a checkpoint can be believed, and leave the job no way to choose another.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};

use super::aside::{self, Cause};
use super::catalog::{Catalog, JobActivity};
use super::folder::{CheckpointFolder, Lock};
use super::hash::HashOptions;
use super::{checksums, rollback};
use crate::domain::health::{CatalogEntry, CheckpointDir, Flaw};
use crate::domain::loss_watch::LossWatch;
use crate::domain::resume::{self, Choice, Doubt, Evidence, Need, Patience, Resumption, Wait};
use crate::domain::run::{Record, ResumeContext, ResumePoint, SetAside};
use crate::sys::network_fs;
use crate::sys::reading::Unknown;
use crate::text;

const ABANDONED: &str = "both trackers name an earlier step";
/// How often the last look, under the lock, may overturn a choice.
const MOST_CHOICES: usize = 5;

/// `tell` gets what is done, as it is done. The caller holds the owner record.
pub fn prepare(
    folder: &CheckpointFolder,
    resume_context: &ResumeContext,
    fresh: bool,
    hash_options: HashOptions<'_>,
    tell: &dyn Fn(Record),
) -> Result<ResumePoint> {
    rollback::finish_an_undo(folder)?;
    let mut launch =
        Launch { folder, resume_context, fresh, hash_options, tell, compared: HashMap::new(), told: HashSet::new() };
    for _ in 0..MOST_CHOICES {
        let chosen = match launch.lasting_choice()? {
            Choice::Launch(chosen) => chosen,
            Choice::Refuse(why) => bail!(why),
        };
        // A prune may have run while the checkpoints were being read.
        let lock = folder.lock()?;
        if let (catalog, Choice::Launch(now), _) = launch.look()?
            && (&now.persistent, &now.non_persistent) == (&chosen.persistent, &chosen.non_persistent)
            && now.leaving.keys().all(|path| chosen.leaving.contains_key(path))
            && now.repairs_trackers <= chosen.repairs_trackers
        {
            return launch.carry_out(&lock, &catalog, &now);
        }
    }
    Err(keeps_changing(folder))
}

fn keeps_changing(folder: &CheckpointFolder) -> anyhow::Error {
    Unknown::implausible(&folder.dir, "it looks different each time; stop whatever else writes to it").into()
}

struct Launch<'a> {
    folder: &'a CheckpointFolder,
    resume_context: &'a ResumeContext,
    fresh: bool,
    hash_options: HashOptions<'a>,
    tell: &'a dyn Fn(Record),
    /// As in [`Evidence`].
    compared: HashMap<PathBuf, Option<String>>,
    /// The checkpoints whose reading the journal has heard of.
    told: HashSet<PathBuf>,
}

impl Launch<'_> {
    fn lasting_choice(&mut self) -> Result<Choice> {
        let (began, mut patience) = (Instant::now(), Patience::default());
        let mut has_said_so = false;
        loop {
            let (_, choice, doubt) = self.look()?;
            if !self.folder.is_on_a_network() {
                return Ok(choice);
            }
            match patience.weigh(began.elapsed(), &choice, doubt) {
                Wait::Over => return Ok(choice),
                Wait::InVain => return Err(keeps_changing(self.folder)),
                Wait::LookAgainIn(pause) => {
                    if doubt == Doubt::Grave && !std::mem::replace(&mut has_said_so, true) {
                        (self.tell)(Record::Warning { message: self.why_it_waits() });
                    }
                    self.wait(pause)?;
                }
            }
        }
    }

    fn why_it_waits(&self) -> String {
        format!(
            "a checkpoint in {} looked damaged or missing; the mount may be at fault, so that must hold for {} before \
             the launch goes by it",
            self.folder.dir.display(),
            text::span(resume::A_LOSS_IS_BELIEVED_AFTER)
        )
    }

    fn wait(&mut self, pause: Duration) -> Result<()> {
        // Bytes that matched their checksums were read rightly. The others may not have been.
        self.compared.retain(|_, damage| damage.is_none());
        Ok(self.hash_options.pause(pause)?)
    }

    fn look(&mut self) -> Result<(Catalog, Choice, Doubt)> {
        let Self { folder, resume_context, fresh, .. } = *self;
        let catalog = Catalog::read(folder, &JobActivity::default())?;
        catalog.unknown.clone().filter(|_| !fresh).map_or(Ok(()), Err)?;
        let hashed_steps = if folder.is_on_a_network() { self.witnesses(&catalog)? } else { BTreeSet::new() };
        loop {
            let evidence = Evidence {
                dir: &folder.dir,
                is_megatron: folder.layout.megatron,
                has_trackers: folder.layout.tracked,
                entries: &catalog.entries,
                persistent: &catalog.persistent,
                non_persistent: &catalog.non_persistent,
                trackers_are_at_odds: catalog.tracker_problem.is_some(),
                saving: catalog.ledger.progress.saving,
                lasting_nan: catalog.ledger.notes.losses.lasting_nan(),
                hashed_steps: &hashed_steps,
                compared: &self.compared,
                resume_context,
                fresh,
            };
            match resume::choose(&evidence) {
                Ok(choice) => {
                    let doubt = Doubt::of(&choice, &evidence);
                    return Ok((catalog, choice, doubt));
                }
                Err((entry, need)) => self.meet(&entry.clone(), need)?,
            }
        }
    }

    /// Holds the listing against what else is known of the folder. Returns the steps that have checksums.
    fn witnesses(&self, catalog: &Catalog) -> Result<BTreeSet<u64>> {
        let folder = self.folder;
        let keys = checksums::keys(folder)?;
        let known = self.resume_context.checkpoint.iter().map(|known| known.path.clone());
        let places = keys.iter().filter_map(|key| folder.place_of_key(key));
        known
            .filter(|path| path.parent() == Some(&folder.dir))
            .chain(places)
            .filter(|path| !catalog.lists(path))
            .try_for_each(|path| network_fs::confirm_unlisted(&path))?;
        Ok(keys.iter().filter_map(|key| folder.step_of_key(key)).collect())
    }

    /// Reads the checkpoint against its checksums, or fails with the reason why it cannot be judged.
    fn meet(&mut self, entry: &CatalogEntry, need: Need) -> Result<()> {
        let CatalogEntry { found, facts, .. } = entry;
        if need == Need::Comparison && self.told.insert(found.path.clone()) {
            (self.tell)(Record::Verifying { step: found.step, bytes: facts.bytes });
        }
        let objection = rollback::objection(self.folder, entry, self.hash_options).with_context(|| {
            format!("cannot resume from step {}, and `trainctl rollback --to STEP` chooses another", found.step)
        })?;
        self.compared.insert(found.path.clone(), objection);
        Ok(())
    }

    fn carry_out(&self, lock: &Lock, catalog: &Catalog, chosen: &Resumption) -> Result<ResumePoint> {
        let Self { folder, fresh, tell, .. } = *self;
        let with_its_problem = |entry: &CatalogEntry| {
            let flaw = chosen.leaving.get(&entry.found.path)?.clone().map(Flaw::Damaged);
            Some(CatalogEntry { flaw, ..entry.clone() })
        };
        let leaving: Vec<CatalogEntry> = catalog.entries.iter().filter_map(with_its_problem).collect();
        let cause = match chosen.leaving.values().any(Option::is_none) {
            _ if fresh => Cause::Fresh,
            _ if chosen.leaves_a_suspect => Cause::Suspect,
            true => Cause::Abandoned,
            false => Cause::Damaged,
        };
        let notes_up_to = chosen.step().filter(|_| !fresh);
        let (batch, _) = aside::set_aside(folder, lock, catalog, &Vec::from_iter(&leaving), cause, notes_up_to)?;
        if let Some(batch) = batch {
            let why = |problem: &Option<String>| {
                problem
                    .clone()
                    .filter(|_| !fresh)
                    .unwrap_or_else(|| if fresh { "--fresh" } else { ABANDONED }.to_owned())
            };
            let checkpoints =
                batch.items.iter().map(|item| SetAside { step: item.step, why: why(&item.problem) }).collect();
            tell(Record::SetAside { batch: batch.number, path: batch.path, checkpoints });
        }
        let (persistent, non_persistent) = (chosen.persistent.as_ref(), chosen.non_persistent.as_ref());
        rollback::point_trackers(folder, lock, persistent, non_persistent)?;
        if let Some(found) = persistent.filter(|_| chosen.repairs_trackers && !fresh) {
            tell(Record::TrackersRepaired { step: found.step, problem: catalog.tracker_problem.clone() });
        }
        Ok(ResumePoint {
            checkpoint: persistent.and_then(CheckpointDir::checkpoint),
            non_persistent: non_persistent.and_then(CheckpointDir::checkpoint),
            losses: match non_persistent.or(persistent) {
                Some(found) => catalog.ledger.notes.losses.up_to(found.step),
                None => LossWatch::default(),
            },
        })
    }
}
