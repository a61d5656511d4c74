//! The run in Prometheus's text format. Released names keep their meaning.

use std::fmt::Write;
use std::time::{SystemTime, UNIX_EPOCH};

use crate::control::View;
use crate::domain::run::Phase;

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

/// What is not known is left out.
pub fn render(view: &View) -> String {
    let name = view.run.spec().map_or("", |spec| &spec.name);
    let run = format!("run=\"{}\"", name.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n"));
    let whole = |number: Option<u64>| number.map(|number| number as f64);
    let flag = |holds: bool| Some(f64::from(u8::from(holds)));
    let seconds = |time: SystemTime| Some(time.duration_since(UNIX_EPOCH).ok()?.as_secs_f64());
    let (live, disk) = (view.run.open_attempt().filter(|attempt| attempt.is_live()), view.forecast.as_ref());
    let stepped = view.stepped_at.map(|at| at.as_millisecond() as f64 / 1e3);
    let metrics = [
        ("supervised", "Whether a supervisor is running.", flag(view.supervised)),
        ("attempt", "The latest attempt's number.", view.run.attempt.as_ref().map(|attempt| attempt.number.into())),
        ("failures_total", "Attempts that have failed.", Some(view.run.failures.into())),
        ("step", "The last step that was trained.", whole(view.step())),
        ("target_step", "The step at which the run is finished.", whole(view.progress.target)),
        ("loss", "The last training loss.", view.progress.loss),
        ("validation_loss", "This attempt's last validation loss.", view.progress.validation.map(|(_, loss)| loss)),
        ("step_duration_seconds", "How long a step has taken lately.", view.pace.map(|pace| pace.step_seconds)),
        ("tokens_per_second", "Tokens that all ranks train on.", view.tokens_per_second()),
        ("remaining_seconds", "Until the last step, at the recent pace.", view.seconds_left()),
        ("last_step_timestamp_seconds", "When the last step was logged.", stepped),
        ("checkpoint_step", "The newest good checkpoint.", whole(view.run.checkpoint.as_ref().map(|good| good.step))),
        ("checkpoint_timestamp_seconds", "When that was saved.", view.checkpoint_saved_at().and_then(seconds)),
        (
            "saves_left",
            "Saves that still fit, where that is a finite number.",
            whole(disk.and_then(|disk| disk.saves_left)),
        ),
        ("disk_free_bytes", "Room for checkpoints.", whole(disk.map(|disk| disk.free_bytes))),
        (
            "stalled",
            "Whether it makes no progress, and is left alone.",
            flag(view.run.open_attempt().is_some_and(|it| it.stalled.is_some())),
        ),
        (
            "bad_loss",
            "Whether the loss is NaN or in a spike.",
            flag(live.is_some_and(|attempt| attempt.bad_loss.is_some())),
        ),
        ("outage", "Whether it is waiting for a mount.", flag(view.outage().is_some())),
        ("updated_timestamp_seconds", "When these figures were taken.", seconds(SystemTime::now())),
    ];
    let mut text =
        "# HELP trainctl_state 1 for the state that the run is in.\n# TYPE trainctl_state gauge\n".to_owned();
    for state in STATES {
        let _ = writeln!(text, "trainctl_state{{{run},state=\"{state}\"}} {}", u8::from(view.phase() == state));
    }
    for (name, help, value) in metrics {
        let (name, kind) = (format!("trainctl_{name}"), if name.ends_with("_total") { "counter" } else { "gauge" });
        if let Some(value) = value.filter(|value| value.is_finite()) {
            let _ = writeln!(text, "# HELP {name} {help}\n# TYPE {name} {kind}\n{name}{{{run}}} {value}");
        }
    }
    text
}
