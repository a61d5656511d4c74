//! Tests whether and how a job is restarted after each kind of failure.

use std::net::TcpListener;

use nix::sys::signal::Signal;

use super::*;

on_each_runtime!(a_killed_rank_is_replaced_at_once_and_progress_refills_the_budget);

fn a_killed_rank_is_replaced_at_once_and_progress_refills_the_budget(runtime: Runtime) {
    let project = unattended(runtime, &[]);
    project.configure(toml! { restart = { max_without_progress = 1, backoff = "1h" } }).start_training();
    let mut saved = 0;
    for attempt in 2..5 {
        let status = project.until("progress", |status| status["checkpoint_step"].as_u64() > Some(saved + 10));
        saved = status["checkpoint_step"].as_u64().unwrap();
        send(rank_pids(&status)[1], Signal::SIGKILL);
        project.until_attempt(attempt);
        assert!(
            project.until_event("launched", attempt.try_into().unwrap())["resumes_from"]["step"].as_u64()
                >= Some(saved)
        );
    }
    let explained = project.ok("explain --json").json();
    assert!(explained["class"] == "sigkill" && explained["attempt"] == 3 && explained["retry"] == true, "{explained}");
    project.ok("graceful-stop");
    project.assert_nothing_left();
}

#[test]
fn a_failure_that_no_launch_can_mend_halts_the_run_at_once_or_at_its_second_sight() {
    for (class, option, launches) in [
        ("import_config", "--last-words=ModuleNotFoundError: No module named 'x'", 2),
        ("disk_full", "--last-words=OSError: [Errno 28] No space left on device", 2),
        ("cuda_oom", "--last-words=torch.OutOfMemoryError: CUDA out of memory.", 2),
        ("gpu_lost", "--last-words=Unable to determine the device handle for GPU0000:01:00.0", 1),
        ("unknown", "--status=17", 1),
        ("unknown", "--status=93", 1),
        ("licence", "--last-words=the lease ran out", 1),
    ] {
        let project = unattended(Process, &["--fail-at=13", option]);
        project.configure(toml! { signature = [{ class = "licence", pattern = "lease ran", retry = false }] });
        project.run("start --foreground").exits(4).says("It will not be restarted");
        let seen = (project.status()["failure"]["class"].clone(), project.lines("launches").len());
        assert_eq!(seen, (class.into(), launches));
    }
}

#[test]
fn an_error_that_looks_permanent_gets_another_launch_only_if_the_run_has_trained() {
    let words = "--last-words=ModuleNotFoundError: No module named 'x'";
    let project = unattended(Process, &["--setup-fails=1", words]);
    project.run("start --foreground").exits(4).says("(import_config)");
    assert_eq!(project.launches(), [0]);

    let project = unattended(Process, &["--setup-fails=2", words]);
    project.start_training();
    project.until_event("learnt", 1);
    project.write("crash-once", "");
    project.until_attempt(3);
    assert_eq!(classes(&project), ["unknown", "import_config"]);
}

#[test]
fn a_checkpoint_is_blamed_only_for_a_death_in_its_load_or_after_training_from_it() {
    let loading = " loading distributed checkpoint from ckpt at iteration 20";
    let loaded = format!("{loading}\n  successfully loaded checkpoint from ckpt [ t 1/1, p 1/1 ] at iteration 20");
    for (words, resumes_from) in [("The logging service is down", 20), (&loaded, 20), (loading, 10)] {
        let options = ["--steps=40", "--fail-at=23", "--faulty-launches=1", "--setup-fails", "2", "3"];
        let project = unattended(Process, &[&options[..], &["--last-words", words]].concat());
        project.ok("start --foreground");
        assert_eq!(project.launches(), [0, 20, 20, resumes_from], "{words}");
    }
}

#[test]
fn a_stop_gives_up_on_a_launch_that_hangs_and_stays_in_force() {
    let mut project = unattended(Process, &[]);
    project.script_a_tool("nvidia-smi", "while [ -e \"$0.hang\" ]; do sleep 0.02; done\ncase $1 in --query-gpu=*) printf '0, GPU-a, 0, 0\\n1, GPU-b, 0, 0\\n';; esac");
    let ranks = rank_pids(&project.start_training());
    project.write("bin/nvidia-smi.hang", "");
    send(ranks[0], Signal::SIGKILL);
    project.until_event("launching", 2);
    project.run("graceful-stop --timeout 1s").exits(1).says("the launch has not finished").says("stays in force");
    project.remove("bin/nvidia-smi.hang");
    project.run("wait").exits(3);
    project.assert_nothing_left();
}

#[test]
fn restarts_that_get_nowhere_back_off_and_end() {
    let project = unattended(Process, &["--fail-at=3"]);
    project.run("start --foreground").exits(4).says("3 restarts in a row produced no new checkpoint");
    project.ok("explain").says("halted    3 restarts in a row");
    let waits: Vec<Value> =
        project.events("ended").iter().map(|ended| ended["end"]["restart"]["after"].clone()).collect();
    assert_eq!(Value::from(waits), serde_json::json!(["0s", "100ms", "200ms", null]));
    project.assert_nothing_left();
    project.run("start --foreground").exits(4);
    assert_eq!(project.lines("launches").len(), 8, "an operator's start refills the budget");
}

#[test]
fn the_same_failure_twice_tries_the_checkpoint_before_and_then_halts() {
    let project = unattended(Process, &["--fail-at=23"]);
    project.run("start --foreground").exits(4).says("failed the same way when it resumed from before step 20 too");
    assert_eq!(project.lines("launches"), ["0", "20", "10"]);
    assert_eq!((project.steps_on_disk(), project.steps_set_aside()), (vec![10, 20], vec![20]));
}

#[test]
fn a_checkpoint_that_does_not_load_is_set_aside_and_put_back_if_it_was_not_to_blame() {
    let project = unattended(Process, &["--steps=30"]);
    project.ok("start --foreground");
    project.run("start --foreground -- --steps=50 --cannot-load 10 20 30").exits(4);
    assert_eq!(project.lines("launches"), ["0", "30", "30", "20"]);
    assert_eq!((project.steps_on_disk(), project.status()["checkpoint_step"].as_u64()), (vec![10, 20, 30], Some(30)));
    project.ok("start --foreground -- --steps=50 --cannot-load 30").says("finished at step 50");
    assert_eq!(
        (project.lines("launches")[4..].join(" "), project.steps_set_aside()),
        ("30 30 20".to_owned(), vec![30])
    );
}

#[test]
fn status_16_asks_for_another_launch_whatever_the_log_says() {
    let project = unattended(
        Process,
        &["--steps=20", "--fail-at=13", "--status=16", "--faulty-launches=2", "--last-words=Unexpected result nan"],
    );
    project.ok("start --foreground").says("finished at step 20");
    assert_eq!(project.lines("launches"), ["0", "10", "10"]);
}

#[test]
fn a_planned_exit_stays_stopped_unless_the_config_says_otherwise() {
    let project = unattended(Process, &["--steps=40", "--exit-interval=10"]);
    project.ok("start --foreground").says("stopped at step 10");
    project.ok("start --foreground --set restart.after_planned_exit=true").says("finished at step 40");
    assert_eq!(project.lines("launches"), ["0", "10", "20", "30"]);
}

#[test]
fn an_operators_stop_wins_over_a_restart_that_is_due() {
    for kills_the_supervisor in [false, true] {
        let project = unattended(Process, &["--fail-at=3"]);
        project.configure(toml! { restart.backoff = "1h" }).ok("start");
        project.until_event("closed", 2);
        assert_eq!(project.status()["state"], "restarting");
        kills_the_supervisor.then(|| project.kill_supervisor());
        let receipt = project.run("graceful-stop --json").exits(1).json();
        assert!(receipt["outcome"] == "lost" && receipt["steps_lost"] == 2, "{receipt}");
        project.run("wait").exits(3);
        project.assert_nothing_left();
        assert_eq!(project.lines("launches").len(), 2);
    }
}

#[test]
fn a_stop_in_a_restarts_set_up_counts_the_steps_of_the_attempt_that_died() {
    let project = unattended(Process, &["--save-interval=0"]);
    project.start_training();
    project.hold("launcher");
    project.write("crash-once", "");
    project.until_event("launched", 2);
    let receipt = project.run("graceful-stop --json").exits(1).json();
    assert!(receipt["outcome"] == "lost" && receipt["steps_lost"] == project.trained(), "{receipt}");
    assert_eq!(project.run("wait --json").exits(3).json()["state"], "stopped");
}

#[test]
fn a_restart_waits_for_its_port_and_does_not_launch_on_a_dead_gpu() {
    let mut project = unattended(Process, &[]);
    project.script_a_tool("nvidia-smi", "[ -e \"$0.dead\" ] && echo 'Unable to determine the device handle' && exit 15\ncase $1 in --query-gpu=*) printf '0, GPU-a, 0, 0\\n1, GPU-b, 0, 0\\n';; esac");
    let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
    let beats = count_beats(&project);
    let ranks = rank_pids(
        &project.configure(toml! { job.torchrun_args = [(format!("--master-port={port}"))] }).start_training(),
    );
    let holder = TcpListener::bind(("127.0.0.1", port)).unwrap();
    send(ranks[0], Signal::SIGKILL);
    project.until_event("launching", 2);
    beats(1);
    assert_eq!(project.lines("launches").len(), 1);
    drop(holder);
    let ranks = rank_pids(&project.until_attempt(2));
    project.write("bin/nvidia-smi.dead", "");
    send(ranks[0], Signal::SIGKILL);
    project.run("wait").exits(4).says("device handle").says("3 restarts");
    assert_eq!(project.lines("launches").len(), 2);
}

#[test]
fn a_run_is_stopped_in_time_for_its_limit() {
    let project = unattended(Process, &[]);
    project.ok("start --foreground --set stop.after=4s").says("before the time limit").says("Steps lost: 0");
    project.run("start --set stop.at=2020-01-01").exits(2).says("has passed");

    project.ok("start");
    project.until_attempt(2);
    project.ok("graceful-stop --after 1h");
    assert!(project.status()["stop_by"].is_string());
    project.ok("graceful-stop --cancel");
    assert!(project.status()["stop_by"].is_null());
    project.run("graceful-stop --at 2020-01-01").exits(2);
    project.ok("graceful-stop --after 5s");
    assert_eq!(project.run("wait --json").exits(3).json()["receipt"]["step"], project.trained());
}

#[test]
fn explain_reads_any_log_and_keeps_it_text() {
    let project = Project::empty(Process, "run");
    project.write("job.log", b"\xff\r\nRuntimeError: CUDA out of memory \x1b[2J\r\n");
    assert!(!project.ok("explain job.log").says("cuda_oom").says("micro-batch").stdout.contains('\x1b'));
    project.write("empty.log", "");
    assert_eq!(project.ok("explain empty.log --json").json()["class"], "none");
    project.run("explain absent.log").exits(1).says("cannot read absent.log");
    project.write("log.gz", b"\x1f\x8b\x08");
    project.run("explain log.gz").exits(1).says("zcat");
}

#[test]
fn interruptions_that_bring_no_checkpoint_halt_the_run() {
    let project = unattended(Process, &[]);
    project.hold("launcher");
    project.ok("start");
    for attempt in 1..=10 {
        project.until_event("launched", attempt);
        let is_the_launcher = |pid: &u64| command_line(*pid).contains("torch.distributed.run");
        let launcher = eventually("torchrun", || project.processes().into_iter().find(is_the_launcher));
        send(parent_of(launcher), nix::sys::signal::Signal::SIGTERM);
        project.until_event("closed", attempt);
    }
    project.run("wait").exits(3).says("10 interruptions in a row");
}

#[test]
fn slow_docker_as_root_what_was_set_aside_is_put_back_although_the_container_cannot_be_removed() {
    let mut project = unattended(Docker, &["--steps=30"]);
    let mut engine = PrivateEngine::start(&mut project);
    let last_launch_waits = "[ $(wc -l <launches) = 3 ] && until [ -e go ]; do touch waits; sleep 0.05; done";
    project.wrap(&format!("{last_launch_waits}; $TORCHRUN $JOB \"$@\"")).ok("start --foreground");
    let start = project.spawn("start --foreground -- --steps=50 --cannot-load 10 20 30");
    eventually("the last launch", || project.exists("waits").then_some(()));
    engine.crash();
    project.write("go", "");
    start.finish().exits(4).says("stays until Docker");
    assert_eq!(project.steps_on_disk(), [10, 20, 30]);
    engine.resume();
}
