//! Runs the checks that come before a launch, and launches nothing.

use std::time::Duration;

use anyhow::{Result, bail};
use serde::Serialize;

use super::baseline::Baseline;
use super::before_launch::PlannedLaunch;
use super::check_copies::check_copies;
use super::project::Selection;
use crate::control::RunView;
use crate::error::ExitError;
use crate::prelaunch::checks::{self, Findings};
use crate::prelaunch::{BurnIn, RecipeSettings};
use crate::progress_sink::ProgressSink;

/// The options of `trainctl check`.
pub struct Options {
    /// Also runs the training script up to `pretrain()` and reads its config.
    pub recipe: bool,
    /// Also tests the devices and their links, with matrix products for this long.
    pub burn_in: Option<Duration>,
    /// Reports jobs that trainctl did not launch as warnings instead of problems.
    pub ignore_other_jobs: bool,
    /// Appended to `job.args`.
    pub extra_args: Vec<String>,
}

/// What the checks found. `check --json` prints it.
#[derive(Serialize)]
pub struct CheckReport {
    /// Whether there are no problems.
    pub ok: bool,
    pub problems: Vec<String>,
    pub warnings: Vec<String>,
    pub bridge_version: Option<String>,
    /// The script's config, if [`Options::recipe`] was set and the script reached `pretrain()`.
    pub recipe: Option<RecipeSettings>,
    /// What the burn-in measured, if it ran to its end.
    pub burn_in: Option<BurnIn>,
}

pub fn check(selection: &Selection, options: &Options, sink: &dyn ProgressSink) -> Result<CheckReport> {
    let mut launch = PlannedLaunch::load(selection, &options.extra_args)?;
    let store = launch.store();
    let (prelaunch, snapshot) = launch.prelaunch(sink);
    let mut findings = Findings::default();
    if options.burn_in.is_some() && prelaunch.running_config.is_some() {
        let why = "the burn-in needs the job's GPUs, and the job is running; run `trainctl graceful-stop` first";
        bail!(ExitError::WrongState(why.to_owned()));
    }

    // Checking the recipe needs no GPU, and is most useful while another job still has them.
    let tolerates_other_jobs = options.ignore_other_jobs || (options.recipe && options.burn_in.is_none());
    let other_jobs = checks::find_other_jobs(prelaunch.store, &snapshot.config);
    if prelaunch.running_config.is_none() {
        if tolerates_other_jobs {
            findings.warnings.extend(other_jobs);
        } else {
            findings.problems.extend(other_jobs);
        }
    }
    let bridge_version = prelaunch.check(snapshot, tolerates_other_jobs, &mut findings);
    let known_step = RunView::of(&store)?.run.checkpoint_step();
    let purpose =
        if prelaunch.running_config.is_some() { super::trial::Purpose::Restart } else { super::trial::Purpose::Start };
    check_copies(snapshot, purpose, known_step, &mut findings)?;
    let mut recipe = None;
    if options.recipe && checks::can_run_task(snapshot) {
        recipe = prelaunch.check_recipe(snapshot, &mut findings);
    }
    if let Some(recipe) = &recipe {
        match RunView::of(&store).and_then(|view| Baseline::read(&store, &view, snapshot)) {
            Ok(baseline) => {
                let differences = baseline.differences(&snapshot.config, Some(recipe));
                findings.warnings.extend(differences.into_iter().map(|found| found.message));
            }
            Err(error) => findings.warnings.push(format!("the recipe is not compared with the checkpoint: {error:#}")),
        }
    }
    let mut burn_in = None;
    match options.burn_in {
        Some(duration) if findings.problems.is_empty() => {
            burn_in = prelaunch.burn_in(snapshot, duration, &mut findings)
        }
        Some(_) => findings.warnings.push("the burn-in was not run, because of the problems below".to_owned()),
        None => {}
    }
    sink.check_cancelled()?;

    let Findings { problems, warnings } = findings;
    Ok(CheckReport { ok: problems.is_empty(), problems, warnings, bridge_version, recipe, burn_in })
}
