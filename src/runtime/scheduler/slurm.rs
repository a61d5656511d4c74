//! Runs each attempt as one Slurm batch job, by calling `sbatch`, `squeue` and `scancel`.
//!
//! The job is always addressed by its unique name, so it can be found even if sbatch's answer with its id was lost.

use std::io::{Seek, Write};
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};

use super::{Cluster, ClusterJob, JobState};
use crate::config::{Accelerator, Config, SlurmConfig};
use crate::domain::run::LaunchError;
use crate::runtime::placement::Placement;
use crate::runtime::variables::{self, Variables};
use crate::shim::{log, protocol};
use crate::store::Snapshot;
use crate::sys::{child, raw, text_file};
use crate::text;

/// The file in the first node's folder that gets what the batch script and srun themselves print.
const OUTPUT_FILE: &str = "slurm.log";
/// How much of the end of that file is quoted when a job has ended.
const OUTPUT_TAIL_BYTES: u64 = 1000;
const COMMAND_TIMEOUT: Duration = Duration::from_secs(120);

/// Parts of the error messages that mean that the controller did not answer, as opposed to refusing the job.
const UNREACHABLE_MESSAGES: [&str; 4] =
    ["Unable to contact slurm controller", "Socket timed out", "has not answered", "Zero Bytes were transmitted"];
const ENDED_STATES: [&str; 10] = [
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
const QUEUED_STATES: [&str; 6] =
    ["PENDING", "REQUEUED", "REQUEUE_HOLD", "REQUEUE_FED", "RESV_DEL_HOLD", "SPECIAL_EXIT"];
/// Parts, in lower case, of those reasons for being queued that do not go away when other jobs end.
const PERMANENT_REASONS: [&str; 14] = [
    "held",
    "jobhold",
    "never",
    "invalid",
    "deleted",
    "notallowed",
    "badconstraints",
    "partitionconfig",
    "partitiontimelimit",
    "partitionnodelimit",
    "perjob",
    "pernode",
    "qosmin",
    "maxmemperlimit",
];

/// Variables that are removed from the environment of Slurm's commands. If one were left over in a login shell,
/// trainctl would lose track of the job, or the job's nodes would not find each other.
const REMOVED_VARIABLES: [&str; 4] = ["SBATCH_CLUSTERS", "SBATCH_WAIT", "SBATCH_ARRAY_INX", "MASTER_ADDR"];
/// So are those with these prefixes: the user's defaults, and the variables of an allocation that trainctl runs in.
const REMOVED_PREFIXES: [&str; 3] = ["SQUEUE_", "SCANCEL_", "SLURM_"];
/// The exceptions, which the commands need to reach the controller.
const KEPT_PREFIXES: [&str; 3] = ["SLURM_CONF", "SLURM_CLUSTERS", "SLURM_JWT"];

struct BatchJob {
    first_node: Placement,
    settings: SlurmConfig,
}

impl BatchJob {
    /// The option that selects this job in `squeue` and `scancel`.
    fn name_option(&self) -> String {
        format!("--name={}", self.first_node.job_name())
    }

    /// The batch script, which has srun start the scheduler proxy on each node.
    ///
    /// Slurm sends SIGTERM to the script's descendants, and srun would answer that by killing its tasks at once. So the
    /// script ignores the signal, and starts srun as an orphan whose exit status comes back through a pipe.
    fn script(&self) -> String {
        let folder = self.first_node.folder();
        let task = [
            folder.file(protocol::PROGRAM).display().to_string(),
            "slurm-task".to_owned(),
            folder.path().display().to_string(),
            self.first_node.attempt_id.clone(),
        ];
        let srun = text::shell_line_exact(srun_command_line(&self.settings).iter().chain(&task));
        format!("#!/bin/sh\ntrap '' TERM\nstatus=$( ({srun} >&2; echo $?) & )\nexit \"${{status:-1}}\"\n")
    }

    /// The end of Slurm's output for the job, on one line.
    fn output_tail(&self) -> String {
        let file = self.first_node.folder().file(OUTPUT_FILE);
        let offset = std::fs::metadata(&file).map_or(0, |file| file.len().saturating_sub(OUTPUT_TAIL_BYTES));
        let mut lines = Vec::new();
        match log::read_lines(&file, offset, true, |line| lines.push(line.to_owned())) {
            Ok(_) => lines.join("; "),
            Err(_) => "it wrote no output; check that the nodes see the run's folder at the same path".to_owned(),
        }
    }
}

impl ClusterJob for BatchJob {
    fn submit(&self, env: Variables) -> Result<(), LaunchError> {
        let mut sbatch = sbatch(&self.first_node.snapshot.config, &self.settings);
        // sbatch would read a single percent sign as the start of a file name pattern.
        let output = self.first_node.folder().file(OUTPUT_FILE).display().to_string().replace('%', "%%");
        sbatch.args([
            format!("--job-name={}", self.first_node.job_name()),
            format!("--output={output}"),
            "--open-mode=append".to_owned(),
        ]);
        let Err(error) = run(sbatch.envs(env), &self.script()) else { return Ok(()) };
        let message = format!("{error:#}");
        let is_unreachable = UNREACHABLE_MESSAGES.iter().any(|part| message.contains(part));
        Err(LaunchError::from_runtime(is_unreachable, message))
    }

    fn state(&self) -> Result<JobState> {
        let mut squeue = slurm_command("squeue");
        squeue.args(["--all", "--noheader", "--states=all", "--format=%T %r", &self.name_option()]);
        let output = run(&mut squeue, "")?;
        let line = output.lines().next().unwrap_or_default();
        let (state, reason) = line.split_once(' ').unwrap_or((line, ""));
        Ok(match state {
            "" => JobState::Unknown,
            "SUSPENDED" | "STOPPED" => JobState::Suspended,
            _ if QUEUED_STATES.contains(&state) => queued_state(reason.trim()),
            _ if ENDED_STATES.contains(&state) => JobState::Ended {
                is_cancelled: state == "CANCELLED",
                reason: format!("Slurm ended it as {state}: {}", self.output_tail()),
            },
            _ => JobState::Active,
        })
    }

    fn cancel(&self) -> Result<()> {
        run(slurm_command("scancel").args(["--quiet", &self.name_option()]), "")?;
        Ok(())
    }

    fn start_wait(&self) -> Duration {
        Duration::from_secs(15)
    }

    fn has_outside_workers(&self) -> bool {
        false
    }
}

/// The state of a job that is in the queue for `reason`.
fn queued_state(reason: &str) -> JobState {
    if !PERMANENT_REASONS.iter().any(|part| reason.to_lowercase().contains(part)) {
        return JobState::Waiting;
    }
    JobState::Held(format!(
        "Slurm will not start the job by itself ({reason}); use `scontrol release`, or correct [slurm] and \
         `trainctl restart`"
    ))
}

impl Cluster for SlurmConfig {
    fn job(&self, first_node: Placement) -> Box<dyn ClusterJob> {
        Box::new(BatchJob { first_node, settings: self.clone() })
    }

    /// Has Slurm validate the request without submitting it.
    fn check(&self, snapshot: &Snapshot) -> Result<()> {
        match run(sbatch(&snapshot.config, self).arg("--test-only"), "#!/bin/sh\n") {
            Ok(_) => Ok(()),
            Err(error) => bail!("{error:#}; correct [slurm]"),
        }
    }

    /// Warns of `SignalChildrenProcesses=yes`, with which Slurm signals every process in the job's cgroup. The
    /// scheduler proxy then cannot shield the ranks from SIGTERM.
    fn warning(&self) -> Option<String> {
        let slurm_conf = std::env::var_os("SLURM_CONF").unwrap_or_else(|| "/etc/slurm/slurm.conf".into());
        let file = Path::new(&slurm_conf).with_file_name("cgroup.conf");
        let turns_it_on =
            |line: &str| line.replace([' ', '\t'], "").to_lowercase().starts_with("signalchildrenprocesses=yes");
        if !text_file::read(&file).ok()?.lines().any(turns_it_on) {
            return None;
        }
        Some(format!(
            "{} has SignalChildrenProcesses=yes, so Slurm's signals end the job unsaved; \
             set slurm.save_before = \"0s\", and stop it in time with stop.after",
            file.display()
        ))
    }

    fn describe(&self, config: &Config, argv: &[String], env: Variables) -> String {
        let variables = text::shell_line(&variables::to_entries(&env));
        let options = text::shell_line(&sbatch_options(config, self));
        let task = text::shell_line(srun_command_line(self).iter().chain(argv));
        format!("env {variables} \\\n  sbatch {options} \\\n  --wrap {}", text::shell_word(&task))
    }

    fn has_queue(&self) -> bool {
        true
    }

    fn manages(&self, _: Accelerator) -> bool {
        true
    }
}

fn sbatch(config: &Config, settings: &SlurmConfig) -> Command {
    let mut sbatch = slurm_command("sbatch");
    sbatch.args(sbatch_options(config, settings));
    sbatch
}

fn sbatch_options(config: &Config, settings: &SlurmConfig) -> Vec<String> {
    let mut options = vec![
        format!("--nodes={}", settings.nodes),
        "--ntasks-per-node=1".to_owned(),
        format!("--chdir={}", config.workdir.display()),
        "--export=ALL".to_owned(),
    ];
    let save_before = settings.save_before.0.as_secs();
    if save_before > 0 {
        options.push(format!("--signal=TERM@{save_before}"));
    }
    if let Some(partition) = &settings.partition {
        options.push(format!("--partition={partition}"));
    }
    if let Some(time) = settings.time {
        options.push(format!("--time={}", time.0.as_secs().div_ceil(60)));
    }
    options.extend(settings.sbatch_args.iter().map(|word| word.0.clone()));
    options
}

/// srun and its options. The one task on each node gets all of the job's resources there. It is not killed when another
/// node's task ends, since it may still be saving.
fn srun_command_line(settings: &SlurmConfig) -> Vec<String> {
    let fixed = ["srun", "--whole", "--cpu-bind=none", "--kill-on-bad-exit=0", "--wait=0"].map(str::to_owned);
    fixed.into_iter().chain(settings.srun_args.iter().map(|word| word.0.clone())).collect()
}

/// One of Slurm's commands, without the inherited variables that would change what it does.
fn slurm_command(program: &str) -> Command {
    let mut command = Command::new(program);
    for (name, _) in std::env::vars_os() {
        if name.to_str().is_some_and(must_be_removed) {
            command.env_remove(name);
        }
    }
    command
}

fn must_be_removed(variable: &str) -> bool {
    let has_prefix = |prefixes: &[&str]| prefixes.iter().any(|prefix| variable.starts_with(prefix));
    REMOVED_VARIABLES.contains(&variable) || (has_prefix(&REMOVED_PREFIXES) && !has_prefix(&KEPT_PREFIXES))
}

/// Runs `command` with `input` on its standard input, and returns its standard output.
fn run(command: &mut Command, input: &str) -> Result<String> {
    let program = command.get_program().display().to_string();
    let mut stdin = tempfile::tempfile()?;
    let stdout = tempfile::tempfile()?;
    let stderr = tempfile::tempfile()?;
    stdin.write_all(input.as_bytes())?;
    stdin.rewind()?;
    raw::start_clean(command).stdin(stdin).stdout(stdout.try_clone()?).stderr(stderr.try_clone()?);
    let child =
        command.spawn().with_context(|| format!("cannot run {program}; use a login node that has Slurm's commands"))?;
    let status = child::wait_with_timeout(child, COMMAND_TIMEOUT)?
        .ok_or_else(|| anyhow!("{program} has not answered; check the controller"))?;
    if !status.success() {
        bail!("{program} fails: {}", child::read_output(stderr)?.lines().collect::<Vec<_>>().join("; "));
    }
    Ok(child::read_output(stdout)?)
}
