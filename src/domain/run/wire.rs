//! Deserializes the config tables that are embedded in requests and records, ignoring unknown keys.
//!
//! In a config file, an unknown key is a mistake and is refused. In a request or a record it comes from a newer
//! trainctl, which must still be able to stop the job of an older supervisor.

use schemars::JsonSchema;
use serde::de::{DeserializeOwned, Error};
use serde::{Deserialize, Deserializer};
use serde_json::{Map, Value};

/// Deserializes a config table, dropping the keys that `T` does not have. Use it with `deserialize_with`.
pub fn known_keys<'de, D, T>(deserializer: D) -> Result<T, D::Error>
where
    D: Deserializer<'de>,
    T: JsonSchema + DeserializeOwned,
{
    without_unknown_keys(Map::deserialize(deserializer)?).map_err(D::Error::custom)
}

/// Like [`known_keys`], for a table that may be null.
pub fn optional_known_keys<'de, D, T>(deserializer: D) -> Result<Option<T>, D::Error>
where
    D: Deserializer<'de>,
    T: JsonSchema + DeserializeOwned,
{
    let Some(table) = Option::<Map<_, _>>::deserialize(deserializer)? else { return Ok(None) };
    without_unknown_keys(table).map(Some).map_err(D::Error::custom)
}

/// The known keys come from `T`'s schema, which also lists a key that is stored only when it is set.
fn without_unknown_keys<T: JsonSchema + DeserializeOwned>(mut table: Map<String, Value>) -> serde_json::Result<T> {
    let schema = schemars::schema_for!(T).to_value();
    table.retain(|key, _| schema["properties"].get(key).is_some());
    serde_json::from_value(Value::Object(table))
}

#[cfg(test)]
mod tests {
    use crate::domain::run::Command;

    #[test]
    fn a_key_that_is_stored_only_when_set_is_kept() {
        #[derive(serde::Serialize, serde::Deserialize, schemars::JsonSchema)]
        #[serde(deny_unknown_fields)]
        struct Table {
            #[serde(default, skip_serializing_if = "Option::is_none")]
            limit: Option<u32>,
        }
        let table: Table = super::known_keys(serde_json::json!({ "limit": 2, "from_the_future": 1 })).unwrap();
        assert_eq!(table.limit, Some(2));
    }

    #[test]
    fn a_stop_from_a_newer_trainctl_is_understood() {
        let policy = r#"{"timeout": "5s", "kill_on_timeout": true, "from_the_future": 1}"#;
        let line = format!(r#"{{"stop": {{"kind": "graceful", "policy": {policy}, "assume_armed": false}}}}"#);
        let Command::Stop { policy: Some(policy), .. } = serde_json::from_str(&line).unwrap() else { panic!() };
        assert_eq!((policy.timeout().as_secs(), policy.kill_on_timeout), (5, true));
    }
}
