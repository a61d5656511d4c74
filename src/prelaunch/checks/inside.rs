//! What only shows from where the job runs, and as its user: paths, a real write, shared memory, the network and Bridge's version.

use std::path::{Path, PathBuf};
use std::time::Duration;

use bytesize::ByteSize;

use super::{Findings, devices, infiniband};
use crate::config::{BindMount, CommandLine, Config, FrameworkName, HumanDuration, NO_SOURCE, Scalar};
use crate::data::indexed;
use crate::domain::framework::setting;
use crate::progress_sink::ProgressSink;
use crate::runtime::{self, NotStarted, Task, Variables, accelerator, docker};
use crate::store::{Snapshot, Store};
use crate::sys;

/// NCCL and the data loaders each take hundreds of MiB, and Docker's default is 64.
const LEAST_SHARED_MEMORY: u64 = 1 << 30;
const MOST_PATHS: usize = 2000;

/// What a node is to its job, which the snapshot of that one node no longer shows.
#[derive(Clone, Copy)]
pub struct Role {
    /// One that must be free there.
    pub port: Option<u16>,
    has_peers: bool,
}

impl Role {
    /// The user's own rendezvous may join nodes that trainctl does not know of.
    pub fn in_job(config: &Config) -> Self {
        let words: Vec<&str> = config.job.torchrun_args.iter().flat_map(|word| word.0.splitn(2, '=')).collect();
        let joins_others = words.windows(2).any(|pair| pair[0] == "--nnodes" && !["1", "1:1"].contains(&pair[1]));
        Self { port: None, has_peers: config.node_count() > 1 || joins_others }
    }

    pub fn listening_on(self, port: Option<u16>) -> Self {
        Self { port, ..self }
    }
}

/// Returns Bridge's version, if it is installed as a package.
pub fn check(
    store: &Store,
    snapshot: &Snapshot,
    Role { port, has_peers }: Role,
    findings: &mut Findings,
    sink: &dyn ProgressSink,
) -> Option<String> {
    let config = &snapshot.config;
    if let Some((dir, Err(error))) = config.checkpoint_home().map(|dir| (dir, sys::files::create_dir_all(dir))) {
        findings
            .problems
            .push(format!("cannot create checkpoints.dir {}: {error}; choose another folder", dir.display()));
        return None;
    }
    let (needed, named) = paths(config);
    let paths: Vec<&PathBuf> = needed.iter().chain(&named).take(MOST_PATHS).collect();
    let checkpoints = config.checkpoint_home().unwrap_or(Path::new(""));
    // Another host may have a folder of the same name on its own disk.
    let witness = config.checkpoint_home().filter(|_| config.is_remote());
    let witness = witness.and_then(|dir| tempfile::Builder::new().prefix(".trainctl-trial-").tempfile_in(dir).ok());
    let is_bridge = config.job.framework == FrameworkName::MegatronBridge && config.job.script.is_some();
    let library = accelerator::of(config).terms().infiniband_user;
    let library = library.filter(|_| has_peers && !devices::has_none_to_check(config));
    let line = [
        "sh",
        "-c",
        concat!(include_str!("infiniband.sh"), include_str!("inside.sh")),
        "inside.sh",
        &checkpoints.to_string_lossy(),
        if is_bridge { config.job.python() } else { "" },
    ]
    .map(str::to_owned);
    let line = line.into_iter().chain(paths.iter().map(|path| path.display().to_string())).map(Scalar).collect();
    let task = Task::new("the check from inside", line, HumanDuration(Duration::from_secs(300)));
    let env = vec![
        ("TRAINCTL_TRIAL", sys::unique_token()),
        ("TRAINCTL_WITNESS", witness.as_ref().map(|file| file.path().display().to_string()).unwrap_or_default()),
        ("TRAINCTL_HAS_PEERS", library.unwrap_or_default().to_owned()),
        ("TRAINCTL_PORT", port.map(|port| format!("{port:04X}")).unwrap_or_default()),
    ];
    let ran = Task { env, ..task }.run(store, snapshot, sink);
    // An image may have no shell, and its job run all the same.
    let tell = |error: anyhow::Error| {
        let said = format!("{error:#}");
        match said.lines().find(|line| line.ends_with(NO_SOURCE)) {
            Some(line) => findings.problems.push(line.trim().to_owned()),
            None if error.is::<NotStarted>() => findings.problems.push(said),
            None => findings.warnings.push(said),
        }
    };
    let ran = ran.map_err(tell).ok()?;
    let said = |key: &'static str| ran.reports.iter().filter_map(move |report| report[key].as_str());

    let mut unseen: Vec<usize> =
        said("unseen").filter_map(|index| index.parse().ok()).filter(|index| *index < paths.len()).collect();
    unseen.dedup_by_key(|index| paths[*index].parent());
    for index in unseen {
        let fix = if config.docker.is_some() {
            "add it, or where its link leads, to docker.mounts, and check docker.user"
        } else {
            "check its permissions"
        };
        let finding = format!("the job cannot read {}; {fix}", paths[index].display());
        if index < needed.len() { &mut findings.problems } else { &mut findings.warnings }.push(finding);
    }
    findings.problems.extend(said("unwritable").map(|why| {
        let user = if config.docker.is_some() { "; docker.user = \"self\" runs it as you" } else { "" };
        format!(
            "the job cannot write to {}: {why}. Check its owner, its mount and its room{user}",
            checkpoints.display()
        )
    }));
    // Otherwise the check of the job's program has found it.
    let sources_first =
        CommandLine::of(config).is_ok_and(|launch| launch.argv.first().is_some_and(|it| it != config.job.python()));
    findings.problems.extend(
        said("no_python")
            .filter(|_| config.docker.is_some() || config.is_remote() || sources_first)
            .map(|_| format!("the job has no `{}`; set job.python", config.job.python())),
    );
    let shared =
        said("shared_memory").find_map(|kibibytes| kibibytes.parse::<u64>().ok()).map(|kibibytes| kibibytes * 1024);
    if let Some(free) = shared.filter(|free| *free < LEAST_SHARED_MEMORY && config.job.nproc_per_node > Some(1)) {
        let is_dockers = config.docker.as_ref().is_some_and(|docker| docker.ipc != "host");
        let finding =
            format!("the job has {} of shared memory, too little for NCCL and its data loaders", ByteSize(free));
        match config.docker.as_ref().filter(|docker| is_dockers && docker.shm_size.is_none()) {
            Some(_) => {
                findings.problems.push(format!("{finding}; set docker.shm_size = \"16GB\", or docker.ipc = \"host\""))
            }
            None if is_dockers => findings.warnings.push(format!("{finding}; raise docker.shm_size")),
            None => findings.warnings.push(format!("{finding}; make room in /dev/shm")),
        }
    }
    findings.problems.extend(passing_hf_cache(snapshot));
    findings.problems.extend(said("unshared").map(|_| {
        format!("its {} is not this machine's; put checkpoints.dir on a shared file system", checkpoints.display())
    }));
    findings.problems.extend(
        said("port_taken").zip(port).map(|(_, port)| {
            format!("the rendezvous port {port} is taken; end what holds it, or change job.master_port")
        }),
    );
    let env = variables(config);
    if let Some(library) = library {
        // The image and job.source may set these too.
        let set_there = said("variable").filter_map(|variable| variable.split_once('='));
        let env = &env.clone().into_iter().chain(set_there.map(|(name, value)| (name.into(), value.into()))).collect();
        infiniband::Node { library, env, reports: &ran.reports, is_in_docker: config.docker.is_some() }.check(findings);
    }
    findings.problems.extend(super::interfaces::missing(
        &env,
        &said("interfaces").flat_map(str::split_whitespace).collect::<Vec<_>>(),
    ));
    let version = said("bridge").find(|version| !version.is_empty())?;
    judge_bridge(config, &env, version, findings);
    Some(version.to_owned())
}

/// The job's, as far as they are known from outside.
pub fn variables(config: &Config) -> Variables {
    let is_inherited = config.docker.is_none() && !config.is_remote();
    let own = || std::env::vars_os().filter_map(|(name, value)| name.into_string().ok().zip(value.into_string().ok()));
    let mut env: Variables = own().filter(|_| is_inherited).collect();
    env.extend(runtime::cluster(config).map(|cluster| cluster.variables(config)).unwrap_or_default());
    env.extend(CommandLine::of(config).map(|launch| launch.env).unwrap_or_default());
    env.extend(own().filter(|(name, _)| config.job.pass_env.contains(name)));
    env
}

/// What the job cannot do without, and what its arguments name on this host.
fn paths(config: &Config) -> (Vec<PathBuf>, Vec<PathBuf>) {
    let data = config.blend.iter().flat_map(|blend| blend.prefixes()).flat_map(indexed::files_of);
    let tokenizer = config
        .data
        .iter()
        .flat_map(|data| &data.tokenizer)
        .map(|path| crate::data::Tokenizer::locate(path).unwrap_or_else(|_| path.clone()));
    let script = config.job.script.iter().map(|script| config.workdir.join(script));
    let needed = script.chain(tokenizer).chain(data).filter(|path| path.exists());

    let words = config.job.args.iter().chain(config.job.env.values());
    let named = words
        .flat_map(|word| word.0.split(['=', ',', '[', ']', '\'', '"', ' ', ':']))
        .filter(|word| word.len() > 1 && word.starts_with('/'));
    let on_this_host =
        |word: &str| [PathBuf::from(word), format!("{word}.idx").into()].into_iter().find(|path| path.exists());
    (needed.collect(), named.filter(|_| config.docker.is_some()).filter_map(on_this_host).collect())
}

fn passing_hf_cache(snapshot: &Snapshot) -> Option<String> {
    let config = &snapshot.config;
    let docker = config
        .docker
        .as_ref()
        .filter(|_| config.prewarm.iter().any(|prewarm| prewarm.kind == crate::config::PrewarmKind::HfDatasets))?;
    let env = runtime::LaunchSpec::new(config, runtime::Variables::new()).ok()?.env;
    let (name, place) =
        ["HF_DATASETS_CACHE", "HF_HOME", "XDG_CACHE_HOME"].into_iter().find_map(|name| env.get_key_value(name))?;
    let is_mounted = BindMount::host_path(&docker::mounts(snapshot, docker), &config.workdir.join(place)).is_some();
    (!is_mounted).then(|| {
        format!(
            "{name} is {place}, which is on no mount, so the cache would go with its container; add it to docker.mounts"
        )
    })
}

fn judge_bridge(config: &Config, env: &Variables, version: &str, findings: &mut Findings) {
    let numbers: Vec<u32> = version
        .split(|character: char| !character.is_ascii_digit())
        .map_while(|part| part.parse().ok())
        .take(3)
        .collect();
    if numbers.as_slice() < [0, 8].as_slice() && config.mentions("train.exit_signal=SIG") && !config.job.probe {
        let number = config.stop.signal.number();
        findings
            .problems
            .push(format!("Megatron-Bridge {version} cannot take a signal's name; pass train.exit_signal={number}"));
    }
    let has_fsdp = setting(config, "use_megatron_fsdp").is_some_and(|value| value.eq_ignore_ascii_case("true"));
    let has_one_queue = env.get("CUDA_DEVICE_MAX_CONNECTIONS").is_some_and(|count| count == "1");
    if numbers.as_slice() >= [0, 5, 1].as_slice() && has_fsdp && has_one_queue {
        findings.problems.push(format!(
            "Megatron-Bridge {version} refuses FSDP with CUDA_DEVICE_MAX_CONNECTIONS=1; unset it, or raise it"
        ));
    }
    if numbers.as_slice() <= [0, 5, 1].as_slice() && !config.job.probe {
        findings.warnings.push(format!(
            "Megatron-Bridge {version} never installs its stop handler, so a stop waits for the next checkpoint; turn job.probe on"
        ));
    }
}
