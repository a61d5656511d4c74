//! The supervisor's quick check for the checkpoint that the job finished last.
//!
//! A scan runs several times a second during a stop. So unlike a catalog, it examines as few checkpoints as it can, and
//! remembers the last one that passed.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use jiff::Timestamp;

use super::flaw::transient_read_error;
use super::folder::CheckpointFolder;
use super::inspect::examination;
use super::listing::Listing;
use super::trackers::Trackers;
use crate::config::CheckpointsConfig;
use crate::domain::framework::{Framework, HandlerClaim, Progress};
use crate::domain::health::{CheckpointDir, CheckpointKind, Flaw};
use crate::domain::run::{Checkpoint, CheckpointReport, ScanRequest, Unreadable};
use crate::sys::reading::{self, ReadError};
use crate::sys::{files, mounts, network_fs, paths};

/// How many of the first and of the last unfinished checkpoints have their size measured. A save in progress is among
/// those, however many others the folder holds.
const MEASURED_AT_EACH_END: usize = 8;
/// The most steps to return in `CheckpointReport::recent`.
const MAX_RECENT: usize = 100;
/// For this long, a file that reads as zeros is taken for an outage of the file system. After that it is damage.
const ZEROS_GRACE_PERIOD: Duration = Duration::from_secs(30);

/// Scans the checkpoint folder of one attempt, again and again.
pub struct Scanner {
    framework: Arc<dyn Framework>,
    config: CheckpointsConfig,
    last_passed: Option<Passed>,
    /// What the settings in one of this attempt's checkpoints say about the stop handler.
    handler_claim: HandlerClaim,
    /// Since when every scan has met a file that reads as zeros.
    zeros_since: Option<Instant>,
}

/// A checkpoint that has passed its check. It is not examined again until its folder changes, because its `.metadata`
/// can be large.
struct Passed {
    path: PathBuf,
    modified: SystemTime,
    is_sealed: bool,
}

/// The result of checking one checkpoint.
enum CheckResult {
    /// `is_sealed` means that the checkpoint's own files show that its save has finished.
    Passed { is_sealed: bool },
    /// What is wrong with the checkpoint, for the user.
    Failed(String),
}

impl CheckResult {
    fn problem(self) -> Option<String> {
        match self {
            Self::Passed { .. } => None,
            Self::Failed(problem) => Some(problem),
        }
    }
}

impl Scanner {
    pub fn new(framework: Arc<dyn Framework>, config: CheckpointsConfig) -> Self {
        Self { framework, config, last_passed: None, handler_claim: HandlerClaim::Unknown, zeros_since: None }
    }

    /// Scans the folder once. A transient read error is reported in `unreadable`, and never as a checkpoint's problem.
    pub fn scan(&mut self, request: &ScanRequest) -> CheckpointReport {
        self.try_scan(request).unwrap_or_else(|ReadError { path, why, .. }| CheckpointReport {
            is_on_network_fs: !mounts::is_local(&path),
            unreadable: Some(Unreadable { path, why }),
            handler_claim: self.handler_claim.clone(),
            ..CheckpointReport::default()
        })
    }

    /// Fails only with a transient error.
    fn try_scan(&mut self, request: &ScanRequest) -> Result<CheckpointReport, ReadError> {
        // The folder that counts is the one that the job really saves to, whatever the config says.
        let elsewhere = actual_save_dir(request)?.filter(|actual| Some(actual) != self.config.dir.as_ref());
        let config = match &elsewhere {
            Some(dir) => &CheckpointsConfig { dir: Some(dir.clone()), ..CheckpointsConfig::default() },
            None => &self.config,
        };
        let (Some(dir), Some(state_dir)) = (config.dir.clone(), config.state_dir()) else {
            let problem =
                "trainctl cannot find the folder that the job saves to; set `dir` under [checkpoints]".to_owned();
            return Ok(CheckpointReport { problem: Some(problem), has_no_folder: true, ..CheckpointReport::default() });
        };
        let folder = CheckpointFolder::new(self.framework.clone(), dir, state_dir);
        let is_on_network_fs = folder.is_on_a_network();
        let mut scan = Scan {
            folder,
            listing: Listing::default(),
            request,
            last_passed: &mut self.last_passed,
            zeroed_file: None,
        };
        let report = match scan.run() {
            Ok(report) => report,
            Err(error) if error.is_transient => return Err(error),
            Err(error) => CheckpointReport { problem: Some(error.to_string()), ..CheckpointReport::default() },
        };
        if let Some(path) = scan.zeroed_file {
            if self.zeros_since.get_or_insert_with(Instant::now).elapsed() < ZEROS_GRACE_PERIOD {
                return Err(ReadError::implausible(&path, "it reads as zeros"));
            }
        } else {
            self.zeros_since = None;
        }
        if self.handler_claim == HandlerClaim::Unknown
            && let Some(checkpoint) = &report.good
            && let Some(since) = request.settings_since
        {
            self.handler_claim = self.read_handler_claim(checkpoint, since).unwrap_or_default();
        }
        Ok(CheckpointReport {
            saves_elsewhere: if self.config.dir.is_some() { elsewhere } else { None },
            handler_claim: self.handler_claim.clone(),
            is_on_network_fs,
            ..report
        })
    }

    /// Reads the checkpoint's settings file, if it was written after `since`. An older file comes from another launch,
    /// which may have had other settings. If the read fails, the next scan tries again.
    fn read_handler_claim(&self, checkpoint: &Checkpoint, since: Timestamp) -> Option<HandlerClaim> {
        let path = checkpoint.path.join(self.framework.layout().settings_file?);
        let modified = fs::metadata(&path).and_then(|file| file.modified()).ok()?;
        if Timestamp::try_from(modified).ok()? <= since {
            return None;
        }
        let text = fs::read_to_string(&path).ok()?;
        if network_fs::are_suspect_zeros(&path, text.as_bytes()) {
            return None;
        }
        let mut progress = Progress::default();
        for line in text.lines() {
            self.framework.read_line(line, &mut progress);
        }
        progress.declared.initialized = true;
        Some(self.framework.handler_claim(&progress.declared))
    }
}

/// The folder that the job says it saves to, with symlinks resolved. A relative path counts only if the folder exists.
fn actual_save_dir(request: &ScanRequest) -> Result<Option<PathBuf>, ReadError> {
    let Some(dir) = &request.job_saves_to else { return Ok(None) };
    Ok(match reading::read_with(dir, Path::canonicalize).unless_transient()? {
        None if request.saves_by_full_path => Some(paths::resolve(dir)),
        existing => existing,
    })
}

/// One scan of one folder.
struct Scan<'a> {
    folder: CheckpointFolder,
    listing: Listing,
    request: &'a ScanRequest,
    last_passed: &'a mut Option<Passed>,
    /// A file that the result depends on, and for which a network file system returned only zeros.
    zeroed_file: Option<PathBuf>,
}

impl Scan<'_> {
    fn run(&mut self) -> Result<CheckpointReport, ReadError> {
        let request = self.request;
        let trackers = self.read_folder()?;
        if request.recheck_all {
            *self.last_passed = None;
        }
        let mut checkpoints = self.listing.checkpoints.clone();
        checkpoints.retain(|checkpoint| checkpoint.kind != CheckpointKind::Release);

        let mut report = CheckpointReport::default();
        match &trackers {
            Some(trackers) => self.check_tracked(trackers, &checkpoints, &mut report)?,
            None => report.good = self.newest_complete(&checkpoints, request.assume_complete_through)?,
        }
        let good_step = report.good.as_ref().map(|checkpoint| checkpoint.step);
        let unfinished: Vec<&CheckpointDir> =
            checkpoints.iter().filter(|checkpoint| Some(checkpoint.step) > good_step).collect();
        if request.recheck_all {
            if let Some(trackers) = &trackers
                && good_step.is_none()
            {
                report.fallback =
                    self.newest_complete(&checkpoints, trackers.text_step().or(request.assume_complete_through))?;
            }
            if let Some(next) = unfinished.first()
                && report.problem.is_none()
            {
                let unproven = || format!("nothing shows that the checkpoint of step {} was finished", next.step);
                report.problem = Some(self.check(next)?.problem().unwrap_or_else(unproven));
            }
        }
        if let Some(overdue) = unfinished.iter().find(|checkpoint| Some(checkpoint.step) == request.overdue_step)
            && let Some(problem) = self.check(overdue)?.problem()
        {
            report.problem = Some(problem);
        }
        let newest_first = checkpoints.iter().rev().map(|checkpoint| checkpoint.step);
        report.recent = newest_first.filter(|step| *step > 0 && Some(*step) <= good_step).take(MAX_RECENT).collect();
        report.unfinished = unfinished.iter().map(|checkpoint| checkpoint.step).collect();
        if request.measure_bytes {
            report.bytes = self.measure(&unfinished);
        }
        Ok(report)
    }

    /// Fills in `self.listing`, and returns the tracker files if the framework has any.
    fn read_folder(&mut self) -> Result<Option<Trackers>, ReadError> {
        let folder = &self.folder;
        // A save writes the tracker files last. Reading them first ensures that what they point at is in the listing.
        let trackers = if folder.layout.has_trackers() { Some(Trackers::read(&folder.dir)?) } else { None };
        self.listing = Listing::of_kind(folder, CheckpointKind::Persistent)?;
        if let Some(trackers) = &trackers {
            self.listing.confirm_includes(folder, trackers)?;
        }
        if let Some(passed) = self.last_passed.as_ref()
            && passed.path.parent() == Some(&folder.dir)
            && !self.listing.checkpoints.iter().any(|checkpoint| checkpoint.path == passed.path)
        {
            network_fs::confirm_unlisted(&passed.path)?;
        }
        if let Some(name) = trackers.as_ref().and_then(Trackers::zeroed_file)
            && folder.is_on_a_network()
        {
            self.zeroed_file = Some(folder.dir.join(name));
        }
        Ok(trackers)
    }

    /// Checks the checkpoint that the tracker files point at, and sets either `good` or `problem` in the report. It
    /// sets neither if the job has not saved yet.
    fn check_tracked(
        &mut self,
        trackers: &Trackers,
        checkpoints: &[CheckpointDir],
        report: &mut CheckpointReport,
    ) -> Result<(), ReadError> {
        let overshot = trackers.overshot_checkpoint(&self.folder.layout, checkpoints.iter())?;
        let tracked = overshot.or_else(|| checkpoints.iter().rfind(|checkpoint| trackers.text_points_at(checkpoint)));
        let Some(tracked) = tracked else {
            if !checkpoints.is_empty() || trackers.text_step() > Some(0) {
                report.problem = Some(trackers.text_problem());
            }
            return Ok(());
        };
        if let CheckResult::Failed(problem) = self.check(tracked)? {
            report.problem = Some(problem);
            return Ok(());
        }
        // If this read fails, the next scan must examine the checkpoint again, to see whether it is the one at fault.
        let state_points_at_it = trackers.state_points_at(tracked).inspect_err(|_| *self.last_passed = None)?;
        match trackers.state_problem(tracked, &self.folder.layout, state_points_at_it) {
            Some(problem) => report.problem = Some(problem),
            None => report.good = tracked.checkpoint(),
        }
        Ok(())
    }

    /// The newest checkpoint that passes its check. One that is not sealed counts only up to `assume_complete_through`.
    fn newest_complete(
        &mut self,
        checkpoints: &[CheckpointDir],
        assume_complete_through: Option<u64>,
    ) -> Result<Option<Checkpoint>, ReadError> {
        for checkpoint in checkpoints.iter().rev() {
            if let CheckResult::Passed { is_sealed } = self.check(checkpoint)?
                && (is_sealed || Some(checkpoint.step) <= assume_complete_through)
            {
                return Ok(checkpoint.checkpoint());
            }
        }
        Ok(None)
    }

    fn check(&mut self, checkpoint: &CheckpointDir) -> Result<CheckResult, ReadError> {
        let modified = fs::metadata(&checkpoint.path).and_then(|folder| folder.modified()).ok();
        if let Some(passed) = self.last_passed.as_ref()
            && passed.path == checkpoint.path
            && Some(passed.modified) == modified
        {
            return Ok(CheckResult::Passed { is_sealed: passed.is_sealed });
        }
        let loader_state = self.listing.loader_state(&self.folder)?.remove(&checkpoint.name()).unwrap_or_default();
        let checkpoint = CheckpointDir { loader_state, ..checkpoint.clone() };
        let examination = examination::examine(&self.folder, &checkpoint, self.request.format.as_deref());
        if let Some(flaw) = examination.flaw() {
            if let Some(error) = transient_read_error(&flaw) {
                return Err(error);
            }
            if let Flaw::Zeros(path) = &flaw {
                self.zeroed_file = Some(path.clone());
            }
            let state = if matches!(flaw, Flaw::Damaged(_) | Flaw::Zeros(_)) { "corrupt" } else { "incomplete" };
            return Ok(CheckResult::Failed(format!("the checkpoint of step {} is {state}: {flaw}", checkpoint.step)));
        }
        let is_sealed = examination.is_sealed();
        *self.last_passed = modified.map(|modified| Passed { path: checkpoint.path, modified, is_sealed });
        Ok(CheckResult::Passed { is_sealed })
    }

    /// The total size of whatever may be a save in progress. If it grows, the save is making progress.
    fn measure(&self, unfinished: &[&CheckpointDir]) -> u64 {
        let temporaries = self.listing.others.iter().map(|(path, _)| path).filter(|path| has_a_temporary_name(path));
        let paths: Vec<&PathBuf> = unfinished.iter().map(|checkpoint| &checkpoint.path).chain(temporaries).collect();
        let is_near_an_end = |index: usize| index.min(paths.len() - 1 - index) < MEASURED_AT_EACH_END;
        (0..paths.len()).filter(|index| is_near_an_end(*index)).map(|index| files::size_of(paths[index])).sum()
    }
}

/// Some trainers write a checkpoint under a temporary name, and rename it when it is complete.
fn has_a_temporary_name(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
    ["tmp", "temp", "partial"].iter().any(|word| name.contains(word))
}
