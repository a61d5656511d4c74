//! One batch job for each attempt, by Slurm's own commands. It is known by its name, so no id can get lost.

use std::io::{Seek, Write};
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};

use super::scheduled::{Cluster, JobState, Scheduler};
use super::{Placement, Variables};
use crate::config::{self, Accelerator, Config};
use crate::domain::run::LaunchError;
use crate::shim::{log, protocol};
use crate::store::Snapshot;
use crate::sys::{child, raw, text_file};
use crate::text;

/// What sbatch and srun themselves print.
const OUTPUT: &str = "slurm.log";
const ANSWERS_WITHIN: Duration = Duration::from_secs(120);
const NO_ANSWER: [&str; 4] =
    ["Unable to contact slurm controller", "Socket timed out", "has not answered", "Zero Bytes were transmitted"];
const OVER: [&str; 10] = [
    "BOOT_FAIL",
    "CANCELLED",
    "COMPLETED",
    "DEADLINE",
    "FAILED",
    "NODE_FAIL",
    "OUT_OF_MEMORY",
    "PREEMPTED",
    "REVOKED",
    "TIMEOUT",
];
const WAITING: [&str; 6] = ["PENDING", "REQUEUED", "REQUEUE_HOLD", "REQUEUE_FED", "RESV_DEL_HOLD", "SPECIAL_EXIT"];

/// Parts of the reasons for waiting that no other job's end takes away.
const LASTING_REASONS: &str = "held jobhold never invalid deleted notallowed badconstraints partitionconfig \
    partitiontimelimit partitionnodelimit perjob pernode qosmin maxmemperlimit";
/// Each of these, left in a login shell, would lose the job or keep its nodes apart.
const STRAY_VARIABLES: [&str; 4] = ["SBATCH_CLUSTERS", "SBATCH_WAIT", "SBATCH_ARRAY_INX", "MASTER_ADDR"];

pub struct Batch {
    first: Placement,
    settings: config::SlurmConfig,
}

impl Batch {
    pub fn new(first: Placement, settings: config::SlurmConfig) -> Self {
        Self { first, settings }
    }

    fn by_name(&self) -> String {
        format!("--name={}", self.first.name())
    }

    /// srun is an orphan too: on a SIGTERM it would have the tasks killed at once.
    fn script(&self) -> String {
        let folder = self.first.folder();
        let path = |path: &Path| path.display().to_string();
        let task = [
            path(&folder.file(protocol::PROGRAM)),
            "slurm-task".to_owned(),
            path(folder.path()),
            self.first.attempt_id.clone(),
        ];
        let srun = text::line_to_execute(srun_line(&self.settings).iter().chain(&task));
        format!("#!/bin/sh\ntrap '' TERM\nstatus=$( ({srun} >&2; echo $?) & )\nexit \"${{status:-1}}\"\n")
    }

    fn last_words(&self) -> String {
        let (file, mut last) = (self.first.folder().file(OUTPUT), Vec::new());
        let from = std::fs::metadata(&file).map_or(0, |file| file.len().saturating_sub(1000));
        match log::read_lines(&file, from, true, |line| last.push(line.to_owned())) {
            Ok(_) => last.join("; "),
            Err(_) => "it wrote no output; check that the nodes see the run's folder at the same path".to_owned(),
        }
    }
}

impl Scheduler for Batch {
    fn submit(&self, env: Variables) -> Result<(), LaunchError> {
        let mut sbatch = sbatch(&self.first.snapshot.config, &self.settings);
        // A percent sign would be a pattern.
        let output = self.first.folder().file(OUTPUT).display().to_string().replace('%', "%%");
        sbatch.args([
            format!("--job-name={}", self.first.name()),
            format!("--output={output}"),
            "--open-mode=append".to_owned(),
        ]);
        let is_away = |message: &str| NO_ANSWER.iter().any(|sign| message.contains(sign));
        let submitted = run(sbatch.envs(env), &self.script()).map_err(|error| format!("{error:#}"));
        submitted.map(drop).map_err(|message| LaunchError::of_a_runtime(is_away(&message), message))
    }

    fn state(&self) -> Result<JobState> {
        let said = run(
            command("squeue").args(["--all", "--noheader", "--states=all", "--format=%T %r", &self.by_name()]),
            "",
        )?;
        let mut words = said.lines().next().unwrap_or_default().splitn(2, ' ');
        let (state, reason) = (words.next().filter(|state| !state.is_empty()), words.next().unwrap_or_default().trim());
        let is_for_good = LASTING_REASONS.split(' ').any(|sign| reason.to_lowercase().contains(sign));
        Ok(match state {
            None => JobState::Unknown,
            Some("SUSPENDED" | "STOPPED") => JobState::Suspended,
            Some(state) if WAITING.contains(&state) && is_for_good => JobState::Held(format!(
                "Slurm will not start the job by itself ({reason}); use `scontrol release`, or correct [slurm] and `trainctl restart`"
            )),
            Some(state) if WAITING.contains(&state) => JobState::Waiting,
            Some(state) if OVER.contains(&state) => JobState::Over {
                is_cancelled: state == "CANCELLED",
                how: format!("Slurm ended it as {state}: {}", self.last_words()),
            },
            Some(_) => JobState::Active,
        })
    }

    fn cancel(&self) -> Result<()> {
        run(command("scancel").args(["--quiet", &self.by_name()]), "").map(drop)
    }

    fn patience(&self) -> Duration {
        Duration::from_secs(15)
    }

    fn has_helpers(&self) -> bool {
        false
    }
}

impl Cluster for config::SlurmConfig {
    fn job(&self, first: Placement) -> Box<dyn Scheduler> {
        Box::new(Batch::new(first, self.clone()))
    }

    /// Has Slurm judge the request, and submits nothing.
    fn check(&self, snapshot: &Snapshot) -> Result<()> {
        let tried = run(sbatch(&snapshot.config, self).arg("--test-only"), "#!/bin/sh\n");
        tried.map(drop).map_err(|error| anyhow!("{error:#}; correct [slurm]"))
    }

    /// With this setting Slurm signals every process in the job's cgroup, and so gets past the tether.
    fn warning(&self) -> Option<String> {
        let main = std::env::var_os("SLURM_CONF").unwrap_or_else(|| "/etc/slurm/slurm.conf".into());
        let file = Path::new(&main).with_file_name("cgroup.conf");
        let is_on =
            |line: &str| line.replace([' ', '\t'], "").to_lowercase().starts_with("signalchildrenprocesses=yes");
        text_file::read(&file).ok()?.lines().any(is_on).then(|| {
            format!(
                "{} has SignalChildrenProcesses=yes, so Slurm's signals end the job unsaved; \
                 set slurm.save_before = \"0s\", and stop it in time with stop.after",
                file.display()
            )
        })
    }

    fn describe(&self, config: &Config, argv: &[String], env: Variables) -> String {
        let variables: Vec<String> = env.iter().map(|(name, value)| format!("{name}={value}")).collect();
        let task = text::shell_line(srun_line(self).iter().chain(argv));
        let (variables, options) = (text::shell_line(&variables), text::shell_line(&sbatch_options(config, self)));
        format!("env {variables} \\\n  sbatch {options} \\\n  --wrap {}", text::shell_word(&task))
    }

    fn has_a_queue(&self) -> bool {
        true
    }

    fn minds(&self, _: Accelerator) -> bool {
        true
    }
}

fn sbatch(config: &Config, settings: &config::SlurmConfig) -> Command {
    let mut sbatch = command("sbatch");
    sbatch.args(sbatch_options(config, settings));
    sbatch
}

fn sbatch_options(config: &Config, settings: &config::SlurmConfig) -> Vec<String> {
    let ours = [
        format!("--nodes={}", settings.nodes),
        "--ntasks-per-node=1".to_owned(),
        format!("--chdir={}", config.workdir.display()),
        "--export=ALL".to_owned(),
    ];
    let warning = Some(settings.save_before.0.as_secs()).filter(|seconds| *seconds > 0);
    let chosen = [
        warning.map(|seconds| format!("--signal=TERM@{seconds}")),
        settings.partition.as_ref().map(|partition| format!("--partition={partition}")),
        settings.time.map(|time| format!("--time={}", time.0.as_secs().div_ceil(60))),
    ];
    ours.into_iter()
        .chain(chosen.into_iter().flatten())
        .chain(settings.sbatch_args.iter().map(|word| word.0.clone()))
        .collect()
}

/// One task on each node has all that the job has there, and outlives the other nodes' for as long as it saves.
fn srun_line(settings: &config::SlurmConfig) -> Vec<String> {
    let ours = ["srun", "--whole", "--cpu-bind=none", "--kill-on-bad-exit=0", "--wait=0"].map(str::to_owned);
    ours.into_iter().chain(settings.srun_args.iter().map(|word| word.0.clone())).collect()
}

/// A user's defaults for these commands, or an allocation that trainctl is run in, would change what they do.
fn command(program: &str) -> Command {
    let mut command = Command::new(program);
    let is_in_the_way = |name: &str| {
        ["SQUEUE_", "SCANCEL_", "SLURM_"].iter().any(|start| name.starts_with(start))
            && !["SLURM_CONF", "SLURM_CLUSTERS", "SLURM_JWT"].iter().any(|start| name.starts_with(start))
            || STRAY_VARIABLES.contains(&name)
    };
    std::env::vars_os()
        .filter(|(name, _)| name.to_str().is_some_and(is_in_the_way))
        .for_each(|(name, _)| _ = command.env_remove(name));
    command
}

fn run(command: &mut Command, input: &str) -> Result<String> {
    let program = command.get_program().display().to_string();
    let (mut stdin, stdout, stderr) = (tempfile::tempfile()?, tempfile::tempfile()?, tempfile::tempfile()?);
    stdin.write_all(input.as_bytes()).and_then(|()| stdin.rewind())?;
    raw::start_clean(command).stdin(stdin).stdout(stdout.try_clone()?).stderr(stderr.try_clone()?);
    let child =
        command.spawn().with_context(|| format!("cannot run {program}; use a login node that has Slurm's commands"))?;
    let status = child::wait_within(child, ANSWERS_WITHIN)?
        .ok_or_else(|| anyhow!("{program} has not answered; check the controller"))?;
    if !status.success() {
        bail!("{program} fails: {}", child::said_in(stderr)?.lines().collect::<Vec<_>>().join("; "));
    }
    Ok(child::said_in(stdout)?)
}
