//! The container that a config stands for: as a request to Docker, and as a `docker run` line for people.

use std::collections::{BTreeMap, HashMap};
use std::path::Path;

use anyhow::{Context, Result};
use bollard::exec::CreateExecOptions;
use bollard::models::{ContainerCreateBody, DeviceMapping, DeviceRequest, HostConfig, MountType, ResourcesUlimits};

use super::infiniband;
use crate::config::{self, BindMount, Config, Gpus};
use crate::runtime::{Placement, Variables, accelerator};
use crate::shim::{Access, protocol};
use crate::store::Snapshot;
use crate::sys::user;
use crate::text;

pub const ATTEMPT_LABEL: &str = "trainctl.attempt";
pub const RUNTIME_LABEL: &str = "trainctl.runtime";
/// Where the node's folder is mounted: its own path leads through a folder that only the owner may enter.
const FOLDER: &str = "/.trainctl";
/// What NVIDIA's images ask for: name, value, and the kernel's number for the limit.
const DEFAULT_ULIMITS: [(&str, i64, u32); 2] = [("memlock", -1, 8), ("stack", 64 << 20, 3)];

pub struct ContainerSpec<'a> {
    config: &'a Config,
    settings: &'a config::DockerConfig,
    mounts: Vec<BindMount>,
    env: BTreeMap<String, String>,
    ulimits: BTreeMap<String, i64>,
    user: Option<String>,
    groups: Vec<String>,
    gpus: Gpus,
    devices: Vec<String>,
    /// It is on top of `devices`, and unlike those it is left out on a host that lacks it.
    has_infiniband: bool,
    security_options: Vec<String>,
}

pub fn user_of(settings: &config::DockerConfig) -> Option<String> {
    let is_self = settings.user.as_deref() == Some("self");
    if is_self { Some(format!("{}:{}", user::uid(), user::gid())) } else { settings.user.clone() }
}

/// The user's mounts, and the folders that the job needs at their own paths.
pub fn mounts(snapshot: &Snapshot, settings: &config::DockerConfig) -> Vec<BindMount> {
    let config = &snapshot.config;
    let mut mounts = settings.mounts.clone();
    let output = config.data.iter().map(|data| &data.output).filter(|output| config.blend.is_some() && output.exists());
    let written = [&*config.workdir].into_iter().chain(config.checkpoint_home()).chain(output.map(|output| &**output));
    let read = config.blend.iter().flat_map(|blend| &blend.folders);
    for (needed, is_written) in written.map(|path| (path, true)).chain(read.map(|path| (&**path, false))) {
        let innermost = mounts
            .iter()
            .filter(|mount| needed.starts_with(mount.target()))
            .max_by_key(|mount| mount.target().components().count());
        // A mount of the user's at that very path has the last word.
        if !innermost.is_some_and(|mount| {
            mount.target() == needed || mount.source == mount.target() && !(mount.read_only && is_written)
        }) {
            mounts.push(BindMount::in_place(needed, false));
        }
    }
    if let Some(real) = snapshot.protected.as_ref().filter(|real| real.exists()) {
        // By every path that leads to it.
        let seen_at =
            |mount: &BindMount| Some(mount.target().join(real.strip_prefix(mount.source.canonicalize().ok()?).ok()?));
        for target in mounts.iter().filter_map(seen_at).collect::<Vec<_>>() {
            mounts.retain(|mount| mount.target() != target);
            mounts.push(BindMount {
                source: real.clone(),
                target: Some(target.components().collect()),
                read_only: true,
            });
        }
        // With checkpoints.state_dir inside the real folder, so is the scratch one.
        for inside in
            config.checkpoint_home().into_iter().filter(|scratch| scratch.starts_with(real) && *scratch != real)
        {
            mounts.retain(|mount| mount.target() != inside);
            mounts.push(BindMount::in_place(inside, false));
        }
    }
    mounts
}

impl<'a> ContainerSpec<'a> {
    pub fn new(snapshot: &'a Snapshot, settings: &'a config::DockerConfig, mut env: BTreeMap<String, String>) -> Self {
        let (config, user) = (&snapshot.config, user_of(settings));
        let mut groups =
            if user == settings.user { Vec::new() } else { user::groups().iter().map(u32::to_string).collect() };
        groups.extend_from_slice(&settings.group_add);
        if let Some(uid) = user.as_deref().and_then(uid_of).filter(|uid| *uid != 0) {
            // The image has no entry for this user, and torch needs a name and a home for its caches.
            env.entry("HOME".to_owned()).or_insert_with(|| "/tmp".to_owned());
            env.entry("USER".to_owned()).or_insert_with(|| user::name_of(uid).replace(' ', ""));
        }
        let defaults = DEFAULT_ULIMITS.iter().map(|(name, value, _)| ((*name).to_owned(), *value));
        let ulimits = defaults.chain(settings.ulimits.clone()).collect();
        let gets_devices = settings.gpus != Gpus::None && settings.container.is_none();
        let access = if gets_devices { accelerator::of(config).access(config) } else { Default::default() };
        let gpus = if access.by_request { settings.gpus.clone() } else { Gpus::None };
        let devices = match settings.devices.clone() {
            Some(listed) if access.by_request => [access.devices, listed].concat(),
            listed => listed.unwrap_or(access.devices),
        };
        let mut mounts = mounts(snapshot, settings);
        let is_unmounted =
            |driver: &BindMount| !settings.mounts.iter().any(|mount| driver.target().starts_with(mount.target()));
        mounts.extend(access.mounts.into_iter().filter(is_unmounted));
        env = access.env.into_iter().chain(env).collect();
        let has_infiniband = gets_devices && infiniband::is_offered(config, settings, &env);
        let security_options = settings.security_opt.clone();
        Self { config, settings, mounts, env, ulimits, user, groups, gpus, devices, has_infiniband, security_options }
    }

    /// The engine takes the text of a seccomp profile, which `docker run` reads from the file that it is given.
    pub fn read_seccomp_profiles(&mut self) -> Result<()> {
        for option in &mut self.security_options {
            let value = option.strip_prefix("seccomp").and_then(|rest| rest.strip_prefix(['=', ':']));
            let Some(file) = value.filter(|value| !["unconfined", "builtin"].contains(value)) else { continue };
            let path = self.config.workdir.join(file);
            let profile = std::fs::read_to_string(&path).with_context(|| {
                format!("cannot read {}, the seccomp profile in docker.security_opt", path.display())
            })?;
            *option = format!("seccomp={profile}");
        }
        Ok(())
    }

    fn all_devices(&self) -> impl Iterator<Item = &str> {
        self.devices.iter().map(String::as_str).chain(self.has_infiniband.then_some(infiniband::DEVICES))
    }

    /// Returns whether `error` says that the host has no InfiniBand, which is then left out.
    pub fn drop_absent_infiniband(&mut self, error: &str) -> bool {
        error.contains(infiniband::DEVICES) && std::mem::take(&mut self.has_infiniband)
    }

    fn variables(&self, placement: &Placement, passed: &Variables) -> Vec<String> {
        let mark = (protocol::ATTEMPT_VARIABLE.to_owned(), placement.attempt_id.clone());
        let env: BTreeMap<String, String> = self.env.clone().into_iter().chain(passed.clone()).chain([mark]).collect();
        env.iter().map(|(name, value)| format!("{name}={value}")).collect()
    }

    /// For a container that is running already.
    pub fn exec(&self, placement: &Placement, passed: &Variables) -> CreateExecOptions<String> {
        let folder = placement.folder();
        let [program, path] = [&folder.file(protocol::PROGRAM), folder.path()].map(|path| path.display().to_string());
        CreateExecOptions {
            cmd: Some(vec![program, "run".to_owned(), path]),
            env: Some(
                [self.variables(placement, passed), vec![format!("PWD={}", self.config.workdir.display())]].concat(),
            ),
            user: self.user.clone(),
            ..Default::default()
        }
    }

    pub fn with_advice(&self, error: anyhow::Error) -> anyhow::Error {
        let said = format!("{error:#}");
        let no_toolkit = "install the NVIDIA Container Toolkit, correct job.accelerator, or set docker.gpus = \"none\"";
        let no_driver = "install the accelerator's driver on that host, or correct docker.runtime and docker.mounts";
        let not_shared = "every host must see the run's folders and docker.mounts at the same paths";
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
            ("source path does not exist", if self.config.is_remote() { not_shared } else { "correct docker.mounts" }),
        ];
        match advice.iter().find(|(sign, _)| said.contains(sign)) {
            Some((_, fix)) => anyhow::anyhow!("{said}; {fix}"),
            None => error,
        }
    }

    pub fn access(&self, image_user: Option<&str>) -> Access {
        match self.user.as_deref().or(image_user).unwrap_or_default() {
            "" | "root" => Access::Owner,
            user if uid_of(user).is_some_and(|uid| [0, user::uid()].contains(&uid)) => Access::Owner,
            _ => Access::Anyone,
        }
    }

    /// Returns the default that `error` complains of, which is then left out. The user's own values are kept.
    pub fn drop_refused_ulimit(&mut self, error: &str) -> Option<String> {
        let error = Some(error.to_lowercase()).filter(|error| error.contains("rlimit"))?;
        let (name, value, _) = DEFAULT_ULIMITS.iter().find(|(name, value, number)| {
            let named = error.contains(&format!("type {number}:")) || error.contains(&format!("rlimit_{name}"));
            named && self.ulimits.get(*name) == Some(value)
        })?;
        self.ulimits.remove(*name);
        Some(format!("{name}={value}"))
    }

    /// Without a network, torchrun would try to resolve a made-up host name for minutes.
    fn hostname(&self) -> Option<String> {
        (self.settings.network == "none" && self.settings.uts.is_none()).then(|| "localhost".to_owned())
    }

    /// It can write to `folder` alone. The user's read-only mounts are there since `find` may come from one.
    pub fn body_to_find(&self, folder: &Path, user: Option<&str>, expression: &[&str]) -> ContainerCreateBody {
        let folder = BindMount { source: folder.to_owned(), target: Some(FOLDER.into()), read_only: false };
        let mounts = self.settings.mounts.iter().filter(|mount| mount.read_only).chain([&folder]).map(bind);
        ContainerCreateBody {
            image: Some(self.settings.image.clone()),
            entrypoint: Some(vec!["find".to_owned()]),
            cmd: Some([FOLDER, "-xdev"].iter().chain(expression).map(|word| (*word).to_owned()).collect()),
            user: user.map(str::to_owned).or(self.user.clone()),
            network_disabled: Some(true),
            host_config: Some(HostConfig {
                mounts: Some(mounts.collect()),
                userns_mode: self.settings.userns.clone(),
                ..Default::default()
            }),
            ..Default::default()
        }
    }

    pub fn body(&self, placement: &Placement, passed: &Variables) -> ContainerCreateBody {
        let folder =
            BindMount { source: placement.folder().path().to_owned(), target: Some(FOLDER.into()), read_only: false };
        let mounts = self.mounts.iter().chain([&folder]).map(bind);
        let ulimits = self.ulimits.iter().map(|(name, value)| ResourcesUlimits {
            name: Some(name.clone()),
            soft: Some(*value),
            hard: Some(*value),
        });
        let gpus = DeviceRequest { capabilities: Some(vec![vec!["gpu".to_owned()]]), ..Default::default() };

        ContainerCreateBody {
            image: Some(self.settings.image.clone()),
            entrypoint: Some(vec![format!("{FOLDER}/{}", protocol::PROGRAM)]),
            cmd: Some(vec!["run".to_owned(), FOLDER.to_owned()]),
            env: Some(self.variables(placement, passed)),
            working_dir: Some(self.config.workdir.to_string_lossy().into_owned()),
            user: self.user.clone(),
            hostname: self.hostname(),
            // The shim turns it into a graceful stop, which `docker stop` must give the time.
            stop_signal: Some("SIGTERM".to_owned()),
            stop_timeout: self.config.stop.longest_wait().as_secs().max(1).try_into().ok(),
            labels: Some(HashMap::from([
                (ATTEMPT_LABEL.to_owned(), placement.attempt_id.clone()),
                (RUNTIME_LABEL.to_owned(), placement.runtime_dir.to_string_lossy().into_owned()),
            ])),
            host_config: Some(HostConfig {
                // Whatever the engine's default: the shim has to be PID 1.
                init: Some(false),
                mounts: Some(mounts.collect()),
                network_mode: Some(self.settings.network.clone()),
                ipc_mode: Some(self.settings.ipc.clone()),
                userns_mode: self.settings.userns.clone(),
                shm_size: self.settings.shm_size.and_then(|size| size.0.try_into().ok()),
                ulimits: Some(ulimits.collect()),
                group_add: Some(self.groups.clone()),
                privileged: Some(self.settings.privileged),
                cap_add: Some(self.settings.cap_add.clone()),
                security_opt: Some(self.security_options.clone()),
                uts_mode: self.settings.uts.clone(),
                runtime: self.settings.runtime.clone(),
                devices: Some(self.all_devices().map(device).collect()),
                device_requests: match &self.gpus {
                    Gpus::All => Some(vec![DeviceRequest { count: Some(-1), ..gpus }]),
                    Gpus::Only(ids) => Some(vec![DeviceRequest { device_ids: Some(ids.clone()), ..gpus }]),
                    Gpus::None => None,
                },
                ..Default::default()
            }),
            ..Default::default()
        }
    }
}

fn bind(mount: &BindMount) -> bollard::models::Mount {
    bollard::models::Mount {
        typ: Some(MountType::BIND),
        source: Some(mount.source.to_string_lossy().into_owned()),
        target: Some(mount.target().to_string_lossy().into_owned()),
        read_only: Some(mount.read_only),
        ..Default::default()
    }
}

fn device(path: &str) -> DeviceMapping {
    let (path_on_host, path_in_container) = (Some(path.to_owned()), Some(path.to_owned()));
    DeviceMapping { path_on_host, path_in_container, cgroup_permissions: Some("rwm".to_owned()) }
}

fn uid_of(user: &str) -> Option<u32> {
    user.split(':').next()?.parse().ok()
}

/// Of the first node.
pub fn describe(snapshot: &Snapshot, settings: &config::DockerConfig, argv: &[String], mut env: Variables) -> String {
    settings.hosts.first().into_iter().for_each(|first| super::site::add_rendezvous(&mut env, settings, 0, first));
    let recipe = ContainerSpec::new(snapshot, settings, env);
    let mut options = if settings.container.is_some() { Vec::new() } else { recipe.options_of_a_new_container() };
    options.extend(recipe.user.clone().map(|user| ("--user", user)));
    options.push(("--workdir", snapshot.config.workdir.to_string_lossy().into_owned()));
    options.extend(recipe.env.iter().map(|(name, value)| ("--env", format!("{name}={value}"))));
    options.extend(snapshot.config.job.pass_env.iter().map(|name| ("--env", name.clone())));

    let options: String =
        options.iter().map(|(flag, value)| format!("  {flag} {} \\\n", text::shell_word(value))).collect();
    let command = text::shell_line(settings.entrypoint.iter().flatten().chain(argv));
    let host = settings.hosts.first().map(|host| format!(" --host {}", text::shell_word(&host.to_string())));
    let others: Vec<&str> = settings.hosts.iter().skip(1).map(|host| host.name.as_str()).collect();
    let others =
        (!others.is_empty()).then(|| format!("# And the same, with the next node ranks, on {}\n", others.join(", ")));
    let (verb, target) = match &settings.container {
        Some(name) => ("exec", name),
        None => (if settings.privileged { "run --rm --privileged" } else { "run --rm" }, &settings.image),
    };
    let (others, host, target) = (others.unwrap_or_default(), host.unwrap_or_default(), text::shell_word(target));
    let is_unsure = recipe.has_infiniband && snapshot.config.is_remote();
    let unsure = if is_unsure {
        format!("# A host that has no {} goes without it\n", infiniband::DEVICES)
    } else {
        String::new()
    };
    format!("{others}{unsure}docker{host} {verb} \\\n{options}  {target} \\\n  {command}")
}

impl ContainerSpec<'_> {
    fn options_of_a_new_container(&self) -> Vec<(&'static str, String)> {
        let settings = self.settings;
        let mut options = vec![("--network", settings.network.clone()), ("--ipc", settings.ipc.clone())];
        match &self.gpus {
            Gpus::All => options.push(("--gpus", "all".to_owned())),
            Gpus::Only(ids) => options.push(("--gpus", format!("\"device={}\"", ids.join(",")))),
            Gpus::None => {}
        }
        options.extend(settings.runtime.clone().map(|runtime| ("--runtime", runtime)));
        options.extend(settings.userns.clone().map(|mode| ("--userns", mode)));
        options.extend(settings.uts.clone().map(|mode| ("--uts", mode)));
        options.extend(settings.cap_add.iter().map(|capability| ("--cap-add", capability.clone())));
        options.extend(settings.security_opt.iter().map(|option| ("--security-opt", option.clone())));
        options.extend(self.all_devices().map(|device| ("--device", device.to_owned())));
        options.extend(settings.shm_size.map(|size| ("--shm-size", size.to_string())));
        options.extend(self.hostname().map(|name| ("--hostname", name)));
        options.extend(self.groups.iter().map(|group| ("--group-add", group.clone())));
        options.extend(self.ulimits.iter().map(|(name, value)| ("--ulimit", format!("{name}={value}"))));
        let volume =
            |mount: &BindMount| BindMount { target: Some(mount.target().to_owned()), ..mount.clone() }.to_string();
        options.extend(self.mounts.iter().map(|mount| ("--volume", volume(mount))));
        options.extend(settings.entrypoint.as_ref().map(|_| ("--entrypoint", String::new())));
        options
    }
}
