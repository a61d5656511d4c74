//! Tests running the job in a container that already exists.

use super::*;

#[test]
fn a_container_that_cannot_run_the_job_is_refused_with_the_fix() {
    let project = Project::scripted(Runtime::Exec, &[]);
    let name = project.start_training()["container"].as_str().unwrap().to_owned();
    project.ok("kill");
    project.run("start --set docker.container=nowhere").exits(1).says("there is no container nowhere");
    let elsewhere = tempfile::tempdir().unwrap();
    project.run(&format!("start --set checkpoints.dir={}", elsewhere.path().display())).exits(1).says("-v /");
    docker(&["kill", &name]);
    project.run("start").exits(1).says(&format!("docker start {name}"));
}

#[test]
fn the_users_own_processes_outlive_a_kill_and_a_restarted_container_is_used_again() {
    let project = unattended(Runtime::Exec);
    let name = project.start_training()["container"].as_str().unwrap().to_owned();
    project.until_step(12);
    docker(&["restart", "--time=0", &name]);
    eventually("a second launch", || (project.lines("launches").len() == 2).then_some(()));
    assert_ne!(project.lines("launches")[1], "0");
    docker(&["exec", "-d", &name, "sleep", "777"]);
    project.ok("kill");
    project.assert_nothing_left();
    assert!(docker(&["top", &name]).contains("sleep 777"));
}

#[test]
fn a_job_whose_shim_was_killed_is_still_stopped_with_a_checkpoint() {
    let project = Project::scripted(Runtime::Exec, &[]);
    send(parent_of(parent_of(rank_pids(&project.start_training())[0])), Signal::SIGKILL);
    project.until_step(project.trained() + 50);
    assert_eq!(saved_step(&project, &project.ok("graceful-stop --json").json()), project.trained());
    project.assert_nothing_left();
}
