//! Tests with unmodified Megatron-Bridge and Megatron-LM under real torchrun, on the CPU.

mod at_step;
mod bridge_0_2;
mod burn_in;
mod checkpoints;
mod cluster;
mod collectives;
mod data;
mod docs;
mod export;
mod installs;
mod loggers;
mod mixing;
mod monitoring;
mod mounts;
mod planning;
mod provenance;
mod recipes;
mod recovery;
mod several_runs;
mod steering;
mod torchtitan;

use std::collections::BTreeMap;
use std::fs;
use std::process::Command;
use std::sync::OnceLock;

use nix::sys::signal::Signal;
use toml::toml;

use crate::harness::Runtime::{Docker, Process};
use crate::harness::*;

on_each_runtime!(
    slow_the_same_job_signalled_at_torchrun_loses_its_checkpoint,
    slow_bridge_0_5_1_is_armed_by_the_probe,
    slow_adoption_while_starting_training_and_stopping,
    slow_attach_as_non_root,
    the_demo,
    slow_through_a_bash_wrapper,
    slow_by_docker_stop_or_sigterm_to_the_shim,
    slow_as_non_root,
    slow_through_attach,
    slow_on_bridge_0_5_1,
    slow_attach_to_bridge_0_5_1,
    slow_a_job_that_ends_with_no_supervisor,
    slow_starts_at_once_from_two_folders,
    slow_a_stale_active_file_and_reused_pids,
    slow_a_stop_in_set_up_just_ends_the_job,
    slow_megatron_lm,
);

const STEPS: u64 = 40;
const LONG_SAVE: &str = "35";

type Losses = BTreeMap<u64, String>;

fn python() -> String {
    format!("{}/bin/python", python_env())
}

/// Creates a Bridge project. Its job is slow enough to be stopped half-way, and saves only when it is stopped or
/// finishes.
fn bridge(runtime: Runtime, folder: &str) -> Project {
    with_bridge(Project::empty(runtime, folder))
}

fn with_bridge(project: Project) -> Project {
    static DATA: OnceLock<Vec<(String, Vec<u8>)>> = OnceLock::new();
    let runtime = project.runtime;
    project.copy_in("tests/rig");
    let data = DATA.get_or_init(|| {
        assert!(project.shell(python()).args(["bridge_job.py", ".", "--make-data"]).output().unwrap().status.success());
        let files = fs::read_dir(project.dir.join("data")).unwrap().flatten();
        files.map(|file| (format!("data/{}", file.file_name().display()), fs::read(file.path()).unwrap())).collect()
    });
    data.iter().for_each(|(name, bytes)| project.write(name, bytes));
    project.configure(toml! {
        name = "bridge"
        [job]
        framework = "megatron-bridge"
        script = "bridge_job.py"
        python = (python())
        nproc_per_node = (2 / runtime.nodes())
        args = [
            ".", "checkpoint.save={{checkpoints.dir}}", "checkpoint.load={{checkpoints.dir}}",
            "train.exit_signal_handler=true", "train.exit_signal=2", "checkpoint.save_interval=1000", (format!("train.train_iters={STEPS}")),
        ]
        // torchrun defaults to one thread only when a node has several ranks, and the thread count affects the losses.
        env = { STEP_SLEEP = "0.5", USER = "job", OMP_NUM_THREADS = "1" }
        [checkpoints]
        dir = "ckpt"
    });
    if matches!(runtime, Docker | Runtime::Hosts) {
        project.configure(toml! { [docker] mounts = ["/usr:ro", (format!("{}:ro", python_env()))] });
    }
    project
}

fn with_env(project: Project, name: &str, value: &str) -> Project {
    project.configure(format!("job.env.{name} = '{value}'").parse().unwrap());
    project
}

fn slow_saving(project: Project) -> Project {
    with_env(project, "SAVE_SLEEP", LONG_SAVE)
}

fn old_bridge(project: Project) -> Project {
    with_env(project, "PYTHONPATH", &format!("{}/old-bridge", python_env()))
}

fn losses(log: &str) -> Losses {
    let line = regex::Regex::new(r"iteration +(\d+)/ *\d+ \| consumed.*?lm loss: (\S+)").unwrap();
    line.captures_iter(log).map(|found| (found[1].parse().unwrap(), found[2].to_owned())).collect()
}

/// Returns the bash command line with which a user would launch the job without trainctl. It saves to `ckpt` by
/// default.
fn by_hand(variables: &str, overrides: &str) -> String {
    let torchrun = format!("{}/bin/torchrun --standalone --local-addr=127.0.0.1 --nproc-per-node=2", python_env());
    format!(
        "export USER=job {variables}; exec {torchrun} bridge_job.py . train.train_iters={STEPS} checkpoint.save_interval=1000 {overrides}"
    )
}

/// Runs the job without trainctl, and returns its losses for comparison.
fn losses_by_hand(variables: &str) -> Losses {
    let project = bridge(Process, "run");
    let mut job = ExternalJob::launch(&project, &by_hand(variables, ""), "", &[]);
    let losses = losses(&job.script.take().unwrap().finish().exits(0).stdout);
    assert_eq!(losses.len() as u64, STEPS);
    losses
}

fn uninterrupted(is_old: bool) -> &'static Losses {
    static LOSSES: [OnceLock<Losses>; 2] = [OnceLock::new(), OnceLock::new()];
    let path = if is_old { format!("PYTHONPATH={}/old-bridge", python_env()) } else { String::new() };
    LOSSES[usize::from(is_old)].get_or_init(|| losses_by_hand(&path))
}

/// Stops the job, and checks that no step was lost and nothing was left running.
fn stop(project: &Project, at_least_seconds: f64) -> u64 {
    let before = project.status()["step"].as_u64().unwrap();
    let receipt = project.ok("graceful-stop --json").json();
    let step = saved_step(project, &receipt);
    assert!(
        (before..STEPS).contains(&step)
            && receipt["steps_lost"] == 0
            && receipt["seconds"].as_f64() >= Some(at_least_seconds),
        "{receipt}"
    );
    step
}

fn resume_to_the_same_losses(project: &Project, step: u64, is_old: bool) {
    project
        .ok("start --foreground --set job.env.SAVE_SLEEP=0 --set job.env.STEP_SLEEP=0")
        .says(&format!("finished at step {STEPS}"));
    assert_same_losses(project, step, is_old);
}

fn assert_same_losses(project: &Project, resumed_at: u64, is_old: bool) {
    assert_eq!(losses(&project.ok("logs --attempt 2").stdout).keys().next(), Some(&(resumed_at + 1)));
    assert_eq!(&losses(&project.ok("logs").stdout), uninterrupted(is_old));
    project.assert_nothing_left();
}

fn stop_and_resume(project: &Project, save_seconds: f64, is_old: bool) {
    project.start_training();
    let step = stop(project, save_seconds);
    // Rank 0 and each of its DataLoader workers would say this, if signalled.
    assert_eq!(project.ok("logs").stdout.matches("Received signal 2").count(), 1);
    assert_eq!(project.status()["exit_code"], 0);
    project.assert_nothing_left();
    resume_to_the_same_losses(project, step, is_old);
}

fn a_35_second_save_is_waited_for_and_resumed_exactly(runtime: Runtime) {
    stop_and_resume(&slow_saving(bridge(runtime, "训练 run")), 35.0, false);
}

#[test]
fn a_35_second_save_of_processes_is_waited_for() {
    a_35_second_save_is_waited_for_and_resumed_exactly(Process);
}

#[test]
fn slow_a_35_second_save_in_docker_is_waited_for() {
    a_35_second_save_is_waited_for_and_resumed_exactly(Docker);
}

/// Shows the problem that trainctl solves: signalling torchrun loses the checkpoint. In Docker, torchrun is PID 1.
fn slow_the_same_job_signalled_at_torchrun_loses_its_checkpoint(runtime: Runtime) {
    let project = bridge(runtime, "run");
    let mut job = ExternalJob::launch(
        &project,
        &by_hand(&format!("STEP_SLEEP=0.5 SAVE_SLEEP={LONG_SAVE}"), ">log 2>&1"),
        "/workspace",
        &[&python_env()],
    );
    eventually("a step", || (!losses(&project.read("log")).is_empty()).then_some(()));
    match &job.container {
        Some(name) => drop(docker(&["kill", "--signal=INT", name])),
        None => send(job.script.as_ref().unwrap().pid(), Signal::SIGINT),
    }
    eventually("the job's end", || (!job.is_running()).then_some(()));
    let log = project.read("log");
    assert!(
        log.contains("saving checkpoint at iteration")
            && log.contains("forcefully exiting")
            && !log.contains("successfully saved")
    );
    assert!(!project.exists("ckpt/latest_checkpointed_iteration.txt"));
}

fn slow_bridge_0_5_1_is_armed_by_the_probe(runtime: Runtime) {
    stop_and_resume(&old_bridge(bridge(runtime, "run")), 0.0, true);
}

fn slow_on_bridge_0_5_1(runtime: Runtime) {
    stop_and_resume(&slow_saving(old_bridge(bridge(runtime, "run"))), 35.0, true);
}

fn slow_through_a_bash_wrapper(runtime: Runtime) {
    let project = slow_saving(bridge(runtime, "run"));
    project.write("rank.sh", format!("{} -u bridge_job.py \"$@\"; exit $?", python()));
    stop_and_resume(
        project.wrap("set -o pipefail; $TORCHRUN --no-python bash rank.sh \"$@\" 2>&1 | tee copy.log"),
        35.0,
        false,
    );
}

fn slow_as_non_root(runtime: Runtime) {
    stop_and_resume(&slow_saving(bridge(runtime, "run")).owned_by_non_root(), 35.0, false);
}

fn slow_by_docker_stop_or_sigterm_to_the_shim(runtime: Runtime) {
    let project = slow_saving(bridge(runtime, "run"));
    let status = project.start_training();
    match status["container"].as_str() {
        Some(name) => drop(docker(&["stop", name])),
        None => send(parent_of(parent_of(rank_pids(&status)[0])), Signal::SIGTERM),
    }
    let step = saved_step(&project, &project.until_event("ended", 1)["end"]["receipt"]);
    project.ok("wait");
    assert_same_losses(&project, step, false);
}

fn attach_stop_and_start(project: &Project, save_seconds: &str) {
    let redirect = if project.runtime == Process { ">train.log 2>&1" } else { "" };
    let line = by_hand(&format!("STEP_SLEEP=0.5 SAVE_SLEEP={save_seconds}"), redirect);
    let mut job = ExternalJob::launch(project, &line, "/workspace", &[&python_env()]);
    eventually("torchrun", || (project.run("attach").code == Some(0)).then_some(()));
    project.until_step(3);
    let step = stop(project, save_seconds.parse().unwrap());
    eventually("their job's end", || (!job.is_running()).then_some(()));
    resume_to_the_same_losses(project, step, false);
}

fn slow_attach_as_non_root(runtime: Runtime) {
    attach_stop_and_start(&bridge(runtime, "run").owned_by_non_root(), "0");
}

fn slow_through_attach(runtime: Runtime) {
    attach_stop_and_start(&bridge(runtime, "run"), LONG_SAVE);
}

/// Bridge 0.5.1 installs no signal handler, and an attached job has no probe to add one, so the signal would kill it.
fn slow_attach_to_bridge_0_5_1(runtime: Runtime) {
    let project = old_bridge(bridge(runtime, "run"));
    let line = by_hand(
        &format!("STEP_SLEEP=0.5 PYTHONPATH={}/old-bridge", python_env()),
        "checkpoint.save_interval=10 >train.log 2>&1",
    );
    let _job = ExternalJob::launch(
        &project,
        &line.replace("checkpoint.save_interval=1000", ""),
        "/workspace",
        &[&python_env()],
    );
    eventually("a step", || (!losses(&project.read("train.log")).is_empty()).then_some(()));
    project.ok("attach");
    assert!(project.until_event("no_handler", 1)["why"].as_str().unwrap().contains("0.5.1"));
    let receipt = project.ok("graceful-stop --json").json();
    let step = saved_step(&project, &receipt);
    assert_eq!(
        (step % 10, receipt["steps_lost"].as_u64()),
        (0, losses(&project.read("train.log")).keys().last().map(|last| last - step))
    );
    assert!(!project.read("train.log").contains("KeyboardInterrupt"));
    resume_to_the_same_losses(&project, step, true);
}

fn slow_adoption_while_starting_training_and_stopping(runtime: Runtime) {
    let project = with_env(bridge(runtime, "run"), "SAVE_SLEEP", "8");
    project.ok("start");
    let ranks = rank_pids(&project.until("both ranks", |status| rank_pids(status).len() == 2));
    project.kill_supervisor_and_adopt("starting", &ranks);
    project.until_step(2);
    project.kill_supervisor_and_adopt("training", &ranks);
    project.abandon_a_stop();
    project.kill_supervisor_and_adopt("stopping", &ranks);

    let status = project.run("wait --json").exits(3).json();
    let (step, log) = (saved_step(&project, &status["receipt"]), project.ok("logs").stdout);
    assert_eq!(
        (losses(&log).len() as u64, log.matches("Received signal 2").count(), status["exit_code"].as_u64()),
        (step, 1, Some(0))
    );
    project.assert_nothing_left();
}

fn slow_a_job_that_ends_with_no_supervisor(runtime: Runtime) {
    let project = with_env(bridge(runtime, "run"), "STEP_SLEEP", "0.2");
    let ranks = rank_pids(&project.start_training());
    project.kill_supervisor();
    send(ranks[1], Signal::SIGKILL);
    assert_eq!(project.run("wait --json").exits(4).json()["exit_code"], 1);
    project.ok("logs").says("Root Cause");

    project.ok("start").says("attempt 1 exited with status 1");
    project.kill_supervisor();
    project.ok("wait");
    project.ok("start").says(&format!("has finished at step {STEPS}"));
    assert_eq!(project.until_event("exited", 2)["exit"]["code"], 0);
    assert_same_losses(&project, 0, false);
}

fn slow_starts_at_once_from_two_folders(runtime: Runtime) {
    let projects = [bridge(runtime, "run"), bridge(runtime, "run")];
    let disk = Project::empty(runtime, "disk");
    let shared = disk.dir.join("ckpt");
    projects.iter().for_each(|project| _ = project.configure(toml! { [checkpoints] dir = (shared.to_str().unwrap()) }));
    let outcomes = [0, 1, 0, 1].map(|index| projects[index].spawn("start")).map(Running::finish);
    let winners: Vec<usize> = (0..4).filter(|index| outcomes[*index].code == Some(0)).collect();
    assert_eq!(winners.len(), 1, "{outcomes:#?}");
    let (winner, loser) = (&projects[winners[0] % 2], &projects[1 - winners[0] % 2]);
    winner.until_step(1);
    loser.assert_nothing_left();
    let step = saved_step(&disk, &winner.ok("graceful-stop --json").json());
    loser.ok("start").says(&format!("resuming from step {step}"));
}

fn slow_a_stale_active_file_and_reused_pids(runtime: Runtime) {
    crate::one_writer::reuse_every_pid_after_a_power_cut(&bridge(runtime, "run"));
}

fn slow_a_stop_in_set_up_just_ends_the_job(runtime: Runtime) {
    let project = with_env(bridge(runtime, "run"), "SETUP_SLEEP", "1000");
    project.ok("start");
    // The ranks are still importing, so the stop has to wait until it knows the job's state.
    project.until("both ranks", |status| rank_pids(status).len() == 2);
    assert_eq!(project.ok("graceful-stop --json").json()["outcome"], "nothing_to_save");
    assert!(project.events("signalling").is_empty());
    project.assert_nothing_left();
}

fn megatron_lm(runtime: Runtime, format: &str) -> Project {
    let project = bridge(runtime, "run");
    project.configure(toml! {
        [job]
        framework = "megatron-lm"
        script = "megatron_lm_job.py"
        args = [
            ".", "--save", "{{checkpoints.dir}}", "--load", "{{checkpoints.dir}}", "--ckpt-format", format,
            "--train-iters", (STEPS.to_string()), "--save-interval", "1000", "--exit-signal-handler", "--exit-signal", "SIGINT",
        ]
    });
    project
}

fn slow_megatron_lm(runtime: Runtime) {
    let project = megatron_lm(runtime, if runtime == Docker { "torch" } else { "torch_dist" });
    project.start_training();
    let first = stop(&project, 0.0);
    // This time there is no probe, so trainctl has only the log to go by.
    project.ok("start --set job.probe=false");
    project.until_step(first + 2);
    let second = stop(&project, 0.0);
    project.ok("start --foreground --set job.env.STEP_SLEEP=0");
    assert_eq!(losses(&project.ok("logs --attempt 3").stdout).keys().next(), Some(&(second + 1)));
    assert_eq!(project.ok("logs").stdout.matches("| consumed samples").count() as u64, STEPS);
}

#[test]
fn slow_with_the_flag_off_or_another_signal_the_next_checkpoint_is_waited_for() {
    for (on, off, fix) in
        [("handler=true", "handler=false", "set it to True"), ("signal=2", "signal=15", "stop.signal = \"SIGTERM\"")]
    {
        let project = bridge(Process, "run");
        let config = project.read("trainctl.toml").replace("save_interval=1000", "save_interval=10");
        project.write("trainctl.toml", config.replace(on, off));
        project.ok("start");
        assert!(project.until_event("no_handler", 1)["why"].as_str().unwrap().contains(fix));
        assert!(saved_step(&project, &project.ok("graceful-stop --json").json()).is_multiple_of(10));
        assert!(project.events("signalling").is_empty());
        project.assert_nothing_left();
    }
}

#[test]
fn slow_a_job_that_saves_nowhere_is_not_stopped() {
    let project = bridge(Process, "run");
    project.write("trainctl.toml", project.read("trainctl.toml").replace("save={{checkpoints.dir}}", "save=null"));
    let ranks = rank_pids(&project.start_training());
    project.run("graceful-stop").exits(1).says("saves no checkpoints").says("checkpoint.save");
    assert!(ranks.into_iter().all(is_alive));
}

fn demo_line(runtime: Runtime) -> String {
    let (image, env) = (image(), python_env());
    let in_docker =
        format!("demo --image {image} --set job.python={} --set docker.mounts=['/usr:ro','{env}:ro']", python());
    if runtime == Process { "demo".to_owned() } else { in_docker }
}

/// Returns a `PATH` whose first Python has no PyTorch.
fn demos_path() -> String {
    format!("/usr/bin:{}/bin:/bin", python_env())
}

fn the_demo(runtime: Runtime) {
    let mut project = Project::empty(runtime, "run");
    project.env.extend([("TMPDIR".to_owned(), project.dir.display().to_string()), ("PATH".to_owned(), demos_path())]);
    let line = demo_line(runtime);
    project.ok(&line).says("60.0%").says("Verified checkpoint").says("resuming from step").says("finished at step 150");
    project.assert_nothing_left();
    assert!(
        !fs::read_dir(&project.dir)
            .unwrap()
            .flatten()
            .any(|entry| entry.file_name().to_string_lossy().starts_with("trainctl-demo"))
    );
}

/// Downloads PyTorch.
#[test]
fn slow_the_demo_makes_its_own_python() {
    let mut project = Project::empty(Process, "run");
    let folder = project.dir.display().to_string();
    // Make a Python that can create environments but has no PyTorch.
    assert!(Command::new(python()).args(["-m", "venv", &format!("{folder}/bare")]).status().unwrap().success());
    project.env.extend(
        [("PATH", format!("{folder}/bare/bin")), ("XDG_CACHE_HOME", folder.clone()), ("TMPDIR", folder)]
            .map(|(name, value)| (name.to_owned(), value)),
    );
    let output = project.command("demo").output().unwrap();
    let said = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert!(output.status.success() && said.contains("GB") && said.contains("finished at step 150"), "{said}");
}
