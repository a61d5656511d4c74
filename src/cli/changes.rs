//! `trainctl lr` and `trainctl skip`, which change how the run trains and show the changes so far.

use anyhow::Result;
use serde::Serialize;

use super::output::{self, Format};
use super::project::{Project, Selection};
use super::terminal::Terminal;
use crate::control::RunView;
use crate::domain::steering::{self, Change, RateChange, StepRange};
use crate::ops;

#[derive(clap::Args)]
pub struct LrArgs {
    /// Multiply the recipe's rate by this from the next step on, as in 0.5. It replaces any earlier scale, so 1 returns
    /// to the recipe's rate
    #[arg(long, value_name = "X", value_parser = steering::parse_scale, allow_hyphen_values = true)]
    pub scale: Option<f64>,
    #[command(flatten)]
    format: Format,
}

#[derive(clap::Args)]
pub struct SkipArgs {
    /// The steps to skip, including the first and the last, as in 1200-1250
    #[arg(value_name = "FIRST-LAST")]
    pub steps: Option<StepRange>,
    /// Skip no further step. Steps that the run has already passed stay skipped
    #[arg(long, conflicts_with = "steps")]
    pub clear: bool,
    #[command(flatten)]
    format: Format,
}

/// The run's changes, as `lr`, `skip` and `status` print them in JSON.
#[derive(Serialize)]
pub struct Changes {
    /// The scale for the run's next step.
    lr_scale: f64,
    lr_changes: Vec<RateChange>,
    skips: Vec<StepRange>,
    /// The changes that the job will apply at its next step, or at its next launch.
    pending_changes: Vec<Change>,
    #[serde(skip)]
    next_step: u64,
}

impl Changes {
    pub fn of(view: &RunView) -> Self {
        let spec = view.run.steering.spec();
        let next_step = view.next_step();
        Self {
            lr_scale: spec.with_pending_applied_at(next_step).scale_at(next_step),
            pending_changes: spec.pending.iter().map(|pending| pending.change).collect(),
            lr_changes: spec.applied.rates,
            skips: spec.applied.skips,
            next_step,
        }
    }

    /// For `status`: the scale for the next step and any later change, unless the recipe's rate holds throughout.
    pub fn rate_text(&self) -> Option<String> {
        let mut parts = vec![steering::describe_scale(self.lr_scale)];
        if !self.pending_changes.iter().any(|change| matches!(change, Change::Lr { .. })) {
            let later = self.lr_changes.iter().filter(|rate| rate.step > self.next_step);
            parts.extend(later.map(|rate| format!("{} from step {}", steering::describe_scale(rate.scale), rate.step)));
        }
        (self.lr_scale != 1.0 || parts.len() > 1).then(|| parts.join(", then "))
    }

    /// For `status`: the steps that are still to be skipped, if there are any.
    pub fn skips_text(&self) -> Option<String> {
        let mut changes = steering::AppliedChanges { rates: Vec::new(), skips: self.skips.clone() };
        for change in &self.pending_changes {
            changes.apply(*change, self.next_step);
        }
        let ahead: Vec<StepRange> = changes.skips.iter().filter_map(|steps| steps.from(self.next_step)).collect();
        (!ahead.is_empty()).then(|| steering::describe_ranges(&ahead))
    }

    fn describe_rates(&self) -> String {
        let mut lines = vec![format!("The learning rate is {}.", steering::describe_scale(self.lr_scale))];
        lines.extend(self.lr_changes.iter().map(|rate| format!("  from step {}: scale {}", rate.step, rate.scale)));
        for change in &self.pending_changes {
            if let Change::Lr { scale } = change {
                lines.push(format!("  from the next step: scale {scale}"));
            }
        }
        lines.join("\n")
    }

    fn describe_skips(&self) -> String {
        let passed: Vec<StepRange> = self.skips.iter().filter_map(|steps| steps.through(self.next_step - 1)).collect();
        let ahead = match self.skips_text() {
            Some(steps) => format!("The run will skip {steps}."),
            None => "No step is due to be skipped.".to_owned(),
        };
        if passed.is_empty() {
            ahead
        } else {
            format!("{ahead} It has skipped {}.", steering::describe_ranges(&passed))
        }
    }
}

pub fn lr(selection: &Selection, args: &LrArgs) -> Result<()> {
    run(selection, args.scale.map(|scale| Change::Lr { scale }), &args.format, Changes::describe_rates)
}

pub fn skip(selection: &Selection, args: &SkipArgs) -> Result<()> {
    let change = if args.clear { Some(Change::ClearSkips) } else { args.steps.map(Change::Skip) };
    run(selection, change, &args.format, Changes::describe_skips)
}

/// Makes the change if there is one, and prints what it did. With no change, `describe` gives the text.
fn run(selection: &Selection, change: Option<Change>, format: &Format, describe: fn(&Changes) -> String) -> Result<()> {
    let applied_at = change.map(|change| ops::steering::change(selection, change, &Terminal)).transpose()?.flatten();
    let (_, view) = Project::find(selection)?.current()?;
    if format.json {
        return output::json(&Report { step: applied_at, changes: Changes::of(&view) });
    }
    output::print(match (change, applied_at) {
        (None, _) => describe(&Changes::of(&view)),
        (Some(change), Some(step)) => format!("Done: {}.", change.describe_at(step)),
        (Some(change), None) if view.phase().is_active() => {
            format!("Recorded. At its next step, the job will {change}.")
        }
        (Some(change), None) => format!("Recorded. When the run is started, its job will {change}."),
    })
}

#[derive(Serialize)]
struct Report {
    /// The step from which this command's change holds. `None` if it made none, or the change is pending.
    step: Option<u64>,
    #[serde(flatten)]
    changes: Changes,
}
