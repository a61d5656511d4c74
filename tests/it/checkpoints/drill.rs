//! Tests `drill`, which must leave the real checkpoints untouched whatever the job does.

use nix::sys::signal::Signal;
use toml::toml;

use super::*;
use crate::harness::Runtime::Docker;

const ENDLESS: &str = "-- --steps=1000000 --save-interval=0 --step-time=0.02";

on_each_runtime!(it_stops_and_resumes_the_job_beside_the_real_checkpoints);

fn it_stops_and_resumes_the_job_beside_the_real_checkpoints(runtime: Runtime) {
    let project = five_saves(runtime, &[]);
    for state_dir in ["ckpt.trainctl", "ckpt/.trainctl", "."] {
        keeping(&project, &format!("state_dir = '{state_dir}'"));
        project.write("scratch/thesis.tex", "mine");
        let report = project.ok(&format!("drill --json {ENDLESS}")).json();
        assert!(report["save_seconds"].as_f64() > Some(0.0) && report["bytes"].as_u64() > Some(1000), "{report}");
        assert!(project.lines("launches").ends_with(&["0".to_owned(), report["step"].to_string()]));
        assert!(project.steps_on_disk().len() == 5 && project.exists("scratch/thesis.tex"));
        assert!(project.read("ckpt/latest_train_state.pt") == "step 50" && project.status()["state"] == "finished");
        project.assert_nothing_left();
    }
}

#[test]
fn a_job_that_does_not_save_to_the_placeholder_is_refused() {
    let project = Project::scripted(Process, &[]);
    for args in [vec!["ckpt"], vec!["ckpt", "--load={{checkpoints.dir}}"]] {
        project.configure(toml! { [job] args = args }).run("drill").exits(2).says("{{checkpoints.dir}}");
    }
    assert!(!project.exists("launches"));
}

#[test]
fn a_scratch_job_that_turns_to_the_real_folder_is_killed() {
    let project = five_saves(Process, &[]);
    project.configure(toml! { [job] args = ["ckpt", "--tag={{checkpoints.dir}}", "--no-load"] });
    project.run("drill").exits(1).says("NOT TO checkpoints.dir");
    project.run("start --scratch --foreground").exits(4).says("among the real checkpoints");
    assert_eq!((project.read("ckpt/latest_train_state.pt").as_str(), project.steps_on_disk().len()), ("step 50", 5));
}

#[test]
fn docker_gives_the_job_the_real_folder_read_only() {
    let project = five_saves(Docker, &[]);
    project.wrap("rm -r ckpt/iter_0000050; $TORCHRUN $JOB \"$@\"").ok(&format!("drill {ENDLESS}"));
    project.ok("logs --scratch").says("Read-only file system");
    project.ok("checkpoints verify --deep 50");
}

#[test]
fn each_fault_of_the_job_fails_it_and_leaves_nothing_running() {
    let cases = [
        ("--no-handler", "exit_signal_handler"),
        ("--truncate", "1000 bytes where"),
        ("--no-load", "began at step 0"),
        ("--steps=2", "give it more steps"),
    ];
    for (option, cause) in cases {
        let project = Project::scripted(Process, &[option]);
        project.run("drill").exits(1).says(cause);
        project.assert_nothing_left();
    }
}

#[test]
fn ctrl_c_takes_the_job_with_it() {
    let project = Project::scripted(Process, &[]);
    let drill = project.spawn("drill --steps 1000000");
    drill.until_it_says("step");
    send(drill.pid(), Signal::SIGINT);
    drill.finish().exits(1).says("interrupted");
    project.assert_nothing_left();
}

#[test]
fn under_nohup_it_outlives_the_terminal() {
    let project = Project::scripted(Process, &[]);
    project.hold("step");
    let mut nohup = project.shell("nohup");
    nohup.arg(project.binary()).arg("drill");
    let drill = Running::spawn(nohup);
    project.until_held("step");
    send(drill.pid(), Signal::SIGHUP);
    project.release("step");
    drill.finish().exits(0);
}
