//! The config's JSON Schema, for editors.

use std::borrow::Cow;

use schemars::generate::SchemaSettings;
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};

use super::*;

pub fn schema() -> Schema {
    SchemaSettings::draft07()
        .with(|settings| settings.inline_subschemas = true)
        .into_generator()
        .into_root_schema_for::<Config>()
}

/// For the values that are read by hand.
macro_rules! written_as {
    ($($name:ty => $schema:tt),* $(,)?) => {$(
        impl JsonSchema for $name {
            fn schema_name() -> Cow<'static, str> {
                stringify!($name).into()
            }

            fn json_schema(_: &mut SchemaGenerator) -> Schema {
                json_schema!($schema)
            }
        }
    )*};
}

written_as!(
    Scalar => { "type": ["string", "integer", "boolean"] },
    HumanDuration => { "type": ["string", "integer"], "examples": ["90s", "30m", "7d"] },
    Size => { "type": ["string", "integer"], "examples": ["16GB", "512MiB"] },
    Count => { "type": ["string", "integer"], "examples": ["200B", "1.5T"] },
    ShardRanges => { "type": ["string", "integer"], "examples": ["0-49"] },
    Signal => { "type": ["string", "integer"], "examples": ["SIGINT", "SIGTERM", "SIGUSR1"] },
    BindMount => { "type": "string", "examples": ["/data", "/host:/container:ro"] },
    Host => { "type": "string", "examples": ["node1", "me@node1:22", "tcp://node1:2376"] },
    HumanTime => { "type": "string" },
    Listen => { "type": ["string", "integer"], "examples": [9464, "0.0.0.0:9464"] },
    StallTimeout => { "type": ["string", "boolean"], "examples": ["auto", "off", "30m"] },
    Gpus => { "anyOf": [{ "enum": ["all", "none"] }, { "type": "array", "items": { "type": ["string", "integer"] } }] },
    data::Source => {
        "type": ["string", "object"],
        "properties": { "path": { "type": "string" }, "category": { "type": ["string", "integer"] } },
        "required": ["path"],
        "additionalProperties": false,
    },
);
