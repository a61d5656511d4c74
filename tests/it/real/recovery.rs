//! Tests that real Megatron-Bridge recovers from a killed rank, a hang and a NaN, and that false alarms are ignored.

use std::cell::Cell;
use std::collections::BTreeSet;

use super::*;

on_each_runtime!(slow_a_killed_rank_and_a_hang_leave_the_same_losses);

fn unattended(runtime: Runtime) -> Project {
    let project = with_env(bridge(runtime, "run"), "STEP_SLEEP", "0.1");
    project.configure(toml! {
        restart = { max_without_progress = 3, backoff = "1s" }
        watchdog.stall_timeout = "10s"
    });
    project
}

fn start(project: &Project, overrides: &str) -> Running {
    project.spawn(format!("start --foreground -- checkpoint.save_interval=10 {overrides}").trim())
}

#[track_caller]
fn assert_recovered(project: &Project, run: Running, classes: &[&str]) {
    run.finish().exits(0).says(&format!("finished at step {STEPS}"));
    let ends = project.events("ended");
    assert_eq!(ends.iter().filter_map(|ended| ended["end"]["failure"]["class"].as_str()).collect::<Vec<_>>(), classes);
    assert_eq!(&losses(&project.ok("logs").stdout), uninterrupted(false));
    project.assert_nothing_left();
}

fn slow_a_killed_rank_and_a_hang_leave_the_same_losses(runtime: Runtime) {
    let project = with_env(unattended(runtime), "HANG_ONCE_AT", "35");
    let run = start(&project, "");
    send(rank_pids(&project.until_step(12))[1], Signal::SIGKILL);
    assert_recovered(&project, run, &["sigkill", "hang"]);
    project.ok("explain").says("the odd one out: rank 1 is at").says("bridge_job.py");
}

#[test]
fn slow_a_frozen_rank_amid_chatter_leaves_the_same_losses() {
    let project = with_env(unattended(Process), "CHATTER", "1");
    let run = start(&project, "");
    let status =
        project.until("a step between saves", |status| (12..17).contains(&status["step"].as_u64().unwrap_or(0)));
    send(rank_pids(&status)[1], Signal::SIGSTOP);
    assert_recovered(&project, run, &["hang"]);
    project.ok("explain").says("rank 1 is stopped");
}

#[test]
fn slow_a_nan_that_passes_leaves_the_same_losses() {
    let project = with_env(unattended(Process), "NAN_ONCE_AT", "25");
    assert_recovered(&project, start(&project, ""), &["nan"]);

    let project = with_env(unattended(Process), "NAN_ONCE_AT", "19");
    project.configure(toml! { watchdog.on_nan = "rollback" });
    assert_recovered(
        &project,
        start(&project, "rerun_state_machine.check_for_nan_in_loss=false ddp.check_for_nan_in_grad=false"),
        &["nan"],
    );
    assert!(project.steps_set_aside().contains(&20));
}

#[test]
fn slow_a_nan_that_comes_back_halts_the_run() {
    let project = with_env(unattended(Process), "NAN_AT", "23");
    start(&project, "").finish().exits(4).says("(nan)").says("from before step 20 too");
    let resumed: Vec<_> =
        project.events("launched").iter().map(|launched| launched["resumes_from"]["step"].as_u64()).collect();
    assert_eq!(resumed, [None, Some(20), Some(10)]);
}

#[test]
fn slow_a_slow_save_a_long_evaluation_a_sparse_log_and_harmless_warnings_cause_nothing() {
    let project = ["SAVE_SLEEP", "EVAL_SLEEP"]
        .into_iter()
        .fold(unattended(Process), |project, name| with_env(project, name, "8"));
    let project = with_env(with_env(project, "CHATTER", "1"), "STEP_SLEEP", "0.4");
    project.configure(toml! { watchdog.stall_timeout = "5s" });
    let overrides = "checkpoint.save_interval=25 validation.eval_interval=25 logger.log_interval=20";
    project.ok(&format!("start --foreground -- {overrides}")).says("finished at step 40");
    assert_eq!(
        (project.events("condemned"), project.events("stalled"), project.events("launched").len()),
        (vec![], vec![], 1)
    );
    assert!(project.ok("logs").stdout.matches("CUDA out of memory").count() > 100);
    assert_eq!(
        project.ok(&format!("explain --json {}", project.status()["log_file"].as_str().unwrap())).json()["class"],
        "none"
    );
}

#[test]
fn slow_a_bad_override_is_not_restarted() {
    let project = unattended(Process);
    start(&project, "train.no_such_key=1").finish().exits(4).says("(import_config)");
    assert_eq!(project.status()["attempt"], 1);
}

#[test]
fn slow_as_root_a_docker_engine_that_restarts_or_crashes_never_causes_a_second_job() {
    let mut project = with_env(unattended(Docker), "STEP_SLEEP", "0.4");
    let mut engine = PrivateEngine::start(&mut project);
    let (mut run, most) = (start(&project, ""), Cell::new(0));
    let until = |what: &str, reached: &mut dyn FnMut() -> bool| {
        eventually(what, || {
            let processes = project.processes().into_iter();
            let environments = processes.filter_map(|pid| fs::read_to_string(format!("/proc/{pid}/environ")).ok());
            let attempt_of =
                |text: String| Some(text.split("TRAINCTL_ATTEMPT_ID=").nth(1)?.split('\0').next()?.to_owned());
            let attempts: BTreeSet<String> = environments.filter_map(attempt_of).collect();
            most.set(most.get().max(attempts.len()));
            reached().then_some(())
        });
    };
    let is_past = |step| project.status()["step"].as_u64() > Some(step);
    until("a step", &mut || is_past(3));
    engine.stop();
    engine.resume();
    until("a later step", &mut || is_past(12));
    engine.crash();
    until("steps with no engine", &mut || is_past(15));
    engine.resume();
    until("the end", &mut || !run.is_running());
    assert_eq!(most.get(), 1, "jobs at once");
    run.finish().exits(0).says(&format!("finished at step {STEPS}"));
    assert_eq!((&losses(&project.ok("logs").stdout), engine.containers().as_str()), (uninterrupted(false), ""));
}

fn rate_of_the_last_step(project: &Project) -> f64 {
    let log = project.ok("logs").stdout;
    log.rsplit("learning rate: ").next().unwrap().split(' ').next().unwrap().parse().unwrap()
}

fn with_a_constant_rate(project: Project) -> Project {
    let start = "start -- train.train_iters=5000 scheduler.lr_decay_style=constant optimizer.lr=0.01";
    project.ok(start);
    project.until_step(2);
    project
}

#[test]
fn slow_a_new_learning_rate_is_refused_and_its_failure_explained() {
    let project = with_a_constant_rate(bridge(Process, "run"));
    let refused = project.run("restart -- optimizer.lr=0.003").exits(2).says("left running");
    assert!(!refused.says("will fail to load").says("`trainctl lr --scale 0.3`").stderr.contains("load_optim"));

    project.ok("graceful-stop");
    project.run("start --foreground -- train.train_iters=5000 optimizer.lr=0.002").exits(4).says("lr has changed");
    project.ok("explain").says("import_config").says("The learning rate");
}

#[test]
fn slow_an_old_bridge_keeps_the_old_learning_rate_as_the_warning_says() {
    let project = with_a_constant_rate(old_bridge(bridge(Process, "run")));
    let stopped = saved_step(&project, &project.ok("graceful-stop --json").json());
    project
        .ok("start -- train.train_iters=5000 scheduler.lr_decay_style=constant optimizer.lr=0.003")
        .says("lr has changed")
        .says("will silently train at the old rate");
    project.until_step(stopped + 2);
    assert_eq!(rate_of_the_last_step(&project), 0.01);
}
