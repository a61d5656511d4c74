//! Works out the container that a config describes: its user, mounts, devices, limits and environment.
//!
//! `requests` turns a [`ContainerSpec`] into requests to Docker's API, and `command_line` turns it into the equivalent
//! `docker run` command for people to read. A new option belongs in both. `infiniband` decides on one of the devices.

mod command_line;
mod infiniband;
mod requests;

use std::collections::BTreeMap;

use anyhow::{Context, Result};

pub use command_line::describe;

use super::mounts::job_mounts;
use crate::config::{BindMount, Config, DockerConfig, Gpus};
use crate::runtime::accelerator::{self, DeviceAccess};
use crate::runtime::variables::Variables;
use crate::shim::Access;
use crate::store::Snapshot;
use crate::sys::user;

/// The label whose value is the id of a container's attempt.
pub const ATTEMPT_LABEL: &str = "trainctl.attempt";
/// The label whose value is the runtime directory of a container's run.
pub const RUNTIME_LABEL: &str = "trainctl.runtime";

/// A limit that a container gets unless `docker.ulimits` overrides it.
struct DefaultUlimit {
    name: &'static str,
    value: i64,
    /// The kernel's number for the limit, by which some of Docker's errors name it.
    resource: u32,
}

/// The limits that NVIDIA's images ask for.
const DEFAULT_ULIMITS: [DefaultUlimit; 2] = [
    DefaultUlimit { name: "memlock", value: -1, resource: 8 },
    DefaultUlimit { name: "stack", value: 64 << 20, resource: 3 },
];

/// The `[docker]` table, together with all that trainctl adds to it.
pub struct ContainerSpec<'a> {
    config: &'a Config,
    settings: &'a DockerConfig,
    /// The name or the id of the image.
    image: String,
    mounts: Vec<BindMount>,
    env: Variables,
    ulimits: BTreeMap<String, i64>,
    user: Option<String>,
    groups: Vec<String>,
    /// What Docker's own `--gpus` asks for. Other vendors' devices come through `devices` or `env`.
    gpus: Gpus,
    devices: Vec<String>,
    /// Whether the InfiniBand devices are added. Unlike `devices`, they are left out on a host that lacks them.
    has_infiniband: bool,
    security_options: Vec<String>,
}

/// `docker.user` as Docker takes it, with `self` replaced by the current user's ids.
pub fn job_user(settings: &DockerConfig) -> Option<String> {
    if runs_as_self(settings) { Some(format!("{}:{}", user::uid(), user::gid())) } else { settings.user.clone() }
}

fn runs_as_self(settings: &DockerConfig) -> bool {
    settings.user.as_deref() == Some("self")
}

/// The uid in a `uid` or `uid:gid`. `None` if the user is given by name.
fn uid_of(user: &str) -> Option<u32> {
    user.split(':').next()?.parse().ok()
}

impl<'a> ContainerSpec<'a> {
    /// `env` is the job's environment, which overrides any variable that is added here.
    pub fn new(snapshot: &'a Snapshot, settings: &'a DockerConfig, mut env: Variables) -> Self {
        let config = &snapshot.config;
        let user = job_user(settings);
        let mut groups = Vec::new();
        if runs_as_self(settings) {
            groups.extend(user::groups().iter().map(u32::to_string));
        }
        groups.extend_from_slice(&settings.group_add);
        if let Some(uid) = user.as_deref().and_then(uid_of)
            && uid != 0
        {
            // The image has no account for this user, and torch needs a name and a home for its caches.
            env.entry("HOME".to_owned()).or_insert_with(|| "/tmp".to_owned());
            env.entry("USER".to_owned()).or_insert_with(|| user::name_of(uid).replace(' ', ""));
        }

        let defaults = DEFAULT_ULIMITS.iter().map(|limit| (limit.name.to_owned(), limit.value));
        let ulimits = defaults.chain(settings.ulimits.clone()).collect();

        // An existing container has its devices already.
        let gets_devices = settings.gpus != Gpus::None && settings.container.is_none();
        let access = if gets_devices { accelerator::of(config).device_access(config) } else { DeviceAccess::default() };
        let gpus = if access.uses_gpus_option { settings.gpus.clone() } else { Gpus::None };
        let devices = match settings.devices.clone() {
            None => access.devices,
            Some(listed) if access.uses_gpus_option => [access.devices, listed].concat(),
            // Where the accelerators are plain device nodes, the user's list replaces trainctl's.
            Some(listed) => listed,
        };
        let mut mounts = job_mounts(snapshot, settings);
        for driver_mount in access.mounts {
            if !settings.mounts.iter().any(|mount| driver_mount.target().starts_with(mount.target())) {
                mounts.push(driver_mount);
            }
        }
        for (name, value) in access.env {
            env.entry(name).or_insert(value);
        }

        let has_infiniband = gets_devices && infiniband::should_add(config, settings, &env);
        let security_options = settings.security_opt.clone();
        let image = settings.image.clone();
        Self {
            config,
            settings,
            image,
            mounts,
            env,
            ulimits,
            user,
            groups,
            gpus,
            devices,
            has_infiniband,
            security_options,
        }
    }

    /// Uses the image with this id, instead of the one that `docker.image` names when the container is created.
    pub fn use_image(&mut self, id: String) {
        self.image = id;
    }

    /// Adds mounts, each of which replaces any other at the same path.
    pub fn add_mounts(&mut self, mounts: impl IntoIterator<Item = BindMount>) {
        for mount in mounts {
            self.mounts.retain(|other| other.target() != mount.target());
            self.mounts.push(mount);
        }
    }

    /// Replaces the path of each seccomp profile with the file's text. The API takes the text, and `docker run` does
    /// the same conversion.
    pub fn read_seccomp_profiles(&mut self) -> Result<()> {
        for option in &mut self.security_options {
            let Some(file) = option.strip_prefix("seccomp").and_then(|rest| rest.strip_prefix(['=', ':'])) else {
                continue;
            };
            if ["unconfined", "builtin"].contains(&file) {
                continue;
            }
            let path = self.config.workdir.join(file);
            let profile = std::fs::read_to_string(&path).with_context(|| {
                format!("cannot read {}, the seccomp profile in docker.security_opt", path.display())
            })?;
            *option = format!("seccomp={profile}");
        }
        Ok(())
    }

    /// Who must be allowed to write to the node's folder, given the user that the image runs as by default.
    pub fn folder_access(&self, image_user: Option<&str>) -> Access {
        match self.user.as_deref().or(image_user).unwrap_or_default() {
            "" | "root" => Access::Owner,
            user if uid_of(user).is_some_and(|uid| [0, user::uid()].contains(&uid)) => Access::Owner,
            _ => Access::Anyone,
        }
    }

    /// If Docker's `error` is about the InfiniBand devices that trainctl has added, leaves them out and returns `true`.
    pub fn drop_missing_infiniband(&mut self, error: &str) -> bool {
        let is_the_cause = self.has_infiniband && error.contains(infiniband::DEVICES);
        if is_the_cause {
            self.has_infiniband = false;
        }
        is_the_cause
    }

    /// If Docker's `error` is about a limit that has its default value, leaves it out and returns it as `name=value`.
    pub fn drop_refused_ulimit(&mut self, error: &str) -> Option<String> {
        let error = error.to_lowercase();
        if !error.contains("rlimit") {
            return None;
        }
        let DefaultUlimit { name, value, .. } =
            DEFAULT_ULIMITS.iter().find(|DefaultUlimit { name, value, resource }| {
                let is_named =
                    error.contains(&format!("type {resource}:")) || error.contains(&format!("rlimit_{name}"));
                is_named && self.ulimits.get(*name) == Some(value)
            })?;
        self.ulimits.remove(*name);
        Some(format!("{name}={value}"))
    }

    /// Adds a fix to an error from starting the container, if the error is a known one.
    pub fn with_advice(&self, error: anyhow::Error) -> anyhow::Error {
        let no_toolkit = "install the NVIDIA Container Toolkit, correct job.accelerator, or set docker.gpus = \"none\"";
        let no_driver = "install the accelerator's driver on that host, or correct docker.runtime and docker.mounts";
        let no_source = if self.config.is_remote() {
            "every host must see the run's folders and docker.mounts at the same paths"
        } else {
            "correct docker.mounts"
        };
        // Each entry is a part of Docker's message, and its fix. The first match wins.
        let advice = [
            ("device driver", no_toolkit),
            ("GPU vendor", no_toolkit),
            ("rlimit", "lower that limit in docker.ulimits"),
            ("unable to find user", "give docker.user as a number, or as \"self\""),
            ("device information", "list the devices that the host has in docker.devices"),
            ("user namespaces are enabled", "set docker.userns = \"host\""),
            ("capability", "correct docker.cap_add"),
            ("security-opt", "correct docker.security_opt"),
            ("seccomp", "correct docker.security_opt"),
            ("find group", "give docker.group_add as numbers"),
            ("nknown runtime", "correct docker.runtime"),
            ("exist: /etc/ascend", no_driver),
            ("exist: /usr/local/", no_driver),
            ("source path does not exist", no_source),
        ];
        let message = format!("{error:#}");
        match advice.iter().find(|(part, _)| message.contains(part)) {
            Some((_, fix)) => anyhow::anyhow!("{message}; {fix}"),
            None => error,
        }
    }

    fn all_devices(&self) -> Vec<&str> {
        let mut devices: Vec<&str> = self.devices.iter().map(String::as_str).collect();
        if self.has_infiniband {
            devices.push(infiniband::DEVICES);
        }
        devices
    }

    /// A container with no network is named `localhost`. Otherwise torchrun would try to resolve Docker's made-up host
    /// name for minutes.
    fn hostname(&self) -> Option<String> {
        (self.settings.network == "none" && self.settings.uts.is_none()).then(|| "localhost".to_owned())
    }
}
