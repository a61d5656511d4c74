//! Reads every checkpoint in a folder and works out its health. Pruning, resuming and rolling back all decide from this
//! view.

use std::collections::BTreeSet;
use std::path::Path;
use std::time::Duration;

use anyhow::Result;
use jiff::Timestamp;

use super::activity::JobActivity;
use super::backlog;
use super::flaw::transient_read_error;
use super::folder::CheckpointFolder;
use super::inspect::examination;
use super::inspect::shards::METADATA;
use super::listing::Listing;
use super::records::loss_history::{LossHistory, StepHistory};
use super::records::{holds, pins};
use super::references::{OpenPaths, referenced_paths};
use super::trackers::Trackers;
use crate::domain::framework::DeclaredSettings;
use crate::domain::health::{
    self, CatalogEntry, CheckpointDir, CheckpointFacts, CheckpointKind, Exclusion, Flaw, HealthContext, TrackerState,
};
use crate::domain::loss_watch::BadLoss;
use crate::sys::reading::{self, ReadError, Reading};
use crate::sys::{network_fs, parallel};

/// How many checkpoints are examined at once. A few threads hide the latency of a network file system. More would hold
/// too many `.metadata` files in memory.
const THREADS: usize = 4;
/// How often a folder is read at most, if its newest checkpoint keeps disappearing during the read.
const MAX_READS: u32 = 3;
/// How long the trainer is given to finish rewriting a tracker file that was found empty.
const TRACKER_REWRITE_TIME: Duration = Duration::from_millis(100);

/// All that is known about the checkpoints in a folder at one moment.
pub struct Catalog {
    /// Sorted by step.
    pub entries: Vec<CatalogEntry>,
    /// The contents of the tracker files for persistent checkpoints.
    pub(super) trackers: Trackers,
    /// Which entries those tracker files point at.
    pub(super) persistent: TrackerState,
    /// Which entries the tracker files in `non_persistent/` point at.
    pub(super) non_persistent: TrackerState,
    pub(super) loss_history: LossHistory,
    /// How the tracker files would keep the job from resuming, or would send it to the wrong step.
    pub tracker_problem: Option<String>,
    /// A failed read, because of which it is not known which entries the tracker files point at.
    pub(super) tracker_read_error: Option<ReadError>,
    /// The settings in the newest good checkpoint.
    saved_settings: Option<DeclaredSettings>,
}

impl Catalog {
    /// Examines every checkpoint. It hashes nothing and writes nothing.
    pub fn read(folder: &CheckpointFolder, activity: &JobActivity) -> Result<Self> {
        Self::read_within(MAX_READS, folder, activity)
    }

    fn read_within(reads_left: u32, folder: &CheckpointFolder, activity: &JobActivity) -> Result<Self> {
        // A save writes the tracker files last. Reading them first ensures that what they point at is in the listing.
        let trackers = read_trackers(folder, CheckpointKind::Persistent);
        let non_persistent_trackers = read_trackers(folder, CheckpointKind::NonPersistent);
        // If several reads fail, the listing's error is the one to report.
        let listing = Listing::of_all_kinds(folder)?;
        let trackers = trackers?;
        let non_persistent_trackers = non_persistent_trackers?;
        listing.confirm_includes(folder, &trackers)?;
        let referenced = referenced_paths(folder, &listing, activity)?;
        let open = OpenPaths::below(&folder.dir);
        let examined =
            parallel::map(&listing.checkpoints, THREADS, || (), |(), checkpoint| read_entry(folder, checkpoint));
        // If this read was held up, newer saves may have replaced all that it listed. It must not report none.
        let newest = examined.iter().map(|(entry, _)| entry).max_by_key(|entry| entry.dir.step);
        if reads_left > 1 && newest.is_some_and(was_removed_meanwhile) {
            return Self::read_within(reads_left - 1, folder, activity);
        }
        let (mut entries, settings): (Vec<CatalogEntry>, Vec<DeclaredSettings>) =
            examined.into_iter().filter(|(entry, _)| !was_removed_meanwhile(entry)).unzip();
        let loss_history = LossHistory::read(folder, activity)?;
        let pinned = pins::keys(folder)?;
        let held = holds::held_steps(folder, &pinned)?;

        let mut resolver = TrackerResolver { folder, entries: &entries, read_error: None };
        let persistent = resolver.resolve(&trackers, CheckpointKind::Persistent);
        let non_persistent = resolver.resolve(&non_persistent_trackers, CheckpointKind::NonPersistent);
        let tracker_read_error = resolver.read_error;

        let context = HealthContext {
            rank_files_repeat: folder.layout.rank_files_repeat,
            has_trackers: folder.layout.has_trackers(),
            persistent: &persistent,
            non_persistent: &non_persistent,
            is_live: activity.is_running,
            trained: loss_history.progress.step,
            saving: loss_history.progress.saving,
            finished: activity.finished,
            open_for_writing: &open.for_writing,
        };
        health::apply_context(&mut entries, &context);
        for (entry, settings) in entries.iter_mut().zip(&settings) {
            add_history(entry, settings, &loss_history.steps);
            entry.facts.pinned = pinned.contains(&entry.dir.key());
            entry.facts.held = held.contains(&entry.dir.step);
            entry.facts.referred_to = referenced.contains(&entry.dir.path);
            entry.facts.in_use = open.all.contains(&entry.dir.path) || activity.loading == Some(entry.dir.step);
        }
        backlog::add_hooks(folder, &mut entries)?;
        let saved_settings =
            entries.iter().zip(settings).rfind(|(entry, _)| entry.facts.is_good()).map(|(_, settings)| settings);
        let tracker_problem =
            if tracker_read_error.is_none() { tracker_problem(folder, &entries, &trackers, &persistent) } else { None };
        Ok(Self {
            entries,
            trackers,
            persistent,
            non_persistent,
            loss_history,
            tracker_problem,
            tracker_read_error,
            saved_settings,
        })
    }

    /// Reads the catalog for an operation that will move checkpoints. On a network file system it reads twice, and
    /// fails unless both reads agree.
    pub(super) fn read_confirmed(folder: &CheckpointFolder, activity: &JobActivity) -> Result<Self> {
        let first = Self::read(folder, activity)?;
        if !folder.is_on_a_network() {
            return Ok(first);
        }
        std::thread::sleep(network_fs::CACHE_EXPIRY);
        let second = Self::read(folder, activity)?;
        if !first.findings().eq(second.findings()) {
            return Err(ReadError::implausible(&folder.dir, "two reads of it differ; try again").into());
        }
        Ok(second)
    }

    fn findings(&self) -> impl Iterator<Item = (&CheckpointDir, &Option<Flaw>)> {
        self.entries.iter().map(|entry| (&entry.dir, &entry.flaw))
    }

    /// Whether a checkpoint, or the loader state of one, was seen at `path`.
    pub(super) fn contains_path(&self, path: &Path) -> bool {
        let mut checkpoints = self.entries.iter().map(|entry| &entry.dir);
        checkpoints
            .any(|checkpoint| checkpoint.path == path || checkpoint.loader_state.iter().any(|state| state == path))
    }

    /// A transient read error that has left this catalog incomplete. Reading the catalog again may succeed.
    pub fn transient_error(&self) -> Option<ReadError> {
        let of_an_entry = || self.entries.iter().rev().find_map(|entry| transient_read_error(entry.flaw.as_ref()?));
        self.tracker_read_error.clone().or_else(of_an_entry)
    }

    /// The newest good checkpoint. Converted weights, which count as step 0, are not one.
    pub fn newest_good(&self) -> Option<&CatalogEntry> {
        self.entries.iter().rfind(|entry| entry.facts.is_good() && entry.dir.step > 0)
    }

    /// The facts of each entry, in the form that the retention policy takes.
    pub fn facts(&self) -> Vec<CheckpointFacts> {
        self.entries.iter().map(|entry| entry.facts.clone()).collect()
    }

    /// The loss spike or NaN from which the run has not recovered, if there is one.
    pub fn bad_loss(&self) -> Option<&BadLoss> {
        self.loss_history.steps.losses.bad.as_ref()
    }

    /// The job's settings, first as its log gives them and then as its newest good checkpoint does.
    pub fn settings(&self) -> impl Iterator<Item = &DeclaredSettings> {
        let logged = &self.loss_history.progress.declared;
        logged.initialized.then_some(logged).into_iter().chain(&self.saved_settings)
    }

    /// The step at which training will be complete, according to the latest log.
    pub(super) fn target_step(&self) -> Option<u64> {
        self.loss_history.progress.target
    }
}

/// Builds an entry from a checkpoint's own files. Also returns the settings that the checkpoint was saved with.
pub(super) fn read_entry(folder: &CheckpointFolder, checkpoint: &CheckpointDir) -> (CatalogEntry, DeclaredSettings) {
    let examination = examination::examine(folder, checkpoint, None);
    let flaw = examination.flaw();
    let sealed = examination.is_sealed();
    let save_token = examination.save_token();
    let inventory = examination.inventory;
    let contents = examination.contents.unwrap_or_default();
    // A model with no training state is fine at step 0, where it is the seed from which training begins.
    let (health, exclusion) = health::judge_by_files(flaw.as_ref(), checkpoint.step > 0 && contents.is_model_only);
    let facts = CheckpointFacts {
        step: checkpoint.step,
        health,
        exclusion,
        age: inventory.last_write.and_then(|time| time.elapsed().ok()).unwrap_or_default(),
        bytes: inventory.bytes(),
        space: inventory.disk_usage,
        ..CheckpointFacts::default()
    };
    let entry = CatalogEntry {
        dir: checkpoint.clone(),
        facts,
        flaw,
        has_checksums: examination.checksums.is_some(),
        suspect: false,
        saved_at: inventory.last_write.and_then(|time| Timestamp::try_from(time).ok()),
        save_token,
        hooks: Default::default(),
        waits_for: Vec::new(),
        sealed,
        lacks_metadata: exclusion != Some(Exclusion::Unreadable) && inventory.get(METADATA).is_none(),
        weights: if contents.sealed { BTreeSet::new() } else { contents.weights },
    };
    (entry, contents.settings)
}

/// Whether the entry has a flaw only because a prune or the trainer removed it after it was listed.
fn was_removed_meanwhile(entry: &CatalogEntry) -> bool {
    entry.flaw.is_some() && matches!(reading::symlink_metadata(&entry.dir.path), Reading::Absent)
}

/// Adds what the job's logs have said about the entry's step.
fn add_history(entry: &mut CatalogEntry, settings: &DeclaredSettings, history: &StepHistory) {
    let step = entry.dir.step;
    entry.facts.validation_loss = history.validation.get(&step).copied();
    entry.facts.from_a_stop = match settings.save_interval {
        Some(interval) => !step.is_multiple_of(interval),
        None => history.stops.contains(&step),
    };
    let bad_since = history.losses.bad.iter().map(|bad| bad.since).chain(history.losses.lasting_nan()).min();
    entry.suspect = bad_since.is_some_and(|since| step >= since);
}

fn read_trackers(folder: &CheckpointFolder, kind: CheckpointKind) -> Result<Trackers, ReadError> {
    if !folder.layout.has_trackers() || kind == CheckpointKind::NonPersistent && !folder.has_non_persistent()? {
        return Ok(Trackers::default());
    }
    let dir = folder.dir_of(kind);
    let trackers = Trackers::read(&dir)?;
    if !trackers.any_is_empty() {
        return Ok(trackers);
    }
    std::thread::sleep(TRACKER_REWRITE_TIME);
    Trackers::read(&dir)
}

/// Finds the entries that tracker files point at. A failed read counts as no match, and is kept in `read_error`.
struct TrackerResolver<'a> {
    folder: &'a CheckpointFolder,
    entries: &'a [CatalogEntry],
    read_error: Option<ReadError>,
}

impl TrackerResolver<'_> {
    fn resolve(&mut self, trackers: &Trackers, kind: CheckpointKind) -> TrackerState {
        let entries = self.entries;
        // `release` shares the tracker files of the persistent checkpoints.
        let is_of_kind = |entry: &CatalogEntry| {
            (entry.dir.kind == CheckpointKind::NonPersistent) == (kind == CheckpointKind::NonPersistent)
        };
        let checkpoints = entries.iter().filter(|entry| is_of_kind(entry)).map(|entry| &entry.dir);
        let by_text = match self.or_default(trackers.overshot_checkpoint(&self.folder.layout, checkpoints)) {
            Some(saved) => entries.iter().position(|entry| entry.dir.path == saved.path),
            None => entries.iter().rposition(|entry| is_of_kind(entry) && trackers.text_points_at(&entry.dir)),
        };
        let by_state = match by_text {
            Some(index) if self.state_points_at(trackers, &entries[index]) => Some(index),
            _ => entries.iter().rposition(|entry| is_of_kind(entry) && self.state_points_at(trackers, entry)),
        };
        TrackerState {
            has_text: trackers.text.is_some(),
            text_step: trackers.text_step(),
            state_bytes: trackers.state.as_ref().map(Vec::len),
            has_zeros: trackers.zeroed_file().is_some(),
            by_text,
            by_state,
        }
    }

    fn state_points_at(&mut self, trackers: &Trackers, entry: &CatalogEntry) -> bool {
        // A checkpoint that reads as zeros already has that flaw. It must not block the choice of another checkpoint.
        !matches!(entry.flaw, Some(Flaw::Zeros(_))) && self.or_default(trackers.state_points_at(&entry.dir))
    }

    fn or_default<T: Default>(&mut self, result: Result<T, ReadError>) -> T {
        result.unwrap_or_else(|error| {
            self.read_error = Some(error);
            T::default()
        })
    }
}

fn tracker_problem(
    folder: &CheckpointFolder,
    entries: &[CatalogEntry],
    trackers: &Trackers,
    resolved: &TrackerState,
) -> Option<String> {
    if !folder.layout.has_trackers() {
        return None;
    }
    if let Some(index) = resolved.by_text {
        return trackers.state_problem(&entries[index].dir, &folder.layout, resolved.by_state == Some(index));
    }
    let has_saved = entries.iter().any(|entry| entry.dir.kind != CheckpointKind::NonPersistent && entry.flaw.is_none());
    (has_saved || trackers.any_exists()).then(|| trackers.text_problem())
}
