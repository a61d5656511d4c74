//! What differs between two configs, with no secret in it.

use serde_json::Value;

use crate::config::Config;

pub fn between(old: &Config, new: &Config) -> Vec<String> {
    let shown = |config: &Config| serde_json::to_value(config.without_secrets()).unwrap_or_default();
    let mut changes = Vec::new();
    compare("", &shown(old), &shown(new), &mut changes);
    let differs = |name: &&String| old.job.env.get(*name).is_some_and(|value| *value != new.job.env[*name]);
    changes.extend(new.job.env.keys().filter(differs).map(|name| format!("job.env.{name} has another value")));
    changes
}

fn compare(key: &str, old: &Value, new: &Value, changes: &mut Vec<String>) {
    let only_in = |these: &[Value], others: &[Value]| {
        these.iter().filter(|item| !others.contains(item)).map(brief).collect::<Vec<_>>().join(" ")
    };
    match (old, new) {
        _ if old == new => {}
        (Value::Object(before), Value::Object(after)) => {
            for name in after.keys().chain(before.keys().filter(|name| !after.contains_key(*name))) {
                compare(format!("{key}.{name}").trim_start_matches('.'), &old[name], &new[name], changes);
            }
        }
        (Value::Array(before), Value::Array(after)) => {
            changes.push(match (only_in(before, after), only_in(after, before)) {
                (gone, come) if gone.is_empty() && come.is_empty() => format!("{key} is in another order"),
                (gone, come) if gone.is_empty() => format!("{key} gains {come}"),
                (gone, come) if come.is_empty() => format!("{key} loses {gone}"),
                (gone, come) => format!("{key}: {gone} → {come}"),
            })
        }
        (Value::Null, _) => changes.push(format!("{key} is set to {}", brief(new))),
        (_, Value::Null) => changes.push(format!("{key} is removed")),
        _ => changes.push(format!("{key}: {} → {}", brief(old), brief(new))),
    }
}

fn brief(value: &Value) -> String {
    format!("{:.100}", value.as_str().map_or_else(|| value.to_string(), str::to_owned))
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_change_is_told_by_its_key_and_a_secret_is_not() {
        let config = |job: &str| crate::config::parse(&format!("name = 'n'\n[job]\nscript = 'a'\n{job}"), &[]).unwrap();
        let old = config("args = ['x', 'lr=1']\nenv = { TOKEN = 'one', OLD = '1' }");
        let new = config(
            "args = ['x', 'lr=2', 'api_key=two', '--hf-token', 'two', 'a --token=two b']\nenv = { TOKEN = 'two' }\nnproc_per_node = 8",
        );
        let mut changes = super::between(&old, &new);
        changes.sort();
        let expected = [
            "job.args: lr=1 → lr=2 api_key=<hidden> --hf-token <hidden> a --token=<hidden> b",
            "job.env.OLD is removed",
            "job.env.TOKEN has another value",
            "job.nproc_per_node is set to 8",
        ];
        assert_eq!((changes, super::between(&old, &old)), (expected.map(String::from).into(), Vec::new()));
    }
}
