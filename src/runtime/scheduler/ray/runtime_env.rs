//! Turns the user's `runtime_env.yaml` into the `runtime_env` that Ray's Jobs API takes.
//!
//! `ray job submit` would upload the local folders that the file names. trainctl puts them on `PYTHONPATH` instead,
//! since all nodes share them.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use serde_json::{Map, Value, json};

use crate::config::{self, Config, RayConfig};
use crate::runtime::variables::Variables;
use crate::store::CapturedCode;
use crate::sys::text_file;

/// The contents of the file that `ray.runtime_env` names.
#[derive(Debug, Default, PartialEq)]
pub struct RuntimeEnv {
    /// Its `env_vars`.
    pub variables: Variables,
    /// All its other keys, which are passed on to Ray.
    other_keys: Map<String, Value>,
}

impl RuntimeEnv {
    /// Reads the file. The result is empty if the config names none.
    pub fn read(config: &Config, settings: &RayConfig) -> Result<Self> {
        let Some(path) = &settings.runtime_env else { return Ok(Self::default()) };
        text_file::read(path)
            .map_err(anyhow::Error::msg)
            .and_then(|yaml| Self::parse(&yaml, &config.workdir))
            .with_context(|| format!("cannot use ray.runtime_env {}", path.display()))
    }

    /// The JSON to submit. The job's own variables, `job_env`, override the file's, and Ray does not expand them.
    pub fn into_json(mut self, mut job_env: Variables) -> Value {
        // The loader of frozen code goes in front of the file's PYTHONPATH, or else the node's, and replaces neither.
        let is_only_loader = |path: &String| !path.contains(':') && path.ends_with(CapturedCode::LOADER_DIR);
        if let Some(loader) = job_env.get("PYTHONPATH").filter(|path| is_only_loader(path)) {
            let rest = self.variables.get("PYTHONPATH").map_or("${PYTHONPATH}", String::as_str);
            self.variables.insert("PYTHONPATH".to_owned(), format!("{loader}:{rest}"));
            job_env.remove("PYTHONPATH");
        }
        self.variables.extend(escape_dollars(job_env));
        self.other_keys.insert("env_vars".to_owned(), json!(self.variables));
        Value::Object(self.other_keys)
    }

    fn parse(yaml: &str, workdir: &Path) -> Result<Self> {
        let mut keys = match config::parse_yaml(yaml).map_err(anyhow::Error::msg)? {
            Value::Null => Map::new(),
            Value::Object(map) => map,
            _ => bail!("it must have keys such as `env_vars:`"),
        };
        let mut variables = match keys.remove("env_vars") {
            None | Some(Value::Null) => Variables::new(),
            Some(Value::Object(map)) => parse_variables(map)?,
            Some(_) => bail!("env_vars must have one `NAME: \"value\"` on each line"),
        };

        let mut search_path = Vec::new();
        for folder in take_local_folders(&mut keys, workdir) {
            // Collecting the components drops each `.` and a trailing slash.
            search_path.push(folder.components().collect::<PathBuf>().display().to_string());
        }
        if let Some(existing) = variables.remove("PYTHONPATH") {
            search_path.push(existing);
        }
        let search_path = search_path.join(":");
        if !search_path.is_empty() {
            variables.insert("PYTHONPATH".to_owned(), search_path);
        }
        Ok(Self { variables, other_keys: keys })
    }
}

/// Accepts strings and integers. A float is refused, since YAML would have turned `3.10` into `3.1`.
fn parse_variables(map: Map<String, Value>) -> Result<Variables> {
    let mut variables = Variables::new();
    for (name, value) in map {
        let text = match value {
            Value::String(text) => text,
            Value::Number(number) if !number.is_f64() => number.to_string(),
            _ => bail!("env_vars.{name} is not text; put it in quotes"),
        };
        variables.insert(name, text);
    }
    Ok(variables)
}

/// Removes the local entries of `working_dir` and `py_modules`, and returns the folders to import them from.
fn take_local_folders(keys: &mut Map<String, Value>, workdir: &Path) -> Vec<PathBuf> {
    let mut folders = Vec::new();
    if let Some(working_dir) = keys.get("working_dir").and_then(|value| local_path(value, workdir)) {
        folders.push(working_dir);
        keys.retain(|key, _| !["working_dir", "excludes"].contains(&key.as_str()));
    }
    if let Some(Value::Array(modules)) = keys.get_mut("py_modules") {
        let local_modules = modules.iter().filter_map(|module| local_path(module, workdir));
        folders.extend(local_modules.filter_map(|module| module.parent().map(Path::to_owned)));
        modules.retain(|module| local_path(module, workdir).is_none());
    }
    folders
}

/// The path that `value` names, unless it is a URL.
fn local_path(value: &Value, workdir: &Path) -> Option<PathBuf> {
    let location = value.as_str()?;
    if location.contains("://") { None } else { Some(workdir.join(location)) }
}

/// Keeps Ray from expanding `$NAME` in the values of `env`.
///
/// Ray has no escape for that. It expands each value once, in the order of the variables' names. So each dollar sign is
/// replaced by a reference to a variable that sorts first, and whose value is a dollar sign.
fn escape_dollars(mut env: Variables) -> Variables {
    const DOLLAR: &str = "0_TRAINCTL_DOLLAR";
    if env.values().any(|value| value.contains('$')) {
        for value in env.values_mut() {
            *value = value.replace('$', &format!("${{{DOLLAR}}}"));
        }
        env.insert(DOLLAR.to_owned(), "$".to_owned());
    }
    env
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn local_folders_become_importable_and_the_rest_is_passed_on() {
        let yaml = "working_dir: ./\nexcludes: ['/.git/']\npy_modules: [lib/a, 's3://b.zip']\n\
                    pip: [x]\nenv_vars:\n  N: 1\n  PYTHONPATH: /p";
        let RuntimeEnv { variables: env, other_keys } = RuntimeEnv::parse(yaml, Path::new("/w")).unwrap();
        assert_eq!((env["N"].as_str(), env["PYTHONPATH"].as_str()), ("1", "/w:/w/lib:/p"));
        assert_eq!(Value::from(other_keys), serde_json::json!({ "pip": ["x"], "py_modules": ["s3://b.zip"] }));
        assert_eq!(RuntimeEnv::parse("# nothing", Path::new("/w")).unwrap(), RuntimeEnv::default());
    }

    #[test]
    fn an_error_names_its_place_and_shows_no_value() {
        for (yaml, place) in
            [("env_vars:\n  V: 3.10", "env_vars.V"), ("- a", "keys"), ("env_vars:\n  KEY: \"hunter2\n", "line")]
        {
            let error = RuntimeEnv::parse(yaml, Path::new("/w")).unwrap_err().to_string();
            assert!(error.contains(place) && !error.contains("hunter2"), "{error}");
        }
    }
}
