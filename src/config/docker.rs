//! `[docker]`: the container that the job runs in.

use std::collections::BTreeMap;
use std::path::PathBuf;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{BindMount, Gpus, Host, Size};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct DockerConfig {
    /// Left out with `container`.
    #[serde(default)]
    pub image: String,
    /// One that is running already, and is left running.
    pub container: Option<String>,
    #[serde(default)]
    pub hosts: Vec<Host>,
    /// Instead of `hosts`: lines like `node1 slots=8`.
    pub hostfile: Option<PathBuf>,
    #[serde(default)]
    pub spares: Vec<Host>,
    pub tls: Option<PathBuf>,
    #[serde(default)]
    pub privileged: bool,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub cap_add: Vec<String>,
    /// As `docker run` takes them. The file in `seccomp=FILE` is relative to `workdir`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub security_opt: Vec<String>,
    /// More groups for the job's user, by number or by their names in the image.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub group_add: Vec<String>,
    /// `host` gives the container the host's name.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub uts: Option<String>,
    pub runtime: Option<String>,
    /// `host`, for an engine that remaps users.
    pub userns: Option<String>,
    /// Beside NVIDIA's device nodes, or instead of another accelerator's.
    pub devices: Option<Vec<String>>,
    #[serde(default)]
    pub mounts: Vec<BindMount>,
    #[serde(default)]
    pub gpus: Gpus,
    #[serde(default)]
    pub ulimits: BTreeMap<String, i64>,
    /// As Docker takes it, or `self` for whoever starts the run.
    pub user: Option<String>,
    #[serde(default = "host")]
    pub network: String,
    #[serde(default = "host")]
    pub ipc: String,
    pub shm_size: Option<Size>,
    /// Replaces the image's own, which otherwise runs in front of the job.
    pub entrypoint: Option<Vec<String>>,
}

fn host() -> String {
    "host".to_owned()
}
