//! The files that describe a model. Each is told by what it holds.

mod advisor;
mod bridge;
mod hugging_face;

use serde_json::Value;

use super::{Hardware, Model};

/// What a file says. Most say nothing beyond the model.
#[derive(Debug, Default)]
pub struct Input {
    pub model: Model,
    pub hardware: Option<Hardware>,
    pub devices: Option<u64>,
    pub global_batch: Option<u64>,
    pub sequence_length: Option<u64>,
    pub forbids_sharding: bool,
    pub notes: Vec<String>,
}

/// `parameters` are msadvisor's `-p`.
pub fn read(name: &str, text: &str, parameters: &[String]) -> Result<Input, String> {
    let without_comments = advisor::without_comments(text);
    if text.trim().is_empty() {
        return Err("it is empty".to_owned());
    }
    let input = if name.ends_with(".json") || without_comments.trim_start().starts_with('{') {
        let json: Value =
            serde_json::from_str(&without_comments).map_err(|error| format!("it is not valid JSON: {error}"))?;
        if json.get("model_list").is_some() {
            return advisor::read(json, parameters);
        }
        hugging_face::read(&json)?
    } else if name.ends_with(".yaml") || name.ends_with(".yml") {
        let yaml = crate::config::yaml(text).map_err(|why| format!("it is not valid YAML: {why}"))?;
        bridge::read(&yaml)?
    } else {
        Input {
            model: toml::from_str(text).map_err(|error| error.to_string().trim_end().to_owned())?,
            ..Input::default()
        }
    };
    if parameters.is_empty() { Ok(input) } else { Err("-p is only for msadvisor's train.json".to_owned()) }
}

/// A table whose fields go by several names.
#[derive(Clone, Copy)]
struct Fields<'a>(&'a Value);

impl<'a> Fields<'a> {
    fn find(self, names: &[&'static str]) -> Option<(&'static str, &'a Value)> {
        names.iter().find_map(|name| Some((*name, self.0.get(name).filter(|value| !value.is_null())?)))
    }

    /// 0 is how many files say that there is none.
    fn optional(self, names: &[&'static str]) -> Result<Option<u64>, String> {
        let Some((name, value)) = self.find(names) else { return Ok(None) };
        let number = value.to_string().trim_matches('"').trim_end_matches(".0").parse::<u64>();
        let number = number.ok().filter(|number| *number <= 1 << 26);
        Ok(Some(number.ok_or_else(|| format!("{name} is {value:.40}; it must be a whole number up to {}", 1 << 26))?)
            .filter(|it| *it > 0))
    }

    fn number(self, names: &[&'static str]) -> Result<u64, String> {
        let name = self.find(names).map_or(names[0], |(name, _)| name);
        self.optional(names)?.ok_or_else(|| format!("{name} is missing, or 0"))
    }

    fn flag(self, names: &[&'static str]) -> Option<bool> {
        self.find(names)?.1.as_bool()
    }

    fn text(self, names: &[&'static str]) -> &'a str {
        self.find(names).and_then(|(_, value)| value.as_str()).unwrap_or_default()
    }
}

const NOT_A_TRANSFORMER: &str = "has layers that are neither attention nor an MLP, which cannot be planned";
