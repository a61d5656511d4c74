//! The work that comes before a launch: checking the machine, preparing the data and prewarming caches.
//!
//! `start` and `restart` do all of it through [`make_ready`]. `check`, `prepare` and `prewarm` each do one part, and
//! begin with a [`PlannedLaunch`].

use anyhow::{Context, Result};

use super::PreparationSink;
use super::check_copies::check_copies;
use super::parent;
use super::project::{Project, Selection};
use super::trial::{self, Purpose};
use crate::config::{CommandLine, Config};
use crate::control::RunView;
use crate::data::prepare::Urgency;
use crate::domain::framework::optimizer;
use crate::prelaunch::Prelaunch;
use crate::prelaunch::checks::{self, Findings, readiness};
use crate::progress_sink::ProgressSink;
use crate::store::{Snapshot, Store};
use crate::{runtime, sys};

/// What to do about jobs that trainctl did not launch, and that use the run's folder or its GPUs.
pub enum OtherJobs {
    Ignore,
    /// Refuse to launch. `found` describes those that the caller has already seen, which are reported together with any
    /// other problem.
    Refuse {
        found: Vec<String>,
    },
}

/// The config as `start` would read it, for an operation that does one part of the preparation.
pub struct PlannedLaunch {
    project: Project,
    pub snapshot: Snapshot,
    /// The config of this project's running job, whether that is the real run or the scratch run.
    running: Option<Config>,
}

impl PlannedLaunch {
    pub fn load(selection: &Selection, extra_args: &[String]) -> Result<Self> {
        let project = Project::find(selection)?;
        let source = project.source(&RunView::of(&project.store())?);
        let snapshot = project.snapshot(&source, selection.overrides.clone(), extra_args.to_vec())?;
        let views = [RunView::of(&project.real)?, RunView::of(&project.real.scratch())?];
        let running = views.iter().find_map(running_config).cloned();
        Ok(Self { project, snapshot, running })
    }

    /// Splits this into the object that does the work and the snapshot that it works on.
    pub fn prelaunch<'a>(&'a mut self, sink: &'a dyn ProgressSink) -> (Prelaunch<'a>, &'a mut Snapshot) {
        (Prelaunch { store: &self.project.real, sink, running_config: self.running.as_ref() }, &mut self.snapshot)
    }

    /// The store of the selected run, which may be the scratch run.
    pub fn store(&self) -> Store {
        self.project.store()
    }

    /// Gets ready for work that this process does by itself. It creates no state folder.
    pub fn open_for_own_work(&self) -> Result<()> {
        checks::mounts::require(&self.snapshot.config)?;
        if self.project.real.private_dir().exists() {
            self.project.real.open_for_writing()?;
        }
        Ok(())
    }

    /// Gets ready for work that runs commands in the job's environment, which needs the state folder and the image.
    pub fn open_for_tasks(&self, sink: &dyn ProgressSink) -> Result<()> {
        checks::mounts::require(&self.snapshot.config)?;
        self.project.real.open_for_writing()?;
        let mut findings = Findings::default();
        checks::check_docker(&self.snapshot, &mut findings, sink);
        findings.into_result()
    }
}

/// Whether the config asks for anything to be downloaded, prepared or prewarmed.
fn has_work(config: &Config) -> bool {
    config.data.is_some() || !config.download.is_empty() || !config.prepare.is_empty() || !config.prewarm.is_empty()
}

/// Checks, prepares and prewarms, and fails if the job could not be launched.
///
/// It completes `snapshot` with the data blend, the image's id and the code, and with any spare host that takes the
/// place of a faulty one.
pub(super) fn make_ready(
    project: &Project,
    view: &RunView,
    snapshot: &mut Snapshot,
    other_jobs: OtherJobs,
    purpose: Purpose,
    sink: &dyn PreparationSink,
) -> Result<()> {
    let prelaunch = Prelaunch { store: &project.real, sink, running_config: running_config(view) };
    checks::mounts::require(&snapshot.config)?;
    runtime::end_abandoned_tasks(&project.real);

    let (ignore_other_jobs, problems) = match other_jobs {
        OtherJobs::Ignore => (true, Vec::new()),
        OtherJobs::Refuse { found } => (false, found),
    };
    let mut known =
        Findings { problems, warnings: optimizer::dropped_state_warning(&snapshot.config).into_iter().collect() };
    check_copies(snapshot, purpose, view.run.checkpoint_step(), &mut known)?;
    let check = || {
        let mut findings = known.clone();
        prelaunch.check(snapshot, ignore_other_jobs, &mut findings);
        findings
    };
    let findings =
        readiness::repeat_until_ready(check, readiness::first_problem_if_all_transient, sink, |line| sink.note(&line));
    sink.check_cancelled()?;
    report_warnings(&findings, sink);
    findings.into_result()?;
    if purpose == Purpose::Start || snapshot.config.parent_weights().is_some() {
        parent::take_checkpoint(snapshot, sink)?;
    }
    if has_work(&snapshot.config) {
        prepare_and_prewarm(&prelaunch, snapshot, ignore_other_jobs, sink)?;
    }
    trial::pin_and_try(&prelaunch, &project.store(), view, snapshot, purpose)
}

fn prepare_and_prewarm(
    prelaunch: &Prelaunch<'_>,
    snapshot: &mut Snapshot,
    ignore_other_jobs: bool,
    sink: &dyn PreparationSink,
) -> Result<()> {
    if let Some(manifest) = &prelaunch.prepare(snapshot, None, Urgency::LaunchIsWaiting)?.manifest {
        sink.note_manifest(manifest);
    }
    CommandLine::of(&snapshot.config).map_err(anyhow::Error::msg).context("the job's command line cannot be built")?;
    for prewarm in &snapshot.config.prewarm {
        sink.note(&prelaunch.prewarm(snapshot, prewarm, false)?.summary);
    }

    let findings = check_again(prelaunch, snapshot, ignore_other_jobs);
    report_warnings(&findings, sink);
    // This process may go on to be the supervisor for weeks, and should not keep the memory that tokenizing took.
    sys::heap::trim();
    findings.into_result()
}

/// Repeats the checks whose result may have changed. Hours may have passed, and downloads and preparation commands may
/// have made datasets that the first check could not see.
fn check_again(prelaunch: &Prelaunch<'_>, snapshot: &mut Snapshot, ignore_other_jobs: bool) -> Findings {
    let mut findings = Findings::default();
    let config = &snapshot.config;
    if config.prepare.is_empty() && config.download.is_empty() && !config.is_remote() {
        prelaunch.check_devices(snapshot, ignore_other_jobs, &mut findings);
    } else {
        let mut checked = snapshot.clone();
        prelaunch.check(&mut checked, ignore_other_jobs, &mut findings);
        // The check may have replaced a faulty host with a spare.
        snapshot.config.docker = checked.config.docker;
    }
    findings
}

fn report_warnings(findings: &Findings, sink: &dyn ProgressSink) {
    for warning in &findings.warnings {
        sink.warn(warning);
    }
}

fn running_config(view: &RunView) -> Option<&Config> {
    let snapshot = view.snapshot.as_ref()?;
    view.phase().is_active().then_some(&snapshot.config)
}
