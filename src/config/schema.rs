//! The config's JSON Schema, which `trainctl schema` prints for editors. The reference page is generated from it too.

use std::borrow::Cow;

use schemars::generate::SchemaSettings;
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};

use super::data::Source;
use super::{
    Bandwidth, BindMount, Config, Count, Gpus, Holdout, Host, HumanDuration, HumanTime, ListenAddress, ParentStep,
    Place, SaveEvery, Scalar, ShardRanges, Signal, Size, StallTimeout,
};

/// The schema of `trainctl.toml`, with every table written out in place. The descriptions are the doc comments.
pub fn schema() -> Schema {
    SchemaSettings::draft07()
        .with(|settings| settings.inline_subschemas = true)
        .into_generator()
        .into_root_schema_for::<Config>()
}

/// Implements `JsonSchema` for types that have their own parser. A `title` is the name of the type in the reference.
macro_rules! schemas {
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

schemas!(
    Scalar => { "title": "string", "type": ["string", "integer", "boolean"] },
    HumanDuration => { "title": "duration", "type": ["string", "integer"], "examples": ["90s", "30m", "7d"] },
    Size => { "title": "size", "type": ["string", "integer"], "examples": ["16GB", "512MiB"] },
    Bandwidth => { "title": "size", "type": ["string", "integer"], "examples": ["200MB"] },
    Place => { "title": "place", "type": "string", "examples": ["/backup/{{name}}", "s3://bucket/runs/{{name}}"] },
    ParentStep => { "title": "step or \"last\"", "type": ["string", "integer"] },
    Count => { "title": "count", "type": ["string", "integer"], "examples": ["200B", "1.5T"] },
    Holdout => { "title": "percentage or count", "type": ["string", "integer"], "examples": ["0.1%", 10000] },
    ShardRanges => { "title": "range", "type": ["string", "integer"], "examples": ["0-49"] },
    Signal => { "title": "signal", "type": ["string", "integer"], "examples": ["SIGINT", "SIGTERM", "SIGUSR1"] },
    BindMount => { "title": "mount", "type": "string", "examples": ["/data", "/host:/container:ro"] },
    Host => { "title": "host", "type": "string", "examples": ["node1", "me@node1:22", "tcp://node1:2376"] },
    HumanTime => { "title": "time", "type": "string" },
    ListenAddress => { "title": "port or address", "type": ["string", "integer"], "examples": [9464, "0.0.0.0:9464"] },
    SaveEvery => { "title": "duration or \"auto\"", "type": "string", "examples": ["30m", "auto"] },
    StallTimeout => {
        "title": "duration, \"auto\" or \"off\"",
        "type": ["string", "boolean"],
        "examples": ["auto", "off", "30m"],
    },
    Gpus => {
        "title": "\"all\", \"none\" or a list",
        "anyOf": [{ "enum": ["all", "none"] }, { "type": "array", "items": { "type": ["string", "integer"] } }],
    },
    Source => {
        "title": "path",
        "type": ["string", "object"],
        "properties": {
            "path": { "description": "A file, a folder or a glob.", "type": "string" },
            "category": { "description": "The category of all data at this path.", "type": ["string", "integer"] },
        },
        "required": ["path"],
        "additionalProperties": false,
    },
);
