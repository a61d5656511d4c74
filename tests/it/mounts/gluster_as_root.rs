//! Tests a whole project on a real network file system, whose server becomes unavailable while the job runs.

use std::fs;

use nix::sys::signal::Signal;
use toml::toml;

use crate::harness::*;

on_each_runtime!(slow_a_run_goes_on_after_its_server_froze_and_after_it_died);

fn slow_a_run_goes_on_after_its_server_froze_and_after_it_died(runtime: Runtime) {
    let project = Project::empty(runtime, "mnt/run");
    let (point, notes) = (project.root().join("mnt"), project.root().join("notes"));
    fs::remove_dir(&project.dir).unwrap();
    let mut gluster = Gluster::mount(&point);
    fs::create_dir(&project.dir).unwrap();
    let project = project.with_the_scripted_trainer(&["--step-time=0.1", "--save-interval=10"]);
    // The job keeps its records in a local copy of the folder, so that the outage does not affect them.
    assert!(project.shell("cp").args(["-r", "."]).arg(&notes).status().unwrap().success());
    let folder = notes.to_str().unwrap();
    project.configure(toml! { job.env.WITNESS_FOLDER = folder checkpoints.keep_last = 2 });
    if runtime == Runtime::Docker {
        project.configure(toml! { docker.mounts = ["/usr:ro", folder] });
    }
    let noted = |file| -> Vec<u64> {
        fs::read_to_string(notes.join(file)).unwrap().lines().map(|line| line.parse().unwrap()).collect()
    };
    let alerts = Alerts::of(&project);
    project.ok("start");
    let before = project.until_step(25);

    send(gluster.server_pid(), Signal::SIGSTOP);
    alerts.until("outage", 1);
    project.until_in_an_outage(&point);
    send(gluster.server_pid(), Signal::SIGCONT);
    alerts.until("outage_over", 1);
    assert_eq!(rank_pids(&project.until_step(noted("trained").pop().unwrap() + 15)), rank_pids(&before));

    let saved = project.status()["checkpoint_step"].as_u64().unwrap();
    gluster.kill_the_server();
    eventually("the job to die of its own writes", || notes.join("exits").exists().then_some(()));
    alerts.until("outage", 2);
    project.until_in_an_outage(&point);
    let_the_fault_last(30);
    gluster.start_the_server();
    alerts.until("outage_over", 2);
    project.until_attempt(2);
    project.until_step(saved + 25);

    let step = saved_step(&project, &project.ok("graceful-stop --json").json());
    project.until_at_rest();
    project.assert_nothing_left();
    alerts.assert_outages(&project, &point, 2);
    assert!(matches!(noted("launches")[..], [0, resumed] if resumed >= saved) && !notes.join("two-jobs").exists());
    assert_eq!(noted("trained").pop(), Some(step));
    let tracker = gluster.brick().join("run/ckpt/latest_checkpointed_iteration.txt");
    assert_eq!(fs::read_to_string(tracker).unwrap(), step.to_string());
    project.ok("checkpoints verify --deep");
}
