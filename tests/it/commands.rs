//! Tests the variants of `start`, `restart`, and the commands that only read a run's state.

use std::fs;

use nix::sys::signal::Signal;
use serde_json::json;
use toml::toml;

use crate::harness::Runtime::Process;
use crate::harness::*;

#[test]
fn a_new_run_has_every_field_and_nothing_to_stop() {
    let project = Project::scripted(Process, &[]);
    let status = project.status();
    assert_eq!((&status["name"], &status["state"], &status["ranks"]), (&json!("scripted"), &json!("new"), &json!([])));
    for field in ["attempt", "step", "target_step", "loss", "checkpoint_step", "supervisor_pid", "failure"] {
        assert_eq!(status.get(field), Some(&json!(null)), "{field}");
    }
    for command in ["graceful-stop", "kill", "restart", "wait", "logs", "stacks"] {
        project.run(command).exits(3);
    }
    assert!(!project.exists(".runtime"));
}

#[test]
fn the_active_file_can_be_sourced() {
    let project = Project::scripted(Process, &[]);
    let status = project.configure(toml! { name = "it's $(touch pwned)" }).start_training();
    let sourced = || {
        let mut shell = project.shell("sh");
        let show = "$RUN_NAME|$STATE|$CONFIG|${CONTAINER_NAME-unset}|$SUPERVISOR_PID|$RANK_PID|$CHECKPOINT_DIR|$LOG_FILE|$STARTED_AT";
        shell.args(["-c", &format!(". .runtime/active_training.txt; printf %s \"{show}\"")]);
        Running::spawn(shell).finish().exits(0).stdout
    };
    let (dir, log) = (project.dir.display(), status["log_file"].as_str().unwrap());
    let expected = format!(
        "it's $(touch pwned)|training|{dir}/trainctl.toml||{}|{}|{dir}/ckpt|{log}|",
        status["supervisor_pid"],
        rank_pids(&status)[0]
    );
    let started_at = eventually(&expected, || sourced().strip_prefix(&expected).map(str::to_owned));
    assert!(started_at.parse::<jiff::Timestamp>().is_ok() && !project.exists("pwned"));
}

#[test]
fn the_run_is_found_from_below_by_flag_and_by_variable() {
    let project = Project::scripted(Process, &[]);
    project.configure(toml! { runtime_dir = "state/here" }).start_training();
    let config = project.dir.join("trainctl.toml");
    let (mut below, mut flag, mut variable) =
        (project.command("status"), project.command("status -c"), project.command("status"));
    below.current_dir(project.dir.join("torch/distributed"));
    flag.arg(&config).current_dir("/");
    variable.env("TRAINCTL_CONFIG", &config).current_dir("/");
    for command in [below, flag, variable] {
        Running::spawn(command).finish().exits(0).says("scripted: training");
    }
    assert!(project.exists("state/here/active_training.txt") && !project.exists(".runtime"));
}

#[test]
fn a_dry_run_prints_a_line_that_runs_and_changes_nothing() {
    let project = Project::scripted_in(Process, "a b", &["--steps=2", "--tag=it's"]);
    let line = project.ok("start --dry-run").stdout;
    assert!(!project.exists(".runtime") && !project.exists("ckpt") && !project.exists("launches"));
    let mut shell = project.shell("sh");
    shell.args(["-c", &line]).current_dir("/");
    Running::spawn(shell).finish().exits(0);
    assert_eq!((project.lines("launches"), project.exists("ckpt/iter_0000002")), (vec!["0 it's".to_owned()], true));
}

#[test]
fn restart_checks_the_new_config_first_and_keeps_the_overrides() {
    let project = Project::scripted(Process, &[]);
    project.ok("start --set job.nproc_per_node=2 -- --tag=kept");
    let ranks = rank_pids(&project.until_step(3));
    project.configure(toml! { [job] script = "missing.py" }).run("restart").exits(1).says("left running");
    project
        .configure(toml! { [job] script = "trainer.py" nproc_per_node = "two" })
        .run("restart --set job.scrpt=x")
        .exits(2);
    assert_eq!((rank_pids(&project.status()), project.read("signals")), (ranks, String::new()));

    project.configure(toml! { [job] nproc_per_node = 1 args = ["{{checkpoints.dir}}", "--steps=777777"] });
    let step = saved_step(&project, &project.ok("restart --json").json());
    let status = project.until_step(step + 1);
    assert_eq!((&status["attempt"], &status["target_step"]), (&json!(2), &json!(777_777)));
    assert_eq!(project.lines("launches"), ["0 kept".to_owned(), format!("{step} kept")]);
}

#[test]
fn an_operators_stop_wins_over_a_restart() {
    let project = Project::scripted(Process, &[]);
    project.start_training();
    project.hold("save");
    let restart = project.spawn("restart");
    project.until_held("save");
    let stop = project.spawn("graceful-stop");
    project.until_event("stop_requested", 2);
    project.release("save");
    stop.finish().exits(0);
    restart.finish().exits(1).says("cancelled the launch");
    assert_eq!(project.lines("launches").len(), 1);
    project.assert_nothing_left();
}

#[test]
fn in_the_foreground_a_signal_is_a_graceful_stop() {
    for signal in [Signal::SIGTERM, Signal::SIGINT] {
        let project = Project::scripted(Process, &[]);
        let foreground = project.spawn("start --foreground");
        assert_eq!(project.until_step(3)["supervisor_pid"], foreground.pid());
        project.run("start").exits(3).says("already supervised");
        send(foreground.pid(), signal);
        foreground.finish().exits(0).says("Saved in");
        assert_eq!(saved_step(&project, &project.status()["receipt"]), project.trained());
    }
}

#[test]
fn sighup_runs_the_installed_binary_and_leaves_the_job_alone() {
    let project = Project::scripted(Process, &[]);
    let installed = project.dir.join("../trainctl");
    let install = |program: std::path::PathBuf| {
        fs::copy(program, project.dir.join("new")).unwrap();
        fs::rename(project.dir.join("new"), &installed).unwrap();
    };
    install(trainctl());
    let foreground = project.spawn("start --foreground");
    let ranks = rank_pids(&project.until_step(3));

    install("/bin/false".into());
    send(foreground.pid(), Signal::SIGHUP);
    foreground.until_it_says("this supervisor stays");
    install(trainctl());
    project.ok("status").says(&format!("kill -HUP {}", foreground.pid()));
    send(foreground.pid(), Signal::SIGHUP);
    foreground.until_it_says("adopted attempt 1");
    assert_eq!(fs::read_link(format!("/proc/{}/exe", foreground.pid())).unwrap(), installed.canonicalize().unwrap());
    project.until("no warning of the old binary", |status| status["warnings"] == serde_json::json!([]));
    assert_eq!(rank_pids(&project.until_step(project.trained() + 1)), ranks);
    send(foreground.pid(), Signal::SIGTERM);
    foreground.finish().exits(0).says("Saved in");
}

#[test]
fn logs_are_followed_across_a_restart_to_the_end() {
    let project = Project::scripted(Process, &[]);
    project.start_training();
    let follower = project.spawn("logs -f");
    follower.until_it_says("consumed samples");
    project.ok("restart");
    project.until("the next attempt", |status| status["attempt"] == 2 && status["state"] == "training");
    project.write("finish", "");
    let followed = follower.finish().exits(0).stdout;
    assert_eq!(followed.matches("consumed samples").count() as u64, project.trained());
    assert_eq!(followed, project.ok("logs --attempt 1").stdout + &project.ok("logs --attempt 2").stdout);
    assert_eq!(project.ok("logs -n 1").stdout, "[after training is done] datetime: now\n");
    project.run("logs --attempt 3").exits(2);
}

#[test]
fn a_scratch_run_has_its_own_state_and_can_be_repeated() {
    let project = Project::scripted(Process, &[]);
    for _ in 0..2 {
        project.ok("start --scratch --foreground -- --steps=3");
    }
    assert_eq!(project.lines("launches"), ["0", "0"]);
    assert!(
        project.status()["state"] == "new"
            && !project.exists("ckpt")
            && project.exists("ckpt.trainctl/scratch/iter_0000003")
    );
    assert_eq!(project.ok("status --scratch --json").json()["state"], "finished");

    project.ok("start --scratch");
    assert_eq!(project.until_step(1)["scratch"], true);
    project.run("start").exits(3).says("scratch run is active");
    project.ok("graceful-stop").says("ckpt.trainctl/scratch/iter_");
    project.start_training();
    project.run("start --scratch").exits(3).says("real run is active");
}

#[test]
fn a_scratch_run_is_refused_if_the_job_chooses_its_own_folder() {
    let project = Project::scripted(Process, &[]);
    project.configure(toml! { [job] args = ["ckpt"] }).run("start --scratch").exits(2).says("{{checkpoints.dir}}");
}

#[test]
fn another_config_in_the_folder_does_not_stop_this_run() {
    let project = Project::scripted(Process, &[]);
    project.write("other.toml", project.read("trainctl.toml").replace("\"scripted\"", "\"other\""));
    project.start_training();
    project.run("graceful-stop -c other.toml").exits(3).says("the active run here is scripted");
    project.run("start -c other.toml").exits(3);
}

#[test]
fn status_is_right_after_a_long_log_that_no_supervisor_read() {
    let project = Project::scripted(Process, &["--step-time=0"]);
    project.start_training();
    project.kill_supervisor();
    let unread = project.trained() + 20_000;
    eventually("a long log", || (fs::metadata(project.dir.join("trained")).unwrap().len() > unread * 6).then_some(()));
    project.hold("step");
    project.until_held("step");
    assert_eq!(project.status()["step"], project.trained());
}

#[test]
fn init_writes_a_config_that_works_and_replaces_none() {
    for framework in ["megatron-bridge", "megatron-lm", "generic"] {
        let project = Project::empty(Process, "my \"run\"");
        project.run("status").exits(2).says("trainctl init");
        project.ok(&format!("init --framework {framework} --image nvcr.io/nvidia/nemo:25.11"));
        project.ok("start --dry-run").says("--gpus all").says("pretrain.py does not exist");
        assert_eq!(project.status()["name"], "my \"run\"");
        let written = project.read("trainctl.toml");
        project.run("init").exits(3);
        assert_eq!(project.read("trainctl.toml"), written);
    }
}

#[test]
fn the_job_may_open_as_many_files_as_the_hard_limit_allows() {
    let project = Project::scripted(Process, &[]);
    project.wrap("ulimit -Sn");
    let mut start = project.shell("bash");
    start.args(["-c", "ulimit -n 3000; ulimit -Sn 1024; exec \"$0\" start --foreground"]).arg(project.binary());
    Running::spawn(start).finish().exits(0);
    assert_eq!(project.ok("logs -n 1").stdout, "3000\n");
}
