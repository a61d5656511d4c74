//! The supervisor's quick look, several times a second during a stop: the checkpoint that the job last finished.

use std::fs;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::SystemTime;

use jiff::Timestamp;

use super::contents::Flaw;
use super::folder::{Folder, Found, Kind, Listing};
use super::health;
use super::trackers::Trackers;
use crate::config::Checkpoints;
use crate::framework::{Framework, Progress, Promise};
use crate::run::{Checkpoint, CheckpointReport, ScanRequest};
use crate::sys::files;
use crate::sys::paths;

/// A save under way is among the first or the last few past the good checkpoint, whatever else lies there.
const MEASURED_AT_EACH_END: usize = 8;
const RECENT: usize = 100;

pub struct Scanner {
    framework: Arc<dyn Framework>,
    configured: Checkpoints,
    /// The last checkpoint that passed, and when its folder had last changed: a large `.metadata` is read once.
    passed: Option<(PathBuf, SystemTime, bool)>,
    promise: Promise,
}

/// One look at one folder.
struct Look<'a> {
    folder: Folder,
    listing: Listing,
    request: &'a ScanRequest,
    passed: &'a mut Option<(PathBuf, SystemTime, bool)>,
}

impl Scanner {
    pub fn new(framework: Arc<dyn Framework>, configured: Checkpoints) -> Self {
        Self { framework, configured, passed: None, promise: Promise::Unknown }
    }

    pub fn scan(&mut self, request: &ScanRequest) -> CheckpointReport {
        // Where the job really saves is what counts, whatever the config says.
        let actual = request.job_saves_to.as_ref().and_then(|dir| dir.canonicalize().ok());
        let actual = actual
            .or_else(|| request.job_saves_to.as_deref().filter(|_| request.saves_by_full_path).map(paths::resolve));
        let elsewhere = actual.filter(|actual| Some(actual) != self.configured.dir.as_ref());
        let place = elsewhere.clone().map(|dir| Checkpoints { dir: Some(dir), ..Checkpoints::default() });
        let place = place.as_ref().unwrap_or(&self.configured);
        let failed = |problem: String| CheckpointReport { problem: Some(problem), ..CheckpointReport::default() };
        let Some((dir, state_dir)) = place.dir.clone().zip(place.state_dir()) else {
            return failed("trainctl cannot see where it saves; set `dir` under [checkpoints]".to_owned());
        };
        self.passed.take_if(|_| request.afresh);
        let folder = Folder::new(self.framework.clone(), dir, state_dir);
        let report =
            Look::report(folder, request, &mut self.passed).unwrap_or_else(|error| failed(format!("{error:#}")));
        if let (Promise::Unknown, Some(checkpoint), Some(since)) = (&self.promise, &report.good, request.settings_since)
        {
            self.promise = self.read_promise(checkpoint, since).unwrap_or_default();
        }
        let elsewhere = elsewhere.filter(|_| self.configured.dir.is_some());
        CheckpointReport { elsewhere, promise: self.promise.clone(), ..report }
    }

    /// An older checkpoint is from another launch, which may have had other settings.
    fn read_promise(&self, checkpoint: &Checkpoint, since: Timestamp) -> Option<Promise> {
        let path = checkpoint.path.join(self.framework.layout().settings?);
        let written = fs::metadata(&path).and_then(|file| file.modified()).ok()?;
        Timestamp::try_from(written).ok().filter(|written| *written > since)?;
        let mut progress = Progress::default();
        fs::read_to_string(path).ok()?.lines().for_each(|line| self.framework.read_line(line, &mut progress));
        progress.declared.initialized = true;
        Some(self.framework.promise(&progress.declared))
    }
}

impl<'a> Look<'a> {
    fn report(
        folder: Folder,
        request: &'a ScanRequest,
        passed: &'a mut Option<(PathBuf, SystemTime, bool)>,
    ) -> anyhow::Result<CheckpointReport> {
        // Trackers first: they are written last, so whatever they name is in the listing.
        let trackers = folder.layout.tracked.then(|| Trackers::read(&folder.dir)).transpose()?;
        let mut listing = folder.list(Kind::Persistent)?;
        listing.found.retain(|found| found.kind != Kind::Release);
        let found = listing.found.clone();
        let mut look = Self { folder, listing, request, passed };

        let mut report = CheckpointReport::default();
        match &trackers {
            Some(trackers) => match look.tracked(trackers, &found) {
                Ok(checkpoint) => report.good = checkpoint,
                Err(_) if found.is_empty() && trackers.text_step().is_none_or(|step| step == 0) => {}
                Err(problem) => report.problem = Some(problem),
            },
            None => report.good = look.newest_complete(&found, request.settled_through),
        }
        let good = report.good.as_ref().map(|checkpoint| checkpoint.step);
        let ahead: Vec<&Found> = found.iter().filter(|found| Some(found.step) > good).collect();
        if request.afresh {
            if let Some(trackers) = trackers.filter(|_| good.is_none()) {
                report.fallback = look.newest_complete(&found, trackers.text_step().or(request.settled_through));
            }
            let unfinished = |found: &&Found| {
                let unproven = || format!("nothing shows that the checkpoint of step {} was finished", found.step);
                look.check(found).err().unwrap_or_else(unproven)
            };
            report.problem = report.problem.or(ahead.first().map(unfinished));
        }
        let behind = found.iter().rev().map(|found| found.step).filter(|step| *step > 0 && Some(*step) <= good);
        report.recent = behind.take(RECENT).collect();
        report.unfinished = ahead.iter().map(|found| found.step).collect();
        if request.measure {
            let paths: Vec<&PathBuf> = ahead.iter().map(|found| &found.path).chain(look.temporaries()).collect();
            let near_an_end = |index: usize| index.min(paths.len() - 1 - index) < MEASURED_AT_EACH_END;
            report.bytes =
                (0..paths.len()).filter(|index| near_an_end(*index)).map(|index| files::size_of(paths[index])).sum();
        }
        Ok(report)
    }

    /// What may be a checkpoint that is being written under another name.
    fn temporaries(&self) -> impl Iterator<Item = &PathBuf> {
        self.listing.others.iter().map(|(path, _)| path).filter(|path| {
            let name = path.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
            ["tmp", "temp", "partial"].iter().any(|mark| name.contains(mark))
        })
    }

    fn tracked(&mut self, trackers: &Trackers, found: &[Found]) -> Result<Option<Checkpoint>, String> {
        let named = || found.iter().rfind(|found| trackers.text_names(found));
        let found = trackers.overshot(&self.folder.layout, found.iter()).or_else(named);
        let found = found.ok_or_else(|| trackers.text_problem())?;
        self.check(found)?;
        trackers.state_problem(found, self.folder.layout.both_trackers).map_or(Ok(found.checkpoint()), Err)
    }

    fn newest_complete(&mut self, found: &[Found], settled_through: Option<u64>) -> Option<Checkpoint> {
        let complete =
            |found: &&Found| self.check(found).is_ok_and(|sealed| sealed || Some(found.step) <= settled_through);
        found.iter().rev().find(complete)?.checkpoint()
    }

    /// Returns whether it is sealed.
    fn check(&mut self, found: &Found) -> Result<bool, String> {
        let changed = fs::metadata(&found.path).and_then(|folder| folder.modified()).ok();
        if let Some((.., sealed)) =
            self.passed.as_ref().filter(|(path, then, _)| *path == found.path && Some(*then) == changed)
        {
            return Ok(*sealed);
        }
        let loader_state = self.folder.loader_state_among(&self.listing).remove(&found.name()).unwrap_or_default();
        let found = Found { loader_state, ..found.clone() };
        let examination = health::examine(&self.folder, &found, self.request.format.as_deref());
        if let Some(flaw) = examination.flaw() {
            let state = if matches!(flaw, Flaw::Damaged(_)) { "corrupt" } else { "incomplete" };
            return Err(format!("the checkpoint of step {} is {state}: {flaw}", found.step));
        }
        *self.passed = changed.map(|changed| (found.path, changed, examination.is_sealed()));
        Ok(examination.is_sealed())
    }
}
