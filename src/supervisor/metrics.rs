//! Renders the run's metrics in Prometheus's text format. A metric that has been released never changes its meaning.

use std::fmt::Write;
use std::time::{SystemTime, UNIX_EPOCH};

use crate::control::RunView;
use crate::domain::run::Phase;

/// The values of `trainctl_state`'s `state` label.
const STATES: [Phase; 9] = [
    Phase::New,
    Phase::Preparing,
    Phase::Starting,
    Phase::Training,
    Phase::Stopping,
    Phase::Restarting,
    Phase::Stopped,
    Phase::Finished,
    Phase::Failed,
];

/// Renders all metrics. One whose value is unknown or not finite is left out.
pub fn render(view: &RunView) -> String {
    let name = view.run.spec().map_or("", |spec| &spec.name);
    let run_label = format!("run=\"{}\"", escape_label(name));
    let mut text =
        "# HELP trainctl_state 1 for the state that the run is in.\n# TYPE trainctl_state gauge\n".to_owned();
    for state in STATES {
        let _ = writeln!(text, "trainctl_state{{{run_label},state=\"{state}\"}} {}", u8::from(view.phase() == state));
    }
    for (name, help, value) in samples(view) {
        let Some(value) = value.filter(|value| value.is_finite()) else { continue };
        let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
        let name = format!("trainctl_{name}");
        let _ = writeln!(text, "# HELP {name} {help}\n# TYPE {name} {kind}\n{name}{{{run_label}}} {value}");
    }
    text
}

/// Each metric's name without its prefix, its help text and its value.
fn samples(view: &RunView) -> Vec<(&'static str, &'static str, Option<f64>)> {
    let attempt = view.run.open_attempt();
    let is_stalled = attempt.is_some_and(|attempt| attempt.stalled.is_some());
    let has_bad_loss = attempt.is_some_and(|attempt| attempt.is_live() && attempt.bad_loss.is_some());
    let checkpoint_step = view.run.checkpoint.as_ref().map(|checkpoint| checkpoint.step);
    let saves_left = view.forecast.as_ref().and_then(|forecast| forecast.saves_left);
    let free_bytes = view.forecast.as_ref().map(|forecast| forecast.free_bytes);
    let last_step_at = view.last_step_at.map(|at| at.as_millisecond() as f64 / 1e3);
    vec![
        ("supervised", "Whether a supervisor is running.", flag(view.supervised)),
        ("attempt", "The latest attempt's number.", view.run.attempt.as_ref().map(|attempt| attempt.number.into())),
        ("failures_total", "Attempts that have failed.", Some(view.run.failures.into())),
        ("step", "The last step that was trained.", integer(view.step())),
        ("target_step", "The step at which the run is finished.", integer(view.progress.target)),
        ("loss", "The last training loss.", view.progress.loss),
        ("validation_loss", "This attempt's last validation loss.", view.progress.validation.map(|(_, loss)| loss)),
        ("step_duration_seconds", "How long a step has taken lately.", view.step_time.map(|time| time.step_seconds)),
        ("tokens_per_second", "Tokens trained on per second, over all ranks.", view.tokens_per_second()),
        ("remaining_seconds", "Estimated time until the last step, at the recent step time.", view.seconds_left()),
        ("last_step_timestamp_seconds", "When the last step was logged.", last_step_at),
        ("checkpoint_step", "The newest good checkpoint.", integer(checkpoint_step)),
        (
            "checkpoint_timestamp_seconds",
            "When the newest good checkpoint was saved.",
            view.checkpoint_saved_at().and_then(unix_seconds),
        ),
        ("saves_left", "How many more saves fit on the disk. Absent if there is no limit.", integer(saves_left)),
        ("disk_free_bytes", "Free disk space for checkpoints.", integer(free_bytes)),
        ("stalled", "Whether the job makes no progress but is left running.", flag(is_stalled)),
        ("bad_loss", "Whether the loss is NaN or in a spike.", flag(has_bad_loss)),
        ("outage", "Whether the run is waiting for a mount.", flag(view.outage().is_some())),
        ("updated_timestamp_seconds", "When these figures were taken.", unix_seconds(SystemTime::now())),
    ]
}

fn escape_label(value: &str) -> String {
    value.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n")
}

fn integer(number: Option<u64>) -> Option<f64> {
    number.map(|number| number as f64)
}

fn flag(is_set: bool) -> Option<f64> {
    Some(f64::from(u8::from(is_set)))
}

fn unix_seconds(time: SystemTime) -> Option<f64> {
    Some(time.duration_since(UNIX_EPOCH).ok()?.as_secs_f64())
}
