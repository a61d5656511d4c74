//! Tests a mount that returns errors, or is unmounted, while a job is running.

use std::fs;

use serde_json::Value;
use toml::toml;

use crate::harness::Runtime::Process;
use crate::harness::*;

on_each_runtime!(
    a_healthy_job_outlives_a_mount_that_denies_its_files,
    slow_a_healthy_job_outlives_each_kind_of_error_on_each_part,
    a_job_outlives_a_remount,
    slow_a_start_after_a_remount_makes_no_second_supervisor,
    slow_a_job_that_dies_with_its_whole_project_comes_back_and_keeps_its_restarts,
);

fn on(runtime: Runtime, part: OnMount) -> Project {
    Project::scripted_on(runtime, part, Habits::BeeGfs, &["--step-time=0.1"])
}

fn a_healthy_job_outlives_a_mount_that_denies_its_files(runtime: Runtime) {
    let project = on(runtime, OnMount::Everything);
    let (alerts, mount) = (Alerts::of(&project), project.mount());
    let before = project.start_training();
    assert_eq!(before.get("outage"), Some(&Value::Null));
    mount.set(&["meta ENOENT *"]);
    alerts.until("outage", 1);
    project.until_in_an_outage(&mount.point);
    mount.heal();
    project.assert_the_same_job_trains(&before);
    project.stop_with_every_step();
    alerts.assert_outages(&project, &mount.point, 1);
    assert_eq!(alerts.events(), ["outage", "outage_over"]);
}

fn slow_a_healthy_job_outlives_each_kind_of_error_on_each_part(runtime: Runtime) {
    for part in [OnMount::Everything, OnMount::RuntimeDir, OnMount::Checkpoints] {
        let project = Project::scripted_on(runtime, part, Habits::Plain, &["--step-time=0.1"]);
        let before = project.start_training();
        project.save_now();
        for rule in ["meta ENOENT *", "meta EACCES *", "meta 30%ESTALE *", "read,flock,readdir EIO *", "meta hang *"] {
            project.mount().set(&[rule]);
            let_the_fault_last(6);
            project.mount().heal();
            project.assert_the_same_job_trains(&before);
        }
        assert!(project.mount().fired() > 0);
        project.stop_with_every_step();
    }
}

fn a_job_outlives_a_remount(runtime: Runtime) {
    let project = on(runtime, OnMount::Everything);
    let (alerts, mount) = (Alerts::of(&project), project.mount());
    let before = project.start_training();
    mount.unmount();
    alerts.until("outage", 1);
    assert_eq!(fs::read_dir(&mount.point).unwrap().count(), 0);
    mount.mount();
    project.assert_the_same_job_trains(&before);
    assert_eq!(project.status()["supervisor_pid"], before["supervisor_pid"]);
    project.stop_with_every_step();
    alerts.assert_outages(&project, &mount.point, 1);
}

/// The new mount shows none of the locks that were taken on the old one.
fn slow_a_start_after_a_remount_makes_no_second_supervisor(runtime: Runtime) {
    let project = on(runtime, OnMount::Everything);
    let before = project.restart_at_once().start_training();
    let saved = project.save_now();
    project.mount().unmount();
    project.mount().mount();
    let start = project.run("start");
    assert!(matches!(start.code, Some(0 | 3)), "{start:?}");
    project.assert_the_same_job_trains(&before);
    assert_eq!(project.supervisors(), [before["supervisor_pid"].as_u64().unwrap()]);

    project.write("crash-once", "");
    project.until_attempt(2);
    project.stop_with_every_step();
    assert_eq!(project.launches(), [0, saved]);
    for line in project.lines(".runtime/trainctl/journal.jsonl") {
        assert!(serde_json::from_str::<Value>(&line).is_ok(), "{line}");
    }
}

/// Takes a run through an outage that kills its job during a save. Returns the step of the checkpoint from before the
/// outage.
fn die_in_a_save_and_come_back(project: &Project, alerts: &Alerts) -> u64 {
    let mount = project.mount();
    project.start_training();
    let saved = project.save_now();
    mount.set(&["meta EIO *"]);
    project.write("save-once", "");
    eventually("the job's death", || project.exists("exits").then_some(()));
    alerts.until("outage", 1);
    let_the_fault_last(4);
    project.until_in_an_outage(&mount.point);
    mount.heal();
    project.until_attempt(2);
    alerts.assert_outages(project, &mount.point, 1);
    saved
}

#[test]
fn a_job_that_dies_in_an_outage_comes_back_even_with_restarts_off() {
    let project = on(Process, OnMount::Checkpoints);
    project.configure(toml! { restart.max_without_progress = 0 });
    let alerts = Alerts::of(&project);
    let saved = die_in_a_save_and_come_back(&project, &alerts);
    project.stop_with_every_step();
    assert_eq!(project.launches(), [0, saved]);
}

fn slow_a_job_that_dies_with_its_whole_project_comes_back_and_keeps_its_restarts(runtime: Runtime) {
    let project = on(runtime, OnMount::Everything);
    project.configure(toml! { restart = { max_without_progress = 1, backoff = "100ms" } });
    let alerts = Alerts::of(&project);
    let saved = die_in_a_save_and_come_back(&project, &alerts);
    project.write("crash-once", "");
    project.until_attempt(3);
    project.stop_with_every_step();
    assert_eq!(project.launches(), [0, saved, saved]);
    assert_eq!(alerts.events(), ["outage", "outage_over", "restarting"]);
}

/// To Python, a folder that cannot be searched looks empty, so the job starts from step 0.
#[test]
fn a_job_that_misses_its_tracker_once_is_launched_again() {
    let project = on(Process, OnMount::Checkpoints);
    project.restart_at_once().start_training();
    let saved = project.save_now();
    project.mount().set(&["getattr ENOENT */latest_* python3"]);
    project.write("crash-once", "");
    eventually("the second launch", || (project.launches().len() > 1).then_some(()));
    project.mount().heal();
    project.until("a launch that resumes", |status| {
        status["state"] == "training" && project.launches().last() == Some(&saved)
    });
    assert_eq!((project.launches()[1], project.steps_on_disk()), (0, vec![saved]));
    project.until_step(saved + 1);
    project.stop_with_every_step();
}
