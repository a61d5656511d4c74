//! Copies a run's checkpoints to other places, fetches them back, and checks the copies.

use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Result, bail};
use jiff::Timestamp;
use serde::Serialize;

use super::checkpoints::{Access, RunCheckpoints};
use super::project::Selection;
use super::rollback;
use crate::checkpoint::checksums::{self, HashMode, HashOutcome};
use crate::checkpoint::copy::{self, FoundCopy, Source};
use crate::checkpoint::lineage::Lineage;
use crate::checkpoint::manager::CheckpointManager;
use crate::checkpoint::transfer::{self, Damaged, Storage, TransferOptions};
use crate::checkpoint::{CatalogEntry, CheckpointFolder, HashOptions, backlog, fetch, pins};
use crate::config::Place;
use crate::domain::health::Health;
use crate::domain::hooks::{HookRecord, HookState};
use crate::error::ExitError;
use crate::progress_sink::ProgressSink;
use crate::store::owner;
use crate::sys::reading;
use crate::text;

/// What `checkpoints copy` or `checkpoints fetch` did. `--json` prints it.
#[derive(Serialize)]
pub struct Transferred {
    pub step: u64,
    /// The checkpoint in the run's folder.
    pub path: PathBuf,
    pub copy: String,
    pub bytes: u64,
    pub seconds: f64,
}

/// Makes a place that was typed on the command line absolute, and fills in `{{name}}`.
fn resolve(place: &Place, run: &str) -> Result<Place> {
    Ok(match place.for_run(run) {
        Place::Folder(folder) => Place::Folder(std::path::absolute(folder)?.components().collect()),
        remote => remote,
    })
}

/// Copies the checkpoint of `step`.
pub fn copy(selection: &Selection, step: u64, to: &Place, options: TransferOptions<'_>) -> Result<Transferred> {
    let began = Instant::now();
    let checkpoints = RunCheckpoints::open(selection, Access::Write)?;
    let CheckpointManager { folder, config, .. } = &checkpoints.manager;
    let to = resolve(to, &config.name)?;
    if let Some(problem) = why_unfit(&to, folder) {
        bail!(ExitError::Usage(problem));
    }
    let target = transfer::open(&to)?;
    let (source, entry, _hold) = checkpoints.source(step, &to.hook_name(), options.sink)?;
    let copy = copy::copy_out(folder, &source, &*target, options)?;
    record_copy(folder, &entry, &to, &copy)?;
    Ok(Transferred {
        step,
        path: entry.dir.path,
        copy,
        bytes: source.manifest.bytes(),
        seconds: began.elapsed().as_secs_f64(),
    })
}

pub(super) fn why_unfit(place: &Place, folder: &CheckpointFolder) -> Option<String> {
    let Place::Folder(path) = place else { return None };
    let is_inside =
        [&folder.dir, &folder.state_dir].iter().any(|own| crate::sys::paths::resolve(path).starts_with(own));
    is_inside.then(|| format!("{place} is within the run's own checkpoints; copy them to another folder"))
}

fn record_copy(folder: &CheckpointFolder, entry: &CatalogEntry, place: &Place, copy: &str) -> Result<()> {
    let record = HookRecord { copy: Some(copy.to_owned()), ..HookRecord::new(HookState::Done, Timestamp::now()) };
    backlog::record(folder, entry, &place.hook_name(), record).map(drop)
}

/// Fetches the checkpoint of `step` from a place, or from the first `[[copy]]` that has it.
pub fn fetch(
    selection: &Selection,
    step: u64,
    from: Option<&Place>,
    options: TransferOptions<'_>,
) -> Result<Transferred> {
    let began = Instant::now();
    let checkpoints = RunCheckpoints::open(selection, Access::Write)?;
    let CheckpointManager { folder, config, .. } = &checkpoints.manager;
    let places = match from {
        Some(place) => vec![resolve(place, &config.name)?],
        None => config.copy.iter().map(|copy| copy.to.clone()).collect(),
    };
    let (place, copy, source) = find_copy(&places, step, options.sink)?;
    let transferred = |path| {
        let seconds = began.elapsed().as_secs_f64();
        Transferred { step, path, copy: copy.clone(), bytes: source.manifest.bytes(), seconds }
    };

    let catalog = checkpoints.manager.catalog()?;
    if let Some(error) = catalog.transient_error() {
        return Err(error.into());
    }
    let existing = catalog.entries.iter().find(|entry| entry.dir.name() == source.manifest.name);
    let is_here = match existing {
        Some(entry) => is_same_and_intact(&checkpoints, entry, &source, options.sink)?,
        None => false,
    };
    let newest = catalog.newest_good().map(|entry| entry.dir.step);
    let is_newest = Some(step) >= newest;
    if checkpoints.manager.activity.is_running && !is_here && (is_newest || existing.is_some()) {
        bail!(ExitError::WrongState(format!("a job is running, and may write or read step {step}; stop it first")));
    }

    // An older checkpoint would be pruned again at once.
    let _hold = if is_newest { None } else { Some(crate::checkpoint::holds::Hold::take(folder, step, "a fetch")?) };
    let entry = match existing.filter(|_| is_here) {
        Some(entry) => entry.clone(),
        None => fetch::fetch(folder, &source, options)?,
    };
    record_copy(folder, &entry, &place, &copy)?;
    if source.manifest.run != config.name {
        options.sink.note(&format!("note: this is a checkpoint of the run {}", source.manifest.run));
    }
    if !is_newest {
        pins::pin(folder, step)?;
        options.sink.note(&format!(
            "pinned step {step}, so that it is not pruned; `trainctl rollback --to {step}` resumes from it"
        ));
    } else if newest.is_some() && checkpoints.view.run.checkpoint_step().is_some_and(|known| known < step) {
        // The run was rolled back, and this checkpoint is from the steps that it left behind.
        options
            .sink
            .note(&format!("note: the run stays where it is; `trainctl rollback --to {step}` resumes from this one"));
    } else if !checkpoints.manager.activity.is_running {
        resume_from(&checkpoints, &entry, &source.manifest.lineage)?;
    }
    Ok(transferred(entry.dir.path))
}

/// Whether the run has this very checkpoint. It is false for a damaged one, and an error for another save of the step.
fn is_same_and_intact(
    checkpoints: &RunCheckpoints,
    entry: &CatalogEntry,
    copy: &Source,
    sink: &dyn ProgressSink,
) -> Result<bool> {
    let folder = &checkpoints.manager.folder;
    if entry.facts.is_damaged() || entry.facts.health == Health::Writing {
        return Ok(false);
    }
    let is_cancelled = || sink.is_cancelled();
    let hash_options = HashOptions { is_cancelled: &is_cancelled, ..HashOptions::FULL_SPEED };
    if let HashOutcome::Damaged(_) = checksums::hash_checkpoint(folder, &entry.dir, HashMode::Compare, hash_options)? {
        return Ok(false);
    }
    if !Source::of_run(folder, entry, "", None, hash_options)?.manifest.has_same_files(&copy.manifest.files) {
        bail!("{} is another save of that step; move it away if you want the copy instead", entry.dir.path.display());
    }
    Ok(true)
}

/// Makes a checkpoint that has been fetched the one that the next launch resumes from.
fn resume_from(checkpoints: &RunCheckpoints, entry: &CatalogEntry, of_the_copy: &Lineage) -> Result<()> {
    let folder = &checkpoints.manager.folder;
    let owner = rollback::claim_folder(checkpoints)?;
    let result = Lineage::update(folder, |lineage| lineage.clone_from(of_the_copy))
        .and_then(|()| fetch::resume_from(folder, entry));
    owner::release(&folder.state_dir, &owner.attempt)?;
    result
}

/// Returns the first of `places` that has a whole copy of `step`, with that copy's address and the copy itself.
fn find_copy(places: &[Place], step: u64, sink: &dyn ProgressSink) -> Result<(Place, String, Source)> {
    if places.is_empty() {
        bail!(ExitError::Usage("the config has no [[copy]]; name the place with --from".to_owned()));
    }
    let mut reasons = Vec::new();
    for place in places {
        sink.check_cancelled()?;
        let find = || -> Result<(String, Source)> {
            let storage = transfer::open(place)?;
            let mut copies = copy::list(&*storage)?;
            let Some(index) = copies.iter().rposition(|copy| copy.step() == Some(step)) else {
                let steps: Vec<u64> =
                    copies.iter().filter(|copy| copy.is_complete()).filter_map(FoundCopy::step).collect();
                let unusable = copies.iter().filter_map(|copy| copy.manifest.as_ref().err());
                let unusable: String = unusable.map(|error| format!("; {error:#}")).collect();
                bail!("{place} has no copy of step {step}; it has {}{unusable}", text::format_steps(&steps));
            };
            let copy = copies.swap_remove(index);
            Ok((storage.describe(&copy.folder), Source::of_copy(storage, copy)?))
        };
        match find() {
            Ok((address, source)) => return Ok((place.clone(), address, source)),
            Err(error) => reasons.push(format!("{error:#}")),
        }
    }
    bail!(reasons.join("\n"))
}

/// One copy, as `checkpoints verify PATH` reports it.
#[derive(Serialize)]
pub struct CheckedCopy {
    pub step: Option<u64>,
    pub path: String,
    pub bytes: Option<u64>,
    pub health: Health,
    pub problem: Option<String>,
}

/// Reads every byte of the copy at `place`, or of each copy in it. It needs no config.
pub fn verify(place: &Place, sink: &dyn ProgressSink) -> Result<Vec<CheckedCopy>> {
    if let Place::Folder(path) = place
        && !is_a_folder(path)?
    {
        bail!(ExitError::Usage(format!("{place} is neither a step nor a folder")));
    }
    let storage = transfer::open(place)?;
    let copies = copy::list(&*storage)?;
    if copies.is_empty() {
        bail!(
            "{place} has no checksums, so its bytes cannot be verified. A copy has them if `trainctl checkpoints copy` \
             or [[copy]] made it. For a run's own checkpoints, use `trainctl checkpoints verify --deep`"
        );
    }
    copies.into_iter().map(|found| check(&*storage, found, TransferOptions { bandwidth: None, sink })).collect()
}

fn is_a_folder(path: &Path) -> Result<bool> {
    Ok(reading::read_with(path, |path| path.metadata()).known()?.is_some_and(|entry| entry.is_dir()))
}

fn check(storage: &dyn Storage, found: FoundCopy, options: TransferOptions<'_>) -> Result<CheckedCopy> {
    let (health, problem) = match &found.manifest {
        Err(error) => (Health::Corrupt, Some(format!("{error:#}"))),
        Ok(manifest) if !manifest.complete => (Health::Incomplete, Some("the copy was never finished".to_owned())),
        Ok(manifest) => match copy::check(storage, &found.folder, manifest, options) {
            Ok(()) => (Health::Complete, None),
            Err(error) if error.is::<Damaged>() => (Health::Corrupt, Some(error.to_string())),
            Err(error) => (Health::Unknown, Some(format!("{error:#}"))),
        },
    };
    options.sink.check_cancelled()?;
    let bytes = found.manifest.as_ref().ok().map(|manifest| manifest.bytes());
    Ok(CheckedCopy { step: found.step(), path: storage.describe(&found.folder), bytes, health, problem })
}
