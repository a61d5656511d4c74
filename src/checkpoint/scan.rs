//! The supervisor's quick look, several times a second during a stop: the checkpoint that the job last finished.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use jiff::Timestamp;

use super::examination;
use super::folder::{CheckpointFolder, Listing};
use super::trackers::Trackers;
use crate::config::CheckpointsConfig;
use crate::domain::framework::{Framework, HandlerClaim, Progress};
use crate::domain::health::{CheckpointDir, CheckpointKind, Flaw};
use crate::domain::run::{Checkpoint, CheckpointReport, ScanRequest, Unreadable};
use crate::sys::reading::{self, Unknown};
use crate::sys::{files, mounts, network_fs, paths};

/// A save under way is among the first or the last few past the good checkpoint, whatever else lies there.
const MEASURED_AT_EACH_END: usize = 8;
const RECENT: usize = 100;
const ZEROS_ARE_BELIEVED_AFTER: Duration = Duration::from_secs(30);

pub struct Scanner {
    framework: Arc<dyn Framework>,
    configured: CheckpointsConfig,
    /// The last checkpoint that passed, and when its folder had last changed: a large `.metadata` is read once.
    passed: Option<(PathBuf, SystemTime, bool)>,
    handler_claim: HandlerClaim,
    /// Since when every look has met a file of zeros.
    zeros_since: Option<Instant>,
}

/// One look at one folder.
struct Look<'a> {
    folder: CheckpointFolder,
    listing: Listing,
    request: &'a ScanRequest,
    passed: &'a mut Option<(PathBuf, SystemTime, bool)>,
    /// A file that the answer rests on, and that a network file system gave as zeros.
    zeros: Option<PathBuf>,
}

/// What is wrong with a checkpoint, or with the trackers.
type Problem = String;

impl Scanner {
    pub fn new(framework: Arc<dyn Framework>, configured: CheckpointsConfig) -> Self {
        Self { framework, configured, passed: None, handler_claim: HandlerClaim::Unknown, zeros_since: None }
    }

    pub fn scan(&mut self, request: &ScanRequest) -> CheckpointReport {
        self.try_to_scan(request).unwrap_or_else(|Unknown { path, why, .. }| CheckpointReport {
            is_on_a_network: !mounts::is_local(&path),
            unreadable: Some(Unreadable { path, why }),
            handler_claim: self.handler_claim.clone(),
            ..CheckpointReport::default()
        })
    }

    /// The error is one that may pass.
    fn try_to_scan(&mut self, request: &ScanRequest) -> Result<CheckpointReport, Unknown> {
        // Where the job really saves is what counts, whatever the config says.
        let resolved = |dir: &PathBuf| reading::of(dir, Path::canonicalize).unless_transient();
        let actual = request.job_saves_to.as_ref().map(resolved).transpose()?.flatten();
        let actual = actual
            .or_else(|| request.job_saves_to.as_deref().filter(|_| request.saves_by_full_path).map(paths::resolve));
        let elsewhere = actual.filter(|actual| Some(actual) != self.configured.dir.as_ref());
        let place = elsewhere.clone().map(|dir| CheckpointsConfig { dir: Some(dir), ..CheckpointsConfig::default() });
        let place = place.as_ref().unwrap_or(&self.configured);
        let failed = |problem: String| CheckpointReport { problem: Some(problem), ..CheckpointReport::default() };
        let Some((dir, state_dir)) = place.dir.clone().zip(place.state_dir()) else {
            let report = failed("trainctl cannot see where it saves; set `dir` under [checkpoints]".to_owned());
            return Ok(CheckpointReport { has_no_folder: true, ..report });
        };
        let folder = CheckpointFolder::new(self.framework.clone(), dir, state_dir);
        let is_on_a_network = folder.is_on_a_network();
        let mut look = Look { folder, listing: Listing::default(), request, passed: &mut self.passed, zeros: None };
        let report = match look.report() {
            Err(standing) if !standing.is_transient => failed(standing.to_string()),
            report => report?,
        };
        self.zeros_since = look.zeros.as_ref().map(|_| self.zeros_since.unwrap_or_else(Instant::now));
        if let Some((path, since)) = look.zeros.zip(self.zeros_since)
            && since.elapsed() < ZEROS_ARE_BELIEVED_AFTER
        {
            return Err(Unknown::implausible(&path, "it reads as zeros"));
        }
        if let (HandlerClaim::Unknown, Some(checkpoint), Some(since)) =
            (&self.handler_claim, &report.good, request.settings_since)
        {
            self.handler_claim = self.read_handler_claim(checkpoint, since).unwrap_or_default();
        }
        let elsewhere = elsewhere.filter(|_| self.configured.dir.is_some());
        Ok(CheckpointReport { elsewhere, handler_claim: self.handler_claim.clone(), is_on_a_network, ..report })
    }

    /// An older checkpoint is from another launch, which may have had other settings.
    fn read_handler_claim(&self, checkpoint: &Checkpoint, since: Timestamp) -> Option<HandlerClaim> {
        let path = checkpoint.path.join(self.framework.layout().settings?);
        let written = fs::metadata(&path).and_then(|file| file.modified()).ok()?;
        Timestamp::try_from(written).ok().filter(|written| *written > since)?;
        let mut progress = Progress::default();
        // With no answer the promise stays unknown, and the next look asks again.
        let text =
            fs::read_to_string(&path).ok().filter(|text| !network_fs::are_doubtful_zeros(&path, text.as_bytes()))?;
        text.lines().for_each(|line| self.framework.read_line(line, &mut progress));
        progress.declared.initialized = true;
        Some(self.framework.handler_claim(&progress.declared))
    }
}

impl Look<'_> {
    fn report(&mut self) -> Result<CheckpointReport, Unknown> {
        let Self { folder, request, .. } = &*self;
        let request = *request;
        // Trackers first: they are written last, so whatever they name is in the listing.
        let trackers = folder.layout.tracked.then(|| Trackers::read(&folder.dir)).transpose()?;
        let mut listing = folder.list(CheckpointKind::Persistent)?;
        trackers.iter().try_for_each(|trackers| listing.check_against(folder, trackers))?;
        if let Some((path, ..)) = self.passed.as_ref().filter(|(path, ..)| path.parent() == Some(&folder.dir))
            && !listing.found.iter().any(|found| found.path == *path)
        {
            network_fs::confirm_unlisted(path)?;
        }
        let zeroed = trackers.as_ref().and_then(Trackers::zeroed).filter(|_| folder.is_on_a_network());
        self.zeros = zeroed.map(|name| folder.dir.join(name));
        self.passed.take_if(|_| request.afresh);
        listing.found.retain(|found| found.kind != CheckpointKind::Release);
        let found = listing.found.clone();
        self.listing = listing;

        let mut report = CheckpointReport::default();
        match &trackers {
            Some(trackers) => match self.tracked(trackers, &found)? {
                Ok(checkpoint) => report.good = checkpoint,
                Err(_) if found.is_empty() && trackers.text_step().is_none_or(|step| step == 0) => {}
                Err(problem) => report.problem = Some(problem),
            },
            None => report.good = self.newest_complete(&found, request.settled_through)?,
        }
        let good = report.good.as_ref().map(|checkpoint| checkpoint.step);
        let ahead: Vec<&CheckpointDir> = found.iter().filter(|found| Some(found.step) > good).collect();
        if request.afresh {
            if let Some(trackers) = trackers.filter(|_| good.is_none()) {
                report.fallback = self.newest_complete(&found, trackers.text_step().or(request.settled_through))?;
            }
            if let Some(next) = ahead.first().filter(|_| report.problem.is_none()) {
                let unproven = || format!("nothing shows that the checkpoint of step {} was finished", next.step);
                report.problem = Some(self.check(next)?.err().unwrap_or_else(unproven));
            }
        }
        if let Some(overdue) = ahead.iter().find(|found| Some(found.step) == request.overdue) {
            report.problem = self.check(overdue)?.err().or(report.problem);
        }
        let behind = found.iter().rev().map(|found| found.step).filter(|step| *step > 0 && Some(*step) <= good);
        report.recent = behind.take(RECENT).collect();
        report.unfinished = ahead.iter().map(|found| found.step).collect();
        if request.measure {
            let paths: Vec<&PathBuf> = ahead.iter().map(|found| &found.path).chain(self.temporaries()).collect();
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

    fn tracked(
        &mut self,
        trackers: &Trackers,
        found: &[CheckpointDir],
    ) -> Result<Result<Option<Checkpoint>, Problem>, Unknown> {
        let named = || found.iter().rfind(|found| trackers.text_names(found));
        let Some(found) = trackers.overshot(&self.folder.layout, found.iter())?.or_else(named) else {
            return Ok(Err(trackers.text_problem()));
        };
        if let Err(problem) = self.check(found)? {
            return Ok(Err(problem));
        }
        // So that the next look examines it, and finds out whether the trouble is its own.
        let is_named = trackers.state_names(found).inspect_err(|_| *self.passed = None)?;
        Ok(trackers
            .state_problem(found, self.folder.layout.both_trackers, is_named)
            .map_or(Ok(found.checkpoint()), Err))
    }

    fn newest_complete(
        &mut self,
        found: &[CheckpointDir],
        settled_through: Option<u64>,
    ) -> Result<Option<Checkpoint>, Unknown> {
        for found in found.iter().rev() {
            if self.check(found)?.is_ok_and(|sealed| sealed || Some(found.step) <= settled_through) {
                return Ok(found.checkpoint());
            }
        }
        Ok(None)
    }

    /// Returns whether it is sealed.
    fn check(&mut self, found: &CheckpointDir) -> Result<Result<bool, Problem>, Unknown> {
        let changed = fs::metadata(&found.path).and_then(|folder| folder.modified()).ok();
        if let Some((.., sealed)) =
            self.passed.as_ref().filter(|(path, then, _)| *path == found.path && Some(*then) == changed)
        {
            return Ok(Ok(*sealed));
        }
        let loader_state = self.folder.loader_state_among(&self.listing)?.remove(&found.name()).unwrap_or_default();
        let found = CheckpointDir { loader_state, ..found.clone() };
        let examination = examination::examine(&self.folder, &found, self.request.format.as_deref());
        if let Some(flaw) = examination.flaw() {
            crate::checkpoint::flaw::failed_read(&flaw).map_or(Ok(()), Err)?;
            if let Flaw::Zeros(path) = &flaw {
                self.zeros = Some(path.clone());
            }
            let state = if matches!(flaw, Flaw::Damaged(_) | Flaw::Zeros(_)) { "corrupt" } else { "incomplete" };
            return Ok(Err(format!("the checkpoint of step {} is {state}: {flaw}", found.step)));
        }
        *self.passed = changed.map(|changed| (found.path, changed, examination.is_sealed()));
        Ok(Ok(examination.is_sealed()))
    }
}
