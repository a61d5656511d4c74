//! Every checkpoint of a folder with its health: the view from which prune, resume and rollback decide.

use std::collections::{BTreeSet, HashSet};
use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Result;
use jiff::Timestamp;

use super::folder::{CheckpointFolder, Listing};
use super::loss_history::{LossHistory, Notes};
use super::shards::METADATA;
use super::trackers::Trackers;
use super::{examination, pins};
use crate::domain::framework::DeclaredSettings;
use crate::domain::health::{
    self, CatalogEntry, CheckpointDir, CheckpointFacts, CheckpointKind, Exclusion, Flaw, HealthContext, TrackerState,
};
use crate::domain::loss_watch::BadLoss;
use crate::sys::procfs::Table;
use crate::sys::reading::{self, Reading, Unknown};
use crate::sys::{network_fs, parallel};

/// For the latency of a network file system. More would hold more `.metadata` in memory at once.
const THREADS: usize = 4;

/// What is known of the job, from outside the folder.
#[derive(Clone, Debug, Default)]
pub struct JobActivity {
    /// A job may be saving here.
    pub live: bool,
    /// One for each node.
    pub logs: Vec<PathBuf>,
    /// The step that a job which is starting resumes from.
    pub loading: Option<u64>,
    /// The step that the last stop saved.
    pub stopped_at: Option<u64>,
    /// The newest step whose save the journal has as finished.
    pub finished: Option<u64>,
    /// Names in the folder that the job's arguments give.
    pub named: Vec<String>,
}

pub struct Catalog {
    /// By step.
    pub entries: Vec<CatalogEntry>,
    /// The persistent ones, as they were read.
    pub(super) trackers: Trackers,
    pub(super) persistent: TrackerState,
    pub(super) non_persistent: TrackerState,
    pub(super) ledger: LossHistory,
    /// What would keep the job from resuming, or send it to the wrong step.
    pub tracker_problem: Option<String>,
    /// Why it is not known which checkpoints the trackers name.
    pub(super) unknown: Option<Unknown>,
    /// Those of the newest good checkpoint.
    settings: Option<DeclaredSettings>,
}

impl Catalog {
    /// Writes nothing.
    pub fn read(folder: &CheckpointFolder, activity: &JobActivity) -> Result<Self> {
        // Trackers first: they are written last, so whatever they name is in the listing.
        let [trackers, others] =
            [CheckpointKind::Persistent, CheckpointKind::NonPersistent].map(|kind| read_trackers(folder, kind));
        let listing = folder.list_all()?;
        let (trackers, others) = (trackers?, others?);
        listing.check_against(folder, &trackers)?;
        let (referred_to, open) = (referred_to(folder, &listing, activity)?, Open::below(&folder.dir));
        let examined = parallel::map(&listing.found, THREADS, || (), |(), found| examine(folder, found));
        // Not what a prune or the trainer has removed meanwhile.
        let is_gone =
            |entry: &CatalogEntry| entry.flaw.is_some() && matches!(reading::entry(&entry.found.path), Reading::Absent);
        let (mut entries, settings): (Vec<CatalogEntry>, Vec<DeclaredSettings>) =
            examined.into_iter().filter(|(entry, _)| !is_gone(entry)).unzip();
        let (ledger, pinned) = (LossHistory::read(folder, activity)?, pins::keys(folder)?);

        let mut unknown = None;
        let persistent = tracked(folder, &entries, &trackers, CheckpointKind::Persistent, &mut unknown);
        let non_persistent = tracked(folder, &entries, &others, CheckpointKind::NonPersistent, &mut unknown);
        let around = HealthContext {
            is_megatron: folder.layout.megatron,
            has_trackers: folder.layout.tracked,
            persistent: &persistent,
            non_persistent: &non_persistent,
            is_live: activity.live,
            trained: ledger.progress.step,
            saving: ledger.progress.saving,
            finished: activity.finished,
            open_for_writing: &open.for_writing,
        };
        health::place(&mut entries, &around);
        for (entry, settings) in entries.iter_mut().zip(&settings) {
            add_notes(entry, settings, &ledger.notes);
            let CatalogEntry { found, facts, .. } = entry;
            facts.pinned = pinned.contains(&found.key());
            facts.referred_to = referred_to.contains(&found.path);
            facts.in_use = open.at_all.contains(&found.path) || activity.loading == Some(found.step);
        }
        let settings = entries.iter().zip(settings).rfind(|(entry, _)| entry.facts.is_good()).map(|(_, own)| own);
        let tracker_problem = tracker_problem(folder, &entries, &trackers, &persistent).filter(|_| unknown.is_none());
        Ok(Self { entries, trackers, persistent, non_persistent, ledger, tracker_problem, unknown, settings })
    }

    /// For a command that moves checkpoints by what it sees. On a network file system, two looks must agree.
    pub(super) fn read_twice(folder: &CheckpointFolder, activity: &JobActivity) -> Result<Self> {
        let first = Self::read(folder, activity)?;
        if !folder.is_on_a_network() {
            return Ok(first);
        }
        std::thread::sleep(network_fs::PAUSE);
        let second = Self::read(folder, activity)?;
        let seen =
            |catalog: &Self| Vec::from_iter(catalog.entries.iter().map(|it| (it.found.clone(), it.flaw.clone())));
        if seen(&first) != seen(&second) {
            return Err(Unknown::implausible(&folder.dir, "two looks at it differ; try again").into());
        }
        Ok(second)
    }

    /// Whether a checkpoint, or the loader state of one, was seen at `path`.
    pub(super) fn lists(&self, path: &Path) -> bool {
        let mut found = self.entries.iter().map(|entry| &entry.found);
        found.any(|found| found.path == path || found.loader_state.iter().any(|place| place == path))
    }

    /// A failed read that leaves this view with a gap, which a later one may close.
    pub fn gap(&self) -> Option<Unknown> {
        self.unknown.clone().or_else(|| {
            self.entries.iter().rev().find_map(|entry| crate::checkpoint::flaw::failed_read(entry.flaw.as_ref()?))
        })
    }

    pub fn facts(&self) -> Vec<CheckpointFacts> {
        self.entries.iter().map(|entry| entry.facts.clone()).collect()
    }

    pub fn bad_loss(&self) -> Option<&BadLoss> {
        self.ledger.notes.losses.bad.as_ref()
    }

    /// The job's settings: from its log, and from its newest checkpoint.
    pub fn settings(&self) -> impl Iterator<Item = &DeclaredSettings> {
        let logged = Some(&self.ledger.progress.declared).filter(|declared| declared.initialized);
        logged.into_iter().chain(&self.settings)
    }

    /// The last step, as the latest log has it.
    pub fn last_target(&self) -> Option<u64> {
        self.ledger.progress.target
    }

    pub fn has_a_log(&self) -> bool {
        self.ledger.has_a_log()
    }
}

/// What a checkpoint's own files show, and the settings that it was saved with.
fn examine(folder: &CheckpointFolder, found: &CheckpointDir) -> (CatalogEntry, DeclaredSettings) {
    let examination = examination::examine(folder, found, None);
    let (flaw, sealed, inventory) = (examination.flaw(), examination.is_sealed(), examination.inventory);
    let contents = examination.contents.unwrap_or_default();
    // At step 0 it is the seed from which training begins.
    let (health, exclusion) = health::by_its_files(flaw.as_ref(), found.step > 0 && contents.is_the_model_alone);
    let age = inventory.last_write.and_then(|time| time.elapsed().ok()).unwrap_or_default();
    let (bytes, room) = (inventory.bytes(), inventory.room);
    let entry = CatalogEntry {
        found: found.clone(),
        facts: CheckpointFacts { step: found.step, health, exclusion, age, bytes, room, ..CheckpointFacts::default() },
        flaw,
        has_checksums: examination.record.is_some(),
        suspect: false,
        saved_at: inventory.last_write.and_then(|time| Timestamp::try_from(time).ok()),
        sealed,
        lacks_metadata: exclusion != Some(Exclusion::Unreadable) && inventory.get(METADATA).is_none(),
        weights: if contents.sealed { BTreeSet::new() } else { contents.weights },
    };
    (entry, contents.settings)
}

fn add_notes(
    CatalogEntry { found, facts, suspect, .. }: &mut CatalogEntry,
    settings: &DeclaredSettings,
    notes: &Notes,
) {
    facts.validation_loss = notes.validation.get(&found.step).copied();
    facts.from_a_stop = match settings.save_interval {
        Some(interval) => !found.step.is_multiple_of(interval),
        None => notes.stops.contains(&found.step),
    };
    let bad_since = notes.losses.bad.iter().map(|bad| bad.since).chain(notes.losses.lasting_nan()).min();
    *suspect = bad_since.is_some_and(|since| found.step >= since);
}

/// Finds the checkpoints that one kind's trackers name. A read that fails on the way is left in `unknown`.
fn tracked(
    folder: &CheckpointFolder,
    entries: &[CatalogEntry],
    trackers: &Trackers,
    kind: CheckpointKind,
    unknown: &mut Option<Unknown>,
) -> TrackerState {
    let of_kind = |entry: &CatalogEntry| {
        (entry.found.kind == CheckpointKind::NonPersistent) == (kind == CheckpointKind::NonPersistent)
    };
    let own = entries.iter().filter(|entry| of_kind(entry)).map(|entry| &entry.found);
    let by_text = match trackers.overshot(&folder.layout, own).map_err(|failed| *unknown = Some(failed)) {
        Ok(Some(saved)) => entries.iter().position(|entry| entry.found.path == saved.path),
        _ => entries.iter().rposition(|entry| of_kind(entry) && trackers.text_names(&entry.found)),
    };
    let mut state_names = |entry: &CatalogEntry| {
        // Zeros that last are that checkpoint's flaw, and must not hold up the choice of another.
        !matches!(entry.flaw, Some(Flaw::Zeros(_)))
            && trackers.state_names(&entry.found).map_err(|failed| *unknown = Some(failed)) == Ok(true)
    };
    let by_state = by_text.filter(|index| state_names(&entries[*index]));
    let by_state = by_state.or_else(|| entries.iter().rposition(|entry| of_kind(entry) && state_names(entry)));
    TrackerState {
        has_text: trackers.text.is_some(),
        text_step: trackers.text_step(),
        state_bytes: trackers.state.as_ref().map(Vec::len),
        has_zeros: trackers.zeroed().is_some(),
        by_text,
        by_state,
    }
}

fn tracker_problem(
    folder: &CheckpointFolder,
    entries: &[CatalogEntry],
    trackers: &Trackers,
    tracked: &TrackerState,
) -> Option<String> {
    let has_saved =
        entries.iter().any(|entry| entry.found.kind != CheckpointKind::NonPersistent && entry.flaw.is_none());
    match tracked.by_text {
        _ if !folder.layout.tracked => None,
        Some(index) => {
            trackers.state_problem(&entries[index].found, folder.layout.both_trackers, tracked.by_state == Some(index))
        }
        None => (has_saved || trackers.exist()).then(|| trackers.text_problem()),
    }
}

fn read_trackers(folder: &CheckpointFolder, kind: CheckpointKind) -> Result<Trackers, Unknown> {
    let home = folder.home_of(kind);
    if !folder.layout.tracked || kind == CheckpointKind::NonPersistent && !folder.has_non_persistent()? {
        return Ok(Trackers::default());
    }
    match Trackers::read(&home)? {
        trackers if trackers.look_cut() => {
            std::thread::sleep(Duration::from_millis(100));
            Trackers::read(&home)
        }
        trackers => Ok(trackers),
    }
}

/// A path in the folder, and each folder on the way to it.
fn with_parents<'a>(dir: &'a Path, path: &'a Path) -> impl Iterator<Item = PathBuf> {
    path.ancestors().take_while(move |path| path.starts_with(dir)).map(Path::to_owned)
}

fn referred_to(
    folder: &CheckpointFolder,
    listing: &Listing,
    activity: &JobActivity,
) -> Result<HashSet<PathBuf>, Unknown> {
    let links = listing.others.iter().filter(|(_, file_type)| file_type.is_symlink()).map(|(path, _)| path);
    let links = links.chain(listing.found.iter().filter(|found| found.is_link).map(|found| &found.path));
    let mut targets = Vec::new();
    for link in links {
        if let Some(target) = reading::of(link, Path::canonicalize).unless_transient()? {
            targets.push(target);
            continue;
        }
        // A link that leads nowhere on this host may have the path that a container or another host sees. It still
        // names what it was made for.
        let written = reading::of(link, |link| fs::read_link(link)).unless_transient()?.unwrap_or_default();
        let names: Vec<_> = written.iter().collect();
        targets.extend((0..names.len()).map(|first| folder.dir.join(PathBuf::from_iter(&names[first..]))));
    }
    let named = activity.named.iter().map(|name| folder.dir.join(name));
    Ok(targets.iter().flat_map(|target| with_parents(&folder.dir, target)).chain(named).collect())
}

/// What the processes that this user may look into have open.
#[derive(Default)]
struct Open {
    at_all: HashSet<PathBuf>,
    for_writing: HashSet<PathBuf>,
}

impl Open {
    fn below(dir: &Path) -> Self {
        let mut open = Self::default();
        // Another trainctl only ever looks.
        for process in Table::read().all().filter(|process| process.comm != "trainctl") {
            for (file, for_writing) in process.open_files().into_iter().filter(|(file, _)| file.starts_with(dir)) {
                open.at_all.extend(with_parents(dir, &file));
                open.for_writing.extend(with_parents(dir, &file).filter(|_| for_writing));
            }
        }
        open
    }
}
