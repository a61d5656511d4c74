//! Checks what only shows where the job runs, and as the job's user.
//!
//! `inside.sh` runs there as a task. It reports on the files that the job reads, a trial write to the checkpoint
//! folder, shared memory, the network, and the version of Megatron-Bridge. This module turns those reports into
//! findings.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Result;
use bytesize::ByteSize;
use tempfile::NamedTempFile;

use super::infiniband::InfinibandCheck;
use super::{Findings, bridge_version, devices, environment, interfaces};
use crate::config::{
    BindMount, CommandLine, Config, FrameworkName, HumanDuration, PrewarmKind, Scalar, UNREADABLE_SOURCE_SUFFIX,
};
use crate::data::{Tokenizer, indexed};
use crate::progress_sink::ProgressSink;
use crate::runtime::{LaunchSpec, NotStarted, Task, TaskOutput, Variables, accelerator, docker};
use crate::store::{Snapshot, Store};
use crate::sys::{self, files};

const SCRIPT: &str = concat!(include_str!("infiniband.sh"), include_str!("inside.sh"));
const TIMEOUT: Duration = Duration::from_secs(300);
/// NCCL and the data loaders each take hundreds of MiB of shared memory, and Docker's default is 64 MiB.
const MIN_SHARED_MEMORY_BYTES: u64 = 1 << 30;
/// The paths are passed as arguments, so their number has to be limited.
const MAX_PATHS: usize = 2000;

/// A node's part in the whole job. The check needs to be told this, because its snapshot is narrowed to that one node.
#[derive(Clone, Copy)]
pub struct NodeRole {
    /// The rendezvous port, if this node will listen on it and it should be free now.
    pub port: Option<u16>,
    /// Whether the job has other nodes.
    has_peers: bool,
}

impl NodeRole {
    /// The role of any node of the job that `config` describes, with no port to check.
    pub fn in_job(config: &Config) -> Self {
        // With the user's own `--nnodes`, torchrun may join nodes that trainctl does not know of.
        let words: Vec<&str> = config.job.torchrun_args.iter().flat_map(|word| word.0.splitn(2, '=')).collect();
        let joins_others = words.windows(2).any(|pair| pair[0] == "--nnodes" && !["1", "1:1"].contains(&pair[1]));
        Self { port: None, has_peers: config.node_count() > 1 || joins_others }
    }
}

/// Checks the first node of `snapshot`. Returns the version of Megatron-Bridge, if it is installed there as a package.
pub fn check(
    store: &Store,
    snapshot: &Snapshot,
    role: NodeRole,
    findings: &mut Findings,
    sink: &dyn ProgressSink,
) -> Option<String> {
    let config = &snapshot.config;
    if let Some(dir) = config.checkpoint_dir_to_create()
        && let Err(error) = files::create_dir_all(dir)
    {
        findings
            .problems
            .push(format!("cannot create checkpoints.dir {}: {error}; choose another folder", dir.display()));
        return None;
    }
    let check = InsideCheck::new(config, role);
    let output = match check.run_script(store, snapshot, sink) {
        Ok(output) => output,
        Err(error) => {
            report_script_failure(&error, findings);
            return None;
        }
    };

    check.judge_paths(&output, findings);
    check.judge_trial_write(&output, findings);
    check.judge_python(&output, findings);
    check.judge_shared_memory(&output, findings);
    if let Some(problem) = unmounted_hf_cache(snapshot) {
        findings.problems.push(problem);
    }
    check.judge_shared_folder(&output, findings);
    let env = environment::of_job(config);
    check.judge_network(&output, &env, findings);

    let version = output.texts("bridge").find(|version| !version.is_empty())?;
    bridge_version::check(config, &env, version, findings);
    Some(version.to_owned())
}

/// A failure of the script itself is a problem only if the job would fail in the same way. Otherwise it is a warning:
/// an image may have no shell, for example, and run its job all the same.
fn report_script_failure(error: &anyhow::Error, findings: &mut Findings) {
    let message = format!("{error:#}");
    if let Some(missing_source) = message.lines().find(|line| line.ends_with(UNREADABLE_SOURCE_SUFFIX)) {
        findings.problems.push(missing_source.trim().to_owned());
    } else if error.is::<NotStarted>() {
        findings.problems.push(message);
    } else {
        findings.warnings.push(message);
    }
}

/// What the script is asked to examine on one node.
struct InsideCheck<'a> {
    config: &'a Config,
    /// Empty if the config has no checkpoint folder.
    checkpoints: &'a Path,
    /// The paths that the job should be able to read. The job cannot do without the first `required_paths` of them.
    paths: Vec<PathBuf>,
    required_paths: usize,
    port: Option<u16>,
    /// The collective communication library, if the job has other nodes to reach with it.
    infiniband_library: Option<&'static str>,
}

impl<'a> InsideCheck<'a> {
    fn new(config: &'a Config, role: NodeRole) -> Self {
        let mut paths = required_paths(config);
        let required_paths = paths.len();
        // Only a container can lack a path that this machine has.
        if config.docker.is_some() {
            paths.extend(paths_in_arguments(config));
        }
        paths.truncate(MAX_PATHS);
        let needs_infiniband = role.has_peers && !devices::has_none_to_check(config);
        Self {
            config,
            checkpoints: config.checkpoint_dir_to_create().unwrap_or(Path::new("")),
            paths,
            required_paths,
            port: role.port,
            infiniband_library: if needs_infiniband {
                accelerator::of(config).terms().infiniband_library
            } else {
                None
            },
        }
    }

    fn run_script(&self, store: &Store, snapshot: &Snapshot, sink: &dyn ProgressSink) -> Result<TaskOutput> {
        let job = &self.config.job;
        let runs_bridge = job.framework == FrameworkName::MegatronBridge && job.script.is_some();
        let python = if runs_bridge { job.python() } else { "" };
        let script = ["sh", "-c", SCRIPT, "inside.sh", &self.checkpoints.to_string_lossy(), python].map(str::to_owned);
        let argv = script.into_iter().chain(self.paths.iter().map(|path| path.display().to_string()));

        let witness = self.create_witness();
        let env = vec![
            ("TRAINCTL_TRIAL", sys::unique_token()),
            ("TRAINCTL_WITNESS", witness.as_ref().map(|file| file.path().display().to_string()).unwrap_or_default()),
            ("TRAINCTL_HAS_PEERS", self.infiniband_library.unwrap_or_default().to_owned()),
            ("TRAINCTL_PORT", self.port.map(|port| format!("{port:04X}")).unwrap_or_default()),
        ];
        let task = Task::new("the check from inside", argv.map(Scalar).collect(), HumanDuration(TIMEOUT));
        Task { env, ..task }.run(store, snapshot, sink)
    }

    /// Creates a temporary file in the checkpoint folder, for another host to look for. That host may have a folder of
    /// the same name on its own disk, and only such a file shows whether the folder is shared.
    fn create_witness(&self) -> Option<NamedTempFile> {
        if !self.config.is_remote() {
            return None;
        }
        tempfile::Builder::new().prefix(".trainctl-trial-").tempfile_in(self.config.checkpoint_dir_to_create()?).ok()
    }

    fn judge_paths(&self, output: &TaskOutput, findings: &mut Findings) {
        let indexes = output.texts("unseen").filter_map(|index| index.parse().ok());
        let mut unreadable: Vec<usize> = indexes.filter(|index| *index < self.paths.len()).collect();
        // Files in the same folder have the same fix, so one of them is enough.
        unreadable.dedup_by_key(|index| self.paths[*index].parent());
        let fix = if self.config.docker.is_some() {
            "add it, or where its link leads, to docker.mounts, and check docker.user"
        } else {
            "check its permissions"
        };
        for index in unreadable {
            let finding = format!("the job cannot read {}; {fix}", self.paths[index].display());
            if index < self.required_paths {
                findings.problems.push(finding);
            } else {
                findings.warnings.push(finding);
            }
        }
    }

    fn judge_trial_write(&self, output: &TaskOutput, findings: &mut Findings) {
        let user = if self.config.docker.is_some() { "; docker.user = \"self\" runs it as you" } else { "" };
        for why in output.texts("unwritable") {
            findings.problems.push(format!(
                "the job cannot write to {}: {why}. Check its owner, its mount and its free space{user}",
                self.checkpoints.display()
            ));
        }
    }

    fn judge_python(&self, output: &TaskOutput, findings: &mut Findings) {
        let python = self.config.job.python();
        // If the job starts Python directly on this machine, the check of the job's program has reported this already.
        let is_wrapped = CommandLine::of(self.config)
            .is_ok_and(|command_line| command_line.argv.first().is_some_and(|program| program != python));
        let is_reported_already = self.config.docker.is_none() && !self.config.is_remote() && !is_wrapped;
        if output.has("no_python") && !is_reported_already {
            findings.problems.push(format!("the job has no `{python}`; set job.python"));
        }
    }

    fn judge_shared_memory(&self, output: &TaskOutput, findings: &mut Findings) {
        let Some(kibibytes) = output.texts("shared_memory").find_map(|text| text.parse::<u64>().ok()) else { return };
        let free = kibibytes * 1024;
        let has_several_ranks = self.config.job.nproc_per_node.is_some_and(|ranks| ranks > 1);
        if free >= MIN_SHARED_MEMORY_BYTES || !has_several_ranks {
            return;
        }
        let finding =
            format!("the job has {} of shared memory, too little for NCCL and its data loaders", ByteSize(free));
        match &self.config.docker {
            Some(docker) if docker.ipc != "host" && docker.shm_size.is_none() => {
                findings.problems.push(format!("{finding}; set docker.shm_size = \"16GB\", or docker.ipc = \"host\""));
            }
            Some(docker) if docker.ipc != "host" => findings.warnings.push(format!("{finding}; raise docker.shm_size")),
            _ => findings.warnings.push(format!("{finding}; make room in /dev/shm")),
        }
    }

    fn judge_shared_folder(&self, output: &TaskOutput, findings: &mut Findings) {
        if output.has("unshared") {
            let folder = self.checkpoints.display();
            findings
                .problems
                .push(format!("the node's {folder} is not the same folder as this machine's; put checkpoints.dir on a shared file system"));
        }
    }

    fn judge_network(&self, output: &TaskOutput, env: &Variables, findings: &mut Findings) {
        if let Some(port) = self.port
            && output.has("port_taken")
        {
            findings
                .problems
                .push(format!("the rendezvous port {port} is taken; end what holds it, or change job.master_port"));
        }
        if let Some(library) = self.infiniband_library {
            // The image and `job.source` may set the library's variables too.
            let mut env = env.clone();
            for (name, value) in output.texts("variable").filter_map(|entry| entry.split_once('=')) {
                env.insert(name.to_owned(), value.to_owned());
            }
            let is_in_docker = self.config.docker.is_some();
            InfinibandCheck { library, env: &env, output, is_in_docker }.run(findings);
        }
        let names: Vec<&str> = output.texts("interfaces").flat_map(str::split_whitespace).collect();
        findings.problems.extend(interfaces::missing(env, &names));
    }
}

/// The script, the tokenizer and the datasets, as far as they exist on this machine.
fn required_paths(config: &Config) -> Vec<PathBuf> {
    let script = config.job.script.iter().map(|script| config.workdir.join(script));
    let tokenizer = config.data.iter().flat_map(|data| &data.tokenizer);
    let tokenizer = tokenizer.map(|path| Tokenizer::locate(path).unwrap_or_else(|_| path.clone()));
    let datasets = config.blend.iter().flat_map(|blend| blend.prefixes()).flat_map(indexed::files_of);
    script.chain(tokenizer).chain(datasets).filter(|path| path.exists()).collect()
}

/// The absolute paths and dataset prefixes in `job.args` and `job.env` that exist on this machine.
fn paths_in_arguments(config: &Config) -> Vec<PathBuf> {
    let values = config.job.args.iter().chain(config.job.env.values());
    values
        .flat_map(|value| value.0.split(['=', ',', '[', ']', '\'', '"', ' ', ':']))
        .filter(|word| word.len() > 1 && word.starts_with('/'))
        .filter_map(|word| [PathBuf::from(word), format!("{word}.idx").into()].into_iter().find(|path| path.exists()))
        .collect()
}

/// Returns a problem if an hf-datasets prewarm would fill a cache that is deleted with its container.
fn unmounted_hf_cache(snapshot: &Snapshot) -> Option<String> {
    let config = &snapshot.config;
    let settings = config.docker.as_ref()?;
    if !config.prewarm.iter().any(|prewarm| prewarm.kind == PrewarmKind::HfDatasets) {
        return None;
    }
    let env = LaunchSpec::new(config, Variables::new()).ok()?.env;
    let (name, cache) =
        ["HF_DATASETS_CACHE", "HF_HOME", "XDG_CACHE_HOME"].into_iter().find_map(|name| env.get_key_value(name))?;
    if BindMount::host_path(&docker::job_mounts(snapshot, settings), &config.workdir.join(cache)).is_some() {
        return None;
    }
    Some(format!(
        "{name} is {cache}, which is not on a mount, so the cache would be deleted with its container; add it to \
         docker.mounts"
    ))
}
