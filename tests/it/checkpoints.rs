//! Tests how the commands and the supervisor manage checkpoints, using the scripted trainer.

mod crashes;
mod disk;
mod drill;
mod pruning;
mod resuming;
mod scheduled;

use crate::harness::Runtime::Process;
use crate::harness::*;

/// A finished run that has saved steps 10, 20, 30, 40 and 50, and pruned none.
fn five_saves(runtime: Runtime, options: &[&str]) -> Project {
    finished(Project::scripted(runtime, &[&FIVE_SAVES, options].concat()))
}

const FIVE_SAVES: [&str; 3] = ["--steps=50", "--save-interval=10", "--step-time=0.001"];

fn finished(project: Project) -> Project {
    project.ok("start --foreground");
    project
}

fn keeping(project: &Project, keys: &str) {
    project.configure(format!("checkpoints = {{ {keys} }}").parse().unwrap());
}

#[test]
fn list_shows_each_health_and_verify_fails_on_damage() {
    let project = five_saves(Process, &[]);
    project.ok("checkpoints verify --deep").says("checksums match");
    project.remove("ckpt/iter_0000010/__0_0.distcp");
    project.rot(20);
    project.write("ckpt/iter_0000060/__0_0.distcp", "begun");
    let healths = || project.checkpoints().iter().map(|row| row["health"].clone()).collect::<Vec<_>>();
    assert_eq!(healths(), ["corrupt", "complete", "complete", "complete", "complete", "incomplete"]);

    project.ok("checkpoints verify 20 30");
    project.run("checkpoints verify").exits(1).says("__0_0.distcp is missing");
    project.run("checkpoints verify --deep 20").exits(1).says("has changed since it was saved");
    assert_eq!(healths()[1], "corrupt");
    project.ok("checkpoints verify --accept 20");
    project.ok("checkpoints verify --deep 20");
    project.run("checkpoints verify 21").exits(1).says("no checkpoint of step 21");

    let row = &project.checkpoints()[2];
    let path = project.dir.join("ckpt/iter_0000030");
    let bytes: u64 = path.read_dir().unwrap().map(|file| file.unwrap().metadata().unwrap().len()).sum();
    assert!(
        row["step"] == 30 && row["path"] == path.to_str().unwrap() && row["bytes"] == bytes && row["suspect"] == false
    );
}

#[test]
fn a_save_under_way_is_listed_as_writing_and_is_no_damage() {
    let project = Project::scripted(Process, &["--save-interval=5"]);
    project.hold("save");
    project.ok("start");
    project.until_held("save");
    assert_eq!(project.ok("checkpoints verify --deep --json").json()[0]["health"], "writing");
    assert!(!project.exists("ckpt.trainctl/checksums"));
}

#[test]
fn with_checksums_off_only_a_deep_pass_records_them() {
    let project = Project::scripted(Process, &FIVE_SAVES);
    keeping(&project, "checksums = false");
    let project = finished(project);
    assert!(project.checkpoints().iter().all(|row| row["checksums"].is_null()));
    project.ok("checkpoints verify --deep").says("checksums recorded");
    project.rot(50);
    project.run("checkpoints verify --deep").exits(1).says("step 50");
}

#[test]
fn a_stops_checkpoint_is_hashed_after_the_receipt() {
    let project = Project::scripted(Process, &[]);
    project.start_training();
    // Checksums are stored under this lock.
    let lock = std::fs::File::open(project.dir.join("ckpt.trainctl/checkpoints.lock")).unwrap();
    lock.lock().unwrap();
    project.ok("graceful-stop");
    assert!(project.checkpoints()[0]["checksums"].is_null());
    lock.unlock().unwrap();
    project.until_at_rest();
    assert_eq!(project.checkpoints()[0]["checksums"], "stored");
}
