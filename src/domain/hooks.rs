//! Decides which checkpoints a hook still has to run on, and reads the results that it prints.
//!
//! There is no stored queue. A checkpoint is waiting for a hook if the hook applies to its step and has no final record
//! for it. So a prune in any process knows what to keep, even before the hook's runner has seen the checkpoint.

use crate::text;
use std::collections::BTreeMap;
use std::sync::LazyLock;
use std::time::Duration;

use jiff::Timestamp;
use regex::Regex;
use serde::{Deserialize, Serialize};
use serde_json::{Number, Value};

/// The most results that are kept from one command.
const MAX_RESULTS: usize = 1000;
const MAX_RETRY_DELAY: Duration = Duration::from_secs(900);

/// Numbers by their names.
pub type Results = BTreeMap<String, Number>;
/// What each hook has done with one checkpoint, by the hook's name.
pub type HookRecords = BTreeMap<String, HookRecord>;

/// What one hook has done with one checkpoint.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct HookRecord {
    pub state: HookState,
    /// When it entered that state.
    pub at: Timestamp,
    #[serde(default)]
    pub failures: u32,
    /// Why it last failed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
    #[serde(default, skip_serializing_if = "Results::is_empty")]
    pub results: Results,
    /// Where the checkpoint has been copied to.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub copy: Option<String>,
}

/// The stages of a hook's work on one checkpoint.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum HookState {
    /// It is running, or was interrupted and will be run again.
    Running,
    /// It has failed, and will be tried again.
    Retrying,
    /// It has failed for the last time.
    Failed,
    Done,
}

impl HookRecord {
    pub fn new(state: HookState, at: Timestamp) -> Self {
        Self { state, at, failures: 0, error: None, results: Results::new(), copy: None }
    }

    pub fn is_final(&self) -> bool {
        matches!(self.state, HookState::Done | HookState::Failed)
    }

    /// How long it is from `now` until the hook may be tried again. The delays are 1, 3, 9 seconds and so on.
    pub fn time_until_retry(&self, now: Timestamp) -> Duration {
        if self.state != HookState::Retrying {
            return Duration::ZERO;
        }
        let delay = Duration::from_secs(3_u64.saturating_pow(self.failures.saturating_sub(1))).min(MAX_RETRY_DELAY);
        // If the clock has been set back, the time since the failure is unknown, and the retry is due.
        now.duration_since(self.at).try_into().map_or(Duration::ZERO, |waited| delay.saturating_sub(waited))
    }
}

/// Chooses the checkpoints that are held for a hook, in the order in which it is to run on them.
///
/// `waiting` has the checkpoints that the hook has not finished with, oldest first. One that it has begun is held in
/// any case, and so are the newest `limit` of the others. The rest get their turn later, unless they are pruned first.
pub fn backlog<T: Copy>(waiting: &[T], has_begun: impl Fn(T) -> bool, limit: usize) -> Vec<T> {
    let (mut held, others): (Vec<T>, Vec<T>) = waiting.iter().partition(|checkpoint| has_begun(**checkpoint));
    held.extend_from_slice(&others[others.len().saturating_sub(limit)..]);
    held
}

/// The numbers in the JSON objects that begin a line of `output`. A later number replaces an earlier one, and the name
/// of a nested number has its parents in front, as in `mmlu.accuracy`.
pub fn results_in(output: &str) -> Results {
    // Python prints these words, which are not JSON. They must not spoil the other numbers in their object.
    static NOT_FINITE: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r"([:\[,]\s*)(NaN|-?Infinity)").expect("the pattern is valid"));
    let output = NOT_FINITE.replace_all(output, "${1}null");
    let mut results = Results::new();
    let mut rest = output.trim_start();
    while !rest.is_empty() {
        let mut objects = serde_json::Deserializer::from_str(rest).into_iter::<serde_json::Map<String, Value>>();
        if rest.starts_with('{')
            && let Some(Ok(object)) = objects.next()
        {
            add_numbers(&mut results, "", object);
            rest = &rest[objects.byte_offset()..];
        }
        rest = rest.split_once(['\n', '\r']).map_or("", |(_, next)| next.trim_start());
    }
    results
}

fn add_numbers(results: &mut Results, parents: &str, object: serde_json::Map<String, Value>) {
    for (key, value) in object {
        let name = format!("{parents}{key}");
        match value {
            Value::Number(number) if results.len() < MAX_RESULTS || results.contains_key(&name) => {
                results.insert(name, number);
            }
            Value::Object(inner) => add_numbers(results, &format!("{name}."), inner),
            // What was printed last is not a number, so an earlier value is out of date.
            _ => {
                results.remove(&name);
            }
        }
    }
}

/// The results of all hooks together. A name that several hooks have printed gets the hook's name in front.
pub fn all_results(records: &HookRecords) -> Results {
    let mut all = Results::new();
    for (hook, record) in records {
        for (name, number) in &record.results {
            let is_shared = records.values().filter(|other| other.results.contains_key(name)).count() > 1;
            all.insert(if is_shared { format!("{hook}.{name}") } else { name.clone() }, number.clone());
        }
    }
    all
}

/// Where a checkpoint has been copied to.
pub fn copies(records: &HookRecords) -> Vec<String> {
    records.values().filter_map(|record| record.copy.clone()).collect()
}

/// The result with this name, which may always have its hook's name in front.
pub fn result(records: &HookRecords, name: &str) -> Option<f64> {
    let of_a_hook = name.split_once('.').and_then(|(hook, rest)| records.get(hook)?.results.get(rest).cloned());
    of_a_hook.or_else(|| all_results(records).remove(name))?.as_f64()
}

/// Results as text for one line, as in `accuracy 0.71, loss 2.3`.
pub fn describe_results(results: &Results) -> String {
    const MAX_SHOWN: usize = 6;
    // Six significant digits are plenty for a person, and JSON output has all of them.
    let shown = |(name, value): (&String, &serde_json::Number)| {
        let fraction = value.as_f64().filter(|number| number.fract() != 0.0);
        match fraction.and_then(|number| format!("{number:.5e}").parse().ok()).and_then(serde_json::Number::from_f64) {
            Some(rounded) => format!("{name} {rounded}"),
            None => format!("{name} {value}"),
        }
    };
    text::list_at_most(results.iter().map(shown), MAX_SHOWN).replace('\n', " ")
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn results_are_found_however_they_are_printed() {
        let cases = [
            ("loading\n{\"a\": 1, \"text\": \"x\"}\nbye", json!({ "a": 1 })),
            ("{\n  \"mmlu\": {\n    \"acc\": 0.5\n  }\n}\n", json!({ "mmlu.acc": 0.5 })),
            ("10%\r{\"a\": 1}\r\n{\"a\": 2, \"b\": 3}", json!({ "a": 2, "b": 3 })),
            ("{\"a\": 1}\n{\"a\": NaN, \"b\": -Infinity, \"c\": 1e-3}", json!({ "c": 0.001 })),
            ("{'python': 1}\n{\"cut\": \n[1, 2]\n3", json!({})),
        ];
        for (output, expected) in cases {
            assert_eq!(json!(results_in(output)), expected, "{output}");
        }
    }

    #[test]
    fn a_name_that_two_hooks_print_is_never_taken_from_the_wrong_one() {
        let done =
            |output| HookRecord { results: results_in(output), ..HookRecord::new(HookState::Done, Timestamp::MIN) };
        let records = HookRecords::from([("a".into(), done(r#"{"x": 1, "y": 2}"#)), ("b".into(), done(r#"{"x": 3}"#))]);
        assert_eq!(json!(all_results(&records)), json!({ "a.x": 1, "b.x": 3, "y": 2 }));
        assert_eq!(
            ["x", "b.x", "y", "a.y"].map(|name| result(&records, name)),
            [None, Some(3.0), Some(2.0), Some(2.0)]
        );
    }

    #[test]
    fn the_backlog_is_what_has_begun_and_then_the_newest() {
        assert_eq!(backlog(&[1, 2, 3, 4, 5], |step| step == 2, 2), [2, 4, 5]);
        assert_eq!(backlog(&[1, 2], |_| false, 4), [1, 2]);
    }
}
