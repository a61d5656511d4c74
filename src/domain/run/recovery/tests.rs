//! Examples of the restart decision. The simulation tries it in many more situations.

use serde_json::{Value, json};

use super::*;
use crate::domain::run::PendingLaunch;
use crate::domain::steering::{Change, PendingChange, StepRange};

/// A run that an operator has just started, with these keys under `[restart]`.
fn started(restart: Value) -> Run {
    let spec = json!({ "name": "n", "snapshot": "s", "line": "s", "nodes": ["node1"], "stop": {}, "restart": restart });
    let spec = serde_json::from_value(spec).unwrap();
    let pending_launch = Some(PendingLaunch { spec, request: Some("request".to_owned()), restart: None });
    Run { pending_launch, ..Run::default() }
}

fn record(run: &mut Run, mut entry: Value) {
    entry["at"] = "2027-01-01T00:00:00Z".into();
    run.apply(&serde_json::from_value(entry).unwrap());
}

/// Carries out the pending launch as attempt `number`. The job saves the checkpoint of step `saves`, and then crashes.
fn crash(run: &mut Run, number: u32, saves: Option<u64>) -> AttemptResult {
    let exit = Exit { code: Some(1), ..Exit::default() };
    record(run, json!({ "event": "launching", "attempt": number }));
    if let Some(step) = saves {
        record(run, json!({ "event": "checkpoint_saved", "step": step, "path": "/ckpt" }));
    }
    record(run, json!({ "event": "exited", "attempt": number, "exit": exit }));
    let exited = ExitedAttempt {
        attempt: run.attempt.as_ref().unwrap(),
        exit: &exit,
        job: &JobReport::default(),
        checkpoints: &CheckpointReport::default(),
        now: jiff::Timestamp::UNIX_EPOCH,
    };
    let result = decide(run, exited, exited.result());
    record(run, json!({ "event": "ended", "attempt": number, "end": result }));
    result
}

#[test]
fn only_restarts_without_a_new_checkpoint_count_toward_the_limit() {
    let mut run = started(json!({ "max_without_progress": 2 }));
    let saves = [None, None, Some(10), None, None];
    let restart_numbers = (1..).zip(saves).map(|(number, saves)| Some(crash(&mut run, number, saves).restart?.number));
    assert_eq!(Vec::from_iter(restart_numbers), [Some(1), Some(2), Some(1), Some(2), None]);
    assert!(run.pending_launch.is_none());
}

#[test]
fn a_run_that_starts_over_drops_the_watchdog_s_skip_and_keeps_the_operator_s() {
    let mut run = started(json!({}));
    run.pending_launch.as_mut().unwrap().spec.fresh = true;
    for request in ["spike-3", "0123abcd"] {
        let change = Change::Skip(StepRange { first: 5, last: 6 });
        run.steering.pending.push(PendingChange { request: request.to_owned(), change });
    }
    record(&mut run, json!({ "event": "launching", "attempt": 1 }));
    let pending = &run.attempt.as_ref().unwrap().steering_at_launch.pending;
    assert_eq!(Vec::from_iter(pending.iter().map(|pending| pending.request.as_str())), ["0123abcd"]);
}
