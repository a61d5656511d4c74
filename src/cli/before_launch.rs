//! What `start`, `restart`, `check`, `prepare` and `prewarm` share.

use anyhow::{Context, Result};

use super::console::Console;
use super::prepare;
use super::project::{Project, Selection};
use crate::config::{CommandLine, Config};
use crate::control::View;
use crate::domain::framework::optimizer;
use crate::domain::run::Phase;
use crate::prelaunch::Prelaunch;
use crate::prelaunch::checks::{self, Findings, late};
use crate::progress_sink::ProgressSink;
use crate::runtime;
use crate::store::Snapshot;

/// A config as `start` would read it, and the job of this project's that is alive, real or scratch.
pub struct Opened {
    pub project: Project,
    pub snapshot: Snapshot,
    live: Option<Config>,
}

pub fn open(selection: &Selection, extra_args: &[String]) -> Result<Opened> {
    let project = Project::find(selection)?;
    let source = project.source(&View::of(&project.store())?);
    let snapshot = project.snapshot(&source, selection.overrides.clone(), extra_args.to_vec())?;
    let views = [View::of(&project.real)?, View::of(&project.real.scratch())?];
    Ok(Opened { project, snapshot, live: views.iter().find_map(live_config).cloned() })
}

impl Opened {
    pub fn setup<'a>(&'a mut self, console: &'a Console) -> (Prelaunch<'a>, &'a mut Snapshot) {
        (Prelaunch { store: &self.project.real, sink: console, live: self.live.as_ref() }, &mut self.snapshot)
    }

    /// For work that runs tasks: it needs the state folder, and the image.
    pub fn for_work(self, console: &Console, runs_tasks: bool) -> Result<Self> {
        checks::mounts::require(&self.snapshot.config)?;
        if runs_tasks || self.project.real.private_dir().exists() {
            self.project.real.open_for_writing()?;
        }
        let mut findings = Findings::default();
        if runs_tasks {
            checks::check_docker(&self.snapshot, &mut findings, console);
        }
        findings.into_result().map(|()| self)
    }
}

fn live_config(view: &View) -> Option<&Config> {
    view.snapshot.as_ref().filter(|_| view.phase().is_active()).map(|snapshot| &snapshot.config)
}

pub fn has_work(config: &Config) -> bool {
    config.data.is_some() || !config.download.is_empty() || !config.prepare.is_empty() || !config.prewarm.is_empty()
}

/// Checks, prepares and prewarms. `problems` are reported with whatever else is wrong.
pub fn get_ready(
    project: &Project,
    view: &View,
    snapshot: &mut Snapshot,
    ignore_other_jobs: bool,
    problems: Vec<String>,
    console: &Console,
) -> Result<()> {
    let setup = Prelaunch { store: &project.real, sink: console, live: live_config(view) };
    checks::mounts::require(&snapshot.config)?;
    runtime::end_abandoned_tasks(&project.real);
    let mut findings = Findings { problems, warnings: Vec::new() };
    let before = view.snapshot.as_ref().filter(|before| before.config.name == snapshot.config.name && !project.scratch);
    let resumed = before.filter(|before| before.attached_job.is_none() && view.run.checkpoint.is_some());
    findings
        .warnings
        .extend(resumed.and_then(|before| optimizer::warning_of_a_new_rate(&before.config, &snapshot.config)));
    findings.warnings.extend(optimizer::warning_of_a_drop(&snapshot.config));
    let check = || {
        let mut findings = findings.clone();
        setup.check(snapshot, ignore_other_jobs, &mut findings);
        findings
    };
    let findings = late::wait_out(check, late::all_that_is_wrong, console, |line| console.note(&line));
    console.check_cancelled()?;
    findings.warnings.iter().for_each(|warning| console.warn(warning));
    findings.into_result()?;
    if !has_work(&snapshot.config) {
        return Ok(());
    }

    let prepared = setup.prepare(snapshot, None)?;
    prepared.manifest.iter().for_each(|manifest| console.note(&prepare::table(manifest)));
    CommandLine::of(&snapshot.config).map_err(anyhow::Error::msg).context("the job's line cannot be built")?;
    let blends = before.and_then(|before| before.config.blend.as_ref()).zip(snapshot.config.blend.as_ref());
    let has_trained = view.run.checkpoint.is_some() || view.phase() == Phase::Training;
    if blends.is_some_and(|(before, now)| before.digest != now.digest) && has_trained {
        console.warn(
            "THE BLEND HAS CHANGED since the last launch. Megatron resumes by a count of samples, so in the new order it \
             will repeat some data and skip some. If that is not meant, restore the sources and data.mix",
        );
    }
    for prewarm in &snapshot.config.prewarm {
        console.note(&setup.prewarm(snapshot, prewarm, false)?.summary);
    }
    // Hours may have passed, and steps may have made datasets that the first check could not see.
    let mut findings = Findings::default();
    if snapshot.config.prepare.is_empty() && snapshot.config.download.is_empty() && !snapshot.config.is_remote() {
        setup.check_devices(snapshot, ignore_other_jobs, &mut findings);
    } else {
        let mut checked = snapshot.clone();
        setup.check(&mut checked, ignore_other_jobs, &mut findings);
        // A spare may have taken a place.
        snapshot.config.docker = checked.config.docker;
    }
    findings.warnings.iter().for_each(|warning| console.warn(warning));
    crate::sys::heap::trim();
    findings.into_result()
}
