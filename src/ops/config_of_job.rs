//! Writes the config that would launch a job which something else has launched.
//!
//! `attach` stores the text, and `init` writes it out. By then the job and its container may be gone.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use bollard::models::{ContainerInspectResponse, HostConfig};
use toml::{Table, Value};

use super::project::Project;
use crate::config::{Config, placeholders};
use crate::control::RunView;
use crate::runtime::attached::Candidate;
use crate::runtime::docker::Engine;
use crate::shim::roles;
use crate::store::{AttachedJob, Store};
use crate::sys::procfs::Process;
use crate::sys::{files, paths, reading, user};
use crate::text;

const FILE: &str = "attached.toml";
/// torchrun's options that take no value.
const TORCHRUN_FLAGS: [&str; 6] = ["standalone", "m", "module", "no-python", "run-path", "virtual-local-rank"];
/// torchrun's options for the rendezvous, which trainctl chooses itself for a job on one node.
const RENDEZVOUS_OPTIONS: [&str; 6] = ["standalone", "nnodes", "node-rank", "master-", "rdzv-", "local-addr"];
/// The variables that a shell, a login or a terminal sets.
const SESSION_VARIABLES: &str = "_ HOSTNAME PWD OLDPWD SHLVL TERM TMUX STY WINDOW WINDOWID DISPLAY LS_COLORS LESSOPEN \
                                 LESSCLOSE MOTD_SHOWN MAIL PS1";
/// How the names of more such variables begin.
const SESSION_PREFIXES: [&str; 9] =
    ["SSH_", "TERM_PROGRAM", "TMUX_", "XDG_SESSION", "XDG_RUNTIME", "DBUS_", "SUDO_", "BASH_FUNC", "TRAINCTL_"];
/// How the names begin of the variables that matter to training. They are kept even if this shell has them too.
const TRAINING_VARIABLES: [&str; 13] = [
    "NCCL_",
    "GLOO_",
    "CUDA_",
    "CUDNN_",
    "TORCH",
    "PYTORCH_",
    "NVTE_",
    "OMP_",
    "UCX_",
    "PYTHON",
    "WANDB_",
    "HF_",
    "LD_LIBRARY_PATH",
];

/// Stores the config of `job`. `known` has the name, the framework, the signal and the checkpoint folder.
pub fn store(store: &Store, known: &Config, candidate: &Candidate, job: &AttachedJob) -> Result<()> {
    let mut draft = Draft { known, job, keys: Table::new(), to_check: Vec::new(), passes_checkpoints: false };
    let container = match (&candidate.docker_host, &job.container) {
        (Some(host), Some(container)) => Some(Container::inspect(host, &container.id)?),
        _ => None,
    };
    draft.add_command(&candidate.process);
    draft.add_variables(&candidate.process, container.as_ref());
    if let Some(container) = &container {
        draft.add_container(container);
    }
    let text = draft.finish(&candidate.to_string())?;
    let path = store.file(FILE);
    files::replace_durably(&path, text.as_bytes(), files::PRIVATE)
        .with_context(|| format!("cannot write {}", path.display()))
}

/// The stored config, if the project's latest attempt is an attached job.
pub fn load(project: &Project) -> Result<Option<String>> {
    if !RunView::of(&project.real)?.run.attempt.is_some_and(|attempt| attempt.attached) {
        return Ok(None);
    }
    Ok(reading::text(&project.real.file(FILE)).known()?)
}

/// What Docker knows of the job's container and of its image.
struct Container {
    inspected: ContainerInspectResponse,
    image_env: Vec<String>,
    image_entrypoint: Vec<String>,
}

impl Container {
    fn inspect(host: &str, id: &str) -> Result<Self> {
        let engine = Engine::connect(host)?;
        let inspected = engine.inspect(id)?.context("the container is gone")?;
        let image = engine.image(inspected.image.as_deref().unwrap_or_default())?.context("the image is gone")?.config;
        Ok(Self {
            inspected,
            image_env: image.env.unwrap_or_default(),
            image_entrypoint: image.entrypoint.unwrap_or_default(),
        })
    }
}

/// A config that is being put together.
struct Draft<'a> {
    known: &'a Config,
    job: &'a AttachedJob,
    keys: Table,
    /// What the user has to look at, which goes at the top of the file.
    to_check: Vec<String>,
    /// The checkpoint folder has been found among the job's arguments or variables.
    passes_checkpoints: bool,
}

impl Draft<'_> {
    fn set(&mut self, table: &str, key: &str, value: impl Into<Value>) {
        let value = value.into();
        let is_empty = value.as_array().is_some_and(Vec::is_empty) || value.as_table().is_some_and(Table::is_empty);
        if !is_empty && let Value::Table(table) = self.keys.entry(table).or_insert_with(|| Table::new().into()) {
            table.insert(key.to_owned(), value);
        }
    }

    fn ask_to_check(&mut self, note: impl Into<String>) {
        self.to_check.push(note.into());
    }

    /// The job's working folder on the host. `None` if it exists only in the image.
    fn workdir(&self) -> Option<PathBuf> {
        self.job.host_path(Path::new(".")).map(|path| paths::resolve(&path))
    }

    /// Replaces the checkpoint folder by its placeholder, if that is the word or follows its `=`.
    fn with_placeholder(&mut self, word: &str) -> String {
        let value = word.split_once('=').map_or(word, |(_, value)| value);
        let on_host = self.job.host_path(Path::new(value.trim_matches(['\'', '"']))).map(|path| paths::resolve(&path));
        if value.is_empty() || on_host.is_none() || on_host != self.known.checkpoints.dir {
            return word.to_owned();
        }
        self.passes_checkpoints = true;
        format!("{}{}", &word[..word.len() - value.len()], placeholders::CHECKPOINTS_DIR)
    }

    fn add_command(&mut self, process: &Process) {
        // `Process::arguments` leaves out empty ones, which an option may well have as its value.
        let line = std::fs::read(format!("/proc/{}/cmdline", process.id.pid)).unwrap_or_default();
        let words: Vec<String> = String::from_utf8_lossy(&line).split_terminator('\0').map(str::to_owned).collect();
        let words: Vec<String> = words.iter().map(|word| self.with_placeholder(word)).collect();
        let is_torchrun = |word: &String| word.ends_with("torchrun") || word.ends_with("torch.distributed.run");
        let Some(launcher) = words.iter().position(is_torchrun).filter(|_| roles::is_launcher(process)) else {
            return self.set("job", "command", words);
        };
        self.set("job", "python", words[0].as_str());
        if let Some(flag) = words.iter().take(launcher).skip(1).find(|word| !["-m", "-u"].contains(&word.as_str())) {
            self.ask_to_check(format!("Python was given {flag}, which is left out. Use job.command if you need it."));
        }

        let mut rest = words[launcher + 1..].iter();
        let mut options: Vec<(String, Option<&str>)> = Vec::new();
        while let Some(word) = rest.as_slice().first().filter(|word| word.starts_with('-')) {
            rest.next();
            let (name, joined) =
                word.split_once('=').map_or((word.as_str(), None), |(name, value)| (name, Some(value)));
            let name = name.trim_start_matches('-').replace('_', "-");
            let takes_next = joined.is_none() && !TORCHRUN_FLAGS.contains(&name.as_str());
            options.push((name, if takes_next { rest.next().map(String::as_str) } else { joined }));
        }
        self.add_torchrun_options(&options);
        let script = rest.next().cloned().unwrap_or_default();
        let is_in_the_image = self.workdir().is_none() && script.ends_with(".py");
        let script = if is_in_the_image { self.job.workdir.join(script).display().to_string() } else { script };
        self.set("job", "script", script);
        self.set("job", "args", rest.cloned().collect::<Vec<_>>());
    }

    fn add_torchrun_options(&mut self, options: &[(String, Option<&str>)]) {
        let is_one_node = options.iter().all(|(name, value)| name != "nnodes" || matches!(*value, Some("1" | "1:1")));
        if !is_one_node {
            self.ask_to_check(
                "The job has several nodes, and this is one of them. List them in docker.hosts, and remove \
                 the rendezvous from job.torchrun_args.",
            );
        }
        let mut kept = Vec::new();
        for (name, value) in options {
            if let (true, Some(Ok(ranks))) = (name.starts_with("nproc"), value.map(str::parse::<u32>)) {
                self.set("job", "nproc_per_node", ranks);
            } else if !is_one_node || !RENDEZVOUS_OPTIONS.iter().any(|start| name.starts_with(start)) {
                kept.push(format!("{}{name}", if name.len() == 1 { "-" } else { "--" }));
                kept.extend(value.map(str::to_owned));
            }
        }
        self.set("job", "torchrun_args", kept);
    }

    fn add_variables(&mut self, process: &Process, container: Option<&Container>) {
        let mut entries = process.environment();
        if entries.is_empty() {
            entries =
                container.and_then(|container| container.inspected.config.as_ref()?.env.clone()).unwrap_or_default();
            self.ask_to_check(
                "The job runs as another user, so any variable that its own script exported is missing from job.env.",
            );
        }
        let (mut env, mut secrets) = (Table::new(), Vec::new());
        for entry in &entries {
            let Some((name, value)) = entry.split_once('=') else { continue };
            let begins_with = |starts: &[&str]| starts.iter().any(|start| name.starts_with(start));
            let is_given_anyway = match container {
                Some(container) => {
                    container.image_env.contains(entry) || (name == "HOME" && ["/", "/root"].contains(&value))
                }
                None => std::env::var(name).as_deref() == Ok(value) && !begins_with(&TRAINING_VARIABLES),
            };
            let is_of_the_session =
                begins_with(&SESSION_PREFIXES) || SESSION_VARIABLES.split(' ').any(|other| other == name);
            if is_given_anyway || is_of_the_session || name.is_empty() {
                continue;
            }
            if text::looks_secret(name, value) {
                secrets.push(name.to_owned());
            } else {
                env.insert(name.to_owned(), self.with_placeholder(value).into());
            }
        }
        if container.is_none() {
            self.ask_to_check(
                "Most variables that this shell has too are left out. Add those that the job needs to job.env.",
            );
        }
        if !secrets.is_empty() {
            self.ask_to_check(
                "The variables in job.pass_env look secret, so their values are not here. Set them before \
                 `trainctl start`.",
            );
        }
        self.set("job", "env", env);
        self.set("job", "pass_env", secrets);
    }

    fn add_container(&mut self, Container { inspected, image_entrypoint, .. }: &Container) {
        let config = inspected.config.clone().unwrap_or_default();
        let host = inspected.host_config.clone().unwrap_or_default();
        self.set("docker", "image", config.image.unwrap_or_default());
        let mut mounts = Vec::new();
        for mount in inspected.mounts.iter().flatten() {
            let (Some(source), Some(target)) = (&mount.source, &mount.destination) else { continue };
            let paths = if source == target { source.clone() } else { format!("{source}:{target}") };
            mounts.extend((!source.is_empty()).then(|| if mount.rw == Some(false) { paths + ":ro" } else { paths }));
        }
        mounts.sort();
        self.set("docker", "mounts", mounts);
        if config.entrypoint.unwrap_or_default() != *image_entrypoint
            && let Some(docker) = self.keys.get_mut("docker").and_then(Value::as_table_mut)
        {
            docker.insert("entrypoint".to_owned(), Value::Array(Vec::new()));
        }
        if let Some(name) = config.user.filter(|name| !name.is_empty()) {
            let is_self = name == format!("{}:{}", user::uid(), user::gid());
            self.set("docker", "user", if is_self { "self" } else { &name });
        }
        self.add_host_settings(host);
    }

    fn add_host_settings(&mut self, host: HostConfig) {
        let runtime = host.runtime.filter(|runtime| runtime != "runc");
        let requests = host.device_requests.unwrap_or_default();
        let listed: Vec<String> = requests.iter().flat_map(|request| request.device_ids.clone()).flatten().collect();
        let counted = requests.iter().filter_map(|request| request.count).find(|count| *count > 0);
        match counted {
            _ if !listed.is_empty() => self.set("docker", "gpus", listed),
            Some(count) => self.set("docker", "gpus", (0..count.min(1024)).collect::<Vec<_>>()),
            None if requests.is_empty() && runtime.is_none() => self.set("docker", "gpus", "none"),
            None => {}
        }

        let network = host.network_mode.map(|mode| if mode == "default" { "bridge".to_owned() } else { mode });
        let ipc = host.ipc_mode.filter(|mode| mode != "host");
        if ipc.is_some()
            && let Some(bytes) = host.shm_size
        {
            self.set("docker", "shm_size", bytes);
        }
        let texts = [
            ("network", network.filter(|mode| mode != "host")),
            ("ipc", ipc),
            ("runtime", runtime),
            ("uts", host.uts_mode),
            ("userns", host.userns_mode),
        ];
        for (key, value) in texts {
            if let Some(value) = value.filter(|value| !value.is_empty()) {
                self.set("docker", key, value);
            }
        }
        if host.privileged == Some(true) {
            self.set("docker", "privileged", true);
        }
        let ulimits =
            host.ulimits.into_iter().flatten().filter_map(|limit| Some((limit.name?, Value::from(limit.soft?))));
        self.set("docker", "ulimits", ulimits.collect::<Table>());
        let devices = host.devices.into_iter().flatten().filter_map(|device| device.path_on_host);
        self.set("docker", "devices", devices.collect::<Vec<_>>());
        // Docker adds `label=disable` by itself, and has a seccomp profile's text where the config needs its file.
        let options =
            host.security_opt.into_iter().flatten().filter(|option| option != "label=disable" && !option.contains('{'));
        self.set("docker", "security_opt", options.collect::<Vec<_>>());
        self.set("docker", "cap_add", host.cap_add.unwrap_or_default());
        self.set("docker", "group_add", host.group_add.unwrap_or_default());
    }

    /// The text of the file. `origin` names the job.
    fn finish(mut self, origin: &str) -> Result<String> {
        let known = self.known;
        self.set("job", "framework", Value::try_from(known.job.framework)?);
        self.set("job", "freeze_code", true);
        self.set("stop", "signal", known.stop.signal.to_string());
        let workdir = self.workdir().unwrap_or_else(|| {
            let folder = self.job.workdir.display();
            self.ask_to_check(format!(
                "The job works in {folder} of its image, and will work in this folder instead. Make its \
                 relative paths absolute."
            ));
            known.workdir.clone()
        });
        if workdir != known.workdir {
            self.keys.insert("workdir".to_owned(), workdir.display().to_string().into());
            // The attached job's history stays where it is.
            self.keys.insert("runtime_dir".to_owned(), known.runtime_dir.display().to_string().into());
        }
        match &known.checkpoints.dir {
            Some(dir) => self.set(
                "checkpoints",
                "dir",
                dir.strip_prefix(&workdir)
                    .ok()
                    .filter(|inside| *inside != Path::new(""))
                    .unwrap_or(dir)
                    .display()
                    .to_string(),
            ),
            None => self.ask_to_check("Where the job saves is not known. Set checkpoints.dir."),
        }
        if !self.passes_checkpoints {
            self.ask_to_check(format!(
                "The job is not given its checkpoint folder. `drill` and `fork` need it to take that from {}.",
                placeholders::CHECKPOINTS_DIR
            ));
        }

        let mut text = format!("# This launches what {origin} was running.\n");
        for note in &self.to_check {
            text += &format!("# CHECK: {}\n", text::printable(note).replace('\n', " "));
        }
        Ok(format!("{text}name = {}\n\n{}", Value::from(known.name.as_str()), toml::to_string_pretty(&self.keys)?))
    }
}
