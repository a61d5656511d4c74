//! Says what differs between two configs, without showing any secret.

use serde_json::Value;

use super::arguments::{self, Word};
use crate::config::Config;

/// The keys whose value is a command line, or a part of one.
const COMMAND_LINES: [&str; 6] =
    ["job.args", "job.command", "job.torchrun_args", "slurm.sbatch_args", "slurm.srun_args", "prewarm.command"];

/// One value of a config, in two forms. Only the redacted form is ever shown.
#[derive(Clone, Copy)]
struct Setting<'a> {
    actual: &'a Value,
    redacted: &'a Value,
}

/// Returns one phrase for each difference, such as `checkpoints.keep_last: 3 -> 5`.
pub fn between(old: &Config, new: &Config) -> Vec<String> {
    let [old_actual, old_redacted, new_actual, new_redacted] =
        [old, &old.without_secrets(), new, &new.without_secrets()]
            .map(|config| serde_json::to_value(config).unwrap_or_default());
    let mut changes = Vec::new();
    compare(
        "",
        Setting { actual: &old_actual, redacted: &old_redacted },
        Setting { actual: &new_actual, redacted: &new_redacted },
        &mut changes,
    );
    // The value of every variable is redacted, so the comparison above finds only those that were added or removed.
    for (name, value) in &new.job.env {
        if old.job.env.get(name).is_some_and(|old_value| old_value != value) {
            changes.push(format!("job.env.{name} has another value"));
        }
    }
    changes
}

fn compare(key: &str, old: Setting<'_>, new: Setting<'_>, changes: &mut Vec<String>) {
    if COMMAND_LINES.contains(&key) {
        changes.extend(arguments::changes(key, &old.words(), &new.words()));
        return;
    }
    match (old.redacted, new.redacted) {
        (Value::Object(before), Value::Object(after)) => {
            for name in after.keys().chain(before.keys().filter(|name| !after.contains_key(*name))) {
                let inner_key = if key.is_empty() { name.clone() } else { format!("{key}.{name}") };
                compare(&inner_key, old.get(name), new.get(name), changes);
            }
        }
        (before, after) if before == after => {}
        (Value::Array(before), Value::Array(after)) => changes.push(list_change(key, before, after)),
        (Value::Null, after) => changes.push(format!("{key} is set to {}", brief(after))),
        (_, Value::Null) => changes.push(format!("{key} is removed")),
        (before, after) => changes.push(format!("{key}: {} -> {}", brief(before), brief(after))),
    }
}

impl<'a> Setting<'a> {
    /// The value under `name` in a table. It is null if there is none.
    fn get(self, name: &str) -> Self {
        Self { actual: &self.actual[name], redacted: &self.redacted[name] }
    }

    /// The words of a command line. One that is not set has none.
    fn words(self) -> Vec<Word<'a>> {
        let strings = |list: &'a Value| list.as_array().into_iter().flatten().filter_map(Value::as_str);
        strings(self.actual).zip(strings(self.redacted)).map(|(actual, redacted)| Word { actual, redacted }).collect()
    }
}

/// Describes the difference between two lists that are not equal.
fn list_change(key: &str, before: &[Value], after: &[Value]) -> String {
    let removed = items_only_in(before, after);
    let added = items_only_in(after, before);
    match (removed.as_str(), added.as_str()) {
        ("", "") => format!("{key} is in a different order"),
        ("", _) => format!("{key} gains {added}"),
        (_, "") => format!("{key} loses {removed}"),
        _ => format!("{key}: {removed} -> {added}"),
    }
}

fn items_only_in(these: &[Value], others: &[Value]) -> String {
    these.iter().filter(|item| !others.contains(item)).map(brief).collect::<Vec<_>>().join(" ")
}

/// The value without quotes, cut to 100 characters.
fn brief(value: &Value) -> String {
    format!("{:.100}", value.as_str().map_or_else(|| value.to_string(), str::to_owned))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn config(job_keys: &str) -> Config {
        crate::config::parse(&format!("name = 'n'\n[job]\nscript = 'a'\n{job_keys}"), &[]).unwrap()
    }

    /// The changes between two values of `job.args`, each given as words with spaces between them.
    fn args_changes(old: &str, new: &str) -> String {
        let with_args = |line: &str| config(&format!("args = {:?}", line.split_whitespace().collect::<Vec<_>>()));
        between(&with_args(old), &with_args(new)).join("; ")
    }

    #[track_caller]
    fn assert_args_changes(cases: &[(&str, &str, &str)]) {
        for (old, new, expected) in cases {
            assert_eq!(args_changes(old, new), *expected, "from `{old}` to `{new}`");
        }
    }

    #[test]
    fn a_change_names_its_key_and_shows_no_secret() {
        let old = config("args = ['x', 'lr=1']\nenv = { TOKEN = 'one', OLD = '1' }");
        let new = config(
            "args = ['x', 'lr=2', 'api_key=two', 'a --token=two b', '--hf-token', 'two']\n\
             env = { TOKEN = 'two' }\n\
             nproc_per_node = 8",
        );
        let mut changes = between(&old, &new);
        changes.sort();
        let expected = [
            "job.args gains api_key=<hidden> a --token=<hidden> b --hf-token <hidden>",
            "job.args: lr 1 -> 2",
            "job.env.OLD is removed",
            "job.env.TOKEN has another value",
            "job.nproc_per_node is set to 8",
        ];
        assert_eq!(changes, expected);
        assert_eq!(between(&old, &old), [""; 0]);
        assert_eq!(
            between(&config("nproc_per_node = 4"), &config("nproc_per_node = 8")),
            ["job.nproc_per_node: 4 -> 8"]
        );
    }

    #[test]
    fn a_changed_value_is_shown_with_its_flag_or_key() {
        assert_args_changes(&[
            ("--lr 1e-4 --seed 1", "--lr 2e-4 --seed 1", "job.args: --lr 1e-4 -> 2e-4"),
            ("--lr=1e-4", "--lr=2e-4", "job.args: --lr 1e-4 -> 2e-4"),
            ("--lr=1e-4", "--lr 2e-4", "job.args: --lr 1e-4 -> 2e-4"),
            ("--bf16 optimizer.lr=1e-4", "--bf16 optimizer.lr=2e-4", "job.args: optimizer.lr 1e-4 -> 2e-4"),
            ("--tp 1 --pp 2", "--tp 2 --pp 1", "job.args: --tp 1 -> 2; job.args: --pp 2 -> 1"),
            ("--bias -1 -n 2", "--bias -.5e-3 -n 2", "job.args: --bias -1 -> -.5e-3"),
            ("--betas 0.9 0.95 --x", "--betas 0.9 0.99 --x", "job.args: --betas 0.9 0.95 -> 0.9 0.99"),
            ("--data a --data b", "--data a --data c", "job.args: --data b -> c"),
            ("--compile", "--compile full", "job.args: --compile -> --compile full"),
            ("small.yaml --x", "large.yaml --x", "job.args: small.yaml -> large.yaml"),
        ]);
    }

    #[test]
    fn added_removed_and_reordered_arguments_are_shown_whole() {
        assert_args_changes(&[
            ("--tp 2", "--tp 2 --pp 2 +a.b=c", "job.args gains --pp 2 +a.b=c"),
            ("--tp 2 --bf16", "", "job.args loses --tp 2 --bf16"),
            ("--fp16 --lr 1", "--lr 2 --bf16", "job.args: --lr 1 -> 2; job.args gains --bf16; job.args loses --fp16"),
            ("--tp 1 --pp 2", "--pp 2 --tp 1", "job.args is in a different order"),
            ("--tp 1", "--tp 1", ""),
        ]);
    }

    #[test]
    fn a_secret_argument_is_never_shown() {
        assert_args_changes(&[
            ("--api-key one", "--api-key two", "job.args: --api-key has another value"),
            ("--api-key=one", "--api-key=two", "job.args: --api-key has another value"),
            ("logger.api_key=one", "logger.api_key=two", "job.args: logger.api_key has another value"),
            ("--api-key b25l==", "--api-key dHdv==", "job.args: --api-key has another value"),
            ("--api-key -one", "--api-key -two", "job.args: --api-key has another value"),
            ("", "--api-key one two --lr 1", "job.args gains --api-key <hidden> <hidden> --lr 1"),
            ("--api-key one", "", "job.args loses --api-key <hidden>"),
            ("--proxy none", "--proxy http://me:one@host", "job.args: --proxy none -> <hidden>"),
            ("--use-auth --lr 1", "--use-auth --lr 2", "job.args: --lr 1 -> 2"),
        ]);
    }
}
