//! Tests a mount that never answers. Each command here must exit while the mount is still hung.

use std::fs;
use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::time::{Duration, Instant};

use toml::toml;

use crate::harness::Runtime::{Docker, Process};
use crate::harness::*;

/// Several times the documented time limit of the slowest command.
const ANSWERS_WITHIN: Duration = Duration::from_secs(60);

fn on(runtime: Runtime, part: OnMount) -> Project {
    Project::scripted_on(runtime, part, Habits::BeeGfs, &["--step-time=0.1"])
}

#[track_caller]
fn answer(project: &Project, line: &str) -> Outcome {
    let (began, mut command) = (Instant::now(), project.spawn_outside(line));
    eventually(line, || {
        assert!(began.elapsed() < ANSWERS_WITHIN, "`{line}` does not answer");
        (!command.is_running()).then_some(())
    });
    command.finish()
}

fn commands_answer_on_a_hung_project(runtime: Runtime) {
    let project = on(runtime, OnMount::Everything);
    project.configure(toml! { watchdog.floor = "3s" });
    let (alerts, mount) = (Alerts::of(&project), project.mount());
    let point = mount.point.to_str().unwrap();
    let ranks = rank_pids(&project.start_training());
    let saved = project.save_now();
    mount.set(&["all hang *"]);
    alerts.until("outage", 1);

    let status = answer(&project, "status --json").exits(0).json();
    assert!(status["outage"]["mount"] == point && status["checkpoint_step"] == saved, "{status}");
    answer(&project, "status").exits(0).says(status["outage"]["why"].as_str().unwrap());
    let stop = answer(&project, "graceful-stop --timeout 2s --json").exits(1).says(point);
    assert_eq!(stop.json()["outcome"], "still_running");
    assert!(ranks.iter().all(|rank| is_alive(*rank)));
    let kill = answer(&project, "kill");
    assert!(kill.code == Some(0) || kill.stderr.contains(point), "{kill:?}");

    mount.heal();
    project.until_at_rest();
    project.assert_nothing_left();
    assert!(
        project.status()["state"] == "stopped" && project.launches() == [0] && project.events("condemned").is_empty()
    );
    assert!(project.steps_on_disk().contains(&saved));
}

#[test]
fn status_stop_and_kill_answer_while_the_whole_project_hangs() {
    commands_answer_on_a_hung_project(Process);
}

#[test]
fn slow_docker_status_stop_and_kill_answer_while_the_whole_project_hangs() {
    commands_answer_on_a_hung_project(Docker);
}

fn kill_works_with_hung_checkpoints(is_supervised: bool) {
    let project = on(Process, OnMount::Checkpoints);
    let ranks = rank_pids(&project.start_training());
    let saved = project.save_now();
    if !is_supervised {
        project.kill_supervisor();
    }
    project.mount().set(&["all hang *"]);
    if is_supervised {
        project.until_in_an_outage(&project.mount().point);
    }
    assert_eq!(answer(&project, "status --json").exits(0).json()["state"], "training");
    answer(&project, "kill");
    eventually("the job's death", || ranks.iter().all(|rank| !is_alive(*rank)).then_some(()));

    project.mount().heal();
    project.until_at_rest();
    project.ok("start").says(&format!("resuming from step {saved}"));
    project.until_attempt(2);
    project.stop_with_every_step();
}

#[test]
fn kill_ends_the_job_while_its_checkpoints_hang() {
    kill_works_with_hung_checkpoints(true);
}

#[test]
fn slow_kill_ends_the_job_while_its_checkpoints_hang_and_it_has_no_supervisor() {
    kill_works_with_hung_checkpoints(false);
}

fn the_past_can_be_read_with_hung_checkpoints(is_supervised: bool) {
    let project = on(Process, OnMount::Checkpoints);
    project.start_training();
    if !is_supervised {
        project.kill_supervisor();
    }
    project.mount().set(&["all hang *"]);
    answer(&project, "logs -n 1").exits(0).says("iteration");
    answer(&project, "events").exits(0).says("attempt 1 launched");
}

#[test]
fn logs_and_events_answer_while_the_checkpoints_hang() {
    the_past_can_be_read_with_hung_checkpoints(true);
}

#[test]
fn slow_logs_and_events_answer_while_the_checkpoints_hang_with_no_supervisor() {
    the_past_can_be_read_with_hung_checkpoints(false);
}

#[test]
fn slow_a_stop_that_times_out_on_hung_checkpoints_leaves_the_job_to_save() {
    let project = on(Process, OnMount::Checkpoints);
    let ranks = rank_pids(&project.start_training());
    project.mount().set(&["all hang *"]);
    let stop = answer(&project, "graceful-stop --timeout 5s --json").exits(1);
    assert_eq!(stop.says(project.mount().point.to_str().unwrap()).json()["outcome"], "still_running");
    assert!(ranks.iter().all(|rank| is_alive(*rank)));
    project.hold("exit");
    project.mount().heal();
    let stop = project.spawn("graceful-stop --json");
    project.until_event("stop_requested", 2);
    project.release("exit");
    assert_eq!(saved_step(&project, &stop.finish().exits(0).json()), project.trained());
}

/// The save continues for a while after the mount recovers, which is long after its time limit.
#[test]
fn a_save_that_hung_for_longer_than_its_limit_is_left_to_finish() {
    let options = ["--step-time=0.1", "--save-time=1.2"];
    let project = Project::scripted_on(Process, OnMount::Checkpoints, Habits::BeeGfs, &options);
    project.configure(toml! { watchdog.floor = "4s" });
    let before = project.restart_at_once().start_training();
    // A save's time limit is five times the longest save so far, and applies only after the supervisor has timed one.
    let usual = eventually("a save's time", || {
        project.until_step(project.save_now() + 1);
        project.events("learnt").into_iter().rfind(|event| event["activity"] == "save")?["seconds"].as_f64()
    });
    let saves = project.lines("saved").len();
    project.hold("save");
    project.mount().set(&["all hang *"]);
    project.write("save-once", "");
    let_the_fault_last(Duration::from_secs_f64(5.0 * usual).as_secs() + 7);
    project.mount().heal();
    project.until_held("save");
    let_the_fault_last(1);
    project.release("save");
    project.assert_the_same_job_trains(&before);
    assert!(project.lines("saved").len() == saves + 1 && project.events("condemned").is_empty());
    project.stop_with_every_step();
}

#[test]
fn scrapes_of_a_hung_run_are_answered_and_leave_no_threads() {
    let project = on(Process, OnMount::Checkpoints);
    let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
    project.configure(toml! { metrics = { listen = port, textfile = "run.prom" } });
    let supervisor = project.start_training()["supervisor_pid"].as_u64().unwrap();
    project.save_now();
    let scrape = || {
        let (mut stream, mut answer) = (TcpStream::connect(("127.0.0.1", port)).ok()?, String::new());
        stream.set_read_timeout(Some(ANSWERS_WITHIN)).unwrap();
        write!(stream, "GET /metrics HTTP/1.1\r\nHost: x\r\n\r\n").unwrap();
        stream.read_to_string(&mut answer).unwrap();
        Some(answer)
    };
    let threads = || fs::read_dir(format!("/proc/{supervisor}/task")).unwrap().count();
    eventually("the port", scrape);
    let before = threads();
    project.mount().set_until_fired(&["all hang *"]);
    for _ in 0..20 {
        assert!(scrape().unwrap().contains("trainctl_step"));
    }
    assert!(threads() < before + 8, "{before} threads became {}", threads());
    project.mount().heal();
    project.stop_with_every_step();
}
