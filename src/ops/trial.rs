//! The last steps before a launch: fixing its image and its code, and trying it against the checkpoint.
//!
//! A `restart` is about to stop a healthy job, so it always tries the recipe, and refuses what would fail. A `start`
//! has nothing to lose. It runs the recipe only if its settings may differ from the checkpoint's, and only warns.

use anyhow::{Context, Result, bail};

use super::baseline::Baseline;
use super::blend_change::BlendChange;
use crate::code::Capture;
use crate::control::RunView;
use crate::error::ExitError;
use crate::prelaunch::Prelaunch;
use crate::prelaunch::checks::Findings;
use crate::progress_sink::ProgressSink;
use crate::runtime::docker;
use crate::store::{Snapshot, Store};

const WAY_OUT: &str = "To restart all the same, pass --no-trial";

/// What a launch is, which decides how it is tried.
#[derive(Clone, Copy, PartialEq)]
pub enum Purpose {
    /// A `start` from step 0.
    Fresh,
    Start,
    Restart,
    /// A `restart` with `--no-trial`.
    UntriedRestart,
}

/// Pins the image and captures the code in `snapshot`, and tries the result. `view` is the state of the run in `store`.
///
/// If this succeeds and the snapshot is not launched after all, the caller discards its code.
pub fn pin_and_try(
    prelaunch: &Prelaunch<'_>,
    store: &Store,
    view: &RunView,
    snapshot: &mut Snapshot,
    purpose: Purpose,
) -> Result<()> {
    for warning in docker::pin_image(snapshot) {
        prelaunch.sink.warn(&warning);
    }
    store.open_for_writing()?;
    let code_digest = capture_code(store, snapshot, prelaunch.sink)?;
    if purpose == Purpose::Fresh {
        return Ok(());
    }
    // The launch reads the checkpoints again, waits for them if it must, and reports what is wrong with them.
    let baseline = Baseline::read(store, view, snapshot).unwrap_or_else(|error| {
        prelaunch.sink.warn(&format!("the job's settings are not compared with the checkpoint's: {error:#}"));
        Baseline::default()
    });
    try_launch(prelaunch, snapshot, &baseline, code_digest.as_deref(), purpose).inspect_err(|_| snapshot.discard_code())
}

/// Returns the code's digest, unless the code cannot be read and need not be.
fn capture_code(store: &Store, snapshot: &mut Snapshot, sink: &dyn ProgressSink) -> Result<Option<String>> {
    let capture = match Capture::take(store, snapshot, sink) {
        Ok(capture) => capture,
        Err(error) if snapshot.config.job.freeze_code => {
            sink.check_cancelled()?;
            return Err(error).context("job.freeze_code is on, and the code cannot be frozen");
        }
        Err(error) => {
            sink.check_cancelled()?;
            sink.warn(&format!("a change of the code will go unnoticed: {error:#}"));
            return Ok(None);
        }
    };
    for warning in capture.warnings(snapshot) {
        sink.warn(&warning);
    }
    Ok(Some(capture.version.digest))
}

fn try_launch(
    prelaunch: &Prelaunch<'_>,
    snapshot: &Snapshot,
    baseline: &Baseline,
    code_digest: Option<&str>,
    purpose: Purpose,
) -> Result<()> {
    let sink = prelaunch.sink;
    let is_strict = purpose == Purpose::Restart;
    let mut findings = Findings::default();
    let mut recipe = None;
    if is_strict || (purpose == Purpose::Start && baseline.needs_dry_run(&snapshot.config, code_digest)) {
        recipe = prelaunch.try_recipe(snapshot, baseline.checkpoint.as_deref(), &mut findings);
        sink.check_cancelled()?;
    }
    if let Some(change) = baseline.blend_change(&snapshot.config, recipe.as_ref()).filter(BlendChange::continues) {
        match change.obstacle() {
            Some(obstacle) => bail!(ExitError::Usage(obstacle.to_owned())),
            None => sink.note("the blend has changed, and each category will go on with what it has not read"),
        }
    }
    let (serious, harmless): (Vec<_>, Vec<_>) =
        baseline.differences(&snapshot.config, recipe.as_ref()).into_iter().partition(|found| found.is_serious);
    let serious: Vec<String> = serious.into_iter().map(|found| found.message).collect();
    for found in harmless {
        sink.warn(&found.message);
    }
    if !is_strict {
        serious.iter().chain(&findings.problems).for_each(|warning| sink.warn(warning));
        return Ok(());
    }

    findings.warnings.iter().for_each(|warning| sink.warn(warning));
    if findings.problems.is_empty() && !serious.is_empty() {
        return Err(ExitError::Usage(format!("{}. {WAY_OUT}", serious.join(". "))).into());
    }
    findings.problems.extend(serious);
    findings.into_result().map_err(|error| anyhow::anyhow!("{error}\n{WAY_OUT}"))
}
