//! `runtime_env.yaml`, as the Jobs API takes it.

use std::path::Path;

use anyhow::{Context, Result, bail};
use serde_json::{Map, Value};

use crate::config::{self, Config};
use crate::runtime::Variables;
use crate::sys::text_file;

/// The file's own variables, and the rest of it. Local folders are not uploaded, since the nodes share them.
pub fn read(config: &Config, settings: &config::RayConfig) -> Result<(Variables, Map<String, Value>)> {
    let Some(path) = &settings.runtime_env else { return Ok(Default::default()) };
    let parse = || split(&text_file::read(path).map_err(anyhow::Error::msg)?, &config.workdir);
    parse().with_context(|| format!("cannot use ray.runtime_env {}", path.display()))
}

/// Ray expands `$NAME` in each value, once and in the order of the names, and has no escape. So a variable that comes
/// first stands for the dollar sign.
pub fn unexpanded(mut env: Variables) -> Variables {
    const DOLLAR: &str = "0_TRAINCTL_DOLLAR";
    if env.values().any(|value| value.contains('$')) {
        env.values_mut().for_each(|value| *value = value.replace('$', &format!("${{{DOLLAR}}}")));
        env.insert(DOLLAR.to_owned(), "$".to_owned());
    }
    env
}

fn split(yaml: &str, workdir: &Path) -> Result<(Variables, Map<String, Value>)> {
    let mut rest = match config::yaml(yaml).map_err(anyhow::Error::msg)? {
        Value::Null => Map::new(),
        Value::Object(map) => map,
        _ => bail!("it must have keys such as `env_vars:`"),
    };
    let text = |(name, value): (String, Value)| match value {
        Value::String(text) => Ok((name, text)),
        Value::Number(number) if !number.is_f64() => Ok((name, number.to_string())),
        _ => bail!("env_vars.{name} is not text; put it in quotes"),
    };
    let mut env = match rest.remove("env_vars") {
        None | Some(Value::Null) => Variables::new(),
        Some(Value::Object(map)) => map.into_iter().map(text).collect::<Result<_>>()?,
        Some(_) => bail!("env_vars must have one `NAME: \"value\"` on each line"),
    };

    let local = |value: &Value| Some(workdir.join(value.as_str().filter(|place| !place.contains("://"))?));
    let mut importable = Vec::from_iter(rest.get("working_dir").and_then(local));
    if !importable.is_empty() {
        rest.retain(|key, _| !["working_dir", "excludes"].contains(&key.as_str()));
    }
    if let Some(Value::Array(modules)) = rest.get_mut("py_modules") {
        importable.extend(modules.iter().filter_map(local).filter_map(|module| Some(module.parent()?.to_owned())));
        modules.retain(|module| local(module).is_none());
    }
    let folders =
        importable.iter().map(|folder| folder.components().collect::<std::path::PathBuf>().display().to_string());
    let path = folders.chain(env.remove("PYTHONPATH")).collect::<Vec<_>>().join(":");
    env.extend((!path.is_empty()).then(|| ("PYTHONPATH".to_owned(), path)));
    Ok((env, rest))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn local_folders_become_importable_and_the_rest_is_passed_on() {
        let yaml = "working_dir: ./\nexcludes: ['/.git/']\npy_modules: [lib/a, 's3://b.zip']\npip: [x]\nenv_vars:\n  N: 1\n  PYTHONPATH: /p";
        let (env, rest) = split(yaml, Path::new("/w")).unwrap();
        assert_eq!((env["N"].as_str(), env["PYTHONPATH"].as_str()), ("1", "/w:/w/lib:/p"));
        assert_eq!(Value::from(rest), serde_json::json!({ "pip": ["x"], "py_modules": ["s3://b.zip"] }));
        assert_eq!(split("# nothing", Path::new("/w")).unwrap(), Default::default());
    }

    #[test]
    fn an_error_names_its_place_and_shows_no_value() {
        for (yaml, place) in
            [("env_vars:\n  V: 3.10", "env_vars.V"), ("- a", "keys"), ("env_vars:\n  KEY: \"hunter2\n", "line")]
        {
            let error = split(yaml, Path::new("/w")).unwrap_err().to_string();
            assert!(error.contains(place) && !error.contains("hunter2"), "{error}");
        }
    }
}
