//! Tests which checkpoint a launch resumes from, and the commands that change it.

use super::*;

on_each_runtime!(a_rollback_is_resumed_from_and_can_be_undone);

fn a_rollback_is_resumed_from_and_can_be_undone(runtime: Runtime) {
    let project = five_saves(runtime, &[]);
    let report = project.ok("rollback --to 20 --json").json();
    assert_eq!((report["step"].as_u64(), project.steps_set_aside()), (Some(20), vec![30, 40, 50]));
    assert_eq!(project.status()["checkpoint_step"], 20);
    project.ok("rollback --undo").says("resumes from step 50");
    project.ok("start").says("has finished");

    project.ok("rollback --to 30");
    project.ok("start --foreground").says("finished at step 50");
    assert_eq!(project.lines("launches"), ["0", "30"]);
    project.ok("checkpoints verify --deep");
    project.ok("prune --set-aside").says("Removed steps 40 and 50");
    assert_eq!((project.steps_on_disk().len(), project.steps_set_aside()), (5, vec![]));
    project.run("rollback --undo").exits(1).says("nothing to undo");
}

#[test]
fn nothing_is_moved_under_a_live_job() {
    let project = Project::scripted(Process, &["--save-interval=2"]);
    project.ok("start");
    project.until_step(5);
    project.kill_supervisor();
    for line in ["rollback --to 2", "rollback --undo", "start --fresh"] {
        project.run(line).exits(3).says("the run is active");
    }
    let other = Project::scripted(Process, &[]);
    keeping(&other, &format!("dir = '{}/ckpt'", project.dir.display()));
    other.run("rollback --to 2").exits(3).says("belongs to the run in");
    assert_eq!(project.steps_on_disk()[..2], [2, 4]);
}

#[test]
fn with_no_good_checkpoint_only_fresh_launches_and_it_can_be_undone() {
    let project = five_saves(Process, &["--save-interval=25"]);
    [25, 50].into_iter().for_each(|step| project.rot(step));
    project.run("start -- --steps=60").exits(1).says("none is good").says("--fresh");
    assert_eq!((project.steps_on_disk(), project.lines("launches").len()), (vec![25, 50], 1));
    project.ok("start --foreground --fresh -- --steps=5");
    assert_eq!((project.steps_on_disk(), project.steps_set_aside()), (vec![5], vec![25, 50]));
    project.ok("rollback --undo");
    assert_eq!((project.steps_on_disk(), project.steps_set_aside()), (vec![25, 50], vec![5]));
}

#[test]
fn a_first_save_that_never_completed_is_set_aside() {
    let project = Project::scripted(Process, &FIVE_SAVES);
    project.hold("save");
    project.ok("start");
    project.until_held("save");
    project.ok("kill");
    project.release("save");
    project.ok("start --foreground").says("finished at step 50");
    assert_eq!((project.lines("launches"), project.steps_set_aside()), (vec!["0".to_owned(); 2], vec![10]));
}

#[test]
fn another_folder_in_the_config_is_no_silent_start_from_zero() {
    let project = five_saves(Process, &[]);
    keeping(&project, "dir = 'typo'");
    project.run("start -- --steps=60").exits(1).says("ckpt/iter_0000050").says("--fresh");
    assert_eq!(project.lines("launches").len(), 1);
}

#[test]
fn a_job_that_resumes_from_another_step_is_killed_without_a_save() {
    let project = five_saves(Process, &[]);
    let line = "start --foreground -- --steps=1000000 --save-interval=0 --ckpt-step=20";
    project.run(line).exits(4).says("began at step 20, not from its checkpoint of step 50");
    assert!(project.events("signalling").is_empty());
    assert_eq!((project.read("ckpt/latest_train_state.pt").as_str(), project.steps_on_disk().len()), ("step 50", 5));
}

#[test]
fn a_job_that_started_over_unwatched_is_killed_before_it_overwrites_more() {
    let project = five_saves(Process, &[]);
    project.hold("arm");
    project.ok("start -- --steps=1000000 --no-load --step-time=1000 --quick-steps=10");
    project.kill_supervisor();
    project.release("arm");
    eventually("its save", || (project.read("ckpt/latest_checkpointed_iteration.txt") == "10").then_some(()));
    project.run("start --foreground").exits(4).says("trainctl rollback --to 50");
    project.ok("rollback --to 50");
    project.ok("start --foreground -- --steps=51").says("to resume from step 50");
}

#[test]
fn a_stop_does_not_wait_for_a_checkpoint_to_be_read() {
    let project = five_saves(Process, &[]);
    // The file is sparse, and takes far longer to hash than a test may wait.
    let (length, record) = (1_u64 << 41, "ckpt.trainctl/checksums/ckpt-iter_0000050.json");
    std::fs::File::create(project.dir.join("ckpt/iter_0000050/common.pt")).unwrap().set_len(length).unwrap();
    let mut sums: serde_json::Value = serde_json::from_str(&project.read(record)).unwrap();
    let sum = serde_json::json!({ "name": "common.pt", "size": length, "modified": [0, 0], "blake3": "" });
    sums["files"].as_array_mut().unwrap().push(sum);
    project.write(record, sums.to_string());

    let start = project.spawn("start -- --steps=60");
    project.until_event("verifying", 1);
    assert_eq!(project.ok("graceful-stop --json").json()["outcome"], "nothing_to_save");
    start.finish().exits(1).says("a stop cancelled the launch");
    assert_eq!((project.lines("launches").len(), project.steps_on_disk().len()), (1, 5));
}
