//! Tables of the config inside requests and records.
//!
//! In a config file an unknown key is a mistake. Here it comes from a newer trainctl, which must still be able to stop
//! the job of an older supervisor, so it is left out.

use serde::de::{DeserializeOwned, Error};
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::{Map, Value};

pub fn known_keys<'de, D: Deserializer<'de>, T: Default + Serialize + DeserializeOwned>(
    from: D,
) -> Result<T, D::Error> {
    without_unknown_keys(Map::deserialize(from)?).map_err(D::Error::custom)
}

pub fn known_keys_if_any<'de, D: Deserializer<'de>, T: Default + Serialize + DeserializeOwned>(
    from: D,
) -> Result<Option<T>, D::Error> {
    Option::<Map<_, _>>::deserialize(from)?.map(without_unknown_keys).transpose().map_err(D::Error::custom)
}

/// `T` must write all its keys, also those that have their default.
fn without_unknown_keys<T: Default + Serialize + DeserializeOwned>(
    mut table: Map<String, Value>,
) -> serde_json::Result<T> {
    let known = serde_json::to_value(T::default())?;
    table.retain(|key, _| known.get(key).is_some());
    serde_json::from_value(Value::Object(table))
}

#[cfg(test)]
mod tests {
    use crate::domain::run::Command;

    #[test]
    fn a_stop_from_a_newer_trainctl_is_understood() {
        let policy = r#"{"timeout": "5s", "kill_on_timeout": true, "from_the_future": 1}"#;
        let line = format!(r#"{{"stop": {{"kind": "graceful", "policy": {policy}, "assume_armed": false}}}}"#);
        let Command::Stop { policy: Some(policy), .. } = serde_json::from_str(&line).unwrap() else { panic!() };
        assert_eq!((policy.timeout().as_secs(), policy.kill_on_timeout), (5, true));
    }
}
