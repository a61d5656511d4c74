//! The stored form of a run, and replaying a damaged journal.

use serde_json::{Value, json};

use super::Run;

/// A killed run, as an earlier version stored it. This file never changes.
fn stored_run() -> Value {
    serde_json::from_str(include_str!("stored_run.json")).unwrap()
}

/// Asserts that `now` has everything that `before` has. It may have more fields.
fn assert_keeps(before: &Value, now: &Value) {
    let Some(fields) = before.as_object() else { return assert_eq!(before, now) };
    for (name, value) in fields {
        assert_keeps(value, now.get(name).unwrap_or_else(|| panic!("`{name}` is no longer stored")));
    }
}

#[test]
fn a_run_that_an_earlier_version_cached_opens_and_is_stored_the_same() {
    let run: Run = serde_json::from_value(stored_run()).unwrap();
    let attempt = run.attempt.as_ref().unwrap();
    let stop = attempt.stop.as_ref().unwrap();
    assert!(attempt.is_closed() && attempt.has_ended() && stop.may_have_signalled() && !stop.has_signalled());
    assert_keeps(&stored_run(), &serde_json::to_value(&run).unwrap());
}

#[test]
fn an_attempt_is_closed_even_if_the_record_of_its_result_is_lost() {
    let mut stored = stored_run();
    stored["attempt"]["end"] = Value::Null;
    stored["attempt"]["closed"] = false.into();
    let mut run: Run = serde_json::from_value(stored).unwrap();
    assert!(run.open_attempt().is_some());

    run.apply(
        &serde_json::from_value(json!({ "at": "2027-01-01T00:00:00Z", "event": "closed", "attempt": 1 })).unwrap(),
    );
    assert!(run.open_attempt().is_none());
}
